"""Changes that may cure the failure, from the narrowest to the widest. None has been tried yet."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchblame.driver.investigate.findings import Cause, Notebook
from torchblame.model.decisions.decision import CAPTURE, PYTHON_KERNEL, Decision, Kind, titled
from torchblame.model.decisions.plan import Rung
from torchblame.model.decisions.settings import NAMESPACES, Setting, settings_in

_BACKENDS = {
    Rung.DECOMPOSITION: ("aot_eager_decomp_partition", "leave out Inductor"),
    Rung.AOT_AUTOGRAD: ("aot_eager", "leave out Inductor and its decompositions"),
    Rung.DYNAMO: ("eager", "only trace, and compile nothing"),
}
_BLUNT = ("cpp.simdlen", "cpp.threads", "max_fusion_size", "pattern_matcher")
"""These give up much of what compiling gains."""
_OUR_IMPORT = "import torchblame"
_OP = re.compile(r"\w+\.\w+\.\w+")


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


def candidates(notebook: Notebook, causes: Sequence[Cause], torch: str) -> list[Edit]:
    flips = [settings_in(ids) for ids in notebook.curing_settings] if len(causes) == 1 else []
    is_blunt = [any(setting.entry in _BLUNT for setting in flip) for flip in flips]
    plain = [_in_plain_torch(cause) for cause in causes]
    is_only_settings = all(decision.kind in (Kind.SETTING, Kind.CACHE) for c in causes for decision in c.decisions)
    found = [
        *([_joined([change for change in plain if change])] if causes and all(plain) else []),
        *(_assigning(flip) for flip, blunt in zip(flips, is_blunt, strict=True) if not blunt),
        *(switching_off(causes, torch) if causes and not is_only_settings else ()),
        *(_assigning(flip) for flip, blunt in zip(flips, is_blunt, strict=True) if blunt),
        *(_forcing(causes, torch) if is_only_settings else ()),
        *_stopping_early(notebook),
    ]
    return list(dict.fromkeys(found))


def _joined(changes: Sequence[Edit]) -> Edit:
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
    return Edit(description, imports, tuple(setting.decision().detail for setting in settings))


def _in_plain_torch(cause: Cause) -> Edit | None:
    """Decisions that fail together are cured by switching off any one, but settings that cure together are not."""
    first = cause.decisions[0]
    if first.kind is Kind.SETTING:
        return _assigning(settings_in(cause.ids))
    if first.kind is Kind.CACHE and all(decision.detail.startswith("torch.") for decision in cause.decisions):
        statements = tuple(decision.detail for decision in cause.decisions)
        imports = tuple(f"import {statement.partition('.config.')[0]}.config" for statement in statements)
        return Edit(f"do without the {first.name}", imports, statements)
    return next(filter(None, map(_one_in_plain_torch, cause.decisions)), None)


def _one_in_plain_torch(decision: Decision) -> Edit | None:
    op = next(iter(decision.ops), "")
    fallback = f"make_fallback(torch.ops.{op}, warn=False, override_decomp=True)"
    lowering = "from torch._inductor.lowering import make_fallback"
    if decision.kind is Kind.LOWERING and _OP.fullmatch(op):
        return Edit(f"let {op} fall back to its eager kernel", (lowering,), (fallback,), outside_the_key=True)
    if decision.kind is Kind.DECOMPOSITION and _OP.fullmatch(op):
        imports = "from torch._inductor.decomposition import decompositions", lowering
        kernels = f"torch.ops.{op}.py_kernels"
        unhooking = f'for key in [key for key in {kernels} if "Autograd" in key.name]:\n    del {kernels}[key]'
        statements = (
            *[unhooking] * (decision.detail == PYTHON_KERNEL),
            f"decompositions.pop(torch.ops.{op}, None)",
            fallback,
        )
        return Edit(f"keep {op} whole, and let it fall back to its eager kernel", imports, statements, True)
    if decision.kind is Kind.PASS and "set as" not in decision.detail:
        statement = f'torch._inductor.config.disabled_passes += ",{decision.name}"'
        return Edit(f"skip the pass {decision.name}", ("import torch._inductor.config",), (statement,))
    if decision.kind is Kind.CSE:
        return _assigning([Setting("functorch.cse", False)])
    if decision.kind is Kind.DUCK_SIZING:
        return _assigning([Setting("fx.use_duck_shape", False)])
    return None


def switching_off(causes: Sequence[Cause], torch: str) -> Iterator[Edit]:
    names = " and ".join(dict.fromkeys(_phrase(cause.decisions[0]) for cause in causes))
    ids = [id for cause in causes for id in cause.lasting_ids]
    if any(decision.kind is Kind.BACKEND for cause in causes for decision in cause.decisions):
        return  # That is no less than not compiling.
    yield _call(f"switch off only {names}", ids, torch)


def _forcing(causes: Sequence[Cause], torch: str) -> Iterator[Edit]:
    """An assignment loses to the script's own, and to its `mode=` and `options=`."""
    if ids := [id for cause in causes for id in cause.ids if settings_in((id,))]:
        yield _call("force " + " and ".join(id.partition(":")[2] for id in ids), ids, torch)


def _phrase(decision: Decision) -> str:
    return "compiled autograd" if decision.id == CAPTURE else f"the {titled(decision.kind, decision.name)}"


def _call(description: str, ids: Sequence[str], torch: str) -> Edit:
    arguments = [*map(repr, dict.fromkeys(ids)), f"torch={torch!r}"]
    return Edit(description, (_OUR_IMPORT,), ("torchblame.switch_off(", *(f"    {a}," for a in arguments), ")"))


def _stopping_early(notebook: Notebook) -> Iterator[Edit]:
    for rung, (backend, description) in _BACKENDS.items():
        if rung in notebook.ladder and notebook.ladder[rung].passes:
            yield Edit(
                description, (), (f'torch.compiler.set_stance(force_backend="{backend}")',), keeps_compiling=False
            )
            return
