"""Whole diagnoses of faults planted before Inductor. The backends are eager, so no kernel has to be built."""

import pytest
from command_line import diagnosis_in, torchblame, write

pytestmark = pytest.mark.usefixtures("used_before")


def diagnose(folder, script, *command):
    write(folder / "main.py", script)
    result = torchblame(*(command or ("run", "--culprit-only")), "main.py", cwd=folder)
    diagnosis = diagnosis_in(folder)
    diagnosis["printed"] = result.stdout
    return diagnosis


def top(diagnosis):
    assert diagnosis["culprits"], diagnosis["printed"]
    culprit = diagnosis["culprits"][0]
    assert culprit["source"][0]["text"].endswith("# guilty"), diagnosis["printed"]
    return diagnosis["stage"], culprit["kind"], culprit["name"]


@pytest.mark.slow
def test_a_side_effect_that_an_inlined_function_loses(tmp_path):
    script = """
    import torch
    from torch._dynamo.side_effects import SideEffects

    store = SideEffects.store_attr
    SideEffects.store_attr = lambda self, item, name, *args, **kwargs: (
        None if name == "calls" else store(self, item, name, *args, **kwargs)
    )

    class Meter:
        calls = 0

    def count(meter, x):
        meter.last = x.sum()
        meter.calls += 1  # guilty
        return x.cos()

    def step(meter, x):
        for _ in range(2):
            x = count(meter, x.sin())
        return x.exp()

    meter = Meter()
    torch.compile(step, backend="aot_eager", fullgraph=True)(meter, torch.ones(3))
    assert meter.calls == 2
    """
    assert top(diagnose(tmp_path, script)) == ("dynamo", "statement", "line 15 of count")


def test_a_missing_guard(tmp_path):
    script = """
    import torch

    mode = {"factor": 2}

    def scale(x):
        y = x.sin()
        y = y * mode["factor"]  # guilty
        return y.cos()

    keep_none = lambda guards: [False] * len(guards)
    compiled = torch.compile(scale, backend="eager", options={"guard_filter_fn": keep_none})
    for mode["factor"] in (2, 3):
        torch.testing.assert_close(compiled(torch.ones(3)), scale(torch.ones(3)))
    """
    assert top(diagnose(tmp_path, script)) == ("dynamo", "guards", "missing guard in scale")


@pytest.mark.slow
def test_an_op_that_cannot_be_traced_with_one_symbolic_dimension(tmp_path):
    script = """
    import torch

    @torch.library.custom_op("planted::pad", mutates_args=())
    def pad(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    pad.register_fake(lambda x: x.new_empty(x.shape[0], {5: 5}[x.shape[1]]))

    def model(x, y):
        for _ in range(2):
            x = x.sin()
            x = pad(x)  # guilty
        return x.sum() + y.sum()

    torch.compile(model, backend="eager", dynamic=True)(torch.ones(3, 5), torch.ones(7))
    """
    diagnosis = diagnose(tmp_path, script)
    assert top(diagnosis) == ("dynamo", "shape", "symbolic x.size(1)")
    assert "planted.pad" in diagnosis["culprits"][0]["ops"][0]


@pytest.mark.slow
def test_duck_sizing(tmp_path):
    script = """
    import torch

    torch._dynamo.config.error_on_recompile = True
    compiled = torch.compile(lambda a, b: a.sum() * b.sum(), backend="eager", dynamic=True)
    compiled(torch.ones(3, 8), torch.ones(8))  # guilty
    compiled(torch.ones(4, 9), torch.ones(6))
    """
    assert top(diagnose(tmp_path, script)) == ("dynamo", "duck_sizing", "duck sizing of b.size(0) and a.size(1)")


BACKWARD = """
    def loss_of(x):
        y = x.exp()
        y = y.sin()  # guilty
        return y.tanh().sum()

    torch._dynamo.config.compiled_autograd = True
    x = torch.linspace(0, 1, 5, requires_grad=True)
    (expected,) = torch.autograd.grad(loss_of(x), x)
    loss = loss_of(x)
    torch.compile(lambda loss: loss.backward(), backend=backend)(loss)
    torch.testing.assert_close(x.grad, expected)
"""


@pytest.mark.slow
def test_a_wrong_gradient_from_capturing_the_backward(tmp_path):
    script = """
    import torch
    from torch._dynamo.compiled_autograd import AutogradCompilerInstance as Capture

    call = Capture.apply_functional
    Capture.apply_functional = lambda self, name, *args: call(self, name.replace("SinBackward", "CosBackward"), *args)
    with torch._dynamo.compiled_autograd._enable(lambda gm: gm):
        torch.ones(1, requires_grad=True).cos().backward()
    backend = "eager"
    """
    diagnosis = diagnose(tmp_path, script + BACKWARD)
    assert top(diagnosis) == ("compiled_autograd", "compiled_autograd", "capture of the backward, at SinBackward0")


@pytest.mark.slow
def test_a_failure_that_shows_only_in_the_compiled_backward_graph(tmp_path):
    script = """
    import torch
    from torch._dynamo.backends.common import aot_autograd

    wrong = {torch.ops.aten.cos.default: lambda x: x.sin()}
    backend = aot_autograd(fw_compiler=lambda gm, inputs: gm, decompositions=wrong)
    """
    diagnosis = diagnose(tmp_path, script + BACKWARD)
    assert top(diagnosis) == ("decomposition", "decomposition", "aten.cos.default")
    assert [(c["role"], c["graph"]) for c in diagnosis["culprits"]] == [
        ("cause", "the captured backward"),
        ("condition", None),
    ]
    assert diagnosis["culprits"][0]["source"][0]["text"].endswith("# guilty")


LIES = """
    import torch

    @torch.library.custom_op("planted::flip", mutates_args=())
    def flip(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    @torch.library.custom_op("planted::bump", mutates_args=())
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    @torch.library.custom_op("planted::narrow", mutates_args=())
    def narrow(x: torch.Tensor) -> torch.Tensor:
        return x.half()

    flip.register_fake(torch.empty_like)
    bump.register_fake(lambda x: None)
    narrow.register_fake(torch.empty_like)

    def model(x):
        y = flip(x).sin()
        bump(y)  # guilty
        return y.cos(), narrow(x)

    x = torch.ones(3, 5)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x)[0], model(x)[0])
"""


@pytest.mark.slow
def test_run_blames_the_lie_that_explains_the_failure_and_lists_the_others_as_leads(tmp_path):
    diagnosis = diagnose(tmp_path, LIES)
    assert top(diagnosis) == ("fake_tensor", "fake_kernel", "planted.bump.default")
    assert len(diagnosis["culprits"]) == 1
    assert {lead["op"] for lead in diagnosis["leads"]} >= {"planted.flip.default", "planted.narrow.default"}


@pytest.mark.parametrize(
    ("options", "reported"),
    [((), ["bump", "flip", "narrow"]), pytest.param(("--ignore", "planted.[fn]*"), ["bump"], marks=pytest.mark.slow)],
)
def test_crossref_reports_every_lie(tmp_path, options, reported):
    diagnosis = diagnose(tmp_path, LIES, "crossref", *options)
    assert top(diagnosis)[2] == "planted.bump.default"
    assert sorted(culprit["name"].split(".")[1] for culprit in diagnosis["culprits"]) == reported
    assert "undeclared mutation" in diagnosis["printed"]
    assert diagnosis["coverage"]["checked"] > 0


@pytest.mark.slow
def test_crossref_does_not_call_a_script_healthy_if_every_op_was_left_out(tmp_path):
    script = """
    import torch

    torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(3))
    """
    diagnosis = diagnose(tmp_path, script, "crossref", "--ignore", "*")
    assert diagnosis["verdict"] == "inconclusive"
    assert "no op was checked" in diagnosis["printed"]
    assert "Leave out --scope and --ignore" in diagnosis["printed"]
