"""Here Inductor generates Triton. The kernels run on the GPU if there is one, and otherwise in Triton's interpreter."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
from in_process import places, under  # noqa: F401
from transcribing import transcribed  # noqa: F401

CASES = Path(__file__).parents[2] / "corpus" / "triton"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

if DEVICE == "cpu":
    sys.path.append(str(CASES))
    importlib.import_module("triton_on_cpu")


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def case(tmp_path):
    """Copies a script of corpus/triton into the test's folder, with the module that it imports."""

    def copy(name):
        shutil.copy(CASES / "triton_on_cpu.py", tmp_path)
        return Path(shutil.copy(CASES / f"{name}.py", tmp_path))

    return copy
