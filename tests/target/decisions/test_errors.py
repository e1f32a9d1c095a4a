"""PYTEST_DONT_REWRITE, since the text of a bare `assert` is under test."""

import os
import subprocess
import sys

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from planting import NO_KERNELS
from torch._inductor import lowering

from torchblame.model import limits
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan, Rung, Watch
from torchblame.model.decisions.settings import SETTINGS, Setting, may_flip, may_undo
from torchblame.target.failures import describe

AOT = Plan(Rung.AOT_AUTOGRAD)
compiles_dual_tensors = pytest.mark.skipif(torch.__version__ >= "2.16", reason="Dynamo leaves them to eager")


def failure_of(under, function, plan=AOT):
    def run():
        try:
            function()
        except Exception as error:
            return describe(error)
        pytest.fail("it did not raise")

    return under(plan, run)[0]


def leaf(*shape):
    return torch.randn(*shape or (4,), requires_grad=True)


def test_a_bare_assert_in_a_lowering_is_told_with_its_op_and_its_data_dependent_size(under, monkeypatch):
    def refuse(x):
        assert x is None

    def picked(x):
        rows = x.nonzero()
        return rows.neg()

    monkeypatch.setitem(lowering.lowerings, torch.ops.aten.neg.default, refuse)
    failure = failure_of(under, lambda: torch.compile(picked, fullgraph=True)(torch.ones(3, 2)), Plan())
    assert str(failure).endswith("while compiling: AssertionError: assert x is None")
    assert failure.call == "aten.neg.default(int64[u0, 2])"
    assert failure.raised_at.endswith("in refuse")
    assert failure.source[0].text == "return rows.neg()"
    assert [(each.symbol, each.source[0].text) for each in failure.data_dependent] == [("u0", "rows = x.nonzero()")]
    assert failure.limit is None


def test_an_error_of_a_fake_kernel_is_told_in_its_own_words(under):
    failure = failure_of(under, lambda: torch.compile(lambda x: x + torch.ones(5))(torch.ones(4)))
    assert "broadcast" in str(failure)
    assert (failure.call, failure.limit, failure.data_dependent) == ("add(float32[4], float32[5])", None, ())


def test_a_cpp_error_is_told_by_the_compilers_first_complaint():
    output = "k.cpp: In function 'void kernel()':\nk.cpp:7:3: error: 'tmp2' was not declared\nk.cpp:9:1: error: more"
    error = torch._inductor.exc.CppCompileError(["g++", "k.cpp"], output)
    error.__cause__ = subprocess.CalledProcessError(1, "g++")
    assert str(describe(error, compiling=True)) == "CppCompileError while compiling: error: 'tmp2' was not declared"


def test_an_error_that_the_program_was_handling_is_not_taken_for_the_cause(under):
    def run():
        try:
            raise KeyError("unrelated")
        except KeyError:
            torch.compile(lambda x: x + torch.ones(5))(torch.ones(4))

    assert "unrelated" not in failure_of(under, run).gist


def smooth(x):
    return x.sin().exp()


def double_backward():
    x = leaf()
    torch.autograd.grad(torch.compile(smooth)(x).sum(), x, create_graph=True)[0].sum().backward()


def donated():
    run = torch.compile(lambda x: (x @ x).sin() @ x)
    run(leaf(4, 4)).sum().backward()
    run(leaf(4, 4)).sum().backward(retain_graph=True)


def one_after_the_other():
    for loss in torch.compile(lambda x, y: (x.sin().sum(), y.cos().sum()))(leaf(), leaf()):
        loss.backward()


def dual():
    with forward_ad.dual_level():
        torch.compile(smooth)(forward_ad.make_dual(leaf(), torch.ones(4)))


def batched():
    y = torch.compile(smooth)(x := leaf())
    torch.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(torch.eye(4))


def aliased():
    torch.compile(lambda a, b: a.mul_(2).sum() + b.sum())(x := torch.ones(4), x.view(torch.int32))


def branching():
    torch.compile(lambda x: x + 1 if x.sum() > 0 else x, fullgraph=True)(torch.ones(4))


def printing():
    torch.compile(lambda x: print(x) or x + 1, fullgraph=True)(torch.ones(4))


def counting():
    torch.compile(lambda x: x + 1 if len(x.nonzero()) > 2 else x, fullgraph=True)(torch.ones(4))


def recompiling():
    run = torch.compile(lambda x, name: x + len(name), fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        run(torch.ones(2), "a")
        run(torch.ones(2), "bb")


@pytest.mark.parametrize(
    ("program", "limit"),
    [
        (double_backward, limits.DOUBLE_BACKWARD),
        (donated, limits.DONATED_BUFFERS),
        (one_after_the_other, limits.BACKWARD_TWICE),
        pytest.param(dual, limits.FORWARD_AD, marks=compiles_dual_tensors),
        (batched, limits.TRANSFORMED_BACKWARD),
        (aliased, limits.MUTATED_ALIASES),
        (branching, limits.UNTRACEABLE),
        (printing, limits.UNTRACEABLE),
        (counting, limits.BRANCH_ON_SIZE),
        (recompiling, limits.RECOMPILE_LIMIT),
    ],
)
def test_a_limit_is_recognised(under, program, limit):
    failure = failure_of(under, program)
    assert failure.limit.name.startswith(limit.name)
    assert set(limit.advice) <= set(failure.limit.advice)
    assert not failure.could_be_a_check


def twice_in_eager():
    loss = smooth(leaf()).sum()
    loss.backward()
    loss.backward()


def raising():
    def check(x):
        raise ValueError("double backward is not supported")

    torch.compile(check, fullgraph=True)(torch.ones(2))


@pytest.mark.parametrize("program", [twice_in_eager, raising])
def test_a_like_error_from_elsewhere_is_no_limit(under, program):
    assert failure_of(under, program).limit is None


def with_features(x):
    features = x.sin()
    return features.square().sum() + features.sum(), features


def by_grad(loss, features):
    return torch.autograd.grad(loss, features, allow_unused=True)[0]


def by_retaining(loss, features):
    features.retain_grad()
    loss.backward()
    return features.grad


def by_hook(loss, features):
    seen = []
    features.register_hook(lambda gradient: seen.append(gradient))
    loss.backward()
    return next(iter(seen), None)


@pytest.mark.parametrize("read", [by_grad, by_retaining, by_hook])
def test_a_gradient_between_outputs_is_noticed_and_a_split_mends_it(under, read):
    x, plan = leaf(), AOT.watching(Watch.EAGER)

    def run():
        return read(*torch.compile(with_features, fullgraph=True)(x))

    outcome = under(plan, run)[1]
    (limit,) = outcome.of(Kind.LIMIT)
    assert limit.source[0].text == "features = x.sin()"
    assert outcome.failure.what == "wrong gradient"

    gradient, outcome = under(plan.without([limit.id]), run)
    torch.testing.assert_close(gradient, read(*with_features(x)))
    assert (outcome.passed, outcome.refused) == (True, (limit.id,))


def side_by_side(x):
    features = x.sin()
    return (x.cos() + features.detach()).expand_as(features).sum(), features


@pytest.mark.parametrize(
    ("function", "read"),
    [
        (with_features, lambda loss, features: loss.backward()),
        (with_features, lambda loss, features: by_retaining(features.sum(), features)),
        (side_by_side, lambda loss, features: by_retaining(loss + features.sum(), features)),
    ],
    ids=["not asked for", "not through the other", "not computed from it"],
)
def test_a_gradient_that_is_as_in_eager_is_left_alone(under, function, read):
    outcome = under(AOT.watching(Watch.EAGER), lambda: read(*torch.compile(function)(leaf())))[1]
    assert (outcome.passed, outcome.of(Kind.LIMIT)) == (True, [])


@compiles_dual_tensors
def test_dropped_tangents_are_noticed_and_kept_without_the_graph(under):
    def run():
        with forward_ad.dual_level():
            result = torch.compile(smooth)(forward_ad.make_dual(torch.ones(4), torch.ones(4)))
            return forward_ad.unpack_dual(result).tangent

    assert under(AOT, run)[1].of(Kind.LIMIT) == []
    tangent, outcome = under(Plan(), run)
    (limit,) = outcome.of(Kind.LIMIT)
    assert tangent is None
    assert under(Plan().without([limit.id]), run)[0] is not None


def changes(outcome):
    return {each.detail.partition("config.")[2] for each in outcome.of(Kind.SETTING) if each.is_foreign}


def test_the_scripts_own_changes_are_offered_to_be_undone(under):
    def run(**options):
        return lambda: torch.compile(smooth, dynamic=True, fullgraph=True, **options)(leaf()).sum().backward()

    assert changes(under(NO_KERNELS, run())[1]) == set()
    with torch._dynamo.config.patch(capture_scalar_outputs=True, error_on_recompile=True, verbose=True):
        outcome = under(Plan(Rung.DYNAMO), run(options={"aggressive_fusion": True, "fallback_random": True}))[1]
    assert changes(outcome) == {"capture_scalar_outputs = False", "aggressive_fusion = False"}


def test_they_are_offered_when_dynamo_raises_before_any_graph(under):
    def refused():
        with pytest.raises(torch._dynamo.exc.Unsupported):
            printing()

    with torch._dynamo.config.patch(specialize_int=True):
        outcome = under(AOT, refused)[1]
    assert changes(outcome) == {"specialize_int = False"}


@pytest.mark.slow
def test_a_change_through_the_environment_is_offered_to_be_undone():
    code = "from torchblame.target.decisions.discovery import undoing; print(*undoing({}))"
    variables = {"TORCHINDUCTOR_PERMUTE_FUSION": "1", "TORCHINDUCTOR_MAX_AUTOTUNE": "0"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, text=True)
    assert printed.split() == [Setting("inductor.permute_fusion", False).id]


def test_the_settings_that_are_read_can_all_be_flipped_at_once(under):
    def run():
        torch.compile(smooth)(leaf()).sum().backward()

    table = {setting.id for setting in SETTINGS}
    assert {each.id for each in under(NO_KERNELS, run)[1].of(Kind.SETTING)} <= table
    read = {each.id for each in under(NO_KERNELS.watching(Watch.SETTINGS), run)[1].of(Kind.SETTING)} - table
    assert Setting("dynamo.capture_scalar_outputs", True).id in read
    assert Setting("functorch.treat_parameters_as_free_to_save", False).id in read
    outcome = under(NO_KERNELS.without(read), run)[1]
    assert (outcome.passed, outcome.backends, outcome.fallbacks) == (True, ("inductor",), ())


@pytest.mark.parametrize(
    "name",
    [
        "dynamo.suppress_errors",
        "dynamo.disable",
        "dynamo.error_on_recompile",
        "dynamo.fail_on_recompile_limit_hit",
        "inductor.size_asserts",
        "inductor.nan_asserts",
        "inductor.force_disable_caches",
        "inductor.fx_graph_remote_cache",
        "inductor.trace.enabled",
        "inductor.fallback_by_default",
        "functorch.check_custom_op_aliasing",
    ],
)
def test_a_setting_that_hides_a_failure_or_reaches_outside_is_never_changed(name):
    assert not any(may(Setting(name, value)) for may in (may_flip, may_undo) for value in (True, False))
