"""Puts the hooks in place, times each compiled call, and stores the account as it grows."""

import inspect
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import CodeType
from typing import Any

import msgspec
import torch

from torchblame.debug_log import swallowing
from torchblame.model.protocol.places import Places
from torchblame.model.source import live_frames, pick_sources
from torchblame.model.speed.account import Account, Function, GraphTimes, Observing, Phase, Runs
from torchblame.target.agent.exits import at_exit, flush_streams, leave_at_once
from torchblame.target.capture.settings import changed_settings
from torchblame.target.compare.reference.ambient import never_traced
from torchblame.target.compare.reference.graphs import copy_graph
from torchblame.target.decisions.dynamo.graphs import name_of_backend
from torchblame.target.decisions.dynamo.naming import definition, function_name
from torchblame.target.decisions.switchboard import Adapt, Backend
from torchblame.target.frontends import callables
from torchblame.target.hosts.held.recompiling import KeptGraph
from torchblame.target.origins import Graph
from torchblame.target.patching import UnavailableError, resolve
from torchblame.target.ranks import rank_and_size
from torchblame.target.speed.compiles import Compiles
from torchblame.target.speed.graphs import TimedGraph
from torchblame.target.speed.repetitions import repetitions_in
from torchblame.target.speed.sampling import Sampler
from torchblame.target.speed.stopwatch import Span, Stopwatch

_LOOK_EVERY, _STORE_EVERY = 0.01, 1.0
_STEPS_PER_DOUBLING = 32
_UNTIL_ENDED = 60.0


class Observer:
    def __init__(self, wanted: Observing, places: Places, inner: Adapt | None = None, compared: int = 0) -> None:
        """`inner` compares the first `compared` calls with eager. Later ones go round its wrappers, which take time."""
        self._wanted, self._places, self._inner, self._compared = wanted, places, inner, compared
        self._ends_at = wanted.ends_at or math.inf
        self.account = Account()
        self._stopwatch = Stopwatch(self.account)
        self._compiles = Compiles(self._stopwatch, self._caller)
        self._sampler = Sampler(self._stopwatch, self._compiles)
        self._has_noted_fork, self._stopped = False, 0.0
        self._functions: dict[object, Function] = {}
        self._process, self._started, self._storing = os.getpid(), time.perf_counter(), threading.Lock()
        self._mark_of_the_end = Path(wanted.folder, "ended")
        self._mark_of_a_fork = os.path.join(wanted.folder, f"{self._process}.forked")

    def start(self, lifetime: ExitStack) -> None:
        for what, hook in [*self._compiles.hooks(), ("calls", callables.wrapping_functions(self._wrap))]:
            try:
                lifetime.enter_context(hook)
            except UnavailableError as error:
                self.account.notes.append(f"The account lacks {what}: {error}.")
        ended = threading.Event()
        lifetime.callback(ended.set)
        self._started = time.perf_counter()
        threading.Thread(target=self._look_on, args=(ended,), name="torchblame", daemon=True).start()
        at_exit(self.finish)

    def adapt(self, backend: Backend, graph: Graph) -> Backend:
        inner = _checked_at_first(self._inner, backend, graph, self._compared) if self._inner else backend

        def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
            if not ((top := self._stopwatch.top) and top.function and top.compile):
                return inner(gm, example_inputs)
            ops, kept = sum(node.op.startswith("call") for node in gm.graph.nodes), None
            times = GraphTimes(graph.id, graph.name, name_of_backend(graph.backend[0]), ops, Runs(), Runs())
            top.compile.graphs.append(times)
            self._stopwatch.waits |= any(getattr(each, "is_cuda", False) for each in example_inputs)
            self.account.rank, self.account.ranks = rank_and_size() or (None, 1)
            with self._stopwatch.own(), swallowing("looking over a graph"):
                if self._wanted.experiments and not self.account.rank and os.getpid() == self._process:
                    graph.settings = list(changed_settings())
                    (kept := KeptGraph(graph, copy_graph(gm))).note_inputs(example_inputs)
                times.repetitions = repetitions_in(gm, graph)
            if not (torch._inductor.config.fx_graph_cache and not torch._inductor.config.force_disable_caches):
                top.compile.uncached = "the job has switched the cache off"
            try:
                with self._stopwatch.phase(Phase.AUTOGRAD):
                    compiled = inner(gm, example_inputs)
            except Exception:
                top.compile.graphs.pop()
                raise
            timed = TimedGraph(self._stopwatch, (top.function, top.compile), times, compiled)
            if kept:
                timed.allow_experiments(kept, self._places, self._ends_at)
            return timed.run

        return compile_graph

    def finish(self) -> None:
        self.account.is_whole = not (self.account.was_ended or os.path.exists(self._mark_of_a_fork))
        self.store()

    def store(self) -> None:
        """Writes the account as it stands. A process that the job has forked leaves that to its parent."""
        if os.getpid() != self._process:
            return
        with self._storing:
            self.account.seconds = (self._stopped or time.perf_counter()) - self._started
            unfinished, places = list(self._stopwatch.unfinished()), list(map(id, self.account.compiles))
            account = msgspec.json.decode(msgspec.json.encode(self.account), type=Account)
            for span, seconds in unfinished:
                if span.phase:
                    phases = account.compiles[places.index(id(span.compile))].phases
                    phases[span.phase] = phases.get(span.phase, 0.0) + seconds
                else:
                    account.own_seconds += seconds
            draft = Path(self._wanted.folder, f"{self._process}.draft")
            draft.write_bytes(msgspec.json.encode(account))
            draft.replace(draft.with_suffix(".json"))

    def _look_on(self, ended: threading.Event) -> None:
        looked = stored = time.perf_counter()
        while not (ended.wait(_LOOK_EVERY) or self._stopped):
            with swallowing("looking at the job's stack"):
                before, looked = looked, time.perf_counter()
                self._sampler.look(min(looked - before, 10 * _LOOK_EVERY))
                if looked > stored + _STORE_EVERY:
                    stored = looked
                    self.store()
                if time.time() > self._ends_at and self._mark_of_the_end.exists():  # It may be waiting for that rank.
                    self._stopped = self._stopped or looked
                    self.store()

    def _function(self, name: str, source: Any) -> Function:
        if (name, source) not in self._functions:
            self.account.functions.append(
                self._functions.setdefault((name, source), Function(name, source, len(self._functions)))
            )
        return self._functions[name, source]

    def _caller(self, code: CodeType) -> Function:
        """Returns the function whose call is going on. There is none if it was compiled before the hooks came."""
        top = self._stopwatch.top
        return top.function if top and top.function else self._function(function_name(code), definition(code))

    def _wrap(self, original: Any, compiled: Callable[..., Any], name: str) -> Callable[..., Any]:
        if inspect.isbuiltin(inspect.unwrap(original)):  # As when torchblame itself wakes its hooks.
            return lambda *args, **kwargs: compiled(*args, **kwargs)
        function, stopwatch = self._function(name, pick_sources(live_frames())), self._stopwatch
        with swallowing("watching for calls of an original"):
            self._sampler.watch(function, callables.called_by(original))
        last_start, interruptions = 0.0, -1
        unchecked = compiled.__wrapped__ if self._inner else compiled  # type: ignore[attr-defined]

        @never_traced
        def timed(*args: Any, **kwargs: Any) -> Any:
            nonlocal last_start, interruptions
            if torch.compiler.is_compiling():
                return compiled(*args, **kwargs)
            if os.getpid() != self._process:  # A worker keeps no account, and is its parent's to end.
                self._note_fork()
                return compiled(*args, **kwargs)
            if time.time() > self._ends_at:
                self._end_job()
            function.calls = number = function.calls + 1
            span = stopwatch.enter(Span(function, weight=stopwatch.weight_of(number)))
            if number % (1 << (number // _STEPS_PER_DOUBLING).bit_length()) == 0 or number < _STEPS_PER_DOUBLING:
                if interruptions == stopwatch.interruptions:
                    function.steps[number - 1] = span.started - last_start
                function.switched_off = _what_keeps_dynamo_off()
            last_start, interruptions = span.started, stopwatch.interruptions
            try:
                return (compiled if number <= self._compared else unchecked)(*args, **kwargs)
            finally:
                function.seconds += span.weight * stopwatch.leave(span)

        return timed

    def _note_fork(self) -> None:
        if not self._has_noted_fork:
            self._has_noted_fork = True
            os.close(os.open(self._mark_of_a_fork, os.O_CREAT, 0o600))

    def _end_job(self) -> None:
        """Stops between two steps, where no file is half written, until the driver ends all the job's processes.

        If this one ended by itself, a parent might take the work for done.
        """
        self.account.was_ended, self._stopped = True, time.perf_counter()
        flush_streams()
        self.store()
        self._mark_of_the_end.touch()
        time.sleep(_UNTIL_ENDED)
        leave_at_once(128 + signal.SIGTERM)


def _checked_at_first(adapt: Adapt, backend: Backend, graph: Graph, runs: int) -> Backend:
    def compile_graph(gm: Any, example_inputs: list[Any]) -> Any:
        made = []

        def keeping(gm: Any, example_inputs: list[Any]) -> Any:
            made.append(backend(gm, example_inputs))
            return made[-1]

        checked, count = adapt(keeping, graph)(gm, example_inputs), itertools.count()
        return lambda *args: (checked if next(count) < runs else made[0])(*args)

    return compile_graph


def _what_keeps_dynamo_off() -> str:
    if torch._dynamo.config.disable:
        return "TORCH_COMPILE_DISABLE, or torch._dynamo.config.disable"
    is_eager = resolve("torch._dynamo.eval_frame:_stance").stance == "force_eager"
    return 'the stance "force_eager"' if is_eager else ""
