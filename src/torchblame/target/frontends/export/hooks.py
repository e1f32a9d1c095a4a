"""Attaches export's hooks to their doors."""

import functools
from collections.abc import Iterator

from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.frontends.doors import Door, hooked
from torchblame.target.frontends.export.modules import module_of, unflatten
from torchblame.target.frontends.export.packages import Packages
from torchblame.target.frontends.export.programs import Known, Programs
from torchblame.target.patching import Patch, patches


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    programs = Programs(board, Known(board))
    packages = Packages(board, programs)
    yield hooked(Door.EXPORT, programs.export)
    yield hooked(Door.DECOMPOSE, programs.decompose)
    yield hooked(Door.PACKAGE, packages.package)
    if board.follows_programs:
        yield hooked(Door.SAVE, programs.save)
        yield hooked(Door.LOAD, programs.load)
        yield hooked(Door.MODULE, functools.partial(module_of, board, programs))
        yield hooked(Door.UNFLATTEN, functools.partial(unflatten, board))
        yield hooked(Door.LOAD_PACKAGE, packages.load)
