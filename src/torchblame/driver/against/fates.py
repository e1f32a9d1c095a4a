"""What became of the guilty decision under another torch, from a traced run of the repro on each side."""

import difflib
import re
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchblame.driver.against.environments import Environment
from torchblame.driver.run.processes.launcher import Launcher, launching
from torchblame.driver.run.tracing import traced
from torchblame.model.against import Fate
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.plan import Plan
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Variant
from torchblame.model.trace import Trace
from torchblame.model.workload import Form, Workload

_MOST_LINES = 400
_CALL = re.compile(r"^( *)def call\(.*?(?=^\1?\S|\Z)", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"\s*(#(?!pragma)|//|$)")


def fate_in(
    there: Environment, launcher: Launcher, variant: Variant, guilty: Sequence[Decision], limit: float
) -> tuple[Fate | None, str]:
    """Returns the fate and the diff. There is no fate unless both sides could be seen in full."""
    script = launcher.workload_of(launcher.add(variant)).target
    ours, outcome = traced(launcher, launcher.workload, Plan(), limit, variant)
    if not _makes(outcome, guilty):
        return None, ""
    workload = Workload(Form.COMMAND, there.python, (script,), str(Path(script).parent))
    (scratch := launcher.scratch / uuid.uuid4().hex[:8]).mkdir()
    with launching(workload, scratch, warm=False) as other:
        theirs, outcome = traced(other, workload, Plan(), limit)
    if not _makes(outcome, guilty):
        ended_early = outcome.void or (outcome.failure and not outcome.failure.is_comparison)
        return None if ended_early or outcome.unavailable or not outcome.called_compile else Fate.ABSENT, ""
    before, after = list(_code_of(ours)), list(_code_of(theirs))
    if not (before and after):
        return None, ""
    diff = list(difflib.unified_diff(before, after, f"torch {ours.torch}", f"torch {there.torch}", lineterm=""))
    cut = [f"({len(diff) - _MOST_LINES} more lines)"] if len(diff) > _MOST_LINES else []
    return Fate.OTHER_CODE if diff else Fate.SAME_CODE, "\n".join([*diff[:_MOST_LINES], *cut])


def _makes(outcome: Outcome, guilty: Sequence[Decision]) -> bool:
    return {(each.kind, each.name) for each in guilty} <= {(each.kind, each.name) for each in outcome.decisions}


def _code_of(trace: Trace) -> Iterator[str]:
    """Yields the lines of the last form that each graph came to, less the comments, which hold paths."""
    texts: list[str] = []
    for graph in (each for each in trace.graphs if not each.discarded):
        for part in graph.parts:
            code = [*dict.fromkeys(each.code for each in part.kernels), *(m[0] for m in _CALL.finditer(part.code))]
            texts += code if part.code else [each.readable for each in (part.post_grad, part.aot) if each][:1]
        texts += [] if graph.parts else [each.readable for each in (graph.joint, graph.dynamo) if each][:1]
    return (line.rstrip() for text in texts for line in text.splitlines() if not _COMMENT.match(line))
