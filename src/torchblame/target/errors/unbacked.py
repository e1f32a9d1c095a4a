"""Sizes and numbers that are read from a tensor's values, and the line that made each."""

import re
import weakref
from collections.abc import Callable
from typing import Any

from torchblame.debug_log import swallowing
from torchblame.model.failure import DataDependent
from torchblame.model.source import Source, pick_sources
from torchblame.target.errors.chain import torchs_frames
from torchblame.target.errors.details import lines_of
from torchblame.target.patching import Patch, resolve, wrapped

_SYMBOL = re.compile(r"\bz?uf?\d+\b")
_MOST = 3
_made_at: weakref.WeakKeyDictionary[Any, dict[str, tuple[Source, ...]]] = weakref.WeakKeyDictionary()
"""For each ShapeEnv, the lines of its unbacked symbols. torch keeps only a shortened text, and overwrites that."""


def noting_lines() -> Patch:
    def created(original: Callable[..., Any], shapes: Any, prefix: str, symbol: Any, *args: Any, **kwargs: Any) -> Any:
        with swallowing("noting the line of an unbacked symbol"):
            traced = reversed(resolve("torch._guards:TracingContext").extract_stack())
            lines = lines_of(resolve("torch.fx.traceback").get_current_meta())
            lines = lines or pick_sources((frame.filename, frame.lineno or 0) for frame in traced)
            _made_at.setdefault(shapes, {})[str(symbol)] = lines
        return original(shapes, prefix, symbol, *args, **kwargs)

    path = "torch.fx.experimental.symbolic_shapes:ShapeEnv._log_create_unbacked_symbol"
    return wrapped(path, created, takes=("self", "prefix", "symbol"))


def involved_in(error: BaseException, text: str) -> tuple[DataDependent, ...]:
    """Returns the symbols that the text names, among those of the compile that raised the error."""
    names = dict.fromkeys(name.removeprefix("z") for name in _SYMBOL.findall(text))
    made = _symbols_of_the_compile(error) if names else {}
    return tuple(DataDependent(name, made[name]) for name in names if name in made)[:_MOST]


def _symbols_of_the_compile(error: BaseException) -> dict[str, tuple[Source, ...]]:
    for frame in torchs_frames(error):
        own = frame.f_locals.get("self")
        attributes = getattr(own, "__dict__", {})
        holders = (own, frame.f_locals.get("shape_env"), attributes.get("shape_env"), attributes.get("_shape_env"))
        for shapes, made in _made_at.items():
            if any(shapes is each for each in holders):
                return made
    return {}
