"""Takes a cure that holds for one call back to the job: the held job goes on with it, or a new start is given it.

Whatever the job then runs into, the causes that have been proven stay.
"""

from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate import proof, verdicts
from torchblame.driver.investigate.causes.proving import MOST_FAULTS, blame, with_places
from torchblame.driver.investigate.experiments import Experiments, FailingRun, InconclusiveError
from torchblame.driver.investigate.findings import Cause, Notebook, Scope
from torchblame.driver.investigate.job import calls, held, replays
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.plan import UNCOMPILED, Plan, Watch
from torchblame.model.diagnosis import Diagnosis, Verdict
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.held import HeldCall, HeldPart, HeldProbe, HoldLostError
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import StoppedError

_MOST_HOLDS = 200
"""A job that goes on is held once for each fault on each rank."""


class NoCureError(InconclusiveError):
    """With the cure in force, the script goes wrong at the very same call."""


def in_the_job(
    experiments: Experiments, first: Outcome, causes: list[Cause], scope: Scope, notebook: Notebook
) -> Diagnosis:
    """The diagnosis, with whatever proof in the job itself the user has asked for, or costs them nothing."""
    assert notebook.top is not None
    notebook.causes, passing = causes, None
    try:
        if notebook.replay and not notebook.interrupted:
            if notebook.replay.held and not scope.culprit_only and not notebook.capture:
                _try_lasting_cure(notebook)
            if scope.go_on and first.held:
                if own_fault := _go_on(experiments, first, scope, notebook):
                    return own_fault
            else:
                first = _ended(experiments, first, notebook)
                notebook.notes += ["The job could not go on, because it was not held at that call."] * scope.go_on
            passing = _confirm(experiments, first, scope, notebook) if replays.is_affordable(first, scope) else None
    except (StoppedError, KeyboardInterrupt) as stop:
        notebook.interrupted = isinstance(stop, KeyboardInterrupt)
        notebook.notes.append(f"The cure was not seen through in the job: {str(stop) or 'it was interrupted'}.")
    return verdicts.fault(notebook.causes, passing or proof.cured(notebook.top, notebook.causes))


def _try_lasting_cure(notebook: Notebook) -> None:
    """Tries the switches of a workaround while the job is held, since with no capture there will be nowhere else."""
    assert notebook.call_lab is not None and notebook.top is not None
    ids = tuple(id for cause in notebook.causes for id in proof.with_namesakes(cause).lasting_ids)
    with suppress(HoldLostError):
        outcome = notebook.call_lab.run([notebook.top.plan.without(ids)])[0]
        notebook.lasting_cure = ids if outcome.passed and outcome.refused and not outcome.fallbacks else ()


def _ended(experiments: Experiments, first: Outcome, notebook: Notebook) -> Outcome:
    ended = held.as_it_ended(experiments, first)
    if ended.failure is None:
        notebook.notes.append("The job catches this error and goes on. With --go-on it would go on compiled.")
    return first if ended.failure is None else ended


def _go_on(experiments: Experiments, outcome: Outcome, scope: Scope, notebook: Notebook) -> Diagnosis | None:
    """Cures the job wherever it is held, until it ends. Returns a diagnosis if its error proves to be its own."""
    before = 0
    for _ in range(_MOST_HOLDS):
        call = outcome.held
        assert call is not None
        if not call.can_go_on:
            notebook.notes.append(f"The job could not go on, because {call} was cut short and cannot be made again.")
            return None
        if not call.is_redone:
            notebook.notes.append(f"The cure came too late for {call}: the job went on from what that call gave.")
        experiments.progress.question("Does the job run to its end with that off?")
        off = [id for cause in notebook.causes for id in proof.with_namesakes(cause).ids]
        try:
            outcome = experiments.on(HeldProbe(call.id, HeldPart.REST)).once(
                [Plan().watching(Watch.EAGER).without(off)]
            )[0]
        except HoldLostError as stop:
            notebook.notes.append(f"The job could not go on, because {stop}.")
            return None
        if outcome.passed:
            _note(notebook, went_on=True)
            notebook.tally = outcome.tally
            return None
        if outcome.failure and not call.has_graph and _raises_uncompiled(call, outcome.failure):
            if not before:
                return held.as_own_fault(outcome.failure, call.failure, notebook)
            del notebook.causes[before:]
            break
        before = len(notebook.causes)
        if not (outcome.held and _add_causes_of(experiments, outcome, scope, notebook)):
            break
    notebook.notes.append(f"The job went on with the cure, and did not finish: {outcome.void or outcome.failure}")
    return None


def _raises_uncompiled(call: HeldCall, later: Failure) -> bool:
    """Whether the line that Dynamo could not trace has now raised in eager."""
    lines = [{(source.file, source.line) for source in each.source} for each in (call.failure, later)]
    return not later.compiling and not later.in_generated_code and bool(lines[0] & lines[1])


def _confirm(experiments: Experiments, first: Outcome, scope: Scope, notebook: Notebook) -> Plan | None:
    """Starts the script with the causes off until it passes, and returns the plan under which it did."""
    for _ in range(2 * MOST_FAULTS):
        experiments.progress.question("Does the script itself pass with that off?")
        plan = replays.confirming_plan(first, _ids(notebook))
        outcome = experiments.run([plan], fresh=True, hold=True)[0]
        if FailingRun(Plan(), first).judge(plan, outcome) is Answer.PASSES:
            _note(notebook, confirmed=True)
            return plan
        if outcome.failure is None:
            why = outcome.void or next(iter(outcome.fallbacks), "it did not come to that call in the same way")
            notebook.notes.append(f"A fresh start with the culprit off did not fail, but proves nothing: {why}.")
            return None
        if outcome.failure.ending is Ending.TIMEOUT:
            _without_forks(notebook)
            _note(notebook, unfinished=str(outcome.failure))
            return None
        if outcome.held and _add_causes_of(experiments, outcome, scope, notebook):
            continue
        widened = [with_places(experiments, proof.with_namesakes(cause)) for cause in notebook.causes]
        if outcome.held or [cause.ids for cause in widened] == [cause.ids for cause in notebook.causes]:
            break
        notebook.causes = widened
    if _is_the_same_call(first, outcome):
        raise NoCureError(
            f"with {notebook.causes[0]} off, which cures the call, the script still fails ({outcome.failure})"
        )
    return _explain_the_rest(experiments, FailingRun(plan, held.as_it_ended(experiments, outcome)), scope, notebook)


def _add_causes_of(experiments: Experiments, outcome: Outcome, scope: Scope, notebook: Notebook) -> bool:
    """Extends the causes to a call that went wrong with them off. Returns whether they now cover it."""
    assert outcome.held is not None
    causes = notebook.causes
    off = tuple(id for cause in causes for id in (proof.with_namesakes(cause) if scope.go_on else cause).ids)
    call = held.as_call(experiments, outcome.held, HeldPart.GRAPH if outcome.held.has_graph else HeldPart.FRAME, off)
    try:
        experiments.progress.question("Is it the same op in another place?")
        again = call.experiments.run([call.plan])[0]
        if again.passed:  # Another rank has been given the cure, and this one not yet.
            return scope.go_on and bool(again.refused)
        for index, cause in enumerate(causes if again.failure else ()):
            names = set(proof.namesakes(cause)) - set(off)
            if (
                names
                and call.experiments.answer(FailingRun(call.plan, again), call.plan.without(names)) is Answer.PASSES
            ):
                causes[index] = with_places(experiments, proof.with_namesakes(cause))
                return True
        aside = Notebook(outcome)
        more = held.search(experiments, outcome, replace(scope, confirm=False), aside, off)
    except (InconclusiveError, HoldLostError, proof.ForkDisagreesError):
        return False
    if isinstance(more, Diagnosis):
        return False
    causes += more
    notebook.mismatches |= aside.mismatches
    return True


def _explain_the_rest(experiments: Experiments, rest: FailingRun, scope: Scope, notebook: Notebook) -> Plan | None:
    """Searches the whole script for a later failure that no held call shows, and returns the plan that then passes."""
    aside, failure = Notebook(rest.outcome), rest.outcome.failure
    if failure is None:
        return None
    try:
        if failure.ending is not Ending.WRONG and not experiments.run([UNCOMPILED], fresh=True)[0].passed:
            raise InconclusiveError("the script does not pass without the compiler either")
        plan = structs.replace(rest.plan, until=None) if failure.ending is not Ending.WRONG else rest.plan
        if experiments.answer(rest, plan) is not Answer.FAILS:
            raise InconclusiveError("that did not happen again")
        diagnosis = blame(experiments, experiments.scene(plan), scope, aside)
        if diagnosis.verdict is not Verdict.FAULT or diagnosis.proof is None:
            raise InconclusiveError(diagnosis.summary)
    except (InconclusiveError, proof.ForkDisagreesError) as stop:
        notebook.notes.append(f"With the culprit off, the script gets further and then fails ({failure}): {stop}.")
        return None
    notebook.causes += aside.causes
    _note(notebook, confirmed=True)
    return diagnosis.proof.passing


def _is_the_same_call(first: Outcome, later: Outcome) -> bool:
    before, now = (each.tally.fault if each.tally else None for each in (first, later))
    if before and now:
        return (before.function, before.call, before.symptom) == (now.function, now.call, now.symptom)
    return bool(first.failure and later.failure and calls.is_same(later.failure, first.failure))


def _without_forks(notebook: Notebook) -> None:
    """Shows the cure on the capture with no short cut, which the search had left to a start that did not end."""
    if notebook.call_lab and notebook.top and not (notebook.replay and notebook.replay.held):
        cure = proof.cured(notebook.top, notebook.causes)
        proof.show_in_fresh(notebook.call_lab, notebook.top, cure, notebook.call_lab.rerun([], fresh=[cure])[0])


def _ids(notebook: Notebook) -> tuple[str, ...]:
    return tuple(id for cause in notebook.causes for id in cause.ids)


def _note(notebook: Notebook, **proofs: object) -> None:
    assert notebook.replay is not None
    notebook.replay = structs.replace(notebook.replay, **proofs)
