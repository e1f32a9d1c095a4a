"""Differences that rounding cannot cause: in kind, shape, dtype, device, requires_grad and aliasing."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchblame.model.checks.comparison import DifferenceKind, Value, ValueRole
from torchblame.target.compare.copies.snapshots import is_plain, is_tracked, memory_of
from torchblame.target.compare.copies.wrappers import awaited
from torchblame.target.compare.subject import Run


@dataclass(frozen=True)
class StructuralDifference:
    value: Value
    aspect: DifferenceKind
    detail: str
    index: int | None = None
    lost_alias: bool = False


def mismatches(compiled: Run, eager: Run, values: Sequence[Value]) -> Iterator[StructuralDifference]:
    if len(compiled.outputs) != len(eager.outputs):
        extra = Value(ValueRole.OUTPUT, str(min(len(compiled.outputs), len(eager.outputs))))
        yield StructuralDifference(
            extra, DifferenceKind.TYPE, f"compiled gives {len(compiled.outputs)} values, eager {len(eager.outputs)}"
        )
        return
    mine, theirs = _sharing(compiled), _sharing(eager)
    # Copies of two views share memory but no history, so a write to one does not make the other require grad.
    entangled = any(first >= len(eager.outputs) for first, _ in theirs)
    for index, (actual, expected) in enumerate(zip(compiled.results, eager.results, strict=True)):
        for (aspect, got), (_, wanted) in zip(_traits(actual), _traits(expected), strict=False):
            if got != wanted and not (aspect is DifferenceKind.REQUIRES_GRAD and entangled and got):
                yield StructuralDifference(values[index], aspect, f"compiled {got}, eager {wanted}", index)
                break
        else:
            if index < len(eager.outputs) and _lost_its_history(actual, expected):
                detail = "compiled it is a leaf, so no gradient flows back from it"
                yield StructuralDifference(values[index], DifferenceKind.REQUIRES_GRAD, detail, index)
    for first, second in sorted(mine ^ theirs):
        if first < len(eager.outputs):
            other = values[second] if values[second].role is ValueRole.OUTPUT else f"input {values[second].name}"
            lost = (first, second) in theirs
            detail = f"it overlaps {other} only {'in eager' if lost else 'when compiled'}"
            yield StructuralDifference(values[first], DifferenceKind.ALIASING, detail, lost_alias=lost)


def _lost_its_history(actual: Any, expected: Any) -> bool:
    """Whether a result is cut off from the inputs. No backward would reach the call, to have its gradients compared."""
    return isinstance(expected, torch.Tensor) and expected.grad_fn is not None and actual.grad_fn is None


def _traits(value: Any) -> list[tuple[DifferenceKind, Any]]:
    if not isinstance(value, torch.Tensor):
        return [(DifferenceKind.TYPE, "a number" if isinstance(value, (int, float)) else type(value).__name__)]
    return [
        (DifferenceKind.TYPE, "a tensor"),
        (DifferenceKind.SHAPE, None if value.is_nested else list(value.shape)),
        (DifferenceKind.DTYPE, value.dtype),
        (DifferenceKind.DEVICE, value.device),
        (DifferenceKind.REQUIRES_GRAD, is_tracked(value)),
    ]


def _sharing(run: Run) -> set[tuple[int, int]]:
    """Returns the pairs of results whose memory overlaps. Outputs that lie side by side in one pool do not count."""
    storages: dict[int, list[tuple[int, int, int]]] = {}
    results = [awaited(result) for result in run.results]
    for index, result in enumerate(results):
        if isinstance(result, torch.Tensor) and is_plain(result) and (memory := memory_of(result)):
            storages.setdefault(memory[0], []).append((index, *memory[1:]))
    return {
        (first, second)
        for group in storages.values()
        for (first, start, end), (second, low, high) in itertools.combinations(group, 2)
        if start < high
        and low < end
        and (first >= len(run.outputs) or _share_an_element(results[first], results[second]))
    }


def _share_an_element(a: Any, b: Any) -> bool:
    """Whether tensors with overlapping spans really share memory. Two columns of one matrix do not."""
    both_contiguous = a.is_contiguous() and b.is_contiguous()
    if both_contiguous or a.data_ptr() == b.data_ptr() or a.element_size() != b.element_size():
        return True
    marks = torch.zeros(a.untyped_storage().nbytes() // a.element_size(), dtype=torch.bool, device=a.device)
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())
