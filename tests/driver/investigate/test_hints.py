"""The first wrong kernel orders the probes, and convicts nothing."""

import pytest
from fake_compiler import ComparingCompiler, needs
from msgspec.structs import replace

from torchblame.model.checks.kernels import KernelError
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Watch
from torchblame.model.source import Source

KERNEL = KernelError("k", ("op2",), (Source("train.py", 3),), 1.0, True, lowerings=("lowering:2", "lowering:3"))


class Hinting(ComparingCompiler):
    def _outcome(self, request):
        return replace(super()._outcome(request), kernels=(KERNEL,) * (Watch.KERNELS in request.plan.watch))

    def blamed(self):
        return [culprit.id for culprit in self.diagnose().culprits]


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("guilty", ["lowering:3", "vectorization:2 lowering:2"])
def test_a_right_hint_spares_lowering_the_other_ops(guilty, width):
    compiler = Hinting(needs(guilty), width=width)
    assert compiler.blamed() == guilty.split()[:1]
    assert all(Kind.LOWERING in request.plan.closed for request in compiler.outcomes if request.plan.closed)


@pytest.mark.parametrize("guilty", ["lowering:30", "vectorization:4", "fusion:1 vectorization:2", "pass:2"])
def test_a_wrong_hint_changes_nothing(guilty):
    assert Hinting(needs(guilty)).blamed() == guilty.split()[:1]


def test_a_loop_that_fails_only_among_unlowered_ops_is_not_blamed():
    def wrong(on, request):
        return "fusion:1" in on or ("vectorization:5" in on and Kind.LOWERING in request.plan.closed)

    assert Hinting(wrong).blamed() == ["fusion:1"]
