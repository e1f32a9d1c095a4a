"""Tries each candidate on the script or on its failing call, and measures what those that cure it cost."""

import textwrap
from collections.abc import Iterator

from msgspec import structs

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Cause, Explanation
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.job import calls, replays
from torchblame.driver.investigate.job.reruns import far_enough
from torchblame.driver.search.answer import Answer
from torchblame.driver.workaround.candidates import Edit, candidates, switching_off
from torchblame.model.decisions.decision import titled
from torchblame.model.decisions.plan import Caches, Plan, Watch
from torchblame.model.diagnosis import Cure, Diagnosis
from torchblame.model.programs.capture import Capture
from torchblame.model.programs.program import Program, Statement
from torchblame.model.programs.script import Script, compiled, replay_variant, write_definitions
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Variant

SHORTEST_CALL = 200e-6
"""A call that takes fewer seconds than this measures Python, and not the compiled code."""


def verified_cures(experiments: Experiments, found: Explanation, torch: str) -> Iterator[tuple[Cure, bool]]:
    """Yields each cure as it is found, and whether it is the workaround: the first that keeps the rest compiled.

    They are tried on the script if that may be started again, and otherwise on its one call. A cure for one call
    takes in the culprit's namesakes, since the job may have them in graphs that it never came to.
    """
    first, capture = experiments.findings.first, found.capture
    assert first is not None
    on_script = found.replay is None or found.replay.confirmed
    found = found if on_script else found.with_each(Cause.with_namesakes)
    # A change might turn a crash into wrong numbers. And the fault may have shown only under a closer comparison.
    plan = Plan(watch=found.run.plan.watch)
    plan = plan.watching(Watch.EAGER) if experiments.scope.compare else plan
    captured = calls.failing(replays.as_call(experiments, capture)) if capture else None
    if not (on_script or captured):
        if found.lasting_cure == tuple(id for cause in found.causes for id in cause.lasting_ids):
            for change in switching_off(found.causes, torch):
                yield structs.replace(_measured(experiments, capture, change), tried_on="the held call"), True
        return
    chosen = False
    ladder = () if first.front_ends else experiments.findings.ladder  # Only torch.compile can be made to stop early.
    for change in candidates(found, ladder, torch):
        experiments.progress.question(f"Does it help to {change.description}?")
        answer = None
        if capture and captured:
            replay = structs.replace(replay_variant(capture.program, experiments.prober.tensors), prelude=change.code)
            answer = experiments.on(replay).answer(captured[1], plan)
        is_workaround = change.keeps_compiling and not chosen
        if on_script:
            is_cure = answer is not Answer.FAILS and _cures_the_script(experiments, first, plan, change, is_workaround)
        else:
            is_cure = answer is Answer.PASSES
        if is_cure:
            chosen |= is_workaround
            cure = _measured(experiments, capture, change)
            yield cure if on_script else structs.replace(cure, tried_on="the captured call"), is_workaround


def workaround_file(cure: Cure, diagnosis: Diagnosis) -> str:
    culprit = diagnosis.culprits[0]
    sentences = (
        f"A workaround for a fault in {diagnosis.front_end.value}: {titled(culprit.kind, culprit.name)}.",
        f"What it does: {cure.description}.",
        "Copy it next to your program, and import it at the top.",
        f"It was verified on {cure.tried_on}, with torch {diagnosis.torch}.",
    )
    comment = [f"# {line}" for text in sentences for line in textwrap.wrap(text, 110)]
    return "\n".join([*comment, "", cure.code])


def _cures_the_script(experiments: Experiments, first: Outcome, plan: Plan, change: Edit, is_workaround: bool) -> bool:
    """Whether the script passes with it. A workaround must, on the failing run's caches and then on its own."""
    plan, trial = structs.replace(plan, until=far_enough(first)), experiments.on(Variant(prelude=change.code))
    for each in [plan.using(Caches.USER)] * 2 if is_workaround else [plan.using(Caches.EMPTY)]:
        outcome = trial.rerun([each])[0]
        if not outcome.called_compile or FailingRun(each, first).judge(each, outcome) is not Answer.PASSES:
            return False
    return True


def _measured(experiments: Experiments, capture: Capture | None, change: Edit) -> Cure:
    cure = Cure(change.description, change.code)
    if capture is None:
        return structs.replace(cure, unmeasured="speed not measured, as there is no captured call")
    experiments.progress.question("How fast is it?")
    plain = _timed(experiments, capture.program, "")
    if (before := plain.call_seconds) is None:
        return structs.replace(cure, unmeasured="speed not measured, as the call does not run without it")
    if before < SHORTEST_CALL:
        return structs.replace(cure, unmeasured="speed not measured, as the call takes under 0.2 ms")
    changed = plain if plain.was_busy else _timed(experiments, capture.program, change.code)
    if (after := changed.call_seconds) is None:
        return structs.replace(cure, unmeasured="speed not measured, as the call cannot be repeated")
    if changed.was_busy:
        return structs.replace(cure, unmeasured="speed not measured, as the machine was busy")
    return structs.replace(cure, speed=round(before / after, 2))


def _timed(experiments: Experiments, program: Program, prelude: str) -> Outcome:
    clock = Statement("import torchblame.target.timing")
    program, script = structs.replace(program, setup=(*program.setup, clock)), Script(lines=["# Timing"])
    tensors = [repr(path) for path in experiments.prober.tensors]
    run = write_definitions(script, program, tensors, loop="for _ in torchblame.target.timing.rounds():")
    script.add(f"{run}({compiled(script, program)})")
    timed = structs.replace(script.variant(program), prelude=prelude)
    return experiments.on(timed).once([Plan()])[0]
