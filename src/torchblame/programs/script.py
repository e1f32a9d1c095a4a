"""Writes a program as a script that a person can read, and that needs nothing but torch."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torchblame.model.program import Disguise, Input, Program, Step
from torchblame.model.source import Source

INDENT = "    "
_SHORTHANDS = {"F": "import torch.nn.functional as F", "math": "import math", "operator": "import operator"}


@dataclass
class Script:
    function: str = ""
    lines: list[str] = field(default_factory=list)
    sources: dict[int, tuple[Source, ...]] = field(default_factory=dict)
    steps: dict[int, tuple[str, str]] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "\n".join(self.lines).strip("\n") + "\n"

    def add(self, text: str, depth: int = 0, source: tuple[Source, ...] = ()) -> None:
        for line in text.split("\n"):
            self.lines.append(INDENT * depth + line if line else "")
            if source:
                self.sources[len(self.lines)] = source

    def gap(self, count: int = 2) -> None:
        while self.lines and any(self.lines[-count:]):
            self.lines.append("")

    def disguise(self, program: Program, file: str) -> Disguise:
        labels = {each.name: each.label for each in program.inputs if each.label}
        return Disguise(file, self.function, program.identity, self.sources, self.steps, labels)


def replay_script(program: Program, tensors: str) -> Script:
    """Makes the compiled call and checks nothing. `tensors` is the path of the stored ones."""
    script = Script()
    script.add(f'"""Makes one compiled call of {_in_docstring(program.identity.name)} again."""')
    run = write_definitions(script, program, repr(tensors))
    script.add(f"{run}({compiled(script, program)})", source=program.identity.caller)
    return script


def write_definitions(script: Script, program: Program, tensors: str, result: str = "") -> str:
    """Adds the set-up, the function, and a function that calls whatever it is given. Returns the name of the last."""
    taken = identifiers(*(statement.text for statement in program.setup), *program.helpers)
    taken |= {each.name for each in program.inputs}
    script.function, run = (unused(name, taken) for name in ("model", "run"))
    _write_setup(script, program)
    for helper in program.helpers:
        script.gap()
        script.add(helper)
    script.gap()
    script.add(f"def {script.function}({', '.join(program.arguments)}):", source=program.identity.definition)
    write_body(script, program.steps, program.outputs)
    script.gap()
    script.add(f"def {run}(function):")
    _write_call(script, program, tensors)
    if result:
        script.add(result, 1)
    script.gap()
    return run


def compiled(script: Script, program: Program) -> str:
    dynamic = ["dynamic=True"] if _symbolic_by_default(program) else []
    return f"torch.compile({', '.join([script.function, *program.keywords, *dynamic])})"


def write_body(script: Script, steps: Sequence[Step], outputs: Sequence[str], depth: int = 1) -> None:
    used = {name for step in steps for name in step.uses} | identifiers(*outputs)
    within: tuple[str, ...] = ()
    for step in steps:
        kept = next(
            (i for i, pair in enumerate(zip(within, step.within, strict=False)) if len(set(pair)) > 1), len(within)
        )
        for level, context in list(enumerate(step.within))[kept:]:
            script.add(f"with {context}:", depth + level, step.source)
        within = step.within
        script.add(f"{step.name} = {step.text}" if step.name in used else step.text, depth + len(within), step.source)
        script.steps[len(script.lines)] = step.name, step.op
    script.add(f"return {as_tuple(outputs)}", depth)


def as_tuple(items: Sequence[str]) -> str:
    return ", ".join(items) if len(items) > 1 else f"({items[0]},)" if items else "()"


def identifiers(*texts: str) -> set[str]:
    return {word for text in texts for word in re.findall(r"(?<![\w.])[^\W\d]\w*", text)}


def unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name


def is_stored(each: Input) -> bool:
    return each.form is not None and not each.text and not each.base


def _in_docstring(text: str) -> str:
    return re.sub(r"[^\w .,<>]", "", text)


def _write_setup(script: Script, program: Program) -> None:
    script.gap(1)
    carried = {statement.text for statement in program.setup}
    named = identifiers(*(step.text for step in program.steps), *program.helpers)
    imports = ["import torch", *(f"import {module}" for module in program.imports)]
    imports += [statement for name, statement in _SHORTHANDS.items() if name in named]
    imports = [statement for statement in imports if statement not in carried]
    # The user's set-up may have to come before torch is imported, as when it sets an environment variable.
    first_of_torch = next((i for i, each in enumerate(program.setup) if "torch" in identifiers(each.text)), 0)
    if any("environ" in statement.text for statement in program.setup):
        first_of_torch = len(program.setup)
    for index, statement in enumerate([*program.setup, None]):
        if index == first_of_torch and imports:
            script.add("\n".join(imports))
        if statement is None:
            break
        is_long = "\n" in statement.text
        if is_long or (script.lines[-1].startswith(("import", "from")) and "import " not in statement.text):
            script.gap(2 if is_long else 1)
        for offset, line in enumerate(statement.text.split("\n")):
            origin = statement.source
            script.add(line, source=(Source(origin.file, origin.line + offset, line.strip()),) if origin else ())
        if is_long:
            script.gap()
    if program.settings:
        script.gap(1)
        script.add("\n".join(program.settings))


def _write_call(script: Script, program: Program, tensors: str) -> None:
    if program.generators or any(map(is_stored, program.inputs)):
        script.add(f"stored = torch.load({tensors}, weights_only=True, mmap=True)", 1)
    if any("torch.rand" in each.text for each in program.inputs):
        script.add("torch.manual_seed(0)", 1)
    by_name = {each.name: each for each in program.inputs}
    for each in program.inputs:
        script.add(f"{each.name} = {_expression(each, by_name.get(each.base))}", 1)
    for statement in _marks(program, [by_name[name] for name in program.arguments]):
        script.add(statement, 1)
    for device in program.generators:
        state = f"stored['random:{device}']"
        restore = f"get_device_module({device!r}).set_rng_state({state}, {device!r})"
        script.add(f"torch.set_rng_state({state})" if device == "cpu" else f"torch.{restore}", 1)
    if program.within:
        script.add(f"with {', '.join(program.within)}:", 1)
    caller = program.identity.caller
    script.add(f"outputs = function({', '.join(program.arguments)})", 1 + bool(program.within), caller)
    if program.gradients:
        roots = [f"outputs[{program.outputs.index(n)}]" if n in program.outputs else n for n, _ in program.gradients]
        given = [name or f"torch.ones_like({root})" for root, (_, name) in zip(roots, program.gradients, strict=True)]
        script.add(f"torch.autograd.backward([{', '.join(roots)}], [{', '.join(given)}])", 1, caller)


def _expression(each: Input, base: Input | None) -> str:
    form = each.form
    text = each.text or f"stored[{each.name!r}]"
    if form is None:
        return text
    if base:
        text = f"{base.name}.as_strided({form.shape}, {form.strides}, {form.offset})"
    text += ".conj()" * each.conjugate
    text = f"torch._neg_view({text})" if each.negative else text
    if base and base.requires_grad:
        return text if each.requires_grad else f"{text}.detach()"
    if each.parameter:
        return f"torch.nn.Parameter({text}{'' if each.requires_grad else ', requires_grad=False'})"
    return text + ".requires_grad_()" * each.requires_grad + ".clone()" * each.computed


def _free_dimensions(each: Input) -> list[int]:
    """Those that `dynamic=True` makes symbolic."""
    return [dim for dim, size in enumerate(each.form.shape) if size > 1] if each.form and not each.parameter else []


def _symbolic_by_default(program: Program) -> bool:
    arguments = [each for each in program.inputs if each.name in program.arguments]
    if any(each.symbolic and each.form is None for each in arguments):
        return True
    everywhere = all(set(_free_dimensions(each)) <= set(each.symbolic) for each in arguments)
    return everywhere and any(each.symbolic for each in arguments)


def _marks(program: Program, arguments: Sequence[Input]) -> Iterable[str]:
    by_default = _symbolic_by_default(program)
    for each in arguments:
        static = [dim for dim in _free_dimensions(each) if dim not in each.symbolic]
        if by_default and static:
            yield f"torch._dynamo.mark_static({each.name}, {static})"
        elif not by_default and each.symbolic:
            yield f"torch._dynamo.maybe_mark_dynamic({each.name}, {list(each.symbolic)})"
