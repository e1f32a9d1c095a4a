"""The form or the launch configuration of a kernel is named when it decides the failure, and only then."""

import pytest
from fake_compiler import CRASH, TYPICAL, FakeCompiler, decisions, needs
from msgspec.structs import replace

from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.diagnosis import Role

SIZES = ("64", "128", "256", "512", "1024")
FORMS = [
    *decisions(Kind.REDUCTION, 3, "persistent reduction"),
    *decisions(Kind.TILING, 2, "tiling"),
    *decisions(Kind.INDEXING, 5, "32-bit indexing"),
]


def launch(size, kernel="a"):
    return f"launch_config:{kernel}/{size}"


class Tuning(FakeCompiler):
    """Two kernels, each of which takes the first of its block sizes that is not off."""

    def _outcome(self, request):
        chosen = [
            next((id for size in SIZES if (id := launch(size, kernel)) not in request.plan.off), launch(SIZES[-1]))
            for kernel in "ab"
        ]
        tuned = [Decision(Kind.LAUNCH_CONFIG, id, id.partition("/")[2], choices=SIZES) for id in chosen]
        self.known = [*TYPICAL, *decisions(Kind.INPLACE, 2), *FORMS, *tuned]
        outcome = super()._outcome(request)
        return replace(outcome, refused=(*outcome.refused, *(id for id in request.plan.off if "launch" in id)))


def roles(diagnosis):
    return [(culprit.id, culprit.role is Role.CAUSE) for culprit in diagnosis.culprits]


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("form", ["reduction:1", "tiling:0", "indexing:4", launch(64, "b")])
@pytest.mark.parametrize("earlier", ["lowering:7", "fusion:2"])
def test_the_form_is_the_culprit_and_needs_what_made_its_kernel(form, earlier, width):
    assert roles(Tuning(needs(f"{earlier} {form}"), width=width).diagnose()) == [(form, True), (earlier, False)]


def test_a_lowering_that_is_wrong_in_every_form_stays_the_culprit_at_the_price_of_a_few_probes():
    tuning, plain = Tuning(needs("lowering:7")), FakeCompiler(needs("lowering:7"))
    assert roles(tuning.diagnose()) == roles(plain.diagnose()) == [("lowering:7", True)]
    assert tuning.count <= plain.count + 8


def test_it_says_which_configurations_are_right_and_the_cure_leaves_only_those():
    compiler = Tuning(needs(*(f"lowering:7 {launch(size)}" for size in (64, 512))))
    diagnosis = compiler.diagnose()
    assert diagnosis.culprits[0].detail == "right with (128) or (256) or (1024); wrong too with (512)"
    assert set(diagnosis.proof.passing.off) == {launch(64), launch(512)}


def test_a_form_that_a_rare_block_size_hides_comes_before_the_block_size():
    wrong = needs(*(f"lowering:7 tiling:1 {launch(size)}" for size in SIZES if size != "128"))
    assert roles(Tuning(wrong).diagnose()) == [("tiling:1", True), (launch(64), False), ("lowering:7", False)]


def test_a_write_in_place_stays_the_culprit_though_one_block_hides_it():
    assert roles(Tuning(needs(f"inplace:1 {launch(64)}")).diagnose()) == [("inplace:1", True), (launch(64), False)]


def test_a_form_that_cures_only_the_smallest_failing_run_gives_way():
    diagnosis = Tuning(needs("lowering:7 tiling:0", "lowering:7 lowering:9")).diagnose()
    assert roles(diagnosis) == [("lowering:7", True)]


def test_a_configuration_that_crashes_while_the_others_are_tried_is_found():
    def bug(on, request):
        return launch(256) not in request.plan.off and any("launch" in id for id in on) and CRASH

    diagnosis = Tuning(bug).diagnose()
    assert roles(diagnosis) == [(launch(256), True)]
