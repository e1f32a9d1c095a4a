"""Compiles a Dynamo graph as far as Inductor's input, and runs the result op by op under an interceptor."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from torchblame.model.checks.mismatch import Seen
from torchblame.target.compare.reference.graphs import all_nodes
from torchblame.target.crossref.fakes.operators import operator_of, overloads
from torchblame.target.crossref.interception import OpInterceptor
from torchblame.target.patching import resolve


def compile_decomposed(
    graph: Any, example_inputs: list[Any], interceptor: OpInterceptor, *, rescue_dropped: bool
) -> Callable[..., Any]:
    """Compiles the graph with Inductor's decompositions and partitioner, to run op by op under `interceptor`.

    With `rescue_dropped`, a graph from which AOTAutograd drops a custom op makes its first call as Dynamo traced it.
    That is the only way to see such an op run without running any op twice.
    """
    dropped = _custom_ops(graph)

    def compile_part(part: Any, _inputs: list[Any]) -> Callable[..., Any]:
        dropped.subtract(_custom_ops(part))

        def run(inputs: list[Any]) -> Any:
            return interceptor.run_graph(part, Seen.DECOMPOSED, inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    with functorch_config.patch(unlift_effect_tokens=True):
        decomposed: Callable[..., Any] = aot_autograd(
            fw_compiler=compile_part,
            decompositions=resolve("torch._inductor.decomposition:select_decomp_table")(),
            partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
            keep_inference_input_mutations=True,
        )(graph, example_inputs)
    if not (rescue_dropped and +dropped):
        return decomposed
    called = False

    def run_traced_first(*inputs: Any) -> Any:
        nonlocal called
        if called:
            return decomposed(*inputs)
        called = True
        return interceptor.run_graph(graph, Seen.EAGER, list(inputs))

    return run_traced_first


def _custom_ops(graph: Any) -> Counter[str]:
    """Counts calls by op, without the overload. A mutating op appears as the argument of a wrapper."""
    ops = (next(overloads(each), None) for node in all_nodes(graph) for each in (node.target, *node.args[:2]))
    return Counter(str(op.overloadpacket) for op in ops if op is not None and operator_of(op).custom)
