"""Scripts as people really write them get the diagnosis that a tidy one gets."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from command_line import COMMAND, diagnosis_in, torchblame, write

SIBLING = """
    import torch
    from torch._inductor.lowering import lowerings

    lowerings[torch.ops.aten.neg.default] = lowerings[torch.ops.aten.abs.default]

    def model(x):
        y = x.exp()
        return y.neg()  # schuldig ✓
"""
UNTIDY = """\
    import argparse, os, sys, threading
    os.environ["TORCHINDUCTOR_MAX_FUSION_SIZE"] = "32"
    import torch
    from 模型 import model

    def work(x, results):
        compiled = torch.compile(model)
        for _ in range(3):
            results.append(compiled(x))

    def main():
        parser = argparse.ArgumentParser()
        parser.add_argument("--mebibytes", type=int, required=True)
        size, results = parser.parse_args().mebibytes, []
        os.chdir("/")
        x = torch.tensor([float(word) for word in sys.stdin.read().split()])
        for _ in range(size):
            sys.stdout.buffer.write(b"\\xff" * 2**20)
        thread = threading.Thread(target=work, args=(x, results))
        thread.start()
        thread.join()
        try:
            torch.testing.assert_close(results[-1], model(x[[0, 1, 2]]))
        except AssertionError:
            sys.exit(1)
        os._exit(0)

    if __name__ == "__main__":
        main()
"""


@pytest.mark.usefixtures("used_before")
@pytest.mark.parametrize(
    ("options", "mebibytes"),
    [(["--confirm"], 1024), pytest.param(["--no-compare"], 1, marks=pytest.mark.slow)],
    ids=["replay", "whole"],
)
def test_every_habit_at_once(tmp_path, options, mebibytes):
    (folder := tmp_path / "мой проект").mkdir()
    for name, text in (("模型.py", SIBLING), ("train it.py", UNTIDY)):
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8-sig", newline="\r\n")
    result = torchblame(
        "run", "--culprit-only", *options, "train it.py", "--mebibytes", mebibytes, cwd=folder, input="1 2 3"
    )
    diagnosis = diagnosis_in(folder)
    assert [culprit["name"] for culprit in diagnosis["culprits"]] == ["aten.neg.default"], result.stdout
    assert "模型.py:9   return y.neg()  # schuldig ✓" in result.stdout
    assert diagnosis["notes"] == []
    assert "--no-compare" in options or diagnosis["replay"]["confirmed"]


@pytest.mark.parametrize("ends", [True, False], ids=["long", "endless"])
def test_every_probe_reads_the_same_input(tmp_path, ends):
    shutil.copy(Path(__file__).parents[1] / "stand_in.py", tmp_path)
    job = f"""
        import sys
        from stand_in import compile_and_run

        sys.exit(0 if compile_and_run(int(sys.stdin.{"read" if ends else "readline"}().split()[-1])) else 1)
    """
    write(tmp_path / "job.py", job)
    command = [*COMMAND, "run", "--culprit-only", "--", sys.executable, "job.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        process.stdin.write(b"0 " * 200_000 * ends + b"6\n")
        process.stdin.close() if ends else process.stdin.flush()
        process.wait()
    assert diagnosis_in(tmp_path)["culprits"][0]["name"] == "op6"


def test_a_run_that_was_started_early_is_believed_only_if_it_passes(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "stand_in.py", tmp_path)
    job = """
        import os, sys
        from stand_in import compile_and_run, read_spec

        waits = read_spec().gate is not None
        passes = compile_and_run(6)
        if waits:
            os.makedirs("__pycache__/waited")
        sys.exit(0 if passes and not waits else 1)
    """
    write(tmp_path / "job.py", job)
    torchblame("run", "--culprit-only", "--jobs", 2, "--", sys.executable, "job.py", cwd=tmp_path)
    assert os.path.exists(tmp_path / "__pycache__" / "waited")
    assert diagnosis_in(tmp_path)["culprits"][0]["name"] == "op6"
