"""What the compiler does with a `@triton.jit` kernel of the user's.

It takes an argument for read-only. Off: the argument is declared written. Only a plan that names it switches this off.
It gives an argument other strides than eager did. Off: the kernel works on a copy with eager's.
It generates the kernel and its launch anew. Off: Triton launches the user's own, on the same buffers.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from msgspec import structs

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.remedies import declared_write, lasting_place
from torchblame.model.source import Source, distinct, live_frames, pick_sources
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.decisions.triton import by_hand
from torchblame.target.higher_order import launches
from torchblame.target.patching import Patch, patches, resolve, wrapped

_BY_HAND = "torchblame_by_hand"
_DEFINE = "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_user_defined_triton_kernel"


@dataclass(frozen=True)
class _Traced:
    """A launch as AOTAutograd first met it."""

    tensors: Mapping[str, tuple[Sequence[Any], Sequence[Any]]]
    """The sizes and the strides of each."""
    source: tuple[Source, ...]
    """Its line inside a triton_op, which no graph records."""


class _LaunchedByHandError(Exception):
    """Stops Inductor before it generates the kernel. It holds the configurations that are left to choose from."""


@patches
def writes_hook(board: Switchboard) -> Iterator[Patch]:
    dependency = resolve("torch._inductor.dependencies:StarDep")
    table = resolve(f"{launches.WRAPPING}:kernel_side_table")

    def declared(kernel: Any, arguments: Iterable[str]) -> list[str]:
        ids = {name: declared_write(launches.name_of(kernel), name) for name in arguments}
        named = {name: id for name, id in ids.items() if board.is_named_off(id)}
        return [name for name, id in named.items() if not board.allows(Kind.TRITON_KERNEL, [id])]

    def for_inductor(original: Callable[..., Any], kernel: Any, kwargs: Any, *args: Any, **more: Any) -> Any:
        accesses = original(kernel, kwargs, *args, **more)
        for name in declared(kernel, kwargs):
            accesses.read_writes.writes.add(dependency(name))
            accesses.can_fuse_epilogue = False
        return accesses

    def for_graphs(original: Callable[..., Any], kernel_idx: int, constants: int, kwargs: Any, *args: Any) -> Any:
        tensors = [name for name, value in kwargs.items() if isinstance(value, torch.Tensor)]
        found = original(kernel_idx, constants, kwargs, *args)
        return list(dict.fromkeys([*found, *declared(table.get_kernel(kernel_idx), tensors)]))

    # Their parameters are not checked, since a program may have put a wrapper of its own around either.
    yield wrapped(f"{launches.WRAPPING}:identify_accessed_tensors", for_inductor)
    yield wrapped(launches.WRITTEN, for_graphs)


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    virtual = resolve("torch._inductor.virtualized:V")
    triton_ops = resolve("torch._library.triton").__file__
    traced: dict[int, _Traced] = {}
    by_hand_now: list[Any] = []

    def note(original: Callable[..., Any], kernel_idx: int, constant_args_idx: int, kwargs: Any, *args: Any) -> Any:
        if constant_args_idx not in traced:
            tensors = {name: (x.shape, x.stride()) for name, x in kwargs.items() if isinstance(x, torch.Tensor)}
            frames = list(live_frames())
            inner = list(takewhile(lambda frame: frame[0] != triton_ops, frames))
            traced[constant_args_idx] = _Traced(tensors, pick_sources(inner) if inner != frames else ())
        return original(kernel_idx, constant_args_idx, kwargs, *args)

    def define(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if by_hand_now:
            raise _LaunchedByHandError(inspect.signature(original).bind(wrapper, *args, **kwargs).arguments["configs"])
        return original(wrapper, *args, **kwargs)

    def write(original: Callable[..., Any], launch: Any, wrapper: Any) -> None:
        node, lowering = launch.fx_node, virtual.graph
        is_python = not (lowering.cpp_wrapper or lowering.fx_wrapper)
        if (
            board.graph is None
            or not is_python
            or not launches.is_launch(node)
            or node.kwargs["tma_descriptor_metadata"]
        ):
            original(launch, wrapper)
            return
        eager = traced.get(node.kwargs["constant_args_idx"], _Traced({}, ()))
        given = {name: x for name, x in launch.kwargs.items() if isinstance(x, resolve("torch._inductor.ir:IRNode"))}
        texts = {name: x.codegen_reference() for name, x in given.items()}
        copies = {}
        for name, theirs, ours in _other_strides(eager, given, lowering.sizevars):
            detail = f"eager gives {name} the strides {tuple(theirs)}, and Inductor {tuple(ours)}"
            if not board.decide(
                _about(board, node, eager, f"strides/{name}", f"given other strides for {name}", detail)
            ):
                copies[name] = f"{launch.get_operation_name()}_{name}", wrapper.codegen_python_shape_tuple(theirs)
        arguments = _arguments(wrapper, node, texts | {name: copy for name, (copy, _) in copies.items()})
        detail = "Inductor generates the kernel and its launch anew; Triton's own launch of it is right"
        is_on = arguments is None or board.decide(
            _about(board, node, eager, "launch", "as Inductor launches it", detail)
        )

        if copies or not is_on:
            wrapper.writeline(f"import {by_hand.__name__} as {_BY_HAND}")
        for name, (copy, strides) in copies.items():
            wrapper.writeline(f"{copy} = {_BY_HAND}.restrided({texts[name]}, {strides})")
        if is_on:
            with _substituting(wrapper, {name: copy for name, (copy, _) in copies.items()}):
                original(launch, wrapper)
        else:
            by_hand_now.append(launch)
            try:
                original(launch, wrapper)
            except _LaunchedByHandError as stop:
                wrapper.writeline(_launch_line(wrapper, node, arguments or {}, stop.args[0]))
            finally:
                by_hand_now.pop()
        written = {each.name for each in launch.arg_accesses.read_writes.writes}
        for name, (copy, _) in copies.items():
            if name in written:
                wrapper.writeline(f"{_BY_HAND}.copy_into({texts[name]}, {copy})")
            wrapper.writeline(f"del {copy}")

    yield wrapped(launches.WRITTEN, note)
    yield wrapped(_DEFINE, define, takes=("self", "kernel", "configs"))
    yield wrapped("torch._inductor.ir:UserDefinedTritonKernel.codegen", write, takes=("self", "wrapper"))


def _about(board: Switchboard, node: Any, eager: _Traced, part: str, words: str, detail: str) -> Decision:
    """Returns a decision about the launches of one kernel on one line, in whichever graph."""
    kernel = launches.kernel_of(node)
    name = launches.name_of(kernel)
    decision = board.about(Kind.TRITON_KERNEL, "", f"{name} ({words})", [node], detail)
    lines = [*eager.source, *decision.source]
    place = hashlib.sha256("".join(map(lasting_place, lines[:1])).encode()).hexdigest()[:6]
    source = distinct([*lines[:1], *launches.definition_of(kernel), *lines[1:]])
    return structs.replace(decision, id=decision_id(Kind.TRITON_KERNEL, name, part, place), source=source)


def _other_strides(eager: _Traced, given: Mapping[str, Any], sizes: Any) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """Yields each argument whose elements lie otherwise than in eager, with eager's strides and Inductor's."""
    is_equal = sizes.statically_known_equals
    for name in (name for name in given if name in eager.tensors):
        shape, theirs = ([_expression(each) for each in numbers] for numbers in eager.tensors[name])
        size, ours = given[name].get_size(), list(given[name].get_stride())
        is_same_shape = len(size) == len(shape) and all(map(is_equal, size, shape))
        if is_same_shape and not all(
            is_equal(n, 1) or is_equal(a, b) for n, a, b in zip(size, theirs, ours, strict=True)
        ):
            yield name, theirs, ours


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)) else number


def _substituting(wrapper: Any, copies: Mapping[str, str]) -> Patch:
    """Makes Inductor's own launch take these variables for the arguments of these names."""

    def call(original: Callable[..., Any], self: Any, name: str, args: Sequence[Any], **kwargs: Any) -> Any:
        if copies:
            args = [copies.get(key, arg) for key, arg in zip(kwargs["raw_keys"], args, strict=True)]
        return original(self, name, args, **kwargs)

    return wrapped(f"{type(wrapper).__module__}:{type(wrapper).__qualname__}.generate_kernel_call", call)


def _arguments(wrapper: Any, node: Any, tensors: Mapping[str, str]) -> dict[str, str] | None:
    """Returns the text of each argument, as the graph has it and not as Inductor does. None if one has no text."""
    given = launches.arguments_of(node)
    settings = [
        value for config in getattr(launches.kernel_of(node), "configs", ()) for value in config.kwargs.values()
    ]
    try:
        _spelled(wrapper, tuple(settings))
        return {name: tensors.get(name) or _spelled(wrapper, value) for name, value in given.items()}
    except TypeError:
        return None


def _launch_line(wrapper: Any, node: Any, arguments: Mapping[str, str], left: Sequence[Any]) -> str:
    """Returns the launch in the first configuration that is left, so that a probe changes nothing else."""
    kernel, grids = launches.kernel_of(node), node.kwargs["grid"]
    configs = getattr(kernel, "configs", ())
    index = next((index for index, config in enumerate(configs) if left and config is left[0]), 0)
    settings = configs[index].all_kwargs() if configs else {}
    texts = {name: _spelled(wrapper, value) for name, value in settings.items()} | dict(arguments)
    grid = _spelled(wrapper, tuple(grids[index if len(grids) > 1 else 0]))
    listed = ", ".join(f"{name}={text}" for name, text in texts.items())
    return f"{_spelled(wrapper, launches.layers_of(kernel)[-1])}[{grid}]({listed})"


def _spelled(wrapper: Any, value: Any) -> str:
    if isinstance(value, torch.fx.Node):
        value = value.meta["val"]
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return str(wrapper.codegen_python_sizevar(value.node.expr))
    if isinstance(value, resolve("triton.language:constexpr")):
        return _spelled(wrapper, value.value)
    if isinstance(value, tuple):
        return f"({''.join(f'{_spelled(wrapper, item)}, ' for item in value)})"
    if launches.is_kernel(value):
        return f"{_BY_HAND}.kernel({by_hand.noted(value)})"
    if type(value) is resolve("triton.language:dtype"):
        return f"{_BY_HAND}.dtype({value.name!r})"
    if type(value) is float:
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    raise TypeError(f"a {type(value).__name__} cannot be written into generated code")
