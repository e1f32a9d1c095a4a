"""Tells the hooks whether a decision is on, and reports the decisions that they meet."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchblame.model.decisions.decision import Decision, choice_id, decision_id, kind_of, lasting_id, namesakes_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan
from torchblame.model.protocol.events import CompileError, Compiling, Event, Met, Refused, Withdrawn
from torchblame.target.decisions.stores import Stores
from torchblame.target.failures import describe, is_control_flow, shortages
from torchblame.target.origins import Graph, ops_of
from torchblame.target.patching import Patch, assigned, resolve

Backend = Callable[[Any, list[Any]], Any]
Adapt = Callable[[Backend, Graph], Backend]
"""Is given a graph and its backend, and returns the backend to use."""


class _Borrowing(threading.local):
    now = False


_borrowing = _Borrowing()


def borrowing_dynamo() -> Patch:
    """Marks a block in which Dynamo only traces for another front end."""
    return assigned(_borrowing, now=True)


def is_dynamo_borrowed() -> bool:
    """Whether it traces for another front end, or for torch.cond or flex_attention, as in an eager program too."""
    return _borrowing.now or bool(getattr(resolve("torch._higher_order_ops.utils"), "_in_hop_compile", bool)())


class _Position(threading.local):
    graph: Graph | None = None
    direction: str | None = None
    depth: int = 0


class Switchboard:
    def __init__(self, plan: Plan, emit: Callable[[Event], None], adapt: Adapt | None = None) -> None:
        self.plan = plan
        self.adapt: Adapt = adapt or (lambda backend, graph: backend)
        self.emit = emit
        self._off, self._on = frozenset(plan.off), frozenset(plan.on)
        self._touched = {*plan.closed, *map(kind_of, plan.off)}
        self._reported: dict[str, Decision] = {}
        self._refused: set[str] = set()
        self.names: Counter[str] = Counter()
        self._position = _Position()
        self.winners: Path | None = None
        """In a probe, the folder of the launch configurations that won in the first run."""
        self.may_tune = True
        """Whether a kernel that has no such winner is timed. A probe leaves nothing to chance."""
        self.scratch: Path | None = None
        """In a probe that compiles otherwise than the job would, a folder for what must not be stored for good."""
        self.stores = Stores()
        self.follows_programs = True
        """Whether exported programs are followed through files and into their calls. That keeps their modules alive."""

    @property
    def graph(self) -> Graph | None:
        """The graph that is being compiled. Where there is none, the hooks must leave torch alone."""
        return self._position.graph

    @property
    def steering(self) -> bool:
        """Whether the plan applies now. It does not while Dynamo is borrowed."""
        return not is_dynamo_borrowed()

    @property
    def direction(self) -> str | None:
        return self._position.direction

    def within(self, graph: Graph | None, direction: str | None = None) -> Patch:
        return assigned(self._position, graph=graph, direction=direction)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Marks time spent in the compiler, so that a crash or a hang in there can be told from one outside."""
        outermost = self._position.depth == 0
        self._position.depth += 1
        if outermost:
            self.emit(Compiling(True))
        try:
            yield
        except Exception as error:
            if outermost and not is_control_flow(error):
                self.emit(CompileError(describe(error, compiling=True)))
                for event in shortages(error):
                    self.emit(event)
            raise
        finally:
            self._position.depth -= 1
            if outermost:
                self.emit(Compiling(False))

    def id(self, kind: Kind, *parts: object) -> str:
        """Returns the id of a decision in the graph and direction at hand."""
        assert self.graph is not None
        return decision_id(kind, self.graph.id, *filter(None, [self.direction]), *parts)

    def about(self, kind: Kind, id: str, name: str, nodes: Sequence[Any] = (), detail: str = "") -> Decision:
        """Returns a decision in the graph at hand that concerns these FX nodes, given most relevant first."""
        assert self.graph is not None
        return Decision(
            kind, id, name, ops_of(nodes), self.graph.sources_of(nodes), self.graph.name, self.direction, detail
        )

    def touches(self, kind: Kind) -> bool:
        """Whether the plan switches off any decision of this kind."""
        return kind in self._touched

    def is_named_off(self, id: str) -> bool:
        return id in self._off or lasting_id(id) in self._off

    def is_any_choice_off(self, kernels: Iterable[str]) -> bool:
        """Whether the plan names any choice for a kernel with one of these ids. Each such counts as refused."""
        stems = {f"{form}/" for id in kernels for form in (id, lasting_id(id))}
        named = [id for id in self._off if choice_id(id, "") in stems]
        return bool(named) and not self.allows(kind_of(named[0]), named)

    def allows(self, kind: Kind, ids: Iterable[str]) -> bool:
        """Whether the plan leaves on a decision that goes by any of these ids. A refusal is reported."""
        if not self.touches(kind):
            return True
        ids = list(ids)
        refused = [i for i in ids if self.is_named_off(i)]
        if not refused and (kind not in self.plan.closed or not self._on.isdisjoint(ids)):
            return True
        for i in refused or ids[:1]:
            if i not in self._refused:
                self._refused.add(i)
                self.emit(Refused(i))
        return False

    def meet(self, decision: Decision) -> None:
        if self._reported.get(decision.id) != decision:
            self._reported[decision.id] = decision
            self.emit(Met(decision))

    def withdraw(self, decision: Decision) -> None:
        self._reported.pop(decision.id, None)
        self.emit(Withdrawn(decision.id))

    def has_met(self, id: str) -> bool:
        return id in self._reported

    def leaves_on(self, decision: Decision, *other_ids: str) -> bool:
        by_whole_name = decision_id(decision.kind, "*", decision.name)  # A stored workaround may have this form.
        return self.allows(decision.kind, [decision.id, *other_ids, namesakes_id(decision), by_whole_name])

    def decide(self, decision: Decision, *other_ids: str) -> bool:
        """Whether to go ahead. Call it before doing so: the process may not survive the decision."""
        allowed = self.leaves_on(decision, *other_ids)
        if allowed and not self.has_met(decision.id):
            self.meet(decision)
        return allowed
