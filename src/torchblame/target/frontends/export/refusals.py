"""An export that raises: the line, what to change there, and the other ways of exporting that are worth a try."""

import os
import re
import tempfile
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from msgspec import structs
from torch.utils._pytree import tree_leaves, tree_map

from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.front_ends import DRAFT
from torchblame.model.protocol.events import Note
from torchblame.model.source import distinct, pick_sources
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.errors.chain import chain_of, text_of
from torchblame.target.failures import describe
from torchblame.target.frontends.export.assumptions import Assumptions
from torchblame.target.frontends.export.guards import Guard, op_in
from torchblame.target.frontends.export.recipes import Recipe
from torchblame.target.frontends.export.sites import site_in

_ADVICE = {
    r"data-dependent|GuardOnDataDependent|DataDependentOutput|DynamicOutputShape": (
        "it needs a value that is in a tensor (a data-dependent guard)",
        "State what always holds with torch._check, or choose with torch.cond or torch.where.",
    ),
    r"no fake impl|UnsupportedOperator|meta kernel": (
        "the op has no fake kernel",
        "Register one with torch.library.register_fake.",
    ),
    r"numpy|data pointer|data_ptr": (
        "it reads a tensor's memory, and tracing has none",
        "Use torch's own ops here, or wrap this code in a custom op with a fake kernel.",
    ),
}
_MOST_NOTES = 8


def blamed(whole: Decision, assumptions: Assumptions, error: Exception) -> Decision:
    """Returns the decision to export, with the line and the op at which that failed."""
    failure, words = describe(error, compiling=True), " ".join(map(_words, chain_of(error)))
    if "Constraints violated" in words and (guard := _unwanted(assumptions.guards.found, words)):
        why = "it fixes a size" if guard.fixes_a_size else "it adds a guard on a size"
        advice = "Write this line so that it holds for any size, narrow the Dim, or give Dim.AUTO in its place."
        why = f"{why} that dynamic_shapes declares free (a constraint violation)"
        source, op, expression = guard.source, guard.op, guard.expression
    else:
        why, advice = next((found for sign, found in _ADVICE.items() if re.search(sign, words)), ("", ""))
        stack = list(traceback.walk_tb(error.__traceback__))[::-1]
        site = site_in(stack)
        source, op = distinct([*failure.traced_source, *site.source, *failure.source]), failure.op or op_in(stack)
        expression = site.expression * (site.source[:1] == source[:1])
    name = ": ".join(filter(None, [expression or op or ("this line" if why else whole.name), why]))
    ops, source = tuple(filter(None, [op])), source or whole.source
    return structs.replace(
        whole, name=name, ops=ops, source=source, advice=tuple(filter(None, [advice])), is_broken=True
    )


def _words(error: BaseException) -> str:
    return f"{type(error).__name__} {text_of(error)}"


def _unwanted(guards: list[Guard], message: str) -> Guard | None:
    """Returns the guard that fits the message best. torch prints each in a form of its own, but keeps its numbers."""
    numbers, says_fixed = set(re.findall(r"\b\d+\b", message)), "specialized" in message or "constant" in message

    def fit(guard: Guard) -> tuple[bool, bool]:
        return set(re.findall(r"\b\d+\b", str(guard.condition))) <= numbers, guard.fixes_a_size == says_fixed

    return max(guards, key=fit, default=None)


def other_ways(recipe: Recipe) -> Iterator[tuple[Decision, dict[str, Any] | None]]:
    """Yields how export is called, each with the options that switching it off gives. None stands for draft_export."""

    def way(key: str, name: str, change: str) -> Decision:
        return recipe.decision(Kind.EXPORT_OPTION, name, key, detail=f"the export passes with {change}")

    shapes, is_strict = recipe.options.get("dynamic_shapes"), bool(recipe.options.get("strict"))
    if isinstance(shapes, (tuple, list, dict)) and any(map(_is_binding, tree_leaves(shapes))):
        free = tree_map(lambda dim: torch.export.Dim.AUTO if _is_binding(dim) else dim, shapes)
        deferring = "prefer_deferred_runtime_asserts_over_guards"
        yield way("guards", "guards that must hold while tracing", f"{deferring}=True"), {deferring: True}
        yield way("dims", "the declared Dims", "Dim.AUTO for each, which may fix a size"), {"dynamic_shapes": free}
    mode = "strict tracing" if is_strict else "non-strict tracing"
    yield way("strictness", mode, f"strict={not is_strict}"), {"strict": not is_strict}
    yield way(DRAFT, "tracing without data", "draft_export, which assumes what holds for the example"), None


def _is_binding(dim: Any) -> bool:
    return isinstance(dim, torch.export.Dim) or getattr(getattr(dim, "type", None), "name", "") == "DYNAMIC"


def as_planned(board: Switchboard, recipe: Recipe, export: Callable[..., Any]) -> Any:
    options, is_draft = dict(recipe.options), False
    for decision, change in other_ways(recipe):
        if not board.allows(Kind.EXPORT_OPTION, [decision.id]):
            options, is_draft = options | (change or {}), is_draft or change is None
    if not is_draft:
        return export(recipe.module, recipe.args, recipe.kwargs, **options)
    with tempfile.TemporaryDirectory() as logs, mock.patch.dict(os.environ, {"TORCH_DTRACE": logs}):
        program = torch.export.draft_export(recipe.module, recipe.args, recipe.kwargs, **options)
    for text in list(dict.fromkeys(_findings(program._report)))[:_MOST_NOTES]:
        board.emit(Note(text))
    return program


def _findings(report: Any) -> Iterator[str]:
    """Yields all that export would stop at, of which its error shows only the first."""
    for failure in report.failures:
        data, files = failure.data, report.str_to_filename
        frames = [(files.get(each["filename"], ""), each["line"]) for each in reversed(data.get("user_stack", ()))]
        place = "".join(
            f", at {each.file}:{each.line}" for each in pick_sources(each for each in frames if each[0])[:1]
        )
        what = failure.failure_type.name.lower().replace("_", " ")
        yield f"draft_export reports: {what} ({data.get('expr') or data.get('op')}){place}."
