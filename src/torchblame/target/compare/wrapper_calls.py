"""Which kernel each line of Inductor's wrapper launches, and which of the graph's values that leaves in memory."""

import linecache
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torchblame.target.decisions.inductor.lowerings import nodes_of
from torchblame.target.errors.chain import is_a
from torchblame.target.higher_order.launches import is_launch
from torchblame.target.patching import Patch, patches, wrapped

_CALL = re.compile(r"\s*(?:(\w+) = )?([\w.]+?)(?:\.run)?\((?:.*\bout=(\w+))?")
_LIBRARY = ("extern_kernels.", "torch.ops.", "aten.")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Result:
    """A value that is complete once its kernel has run."""

    variable: str
    """The wrapper's name for its memory."""
    holder: Any
    """The FX node whose tensor has the same numbers in eager, from the moment that `after` has run."""
    after: Any
    nodes: tuple[Any, ...]
    """The last nodes that go into it."""


@dataclass(eq=False)
class WrapperCall:
    kernel: str
    """Empty for a call into a library, until its line has been seen."""
    writes: dict[str, Any] = field(default_factory=dict)
    """The operations of Inductor's IR that it runs, by the variable that each writes."""

    @property
    def nodes(self) -> list[Any]:
        return list(dict.fromkeys(node for each in self.writes.values() for node in nodes_of(each)))


class WrapperCalls:
    """Listens while the wrapper of one graph is generated, and afterwards reads its lines."""

    def __init__(self, lowerer: Any) -> None:
        self._lowerer = lowerer
        self._scheduled: dict[str, Any] = {}
        """The writes of the kernels that have been generated, and whose calls have not."""
        self._last_writers: dict[str, Any] = {}
        self._unplaced: list[WrapperCall] = []
        self._by_line: dict[int, WrapperCall | None] = {}

    @patches
    def listening(self) -> Iterator[Patch]:
        def mark_run(original: Callable[..., Any], leaf: Any) -> Any:
            renamed = leaf.scheduler.mutation_real_name
            writes = {renamed.get(each.get_name(), each.get_name()): leaf.node for each in leaf.get_outputs()}
            self._last_writers |= writes
            if not leaf.is_extern() or is_a(leaf.node, "UserDefinedTritonKernel"):
                self._scheduled |= writes
            elif not is_a(leaf.node, "MultiOutput"):
                self._unplaced.append(WrapperCall("", writes))
            return original(leaf)

        def call(original: Callable[..., Any], wrapper: Any, kernel_name: str, call_args: Any, **more: Any) -> Any:
            given = words_in(" ".join(map(str, call_args)))
            own = [name for name, each in self._scheduled.items() if name in given and not is_a(each, "NopKernel")]
            self._unplaced.append(WrapperCall(kernel_name, {name: self._scheduled.pop(name) for name in own}))
            return original(wrapper, kernel_name, call_args, **more)

        yield wrapped("torch._inductor.scheduler:BaseSchedulerNode.mark_run", mark_run, takes=("self",))
        generate = "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate_kernel_call"
        yield wrapped(generate, call, takes=("self", "kernel_name", "call_args"))

    def on_line(self, file: str, line: int) -> WrapperCall | None:
        """Returns the call that a line makes. Lines must first be asked about in the order in which they run."""
        if line not in self._by_line:
            self._by_line[line] = self._place(linecache.getline(file, line))
        return self._by_line[line]

    def _place(self, text: str) -> WrapperCall | None:
        if (found := _CALL.match(text)) is None:
            return None
        callee, target, words = found[2], found[1] or found[3], words_in(text)
        if is_library := callee.startswith(_LIBRARY):
            fitting = (each for each in self._unplaced if not each.kernel and _is_made_by(each, target, words))
        else:
            fitting = (each for each in self._unplaced if each.kernel == callee and words.issuperset(each.writes))
        if (call := next(fitting, None)) is None:
            return WrapperCall(callee) if is_library else None
        self._unplaced.remove(call)
        call.kernel = callee
        return call

    def results_of(self, call: WrapperCall) -> list[Result]:
        last = (name for name, operation in call.writes.items() if self._last_writers[name] is operation)
        return list(filter(None, map(self.result_in, last)))

    def result_in(self, variable: str) -> Result | None:
        """Returns what the variable holds after the last write to it, if that is the value of one node."""
        lowerer, writer = self._lowerer, self._last_writers.get(variable)
        graph, latest = lowerer.module.graph, max(getattr(writer, "origins", ()), default=None)
        if variable in lowerer.graph_inputs and latest is not None:
            holder = next(iter(each for each in graph.find_nodes(op="placeholder") if each.target == variable), None)
            writing = [user for user in holder.users if _mutates(user) and user.args[:1] == (holder,)] if holder else []
            return holder and Result(variable, holder, graph.output_node(), (*writing, latest))
        buffer = lowerer.name_to_buffer.get(variable)
        if buffer is None or (holder := buffer.get_origin_node() or self._handed_over(buffer)) is None:
            return None
        if variable not in lowerer.mutated_buffers:
            return Result(variable, holder, holder, (holder,))
        if writer is buffer or latest is None or not (latest is holder or (holder < latest and _mutates(latest))):
            return None
        return Result(variable, holder, latest, (latest, holder))

    def _handed_over(self, buffer: Any) -> Any:
        """Returns the node that a buffer holds if it was made as an argument of a fallback or of a user's kernel."""
        takers = (each for each in self._lowerer.operations if is_a(each, "FallbackKernel", "UserDefinedTritonKernel"))
        readers = (each.fx_node for each in takers if any(buffer.get_name() == x.get_name() for x in each.inputs))
        given = {node for reader in readers for node in reader.all_input_nodes if node in buffer.origins}
        is_plain = len(given) == 1 and is_a(buffer, "ComputedBuffer")
        return next((node for node in given if is_plain and not getattr(node.target, "is_view", False)), None)

    def parts_of(self, variable: str) -> list[str]:
        """Returns the variables that kernels write to fill it: others only for a `cat` or one of several results."""
        buffer = self._lowerer.name_to_buffer.get(variable)
        if not is_a(buffer, "MultiOutput", "ConcatKernel") or variable in self._lowerer.mutated_buffers:
            return [variable]
        return [part for each in buffer.inputs for part in self.parts_of(each.get_name())]


def words_in(text: str) -> set[str]:
    return set(_WORD.findall(text))


def _is_made_by(call: WrapperCall, target: str | None, words: set[str]) -> bool:
    if target:
        return target in call.writes
    return any(name in words and name != operation.get_name() for name, operation in call.writes.items())


def _mutates(node: Any) -> bool:
    return is_launch(node) or bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))
