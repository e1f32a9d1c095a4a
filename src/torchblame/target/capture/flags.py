"""torch's process-wide switches, as the statements that would set them to what they are now."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce

import torch

_ATTRIBUTES = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled", "mkldnn.deterministic"),
    *(f"{op}.fp32_precision" for op in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")),
    *(f"cuda.matmul.allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")),
    "cuda.matmul.allow_fp16_accumulation",
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")

_at_import: set[str] = set()


def note_defaults() -> None:
    """Records the values that `changed_flags` compares with. Call it as soon as torch has been imported."""
    _at_import.update(_statements())


def changed_flags() -> list[str]:
    return [statement for statement in _statements() if statement not in _at_import] if _at_import else []


def all_flags() -> list[str]:
    return list(_statements())


def _statements() -> Iterator[str]:
    yield f"torch.set_num_threads({torch.get_num_threads()})"
    yield f"torch.set_default_dtype({torch.get_default_dtype()})"
    mode = torch.get_deterministic_debug_mode()
    yield f"torch.use_deterministic_algorithms({mode > 0}{', warn_only=True' if mode == 1 else ''})"
    # torch has two ways to allow TF32, and refuses to be read in the older one once they disagree.
    with suppress(RuntimeError):
        yield f"torch.set_float32_matmul_precision({torch.get_float32_matmul_precision()!r})"
    with suppress(RuntimeError):
        yield f"torch.backends.cudnn.allow_tf32 = {torch.backends.cudnn.allow_tf32}"
    for path in _ATTRIBUTES:
        with suppress(AttributeError, RuntimeError):
            yield f"torch.backends.{path} = {reduce(getattr, path.split('.'), torch.backends)!r}"
    for kernel in _ATTENTION_KERNELS:
        yield f"torch.backends.cuda.enable_{kernel}_sdp({getattr(torch.backends.cuda, f'{kernel}_sdp_enabled')()})"
