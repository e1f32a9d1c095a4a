"""Drives the real command line."""

import json
import signal
import subprocess
import sys
import textwrap
import time

import psutil

COMMAND = [sys.executable, "-m", "torchblame"]


def torchblame(*args, cwd, **options):
    return subprocess.run([*COMMAND, *map(str, args)], cwd=cwd, capture_output=True, text=True, check=False, **options)


def start(*args, cwd):
    """A shell starts its background jobs deaf to Ctrl-C, and the command would inherit that."""
    return subprocess.Popen(
        [*COMMAND, *map(str, args)],
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def write(path, text):
    path.write_text(textwrap.dedent(text))
    return path


def diagnosis_in(folder):
    return json.loads((folder / "torchblame-out" / "diagnosis.json").read_text())


def eventually(condition, patience=300):
    """Waits for something that must happen. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
