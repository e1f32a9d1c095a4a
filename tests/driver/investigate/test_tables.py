"""The loop, the ranking and the table of kinds, each on its own."""

from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from fake_compiler import TYPICAL, WRONG, FakeCompiler, decisions, needs

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.investigate.loop import Question, conclusions
from torchblame.driver.investigate.ranking import ranked
from torchblame.driver.investigate.scope import Scope
from torchblame.driver.report.text import diagnosis_text
from torchblame.driver.workaround.trials import verified_cures
from torchblame.model.decisions.kinds import KINDS, Kind, KindRow, Recipe, Stage, Trait, added
from torchblame.model.decisions.plan import Plan, Rung, check_ids
from torchblame.model.diagnosis import Diagnosis, RungResult
from torchblame.model.errors import UsageError
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Progress

WHOLE = FailingRun(Plan(), Outcome(WRONG))
NARROW = replace(WHOLE, plan=Plan(Rung.DYNAMO))


def asked(*questions, kinds=()):
    experiments = Experiments(FakeCompiler(needs()), Progress(), Scope(kinds=frozenset(kinds)))
    return [(found, run.plan.rung) for found, run in conclusions(questions, experiments, WHOLE)]


def answering(answer, **options):
    return Question(lambda experiments, run: answer, **options)


def test_a_narrower_run_is_for_the_questions_that_follow():
    questions = answering("before"), answering(None), answering(NARROW), answering("after")
    assert asked(*questions) == [("before", Rung.FULL), ("after", Rung.DYNAMO)]


def test_a_narrower_run_is_only_for_the_nested_questions_if_there_are_any():
    questions = answering(NARROW, then=[answering("nested")]), answering(None, then=[answering("never")])
    assert asked(*questions, answering("after")) == [("nested", Rung.DYNAMO), ("after", Rung.FULL)]


def test_a_question_settles_the_rest_only_with_a_conclusion_or_nested_questions():
    assert asked(answering(None, settles=True), answering(NARROW, settles=True), answering(1)) == [(1, Rung.DYNAMO)]
    assert asked(answering(1, settles=True), answering(2)) == [(1, Rung.FULL)]
    assert asked(answering(NARROW, then=[answering(None)], settles=True), answering(2)) == []


def test_a_question_about_a_kind_that_the_user_left_out_is_not_asked():
    questions = answering(1, about=Kind.PASS), answering(2, about=Kind.OP), answering(3)
    assert [found for found, _ in asked(*questions, kinds=[Kind.OP])] == [2, 3]


def cause_of(kind, **fields):
    return Cause(tuple(decisions(kind, 1)), None, WHOLE, (), **fields)


def test_a_trigger_is_ranked_after_the_kind_that_it_gives_way_to_and_is_its_condition():
    shape = cause_of(Kind.SHAPE, gives_way_to=Kind.GUARDS)
    rivals = [shape, *map(cause_of, (Kind.SETTING, Kind.GUARDS, Kind.STATEMENT))]
    order = list(ranked((cause, WHOLE) for cause in rivals))
    assert [cause.kind for cause in order] == [Kind.SETTING, Kind.GUARDS, Kind.SHAPE, Kind.STATEMENT]
    assert [cause.conditions for cause in order] == [(), shape.decisions, (), ()]


def test_what_the_run_needs_is_a_condition_of_every_other_kind():
    run = replace(WHOLE, needs=tuple(decisions(Kind.COMPILED_AUTOGRAD, 1)))
    order = ranked((cause_of(kind), run) for kind in (Kind.LOWERING, Kind.COMPILED_AUTOGRAD))
    assert [cause.conditions for cause in order] == [run.needs, ()]


def test_findings_keep_the_stage_and_the_ladder_of_the_first_fault():
    passes, fails, lower = RungResult(Rung.FULL, True), RungResult(Rung.FULL, False), RungResult(Rung.DYNAMO, True)
    first = Findings(ladder=(fails,), stage=Stage.INDUCTOR, notes=("one",))
    both = first + Findings(ladder=(passes, lower), stage=Stage.DYNAMO, notes=("one", "two"))
    assert both == Findings(ladder=(lower, fails), stage=Stage.INDUCTOR, notes=("one", "two"))


def test_every_kind_has_a_row():
    assert list(KINDS) == list(Kind)


class WithPreludes(FakeCompiler):
    def name_of(self, variant):
        return variant.prelude

    def width_of(self, variant):
        return self.width


def test_a_kind_from_outside_is_searched_reported_and_worked_around():
    recipe = Recipe("leave {name} in one piece", ("import vendor",), ('vendor.untiled("{name}")',))
    row = KindRow("paving of {}", Stage.INDUCTOR, "tiles", traits=Trait.NAMESAKES, plain_torch=recipe)

    def bug(on, request):
        return "paving:5" in on and 'vendor.untiled("paving5")' not in request.variant

    with added("paving", row) as paving:
        compiler = WithPreludes(bug, [*TYPICAL, *decisions(paving, 8)])
        diagnosis = compiler.diagnose()
        assert ([each.id for each in diagnosis.culprits], diagnosis.stage) == (["paving:5"], Stage.INDUCTOR)
        assert [each.id for each in WithPreludes(bug, compiler.known).diagnose(kinds={paving}).culprits] == ["paving:5"]

        assert "paving of paving5" in diagnosis_text(diagnosis, Path.cwd()).plain
        assert msgspec.json.decode(msgspec.json.encode(diagnosis), type=Diagnosis) == diagnosis

        cure, is_workaround = next(verified_cures(compiler.experiments, compiler.explanation, "2.13.0"))
        assert (cure.description, is_workaround) == ("leave paving5 in one piece", True)
        assert cure.code == 'import torch\nimport vendor\n\nvendor.untiled("paving5")\n'
        check_ids(["paving:5"])
    with pytest.raises(UsageError):
        check_ids(["paving:5"])
