"""One box for each scheduler node, with a row for each of its members."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from torchblame.driver.report.text import counted
from torchblame.model.trace import FxGraph, Node, NodeKind, Op, OpKind, Schedule

MOST_ROWS, MOST_INPUTS, LONGEST_LABEL = 8, 8, 30
INPUT = "input"

_TITLES = {NodeKind.FUSED: "fused", NodeKind.OUTER_LOOP: "outer-loop fused", NodeKind.FOREACH: "foreach"}
# These say little about what a node computes.
_PLUMBING = {"convert_element_type", "expand", "getitem", "permute", "reshape", "squeeze", "unsqueeze", "view"}


class Row(Struct, frozen=True):
    label: str
    value: str
    leaves: tuple[str, ...]
    """The leaves of the schedule that it stands for."""
    after: tuple[int, ...] = ()
    """The rows of the same box whose results it reads."""

    @property
    def text(self) -> str:
        return f"{self.label}  {self.value}".strip()


class Box(Struct, frozen=True):
    name: str
    kind: str
    title: str
    rows: tuple[Row, ...]
    note: str = ""
    reads: tuple[str, ...] = ()
    """The inputs of the graph that it reads and that have no box, parameters first. A parameter never has one."""


Edge = tuple[int, int]


def boxes_of(schedule: Schedule, graph: FxGraph) -> tuple[list[Box], list[Edge]]:
    """Returns a box for each node, in order, then one for each input if those are few, and the edges between them."""
    ops = {op.name: op for op in graph.ops}
    reads = [dict.fromkeys(name for leaf in node.leaves() for name in leaf.reads) for node in schedule.nodes]
    writers = {
        buffer.name: index
        for index, node in enumerate(schedule.nodes)
        for leaf in node.leaves()
        for buffer in leaf.writes
    }
    outside = {name: ops[name] for names in reads for name in names if name not in writers and name in ops}
    inputs = [op for op in outside.values() if op.kind is OpKind.INPUT]
    drawn = inputs if len(inputs) <= MOST_INPUTS else []
    writers |= {op.name: len(schedule.nodes) + index for index, op in enumerate(drawn)}

    boxes = [
        _box(node, ops, [outside[name] for name in names if name in outside and name not in writers])
        for node, names in zip(schedule.nodes, reads, strict=True)
    ]
    boxes += [Box(op.name, INPUT, "", (Row(clipped(op.target), op.value, ()),)) for op in drawn]
    edges = {(writers[name], index) for index, names in enumerate(reads) for name in names if name in writers}
    return boxes, sorted((source, target) for source, target in edges if source != target)


def _box(node: Node, ops: Mapping[str, Op], undrawn: list[Op]) -> Box:
    leaves = list(node.leaves())
    if not node.members:
        kind = "reduction" if node.reduction and node.kind is NodeKind.PLAIN else node.kind.value
        title = node.name + {"plain": "", "unknown": f" · {node.type}", "nop": " · no-op"}.get(kind, f" · {kind}")
    else:
        title = f"{_TITLES.get(node.kind, node.type)} · {counted(len(leaves), 'member')}"
    rows = _foreach_rows(leaves, ops) if node.kind is NodeKind.FOREACH else _rows(leaves, ops)
    if len(rows) > MOST_ROWS:
        rest = tuple(leaf for row in rows[MOST_ROWS - 1 :] for leaf in row.leaves)
        rows = [*rows[: MOST_ROWS - 1], Row(f"and {len(rest)} more", "", rest)]
    undrawn.sort(key=lambda op: op.kind is not OpKind.PARAMETER)
    kinds = Counter(op.kind.value for op in undrawn)
    note = "reads " + ", ".join(counted(count, kind) for kind, count in kinds.items()) if kinds else ""
    return Box(node.name, node.kind.value, title, tuple(rows), note, tuple(op.target for op in undrawn))


def _rows(leaves: list[Node], ops: Mapping[str, Op]) -> list[Row]:
    written = {buffer.name: index for index, leaf in enumerate(leaves) for buffer in leaf.writes}
    return [
        Row(
            _label(leaf, ops),
            clipped(next((buffer.value for buffer in leaf.writes), "")),
            (leaf.name,),
            tuple(sorted({written[name] for name in leaf.reads if written.get(name, index) < index})),
        )
        for index, leaf in enumerate(leaves)
    ]


def _foreach_rows(leaves: list[Node], ops: Mapping[str, Op]) -> list[Row]:
    """Returns a row and a count for each op of a foreach node, whose members have too many shapes to list."""
    alike: dict[str, list[str]] = {}
    for leaf in leaves:
        alike.setdefault(_label(leaf, ops), []).append(leaf.name)
    return [Row(label, f"\N{MULTIPLICATION SIGN}{len(names)}", tuple(names)) for label, names in alike.items()]


def _label(leaf: Node, ops: Mapping[str, Op]) -> str:
    """Returns the names of a leaf's ops: its own first, then those inlined into it from last to first."""
    names = list(dict.fromkeys(_short(ops[name].target) for name in leaf.ops if name in ops))
    first, *rest = [name for name in names if name not in _PLUMBING] or names or [""]
    label = clipped(first)
    for index, name in enumerate(rest):
        if len(label) + len(name) + 2 > LONGEST_LABEL - 4:
            return f"{label} +{len(rest) - index}"
        label += f", {name}"
    return label or leaf.name


def _short(target: str) -> str:
    """Returns `add` for `aten.add.Tensor`. Another library's op keeps its namespace."""
    space, _, rest = target.partition(".")
    name = rest.partition(".")[0]
    return name if space in ("aten", "prims") else ".".join(filter(None, (space, name)))


def clipped(text: str) -> str:
    return text if len(text) <= LONGEST_LABEL else f"…{text[1 - LONGEST_LABEL :]}"
