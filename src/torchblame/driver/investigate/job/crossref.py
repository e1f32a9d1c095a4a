"""`crossref`: every mismatch in a script, and which of them matter."""

from torchblame.driver.investigate import proof, verdicts
from torchblame.driver.investigate.causes import fakes
from torchblame.driver.investigate.experiments import Experiments, FailingRun, InconclusiveError
from torchblame.driver.investigate.findings import Cause, Notebook, Scope
from torchblame.driver.investigate.job import reruns
from torchblame.driver.investigate.job.questions import nothing_to_chase
from torchblame.model.decisions.plan import AS_IT_IS, Caches
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.protocol.outcome import Outcome


def cross_check(experiments: Experiments, scope: Scope, notebook: Notebook) -> Diagnosis:
    experiments.progress.question("Does the script fail as it is?")
    first = notebook.first = experiments.run([AS_IT_IS])[0]
    if first.void:
        raise nothing_to_chase(experiments, first)
    eager, decomposed = fakes.survey(experiments, notebook)
    if first.failure and (own_fault := reruns.own_fault(experiments, first, notebook)):
        return own_fault
    for name, outcome in (("eager", eager), ("decomposed", decomposed)):
        if not outcome.passed:
            notebook.notes.append(
                f"The {name} run ended early, so later ops were not checked: {outcome.void or outcome.failure}"
            )

    proven = _explanation(experiments, first, notebook) if first.failure and notebook.mismatches else None
    # A custom op that lies is wrong whether or not this script happens to notice.
    named = {decision.name for decision in proven.decisions} if proven else set()
    custom = [lie for lie in notebook.mismatches.values() if lie.custom and lie.op not in named]
    if proven or custom:
        return verdicts.lying_fakes(proven, [fakes.as_decision(lie) for lie in custom])
    if first.failure:
        raise InconclusiveError(
            "the script fails when compiled, but no fake kernel explains that", "Find the cause with `torchblame run`."
        )
    if not first.backends:
        raise nothing_to_chase(experiments, first)
    if not notebook.coverage or not notebook.coverage.checked:
        raise InconclusiveError("no op was checked", "Widen --scope or --ignore, and let the script end normally.")
    return verdicts.honest_fakes(len(notebook.mismatches))


def _explanation(experiments: Experiments, first: Outcome, notebook: Notebook) -> Cause | None:
    try:
        top = reruns.reproduce(experiments, FailingRun(AS_IT_IS, first), notebook)
        if top.plan.caches is Caches.USER:
            return None
        if cause := fakes.guilty_fakes(experiments, top, list(notebook.mismatches.values())):
            proof.confirm(experiments, top, [cause], cause.control)
    except (InconclusiveError, proof.ForkDisagreesError) as stop:
        notebook.notes.append(f"No mismatch could be tied to the failure: {stop}.")
        return None
    return cause
