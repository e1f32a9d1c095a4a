"""Gives an exception an identity that stays the same from one plan to the next."""

import errno
import os
import re
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType

from msgspec import structs

from torchblame.debug_log import swallowing
from torchblame.model.failure import LONGEST_MESSAGE, Ending, Failure
from torchblame.model.protocol.events import RanOut
from torchblame.model.protocol.outcome import Shortage
from torchblame.model.source import Owner, Source, distinct, owner, pick_sources
from torchblame.target.errors import details, device, unbacked
from torchblame.target.errors.chain import is_a, text_of
from torchblame.target.errors.limits import limit_behind
from torchblame.target.errors.workers import from_worker
from torchblame.target.origins import op_name

# Dynamo steers itself with these exceptions.
_CONTROL_FLOW = {"RestartAnalysis", "SkipFrame", "Unsupported", "UserError"}
_OUT_OF_MEMORY = re.compile("MemoryError|out of memory|(Cannot|can't) allocate memory|Killed signal terminated")
_COMPILED_CALL = os.path.join("_dynamo", "eval_frame.py")
_COMPILERS, _TORCHS = "_torchblame_compiling", "_torchblame_native"


def mark_as_compilers(error: BaseException) -> None:
    vars(error)[_COMPILERS] = True


def mark_as_torchs(error: BaseException) -> None:
    """Marks an error of native code that torchblame called with no frame of torch's between."""
    vars(error)[_TORCHS] = True


def describe(error: BaseException, *, compiling: bool = False, called_from: FrameType | None = None) -> Failure:
    """Returns the failure that an exception stands for. `called_from` adds the callers of one not yet unwound."""
    compiling = compiling or _COMPILERS in vars(error) or is_a(error, "TorchDynamoException", "FailOnRecompileLimitHit")
    root = _unwrapped(error)
    above = traceback.StackSummary.extract(traceback.walk_stack(called_from), lookup_lines=False) if called_from else []
    stack = [*reversed(above), *_stack(error)]
    if fault := device.fault_behind(root):
        return structs.replace(fault, source=_sources(stack))
    raised_at = next(reversed(_stack(root) or stack), None)
    parts = []
    if raised_at and owner(raised_at.filename) in (Owner.TORCH, Owner.LIBRARY):
        parts.append(f"{os.path.basename(raised_at.filename)}:{raised_at.name}")
    # The wording of a failed check follows the values, but any other error from torch has one wording per cause.
    if compiling or (raised_at and owner(raised_at.filename) is not Owner.USER and not _is_check(root)):
        parts.append(re.sub(r"0x[0-9a-f]+|\d+", "#", details.headline_of(root))[:40])
    # Inside a compiled call, line numbers move with graph breaks.
    entered = next((i for i, frame in enumerate(stack) if frame.filename.endswith(_COMPILED_CALL)), len(stack))
    caller = next((frame for frame in reversed(stack[:entered]) if owner(frame.filename) is Owner.USER), None)
    if caller and not compiling:
        parts.append(f"{os.path.basename(caller.filename)}:{caller.lineno}")
    traced = getattr(root, "real_stack", None) or getattr(error, "real_stack", None) or ()
    # Dynamo raises an error of its own as a new one, and leaves what it was tracing on the old.
    followed = traced or getattr(error.__context__, "real_stack", None) or ()
    failure = Failure(
        Ending.EXCEPTION,
        type(root).__name__,
        " ".join(parts),
        text_of(root)[:LONGEST_MESSAGE],
        _sources([*(stack[:entered] if compiling else stack), *followed]),
        compiling,
        _sources(traced),
        in_generated_code=not compiling and any(map(_is_generated, stack)),
        traced_calls=tuple((frame.filename, frame.lineno or 0) for frame in list(followed)[1:]),
    )
    with swallowing("reading the details of an error"):
        failure = structs.replace(failure, limit=limit_behind(error))
        if compiling:
            failure = _with_details(failure, error)
    return failure


def _with_details(failure: Failure, error: BaseException) -> Failure:
    failure = structs.replace(failure, gist=details.gist_of(error), raised_at=details.raised_at(error))
    if at_hand := details.call_at_hand(error):
        node, call = at_hand
        source = distinct([*details.lines_of(node.meta), *failure.source])
        failure = structs.replace(failure, op=op_name(node), call=call, source=source)
    return structs.replace(failure, data_dependent=unbacked.involved_in(error, f"{failure.gist} {failure.call}"))


def _is_generated(frame: traceback.FrameSummary) -> bool:
    """Whether the frame is Inductor's code or a graph's, other than what Dynamo made of the script's own `assert`."""
    file = frame.filename
    is_graphs = not file.startswith("<") or file.startswith("<eval_with_key>")  # Any library may use `exec`.
    return owner(file) is Owner.GENERATED and is_graphs and "assert_async" not in (frame.line or "")


def _sources(stack: Sequence[traceback.FrameSummary]) -> tuple[Source, ...]:
    return pick_sources((frame.filename, frame.lineno or 0) for frame in reversed(stack))


def shortages(error: BaseException) -> Iterator[RanOut]:
    """Yields each resource that the error says has run out. torch and g++ may say so only in the message."""
    root = _unwrapped(error)
    number = root.errno if isinstance(root, OSError) else None
    words = "" if number or _is_check(root) else text_of(root)
    if isinstance(root, MemoryError) or number == errno.ENOMEM or _OUT_OF_MEMORY.search(words):
        yield RanOut(Shortage.MEMORY)
    told = "" if _is_check(root) else "".join(traceback.format_exception(root, limit=0))  # With its causes.
    if any(number == each or os.strerror(each) in told for each in (errno.ENOSPC, errno.EDQUOT)):
        yield RanOut(Shortage.DISK)


def is_ours(error: BaseException) -> bool:
    """Whether torchblame's own code raised it, in which case it says nothing about the compiler."""
    stack = _stack(root := _unwrapped(error))
    is_raised_here = bool(stack) and owner(stack[-1].filename) is Owner.TORCHBLAME and isinstance(error, Exception)
    return is_raised_here and _TORCHS not in vars(root) and not device.fault_behind(root)


def is_control_flow(error: BaseException) -> bool:
    return is_a(error, *_CONTROL_FLOW)


def raised_in_backward(error: BaseException) -> bool:
    return any(frame.name == "_engine_run_backward" for frame in _stack(error))


def _unwrapped(error: BaseException) -> BaseException:
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return from_worker(error) or error


def _is_check(error: BaseException) -> bool:
    return isinstance(error, AssertionError) or not isinstance(error, Exception)


def _stack(error: BaseException) -> list[traceback.FrameSummary]:
    return list(traceback.StackSummary.extract(traceback.walk_tb(error.__traceback__), lookup_lines=False))
