"""Compares a call of an exported program with a rehearsal of the module that it was exported from."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchblame.debug_log import swallowed
from torchblame.model.checks.comparison import Check, NotCompared
from torchblame.model.source import Owner
from torchblame.target.compare.call import begin
from torchblame.target.compare.copies.trees import named_leaves
from torchblame.target.compare.ledger import Ledger
from torchblame.target.compare.original import surroundings
from torchblame.target.compare.original.copying import Before
from torchblame.target.compare.original.fence import UnrehearsableError
from torchblame.target.compare.original.rehearsal import Call, Rehearsal
from torchblame.target.compare.original.tensors import Tensors
from torchblame.target.compare.reference.ambient import Ambient, accelerators_of
from torchblame.target.compare.reference.cuda_graphs import is_capturing
from torchblame.target.compare.subject import Inputs, Subject
from torchblame.target.frontends.export.attempts import Attempt
from torchblame.target.patching import assigned


class Exports:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._subjects: dict[str, Subject] = {}

    def compared(self, attempt: Attempt, action: Callable[[], Any]) -> Any:
        """Makes the call. Only values count: export keeps neither gradients nor which outputs share memory."""
        ledger, name = self._ledger, attempt.recipe.name
        if (number := ledger.admit(name, NotCompared.CAPTURING if is_capturing() else None, whole=True)) is None:
            return action()
        call = Call(attempt.recipe.module, attempt.args, attempt.kwargs)
        obstacle, written = (attempt.obstacle, {}) if attempt.obstacle else _try_out(call)
        ledger.note(Check.EXPORT, name, number, obstacle or [])
        if obstacle:
            return action()
        given = named_leaves({"args": attempt.args, "kwargs": attempt.kwargs})
        triples = [*((label, x, x) for label, x in given if isinstance(x, torch.Tensor)), *attempt.state]
        triples = list({id(real): (label, real, used) for label, real, used in triples}.values())
        theirs, results = [real for _, real, _ in triples], list[Any]()
        unlisted = [written[key] for key in written.keys() - set(map(id, theirs))]

        def eager(copies: list[Any]) -> list[Any]:
            others = [(x, x.detach().clone()) for x in unlisted]
            rehearsal = _rehearsed(call, Tensors([*zip(theirs, copies, strict=True), *others]))
            return _values(rehearsal.result, like=results)

        subject = self._subjects.setdefault(name, Subject(name, whole_storage=False))
        subject.read_only = {place for place, each in enumerate(theirs) if id(each) not in written}
        inputs = Inputs([used.detach() for _, _, used in triples], [label for label, _, _ in triples], eager)
        comparison = begin(ledger, subject, number, inputs)
        with comparison or nullcontext():
            result = action()
        if comparison and not ledger.fault:
            results += _values(result)
            comparison.finish(results[:])
            self._await_backward(result, name, number)
        return result

    def _await_backward(self, result: Any, name: str, number: int) -> None:
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.grad_fn:
                each.register_hook(lambda _: self._ledger.note(Check.GRADIENTS, name, number, NotCompared.EXPORTED))
                return


def _try_out(call: Call) -> tuple[NotCompared | None, dict[int, Any]]:
    """Returns why the original cannot be rehearsed, or else the tensors that it writes to, by their ids."""
    tensors = Tensors()
    while not surroundings.obstacle():
        try:
            with Ambient.now(accelerators_of([])).again():
                rehearsal = _rehearsed(call, tensors)
        except UnrehearsableError:
            swallowed("rehearsing the original of an exported program")
            if not tensors.needs_more_copies:
                break
            tensors = tensors.anew()
            continue
        if Owner.USER in rehearsal.fence.asked_if_compiling:
            break
        return None, {id(each): each for each, is_written in tensors.used() if is_written}
    return NotCompared.UNREHEARSABLE, {}


def _rehearsed(call: Call, tensors: Tensors) -> Rehearsal:
    # Attention's fast path, which export never takes, gives zeros for padding.
    with assigned(torch.backends.mha, _is_fastpath_enabled=False):
        return Rehearsal(call, Before(), tensors, keeps_activations=False).run()


def _values(result: Any, like: list[Any] | None = None) -> list[Any]:
    """Returns the leaves as tensors of their own. A package gives a tensor where the module gives a number."""
    leaves = tree_leaves(result)
    for place, (leaf, other) in enumerate(zip(leaves, like or (), strict=False)):
        if isinstance(other, torch.Tensor) and isinstance(leaf, (bool, int, float)):
            leaves[place] = other.new_tensor(leaf)
    leaves = ["a fake tensor" if isinstance(each, torch._subclasses.FakeTensor) else each for each in leaves]
    return [each.detach().clone() if isinstance(each, torch.Tensor) else each for each in leaves]
