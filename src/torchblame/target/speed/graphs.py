"""Times the runs of one graph, forward and backward, and makes its experiments between them."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from torchblame.debug_log import swallowed
from torchblame.model.protocol.places import Places
from torchblame.model.speed.account import Compile, Function, GraphTimes, Runs
from torchblame.model.speed.ratios import LEAST_PAIRS, ratio_of
from torchblame.target.compare.original import surroundings
from torchblame.target.compare.reference.cuda_graphs import is_capturing
from torchblame.target.compare.reference.generators import kept_generators
from torchblame.target.compare.reference.graphs import is_dry_run
from torchblame.target.compare.subject import leaves_of
from torchblame.target.hosts.held.recompiling import KeptGraph
from torchblame.target.patching import resolve
from torchblame.target.speed.crowding import on_free_cores
from torchblame.target.speed.reruns import Call, EagerGraph, NoRerunError
from torchblame.target.speed.stopwatch import Span, Stopwatch
from torchblame.target.speed.switches import Examination

_WARM_UP = 3
"""Under CUDA graphs only the third run is a replay. Eager warms up beside it."""
_ENOUGH_PAIRS, _MOST_PAIRS, _SECONDS_FOR_PAIRS = 10, 30, 10.0
_FAR_BEHIND = 0.7
"""Of eager's speed. The kernels of such a graph are examined at once, since the job may make few calls."""
_WORTH_EXAMINING, _PER_OP = 0.3, 0.005
"""The seconds that a graph must have run, in all and for each of its ops, before it is compiled again."""
_SECONDS_TO_EXAMINE = 120.0
"""For all the graphs of a job together."""
_SECONDS_WITH_PEERS, _MOST_OPS_WITH_PEERS = 30.0, 500
"""Other ranks wait meanwhile, and give up after ten minutes."""


class TimedGraph:
    def __init__(
        self, stopwatch: Stopwatch, owner: tuple[Function, Compile], times: GraphTimes, compiled: Callable[..., Any]
    ) -> None:
        self._stopwatch, self._owner, self._times, self._compiled = stopwatch, owner, times, compiled
        self._kept: KeptGraph | None = None
        self._eager: EagerGraph | None = None
        self._places: Places | None = None
        self._ends_at = self._eager_seconds = 0.0
        self._wants_pairs = False

    def allow_experiments(self, kept: KeptGraph, places: Places, ends_at: float) -> None:
        self._kept, self._ends_at, self._wants_pairs = kept, ends_at, True
        self._places = places if self._times.backend == "inductor" else None
        if self._places is None:
            self._times.unexamined = f"its backend is {self._times.backend}, and only Inductor's can be timed"
        else:
            self._times.unexamined = "it ran too seldom"

    def run(self, *args: Any) -> Any:
        stopwatch, runs = self._stopwatch, self._times.forward
        if (top := stopwatch.top) and (top.phase or top.is_own) and is_dry_run():
            return self._compiled(*args)
        runs.count += 1
        if top and top.function:
            top.function.runs_graphs = True
        eager = self._experiment(args) if self._kept and runs.count >= _WARM_UP else None
        weight = top.weight if top and top.is_call else stopwatch.weight_of(runs.count)
        first_node = torch.autograd._get_sequence_nr()
        span = stopwatch.enter(Span(*self._owner, self._times, weight=weight or int(eager is not None)))
        try:
            result = self._compiled(*args)
        finally:
            _charge(runs, span, stopwatch.leave(span), weight, eager and eager[0])
        if torch.autograd._get_sequence_nr() != first_node and (node := _node_of(result, first_node)):
            self._time_backward(node, weight, eager and eager[1])
        return result

    def _time_backward(self, node: Any, weight: int, eager: float | None) -> None:
        stopwatch, runs = self._stopwatch, self._times.backward
        spans: list[Span] = []
        caller = threading.get_ident()  # On a GPU the backward pass has a thread of its own.

        def begin(*_: Any) -> None:
            spans.append(stopwatch.enter(Span(*self._owner, self._times, weight=weight or int(bool(eager)))))

        def end(*_: Any) -> None:
            runs.count += 1
            _charge(runs, spans[-1], stopwatch.leave(spans.pop(), caller), weight, eager)

        node.register_prehook(begin)
        node.register_hook(end)

    @property
    def _is_hot(self) -> bool:
        return self._times.seconds > max(_WORTH_EXAMINING, _PER_OP * self._times.ops)

    def _experiment(self, args: tuple[Any, ...]) -> tuple[float, float] | None:
        """Makes whichever experiment is due. Returns eager's seconds for this call, if it timed that."""
        if not (self._wants_pairs or self._is_hot) or is_capturing() or torch._C._current_autograd_node() is not None:
            return None
        assert self._kept
        with self._stopwatch.own(), kept_generators():
            try:
                # Another thread would lose its random numbers, and a profiler would count our work.
                if obstacle := surroundings.obstacle():
                    raise NoRerunError(obstacle)
                self._eager = self._eager or EagerGraph(self._kept.gm)
                call = Call(self._eager, args, has_backward=self._times.backward.count > 0)
                if self._wants_pairs:
                    return self._time_eager(self._eager, call)
                self._examine(self._eager, call)
            except Exception as error:
                swallowed("timing a graph on copies")
                why = str(error) if isinstance(error, NoRerunError) else f"raised {type(error).__name__} on copies"
                if self._wants_pairs:
                    self._times.unmeasured = f"it {why}"
                else:
                    self._times.unexamined = f"it {why}"
                self._kept = self._eager = None
        return None

    def _time_eager(self, eager: EagerGraph, call: Call) -> tuple[float, float] | None:
        pairs, is_warm = self._times.forward.pairs, self._eager_seconds > 0
        seconds = call.timed(eager.forward)
        self._eager_seconds += sum(seconds)
        ratio = ratio_of(pairs)
        is_clear = ratio and len(pairs) >= _ENOUGH_PAIRS and ratio.spread < 1.25
        is_far_behind = ratio and ratio.high < _FAR_BEHIND and self._is_hot
        is_spent = len(pairs) + 1 >= (LEAST_PAIRS if self._eager_seconds > _SECONDS_FOR_PAIRS else _MOST_PAIRS)
        if is_spent or is_clear or is_far_behind:
            self._wants_pairs = False
            self._kept = self._kept if self._places else None
        return seconds if is_warm else None

    def _examine(self, eager: EagerGraph, call: Call) -> None:
        kept, self._kept, self._eager = self._kept, None, None
        assert kept and self._places
        if eager.held:
            raise NoRerunError("holds tensors that compiled code would write to")
        stopwatch, started = self._stopwatch, time.time()
        has_peers = stopwatch.account.rank is not None and stopwatch.account.ranks != 1
        left = (_SECONDS_WITH_PEERS if has_peers else _SECONDS_TO_EXAMINE) - stopwatch.examining_seconds
        if left <= 0 or (has_peers and self._times.ops > _MOST_OPS_WITH_PEERS):
            raise NoRerunError(f"would keep {'the other ranks' if has_peers else 'the job'} waiting for too long")
        self._times.unexamined = ""
        try:
            cores = nullcontext() if stopwatch.waits else on_free_cores(stopwatch.account.notes)
            with resolve("torch._dynamo.convert_frame:compile_lock"), cores:
                Examination(kept, eager, call, self._places, min(started + left, self._ends_at)).run(self._times)
        finally:
            stopwatch.examining_seconds += time.time() - started


def _charge(runs: Runs, span: Span, seconds: float, weight: int, eager: float | None) -> None:
    runs.seconds += weight * seconds
    if eager and not span.inner:
        runs.pairs.append((eager, seconds))


def _node_of(result: Any, first: int) -> Any:
    """Returns the autograd node of a run. An output that is a view has other nodes in front of it."""
    if torch._dynamo.config.compiled_autograd or torch._dynamo.compiled_autograd.compiled_autograd_enabled:
        return None  # It would trace the hooks.
    nodes = [each.grad_fn for each in leaves_of(result) if isinstance(each, torch.Tensor)]
    for node in nodes:
        if node is not None and first <= node._sequence_nr() < torch.autograd._get_sequence_nr():
            if type(node).__name__ == "CompiledFunctionBackward":
                return node
            nodes += [earlier for earlier, _ in node.next_functions[:1] if len(nodes) < 64]
    return None
