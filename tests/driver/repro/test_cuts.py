"""Each cut leaves a program that still runs."""

import pytest

from torchblame.driver.repro import cuts, inputs
from torchblame.driver.repro.drafts import Draft
from torchblame.model.programs.program import Identity, Input, Program, Sample, Step, TensorForm
from torchblame.model.programs.script import Script, write_definitions
from torchblame.model.source import Source

FORM = TensorForm("torch.float32", (64, 32), (32, 1))
LONG = "optimizer_param_groups_0_params"


def tensor(name):
    return Input(name, form=FORM, text="torch.randn(SHAPE)")


STEPS = (
    Step("scaled", "mul", f"{LONG} * 2", (LONG,)),
    Step("flat", "Tensor.view", "scaled.view(64, 32)", ("scaled",)),
    Step("added", "_foreach_add_", "torch._foreach_add_([flat, x], [y, z])", ("flat", "x", "y", "z")),
    Step("total", "add", "flat + x", ("flat", "x")),
)
NAMES = (LONG, "x", "y", "z")
DRAFT = Draft(
    Program(Identity("model@a.py:1#0", "model"), tuple(map(tensor, NAMES)), NAMES, STEPS, ("scaled", "total"))
)
SAMPLES = {name: Sample((tensor(name),)) for name in ("scaled", "flat", "total")}


def outputs(draft):
    script, names = Script(lines=["# A draft"]), {}
    run = write_definitions(script, draft.program, [], result="return outputs")
    exec(script.text, names)
    return names[run](names[script.function])


def size(draft):
    program = draft.program
    return (
        len(program.steps),
        len(program.outputs),
        len(program.arguments),
        [each.form.shape for each in program.inputs],
    )


@pytest.mark.parametrize(
    "smaller",
    [
        lambda draft: cuts.fewer_steps(draft, SAMPLES),
        lambda draft: cuts.bypassed_steps(draft, SAMPLES),
        cuts.fewer_outputs,
        cuts.shorter_lists,
    ],
)
def test_every_candidate_is_smaller_and_runs(smaller):
    candidates = list(smaller(DRAFT))
    assert candidates
    for candidate in candidates:
        assert size(candidate) < size(DRAFT)
        assert len(outputs(candidate)) == len(candidate.program.outputs)


def test_lists_lose_the_same_places():
    assert [candidate.program.steps[2].text for candidate in cuts.shorter_lists(DRAFT)] == [
        "torch._foreach_add_([x], [z])",
        "torch._foreach_add_([flat], [y])",
    ]


def test_a_size_shrinks_where_a_step_spells_it_out_too():
    assert outputs(next(inputs.smaller(DRAFT)))[1].shape == (3, 2)


def test_short_names_change_no_result():
    short = cuts.with_short_names(DRAFT)
    assert short.program.arguments == ("params1", "x", "y", "z")
    assert all(one.equal(other) for one, other in zip(outputs(short), outputs(DRAFT), strict=True))


def test_a_step_in_a_body_gives_way_to_each_operand_and_the_others_keep_their_lines():
    body = "def part_0(x, w):\n    mixed = x @ w\n    out = torch.tanh(mixed)\n    return (out,)"
    first, second = (Source("cell.py", 7),), (Source("cell.py", 8),)
    step = Step("y", "map_impl", "part_0(a, b)", ("a", "b"))
    sources = {"part_0": {1: first, 2: second}}
    program = Program(Identity("f#0", "f"), (), (), (step,), ("y",), helpers=(body,), helper_sources=sources)
    shorter = [each.program for each in cuts.shorter_bodies(Draft(program))]
    assert [(each.helpers[0].split("\n    ")[1:], each.helper_sources["part_0"]) for each in shorter] == [
        (["mixed = x @ w", "return (mixed,)"], {1: first}),
        (["out = torch.tanh(w)", "return (out,)"], {1: second}),
        (["out = torch.tanh(x)", "return (out,)"], {1: second}),
    ]


LAUNCHING = DRAFT.with_(
    inputs=(Input("x", form=TensorForm("torch.float32", (64, 32), (1, 64)), text="torch.randn(SHAPE)"),),
    arguments=("x",),
    steps=(
        Step("blank", "empty_like", "torch.empty_like(x)", ("x",)),
        Step("launch", "launch", "kernel[(64,)](x, blank, 32)", ("x", "blank"), launches=True),
        Step("total", "sum", "blank.sum()", ("blank",)),
    ),
    outputs=("total",),
)


def test_a_triton_kernel_keeps_the_sizes_and_strides_that_it_relies_on():
    without = LAUNCHING.with_(steps=LAUNCHING.program.steps[::2])
    for simpler in (inputs.smaller, lambda draft: inputs.plainer(draft, {})):
        assert list(simpler(without))
        assert not list(simpler(LAUNCHING))


def test_no_cut_reads_memory_that_a_triton_kernel_no_longer_fills():
    samples = {name: Sample((tensor(name),)) for name in ("blank", "total")}
    program = cuts.cut(LAUNCHING, samples, ["blank", "total"]).program
    assert ([step.name for step in program.steps], program.arguments) == (["total"], ("blank",))
