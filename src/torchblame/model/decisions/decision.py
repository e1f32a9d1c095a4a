"""One thing that the compiler chose to do, and the grammar of its id. No other module looks inside an id."""

import re
from functools import lru_cache

from msgspec import Struct

from torchblame.model.decisions.kinds import Kind, Trait
from torchblame.model.source import Source


class Decision(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    id: str
    """What a plan calls it. It stays the same from run to run, and while unrelated decisions change."""
    name: str
    """What a person calls it."""
    ops: tuple[str, ...] = ()
    source: tuple[Source, ...] = ()
    """Most telling first, as are the ops."""
    graph: str | None = None
    """The function whose graph it was made in."""
    direction: str | None = None
    """`forward`, `backward` or `joint`."""
    detail: str = ""
    parent: str | None = None
    """The id of a decision without which this one cannot arise."""
    is_foreign: bool = False
    """Whether it runs code that the program has plugged into the compiler, which is worth suspecting first."""
    is_python_kernel: bool = False
    """Whether it is made by a Python-dispatcher kernel, which tracing uses in place of the C++ one."""
    advice: tuple[str, ...] = ()
    """What the user can change in their program."""
    choices: tuple[str, ...] = ()
    """If autotuning made it, all that it could choose from. Each ends the id of a decision of its own."""
    is_broken: bool = False
    """For one of export's: whether a call was seen to break it, or an error to come from it."""


def titled(kind: Kind, name: str) -> str:
    """The name after its kind, unless it has the kind in it already."""
    words = kind.value.replace("_", " ")
    return name if words.split()[0][:5] in name else f"{words} {name}"


def decision_id(kind: Kind, *parts: object) -> str:
    return f"{kind.value}:{'/'.join(map(str, parts))}"


def kind_of(id: str) -> Kind:
    """Returns the kind that opens the id. Raises ValueError if there is none."""
    kind, _ = id.split(":", 1)
    return Kind(kind)


def graph_in(id: str) -> str | None:
    """Returns the function or the graph that the id is about, if it names one."""
    first = id.partition(":")[2].partition("/")[0]
    return first if "@" in first else None


def steps_in(id: str) -> list[str]:
    """Words of the id, among which are the names of the ops of Dynamo's graph that the decision comes from."""
    return re.findall(r"(?<=[/+])\w+(?=/)", id)


def choice_in(id: str) -> str:
    return id.rpartition("/")[2]


def choice_id(id: str, choice: str) -> str:
    """Returns the id of another choice for the same kernel."""
    return f"{id.rpartition('/')[0]}/{choice}"


def namesakes_id(decision: Decision) -> str:
    """Switches off every decision of this kind and name, in whichever graph, and whatever is odd about its inputs."""
    is_ops = decision.kind.has(Trait.NAMED_AFTER_OP) and decision.ops and decision.name.startswith(decision.ops[0])
    return decision_id(decision.kind, "*", decision.ops[0] if is_ops else decision.name)


def layout_id(op: str) -> str:
    """Off: where Inductor computes in channels-last, an op that is left to ATen gets its inputs in that layout too."""
    return decision_id(Kind.LOWERING, "*", op, "eager_layout")


@lru_cache(maxsize=1 << 16)
def lasting_id(id: str) -> str:
    """An id that survives lines being added above the function, and its graph being traced anew.

    It drops the graph's hash and the function's first line, and counts other lines of that file from there.
    """
    found = re.search(r"@([^/:]+):(\d+)(#\w+(~\d+)?)?", id)
    if found is None:
        return id
    file, first, rest = found[1], int(found[2]), id[found.end() :]
    line = r"(?<=^/)(\d+)$" if kind_of(id) is Kind.STATEMENT else rf"(?:{re.escape(file)}:|\bline)(\d+)"
    return f"{id[: found.start()]}@{file}" + re.sub(line, lambda number: f"{int(number[1]) - first:+}", rest)


CAPTURE = decision_id(Kind.COMPILED_AUTOGRAD, "capture")
COMPILE_CAPTURED = decision_id(Kind.COMPILED_AUTOGRAD, "compile")
CAPTURED_BACKWARD = "the captured backward"
"""The name of the function that compiled autograd makes."""
