"""One launch configuration of one Triton kernel. Off: autotuning cannot choose it.

The choice is written into the kernel's source. So it holds in a compile worker, and no cache can mix two choices up.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec import structs

from torchblame.debug_log import swallowed
from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.inductor.lowerings import node_key
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.decisions.triton import tuners
from torchblame.target.decisions.triton.kernels import about, nodes_in, noting_foreach_nodes, schedule_of
from torchblame.target.decisions.triton.winners import Winners, source_key
from torchblame.target.patching import Patch, patches, replaced, resolve, wrapped

_NARROWING = "\n\nimport {module}\n{module}.narrow({kernel}, {wanted!r}, may_tune={may_tune})\n"
_boards: list[Switchboard] = []
"""Those in force. A probe must not pin a winner that a workaround on trial has switched off."""


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    winners = Winners(board.winners) if board.winners else None
    placeholder = resolve("torch._inductor.utils:Placeholder")
    template = resolve("torch._inductor.select_algorithm:TritonTemplateKernel")

    def is_steered() -> bool:
        return board.graph is not None and (winners is not None or board.touches(Kind.LAUNCH_CONFIG))

    def winner_of(key: object, nodes: Sequence[Any], offered: list[str]) -> str | None:
        if winners is None:
            return None
        by_node = [(board.id(Kind.LAUNCH_CONFIG, node_key(node)), offered) for node in nodes]
        if (winner := winners.get(key)) is None:
            return next(filter(None, map(winners.get, by_node)), None)
        for each in () if board.plan.closed else by_node:
            winners.put(each, winner)
        return winner

    def allowed(nodes: Sequence[Any], offered: list[str], winner: str | None, of: str = "") -> list[str]:
        """Returns the configurations that the plan leaves it, and reports the one that a probe will launch."""
        choices = list(dict.fromkeys([*filter(None, [winner]), *offered]))
        named = {each: f"launch configuration {each.replace(',', ', ')}{of}" for each in choices}
        if len(choices) == 1:
            return choices
        left = [each for each in choices if _is_left_on(nodes, each, named[each])]
        if left:
            decision, _ = about(board, Kind.LAUNCH_CONFIG, nodes, left[0], named[left[0]])
            board.meet(structs.replace(decision, choices=tuple(choices)))
        return left[:1] if winner in left else left or choices[-1:]

    def define(original: Callable[..., Any], backend: Any, source: str, schedule: Any, kernel: Any) -> Any:
        nodes = nodes_in(schedule_of(kernel, schedule)) if is_steered() else []
        if nodes and not isinstance(kernel, template) and (tuner := _loaded(source, placeholder)):
            offered = [tuners.spelled(config) for config in tuner.configs]
            wanted = allowed(nodes, offered, winner_of(source_key(tuner.fn, tuner.size_hints), nodes, offered))
            # What is off may be no configuration of its own, but one that it would go on to find or has stored.
            is_named = board.is_any_choice_off(board.id(Kind.LAUNCH_CONFIG, node_key(node)) for node in nodes)
            if is_named or wanted != offered or not board.may_tune:
                fields = {"module": tuners.__name__, "kernel": placeholder.KERNEL_NAME, "may_tune": board.may_tune}
                source += _NARROWING.format(wanted=wanted, **fields)
        return original(backend, source, schedule, kernel)

    def define_users(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        kernel, configs, grids = (call.arguments[name] for name in ("kernel", "configs", "grids"))
        if is_steered() and len(configs) > 1:
            offered = [tuners.spelled(config) for config in configs]
            nodes = [resolve("torch._inductor.virtualized:V").graph.scheduler.current_node.node.fx_node]
            winner = winner_of(source_key(kernel), nodes, offered)
            wanted = allowed(nodes, offered, winner if winner in offered else None, f" of {kernel.__name__}")
            kept = [offered.index(each) for each in (wanted if board.may_tune else wanted[:1])]
            call.arguments["configs"] = [configs[index] for index in kept]
            call.arguments["grids"] = [grids[index] for index in kept] if len(grids) > 1 else grids
        return original(*call.args, **call.kwargs)

    yield _enlisted(board)
    yield noting_foreach_nodes()
    yield wrapped("torch._inductor.codegen.triton:TritonScheduling.define_kernel", define)
    yield wrapped(
        "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_user_defined_triton_kernel", define_users
    )


@contextmanager
def _enlisted(board: Switchboard) -> Iterator[None]:
    _boards.append(board)
    try:
        yield
    finally:
        _boards.remove(board)


def _is_left_on(nodes: Sequence[Any], choice: str, name: str) -> bool:
    for board in _boards:
        if board.graph is not None:
            decision, other_ids = about(board, Kind.LAUNCH_CONFIG, nodes, choice, name)
            if not board.leaves_on(decision, *other_ids):
                return False
    return True


def _loaded(source: str, placeholder: Any) -> Any:
    """Returns the kernel's autotuner with all its configurations, none of them built. None if the source is broken."""
    for name in (placeholder.KERNEL_NAME, placeholder.DESCRIPTIVE_NAME):
        source = source.replace(str(name), "torchblame_kernel")
    try:
        with replaced(f"{tuners.HEURISTICS}:check_autotune_cache", lambda configs, *_, **__: (configs, None, {})):
            return resolve("torch._inductor.codecache:PyCodeCache").load(source).torchblame_kernel
    except Exception:  # The compiler is about to meet the same error.
        swallowed("listing a kernel's launch configurations")
        return None
