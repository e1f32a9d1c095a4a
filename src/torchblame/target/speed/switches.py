"""Proves a kernel slow: compiles the graph again with one decision off, and times the two in turns."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from torchblame.debug_log import log, swallowed
from torchblame.model.checks.comparison import Checking
from torchblame.model.decisions.decision import Decision, layout_id, namesakes_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan
from torchblame.model.decisions.settings import Setting
from torchblame.model.protocol.events import Event, Met, Refused
from torchblame.model.protocol.places import Places
from torchblame.model.source import distinct
from torchblame.model.speed.account import GraphTimes, SlowDecision
from torchblame.model.speed.ratios import Pair, Ratio, ratio_of
from torchblame.target.compare import EagerChecker
from torchblame.target.decisions.hooks import in_force
from torchblame.target.decisions.switchboard import Adapt
from torchblame.target.hosts.held.recompiling import KeptGraph
from torchblame.target.patching import Patch
from torchblame.target.speed.kernels import Kernels, KernelTimer, eager_op, is_elementwise
from torchblame.target.speed.reruns import Call, EagerGraph

_LEAST_SHARE = 0.15
"""Of the graph's time, for a kernel to be worth a trial."""
_SLOW_FOR_FUSED, _SLOW = 0.5, 1.25
"""Over eager's time. A kernel that fuses ops should be far faster than they are, so a slow one can hide in it."""
_LEAST_GAIN = 1.1
_MOST_KERNELS, _MOST_TRIALS = 2, 3
_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS_FOR_ROUNDS = 10, 120, 6.0
_Candidate = tuple[Decision, tuple[str, ...]]


class Examination:
    def __init__(self, kept: KeptGraph, eager: EagerGraph, call: Call, places: Places, deadline: float) -> None:
        self._kept, self._eager, self._call, self._places, self._deadline = kept, eager, call, places, deadline
        self._met: list[Decision] = []
        self._refused: list[str] = []

    def run(self, times: GraphTimes) -> None:
        timer = KernelTimer()
        as_it_is, decisions = self._compiled((), timer.listening()), list(self._met)
        kernels = timer.kernels(self._kept.graph, self._call, as_it_is, self._eager.forward)
        total = sum(each.seconds for each in kernels)
        for each in kernels:
            log.debug(
                "%s takes %.2g s, and eager %.2g s for %s",
                each.name,
                each.seconds,
                each.eager_seconds,
                [*map(str, each.ops)],
            )
        suspects = [each for each in kernels if each.seconds >= _LEAST_SHARE * total and _is_slow(each)]
        for suspect in suspects[:_MOST_KERNELS]:
            trials = list(self._trials(suspect, decisions, as_it_is, total))
            best = best_of(trials)
            if best and best.gain.low > _LEAST_GAIN:
                if best.off not in [each.off for each in times.slow] and self._agrees_with_eager(best.off):
                    times.slow.append(best)
            elif best and best.gain.value > _LEAST_GAIN**2:
                times.doubts.append(best)
        if suspects and time.time() > self._deadline:
            times.unexamined = "time ran out before each slow kernel had been tried"

    def _trials(
        self, suspect: Kernels, decisions: Sequence[Decision], as_it_is: Any, total: float
    ) -> Iterator[SlowDecision]:
        vectorizing = list(self._vectorizing(suspect))
        for decision, off in [*vectorizing, *list(self._candidates(suspect, decisions))[:_MOST_TRIALS]]:
            if time.time() > self._deadline:
                return
            try:
                gain = self._gain(as_it_is, self._compiled(off))
            except Exception:  # Not every op has a kernel to fall back to.
                swallowed("compiling a graph with a slow decision off")
                continue
            log.debug("With %s off, the graph is %s times as fast. Refused: %s", off, gain, self._refused)
            if used := tuple(id for id in off if id in self._refused or decision.kind is Kind.SETTING):
                yield SlowDecision(decision, used, suspect.name, suspect.seconds, suspect.eager_seconds, gain)
                enough = 2 / 3 if (decision, off) in vectorizing else 1 / 3  # Eager's kernel may beat SIMD code.
                if gain.low > _LEAST_GAIN and total * (1 - 1 / gain.value) > enough * suspect.seconds:
                    return

    def _vectorizing(self, suspect: Kernels) -> Iterator[_Candidate]:
        """Inductor leaves a loop scalar if it guesses that SIMD code would not pay, and it can guess wrongly."""
        scalar_ops = set(map(eager_op, suspect.scalar_nodes))
        if op := next((each for each in suspect.ops if each in scalar_ops), None):
            yield self._setting(Setting("inductor.cpp.enable_tiling_heuristics", False), op, suspect.scalar_nodes)

    def _setting(self, setting: Setting, op: Any, nodes: Sequence[Any]) -> _Candidate:
        graph = self._kept.graph
        source = graph.sources_of(node for node in nodes if eager_op(node) is op)
        return Decision(Kind.SETTING, setting.id, setting.name, (str(op),), source, graph.name), (setting.id,)

    def _candidates(self, suspect: Kernels, decisions: Sequence[Decision]) -> Iterator[_Candidate]:
        """Yields what may have made these kernels slow, the likeliest first."""
        graph = self._kept.graph
        has_convolutions = any("convolution" in op for each in decisions for op in each.ops)
        for op in suspect.ops[: _MOST_TRIALS - 1]:
            source = graph.sources_of(node for node in suspect.nodes if eager_op(node) is op)
            name, lines = str(op), {(each.file, each.line) for each in source}
            own = [
                d for d in decisions if d.ops[:1] == (name,) and any((s.file, s.line) in lines for s in d.source[:1])
            ]
            own = [each for each in own if each.kind is Kind.DECOMPOSITION] or own
            if setting := _setting_for(op):
                yield self._setting(setting, op, suspect.nodes)
            elif own and own[0].kind in (Kind.DECOMPOSITION, Kind.LOWERING):
                lowering = namesakes_id(Decision(Kind.LOWERING, "", name, (name,)))
                ids = [each.id for each in own if each.kind is own[0].kind]
                found = Decision(own[0].kind, own[0].id, name, (name,), distinct(source), graph.name, own[0].direction)
                off = (*ids, *([lowering] if found.kind is Kind.DECOMPOSITION else []))
                if has_convolutions:
                    yield found, (*off, layout_id(name))
                yield found, off
        lines = {(each.file, each.line) for each in graph.sources_of(suspect.nodes)}
        fusions = [d for d in decisions if d.kind is Kind.FUSION and lines >= {(s.file, s.line) for s in d.source}]
        if fusions:
            yield fusions[0], tuple(each.id for each in fusions)

    def _compiled(self, off: Sequence[str], hook: Patch | None = None, adapt: Adapt | None = None) -> Any:
        """Compiles the graph with these off, and runs it once, since its backward is compiled only then."""
        self._met, self._refused, plan = [], [], Plan().without(off)
        with self._kept.settings(), in_force(plan, self._places, self._listen, adapt) as board, hook or nullcontext():
            with self._call.ambient.again():
                compiled = self._kept.compile(board, self._call.copies()[0])
            self._call.timed(compiled)
        return compiled

    def _listen(self, event: Event) -> None:
        if isinstance(event, Met):
            self._met.append(event.decision)
        elif isinstance(event, Refused):
            self._refused.append(event.id)

    def _gain(self, before: Callable[..., Any], after: Callable[..., Any]) -> Ratio:
        pairs: list[Pair] = []
        ends = time.monotonic() + _SECONDS_FOR_ROUNDS
        while True:
            order = 1 if len(pairs) % 2 else -1
            first, second = [sum(self._call.timed(each)) for each in (before, after)[::order]][::order]
            pairs.append((first, second))
            if gain := ratio_of(pairs):
                is_clear = gain.high < _LEAST_GAIN or (gain.low > _LEAST_GAIN and gain.spread < 1.2)
                is_spent = len(pairs) >= _MOST_ROUNDS or (time.monotonic() > ends and len(pairs) >= 6)
                if is_spent or (is_clear and len(pairs) >= _LEAST_ROUNDS):
                    return gain

    def _agrees_with_eager(self, off: Sequence[str]) -> bool:
        checker = EagerChecker(Checking(), lambda difference: None)
        self._compiled(off, adapt=lambda backend, graph: checker.backend(backend, graph.name))
        return checker.tally.compared > 0 and not (checker.tally.fault or checker.tally.undecided)


def best_of(trials: Sequence[SlowDecision]) -> SlowDecision | None:
    """Returns the first that gains, unless another gains clearly more. They come with the likeliest cause first."""
    if not (gaining := [each for each in trials if each.gain.low > _LEAST_GAIN]):
        return max(trials, key=lambda each: each.gain.value, default=None)
    return next(each for each in gaining if all(each.gain.high >= other.gain.low for other in gaining))


def _is_slow(kernels: Kernels) -> bool:
    hides_an_op = len(kernels.ops) > 1 and not kernels.is_library and not is_elementwise(kernels.ops[0])
    fused = min(_SLOW_FOR_FUSED * kernels.eager_seconds, kernels.eager_seconds_of_first)
    is_behind_eager = kernels.seconds > (fused if hides_an_op else _SLOW * kernels.eager_seconds)
    return bool(kernels.ops) and (is_behind_eager or bool(kernels.scalar_nodes))


def _setting_for(op: Any) -> Setting | None:
    """Returns the setting that decides how this op is computed, for those that no lowering does."""
    if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op):
        return Setting("inductor.fallback_random", True)
    return Setting("inductor.layout_optimization", False) if "convolution" in str(op) else None
