"""What runs on a node of the cluster: one probe at a time, with a fork server of its own."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
from msgspec import Struct, structs

from torchblame.driver.run.hosts.ray.mirror import Mirror
from torchblame.driver.run.preflight import torch_version
from torchblame.driver.run.processes.launcher import launching
from torchblame.model.checks.options import CheckOptions
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request, Variant
from torchblame.model.workload import Workload


class WorkerSetup(Struct, frozen=True):
    workload: Workload
    checks: CheckOptions
    torch: str
    variables: dict[str, str]
    import_roots: tuple[str, ...]
    files: dict[str, list[Any]]
    """For each path, references to the pieces of its content."""


class Worker:
    def __init__(self) -> None:
        self._lifetime = ExitStack()

    def unpack(self, setup: WorkerSetup) -> None:
        if (found := torch_version()) != setup.torch:
            raise RuntimeError(f"the node has torch {found}, and not {setup.torch}")
        home = Path(self._lifetime.enter_context(tempfile.TemporaryDirectory(prefix="torchblame-")))
        folders = {setup.workload.cwd, *setup.import_roots, *map(os.path.dirname, setup.files)}
        self._mirror = mirror = Mirror(home / "files", folders)
        mirror.fill({path: map(ray.get, pieces) for path, pieces in setup.files.items()})
        search_path = [*map(mirror.inward, setup.import_roots), os.environ.get("PYTHONPATH", "")]
        os.environ.update(setup.variables, PYTHONPATH=os.pathsep.join(filter(None, search_path)))
        (scratch := home / "scratch").mkdir()
        self._launcher = self._lifetime.enter_context(launching(mirror.inward(setup.workload), scratch, setup.checks))

    def launch(self, request: Request, variant: Variant, limit: float, watch_footprint: bool) -> Outcome:
        name = self._launcher.add(self._mirror.inward(variant)) if request.variant else ""
        request = structs.replace(self._mirror.inward(request), variant=name)
        outcome = self._launcher.launch(request, limit, watch_footprint=watch_footprint)
        return structs.replace(self._mirror.outward(outcome), fresh=False)

    def close(self) -> None:
        if hasattr(self, "_launcher"):
            self._launcher.cancelled.set()
        self._lifetime.close()
