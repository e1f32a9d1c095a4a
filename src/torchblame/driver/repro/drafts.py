"""A program with a check against eager, as a person would write it in a bug report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from torchblame.driver.repro.ways_in import write_way_in
from torchblame.model.checks.comparison import DifferenceKind
from torchblame.model.checks.tolerances import COARSE, SINGLE
from torchblame.model.front_ends import FrontEnd
from torchblame.model.programs.program import Input, Program
from torchblame.model.programs.script import Script, compiled, leaf_of, write_definitions

_NARROW = ("bfloat16", "float16", "float8")


@dataclass(frozen=True)
class Draft:
    program: Program
    tolerance: str = ""
    """Keyword arguments for the comparison. By default they go by the dtypes."""
    compares_arguments: bool = True
    """Whether the tensors are compared as the call leaves them."""
    aspect: DifferenceKind = DifferenceKind.VALUES
    """What was wrong in the user's run. Some aspects take more than comparing the tensors."""

    def with_(self, **changes: Any) -> "Draft":
        return replace(self, program=structs.replace(self.program, **changes))

    def with_inputs(self, changed: Sequence[Input]) -> "Draft":
        """Returns the draft with these inputs in place of their namesakes, less the bases that none needs now."""
        by_name = {each.name: each for each in changed}
        inputs = [by_name.get(each.name, each) for each in self.program.inputs]
        return self.with_(inputs=needed(inputs, self.program))


def needed(inputs: Sequence[Input], program: Program) -> tuple[Input, ...]:
    """Returns the inputs that are arguments or gradients of the program, and the bases of which they are views."""
    names = {*program.arguments, *(name for _, name in program.gradients)}
    names |= {each.base for each in inputs if each.name in names}
    return tuple(each for each in inputs if each.name in names)


def is_narrow(program: Program) -> bool:
    """Whether the program computes in less than float32."""
    texts = [*(each.form.dtype for each in program.inputs if each.form), *program.within]
    texts += [text for step in program.steps for text in (step.text, *step.within)]
    return any(word in text for text in texts for word in (*_NARROW, "autocast", ".half("))


def repro_script(
    draft: Draft, tensors: Sequence[str], title: str = "", front_end: FrontEnd = FrontEnd.COMPILE
) -> Script:
    """Writes the draft as a script. `tensors` are expressions for the paths of the files of its stored inputs."""
    program, script = draft.program, Script()
    script.add(f'"""{title}"""')
    passed = [each for each in program.inputs if each.name in program.arguments and each.form]
    tracked = {each.name for each in program.inputs if each.requires_grad}
    leaves = [each for each in program.inputs if each.requires_grad and each.base not in tracked]
    results = ["outputs", *(each.name for each in passed if draft.compares_arguments)]
    if draft.aspect is DifferenceKind.REQUIRES_GRAD:
        results.append("[(output.requires_grad, output.is_leaf) for output in outputs]")
    if draft.aspect is DifferenceKind.ALIASING:
        others, same = ", ".join(["*outputs", *(each.name for each in passed)]), "untyped_storage().data_ptr()"
        results.append(f"[a.{same} == b.{same} for a in outputs for b in [{others}]]")
    results += [f"{leaf_of(each)}.grad" for each in leaves if program.gradients]
    run = write_definitions(script, program, tensors, result=f"return {', '.join(results)}")
    limit = f"{(COARSE if is_narrow(program) else SINGLE).without_reference:.0e}".replace("e-0", "e-")
    tolerance = draft.tolerance or f"rtol={limit}, atol={limit}"
    under_test = (
        compiled(script, program) if front_end is FrontEnd.COMPILE else write_way_in(script, program, front_end)
    )
    script.add(f"expected = {run}({script.function})")
    script.add(f"actual = {run}({under_test})", source=program.identity.caller)
    script.add(f"torch.testing.assert_close(actual, expected, {tolerance})")
    return script
