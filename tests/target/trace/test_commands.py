"""The real command line, for a user who has torch's own debugging switched on."""

import os
import subprocess
import sys

import pytest
from command_line import diagnosis_in, torchblame, write
from rich.console import Console

from torchblame.driver.run import journal
from torchblame.driver.run.folder import claimed
from torchblame.driver.run.processes.launcher import launching
from torchblame.driver.session.results import Tracing, write_report
from torchblame.model.checks.options import CheckOptions
from torchblame.model.decisions.plan import Plan
from torchblame.model.diagnosis import Diagnosis, Proof, Verdict
from torchblame.model.trace import load
from torchblame.model.workload import Form, Workload

# Inductor generates no C++ for a matrix product, which keeps the probes quick.
BAD_PASS = """
    import torch
    import torch._inductor.config

    def swap_factors(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
            node.args = node.args[::-1]

    torch._inductor.config.post_grad_custom_post_pass = swap_factors

    def product(a, b):
        return a @ b

    torch.manual_seed(0)
    torch.compile(product)(torch.rand(4, 4), torch.rand(4, 4))
"""
KILLED_BY_A_PASS = """
    import os, signal, torch

    def model(x):
        return x.sin()

    def fatal(graph):
        os.kill(os.getpid(), signal.SIGABRT)

    torch.compile(model, options={"post_grad_custom_post_pass": fatal})(torch.ones(2))
"""
HEALTHY = """
    import torch

    torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))
"""
BROKEN_REPORT = """
    import sys
    from torchblame.cli import main
    from torchblame.driver.session import results

    results.page = lambda *args: 1 / 0
    main()
"""
one_diagnosis = pytest.mark.xdist_group("traced diagnosis")


def debugging(folder, *args):
    """Runs a command, and checks that it leaves nothing outside its own folder."""
    before = set(os.listdir(folder))
    variables = {
        "TORCH_COMPILE_DEBUG": "1",
        "TORCH_LOGS": "+dynamo,output_code,ir_pre_fusion",
        "TORCH_LOGS_OUT": str(folder / "their.log"),
        "TORCH_TRACE": str(folder / "their-traces"),
    }
    result = torchblame(*args, cwd=folder, env=os.environ | variables)
    assert set(os.listdir(folder)) - before <= {"torchblame-out"}
    assert "could not" not in result.stderr
    return result


def trace_in(folder):
    return load((folder / "torchblame-out" / "trace.json").read_bytes())


def report_in(folder):
    return folder / "torchblame-out" / "report.html"


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diagnosed")
    write(folder / "main.py", BAD_PASS)
    return folder, debugging(folder, "run", "--reduce-seconds", 0, "--only", "pass", "main.py")


@one_diagnosis
def test_run_writes_the_report_last_from_a_trace_of_the_captured_call(diagnosed):
    folder, result = diagnosed
    assert result.returncode == 1, result.stdout
    assert result.stdout.split()[-2:] == ["report", "torchblame-out/report.html"]
    trace = trace_in(folder)
    assert trace.notes == ()
    assert [run.name for graph in trace.graphs for run in graph.passes if run.touched] == ["swap_factors"]
    report = report_in(folder).read_text()
    sections = ("verdict", "fix", "proof", "guilty-passes", "explorer")
    assert sorted(sections, key=lambda name: report.index(f'<section id="{name}"')) == list(sections)


@one_diagnosis
def test_the_report_of_a_run_in_the_browser(diagnosed, opened):
    folder, _ = diagnosed
    report = opened(report_in(folder))
    assert "pass swap_factors" in report.text_content("h1")
    assert "return a @ b" in report.text_content("#verdict .guilty")
    assert report.text_content("#script-1") == (folder / "torchblame-out" / "workaround.py").read_text()
    assert report.locator(".ladder b").all_text_contents()[-2:] == ["passes", "fails"]
    assert report.locator("#probes .tag").count() >= 2
    before, after = report.locator("#guilty-passes .line.changed").all_text_contents()
    assert "(arg0_1, arg1_1)" in before
    assert "(arg1_1, arg0_1)" in after
    report.locator("#source [role=option]", has_text="a @ b").click()
    assert "extern_kernels.mm(" in report.text_content("#details")


@one_diagnosis
@pytest.mark.slow
def test_replay_writes_a_report(diagnosed, tmp_path):
    capture = diagnosed[0] / "torchblame-out" / "capture"
    result = debugging(tmp_path, "replay", "--stage", "dynamo", capture)  # The wrong stage, so the search is short.
    assert result.returncode == 4, result.stdout
    assert "swap_factors" in {run.name for run in trace_in(tmp_path).graphs[0].passes}
    assert '<section id="explorer"' in report_in(tmp_path).read_text()


@pytest.mark.slow
def test_crossref_writes_a_report(tmp_path):
    write(tmp_path / "main.py", HEALTHY)
    result = debugging(tmp_path, "crossref", "--", sys.executable, "main.py")
    assert result.returncode == 0, result.stdout
    assert [graph.backend for graph in trace_in(tmp_path).graphs] == ["eager"]
    assert '<section id="explorer"' in report_in(tmp_path).read_text()


@pytest.mark.parametrize(("command", "said"), [("decisions", "function"), ("probe", "")])
def test_the_commands_without_a_report(tmp_path, command, said):
    write(tmp_path / "main.py", HEALTHY)
    result = debugging(tmp_path, command, "main.py")
    assert (result.returncode, said in result.stdout) == (0, True)


def test_trace_keeps_what_came_before_the_process_was_killed(tmp_path):
    write(tmp_path / "main.py", KILLED_BY_A_PASS)
    result = debugging(tmp_path, "trace", "main.py")
    assert result.returncode == 0
    assert "killed by SIGABRT while compiling" in result.stdout
    (part,) = trace_in(tmp_path).graphs[0].parts
    assert ("aten.sin.default" in part.aot.readable, part.post_grad) == (True, None)
    assert "killed by SIGABRT" in report_in(tmp_path).read_text()


def test_trace_of_a_script_that_compiles_nothing(tmp_path):
    result = torchblame("trace", write(tmp_path / "main.py", ""), cwd=tmp_path)
    assert result.returncode == 4
    assert "never called torch.compile" in result.stdout


def test_a_broken_report_loses_neither_the_diagnosis_nor_its_status(tmp_path, pytestconfig):
    workload = ["--", sys.executable, pytestconfig.rootpath / "tests" / "stand_in.py", "7"]
    command = [sys.executable, write(tmp_path / "broken.py", BROKEN_REPORT), "run", "--culprit-only", *workload]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, diagnosis_in(tmp_path)["culprits"][0]["name"]) == (1, "op7")
    assert result.stderr.endswith("torchblame could not write report.html: division by zero.\n")
    assert "report.html" not in result.stdout


def test_a_traced_run_that_cannot_be_made_costs_only_the_explorer(tmp_path):
    workload = Workload(Form.COMMAND, "./since-deleted", (), str(tmp_path))
    diagnosis = Diagnosis(verdict=Verdict.FAULT, summary="crash", workload=workload, proof=Proof(Plan(), Plan(), ""))
    with claimed(tmp_path / "torchblame-out") as folder:
        journal.start(folder.journal, journal.header_for(workload, "2.13.0", None, CheckOptions()))
        with launching(workload, folder.scratch) as launcher:
            write_report(diagnosis, folder, folder.journal, Console(), Tracing(launcher, 60))
    assert "the traced run could not be made: cannot start ./since-deleted" in report_in(tmp_path).read_text()
