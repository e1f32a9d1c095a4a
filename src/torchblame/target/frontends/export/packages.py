"""AOTInductor. A package is the exported graph under one more backend, which builds a file to be loaded."""

import functools
import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_unflatten

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung
from torchblame.model.front_ends import NO_BACKEND, FrontEnd
from torchblame.model.protocol.events import GraphSeen
from torchblame.target.compare.reference.graphs import copy_graph, lift_tensors, with_made_up_tensors
from torchblame.target.decisions.switchboard import Switchboard, borrowing_dynamo
from torchblame.target.failures import mark_as_torchs
from torchblame.target.frontends import handed
from torchblame.target.frontends.doors import redirect
from torchblame.target.frontends.export import attempts, contents
from torchblame.target.frontends.export.programs import Lineage, Programs
from torchblame.target.frontends.export.recipes import replaying
from torchblame.target.frontends.export.serving import Served
from torchblame.target.frontends.export.state import marks_of, returns_only_new_tensors, tensors_of, written_by
from torchblame.target.frontends.stored import Shelf, report_loading
from torchblame.target.patching import assigned, resolve

Call = Callable[..., Any]
_MODEL = "torch.export.pt2_archive._package:AOTICompiledModel"


@dataclass
class _Built:
    lineage: Lineage
    program: Any
    module: Any = None
    flat: Call | None = None
    """The graph behind the plan's checks. It takes the inputs that are `used`, and then `held`."""
    used: tuple[int, ...] = ()
    held: tuple[Any, ...] = ()
    marks: object = None
    is_whole: bool = False
    """Whether the package was built as the script asked."""
    is_in_the_file: bool = False
    loader: Any = None
    """Of an earlier package that stands for this one."""


class _Calling(threading.local):
    loader: Any = None


_calling = _Calling()


class Packages:
    def __init__(self, board: Switchboard, programs: Programs) -> None:
        self._board, self._programs, self._shelf = board, programs, Shelf[_Built](board)

    def package(self, original: Call, exported_program: Any, *args: Any, **options: Any) -> Any:
        program, programs = exported_program, self._programs
        if programs.is_busy or not programs.knows(program):
            return original(program, *args, **options)
        configs, wanted = dict(options.get("inductor_configs") or {}), options.get("package_path")
        before = programs.lineage_of(program)
        lineage = replace(before, recipe=before.recipe.then(functools.partial(_packaged_and_loaded, configs=configs)))
        built, file = _Built(lineage.in_a_file(), program), self._shelf.destination(wanted)

        def as_written() -> Call:
            nonlocal file
            if replaying.loader is None:
                guards = lineage.assumptions.guards.recording([])
                with programs.working(), guards:
                    file = original(program, *args, **options | {"package_path": file})
            built.is_whole, built.is_in_the_file, built.loader = True, replaying.loader is None, replaying.loader
            return functools.partial(_run, built)

        if not lineage.is_off:
            attempt = attempts.Attempt(lineage.recipe, lineage.recipe.args, lineage.recipe.kwargs)
            attempts.run(attempt, lambda: self._compile(built, configs, as_written))
        if built.is_in_the_file and self._board.follows_programs:
            self._shelf.note(file, built)
        elif not built.is_in_the_file:
            if file is None:
                file = os.path.join(resolve("torch._inductor.runtime.cache_dir_utils:cache_dir")(), f"{id(built)}.pt2")
            self._shelf.hold_place(file, built)
        return file if wanted is None else wanted

    def _compile(self, built: _Built, configs: dict[str, Any], as_written: Callable[[], Call]) -> None:
        program, recipe = built.program, built.lineage.recipe
        with self._programs.working():
            built.module = program.module(check_guards=False)
        gm, leaves = handed.like_dynamos(built.module), tree_leaves(program.example_inputs)
        written, is_plain = written_by(program)[0], returns_only_new_tensors(gm)
        built.used = _drop_constant_inputs(gm)
        state = {id(tensor) for name, tensor in tensors_of(built.module).items() if name in written}
        held = _lifted(gm)
        is_packaged = self._board.plan.rung is Rung.FULL and self._board.decide(contents.whole(recipe))
        parts = contents.tensors(recipe, gm, [name for name, _ in held], written) if is_packaged else []
        inside = [self._board.decide(each) for each in parts]
        built.held = tuple(x.detach().clone() if id(x) in state else x.detach() for _, x in held)
        built.marks = None if written else marks_of(dict(enumerate(built.held)))
        options = {name: value for name, value in configs.items() if not name.startswith("aot_inductor")}
        graph = handed.named(self._board, FrontEnd.PACKAGE, recipe.code, gm, options)
        examples = [*(_detached(leaves[place]) for place in built.used), *built.held]
        places = enumerate(zip(built.held, inside, strict=False), len(built.used))
        kept = {} if handed.is_split(self._board) else {place: x for place, (x, is_inside) in places if is_inside}
        built.flat = handed.compiled(
            self._board,
            graph,
            gm,
            examples,
            as_written if is_packaged and not self._board.touches(Kind.PACKAGED_TENSOR) else None,
            in_pieces=functools.partial(self._package_piece, configs, kept) if is_packaged else None,
            is_checked=is_plain and not written,
        )

    def _package_piece(self, configs: dict[str, Any], kept: dict[int, Any], gm: Any, examples: list[Any]) -> Call:
        """Packages a graph for these very inputs. Those that are `kept`, by their places, go into the package."""

        def outside(inputs: Any) -> list[Any]:
            return [each for place, each in enumerate(inputs) if place not in kept]

        for_real = torch._subclasses.fake_tensor.unset_fake_temporarily()
        with for_real, torch._guards.tracing(None), self._programs.working(), torch.no_grad():
            with borrowing_dynamo():
                module = contents.Holding(copy_graph(gm), kept)
                program = torch.export.export(module, tuple(with_made_up_tensors(outside(examples))))
            model = _packaged_and_loaded(program, configs)
        return lambda *inputs: model(*outside(inputs))

    def load(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        if self._programs.is_busy:
            return original(path, *args, **kwargs)
        file = self._shelf.source(path)
        if (built := self._shelf.find(file)) is None:
            report_loading(self._board, "the AOTInductor package", path)
            return original(path, *args, **kwargs)
        model = original(file, *args, **kwargs) if built.is_in_the_file else resolve(_MODEL)(built.loader)
        served = Served(self._board, built.lineage, built.program, built.module, is_package=True)
        served.loader, load_constants = model.loader, model.load_constants

        def with_other_constants(*args: Any, **kwargs: Any) -> Any:
            served.has_other_constants = True
            return load_constants(*args, **kwargs)

        if built.lineage.is_off:
            self._board.emit(GraphSeen(NO_BACKEND, ()))

        def call(own: Call, /, *args: Any, **kwargs: Any) -> Any:
            return served(functools.partial(_call, built, served, own), *args, **kwargs)

        model.load_constants = with_other_constants
        return redirect(model, call)


def _call(built: _Built, served: Served, own: Call, /, *args: Any, **kwargs: Any) -> Any:
    assert built.flat
    leaves = built.lineage.assumptions.leaves(args, kwargs)
    if built.is_whole:  # It has the weights that there were when it was built, which the graph may no longer have.
        has_changed = built.marks is not None and built.marks != marks_of(dict(enumerate(built.held)))
        if leaves is None or served.has_other_constants or has_changed:
            return own(*args, **kwargs)
    leaves = leaves or tree_leaves((args, kwargs))
    with assigned(_calling, loader=served.loader), torch.no_grad():
        outputs = built.flat(*(_detached(leaves[place]) for place in built.used), *built.held)
    return tree_unflatten(list(outputs), built.program.call_spec.out_spec)


def _run(built: _Built, *flat: Any) -> Any:
    try:
        return _calling.loader.boxed_run([each for each in flat[: len(built.used)] if torch.is_tensor(each)])
    except RuntimeError as error:
        mark_as_torchs(error)
        raise


def _packaged_and_loaded(program: Any, configs: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=dict(configs))
        return torch._inductor.aoti_load_package(path)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _drop_constant_inputs(gm: Any) -> tuple[int, ...]:
    """Erases the inputs that export has made constants of, and returns the places of the others."""
    used = []
    for place, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        if node.users or isinstance(node.meta.get("val"), torch.Tensor):
            used.append(place)
        else:
            gm.graph.erase_node(node)
    gm.recompile()
    return tuple(used)


def _lifted(gm: Any) -> list[tuple[str, Any]]:
    """Makes inputs of the weights, which keep their fake values. Returns them with their names."""
    before = {f"held_{node.name}": (node.target, node.meta) for node in gm.graph.find_nodes(op="get_attr")}
    held, names = lift_tensors(gm), []
    for node in gm.graph.find_nodes(op="placeholder")[-len(held) :] if held else ():
        name, meta = before.get(node.name, (node.name, {}))
        node.meta = dict(meta)
        names.append(name)
    return list(zip(names, held, strict=True))
