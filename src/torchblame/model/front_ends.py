"""The ways into the compiler."""

from enum import Enum


class FrontEnd(str, Enum):
    """Each value is what a person calls it."""

    COMPILE = "torch.compile"
    AOT_COMPILE = "aot_compile"
    EXPORT = "torch.export"
    PACKAGE = "AOTInductor"
    INDUCTOR = "Inductor"
    """The program hands Inductor a graph of its own."""

    @property
    def uses_dynamo(self) -> bool:
        return self in (FrontEnd.COMPILE, FrontEnd.AOT_COMPILE)

    @property
    def exports(self) -> bool:
        return self in (FrontEnd.EXPORT, FrontEnd.PACKAGE)


HINT = "where"
"""Ends the id of a decision that only says where in a module an export goes wrong."""
DRAFT = "draft"
"""Ends the id of the switch to `draft_export`. That lists what stops an export, but is no cure: it bakes data in."""
ORIGINAL_RAISES = "The original module raises on these inputs too."
NO_BACKEND = "export"
"""Stands for the backend of an exported program that is called as it is."""
