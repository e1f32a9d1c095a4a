"""The first line at which an exported program and its original part ways. It is a hint, and proves nothing."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure

from torchblame.debug_log import swallowed
from torchblame.model.source import Source
from torchblame.target.compare.copies.snapshots import is_plain
from torchblame.target.errors.details import lines_of
from torchblame.target.frontends.export.sites import Divergence, Site, definition_of, site_in
from torchblame.target.frontends.export.state import tensors_of
from torchblame.target.origins import op_name

_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 2e-2
_TRAITS: dict[str, Callable[[Any], object]] = {
    "has its conjugate bit set": lambda tensor: tensor.is_conj(),
    "has its negative bit set": lambda tensor: tensor.is_neg(),
    "is not contiguous": lambda tensor: not tensor.is_contiguous(),
    "has a storage offset": lambda tensor: tensor.storage_offset(),
}


def first(
    module: Any, original: Any, leaves: list[Any], run_original: Callable[[], Any]
) -> tuple[Any, Divergence | None]:
    """Runs the exported module on copies, and then really calls the original. Returns its result too."""
    graph, unlike = _Values(module), _unlike_tensor(module, original)
    copies = tree_map_only(torch.Tensor, torch.clone, leaves)
    try:
        with torch.no_grad(), torch.random.fork_rng():
            graph.run(*copies, enable_io_processing=False)
    except Exception:
        swallowed("running an exported graph op by op")
        return run_original(), unlike or Divergence((op_name(graph.node),), Site(lines_of(graph.node.meta)))
    with _Original(graph) as watched:
        result = run_original()
    if unlike:
        return result, unlike
    current = tensors_of(original)
    for name, own in tensors_of(module).items():  # The program must be in step with the original at the next call.
        if name in graph.state and own is not current.get(name):
            own.data.copy_(graph.state[name])
    # The graph has no node for what was never used, so a line that it lacks counts only if no other differs.
    traced = [each for each in watched.unmatched if graph.ops[_place(each.site.source)]]
    if found := next(iter(traced or watched.unmatched), None):
        return result, replace(found, ops=tuple(dict.fromkeys([*found.ops, *graph.ops[_place(found.site.source)]])))
    state = [(name, each, graph.state[name]) for name, each in current.items() if name in graph.state]
    for name, theirs, ours in [*state, *(("an input", *pair) for pair in zip(leaves, copies, strict=True))]:
        if isinstance(theirs, torch.Tensor) and is_plain(theirs) and not _are_close(theirs, ours):
            write = watched.writes.get(theirs.untyped_storage()._cdata, Divergence((), Site()))
            site = Site((*write.site.source, *definition_of(original, name)))
            return result, Divergence(write.ops, site, f"the mutation of {name}")
    wanted, kept = tree_structure(result), getattr(module, "_out_spec", None)
    if kept is not None and kept != wanted:
        shown = " ".join(f"{kept} in place of {wanted}".split())
        return result, Divergence((), Site(), f"the structure of the result (its pytree): {shown}")
    return result, None


def _unlike_tensor(module: Any, original: Any) -> Divergence | None:
    """Returns the first parameter or buffer that the program holds other values for, before any call."""
    ours = tensors_of(module)
    for name, theirs in tensors_of(original).items():
        if ours.get(name, theirs) is not theirs and is_plain(theirs) and not _are_close(theirs, ours[name]):
            traits = "".join(f", which {words}" for words, has in _TRAITS.items() if has(theirs))
            kind = "parameter" if isinstance(theirs, torch.nn.Parameter) else "buffer"
            return Divergence((), Site(definition_of(original, name)), f"the {kind} {name}{traits}")
    return None


def _are_close(theirs: Any, ours: Any) -> bool:
    pairs = zip(_prints(theirs), _prints(ours), strict=False)
    return all(_is_near(one, other, theirs) for (_, one), (_, other) in pairs) and theirs.shape == ours.shape


def _is_near(sums: Any, others: Any, made: Any) -> bool:
    is_narrow = any(getattr(each, "dtype", None) in (torch.bfloat16, torch.float16) for each in tree_leaves(made))
    return bool((sums - others).abs().max() <= (_NARROW_TOLERANCE if is_narrow else _TOLERANCE) * sums[0])


def _place(source: tuple[Source, ...]) -> object:
    return source and (source[0].file, source[0].line)


def _prints(value: Any) -> list[tuple[object, Any]]:
    """Returns for each tensor what must be equal, and a few sums that must be close."""
    found = []
    for each in tree_leaves(value):
        if isinstance(each, torch.Tensor) and is_plain(each) and each.numel() and not each.is_meta:
            numbers = torch.view_as_real(each.resolve_conj()) if each.is_complex() else each
            flat = numbers.detach().flatten().double().nan_to_num(1.5, 2.5, -3.5)
            waves = torch.arange(flat.numel(), device=flat.device).sin()
            found.append((each.numel(), torch.stack([flat.abs().sum(), flat.sum(), flat @ waves.double()]).cpu()))
    return found


class _Values(torch.fx.Interpreter):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.prints: dict[object, list[Any]] = defaultdict(list)
        self.ops: dict[object, list[str]] = defaultdict(list)
        self.node: Any = None
        self.state: dict[str, Any] = {}

    def get_attr(self, target: str, *args: Any) -> Any:
        value = super().get_attr(target, *args)
        return self.state.setdefault(target, value.clone()) if type(value) is torch.Tensor else value

    def run_node(self, node: Any) -> Any:
        if node.op == "call_module" and node.target == "_guards_fn":
            return None
        self.node = node
        value = super().run_node(node)
        for key, sums in _prints(value):
            self.prints[key].append(sums)
        if node.op.startswith("call"):
            self.ops[_place(lines_of(node.meta))].append(op_name(node))
        return value


class _Original(TorchFunctionMode):
    def __init__(self, graph: _Values) -> None:
        super().__init__()
        self._graph = graph
        self.unmatched: list[Divergence] = []
        self.writes: dict[int, Divergence] = {}
        """The last op that wrote to each storage."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = args[0] if func.__name__ == "__setitem__" else result
        if args and made is args[0] and isinstance(made, torch.Tensor) and is_plain(made):
            self.writes[made.untyped_storage()._cdata] = Divergence((func.__name__,), site_in())
        for key, sums in _prints(made):
            if not any(_is_near(sums, each, made) for each in self._graph.prints[key]):
                self.unmatched.append(Divergence((func.__name__,), site_in()))
        return result
