"""Takes apart the containers that torch knows, such as dicts, named tuples and the outputs of transformers."""

import re
from typing import Any

from torch.utils import _pytree


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Returns each leaf with its path, such as `args[0]` or `self.up.weight`."""
    pairs, _ = _pytree.tree_flatten_with_path(tree)
    return [(re.sub(r"\['([^']+)'\]", r".\1", _pytree.keystr(path)).lstrip("."), leaf) for path, leaf in pairs]
