"""A saved call: a folder with a description and a file of tensors. The description holds code."""

from pathlib import Path

import msgspec
from msgspec import Struct

from torchblame.model.errors import UsageError
from torchblame.model.failure import Failure
from torchblame.model.formats import refuse_newer
from torchblame.model.programs.program import Program

FORMAT = 1
FOLDER, DESCRIPTION, TENSORS = "capture", "capture.json", "tensors.pt"
DEFAULT_LIMIT = 8 << 30


class Capture(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    torch: str
    call: int
    failure: Failure
    program: Program
    tensor_bytes: int
    """The size of the file of tensors."""
    left_behind: tuple[str, ...] = ()
    """Parts of the script's set-up that could not be carried."""

    def __str__(self) -> str:
        return f"call {self.call} of {self.program.identity.name}"


def load(folder: Path) -> Capture:
    """Reads the description, and runs nothing."""
    path, tensors = folder / DESCRIPTION, folder / TENSORS
    try:
        content = path.read_bytes()
        refuse_newer(content, FORMAT, path)
        capture = msgspec.json.decode(content, type=Capture)
        size = tensors.stat().st_size
    except OSError as error:
        raise UsageError(f"{folder} is not a whole capture: cannot read {error.filename}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is truncated or damaged: {error}.") from error
    if size != capture.tensor_bytes:
        raise UsageError(f"{tensors} is truncated or damaged: it has {size:,} bytes of {capture.tensor_bytes:,}.")
    return capture
