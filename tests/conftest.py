import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

gc.set_threshold(100_000)  # torch has a million objects, and looking through them takes a fifth of the tests' time.


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Tests plant faults that torch's cache keys cannot see, so they stay out of the developer's own cache."""
    folder = tmp_path_factory.mktemp("inductor")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
        for name in [name for name in os.environ if name.startswith(("TORCH_", "TORCHDYNAMO_"))]:
            patch.delenv(name)
        yield folder


@pytest.fixture(scope="session")
def used_before(private_compile_cache):
    """A user has run torch.compile before, so their cache knows what the CPU can do. That halves a diagnosis."""
    code = "import torch; torch.set_num_threads(1); torch.compile(lambda x: (x @ x).sin().sum(0))(torch.ones(4, 4))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def folder(tmp_path):
    """A working directory with an awkward name, and the stand-in for a compiled program."""
    place = tmp_path / "a földer"
    place.mkdir()
    shutil.copy(Path(__file__).with_name("stand_in.py"), place)
    return place


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
