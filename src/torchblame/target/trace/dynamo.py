"""Dynamo's graphs, its graph breaks and its recompiles."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from types import CodeType
from typing import Any

import torch

from torchblame.model.decisions.plan import Plan
from torchblame.model.source import Owner, Source, live_frames, owner, pick_sources, source_at
from torchblame.model.trace import Interruption, OpKind, Trace
from torchblame.target.decisions.dynamo import graphs
from torchblame.target.decisions.dynamo.naming import definition, function_name
from torchblame.target.decisions.dynamo.traits import readable, source_name
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.failures import is_control_flow
from torchblame.target.origins import Graph
from torchblame.target.patching import wrapped
from torchblame.target.trace import fx
from torchblame.target.trace.recorder import Hooks, RecordedGraph, Recorder

LONGEST_REASON = 2000
_CONVERT = "torch._dynamo.convert_frame"
_PASSING_ON = ("external_utils.py", "modules/module.py", "_contextlib.py")


def hooks(recorder: Recorder) -> Hooks:
    # It switches nothing. It numbers the graphs as a probe's does, so that a culprit's id names a graph of the trace.
    board = Switchboard(Plan(), lambda event: None)

    def recorded(output: Any, gm: Any, compile_it: Callable[[], Any]) -> Any:
        subject = None
        with recorder.guard("a graph"):
            if output is not None and board.steering and not output.export:
                subject = RecordedGraph(graphs.identify(board, output.root_tx.f_code, gm), output=weakref.ref(output))
        with recorder.within(subject):
            if subject:
                with recorder.guard("Dynamo's graph"):
                    _record_graph(recorder, subject, graphs.backend_name(output), definition(output.root_tx.f_code), gm)
            return compile_it()

    def call_user_compiler(original: Callable[..., Any], output: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        return recorded(output, gm, lambda: original(output, gm, *args, **kwargs))

    def compile_bucket(original: Callable[..., Any], splitter: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        """Records a DDP bucket as a graph of its own, since DDP names the nodes of each anew."""
        output = recorder.subject.output() if recorder.subject else None
        return recorded(output, gm, lambda: original(splitter, gm, *args, **kwargs))

    def working_on(original: Callable[..., Any], graph: Graph, gm: Any, work: Callable[[], Any]) -> Any:
        subject = RecordedGraph(replace(graph, anchors={}, op_sources=dict(graph.op_sources)), output=lambda: None)
        with recorder.within(subject):
            with recorder.guard("the graph"):
                _record_graph(recorder, subject, graph.front_end.value, graph.definition, gm)
            return original(graph, gm, work)

    def record_break(code: CodeType, reason: str, error: Any) -> None:
        with recorder.guard("a graph break"):
            if not getattr(error, "logged", False):
                traced = [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]
                source = pick_sources([*reversed(traced), *live_frames()])
                torchs = tuple(source_at(*frame) for frame in traced[-1:] if _is_torchs_own(frame[0]))
                text = str(reason).strip()[:LONGEST_REASON]
                found = Interruption(function_name(code), text, (*torchs, *source), bool(torchs))
                recorder.send(Trace(breaks=(found,)))

    def log_graph_break(original: Callable[..., Any], tracer: Any, code_options: Any, reason: str, exc: Any) -> Any:
        record_break(tracer.f_code, reason, exc)
        return original(tracer, code_options, reason=reason, exc=exc)

    def compile_frame(original: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(code, *args, **kwargs)
        except Exception as error:
            # Dynamo gives up on the whole frame, as at the recompile limit.
            if is_control_flow(error):
                record_break(code, str(error), error)
            raise

    def recompile_reasons(original: Callable[..., Any], entries: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        reasons = original(entries, frame, *args, **kwargs)
        with recorder.guard("a recompile"):
            reason = "\n".join(reasons)[:LONGEST_REASON] or "Dynamo gave no reason."
            found = Interruption(function_name(frame.f_code), reason, definition(frame.f_code))
            recorder.send(Trace(recompiles=(found,)))
        return reasons

    compiler = "torch._dynamo.output_graph:OutputGraph._call_user_compiler"
    logger = "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break"
    yield "graphs", wrapped(compiler, call_user_compiler, takes=("self", "gm"))
    yield "the graphs of other front ends", wrapped("torchblame.target.frontends.handed:working_on", working_on)
    yield "DDP's buckets", wrapped("torch._dynamo.backends.distributed:SubmodCompiler.compile_submod", compile_bucket)
    yield "graph breaks", wrapped(logger, log_graph_break, takes=("self", "code_options", "reason", "exc"))
    yield "skipped frames", wrapped(f"{_CONVERT}:_compile", compile_frame, takes=("code",))
    yield "recompiles", wrapped(f"{_CONVERT}:get_and_maybe_log_recompilation_reasons", recompile_reasons)


def _is_torchs_own(file: str) -> bool:
    """Dynamo's own stand-ins for Python's builtins, and a module's `__call__`, only pass on what the user wrote."""
    return owner(file) is Owner.TORCH and not file.endswith(_PASSING_ON) and "polyfills" not in file


def _record_graph(recorder: Recorder, subject: RecordedGraph, backend: str, where: tuple[Source, ...], gm: Any) -> None:
    graph = subject.origins
    recorder.of_graph(function=graph.name, source=where, backend=backend)
    for node in gm.graph.nodes:
        if node.name in graph.op_sources:
            graph.op_sources[node.name] = fx.with_torchs_line(node, graph.op_sources[node.name])
        elif source := getattr(node.meta.get("grapharg"), "source", None):
            is_parameter = isinstance(node.meta.get("example_value"), torch.nn.Parameter)
            is_state = is_parameter or "._buffers[" in source_name(source)
            subject.inputs[node.name] = readable(source), OpKind.PARAMETER if is_state else OpKind.INPUT
    recorder.of_graph(dynamo=fx.whole(subject, gm, readable=True))
