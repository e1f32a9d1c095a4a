"""Which ops the user wants checked."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import get_args

from torchblame.model.checks.mismatch import OpScope, Skip
from torchblame.target.crossref.fakes.operators import Operator, name_of


class Selection:
    def __init__(self, scope: OpScope, ignore: Iterable[object]) -> None:
        if scope not in get_args(OpScope):
            raise ValueError(f"scope must be 'all' or 'custom', not {scope!r}")
        self._scope = scope
        self._patterns = [name_of(op) for op in ([ignore] if isinstance(ignore, str) else ignore)]
        self._ignored: dict[str, bool] = {}

    def excludes(self, operator: Operator) -> Skip | None:
        if self._scope == "custom" and not operator.custom:
            return Skip.OUT_OF_SCOPE
        return self.ignores(operator.name)

    def ignores(self, name: str) -> Skip | None:
        if name not in self._ignored:
            spellings = name, name.rpartition(".")[0]
            self._ignored[name] = any(fnmatchcase(text, pattern) for text in spellings for pattern in self._patterns)
        return Skip.IGNORED if self._ignored[name] else None
