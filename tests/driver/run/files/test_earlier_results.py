"""A new search moves the last one's results aside."""

import shutil

import pytest
from command_line import torchblame

from torchblame.driver.run.folder import claimed
from torchblame.driver.run.journal import Journal
from torchblame.driver.session.earlier import make_way
from torchblame.model.decisions.plan import Plan
from torchblame.model.errors import UsageError
from torchblame.model.programs import capture
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request

WRITTEN = ["diagnosis.json", "graphs/0/code.py", "repro.py", "trace.json"]
CAPTURE = [f"capture/{capture.DESCRIPTION}", f"capture/{capture.TENSORS}"]


def search(folder, text):
    for name in WRITTEN:
        folder.write(name, text.encode())
    (folder.scratch / "capture").mkdir()
    for name in CAPTURE:
        (folder.scratch / name).write_text(text)
    folder.keep_capture(folder.scratch / "capture")


def files_in(path):
    found = {str(file.relative_to(path)): file for file in path.rglob("*") if file.is_file()}
    return {name: file.read_text() for name, file in found.items() if not name.startswith((".torchblame", "earlier"))}


def test_each_search_gets_a_folder_of_its_own(folder):
    assert folder.set_aside(with_capture=True) is None
    for text in ("1", "2"):
        search(folder, text)
        assert make_way(folder, Journal(folder.journal, {}), captures=True) == folder.path / "earlier" / text
    assert sorted(path.name for path in folder.path.iterdir()) == [".torchblame", "earlier"]
    for text in ("1", "2"):
        assert files_in(folder.path / "earlier" / text) == dict.fromkeys(WRITTEN + CAPTURE, text)


def test_a_resumed_search_keeps_its_results_but_not_a_capture_that_its_journal_lacks(folder):
    search(folder, "1")
    record = Journal(folder.journal, {Request(Plan()): Outcome()})
    assert make_way(folder, record, captures=False) is None
    assert sorted(files_in(make_way(folder, record, captures=True))) == CAPTURE
    assert sorted(files_in(folder.path)) == WRITTEN


def test_a_move_that_was_cut_short_is_finished_by_the_next_command(place, monkeypatch):
    def move_once(source, target):
        patch.setattr(shutil, "move", lambda *_: pytest.fail("killed"))
        source.rename(target)

    with claimed(place.out) as folder, monkeypatch.context() as patch:
        search(folder, "1")
        patch.setattr(shutil, "move", move_once)
        with pytest.raises(pytest.fail.Exception):
            folder.set_aside(with_capture=True)
    with claimed(place.out):
        assert files_in(place.out / "earlier/1") == dict.fromkeys(WRITTEN + CAPTURE, "1")


def test_a_file_in_the_way_is_reported_and_nothing_moves(folder):
    search(folder, "1")
    (folder.path / "earlier").write_text("mine")
    with pytest.raises(UsageError, match="cannot move the last results"):
        folder.set_aside()
    assert sorted(files_in(folder.path)) == CAPTURE + WRITTEN


def test_a_search_by_hand_moves_what_came_before_it_and_between_its_steps(place):
    for number, command in enumerate(("start", "end"), 1):
        with claimed(place.out) as folder:
            folder.write("diagnosis.json", b'{"command": "run"}')
        assert f"moved to torchblame-out/earlier/{number}." in torchblame(command, cwd=place.work).stderr
        assert files_in(place.out / f"earlier/{number}") == {"diagnosis.json": '{"command": "run"}'}


def test_a_trace_of_a_script_with_a_typo_keeps_the_last_trace(place):
    with claimed(place.out) as folder:
        search(folder, "1")
    place.fill({"train.py": "import torhc"})
    assert "moved to torchblame-out/earlier/1." in torchblame("trace", "train.py", cwd=place.work).stderr
    assert sorted(files_in(place.out / "earlier/1")) == ["graphs/0/code.py", "trace.json"]
