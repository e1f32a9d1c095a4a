"""`torchblame.trace()`: records a block of this process."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from torchblame.debug_log import swallowed
from torchblame.driver.run.folder import claimed
from torchblame.driver.session.earlier import tell_where
from torchblame.driver.session.tracing import write_trace
from torchblame.model.errors import UsageError
from torchblame.model.protocol.spec import SPEC_VARIABLE
from torchblame.model.results import REPORT, TRACE
from torchblame.model.trace import assembled
from torchblame.target.failures import describe
from torchblame.target.trace import recording


@contextmanager
def trace_block(directory: str | os.PathLike[str]) -> Iterator[None]:
    if SPEC_VARIABLE in os.environ:  # A torchblame command is running this script, and writes its own trace.
        yield
        return
    pieces: list[bytes] = []
    failure = None
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(claimed(Path(directory, _own_subfolder()), replacing=(TRACE, REPORT)))
            tell_where(folder.set_aside((TRACE, REPORT)))
        except UsageError as error:
            raise ValueError(error.advising("another folder")) from None
        try:
            with recording(pieces.append):
                yield
        except Exception as error:
            failure = describe(error)
            raise
        finally:
            try:
                trace = replace(assembled(pieces), failure=failure)
                write_trace(trace if trace.graphs else replace(trace, notes=(*trace.notes, _NOTHING_IN_BLOCK)), folder)
            except Exception as error:  # It must not end the program, or hide the program's own exception.
                swallowed("writing a trace")
                warnings.warn(f"torchblame could not write the trace to {folder.path}: {error}", stacklevel=3)


def _own_subfolder() -> str:
    """Returns the name of this rank's folder, since the ranks of one job cannot share one."""
    rank = os.environ.get("RANK", "")
    return f"rank-{rank}" if rank.isdigit() and os.environ.get("WORLD_SIZE", "1") != "1" else ""


_NOTHING_IN_BLOCK = "No graph was compiled in the block. To compile earlier ones again, call torch.compiler.reset()."
