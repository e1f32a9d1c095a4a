"""Places in the user's program, and how to pick them out of a stack."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import FrameType

from msgspec import Struct

from torchblame.model.protocol.places import CACHE_VARIABLE

PACKAGE = Path(__file__).parents[1]
_OURS = PACKAGE.resolve()
_LONGEST_PLAIN_NAME = 40

Frame = tuple[str, int]
"""A file name and a line number."""


class Source(Struct, frozen=True):
    file: str
    line: int
    text: str = ""
    module: str | None = None
    """The path of the nn.Module that was running, such as `encoder.layers.3`."""


class Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    TORCH = auto()
    TORCHBLAME = auto()
    PYTHON = auto()
    GENERATED = auto()


@cache
def owner(file: str) -> Owner:
    if file.startswith("<"):
        if file in ("<stdin>", "<string>") or file.startswith("<ipython"):
            return Owner.USER
        return Owner.PYTHON if file.startswith("<frozen") else Owner.GENERATED
    is_direct = os.path.isabs(file) and not os.path.islink(file)
    folder, name = os.path.split(file if is_direct else os.path.realpath(file))
    folder, whose = _resolve_folder(folder)
    stem = os.path.splitext(name)[0]
    is_hashed = len(stem) > _LONGEST_PLAIN_NAME and whose not in (Owner.TORCHBLAME, Owner.TORCH)
    return Owner.GENERATED if is_hashed and _is_in_the_cache(Path(folder), stem) else whose


@cache
def _resolve_folder(folder: str) -> tuple[str, Owner]:
    """Returns the folder's real path, and whose files it holds."""
    path = Path(os.path.realpath(folder))
    if path.is_relative_to(_OURS):
        return str(path), Owner.TORCHBLAME
    if any(path.is_relative_to(torchs) for torchs in _torch_folders()):
        return str(path), Owner.TORCH
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return str(path), Owner.LIBRARY
    is_pythons = path.is_relative_to(os.path.realpath(sysconfig.get_path("stdlib")))
    return str(path), Owner.PYTHON if is_pythons else Owner.USER


def _is_in_the_cache(folder: Path, stem: str) -> bool:
    """Whether Inductor generated the file. It files each under the second and third letters of its hash."""
    kernels = os.environ.get(CACHE_VARIABLE)
    return folder.name == stem[1:3] or bool(kernels and folder.is_relative_to(kernels))


@cache
def _torch_folders() -> tuple[Path, ...]:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return ()
    folder = Path(os.path.realpath(spec.origin)).parent
    return folder, folder.with_name("functorch")


STANDING_FOR: dict[Frame, tuple[Source, ...]] = {}
"""In a process that replays a capture: the user's lines that each line of the replay stands for."""


def source_at(file: str, line: int, module: str | None = None) -> Source:
    if original := STANDING_FOR.get((file, line)):
        return original[0]
    return Source(file, line, linecache.getline(file, line).strip(), module)


def pick_sources(frames: Iterable[Frame], module: str | None = None) -> tuple[Source, ...]:
    """Returns the innermost line outside torch, then the user's innermost line. `frames` go from the inside out."""
    picked: list[Source] = []
    for file, line in frames:
        if (file, line) in STANDING_FOR:
            return STANDING_FOR[file, line]
        whose = owner(file)
        if whose is Owner.USER:
            return (*picked, source_at(file, line, None if picked else module))
        if whose is Owner.LIBRARY and not picked:
            picked.append(source_at(file, line, module))
    return tuple(picked)


def live_frames() -> Iterator[Frame]:
    """Yields the calling thread's stack, innermost frame first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def distinct(sources: Iterable[Source]) -> tuple[Source, ...]:
    """Returns the first mention of each line, in order."""
    first: dict[Frame, Source] = {}
    for source in sources:
        first.setdefault((source.file, source.line), source)
    return tuple(first.values())
