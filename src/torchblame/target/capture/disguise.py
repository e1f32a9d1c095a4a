"""Makes the replay of a capture go by the names and lines of the user's own program.

Its decisions then have the ids that they have in the script, so a plan that cures the replay can be tried there.
"""

from types import CodeType
from typing import Any

from torchblame.model.programs.program import Disguise, Identity
from torchblame.model.source import STANDING_FOR
from torchblame.target.origins import frames_in, op_name

_applied: list[Disguise] = []


def wear(disguise: Disguise) -> None:
    """Applies the disguise for the rest of this process's life."""
    _applied.append(disguise)
    STANDING_FOR.update({(disguise.file, line): sources for line, sources in disguise.sources.items()})


def identity_of(code: CodeType) -> Identity | None:
    return next((d.identity for d in _applied if (code.co_filename, code.co_name) == (d.file, d.function)), None)


def label_of(name: str) -> str:
    return next((disguise.labels.get(name, name) for disguise in _applied), name)


def rename_nodes(gm: Any) -> None:
    disguise = _applied[-1]
    originals = {name for name, _ in disguise.steps.values()}
    unclaimed = dict(disguise.steps)
    for node in gm.graph.nodes:
        frames = reversed(frames_in(node.meta.get("stack_trace") or ""))
        lines = (line for file, line in frames if file == disguise.file and line in disguise.steps)
        line = next(lines, 0)
        if node.op.startswith("call") and line in unclaimed and unclaimed[line][1] == op_name(node):
            node.name = unclaimed.pop(line)[0]
        elif node.name in originals and node.op != "placeholder":
            node.name += "_in_replay"
        gm.graph._graph_namespace._used_names.add(node.name)
    gm.recompile()
