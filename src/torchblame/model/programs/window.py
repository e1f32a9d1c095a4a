"""A replay that compiles only a few neighbouring steps. The rest run eagerly, and so supply real values."""

from collections.abc import Sequence

from msgspec import structs

from torchblame.model.programs.program import Program, Step
from torchblame.model.programs.script import Script, compiled, identifiers, unused, write_body, write_definitions


def window_script(program: Program, tensors: Sequence[str], window: range) -> Script:
    before, after = program.steps[: window.start], program.steps[window.stop :]
    inside = program.steps[window.start : window.stop]
    made = [step.name for step in inside]
    given = tuple(dict.fromkeys(name for step in inside for name in step.uses if name not in made))
    wanted = {name for step in after for name in step.uses} | identifiers(*program.outputs)
    results = [name for name in made if name in wanted]

    taken = identifiers(*(each.text for each in program.setup), *program.helpers, *program.arguments)
    taken |= {step.name for step in program.steps}
    part, compiled_part, returned = (unused(name, taken) for name in ("part", "compiled_part", "returned"))
    call = Step(returned, "", f"{compiled_part}({', '.join(given)})", given, source=program.identity.caller)
    unpacking = [Step(name, "", f"{returned}[{index}]", (returned,)) for index, name in enumerate(results)]
    around = structs.replace(program, steps=(*before, call, *unpacking, *after))
    if not program.gradients:  # Then nothing that follows can matter.
        around = structs.replace(program, steps=(*before, call), outputs=())

    script = Script(lines=["# A part of the call"])
    run = write_definitions(script, around, [repr(path) for path in tensors], more=inside)
    whole, script.function = script.function, part
    script.add(f"def {part}({', '.join(given)}):", source=program.identity.definition)
    write_body(script, inside, results)
    script.gap()
    script.add(f"{compiled_part} = {compiled(script, program)}")
    script.add(f"{run}({whole})", source=program.identity.caller)
    return script
