"""Runs scripts that were written for torch's bisector, which passes them their backend in a variable."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from torchblame.model.workload import Workload

BACKEND_VARIABLE = "TORCH_COMPILE_BACKEND"
_OWN_DEFAULT = re.compile(
    rf"""{BACKEND_VARIABLE}["']\s*(,|\)\s*or)(?!\s*["'](eager|aot_eager\w*|inductor)["']|\s*None)"""
)
_LONGEST_SOURCE = 1 << 20


def variables_for(workload: Workload) -> dict[str, str]:
    """Returns the variable that selects Inductor, unless it is set or the script has a default backend of its own."""
    named = (os.path.join(workload.cwd, word) for word in (workload.target, *workload.args) if word.endswith(".py"))
    is_chosen = BACKEND_VARIABLE in os.environ or any(map(_OWN_DEFAULT.search, _texts(named)))
    return {} if is_chosen else {BACKEND_VARIABLE: "inductor"}


def note_for(workload: Workload, imported: Iterable[str]) -> str | None:
    if variables_for(workload) and any(BACKEND_VARIABLE in text for text in _texts(imported)):
        return f"{BACKEND_VARIABLE} was `inductor` in every probe. Set it yourself to examine another backend."
    return None


def _texts(files: Iterable[str]) -> Iterator[str]:
    for file in files:
        with suppress(OSError), open(file, errors="replace") as source:
            yield source.read(_LONGEST_SOURCE)
