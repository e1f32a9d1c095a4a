"""Does the failure need the compiler? Does it survive how probes run: forked, and with the graph caches off?"""

from msgspec import structs

from torchblame.driver.investigate import proof, verdicts
from torchblame.driver.investigate.causes import corruption
from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.investigate.job.elsewhere import why_unexamined
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind, Stage
from torchblame.model.decisions.plan import AS_IT_IS, STORED_ENTRIES, UNCOMPILED, Caches, Plan, Rung, Watch
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.failure import Ending, Failure
from torchblame.model.front_ends import ORIGINAL_RAISES
from torchblame.model.protocol.outcome import Outcome

BASELINE = Plan()
_STALE_ENTRY = Decision(
    Kind.CACHE,
    STORED_ENTRIES,
    "stale entry in the compile cache",
    detail="delete the Inductor cache folder, or point TORCHINDUCTOR_CACHE_DIR at an empty one",
)


def baseline_for(failure: Failure) -> Plan:
    """Returns the plainest plan that can show the failure: only a wrong result needs calls to be compared."""
    return BASELINE.watching(Watch.EAGER) if failure.ending is Ending.WRONG else BASELINE


def far_enough(first: Outcome) -> tuple[str, int] | None:
    """Returns the call that a run must get past, if the first ended at one."""
    if fault := first.tally and first.tally.fault:
        return fault.function, fault.call
    if first.fatal_call:
        return first.fatal_call.function, first.fatal_call.call
    if first.held and first.held.call:
        return first.held.function, first.held.call
    return (first.capture.program.identity.name, first.capture.call) if first.capture else None


def own_fault(experiments: Experiments, run: FailingRun) -> Diagnosis | None:
    """Blames the script if it fails with no compiler too. That is believed only from a fresh process."""
    first, failure = run.outcome, run.failure
    if failure.ending is Ending.WRONG:  # It disagrees with eager, and uncompiled it might run for days.
        experiments.record_rung(Rung.FULL, first)
        return None
    if not first.called_compile and failure.ending is not Ending.TIMEOUT:
        return verdicts.fails_without_compile(failure, "it fails before it ever calls torch.compile")
    experiments.progress.question("Does it pass without the compiler?")
    plain = experiments.run([UNCOMPILED])[0]
    if not plain.passed and not plain.fresh:
        plain = experiments.run([UNCOMPILED], fresh=True)[0]
        experiments.fresh_only = plain.passed
    experiments.record_rung(Rung.NONE, plain)
    experiments.record_rung(Rung.FULL, first)
    if plain.void:
        raise InconclusiveError(f"the run without the compiler proved nothing: {plain.void}")
    if plain.failure is None:
        return None
    if plain.failure.ending is Ending.TIMEOUT:
        raise InconclusiveError(
            f"even without the compiler the script has {plain.failure}", "Run again with a larger --timeout."
        )
    if unexamined := why_unexamined(plain, f"fails ({plain.failure})"):
        raise unexamined
    if first.front_ends and ORIGINAL_RAISES not in plain.notes and not plain.failure.same_as(failure):
        raise InconclusiveError(
            f"without {first.front_ends[-1].value} the script fails in another way ({plain.failure})",
            "It may need the real compiled object there, as when it looks at its graph. Leave that part out.",
        )
    if not plain.failure.same_as(failure):
        # Only if a compiled start still fails as the first did is this the script's doing, and not the rerun's.
        again = experiments.run([BASELINE], fresh=True)[0]
        if again.failure is None or not again.failure.same_as(failure):
            raise _unlike_the_first(again if again.failure else plain)
        experiments.note(f"Compiled, it ends in another way: {failure}")
    return verdicts.fails_without_compile(plain.failure, "it also fails with no compiler at all")


def _unlike_the_first(later: Outcome) -> InconclusiveError:
    return InconclusiveError(
        f"a later start of the script ends in a new way ({later.void or later.failure})",
        "The first start may have left something behind that is not a file here, such as a row in a database or a "
        "port in use. Make the script able to start twice, and run torchblame again.",
    )


def reproduce(experiments: Experiments, first: FailingRun) -> FailingRun:
    """Returns the plainest run that fails as the first did. It is `first` itself if only the user's cache does that."""
    experiments.progress.question("Does it fail again, with the caches off?")
    baseline = structs.replace(baseline_for(first.failure), until=far_enough(first.outcome))
    cached = baseline.using(Caches.EMPTY)
    experiments.record(Findings(baseline=experiments.run([baseline])[0]))
    for fresh in (False, True):
        for plan in (baseline, cached):
            outcome = experiments.run([plan], fresh=fresh)[0]
            if first.judge(plan, outcome) is Answer.FAILS:
                if fresh or experiments.fresh_only:
                    experiments.fresh_only = True
                    experiments.note("A forked or remote probe behaved differently, so each was a fresh process.")
                return FailingRun(plan, outcome)
        if outcome.fresh:
            break
    if outcome.void:
        raise InconclusiveError(f"the script cannot be probed: {outcome.void}")
    again = experiments.rerun([first.plan])[0]
    if first.judge(first.plan, again) is not Answer.FAILS:
        if not again.passed:
            raise _unlike_the_first(again)
        raise experiments.flaky("the script failed once, and then passed")
    compared_in_vain = Watch.EAGER in first.plan.watch and not baseline.watch
    if compared_in_vain and experiments.answer(first, AS_IT_IS) is not Answer.FAILS:
        raise InconclusiveError(
            "the script fails only while its calls are compared with eager, which takes more time and memory",
            "Run again with --check-first or --check-every to compare fewer calls, or with --no-compare.",
            experiments.if_flaky,
        )
    if not outcome.passed:
        raise InconclusiveError(
            f"with empty caches and torchblame's hooks in place, the script ends in another way ({outcome.failure})",
            "Clear the Inductor cache, see how the script fails then, and run torchblame again.",
            "If it fails as it did before, the hooks are at fault: please report that to torchblame.",
        )
    if experiments.answer(first, _cleared(first)) is not Answer.PASSES:
        raise InconclusiveError(
            "the failure goes away when torchblame's hooks are in place, though no decision is switched off",
            "The hooks make Inductor compile in the script's own process. Try without TORCHINDUCTOR_FX_COMPILE_MODE.",
            experiments.if_flaky,
        )
    return first


def stale_entry(experiments: Experiments, run: FailingRun) -> Diagnosis | None:
    """Blames the user's stored entries, if no plainer run than the first has failed."""
    if run.plan.caches is not Caches.USER:
        return None
    stale = Cause((_STALE_ENTRY,), Stage.INDUCTOR, run, (_cleared(run),))
    proof.confirm(experiments, run, [stale], stale.control)
    corruption.warn_of_caches(experiments, run, [stale])
    return verdicts.fault([stale], stale.control)


def _cleared(first: FailingRun) -> Plan:
    return structs.replace(first.plan.cleared(), until=far_enough(first.outcome))
