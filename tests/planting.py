"""Shared by the tests that plant a fault and then switch it off."""

import inspect

import torch

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Plan

aten = torch.ops.aten
EVERYTHING = Plan()
NO_KERNELS = Plan().only([Kind.LOWERING])


def named(outcome, kind, text=""):
    """The one decision of this kind whose name holds the text."""
    (found,) = [decision for decision in outcome.of(kind) if text in decision.name]
    return found


def agrees(function, *inputs, **options):
    """A check for `under`: whether the compiled function gives eager's result."""

    def check():
        expected = function(*(x.clone() for x in inputs))
        return torch.allclose(torch.compile(function, **options)(*(x.clone() for x in inputs)), expected, atol=1e-5)

    return check


def gradients_agree(function, x, **options):
    def gradient(run):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(run(leaf).sum(), leaf)[0]

    return lambda: torch.allclose(gradient(torch.compile(function, **options)), gradient(function), atol=1e-5)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)
