"""Inside the script's process: saves one call, so that it can be made again without the script."""

import errno
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from msgspec import structs

from torchblame.debug_log import swallowed
from torchblame.model.failure import Failure
from torchblame.model.programs.capture import DESCRIPTION, TENSORS, Capture
from torchblame.model.protocol.events import Event, Note
from torchblame.model.protocol.spec import Capturing
from torchblame.target.capture.call import transcribe
from torchblame.target.capture.setups import setup_of
from torchblame.target.capture.spelling import UnspellableError
from torchblame.target.compare.evidence import Evidence

_MIB = 1 << 20
_HEADROOM = 64 * _MIB


class _NotCapturedError(Exception):
    pass


def write(wanted: Capturing, evidence: Evidence, failure: Failure, emit: Callable[[Event], None]) -> None:
    """Saves the call to a folder, atomically. If that fails, it emits a note that says why."""
    try:
        _write(wanted, evidence, failure)
    except UnspellableError as error:
        emit(Note(f"The call was not captured, because it holds {error}."))
    except _NotCapturedError as error:
        emit(Note(f"The call was not captured: {error}."))
    except Exception as error:
        swallowed("capturing a call")
        emit(Note(f"The call could not be captured: {type(error).__name__}: {error}"))


def _write(wanted: Capturing, evidence: Evidence, failure: Failure) -> None:
    traced, folder = evidence.traced, Path(wanted.folder)
    if evidence.snapshot.changed():
        raise _NotCapturedError("a large input, of which no copy was kept, has been overwritten since")
    with evidence.again():
        args = traced.arguments(evidence.snapshot.copies(lend=True)[0])
        transcript = transcribe(traced.graph, traced.gm, args, evidence.ambient, evidence.incoming)
    _check_room(sum(tensor.untyped_storage().nbytes() for tensor in transcript.stored.values()), wanted)
    setup = setup_of(traced.graph.call_stack, transcript.from_script, transcript.program.imports)
    program = structs.replace(transcript.program, setup=tuple(setup))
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


def _check_room(size: int, wanted: Capturing) -> None:
    if size > wanted.limit:
        raise _NotCapturedError(f"it takes {size / _MIB:,.1f} MiB, and --capture-limit is {wanted.limit / _MIB:,g}")
    if size + _HEADROOM > (free := shutil.disk_usage(Path(wanted.folder).parent).free):
        raise _NotCapturedError(f"it takes {size / _MIB:,.1f} MiB, and the disk has {free / _MIB:,.0f} MiB free")
