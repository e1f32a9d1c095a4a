"""The script passes: is it healthy? Or its own check fails: is that check only too strict?"""

from msgspec import structs

from torchblame.driver.investigate import proof, verdicts
from torchblame.driver.investigate.causes import settings
from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.job.elsewhere import loaded_text, why_unexamined
from torchblame.driver.search.answer import Answer
from torchblame.model.checks.comparison import Tally
from torchblame.model.checks.tolerances import SINGLE
from torchblame.model.decisions.plan import Plan, Rung, Watch
from torchblame.model.decisions.settings import statements
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.failure import Ending
from torchblame.model.front_ends import FrontEnd
from torchblame.model.protocol.outcome import Outcome


def without_failure(experiments: Experiments, first: Outcome) -> Diagnosis:
    """Returns `healthy` for a first run that did not fail, or raises if too little of it was checked."""
    if first.void or not first.backends or not (tally := first.tally):
        raise nothing_to_chase(experiments, first)
    verdicts.require_checked(tally)
    if not tally.compared:
        raise InconclusiveError(
            "the script passes, and none of its compiled calls could be compared with eager",
            "Make it fail when the result is wrong, such as with torch.testing.assert_close against eager.",
        )
    if tally.undecided:
        raise InconclusiveError(
            f"the script passes, but {tally.first_undecided}",
            "If a difference of that size does no harm, allow it with --rtol or --atol.",
        )
    diagnosis = verdicts.healthy(tally, whole_callable=experiments.scope.whole_callable)
    if first.front_ends and FrontEnd.AOT_COMPILE not in first.front_ends and not tally.originals:
        diagnosis = structs.replace(diagnosis, notes=())  # They are about Dynamo.
    return structs.replace(diagnosis, summary="; ".join([diagnosis.summary, *_unseen(first)]))


def _unseen(first: Outcome) -> list[str]:
    """Returns a clause for each piece of compiled code that the tally knows nothing of."""
    gaps = [f"no call of {what} was compared" for what in first.uncompared]
    return [*gaps, loaded_text(first)] if first.loaded else gaps


def nothing_to_chase(experiments: Experiments, first: Outcome) -> InconclusiveError:
    if first.void:
        last_words = [f"Its output ends with: {line}" for line in first.output.strip().splitlines()[-1:]]
        return InconclusiveError(f"the first run proved nothing: {first.void}", *last_words)
    if not first.backends:
        if unexamined := why_unexamined(first, "passes"):
            return unexamined
        did = (
            "calls torch.compile, but no graph was ever compiled"
            if first.called_compile
            else "never calls torch.compile"
        )
        return InconclusiveError(
            f"the script {did}, so there is nothing to examine",
            "Check that the compiled function is called, and that TORCHDYNAMO_DISABLE or the like is not set.",
            "A command must run a Python that has torchblame installed, without -I, -E or -S.",
            *(["`torchblame slow` says why nothing was compiled."] if first.called_compile else []),
        )
    return InconclusiveError(
        "the script passes, and none of its compiled calls was compared with eager",
        "Make it fail when the result is wrong, such as with torch.testing.assert_close against eager.",
        experiments.if_flaky,
    )


def wrong_on_a_closer_look(experiments: Experiments, top: FailingRun) -> FailingRun | None:
    """Returns the run of a fault that lies below the usual tolerances. The script's own check may be finer."""
    outcome = _closer_look(experiments, top)
    is_wrong = outcome and outcome.failure and outcome.failure.ending is Ending.WRONG
    return FailingRun(_strict(top), outcome) if outcome and is_wrong else None


def _closer_look(experiments: Experiments, top: FailingRun) -> Outcome | None:
    first = experiments.findings.first
    if not (top.failure.could_be_a_check and first and first.tally and first.tally.compared):
        return None
    experiments.progress.question("Is any call further from float64 than rounding explains?")
    return experiments.run([_strict(top)])[0]


def _strict(top: FailingRun) -> Plan:
    return top.plan.watching(Watch.EAGER).watching(Watch.STRICT)


def expected_difference(experiments: Experiments, top: FailingRun) -> Diagnosis | None:
    """Blames the script's own check if rounding, or another random stream, is enough to fail it."""
    if not top.failure.could_be_a_check:
        return None
    compared = _closer_look(experiments, top) or experiments.findings.first
    tally = compared.tally if compared else None
    if tally is None and compared is not experiments.findings.first:  # The closer look came to nothing.
        tally = Tally()
    diagnosis = _harmless(experiments, top, tally)
    return diagnosis and structs.replace(diagnosis, tally=tally)


def _harmless(experiments: Experiments, top: FailingRun, tally: Tally | None) -> Diagnosis | None:
    first = experiments.findings.first
    unseen = "; ".join(_unseen(first)) if first else ""
    doubt = tally and (_doubt(tally) or unseen)
    if harmless := settings.harmless_difference(experiments, top):
        if doubt:
            raise InconclusiveError(
                f"the script passes with {statements(harmless.ids)}, but that may only mask a fault: {doubt}",
                "Hold the compiled result against a float64 run, or loosen the script's check and run again.",
            )
        proof.confirm(experiments, top, [harmless], harmless.control)
        return verdicts.expected_difference(harmless, settings.explanation(harmless), compared=tally is not None)

    diagnosis = _too_strict(experiments, top, tally) if tally and not _doubt(tally) else None
    if diagnosis and unseen:
        raise InconclusiveError(
            f"rounding is enough to fail the script's check, but that may only mask a fault: {unseen}",
            "Loosen the script's check, and run again.",
        )
    return diagnosis


def _too_strict(experiments: Experiments, top: FailingRun, tally: Tally) -> Diagnosis | None:
    """Tries the check on eager results with noise. As much noise as the worst value has would fail any check."""
    if (worst := tally.worst_rounding) is None or not worst.distance:
        return None
    experiments.progress.question("Does rounding alone make the check fail?")
    exact = top.plan.at(Rung.DYNAMO)
    noisy = structs.replace(exact, jitter=tally.usual_rounding or min(worst.distance, SINGLE.without_reference))
    answers = experiments.answers(top, [exact, noisy])
    may_be_the_worst = answers == [Answer.PASSES, Answer.PASSES] and noisy.jitter < worst.distance
    if may_be_the_worst and experiments.answers(top, [structs.replace(exact, jitter=worst.distance)]) == [Answer.FAILS]:
        raise InconclusiveError(
            f"the script's check bears the usual rounding, but may fail for one unsteady value: {worst}",
            "Leave that value out of the check, or hold it against a float64 run.",
            "If the check does not depend on it, give --no-compare to search for what else makes it fail.",
        )
    if answers != [Answer.PASSES, Answer.FAILS]:
        return None
    # A check that fails now and then would look the same.
    if not all(outcome.passed for outcome in experiments.rerun([exact] * proof.JOINT_RUNS)):
        raise experiments.flaky("the script both failed and passed with only Dynamo at work")
    return verdicts.too_strict(noisy, exact)


def _doubt(tally: Tally) -> str | None:
    if tally.undecided:
        return str(tally.first_undecided)
    return str(tally) if tally.skipped or tally.obstacles or not tally.compared else None
