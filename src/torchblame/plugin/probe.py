"""pytest as the workload of a probe: it must say how the test failed, and leave the user's own records alone."""

import os
import sys

import pytest

from torchblame.probes.endings import CANNOT_TEST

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

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = CANNOT_TEST

    def pytest_unconfigure(self) -> None:
        """An exit status of 1 would make all failures look alike."""
        if self._first_error is not None:
            sys.last_value = self._first_error
