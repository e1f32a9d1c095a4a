"""Launch configurations as text, and the narrowing of an autotuner to some of them.

Generated kernels call `narrow` as they are loaded. That may be in a compile worker, or from the cache in a later run.
"""

import ast
from collections.abc import Sequence
from typing import Any

from torchblame.target.patching import resolve

HEURISTICS = "torch._inductor.runtime.triton_heuristics"
_UNSET = {("num_consumer_groups", 0), ("num_buffers_warp_spec", 0)}


def spelled(config: Any) -> str:
    """Returns such text as `XBLOCK=128,num_warps=4,num_stages=1`."""
    values = resolve(f"{HEURISTICS}:config_to_dict")(config)
    ordered = sorted(values.items(), key=lambda item: (item[0] not in config.kwargs, item[0]))
    return ",".join(f"{name}={value!r}" for name, value in ordered if not (value == 0 and (name, 0) in _UNSET))


def narrow(tuner: Any, wanted: Sequence[str], *, may_tune: bool) -> None:
    """Leaves it these configurations, and lets it invent no others. Without `may_tune`, the first that builds wins."""
    own = {spelled(config): config for config in tuner.configs}
    # One that is not its own was found by coordinate descent, or all but one were dropped for a stored winner.
    if stored := [config for text, config in own.items() if text in wanted and len(own) == 1 and may_tune]:
        tuner.configs = stored
    else:
        tuner.configs = [own[text] if text in own else _parsed(text) for text in wanted]
    tuner.inductor_meta.update(coordinate_descent_tuning=False, dynamic_scale_rblock=False, combo_tuning_groups=None)
    if not may_tune:
        tuner.bench, tuner.save_cache_hook = _a_draw, None


def _parsed(text: str) -> Any:
    call = ast.parse(f"_({text})", mode="eval").body
    assert isinstance(call, ast.Call)
    return resolve(f"{HEURISTICS}:config_from_dict")({each.arg: ast.literal_eval(each.value) for each in call.keywords})


def _a_draw(*args: object, **kwargs: object) -> float:
    return 1.0
