"""Find the torch.compile decision, and the source line, that breaks your program.

The public surface is what this module exports and the documented command line. Every submodule is internal.

PYTEST_DONT_REWRITE: a probe imports this package before pytest starts, which pytest would otherwise warn about.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from os import PathLike
from typing import Any, Literal

from torchblame.api.investigator import Investigator
from torchblame.api.result import Diagnosis
from torchblame.api.speed import SpeedDiagnosis
from torchblame.model.checks.mismatch import Aspect, CrossrefResult, Mismatch, MismatchWarning, Skip
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.diagnosis import Culprit, Verdict
from torchblame.model.errors import WorkaroundWarning
from torchblame.model.source import Source

__version__ = "0.2.0"

__all__ = [
    "Aspect",
    "CrossrefResult",
    "Culprit",
    "Diagnosis",
    "Investigator",
    "Kind",
    "Mismatch",
    "MismatchWarning",
    "Skip",
    "Source",
    "SpeedDiagnosis",
    "Stage",
    "Verdict",
    "WorkaroundWarning",
    "__version__",
    "bisect",
    "compiled_autograd",
    "crossref",
    "diagnose",
    "slow",
    "switch_off",
    "trace",
]


def diagnose(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Diagnosis:
    """Finds what makes `torch.compile(fn)(*args, **kwargs)`, or its backward pass, fail or differ from eager.

        print(torchblame.diagnose(model, batch))

    Each probe is another process, so this one's torch is left as it was. `Investigator` takes options.
    """
    return Investigator().diagnose(fn, *args, **kwargs)


def bisect(check: Callable[[], object]) -> Diagnosis:
    """Finds what makes `check` raise or return false. It calls torch.compile itself.

    torchblame.bisect(lambda: torch.allclose(torch.compile(model)(batch), model(batch)))
    """
    return Investigator().bisect(check)


def slow(job: Callable[[], object]) -> SpeedDiagnosis:
    """Finds why compiling does not pay in `job`, and what each cause costs. It calls torch.compile itself.

    print(torchblame.slow(lambda: train(torch.compile(model), steps=200)))
    """
    return Investigator().slow(job)


def compiled_autograd(
    shapes: Literal["static", "duck", "dynamic"] = "static", *, backend: str | Callable[..., Any] = "inductor"
) -> AbstractContextManager[None]:
    """Runs each backward in the block with compiled autograd, choosing how the sizes of its inputs are treated.

        with torchblame.compiled_autograd():
            loss.backward()

    With "static", a size is a constant until it changes or is marked as dynamic. With "duck", all sizes are
    symbolic, and equal ones share a symbol. With "dynamic", each has a symbol of its own.
    """
    from torchblame.target.decisions.compiled_autograd.policy import POLICIES, enabled

    if shapes not in POLICIES:
        raise ValueError(f"shapes must be one of {', '.join(map(repr, POLICIES))}, not {shapes!r}")
    return enabled(shapes, backend)


def crossref(
    scope: Literal["all", "custom"] = "all", ignore: Iterable[object] = ()
) -> AbstractContextManager[CrossrefResult]:
    """Compares every op that runs in the block with what its fake kernel promises the compiler.

        with torchblame.crossref() as result:
            model(batch).sum().backward()
        print(result)

    `scope` is "all" or "custom". `ignore` takes ops, their names, and patterns such as "mylib.*".
    Compiled functions run eagerly inside the block, unless their backend is "torchblame_crossref".
    """
    from torchblame.target.crossref import collecting  # Imports torch, which the command line must not wait for.

    return collecting(scope, ignore)


def trace(directory: str | PathLike[str]) -> AbstractContextManager[None]:
    """Records what the compiler does in the block, and then writes trace.json, report.html and graphs/ to `directory`.

        with torchblame.trace("torchblame-out"):
            torch.compile(model)(batch).sum().backward()

    They are written even if the block raises. Raises ValueError, before the block runs, if the folder cannot be used.
    """
    from torchblame.api.trace import trace_block

    return trace_block(directory)


def switch_off(*ids: str, torch: str | None = None) -> None:
    """Keeps these compiler decisions off for the rest of the process. Call it before anything is compiled.

    A `workaround.py` makes this call where plain torch has no switch that is narrow enough. The ids are those of
    `torchblame decisions`. A `WorkaroundWarning` is issued at once if the installed torch is not the version
    `torch`, and at exit for each id that matched nothing.
    """
    from torchblame.model.decisions.plan import check_ids
    from torchblame.model.errors import UsageError
    from torchblame.target.decisions import switch_off  # Imports torch, as `crossref` does.

    try:
        check_ids(ids)
    except UsageError as error:
        raise ValueError(str(error)) from None
    switch_off.switch_off(ids, torch)
