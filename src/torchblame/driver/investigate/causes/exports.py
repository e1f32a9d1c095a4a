"""What did export assume, keep or change? Each of these is proven by doing without that alone."""

from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate.causes.errors.limits import cured_by
from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind, Stage, Trait
from torchblame.model.decisions.plan import Rung, Watch
from torchblame.model.failure import Ending
from torchblame.model.front_ends import DRAFT, HINT
from torchblame.model.source import distinct


def broken_assumption(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Blames what export assumed of the inputs, if a call was seen to break it."""
    assumed = [each for each in run.outcome.decisions if each.kind.has(Trait.ASSUMED)]
    if not (broken := [each for each in assumed if each.is_broken and experiments.scope.includes(each.kind)]):
        return None
    experiments.progress.question("Does a call break what export assumed?")
    return _in_export(cured_by(experiments, run, broken))


def refused_export(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Blames the line at which export raises, and looks for a way of exporting that gets past it."""
    ways, refused = run.decisions(Kind.EXPORT_OPTION), [each for each in run.decisions(Kind.EXPORT) if each.is_broken]
    if not (run.failure.compiling and refused):
        return None
    blamed = refused[-1] if refused[-1].ops else _located(experiments, run, refused[-1])
    experiments.progress.question("Can it be exported in another way?")
    for way in ways:
        outcome = experiments.run([plan := run.plan.without([way.id]).watching(Watch.EAGER)])[0]
        for note in outcome.notes:
            experiments.note(note)
        if way.id.endswith(f"/{DRAFT}"):
            continue
        if run.judge(plan, outcome) is Answer.PASSES:
            return Cause((way,), Stage.EXPORT, run, (plan,), is_foretold=True, raised_in=blamed)
        if outcome.failure and outcome.failure.ending is Ending.WRONG:
            experiments.note(f"Although {way.detail}, the program then gives wrong results.")
    cause = _in_export(cured_by(experiments, run, refused))
    return replace(cause, decisions=(blamed,)) if cause and cause.decisions[0].id == blamed.id else cause


def kept_assertion(experiments: Experiments, run: FailingRun) -> Cause | None:
    if run.failure.ending is Ending.WRONG or not (kept := run.decisions(Kind.ASSERTION)):
        return None
    experiments.progress.question("Is it an assertion that export kept?")
    return _in_export(cured_by(experiments, run, kept))


def guilty_decomposition(experiments: Experiments, run: FailingRun) -> Cause | None:
    if not (run.decisions(Kind.EXPORT) and (made := run.decisions(Kind.DECOMPOSITION))):
        return None
    experiments.progress.question("Is it a decomposition of export's?")
    cause = _in_export(cured_by(experiments, run, made))
    return cause and replace(cause, is_foretold=False, proof="fails as it is; passes with only this op left whole")


def guilty_step(experiments: Experiments, run: FailingRun) -> Cause | None:
    """Blames stale Python state, a later step or the export itself, at the first line whose values differ."""
    for kind in filter(experiments.scope.includes, (Kind.BAKED_STATE, Kind.EXPORT_STEP, Kind.EXPORT)):
        if not run.decisions(kind):
            continue
        experiments.progress.question(f"Is it the {kind.value.replace('_', ' ')}?")
        if cause := _in_export(cured_by(experiments, run, run.decisions(kind))):
            located = _located(experiments, run, cause.decisions[0])
            if located != cause.decisions[0] or kind is not Kind.EXPORT:
                return replace(cause, decisions=(located,), is_foretold=False)
            experiments.learn(f"It passes with the original {located.graph}, but no line was seen to differ from that.")
    return None


def _located(experiments: Experiments, run: FailingRun, decision: Decision) -> Decision:
    """Adds where in the module the program first differs from it, or from where on it cannot be made."""
    if decision.ops:
        return decision
    experiments.progress.question("Where in the module?")
    plan = structs.replace(run.plan.at(Rung.DYNAMO), watch=(Watch.KERNELS,))
    hints = (each for each in experiments.once([plan])[0].of(Kind.EXPORT) if each.id.endswith(f"/{HINT}"))
    if (hint := next((each for each in hints if each.graph == decision.graph), None)) is None:
        return decision
    name = hint.name if decision.kind is Kind.EXPORT else f"{decision.name}, at {hint.name}"
    source = distinct([*hint.source, *decision.source])
    return structs.replace(decision, name=name, ops=hint.ops, source=source, detail=hint.detail)


def _in_export(cause: Cause | None) -> Cause | None:
    return cause and replace(cause, stage=Stage.EXPORT)
