"""Takes steps out of a program. What the rest needs from them comes in as inputs, with the values of an eager run."""

import builtins
import keyword
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from msgspec import structs

from torchblame.driver.repro.drafts import Draft, needed
from torchblame.driver.repro.inputs import dense_strides, made_up
from torchblame.driver.repro.shrinking import chunks
from torchblame.model.decisions.decision import steps_in
from torchblame.model.programs.program import Input, Program, Sample, Step, TensorForm
from torchblame.model.programs.script import defined_by, identifiers, is_stored
from torchblame.model.source import Source

Samples = Mapping[str, Sample]

_LIST = re.compile(r"(?<![\w\])])\[([^\W\d]\w*(?:, [^\W\d]\w*)+)\]")
_LONGEST_NAME = 16


def neighbourhoods(draft: Draft, samples: Samples, lines: Collection[Source], ids: Collection[str]) -> Iterator[Draft]:
    """Yields the steps that the culprit names, then more and more of those around them, up to the whole program."""
    steps = draft.program.steps
    words = {word for id in ids for word in steps_in(id)}
    on_lines = [step.name for step in steps if not set(step.source[:1]).isdisjoint(lines)]
    near = {step.name for step in steps if step.name in words} or set(on_lines[-1:])
    if near:
        yield cut(draft, samples, near)
    near |= set(on_lines)
    radius = 1
    while near and len(near) < len(steps):
        yield cut(draft, samples, near)
        before = len(near)
        for _ in range(radius):
            touched = near | {name for step in steps if step.name in near for name in step.uses}
            near |= {step.name for step in steps if step.name in touched or not touched.isdisjoint(step.uses)}
        if len(near) == before:
            break
        radius *= 2
    yield draft


def fewer_steps(draft: Draft, samples: Samples) -> Iterator[Draft]:
    names = [step.name for step in draft.program.steps]
    for chunk in chunks(names):
        smaller = cut(draft, samples, set(names) - set(chunk))
        if 0 < len(smaller.program.steps) < len(names):
            yield smaller
            # A cut makes outputs of what the dropped steps read, and an output is compiled otherwise.
            kept = [name for name in smaller.program.outputs if name in draft.program.outputs]
            if 0 < len(kept) < len(smaller.program.outputs):
                yield _returning(smaller, kept)


def bypassed_steps(draft: Draft, samples: Samples) -> Iterator[Draft]:
    """Yields drafts with a step's operand in its place, which unlike a cut leaves the two sides connected."""
    program = draft.program
    forms = {name: sample.inputs[-1].form for name, sample in samples.items() if sample.inputs}
    forms |= {each.name: each.form for each in program.inputs if each.name not in forms}
    for step in program.steps:
        like = [name for name in step.uses if _is_like(forms.get(name), forms.get(step.name))]
        if program.launches:  # A kernel relies on the strides, and would write to the operand.
            like = [name for name in like if forms[name] == forms[step.name] and not _is_blank(step)]
        for operand in like if step.name not in program.outputs and len(program.steps) > 1 else ():
            steps = [_renamed(each, step.name, operand) for each in program.steps if each is not step]
            yield _tidied(draft, steps=tuple(steps))


def shorter_lists(draft: Draft) -> Iterator[Draft]:
    """Yields drafts in which a step with lists of one length, such as a foreach op, loses the same places in each."""
    steps = draft.program.steps
    for step in steps:
        lists = [found.split(", ") for found in _LIST.findall(step.text)]
        length = len(lists[0]) if len({len(each) for each in lists}) == 1 else 0
        for chunk in (chunk for chunk in chunks(range(length)) if len(chunk) < length):

            def shortened(found: re.Match[str], chunk: Sequence[int] = chunk) -> str:
                return f"[{', '.join(name for i, name in enumerate(found[1].split(', ')) if i not in chunk)}]"

            text = _LIST.sub(shortened, step.text)
            shorter = structs.replace(step, text=text, uses=tuple(n for n in step.uses if n in identifiers(text)))
            yield _tidied(draft, steps=tuple(shorter if each is step else each for each in steps))


def shorter_bodies(draft: Draft) -> Iterator[Draft]:
    """Yields drafts in which a step in the body of a higher-order op gives way to one of its operands."""
    program = draft.program
    for helper in () if program.launches else program.helpers:  # An operand may be too small for a kernel.
        lines, title = helper.split("\n"), defined_by(helper)
        sources = program.helper_sources.get(title, {})
        for place in reversed(sources):
            name, assigns, text = lines[place].strip().partition(" = ")
            earlier = identifiers(*(line.partition(" = ")[0] for line in lines[:place]))
            for operand in sorted(identifiers(text) & earlier - {"torch"}) if assigns and name.isidentifier() else ():
                later = [_with_name(line, name, operand) for line in lines[place + 1 :]]
                shorter = "\n".join([*lines[:place], *later])
                moved = {each if each < place else each - 1: sources[each] for each in sources if each != place}
                yield _tidied(
                    draft,
                    helpers=tuple(shorter if each is helper else each for each in program.helpers),
                    helper_sources=program.helper_sources | {title: moved},
                )


def with_short_names(draft: Draft) -> Draft:
    """Renames each input whose name spells out a path through the user's objects, after its last word."""
    program = draft.program
    taken = identifiers(*(each.text for each in program.setup), *program.helpers, *dir(builtins), *keyword.kwlist)
    taken |= {*(each.name for each in program.inputs), *(step.name for step in program.steps)}
    names: dict[str, str] = {}
    for each in (each for each in program.inputs if len(each.name) > _LONGEST_NAME and not is_stored(each)):
        word = (re.findall(r"[A-Za-z]+", each.name) or ["x"])[-1]
        names[each.name] = next(name for n in count(1) if (name := f"{word}{n}") not in taken)
        taken.add(names[each.name])
    steps = program.steps
    for old, new in names.items():
        steps = tuple(_renamed(step, old, new) for step in steps)

    def short(name: str) -> str:
        return names.get(name, name)

    return draft.with_(
        inputs=tuple(structs.replace(each, name=short(each.name), base=short(each.base)) for each in program.inputs),
        arguments=tuple(map(short, program.arguments)),
        steps=steps,
        outputs=tuple(map(short, program.outputs)),
        gradients=tuple((short(root), short(given)) for root, given in program.gradients),
    )


def fewer_outputs(draft: Draft) -> Iterator[Draft]:
    program = draft.program
    for chunk in chunks(program.outputs):
        yield _returning(draft, [name for name in program.outputs if name not in chunk])
    for dropped in chunks(program.gradients):
        yield _tidied(draft, gradients=tuple(pair for pair in program.gradients if pair not in dropped))


def cut(draft: Draft, samples: Samples, names: Collection[str]) -> Draft:
    """Keeps only the named steps. What they read from the rest becomes an input, and what the rest read an output."""
    program, kept = draft.program, set(names)
    made = {step.name: step for step in program.steps}
    # Memory that no kernel fills any more comes in as an input, with what the kernel put there.
    filled = [(name, step.name in kept) for step in program.steps for name in filled_by(program, step)]
    kept -= {name for name, _ in filled if (name, True) not in filled}
    for step in reversed(program.steps):
        if step.name in kept:  # What has no sample, such as a tuple of tensors, must still be computed.
            kept |= {name for name in step.uses if name in made and name not in samples}
    kept |= {s.name for s in program.steps if s.op == "getitem" and set(s.uses) <= kept and s.uses[0] not in samples}
    steps = [step for step in program.steps if step.name in kept]
    lacking = dict.fromkeys(name for step in steps for name in step.uses if name in made and name not in kept)
    inputs = [*program.inputs, *(each for name in lacking for each in _as_inputs(made[name], samples[name]))]

    read = {name for step in program.steps if step.name not in kept for name in step.uses}
    new = [s.name for s in steps if s.name in read and s.name not in program.outputs and _form(samples, s.name)]
    outputs = [*(name for name in program.outputs if name in kept), *new]
    gradients = [pair for pair in program.gradients if pair[0] in outputs or pair[0] not in made]
    for name in new if program.gradients else ():
        if (form := _form(samples, name)) and samples[name].inputs[-1].requires_grad:
            form = TensorForm(form.dtype, form.shape, dense_strides(form.shape), device=form.device)
            inputs.append(Input(f"{name}_gradient", form=form, text=made_up(form, Sample((), -1.0, 1.0, 1.0))))
            gradients.append((name, inputs[-1].name))
    draft = draft.with_(inputs=tuple(inputs), arguments=(*program.arguments, *lacking))
    return _tidied(draft, steps=tuple(steps), outputs=tuple(outputs), gradients=tuple(gradients))


def filled_by(program: Program, step: Step) -> list[str]:
    """Returns the uninitialised tensors that a step gives to a Triton kernel."""
    return [each.name for each in program.steps if _is_blank(each) and each.name in step.uses] if step.launches else []


def _is_blank(step: Step) -> bool:
    return "empty" in step.op


def _form(samples: Samples, name: str) -> TensorForm | None:
    return samples[name].inputs[-1].form if name in samples and samples[name].inputs else None


def _as_inputs(step: Step, sample: Sample) -> list[Input]:
    return [*sample.inputs[:-1], structs.replace(sample.inputs[-1], symbolic=step.symbolic)]


def _is_like(one: TensorForm | None, other: TensorForm | None) -> bool:
    return one is not None and other is not None and (one.dtype, one.shape) == (other.dtype, other.shape)


def _with_name(text: str, old: str, new: str) -> str:
    return re.sub(rf"(?<![\w.'\"]){old}\b(?!=[^=])", new, text)


def _renamed(step: Step, old: str, new: str) -> Step:
    text = _with_name(step.text, old, new)
    return structs.replace(step, text=text, uses=tuple(dict.fromkeys(new if n == old else n for n in step.uses)))


def _returning(draft: Draft, outputs: list[str]) -> Draft:
    """Returns the draft with only these outputs, and without the steps that only the others needed."""
    program = draft.program
    gone = set(program.outputs) - set(outputs)
    steps: list[Step] = []
    wanted = identifiers(*outputs)
    for step in reversed(program.steps):
        if step.name in wanted or step.name not in gone or _may_write(step):
            steps.insert(0, step)
            wanted |= set(step.uses)
        else:
            gone |= set(step.uses)
    gradients = tuple(pair for pair in program.gradients if pair[0] in outputs or pair[0] in program.arguments)
    return _tidied(draft, steps=tuple(steps), outputs=tuple(outputs), gradients=gradients)


def _may_write(step: Step) -> bool:
    return step.launches or bool(re.search(r"_\(|_\.\w+\(|\] = |operator\.i|out=|inplace=True", step.text))


def _tidied(draft: Draft, **changes: Any) -> Draft:
    """Changes these fields of the program, and drops the arguments, inputs and helpers that nothing then uses."""
    program = structs.replace(draft.program, **changes)
    used = {name for step in program.steps for name in step.uses} | identifiers(*program.outputs)
    arguments = tuple(name for name in program.arguments if name in used)
    gradients = tuple(pair for pair in program.gradients if pair[0] in (*program.outputs, *arguments))
    helpers: list[str] = []
    named = identifiers(*(step.text for step in program.steps))
    for helper in reversed(program.helpers):
        if defined_by(helper) in named:
            helpers.insert(0, helper)
            named |= identifiers(helper)
    program = structs.replace(program, arguments=arguments, gradients=gradients, helpers=tuple(helpers))
    return replace(draft, program=structs.replace(program, inputs=needed(program.inputs, program)))
