"""What a second run of the job, with the switches in force, shows about each of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from torchblame.driver.investigate.speed.figures import duration
from torchblame.driver.investigate.speed.lead import Lead, slows_the_steps
from torchblame.driver.investigate.speed.verdicts import leads_in
from torchblame.model.speed.account import Account, Function
from torchblame.model.speed.diagnosis import GRAPH_BREAK, Basis, Cost, Switch
from torchblame.model.speed.ratios import Ratio, ratio_of

_GAIN = 1.15
"""Two runs differ by more than two neighbouring calls do, so a gain must be clear of this."""


@dataclass(frozen=True)
class Trial:
    leads: list[Lead]
    gain: str = ""
    """Empty unless the switches helped."""


def wants_a_trial(lead: Lead) -> bool:
    return bool(lead.cost.switch) and not lead.cost.is_cured and (lead.matters or lead.is_worth_trying)


def switches_to_try(leads: Sequence[Lead]) -> list[Switch]:
    """Takes in those that are known to help, since they all go into one workaround."""
    wanted = (each for each in leads if wants_a_trial(each) or (each.matters and each.cost.is_cured))
    return list(dict.fromkeys(each.cost.switch for each in wanted if each.cost.switch))


def refused(leads: Sequence[Lead], why: str) -> Trial:
    return Trial([_with(each, tried=why) if wants_a_trial(each) else each for each in leads])


def judged(leads: Sequence[Lead], before: Account, after: Account) -> Trial:
    later = leads_in(after)
    left = {_identity(each.cost) for each in later}
    given_up = {each.cost.name: each.cost for each in later if each.gives_up}
    gone = [e for e in leads if wants_a_trial(e) and _identity(e.cost) not in left and e.cost.name not in given_up]
    steps, seconds = _steps(before, after)
    graphs = [sum(bool(each.graphs) for each in account.compiles) for account in (before, after)]
    is_faster = steps is not None and steps.low > _GAIN
    spared = sum(each.cost.seconds for each in gone if each.cost.kind != GRAPH_BREAK) if graphs[1] < graphs[0] else 0.0
    compiles_less = spared > max(0.0, seconds * (1 / steps.value - 1) if steps else 0.0)
    facts = [f"steps are {steps} times as fast"] if steps else []
    facts.append(f"graphs compiled: {graphs[1]} in place of {graphs[0]}, in {duration(after.compile_seconds)}")
    helps = bool(gone) and (is_faster or compiles_less)
    gain = "; ".join(facts)
    # The time of a step is known for all the switches together.
    is_alone = len(switches_to_try(leads)) == 1

    def revised(lead: Lead) -> Lead:
        if not wants_a_trial(lead):
            return lead
        if _identity(lead.cost) in left:
            return _with(lead, tried="it does not take this away")
        if following := given_up.get(lead.cost.name):
            place = "".join(f", at line {each.line}: {each.text}" for each in following.source[:1])
            return _with(lead, tried=f"it is not enough, since another break follows{place}")
        is_cured = is_faster if lead.cost.kind == GRAPH_BREAK else helps
        together = "" if is_alone else "with the other switches, "
        lead = _with(lead, tried=together + (gain if is_cured else f"it does not help: {gain}"), is_cured=is_cured)
        # If the break is why nothing at all was compiled, one start that is no faster does not clear it.
        is_free = steps is not None and steps.high < _GAIN and graphs[0] > 0
        if lead.cost.kind == GRAPH_BREAK and is_alone and steps and (is_faster or is_free):
            saved = seconds * (1 - 1 / steps.value) if is_faster else 0.0
            return replace(_with(lead, seconds=saved, basis=Basis.MEASURED), matters=slows_the_steps(before, saved))
        return lead

    return Trial([revised(each) for each in leads], gain if helps else "")


def _with(lead: Lead, **changes: object) -> Lead:
    return replace(lead, cost=structs.replace(lead.cost, **changes))


def _identity(cost: Cost) -> object:
    return cost.kind, cost.source[:1], cost.details[0] if cost.kind == GRAPH_BREAK else cost.name


def _steps(before: Account, after: Account) -> tuple[Ratio | None, float]:
    """Compares like-numbered steps of the function that is called most. Also returns what all of them took before."""
    first = max(before.functions, key=lambda each: each.calls)
    second = next((each for each in after.functions if (each.name, each.source) == (first.name, first.source)), None)
    steps = (second or Function("", ())).steps
    return ratio_of((first.steps[n], steps[n]) for n in first.steps.keys() & steps.keys()), before.running_seconds
