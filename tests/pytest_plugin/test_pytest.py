"""`pytest --torchblame`, and pytest as a workload."""

import json
import shlex
import subprocess
import sys

import pytest
from command_line import diagnosis_in, torchblame, write

CONFTEST = """
    def pytest_addoption(parser):
        parser.addoption("--width", type=int, required=True)
"""
PLANTED = """
    import pytest, torch
    from torch._inductor.lowering import lowerings

    lowerings[torch.ops.aten.neg.default] = lowerings[torch.ops.aten.abs.default]

    @torch.compile
    def model(x):
        y = x.exp()
        return y.neg()  # guilty

    def test_that_compiles_first(request):
        model(torch.ones(request.config.getoption("width")))

    @pytest.mark.parametrize("sign", ["a/b c"])
    def test_that_reuses_the_code(request, sign):
        assert (model(torch.ones(request.config.getoption("width"))) < 0).all()

    def test_that_compiles_nothing():
        assert torch.ones(1) == 2
"""
STANDING_IN = """
    from stand_in import compile_and_run

    def test_job(tmp_path):
        (tmp_path / "checkpoint").touch()
        assert compile_and_run(5), "the loss went up"

    def test_after_it():
        pass
"""
KEEPING = """
    import gc, sys, weakref
    import pytest, torch

    gc.disable()
    made, compiled = {}, torch.compile(lambda x: x + 1, backend="eager")

    def tensor(name):
        made[name] = weakref.ref(result := compiled(torch.ones(3)))
        return result

    def note(when):
        with open("alive", "a") as file:
            print(when, [name for name, each in made.items() if each() is not None], "of", len(made), file=file)

    torch.cuda.empty_cache = lambda: note("emptied")
    sys.addaudithook(lambda event, args: event == "subprocess.Popen" and "torchblame" in args[1] and note("probed"))

    @pytest.fixture(scope="session")
    def shared():
        return tensor("fixture")

    class TestModel:
        def test_method(self):
            self.weight = tensor("attribute")

    def test_last(shared):
        local = tensor("local")
        assert local is shared
"""


def run_pytest(*args, cwd):
    return subprocess.run([sys.executable, "-m", "pytest", *args], cwd=cwd, capture_output=True, text=True, check=False)


@pytest.mark.usefixtures("used_before")
@pytest.mark.parametrize("workers", [[], pytest.param(["-n", "1"], marks=pytest.mark.slow)])
def test_the_diagnosis_stands_under_the_failure(folder, workers):
    write(folder / "conftest.py", CONFTEST)
    write(folder / "test_model.py", PLANTED)
    result = run_pytest("--torchblame", "--width", "8", "-p", "no:logging", *workers, "test_model.py", cwd=folder)
    assert result.returncode == 1
    _, ours, other = result.stdout.split("_ test_that_")
    assert "lowering of aten.neg.default" in ours, result.stdout
    assert "test_model.py:10   return y.neg()  # guilty" in ours
    (out,) = (folder / "torchblame-out").iterdir()
    assert f"report    torchblame-out/{out.name}/report.html" in ours
    assert "culprit" not in other
    going_on = shlex.split(ours.partition("For a workaround and a repro: ")[2].splitlines()[0])
    assert going_on[-1] == "test_model.py::test_that_reuses_the_code[a/b c]"
    assert len(json.loads((folder / ".pytest_cache/v/cache/lastfailed").read_text())) == 2


@pytest.mark.parametrize(
    ("workers", "moments"),
    [([], ["emptied", "probed"]), pytest.param(["-n", "1"], ["emptied"], marks=pytest.mark.slow)],
)
def test_the_tests_tensors_are_freed_before_the_probes_start(folder, workers, moments):
    write(folder / "test_keeping.py", KEEPING)
    result = run_pytest("--torchblame", "--torchblame-options=--help", *workers, "test_keeping.py", cwd=folder)
    assert "1 failed, 1 passed" in result.stdout
    assert "assert local is shared" in result.stdout
    assert (folder / "alive").read_text().splitlines() == [f"{when} [] of 3" for when in moments]


def test_without_the_flag_it_imports_nothing_and_writes_nothing(folder):
    write(
        folder / "test_idle.py",
        """
        import sys

        def test_idle():
            assert not [name for name in sys.modules if name == "torch" or name.startswith("torchblame.pytest_plugin.")]
            assert "torchblame.pytest_plugin" in sys.modules
        """,
    )
    assert run_pytest("test_idle.py", cwd=folder).returncode == 0
    assert not (folder / "torchblame-out").exists()


def test_as_a_workload_it_keeps_the_tests_exception_and_the_users_records(folder):
    write(folder / "test_job.py", STANDING_IN)
    write(folder / "pytest.ini", "[pytest]\naddopts = --torchblame -W error --basetemp=kept --junitxml=kept.xml")
    (folder / "kept").mkdir()
    kept = [write(folder / name, "mine") for name in ("kept/file", "kept.xml")]
    result = torchblame("run", "--culprit-only", "--", sys.executable, "-m", "pytest", "test_job.py", cwd=folder)
    diagnosis = diagnosis_in(folder)
    assert diagnosis["culprits"][0]["name"] == "op5", result.stdout
    assert diagnosis["failure"]["message"].startswith("the loss went up")
    assert [path.read_text() for path in kept] == ["mine", "mine"]
    assert not (folder / ".pytest_cache/v/cache/lastfailed").exists()


def test_a_test_that_does_not_exist_is_not_the_scripts_fault(folder):
    write(folder / "test_job.py", STANDING_IN)
    assert torchblame("run", "--", sys.executable, "-m", "pytest", "test_job.py::typo", cwd=folder).returncode == 4
