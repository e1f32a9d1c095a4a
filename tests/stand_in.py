"""A stand-in for a compiled program. It speaks a probe's protocol without torch, so it starts in no time.

It meets twenty lowerings, and fails when the one given as its first argument is on.
"""

import sys

from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung
from torchblame.model.protocol import events
from torchblame.model.protocol.spec import plan_behind, read_spec
from torchblame.model.source import Source
from torchblame.target.agent.reporting import appender


def compile_and_run(guilty, device="cpu"):
    spec = read_spec()
    plan = plan_behind(spec.gate) if spec.gate else spec.plan
    told, on = [events.Hooked("2.13.0")], set()
    if plan.rung is not Rung.NONE:
        told.append(events.GraphSeen("inductor", (device,), int(device == "cuda")))
    for number in range(20 if plan.rung is Rung.FULL else 0):
        id = f"lowering:{number}"
        if id in plan.off or (Kind.LOWERING in plan.closed and id not in plan.on):
            told.append(events.Refused(id))
        else:
            on.add(number)
            source = Source("model.py", number, "x = [bold]x\x1b[2J")
            told.append(events.Met(Decision(Kind.LOWERING, id, f"op{number}", source=(source,))))
    emit = appender(spec.events)
    for event in told:
        emit(event)
    return guilty not in on


if __name__ == "__main__":
    sys.exit(0 if compile_and_run(int(sys.argv[1])) else 1)
