"""`crossref`: every mismatch in a script, and which of them matter."""

from torchblame.driver.investigate import proof, verdicts
from torchblame.driver.investigate.causes import fakes
from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.investigate.job import reruns
from torchblame.driver.investigate.job.rounding import nothing_to_chase
from torchblame.model.decisions.plan import AS_IT_IS, Caches
from torchblame.model.diagnosis import Diagnosis


def cross_check(experiments: Experiments) -> Diagnosis:
    experiments.progress.question("Does the script fail as it is?")
    first = experiments.run([AS_IT_IS])[0]
    experiments.record(Findings(first))
    if first.void:
        raise nothing_to_chase(experiments, first)
    eager, decomposed = fakes.survey(experiments)
    run, findings = FailingRun(AS_IT_IS, first), experiments.findings
    if first.failure and (own_fault := reruns.own_fault(experiments, run)):
        return own_fault
    for name, outcome in (("eager", eager), ("decomposed", decomposed)):
        if not outcome.passed:
            experiments.note(
                f"The {name} run ended early, so later ops were not checked: {outcome.void or outcome.failure}"
            )

    proven = _explanation(experiments, run) if first.failure and findings.mismatches else None
    # A custom op that lies is wrong whether or not this script happens to notice.
    named = {decision.name for decision in proven.decisions} if proven else set()
    custom = [lie for lie in findings.mismatches if lie.custom and lie.op not in named]
    if proven or custom:
        return verdicts.lying_fakes(proven, [fakes.as_decision(lie) for lie in custom])
    if first.failure:
        raise InconclusiveError(
            "the script fails when compiled, but no fake kernel explains that", "Find the cause with `torchblame run`."
        )
    if not first.backends:
        raise nothing_to_chase(experiments, first)
    if not findings.coverage or not findings.coverage.checked:
        advice = "Leave out --scope and --ignore, and let the script end normally."
        raise InconclusiveError("no op was checked", advice)
    return verdicts.honest_fakes(len(findings.mismatches))


def _explanation(experiments: Experiments, run: FailingRun) -> Cause | None:
    try:
        top = reruns.reproduce(experiments, run)
        if top.plan.caches is Caches.USER:
            return None
        if cause := fakes.guilty_fakes(experiments, top):
            proof.confirm(experiments, top, [cause], cause.control)
    except (InconclusiveError, proof.ForkDisagreesError) as stop:
        experiments.note(f"No mismatch could be tied to the failure: {stop}.")
        return None
    return cause
