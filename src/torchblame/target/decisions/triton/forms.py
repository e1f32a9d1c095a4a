"""The form of one Triton kernel. Off: the same ops are generated in the other form.

| On | Off |
| a persistent reduction | a loop over the reduced elements |
| a looped reduction of a known, small size | persistent |
| a split or a cooperative reduction | one program reduces each row |
| tiles of two or three dimensions | one flat dimension |
| 32-bit indices | 64-bit indices |
| block pointers | plain pointers and masks |
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.decisions.triton.kernels import about, nodes_in
from torchblame.target.patching import Patch, patches, resolve, wrapped

_KERNEL = "torch._inductor.codegen.triton:TritonKernel"
_LARGEST_PERSISTENT = 16384
"""As many elements as torch's own `multi_kernel` lets one block hold."""


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    virtual, is_triton = resolve("torch._inductor.virtualized:V"), resolve("torch._inductor.ir:is_triton")

    def is_off(kind: Kind, nodes: Sequence[Any], form: str, name: str) -> bool:
        if board.graph is None or not nodes:
            return False
        decision, others = about(board, kind, nodes, form, name)
        return not board.decide(decision, *others)

    def split(original: Callable[..., Any], device: Any, *args: Any, **kwargs: Any) -> Any:
        hint, parts = original(device, *args, **kwargs)
        nodes = [node for node in [virtual.graph.current_node] if node is not None and parts != 1 and is_triton(device)]
        return hint, 1 if is_off(Kind.REDUCTION, nodes, "split", "split reduction") else parts

    def cooperative(original: Callable[..., Any], kernel: Any) -> Any:
        wanted, nodes = original(kernel), nodes_in(kernel.features.node_schedule)
        return wanted and not is_off(Kind.REDUCTION, nodes, "cooperative", "cooperative reduction")

    def persistent(original: Callable[..., Any], kernel: Any) -> Any:
        wanted, features = original(kernel), kernel.features
        if not kernel.inside_reduction or features.contains_op("sort"):  # A sort has no looped form.
            return wanted
        nodes = nodes_in(features.node_schedule)
        if wanted:
            return not is_off(Kind.REDUCTION, nodes, "persistent", "persistent reduction")
        fits = virtual.graph.sizevars.statically_known_leq(features.reduction_numel, _LARGEST_PERSISTENT)
        return fits and is_off(Kind.REDUCTION, nodes, "looped", "looped reduction")

    def tile(original: Callable[..., Any], backend: Any, features: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        flat = backend.create_tiling([features.numel], [features.reduction_numel])
        # A native matmul and a mix-order reduction are written for their tiles.
        is_free = not features.contains_op("dot") and not kwargs.get("mix_order_reduction")
        nodes = nodes_in(features.node_schedule) if is_free and len(args[0]) > len(flat) else []
        if is_off(Kind.TILING, nodes, "tiled", "tiling in several dimensions"):
            args, kwargs = [flat, *args[1:]], kwargs | {"tiling_scores": None}
        return original(backend, features, args, kwargs)

    def index_dtype(original: Callable[..., Any], features: Any) -> Any:
        dtype = original(features)
        is_narrow = dtype == torch.int32 and all(is_triton(leaf.get_device()) for leaf in features.scheduler_nodes())
        nodes = nodes_in(features.node_schedule) if is_narrow else []
        return torch.int64 if is_off(Kind.INDEXING, nodes, "int32", "32-bit indexing (int32)") else dtype

    def create(original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> None:
        original(kernel, *args, **kwargs)
        is_wanted = torch._inductor.config.triton.use_block_ptr and kernel.allow_block_ptr
        if is_wanted and is_off(Kind.BLOCK_PTR, nodes_in(kernel.features.node_schedule), "blocks", "block pointers"):
            kernel.allow_block_ptr = False

    yield wrapped("torch._inductor.ir:Reduction.num_splits", split)
    yield wrapped(f"{_KERNEL}.should_use_cooperative_reduction", cooperative)
    yield wrapped(f"{_KERNEL}.should_use_persistent_reduction", persistent)
    yield wrapped("torch._inductor.codegen.triton:TritonScheduling.create_kernel_choices", tile)
    yield wrapped("torch._inductor.codegen.simd_kernel_features:SIMDKernelFeatures.select_index_dtype", index_dtype)
    yield wrapped(f"{_KERNEL}.__init__", create)
