"""How an exported program was made, so that it can be made again: under another plan, or for other inputs."""

import io
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import torch

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.front_ends import HINT
from torchblame.model.source import Frame, Source, live_frames, pick_sources
from torchblame.target.decisions.dynamo.naming import function_id, function_name
from torchblame.target.frontends.export.sites import Divergence
from torchblame.target.patching import assigned

Step = Callable[[Any], Any]
"""Takes a program, and returns the next form of it."""


def autocast_now() -> tuple[object, ...]:
    return tuple(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda"))


@dataclass(frozen=True)
class Recipe:
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    """The other arguments of `export`."""
    stack: tuple[Frame, ...]
    """Where it was exported."""
    steps: tuple[Step, ...] = ()
    """What was done to it since. The last step of a recipe that is served gives something to call."""
    step_sources: tuple[tuple[Source, ...], ...] = ()
    given: Any = None
    """The program, if it was not exported here or has been edited. Its own module then stands for the original."""
    outline: list[object] = field(default_factory=list)
    """The state of the module when it was exported."""
    autocast: tuple[object, ...] = field(default_factory=autocast_now)

    @property
    def code(self) -> CodeType:
        forward = type(self.module).forward
        while hasattr(forward, "__wrapped__"):
            forward = forward.__wrapped__
        code: CodeType = getattr(forward, "__code__", None) or torch.nn.Module.__call__.__code__
        return code

    @property
    def name(self) -> str:
        return "the loaded program" if self.given else function_name(self.code)

    @property
    def source(self) -> tuple[Source, ...]:
        return pick_sources(self.stack)

    def decision(self, kind: Kind, name: str, *parts: object, **fields: Any) -> Decision:
        fields = {"source": self.source} | fields
        return Decision(kind, decision_id(kind, function_id(self.code), *parts), name, graph=self.name, **fields)

    def hint(self, found: Divergence, detail: str) -> Decision:
        """Returns what tells the search where in the module a step goes wrong."""
        source = found.site.source or pick_sources([(self.code.co_filename, self.code.co_firstlineno)])
        fields = {"ops": found.ops, "source": source, "detail": detail, "is_broken": True}
        return self.decision(Kind.EXPORT, str(found), HINT, **fields)

    def then(self, step: Step) -> "Recipe":
        earlier = replaying.recipe.step_sources[len(self.steps) :] if replaying.recipe else ()
        source = earlier[0] if earlier else pick_sources(live_frames())
        return replace(self, steps=(*self.steps, step), step_sources=(*self.step_sources, source))


class _Replay(threading.local):
    recipe: Recipe | None = None
    is_anew: bool = False
    """Whether it is for one call that the first program could not serve. It then makes no decisions of its own."""
    loader: Any = None
    """A package that will do again, since the plan changes nothing in it."""


replaying = _Replay()


def follow(recipe: Recipe, *, is_anew: bool = False, loader: Any = None) -> Any:
    """Goes through torch's own functions again, and so through the hooks that are now in force."""
    with assigned(replaying, recipe=recipe, is_anew=is_anew, loader=loader):
        made = recipe.given or torch.export.export(recipe.module, recipe.args, recipe.kwargs, **recipe.options)
        for step in recipe.steps:
            made = step(made)
        return made


def saved_and_loaded(program: Any) -> Any:
    torch.export.save(program, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.export.load(buffer)


def hooks_of(module: Any) -> tuple[int, ...]:
    return (*module._forward_pre_hooks, *module._forward_hooks)


def plain_attributes(module: Any) -> dict[tuple[Any, str], object]:
    """Returns those of a module and of the modules in it, such as `training`, by their owner and name."""
    plain = (bool, int, float, str, type(None))
    return {(each, name): x for each in module.modules() for name, x in vars(each).items() if type(x) in plain}


def outline_of(module: Any) -> list[object]:
    """Returns which modules there are, with their hooks and their plain attributes."""
    modules = [(name, type(each), hooks_of(each)) for name, each in module.named_modules()]
    return [*modules, {(id(owner), name): repr(value) for (owner, name), value in plain_attributes(module).items()}]
