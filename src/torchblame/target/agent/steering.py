"""The plan that is in force. A held job sets it aside, and may go on under another."""

from collections import Counter
from contextlib import ExitStack

from torchblame.model.decisions.plan import Plan
from torchblame.model.protocol.places import Places
from torchblame.target.agent.reporting import Emit
from torchblame.target.decisions.switchboard import Adapt, Switchboard


class Steering:
    def __init__(self, places: Places, emit: Emit) -> None:
        self._places, self._emit = places, emit
        self._hooks = ExitStack()
        self._graphs: Counter[str] = Counter()
        self.adapt: Adapt | None = None

    def enforce(self, plan: Plan) -> Switchboard:
        from torchblame.target.decisions.hooks import in_force

        self.lift()
        board = self._hooks.enter_context(in_force(plan, self._places, self._emit, self.adapt))
        board.names = self._graphs  # A later graph must not get the id of an earlier one.
        return board

    def lift(self) -> None:
        self._hooks.close()
