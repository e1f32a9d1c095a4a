"""Which errors a program is ready for. A job is held only at the others."""

import runpy
import sys
import textwrap

import pytest

from torchblame.target.hosts.held.catching import Fate, fate_of


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("step()", False),
        ("try: step()\nfinally: pass", False),
        ("try: step()\nexcept Exception: pass", True),
        ("try: step()\nexcept: pass", True),
        ("try: step()\nexcept KeyboardInterrupt: pass", False),
        ("try: step()\nexcept (OSError, builtins.RuntimeError): pass", True),
        ("try: step()\nexcept Exception: print(); raise", False),
        ("try: step()\nexcept Exception: sys.exit(1)", False),
        ("try: step()\nexcept RuntimeError: raise\nexcept Exception: pass", False),
        ("try: 1 / 0\nexcept Exception: step()", False),
        ("try:\n    def later(): step()\nexcept Exception: pass\nlater()", False),
        ("def inner(): step()\ntry: inner()\nexcept Exception: pass", True),
        ("with contextlib.suppress(Exception): step()", True),
        ("with contextlib.nullcontext(): step()", False),
    ],
)
def test_an_error_may_be_caught_only_by_a_handler_that_fits_and_goes_on(tmp_path, script, expected):
    answers = []
    (path := tmp_path / "job.py").write_text("import builtins, contextlib, sys\n" + textwrap.dedent(script))
    step = {"step": lambda: answers.append(fate_of(RuntimeError(), sys._getframe(1)))}
    runpy.run_path(str(path), step, "__main__")
    assert answers == [Fate.MAY_BE_CAUGHT if expected else Fate.FATAL]


class FullError(Exception):
    pass


@pytest.mark.parametrize(
    ("handler", "expected"),
    [("FullError: pass", Fate.CONTROL_FLOW), ("FullError: raise", Fate.FATAL), ("Exception: pass", Fate.FATAL)],
)
def test_in_a_library_only_a_handler_for_that_very_class_counts(tmp_path, handler, expected):
    answers = []
    (path := tmp_path / "site-packages" / "library.py").parent.mkdir()
    path.write_text(f"try: step()\nexcept {handler}")
    runpy.run_path(str(path), {"step": lambda: answers.append(fate_of(FullError(), sys._getframe(1)))})
    assert answers == [expected]
