"""The decisions that make a package of a graph: to build one at all, and to put each weight and buffer into it.

Off: ordinary Inductor compiles the graph; or the package takes that tensor as an input.
"""

from typing import Any

import torch

from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.source import distinct
from torchblame.target.errors.details import lines_of
from torchblame.target.frontends.export.recipes import Recipe
from torchblame.target.frontends.export.sites import definition_of
from torchblame.target.origins import MOST_LINES, ops_of


def whole(recipe: Recipe) -> Decision:
    return recipe.decision(Kind.PACKAGE, "AOTInductor's C++ wrapper and package")


def tensors(recipe: Recipe, gm: Any, names: list[str], written: set[str]) -> list[Decision]:
    """Returns a decision for each of these tensors, which are the graph's last inputs."""
    parameters, found = dict(recipe.module.named_parameters(remove_duplicate=False)), []
    for name, node in zip(reversed(names), reversed(gm.graph.find_nodes(op="placeholder")), strict=False):
        what = f"the {'parameter' if name in parameters else 'buffer'} {name}"
        what += ", with its mutation," if name in written else ""
        uses = [line for user in node.users for line in lines_of(user.meta)[:1]]
        source = distinct([*uses[:1], *definition_of(recipe.module, name), *uses])[:MOST_LINES]
        advice = (f"Pass {name} to forward as an argument.",)
        found.append(
            recipe.decision(Kind.PACKAGED_TENSOR, what, name, ops=ops_of(node.users), source=source, advice=advice)
        )
    return found[::-1]


class Holding(torch.nn.Module):
    """A graph with some of its inputs, given by their places, as buffers."""

    def __init__(self, gm: Any, kept: dict[int, Any]) -> None:
        super().__init__()
        self.gm, self.places = gm, sorted(kept)
        for place, tensor in kept.items():
            self.register_buffer(f"kept_{place}", tensor)

    def forward(self, *others: Any) -> Any:
        inputs = list(others)
        for place in self.places:
            inputs.insert(place, getattr(self, f"kept_{place}"))
        return self.gm(*inputs)
