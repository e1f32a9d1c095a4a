"""Scripts that export, diagnosed through the command line. No kernel is built unless a test says so."""

import json
import subprocess
import sys
import textwrap

import pytest
from command_line import diagnosis_in, torchblame, write

OPENING = """
    import io, torch
    from torch.export import Dim, export

    aten = torch.ops.aten
    torch.manual_seed(0)

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.calls = torch.nn.Linear(4, 4), 0

        def forward(self, x, times=2):
            x = self.layer(x).tanh()
{body}
            return x.softmax(-1) * times

    net, x = Net().eval(), torch.randn(6, 4)

    def check(served, *args):
        torch.testing.assert_close(served(*args), net(*args))
"""


def diagnose(folder, body, ending, *options):
    opening = OPENING.format(body=textwrap.indent(textwrap.dedent(body), " " * 12))
    write(folder / "job.py", textwrap.dedent(opening) + textwrap.dedent(ending))
    result = torchblame("run", *options, "job.py", cwd=folder)
    assert "Traceback" not in result.stdout
    return diagnosis_in(folder), result.stdout


def blamed(diagnosis):
    return [(each["kind"], each["source"][0]["text"].rpartition("# ")[2]) for each in diagnosis["culprits"]]


BRANCH = """
    if x.shape[0] > 4:  # guilty
        x = x * 2
"""
slow = pytest.mark.slow
FAULTS = [
    pytest.param(
        BRANCH,
        "check(export(net, (x,), dynamic_shapes=({0: Dim.AUTO},)).module(), x[:3])",
        "branch",
        id="a branch",
    ),
    pytest.param(
        BRANCH,
        "check(export(net, (x,), dynamic_shapes=({0: Dim.AUTO},), strict=True).module(check_guards=False), x[:3])",
        "branch",
        id="a branch under strict, unguarded",
        marks=slow,
    ),
    pytest.param(
        "x = torch.stack([row.cumsum(0) for row in x])  # guilty",
        "check(export(net, (x,), dynamic_shapes=({0: Dim.AUTO},)).module(), x[:3])",
        "specialization",
        id="a size that a loop fixes",
        marks=slow,
    ),
    pytest.param(
        "",
        "served = export(net, (x, 2)).module()\ncheck(served, x, 2)\nserved(x, 3)  # guilty",
        "specialization",
        id="a number",
        marks=slow,
    ),
    pytest.param(
        "x = torch.nn.functional.silu(x)  # guilty",
        """
        program = export(net, (x,)).run_decompositions({aten.silu.default: torch.sigmoid})
        program.module()(x)
        """,
        "decomposition",
        id="a decomposition, with no check",
    ),
    pytest.param(
        "self.calls += 1\nx = x * self.calls  # guilty",
        "served = export(net, (x,)).module()\nfor step in range(3):\n    check(served, x)",
        "baked_state",
        id="Python state",
        marks=slow,
    ),
    pytest.param(
        "x = x * (1 if x.sum() > 0 else 2)  # guilty",
        "check(export(net, (x,)).module(), x)",
        "export",
        id="a refusal over data",
    ),
    pytest.param(
        "x = x.reshape(3, 8)  # guilty",
        "check(export(net, (x,), dynamic_shapes=({0: Dim('rows')},)).module(), x)",
        "export_option",
        id="a refusal over a declared size",
        marks=slow,
    ),
    pytest.param(
        "x = x + torch.from_numpy(x.detach().numpy())  # guilty",
        "check(export(net, (x,)).module(), x)",
        None,
        id="a refusal over memory",
        marks=slow,
    ),
    pytest.param(
        "x = x @ self.layer.weight.data  # guilty",
        "check(export(net, (x,)).module(), x)",
        "export",
        id="a refusal that names no line",
        marks=slow,
    ),
    pytest.param(
        "x = x * times",
        "served = export(net, (x[:, :4],) * 2).module()  # guilty\nserved(x, x + 1)",
        "specialization",
        id="one tensor for two examples",
        marks=slow,
    ),
    pytest.param(
        "self.old.copy_(self.new)  # guilty\nself.new.copy_(x)",
        """
        for name in ("new", "old"):
            net.register_buffer(name, torch.zeros(6, 4))
        with torch.no_grad():
            export(net, (x,)).run_decompositions().module()(x)
        """,
        "export_step",
        id="the order of mutations",
        marks=slow,
    ),
    pytest.param(
        "x = x * (2 if type(x) is torch.Tensor else 3)  # guilty",
        "export(net, (x,)).module()(x)",
        "export",
        id="tracing itself, with no check",
        marks=slow,
    ),
]


@pytest.mark.parametrize(("body", "ending", "kind"), FAULTS)
def test_the_decision_and_its_line_are_found(tmp_path, body, ending, kind):
    diagnosis, text = diagnose(tmp_path, body, ending, "--culprit-only")
    assert (diagnosis["verdict"], diagnosis["stage"]) == ("fault", "export"), text
    assert diagnosis["front_end"] == "torch.export"
    assert "guilty" in [line for _, line in blamed(diagnosis)], text
    assert kind in (None, *(each for each, _ in blamed(diagnosis))), text
    assert "Mend the script" not in text


def test_a_program_that_is_decomposed_saved_and_loaded_is_healthy(tmp_path):
    ending = """
    program = export(net, (x,), dynamic_shapes=({0: Dim.DYNAMIC},)).run_decompositions()
    torch.export.save(program, "net.pt2")
    served = torch.export.load("net.pt2").module()
    for rows in (6, 3):
        served(x[:rows])
    """
    diagnosis, text = diagnose(tmp_path, "", ending)
    assert diagnosis["verdict"] == "healthy", text
    code = "import torch; print(torch.export.load('net.pt2').module()(torch.ones(5, 4)).shape)"
    assert "[5, 4]" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)


def test_healthy_names_what_was_made_of_a_program_and_not_compared(tmp_path):
    ending = """
    import copy
    served = (program := export(net, (x,))).module()
    for each in (served, copy.deepcopy(served), torch.export.unflatten(program)):
        each(x)
    """
    diagnosis, text = diagnose(tmp_path, "", ending)
    assert diagnosis["verdict"] == "healthy", text
    for what in ("a copy of the exported module", "an unflattened program"):
        assert f"no call of {what} was compared" in diagnosis["summary"]


def test_a_module_that_fails_by_itself_is_not_exports_fault(tmp_path):
    ending = "export(net, (x,), dynamic_shapes=({0: Dim.AUTO},)).module()(x[:, :3])"
    diagnosis, text = diagnose(tmp_path, "", ending, "--culprit-only")
    assert diagnosis["verdict"] == "fails_without_compile", text


@slow
def test_state_that_the_stand_in_shares_is_not_held_against_the_script(tmp_path):
    ending = "served = export(net, (x,)).module()\ntorch.testing.assert_close([net(x), net(x)][-1], served(x))"
    diagnosis, text = diagnose(tmp_path, "self.calls += 1\nx = x * self.calls", ending, "--culprit-only")
    assert diagnosis["verdict"] == "inconclusive", text
    assert "copy.deepcopy" in text


@slow
def test_a_program_that_was_made_elsewhere_is_said_to_be(tmp_path):
    diagnosis, text = diagnose(tmp_path, "", "torch.export.save(export(net, (x,)), 'net.pt2')")
    assert diagnosis["verdict"] == "inconclusive"
    assert "never calls the program that it exports" in text
    for ending in (".module()(x)", ".run_decompositions().module()(x[:3])"):
        diagnosis, text = diagnose(tmp_path, "", f"torch.export.load('net.pt2'){ending}")
        assert diagnosis["verdict"] == "inconclusive", text
        assert "the exported program net.pt2 was built elsewhere" in text
        assert "a script that builds it and then calls it" in text


@slow
def test_what_the_script_itself_changes_is_not_held_against_export(tmp_path):
    ending = """
    def served():
        return export(net, (x,)).module()

    program = export(net, (x,))
    program.graph.find_nodes(op="call_function", target=aten.tanh.default)[0].target = aten.relu.default
    program.graph_module.recompile()
    program.module()(x)
    program = export(net, (x,))
    program.state_dict["layer.bias"] = torch.nn.Parameter(torch.ones(4))
    program.module()(x)
    (module := served()).load_state_dict(Net().state_dict(), assign=True)
    module(x)
    torch.func.functional_call(served(), Net().state_dict(), x)
    (module := served()).register_forward_hook(lambda module, args, result: -result)
    module(x)
    module = export(net, (x,)).run_decompositions().module()
    with torch.autocast("cpu", torch.bfloat16):
        module(x)
    module = served()
    net.layer.register_forward_hook(lambda module, args, result: -result)
    module(x)
    """
    diagnosis, text = diagnose(tmp_path, "", ending)
    assert diagnosis["verdict"] == "inconclusive", text
    assert "were never checked" in text


@slow
@pytest.mark.parametrize("call", ["copy.deepcopy(program.module())", "torch.export.unflatten(program)"])
def test_a_use_that_is_not_followed_is_not_put_down_to_the_script(tmp_path, call):
    ending = f"import copy\nprogram = export(net, (x,))\ncheck({call}, x)"
    diagnosis, text = diagnose(tmp_path, "x = x * (2 if type(x) is torch.Tensor else 3)", ending, "--culprit-only")
    assert diagnosis["verdict"] == "inconclusive", text
    assert "still ran exported" in text


@slow
def test_trace_and_crossref_see_an_export(tmp_path):
    ending = """
    @torch.library.custom_op("tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(lambda x: x.new_empty(x.shape, dtype=torch.float64))
    with torch.no_grad():
        export(net, (x,)).module()(x)
    """
    opening = OPENING.format(body=" " * 12 + "x = twice(x)")
    write(tmp_path / "job.py", textwrap.dedent(opening) + textwrap.dedent(ending))
    result = torchblame("crossref", "job.py", cwd=tmp_path)
    assert [each["op"] for each in diagnosis_in(tmp_path)["mismatches"]] == ["tests.twice.default"], result.stdout
    result = torchblame("trace", "job.py", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    (graph,) = json.loads((tmp_path / "torchblame-out" / "trace.json").read_text())["graphs"]
    assert graph["function"] == "Net.forward"
    assert "tests.twice" in graph["dynamo"]["readable"]
