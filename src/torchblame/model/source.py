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
    path = Path(os.path.realpath(file))
    ours = Path(__file__).resolve().parents[1]
    if path.is_relative_to(ours):
        return Owner.TORCHBLAME
    if any(path.is_relative_to(folder) for folder in _torch_folders()):
        return Owner.TORCH
    kernels = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if _is_cache_entry(path) or (kernels and path.is_relative_to(kernels) and len(path.stem) > 40):
        return Owner.GENERATED
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return Owner.LIBRARY
    if path.is_relative_to(os.path.realpath(sysconfig.get_path("stdlib"))):
        return Owner.PYTHON
    return Owner.USER


def _is_cache_entry(path: Path) -> bool:
    """Inductor names a generated file by its hash, in a folder named after two letters of that hash."""
    return len(path.stem) > 40 and path.parent.name == path.stem[1:3]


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
    """From a stack, innermost frame first: the innermost outside torch, then the innermost in the user's own files."""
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
    """The calling thread's stack, innermost frame first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def distinct(sources: Iterable[Source]) -> tuple[Source, ...]:
    """The first mention of each line, in order."""
    first: dict[Frame, Source] = {}
    for source in sources:
        first.setdefault((source.file, source.line), source)
    return tuple(first.values())
