"""What the recorder sees of real compiles."""

import ast
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch._inductor import config, scheduler
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.exc import InductorError
from torch._inductor.lowering import lowerings

from torchblame.driver.report.pictures.folding import picture_of
from torchblame.model.trace import NodeKind, OpKind

aten = torch.ops.aten


def blend(x, weight):
    scaled = (x @ weight).exp()
    shares = scaled / scaled.sum(1, keepdim=True)
    return torch.cat([shares, shares @ weight])


def only_part(trace):
    assert trace.notes == ()
    (graph,) = trace.graphs
    (part,) = graph.parts
    return graph, part


def lines_of(fx, names):
    return {source.text for op in fx.ops if op.name in names for source in fx.sources(op)[:1]}


@pytest.mark.hooks
def test_a_fused_graph_from_source_line_to_kernel_and_its_files(traced, out):
    graph, part = only_part(traced(lambda: torch.compile(blend)(torch.rand(16, 32), torch.rand(32, 32))))
    assert (graph.function, graph.backend, part.name) == ("blend", "inductor", "forward")
    assert {node.kind for node in part.pre_fusion.nodes} == {NodeKind.EXTERN, NodeKind.PLAIN, NodeKind.NOP}
    (group,) = [node for node in part.post_fusion.nodes if node.members]
    assert (group.kind, group.writes) == (NodeKind.OUTER_LOOP, ())
    leaves = list(group.leaves())
    assert [leaf.reduction for leaf in leaves] == [True, False, False]
    assert [leaf.writes[0].value for leaf in leaves] == ["f32[16, 1]", "f32[16, 32]", "f32[16, 32]"]

    assert [kernel.language for kernel in part.kernels] == ["", "cpp", ""]
    kernel = part.kernels[1]
    leaves.insert(0, part.post_fusion.nodes[1])  # One C++ function holds all the loops between two extern calls.
    assert kernel.nodes == tuple(leaf.name for leaf in leaves)
    assert f"{kernel.name}(" in part.code
    assert "exp" in kernel.code
    assert lines_of(part.post_grad, {name for leaf in leaves for name in leaf.ops}) == {
        "scaled = (x @ weight).exp()",
        "shares = scaled / scaled.sum(1, keepdim=True)",
        "return torch.cat([shares, shares @ weight])",
    }
    assert [op.origin for op in part.post_grad.ops if op.target == "aten.exp.default"] == ["scaled"]

    files = {path.name: path.read_text() for path in (out / "graphs" / "0_blend" / "forward").iterdir()}
    assert "aten.exp.default" in files["fx_graph_readable.py"]
    assert "aten.exp.default" in files["fx_graph_transformed.py"]
    assert "OuterLoopFusedSchedulerNode" not in files["ir_pre_fusion.txt"]
    assert "OuterLoopFusedSchedulerNode" in files["ir_post_fusion.txt"]
    assert ast.parse(files["output_code.py"]).body
    assert "outer-loop fused · 3 members" in files["ir_post_fusion.dot"]
    assert "outer-loop fused · 3 members" in "".join(ElementTree.fromstring(files["ir_post_fusion.svg"]).itertext())
    assert "no-op" in "".join(ElementTree.fromstring(files["ir_pre_fusion.svg"]).itertext())


def test_a_copy_that_is_given_its_source_by_name(traced):
    def store(x, y):
        return aten.copy_.default(x, src=y.sin())

    graph, _ = only_part(traced(lambda: torch.compile(store)(torch.ones(2), torch.ones(2))))
    assert "aten.copy_.default" in {op.target for op in graph.dynamo.ops}


@pytest.mark.hooks
def test_a_backward_graph_with_dynamic_shapes(traced):
    def wave(x):
        bent = x.sin()
        return bent * 2

    x = torch.rand(5, 7, requires_grad=True)
    trace = traced(lambda: torch.compile(wave, dynamic=True)(x).sum().backward())
    (graph,) = trace.graphs
    forward, backward = graph.parts
    assert (trace.notes, forward.name, backward.name) == ((), "forward", "backward")
    assert {"aten.sin.default", "aten.cos.default"} <= {op.target for op in graph.joint.ops}
    (cosine,) = [op for op in backward.post_grad.ops if op.target == "aten.cos.default"]
    assert lines_of(backward.post_grad, [cosine.name]) == {"bent = x.sin()"}
    (node,) = backward.post_fusion.nodes
    assert cosine.name in node.ops
    assert [kernel.nodes for kernel in backward.kernels] == [(node.name,)]
    for value in (cosine.value, node.writes[0].value):
        assert [size.strip()[0] for size in value.removeprefix("f32[").split(",")] == ["s", "s"]


@pytest.mark.parametrize("count", [pytest.param(4, marks=pytest.mark.hooks), pytest.param(200, marks=pytest.mark.slow)])
def test_a_foreach_adam_step_folds_into_a_small_picture(traced, out, count):
    parameters = [nn.Parameter(torch.ones(2 + index % 3)) for index in range(count)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.Adam(parameters, lr=0.25, foreach=True)
    # Scalar code is built sooner, but needs a precompiled header of its own.
    trace = traced(torch.compile(optimizer.step, options={"cpp.simdlen": 1} if count > 100 else None))
    torch.testing.assert_close(parameters[-1].min().item(), 0.75, rtol=0, atol=1e-4)
    assert trace.notes == ()
    (graph,) = [graph for graph in trace.graphs if graph.parts]
    (part,) = graph.parts
    assert sum(op.kind is OpKind.PARAMETER for op in part.post_grad.ops) >= count
    assert any("_foreach_" in op.target for op in graph.dynamo.ops)
    leaves = {leaf.name for node in part.post_fusion.nodes for leaf in node.leaves()}
    assert {name for kernel in part.kernels for name in kernel.nodes} == leaves
    assert len(part.post_fusion.nodes) >= count
    (drawing,) = out.glob("graphs/*/forward/ir_post_fusion.svg")
    assert f"{count - 1} more parameters" in drawing.read_text()
    assert drawing.read_text().count('class="node"') < 10


@pytest.mark.hooks
def test_real_foreach_nodes_are_opaque(traced, out, monkeypatch):
    """The CPU backend is made to claim that it has them. It cannot generate their code, so the compile ends there."""
    monkeypatch.setattr(CppScheduling, "backend_features", {*CppScheduling.backend_features, BackendFeature.FOREACH})
    monkeypatch.setattr(scheduler.Scheduler, "can_fuse", lambda *args, **kwargs: False)
    tensors = [torch.rand(size, 3) for size in range(2, 42)]
    trace = traced(lambda: torch.compile(lambda: torch._foreach_sqrt(tensors))(), InductorError)
    graph, part = only_part(trace)
    (node,) = part.post_fusion.nodes
    assert (node.kind, node.writes) == (NodeKind.FOREACH, ())
    assert len({member.writes[0].value for member in node.members}) == 40
    (box,) = picture_of(graph, part, part.post_fusion).boxes
    assert (box.title, [row.label for row in box.rows]) == ("foreach · 40 members", ["_foreach_sqrt"])
    (drawing,) = out.glob("graphs/*/forward/ir_post_fusion.svg")
    assert "foreach · 40 members" in drawing.read_text()
    assert "f32[" not in drawing.read_text()


@pytest.mark.hooks
def test_a_template_and_nodes_of_unknown_kinds(traced, out):
    class Stranger(scheduler.BaseSchedulerNode):
        def __init__(self):
            pass

        def get_name(self):
            raise NotImplementedError("nameless")

    class EnoughError(Exception):
        pass

    def add_strangers(nodes):
        from torch._inductor import debug

        template, *rest = nodes
        debug.log_ir_post_fusion([template, scheduler.GroupedSchedulerNode.create(rest), Stranger()])
        raise EnoughError

    def product(a, b):
        return (a @ b).cumsum(0).sin()

    options = {"max_autotune": True, "max_autotune_gemm_backends": "CPP", "_post_fusion_custom_pass": add_strangers}
    a, b = torch.rand(2, 16, 32), torch.rand(2, 32, 32)
    trace = traced(lambda: torch.compile(product, options=options)(a, b), InductorError)
    template, group, stranger = trace.graphs[0].parts[0].post_fusion.nodes
    assert (template.kind, template.writes[0].value) == (NodeKind.TEMPLATE, "f32[2, 16, 32]")
    assert (group.kind, group.type) == (NodeKind.UNKNOWN, "GroupedSchedulerNode")
    assert NodeKind.EXTERN in {member.kind for member in group.members}
    assert (stranger.kind, stranger.type) == (NodeKind.UNKNOWN, "Stranger")
    assert "Could not record a Stranger of" in trace.notes[-1]
    drawing = next(out.glob("graphs/*/forward/ir_post_fusion.svg")).read_text()
    assert all(text in drawing for text in ("template", f"Node · {len(list(group.leaves()))} members", "Stranger"))


@pytest.mark.hooks
def test_a_crash_keeps_all_that_came_before_it(traced, out, monkeypatch):
    def drop_abs(graph):
        for node in graph.find_nodes(op="call_function", target=aten.abs.default):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)

    def broken(x):
        raise ZeroDivisionError("in a lowering")

    monkeypatch.setitem(lowerings, aten.tan.default, broken)
    with config.patch(post_grad_custom_post_pass=drop_abs):
        trace = traced(lambda: torch.compile(lambda x: x.abs().tan())(torch.rand(4)), InductorError)
    graph, part = only_part(trace)
    assert graph.failure.compiling
    assert "in a lowering" in graph.failure.message
    assert "in a lowering" in trace.failure.message
    assert [op.target for op in part.aot.ops[1:-1]] == ["aten.abs.default", "aten.tan.default"]
    assert [op.target for op in part.post_grad.ops[1:-1]] == ["aten.tan.default"]
    assert (part.pre_fusion, part.code) == (None, "")
    (run,) = [run for run in graph.passes if run.touched]
    assert (run.name, run.phase, run.touched) == ("drop_abs", "post-grad", ("abs_1", "tan"))
    assert [op.name for op in run.before.ops if op not in run.after.ops] == ["abs_1", "tan"]
    assert "in a lowering" in (out / "report.html").read_text()


@pytest.mark.hooks
def test_graph_breaks_and_recompiles_have_reasons_and_lines(traced):
    def talkative(x):
        x = x + 1
        print("halfway")
        return x * 2

    compiled = torch.compile(talkative, backend="eager")
    trace = traced(lambda: [compiled(torch.ones(3, dtype=dtype)) for dtype in (torch.float32, torch.int64)])
    assert len([graph for graph in trace.graphs if not graph.discarded]) == 4
    assert {found.source[0].text for found in trace.breaks} == {'print("halfway")'}
    assert "`print`" in trace.breaks[0].headline
    assert ["dtype mismatch" in found.reason for found in trace.recompiles] == [True, True]
    assert trace.recompiles[0].source[0].text == "def talkative(x):"
