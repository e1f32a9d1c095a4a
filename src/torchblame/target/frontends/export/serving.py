"""A call of an exported module or of a package, as the plan wants it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from torchblame.debug_log import swallowing
from torchblame.model.checks.comparison import NotCompared
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.front_ends import ORIGINAL_RAISES
from torchblame.model.protocol.events import Doubt, Note
from torchblame.target.compare.reference.graphs import is_dry_run
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.frontends.export import attempts, divergence
from torchblame.target.frontends.export.programs import Lineage
from torchblame.target.frontends.export.recipes import (
    autocast_now,
    follow,
    hooks_of,
    outline_of,
    plain_attributes,
    replaying,
)
from torchblame.target.frontends.export.state import copies_of, marks_of, tensors_of, written_by
from torchblame.target.frontends.handed import layout_of

Call = Callable[..., Any]


class Served:
    def __init__(self, board: Switchboard, lineage: Lineage, program: Any, module: Any, *, is_package: bool) -> None:
        """`module` is the program's. For a package it is only there to be looked into."""
        self._board, self._lineage, self._module, self._is_package = board, lineage, module, is_package
        self._is_anew, self._calls = replaying.is_anew, 0
        self._anew: dict[object, Call] = {}
        self._has_diverged = False
        self._attributes: dict[tuple[Any, str], object] = {}
        self.loader: Any = None
        self.has_other_constants = False
        self.written_state, self._written_inputs = (set(), set()) if lineage.is_off else written_by(program)
        self._own = copies_of(lineage.stored) if is_package or lineage.is_off else tensors_of(module)
        self._makeup = self._makeup_now()
        self._marks = marks_of(self._own) if Watch.EAGER in board.plan.watch else {}

    def __call__(self, run: Call, /, *args: Any, **kwargs: Any) -> Any:
        recipe = self._lineage.recipe
        if self._lineage.is_off:
            run = self._original
        if self._is_anew or _is_being_traced():
            return run(*args, **kwargs)
        self._calls += 1
        action: Callable[[], Any] = functools.partial(run, *args, **kwargs)
        broken, leaves = False, tree_leaves((args, kwargs))
        if not self._lineage.is_off:
            with swallowing("holding a call against what export assumed"):
                leaves = self._lineage.assumptions.leaves(args, kwargs) or leaves
                action, broken = self._as_planned(run, args, kwargs)
        attempt = attempts.Attempt(recipe, args, kwargs, is_call=True, breaks_assumptions=broken)
        return attempts.run(self._to_compare(attempt, leaves) if self._is_compared else attempt, action)

    def _original(self, /, *args: Any, **kwargs: Any) -> Any:
        module, stored = self._lineage.recipe.module, self._lineage.stored
        before = marks_of(dict(module.named_buffers()))
        try:
            with self._own_attributes(module):
                return (
                    torch.func.functional_call(module, self._own, args, kwargs) if stored else module(*args, **kwargs)
                )
        except Exception:
            self._board.emit(Note(ORIGINAL_RAISES))
            raise
        finally:
            if self._attributes or before != marks_of(dict(module.named_buffers())):
                name = self._lineage.recipe.name
                reason = f"{name} changes its own state, and may also be what the script compares with"
                self._board.emit(Doubt(reason, "Export a `copy.deepcopy` of the module, and compare with the module."))

    @contextmanager
    def _own_attributes(self, module: Any) -> Iterator[None]:
        """Keeps what these calls do to plain attributes, such as a counter, from the script's own calls of it."""
        theirs = plain_attributes(module)
        for (owner, name), value in self._attributes.items():
            vars(owner)[name] = value
        try:
            yield
        finally:
            for (owner, name), value in plain_attributes(module).items():
                if (owner, name) in self._attributes or repr(theirs.get((owner, name), value)) != repr(value):
                    self._attributes[owner, name] = value
                    vars(owner)[name] = theirs.get((owner, name), value)

    def _makeup_now(self) -> object:
        """Returns what tells whether the script has given the program's module other tensors, or hooks."""
        if self._is_package or self._lineage.is_off:
            return None
        return [*map(id, tensors_of(self._module).values())], [hooks_of(each) for each in self._module.modules()]

    @property
    def _is_compared(self) -> bool:
        return Watch.EAGER in self._board.plan.watch

    def _as_planned(self, run: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Callable[[], Any], bool]:
        """Returns how to make the call, and whether it breaks an assumption."""
        board, recipe, assumptions = self._board, self._lineage.recipe, self._lineage.assumptions
        leaves = assumptions.leaves(args, kwargs)
        broken = assumptions.broken_by(leaves)
        layouts = dict(assumptions.laid_out_otherwise(leaves)) if leaves and not broken else {}
        if leaves and Watch.KERNELS in board.plan.watch and board.plan.rung is Rung.DYNAMO:
            return functools.partial(self._looking_for_divergence, leaves, args, kwargs), False
        kept = [each for each in (*broken, *layouts.values()) if board.leaves_on(each)]
        for decision in kept:
            board.meet(decision)
        if broken and not kept:
            return functools.partial(self._exported_anew, args, kwargs), True
        baked = recipe.decision(Kind.BAKED_STATE, "the Python state of the module", advice=(_EXPORT_AGAIN,))
        if recipe.given is None and not board.decide(baked):
            return lambda: follow(recipe, is_anew=True)(*args, **kwargs), bool(broken)
        copied = {place: leaves[place] for place in layouts if leaves and layouts[place] not in kept}
        return functools.partial(self._with_copies, run, copied, args, kwargs), bool(broken or layouts)

    def _exported_anew(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recipe = self._lineage.recipe
        if (layout := (layout_of(tree_leaves((args, kwargs))), *kwargs)) not in self._anew:
            options = recipe.options | {"dynamic_shapes": None}
            self._anew[layout] = follow(replace(recipe, args=args, kwargs=kwargs, options=options), is_anew=True)
        return self._anew[layout](*args, **kwargs)

    def _with_copies(self, run: Call, copied: dict[int, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not copied:
            return run(*args, **kwargs)
        copies = {id(x): self._lineage.assumptions.as_the_example(place, x) for place, x in copied.items()}
        args, kwargs = tree_map(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
        result = run(*args, **kwargs)
        for place in copied.keys() & self._written_inputs:
            copied[place].copy_(copies[id(copied[place])])
        return result

    def _looking_for_divergence(self, leaves: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recipe = self._lineage.recipe
        if self._has_diverged:
            return self._original(*args, **kwargs)
        with self._own_attributes(original := recipe.module):
            result, found = divergence.first(self._module, original, leaves, lambda: original(*args, **kwargs))
        if found:
            self._has_diverged = True
            self._board.meet(recipe.hint(found, "this is the first that differs from the original"))
        return result

    def _to_compare(self, attempt: attempts.Attempt, leaves: list[Any]) -> attempts.Attempt:
        """Adds which values the original is to be run on, or why it is no reference any longer."""
        lineage, theirs = self._lineage, tensors_of(self._lineage.recipe.module)
        marks, own_marks, state, obstacle = marks_of(theirs), marks_of(self._own), [], None
        for name, tensor in theirs.items():
            own = self._own.get(name)
            is_updated = own is not None and (name in self.written_state or own_marks[name] != self._marks[name])
            if own is tensor or is_updated or lineage.is_off:
                state.append((name, tensor, tensor if own is None else own))
            elif marks[name] != lineage.marks.get(name):
                obstacle = NotCompared.ORIGINAL_CHANGED
            elif name not in self.written_state:
                state.append((name, tensor, tensor))
        is_edited = self.has_other_constants or self._makeup_now() != self._makeup
        if is_edited or outline_of(lineage.recipe.module) != lineage.recipe.outline:
            obstacle = NotCompared.ORIGINAL_CHANGED
        elif autocast_now() != lineage.recipe.autocast:
            obstacle = NotCompared.OTHER_AUTOCAST
        elif self._is_package and self.written_state and self._calls > 1:
            obstacle = NotCompared.HIDDEN_STATE
        written = [leaves[place] for place in self._written_inputs if place < len(leaves)]
        written += [self._own[name] for name in self.written_state & self._own.keys()]
        return replace(
            attempt,
            state=state,
            obstacle=obstacle,
            loader=None if self.written_state else self.loader,
            written=[(each, each.detach().clone()) for each in written if isinstance(each, torch.Tensor)],
        )


_EXPORT_AGAIN = "Pass what changes as a tensor or keep it in a buffer, or export again after each change."


def _is_being_traced() -> bool:
    """Whether the call is a part of a larger program, which is being compiled or exported."""
    is_compiled = bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())
    return is_compiled or torch.compiler.is_compiling() or torch.jit.is_tracing() or is_dry_run()
