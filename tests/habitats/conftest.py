import shutil
from pathlib import Path

import pytest


@pytest.fixture
def folder(tmp_path):
    place = tmp_path / "a földer"
    place.mkdir()
    shutil.copy(Path(__file__).parents[1] / "stand_in.py", place)
    return place
