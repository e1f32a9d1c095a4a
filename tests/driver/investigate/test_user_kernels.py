"""A Triton kernel of the user's is blamed when a switch of its own cures the failure, and only then."""

from fake_compiler import TYPICAL, FakeCompiler, decisions, needs
from msgspec.structs import replace

from torchblame.model.checks.mismatch import Aspect, Lie, Mismatch, Seen
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Watch
from torchblame.model.decisions.remedies import declared_write
from torchblame.model.source import Source

LAUNCH, DEFINITION = Source("train.py", 40), Source("train.py", 7)
MISSED = Mismatch(
    op="tally",
    custom=True,
    lies=(Lie(Aspect.UNDECLARED_MUTATION, "argument total", "read-only", "written to"),),
    inputs="",
    source=(LAUNCH,),
    backward=False,
    seen=Seen.EAGER,
    fake_kernel=None,
    definition=DEFINITION,
    advice="",
    kernel_writes=("scratch", "total"),
)
WITH_KERNELS = [*TYPICAL, *decisions(Kind.TRITON_KERNEL, 3)]


class Overlooking(FakeCompiler):
    """The cross-check finds two writes that the compiler misses."""

    def _outcome(self, request):
        outcome = super()._outcome(request)
        declared = [id for id in request.plan.off if "read-only" in id]
        found = (MISSED,) if Watch.FAKES in request.plan.watch else ()
        return replace(outcome, mismatches=found, refused=(*outcome.refused, *declared))


def test_the_missed_write_is_blamed_and_not_the_pass_that_trusts_it():
    total = declared_write("tally", "total")
    diagnosis = Overlooking(lambda on, request: "pass:3" in on and total not in request.plan.off).diagnose()
    (culprit,) = diagnosis.culprits
    assert (culprit.id, culprit.source) == (total, (LAUNCH, DEFINITION))
    assert (diagnosis.mismatches, diagnosis.leads) == ((MISSED,), ())


def test_a_missed_write_that_does_no_harm_stays_a_lead():
    diagnosis = Overlooking(needs("pass:3")).diagnose()
    assert ([culprit.id for culprit in diagnosis.culprits], diagnosis.leads) == (["pass:3"], (MISSED,))


def test_what_is_done_to_the_kernel_comes_before_the_lowering_that_feeds_it():
    diagnosis = FakeCompiler(needs("lowering:7 triton_kernel:1"), WITH_KERNELS).diagnose()
    assert diagnosis.culprits[0].id == "triton_kernel:1"


def test_innocent_kernels_cost_one_probe():
    with_kernels, plain = FakeCompiler(needs("lowering:7"), WITH_KERNELS), FakeCompiler(needs("lowering:7"))
    assert with_kernels.diagnose().culprits == plain.diagnose().culprits
    assert with_kernels.count == plain.count + 1
