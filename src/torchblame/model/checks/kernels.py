"""How far each generated kernel is from what it should have computed."""

from collections.abc import Iterable

from msgspec import Struct

from torchblame.model.source import Source


class KernelError(Struct, frozen=True):
    """One kernel's error on the inputs that it was really given, so without the errors of earlier kernels."""

    kernel: str
    ops: tuple[str, ...]
    sources: tuple[Source, ...]
    error: float
    """The error of its worst output, relative to that output's scale. It is 1 for a misplaced NaN or infinity."""
    wrong: bool
    direction: str | None = None
    lowerings: tuple[str, ...] = ()
    """The ids of the decisions that make up that output."""
    faulted: bool = False
    """Whether the GPU reported a fault in it. It then counts as wrong, with an error of 1."""

    @property
    def finding(self) -> str:
        """What is the matter with the first wrong kernel, in words that follow its name."""
        if self.faulted:
            return "is the kernel in which the GPU faults"
        return f"is the first to give a wrong result from correct inputs (error {self.error:.1e})"


def first_wrong(kernels: Iterable[KernelError]) -> KernelError | None:
    return next((kernel for kernel in kernels if kernel.wrong), None)
