"""The investigation of wrong results that only a comparison with eager shows, against formulas."""

import pytest
from fake_compiler import CAPTURE, FAULT, ROUNDING, TYPICAL, ComparingCompiler, decisions, needs
from msgspec.structs import replace

from torchblame.driver.investigate.job.calls import is_same
from torchblame.driver.investigate.verdicts import healthy
from torchblame.model.checks.comparison import (
    Check,
    DifferenceKind,
    Judgement,
    NotCompared,
    Omission,
    OriginalCalls,
    Tally,
    Value,
    ValueRole,
)
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import COMPARED, Rung, Watch
from torchblame.model.diagnosis import Verdict
from torchblame.model.failure import Ending, Failure

PRECISION = "setting:inductor.emulate_precision_casts=True"


def never(on, request):
    return False


def blamed(diagnosis):
    return [culprit.id for culprit in diagnosis.culprits]


def test_the_search_runs_on_the_capture_and_the_script_only_twice():
    compiler = ComparingCompiler(needs("lowering:17"))
    diagnosis = compiler.diagnose()
    assert (blamed(diagnosis), diagnosis.summary) == (["lowering:17"], "wrong result, in Inductor")
    assert (diagnosis.replay.call, diagnosis.replay.confirmed) == ("call 151 of model", True)
    assert compiler.runs_of_the_script == 2
    assert diagnosis.proof.passing.until == ("model", 151)


@pytest.mark.parametrize("width", [1, 2])
def test_one_culprit_among_ten_thousand_takes_at_most_35_probes(width):
    known = [d for d in TYPICAL if d.kind is not Kind.LOWERING] + decisions(Kind.LOWERING, 10_000)
    diagnosis = ComparingCompiler(needs("lowering:2201"), known=known, width=width).diagnose()
    assert blamed(diagnosis) == ["lowering:2201"]
    assert diagnosis.probes <= 35


@pytest.mark.parametrize(("seconds", "confirm", "runs"), [(3600, None, 1), (3600, True, 2), (1, False, 1)])
def test_a_slow_script_is_run_again_only_when_asked(seconds, confirm, runs):
    compiler = ComparingCompiler(needs("lowering:17"), seconds=seconds)
    diagnosis = compiler.diagnose(confirm=confirm)
    assert blamed(diagnosis) == ["lowering:17"]
    assert (compiler.runs_of_the_script, diagnosis.replay.confirmed) == (runs, runs == 2)


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (ComparingCompiler(needs("pass:3"), captures=False), "there is no capture"),
        (ComparingCompiler(lambda on, r: "pass:3" in on and not r.variant), "replay of the captured call passes"),
        (ComparingCompiler(lambda on, r: ("lowering:1" if r.variant else "pass:3") in on), "the script still fails"),
    ],
)
def test_where_the_replay_misleads_the_whole_script_is_searched_and_that_is_said(compiler, reason):
    diagnosis = compiler.diagnose()
    assert (blamed(diagnosis), diagnosis.replay) == (["pass:3"], None)
    assert any(reason in note for note in diagnosis.notes)


@pytest.mark.parametrize(
    ("calls", "ending", "note"),
    [
        (OriginalCalls("step", 9, (1, 2, 8)), "randomness", "was checked in 3 of 9 calls"),
        (
            OriginalCalls("step", 9, (), (), 5, "calls open"),
            "step was never checked (it calls open)",
            "was not checked",
        ),
        (OriginalCalls("step", 9, (1,), (), 4, "calls open"), "was not always checked (it calls open)", "in 1 of 9"),
    ],
)
def test_a_healthy_verdict_says_how_far_dynamo_was_checked(calls, ending, note):
    diagnosis = healthy(Tally(compared=9, originals=(calls,)), whole_callable=False)
    assert diagnosis.summary.endswith(ending)
    assert note in diagnosis.notes[0]


@pytest.mark.parametrize("backwards", [0, 9])
def test_a_healthy_verdict_says_if_dynamo_was_checked_without_the_gradients_that_the_job_takes(backwards):
    tally = Tally(9, backward_compared=backwards, originals=(OriginalCalls("step", 9, (1,), skips_gradients=True),))
    assert healthy(tally, whole_callable=False).summary.endswith("without its gradients") == bool(backwards)


def test_a_run_clears_dynamo_only_if_the_wrong_call_was_compared_with_the_original():
    failing = Tally(fault=replace(FAULT, function="step", call=3, is_against_original=True))
    assert Tally(compared=9, originals=(OriginalCalls("step", 9, (1, 2)),)).doubts_over(failing)
    assert not Tally(originals=(OriginalCalls("step", 9, (1, 2, 3)),)).doubts_over(failing)


@pytest.mark.parametrize("whole_callable", [False, True])
def test_a_healthy_verdict_names_its_blind_spot(whole_callable):
    diagnosis = ComparingCompiler(never).diagnose(whole_callable=whole_callable)
    assert (diagnosis.verdict, diagnosis.probes) == (Verdict.HEALTHY, 1)
    assert any("Dynamo's own tracing" in note for note in diagnosis.notes) != whole_callable


@pytest.mark.parametrize(
    "tally",
    [
        Tally(skipped=((NotCompared.COLLECTIVE, 5),)),
        Tally(compared=5, undecided=1, first_undecided=replace(ROUNDING, judgement=Judgement.UNDECIDED)),
    ],
)
def test_a_script_is_not_healthy_on_calls_that_were_not_judged(tally):
    assert ComparingCompiler(never, tally=tally).diagnose().verdict is Verdict.INCONCLUSIVE


def check_fails_without_precision_casts(on, request):
    return request.plan.rung is Rung.FULL and PRECISION in on


def test_precision_casts_explain_a_failed_check_when_every_call_is_within_rounding():
    diagnosis = ComparingCompiler(never, check_fails_without_precision_casts).diagnose()
    assert (diagnosis.verdict, blamed(diagnosis)) == (Verdict.EXPECTED_DIFFERENCE, [PRECISION])


def test_precision_casts_that_mask_a_small_fault_do_not_excuse_it():
    bug = needs(f"lowering:4 {PRECISION}")
    diagnosis = ComparingCompiler(lambda on, r: Watch.STRICT in r.plan.watch and bug(on, r), bug).diagnose()
    assert diagnosis.verdict is Verdict.FAULT
    assert [(c.id, c.role.value) for c in diagnosis.culprits] == [("lowering:4", "cause"), (PRECISION, "condition")]


@pytest.mark.parametrize(
    ("compared", "why"), [(0, NotCompared.UNCOPYABLE), (5, NotCompared.UNCOPYABLE), (1, NotCompared.NOT_SELECTED)]
)
def test_precision_casts_excuse_nothing_while_calls_go_uncompared(compared, why):
    tally = Tally(compared=compared, skipped=((why, 1),))
    diagnosis = ComparingCompiler(never, check_fails_without_precision_casts, tally).diagnose()
    assert diagnosis.verdict is Verdict.INCONCLUSIVE
    assert "may only mask a fault" in diagnosis.summary


@pytest.mark.parametrize("check", [check_fails_without_precision_casts, lambda on, r: "pass:2" in on or r.plan.jitter])
def test_rounding_excuses_nothing_beside_compiled_code_that_was_never_compared(check):
    class WithAnExport(ComparingCompiler):
        def _outcome(self, request):
            return replace(super()._outcome(request), uncompared=("the package of Net",))

    diagnosis = WithAnExport(never, check, Tally(compared=1, worst_rounding=ROUNDING)).diagnose()
    assert diagnosis.verdict is Verdict.INCONCLUSIVE
    assert "no call of the package of Net was compared" in diagnosis.summary


@pytest.mark.parametrize(("noise_fails", "verdict"), [(True, Verdict.EXPECTED_DIFFERENCE), (False, Verdict.FAULT)])
def test_a_check_is_too_strict_only_if_noise_of_the_same_size_fails_it(noise_fails, verdict):
    def check(on, request):
        return "vectorization:2" in on or (noise_fails and request.plan.jitter == ROUNDING.distance)

    assert ComparingCompiler(never, check, Tally(compared=1, worst_rounding=ROUNDING)).diagnose().verdict is verdict


@pytest.mark.parametrize(
    ("usual", "fails_from", "verdict"),
    [
        (1e-6, 1e-7, Verdict.EXPECTED_DIFFERENCE),
        (1e-6, 1e-5, Verdict.INCONCLUSIVE),
        (0.0, 1e-2, Verdict.INCONCLUSIVE),
        (1e-6, 10, Verdict.FAULT),
    ],
)
def test_a_value_that_is_all_noise_does_not_make_every_check_too_strict(usual, fails_from, verdict):
    def check(on, request):
        return "vectorization:2" in on or request.plan.jitter >= fails_from

    tally = Tally(compared=1, worst_rounding=replace(ROUNDING, distance=2.0), usual_rounding=usual)
    assert ComparingCompiler(never, check, tally).diagnose().verdict is verdict


def test_without_a_capture_no_probe_runs_a_long_job_to_its_end():
    compiler = ComparingCompiler(needs("lowering:17"), captures=False)
    assert blamed(compiler.diagnose()) == ["lowering:17"]
    _, *probes = (request.plan for request in compiler.outcomes if Watch.FAKES not in request.plan.watch)
    assert {plan.until for plan in probes} == {("model", 151)}


def omitting(check, reason, **fields):
    omission = replace(Omission("model", check, reason, first=151, last=151), **fields)
    return Tally(compared=500, backward_compared=400, omissions=(omission,))


GRADIENT = replace(FAULT, value=Value(ValueRole.GRADIENT, "x"))
DRAW = replace(FAULT, aspect=DifferenceKind.DISTRIBUTION)
SLOPE = replace(GRADIENT, aspect=DifferenceKind.SLOPE)


@pytest.mark.parametrize(
    ("fault", "tally", "void"),
    [
        (FAULT, Tally(compared=150), True),
        (FAULT, omitting(Check.RESULTS, NotCompared.FAILED), True),
        (FAULT, omitting(Check.RESULTS, NotCompared.FAILED, function="update"), False),
        (FAULT, omitting(Check.RESULTS, NotCompared.CHANGED, first=3, last=3), False),
        (FAULT, omitting(Check.GRADIENTS, NotCompared.FAILED), False),
        (GRADIENT, omitting(Check.GRADIENTS, NotCompared.FAILED), True),
        (GRADIENT, omitting(Check.RESULTS, NotCompared.RANDOM), True),
        (GRADIENT, omitting(Check.SLOPES, NotCompared.NO_SLOPE), False),
        (SLOPE, omitting(Check.SLOPES, NotCompared.NO_SLOPE), True),
        (DRAW, omitting(Check.DRAWS, NotCompared.FAILED), True),
        (DRAW, omitting(Check.RESULTS, NotCompared.RANDOM), False),
    ],
)
def test_a_run_that_skipped_the_check_which_showed_the_fault_is_no_cure(fault, tally, void):
    failing = replace(tally, fault=fault)  # That it had such gaps too changes nothing.
    assert tally.doubts_over(failing) is void


@pytest.mark.parametrize(
    ("tally", "verdict", "words"),
    [
        (omitting(Check.GRADIENTS, NotCompared.FAILED, made=400), Verdict.INCONCLUSIVE, "gradients of model were not"),
        (omitting(Check.DRAWS, NotCompared.FAILED), Verdict.INCONCLUSIVE, "own random numbers in model were never"),
        (omitting(Check.RESULTS, NotCompared.SIDE_EFFECT), Verdict.INCONCLUSIVE, "results of model were never"),
        (omitting(Check.GRADIENTS, NotCompared.COMPILED_AUTOGRAD), Verdict.INCONCLUSIVE, "under compiled autograd"),
        (omitting(Check.EVERY_RESULT, NotCompared.UNREADABLE), Verdict.INCONCLUSIVE, "some results of model"),
        (omitting(Check.GRADIENTS, NotCompared.BACKLOG, made=400), Verdict.HEALTHY, "not checked in 1 call that"),
        (omitting(Check.SLOPES, NotCompared.NO_SLOPE), Verdict.HEALTHY, "finite differences cannot check"),
        (Tally(compared=2, skipped=((NotCompared.NOT_SELECTED, 7),)), Verdict.HEALTHY, "left out 7 of 9 calls"),
    ],
)
def test_what_was_not_checked_is_in_the_first_line_and_excuses_nothing(tally, verdict, words):
    diagnosis = ComparingCompiler(never, tally=tally).diagnose()
    assert diagnosis.verdict is verdict
    assert words in diagnosis.summary
    failed_check = ComparingCompiler(never, check_fails_without_precision_casts, tally).diagnose()
    assert failed_check.verdict is Verdict.INCONCLUSIVE


def test_the_gaps_of_several_processes_add_up():
    one = omitting(Check.GRADIENTS, NotCompared.BACKLOG, made=3)
    other = omitting(Check.GRADIENTS, NotCompared.BACKLOG, calls=2, first=7, last=9, made=1)
    assert (one + other).omissions == (Omission("model", Check.GRADIENTS, NotCompared.BACKLOG, 3, 7, 151, 4),)


def test_after_an_interruption_the_verdict_stands_and_the_script_is_not_run_again():
    def wrong(on, request):
        if Kind.PATTERN in request.plan.closed and request.plan.on == ("lowering:17",):
            raise KeyboardInterrupt
        return "lowering:17" in on

    compiler = ComparingCompiler(wrong)
    assert blamed(compiler.diagnose()) == ["lowering:17"]
    assert compiler.runs_of_the_script == 1


def test_an_error_is_the_same_whichever_file_and_figures_it_names():
    def error(line, message):
        return Failure(Ending.EXCEPTION, "RuntimeError", f"job.py:{line}", message)

    original = error(21, "Recompiled '/my files/job.py' for size 32")
    assert is_same(error(9, "Recompiled '/out/a1b/repro.py' for size 4"), original)
    assert not is_same(error(9, "Cannot open '/out/a1b/repro.py' for size 4"), original)


class LongJob(ComparingCompiler):
    """Its captured call raises. Once cured it runs for days, unless its plan ends it and `heeds_plan`."""

    ERROR = Failure(Ending.EXCEPTION, "LoweringException", compiling=True)

    def __init__(self, heeds_plan):
        super().__init__(never, lambda on, request: "lowering:17" in on and self.ERROR)
        self.heeds_plan = heeds_plan

    def _outcome(self, request):
        outcome = super()._outcome(request)
        if request.plan == COMPARED:
            return replace(outcome, capture=replace(CAPTURE, failure=self.ERROR))
        ends = request.variant or outcome.failure or (self.heeds_plan and request.plan.until == ("model", 151))
        return outcome if ends else replace(outcome, failure=Failure(Ending.TIMEOUT, "1800 s"))


@pytest.mark.parametrize("heeds_plan", [True, False])
def test_a_long_job_whose_call_raises_keeps_its_culprit(heeds_plan):
    compiler = LongJob(heeds_plan)
    diagnosis = compiler.diagnose()
    assert (blamed(diagnosis), diagnosis.replay.confirmed) == (["lowering:17"], heeds_plan)
    assert compiler.runs_of_the_script == 2
    assert any(request.fresh and outcome.passed for request, outcome in compiler.outcomes.items())


def test_the_wrong_stage_is_no_reason_to_search_the_whole_script():
    compiler = ComparingCompiler(needs("decomposition:1"))
    assert "enters at decomposition" in compiler.diagnose(stage=Stage.INDUCTOR).summary
    assert compiler.runs_of_the_script == 1
