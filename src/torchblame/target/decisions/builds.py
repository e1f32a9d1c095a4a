"""Makes what the C++ compiler builds appear in a cache whole, or not at all.

torch has the compiler write in place, and takes any file of that name as built. Probes are ended at any moment and
share their kernels, so half a file would fail every later probe that needs it. Half a precompiled header would be left
to the user's own runs.
"""

import copy
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchblame.model.protocol.places import CACHE_VARIABLE
from torchblame.target.patching import Patch, wrapped

_UNFINISHED = ".part"


def building_whole() -> Patch:
    """Changes each builder as it is made, since it may wait in a queue until the probe's hooks are gone."""

    def make(original: Callable[..., None], builder: Any, *args: Any, **kwargs: Any) -> None:
        original(builder, *args, **kwargs)
        target = builder.get_target_file_path()
        if builder._output.endswith(f"-o {target}") and _is_shared(Path(target)):
            builder.build = functools.partial(_build_aside, builder, target)

    return wrapped("torch._inductor.cpp_builder:CppBuilder.__init__", make)


def _build_aside(builder: Any, target: str) -> None:
    aside = copy.copy(builder)
    aside._output += _UNFINISHED
    type(builder).build(aside)
    with suppress(FileNotFoundError):  # torch has its own error for a compiler that wrote nothing.
        os.replace(target + _UNFINISHED, target)


def _is_shared(target: Path) -> bool:
    """Whether another run may take this file as built. One that the job has asked for elsewhere is its own."""
    cache = os.environ.get(CACHE_VARIABLE)
    return target.suffix in (".gch", ".pch") or bool(cache and target.is_relative_to(cache))
