"""pytest as the workload of a probe: it must say how the test failed, and leave the user's own records alone."""

import os
import sys
from typing import Any

import pytest

from torchblame.model.protocol.spec import CANNOT_TEST

_RECORD_KEEPERS = ("lfplugin", "nfplugin", "stepwiseplugin")


class InProbe:
    def __init__(self, config: pytest.Config, folder: str) -> None:
        self._first_error: BaseException | None = None
        option = config.option
        option.cacheclear, option.xmlpath = False, None
        # pytest empties its temporary folder, and deletes those of earlier runs.
        option.basetemp = os.path.join(folder, f"pytest-{os.getpid()}")
        if getattr(option, "numprocesses", None):
            option.numprocesses, option.dist = 0, "no"

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        for keeper in filter(None, map(config.pluginmanager.get_plugin, _RECORD_KEEPERS)):
            config.pluginmanager.unregister(keeper)

    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        if self._first_error is None and call.excinfo:
            self._first_error = call.excinfo.value

    def settle(self, outcome: Any) -> None:
        """Makes the run void if the test was not found, or an option not understood."""
        if outcome.excinfo:
            is_misused = isinstance(outcome.excinfo[1], pytest.UsageError)
            print(outcome.excinfo[1], file=sys.stderr)
        else:
            is_misused = outcome.get_result() in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED)
        if is_misused:
            outcome.force_result(CANNOT_TEST)

    def pytest_unconfigure(self) -> None:
        """Reports the first error as the process's own, since exit status 1 would make all failures look alike."""
        if self._first_error is not None:
            sys.last_value = self._first_error
