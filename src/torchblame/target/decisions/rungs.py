"""Backends that stop part of the way down the compiler."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchblame.model.decisions.plan import Rung
from torchblame.target.decisions.switchboard import Backend
from torchblame.target.higher_order.plain import made_plain
from torchblame.target.patching import resolve


def backend_for(rung: Rung, options: Mapping[str, Any]) -> Backend:
    """Returns the backend of a rung below `FULL`, under the script's own Inductor options."""
    return functools.partial(_compile, rung=rung, options=dict(options))


def boxed(gm: Any, example_inputs: object = None) -> Callable[[list[Any]], Any]:
    """Returns a function that runs an ATen graph eagerly, with AOTAutograd's boxed calling convention."""

    def run(args: list[Any]) -> Any:
        taken = args[:]
        args.clear()
        return gm(*taken)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _compile(gm: Any, example_inputs: list[Any], *, rung: Rung, options: dict[str, Any]) -> Any:
    if rung is Rung.INDUCTOR:
        return resolve("torch._inductor.compile_fx:compile_fx")(gm, example_inputs, config_patches=options)
    if rung is Rung.DECOMPOSITION:
        with torch._inductor.config.patch(options):
            table = resolve("torch._inductor.decomposition:select_decomp_table")()
            min_cut = resolve("torch._functorch.partitioners:min_cut_rematerialization_partition")
            return _aot_autograd(gm, example_inputs, table, min_cut)
    if rung is Rung.AOT_AUTOGRAD:
        return _aot_autograd(gm, example_inputs, None, resolve("torch._functorch.partitioners:default_partition"))
    return made_plain(gm).forward


def _aot_autograd(gm: Any, example_inputs: list[Any], decompositions: object, partition: object) -> Any:
    # torch's own debugging backends treat input mutations differently from Inductor, which changes the symptom.
    backend = resolve("torch._dynamo.backends.common:aot_autograd")(
        fw_compiler=boxed,
        decompositions=decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with torch._functorch.config.patch(unlift_effect_tokens=True):
        return backend(gm, example_inputs)
