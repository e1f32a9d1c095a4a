"""A program that hands Inductor its own graphs. Inside a backend they count as parts of Dynamo's graph."""

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

from torchblame.model.decisions.plan import Rung
from torchblame.model.front_ends import FrontEnd
from torchblame.model.source import Owner, owner
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.frontends import handed
from torchblame.target.frontends.doors import Door, hooked, redirect
from torchblame.target.frontends.stored import report_loading
from torchblame.target.patching import Patch, assigned, patches, resolve

Call = Callable[..., Any]


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    saved: dict[str, Call] = {}
    """By path, how to make an artifact as checked as the one that was saved there."""

    def is_inside(gm: Any) -> bool:
        return board.graph is not None or not board.steering or not isinstance(gm, torch.fx.GraphModule)

    def compile_fx(original: Call, model_: Any, example_inputs_: Any, *args: Any, **kwargs: Any) -> Any:
        def as_written() -> Any:
            return original(model_, example_inputs_, *args, **kwargs)

        if is_inside(model_) or resolve("torch._inductor.virtualized:V").aot_compilation is True:
            return as_written()
        piece = _Piece(board, model_, example_inputs_, kwargs.get("config_patches") or {}, as_written)
        if piece.own is None:
            return piece.call
        return functools.wraps(piece.own)(lambda *args: piece.call(*args))

    def standalone(original: Call, gm: Any, example_inputs: Any, **kwargs: Any) -> Any:
        def as_written() -> Any:
            return original(gm, example_inputs, **kwargs)

        if is_inside(gm):
            return savable(as_written())
        options = (kwargs.get("options") or {}).get("config_patches") or {}
        piece = _Piece(board, gm, example_inputs, options, as_written)

        def checked(loaded: Any) -> Any:
            return redirect(loaded, lambda own, *args: tree_leaves(piece.call_with(own, *args)))

        if (artifact := piece.own) is None:
            return savable(_artifact(piece.call))
        piece.own = functools.partial(type(artifact).__call__, artifact)
        return savable(redirect(artifact, piece.call_with), checked if piece.takes_flat_inputs else None)

    def savable(artifact: Any, checked: Call | None = None) -> Any:
        """What a probe compiles must not get into a framework's cache. It is handed back when its path is loaded.

        A loaded artifact returns a flat list, whatever the graph does.
        """
        own = artifact.save

        def save(*, path: str, **options: Any) -> None:
            board.stores.note(path)
            if board.scratch:
                saved[os.path.realpath(path)] = lambda load: _artifact(lambda *args: tree_leaves(artifact(*args)))
            else:
                own(path=path, **options)
                saved[os.path.realpath(path)] = lambda load: checked(load()) if checked else load()

        artifact.save = save
        if board.scratch:
            artifact.is_saveable = lambda: True
        return artifact

    def load(original: Call, *, path: str, **options: Any) -> Any:
        if known := saved.get(os.path.realpath(path)):
            return known(lambda: original(path=path, **options))
        if board.graph and not board.scratch:  # A backend was given a graph, so this is its cache.
            board.stores.note(path)
        report_loading(board, "the compiled graph", path)
        return original(path=path, **options)

    yield hooked(Door.COMPILE_FX, compile_fx)
    yield hooked(Door.STANDALONE, standalone)
    yield hooked(Door.LOAD_ARTIFACT, load)


def _artifact(call: Call) -> Any:
    return resolve("torch._inductor.standalone_compile:CacheCompiledArtifact")(call, None)


class _Piece:
    """One graph. The checks take flat inputs and outputs, whatever the program's own convention is."""

    def __init__(
        self, board: Switchboard, gm: Any, examples: Any, options: Mapping[str, Any], as_written: Callable[[], Any]
    ) -> None:
        self.own: Any = None
        """What Inductor gave the program, if the plan let it."""
        self._outputs, self._codegen = tree_structure(gm.graph.output_node().args[0]), gm.graph._codegen
        flat = handed.like_dynamos(gm)
        output = flat.graph.output_node()
        output.args = (tuple(tree_leaves(output.args[0])),)
        flat.recompile()
        context = torch._guards.TracingContext.try_get()

        def compile_own() -> Call:
            with torch._guards.tracing(context):
                self.own = as_written()
            return lambda *args: tuple(tree_leaves(self._call_own(args)))

        if board.plan.rung is Rung.NONE:
            self._flat: Call = flat.forward
        else:
            graph = handed.named(board, FrontEnd.INDUCTOR, _caller(), flat, _changed(options))
            self._flat = handed.compiled(board, graph, flat, self._inputs(examples), compile_own)

    @property
    def takes_flat_inputs(self) -> bool:
        return not hasattr(self._codegen, "pytree_info")

    def _inputs(self, args: Any) -> list[Any]:
        return list(self._codegen.process_inputs(*args))

    def _call_own(self, flat: Any) -> Any:
        if info := getattr(self._codegen, "pytree_info", None):
            return self.own(*_positional(tree_unflatten(list(flat), info.in_spec)))
        return self.own(*flat)

    def call(self, *args: Any) -> Any:
        outputs = self._flat(*self._inputs(args))
        return self._codegen.process_outputs(tree_unflatten(list(outputs), self._outputs))

    def call_with(self, own: Call, *args: Any) -> Any:
        with assigned(self, own=own):
            return self.call(*args)


def _positional(inputs: Any) -> Any:
    """Export's graphs take a pair of arguments and keywords, and make_fx's only the arguments."""
    is_pair = len(inputs) == 2 and isinstance(inputs[0], tuple) and isinstance(inputs[1], dict)
    return (*inputs[0], *inputs[1].values()) if is_pair else inputs


def _changed(options: Mapping[str, Any]) -> dict[str, Any]:
    """A framework may pass a copy of all the settings."""
    now = torch._inductor.config.get_config_copy() if options else {}
    return {name: value for name, value in options.items() if now.get(name) != value}


def _caller() -> Any:
    codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
    return next((code for code in codes if owner(code.co_filename) in (Owner.USER, Owner.LIBRARY)), codes[-1])
