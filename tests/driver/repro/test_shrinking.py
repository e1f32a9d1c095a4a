"""The steps of a reduction, against a formula in place of a compiler."""

import math
import textwrap
from types import SimpleNamespace

import pytest
from fake_compiler import CRASH, WRONG

from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.repro import shrinking, source
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import UNCOMPILED, Plan
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Variant

CULPRIT = Decision(Kind.LOWERING, "lowering:neg", "neg")


class FormulaExperiments:
    """A script is a string of ops. `x` is the culprit, and goes wrong if there is an `s`.

    Without `b`, `y` is another bug that looks the same. Without `a`, `z` crashes. Without `k`, `s` raises in eager.
    """

    prober = SimpleNamespace(width_of=lambda variant: 2)

    def run_each(self, trials):
        return [self._outcome(variant.script, plan) for variant, plan in trials]

    def _outcome(self, ops, plan):
        if plan == UNCOMPILED:
            return Outcome(failure=CRASH if "s" in ops and "k" not in ops else None)
        if "z" in ops and "a" not in ops:
            return Outcome(failure=CRASH, decisions=(CULPRIT,))
        is_on = "x" in ops and CULPRIT.id not in plan.off
        fails = (is_on and "s" in ops) or ("y" in ops and "b" not in ops)
        refused = plan.off if "x" in ops else ()
        return Outcome(failure=WRONG if fails else None, decisions=(CULPRIT,) if is_on else (), refused=refused)


def shrinker(deadline=math.inf):
    cause = Cause((CULPRIT,), stage=None, witness=None, controls=())
    return shrinking.Shrinker(FormulaExperiments(), shrinking.Test(Plan(), cause, WRONG.same_as), Variant, deadline)


def fewer(ops):
    return ("".join(op for op in ops if op not in chunk) for chunk in shrinking.chunks(ops))


@pytest.mark.parametrize("ops", ["kcdsefxg", "ybckxds", "xszabk", "zaykxsb"])
def test_it_drifts_to_no_other_failure_and_no_other_culprit(ops):
    reduction = shrinker()
    assert reduction.first([ops])
    reduction.exhaust([fewer])
    assert sorted(reduction.best) == ["k", "s", "x"]


def test_the_best_so_far_outlasts_the_deadline():
    reduction = shrinker()
    reduction.first(["kdsx"])
    reduction._deadline = -math.inf
    with pytest.raises(shrinking.OutOfTimeError):
        reduction.exhaust([fewer])
    assert reduction.best == "kdsx"


def test_the_control_also_has_off_the_like_of_the_culprit_that_the_failing_run_never_reached():
    cause = Cause((CULPRIT,), stage=None, witness=None, controls=(), alike=("lowering:later",))
    control = shrinking.Test(Plan(), cause, WRONG.same_as).control(Outcome(failure=WRONG, decisions=(CULPRIT,)))
    assert set(control.off) == {CULPRIT.id, "lowering:*/neg"}


def test_other_faults_stay_off_in_an_edited_graph_and_the_culprit_stays_on():
    cause = SimpleNamespace(ids=("lowering:f@job.py:3#aaaaaa/forward/y/aten.neg.default",))
    twin, other = cause.ids[0].replace("aaaaaa", "bbbbbb"), cause.ids[0].replace("neg", "abs")
    plan = shrinking.outlasting_edits(Plan().without([twin, other]), cause)
    assert set(plan.off) == {twin, other, "lowering:f@job.py/forward/y/aten.abs.default"}


SCRIPT = textwrap.dedent('''
    """A long story."""
    import math
    import torch

    def model(x):
        a = x.exp() * math.pi
        b = torch.add(
            a, 1
        )
        return b.sum()

    for size in (2, 3):
        model(torch.ones(size))
''')


@pytest.mark.parametrize("smaller", [source.earlier_returns, source.fewer_statements, source.simpler_expressions])
def test_a_smaller_script_keeps_its_lines_in_place_and_still_parses(smaller):
    candidates = list(smaller(SCRIPT))
    assert candidates
    for text in candidates:
        compile(text, "repro.py", "exec")
        assert text != SCRIPT
        assert text.count("\n") == SCRIPT.count("\n")


@pytest.mark.parametrize(("use", "sums"), [("model(torch.ones(size))", False), ("model(weights).backward()", True)])
def test_a_function_that_is_trained_can_stop_early_and_still_give_a_loss(use, sums):
    texts = source.earlier_returns(SCRIPT.replace("model(torch.ones(size))", use))
    assert any("return a.sum()" in text and "torch.add" not in text for text in texts) == sums


def test_what_a_cut_leaves_unused_goes_too():
    texts = [source.tidied(text, "Title") for text in source.simpler_expressions(SCRIPT)]
    assert any("math" not in text and "a = x.exp()\n" in text for text in texts)


@pytest.mark.parametrize(
    "text", ["import shutil", "open('f', 'w')", "import torch; torch.save(1, 'f')", "from torch import hub"]
)
def test_a_script_that_reaches_outside_itself_is_not_taken_apart(tmp_path, text):
    (tmp_path / "job.py").write_text(text)
    with pytest.raises(shrinking.NoReproError, match="does not stand alone"):
        source.read_script(tmp_path / "job.py")


def test_the_seed_stays():
    candidates = list(source.fewer_statements("import torch\ntorch.manual_seed(0)\nprint(torch.rand(1))\n"))
    assert candidates
    assert all("manual_seed" in text for text in candidates)


def test_a_while_loop_goes_whole_or_not_at_all():
    candidates = source.fewer_statements("step = 0\nwhile step < 3:\n    print(step)\n    step += 1\n")
    assert all(("while" in text) == ("step += 1" in text) for text in candidates)
