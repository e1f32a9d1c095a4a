"""The log of what torchblame does, and of what it swallows."""

import logging
import sys

from command_line import torchblame, write

from torchblame.debug_log import swallowing, writing_to

JOB = """
    import logging.config, sys
    from stand_in import compile_and_run
    from torchblame.debug_log import swallowing

    logging.config.dictConfig({"version": 1})
    logging.disable()
    with swallowing("dividing"):
        1 / 0
    sys.exit(0 if compile_and_run(13) else 1)
"""


def test_the_driver_and_the_probes_write_one_log_that_only_verbose_shows(folder):
    write(folder / "job.py", JOB)
    command = "--culprit-only", "--", sys.executable, "job.py"
    quiet = torchblame("run", *command, cwd=folder)
    log = (folder / "torchblame-out" / ".torchblame" / "debug.log").read_text()
    assert all(text in log for text in ("An error while dividing", "ZeroDivisionError", "lowering:13"))
    assert "dividing" not in quiet.stdout + quiet.stderr

    verbose = torchblame("run", "--verbose", "--resume", *command, cwd=folder)
    assert (verbose.stderr.count("Started by"), "lowering:13" in verbose.stderr) == (1, False)
    assert "ZeroDivisionError" in torchblame("run", "--verbose", *command, cwd=folder).stderr


def test_a_search_by_hand_shows_the_log_too(tmp_path):
    assert "Started by" in torchblame("start", "--verbose", cwd=tmp_path).stderr


def test_a_handler_that_runs_at_every_call_does_not_flood_the_log_or_reach_the_programs(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(logging.root, "handle", seen.append)
    with writing_to(str(tmp_path / "log")):
        for number in range(100):
            with swallowing("counting"):
                raise ValueError(number)
    log = (tmp_path / "log").read_text()
    assert (log.count("Traceback"), "test_debug_log: An error while counting" in log, seen) == (3, True, [])
