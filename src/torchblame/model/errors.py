"""Errors that are the user's to fix, and so end in a message and not a traceback."""


class UsageError(Exception):
    """The command cannot run as given. The message says what is wrong and what to do."""

    def advising(self, another: str) -> str:
        """Returns the message. If it advises another output folder, `another` is the caller's phrase for that."""
        return str(self)


class FolderError(UsageError):
    """The output folder cannot be used."""

    def __init__(self, problem: str, remedy: str = "Choose") -> None:
        self.problem, self.remedy = problem, remedy
        super().__init__(self.advising("another --out"))

    def advising(self, another: str) -> str:
        return f"{self.problem}. {self.remedy} {another}."


class WorkaroundWarning(UserWarning):
    """Issued by `torchblame.switch_off` when it may no longer do what it was verified to do."""
