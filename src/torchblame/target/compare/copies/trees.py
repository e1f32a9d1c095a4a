"""Takes apart the containers that torch knows, such as dicts, named tuples and the outputs of transformers."""

import re
from collections.abc import Callable
from typing import Any

from torch.utils import _pytree


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf under its path, such as `args[0]` or `self.up.weight`."""
    pairs, _ = _pytree.tree_flatten_with_path(tree)
    return [(re.sub(r"\['([^']+)'\]", r".\1", _pytree.keystr(path)).lstrip("."), leaf) for path, leaf in pairs]


def rebuilder(tree: Any) -> Callable[[list[Any]], Any]:
    """A function that puts other leaves into containers like these."""
    outline = _pytree.tree_structure(tree)
    return lambda leaves: _pytree.tree_unflatten(leaves, outline)
