"""Does the failure survive the way in which probes are run: forked, and with the graph caches off?"""

from torchblame.investigate.findings import Cause, Notebook
from torchblame.investigate.lab import InconclusiveError, Lab, Scene
from torchblame.model.decision import Decision, Kind, Stage, decision_id
from torchblame.model.outcome import Outcome
from torchblame.model.plan import UNCOMPILED, Caches, Plan
from torchblame.search.answer import Answer
from torchblame.search.minimise import smallest_cure

BASELINE = Plan()
STORED_ENTRIES = Decision(
    Kind.CACHE,
    decision_id(Kind.CACHE, "stored"),
    "stale entry in the compile cache",
    detail="delete the Inductor cache folder, or point TORCHINDUCTOR_CACHE_DIR at an empty one",
)


def uncompiled(lab: Lab) -> Outcome:
    """The outcome with no compiler. A failure is believed only from a fresh process."""
    lab.progress.question("Does it pass without the compiler?")
    outcome = lab.run([UNCOMPILED, BASELINE][: lab.width])[0]
    if not outcome.passed and not outcome.fresh:
        outcome = lab.run([UNCOMPILED], fresh=True)[0]
        lab.fresh_only = outcome.passed
    return outcome


def reproduce(lab: Lab, first: Scene, notebook: Notebook) -> Scene:
    """The plainest scene that fails as the first run did. It is `first` itself if only the user's cache does that."""
    lab.progress.question("Does it fail again, with the caches off?")
    cached = BASELINE.using(Caches.EMPTY)
    notebook.baseline = lab.run([BASELINE])[0]
    for fresh in (False, True):
        for plan in (BASELINE, cached):
            outcome = lab.run([plan], fresh=fresh)[0]
            if first.judge(plan, outcome) is Answer.FAILS:
                if fresh or lab.fresh_only:
                    lab.fresh_only = True
                    notebook.notes.append("A forked process behaved differently, so each probe was a fresh process.")
                return Scene(plan, outcome)
        if outcome.fresh:
            break
    if outcome.void:
        raise InconclusiveError(f"the script cannot be probed: {outcome.void}")
    again = lab.rerun([first.plan])[0]
    if first.judge(first.plan, again) is not Answer.FAILS:
        raise lab.flaky(f"the script failed once, and then {'passed' if again.passed else 'ended in another way'}")
    if not outcome.passed:
        raise InconclusiveError(
            f"with empty caches the script ends in another way ({outcome.failure})",
            "Clear the Inductor cache, see how the script fails then, and run torchblame again.",
        )
    return first


def stale_entry(first: Scene) -> Cause:
    return Cause((STORED_ENTRIES,), Stage.INDUCTOR, first, (first.plan.using(Caches.EMPTY),))


def guilty_cache(lab: Lab, scene: Scene) -> Cause | None:
    """For a failure that needs the graph caches on, although they start empty."""
    caches = {decision.id: decision for decision in scene.decisions(Kind.CACHE)}
    lab.progress.question("Which cache?")
    ids = smallest_cure(list(caches), lab.asker(scene, scene.plan.without), width=lab.width)
    if ids is None:
        return None
    stage = Stage.AOT_AUTOGRAD if ids[0] == next(iter(caches)) else Stage.INDUCTOR
    return Cause(tuple(caches[id] for id in ids), stage, scene, (scene.plan.without(ids),))
