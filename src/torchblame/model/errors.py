"""Errors that are the user's to fix, and so end in a message and not a traceback."""


class UsageError(Exception):
    """The command cannot run as given. The message says what is wrong and what to do."""


class WorkaroundWarning(UserWarning):
    """Issued by `torchblame.switch_off` when it may no longer do what it was verified to do."""
