"""What this machine has to share out among probes."""

import os
import subprocess

from torchblame.debug_log import swallowed
from torchblame.model.memory import free_memory

GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
MOST_DEFAULT_JOBS = 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_jobs(memory: int) -> int:
    """Returns how many probes to run at once, if each takes `memory` bytes."""
    return max(1, min(cores(), free_memory() // max(2 * memory, 1), MOST_DEFAULT_JOBS))


def gpu_shares(jobs: int, each_needs: int) -> list[dict[str, str]]:
    """Returns for each worker the variables that give it GPUs of its own. If there are too few, workers share."""
    if not each_needs or jobs < 2 or len(gpus := _visible_gpus()) < 2 * each_needs:
        return [{}] * jobs
    groups = [gpus[start : start + each_needs] for start in range(0, len(gpus) - each_needs + 1, each_needs)]
    return [{GPU_VARIABLE: ",".join(groups[worker % len(groups)])} for worker in range(jobs)]


def _visible_gpus() -> list[str]:
    if (chosen := os.environ.get(GPU_VARIABLE)) is not None:
        return [name.strip() for name in chosen.split(",") if name.strip()]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        swallowed("listing the GPUs")
        return []
