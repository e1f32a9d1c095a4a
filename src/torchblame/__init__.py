"""Find the torch.compile decision, and the source line, that breaks your program.

The public surface is what this module exports and the documented command line. Every submodule is internal.
"""

__version__ = "0.1.0"

__all__ = ["__version__"]
