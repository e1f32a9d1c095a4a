"""One bug is told as one, and several as several."""

from pathlib import Path

import pytest
from fake_compiler import CRASH, TYPICAL, FakeCompiler, decisions, needs
from msgspec.structs import replace

from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.verdicts import fault
from torchblame.driver.report.text import diagnosis_text
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import Plan
from torchblame.model.diagnosis import Role
from torchblame.model.protocol.outcome import Outcome

KNOWN = [*TYPICAL, *decisions(Kind.INPLACE, 4), *decisions(Kind.BUFFER_REUSE, 6), *decisions(Kind.FALLBACK, 5)]
READERS = [f"lowering:{number}" for number in range(3, 40, 4)]
PADDING = "setting:inductor.comprehensive_padding=False"


def in_role(diagnosis, role):
    return [culprit.id for culprit in diagnosis.culprits if culprit.role is role]


def in_any_reader(shared):
    return needs(*(f"{shared} {reader}" for reader in READERS))


class Making(FakeCompiler):
    """The decisions in `made` arise only while `maker` is on."""

    def __init__(self, bug, maker, made):
        super().__init__(bug, KNOWN)
        self.maker, self.made = maker, made

    def _outcome(self, request):
        self.known = KNOWN
        if self.maker not in {decision.id for decision in super()._outcome(request).decisions}:
            self.known = [decision for decision in KNOWN if decision.id not in self.made]
        return super()._outcome(request)


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize(
    "shared", ["fallback:2", "pass:7", "pattern:1", "decomposition:11", "cse:0", "higher_order_op:0", PADDING]
)
def test_what_ten_readers_share_is_the_one_cause(shared, width):
    known = [*KNOWN, *decisions(Kind.CSE, 1), *decisions(Kind.HIGHER_ORDER_OP, 1)]
    diagnosis = FakeCompiler(in_any_reader(shared), known, width).diagnose()
    assert (in_role(diagnosis, Role.CAUSE), diagnosis.proof.passing.off) == ([shared], (shared,))
    assert {culprit.fault for culprit in diagnosis.culprits} == {1}
    assert set() < set(in_role(diagnosis, Role.SYMPTOM)) <= set(READERS)
    assert "shows in  lowering of" in diagnosis_text(diagnosis, Path.cwd()).plain
    assert diagnosis.probes <= 60 * (1 if width == 1 else 2)


def test_a_fallback_is_blamed_even_if_it_has_one_reader():
    diagnosis = FakeCompiler(needs("fallback:2 lowering:9"), KNOWN).diagnose()
    assert (in_role(diagnosis, Role.CAUSE), in_role(diagnosis, Role.SYMPTOM)) == (["fallback:2"], ["lowering:9"])


@pytest.mark.parametrize("kinds", [(), (Kind.FALLBACK,)])
def test_a_fallback_is_blamed_if_no_kernel_reads_it(kinds):
    diagnosis = FakeCompiler(needs("fallback:2"), KNOWN).diagnose(kinds=frozenset(kinds))
    assert in_role(diagnosis, Role.CAUSE) == ["fallback:2"]


def test_innocent_fallbacks_and_reuses_cost_a_bad_lowering_one_probe():
    plain, beside = (FakeCompiler(needs("lowering:9"), known).diagnose() for known in (TYPICAL, KNOWN))
    assert [culprit.id for culprit in beside.culprits] == ["lowering:9"]
    assert beside.probes <= plain.probes + 1


def test_reuse_is_more_specific_than_the_kernel_that_overwrites_the_buffer():
    diagnosis = FakeCompiler(needs("buffer_reuse:3 inplace:1 lowering:9"), KNOWN).diagnose()
    assert [culprit.id for culprit in diagnosis.culprits] == ["buffer_reuse:3"]


def test_a_pattern_that_makes_all_the_failing_nodes_is_the_cause():
    diagnosis = Making(needs(*READERS), "pattern:1", READERS).diagnose()
    assert in_role(diagnosis, Role.CAUSE) == ["pattern:1"]
    assert "comes from it" in diagnosis.proof.statement


def test_lowerings_that_fail_in_different_ways_stay_apart_although_one_pattern_makes_both():
    compiler = Making(lambda on, _: CRASH if "lowering:3" in on else "lowering:7" in on, "pattern:1", READERS)
    diagnosis = compiler.diagnose()
    assert (diagnosis.summary, in_role(diagnosis, Role.CAUSE)) == (
        "2 separate causes, the first in Inductor",
        READERS[:2],
    )


@pytest.mark.parametrize("blunt", ["pass:7", "setting:inductor.max_fusion_size=1"])
def test_a_switch_that_only_takes_the_culprits_away_is_not_their_cause(blunt):
    fusions = ["fusion:2", "fusion:5"]
    assert in_role(Making(needs(*fusions), blunt, fusions).diagnose(), Role.CAUSE) == fusions


def test_two_causes_that_need_two_switches_share_nothing():
    diagnosis = FakeCompiler(needs("lowering:3 pass:1", "lowering:7 pass:2"), KNOWN).diagnose()
    assert in_role(diagnosis, Role.CAUSE) == READERS[:2]
    assert diagnosis.summary == "failed check, in Inductor, from any of 2 decisions for which no shared cause was found"


@pytest.mark.parametrize(("op", "faults"), [("lowering:30", 1), ("", 2)])
def test_loops_are_one_cause_only_if_the_op_that_they_share_is_needed(op, faults):
    loops = ["vectorization:1", "vectorization:4"]
    known = [replace(each, ops=(*each.ops, "op30")) if each.id in loops else each for each in KNOWN]
    diagnosis = FakeCompiler(needs(*(f"{loop} {op}" for loop in loops)), known).diagnose()
    assert (len(diagnosis.culprits), diagnosis.proof.passing.off) == (faults, tuple(loops))
    assert ("op30" in diagnosis.culprits[0].detail) == (faults == 1)


def test_causes_in_dynamo_that_fail_alike_are_not_called_separate():
    run = FailingRun(Plan(), Outcome(CRASH))
    found = decisions(Kind.STATEMENT, 1)[0], decisions(Kind.FUNCTION, 2)[1]
    summary = fault([Cause((each,), Stage.DYNAMO, run, ()) for each in found], Plan()).summary
    assert summary == "crash, in Dynamo, from any of 2 decisions for which no shared cause was found"
