"""Makes what the C++ compiler builds appear in a cache whole, or not at all.

torch has the compiler write in place, and takes any file of that name as built. Probes are ended at any moment and
share their kernels, so half a file would fail every later probe that needs it. Half a precompiled header would be left
to the user's own runs.
"""

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchblame.model.protocol.places import CACHE_VARIABLE
from torchblame.target.patching import Patch, wrapped

_UNFINISHED = ".part"


def building_whole() -> Patch:
    def build(original: Callable[[Any], None], builder: Any) -> None:
        target = builder.get_target_file_path()
        if builder._output != f"-o {target}" or not _is_shared(Path(target)):
            original(builder)
            return
        aside = copy.copy(builder)
        aside._output += _UNFINISHED
        original(aside)
        with suppress(FileNotFoundError):  # torch has its own error for a compiler that wrote nothing.
            os.replace(target + _UNFINISHED, target)

    return wrapped("torch._inductor.cpp_builder:CppBuilder.build", build)


def _is_shared(target: Path) -> bool:
    """Whether another run may take this file as built. One that the job has asked for elsewhere is its own."""
    cache = os.environ.get(CACHE_VARIABLE)
    return target.suffix in (".gch", ".pch") or bool(cache and target.is_relative_to(cache))
