"""What follows a proven fault: a workaround, a repro, other torches, and a draft of a bug report."""

from msgspec import structs

from torchblame.driver.against.trying import Others, tried_in
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Explanation
from torchblame.driver.report.issue import issue_text
from torchblame.driver.repro.reduce import Reduced, reduce
from torchblame.driver.repro.shrinking import NoReproError
from torchblame.driver.run.folder import Folder
from torchblame.driver.run.processes.supervision import CancelledError
from torchblame.driver.workaround.trials import verified_cures, workaround_file
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import StoppedError
from torchblame.model.results import ISSUE, REPRO, WORKAROUND

_QUICK_SCRIPT = 40.0


def follow_up(
    experiments: Experiments,
    found: Explanation | None,
    diagnosis: Diagnosis,
    folder: Folder,
    seconds: float,
    others: Others,
) -> Diagnosis:
    """Writes each file as soon as it is known, so that an interruption loses only what was still to come.

    There is no explanation if the fault lies in the user's stored cache entries.
    """
    first = experiments.findings.first
    notes: list[str] = []
    reduced: Reduced | None = None

    def find_workaround() -> None:
        nonlocal diagnosis
        if first and found:
            diagnosis = structs.replace(diagnosis, cures=())
            for cure, is_workaround in verified_cures(experiments, found, diagnosis.torch or ""):
                if is_workaround:
                    folder.write(WORKAROUND, workaround_file(cure, diagnosis).encode())
                    diagnosis = structs.replace(diagnosis, workaround=cure)
                else:
                    diagnosis = structs.replace(diagnosis, cures=(*diagnosis.cures, cure))
        if diagnosis.workaround is None:
            notes.append(f"There is no workaround: {_why_no_workaround(first, found)}.")

    def find_repro() -> None:
        nonlocal diagnosis, reduced
        try:
            if found is None:
                raise NoReproError("the fault lies in what is stored in the compile cache, and not in any code")
            reduced = reduce(experiments, found, diagnosis, folder.scratch, seconds)
        except NoReproError as why:
            notes.append(f"There is no repro: {why}.")
            return
        if reduced.repro.data and reduced.data:
            folder.write(reduced.repro.data, reduced.data.read_bytes())
        folder.write(REPRO, reduced.text.encode())
        diagnosis = structs.replace(diagnosis, repro=reduced.repro)

    def try_elsewhere() -> None:
        nonlocal diagnosis
        for each in tried_in(others, experiments, found, reduced) if others.environments else ():
            experiments.progress.tell(f"With torch {each.torch}, {each.result}.")
            diagnosis = structs.replace(diagnosis, against=(*diagnosis.against, each))

    # A workaround takes several runs of the script, so for a slow one the repro is ready sooner.
    is_slow = first is not None and first.seconds > _QUICK_SCRIPT
    steps = (find_repro, find_workaround) if is_slow else (find_workaround, find_repro)
    is_brief = experiments.scope.culprit_only
    try:
        for step in (*(() if is_brief else steps), try_elsewhere):
            step()
            if experiments.findings.interrupted:
                raise KeyboardInterrupt
    except (StoppedError, CancelledError, OSError, KeyboardInterrupt) as stop:
        notes.append(
            f"The rest was left out: {str(stop) or 'the run was interrupted'}. Run again with --resume to go on."
        )
    devices = found.run.outcome.devices if found else ()
    try:
        if not (diagnosis.is_only_limits or is_brief):
            folder.write(ISSUE, issue_text(diagnosis, reduced.text if reduced else None, devices).encode())
    except OSError as error:
        notes.append(f"{ISSUE} could not be written: {error.strerror}.")
    return structs.replace(diagnosis, notes=(*diagnosis.notes, *notes), probes=experiments.prober.count)


def _why_no_workaround(first: Outcome | None, found: Explanation | None) -> str:
    if found is None:
        return "clearing the cache is all that it takes"
    if first is None:
        return "one is offered only where the script is at hand"
    if found.replay and not found.replay.confirmed:
        return "none could be shown to work on the one call. --resume --confirm tries them on the script"
    return "no change that keeps the rest compiled made the script pass"
