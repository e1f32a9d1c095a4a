"""Compiled autograd with a chosen policy for the sizes of the backward's inputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchblame.target.patching import replaced, resolve

MODULE = "torch._dynamo.compiled_autograd"
INSTANCE = f"{MODULE}:AutogradCompilerInstance"
POLICIES = ("static", "duck", "dynamic")

_last_used: list[object] = []


@contextmanager
def enabled(shapes: str, backend: str | Callable[..., Any]) -> Iterator[None]:
    """Enables compiled autograd. `shapes` governs the fake inputs both of the capture and of the captured graph."""
    # torch keeps each captured graph, together with its compiled form, under a key that knows neither choice.
    if _last_used != [shapes, backend]:
        torch._C._dynamo.compiled_autograd.clear_cache()
        _last_used[:] = [shapes, backend]

    @torch.compiler.disable
    def wrap_fake(instance: Any, x: Any, source: Any) -> Any:
        return fakeify(instance, x, source, shapes)

    def compile_captured(gm: Any) -> Any:
        compiled = torch.compile(gm, backend=backend, dynamic=None if shapes == "static" else True)
        dynamo, symbolic = resolve("torch._dynamo.config"), resolve("torch.fx.experimental._config")

        @torch.compiler.disable(recursive=False)
        def run(*args: Any) -> Any:
            # A saved input may be marked as dynamic while the gradients of the same size are not yet, which
            # Dynamo would reject. Both become dynamic once the size has changed.
            with dynamo.patch(allow_ignore_mark_dynamic=True), symbolic.patch(use_duck_shape=shapes == "duck"):
                return compiled(*args)

        return run

    with (
        replaced(f"{INSTANCE}.wrap_fake", wrap_fake),
        resolve(f"{MODULE}:_enable")(torch.compiler.disable(compile_captured), dynamic=True),
    ):
        yield


def fakeify(instance: Any, tensor: Any, source: Any, shapes: str) -> Any:
    """Returns a fake of the tensor under the policy. A dimension marked as dynamic always gets its own symbol."""
    symbolic = resolve("torch.fx.experimental.symbolic_shapes")
    policies = symbolic.DimDynamic
    chosen = {"static": policies.STATIC, "duck": policies.DUCK, "dynamic": policies.DYNAMIC}[shapes]

    def context(x: Any) -> Any:
        marked = {*getattr(x, "_dynamo_dynamic_indices", ()), *getattr(x, "_dynamo_weak_dynamic_indices", ())}
        return symbolic.StatelessSymbolicContext(
            dynamic_sizes=[policies.DYNAMIC if dim in marked else chosen for dim in range(x.dim())],
            view_base_context=context(x._base) if x._is_view() else None,
        )

    # A subclass holds tensors of its own, for which torch works out the contexts.
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested:
        static = shapes == "static" and not tensor.is_nested
        return instance.fake_tensor_mode.from_tensor(tensor, source=source, static_shapes=static)
    return instance.fake_tensor_mode.from_tensor(tensor, source=source, symbolic_context=context(tensor))
