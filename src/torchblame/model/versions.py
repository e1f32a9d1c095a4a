"""Which versions of torch the hooks are written for."""

import re

OLDEST, NEWEST = (2, 11), (2, 16)


def unsupported(version: str) -> str | None:
    """Returns a message for the user if this version is outside the supported range."""
    numbers = re.match(r"(\d+)\.(\d+)", version)
    if numbers and OLDEST <= (int(numbers[1]), int(numbers[2])) <= NEWEST:
        return None
    oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST, NEWEST))
    return f"torch {version} is not supported. Install a version from {oldest} to {newest}."
