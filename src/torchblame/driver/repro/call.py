"""Shrinks a captured call: its ops, then what surrounds it, its values and its sizes."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.explanation import Explanation
from torchblame.driver.repro import cuts, inputs, tuning
from torchblame.driver.repro.drafts import Draft, is_narrow, repro_script
from torchblame.driver.repro.shrinking import NoReproError, Shrinker, Test, chunks
from torchblame.model.checks.comparison import Difference, DifferenceKind
from torchblame.model.decisions.plan import UNCOMPILED
from torchblame.model.environment import as_statements, steering_variables
from torchblame.model.front_ends import FrontEnd
from torchblame.model.programs.program import Input, Program, Sample, Statement, Step
from torchblame.model.programs.script import Script, draws, is_stored, write_definitions
from torchblame.model.protocol.probing import Variant
from torchblame.model.results import REPRO, REPRO_DATA

_OTHER_TOLERANCES = ("rtol=1e-5, atol=1e-6", "rtol=1e-1, atol=1e-1", "rtol=1e-3, atol=0, equal_nan=True")
_OTHER_NARROW_TOLERANCES = ("rtol=1e-2, atol=1e-2", "rtol=1e-1, atol=1e-1", "rtol=1e-2, atol=1e-5, equal_nan=True")
_FINEST_TOLERANCE = "rtol=1e-6, atol=1e-8"
"""For a small update to a large state."""


class CallReduction:
    def __init__(self, experiments: Experiments, test: Test, program: Program, scratch: Path, deadline: float) -> None:
        self._experiments, self._test, self._program, self._scratch = experiments, test, program, scratch
        self._tensors = list(experiments.prober.tensors)
        self.shrinker = Shrinker(experiments, test, self._variant, deadline)

    def shrink(self, difference: Difference | None) -> None:
        program, cause = self._program, self._test.cause
        samples, file = self._sampled(program)
        self._tensors.append(file)
        whole = _first_draft(program, difference)
        lines = {source for decision in cause.decisions for source in decision.source}
        self._experiments.progress.question("How small can the repro get?")
        tolerances = *(_OTHER_NARROW_TOLERANCES if is_narrow(program) else _OTHER_TOLERANCES), _FINEST_TOLERANCE
        if not self.shrinker.first(cuts.neighbourhoods(whole, samples, lines, cause.ids)) and not self.shrinker.first(
            replace(whole, tolerance=tolerance) for tolerance in tolerances
        ):
            raise NoReproError("a plain comparison of the captured call with eager does not show the fault")
        self.shrinker.exhaust(
            [
                partial(cuts.fewer_steps, samples=samples),
                cuts.fewer_outputs,
                cuts.shorter_lists,
                partial(cuts.bypassed_steps, samples=samples),
                partial(inputs.seeded, samples=samples),
                _less_around,
                partial(inputs.plainer, samples=samples),
                cuts.shorter_bodies,
                inputs.smaller,
            ]
        )

    def finished(self, title: str, front_end: FrontEnd) -> tuple[Variant, int]:
        """Returns the best draft as a script that needs at most a file of values beside it, and its number of ops."""
        draft = self.shrinker.best
        assert draft is not None
        # Every probe inherits these, so none could show that they are needed.
        inherited = [Statement(text) for text in as_statements(steering_variables())]
        own = [each for each in draft.program.setup if each not in inherited]
        cause = self._test.cause
        draft = draft.with_(setup=(*inherited, *own, *tuning.same_winner(cause.decisions, cause.conditions)))
        beside: tuple[tuple[str, str], ...] = ()
        if stored := [Input(e.name, form=e.form, cropped=e.cropped) for e in draft.program.inputs if is_stored(e)]:
            samples, file = self._sampled(Program(draft.program.identity, tuple(stored), (), (), ()), keep_inputs=True)
            draft = draft.with_inputs([inputs.standing_alone(each, samples) for each in draft.program.inputs])
            if any(map(is_stored, draft.program.inputs)):
                beside = ((REPRO_DATA, file),)
                draft = draft.with_(setup=(Statement("from pathlib import Path"), *draft.program.setup))
                title += f"\n\n{REPRO_DATA} holds values from the original run, which may be private.\n"
        path = f'Path(__file__).with_name("{REPRO_DATA}")'
        script = repro_script(cuts.with_short_names(draft), [path], title, front_end)
        variant = structs.replace(script.variant(draft.program), name=REPRO, beside=beside, disguise=None)
        return variant, len(draft.program.steps)

    def _variant(self, draft: Draft) -> Variant:
        return repro_script(draft, [repr(path) for path in self._tensors]).variant(draft.program)

    def _sampled(self, program: Program, *, keep_inputs: bool = False) -> tuple[dict[str, Sample], str]:
        """Runs the program eagerly, and returns a sample of each input and step, and the file of their values."""
        # The file does not outlive this run, so a journal must not take a later run's probes for these.
        file = str(self._scratch / f"values-{uuid.uuid4().hex}.pt")
        arguments = tuple(each.name for each in program.inputs)
        taking = [Step("", "", f"sampler.take({name!r}, {name}, keep={keep_inputs})", (name,)) for name in arguments]
        for step in program.steps:
            taking.append(step)
            if step.op != "setitem":  # That is a statement, and has no value.
                names = [step.name, *cuts.filled_by(program, step)]
                taking += [Step("", "", f"sampler.take({name!r}, {name})", (name,)) for name in names]
        setup = (
            Statement("import torchblame.target.timing"),
            Statement(f"sampler = torchblame.target.timing.Sampler(limited={not keep_inputs})"),
        )
        program = structs.replace(
            program, steps=tuple(taking), arguments=arguments, gradients=(), setup=(*program.setup, *setup)
        )
        script = Script(lines=["# Sampling"])
        run = write_definitions(script, program, [repr(path) for path in self._tensors])
        script.add(f"{run}({script.function})\nsampler.save({file!r})")
        outcome = self._experiments.on(script.variant(program)).once([UNCOMPILED])[0]
        if not outcome.passed:
            raise NoReproError(f"the values of the call could not be read: {outcome.void or outcome.failure}")
        return outcome.samples, file


def whole_call(experiments: Experiments, found: Explanation) -> Variant:
    """Returns the captured call as it is, with a comparison that needs only torch."""
    assert found.capture is not None
    program, tally = found.capture.program, found.run.outcome.tally
    draft = _first_draft(program, tally.fault if tally else None)
    script = repro_script(draft, [repr(path) for path in experiments.prober.tensors], front_end=program.front_end)
    return structs.replace(script.variant(draft.program), disguise=None)


def _first_draft(program: Program, difference: Difference | None) -> Draft:
    """Returns the whole call as a draft, whose eager and compiled runs draw the same random numbers from one seed."""
    settings = program.settings
    if draws(program):
        settings += ("torch._inductor.config.fallback_random = True",)
    program = structs.replace(
        program, generators=(), settings=settings, imports=(*program.imports, "torch._inductor.config")
    )
    return Draft(program, aspect=difference.aspect if difference else DifferenceKind.VALUES)


def _less_around(draft: Draft) -> Iterator[Draft]:
    """Yields drafts with less set-up, fewer settings and contexts, or no comparison of the arguments."""
    program = draft.program
    if draft.compares_arguments:
        yield replace(draft, compares_arguments=False)
    for part in ("setup", "settings", "keywords", "within"):
        items = getattr(program, part)
        for chunk in chunks(items):
            yield draft.with_(**{part: tuple(item for item in items if item not in chunk)})
    if any(step.within for step in program.steps):
        yield draft.with_(steps=tuple(structs.replace(step, within=()) for step in program.steps))
