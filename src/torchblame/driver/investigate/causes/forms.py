"""Is the kernel right in another form, launch configuration or template?

No form is safer than the others, so these kinds cannot be switched off as a layer: that would put a right kernel into
the wrong form. They are tried once the layers have left as few kernels as can fail.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.search.answer import Answer
from torchblame.driver.search.minimise import smallest_cure
from torchblame.model.decisions.decision import Decision, choice_id, choice_in
from torchblame.model.decisions.kinds import Kind, Stage, Trait, kinds_with

RIVALS_TRIED = 3
"""If this many other choices are wrong too, the choice is not the cause."""


def form_first(experiments: Experiments, top: FailingRun, cause: Cause) -> Iterator[Cause]:
    """Yields the cause, or first the form in which its kernel goes wrong, with the cause as what that needs."""
    is_asked = cause.kind.has(Trait.COMPUTES_OPS | Trait.SHAPES_LOOPS) and not cause.kind.has(Trait.ONE_OF_SEVERAL)
    form = guilty_form(experiments, cause.witness, cause.decisions) if is_asked else None
    if form and cause.kind is Kind.INPLACE:  # Whether a kernel reads what it has overwritten depends on its form.
        cause = cause.needing(form.decisions)
    elif form and (_cures(experiments, top, form) or not _cures(experiments, top, cause)):
        yield replace(form, is_foretold=cause.is_foretold).needing([*cause.decisions, *cause.conditions])
    yield cause


def guilty_form(experiments: Experiments, run: FailingRun, kept: Sequence[Decision] = ()) -> Cause | None:
    """Finds what to change in the run's kernels so that it passes, while the decisions in `kept` are still made."""
    by_name: dict[str, list[Decision]] = defaultdict(list)
    tuned: list[Decision] = []
    for kind in reversed(kinds_with(Trait.ONE_OF_SEVERAL)):
        for each in reversed(run.decisions(kind)) if experiments.scope.includes(kind) else ():
            (tuned if each.choices else by_name[each.name]).append(each)
    if not tuned and not by_name:
        return None
    experiments.progress.question("Is its kernel right in another form, or with another launch configuration?")
    switch = _Switch(experiments, run, kept)
    switch.answers([[each.id for each in group] for group in by_name.values()])
    found = [cause for group in by_name.values() if (cause := _guilty_among(switch, group))]
    if choice := _guilty_choice(switch, tuned):
        # A form that is wrong may happen to be right with a few block sizes.
        is_rare = 2 * len(choice.ids) <= len(choice.decisions[0].choices)
        found.insert(0 if is_rare else len(found), choice)
    return found[0].needing(each.decisions[0] for each in found[1:]) if found else None


class _Switch:
    """Asks whether a run passes with some decisions off. A pass is void if it takes away those that are to be kept."""

    def __init__(self, experiments: Experiments, run: FailingRun, kept: Sequence[Decision]) -> None:
        self.experiments, self.run, self._kept = experiments, run, {each.id for each in kept}

    def answers(self, switches: Sequence[Sequence[str]]) -> list[Answer]:
        plans = [self.run.plan.without(ids) for ids in switches]
        return [
            Answer.VOID if outcome.passed and self._kept - {each.id for each in outcome.decisions} else answer
            for answer, outcome in zip(
                self.experiments.answers(self.run, plans), self.experiments.run(plans), strict=True
            )
        ]

    def fewest(self, switches: dict[str, list[str]]) -> tuple[str, ...]:
        """Returns the keys of the fewest switches that cure the run, if any do."""

        def ask(sets: Sequence[frozenset[str]]) -> list[Answer]:
            return self.answers([[id for key in keys for id in switches[key]] for keys in sets])

        return smallest_cure(list(switches), ask, width=self.experiments.width) or ()


def _guilty_among(switch: _Switch, group: Sequence[Decision]) -> Cause | None:
    if not (ids := switch.fewest({each.id: [each.id] for each in group})):
        return None
    first = next(each for each in group if each.id == ids[0])
    return Cause((first,), Stage.INDUCTOR, switch.run, (switch.run.plan.without(ids),), alike=ids[1:])


def _guilty_choice(switch: _Switch, tuned: Sequence[Decision]) -> Cause | None:
    """Gives every kernel its first other choice, then its second, and so on, until the run passes."""
    for turn in range(RIVALS_TRIED):
        rivals = {each.id: [name for name in each.choices if name != choice_in(each.id)][turn:] for each in tuned}
        forcing = {each.id: _all_but(each, rivals[each.id][0]) for each in tuned if rivals[each.id]}
        if ids := switch.fewest(forcing):
            guilty = next(each for each in tuned if each.id == ids[0])
            return _sorted_out(switch, guilty, [id for other in ids[1:] for id in forcing[other]])
    return None


def _sorted_out(switch: _Switch, guilty: Decision, others_off: Sequence[str]) -> Cause | None:
    """Tries each choice of one kernel alone. The cause takes in all that are not seen to be right."""
    switches = [[*others_off, *_all_but(guilty, name)] for name in guilty.choices]
    answers = dict(zip(guilty.choices, switch.answers(switches), strict=True))
    right = [name for name, answer in answers.items() if answer is Answer.PASSES]
    wrong = [name for name, answer in answers.items() if answer is Answer.FAILS]
    if not wrong:
        return None
    if choice_in(guilty.id) not in wrong:  # It only stood for the others, one of which failed while being tried.
        outcome = switch.experiments.run([switch.run.plan.without(switches[guilty.choices.index(wrong[0])])])[0]
        guilty = next((each for each in outcome.decisions if each.id == choice_id(guilty.id, wrong[0])), guilty)
    also_wrong = [name for name in wrong if name != choice_in(guilty.id)]
    detail = f"right with {_listed(right)}" + (f"; wrong too with {_listed(also_wrong)}" if also_wrong else "")
    also_off = [*(choice_id(guilty.id, name) for name in guilty.choices if name not in right), *others_off]
    control = switch.run.plan.without(also_off)
    if switch.experiments.answer(switch.run, control) is not Answer.PASSES:
        return None
    also_off = [id for id in also_off if id != guilty.id]
    return Cause(
        (structs.replace(guilty, detail=detail),), Stage.INDUCTOR, switch.run, (control,), also_off=(*also_off,)
    )


def _all_but(decision: Decision, choice: str) -> list[str]:
    return [choice_id(decision.id, name) for name in decision.choices if name != choice]


def _listed(choices: Sequence[str]) -> str:
    more = f" and {len(choices) - RIVALS_TRIED} more" if len(choices) > RIVALS_TRIED else ""
    return " or ".join(f"({name.replace(',', ', ')})" for name in choices[:RIVALS_TRIED]) + more


def _cures(experiments: Experiments, top: FailingRun, cause: Cause) -> bool:
    """Whether the whole run passes with it off, or with it and all like it."""
    plans = [top.plan.without(each.ids) for each in (cause, cause.with_namesakes())]
    return any(experiments.answer(top, plan) is Answer.PASSES for plan in plans)
