"""Each switch inside Inductor changes what the compiler does."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from planting import EVERYTHING, NO_KERNELS, agrees, aten, gradients_agree, line_of, named
from torch._inductor import config, lowering, metrics
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

from torchblame.model.decisions.decision import layout_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Watch
from torchblame.model.source import Source
from torchblame.target.origins import Graph, _module_path


def two_tanh(x):
    first = torch.tanh(x)
    second = torch.tanh(x.t())
    return first + second


def code_of(function, *inputs):
    return lambda: "\n".join(run_and_get_code(torch.compile(function), *inputs)[1])


@pytest.fixture
def tanh_as_sin(monkeypatch):
    monkeypatch.setitem(lowering.lowerings, aten.tanh.default, lowering.lowerings[aten.sin.default])


def test_each_lowering_is_its_own_decision(under, tanh_as_sin, device):
    check = agrees(two_tanh, torch.randn(4, 4, device=device))
    right, outcome = under(EVERYTHING, check)
    first, second = (d for d in outcome.of(Kind.LOWERING) if d.name == "aten.tanh.default")
    assert not right
    assert (first.source[0].line, first.source[0].text) == (line_of(two_tanh, "first ="), "first = torch.tanh(x)")
    assert second.source[0].line == line_of(two_tanh, "second =")
    assert not under(NO_KERNELS.only([Kind.LOWERING], [second.id]), check)[0]
    right, outcome = under(EVERYTHING.without([first.id, second.id]), check)
    assert right
    assert set(outcome.refused) == {first.id, second.id}


def test_ids_survive_other_decisions_changing(under):
    def function(x):
        return F.silu(x).cos()

    check = agrees(function, torch.randn(4))
    before = under(NO_KERNELS, check)[1]
    after = under(NO_KERNELS.only([Kind.DECOMPOSITION, Kind.PASS]), check)[1]
    (cos,) = [id for id in before.refused if "aten.cos" in id]
    assert cos in after.refused
    assert set(before.refused) - set(after.refused)


def test_a_backward_lowering_has_the_forward_line_and_module(under, monkeypatch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList([torch.nn.Identity(), torch.nn.Sigmoid()])

        def forward(self, x):
            return self.layers[1](x)

    outcome = under(EVERYTHING, gradients_agree(Net(), torch.randn(4)))[1]
    backward = [decision for decision in outcome.of(Kind.LOWERING) if decision.direction == "backward"]
    assert {(d.source[0].text, d.source[0].module, d.graph) for d in backward} == {
        ("return self.layers[1](x)", "layers.1", "Net.forward")
    }


def test_dynamos_alias_for_a_python_module_is_not_shown_as_a_modules_path():
    alias = "G['__import_transformers_dot_models_dot_llama'].apply_rotary"
    assert _module_path({"nn_module_stack": {"1": (alias, torch.nn.Module)}}) is None


def test_one_direction_runs_eagerly(under, monkeypatch):
    monkeypatch.setitem(lowering.lowerings, aten.cos.default, lowering.lowerings[aten.sin.default])
    check = gradients_agree(lambda x: x.sin(), torch.randn(4))
    right, outcome = under(EVERYTHING, check)
    assert not right
    assert under(EVERYTHING.without([named(outcome, Kind.DIRECTION, "backward").id]), check)[0]
    assert not under(EVERYTHING.without([named(outcome, Kind.DIRECTION, "forward").id]), check)[0]


def drop_neg(graph):
    for node in graph.find_nodes(op="call_function", target=aten.neg.default):
        node.replace_all_uses_with(node.args[0])


def drop_neg_before_autograd(graph):
    for node in graph.find_nodes(op="call_method", target="neg"):
        node.replace_all_uses_with(node.args[0])


def negate(x):
    y = x.sin()
    y = y.neg()
    return y.exp()


@pytest.mark.parametrize(
    ("slot", "function", "phase"),
    [
        ("pre_grad_custom_pass", drop_neg_before_autograd, "pre-grad"),
        ("joint_custom_post_pass", drop_neg, "joint"),
        ("post_grad_custom_post_pass", drop_neg, "post-grad"),
    ],
)
def test_a_custom_pass_goes_by_its_own_name(under, slot, function, phase):
    check = agrees(negate, torch.randn(4))
    with config.patch({slot: function}):
        right, outcome = under(NO_KERNELS, check)
        guilty = named(outcome, Kind.PASS, function.__name__)
        assert not right
        assert guilty.detail == f"{phase} pass, set as {slot}"
        assert guilty.source[0].line == line_of(negate, "y.neg()")
        assert under(NO_KERNELS.without([guilty.id]), check)[0]


def test_a_pass_that_runs_in_two_phases_is_two_decisions(under):
    outcome = under(NO_KERNELS, agrees(negate, torch.randn(4)))[1]
    assert {d.detail for d in outcome.of(Kind.PASS) if d.name == "remove_noop_ops"} == {"joint pass", "post-grad pass"}
    assert not [d.name for d in outcome.decisions if "pass_pattern" in d.name]


def test_a_pattern_goes_by_its_real_name_and_no_sibling_takes_over(under):
    def attend(q, k, v):
        return torch.matmul(torch.matmul(q, k.transpose(-2, -1)).div(8**0.5).softmax(dim=-1), v)

    def fused():
        with torch.no_grad():
            torch.compile(attend)(*(torch.randn(2, 4, 8, 8) for _ in range(3)))
        return torch._dynamo.utils.counters["inductor"]["fuse_attention"]

    count, outcome = under(NO_KERNELS, fused)
    assert count == 1
    assert under(NO_KERNELS.without([named(outcome, Kind.PATTERN, "_sfdp_pattern").id]), fused)[0] == 0


def centre(x):
    y = x.exp()
    return y - y.sum(1, keepdim=True)


def test_one_fusion_can_be_refused(under, device):
    def two_sums(x):
        return x.sum(1), x.amax(1)

    def scheduled():
        metrics.reset()
        torch.compile(two_sums)(torch.randn(8, 64, device=device))
        return metrics.generated_kernel_count

    together, outcome = under(EVERYTHING, scheduled)
    fusion = named(outcome, Kind.FUSION)
    apart, refused = under(EVERYTHING.without([fusion.id]), scheduled)
    assert {"aten.sum.dim_IntList", "aten.amax.default"} <= set(fusion.ops)
    assert (together, apart, refused.refused) == (1, 2, (fusion.id,))
    assert under(EVERYTHING.only([Kind.FUSION], [fusion.id]), scheduled)[0] == 1


def test_an_outer_loop_fusion_is_called_that(under):
    def count():
        metrics.reset()
        torch.compile(centre)(torch.randn(8, 64))
        return len(metrics.cpp_outer_loop_fused_inner_counts)

    made, outcome = under(EVERYTHING, count)
    assert made == 1
    assert under(EVERYTHING.without([named(outcome, Kind.FUSION, "outer-loop").id]), count)[0] == 0


@pytest.mark.gpu
def test_foreach_grouping_is_a_fusion(under):
    code = code_of(lambda xs: torch._foreach_add(xs, 1), [torch.randn(n, device="cuda") for n in (3, 5)])
    grouped, outcome = under(EVERYTHING, code)
    apart = under(EVERYTHING.without([named(outcome, Kind.FUSION, "foreach").id]), code)[0]
    assert "triton_for_fused" in grouped
    assert "triton_for_fused" not in apart


def test_in_place_reuse_can_be_refused(under, device):
    code = code_of(lambda x: (x @ x).sin(), torch.randn(8, 8, device=device))
    reusing, outcome = under(EVERYTHING, code)
    assert "in_out_ptr" in reusing
    assert "in_out_ptr" not in under(EVERYTHING.without([named(outcome, Kind.INPLACE, "aten.sin").id]), code)[0]


def test_one_loop_can_be_left_scalar(under):
    def vectorized():
        metrics.reset()
        torch.compile(lambda x, y: (x.sin(), y.sum()))(torch.randn(64), torch.randn(128))
        return metrics.generated_cpp_vec_kernel_count

    both, outcome = under(EVERYTHING, vectorized)
    if not outcome.of(Kind.VECTORIZATION) and not both:
        pytest.skip("Inductor has no vector instructions for this CPU")
    assert both == 2
    assert under(EVERYTHING.without([named(outcome, Kind.VECTORIZATION, "aten.sum").id]), vectorized)[0] == 1


def test_cuda_graphs_are_not_even_considered_when_off(under):
    def skips():
        torch.compile(negate, mode="reduce-overhead")(torch.randn(4))
        return torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]

    with config.patch(graph_partition=False):
        considered, outcome = under(NO_KERNELS, skips)
        assert considered == 1
        assert under(NO_KERNELS.without([named(outcome, Kind.CUDAGRAPHS).id]), skips)[0] == 0


@pytest.mark.gpu
def test_cuda_graphs_are_not_recorded_when_off(under):
    from torch._inductor.cudagraph_trees import get_manager

    def recorded():
        compiled = torch.compile(negate, mode="reduce-overhead")
        for _ in range(3):
            compiled(torch.randn(4, device="cuda"))
        return get_manager(0, create_if_none_exists=False) is not None

    was, outcome = under(EVERYTHING, recorded)
    assert was
    assert not under(EVERYTHING.without([named(outcome, Kind.CUDAGRAPHS).id]), recorded)[0]


def test_writing_a_mutated_input_back_has_the_line_of_the_mutation(under):
    def update(x, state):
        y = x.sin()
        state.add_(1)
        return y

    outcome = under(EVERYTHING, lambda: torch.compile(update)(torch.ones(2), torch.ones(2)))[1]
    copy = named(outcome, Kind.LOWERING, "aten.copy_.default")
    assert [source.line for source in copy.source] == [line_of(update, "add_")]


def assigns(x, y):
    first = y.tanh()
    out = x.sin()
    out[1] = first
    out.diagonal().zero_()
    return out.cos()


def sharpens(x, y):
    first = y.tanh()
    shares = (x / first.sum()).softmax(-1)
    return shares.cos()


def overwrites(x, y):
    first = y.tanh()
    value = x.cos() + first
    x.copy_(value)


@pytest.mark.parametrize(
    ("function", "op", "text", "provenance"),
    [
        (assigns, "select_scatter", "out[1] =", 0),
        (assigns, "copy_", "zero_", 0),
        (overwrites, "copy_", "copy_", 0),
        (sharpens, "amax", "softmax", 0),
        (sharpens, "amax", "softmax", 1),
    ],
)
def test_a_node_that_replaces_another_has_its_line(under, function, op, text, provenance):
    with config.patch({"trace.provenance_tracking_level": provenance}):
        outcome = under(EVERYTHING, lambda: torch.compile(function)(torch.ones(4, 8), torch.ones(8)))[1]
    made = [each for each in outcome.of(Kind.LOWERING) if each.name == f"aten.{op}.default"]
    assert {each.source[0].line for each in made} == {line_of(function, text)}


def test_the_origin_of_a_replaced_node_does_not_keep_its_graph_from_being_pickled(under):
    class Local(torch.nn.Module):
        def forward(self, x):
            return sharpens(x, x)

    metas, model = [], torch.nn.Sequential(Local())
    with config.patch(post_grad_custom_post_pass=lambda graph: metas.extend(node.meta for node in graph.nodes)):
        under(EVERYTHING, lambda: torch.compile(model)(torch.ones(4, 8)))
    ours = [meta["torchblame_replaced"] for meta in metas if "torchblame_replaced" in meta]
    assert ours
    assert len(pickle.loads(pickle.dumps(ours))) == len(ours)


def test_a_node_of_unknown_origin_has_no_line_and_keeps_its_stored_name():
    graph = Graph("f", "f", (), op_sources={"first": (Source("m.py", 1, "first = y.tanh()"),)}, anchors={-1: "first"})
    node = torch.fx.Graph().call_function(aten.ones.default, ([2],))
    assert graph.sources_of([node]) == ()
    assert graph.node_keys([node]) == {node: "first/aten.ones.default"}


def test_a_kernel_that_reads_a_view_of_random_numbers_is_not_taken_for_wrong(under, tanh_as_sin):
    def attend(weights, values):
        return (F.dropout(weights.softmax(-1), 0.5) @ values).tanh()

    inputs = torch.randn(2, 2, 8, 8), torch.randn(2, 2, 8, 8)
    with config.patch(fallback_random=True):
        _, outcome = under(EVERYTHING.watching(Watch.KERNELS), lambda: torch.compile(attend)(*inputs))
    assert ["aten.tanh.default" in kernel.ops for kernel in outcome.kernels if kernel.wrong] == [True]


def test_an_op_that_is_left_to_aten_can_be_given_the_layout_of_the_convolutions(under):
    def padded(images, weight):
        return F.conv2d(torch.cumsum(images.relu(), 2), weight)

    def strides():
        seen = []

        class Watching(TorchDispatchMode):
            ignore_compile_internals = classmethod(lambda cls: True)

            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                seen.extend([args[0].stride()] if op is aten.cumsum.default else [])
                return op(*args, **(kwargs or {}))

        compiled = torch.compile(padded)
        torch.testing.assert_close(compiled(images, weight), padded(images, weight))
        with Watching():
            compiled(images, weight)
        return seen

    images, weight = torch.randn(1, 2, 4, 3), torch.randn(2, 2, 1, 1)
    left_to_aten = EVERYTHING.without(["lowering:*/aten.cumsum.default"])
    assert under(left_to_aten, strides)[0] == [(24, 12, 3, 1)]
    assert under(left_to_aten.without([layout_id("aten.cumsum.default")]), strides)[0] == [(24, 1, 6, 2)]
