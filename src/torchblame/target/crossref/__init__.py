"""Internal. Compares what fake kernels promise with what real kernels do, while the program runs."""

from torchblame.target.crossref.backend import CheckingBackend
from torchblame.target.crossref.eager import collecting, watching

__all__ = ["CheckingBackend", "collecting", "watching"]
