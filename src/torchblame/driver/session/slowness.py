"""`torchblame slow` from start to end: one observed run, perhaps a trial of the cures, and the report."""

import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import structs
from rich.console import Console

from torchblame.driver.investigate.job.replays import QUICK
from torchblame.driver.investigate.speed import trial, verdicts
from torchblame.driver.investigate.speed.lead import Lead
from torchblame.driver.report.html import speed_page
from torchblame.driver.report.progress import PlainProgress, showing_progress
from torchblame.driver.report.secrets import masked
from torchblame.driver.report.speedtext import cost_so_far, speed_text
from torchblame.driver.run import preflight
from torchblame.driver.run.files import UsersFiles
from torchblame.driver.run.folder import Folder, claimed
from torchblame.driver.run.news import News
from torchblame.driver.run.observing import observed
from torchblame.driver.run.processes.launcher import Hosting, Launcher, launching
from torchblame.driver.session.diagnosing import put_back
from torchblame.driver.session.earlier import tell_where
from torchblame.driver.workaround.switches import edit_of, speed_workaround_file
from torchblame.model.checks.comparison import Checking
from torchblame.model.checks.options import CheckOptions
from torchblame.model.decisions.plan import AS_IT_IS, COMPARED, UNCOMPILED
from torchblame.model.diagnosis import Verdict
from torchblame.model.errors import UsageError
from torchblame.model.failure import Ending
from torchblame.model.files.changes import named
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request, Variant
from torchblame.model.results import DIAGNOSIS, REPORT, WORKAROUND
from torchblame.model.speed.account import Account
from torchblame.model.speed.diagnosis import SpeedDiagnosis, Workaround
from torchblame.model.trace import Trace, assembled
from torchblame.model.workload import Workload

_FOREVER = 1e8
_CHECKS = CheckOptions(checking=Checking(first=3))
"""A trial compares the first calls of each function with eager, and times the others."""


@dataclass(frozen=True)
class SpeedOptions:
    out: Path
    budget: float | None = None
    """In seconds."""
    confirm: bool | None = None
    input: int | None = None
    hosting: Hosting | None = None
    """For a workload that is a call. Its diagnosis is returned, and not printed."""


def diagnose_speed(workload: Workload, options: SpeedOptions) -> SpeedDiagnosis:
    started = time.monotonic()
    preflight.check_workload(workload)
    torch = preflight.torch_version()
    if options.hosting is None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as run:
        folder = run.enter_context(claimed(options.out))
        tell_where(folder.set_aside())
        files = UsersFiles(folder, workload.cwd)
        launcher = run.enter_context(
            launching(workload, folder.scratch, _CHECKS, warm=False, hosting=options.hosting, input=options.input)
        )
        launcher.files = files
        run.callback(put_back, launcher, files)
        launcher.trace.write_bytes(b"")
        with showing_progress() as progress:
            progress.tell(f"Running {workload.target}.")
            inquiry = _Inquiry(launcher, progress, options, started + (options.budget or _FOREVER), torch)
            diagnosis = inquiry.answer()
        diagnosis = structs.replace(
            diagnosis,
            probes=launcher.starts,
            changes=files.first_changes(),
            workload=workload,
            torch=torch,
            seconds=round(time.monotonic() - started, 1),
        )
        trace = assembled(launcher.trace.read_bytes().split(b"\n"))
        try:
            _store(diagnosis, trace, folder)
        except OSError as error:
            raise UsageError(f"cannot write to {folder.path}: {error.strerror}.") from error
        finally:
            Console(soft_wrap=True, quiet=options.hosting is not None).print(speed_text(diagnosis, folder.path))
    return diagnosis


def _store(diagnosis: SpeedDiagnosis, trace: Trace, folder: Folder) -> None:
    if diagnosis.workaround:
        folder.write(WORKAROUND, speed_workaround_file(diagnosis.workaround, diagnosis.torch or "").encode())
    diagnosis, trace = masked((diagnosis, trace), diagnosis.workload)
    folder.write(DIAGNOSIS, msgspec.json.format(msgspec.json.encode(diagnosis)) + b"\n")
    folder.write(REPORT, speed_page(diagnosis, trace))


class _Inquiry:
    def __init__(
        self, launcher: Launcher, progress: PlainProgress, options: SpeedOptions, deadline: float, torch: str
    ) -> None:
        self._launcher, self._progress, self._options = launcher, progress, options
        self._deadline, self._torch = deadline, torch
        self._listener = News(progress, echo=False).listener()
        self._told: set[object] = set()

    def answer(self) -> SpeedDiagnosis:
        self._progress.question("Where does its time go?")
        request, seconds = Request(AS_IT_IS, fresh=True), self._deadline - time.monotonic()
        account, first = observed(self._launcher, request, seconds, self._listener, self._tell)
        self._progress.probed(1)
        preflight.check_first_run(first)
        obstacle = self._obstacle(first, account)
        if not first.passed or account is None or not account.functions:
            return self._without_an_answer(first, obstacle)
        self._tell(account)
        tried = trial.Trial(leads := verdicts.leads_in(account))
        if any(map(trial.wants_a_trial, tried.leads)):
            untried = f"not tried, because {obstacle}"
            tried = trial.refused(tried.leads, untried) if obstacle else self._try(tried.leads, account, first)
        diagnosis = verdicts.concluded(account, tried.leads)
        ended = ["The job was ended before it was done. All figures are for that part."] if account.was_ended else []
        workaround = self._workaround(leads, tried.gain)
        return structs.replace(diagnosis, workaround=workaround, notes=(*ended, *diagnosis.notes, *first.notes))

    def _tell(self, account: Account) -> None:
        for cost in (lead.cost for lead in verdicts.leads_in(account) if lead.matters):
            if (cost.kind, cost.source[:1]) not in self._told:
                self._told.add((cost.kind, cost.source[:1]))
                self._progress.tell(cost_so_far(cost))

    def _obstacle(self, first: Outcome, account: Account | None) -> str:
        """Returns why the job is not started again, if it is not."""
        assert self._launcher.files
        seconds = first.seconds - (account.own_seconds if account else 0.0)
        if (account and account.was_ended) or time.monotonic() + seconds > self._deadline:
            return "there was no time left for another start of the job"
        if paths := self._launcher.files.obstacles():
            return f"another start of the job could change {named(paths)} for good"
        if self._options.confirm or (
            self._options.confirm is None and seconds <= QUICK and first.footprint.is_traceless
        ):
            return ""
        return "that takes another start of the job, which --confirm allows"

    def _try(self, leads: Sequence[Lead], before: Account, first: Outcome) -> trial.Trial:
        edit = edit_of(trial.switches_to_try(leads), self._torch)
        self._progress.question(f"Does it help to {edit.description}?")
        request = Request(COMPARED, fresh=True, variant=self._launcher.add(Variant(prelude=edit.code)))
        seconds = min(self._deadline - time.monotonic(), 3 * first.seconds + 2 * QUICK)
        after, outcome = observed(self._launcher, request, seconds, self._listener)
        if not outcome.passed or after is None:
            return trial.refused(leads, f"the job fails with it: {outcome.failure or outcome.void}")
        if not (outcome.tally and outcome.tally.compared) or outcome.tally.undecided:
            return trial.refused(leads, "with it, no call was seen to agree with eager")
        if after.was_ended:
            return trial.refused(leads, "the job did not come to its end with it in time")
        return trial.judged(leads, before, after)

    def _workaround(self, leads: Sequence[Lead], gain: str) -> Workaround | None:
        """Returns all that was tried on the job if that gained, and otherwise what was tried on its calls."""
        if gain:
            edit = edit_of(trial.switches_to_try(leads), self._torch)
            return Workaround(edit.description, edit.code, gain, "the job, whose first calls agreed with eager")
        cured = [each.cost for each in leads if each.matters and each.cost.is_cured]
        edit = edit_of([cost.switch for cost in cured if cost.switch], self._torch)
        gain = "; ".join(cost.tried for cost in cured)
        return Workaround(edit.description, edit.code, gain, "a call in the job") if cured else None

    def _without_an_answer(self, first: Outcome, obstacle: str) -> SpeedDiagnosis:
        def unsure(summary: str, *advice: str) -> SpeedDiagnosis:
            return SpeedDiagnosis(verdict=Verdict.INCONCLUSIVE, summary=summary, advice=advice, notes=output)

        output = (f"Its output ended with:\n{first.output.strip()[-1000:]}",) if first.failure and first.output else ()
        if first.failure is None or first.failure.ending is Ending.TIMEOUT:
            if first.void:
                return unsure(first.void)
            summary = "the job compiled nothing, or did not come to torch.compile in time"
            return unsure(summary, "See whether it calls torch.compile, and whether TORCHDYNAMO_DISABLE is set.")
        fails_anyway = not first.backends and not first.failure.compiling and not first.called_compile
        if not (fails_anyway or obstacle):
            self._progress.question("Does it pass without the compiler?")
            _, plain = observed(
                self._launcher, Request(UNCOMPILED, fresh=True), 2 * QUICK + first.seconds, self._listener
            )
            fails_anyway = plain.failure is not None and plain.failure.same_as(first.failure)
        if fails_anyway:
            summary = f"the job fails without the compiler too: {first.failure}"
            return SpeedDiagnosis(verdict=Verdict.FAILS_WITHOUT_COMPILE, summary=summary, notes=output)
        return unsure(f"the job fails: {first.failure}", "Find the cause of that with `torchblame run`.")
