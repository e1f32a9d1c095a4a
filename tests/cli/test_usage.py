"""Wrong usage gets one clear message, exit status 2, and loses nothing."""

import os
import subprocess
import sys

import pytest
from command_line import torchblame, write

from torchblame.model.versions import unsupported


def refused(result, words):
    assert result.returncode == 2, result.stdout + result.stderr
    assert words in result.stderr
    assert "Traceback" not in result.stderr
    return True


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "script.py", "print('hello')")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["run"], "Name a script"),
        (["run", "--"], "Name a command"),
        (["run", "missing.py"], "there is no script missing.py"),
        (["run", "sh", "job.sh"], "write `-- sh ...`"),
        (["run", "-m", "no_such_module"], "there is no module no_such_module"),
        (["run", "--", "no-such-command"], "there is no command"),
        (["run", "--colour", "script.py"], "No such option"),
        (["run", "--jobs", "0", "script.py"], "--jobs"),
        (["run", "--timeout", "nan", "script.py"], "--timeout"),
        (["run", "--only", "luck", "script.py"], "--only"),
        (["run", "--try", "split_reductions", "script.py"], "NAMESPACE.NAME=VALUE"),
        (["run", "--try", "inductor.x=[1]", "script.py"], "must be True, False"),
        (["run", "--try", "inductor.split_reduction=False", "script.py"], "Did you mean inductor.split_reductions?"),
        (["run", "--out", "script.py", "script.py"], "it is not a folder"),
        (["run", "--out", "script.py/below", "script.py"], "it is not a folder"),
        (["run", "--resume", "script.py"], "nothing to resume"),
        (["probe", "--plan", "missing.json", "script.py"], "cannot read the plan"),
        (["probe", "--plan", "script.py", "script.py"], "is not a plan"),
        (["probe", "--off", "tanh", "script.py"], "is not the id of a decision"),
    ],
)
def test_wrong_usage(script, args, words):
    assert refused(torchblame(*args, cwd=script.parent), words)
    assert script.read_text() == "print('hello')"


def test_a_file_of_the_users_is_not_overwritten(script):
    theirs = write(script.with_name("diagnosis.json"), "mine")
    assert refused(torchblame("run", "--out", ".", "script.py", cwd=script.parent), "was not written by torchblame")
    assert theirs.read_text() == "mine"


def test_a_result_that_the_user_has_edited_is_not_overwritten(script):
    run = ["run", "--", sys.executable, "script.py"]
    assert torchblame(*run, cwd=script.parent).returncode == 4
    assert torchblame(*run, cwd=script.parent).returncode == 4
    edited = write(script.parent / "torchblame-out" / "diagnosis.json", "my notes")
    assert refused(torchblame(*run, cwd=script.parent), "has been edited")
    assert torchblame("probe", *run[1:], cwd=script.parent).stdout == "hello\n"
    assert edited.read_text() == "my notes"


def test_an_unsupported_torch(script):
    (script.parent / "torch-2.4.1.dist-info").mkdir()
    write(script.parent / "torch-2.4.1.dist-info" / "METADATA", "Name: torch\nVersion: 2.4.1\n")
    assert refused(torchblame("run", "script.py", cwd=script.parent), "torch 2.4.1 is not supported")


@pytest.mark.parametrize(
    ("version", "supported"),
    [
        ("2.11.0", True),
        ("2.13.0+cpu", True),
        ("2.16.0a0+git1", True),
        ("2.9.1", False),
        ("2.17.0", False),
        ("?", False),
    ],
)
def test_supported_versions(version, supported):
    assert (unsupported(version) is None) == supported


def test_no_cpp_compiler(tmp_path):
    write(tmp_path / "script.py", "import torch; torch.compile(torch.sin)(torch.ones(3))")
    environment = os.environ | {"CXX": "/no/such/compiler"}
    result = torchblame("run", "--", sys.executable, "script.py", cwd=tmp_path, env=environment)
    assert refused(result, "no working C++ compiler")


def test_the_command_line_imports_no_torch():
    code = "import sys, torchblame.driver.session.diagnosing, torchblame.cli.demo; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
def test_a_compiler_that_builds_nothing_is_not_taken_for_a_bad_lowering(tmp_path):
    write(tmp_path / "script.py", "import torch; torch.compile(lambda x: x.sin().sum(0))(torch.ones(3, 3))")
    write(tmp_path / "c++", '#!/bin/sh\ncase "$*" in *.main.cpp*) exit 1;; esac\nexec g++ "$@"').chmod(0o755)
    result = torchblame("run", "script.py", cwd=tmp_path, env=os.environ | {"CXX": str(tmp_path / "c++")})
    assert (result.returncode, "cannot build even the simplest kernel" in result.stdout) == (4, True), result.stdout
    assert "environment variable CXX" in result.stdout


@pytest.mark.parametrize("command", ["run", "slow", "trace", "crossref"])
def test_torch_is_not_imported_before_the_script_has_set_its_environment(tmp_path, command):
    script = "import sys\nwith open('seen', 'a') as file:\n    print('torch' in sys.modules, file=file)\n"
    (tmp_path / "job.py").write_text(script)
    torchblame(command, "job.py", cwd=tmp_path)
    assert (tmp_path / "seen").read_text().split()[0] == "False"
