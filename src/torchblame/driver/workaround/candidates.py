"""Changes that may cure the failure, from the plainest on. None has been tried yet."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torchblame.driver.investigate.explanation import Cause, Explanation
from torchblame.model.decisions.decision import CAPTURE, Decision, titled
from torchblame.model.decisions.kinds import Kind, Trait
from torchblame.model.decisions.plan import Rung
from torchblame.model.decisions.settings import GRAPH_CACHES, NAMESPACES, SETTINGS, Setting, parse_setting, settings_in
from torchblame.model.diagnosis import RungResult

_BACKENDS = {
    Rung.DECOMPOSITION: ("aot_eager_decomp_partition", "leave out Inductor"),
    Rung.AOT_AUTOGRAD: ("aot_eager", "leave out Inductor and its decompositions"),
    Rung.DYNAMO: ("eager", "only trace, and compile nothing"),
}
_BLUNT = {setting.name for setting in SETTINGS if setting.is_blunt}
_WIDTH = 110
_OUR_IMPORT = "import torchblame"
_OVERLOAD = re.compile(r"\w+\.\w+\.\w+")


@dataclass(frozen=True)
class Edit:
    description: str
    imports: tuple[str, ...]
    statements: tuple[str, ...]
    outside_the_key: bool = False
    """Whether torch's cache keys fail to show it."""
    keeps_compiling: bool = True

    @property
    def code(self) -> str:
        imports = set(self.imports) if self.imports == (_OUR_IMPORT,) else {"import torch", *self.imports}
        lines = [*sorted(imports, key=lambda line: (line.startswith("from"), line)), "", *self.statements]
        if self.outside_the_key:
            tag = re.sub(r"\W+", "-", self.description)[:60]
            lines += [
                "# Graphs that were cached without this change must not be used.",
                f'torch.compiler.config.cache_key_tag += "+{tag}"',
            ]
        return "\n".join(lines) + "\n"


def candidates(found: Explanation, ladder: Sequence[RungResult], torch: str) -> list[Edit]:
    causes = found.causes
    flips = [settings_in(ids) for ids in found.curing_settings] if len(causes) == 1 else []
    blunt = [flip for flip in flips if any(setting.name in _BLUNT for setting in flip)]
    plain = [_in_plain_torch(cause) for cause in causes]
    is_only_settings = all(cause.kind.has(Trait.CONFIGURES) for cause in causes)
    edits = [
        *([joined([change for change in plain if change])] if all(plain) else []),
        *(_assigning(flip) for flip in flips if flip not in blunt),
        *_switching_off_by_name(causes, torch),
        *(_meeting_needs(causes[0], found.curing_settings, torch) if len(causes) == 1 else ()),
        *map(_assigning, blunt),
        *(switching_off(causes, torch) if not is_only_settings else ()),
        *(_forcing(causes, torch) if is_only_settings else ()),
        *_stopping_early(ladder),
    ]
    return list(dict.fromkeys(edits))


def joined(changes: Sequence[Edit]) -> Edit:
    changes = list(dict.fromkeys(changes))
    return Edit(
        "; ".join(change.description for change in changes),
        tuple(line for change in changes for line in change.imports),
        tuple(line for change in changes for line in change.statements),
        any(change.outside_the_key for change in changes),
    )


def _assigning(settings: Sequence[Setting]) -> Edit:
    imports = tuple(f"import {NAMESPACES[setting.namespace]}" for setting in settings)
    description = "set " + " and ".join(f"{setting.name} to {setting.value!r}" for setting in settings)
    return Edit(description, imports, tuple(setting.statement for setting in settings))


def _in_plain_torch(cause: Cause) -> Edit | None:
    """Returns an edit that needs only torch. Settings are all flipped; of other decisions, any one off will do."""
    if settings := settings_in(cause.ids):
        return _assigning(settings)
    if caches := [GRAPH_CACHES[decision.name] for decision in cause.decisions if cause.kind is Kind.CACHE]:
        return replace(_assigning(caches), description=f"do without the {cause.decisions[0].name}")
    return next(filter(None, map(_by_recipe, cause.decisions)), None)


def _by_recipe(decision: Decision) -> Edit | None:
    """Follows the recipe of its kind. torch has no name for code that the program has plugged in."""
    recipe = decision.kind.row.plain_torch
    if isinstance(recipe, str):
        return _assigning([parse_setting(recipe)])
    op = next(iter(decision.ops), "")
    if recipe is None or decision.is_foreign or (recipe.needs_overload and not _OVERLOAD.fullmatch(op)):
        return None
    lines = (recipe.description, *(recipe.for_python_kernel if decision.is_python_kernel else ()), *recipe.statements)
    description, *statements = (line.format(op=op, name=decision.name) for line in lines)
    return Edit(description, recipe.imports, tuple(statements), recipe.outside_the_key)


def switching_off(causes: Sequence[Cause], torch: str) -> Iterator[Edit]:
    if all(cause.kind.row.can_switch_off for cause in causes):
        verb = "leave to eager autograd" if all(cause.kind is Kind.LIMIT for cause in causes) else "switch off"
        is_kernels = all(cause.kind is Kind.TRITON_KERNEL for cause in causes)
        description = f"do as eager does with {_names(causes)}" if is_kernels else f"{verb} only {_names(causes)}"
        yield call_of_switch_off(description, [id for cause in causes for id in cause.lasting_ids], torch)


def _switching_off_by_name(causes: Sequence[Cause], torch: str) -> Iterator[Edit]:
    """Uses ids that name no graph and no line, for a fault that shows wherever its op or its rewrite does."""
    kinds = [decision.kind for cause in causes for decision in cause.decisions]
    if all(kind.has(Trait.NAMESAKES) and kind.has(Trait.NAMED_AFTER_OP | Trait.FEEDS) for kind in kinds):
        ids = [id for cause in causes for id in (*cause.namesakes, *cause.also_off)]
        yield call_of_switch_off(f"switch off {_names(causes)} in every graph", ids, torch)


def _names(causes: Sequence[Cause]) -> str:
    return " and ".join(dict.fromkeys(_phrase(cause.decisions[0]) for cause in causes))


def _forcing(causes: Sequence[Cause], torch: str) -> Iterator[Edit]:
    """Forces the settings, since an assignment loses to the script's own, and to its `mode=` and `options=`."""
    if settings := [setting for cause in causes for setting in settings_in(cause.ids)]:
        yield call_of_switch_off(
            "force " + " and ".join(map(str, settings)), [setting.id for setting in settings], torch
        )


def _meeting_needs(cause: Cause, known: Sequence[tuple[str, ...]], torch: str) -> Iterator[Edit]:
    """Flips the other settings that the failure needs. One that the script itself changes must be forced."""
    needed = [each for each in cause.conditions if each.kind is Kind.SETTING]
    ids = tuple(each.id for each in needed)
    if any(each.is_foreign for each in needed):
        yield call_of_switch_off("force " + " and ".join(map(str, settings_in(ids))), ids, torch)
    elif ids and ids not in known:
        yield _assigning(settings_in(ids))


def _phrase(decision: Decision) -> str:
    if decision.kind is Kind.LIMIT:
        return f"the {decision.name}"
    return "compiled autograd" if decision.id == CAPTURE else f"the {titled(decision.kind, decision.name)}"


def call_of_switch_off(description: str, ids: Sequence[str], torch: str) -> Edit:
    arguments = [*map(repr, dict.fromkeys(ids)), f"torch={torch!r}"]
    line = f"torchblame.switch_off({', '.join(arguments)})"
    lines = (line,) if len(line) <= _WIDTH else ("torchblame.switch_off(", *(f"    {a}," for a in arguments), ")")
    return Edit(description, (_OUR_IMPORT,), lines)


def _stopping_early(ladder: Sequence[RungResult]) -> Iterator[Edit]:
    for rung, (backend, description) in _BACKENDS.items():
        if any(step.rung is rung and step.passes for step in ladder):
            stance = f'torch.compiler.set_stance(force_backend="{backend}")'
            yield Edit(description, (), (stance,), keeps_compiling=False)
            return
