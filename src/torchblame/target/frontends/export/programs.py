"""Exporting, decomposing, saving and loading. Each is a decision, and each program remembers where it came from.

Off, for the export: the original module is called. For a later step: the program stays as it was.
"""

import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from msgspec import structs
from torch.utils._pytree import tree_leaves

from torchblame.debug_log import swallowing
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.front_ends import FrontEnd
from torchblame.model.protocol.events import Entered, Void
from torchblame.model.source import distinct, live_frames
from torchblame.target.compare.reference.graphs import all_nodes
from torchblame.target.decisions.switchboard import Switchboard, borrowing_dynamo
from torchblame.target.errors.details import lines_of
from torchblame.target.frontends import handed
from torchblame.target.frontends.export import attempts, refusals
from torchblame.target.frontends.export.assumptions import Assumptions
from torchblame.target.frontends.export.recipes import Recipe, outline_of, replaying, saved_and_loaded
from torchblame.target.frontends.export.shortening import first_refused
from torchblame.target.frontends.export.state import copies_of, marks_of, tensors_of
from torchblame.target.frontends.stored import Shelf, report_loading
from torchblame.target.origins import MOST_LINES, op_name
from torchblame.target.patching import assigned

Call = Callable[..., Any]
_ASSERTIONS = ("aten._assert_scalar", "aten._assert_async", "aten._assert_tensor_metadata", "aten.sym_constrain_range")


@dataclass(frozen=True)
class Lineage:
    recipe: Recipe
    assumptions: Assumptions
    marks: dict[str, object]
    """Of the original's tensors, when it was exported."""
    is_off: bool = False
    """Whether the original is called in its place."""
    text: str = ""
    """The graph as it was made. A program that has been edited since is no longer meant to equal the original."""
    stored: dict[str, Any] = field(default_factory=dict)
    """If it is off: the original's buffers as they were when it was written to a file, from where it has its own."""

    def in_a_file(self) -> "Lineage":
        return replace(self, stored=copies_of(dict(self.recipe.module.named_buffers()))) if self.is_off else self


class Unexported:
    """Stands in for a program that could not be exported, where the plan does without it."""

    def __init__(self, board: Switchboard) -> None:
        self._board = board

    def module(self, *args: Any, **kwargs: Any) -> Any:
        return torch.export.ExportedProgram.module(self, *args, **kwargs)

    def run_decompositions(self, *args: Any, **kwargs: Any) -> "Unexported":
        return self

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            self._board.emit(Void(f"the script needs `{name}` of a program that cannot be exported"))
        raise AttributeError(name)


class Programs(threading.local):
    is_busy = False
    """Whether torch is at work on one. What it then exports or unlifts for itself is none of the script's."""

    def __init__(self, board: Switchboard, known: "Known") -> None:
        self._board, self._known = board, known

    def lineage_of(self, program: Any) -> Lineage:
        found = self._known.lineages.get(program)
        if found and (found.is_off or found.text == _text_of(program)):
            return found
        with self.working():
            module, (args, kwargs) = program.module(), program.example_inputs or ((), {})
        recipe = Recipe(module, args, kwargs or {}, {}, tuple(live_frames()), given=program, outline=outline_of(module))
        (assumptions := Assumptions(recipe)).learn_from(program)
        return Lineage(recipe, assumptions, marks_of(tensors_of(module)))

    def knows(self, program: Any) -> bool:
        """Whether it is a program that can be packaged, or stands in for one."""
        is_whole = isinstance(program, torch.export.ExportedProgram) and program.example_inputs is not None
        return is_whole or isinstance(program, Unexported)

    @contextmanager
    def working(self) -> Iterator[None]:
        with assigned(self, is_busy=True):
            yield

    def export(self, original: Call, mod: Any, args: Any, kwargs: Any = None, **options: Any) -> Any:
        if self.is_busy or not isinstance(mod, torch.nn.Module) or not isinstance(args, tuple):
            return original(mod, args, kwargs, **options)
        board, stack = self._board, replaying.recipe.stack if replaying.recipe else tuple(live_frames())
        recipe = Recipe(mod, args, kwargs or {}, options, stack, outline=outline_of(mod))
        assumptions, whole = Assumptions(recipe), recipe.decision(Kind.EXPORT, recipe.name)
        board.emit(Entered(FrontEnd.EXPORT))
        is_off = board.plan.rung is Rung.NONE or not (replaying.is_anew or board.decide(whole))
        lineage = Lineage(recipe, assumptions, marks_of(tensors_of(mod)), is_off)

        def export() -> Any:
            try:
                with self._step(lineage):
                    return refusals.as_planned(board, recipe, original)
            except Exception as error:
                with swallowing("explaining why export raised"):
                    board.meet(refusals.blamed(whole, assumptions, error))
                    for decision, _ in refusals.other_ways(recipe):
                        board.meet(decision)
                self._place(recipe, error)
                raise

        program: Any = Unexported(board)
        if is_off:
            with swallowing("exporting what is not used"), self.working(), borrowing_dynamo():
                program = original(mod, args, kwargs, **options)  # The script may look at it.
        else:
            program = attempts.run(attempts.Attempt(recipe, args, recipe.kwargs), export)
            assumptions.learn_from(program)
        return self._made(program, lineage)

    def decompose(self, original: Call, program: Any, decomp_table: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.is_busy:
            return original(program, decomp_table, *args, **kwargs)
        before = self.lineage_of(program)
        recipe = before.recipe.then(lambda each: each.run_decompositions(decomp_table, *args, **kwargs))
        lineage = replace(before, recipe=recipe)
        step = _step_decision(recipe, "run_decompositions", "decompose")
        if lineage.is_off or not self._board.decide(step):
            return program
        table = self._table(program, recipe, decomp_table)
        return self._made(
            self._take(step, lineage, program, lambda: original(program, table, *args, **kwargs)), lineage
        )

    def save(self, original: Call, ep: Any, f: Any, **options: Any) -> Any:
        if self.is_busy or not (self.knows(ep) and ep in self._known.lineages):
            return original(ep, f, **options)
        shelf, before = self._known.shelf, self.lineage_of(ep)
        lineage, file = replace(before, recipe=before.recipe.then(saved_and_loaded)), shelf.destination(f)
        step = _step_decision(lineage.recipe, "save and load", "save")
        if lineage.is_off or not self._board.decide(step):
            return shelf.hold_place(file, _Saved(before.in_a_file(), step, ep, dict(options.get("extra_files") or {})))
        self._take(step, lineage, ep, lambda: original(ep, file, **options))
        return shelf.note(file, _Saved(lineage, step))

    def load(self, original: Call, f: Any, **options: Any) -> Any:
        if self.is_busy:
            return original(f, **options)
        file = self._known.shelf.source(f)
        if (saved := self._known.shelf.find(file)) is None:
            report_loading(self._board, "the exported program", f)
            return original(f, **options)
        if saved.program is not None:
            (options.get("extra_files") or {}).update(saved.extra_files or {})
            self._known.lineages[saved.program] = saved.lineage
            return saved.program
        return self._made(self._take(saved.step, saved.lineage, None, lambda: original(file, **options)), saved.lineage)

    @contextmanager
    def _step(self, lineage: Lineage) -> Iterator[None]:
        examples = tree_leaves((lineage.recipe.args, lineage.recipe.kwargs))
        guards = lineage.assumptions.guards.recording(examples)
        with self.working(), borrowing_dynamo(), handed.compiling(self._board), guards:
            yield

    def _take(self, step: Decision, lineage: Lineage, program: Any, action: Callable[[], Any]) -> Any:
        def take() -> Any:
            try:
                with self._step(lineage):
                    return action()
            except Exception as error:
                if node := program and _named_in(program, error):
                    self._board.meet(structs.replace(step, ops=(op_name(node),), source=lines_of(node.meta)))
                self._place(lineage.recipe, error)
                raise

        return attempts.run(attempts.Attempt(lineage.recipe, lineage.recipe.args, lineage.recipe.kwargs), take)

    def _place(self, recipe: Recipe, error: Exception) -> None:
        """Looks for the op that the error comes from, if the plan asks for that."""
        if Watch.KERNELS in self._board.plan.watch:
            with swallowing("exporting a part of a module"), self.working(), borrowing_dynamo():
                if found := first_refused(recipe, error):
                    detail = "it raises if forward ends just after this, and not if forward ends just before"
                    self._board.meet(recipe.hint(found, detail))

    def _made(self, program: Any, lineage: Lineage) -> Any:
        if not lineage.is_off:
            self._switch_assertions(program, lineage.recipe)
            lineage = replace(lineage, text=_text_of(program))
            for decision in () if replaying.is_anew else lineage.assumptions.decisions():
                if not self._board.is_named_off(decision.id):
                    self._board.meet(decision)
        self._known.lineages[program] = lineage
        return program

    def _table(self, program: Any, recipe: Recipe, theirs: Any) -> Any:
        """Returns the table without the decompositions that are off. Those ops stay whole."""
        table, nodes = torch.export.default_decompositions() if theirs is None else theirs, defaultdict(list)
        for node in all_nodes(program.graph_module):
            if isinstance(node.target, torch._ops.OpOverload) and node.target in table:
                nodes[node.target].append(node)
        off = set()
        for op, uses in nodes.items():
            source = distinct(each for node in uses for each in lines_of(node.meta)[:1])[:MOST_LINES]
            decision = recipe.decision(Kind.DECOMPOSITION, str(op), "export", op, ops=(str(op),), source=source)
            off |= set() if self._board.decide(decision) else {op}
        return {op: rule for op, rule in table.items() if op not in off} if off else theirs

    def _switch_assertions(self, program: Any, recipe: Recipe) -> None:
        """Takes out the checks that are off. Those of one line and one op are one decision."""
        for node in [node for node in all_nodes(program.graph_module) if op_name(node).startswith(_ASSERTIONS)]:
            source, op = lines_of(node.meta) or recipe.source, op_name(node)
            text = next((each for each in node.args if isinstance(each, str)), op)
            line = f"line{source[0].line}" if source else "-"
            if not self._board.decide(recipe.decision(Kind.ASSERTION, text, line, op, ops=(op,), source=source)):
                node.graph.erase_node(node)
                node.graph.owning_module.recompile()


@dataclass(frozen=True)
class _Saved:
    lineage: Lineage
    step: Decision
    program: Any = None
    """The program itself, if only a token was written."""
    extra_files: dict[str, Any] | None = None


class Known:
    """What all threads know about the programs of this process."""

    def __init__(self, board: Switchboard) -> None:
        self.lineages: weakref.WeakKeyDictionary[Any, Lineage] = weakref.WeakKeyDictionary()
        self.shelf = Shelf[_Saved](board)


def _step_decision(recipe: Recipe, name: str, key: str) -> Decision:
    return recipe.decision(Kind.EXPORT_STEP, name, key, len(recipe.steps), source=recipe.step_sources[-1])


def _text_of(program: Any) -> str:
    tensors = [id(each) for each in (*program.state_dict.values(), *program.constants.values())]
    return f"{tensors}" + "".join(f"{node.target}{node.args}{node.kwargs}" for node in all_nodes(program.graph_module))


def _named_in(program: Any, error: Exception) -> Any:
    """Returns the node that torch's message shows, as it does when it runs or serializes a graph."""
    names = re.findall(r"%(\w+) : ", str(error))
    return next((node for node in all_nodes(program.graph_module) if node.name in names[:1]), None)
