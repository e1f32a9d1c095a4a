"""Lets a job be started again without harm to the user's files.

Each process of a start writes an undo log (`target.agent.originals`), and the driver undoes it (`starts`).
"""

from torchblame.driver.run.files.starts import Start, UsersFiles, is_unfinished, recover

__all__ = ["Start", "UsersFiles", "is_unfinished", "recover"]
