"""Lets a job be started again without harm to the user's files.

Each process of a start writes an undo log (`target.agent.originals`), and the driver undoes it (`starts`).

Originals are kept in `.torchblame/originals/` in the output folder. A removed or replaced file costs a hard link, an
append its old length, and an overwrite a copy. If the output folder is on another file system, a removal costs a copy
too. Before the second start, files of up to 16 MiB in the working directory are copied ahead, 64 MiB in all. The
others get a hard link, which saves them from removal only.

- To a source file, a YAML file or an editor's swap file; in `.git` or a virtual environment; to a file that another
  program has open for writing: it is left alone.
- A new file during the first start: it is set aside for the later starts and put back, and the answer says so. In
  your home folder or the temporary folder it stays, and you are asked.
- During a later start: in a folder that the job made, to a name like one that the first start wrote unseen, or after
  the job's own code ran a program: it is undone. Content that may be yours is saved in `kept/`.
- Any other during a later start: it stays, the old content is saved in `kept/`, and the answer says so.
- To one of the job's files, between two later starts: it stays, and what the first start left is saved in `kept/`.

If the first start's originals take no more than 64 MiB, they stay until the next new search, for `--resume`.
Otherwise a resumed search names the files that it cannot put back.
"""

from torchblame.driver.run.files.starts import Start, UsersFiles, is_unfinished, recover

__all__ = ["Start", "UsersFiles", "is_unfinished", "recover"]
