"""Python imports this at start-up, because a probe has this folder on its PYTHONPATH.

That is how a plan reaches an unedited script, and every Python process that a command starts.
"""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]

    # Only one module of this name is ever imported, so the one that we hide must be run from here.
    hidden = importlib.machinery.PathFinder.find_spec(__name__, sys.path)
    if hidden is not None and hidden.loader is not None:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))

    # In a search by hand, a copy of this file has a link to the current step beside it.
    if os.path.exists(step := os.path.join(here, "spec.json")):
        os.environ.setdefault("TORCHBLAME_PROBE", os.path.realpath(step))
    if "TORCHBLAME_PROBE" in os.environ:
        # A command may start other Pythons, in which torchblame is not installed.
        with contextlib.suppress(ImportError):
            from torchblame.target.agent.start import enter

            enter()


_start()
