"""What a probe's processes are told, and how they are made to listen."""

import getpass
import os
import tempfile
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from torchblame.model.checks.options import CheckOptions
from torchblame.model.decisions.plan import Caches, Plan, Watch
from torchblame.model.programs.program import Disguise
from torchblame.model.protocol.places import CACHE_VARIABLE, Places
from torchblame.model.results import STATE
from torchblame.model.source import PACKAGE
from torchblame.model.speed.account import Observing
from torchblame.model.workload import Workload

SPEC_VARIABLE = "TORCHBLAME_PROBE"
EVENTS, SPEC = "events.jsonl", "spec.json"
BOOT_FOLDER = str(PACKAGE / "target" / "agent" / "boot")
# With these set, every probe would add to the user's debug folders.
_DUMP_VARIABLES = ("TORCH_COMPILE_DEBUG", "TORCH_TRACE", "TORCH_LOGS_OUT")
CANNOT_TEST = 125
"""The exit status with which a script says that this run proves nothing, as for `git bisect run`."""
READY = b"R"
"""What a fork server sends when it is warm."""


class Job(Struct, frozen=True):
    """What a fork server is asked to run."""

    workload: Workload
    environment: dict[bytes, bytes]


class Capturing(Struct, frozen=True):
    folder: str
    limit: int
    """In bytes."""


class ProbeSpec(Struct, frozen=True):
    plan: Plan
    places: Places
    events: str
    """Events go to files whose paths start with this."""
    checks: CheckOptions = CheckOptions()
    watch_footprint: bool = False
    capture: Capturing | None = None
    """Where to save the call that goes wrong."""
    disguise: Disguise | None = None
    prelude: str | None = None
    """A file to run before the workload."""
    trace: str = ""
    """The file to append the pieces of a trace to, if the plan asks for one."""
    deadline: float = 0.0
    """The time of day, shortly before the probe will be ended as hung."""
    gate: str | None = None
    """If there is one, the real plan is yet to come, in this file."""
    hold: str | None = None
    """If there is one, the job stops where it goes wrong, and looks in this folder for probes to run."""
    goes_on: bool = False
    """Whether the job will be given a cure there, and go on."""
    undo_log: str | None = None
    """Where to keep the original of each file that the job changes."""
    debug_log: str | None = None
    observing: Observing | None = None
    """Where to keep an account of the job's time."""


def read_spec() -> ProbeSpec:
    return msgspec.json.decode(Path(os.environ[SPEC_VARIABLE]).read_bytes(), type=ProbeSpec)


def environment_for(spec: ProbeSpec, folder: Path) -> dict[str, str]:
    """Writes the spec into the probe's folder, and returns the environment in which Python will follow it."""
    path = folder / SPEC
    path.write_bytes(msgspec.json.encode(spec))
    environment = plain_environment(spec.places, as_it_is=spec.plan.caches is Caches.USER)
    search_path = os.pathsep.join(filter(None, [BOOT_FOLDER, environment.get("PYTHONPATH")]))
    if not (spec.observing and spec.observing.experiments):
        # vLLM keeps whole compiled models under keys that know nothing of a plan.
        environment |= {"VLLM_DISABLE_COMPILE_CACHE": "1", "VLLM_CACHE_ROOT": os.path.join(spec.places.graphs, "vllm")}
    return environment | {SPEC_VARIABLE: str(path), "PYTHONPATH": search_path}


def plain_environment(places: Places, *, as_it_is: bool = False) -> dict[str, str]:
    """Returns our own environment, less whatever would make torch write outside `places`."""
    dropped = (*_DUMP_VARIABLES, SPEC_VARIABLE)
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in dropped and (as_it_is or not name.startswith("TORCH_BISECT_"))
    }
    if "PYTHONPATH" in environment:  # It may still have the setting of a search by hand.
        entries = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if STATE not in Path(entry).parts)
    return environment | {CACHE_VARIABLE: places.kernels}


def places_for(plan: Plan, shared: Path, own: Path, *, is_cure: bool = False) -> Places:
    """Returns the folders that a probe compiles into.

    The first run's links to the user's built kernels, one of which could be corrupt. So it serves only probes that
    convict nobody by failing: a hint, and a cure, which must pass.
    """
    first = shared / "first"
    may_borrow = is_cure or Watch.KERNELS in plan.watch or (plan.off and not plan.closed and plan.caches is Caches.OFF)
    kernels = first if plan.caches is Caches.USER or may_borrow else shared / "kernels"
    return Places(str(kernels), str(own / "graphs"), str(first), users_cache())


def users_cache() -> str:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return os.path.abspath(chosen)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")


def plan_behind(gate: str) -> Plan:
    """Waits, in the script's process, for the plan of a run that was started before it was known."""
    while not Path(gate).exists():
        time.sleep(0.02)
    return msgspec.json.decode(Path(gate).read_bytes(), type=Plan)
