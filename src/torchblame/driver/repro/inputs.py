"""Simpler inputs: made up from a seed, smaller, and with less that is special about them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs

from torchblame.driver.repro.drafts import Draft
from torchblame.driver.repro.shrinking import chunks
from torchblame.model.programs.program import Input, Sample, TensorForm
from torchblame.model.programs.script import SHAPE, is_stored, memory_order

_SMALL_SIZES = (2, 4, 8, 17)
"""The last is just more than a vector holds."""


def seeded(draft: Draft, samples: Mapping[str, Sample]) -> Iterator[Draft]:
    """Yields drafts in which stored inputs are made up from a seed."""
    stored = [each for each in draft.program.inputs if is_stored(each) and each.name in samples]
    if draft.program.launches:  # Made-up indices could lead a kernel out of bounds.
        stored = [
            each for each in stored if each.form and ("float" in each.form.dtype or _is_one_number(samples[each.name]))
        ]
    for chunk in chunks(stored):
        yield draft.with_inputs([_seeded(each, samples[each.name]) for each in chunk])


def plainer(draft: Draft, samples: Mapping[str, Sample]) -> Iterator[Draft]:
    """Yields drafts whose inputs lose something special: being a view, a gradient, a symbolic size or odd strides."""
    inputs, program = draft.program.inputs, draft.program
    bases = {each.base for each in inputs}
    may_move = not program.launches
    for chunk in chunks([each for each in inputs if each.base and each.name in samples and may_move]):
        yield draft.with_inputs([_contiguous(_seeded(each, samples[each.name])) for each in chunk])
    if not program.gradients and any(each.requires_grad for each in inputs):
        yield draft.with_inputs([_untracked(each) for each in inputs])
    for trait, plain in (("parameter", False), ("computed", False), ("symbolic", ())):
        for chunk in chunks([each for each in inputs if getattr(each, trait)]):
            yield draft.with_inputs([structs.replace(each, **{trait: plain}) for each in chunk])
    for chunk in chunks([each for each in inputs if each.requires_grad]) if program.gradients else ():
        yield draft.with_inputs([_untracked(each) for each in chunk])
    strided = [each for each in inputs if SHAPE in each.text and each.name not in bases and _contiguous(each) != each]
    for chunk in chunks(strided) if may_move else ():
        yield draft.with_inputs([_contiguous(each) for each in chunk])


def smaller(draft: Draft) -> Iterator[Draft]:
    """Yields drafts in which all dimensions of one size shrink together, as does that number in the steps."""
    if draft.program.launches:  # Its grid, sizes and strides are numbers in the step, and it would go out of bounds.
        return
    inputs = draft.program.inputs
    fixed = {each.base for each in inputs} | {each.name for each in inputs if each.base or not _can_shrink(each)}
    sizes = {size for each in inputs if each.form for size in each.form.shape}
    sizes -= {size for each in inputs if each.form and each.name in fixed for size in each.form.shape}
    free = sorted((size for size in sizes if size > _SMALL_SIZES[1]), reverse=True)
    changes = [dict(zip(free, range(len(free) + 1, 1, -1), strict=True))] if len(free) > 1 else []
    changes += [{size: small} for size in free for small in _SMALL_SIZES if 2 * small <= size]
    for change in changes:
        change = {size: small for size, small in change.items() if small < size}
        resized = draft.with_inputs([_resized(each, change) for each in inputs])
        steps = tuple(structs.replace(step, text=_renumbered(step.text, change)) for step in draft.program.steps)
        yield from (resized.with_(steps=steps), resized) if steps != draft.program.steps else (resized,)


def made_up(form: TensorForm, sample: Sample) -> str:
    """Returns an expression for random numbers that are about as large as the sample's, and of the same sign."""
    keywords = _keywords(form, implied=("torch.float32", "torch.int64"))
    low, high, is_whole = sample.low, sample.high, "int" in form.dtype or "bool" in form.dtype
    if low == high:
        value = int(low) if is_whole else float(f"{low:.6g}")
        return f"torch.full({SHAPE}, {value}{keywords})"
    if is_whole:
        return f"torch.randint({int(low)}, {int(high) + 1}, {SHAPE}{keywords})"
    if low < 0:
        scale = "" if 0.2 < sample.spread < 3 else f" * {sample.spread:.1g}"
        return f"torch.randn({SHAPE}{keywords}){scale}"
    offset = float(f"{low:.1g}") if low > high / 4 else 0
    scale = "" if 0.5 < abs(high - offset) <= 1.5 else f" * {high - offset:.1g}"
    return f"torch.rand({SHAPE}{keywords}){scale}" + (f" + {offset:g}" if offset else "")


def standing_alone(each: Input, samples: Mapping[str, Sample]) -> Input:
    """Returns a stored input as a literal if it has one and is dense, and otherwise as the whole of what is stored."""
    if not is_stored(each) or each.form is None:
        return each
    form, literal = each.form, samples[each.name].literal
    if not literal or form.strides != dense_strides(form.shape):
        return structs.replace(each, cropped=False)
    keywords = _keywords(form, implied=("torch.float32", "torch.int64", "torch.bool"))
    return structs.replace(each, text=f"torch.tensor({literal}{keywords})")


def _keywords(form: TensorForm, implied: Sequence[str]) -> str:
    """Returns the keyword arguments that give a new tensor this dtype and device, without those that are implied."""
    dtype = "" if form.dtype in implied else f", dtype={form.dtype}"
    return dtype if form.device == "cpu" else f"{dtype}, device={form.device!r}"


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    order = range(len(shape)) if order is None else order
    return tuple(math.prod(shape[d] for d in order[order.index(dim) + 1 :]) for dim in range(len(shape)))


def _is_one_number(sample: Sample) -> bool:
    return sample.low == sample.high


def _seeded(each: Input, sample: Sample) -> Input:
    assert each.form is not None
    return structs.replace(each, text=made_up(each.form, sample), base="", cropped=False)


def _contiguous(each: Input) -> Input:
    form = each.form
    if form is None or (memory_order(form) == list(range(len(form.shape))) and not form.offset and all(form.strides)):
        return each
    return structs.replace(each, form=structs.replace(form, strides=dense_strides(form.shape), offset=0))


def _untracked(each: Input) -> Input:
    return structs.replace(each, requires_grad=False, computed=False, parameter=False)


def _can_shrink(each: Input) -> bool:
    return is_stored(each) or SHAPE in each.text


def _resized(each: Input, change: Mapping[int, int]) -> Input:
    if each.form is None:
        return structs.replace(each, text=_renumbered(each.text, change))
    shape = tuple(change.get(size, size) for size in each.form.shape)
    form = structs.replace(each.form, shape=shape, strides=dense_strides(shape, memory_order(each.form)))

    def within(limit: re.Match[str]) -> str:
        """Lowers the limit of random indices into a dimension that shrinks."""
        high = int(limit[2])
        new = next((small for size, small in change.items() if size / 2 < high <= size), high)
        return f"randint({min(int(limit[1]), new - 1)}, {new}"

    text = re.sub(r"randint\((-?\d+), (\d+)", within, each.text)
    if shape == each.form.shape:
        return structs.replace(each, text=text)
    return structs.replace(each, form=form, text=text, cropped=is_stored(each))


def _renumbered(text: str, change: Mapping[int, int]) -> str:
    return re.sub(r"(?<![\w.-])\d+(?![\w.])", lambda number: str(change.get(int(number[0]), number[0])), text)
