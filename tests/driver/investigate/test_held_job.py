"""The search in a held job, and what follows it, against formulas."""

import pytest
from fake_compiler import CAPTURE, FAULT, TYPICAL, WRONG, ComparingCompiler, FakeCompiler, needs
from msgspec.structs import replace

from torchblame.model.checks.comparison import Tally
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import COMPARED, Rung
from torchblame.model.diagnosis import Verdict
from torchblame.model.failure import Ending, Failure
from torchblame.model.files.changes import ChangeKind, FileChange
from torchblame.model.protocol.held import HeldCall, HeldProbe, HoldLostError, NotHeldError
from torchblame.model.protocol.outcome import Footprint, Outcome
from torchblame.model.protocol.probing import RefusedError, StoppedError

HELD = HeldCall("first", "model", CAPTURE.failure, call=151)
WROTE = Footprint(changes=(FileChange("/work/latest.pt", ChangeKind.CREATED),))


class HeldJob(ComparingCompiler):
    """Its first start is held, for as many probes as it `survives`."""

    def __init__(self, wrong, footprint=WROTE, survives=1000, **options):
        super().__init__(wrong, **options)
        self.footprint, self.survives = footprint, survives

    def name_of(self, variant):
        return "held" if isinstance(variant, HeldProbe) else "replay"

    def release(self, hold=False):
        self.survives = 0

    def _outcome(self, request):
        if request.variant == "held":
            self.survives -= 1
            if self.survives < 0:
                raise HoldLostError("the job's process ended while it was held")
        outcome = super()._outcome(request)
        return replace(outcome, held=HELD, footprint=self.footprint) if request.plan == COMPARED else outcome


def blamed(diagnosis):
    return [culprit.id for culprit in diagnosis.culprits]


@pytest.mark.parametrize(
    ("footprint", "seconds", "confirm", "starts"),
    [
        (Footprint(), 1, None, 2),
        (Footprint(), 1, False, 1),
        (Footprint(), 3600, None, 1),
        (WROTE, 1, None, 1),
        (Footprint(ports=(29500,)), 1, None, 1),
        (Footprint(connects=True), 1, None, 1),
        (WROTE, 3600, True, 2),
    ],
)
def test_a_job_is_started_again_unasked_only_if_it_was_quick_and_left_no_trace(footprint, seconds, confirm, starts):
    job = HeldJob(needs("lowering:17"), footprint, seconds=seconds)
    diagnosis = job.diagnose(confirm=confirm)
    assert (blamed(diagnosis), diagnosis.replay.held) == (["lowering:17"], True)
    assert (job.runs_of_the_script, diagnosis.replay.confirmed) == (starts, starts == 2)
    assert not any(request.variant == "replay" for request in job.outcomes)


@pytest.mark.parametrize("survives", range(0, 30, 3))
def test_whenever_the_hold_is_lost_the_answer_is_the_same_and_needs_no_second_start(survives):
    job = HeldJob(needs("lowering:17"), survives=survives)
    assert (blamed(job.diagnose()), job.runs_of_the_script) == (["lowering:17"], 1)


def test_a_resumed_search_with_no_capture_holds_the_job_anew():
    class Resumed(HeldJob):
        def _outcome(self, request):
            if request.variant and self.runs_of_the_script == 1:
                raise NotHeldError("the job is no longer held")
            return super()._outcome(request)

    job = Resumed(needs("lowering:17"), captures=False)
    assert (blamed(job.diagnose()), job.runs_of_the_script) == (["lowering:17"], 2)


def test_dynamos_settings_are_not_said_to_have_been_tried_on_a_held_graph():
    diagnosis = HeldJob(lambda on, r: r.plan.rung is Rung.FULL and "setting:functorch.cse=False" in on).diagnose()
    assert (blamed(diagnosis), diagnosis.replay.held) == (["setting:functorch.cse=False"], True)
    job = HeldJob(lambda on, r: r.plan.rung is Rung.FULL and "op:3" in on)
    assert {name.partition(".")[0] for name in job.diagnose().settings_tried} == {"inductor", "functorch"}


class LaterFault(HeldJob):
    """With the first fault cured, a later call of the script goes wrong for as long as `later` holds."""

    def __init__(self, later, **options):
        super().__init__(needs("lowering:17"), tally=Tally(compared=300), **options)
        self.later = later

    def _outcome(self, request):
        outcome = super()._outcome(request)
        if request.variant or outcome.failure or not self.later({each.id for each in outcome.decisions}, request):
            return outcome
        fault = replace(FAULT, call=200)
        return replace(outcome, failure=Failure.of(fault), tally=replace(self.tally, compared=200, fault=fault))


def test_a_second_fault_that_the_cure_uncovers_is_added_to_the_first():
    diagnosis = LaterFault(needs("pass:3")).diagnose(confirm=True)
    assert [(culprit.id, culprit.fault) for culprit in diagnosis.culprits] == [("lowering:17", 1), ("pass:3", 2)]
    assert diagnosis.replay.confirmed


def test_a_proven_cause_is_kept_when_what_the_cure_uncovers_cannot_be_explained():
    diagnosis = LaterFault(lambda on, request: True).diagnose(confirm=True)
    assert (diagnosis.verdict, blamed(diagnosis), diagnosis.replay.confirmed) == (Verdict.FAULT, ["lowering:17"], False)
    assert any("gets further and then fails" in note for note in diagnosis.notes)


@pytest.mark.parametrize("doubt", [{"fallbacks": ("Dynamo hit its recompile limit",)}, {"void": "it was killed"}])
def test_a_proven_cause_is_kept_when_the_confirming_start_proves_nothing(doubt):
    class Doubtful(HeldJob):
        def _outcome(self, request):
            outcome = super()._outcome(request)
            return replace(outcome, **doubt) if request.plan.off and not request.variant else outcome

    job = Doubtful(needs("lowering:17"))
    diagnosis = job.diagnose(confirm=True)
    assert (blamed(diagnosis), diagnosis.replay.confirmed, job.runs_of_the_script) == (["lowering:17"], False, 2)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, StoppedError])
def test_a_stop_in_a_question_after_the_proof_keeps_the_verdict(stop):
    class Stopped(HeldJob):
        def name_of(self, variant):
            if getattr(variant, "backward", False):
                raise stop
            return super().name_of(variant)

        def _outcome(self, request):
            outcome = super()._outcome(request)
            return replace(outcome, held=outcome.held and replace(HELD, has_backward=True))

    assert blamed(Stopped(needs("lowering:17")).diagnose()) == ["lowering:17"]


def test_one_op_with_different_odd_inputs_is_one_cause():
    casts = {
        f"lowering:{number}": f"prims.convert.default ({name}.weight is a subclass)"
        for number, name in ((4, "up"), (9, "head"))
    }
    known = [replace(d, name=casts[d.id], ops=("prims.convert.default",)) if d.id in casts else d for d in TYPICAL]
    (culprit,) = FakeCompiler(needs(*casts), known).diagnose().culprits
    assert (culprit.kind, culprit.alike, len(culprit.elsewhere)) == (Kind.LOWERING, 1, 1)


@pytest.mark.parametrize("uncompiled_too", [True, False])
def test_a_rerun_that_fails_in_a_new_way_is_neither_the_scripts_fault_nor_luck(uncompiled_too):
    def bug(on, request):
        if request.plan == COMPARED and not request.attempt:
            return WRONG
        is_spared = request.plan.rung is Rung.NONE and not uncompiled_too
        return not is_spared and Failure(Ending.EXCEPTION, "IntegrityError", "job.py:3")

    diagnosis = FakeCompiler(bug).diagnose()
    assert (diagnosis.verdict, diagnosis.failure) == (Verdict.INCONCLUSIVE, WRONG)
    assert "ends in a new way (IntegrityError)" in diagnosis.summary
    assert "--repeat" not in " ".join(diagnosis.advice)


def test_a_start_that_is_refused_ends_with_what_is_known_and_names_the_flag():
    def bug(on, request):
        if request.plan != COMPARED:
            raise RefusedError("the job must be started again, which may change data.h5 for good")
        return Outcome(failure=WRONG, called_compile=True, backends=("inductor",))

    diagnosis = FakeCompiler(bug).diagnose()
    assert (diagnosis.verdict, diagnosis.failure) == (Verdict.INCONCLUSIVE, WRONG)
    assert ("data.h5" in diagnosis.summary, "--allow-writes" in diagnosis.advice[0]) == (True, True)
