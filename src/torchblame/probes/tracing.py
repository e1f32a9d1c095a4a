"""One run of the workload with the recorder in it."""

from pathlib import Path

from msgspec.structs import replace

from torchblame.model.outcome import Outcome
from torchblame.model.plan import Caches, Plan
from torchblame.model.probing import Request
from torchblame.model.trace import Trace, assembled
from torchblame.model.workload import Workload
from torchblame.probes.launcher import launching
from torchblame.probes.pool import FIRST_TIMEOUT


def traced(workload: Workload, scratch: Path, plan: Plan, timeout: float | None) -> tuple[Trace, Outcome]:
    """However the run ends, even by Ctrl-C, the trace holds all that was recorded until then."""
    with launching(workload, scratch, warm=False) as launcher:
        launcher.trace.write_bytes(b"")
        try:
            outcome = launcher.launch(Request(plan, fresh=True), timeout or FIRST_TIMEOUT)
        except KeyboardInterrupt:
            outcome = Outcome(void="it was interrupted")
    trace = assembled(launcher.trace.read_bytes().split(b"\n"))
    notes = [*trace.notes, *outcome.notes]
    if outcome.void:
        notes.append(f"The run did not end by itself, or cannot be judged: {outcome.void}.")
    elif not trace.graphs:
        notes.append("No graph was compiled." if outcome.called_compile else "The script never called torch.compile.")
    switches = replace(plan, watch=(), caches=Caches.OFF)
    in_force = switches if switches != Plan() else None
    return replace(trace, workload=workload, plan=in_force, failure=outcome.failure, notes=tuple(notes)), outcome
