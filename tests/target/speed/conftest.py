from in_process import places  # noqa: F401
from observing import clock, observe  # noqa: F401
