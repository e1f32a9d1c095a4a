"""What a release stored opens whole in every later one. A sample is never edited: a new format gets a new one."""

import json
import os
import subprocess
import sys
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import msgspec
import pytest

from torchblame.driver.run import journal
from torchblame.model import diagnosis
from torchblame.model.decisions import plan
from torchblame.model.errors import UsageError
from torchblame.model.programs import capture
from torchblame.model.programs.script import replay_script
from torchblame.model.speed import diagnosis as speed

SAMPLES = Path(__file__).parents[1] / "samples"


def keeps(loaded, stored):
    """Whether all that was stored is still there. Fields may have been added."""
    if isinstance(stored, dict):
        return all(key in loaded and keeps(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(keeps, loaded, stored))
    return loaded == stored


def is_whole(loaded, content):
    return keeps(json.loads(msgspec.json.encode(loaded)), json.loads(content))


@pytest.mark.parametrize("kind", [diagnosis, plan, journal, capture])
def test_each_format_has_a_sample_of_each_version(kind):
    name = kind.__name__.rpartition(".")[2]
    assert sorted(path.stem for path in SAMPLES.glob(f"{name}-*")) == [f"{name}-{n + 1}" for n in range(kind.FORMAT)]


def test_a_diagnosis():
    content = (SAMPLES / "diagnosis-1.json").read_bytes()
    assert is_whole(msgspec.json.decode(content, type=diagnosis.Diagnosis), content)


def test_a_diagnosis_of_speed():
    content = (SAMPLES / f"speed-{speed.FORMAT}.json").read_bytes()
    assert is_whole(msgspec.json.decode(content, type=speed.SpeedDiagnosis), content)


def test_a_plan():
    path = SAMPLES / "plan-1.json"
    assert is_whole({"format": 1, "plan": plan.load(path)}, path.read_bytes())


def test_a_journal():
    path = SAMPLES / "journal-1.jsonl"
    header, entries, _ = journal.read(path)
    assert all(is_whole(*pair) for pair in zip([header, *entries], path.read_bytes().splitlines(), strict=True))


def test_a_capture_opens_and_its_call_can_be_made():
    folder = SAMPLES / "capture-1"
    loaded = capture.load(folder)
    assert is_whole(loaded, (folder / capture.DESCRIPTION).read_bytes())
    script = replay_script(loaded.program, [str(folder / capture.TENSORS)]).text
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    assert subprocess.run([sys.executable, "-c", script], env=environment, check=False).returncode == 0


@pytest.mark.parametrize(("name", "load"), [("plan-1.json", plan.load), ("journal-1.jsonl", journal.read)])
def test_a_newer_format_is_refused(tmp_path, name, load):
    (tmp_path / name).write_text((SAMPLES / name).read_text().replace("1,", "99,", 1))
    with pytest.raises(UsageError, match="from a newer torchblame"):
        load(tmp_path / name)


def test_the_entry_points_of_an_editable_install_of_the_last_release_still_load(tmp_path):
    backend = EntryPoint("", "torchblame.checks.crossref.backend:torchblame_crossref", "").load()
    assert backend is entry_points(group="torch_dynamo_backends")["torchblame_crossref"].load()

    command = [sys.executable, "-m", "pytest", "-p", "torchblame.plugin", "--help"]
    alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "--torchblame-out" in subprocess.check_output(command, cwd=tmp_path, env=alone, text=True)
