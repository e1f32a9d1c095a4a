"""`--against`. The other environments share this torch, and each changes the planted fault as a release might."""

import os
import site
import subprocess
import sys
import textwrap
import venv

import pytest
from command_line import diagnosis_in, torchblame, write

SCRIPT = """
    import torch
    from torch._dynamo.backends.common import aot_autograd

    table = {torch.ops.aten.erf.default: lambda x: x.tanh()}
    backend = aot_autograd(fw_compiler=lambda gm, inputs: gm, decompositions=table)
    torch.compile(lambda x: x.sin().erf(), backend=backend)(torch.linspace(-1, 1, 8))
"""
ON_IMPORT = """
    import importlib.abc, importlib.util, sys

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, name, path, target=None):
            if name != "torch._dynamo.backends.common":
                return None
            sys.meta_path.remove(self)
            spec = importlib.util.find_spec(name)
            load = spec.loader.exec_module

            def exec_module(module):
                load(module)
                make = module.aot_autograd
                module.aot_autograd = lambda decompositions=None, **options: make(decompositions={}, **options)

            spec.loader.exec_module = exec_module
            return spec

    sys.meta_path.insert(0, Finder())
"""


def environment(folder, *, with_packages=True, change=""):
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    (packages,) = folder.glob("lib/*/site-packages")
    ours = [each for each in sys.path if each.endswith("site-packages")] or site.getsitepackages()
    lines = [f"import site; site.addsitedir({each!r})" for each in ours if with_packages]
    if change:
        write(packages / "release.py", change)
        lines.append("import release")
    (packages / "others.pth").write_text("\n".join(lines))
    return python


def changed(table):
    return textwrap.dedent(ON_IMPORT).replace("decompositions={}", f"decompositions=decompositions and {table}")


@pytest.mark.slow
def test_each_environment_gets_its_answer(tmp_path):
    others = {
        "same": "",
        "mended": changed("{}"),
        "rewritten": changed("dict.fromkeys(decompositions, lambda x: x.atan())"),
        "raising": changed("dict.fromkeys(decompositions, lambda x: x.no_such_op())"),
    }
    options = [f"--against={environment(tmp_path / name, change=change)}" for name, change in others.items()]
    (work := tmp_path / "work").mkdir()
    write(work / "job.py", SCRIPT)
    result = torchblame("run", *options, "job.py", cwd=work)
    found = diagnosis_in(work)["against"]
    assert [each["fares"] for each in found] == ["fails", "passes", "fails", "fails_otherwise"], result.stdout
    assert [each["fate"] for each in found[:3]] == ["same_code", "absent", "other_code"], result.stdout
    changes = [line for line in found[2]["diff"].splitlines() if line.startswith(("- ", "+ "))]
    assert any(line[0] == "-" and "tanh" in line for line in changes)
    assert any(line[0] == "+" and "atan" in line for line in changes)
    for text in (
        result.stdout,
        *((work / "torchblame-out" / name).read_text() for name in ("issue.md", "report.html")),
    ):
        assert "passes there" in text
        assert "fails there too" in text


def test_the_captured_call_is_run_where_there_is_no_repro(tmp_path):
    mended = environment(tmp_path / "mended", change=changed("{}"))
    (work := tmp_path / "work").mkdir()
    write(work / "job.py", SCRIPT)
    result = torchblame("run", "--culprit-only", "--no-confirm", "--against", mended.parents[1], "job.py", cwd=work)
    assert "the captured call passes there" in result.stdout
    assert diagnosis_in(work)["starts"] == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [("missing", "there is no such Python"), ("bare", "torch is not installed"), ("false", "does not run as Python")],
)
def test_a_python_that_will_not_do_is_refused_before_the_job_starts(tmp_path, name, words):
    environment(tmp_path / "bare", with_packages=False)
    write(tmp_path / "job.py", "open('started', 'w')")
    result = torchblame("run", "--against", name, "job.py", cwd=tmp_path)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "started").exists()


def test_the_visitor_needs_nothing_of_torchblames(tmp_path):
    from torchblame.target import visitor

    script = write(
        tmp_path / "script.py", "try:\n    1 / 0\nexcept Exception as error:\n    raise KeyError(3) from error"
    )
    python = environment(tmp_path / "bare", with_packages=False)
    bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([python, visitor.__file__, tmp_path / "answer.json", script], env=bare, check=True)
    answer = (tmp_path / "answer.json").read_text()
    assert answer.index("KeyError") < answer.index("ZeroDivisionError")
