"""Shrinks a captured call: its ops, then what surrounds it, its values and its sizes."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.repro import cuts, inputs
from torchblame.driver.repro.drafts import Draft, is_narrow, repro_script
from torchblame.driver.repro.shrinking import NoReproError, Shrinker, Test, chunks
from torchblame.model.checks.comparison import Difference, DifferenceKind
from torchblame.model.decisions.plan import UNCOMPILED
from torchblame.model.environment import as_statements, steering_variables
from torchblame.model.programs.program import Input, Program, Sample, Statement, Step
from torchblame.model.programs.script import Script, draws, is_stored, write_definitions
from torchblame.model.protocol.probing import Variant
from torchblame.model.results import REPRO, REPRO_DATA

_OTHER_TOLERANCES = ("rtol=1e-5, atol=1e-6", "rtol=1e-1, atol=1e-1", "rtol=1e-3, atol=0, equal_nan=True")
_OTHER_NARROW_TOLERANCES = ("rtol=1e-2, atol=1e-2", "rtol=1e-1, atol=1e-1", "rtol=1e-2, atol=1e-5, equal_nan=True")


class CallReduction:
    def __init__(self, experiments: Experiments, test: Test, program: Program, scratch: Path, deadline: float) -> None:
        self._experiments, self._test, self._program, self._scratch = experiments, test, program, scratch
        self._tensors = list(experiments.prober.tensors)
        self.shrinker = Shrinker(experiments, test, self._variant, deadline)

    def shrink(self, difference: Difference | None) -> None:
        program, cause = self._program, self._test.cause
        samples, file = self._sampled(program, program.inputs, program.steps)
        self._tensors.append(file)
        whole = _first_draft(program, difference)
        lines = {source for decision in cause.decisions for source in decision.source}
        self._experiments.progress.question("How small can the repro get?")
        tolerances = _OTHER_NARROW_TOLERANCES if is_narrow(program) else _OTHER_TOLERANCES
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
                inputs.smaller,
            ]
        )

    @property
    def needs_data(self) -> bool:
        best = self.shrinker.best
        return best is not None and any(map(is_stored, best.program.inputs))

    def finished(self, title: str) -> tuple[Variant, int]:
        """The best draft as a script that stands alone, but for a file of the values that it needs, and its ops."""
        draft = self.shrinker.best
        assert draft is not None
        # Every probe inherits these, so none could show that they are needed.
        inherited = [Statement(text) for text in as_statements(steering_variables())]
        draft = draft.with_(setup=(*inherited, *(each for each in draft.program.setup if each not in inherited)))
        beside: tuple[tuple[str, str], ...] = ()
        if self.needs_data:
            samples, file = self._values_of(draft.program)
            draft = draft.with_inputs([_standing_alone(each, samples) for each in draft.program.inputs])
            if any(map(is_stored, draft.program.inputs)):
                beside = ((REPRO_DATA, file),)
                draft = draft.with_(setup=(Statement("from pathlib import Path"), *draft.program.setup))
                title += f"\n\n{REPRO_DATA} holds values from the original run, which may be private.\n"
        script = repro_script(cuts.with_short_names(draft), [f'Path(__file__).with_name("{REPRO_DATA}")'], title)
        return structs.replace(script.variant(draft.program), name=REPRO, beside=beside, disguise=None), len(
            draft.program.steps
        )

    def _variant(self, draft: Draft) -> Variant:
        return repro_script(draft, [repr(path) for path in self._tensors]).variant(draft.program)

    def _values_of(self, program: Program) -> tuple[dict[str, Sample], str]:
        stored = [Input(e.name, form=e.form, cropped=e.cropped) for e in program.inputs if is_stored(e)]
        only_those = Program(program.identity, tuple(stored), (), (), ())
        return self._sampled(only_those, stored, (), keep_inputs=True)

    def _sampled(
        self, program: Program, given: Sequence[Input], steps: Sequence[Step], *, keep_inputs: bool = False
    ) -> tuple[dict[str, Sample], str]:
        """Runs the program eagerly, and describes and stores the values of these inputs and steps."""
        # The file does not outlive this run, so a journal must not take a later run's probes for these.
        file = str(self._scratch / f"values-{uuid.uuid4().hex}.pt")
        taking = [Step("", "", f"sampler.take({e.name!r}, {e.name}, keep={keep_inputs})", (e.name,)) for e in given]
        for step in steps:
            is_statement = step.op == "setitem"
            taking += [
                step,
                *[Step("", "", f"sampler.take({step.name!r}, {step.name})", (step.name,))] * (not is_statement),
            ]
        setup = (
            Statement("import torchblame.target.timing"),
            Statement(f"sampler = torchblame.target.timing.Sampler(limited={not keep_inputs})"),
        )
        arguments = tuple(each.name for each in given)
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


def _first_draft(program: Program, difference: Difference | None) -> Draft:
    """Both sides of the check start from one seed, and so must draw alike."""
    settings = program.settings
    if draws(program):
        settings += ("torch._inductor.config.fallback_random = True",)
    program = structs.replace(
        program, generators=(), settings=settings, imports=(*program.imports, "torch._inductor.config")
    )
    return Draft(program, aspect=difference.aspect if difference else DifferenceKind.VALUES)


def _less_around(draft: Draft) -> Iterator[Draft]:
    program = draft.program
    if draft.compares_arguments:
        yield replace(draft, compares_arguments=False)
    for part in ("setup", "settings", "keywords", "within"):
        items = getattr(program, part)
        for chunk in chunks(items):
            yield draft.with_(**{part: tuple(item for item in items if item not in chunk)})
    if any(step.within for step in program.steps):
        yield draft.with_(steps=tuple(structs.replace(step, within=()) for step in program.steps))


def _standing_alone(each: Input, samples: dict[str, Sample]) -> Input:
    if not is_stored(each) or each.form is None:
        return each
    form, literal = each.form, samples[each.name].literal
    if not literal or form.strides != inputs.dense_strides(form.shape):
        return structs.replace(each, cropped=False)
    keywords = f", dtype={form.dtype}" * (form.dtype not in ("torch.float32", "torch.int64", "torch.bool"))
    return structs.replace(
        each, text=f"torch.tensor({literal}{keywords}" + f", device={form.device!r}" * (form.device != "cpu") + ")"
    )
