"""The settings that the script has changed."""

import warnings
from collections.abc import Iterator
from typing import Any

from torchblame.debug_log import swallowing
from torchblame.model.decisions.settings import NAMESPACES
from torchblame.target.patching import resolve

# torch sets these itself, or they concern what lies around the graph.
_NOT_THE_SCRIPTS = ("assume_static_by_default", "automatic_dynamic_shapes", "compile_threads", "compiled_autograd")


def changed_settings() -> Iterator[tuple[str, str, Any]]:
    """Yields the module, name and value of each changed setting, except those that a plan or the environment forces."""
    unset = resolve("torch.utils._config_module:_UNSET_SENTINEL")
    for path in NAMESPACES.values():
        module = resolve(path)
        for name, entry in module._config.items():
            if entry.alias or entry.env_value_force is not unset or name in _NOT_THE_SCRIPTS:
                continue
            with warnings.catch_warnings(), swallowing("reading a setting"):
                warnings.simplefilter("ignore")
                if (value := getattr(module, name)) != entry.default and not name.startswith("trace."):
                    yield path, name, value
