"""Writes a program as a script that a person can read, and that needs nothing but torch."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from torchblame.model.programs.program import Disguise, Input, Program, Step, TensorForm
from torchblame.model.protocol.probing import Variant
from torchblame.model.source import Source

INDENT, SHAPE = "    ", "SHAPE"
_RANDOM = re.compile("rand|dropout|bernoulli|normal_?$|uniform|multinomial|exponential|rrelu|gumbel|poisson")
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

    def variant(self, program: Program) -> Variant:
        labels = {each.name: each.label for each in program.inputs if each.label}
        disguise = Disguise(self.sources, self.function, program.identity, self.steps, labels)
        imports = any(statement.text.startswith("sys.path") for statement in program.setup)
        return Variant(self.text, disguise=disguise, devices=program.devices, imports_users_code=imports)


def replay_variant(program: Program, tensors: Sequence[str]) -> Variant:
    return replay_script(program, tensors).variant(program)


def replay_script(program: Program, tensors: Sequence[str]) -> Script:
    """Returns a script that makes the compiled call and checks nothing. `tensors` are the files that it loads."""
    script = Script()
    script.add(f'"""Makes one compiled call of {in_docstring(program.identity.name)} again."""')
    run = write_definitions(script, program, [repr(path) for path in tensors])
    script.add(f"{run}({compiled(script, program)})", source=program.identity.caller)
    return script


def write_definitions(
    script: Script,
    program: Program,
    tensors: Sequence[str],
    *,
    result: str = "",
    loop: str = "",
    more: Sequence[Step] = (),
) -> str:
    """Adds the set-up, the function, and a function that calls whatever it is given. Returns the name of the last.

    `tensors` are expressions for paths. `result` ends the last function, and `loop` opens a block around its call.
    `more` are steps that the caller will write, and whose imports are needed too.
    """
    taken = identifiers(*(statement.text for statement in program.setup), *program.helpers)
    taken |= {each.name for each in program.inputs}
    script.function, run = (unused(name, taken) for name in ("model", "run"))
    _write_setup(script, structs.replace(program, steps=(*program.steps, *more)))
    for helper in program.helpers:
        script.gap()
        for offset, line in enumerate(helper.split("\n")):
            script.add(line, source=program.helper_sources.get(defined_by(helper), {}).get(offset, ()))
    script.gap()
    script.add(f"def {script.function}({', '.join(program.arguments)}):", source=program.identity.definition)
    write_body(script, program.steps, program.outputs)
    script.gap()
    script.add(f"def {run}(function):")
    _write_inputs(script, program, tensors)
    if loop:
        script.add(loop, 1)
    _write_call(script, program, 2 if loop else 1)
    if result:
        script.add(result, 1)
    script.gap()
    return run


def compiled(script: Script, program: Program) -> str:
    dynamic = ["dynamic=True"] if _symbolic_by_default(program) else []
    return f"torch.compile({', '.join([script.function, *program.keywords, *dynamic])})"


def write_body(script: Script, steps: Sequence[Step], outputs: Sequence[str]) -> None:
    used = {name for step in steps for name in step.uses} | identifiers(*outputs)
    within: tuple[str, ...] = ()
    for step in steps:
        for depth, context in enumerate(step.within, 1):
            if step.within[:depth] != within[:depth]:
                script.add(f"with {context}:", depth, step.source)
        within = step.within
        script.add(f"{step.name} = {step.text}" if step.name in used else step.text, 1 + len(within), step.source)
        script.steps[len(script.lines)] = step.name, step.op
    script.add(f"return {as_tuple(outputs)}", 1)


def as_tuple(items: Sequence[str]) -> str:
    return ", ".join(items) if len(items) > 1 else f"({items[0]},)" if items else "()"


def identifiers(*texts: str) -> set[str]:
    return {word for text in texts for word in re.findall(r"(?<![\w.])[^\W\d]\w*", text)}


def defined_by(helper: str) -> str:
    """Returns the name of the function, class or variable."""
    return str(re.findall(r"(?:def |class |^(?=\w+ = ))(\w+)", helper)[0])


def unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name


def is_stored(each: Input) -> bool:
    return each.form is not None and not each.text and not each.base


def leaf_of(each: Input) -> str:
    """Returns the name of the variable that gets the input's gradient."""
    return f"{each.name}_leaf" if each.computed else each.name


def draws(program: Program) -> bool:
    """Whether the program may draw random numbers."""
    return any(map(may_draw, (*(step.op for step in program.steps), *program.helpers)))


def may_draw(text: str) -> bool:
    """Whether the name of an op, or some code, sounds random."""
    return bool(_RANDOM.search(text))


def memory_order(form: TensorForm) -> list[int]:
    """Returns the dimensions from the outermost to the innermost. One of size 1 stays where it is."""
    long = iter(sorted((d for d, size in enumerate(form.shape) if size > 1), key=lambda dim: -form.strides[dim]))
    return [next(long) if size > 1 else dim for dim, size in enumerate(form.shape)]


def in_docstring(text: str) -> str:
    return re.sub(r"[^\w .,:;()\[\]<>'=!/%*+-]", "", text)


def _write_setup(script: Script, program: Program) -> None:
    script.gap(1)
    named = identifiers(*(step.text for step in program.steps), *program.helpers)
    code = "\n".join([*(step.text for step in program.steps), *program.helpers, *program.settings, *program.keywords])
    # What the user's module defines may go by another name, as its custom ops do.
    wanted = [module for module in program.imports if module in code or not module.startswith("torch.")]
    imports = ["import torch", *(f"import {module}" for module in wanted)]
    imports += [statement for name, statement in _SHORTHANDS.items() if name in named]
    # An environment variable may have to be set before torch is imported, and a path before a module is.
    early = [i for i, each in enumerate(program.setup) if re.search(r"environ|sys\.path", each.text)]
    place = early[-1] + 1 if early else 0
    for index, statement in enumerate([*program.setup, None]):
        if index == place:
            script.add("\n".join(sorted(set(imports) - set(script.lines))))
        if statement is None:
            break
        if statement.text in imports and statement.text in script.lines:
            continue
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


def _write_inputs(script: Script, program: Program, tensors: Sequence[str]) -> None:
    if program.generators or any(map(is_stored, program.inputs)):
        script.add("stored = " + " | ".join(f"torch.load({path}, weights_only=True, mmap=True)" for path in tensors), 1)
    if any("torch.rand" in each.text for each in program.inputs) or (draws(program) and not program.generators):
        script.add("torch.manual_seed(0)", 1)
    by_name = {each.name: each for each in program.inputs}
    for each in program.inputs:
        script.add(f"{leaf_of(each)} = {_expression(each, by_name.get(each.base))}", 1)
        if each.computed:
            script.add(f"{each.name} = {leaf_of(each)}.clone()", 1)
    for statement in _dynamic_shape_marks(program, [by_name[name] for name in program.arguments]):
        script.add(statement, 1)
    for device in program.generators:
        state = f"stored['random:{device}']"
        restore = f"get_device_module({device!r}).set_rng_state({state}, {device!r})"
        script.add(f"torch.set_rng_state({state})" if device == "cpu" else f"torch.{restore}", 1)


def _write_call(script: Script, program: Program, depth: int) -> None:
    if program.within:
        script.add(f"with {', '.join(program.within)}:", depth)
    caller = program.identity.caller
    script.add(f"outputs = function({', '.join(program.arguments)})", depth + 1 if program.within else depth, caller)
    if program.gradients:
        roots = [f"outputs[{program.outputs.index(n)}]" if n in program.outputs else n for n, _ in program.gradients]
        given = [name or f"torch.ones_like({root})" for root, (_, name) in zip(roots, program.gradients, strict=True)]
        many = f"torch.autograd.backward([{', '.join(roots)}], [{', '.join(given)}])"
        script.add(many if len(roots) > 1 else f"{roots[0]}.backward({given[0]})", depth, caller)


def _standalone_tensor(each: Input, form: TensorForm) -> str:
    if not each.text:
        corner = f"[{', '.join(f':{size}' for size in form.shape)}].clone()" if each.cropped and form.shape else ""
        return f'stored["{each.name}"]{corner}'
    order = memory_order(form) if SHAPE in each.text else []
    shape = tuple(form.shape[dim] for dim in order)
    sizes = ", ".join(map(str, shape)) or "()"
    text = re.sub(rf"(rand|randn|zeros|ones)\({SHAPE}", rf"\1({sizes}", each.text).replace(SHAPE, str(shape))
    if order == sorted(order):
        return text
    return f"{_parenthesized(text)}.permute({', '.join(str(order.index(dim)) for dim in range(len(order)))})"


def _parenthesized(text: str) -> str:
    """Returns the expression, in parentheses if it needs them before a method call."""
    return f"({text})" if re.search(r"\) [-+*>] ", text) and not text.endswith(")") else text


def _expression(each: Input, base: Input | None) -> str:
    form = each.form
    if form is None:
        return each.text
    if base:
        text = f"{base.name}.as_strided({form.shape}, {form.strides}, {form.offset})"
    else:
        text = _standalone_tensor(each, form)
    text = f"{_parenthesized(text)}.conj()" if each.conjugate else text
    text = f"torch._neg_view({text})" if each.negative else text
    if base and base.requires_grad:
        return text if each.requires_grad else f"{text}.detach()"
    if each.parameter:
        return f"torch.nn.Parameter({text}{'' if each.requires_grad else ', requires_grad=False'})"
    return f"{_parenthesized(text)}.requires_grad_()" if each.requires_grad else text


def _free_dimensions(each: Input) -> list[int]:
    """Returns the dimensions that `dynamic=True` makes symbolic."""
    return [dim for dim, size in enumerate(each.form.shape) if size > 1] if each.form and not each.parameter else []


def _symbolic_by_default(program: Program) -> bool:
    arguments = [each for each in program.inputs if each.name in program.arguments]
    if any(each.symbolic and each.form is None for each in arguments):
        return True
    everywhere = all(set(_free_dimensions(each)) <= set(each.symbolic) for each in arguments)
    return everywhere and any(each.symbolic for each in arguments)


def _dynamic_shape_marks(program: Program, arguments: Sequence[Input]) -> Iterable[str]:
    by_default = _symbolic_by_default(program)
    for each in arguments:
        static = [dim for dim in _free_dimensions(each) if dim not in each.symbolic]
        if by_default and static:
            yield f"torch._dynamo.mark_static({each.name}, {static})"
        elif not by_default and each.symbolic:
            yield f"torch._dynamo.maybe_mark_dynamic({each.name}, {list(each.symbolic)})"
