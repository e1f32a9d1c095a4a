"""Recognises the errors with which torch refuses what its design does not allow."""

import os
import re
import sys
from dataclasses import dataclass

from msgspec import structs

from torchblame.model import limits
from torchblame.model.limits import Limit
from torchblame.target.errors.chain import chain_of, frames_of, is_a, text_of, torchs_frames
from torchblame.target.errors.details import call_at_hand

_AOT_AUTOGRAD = os.path.join("_functorch", "_aot_autograd")
_EXPLANATION = re.compile(r"^ *Explanation: (.*)", re.MULTILINE)
_HINT = re.compile(r"^ *Hint: (.*)", re.MULTILINE)
_ASKS_FOR_A_REPORT = re.compile(r"\b(report|file)\b.*\b(issue|bug)\b", re.IGNORECASE)


@dataclass(frozen=True)
class _Refusal:
    """torch gives these no class of their own, so each is known by where it is raised and by a few of its words."""

    limit: Limit
    words: str
    file: str = _AOT_AUTOGRAD
    """Part of the path of a file that it passes through last, apart from torch's helpers for raising."""


_REFUSALS = (
    _Refusal(limits.DOUBLE_BACKWARD, "double backward|in backward for create_graph"),
    _Refusal(limits.DONATED_BUFFERS, "donated buffers"),
    _Refusal(limits.BACKWARD_TWICE, "backward through the graph a second time"),
    _Refusal(limits.TRANSFORMED_BACKWARD, "compiled backward function within vmap"),
    _Refusal(limits.DETERMINISM_CHANGED, "use_deterministic_algorithms"),
    _Refusal(limits.GUESSED_GRADIENT, "tangent but got|guessed its metadata"),
    _Refusal(limits.MUTATED_ALIASES, "view input mutations|input mutations on views|inputs that are mutated|aliased/"),
    _Refusal(limits.REFUSED_MUTATION, r"(?si)(?=.*(mutat|resiz)).*not (yet |currently )?(supported|allowed)"),
    _Refusal(limits.MUTATED_OUTPUT_VIEW, "of CompiledFunctionBackward is a view and", ""),
    _Refusal(limits.OVERWRITTEN_OUTPUT, "output of CUDAGraphs that has been overwritten", ""),
)


def limit_behind(error: BaseException) -> Limit | None:
    if is_a(error, "FailOnRecompileLimitHit"):
        return _recompile_limit(error)
    inner = chain_of(error)[-1]
    # Inside an op, it is the op's fake kernel that should have done without the value.
    if is_a(error, "UserError") and is_a(inner, "GuardOnDataDependentSymNode") and call_at_hand(error) is None:
        return limits.BRANCH_ON_SIZE
    if is_a(error, "Unsupported", "UncapturedHigherOrderOpError"):
        return _untraceable(error)
    if isinstance(inner, NotImplementedError) and _is_forward_ad(inner):
        return limits.FORWARD_AD
    # AOTAutograd generates some of its wrappers, so the frame that counts is the last that has a file.
    files = (
        frame.f_code.co_filename for frame in torchs_frames(inner) if not frame.f_code.co_name.startswith("_check")
    )
    last, text = next(files, ""), text_of(inner)
    return next((each.limit for each in _REFUSALS if each.file in last and re.search(each.words, text)), None)


def _is_forward_ad(error: BaseException) -> bool:
    frames = (frame for frame in torchs_frames(error) if frame.f_code.co_name == "apply_jvp")
    return any(is_a(frame.f_locals.get("self"), "CompiledFunctionBackward") for frame in frames)


def _untraceable(error: BaseException) -> Limit | None:
    """Returns Dynamo's own account of a graph break, unless its hints suspect a bug, in Dynamo or in the program."""
    stock, text = sys.modules["torch._dynamo.graph_break_hints"], text_of(error)
    is_suspect = any(hint.strip() in text for hint in (*stock.DYNAMO_BUG, *stock.DIFFICULT, *stock.USER_ERROR))
    is_backends = any(frame.f_code.co_name == "_call_user_compiler" for frame in torchs_frames(error))
    if is_suspect or is_backends or (explanation := _EXPLANATION.search(text)) is None:
        return None
    hints = [hint.strip() for hint in _HINT.findall(text) if hint not in stock.FUNDAMENTAL]
    hints = [hint for hint in hints if not _ASKS_FOR_A_REPORT.search(hint)]
    limit = limits.UNTRACEABLE if is_a(error, "Unsupported") else limits.UNTRACEABLE_BODY
    what = next(filter(None, (getattr(each, "gb_type", "") for each in chain_of(error))), text.partition("\n")[0])
    advice = tuple(dict.fromkeys([*hints, *limit.advice]))
    return structs.replace(limit, name=f"{limit.name}: {what}", why=explanation[1].strip(), advice=advice)


def _recompile_limit(error: BaseException) -> Limit:
    reasons = (frame.f_locals.get("recompile_reason") for frame, _ in frames_of(error))
    reason = str(next(filter(None, reasons), "")).partition("\n")[0].partition("  #")[0].strip()
    last = f" The last time, this guard had failed: {re.sub(r'^[0-9/]+: ', '', reason)}" if reason else ""
    return structs.replace(limits.RECOMPILE_LIMIT, why=limits.RECOMPILE_LIMIT.why + last)
