"""Keeps a probe's writes out of the user's caches, and makes each graph cache a decision.

Hooks are not part of torch's cache keys, so a graph compiled under a plan must never be stored where another
run could find it. Built kernels are keyed by their whole source, so probes can share those.
"""

import functools
import glob
import os
import shutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import STORED_ENTRIES, Caches
from torchblame.model.decisions.settings import GRAPH_CACHES, Setting
from torchblame.model.protocol.events import Note, Refused
from torchblame.model.protocol.places import CACHE_VARIABLE, Places
from torchblame.target.decisions.builds import building_whole
from torchblame.target.decisions.settings import current, forced
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.frontends.doors import Door, hooked
from torchblame.target.patching import Patch, UnavailableError, patches, resolve, wrapped

_GRAPH_CACHES = (
    ("torch._functorch._aot_autograd.autograd_cache", "AOTAutogradCache", "aotautograd"),
    ("torch._inductor.codecache", "FxGraphCache", "fxgraph"),
)
"""The module, the class and the folder of each."""
_TIMINGS, _WINNERS = ("cache/*", "??/*.kernel_perf"), "??/*.best_config"
"""The files that hold the times of templates and of fused epilogues, and each kernel's launch configuration."""
_STANDALONE = "torch._inductor.standalone_compile"
_IN_THE_KEYS = Setting("functorch.enable_remote_autograd_cache", False)
"""A setting that is in torch's cache keys: even turning its None into False would hide the user's entries."""
# These would write outside the output folder.
_SHARED_STORES = (
    Setting("inductor.fx_graph_remote_cache", False),
    _IN_THE_KEYS,
    Setting("dynamo.caching_precompile", False),
    Setting("dynamo.automatic_dynamic_local_pgo", False),
    Setting("dynamo.automatic_dynamic_remote_pgo", False),
)


@contextmanager
def hook(board: Switchboard, places: Places) -> Iterator[None]:
    as_it_is = board.plan.caches is Caches.USER
    chosen = os.environ.get(CACHE_VARIABLE)  # The script itself may have chosen the folder that a plain run would use.
    theirs = Path(chosen if chosen and chosen != places.kernels else places.users_cache)
    with ExitStack() as stack:
        stack.enter_context(_compiling_into(places.kernels))
        stack.enter_context(building_whole())
        stack.enter_context(borrowing_kernels(theirs if as_it_is else Path(places.first_kernels), links=as_it_is))
        with suppress(UnavailableError):
            stack.enter_context(
                _borrowing_timings(theirs if as_it_is else Path(places.first_kernels), places, as_it_is)
            )
        for door in (Door.COMPILE_FX, Door.STANDALONE, Door.LOAD_ARTIFACT) if board.scratch else ():
            with suppress(UnavailableError):
                stack.enter_context(hooked(door, functools.partial(_wherever_it_has_gone, places)))
        for setting in _SHARED_STORES:
            with suppress(UnavailableError):
                if setting != _IN_THE_KEYS or current(setting) or not as_it_is:
                    stack.enter_context(forced(setting))
        for module, name, folder in _GRAPH_CACHES:
            source = theirs / folder if as_it_is else None
            stack.enter_context(_relocated(f"{module}:{name}", Path(places.graphs, folder), source))
            switch = GRAPH_CACHES[name]
            decision = Decision(Kind.CACHE, decision_id(Kind.CACHE, name), name, detail=switch.statement)
            if board.plan.caches is Caches.OFF or not board.decide(decision):
                stack.enter_context(forced(switch))
        if board.is_named_off(STORED_ENTRIES) and not as_it_is:
            board.emit(Refused(STORED_ENTRIES))
        if as_it_is and (backend := resolve("torch._inductor.compiler_bisector:CompilerBisector").get_backend()):
            board.emit(Note(_STALE_BISECTOR.format(backend=backend, folder=theirs / "bisect")))
        yield


def _wherever_it_has_gone(places: Places, compile_it: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Compiles into the probe's folder, although a framework has since pointed the caches at one of its own."""
    if os.environ.get(CACHE_VARIABLE) == places.kernels:
        return compile_it(*args, **kwargs)
    with _compiling_into(places.kernels), _compiling_into(os.path.join(places.kernels, "triton"), "TRITON_CACHE_DIR"):
        return compile_it(*args, **kwargs)


@contextmanager
def _compiling_into(folder: str, variable: str = CACHE_VARIABLE) -> Iterator[None]:
    """Sets the cache folder. Only that variable is put back afterwards, since the job may have set others meanwhile."""
    before = os.environ.get(variable)
    os.environ[variable] = folder
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = before


@patches
def missing_graph_caches(now: Callable[[], bool]) -> Iterator[Patch]:
    """Makes graph caches miss while `now()` is true. They stay on, since some programs save what is stored there."""

    def candidates(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return iter(()) if now() else original(*args, **kwargs)

    yield wrapped("torch._inductor.codecache:GuardedCache.iterate_over_candidates", candidates)
    yield forced(Setting("dynamo.caching_precompile", False))


_STALE_BISECTOR = (
    "torch's own bisector has been left running, and replaces the backend of every torch.compile with {backend!r}. "
    "Unset TORCH_BISECT_BACKEND and delete {folder} to end that."
)


def borrowing_kernels(source: Path, *, links: bool) -> Patch:
    """Links to kernels that another folder has already built, in place of building them again.

    Without `links`, the source's own links are passed over. So a corrupt kernel of the user's does not
    reach the probes that convict a decision by failing.
    """

    def get_path(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        key, folder, _ = found = original(*args, **kwargs)
        is_by_key = Path(folder).name == key[1:3]  # AOTInductor has a folder for each model, and writes over its files.
        for built in (source / Path(folder).name).glob(f"{glob.escape(key)}*.so") if is_by_key else ():
            if links or not built.is_symlink():
                with suppress(OSError):
                    os.makedirs(folder, exist_ok=True)
                    os.symlink(built, Path(folder, built.name))
        return found

    return wrapped("torch._inductor.codecache:get_path", get_path)


@patches
def _borrowing_timings(source: Path, places: Places, with_winners: bool) -> Iterator[Patch]:
    """Copies what autotuning has measured into this probe's folder, before the first kernel that could use it.

    Compile workers read these files, and no hook reaches them. Other probes get their winners from `winners.py`.
    """

    @functools.cache
    def copy() -> None:
        for pattern in (*_TIMINGS, *([_WINNERS] if with_winners else [])):
            for file in source.glob(pattern):
                if not (ours := places.kernels / file.relative_to(source)).exists():
                    with suppress(OSError):
                        resolve("torch._inductor.codecache:write_atomic")(str(ours), file.read_bytes(), make_dirs=True)

    def copy_first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        copy()
        return original(*args, **kwargs)

    yield wrapped("torch._inductor.async_compile:AsyncCompile.triton", copy_first)
    yield wrapped("torch._inductor.codecache:CacheBase.get_local_cache", copy_first)  # For templates and padding.


@patches
def _relocated(cache: str, ours: Path, source: Path | None) -> Iterator[Patch]:
    def folder_for_key(original: Callable[..., str], *args: Any) -> str:
        folder = original(*args)
        if source and not os.path.exists(folder) and not _is_packing():
            with suppress(OSError):  # Half a copy would hide the user's entry from later runs.
                os.rename(shutil.copytree(source / Path(folder).relative_to(ours), f"{folder}.{os.getpid()}"), folder)
        return folder

    yield wrapped(f"{cache}._get_tmp_dir", lambda original, *args: original(*args) if _is_packing() else str(ours))
    yield wrapped(f"{cache}._get_tmp_dir_for_key", folder_for_key)


def _is_packing() -> bool:
    """Whether an artifact of `standalone_compile` is being saved or loaded. Its folder is laid out as a cache."""
    calls = ((frame.f_code.co_name, frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(name in ("save", "load", "_load_impl") and module == _STANDALONE for name, module in calls)
