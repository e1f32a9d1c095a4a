"""AOTAutograd's joint, forward and backward graphs, and their hand-over to Inductor."""

from collections.abc import Callable
from typing import Any

from torchblame.model.trace import OpKind
from torchblame.target.decisions.dynamo.traits import readable
from torchblame.target.patching import wrapped
from torchblame.target.replacements import noting_replacements
from torchblame.target.trace import fx
from torchblame.target.trace.recorder import Hooks, RecordedGraph, Recorder

_COMPILE_FX = "torch._inductor.compile_fx"


def hooks(recorder: Recorder) -> Hooks:
    # The backward is compiled at the first backward(), long after Dynamo has returned.
    backwards: dict[int, tuple[RecordedGraph, str | None]] = {}

    def compile_traced(original: Callable[..., Any], state: Any, capture: Any, *args: Any, **kwargs: Any) -> Any:
        if subject := recorder.subject:
            with recorder.guard("AOTAutograd's graph"):
                gm = capture.graph_module
                subject.origins.learn_anchors(gm.graph.nodes)
                _name_inputs(subject, gm, state.aot_config)
                if state.needs_autograd:
                    recorder.of_graph(joint=fx.whole(subject, gm))
                else:
                    subject.awaited = subject.new_part("forward"), None
                    recorder.of_part(subject.awaited[0], aot=fx.whole(subject, gm, readable=True))
        return original(state, capture, *args, **kwargs)

    def partition(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if subject := recorder.subject:
            with recorder.guard("the forward and backward graphs"):
                subject.awaited = names = subject.new_part("forward"), subject.new_part("backward")
                for name, gm in zip(names, result[:2], strict=True):
                    recorder.of_part(name, aot=fx.whole(subject, gm, readable=True))
        return result

    def graph_and_part(number: int | None, is_backward: bool) -> tuple[RecordedGraph | None, str | None]:
        subject, part = recorder.subject, None
        if is_backward and number is not None:
            subject, part = backwards.get(number, (subject, None))
        elif subject and subject.awaited:
            (part, backward), subject.awaited = subject.awaited, None
            if number is not None and backward:
                backwards[number] = subject, backward
        return subject, part or (subject.new_part("backward" if is_backward else "forward") if subject else None)

    def compile_inner(original: Callable[..., Any], gm: Any, *args: Any, **kwargs: Any) -> Any:
        subject, part = graph_and_part(kwargs.get("graph_id"), bool(kwargs.get("is_backward")))
        with recorder.within(subject, part):
            if subject and part:
                # For inference, the joint passes have run since AOTAutograd's graph was recorded.
                with recorder.guard("the graph that Inductor was given"):
                    recorder.of_part(part, aot=fx.whole(subject, gm, readable=True))
            return original(gm, *args, **kwargs)

    def lower(original: Callable[..., Any], lowering: Any, *args: Any) -> Any:
        if recorder.subject and recorder.part:
            with recorder.guard("the post-grad graph"):
                recorder.of_lowering(lowering, post_grad=fx.whole(recorder.subject, lowering.module, readable=True))
        return original(lowering, *args)

    second_stage = "torch._functorch.aot_autograd:aot_stage2_compile"
    partitioner = "torch._functorch._aot_autograd.graph_compile:_aot_stage2a_partition"
    yield "AOTAutograd's graphs", wrapped(second_stage, compile_traced, takes=("aot_state", "aot_graph_capture"))
    yield "forward and backward graphs", wrapped(partitioner, partition)
    yield "Inductor's work", wrapped(f"{_COMPILE_FX}:_compile_fx_inner", compile_inner, takes=("gm",))
    yield "the lines of replaced nodes", noting_replacements()
    yield "post-grad graphs", wrapped("torch._inductor.graph:GraphLowering.run", lower, takes=("self",))


def _name_inputs(subject: RecordedGraph, gm: Any, config: Any) -> None:
    """Notes the user's name for each input. torch lists the sources of the graph's attributes first, then of inputs."""
    sources = config.aot_autograd_arg_pos_to_source or ()
    parameters = {name for name, kind in subject.inputs.values() if kind is OpKind.PARAMETER}
    for position, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        description = node.meta.get("desc")
        kind = type(description).__name__
        is_attribute = kind in ("ParamAOTInput", "BufferAOTInput")
        index = config.num_params_buffers + description.idx if kind == "PlainAOTInput" else position
        if (is_attribute or kind == "PlainAOTInput") and index < len(sources) and sources[index]:
            name = readable(sources[index])
            subject.inputs[node.name] = name, OpKind.PARAMETER if is_attribute or name in parameters else OpKind.INPUT
