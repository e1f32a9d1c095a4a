"""Inside the script's process: saves one call, so that it can be made again without the script."""

import errno
import linecache
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import torch
from msgspec import structs

from torchblame.checks.eager.evidence import Evidence
from torchblame.compiler.transcript.call import Transcript, transcribe
from torchblame.compiler.transcript.spelling import UnspellableError
from torchblame.model.capture import DESCRIPTION, TENSORS, Capture
from torchblame.model.environment import as_statements, steering_variables
from torchblame.model.events import Event, Note
from torchblame.model.failure import Failure
from torchblame.model.program import Statement
from torchblame.model.source import Frame, Owner, owner
from torchblame.probes.order import Capturing
from torchblame.programs.script import identifiers
from torchblame.programs.setup import slice_setup

_MIB = 1 << 20
_HEADROOM = 64 * _MIB


class _RefusedError(Exception):
    pass


def write(order: Capturing, evidence: Evidence, failure: Failure, emit: Callable[[Event], None]) -> None:
    """The folder appears whole or not at all. If it does not, a note says why."""
    try:
        _write(order, evidence, failure)
    except UnspellableError as error:
        emit(Note(f"The call was not captured, because it holds {error}."))
    except _RefusedError as error:
        emit(Note(f"The call was not captured: {error}."))
    except Exception as error:
        emit(Note(f"The call could not be captured: {type(error).__name__}: {error}"))


def _write(order: Capturing, evidence: Evidence, failure: Failure) -> None:
    traced, folder = evidence.traced, Path(order.folder)
    with evidence.ambient.again():
        args = traced.arguments(evidence.snapshot.copies()[0])
        transcript = transcribe(traced.graph, traced.gm, args, evidence.ambient, evidence.incoming)
    _check_room(sum(tensor.untyped_storage().nbytes() for tensor in transcript.stored.values()), order)
    program = structs.replace(transcript.program, setup=tuple(_setup(transcript, traced.graph.call_stack)))
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        draft = Path(name, "draft")
        draft.mkdir()
        torch.save(transcript.stored, draft / TENSORS)
        capture = Capture(
            torch=str(torch.__version__),
            call=evidence.call,
            failure=failure,
            program=program,
            tensor_bytes=(draft / TENSORS).stat().st_size,
            left_behind=tuple(transcript.left_behind),
        )
        (draft / DESCRIPTION).write_bytes(msgspec.json.format(msgspec.json.encode(capture)) + b"\n")
        try:
            draft.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another process of the script came first.
                raise


def _check_room(size: int, order: Capturing) -> None:
    if size > order.limit:
        raise _RefusedError(f"it takes {size / _MIB:,.1f} MiB, and --capture-limit is {order.limit / _MIB:,g}")
    if size + _HEADROOM > (free := shutil.disk_usage(Path(order.folder).parent).free):
        raise _RefusedError(f"it takes {size / _MIB:,.1f} MiB, and the disk has {free / _MIB:,.0f} MiB free")


def _setup(transcript: Transcript, stack: tuple[Frame, ...]) -> list[Statement]:
    """Imports of the user's modules that change torch, and then those statements of the script itself that do."""
    modules = dict(_users_modules())
    script = modules.pop("__main__", None)
    statements = [Statement(f"import {name}") for name, file in modules.items() if _sliced(file, (), set())]
    statements += _sliced(script, stack, transcript.from_script) if script else []
    program = transcript.program
    named = identifiers(*(statement.text for statement in statements), *program.imports)
    roots = {_root(name, file) for name, file in modules.items() if name.partition(".")[0] in named}
    paths = [Statement(f"sys.path.insert(0, {root!r})") for root in sorted(roots)]
    variables = map(Statement, as_statements(steering_variables()))
    return [*variables, *([Statement("import sys")] if paths else []), *paths, *statements]


def _users_modules() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_own_name = name == "__main__" or getattr(module, "__dict__", {}).get("__name__") == name
        if isinstance(file, str) and file.endswith(".py") and is_own_name and owner(file) is Owner.USER:
            yield name, os.path.abspath(file)


def _sliced(file: str, stack: tuple[Frame, ...], wanted: set[str]) -> list[Statement]:
    running = {line for name, line in stack if os.path.abspath(name) == file}
    try:
        return slice_setup(file, "".join(linecache.getlines(file)), running, wanted)
    except SyntaxError:  # It has been edited since it was started.
        return []


def _root(module: str, file: str) -> str:
    """The folder from which the module is imported."""
    path = Path(file)
    return str(path.parents[module.count(".") + (path.name == "__init__.py")])
