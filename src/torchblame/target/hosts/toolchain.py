"""Lets the processes of one run share what torch learns about the C++ toolchain by starting other programs."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torchblame.target.patching import UnavailableError, wrapped

_LOADS = "torch._inductor.cpu_vec_isa:VecISA._probe_load"
_HEADER = "torch._inductor.codecache:_precompile_header"


@contextmanager
def shared_in(folder: Path) -> Iterator[None]:
    """Each answer is kept as a link to the file that it is about, so it lasts no longer than that file."""

    def remembered(question: str, ask: Callable[[], str | None]) -> str | None:
        link = folder / hashlib.sha256(os.fsencode(question)).hexdigest()
        if link.exists():
            return os.readlink(link)
        if file := ask():
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
        return file

    def loads(original: Callable[..., bool], isa: Any, output_path: str) -> bool:
        return bool(remembered(output_path, lambda: output_path if original(isa, output_path) else None))

    def precompiled(original: Callable[..., str], header: str, hashable_cmd_line: str, **more: Any) -> str | None:
        question = f"{header} {hashable_cmd_line} {bool(more.get('min_optimize'))}"
        return remembered(question, lambda: original(header, hashable_cmd_line, **more))

    with ExitStack() as stack:
        with suppress(UnavailableError):
            stack.enter_context(wrapped(_LOADS, loads, takes=("self", "output_path")))
        with suppress(UnavailableError):
            stack.enter_context(wrapped(_HEADER, precompiled, takes=("header", "hashable_cmd_line")))
        yield
