"""Lists the differences between what an op promised and what it returned, leaving out those that cannot matter."""

from collections.abc import Iterator
from typing import Any

from torchblame.model.checks.mismatch import Aspect, Lie
from torchblame.target.crossref.fakes.calls import NamedInputs
from torchblame.target.crossref.fakes.operators import Operator
from torchblame.target.crossref.fakes.promises import FakeRaised, Outputs
from torchblame.target.crossref.fakes.tensors import Extent, Metadata, Unknown, leaves

# Attention kernels keep their random state on the host or the device, depending on whether a CUDA graph is being
# captured. Their fakes cannot know which.
_RANDOM_STATE = frozenset({"philox_seed", "philox_offset", "rng_state", "unused"})


def compare(operator: Operator, inputs: NamedInputs, promise: Outputs | FakeRaised, real: Outputs) -> Iterator[Lie]:
    if isinstance(promise, FakeRaised):
        yield Lie(Aspect.FAKE_RAISES, "output", f"nothing ({promise.error})", _outline(real.value))
        return
    fake_value, real_value = (_meaningful(operator, inputs, run.value) for run in (promise, real))
    if _outline(fake_value) != _outline(real_value):
        yield Lie(Aspect.OUTPUTS, "output", _outline(fake_value), _outline(real_value))
        return
    fake_aliases, real_aliases = aliases(promise), aliases(real)
    # Some built-in kernels copy the flag from an input, and their fake inputs are made without it.
    inherits_grad = not operator.custom and any(tensor.requires_grad for tensor in real.inputs.values())
    for (path, fake), (_, actual) in zip(leaves(fake_value, "output"), leaves(real_value, "output"), strict=True):
        if isinstance(actual, Metadata):
            if not operator.custom and len(operator.returns) > 1 and fake.shape == actual.shape == (0,):
                continue  # How a built-in op leaves out an extra result, such as batch statistics in inference.
            yield from _compare_tensors(path, fake, actual)
            # An alias has the flag of the tensor it aliases, whatever the kernel does.
            is_new = real_aliases.get(path) == fake_aliases.get(path) == []
            if is_new and not inherits_grad and fake.requires_grad != actual.requires_grad:
                yield Lie(Aspect.REQUIRES_GRAD, path, str(fake.requires_grad), str(actual.requires_grad))
            if path in fake_aliases and path in real_aliases:
                yield from _compare_aliases(operator, path, fake_aliases[path], real_aliases[path])
        elif operator.custom and isinstance(actual, (int, float)) and not isinstance(fake, Unknown) and fake != actual:
            yield Lie(Aspect.VALUE, path, repr(fake), repr(actual))


def undeclared_aliases(operator: Operator, real: Outputs) -> Iterator[Lie]:
    if not operator.may_alias:
        for path, shared in aliases(real).items():
            if shared:
                yield Lie(Aspect.UNDECLARED_ALIAS, path, _sharing([]), _sharing(shared))


def aliases(run: Outputs) -> dict[str, list[str]]:
    """Returns, for each output that has elements, the inputs and earlier outputs whose memory it shares."""
    earlier = {f"argument {name}": tensor.memory for name, tensor in run.inputs.items() if tensor.memory}
    shared = {}
    for path, output in leaves(run.value, "output"):
        if isinstance(output, Metadata) and output.memory and 0 not in output.shape:
            shared[path] = [name for name, memory in earlier.items() if memory.overlaps(output.memory)]
            earlier[path] = output.memory
    return shared


def _meaningful(operator: Operator, inputs: NamedInputs, value: Any) -> Any:
    """Blanks the outputs of a built-in op that nothing reads, such as the gradients it was told not to compute."""
    if operator.custom or not isinstance(value, list) or len(value) != len(operator.returns):
        return value
    mask = inputs.named.get("output_mask") or inputs.named.get("grad_input_mask") or ()
    unwanted = {index for index, wanted in enumerate(mask) if not wanted}
    return [
        None if index in unwanted or operator.returns[index] in _RANDOM_STATE else output
        for index, output in enumerate(value)
    ]


def _outline(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_outline, value))}]"
    if isinstance(value, (Unknown, int, float, complex)):
        return "number"
    return "Tensor" if isinstance(value, Metadata) else "None" if value is None else type(value).__name__


def _compare_tensors(path: str, fake: Metadata, real: Metadata) -> Iterator[Lie]:
    same_shape = len(fake.shape) == len(real.shape) and all(map(_agree, fake.shape, real.shape))
    if not same_shape:
        yield Lie(Aspect.SHAPE, path, _sizes(fake.shape), _sizes(real.shape))
    if fake.dtype != real.dtype:
        yield Lie(Aspect.DTYPE, path, str(fake.dtype), str(real.dtype))
    if fake.device.type != real.device.type or (fake.device.index or 0) != (real.device.index or 0):
        yield Lie(Aspect.DEVICE, path, str(fake.device), str(real.device))
    if _layout(fake) != _layout(real):
        yield Lie(Aspect.LAYOUT, path, _layout(fake), _layout(real))
    if same_shape and fake.memory and real.memory and 0 not in real.shape:
        strides = zip(real.shape, fake.strides, real.strides, strict=True)
        if not all(size == 1 or _agree(promised, actual) for size, promised, actual in strides):
            yield Lie(Aspect.STRIDES, path, _sizes(fake.strides), _sizes(real.strides))
        if not _agree(fake.offset, real.offset):
            yield Lie(Aspect.STORAGE_OFFSET, path, str(fake.offset), str(real.offset))


def _compare_aliases(operator: Operator, path: str, fake: list[str], real: list[str]) -> Iterator[Lie]:
    if real and operator.custom and not operator.may_alias:
        return  # The schema is at fault, whatever the fake says.
    # Real inputs may overlap each other while fake ones do not, so one tensor in common is agreement.
    if (fake or real) and set(fake).isdisjoint(real):
        yield Lie(Aspect.ALIASING, path, _sharing(fake), _sharing(real))


def _agree(promised: Extent, real: Extent) -> bool:
    return promised is None or promised == real


def _sizes(sizes: tuple[Extent, ...]) -> str:
    return str(tuple(sizes)).replace("None", "?")


def _layout(tensor: Metadata) -> str:
    conjugate = " with the conjugate bit" if tensor.conjugate else ""
    negative = " with the negative bit" if tensor.negative else ""
    return tensor.layout + conjugate + negative


def _sharing(names: list[str]) -> str:
    return f"the memory of {names[0]}" if names else "new memory"
