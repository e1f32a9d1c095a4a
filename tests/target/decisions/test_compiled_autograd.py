import pytest
import torch
from planting import line_of, named
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters

import torchblame
from torchblame.model.decisions.decision import CAPTURE, COMPILE_CAPTURED
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import UNCOMPILED, Plan, Watch
from torchblame.model.protocol.events import Met
from torchblame.target.decisions.compiled_autograd import gradient_hooks, gradients
from torchblame.target.decisions.compiled_autograd.engine import remember_forward_lines
from torchblame.target.decisions.switchboard import Switchboard

POLICIES = ["static", "duck", "dynamic"]


@pytest.fixture(autouse=True)
def forget_captures():
    torch._dynamo.reset()
    compiled_autograd.reset()
    counters.clear()
    yield
    torch.set_anomaly_enabled(False)


def loss_of(x, w):
    hidden = (x @ w).tanh()
    left = hidden.sin()
    right = hidden.exp()
    return (left * right).sum()


def gradient(context, rows=3, inner=4, columns=5, mark=False):
    generator = torch.Generator().manual_seed(rows)
    x, w = torch.randn(rows, inner, generator=generator), torch.randn(inner, columns, generator=generator)
    if mark:
        torch._dynamo.mark_dynamic(x, 0)
    loss = loss_of(x, w.requires_grad_())
    with context:
        loss.backward()
    return w.grad


def captured():
    compiled_autograd.reset()
    gradient(compiled_autograd._enable(lambda gm: torch.compile(gm, backend="eager")))
    return counters["compiled_autograd"]["captures"]


def test_capturing_and_compiling_are_separate_switches(under):
    captures, outcome = under(Plan(), captured)
    assert (captures, named(outcome, Kind.GRAPH).name) == (1, "the captured backward")
    captures, outcome = under(Plan().without([COMPILE_CAPTURED]), captured)
    assert (captures, outcome.of(Kind.GRAPH)) == (1, [])
    assert under(Plan().without([CAPTURE]), captured)[0] == 0
    assert under(UNCOMPILED, captured)[0] == 0


def test_a_captured_graph_keeps_its_id_from_run_to_run(under):
    assert len({named(under(Plan(), captured)[1], Kind.GRAPH).id for _ in range(2)}) == 1


def test_captured_ops_know_their_autograd_node_and_forward_line(under):
    remember_forward_lines()
    outcome = under(Plan().watching(Watch.FORWARD_LINES), captured)[1]
    lines = {name: op.source[0].line for op in outcome.of(Kind.OP) for name in op.ops}
    assert lines["SinBackward0"] == line_of(loss_of, "sin()")
    assert lines["ExpBackward0"] == line_of(loss_of, "exp()")
    assert lines["TanhBackward0"] == line_of(loss_of, "tanh()")


def test_a_hook_that_raises_in_the_captured_graph_is_named(under):
    def fussy(gradient):
        raise ValueError

    def run():
        y = torch.ones(2, requires_grad=True).sin()
        y.register_hook(fussy)
        with pytest.raises(ValueError), compiled_autograd._enable(torch.compile):
            y.sum().backward()

    capture = named(under(Plan().without([COMPILE_CAPTURED]), run)[1], Kind.COMPILED_AUTOGRAD, "capture")
    assert (capture.ops[:2], capture.source[0].line) == (("hook fussy", "SinBackward0"), line_of(fussy, "def"))


def test_gradients_flow_alike_through_the_engine_and_a_captured_graph():
    def flows(context):
        events = []
        with gradients.watched(events.append):
            gradient(context)
        return sorted((event.flow.place, event.flow.node, event.flow.digest) for event in events)

    ordinary = flows(torch.enable_grad())
    assert len(ordinary) == 14
    assert flows(compiled_autograd._enable(lambda gm: gm)) == ordinary


@pytest.fixture
def fake_sizes(monkeypatch):
    """The sizes of the matrices that each capture was given, as it saw them."""
    seen = []
    begin = compiled_autograd.AutogradCompilerInstance.begin_capture

    @torch.compiler.disable
    def spy(*args):
        result = begin(*args)
        seen.extend([str(size) for size in x.shape] for x in result[1] if x.dim() == 2)
        return result

    monkeypatch.setattr(compiled_autograd.AutogradCompilerInstance, "begin_capture", spy)
    return seen


@pytest.mark.parametrize(("policy", "symbols"), [("static", 0), ("duck", 1), ("dynamic", 2)])
def test_the_symbols_of_a_square_input(fake_sizes, policy, symbols):
    gradient(torchblame.compiled_autograd(policy, backend="eager"), 4, 4, 4)
    assert {len({size for size in sizes if not size.isdigit()}) for sizes in fake_sizes} == {symbols}


def test_static_is_the_default_and_leaves_a_marked_dimension_symbolic(fake_sizes):
    gradient(torchblame.compiled_autograd(backend="eager"), mark=True)
    assert ["3", "5"] in fake_sizes
    assert [sizes[1] for sizes in fake_sizes if not sizes[0].isdigit()] == ["4"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("mark", [False, True])
def test_a_size_that_keeps_changing_stops_recompiling(policy, mark):
    for rows in range(6, 11):
        actual = gradient(torchblame.compiled_autograd(policy, backend="eager"), rows, mark=mark)
        torch.testing.assert_close(actual, gradient(torch.enable_grad(), rows))
    assert 1 <= counters["stats"]["unique_graphs"] <= 2


def test_the_policy_is_a_decision(under, fake_sizes):
    duck = named(under(Plan(), captured)[1], Kind.DUCK_SIZING, "backward")
    assert not any(size.isdigit() for sizes in fake_sizes for size in sizes)
    fake_sizes.clear()
    under(Plan().without([duck.id]), captured)
    assert {size for sizes in fake_sizes for size in sizes} == {"3", "4", "5"}


@pytest.mark.parametrize("policy", POLICIES)
def test_gradients_are_right_for_equal_and_then_unequal_sizes(policy):
    for sizes in [(4, 4, 4), (4, 4, 4), (6, 4, 4), (3, 5, 7), (4, 4, 4)]:
        actual = gradient(torchblame.compiled_autograd(policy, backend="aot_eager"), *sizes)
        torch.testing.assert_close(actual, gradient(torch.enable_grad(), *sizes))
    assert counters["compiled_autograd"]["captures"] >= 1
    assert counters["stats"]["unique_graphs"] >= 1


def test_the_default_backend_gives_right_gradients(device):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    loss = x.sin().sum()
    with torchblame.compiled_autograd():
        loss.backward()
    torch.testing.assert_close(x.grad, x.cos())
    assert counters["compiled_autograd"]["captures"] == 1


def test_it_leaves_torch_as_it_was_and_refuses_an_unknown_policy():
    before = compiled_autograd.AutogradCompilerInstance.wrap_fake
    gradient(torchblame.compiled_autograd(backend="eager"))
    assert compiled_autograd.AutogradCompilerInstance.wrap_fake is before
    assert not compiled_autograd.compiled_autograd_enabled
    with pytest.raises(ValueError, match="'static', 'duck', 'dynamic'"):
        torchblame.compiled_autograd("fixed")


def clipped(gradient):
    gradient.mul_(3)
    return gradient.clamp(max=5)


def hooked_gradient():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(clipped)
    (x * 2).sum().backward()
    return x.grad.item()


def test_a_hook_ends_before_the_first_line_that_is_off():
    def run(plan):
        events = []
        with gradient_hooks.hook(Switchboard(plan, events.append)):
            return hooked_gradient(), [event.decision for event in events if isinstance(event, Met)]

    steps = run(Plan())[1]
    assert [step.source[0].line for step in steps] == [line_of(clipped, text) for text in ("def", "mul_", "clamp")]
    assert {step.source[1].line for step in steps} == {line_of(hooked_gradient, "register_hook")}
    ids = [step.id for step in steps]
    assert [run(Plan().only([Kind.HOOK], ids[:count]))[0] for count in range(4)] == [2, 2, 6, 5]


def test_an_op_in_a_hook_says_so_and_has_its_line(under):
    def run():
        with compiled_autograd._enable(torch.compile(backend="eager")):
            return hooked_gradient()

    clamp = named(under(Plan(), run)[1], Kind.OP, "clamp (in the hook clipped)")
    assert clamp.source[0].line == line_of(clipped, "clamp")
