"""Internal. The pytest plugin. pytest loads it in every run, so it does nothing, and imports nothing, unless asked."""

import os
from collections.abc import Generator

import pytest

from torchblame.model.results import DEFAULT_FOLDER


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("torchblame")
    group.addoption("--torchblame", action="store_true", help="Diagnose each failing test that ran compiled code.")
    group.addoption(
        "--torchblame-out",
        default=DEFAULT_FOLDER,
        metavar="DIR",
        help="Each such test gets a folder in here. Default: torchblame-out.",
    )
    group.addoption(
        "--torchblame-options",
        default="--culprit-only",
        metavar="OPTIONS",
        help="For `torchblame run`, such as --torchblame-options='--repeat 4'. Default: --culprit-only.",
    )


@pytest.hookimpl(hookwrapper=True, tryfirst=True)  # The older kind of wrapper, since any pytest may load this.
def pytest_cmdline_main(config: "pytest.Config") -> Generator[None, object, None]:
    if spec := os.environ.get("TORCHBLAME_PROBE"):
        from torchblame.pytest_plugin.probe import InProbe

        config.pluginmanager.register(probe := InProbe(config, os.path.dirname(spec)))
        probe.settle((yield))
        return
    if config.getoption("torchblame"):
        from torchblame.pytest_plugin.diagnosing import Diagnosing

        config.pluginmanager.register(Diagnosing(config))
    yield
