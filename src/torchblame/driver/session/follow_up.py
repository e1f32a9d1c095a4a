"""What follows a proven fault: a workaround, a repro and a draft of a bug report."""

from msgspec import structs

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.findings import Notebook
from torchblame.driver.report.issue import issue_text
from torchblame.driver.repro.reduce import reduce
from torchblame.driver.repro.shrinking import NoReproError
from torchblame.driver.run.folder import Folder
from torchblame.driver.workaround.trials import verified_cures, workaround_file
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.protocol.probing import StoppedError
from torchblame.model.results import ISSUE, REPRO, WORKAROUND

_QUICK_SCRIPT = 40.0


def follow_up(
    experiments: Experiments, notebook: Notebook, diagnosis: Diagnosis, folder: Folder, seconds: float, *, compare: bool
) -> Diagnosis:
    """Each file is written as soon as it is known, so an interruption loses only what was still to come."""
    notes, repro_text = [], None

    def find_workaround() -> None:
        nonlocal diagnosis
        if notebook.first and notebook.top:
            diagnosis = structs.replace(diagnosis, cures=())
            for cure, is_workaround in verified_cures(experiments, notebook, diagnosis.torch or "", compare=compare):
                if is_workaround:
                    folder.write(WORKAROUND, workaround_file(cure, diagnosis).encode())
                    diagnosis = structs.replace(diagnosis, workaround=cure)
                else:
                    diagnosis = structs.replace(diagnosis, cures=(*diagnosis.cures, cure))
        if diagnosis.workaround is None:
            notes.append(f"There is no workaround: {_why_no_workaround(notebook)}.")

    def find_repro() -> None:
        nonlocal diagnosis, repro_text
        try:
            reduced = reduce(experiments, notebook, diagnosis, folder.scratch, seconds)
        except NoReproError as why:
            notes.append(f"There is no repro: {why}.")
            return
        if reduced.repro.data and reduced.data:
            folder.write(reduced.repro.data, reduced.data.read_bytes())
        folder.write(REPRO, (repro_text := reduced.text).encode())
        diagnosis = structs.replace(diagnosis, repro=reduced.repro)

    # A workaround takes several runs of the script, so for a slow one the repro is ready sooner.
    is_slow = notebook.first is not None and notebook.first.seconds > _QUICK_SCRIPT
    try:
        for step in (find_repro, find_workaround) if is_slow else (find_workaround, find_repro):
            step()
            if notebook.interrupted:
                raise KeyboardInterrupt
    except (StoppedError, OSError, KeyboardInterrupt) as stop:
        notes.append(
            f"The rest was left out: {str(stop) or 'the run was interrupted'}. Run again with --resume to go on."
        )
    devices = notebook.top.outcome.devices if notebook.top else ()
    try:
        folder.write(ISSUE, issue_text(diagnosis, repro_text, devices).encode())
    except OSError as error:
        notes.append(f"{ISSUE} could not be written: {error.strerror}.")
    return structs.replace(diagnosis, notes=(*diagnosis.notes, *notes), probes=experiments.prober.count)


def _why_no_workaround(notebook: Notebook) -> str:
    if notebook.top is None:
        return "clearing the cache is all that it takes"
    if notebook.first is None:
        return "one is offered only where the script is at hand"
    if notebook.replay and not notebook.replay.confirmed:
        return "none could be shown to work on the one call. --resume --confirm tries them on the script"
    return "no change that keeps the rest compiled made the script pass"
