"""The script passes: is it healthy? Or its own check fails: is that check only too strict?"""

from msgspec import structs

from torchblame.driver.investigate import proof, verdicts
from torchblame.driver.investigate.causes import settings
from torchblame.driver.investigate.experiments import Experiments, FailingRun, InconclusiveError
from torchblame.driver.search.answer import Answer
from torchblame.model.checks.comparison import Tally
from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.failure import Ending


def healthy(tally: Tally, *, whole_callable: bool) -> Diagnosis:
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
    return verdicts.healthy(tally.hindered, whole_callable=whole_callable)


def looked_at_closely(experiments: Experiments, top: FailingRun) -> tuple[FailingRun, Tally | None]:
    """The script's check may be finer than the usual tolerances. If a fault lies below those, this is its scene."""
    experiments.progress.question("Is any call further from float64 than rounding explains?")
    plan = top.plan.watching(Watch.EAGER).watching(Watch.STRICT)
    outcome = experiments.run([plan])[0]
    is_wrong = outcome.failure is not None and outcome.failure.ending is Ending.WRONG
    return FailingRun(plan, outcome) if is_wrong else top, outcome.tally


def expected_difference(experiments: Experiments, top: FailingRun, tally: Tally | None) -> Diagnosis | None:
    """`tally` comes from a close look at the calls, if they can be compared and the user has not ruled that out."""
    doubt = tally and _doubt(tally)
    if harmless := settings.harmless_difference(experiments, top):
        if doubt:
            raise InconclusiveError(
                f"the script passes with {settings.statements(harmless.ids)}, but that may only mask a fault: {doubt}",
                "Hold the compiled result against a float64 run, or loosen the script's check and run again.",
            )
        proof.confirm(experiments, top, [harmless], harmless.control)
        return verdicts.expected_difference(harmless, settings.explanation(harmless), compared=tally is not None)

    rounding = tally.worst_rounding if tally and not doubt else None
    if rounding is None or not rounding.distance:
        return None
    experiments.progress.question("Does rounding alone make the check fail?")
    exact = top.plan.at(Rung.DYNAMO)
    noisy = structs.replace(exact, jitter=rounding.distance)
    if experiments.answers(top, [exact, noisy]) != [Answer.PASSES, Answer.FAILS]:
        return None
    # A check that fails now and then would look the same.
    if not all(outcome.passed for outcome in experiments.rerun([exact] * proof.JOINT_RUNS)):
        raise experiments.flaky("the script both failed and passed with only Dynamo at work")
    return verdicts.too_strict(noisy, exact)


def _doubt(tally: Tally) -> str | None:
    if tally.undecided:
        return str(tally.first_undecided)
    return str(tally) if tally.skipped or tally.obstacles or not tally.compared else None
