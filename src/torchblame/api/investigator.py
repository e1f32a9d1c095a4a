"""The search, on a function of this process."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from torchblame.api.result import Diagnosis
from torchblame.api.speed import SpeedDiagnosis
from torchblame.model.errors import UsageError
from torchblame.model.results import DEFAULT_FOLDER
from torchblame.model.workload import Form, Workload


@dataclass(frozen=True, kw_only=True)
class Investigator:
    """`diagnose`, `bisect` and `slow` with options, which are those of the command line.

    Each probe is another process, so this one's torch is left as it was. Wrong usage raises ValueError.
    """

    out: str | os.PathLike[str] = DEFAULT_FOLDER
    culprit_only: bool = True
    """If false, it goes on to a workaround, a repro and a trace."""
    timeout: float | None = None
    """Seconds for each probe."""
    budget: float | None = None
    """Minutes for the whole search."""
    repeat: int = 1
    jobs: int | None = None
    confirm: bool | None = None
    """Whether to call the function again to confirm a cure. By default it is, if it was quick and left no trace."""
    allow_writes: bool = False
    """Whether it may be called again even if the files that it changes cannot be put back."""

    def __post_init__(self) -> None:
        for name in ("timeout", "budget", "repeat", "jobs"):
            value, kind = getattr(self, name), int if name in ("repeat", "jobs") else (int, float)
            if (value is not None or name == "repeat") and not (isinstance(value, kind) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a positive {'whole ' if kind is int else ''}number, not {value!r}")

    def diagnose(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Diagnosis:
        """Finds what makes `torch.compile(fn)(*args, **kwargs)`, or its backward pass, fail or differ from eager.

        `fn` is a function or a module. To choose a backend, a mode or options, compile it yourself and pass that.
        """
        return self._search("diagnose", fn, args, kwargs)

    def bisect(self, check: Callable[[], object]) -> Diagnosis:
        """Finds what makes `check` raise or return false. It compiles for itself, and takes no arguments."""
        return self._search("bisect", check, (), None)

    def slow(self, job: Callable[[], object]) -> SpeedDiagnosis:
        """Finds why compiling does not pay in `job`, which compiles for itself, and takes no arguments.

        Of the options, only `out`, `budget` and `confirm` apply.
        """
        if not callable(job):
            raise TypeError(f"slow takes something to call, not a {type(job).__name__}")
        from torchblame.api.hosting import hosted
        from torchblame.driver.session.slowness import SpeedOptions, diagnose_speed
        from torchblame.target.hosts.function import FunctionCall

        call, out = FunctionCall(job, is_check=False), Path(self.out)
        hosting = functools.partial(hosted, call)
        options = SpeedOptions(out, self.budget and self.budget * 60, self.confirm, hosting=hosting)
        with _wrong_usage_as_value_error():
            found = diagnose_speed(Workload(Form.CALL, call.name, (), os.getcwd()), options)
        return SpeedDiagnosis(**structs.asdict(found), out=str(out.absolute()))

    def _search(
        self, command: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> Diagnosis:
        if not callable(function):
            raise TypeError(f"{command} takes something to call, not a {type(function).__name__}")
        # These import torch and the whole driver, which `import torchblame` must not wait for.
        from torchblame.api.hosting import hosted
        from torchblame.driver.investigate.scope import Scope
        from torchblame.driver.run.allowance import Limits
        from torchblame.driver.session.diagnosing import Options, diagnose
        from torchblame.model.checks.comparison import Checking
        from torchblame.model.checks.options import CheckOptions
        from torchblame.target.hosts.function import FunctionCall

        call, out = FunctionCall(function, args, kwargs), Path(self.out)
        options = Options(
            out,
            Scope(culprit_only=self.culprit_only, whole_callable=call.needs_compiling, confirm=self.confirm),
            Limits(self.timeout, self.jobs, self.budget and self.budget * 60),
            CheckOptions(checking=Checking(whole_callable=call.needs_compiling)),
            self.repeat,
            allow_writes=self.allow_writes,
            hosting=functools.partial(hosted, call),
        )
        with _wrong_usage_as_value_error():
            return Diagnosis.of(diagnose(command, Workload(Form.CALL, call.name, (), os.getcwd()), options), out)


@contextmanager
def _wrong_usage_as_value_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise ValueError(error.advising("another folder with Investigator(out=...)")) from None
