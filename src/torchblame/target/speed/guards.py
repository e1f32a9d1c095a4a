"""Why a frame is compiled again: the variable whose guard failed, its values, and the line that reads it."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from torchblame.model.source import live_frames, pick_sources
from torchblame.model.speed.account import FailedGuard
from torchblame.target.decisions.dynamo.naming import definition

_VARIABLE = re.compile(r"[LG]\['\w+'\](?:\.\w+\b(?!\()|\[(?:'[^']*'|\d+)\])*")
_EXPECTED = re.compile(r"expected ([^,]+), actual (.+)|== (.+)")
_SIZE = re.compile(r"size mismatch|stride mismatch|\.size\(\)\[")
_LONGEST = 120


def failed_guard(entries: Sequence[Any], frame: Any) -> FailedGuard | None:
    """Returns the guard that fails most often among the frame's earlier compiles."""
    checked = (entry.guard_manager.check_verbose(frame.f_locals) for entry in entries)
    failed = [_described(each, frame) for each in checked if not each.result and each.verbose_code_parts]
    if not failed:
        return FailedGuard("the backend", "it is another object than in the last compile") if entries else None
    commonest = Counter(each.variable for each in failed).most_common(1)[0][0]
    return next(each for each in failed if each.variable == commonest)


def _described(report: Any, frame: Any) -> FailedGuard:
    scope = {"L": frame.f_locals, "G": frame.f_globals}
    checks = [part.partition("  #")[0].strip() for part in report.verbose_code_parts]
    # All the guards on symbolic sizes are reported together.
    check = next((each for each in checks if len(checks) > 1 and _value_of(each, scope) is False), checks[0])
    read_at = [(each.filename, each.lineno) for each in reversed(getattr(report, "user_stack", None) or ())]
    source = pick_sources([*read_at, *live_frames()]) if read_at else definition(frame.f_code)
    if (named := _VARIABLE.search(check)) is None:
        return FailedGuard(check[:_LONGEST], check[:_LONGEST], source=source)
    value, is_size = _value_of(named[0], scope), bool(_SIZE.search(check))
    if (expected := _EXPECTED.search(check)) and expected[2]:
        values: tuple[str, ...] = expected[1], expected[2]
    elif isinstance(value, (int, float, str, type(None))):
        values = *([expected[3]] if expected else []), repr(value)
    else:
        values = (str(list(value.shape)),) if isinstance(value, torch.Tensor) and is_size else ()
    may_be_dynamic = is_size or type(value) is int
    return FailedGuard(
        _as_written(named[0]),
        _as_written(check)[:_LONGEST],
        tuple(each[:_LONGEST] for each in values),
        source,
        named[0] if may_be_dynamic else "",
        is_size,
    )


def _value_of(expression: str, scope: dict[str, Any]) -> Any:
    """Evaluates what the guard itself has just evaluated."""
    try:
        return eval(expression, dict(scope))
    except Exception:  # It needs one of Dynamo's helpers, or is no expression.
        return Ellipsis


def _as_written(text: str) -> str:
    text = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", text)
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", text)
