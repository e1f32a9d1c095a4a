"""Process-wide switches and environment variables are carried by their values."""

import subprocess
import sys

import pytest

from torchblame.model.environment import as_statements, steering_variables

START = "import torch; from torchblame.target.capture import flags; flags.note_defaults()\n"
END = "\nprint(*flags.changed_flags(), sep='\\n')"


@pytest.mark.hooks
def test_the_statements_bring_the_same_switches_back():
    def changed(code):
        return subprocess.run(
            [sys.executable, "-c", START + code + END], capture_output=True, text=True, check=True
        ).stdout

    statements = changed(
        "torch.set_num_threads(13); torch.backends.cuda.matmul.allow_tf32 = True; torch.backends.cudnn.benchmark = True"
    )
    assert "set_num_threads(13)" in statements
    assert "cuda.matmul.fp32_precision = 'tf32'" in statements
    assert "deterministic" not in statements
    assert set(statements.splitlines()) <= set(changed(statements).splitlines())


def test_variables_that_steer_the_compiler_come_along_and_no_others(monkeypatch):
    for name in ("TORCHINDUCTOR_FREEZING", "TORCHINDUCTOR_CACHE_DIR", "WANDB_API_KEY"):
        monkeypatch.setenv(name, "1")
    statements = as_statements(steering_variables())
    assert "os.environ['TORCHINDUCTOR_FREEZING'] = '1'" in statements
    assert not any("CACHE" in text or "WANDB" in text for text in statements)
