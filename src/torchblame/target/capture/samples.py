"""Describes a value well enough for another to be made up in its place."""

import re
from typing import Any

import torch
from msgspec.structs import replace

from torchblame.model.programs.program import Input, Sample
from torchblame.target.capture.spelling import Speller
from torchblame.target.capture.tensors import as_inputs
from torchblame.target.compare.copies.snapshots import is_plain

_MOST_LITERAL = 24


def sample_of(name: str, value: Any, stored: dict[str, Any]) -> Sample | None:
    """Describes the value, or returns None if it cannot be an input, as with a tuple of tensors."""
    if isinstance(value, (int, float, torch.Size)):
        return Sample((Input(name, text=Speller().value(value)),))
    if not isinstance(value, torch.Tensor) or not is_plain(value):
        return None
    tracked = value.requires_grad
    *memory, own = as_inputs({name: value.detach()}, stored)
    inputs = (*memory, replace(own, requires_grad=tracked, computed=tracked))
    if not value.numel() or value._is_zerotensor():
        return Sample(inputs)
    numbers = value.detach().resolve_conj().resolve_neg()
    real = (numbers.real if numbers.is_complex() else numbers).double()
    finite = real[real.isfinite()] if real.isfinite().any() else real.new_zeros(1)
    literal = _literal(numbers) if value.numel() <= _MOST_LITERAL else ""
    return Sample(inputs, finite.min().item(), finite.max().item(), finite.square().mean().sqrt().item(), literal)


def _literal(tensor: Any) -> str:
    text = Speller().value(tensor.tolist())
    if tensor.is_floating_point() and tensor.element_size() <= 4:  # Nine digits pin down a float32.
        return re.sub(r"\d+\.\d{9,}(e[-+]\d+)?", lambda number: repr(float(f"{float(number[0]):.9g}")), text)
    return text
