"""Runs each candidate on the script itself, and measures what those that cure it cost."""

import textwrap
from collections.abc import Iterator

from msgspec import structs

from torchblame.investigate.findings import Notebook
from torchblame.investigate.lab import Lab, Scene
from torchblame.investigate.reproduce import far_enough
from torchblame.model.decision import titled
from torchblame.model.diagnosis import Cure, Diagnosis
from torchblame.model.outcome import Outcome
from torchblame.model.plan import Caches, Plan, Watch
from torchblame.model.probing import Variant
from torchblame.model.program import Program, Statement
from torchblame.programs.script import Script, compiled, replay_variant, write_definitions
from torchblame.search.answer import Answer
from torchblame.workarounds.candidates import Change, candidates

SHORTEST_CALL = 200e-6
"""A call that takes fewer seconds than this measures Python, and not the compiled code."""


def verified_cures(lab: Lab, notebook: Notebook, torch: str, *, compare: bool) -> Iterator[tuple[Cure, bool]]:
    """Each cure as it is found, and whether it is the workaround: the first that keeps the rest compiled."""
    assert notebook.first is not None and notebook.first.failure is not None and notebook.top is not None
    first = notebook.first
    # A change might turn a crash into wrong numbers. And the fault may have shown only under a closer comparison.
    watch = tuple(sorted({*notebook.top.plan.watch, *[Watch.EAGER] * compare}))
    plan = Plan(caches=Caches.USER, watch=watch, until=far_enough(first))
    timer, chosen = _Timer(lab, notebook), False
    for change in candidates(notebook, torch):
        lab.progress.question(f"Does it help to {change.description}?")
        if _fails_on_the_capture(lab, notebook, change):
            continue
        trial = lab.on(Variant(prelude=change.code))
        is_workaround = change.keeps_compiling and not chosen
        # The workaround runs first on the caches that the failing run left, and then on what it has added itself.
        plans = [plan, plan] if is_workaround else [plan.using(Caches.EMPTY)]
        if all(_passes(first, each, trial.rerun([each])[0]) for each in plans):
            chosen |= is_workaround
            yield timer.measured(change), is_workaround


def workaround_file(cure: Cure, diagnosis: Diagnosis) -> str:
    culprit = diagnosis.culprits[0]
    sentences = (
        f"A workaround for a fault in torch.compile: {titled(culprit.kind, culprit.name)}.",
        f"What it does: {cure.description}.",
        f"Copy it next to your program, and import it at the top. It was verified with torch {diagnosis.torch}.",
    )
    comment = [f"# {line}" for text in sentences for line in textwrap.wrap(text, 110)]
    return "\n".join([*comment, "", cure.code])


def _fails_on_the_capture(lab: Lab, notebook: Notebook, change: Change) -> bool:
    """A replay costs far less than a run of the script."""
    if notebook.capture is None or notebook.top is None:
        return False
    program, top = notebook.capture.program, notebook.top
    replay = structs.replace(replay_variant(program, lab.prober.tensors), prelude=change.code)
    return lab.on(replay).answer(top, top.plan) is Answer.FAILS


def _passes(first: Outcome, plan: Plan, outcome: Outcome) -> bool:
    return outcome.called_compile and Scene(plan, first).judge(plan, outcome) is Answer.PASSES


class _Timer:
    def __init__(self, lab: Lab, notebook: Notebook) -> None:
        self._lab, self._program = lab, notebook.capture.program if notebook.capture else None

    def measured(self, change: Change) -> Cure:
        cure = Cure(change.description, change.code)
        if self._program is None:
            return structs.replace(cure, unmeasured="speed not measured, as there is no captured call")
        self._lab.progress.question("How fast is it?")
        if (before := self._seconds(self._program, "")) is None:
            return structs.replace(cure, unmeasured="speed not measured, as the call does not run without it")
        if before < SHORTEST_CALL:
            return structs.replace(cure, unmeasured="too short to measure")
        if (after := self._seconds(self._program, change.code)) is None:
            return structs.replace(cure, unmeasured="speed not measured, as the call cannot be repeated")
        return structs.replace(cure, speed=round(before / after, 2))

    def _seconds(self, program: Program, prelude: str) -> float | None:
        clock = Statement("import torchblame.probes.measuring")
        program, script = structs.replace(program, setup=(*program.setup, clock)), Script(lines=["# Timing"])
        tensors = [repr(path) for path in self._lab.prober.tensors]
        run = write_definitions(script, program, tensors, loop="for _ in torchblame.probes.measuring.rounds():")
        script.add(f"{run}({compiled(script, program)})")
        return self._lab.on(structs.replace(script.variant(program), prelude=prelude)).once([Plan()])[0].call_seconds
