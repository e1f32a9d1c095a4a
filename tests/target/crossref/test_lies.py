"""Each kind of lie, planted in a custom op and in a built-in op's meta kernel."""

import inspect

import msgspec
import pytest
import torch

import torchblame
from torchblame import Aspect, Mismatch
from torchblame.model.checks.mismatch import Coverage, Lie

pytestmark = pytest.mark.hooks
aten = torch.ops.aten


def only_lies(result):
    (mismatch,) = result.mismatches
    return mismatch.lies


def fail(*args):
    raise ValueError("not today")


def double(x):
    return x * 2


WRONG_OUTPUTS = {
    Aspect.SHAPE: (lambda x: x.new_empty(4, 1), "(4, 1)", "(4, 4)"),
    Aspect.DTYPE: (lambda x: x.new_empty(4, 4, dtype=torch.half), "torch.float16", "torch.float32"),
    Aspect.STRIDES: (lambda x: x.new_empty(4, 4).t(), "(1, 4)", "(4, 1)"),
    Aspect.STORAGE_OFFSET: (lambda x: x.new_empty(5, 4)[1:], "4", "0"),
    Aspect.REQUIRES_GRAD: (lambda x: x.new_empty(4, 4).requires_grad_(), "True", "False"),
    Aspect.LAYOUT: (lambda x: torch._neg_view(x.new_empty(4, 4)), "strided with the negative bit", "strided"),
    Aspect.FAKE_RAISES: (fail, "nothing (ValueError: not today)", "Tensor"),
}


@pytest.mark.parametrize("aspect", WRONG_OUTPUTS)
def test_custom_fake_with_a_wrong_output(define, aspect):
    fake, promised, real = WRONG_OUTPUTS[aspect]
    op = define(double, fake)
    with torchblame.crossref() as result:
        op(torch.ones(4, 4))
    assert only_lies(result) == (Lie(aspect, "output", promised, real),)
    assert result.mismatches[0].custom


@pytest.mark.parametrize("aspect", WRONG_OUTPUTS)
def test_built_in_meta_with_a_wrong_output(plant, aspect):
    fake, promised, real = WRONG_OUTPUTS[aspect]
    plant(aten.mm.default, lambda x, y: fake(x))
    with torchblame.crossref() as result:
        torch.ones(4, 4) @ torch.ones(4, 4)
    assert only_lies(result) == (Lie(aspect, "output", promised, real),)
    (mismatch,) = result.mismatches
    assert (mismatch.op, mismatch.custom, mismatch.fake_kernel.file) == ("aten.mm.default", False, __file__)


def test_wrong_device(define, monkeypatch):
    op = define(double, lambda x: torch.empty(x.shape, device="meta"))
    monkeypatch.setitem(
        torch._subclasses.fake_impls.op_implementations_dict,
        aten.mm.default,
        lambda mode, func, x, y: torch._subclasses.FakeTensor(mode, torch.empty(4, 4, device="meta"), "meta"),
    )
    with torchblame.crossref() as result:
        op(torch.ones(4, 4)) @ torch.ones(4, 4)
    assert [mismatch.lies for mismatch in result.mismatches] == [(Lie(Aspect.DEVICE, "output", "meta", "cpu"),)] * 2


def test_wrong_number_of_outputs(define, plant):
    op = define(lambda x: [x + 1, x + 2], lambda x: [x + 1], "(Tensor x) -> Tensor[]")
    plant(aten._foreach_abs.default, lambda tensors: [torch.empty_like(tensors[0])])
    with torchblame.crossref() as result:
        torch._foreach_abs(op(torch.ones(3)))
    lie = Lie(Aspect.OUTPUTS, "output", "[Tensor]", "[Tensor, Tensor]")
    assert [mismatch.lies for mismatch in result.mismatches] == [(lie,)] * 2


def test_fake_that_aliases_an_input(define, plant):
    op = define(double, lambda x: x.view(x.shape))
    plant(aten.mm.default, lambda x, y: y.view(y.shape))
    with torchblame.crossref() as result:
        op(torch.ones(4, 4)) @ torch.ones(4, 4)
    assert [mismatch.lies for mismatch in result.mismatches] == [
        (Lie(Aspect.ALIASING, "output", f"the memory of argument {name}", "new memory"),) for name in ("x", "mat2")
    ]


def test_fake_whose_outputs_alias_each_other(define, plant):
    op = define(lambda x: [x + 1, x + 2], lambda x: [x + 1] * 2, "(Tensor x) -> Tensor[]")
    plant(aten._foreach_abs.default, lambda tensors: [torch.empty_like(tensors[0])] * 2)
    with torchblame.crossref() as result:
        torch._foreach_abs(op(torch.ones(3)))
    lie = Lie(Aspect.ALIASING, "output[1]", "the memory of output[0]", "new memory")
    assert [mismatch.lies for mismatch in result.mismatches] == [(lie,)] * 2


def test_declared_view_whose_fake_copies(define):
    op = define(lambda x: x.view(x.shape), torch.empty_like, "(Tensor(a) x) -> Tensor(a)")
    with torchblame.crossref() as result:
        op(torch.ones(3))
    assert only_lies(result) == (Lie(Aspect.ALIASING, "output", "new memory", "the memory of argument x"),)


@pytest.mark.parametrize("real", [lambda x: x, lambda x: x.view(3), lambda x: torch.from_numpy(x.numpy())])
def test_undeclared_alias(define, real):
    op = define(real, torch.empty_like)
    with torchblame.crossref() as result:
        op(torch.ones(3))
    assert only_lies(result) == (Lie(Aspect.UNDECLARED_ALIAS, "output", "new memory", "the memory of argument x"),)


def test_op_that_returns_its_own_workspace(define):
    workspace = torch.empty(3)
    op = define(workspace.copy_, torch.empty_like)
    with torchblame.crossref() as result:
        for _ in range(2):
            op(torch.ones(3))
    assert [lie.aspect for lie in only_lies(result)] == [Aspect.UNDECLARED_ALIAS]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write", [lambda x: x.add_(1), lambda x: x.data.add_(1), lambda x: x.numpy()[-1:, -1:].fill(7), lambda x: x.t_()]
)
def test_undeclared_mutation(define, write, mode):
    def real(x, y):
        write(y[1])

    op = define(real, lambda x, y: None, "(Tensor x, Tensor[] y) -> ()")
    with torchblame.crossref() as result, mode():
        op(torch.ones(3), [torch.ones(3), torch.ones(4, 6)[1:, ::2].t()[:2]])
    assert only_lies(result) == (Lie(Aspect.UNDECLARED_MUTATION, "argument y[1]", "read-only", "written to"),)
    assert "Name argument y in mutates_args" in result.mismatches[0].advice


def test_write_that_changes_no_value(define):
    op = define(lambda x: x.clamp_(min=0) * 2, torch.empty_like)
    with torchblame.crossref() as result:
        op(torch.ones(3))
    assert [lie.aspect for lie in only_lies(result)] == [Aspect.UNDECLARED_MUTATION]


def test_missing_fake(define):
    op = define(double, None)
    with torchblame.crossref() as result:
        op(torch.ones(3))
    assert [lie.aspect for lie in only_lies(result)] == [Aspect.MISSING_FAKE]
    assert result.mismatches[0].source[0].text == "op(torch.ones(3))"


def test_wrong_number(define):
    op = define(lambda x: int(x.sum()), lambda x: 0, "(Tensor x) -> int")
    with torchblame.crossref() as result:
        op(torch.ones(3))
    assert only_lies(result) == (Lie(Aspect.VALUE, "output", "0", "3"),)


def test_size_that_depends_on_the_data_only_on_a_late_call(define):
    op = define(lambda x: x[x > 0], torch.empty_like)
    with torchblame.crossref() as result:
        for step in range(100):
            op(torch.tensor([1.0, 1.0, 98.5 - step]))
    assert only_lies(result) == (Lie(Aspect.SHAPE, "output", "(3,)", "(2,)"),)


def test_autocast_inside_a_custom_kernel(define):
    op = define(lambda x: x @ x, torch.empty_like)
    with torchblame.crossref() as result, torch.autocast("cpu", dtype=torch.bfloat16):
        assert op(torch.ones(2, 2)).dtype == torch.bfloat16
    assert only_lies(result) == (Lie(Aspect.DTYPE, "output", "torch.float32", "torch.bfloat16"),)
    assert "register_autocast" in result.mismatches[0].advice


def test_three_lies_in_one_program(namespace, plant):
    @torch.library.custom_op(f"{namespace}::flip", mutates_args=())
    def flip(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    @flip.register_fake
    def fake_flip(x):
        return x.new_empty(x.shape)

    @torch.library.custom_op(f"{namespace}::count", mutates_args=())
    def count(total: torch.Tensor) -> None:
        total += 1

    count.register_fake(lambda total: None)
    plant(aten.mm.default, lambda x, y: x.new_empty(4, 4, dtype=torch.half))

    total = torch.zeros(1)
    with torchblame.crossref() as result:
        for size in (4, 4, 4):
            x = flip(torch.ones(size, size))
            count(total)
            x = x @ x

    assert [(m.op, [lie.aspect for lie in m.lies], m.source[0].text) for m in result.mismatches] == [
        (f"{namespace}.flip.default", [Aspect.STRIDES], "x = flip(torch.ones(size, size))"),
        (f"{namespace}.count.default", [Aspect.UNDECLARED_MUTATION], "count(total)"),
        ("aten.mm.default", [Aspect.DTYPE], "x = x @ x"),
    ]
    first = result.mismatches[0]
    assert first.inputs == "x=float32[4, 4] cpu strides=(4, 1)"
    assert first.fake_kernel.line == inspect.getsourcelines(fake_flip)[1]
    assert "::flip" in first.definition.text
    assert total.item() == 3
    assert "promised (4, 1), real (1, 4)" in str(result)
    assert "3 mismatches" in str(result)
    assert msgspec.json.decode(msgspec.json.encode(first), type=Mismatch) == first
    assert msgspec.json.decode(msgspec.json.encode(result.coverage), type=Coverage) == result.coverage
