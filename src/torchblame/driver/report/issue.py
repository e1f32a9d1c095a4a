"""A draft of a bug report for PyTorch, in Markdown. Nothing is sent anywhere."""

import getpass
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from torchblame.driver.report.secrets import masked
from torchblame.driver.report.text import error_rows, ladder_of, phrase_of, printable
from torchblame.model.checks.kernels import first_wrong
from torchblame.model.decisions.kinds import Kind
from torchblame.model.diagnosis import Culprit, Diagnosis, Role
from torchblame.model.environment import steering_variables
from torchblame.model.failure import Ending

_ROLES = {Role.CAUSE: "- ", Role.CONDITION: "- Needs: ", Role.SYMPTOM: "- Shows in: "}
_HOME = re.compile(r"(?<![\w.])(/home/|/Users/|/var/home/)[^/\s'\"`]+|(?<![\w./])/root\b")


def issue_text(diagnosis: Diagnosis, repro: str | None, devices: Sequence[str]) -> str:
    diagnosis, repro = masked((diagnosis, repro), diagnosis.workload)
    return anonymous("\n\n".join(_parts(diagnosis, repro, devices)) + "\n")


def anonymous(text: str) -> str:
    """Removes home directories from the text, and the user's name from any other path."""
    home = os.path.expanduser("~")
    if len(home) > 1:
        text = re.sub(rf"{re.escape(home)}(?![\w-])", "~", text)
    text = _HOME.sub("~", text)
    with suppress(KeyError, OSError):
        name = re.escape(getpass.getuser())
        text = re.sub(rf"(?<=/){name}(?![^\W_])|(?<=[_-]){name}(?=/)|\b{name}(?=@)", "USER", text)
    return text


def _parts(diagnosis: Diagnosis, repro: str | None, devices: Sequence[str]) -> Iterator[str]:
    first, failure = diagnosis.culprits[0], diagnosis.failure
    yield "<!-- A draft by torchblame. Read it before you post it: it holds lines of your code. -->"
    yield f"# {diagnosis.front_end.value}: {_escaped(diagnosis.summary)}: {_escaped(first.name)}"
    lies = [mismatch for mismatch in diagnosis.mismatches if not mismatch.kernel_writes]
    if advice := [_escaped(mismatch.advice) for mismatch in lies if mismatch.custom]:
        yield "**This looks like a fault in a custom op, and not in PyTorch.**"
        yield from advice

    yield "## Repro"
    yield _fenced(repro, "python") if repro else "There is no standalone repro."
    if diagnosis.repro and diagnosis.repro.data:
        yield f"It needs `{diagnosis.repro.data}`, which holds values from the original run."

    if failure:
        yield "## Comparison with eager and float64" if failure.ending is Ending.WRONG else "## Error"
        yield "From the original program:"
        text = f"{failure.what}: {failure.message}" if failure.ending is Ending.EXCEPTION else str(failure)
        told = [*filter(None, [failure.gist]), *(f"{label}: {value}" for label, value in error_rows(failure))]
        yield _fenced("\n".join([text, *([""] if told else []), *told]), "text")

    yield "## Culprit"
    yield "\n".join(line for culprit in diagnosis.culprits for line in _culprit(culprit))
    if diagnosis.proof:
        yield f"It {_escaped(diagnosis.proof.statement)}."
    if kernel := first_wrong(diagnosis.kernels):
        which = "kernel in which the GPU faults" if kernel.faulted else "first kernel that is wrong on right inputs"
        yield f"The {which} is {_escaped(kernel.kernel)}."

    yield "## What was tried"
    rows = [(name, "passes" if step.passes else "fails") for name, step in ladder_of(diagnosis)]
    rows += [(setting, "passes") for setting, cures in diagnosis.settings_tried.items() if cures]
    rows += [(cure.description, "passes") for cure in filter(None, (diagnosis.workaround, *diagnosis.cures))]
    yield _table(("Stage or change", "Result"), rows)
    if in_vain := [setting for setting, cures in diagnosis.settings_tried.items() if not cures]:
        listing = _fenced("\n".join(in_vain), "text")
        summary = f"<summary>It still fails with these {len(in_vain)} settings</summary>"
        yield f"<details>{summary}\n\n{listing}\n\n</details>"

    if diagnosis.against:
        yield "## Other versions of torch"
        results = [(each.torch, "; ".join(filter(None, [each.result, each.fate_text]))) for each in diagnosis.against]
        yield _table(("torch", "Result"), [(diagnosis.torch or "this one", "fails"), *results])
    for each in (each for each in diagnosis.against if each.diff):
        summary = f"<summary>The generated code with torch {_escaped(each.torch)}</summary>"
        yield f"<details>{summary}\n\n{_fenced(each.diff, 'diff')}\n\n</details>"

    yield "## Versions"
    versions = {
        "torch": diagnosis.torch or "unknown",
        "Python": platform.python_version(),
        "Platform": platform.platform(),
        "Devices": ", ".join(devices) or "cpu",
        "torchblame": importlib.metadata.version("torchblame"),
    }
    yield _table(("", "Version"), versions.items())
    if variables := steering_variables():
        yield _table(("Environment variable", "Value"), variables.items())
    yield "Maintainers also ask for the output of `python -m torch.utils.collect_env`."


def _culprit(culprit: Culprit) -> Iterator[str]:
    yield _ROLES[culprit.role] + _escaped(phrase_of(culprit))
    if culprit.detail and culprit.kind is not Kind.FAKE_KERNEL:
        yield f"  - {_escaped(culprit.detail)}"
    for source in culprit.source[:3] if culprit.role is Role.CAUSE else ():
        yield f"  - {_escaped(f'{os.path.basename(source.file)}:{source.line}: {source.text}')}"


def _table(heads: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    lines = [heads, ("---", "---"), *((_escaped(left), _escaped(right)) for left, right in rows)]
    return "\n".join(f"| {left} | {right} |" for left, right in lines)


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def _escaped(text: str) -> str:
    """Returns the text as one anonymous line of Markdown. An underscore inside a word needs no escape."""
    text = anonymous(" ".join(printable(text).split()))
    return re.sub(r"[\\`*\[\]<>|#&~!@$]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"\\{found[0]}", text)
