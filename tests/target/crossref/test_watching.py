"""Where mismatches are placed, when they are reported, and how often ops are checked."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import torchblame
from torchblame import Aspect, Skip
from torchblame.model.checks.mismatch import Coverage
from torchblame.target.crossref import history, watching

pytestmark = pytest.mark.hooks


@pytest.fixture
def liar(define):
    return define(lambda x: x * 2, lambda x: x.new_empty(x.shape, dtype=torch.half), name="liar")


def lines(mismatches):
    return [[place.text for place in mismatch.source] for mismatch in mismatches]


def test_reports_at_once_and_once_for_each_call_site(liar):
    found = []
    with watching(found.append):
        for size in (2, 2, 3):
            first = liar(torch.ones(size))
            assert found
            liar(first)
    assert lines(found) == [["first = liar(torch.ones(size))"], ["liar(first)"]]
    assert found[0].site == f"{liar} {__file__}:{found[0].source[0].line}"


def test_a_further_lie_joins_its_call_site(define):
    op = define(lambda x: x * 2, lambda x: x.new_empty(x.shape, dtype=torch.half))
    with torchblame.crossref() as result:
        for x in (torch.ones(2, 3), torch.ones(3, 2).t()):
            op(x)
    (mismatch,) = result.mismatches
    assert [lie.aspect for lie in mismatch.lies] == [Aspect.DTYPE, Aspect.STRIDES]
    assert "real strides" in mismatch.advice


def test_backward_op_gets_the_forward_line(plant):
    plant(torch.ops.aten.avg_pool2d_backward.default, lambda grad, *rest: grad.new_empty(1))
    with torchblame.crossref() as result:
        x = torch.ones(1, 4, 4, requires_grad=True).exp()
        y = F.avg_pool2d(x, 2)
        y.cos().sum().backward()
    assert lines(result.mismatches) == [["y = F.avg_pool2d(x, 2)"]]
    assert result.mismatches[0].backward


def test_op_in_a_written_backward_gets_both_lines(namespace, liar):
    @torch.library.custom_op(f"{namespace}::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def backward(ctx, grad):
        return liar(grad)

    double.register_fake(lambda x: torch.empty_like(x))
    double.register_autograd(backward)
    with torchblame.crossref(scope="custom") as result:
        y = double(torch.ones(3, requires_grad=True))
        y.sum().backward()
    assert lines(result.mismatches) == [["return liar(grad)", "y = double(torch.ones(3, requires_grad=True))"]]


def test_other_threads(liar):
    with torchblame.crossref() as result:
        thread = threading.Thread(target=lambda: liar(torch.ones(2)))
        thread.start()
        thread.join()
    assert [mismatch.op for mismatch in result.mismatches] == [str(liar)]


def test_nothing_is_checked_after_the_block(liar):
    done = threading.Event()
    with torchblame.crossref() as result:
        thread = threading.Thread(target=lambda: done.wait() and liar(torch.ones(2)))
        thread.start()
    done.set()
    thread.join()
    liar(torch.ones(2))
    assert result.coverage == Coverage()


def test_compiled_function_is_checked_and_compiles_again_afterwards(liar):
    compiled_runs = []

    def backend(graph, inputs):
        return lambda *args: compiled_runs.append(1) or graph(*args)

    @torch.compile(backend=backend, fullgraph=True)
    def function(x):
        return liar(x).sin()

    for earlier_runs in (0, 1):
        with torchblame.crossref() as result:
            function(torch.ones(2))
        assert lines(result.mismatches) == [["return liar(x).sin()"]]
        assert len(compiled_runs) == earlier_runs
        function(torch.ones(2))
    assert len(compiled_runs) == 2


def test_branch_of_a_cond(liar):
    def branch(x):
        return liar(x).float()

    with torchblame.crossref() as result:
        torch.cond(torch.tensor(True), branch, lambda x: x + 1, (torch.ones(2),))
    assert lines(result.mismatches) == [["return liar(x).float()"]]


def test_same_metadata_is_run_fake_once():
    x = torch.ones(3)
    with torchblame.crossref() as result:
        for _ in range(50):
            x = x.sin()
    assert result.coverage == Coverage(checked=50, fake_runs=1)


def test_changing_scalars_and_offsets_are_sampled():
    data = torch.ones(2000)
    with torchblame.crossref() as result:
        for step in range(1000):
            data[step : step + 2].mul(step / 7)
    coverage = result.coverage
    assert coverage.fake_runs < 2 * (history.MAX_VARIANTS + 16)
    assert coverage.checked + coverage.skipped[Skip.ONLY_NUMBERS_DIFFER] == 2000


def test_lie_for_one_value_of_a_scalar(define):
    op = define(lambda x, dim: x.sum(dim), lambda x, dim: x.sum(-1), "(Tensor x, int dim) -> Tensor")
    with torchblame.crossref() as result:
        for dim in (-1, -2):
            op(torch.ones(2, 3), dim)
    assert [mismatch.inputs.rpartition(", ")[2] for mismatch in result.mismatches] == ["dim=-2"]


def test_history_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(history, "MAX_RECORDS", 3)
    remembered = history.History()
    records = [remembered.record_for(family, ()) for family in range(4)]
    assert remembered.record_for(1, ()) is records[1]
    assert remembered.record_for(0, ()) is not records[0]


def test_scope(liar, plant):
    plant(torch.ops.aten.mm.default, lambda x, y: x.new_empty(1))
    x = torch.ones(2, 2)
    with torchblame.crossref(scope="custom") as result:
        liar(x @ x)
    assert [mismatch.op for mismatch in result.mismatches] == [str(liar)]
    assert result.coverage.skipped == {Skip.OUT_OF_SCOPE: 1}


@pytest.mark.parametrize(
    "spell", [lambda op: op, str, lambda op: op.overloadpacket, lambda op: op.name(), lambda op: f"{op.namespace}.*"]
)
def test_ignore(liar, spell):
    with torchblame.crossref(ignore=[spell(liar)]) as result:
        liar(torch.ones(2))
    assert (result.mismatches, result.coverage.checked, result.coverage.skipped) == ((), 1, {Skip.IGNORED: 1})


@pytest.mark.parametrize(
    ("settings", "message"), [({"scope": "builtin"}, "scope must be"), ({"ignore": [torch.add]}, "is not an op")]
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message), torchblame.crossref(**settings):
        pass


def test_importing_the_package_imports_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, torchblame; sys.exit('torch' in sys.modules)"], check=True)
