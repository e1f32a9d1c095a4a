"""One call of a graph, as a program and the tensors that go with it."""

import builtins
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from torchblame.model.programs.program import Identity, Input, Program, Step
from torchblame.model.programs.script import unused
from torchblame.model.source import pick_sources
from torchblame.target.capture.flags import changed_flags
from torchblame.target.capture.spelling import Speller, UnspellableError
from torchblame.target.capture.steps import Transcriber, symbolic_dimensions
from torchblame.target.capture.tensors import as_inputs
from torchblame.target.compare.copies.snapshots import is_plain
from torchblame.target.compare.copies.wrappers import type_name
from torchblame.target.compare.reference.ambient import Ambient
from torchblame.target.compare.reference.effects import may_communicate
from torchblame.target.compare.reference.graphs import reads_whole_storage
from torchblame.target.decisions.dynamo.traits import input_name
from torchblame.target.higher_order.bodies import bodies_in, higher_order_name
from torchblame.target.higher_order.launches import launches_in
from torchblame.target.origins import Graph

_RESERVED = {"torch", "F", "math", "operator", "stored", "function", "outputs", *keyword.kwlist, *dir(builtins)}


@dataclass(frozen=True)
class Transcript:
    program: Program
    """The program without the user's set-up, which must define the names in `from_script`."""
    stored: dict[str, Any]
    from_script: set[str]
    left_behind: list[str]


def transcribe(
    graph: Graph, gm: Any, args: Sequence[Any], ambient: Ambient, incoming: Mapping[int, Any] | None
) -> Transcript:
    """Turns one call of a graph into a program.

    `incoming` has gradients by their index among the outputs and then the tensor arguments. None stands for ones.
    """
    for value in (*args, *(incoming or {}).values()):
        if isinstance(value, torch.Tensor) and not is_plain(value):
            raise UnspellableError(f"a tensor of type {type_name(value)}")
    if may_communicate(gm):
        raise UnspellableError("communication with other processes")
    speller, stored = Speller(), dict[str, Any]()
    given = dict(zip(gm.graph.find_nodes(op="placeholder"), args, strict=True))
    taken = _RESERVED | {node.name for node in gm.graph.nodes if node not in given}
    names: dict[Any, str] = {}
    for node in given:
        names[node] = unused(_variable(input_name(node)), taken)
        taken.add(names[node])

    sizes = list(_sizes(given, names))
    inputs = list(_arguments(given, names, {step.name for step in sizes}, speller, stored, gm))
    made = {each.name for each in inputs}
    arguments = tuple(names[node] for node in given if names[node] in made)
    transcriber = Transcriber(speller, graph)
    steps = [*sizes, *transcriber.steps(gm, names, grad=ambient.grad)]
    returned = list(gm.graph.output_node().args[0])
    outputs = tuple(speller.value(output, names) for output in returned)

    results = [*outputs, *(names[node] for node, value in given.items() if isinstance(value, torch.Tensor))]
    if incoming is None:
        tracked = [getattr(getattr(node, "meta", {}).get("example_value"), "requires_grad", False) for node in returned]
        gradients = [(name, "") for name, flows in zip(outputs, tracked, strict=True) if flows]
    else:
        gradients = [(results[index], unused(f"{results[index]}_gradient", taken)) for index in incoming]
        inputs += as_inputs(
            {name: value for (_, name), value in zip(gradients, incoming.values(), strict=True)}, stored
        )

    states = {str(device or "cpu"): state for device, state in ambient.random.states.items()}
    stored |= {f"random:{device}": state for device, state in states.items()}
    left_behind: list[str] = []
    settings = (*changed_flags(), *_assignments(graph, speller, left_behind))
    keywords = graph.keywords | ({"fullgraph": True} if _loops_by_a_scalar(gm) else {})
    program = Program(
        Identity(graph.id, graph.name, graph.definition, pick_sources(graph.call_stack)),
        tuple(inputs),
        arguments,
        tuple(steps),
        outputs,
        tuple(gradients),
        tuple(_contexts(ambient)),
        tuple(f"{name}={speller.value(value)}" for name, value in keywords.items()),
        settings=settings,
        imports=tuple(sorted(speller.imports)),
        helpers=tuple(transcriber.helpers),
        generators=tuple(states),
        helper_sources=transcriber.helper_sources,
        front_end=graph.front_end,
    )
    return Transcript(program, stored, speller.from_script, left_behind)


def _loops_by_a_scalar(gm: Any) -> bool:
    """Whether the graph has a loop and may read numbers out of tensors, as `fullgraph` lets Inductor do for one."""
    loops = [body.call for body in bodies_in(gm) if higher_order_name(body.call) in ("scan", "map_impl", "while_loop")]
    mode = torch._guards.detect_fake_mode([_example(node) for node in loops]) if loops else None
    return bool(mode and mode.shape_env and mode.shape_env.allow_scalar_outputs)


def _variable(label: str) -> str:
    name = re.sub(r"\W+", "_", re.sub(r"^(self|fn|mod)\.", "", label)).strip("_")[-40:].lstrip("_")
    return name if name.isidentifier() else f"x{name}"


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _sizes(given: Mapping[Any, Any], names: Mapping[Any, str]) -> Iterator[Step]:
    """Yields steps that read symbolic sizes from their tensors. Dynamo passes each as an input of its own."""
    known: dict[Any, tuple[str, str]] = {}
    for node in given:
        if isinstance(tensor := _example(node), torch.Tensor):
            facts = [(f"size({dim})", size) for dim, size in enumerate(tensor.shape)]
            facts += [(f"stride({dim})", stride) for dim, stride in enumerate(tensor.stride())]
            for method, value in [*facts, ("storage_offset()", tensor.storage_offset())]:
                if isinstance(value, torch.SymInt):
                    known.setdefault(value.node.expr, (names[node], method))
    for node in given:
        if isinstance(size := _example(node), torch.SymInt) and size.node.expr in known:
            tensor, method = known[size.node.expr]
            op = f"Tensor.{method.partition('(')[0]}"
            yield Step(names[node], op, f"{tensor}.{method}", (tensor,), symbolic=(0,))


def _arguments(
    given: Mapping[Any, Any], names: dict[Any, str], sizes: set[str], speller: Speller, stored: dict[str, Any], gm: Any
) -> Iterator[Input]:
    tensors = {}
    for node, value in given.items():
        if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False):
            # A symbolic float reaches the graph as a tensor, and is read out again at once.
            if any(user.target != "item" for user in node.users):
                raise UnspellableError("a NumPy or Python number that is used as a tensor")
            names.update(dict.fromkeys(node.users, names[node]))
            yield Input(names[node], input_name(node), text=speller.value(value.item()), symbolic=(0,))
        elif isinstance(value, torch.Tensor):
            tensors[names[node]] = node
        elif isinstance(value, list):
            raise UnspellableError("a backward pass that compiled autograd captured")
        elif names[node] not in sizes:
            yield Input(names[node], input_name(node), text=speller.value(value), symbolic=symbolic_dimensions(node))
    values = {name: given[node] for name, node in tensors.items()}
    whole_storage = reads_whole_storage(gm) or any(map(launches_in, gm.graph.nodes))
    for each in as_inputs(values, stored, whole_storage=whole_storage):
        if (node := tensors.get(each.name)) is None:
            yield each
            continue
        parameter = isinstance(_example(node), torch.nn.Parameter)
        yield replace(each, label=input_name(node), symbolic=symbolic_dimensions(node), parameter=parameter)


def _contexts(ambient: Ambient) -> Iterator[str]:
    if not ambient.grad:
        yield "torch.inference_mode()" if ambient.inference else "torch.no_grad()"
    for kind, (enabled, dtype) in sorted(ambient.autocast.items()):
        if enabled:
            yield f"torch.autocast({kind!r}, {dtype})"


def _assignments(graph: Graph, speller: Speller, left_behind: list[str]) -> Iterator[str]:
    for module, name, value in graph.settings:
        try:
            text = speller.value(value)
        except UnspellableError as error:
            left_behind.append(f"the setting {module}.{name}, which is {error}")
        else:
            speller.imports.add(module)
            yield f"{module}.{name} = {text}"
