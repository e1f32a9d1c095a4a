"""What a search on a few ops finds counts only if it holds for the whole call."""

import pytest
from fake_compiler import CAPTURE, ComparingCompiler, decisions
from msgspec.structs import replace

from torchblame.model.checks.kernels import KernelError
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Watch
from torchblame.model.programs.program import Step

STEPS = tuple(Step(f"s{i}", "op", "None") for i in range(100))
LOWERINGS = [
    replace(d, id=f"lowering:g/s{i}/op", name=f"op{i % 10}") for i, d in enumerate(decisions(Kind.LOWERING, 100))
]


def ids(*numbers):
    return {LOWERINGS[number].id for number in numbers}


class Deep(ComparingCompiler):
    def __init__(self, whole, window, wrong_kernels):
        def wrong(on, request):
            return (window if request.variant == "window" else whole)(on)

        super().__init__(wrong, known=LOWERINGS)
        self.kernels = tuple(KernelError("k", (), (), 1.0, True, lowerings=tuple(ids(n))) for n in wrong_kernels)

    def name_of(self, variant):
        return "window" if "compiled_part" in variant.script else "replay"

    def _outcome(self, request):
        outcome = super()._outcome(request)
        capture = outcome.capture and replace(CAPTURE, program=replace(CAPTURE.program, steps=STEPS))
        return replace(outcome, capture=capture, kernels=self.kernels * (Watch.KERNELS in request.plan.watch))


def any_of(*numbers):
    return lambda on: bool(ids(*numbers) & on)


def test_the_whole_call_is_compiled_three_times_and_the_culprit_has_its_like():
    compiler = Deep(any_of(13, 53, 93), any_of(13), [13, 53, 93])
    (culprit,) = compiler.diagnose().culprits
    assert (culprit.id, culprit.alike) == (LOWERINGS[13].id, 2)
    assert sum(request.variant == "replay" and request.plan.rung == "full" for request in compiler.outcomes) == 3


@pytest.mark.parametrize(
    "window", [any_of(13), any_of(73), any_of()], ids=["another bug", "a bystander's like", "none"]
)
def test_what_only_the_window_shows_is_not_blamed(window):
    (culprit,) = Deep(any_of(77), window, [13]).diagnose().culprits
    assert culprit.id == LOWERINGS[77].id


def test_workers_that_would_be_idle_put_no_more_questions_to_the_whole_call():
    compiler = Deep(any_of(13), any_of(13), [13])
    compiler.width = 2
    compiler.diagnose()
    assert sum(request.variant == "replay" for request in compiler.outcomes) == 3


def test_a_script_that_passes_by_luck_does_not_vouch_for_the_window():
    class Lucky(Deep):
        def _outcome(self, request):
            outcome = super()._outcome(request)
            return replace(outcome, failure=None) if request.plan.off and not request.variant else outcome

    assert LOWERINGS[77].id in Lucky(any_of(13, 77), any_of(13), [13]).diagnose().proof.passing.off
