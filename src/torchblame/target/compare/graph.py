"""Checks the calls of one graph that Dynamo traced."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torchblame.debug_log import swallowed, swallowing
from torchblame.model.checks.comparison import NotCompared
from torchblame.target.compare.call import begin
from torchblame.target.compare.copies.blocks import UncopyableError
from torchblame.target.compare.copies.snapshots import Snapshot, are_large, holds_the_same
from torchblame.target.compare.copies.wrappers import type_name
from torchblame.target.compare.evidence import TracedModule
from torchblame.target.compare.ledger import Ledger
from torchblame.target.compare.reference import effects, graphs
from torchblame.target.compare.reference.ambient import Ambient, accelerators_of
from torchblame.target.compare.reference.collectives import Simulation
from torchblame.target.compare.reference.cuda_graphs import is_capturing
from torchblame.target.compare.reference.generators import kept_generators
from torchblame.target.compare.reference.writes import WriteFinder, storages_of
from torchblame.target.compare.subject import Flat, Inputs, Subject, leaves_of
from torchblame.target.crossref.fakes.tensors import leaves, map_leaves
from torchblame.target.decisions.switchboard import Backend
from torchblame.target.higher_order.plain import made_plain
from torchblame.target.origins import Graph

_CONSTANT = (int, float, complex, str, type(None), torch.dtype, torch.device, torch.SymInt)
_DISTRIBUTED_CONSTANT = ("DeviceMesh", "Placement", "ProcessGroup")
_TENSOR = object()
_VIEW_OR_COPY = ("dropout", "contiguous", "reshape", "flatten", "ravel", "resolve_")
_MULTIPLYING = ("mm", "matmul", "linear", "einsum", "attention", "tensordot", "cdist", "conv", "lstm", "gru", "rnn")
_MADE_OF_AS_STRIDED = ("unfold", "diag", "trace")


def compile_checked(
    ledger: Ledger, name: str, origin: Graph | None, inner: Backend, gm: Any, example_inputs: list[Any]
) -> Any:
    """Compiles the graph with `inner`, and returns a function that compares its calls with eager."""
    pristine, examples = graphs.copy_graph(gm), [list(x) if isinstance(x, list) else x for x in example_inputs]
    try:
        compiled = inner(gm, example_inputs)
    except Exception:
        with swallowing("keeping a call that did not compile"):
            _CheckedGraph(ledger, name, origin, pristine, pristine.forward).keep_uncompiled_call(examples)
        raise
    graph = _CheckedGraph(ledger, name, origin, pristine, compiled)
    if is_capturing():
        graph.skip_trial_run()
    elif (
        not graph.obstacle and graph.trial_run(examples) and not (torch._inductor.config.fallback_random or graph.held)
    ):
        # Without a twin, calls are still compared if the backend happens to draw what eager draws.
        eager_random = torch._inductor.config.patch(fallback_random=True)
        with swallowing("compiling a twin that draws like eager"), graph.alone(), eager_random:
            graph.twin = inner(pristine, examples)
    return graph.run


class _CheckedGraph:
    def __init__(self, ledger: Ledger, name: str, origin: Graph | None, gm: Any, compiled: Callable[..., Any]) -> None:
        self.ledger, self.origin, self.compiled = ledger, origin, compiled
        self.twin: Callable[..., Any] | None = None
        self.traced = graphs.copy_graph(gm)
        graphs.fix_negative_powers(self.traced)
        self.held = graphs.lift_tensors(self.traced)
        self.eager = made_plain(graphs.copy_graph(self.traced))
        self.names = graphs.input_names(self.eager)
        self.obstacle = effects.rerun_obstacle(gm)
        self.subject = Subject(
            name,
            dtypes=graphs.dtypes_in(gm),
            whole_storage=graphs.reads_whole_storage(gm),
            may_view_or_copy=graphs.calls_any(gm, _VIEW_OR_COPY),
            multiplies=graphs.calls_any(gm, _MULTIPLYING),
            convolves=graphs.calls_any(gm, ("conv",)),
            communicates=effects.may_communicate(gm),
            runs_others_python=effects.runs_others_python(gm),
            true_offsets=graphs.calls_any(gm, _MADE_OF_AS_STRIDED),
        )
        self.writes_unknown = not self.subject.whole_storage
        """Whether it is still to be found which inputs the graph writes to. That is only worth it for large ones."""

    def alone(self) -> AbstractContextManager[None]:
        """Keeps what runs inside from the other ranks, with made-up results for its collectives."""
        return Simulation(None, improvise=True).running() if self.subject.communicates else nullcontext()

    def keep_uncompiled_call(self, example_inputs: list[Any]) -> None:
        """Keeps the example inputs as evidence when the compiler raised, so that the call was never made."""
        if not (self.obstacle or is_capturing()):
            inputs = self._inputs(graphs.with_made_up_tensors(example_inputs))
            begin(self.ledger, self.subject, self.ledger.calls(self.subject.name) + 1, inputs)

    def skip_trial_run(self) -> None:
        """Does without a trial run. Only that could show that an op with no outputs is harmless."""
        if effects.has_outputless_ops(self.eager):
            self.obstacle = self.obstacle or NotCompared.SIDE_EFFECT

    def trial_run(self, example_inputs: list[Any]) -> bool:
        """Runs the graph once on copies, and says whether it draws random numbers."""
        outputless = effects.OutputlessOps() if effects.has_outputless_ops(self.eager) else None
        try:
            inputs = self._inputs(graphs.concrete(example_inputs))
            ambient = Ambient.now(accelerators_of(inputs.tensors))
            with ambient.again(), kept_generators(), self.alone(), outputless or nullcontext():
                if not self._find_writes(inputs):
                    inputs.eager(self._copies(inputs))
                drew = ambient.random.has_moved()
        except Exception:  # The calls will meet the same trouble, and be counted.
            swallowed("rehearsing a graph")
            drew = False
        if outputless and outputless.has_side_effect:
            self.obstacle = NotCompared.SIDE_EFFECT
        return drew and not self.obstacle

    def _copies(self, inputs: Inputs) -> list[Any]:
        whole, offsets, every = self.subject.whole_storage, self.subject.true_offsets, range(len(inputs.tensors))
        return Snapshot(inputs.tensors, whole_storage=whole, true_offsets=offsets, read_only=every).copies()[0]

    def _find_writes(self, inputs: Inputs) -> bool:
        """Runs the graph on copies to find the inputs that it only reads, if that is due. Says whether it has run."""
        if not (self.writes_unknown and inputs.arguments and are_large(inputs.tensors)):
            return False
        copies, finder = self._copies(inputs), WriteFinder(self.eager)
        self.writes_unknown = False
        storages = [storages_of([copy]) for copy in copies]
        try:
            with kept_generators():
                finder.run(*inputs.arguments(copies), enable_io_processing=False)
        except Exception:  # Then all inputs are copied.
            swallowed("finding the inputs that a graph writes")
            return False
        self.subject.read_only = {
            index
            for index, (own, copy, tensor) in enumerate(zip(storages, copies, inputs.tensors, strict=True))
            if not own & finder.written and holds_the_same(copy, tensor)
        }
        return True

    def run(self, *args: Any) -> Any:
        if graphs.is_dry_run():
            return self.compiled(*args)
        obstacle = NotCompared.RANDOM if self.subject.streams_differ else self.obstacle
        obstacle = NotCompared.CAPTURING if is_capturing() else obstacle
        if (number := self.ledger.admit(self.subject.name, obstacle)) is None:
            return self.compiled(*args)
        try:
            inputs = self._inputs(args)
        except UncopyableError as error:
            self.ledger.unsupported(str(error))
            self.ledger.forward(NotCompared.UNCOPYABLE, self.subject.name)
            comparison = None
        else:
            if self.writes_unknown:
                self._find_writes_late(inputs)
            comparison = begin(self.ledger, self.subject, number, inputs)
        if comparison is None:
            return self.compiled(*args)
        with comparison:
            result = self.compiled(*args)
        comparison.finish(leaves_of(result))
        return result

    def _find_writes_late(self, inputs: Inputs) -> None:
        """Finds the read-only inputs at call time, if the example inputs were small, or fake as in a DDP bucket."""
        with swallowing("finding the inputs that a graph writes"):
            if are_large(inputs.tensors):
                with Ambient.now(accelerators_of(inputs.tensors)).again(), self.alone():
                    self._find_writes(inputs)

    def _inputs(self, args: Sequence[Any]) -> Inputs:
        """Flattens the arguments. Lists are read now, because the graphs of compiled autograd empty them."""
        args = [*args, *self.held]
        named = [leaf for name, arg in zip(self.names, args, strict=True) for leaf in leaves(arg, name)]
        for _, leaf in named:
            if not (isinstance(leaf, torch.Tensor) or is_constant(leaf)):
                raise UncopyableError(type_name(leaf))
        outline = map_leaves(lambda leaf: _TENSOR if isinstance(leaf, torch.Tensor) else leaf, args)

        def arguments(tensors: list[Any]) -> list[Any]:
            supply = iter(tensors)
            return list(map_leaves(lambda leaf: next(supply) if leaf is _TENSOR else leaf, outline))

        def flat(function: Callable[..., Any]) -> Flat:
            return lambda tensors: leaves_of(function(*arguments(tensors)))

        return Inputs(
            [leaf for _, leaf in named if isinstance(leaf, torch.Tensor)],
            [name for name, leaf in named if isinstance(leaf, torch.Tensor)],
            flat(self.eager.forward),
            # Compiled code would write to the tensors that the graph holds, and not to copies.
            None if self.held else flat(self.compiled),
            flat(self.twin) if self.twin else None,
            TracedModule(self.origin, self.traced, arguments) if self.origin else None,
            arguments,
        )


def is_constant(value: Any) -> bool:
    """Whether a run can be given this very object, since no graph changes it."""
    return isinstance(value, _CONSTANT) or any(
        kind.__name__ in _DISTRIBUTED_CONSTANT and kind.__module__.startswith("torch.") for kind in type(value).__mro__
    )
