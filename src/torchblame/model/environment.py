"""The environment variables that change what the compiler does."""

import os
import re

NO_FORK_VARIABLE = "TORCHBLAME_NO_FORK"
"""If it is set, no probe is a fork, as on a GPU."""
_STEERING = re.compile(r"(TORCH)?INDUCTOR_|TORCHDYNAMO_|ATEN_CPU_CAPABILITY|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32")
_LOCAL = re.compile(r"DIR|CACHE|PATH|HOST|PORT|VERBOSE|THREADS")


def steering_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in sorted(os.environ) if _STEERING.match(name) and not _LOCAL.search(name)}


def as_statements(variables: dict[str, str]) -> list[str]:
    """Returns Python statements that set the variables. They must run before torch is imported."""
    assignments = [f"os.environ[{name!r}] = {value!r}" for name, value in variables.items()]
    return ["import os", *assignments] if assignments else []
