"""How much memory there is to be had."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Returns the available bytes, capped by the cgroup's limit, since a container sees the whole machine's memory."""
    free = int(psutil.virtual_memory().available)
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int((_CGROUP / limit).read_text()) - psutil.Process().memory_info().rss)
    return free
