"""Takes a cure that holds for one call back to the job: the held job goes on with it, or a new start is given it.

Whatever the job then runs into, the causes that have been proven stay.
"""

from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from torchblame.debug_log import swallowed
from torchblame.driver.investigate import proof
from torchblame.driver.investigate.causes.proving import MOST_FAULTS, with_places
from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.explanation import Cause, Conclusion, Explanation
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.investigate.job import calls, held, replays
from torchblame.driver.investigate.job.whole_script import WHOLE_SCRIPT
from torchblame.driver.investigate.loop import first_conclusion
from torchblame.driver.investigate.proof import DEAD_ENDS
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.plan import UNCOMPILED, Plan, Watch
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.held import HeldCall, HeldPart, HeldProbe, HoldLostError
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import StoppedError

_MOST_HOLDS = 200
"""A job that goes on is held once for each fault on each rank."""


class NoCureError(InconclusiveError):
    """With the cure in force, the script goes wrong at the very same call."""


def in_the_job(experiments: Experiments, first: Outcome, found: Explanation) -> Conclusion:
    """Adds whatever proof in the job itself the user has asked for, or costs them nothing."""
    if not found.replay or experiments.findings.interrupted:
        return found
    scope, job = experiments.scope, _CuredJob(experiments, found)
    try:
        if found.replay.held and not scope.culprit_only and not found.capture:
            job.try_lasting_cure()
        if scope.go_on and first.held:
            if own_fault := job.go_on(first):
                return own_fault
        else:
            if (ended := held.as_it_ended(experiments, first)).failure:
                first = ended
            else:
                experiments.note("The job catches this error and goes on. With --go-on it would go on compiled.")
            if scope.go_on:
                experiments.note("The job could not go on, because it was not held at that call.")
        if replays.is_affordable(first, scope):
            job.confirm(first)
    except (StoppedError, KeyboardInterrupt) as stop:
        experiments.record_stop(stop)
        experiments.note(f"The cure was not seen through in the job: {str(stop) or 'it was interrupted'}.")
    return job.found


class _CuredJob:
    """The job with the causes off. `found` is always the best explanation so far, so a stop loses nothing."""

    def __init__(self, experiments: Experiments, found: Explanation) -> None:
        self._experiments, self.found = experiments, found

    def try_lasting_cure(self) -> None:
        """Tries the switches of a workaround while the job is held, since with no capture there is nowhere else."""
        assert self.found.on_the_call is not None
        ids = tuple(id for cause in self.found.causes for id in cause.with_namesakes().lasting_ids)
        with suppress(HoldLostError):
            outcome = self.found.on_the_call.run([self.found.run.plan.without(ids)])[0]
            if outcome.passed and outcome.refused and not outcome.fallbacks:
                self.found = replace(self.found, lasting_cure=ids)

    def go_on(self, outcome: Outcome) -> Diagnosis | None:
        """Cures the job wherever it is held, until it ends. Returns a diagnosis if its error proves to be its own."""
        experiments, before = self._experiments, None
        for _ in range(_MOST_HOLDS):
            call = outcome.held
            assert call is not None
            if not call.can_go_on:
                experiments.note(f"The job could not go on, because {call} was cut short and cannot be made again.")
                return None
            if not call.is_redone:
                experiments.note(f"The cure came too late for {call}: the job went on from what that call gave.")
            experiments.progress.question("Does the job run to its end with that off?")
            plan = Plan().watching(Watch.EAGER).without(self.found.with_each(Cause.with_namesakes).ids)
            try:
                outcome = experiments.on(HeldProbe(call.id, HeldPart.REST)).once([plan])[0]
            except HoldLostError as stop:
                experiments.note(f"The job could not go on, because {stop}.")
                return None
            if outcome.passed:
                self.found = replace(self._shown(went_on=True), tally=outcome.tally)
                return None
            if outcome.failure and not call.has_graph and _raises_uncompiled(call, outcome.failure):
                if before is None:
                    return held.as_own_fault(experiments, outcome.failure, call.failure)
                self.found = before
                break
            before = self.found
            if not (outcome.held and self._add_causes_of(outcome)):
                break
        experiments.note(f"The job went on with the cure, and did not finish: {outcome.void or outcome.failure}")
        return None

    def confirm(self, first: Outcome) -> None:
        """Starts the script with the causes off until it passes."""
        experiments = self._experiments
        for _ in range(2 * MOST_FAULTS):
            experiments.progress.question("Does the script itself pass with that off?")
            plan = replays.confirming_plan(first, self.found.ids)
            outcome = experiments.run([plan], fresh=True, hold=True)[0]
            if FailingRun(Plan(), first).judge(plan, outcome) is Answer.PASSES:
                self.found = replace(self._shown(confirmed=True), passing=plan)
                return
            if outcome.failure is None:
                why = outcome.void or next(iter(outcome.fallbacks), "it did not come to that call in the same way")
                experiments.note(f"A fresh start with the culprit off did not fail, but proves nothing: {why}.")
                return
            if outcome.failure.ending is Ending.TIMEOUT:
                self._show_without_forks()
                self.found = self._shown(unfinished=str(outcome.failure))
                return
            if outcome.held and self._add_causes_of(outcome):
                continue
            widened = self.found.with_each(self._widened)
            if outcome.held or widened.ids == self.found.ids:
                break
            self.found = widened
        if _is_the_same_call(first, outcome):
            raise NoCureError(
                f"with {self.found.causes[0]} off, which cures the call, the script still fails ({outcome.failure})"
            )
        self._explain_the_rest(FailingRun(plan, held.as_it_ended(experiments, outcome)))

    def _add_causes_of(self, outcome: Outcome) -> bool:
        """Extends the causes to a call that went wrong with them off. Returns whether they now cover it."""
        assert outcome.held is not None
        experiments, scope, causes = self._experiments, self._experiments.scope, list(self.found.causes)
        off = self.found.with_each(Cause.with_namesakes).ids if scope.go_on else self.found.ids
        whole = HeldPart.EXPORT if outcome.held.has_export else HeldPart.FRAME
        part = HeldPart.GRAPH if outcome.held.has_graph else whole
        call = held.as_call(experiments, outcome.held, part, off)
        aside = experiments.aside(Findings(outcome), replace(scope, confirm=False))
        try:
            experiments.progress.question("Is it the same op in another place?")
            again = FailingRun(call.plan, call.experiments.run([call.plan])[0])
            if again.outcome.passed:  # Another rank has been given the cure, and this one not yet.
                return scope.go_on and bool(again.outcome.refused)
            for index, cause in enumerate(causes if again.outcome.failure else ()):
                names = set(cause.namesakes) - set(off)
                if names and call.experiments.answer(again, call.plan.without(names)) is Answer.PASSES:
                    causes[index] = self._widened(cause)
                    self.found = replace(self.found, causes=tuple(causes))
                    return True
            more = held.search(aside, outcome, off)
        except DEAD_ENDS:
            swallowed("searching a later call")
            return False
        if isinstance(more, Diagnosis):
            return False
        self.found = replace(self.found, causes=(*causes, *more.causes))
        experiments.record(Findings(mismatches=aside.findings.mismatches))
        return True

    def _explain_the_rest(self, rest: FailingRun) -> None:
        """Searches the whole script for a later failure that no held call shows."""
        aside, failure = self._experiments.aside(Findings(rest.outcome)), rest.outcome.failure
        if failure is None:
            return
        try:
            if failure.ending is not Ending.WRONG and not aside.run([UNCOMPILED], fresh=True)[0].passed:
                raise InconclusiveError("the script does not pass without the compiler either")
            plan = structs.replace(rest.plan, until=None) if failure.ending is not Ending.WRONG else rest.plan
            if (again := aside.still_failing(rest, plan)) is None:
                raise InconclusiveError("that did not happen again")
            more = first_conclusion(WHOLE_SCRIPT, aside, again)
            if isinstance(more, Diagnosis):
                raise InconclusiveError(more.summary)
        except (InconclusiveError, proof.ForkDisagreesError) as stop:
            self._experiments.note(f"With the culprit off, the script gets further and then fails ({failure}): {stop}.")
            return
        self.found = replace(self._shown(confirmed=True), causes=(*self.found.causes, *more.causes), passing=more.cure)

    def _show_without_forks(self) -> None:
        """Shows the cure on the capture with no short cut, which the search had left to a start that did not end."""
        found, call = self.found, self.found.on_the_call
        if call and not call.is_held:
            proof.show_in_fresh(call, found.run, found.cure, call.rerun([], fresh=[found.cure])[0])

    def _widened(self, cause: Cause) -> Cause:
        return with_places(self._experiments, cause.with_namesakes())

    def _shown(self, **proofs: object) -> Explanation:
        assert self.found.replay is not None
        return replace(self.found, replay=structs.replace(self.found.replay, **proofs))


def _raises_uncompiled(call: HeldCall, later: Failure) -> bool:
    """Whether the line that Dynamo could not trace has now raised in eager."""
    lines = [{(source.file, source.line) for source in each.source} for each in (call.failure, later)]
    return not later.compiling and not later.in_generated_code and bool(lines[0] & lines[1])


def _is_the_same_call(first: Outcome, later: Outcome) -> bool:
    before, now = (each.tally.fault if each.tally else None for each in (first, later))
    if before and now:
        return (before.function, before.call, before.symptom) == (now.function, now.call, now.symptom)
    return bool(first.failure and later.failure and calls.is_same(later.failure, first.failure))
