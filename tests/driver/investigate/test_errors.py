"""Causes that the error itself names, and settings from outside the table."""

from pathlib import Path

from fake_compiler import TYPICAL, FakeCompiler, decisions, needs
from msgspec.structs import replace

from torchblame.driver.report.text import diagnosis_text
from torchblame.driver.workaround.candidates import candidates
from torchblame.model import limits
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.decisions.settings import Setting
from torchblame.model.diagnosis import Role, Verdict
from torchblame.model.failure import DataDependent, Ending, Failure
from torchblame.model.source import Source

BACKWARD = Source("train.py", 30, "loss.backward()")
UNDO = replace(Setting("functorch.activation_memory_budget", 1.0).decision(), is_foreign=True)
READ = [Setting(f"inductor.trick{number}", False).decision() for number in range(30)]


def refusing(limit, fails):
    failure = Failure(Ending.EXCEPTION, "RuntimeError", "wrappers.py", source=(BACKWARD,), limit=limit)
    return lambda on, request: request.plan.rung not in (Rung.NONE, Rung.DYNAMO) and fails(on) and failure


def named(diagnosis):
    return [(culprit.kind, culprit.name, culprit.role) for culprit in diagnosis.culprits]


def test_a_limit_that_any_op_would_meet_is_one_cause_and_no_op_is_blamed():
    bug = refusing(limits.DOUBLE_BACKWARD, lambda on: "graph:0" in on and any(id.startswith("op:") for id in on))
    diagnosis = FakeCompiler(bug).diagnose()
    assert named(diagnosis) == [(Kind.LIMIT, limits.DOUBLE_BACKWARD.name, Role.CAUSE)]
    assert (diagnosis.verdict, diagnosis.culprits[0].source[0]) == (Verdict.FAULT, BACKWARD)
    assert diagnosis.probes <= 14
    assert diagnosis.is_only_limits
    text = diagnosis_text(diagnosis, Path.cwd()).plain
    assert "not a bug to report" in text.splitlines()[0]
    assert limits.DOUBLE_BACKWARD.advice[0] in text


def test_the_setting_that_lifts_a_limit_is_its_need_and_its_workaround():
    flip = Setting("functorch.donated_buffer", False)
    compiler = FakeCompiler(refusing(limits.DONATED_BUFFERS, lambda on: flip.id in on))
    assert named(compiler.diagnose())[1:] == [(Kind.SETTING, flip.name, Role.CONDITION)]
    assert candidates(compiler.explanation, (), "2.13.0")[0].statements == (flip.statement,)


def test_a_limit_that_was_met_is_not_blamed_for_another_fault():
    known = [*TYPICAL, *decisions(Kind.LIMIT, 1)]
    assert [each.id for each in FakeCompiler(needs("lowering:7"), known).diagnose().culprits] == ["lowering:7"]
    assert [each.id for each in FakeCompiler(needs("limit:0 lowering:7"), known).diagnose().culprits] == ["limit:0"]


class DyingInALowering(FakeCompiler):
    def _outcome(self, request):
        return replace(super()._outcome(request), last_decision="lowering:7")


def test_a_lowering_that_raised_is_the_culprit_even_if_aten_cannot_take_its_place():
    size = DataDependent("u0", (Source("train.py", 2, "n = x.item()"),))
    raised = Failure(Ending.EXCEPTION, "LoweringException", compiling=True, op="op7", data_dependent=(size,))

    def bug(on, request):
        if request.plan.rung is not Rung.FULL or "op:7" not in on:
            return False
        return raised if "lowering:7" in on else replace(raised, what="AnotherError")

    diagnosis = DyingInALowering(bug).diagnose()
    assert ([each.id for each in diagnosis.culprits], diagnosis.proof.passing.off) == (["lowering:7"], ("op:7",))
    assert not diagnosis.is_only_limits
    assert "u0 is data-dependent (unbacked), made at train.py:2" in diagnosis_text(diagnosis, Path.cwd()).plain


def test_a_setting_that_the_script_changed_is_a_need_and_must_be_forced():
    compiler = FakeCompiler(needs(f"lowering:7 {UNDO.id}"), [*TYPICAL, UNDO])
    assert [(each.id, each.role) for each in compiler.diagnose().culprits] == [
        ("lowering:7", Role.CAUSE),
        (UNDO.id, Role.CONDITION),
    ]
    edits = candidates(compiler.explanation, (), "2.13.0")
    assert "force functorch.activation_memory_budget=1.0" in [edit.description for edit in edits]


def test_a_change_that_does_not_matter_costs_one_probe():
    plain, changed = (FakeCompiler(needs("lowering:7"), [*TYPICAL, *more]).diagnose() for more in ([], [UNDO]))
    assert (named(changed), changed.probes) == (named(plain), plain.probes + 1)


class Reading(FakeCompiler):
    """Reports the settings outside the table only to a probe that watches for them."""

    def _outcome(self, request):
        outcome = super()._outcome(request)
        shown = [each for each in outcome.decisions if each not in READ or Watch.SETTINGS in request.plan.watch]
        return replace(outcome, decisions=tuple(shown))


def test_a_setting_that_the_compiler_reads_is_found_for_a_cause_with_no_mechanism():
    def bug(on, request):
        return request.plan.rung is Rung.FULL and {"op:7", READ[11].id} <= on

    assert [each.id for each in Reading(bug, [*TYPICAL, *READ]).diagnose().culprits] == ["op:7", READ[11].id]
