"""`pytest --torchblame`: notes which failing tests ran compiled code, and diagnoses them when the run is over."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pytest

from torchblame.model.diagnosis import Verdict
from torchblame.model.results import DIAGNOSIS
from torchblame.target.agent.imports import when_imported
from torchblame.target.frontends import torch_compile
from torchblame.target.patching import UnavailableError
from torchblame.target.releasing import release_memory

_ALONE = "A test is diagnosed on its own, without whatever earlier tests would have set up."
_WITH_VALUES, _FLAGS = ("--torchblame-out", "--torchblame-options"), ("--torchblame", "--pdb", "--trace")
_INNOCENT = (Verdict.HEALTHY, Verdict.FAILS_WITHOUT_COMPILE)
_LONGEST_NAME = 100


class Diagnosing:
    """Diagnoses the tests that fail. Under xdist each worker marks its reports, and the controller does the rest."""

    def __init__(self, config: pytest.Config) -> None:
        try:
            self._options = shlex.split(config.getoption("torchblame_options"))
        except ValueError as error:
            raise pytest.UsageError(f"cannot read --torchblame-options: {error}") from None
        self._config, self._environment = config, dict(os.environ)
        self._ran_compiled_code = False
        self._failures: dict[str, pytest.TestReport] = {}
        self._hooks = ExitStack()
        config.add_cleanup(self._hooks.close)
        when_imported(torch_compile.EVAL_FRAME, self._watch)

    def _watch(self) -> None:
        with suppress(UnavailableError):
            self._hooks.enter_context(torch_compile.noticing_calls(lambda: setattr(self, "_ran_compiled_code", True)))

    def pytest_runtest_logstart(self) -> None:
        self._ran_compiled_code = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if self._ran_compiled_code:
            path = os.path.relpath(item.path, self._config.invocation_params.dir)
            report.torchblame_test = "::".join([path, *item.nodeid.split("::", 1)[1:]])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and (test := getattr(report, "torchblame_test", None)):
            self._failures.setdefault(test, report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        """Diagnoses the failures, now that fixtures have let go of their ports and GPUs, and before any is printed."""
        was_interrupted = exitstatus == pytest.ExitCode.INTERRUPTED and not self._config.getoption("maxfail")
        if was_interrupted or not self._failures:
            return
        _forget_tests(session)
        release_memory()
        if hasattr(self._config, "workerinput"):  # A worker lives on until the controller is done.
            return
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        with suppress(KeyboardInterrupt):  # The failures themselves are still wanted.
            for number, (test, report) in enumerate(self._failures.items(), 1):
                if terminal:
                    terminal.write("\n" if number == 1 else "")
                    terminal.write(f"torchblame: diagnosing {test} ({number} of {len(self._failures)})\n")
                    terminal.flush()
                self._attach(report, self._diagnosis_of(test), terminal)

    def _attach(self, report: pytest.TestReport, text: str, terminal: Any) -> None:
        is_printed = self._config.getoption("tbstyle") not in ("no", "line")
        if is_printed and (add_section := getattr(report.longrepr, "addsection", None)):
            add_section("torchblame", text)
        elif terminal:
            terminal.write_line(text)

    def _diagnosis_of(self, test: str) -> str:
        out = Path(self._config.getoption("torchblame_out"), _folder_name(test))
        arguments = ["--out", str(out), "-m", "pytest", *_options_of(self._config), test]
        command = [sys.executable, "-m", "torchblame", "run", *self._options, *arguments]
        with subprocess.Popen(
            command,
            cwd=self._config.invocation_params.dir,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process:
            answer, progress = process.communicate()
        if not answer.strip():
            return f"There is no diagnosis:\n{progress[-2000:].strip()}"
        text = re.sub(r"\n\s*\n", "\n", answer.strip())
        if process.returncode == 1 and "--culprit-only" in self._options:
            rest = [word for word in self._options if word not in ("--culprit-only", "--resume")]
            going_on = shlex.join(["torchblame", "run", "--resume", *rest, *arguments])
            return f"{text}\nFor a workaround and a repro: {going_on}"
        return f"{text}\n{_ALONE}" if _verdict_in(self._config.invocation_params.dir / out) in _INNOCENT else text


def _forget_tests(session: pytest.Session) -> None:
    """Drops what pytest keeps of finished tests: the last one's frames, for a debugger, and each method's `self`."""
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    for item in session.items:
        if isinstance(item, pytest.Function) and item.cls:
            vars(item).pop("_instance", None)
            item._obj = None  # pytest makes both anew if anyone asks.


def _verdict_in(out: Path) -> Verdict | None:
    path = out / DIAGNOSIS
    return Verdict(json.loads(path.read_bytes())["verdict"]) if path.exists() else None


def _folder_name(test: str) -> str:
    """Returns a name of the test's own, even if its parameters differ from another's only in punctuation."""
    path, _, rest = test.partition("::")
    name = re.sub(r"[^\w.]+", "-", f"{os.path.basename(path)}::{rest}").strip("-")
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(os.fsencode(test)).hexdigest()[:6]}"


def _options_of(config: pytest.Config) -> list[str]:
    """Returns the user's command line without its tests. A conftest.py may define options that the test needs."""
    words = [str(word) for word in config.invocation_params.args]
    for path in config.option.file_or_dir or ():
        places = [index for index, word in enumerate(words) if word == path]
        if places:  # The same word may also be the value of an option.
            del words[max(places, key=lambda index: index == 0 or not words[index - 1].startswith("-"))]
    return [*_without_ours(words), *(["--no-cov"] if getattr(config.option, "cov_source", None) else [])]


def _without_ours(words: Sequence[str]) -> list[str]:
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if before not in _WITH_VALUES and word.partition("=")[0] not in (*_WITH_VALUES, *_FLAGS)
    ]
