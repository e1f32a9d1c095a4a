"""A replay that compiles only a few steps gives them their real inputs and gradients."""

import runpy

import pytest
import torch

from torchblame.model.programs.program import Identity, Input, Program, Step, TensorForm
from torchblame.model.programs.script import replay_script
from torchblame.model.programs.window import window_script

FORM = TensorForm("torch.float32", (4,), (1,))
STEPS = (
    Step("part", "sin", "x.sin()", ("x",)),
    Step("halves", "chunk", "part.chunk(2)", ("part",)),
    Step("first", "getitem", "halves[0]", ("halves",)),
    Step("soft", "silu", "F.silu(first)", ("first",)),
    Step("total", "add", "soft.sum() + part * x", ("soft", "part", "x")),
)
PROGRAM = Program(
    Identity("model@train.py:1#0", "model"),
    (Input("x", form=FORM, text="torch.randn(SHAPE)", requires_grad=True),),
    ("x",),
    STEPS,
    ("total",),
    gradients=(("total", ""),),
)


def gradient_in(script, path, monkeypatch):
    leaves, compiled, randn = [], [], torch.randn
    monkeypatch.setattr(torch, "randn", lambda *shape: leaves.append(randn(*shape)) or leaves[-1])
    monkeypatch.setattr(torch, "compile", lambda function: compiled.append(function.__name__) or function)
    path.write_text(script.text)
    runpy.run_path(str(path))
    assert compiled == [script.function]
    return leaves[0].grad


@pytest.mark.parametrize("window", [range(start, stop) for stop in range(1, 6) for start in range(stop)], ids=str)
def test_any_window_computes_what_the_whole_does(tmp_path, monkeypatch, window):
    expected = gradient_in(replay_script(PROGRAM, []), tmp_path / "whole.py", monkeypatch)
    assert torch.equal(gradient_in(window_script(PROGRAM, [], window), tmp_path / "part.py", monkeypatch), expected)
