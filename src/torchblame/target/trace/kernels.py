"""Each kernel launch with the nodes that it runs, and the generated module."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torchblame.model.trace import Kernel
from torchblame.target.decisions.inductor.lowerings import leaves_in
from torchblame.target.decisions.triton.kernels import noting_foreach_nodes, schedule_of
from torchblame.target.patching import resolve, wrapped
from torchblame.target.trace.recorder import Hooks, Recorder

_BACKENDS = {
    "cpp": "torch._inductor.codegen.cpp:CppScheduling",
    "triton": "torch._inductor.codegen.triton:TritonScheduling",
}


def hooks(recorder: Recorder) -> Hooks:
    def define(language: str, original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
        name = original(backend, *args, **kwargs)
        if recorder.part:
            with recorder.guard("a kernel"):
                code, nodes = args[0], schedule_of(args[-1], args[1])
                code = code.replace("Placeholder.", "").replace("KERNEL_NAME", name).replace("DESCRIPTIVE_NAME", name)
                recorder.of_lowering(kernels=(Kernel(name, _names(nodes), language, code.strip()),))
        return name

    def call_extern(original: Callable[..., Any], scheduler: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.part:
            with recorder.guard("an extern kernel"):
                operation = node.get_nodes()[0].node
                # These only pick one result out of a tuple.
                if not isinstance(operation, resolve("torch._inductor.ir:MultiOutput")):
                    name = getattr(operation, "python_kernel_name", None) or type(operation).__name__
                    recorder.of_lowering(kernels=(Kernel(str(name), _names([node])),))
        return original(scheduler, node, *args, **kwargs)

    def build(original: Callable[..., Any], lowering: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.part:
            with recorder.guard("the generated code"):
                recorder.of_lowering(lowering, code=module.value)
        return original(lowering, module, *args, **kwargs)

    for language, backend in _BACKENDS.items():
        yield f"{language} kernels", wrapped(f"{backend}.define_kernel", functools.partial(define, language))
    yield "foreach kernels", noting_foreach_nodes()
    yield "extern kernels", wrapped("torch._inductor.scheduler:Scheduler.codegen_extern_call", call_extern)
    yield "generated code", wrapped("torch._inductor.graph:GraphLowering._compile_to_module_lines", build)


def _names(nodes: Iterable[Any]) -> tuple[str, ...]:
    return tuple(leaf.get_name() for leaf in leaves_in(nodes))
