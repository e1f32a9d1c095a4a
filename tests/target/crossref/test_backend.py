"""The backends, which check the graphs that Inductor would be given."""

from importlib.metadata import entry_points

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchblame
from torchblame import MismatchWarning
from torchblame.model.checks.mismatch import Seen
from torchblame.target.crossref import CheckingBackend
from torchblame.target.crossref.backend import torchblame_crossref

pytestmark = [pytest.mark.hooks, pytest.mark.filterwarnings("error::torchblame.MismatchWarning")]


@pytest.fixture
def liar(define):
    return define(lambda x: x.t().contiguous().t(), lambda x: x.new_empty(x.shape), name="liar")


def test_op_that_only_a_decomposition_calls(plant):
    plant(torch.ops.aten.amax.default, lambda x, dims, keepdim: x.new_empty(5, 2)[1:, :1])

    def function(x):
        return x.softmax(1)

    x, found = torch.randn(4, 3), []
    with torchblame.crossref() as eager:
        function(x)
    torch.compile(function, backend=CheckingBackend(found.append))(x)
    assert eager.mismatches == ()
    assert [(m.op, m.seen, m.source[0].text) for m in found] == [
        ("aten.amax.default", Seen.DECOMPOSED, "return x.softmax(1)")
    ]


def test_backward_graph(namespace, liar):
    @torch.library.custom_op(f"{namespace}::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(lambda x: torch.empty_like(x))
    copy.register_autograd(lambda ctx, grad: liar(grad))

    def function(x):
        y = copy(x)
        return y.sin()

    found = []
    out = torch.compile(function, backend=CheckingBackend(found.append))(torch.ones(2, 3, requires_grad=True))
    assert found == []
    out.sum().backward()
    assert [(m.op, m.backward, m.source[-1].text) for m in found] == [(str(liar), True, "y = copy(x)")]


def test_op_that_also_declares_a_write(define):
    op = define(
        lambda x, calls: x.t().contiguous().t() + calls.add_(1),
        lambda x, calls: x.new_empty(x.shape),
        "(Tensor x, Tensor(a!) calls) -> Tensor",
    )
    found, calls = [], torch.zeros(())
    torch.compile(lambda x: op(x, calls), backend=CheckingBackend(found.append))(torch.ones(2, 3))
    assert ([mismatch.op for mismatch in found], calls.item()) == ([str(op)], 1)


def test_site_is_the_same_in_eager_and_in_the_graph(liar):
    def function(x):
        return liar(x) + 1

    found = []
    with torchblame.crossref() as eager:
        function(torch.ones(2, 3))
    torch.compile(function, backend=CheckingBackend(found.append), mode="max-autotune")(torch.ones(2, 3))
    assert [mismatch.site for mismatch in found] == [eager.mismatches[0].site]


def test_honest_training_with_changing_sizes():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.0), nn.Linear(8, 3))
    found = []
    backend = CheckingBackend(found.append)
    compiled = torch.compile(model, backend=backend)
    for batch in (2, 5):
        x, target = torch.randn(batch, 4), torch.randint(3, (batch,))
        expected, actual = (
            torch.autograd.grad(F.cross_entropy(run(x), target), list(model.parameters())) for run in (model, compiled)
        )
        torch.testing.assert_close(actual, expected)
    assert found == []
    assert backend.coverage.fake_runs > 20


@pytest.mark.skipif(not entry_points(group="console_scripts", name="torchblame"), reason="torchblame is not installed")
def test_backend_is_found_by_name(liar):
    with pytest.warns(MismatchWarning, match="strides"):
        torch.compile(lambda x: liar(x), backend="torchblame_crossref")(torch.ones(2, 3))


def test_warns_once_at_the_users_line_and_tells_an_active_crossref(liar):
    @torch.compile(backend=torchblame_crossref)
    def function(x):
        return liar(x) + 1

    with pytest.warns(MismatchWarning) as caught, torchblame.crossref() as result:
        for _ in range(3):
            function(torch.ones(2, 3))
    (mismatch,) = result.mismatches
    assert (mismatch.seen, mismatch.source[0].text) == (Seen.DECOMPOSED, "return liar(x) + 1")
    assert [(w.filename, w.lineno, str(w.message)) for w in caught if w.category is MismatchWarning] == [
        (__file__, mismatch.source[0].line, str(mismatch))
    ]


def test_write_in_an_op_that_is_dropped_as_dead_code(define):
    def bump(x):
        x.add_(1)

    op = define(bump, lambda x: None, "(Tensor x) -> ()")

    @torch.compile(backend=torchblame_crossref)
    def function(x):
        op(x)
        return x * 2

    x = torch.zeros(2)
    with pytest.warns(MismatchWarning, match=r"(?s)undeclared mutation.*op\(x\)"):
        function(x)
    assert x.tolist() == [1, 1]


def test_options(liar):
    x = torch.ones(2, 3)
    ignoring = torch.compile(lambda x: liar(x), backend=torchblame_crossref, options={"ignore": [str(liar)]})
    torch.testing.assert_close(ignoring(x), x)  # A warning would be an error here.
    with pytest.raises(Exception, match="takes the options 'scope' and 'ignore'"):
        torch.compile(lambda x: x + 1, backend=torchblame_crossref, options={"scop": "all"})(x)
