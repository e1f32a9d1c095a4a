"""`torchblame.switch_off` in the user's own process, with the caches on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command_line import write

import torchblame

ID = "lowering:model@main.py/forward/neg/aten.neg.default"
SCRIPT = """
    import sys, torch, torchblame
    from torch._inductor.lowering import lowerings

    lowerings[torch.ops.aten.neg.default] = lowerings[torch.ops.aten.abs.default]
    if sys.argv[1:]:
        torchblame.switch_off(*sys.argv[2:], torch=sys.argv[1])

    def model(x):
        return x.neg()

    print(torch.compile(model)(torch.ones(3)).sum().item())
"""


def test_it_holds_on_cold_and_warm_caches_and_warns_when_it_may_be_stale(tmp_path, private_compile_cache, used_before):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    shutil.copytree(private_compile_cache, tmp_path / "cache")

    def run(*args, above=""):
        write(tmp_path / "main.py", above + SCRIPT)
        result = subprocess.run(
            [sys.executable, "main.py", *args], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return result.stdout.strip(), [line for line in result.stderr.splitlines() if "WorkaroundWarning:" in line]

    assert run() == ("3.0", [])
    printed, (other_torch, unmatched) = run("2.0.0", ID, "lowering:gone", above="\n\n")
    assert printed == "-3.0"
    assert "verified with torch 2.0.0" in other_torch
    assert "never came to lowering:gone" in unmatched
    shutil.copy(Path(__file__).parents[1] / "samples" / "workaround-1.py", tmp_path / "workaround.py")
    for _ in ("cold", "warm"):
        printed, warnings = run(above="    import workaround")
        assert printed == "-3.0"
        assert len(warnings) == (not torch.__version__.startswith("2.13.0"))


def test_what_is_no_id_is_refused():
    with pytest.raises(ValueError, match="is not the id of a decision"):
        torchblame.switch_off("neg")
