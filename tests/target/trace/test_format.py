"""trace.json, and the pieces that it is put together from."""

import json

import pytest

from torchblame.driver.report.tracefiles import files_of
from torchblame.model.errors import UsageError
from torchblame.model.trace import Kernel, NodeKind, Part, Trace, TracedGraph, assembled, load, stored


def test_a_trace_of_format_1_still_loads(sample):
    first = sample.graphs[0]
    forward, backward = first.parts
    assert (sample.format, first.function, backward.name) == (1, "Gate.forward", "backward")
    assert NodeKind.FUSED in {node.kind for node in forward.post_fusion.nodes}
    (sigmoid,) = [op for op in forward.post_grad.ops if op.target == "aten.sigmoid.default"]
    assert forward.post_grad.sources(sigmoid)[0].text == "gate = torch.sigmoid(h)"
    assert sample.breaks[0].source[0].text.startswith("print(")
    assert load(stored(sample)) == sample
    files, problem = files_of(sample)
    assert problem is None
    assert b"<svg" in files["graphs/0_Gate.forward/backward/ir_post_fusion.svg"]


def test_unknown_fields_are_ignored_and_a_newer_format_is_refused(sample):
    content = json.loads(stored(sample))
    assert load(json.dumps(content | {"added_later": 1}).encode()) == sample
    with pytest.raises(UsageError, match="format 2, from a newer torchblame"):
        load(json.dumps(content | {"format": 2}).encode())


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b'{"format": 1, "graphs": 3}'])
def test_what_is_not_a_trace_is_refused(content):
    with pytest.raises(UsageError, match="not a trace"):
        load(content)


def test_pieces_are_merged_by_process_and_a_torn_one_is_dropped():
    def piece(process, kernel):
        return stored(
            Trace(graphs=(TracedGraph("f#0", process, parts=(Part("forward", kernels=(Kernel(kernel, ()),)),)),))
        )

    trace = assembled([piece(1, "a"), piece(2, "b"), piece(1, "c"), piece(1, "d")[:-9]])
    assert [[kernel.name for kernel in graph.parts[0].kernels] for graph in trace.graphs] == [["a", "c"], ["b"]]
