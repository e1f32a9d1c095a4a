"""The whole investigation, against compilers that are formulas."""

import random

import pytest
from fake_compiler import CRASH, TYPICAL, WRONG, ComparingCompiler, FakeCompiler, decisions, needs
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import Caches, Rung, Watch
from torchblame.model.decisions.settings import SETTINGS, Setting
from torchblame.model.diagnosis import Role, Verdict
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.source import Source

PRECISION = "setting:inductor.emulate_precision_casts=True"
RANDOM = "setting:inductor.fallback_random=True"
PADDING = "setting:inductor.comprehensive_padding=False"


def blamed(diagnosis, role=Role.CAUSE):
    return {culprit.id for culprit in diagnosis.culprits if culprit.role is role}


def at_inductor(bug):
    return lambda on, request: request.plan.rung is Rung.FULL and bug(on, request)


@pytest.mark.parametrize("width", [1, 2, 8])
@pytest.mark.parametrize(
    ("culprit", "stage"),
    [
        ("lowering:17", Stage.INDUCTOR),
        ("pass:3", Stage.INDUCTOR),
        ("pattern:2", Stage.INDUCTOR),
        ("fusion:7", Stage.INDUCTOR),
        ("vectorization:0", Stage.INDUCTOR),
        ("decomposition:9", Stage.DECOMPOSITION),
        ("partitioner:0", Stage.AOT_AUTOGRAD),
    ],
)
def test_finds_one_decision_of_each_kind(culprit, stage, width):
    diagnosis = FakeCompiler(needs(culprit), width=width).diagnose()
    assert (diagnosis.verdict, diagnosis.stage, blamed(diagnosis)) == (Verdict.FAULT, stage, {culprit})
    assert diagnosis.proof.passing.off == (culprit,)
    assert culprit in diagnosis.proof.failing.on


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("index", random.Random(1).sample(range(10_000), 3))
def test_one_culprit_among_ten_thousand_takes_at_most_35_probes_in_all(index, width):
    known = [d for d in TYPICAL if d.kind is not Kind.LOWERING] + decisions(Kind.LOWERING, 10_000)
    diagnosis = FakeCompiler(needs(f"lowering:{index}"), known, width).diagnose()
    assert blamed(diagnosis) == {f"lowering:{index}"}
    assert diagnosis.probes <= 35


SEARCHED = [d.id for d in TYPICAL if d.kind in (Kind.DECOMPOSITION, Kind.PASS, Kind.LOWERING, Kind.FUSION)]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.frozensets(st.sampled_from(SEARCHED), min_size=1, max_size=3), min_size=1, max_size=3))
def test_for_any_formula_only_the_guilty_are_blamed_and_the_cure_cures(terms):
    diagnosis = FakeCompiler(needs(*map(" ".join, terms)), width=2).diagnose()
    assert diagnosis.verdict is Verdict.FAULT
    assert {culprit.id for culprit in diagnosis.culprits} <= set().union(*terms)
    assert all(not term.isdisjoint(diagnosis.proof.passing.off) for term in terms)


def test_decisions_that_fail_together_are_one_fault():
    diagnosis = FakeCompiler(needs("pass:2 pass:9")).diagnose()
    assert {(c.id, c.fault) for c in diagnosis.culprits} == {("pass:2", 1), ("pass:9", 1)}


def test_independent_faults_in_different_stages_are_numbered_apart():
    diagnosis = FakeCompiler(needs("lowering:5", "decomposition:3")).diagnose()
    assert [(c.id, c.fault) for c in diagnosis.culprits] == [("decomposition:3", 1), ("lowering:5", 2)]


def test_a_second_fault_may_have_another_symptom():
    diagnosis = FakeCompiler(lambda on, _: CRASH if "lowering:30" in on else "pass:1" in on).diagnose()
    assert blamed(diagnosis) == {"lowering:30", "pass:1"}


def test_of_many_cures_the_most_specific_is_reported():
    diagnosis = FakeCompiler(needs("lowering:4 vectorization:1 fusion:2")).diagnose()
    assert blamed(diagnosis) == {"fusion:2"}


def test_a_pass_that_sets_the_stage_is_a_condition():
    diagnosis = FakeCompiler(needs("lowering:4 pass:6")).diagnose()
    assert (blamed(diagnosis), blamed(diagnosis, Role.CONDITION)) == ({"lowering:4"}, {"pass:6"})


def test_ten_times_the_layers_cost_at_most_five_more_probes():
    def diagnose(layers):
        lowerings = [replace(d, name=f"op{i % 20}") for i, d in enumerate(decisions(Kind.LOWERING, 20 * layers))]
        known = [d for d in TYPICAL if d.kind is not Kind.LOWERING] + lowerings
        return FakeCompiler(needs(*(d.id for d in lowerings if d.name == "op7")), known).diagnose()

    small, large = diagnose(6), diagnose(60)
    assert [(c.name, c.alike) for c in large.culprits] == [("op7", 59)]
    assert large.probes <= small.probes + 5


def test_a_failure_that_only_our_switches_bring_about_is_not_reported():
    def bug(on, request):
        return "pass:4" in on or ("lowering:2" in on and Kind.FUSION in request.plan.closed)

    assert blamed(FakeCompiler(bug).diagnose()) == {"pass:4"}


def test_a_lower_rung_that_fails_for_its_own_reasons_does_not_mislead():
    diagnosis = FakeCompiler(lambda on, r: r.plan.rung is Rung.AOT_AUTOGRAD or "lowering:8" in on, width=2).diagnose()
    assert blamed(diagnosis) == {"lowering:8"}


@pytest.mark.parametrize("causes", [[PRECISION], [RANDOM], [PRECISION, RANDOM]])
def test_rounding_and_random_streams_are_expected(causes):
    diagnosis = FakeCompiler(at_inductor(needs(*causes))).diagnose()
    assert (diagnosis.verdict, blamed(diagnosis)) == (Verdict.EXPECTED_DIFFERENCE, set(causes))


def test_a_crash_is_a_fault_even_if_precision_casts_cure_it():
    diagnosis = FakeCompiler(at_inductor(lambda on, _: PRECISION in on and CRASH)).diagnose()
    assert (diagnosis.verdict, blamed(diagnosis)) == (Verdict.FAULT, {PRECISION})


def test_a_setting_gets_the_lines_of_the_ops_that_it_needs():
    diagnosis = FakeCompiler(at_inductor(needs(f"{PADDING} op:11 op:12"))).diagnose()
    assert blamed(diagnosis) == {PADDING}
    assert [source.line for source in diagnosis.culprits[0].source] == [13, 12]


def test_settings_are_tested_in_groups():
    compiler = FakeCompiler(at_inductor(needs(PADDING)))
    assert blamed(compiler.diagnose(kinds=frozenset({Kind.SETTING}))) == {PADDING}
    assert compiler.count < len(SETTINGS) / 2


def test_a_setting_of_the_users_is_tried_and_listed():
    extra = Setting("inductor.unheard_of", 3)
    compiler = FakeCompiler(needs(f"lowering:1 {extra.id}"), [*TYPICAL, extra.decision()])
    diagnosis = compiler.diagnose(extra_settings=(extra,))
    assert blamed(diagnosis, Role.CONDITION) == {extra.id}
    assert [cure.description for cure in diagnosis.cures] == ["torch._inductor.config.unheard_of = 3"]


def test_an_op_is_blamed_when_nothing_finer_is():
    diagnosis = FakeCompiler(at_inductor(needs("op:4 op:5 op:6"))).diagnose()
    assert (blamed(diagnosis), diagnosis.culprits[0].ops) == ({"op:6"}, ("op6", "op4", "op5"))


@pytest.mark.parametrize(
    ("bug", "cause", "conditions"), [("shape:1 guards:0", "guards:0", {"shape:1"}), ("shape:1", "shape:1", set())]
)
def test_a_symbolic_size_is_not_blamed_for_letting_a_stale_graph_be_reused(bug, cause, conditions):
    diagnosis = FakeCompiler(needs(bug), [*TYPICAL, *decisions(Kind.SHAPE, 3), *decisions(Kind.GUARDS, 2)]).diagnose()
    assert (blamed(diagnosis), blamed(diagnosis, Role.CONDITION)) == ({cause}, conditions)


def test_a_lowering_whose_kernel_was_not_seen_to_be_wrong_comes_with_the_setting_that_it_needs():
    reuse = "setting:inductor.allow_buffer_reuse=False"
    diagnosis = ComparingCompiler(needs(), needs(f"lowering:3 {reuse}")).diagnose(culprit_only=True)
    assert (blamed(diagnosis), blamed(diagnosis, Role.CONDITION)) == ({"lowering:3"}, {reuse})


def test_a_cache_that_fails_from_empty():
    diagnosis = FakeCompiler(needs("cache:0 cache:1 op:3")).diagnose()
    assert (blamed(diagnosis), diagnosis.culprits[0].source[0].line) == ({"cache:0"}, 4)


def test_a_fault_of_a_cache_with_another_behind_it_is_not_blamed_on_its_trigger():
    error = replace(WRONG, what="KeyError")
    diagnosis = FakeCompiler(lambda on, r: error if {"cache:0", "op:3"} <= on else "lowering:5" in on).diagnose()
    assert (diagnosis.verdict, diagnosis.culprits) == (Verdict.INCONCLUSIVE, ())


def test_a_cache_is_not_blamed_if_the_script_only_ends_in_another_way_without_it():
    def bug(on, request):
        if "vectorization:2" not in on:
            return False
        return WRONG if request.plan.caches is Caches.OFF else "cache:0" in on and CRASH

    assert blamed(FakeCompiler(bug).diagnose()) == {"vectorization:2"}


@pytest.mark.parametrize(
    "shifted", [lambda plan: plan.caches is not Caches.OFF, lambda plan: Watch.EAGER in plan.watch]
)
def test_a_switch_that_only_hides_a_crash_in_one_layout_of_memory_is_not_blamed(shifted):
    def bug(on, request):
        return "lowering:3" in on and ("fusion:1" in on or shifted(request.plan)) and CRASH

    diagnosis = FakeCompiler(bug).diagnose()
    assert (diagnosis.verdict, diagnosis.culprits) == (Verdict.INCONCLUSIVE, ())
    assert any("--only lowering" in advice for advice in diagnosis.advice)
    assert blamed(FakeCompiler(bug).diagnose(kinds=frozenset([Kind.LOWERING]))) == {"lowering:3"}


@pytest.mark.parametrize(("failure", "warns"), [(CRASH, True), (WRONG, False)])
def test_a_cache_that_is_blamed_for_a_crash_comes_with_a_warning(failure, warns):
    diagnosis = FakeCompiler(lambda on, request: request.plan.caches is Caches.USER and failure).diagnose()
    assert any("out of bounds" in note for note in diagnosis.notes) == warns


def test_a_stale_entry_in_the_users_cache():
    diagnosis = FakeCompiler(lambda on, request: request.plan.caches is Caches.USER).diagnose()
    assert (diagnosis.verdict, blamed(diagnosis)) == (Verdict.FAULT, {"cache:stored"})


def test_fresh_processes_take_over_when_forks_do_not_fail():
    diagnosis = FakeCompiler(lambda on, request: request.fresh and "lowering:3" in on).diagnose()
    assert blamed(diagnosis) == {"lowering:3"}
    assert any("fresh process" in note for note in diagnosis.notes)


def test_fresh_processes_take_over_when_forks_fail_for_another_reason():
    diagnosis = FakeCompiler(lambda on, request: ("lowering:3" if request.fresh else "lowering:9") in on).diagnose()
    assert blamed(diagnosis) == {"lowering:3"}


def test_a_script_that_fails_on_its_own():
    assert FakeCompiler(lambda on, request: True).diagnose().verdict is Verdict.FAILS_WITHOUT_COMPILE


def test_a_script_that_passes_is_not_called_healthy_unless_something_was_compared():
    diagnosis = FakeCompiler(lambda on, request: False).diagnose()
    assert (diagnosis.verdict, diagnosis.probes) == (Verdict.INCONCLUSIVE, 1)


def test_a_script_that_never_compiles_is_told_so():
    assert "never calls torch.compile" in FakeCompiler(lambda on, request: Outcome()).diagnose().summary


def test_a_pass_that_comes_from_falling_back_to_eager_is_no_cure():
    def bug(on, request):
        if request.plan.rung is not Rung.FULL:
            return False
        return "lowering:3" in on or Outcome(fallbacks=("Dynamo hit its recompile limit",), refused=("lowering:3",))

    assert FakeCompiler(bug).diagnose(kinds=frozenset({Kind.LOWERING})).verdict is Verdict.INCONCLUSIVE


def test_a_pass_in_which_the_switch_never_fired_is_no_cure():
    def bug(on, request):
        return Outcome() if "lowering:3" in request.plan.off else "lowering:3" in on

    assert FakeCompiler(bug).diagnose(kinds=frozenset({Kind.LOWERING})).verdict is Verdict.INCONCLUSIVE


def test_a_script_that_is_only_slow_is_not_called_a_hang():
    late = Failure(Ending.TIMEOUT, "1 s")
    diagnosis = FakeCompiler(lambda on, request: "lowering:3" in on and late).diagnose()
    assert diagnosis.verdict is Verdict.INCONCLUSIVE
    assert "--timeout" in diagnosis.advice[0]


def flaky(seed, rate=0.6):
    chance = random.Random(seed)
    return lambda on, request: "lowering:17" in on and chance.random() < rate and WRONG


def test_with_repeats_a_flaky_failure_is_found_and_never_misplaced():
    diagnoses = [FakeCompiler(flaky(seed), width=2).diagnose(repeat=8) for seed in range(100)]
    assert all(blamed(diagnosis) <= {"lowering:17"} for diagnosis in diagnoses)
    assert sum(diagnosis.verdict is Verdict.FAULT for diagnosis in diagnoses) >= 95


@pytest.mark.parametrize("rate", [0.3, 0.5, 0.7, 0.9])
def test_without_repeats_a_flaky_failure_suggests_them_and_is_hardly_ever_misplaced(rate):
    diagnoses = [FakeCompiler(flaky(seed, rate), width=2).diagnose() for seed in range(400)]
    assert sum(not blamed(diagnosis) <= {"lowering:17"} for diagnosis in diagnoses) <= 2
    assert all(d.culprits or any("--repeat" in advice for advice in d.advice) for d in diagnoses)


def test_a_script_that_is_flaky_on_its_own_hardly_ever_gets_the_compiler_blamed():
    chance = random.Random(0)
    diagnoses = [FakeCompiler(lambda on, request: chance.random() < 0.5, width=2).diagnose() for _ in range(1000)]
    assert sum(bool(diagnosis.culprits) for diagnosis in diagnoses) <= 5


def test_a_spent_budget_ends_with_what_is_known():
    diagnosis = FakeCompiler(needs("lowering:17"), most_probes=8).diagnose()
    assert (diagnosis.verdict, diagnosis.culprits) == (Verdict.INCONCLUSIVE, ())
    assert "The failure enters in Inductor." in diagnosis.learned
    assert "--resume" in diagnosis.advice[0]


def test_replaying_the_outcomes_resumes_without_repeating_a_probe():
    whole = FakeCompiler(needs("lowering:17")).diagnose()
    compiler = FakeCompiler(needs("lowering:17"), most_probes=8)
    compiler.diagnose()
    compiler.most_probes = None
    assert compiler.diagnose() == whole


def test_only_narrows_the_kinds():
    bug = needs("lowering:4 fusion:2")
    assert blamed(FakeCompiler(bug).diagnose(kinds=frozenset({Kind.LOWERING}))) == {"lowering:4"}
    assert FakeCompiler(bug).diagnose(kinds=frozenset({Kind.PASS})).verdict is Verdict.INCONCLUSIVE


def test_the_wrong_stage_is_told_where_the_failure_enters():
    diagnosis = FakeCompiler(needs("decomposition:1")).diagnose(stage=Stage.INDUCTOR)
    assert diagnosis.verdict is Verdict.INCONCLUSIVE
    assert "enters at decomposition" in diagnosis.summary


def test_a_failure_that_hooks_or_forks_hide_is_not_blamed_on_the_cache():
    diagnosis = FakeCompiler(lambda on, request: request.plan.is_undisturbed and request.fresh).diagnose()
    assert (diagnosis.verdict, diagnosis.culprits) == (Verdict.INCONCLUSIVE, ())
    assert "hooks" in diagnosis.summary


def test_a_rung_that_cannot_be_tested_clears_no_stage():
    def bug(on, request):
        return Outcome(void="cannot test") if request.plan.rung is Rung.DECOMPOSITION else "decomposition:9" in on

    diagnosis = FakeCompiler(bug).diagnose()
    assert (diagnosis.stage, blamed(diagnosis)) == (Stage.DECOMPOSITION, {"decomposition:9"})
    assert any("proved nothing (cannot test)" in note for note in diagnosis.notes)
    assert "enters at" not in FakeCompiler(bug).diagnose(stage=Stage.DECOMPOSITION).summary


def test_an_error_from_generated_code_is_a_fault_even_if_another_random_stream_cures_it():
    error = replace(WRONG, in_generated_code=True)
    diagnosis = FakeCompiler(at_inductor(lambda on, _: RANDOM in on and error)).diagnose()
    assert (diagnosis.summary, blamed(diagnosis)) == ("error at run time, in Inductor", {RANDOM})


@pytest.mark.parametrize(
    ("second", "summary"),
    [
        ("pass:5", "failed check, in Inductor, from any of 2 decisions on one line"),
        ("pass:6", "2 separate causes, the first in Inductor"),
    ],
)
def test_causes_on_one_line_are_not_called_separate(second, summary):
    def in_a_library(decision):
        lines = [replace(source, file="/site-packages/model.py") for source in decision.source]
        return replace(decision, source=(*lines, Source("main.py", 1)))

    known = list(map(in_a_library, TYPICAL))
    diagnosis = FakeCompiler(needs("lowering:5", second), known).diagnose()
    assert (diagnosis.summary, blamed(diagnosis)) == (summary, {"lowering:5", second})
