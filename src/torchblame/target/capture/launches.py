"""The launch of a user's Triton kernel as a line of Python."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from torchblame.target.capture.spelling import Speller, UnspellableError
from torchblame.target.higher_order.launches import arguments_of, kernel_of, layers_of, name_of

_USUAL = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}


def launch_text(speller: Speller, node: Any, names: Mapping[Any, str], helpers: list[str]) -> str:
    """Returns the launch. If its kernel has no name, as when torch has applied heuristics to it, a helper gives one."""
    if node.kwargs["tma_descriptor_metadata"]:
        raise UnspellableError("a tensor descriptor for a Triton kernel")
    kernel, given = kernel_of(node), arguments_of(node)
    text, named = speller.kernel(kernel)
    if named is not kernel:
        text += ".fn" * (len(layers_of(named)) - 1)
        if hasattr(kernel, "configs"):
            speller.imports.add("triton")
            text = _autotuned(speller, kernel, text)
        title = f"{name_of(kernel)}_{len(helpers)}"
        helpers.append(f"{title} = {text}")
        text = title
    leading = list(takewhile(given.__contains__, kernel.arg_names))
    args = [speller.value(given[name], names) for name in leading]
    args += [f"{name}={speller.value(value, names)}" for name, value in given.items() if name not in leading]
    return f"{text}[{_grid(speller, kernel, node.kwargs['grid'], names)}]({', '.join(args)})"


def _autotuned(speller: Speller, tuner: Any, function: str) -> str:
    configs = []
    for config in tuner.configs:
        options = {name: value for name, value in config.all_kwargs().items() if name not in config.kwargs}
        unusual = [f"{name}={value!r}" for name, value in options.items() if value != _USUAL.get(name)]
        configs.append(f"triton.Config({', '.join([speller.value(config.kwargs), *unusual])})")
    kept = {"key": tuner.keys, "reset_to_zero": tuner.reset_to_zero, "restore_value": tuner.restore_value}
    keywords = ", ".join(f"{name}={list(value)}" for name, value in kept.items() if value or name == "key")
    return f"triton.autotune([{', '.join(configs)}], {keywords})({function})"


def _grid(speller: Speller, kernel: Any, grids: Sequence[Any], names: Mapping[Any, str]) -> str:
    """Returns the grid. If the graph has one for each configuration, it is a function that picks among them."""
    texts = [speller.value(tuple(grid), names) for grid in grids]
    if len(set(texts)) == 1:
        return texts[0]
    choices = []
    for text, config in zip(texts[:-1], kernel.configs, strict=False):
        tests = (f"META[{name!r}] == {speller.value(value)}" for name, value in config.kwargs.items())
        choices.append(f"{text} if {' and '.join(tests)} else ")
    return f"lambda META: {''.join(choices)}{texts[-1]}"
