"""Times each compile by phase, and notes why it was needed and what it left uncompiled."""

import logging
import re
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from types import CodeType
from typing import Any

import torch

from torchblame.debug_log import swallowing
from torchblame.model.source import live_frames, pick_sources
from torchblame.model.speed.account import Break, Compile, Function, Phase, Result
from torchblame.target.decisions.dynamo.naming import as_written, definition, function_name
from torchblame.target.failures import describe, is_control_flow
from torchblame.target.patching import Patch, resolve, wrapped
from torchblame.target.speed.guards import failed_guard
from torchblame.target.speed.stopwatch import Stopwatch

_CONVERT = "torch._dynamo.convert_frame"
_PHASES = {
    "torch._inductor.compile_fx:_compile_fx_inner": Phase.INDUCTOR,
    "torch._inductor.codecache:PyCodeCache.load_by_key_path": Phase.BUILDING,
    "torch._inductor.cpu_vec_isa:VecISA.check_build": Phase.SET_UP,
    "torch._inductor.fx_passes.joint_graph:lazy_init": Phase.SET_UP,
    "torch._inductor.fx_passes.post_grad:lazy_init": Phase.SET_UP,
    "torch._inductor.select_algorithm:AlgorithmSelectorCache.__call__": Phase.TUNING,
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.autotune_to_one_config": Phase.TUNING,
}
_HINT = re.compile(r"Hint: (.+)")
_CONTEXT = re.compile(r"Developer debug context: (.*)")
_LONGEST = 300


class Compiles:
    def __init__(self, stopwatch: Stopwatch, caller: Callable[[CodeType], Function]) -> None:
        self._stopwatch, self._caller = stopwatch, caller
        self._on_headers = 0.0
        self.given_up: dict[CodeType, Compile] = {}
        """The code that runs eagerly, with the compile that gave it up."""
        self.rewritten: dict[CodeType, Compile] = {}
        """Dynamo's own code for each frame that it compiled up to a break."""

    @property
    def current(self) -> Compile | None:
        top = self._stopwatch.top
        return top.compile if top else None

    def hooks(self) -> Iterator[tuple[str, Patch]]:
        """Yields each hook, with what would be missing from the account without it."""
        yield "compiles", wrapped(f"{_CONVERT}:_compile", self._compile, takes=("code", "globals", "locals"))
        yield "recompiles", wrapped(f"{_CONVERT}:get_and_maybe_log_recompilation_reasons", self._recompile)
        yield "the recompile limit", wrapped(f"{_CONVERT}:exceeds_recompile_limit", self._exceeds_limit)
        logger = "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break"
        yield "graph breaks", wrapped(logger, self._break, takes=("self", "code_options", "reason", "exc"))
        for path, phase in _PHASES.items():
            yield phase.value, wrapped(path, self._charging(phase))
        yield Phase.SET_UP.value, wrapped("torch._inductor.codecache:_precompile_header", self._precompile)
        yield "the cache", wrapped("torch._inductor.codecache:FxGraphCache.prepare_key", self._prepare_key)
        recorder = "torch._inductor.cudagraph_trees:CUDAGraphTreeManager.record_function"
        yield Phase.RECORDING.value, wrapped(recorder, self._record)
        yield "skipped CUDA graphs", self._hearing_skips()

    def _compile(
        self, original: Callable[..., Any], code: CodeType, names: Any, values: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (top := self._stopwatch.top) and (top.phase or top.is_own):  # As when torch.cond traces its branches.
            return original(code, names, values, *args, **kwargs)
        function, receiver = self._caller(code), values.get("self")
        noted = Compile(function_name(code), definition(code), is_resumed=as_written(code) is not code)
        noted.receiver = id(receiver) if isinstance(receiver, torch.nn.Module) else 0
        function.compiles.append(noted)
        hits, on_headers = _cache_hits(), self._on_headers
        try:
            with self._stopwatch.phase(Phase.TRACING, function, noted):
                result = original(code, names, values, *args, **kwargs)
        except Exception as error:
            with swallowing("noting why a frame was given up"):
                self._gave_up(noted, code, error)
            raise
        finally:
            noted.cache_hits = _cache_hits() - hits
            if moved := min(self._on_headers - on_headers, noted.phases.get(Phase.BUILDING, 0.0)):
                noted.phases[Phase.BUILDING] -= moved
                noted.phases[Phase.SET_UP] = noted.phases.get(Phase.SET_UP, 0.0) + moved
        with swallowing("timing a frame's guards"):
            self._finished(noted, code, result.guarded_code, values)
        return result

    def _finished(self, noted: Compile, code: CodeType, guarded: Any, values: Any) -> None:
        noted.result = Result.COMPILED if guarded else Result.SKIPPED
        if noted.breaks:
            (self.rewritten if guarded else self.given_up)[guarded.code if guarded else code] = noted
        if guarded and guarded.guard_manager.check(values):
            noted.guard_seconds = min(timeit.repeat(lambda: guarded.guard_manager.check(values), number=1, repeat=5))

    def _gave_up(self, noted: Compile, code: CodeType, error: BaseException) -> None:
        self.given_up[code] = noted
        if noted.result is Result.OVER_LIMIT:
            return
        if not is_control_flow(error):
            failure = describe(error, compiling=True)
            noted.result, noted.error = Result.ERROR, str(failure)[:_LONGEST]
            noted.source = (*failure.source[:1], *noted.source)
            return
        # The message opens with the first break, and the type is that of the one which followed from it.
        noted.result, noted.error = Result.SKIPPED, getattr(error, "gb_type", None) or type(error).__name__
        noted.breaks = [_break_of(error, code)]

    def _break(self, original: Callable[..., Any], tracer: Any, code_options: Any, reason: str, exc: Any) -> Any:
        with swallowing("noting a graph break"):
            # Dynamo traces up to a break again, once it knows where that is.
            if (noted := self.current) and not noted.breaks:
                noted.breaks.append(_break_of(exc, tracer.output.root_tx.f_code))
        return original(tracer, code_options, reason=reason, exc=exc)

    def _recompile(self, original: Callable[..., Any], entries: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        with swallowing("noting a failed guard"):
            if noted := self.current:
                noted.guard = failed_guard(entries, frame)
        return original(entries, frame, *args, **kwargs)

    def _exceeds_limit(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        exceeded, limit = original(*args, **kwargs)
        if exceeded and (noted := self.current):
            noted.result, noted.error = Result.OVER_LIMIT, f"{limit} of {getattr(torch._dynamo.config, limit)}"
        return exceeded, limit

    def _charging(self, phase: Phase) -> Callable[..., Any]:
        def charged(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._stopwatch.phase(phase):
                return original(*args, **kwargs)

        return charged

    def _precompile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Notes its time apart, since a worker thread does this while the job waits for a kernel."""
        started = perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            self._on_headers += perf_counter() - started

    def _prepare_key(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        key, facts = original(*args, **kwargs)
        if key is None and (noted := self.current):
            noted.uncached = str(facts.get("cache_bypass_reason", ""))[:_LONGEST]
        return key, facts

    def _record(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (top := self._stopwatch.top) and top.graph:
            top.graph.recordings += 1
        with self._stopwatch.phase(Phase.RECORDING):
            return original(*args, **kwargs)

    @contextmanager
    def _hearing_skips(self) -> Iterator[None]:
        """Listens to torch's log, since the function that reports a skip is imported by name in many places."""

        def hear(record: logging.LogRecord) -> bool:
            text, noted = record.getMessage().strip()[:_LONGEST], self.current
            if record.funcName == reporter and noted and text not in noted.skipped_cuda_graphs:
                noted.skipped_cuda_graphs.append(text)
            return True

        module = "torch._inductor.cudagraph_utils"
        reporter, log = resolve(f"{module}:log_cudagraph_skip_and_bump_counter").__name__, f"{module}:cudagraphs_log"
        resolve(log).addFilter(hear)
        try:
            yield
        finally:
            resolve(log).removeFilter(hear)


def _cache_hits() -> int:
    return int(torch._dynamo.utils.counters.get("inductor", {}).get("fxgraph_cache_hit", 0))


def _break_of(error: Any, root: CodeType) -> Break:
    traced = [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]
    message = str(error).strip()
    reason, context = message.partition("\n")[0], _CONTEXT.search(message)
    return Break(
        reason[:_LONGEST],
        pick_sources([*reversed(traced), *live_frames()]),
        next((line for file, line in traced if file == root.co_filename), 0),
        context[1][:_LONGEST] if context else "",
        tuple(hint[:_LONGEST] for hint in _HINT.findall(message)),
    )
