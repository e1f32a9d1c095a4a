"""Internal. Compares what fake kernels promise with what real kernels do, while the program runs."""

from torchblame.checks.crossref.backend import CheckingBackend
from torchblame.checks.crossref.eager import collecting, watching

__all__ = ["CheckingBackend", "collecting", "watching"]
