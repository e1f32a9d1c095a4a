"""Notices when a user's Triton kernel writes to an argument that the compiler's analysis takes for read-only."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._triton import has_triton_package

from torchblame.debug_log import swallowed
from torchblame.model.checks.mismatch import Skip
from torchblame.model.source import Source, live_frames
from torchblame.target.compare.copies.checksum import state_of
from torchblame.target.compare.copies.snapshots import is_plain, memory_of
from torchblame.target.crossref.checker import CrossChecker
from torchblame.target.crossref.history import is_sampled
from torchblame.target.higher_order import launches
from torchblame.target.patching import Patch, assigned, patches, resolve, wrapped


class LaunchWatcher:
    def __init__(self, checker: CrossChecker) -> None:
        self._checker = checker
        self._counts: Counter[tuple[int, tuple[Source, ...]]] = Counter()
        self._is_watching = False

    @patches
    def watching(self) -> Iterator[Patch]:
        """Checks the launches in a block, be they the program's own, in a graph, or inside a `triton_op`."""

        def launcher(original: Callable[..., Any], kernel: Any, grid: Any) -> Any:
            launch = original(kernel, grid)
            return launch if torch.compiler.is_compiling() else partial(self._launch, kernel, launch)

        if has_triton_package() and not self._is_watching:
            yield assigned(self, _is_watching=True)
            # A program may replace `run`, and an autotuner calls it many times.
            yield wrapped("triton.runtime.jit:KernelInterface.__getitem__", launcher, takes=("self", "grid"))

    def _launch(self, kernel: Any, launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        checker, title = self._checker, launches.name_of(kernel)
        if _is_in_an_opaque_op() or not checker.admits_launch(title):
            return launch(*args, **kwargs)
        site = id(kernel), checker.origins.current().source
        self._counts[site] += 1
        if not is_sampled(self._counts[site]) or _is_capturing():
            checker.skip(Skip.HIGHER_ORDER)
            return launch(*args, **kwargs)
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        tensors = {name: x for name, x in named.items() if isinstance(x, torch.Tensor) and is_plain(x)}
        before = _states(tensors)
        result = launch(*args, **kwargs)
        changed = [name for name, state in _states(tensors).items() if state != before[name]]
        try:
            declared = [tensors[name] for name in _declared(kernel, named) if name in tensors] if changed else []
        except Exception:  # The program must go on as it would unchecked.
            swallowed("asking what a Triton kernel writes")
            checker.skip(Skip.HIGHER_ORDER)
            return result
        missed = [name for name in changed if not any(_overlap(tensors[name], each) for each in declared)]
        checker.launched(title, launches.definition_of(kernel), tensors, missed)
        return result


def _is_in_an_opaque_op() -> bool:
    """Whether a `custom_op` is running. The compiler goes by its schema, and never looks at the kernels in it."""
    files = {file for file, _ in live_frames()}
    return torch._library.custom_ops.__file__ in files and resolve("torch._library.triton").__file__ not in files


def _is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, so that no kernel runs and no value may be read."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _states(tensors: Mapping[str, Any]) -> dict[str, object]:
    with _disable_current_modes():
        return {name: state_of(tensor, read_data=True) for name, tensor in tensors.items()}


def _declared(kernel: Any, given: Mapping[str, Any]) -> set[str]:
    """Returns the arguments that torch's analysis calls written. As in a compile, it sees the first configuration."""
    *around, function = launches.layers_of(kernel)
    named = dict(given)
    for layer in around:
        for config in getattr(layer, "configs", ())[:1]:
            named |= config.kwargs
        for name, heuristic in getattr(layer, "values", {}).items():
            named[name] = heuristic(named)
    defaults = {each.name: each.default for each in function.params if each.has_default}
    named = {name: value for name, value in (defaults | named).items() if name in function.arg_names}
    table = resolve(f"{launches.WRAPPING}:kernel_side_table")
    with _disable_current_modes():
        return set(resolve(launches.WRITTEN)(table.add_kernel(function), table.add_constant_args({}), named, {}))


def _overlap(one: Any, other: Any) -> bool:
    first, second = memory_of(one), memory_of(other)
    return bool(first and second and first[0] == second[0] and first[1] < second[2] and second[1] < first[2])
