"""How accurate the result of an op is, whichever correct kernel or decomposition computes it."""

from enum import Enum, auto
from functools import cache
from typing import Any

import torch

from torchblame.target.compare.reference.interception import base_name


class Accuracy(Enum):
    EXACT = auto()
    """It moves, picks or draws numbers."""
    RELATIVE = auto()
    """Each element is right to its own last digit, given operands that are."""
    TYPICAL = auto()
    """Something may cancel inside it, so a small element is only as right as the typical one."""
    ABSOLUTE = auto()
    """Kernels take it as a difference from one, so its error hardly shrinks with the result."""


_EXACT = """
    clone copy _copy_from lift_fresh_copy _unsafe_view cat stack repeat repeat_interleave flip roll rot90 tril triu
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col diag_embed block_diag
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    where masked_fill masked_scatter masked_select index _unsafe_index index_select index_fill index_copy gather take
    embedding slice_scatter select_scatter diagonal_scatter as_strided_scatter
    slice_backward select_backward diagonal_backward threshold_backward hardtanh_backward
    fill zero full full_like new_full zeros zeros_like new_zeros ones ones_like new_ones eye scalar_tensor
    abs neg copysign sign sgn relu threshold hardtanh hardshrink clamp clamp_min clamp_max nan_to_num nextafter
    maximum minimum fmax fmin max min amax amin aminmax cummax cummin sort topk kthvalue median nanmedian mode
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    floor ceil trunc complex set resize resize_as
    argmax argmin argsort bucketize searchsorted histc isin _unique2 unique_dim unique_consecutive
    nonzero nonzero_static count_nonzero any all equal _local_scalar_dense _assert_async
"""
_RELATIVE = """
    _to_copy add sub rsub mul div reciprocal sqrt rsqrt pow exp exp2 log log2 log10 log1p sigmoid leaky_relu round
    leaky_relu_backward native_dropout native_dropout_backward index_put scatter
    sum nansum mean prod cumsum cumprod linalg_vector_norm norm var std _softmax _safe_softmax
"""
_ABSOLUTE = "erf expm1 elu celu sinh asinh atanh"
_SATURATING = ("cos", "cosh", "exp", "exp2", "expm1", "sigmoid", "tanh", "erf", "erfc", "_softmax", "_safe_softmax")
_WELL_ROUNDED = ("add", "sub", "rsub", "mul", "addcmul", "lerp", "round", "leaky_relu", "leaky_relu_backward")
_BY_NAME = {
    **dict.fromkeys(_EXACT.split(), Accuracy.EXACT),
    **dict.fromkeys(_RELATIVE.split(), Accuracy.RELATIVE),
    **dict.fromkeys(_ABSOLUTE.split(), Accuracy.ABSOLUTE),
}
_PRODUCTS = ("mm", "mv", "dot", "linear", "conv", "attention", "rnn", "lstm", "gru", "cdist")
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


@cache
def accuracy_of(op: Any) -> Accuracy:
    name = base_name(op).removeprefix("_foreach_")
    is_view = op.is_view or torch.Tag.view_copy in op.tags
    if is_view or "c10d" in op.namespace or (is_seeded(op) and not multiplies(op) and name not in _BY_NAME):
        return Accuracy.EXACT
    return _BY_NAME.get(name, Accuracy.TYPICAL) if op.namespace == "aten" else Accuracy.TYPICAL


@cache
def multiplies(op: Any) -> bool:
    """Whether the op is built on a product of matrices."""
    return any(word.startswith(_PRODUCTS) or word.endswith(("mm", "mv")) for word in base_name(op).split("_"))


@cache
def is_approximated(op: Any) -> bool:
    """Whether kernels, above all on GPUs, may miss the nearest float32 by a few steps."""
    name = base_name(op).removeprefix("_foreach_")
    return "softmax" in name or (torch.Tag.pointwise in op.tags and name not in _WELL_ROUNDED)


def computes_with_scalars(op: Any) -> bool:
    """Whether a Python float among the op's arguments is a number to compute with, and not a size or a chance."""
    name = base_name(op)
    return torch.Tag.pointwise in op.tags or name.startswith(("_foreach_", "full", "fill", "new_full", "scalar_tensor"))


def rounds_once(op: Any) -> bool:
    return op.namespace == "aten" and base_name(op).removeprefix("_foreach_") in ("add", "sub", "rsub", "mul")


def saturates(op: Any) -> bool:
    """Whether the op comes so close to a round number, such as 1, that it gives one for an inexact result."""
    return base_name(op) in _SATURATING


def is_seeded(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def leaves_uninitialised(op: Any) -> bool:
    return base_name(op) in _UNINITIALISED
