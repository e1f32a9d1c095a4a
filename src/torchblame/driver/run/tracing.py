"""One run of the workload with the recorder in it."""

from pathlib import Path

from msgspec.structs import replace

from torchblame.driver.run.allowance import FIRST_TIMEOUT
from torchblame.driver.run.processes.launcher import Launcher
from torchblame.model.decisions.plan import Caches, Plan, Watch
from torchblame.model.programs import capture
from torchblame.model.programs.script import replay_variant
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request, Variant
from torchblame.model.trace import Trace, assembled
from torchblame.model.workload import Workload


def traced(
    launcher: Launcher, workload: Workload, plan: Plan, timeout: float | None, instead: Path | Variant | None = None
) -> tuple[Trace, Outcome]:
    """Runs the workload and returns its trace and outcome. Even after Ctrl-C, the trace has all that was recorded.

    `instead` runs in place of the workload. A path is that of a capture's folder.
    """
    launcher.trace.write_bytes(b"")
    request = Request(plan.watching(Watch.TRACE), fresh=True)
    if isinstance(instead, Path):
        instead = replay_variant(capture.load(instead).program, [str(instead / capture.TENSORS)])
    if instead:
        request = replace(request, variant=launcher.add(instead))
    try:
        outcome = launcher.launch(request, timeout or FIRST_TIMEOUT)
    except KeyboardInterrupt:
        outcome = Outcome(void="it was interrupted")
    trace = assembled(launcher.trace.read_bytes().split(b"\n"))
    notes = [*trace.notes, *outcome.notes]
    if outcome.void:
        notes.append(f"The run did not end by itself, or cannot be judged: {outcome.void}.")
    elif not trace.graphs:
        notes.append("No graph was compiled." if outcome.called_compile else "The script never called torch.compile.")
    switches = replace(plan, watch=(), until=None, caches=Caches.OFF)
    in_force = switches if switches != Plan() else None
    return replace(trace, workload=workload, plan=in_force, failure=outcome.failure, notes=tuple(notes)), outcome
