"""Can this machine build any kernel at all? If not, every lowering would look guilty."""

import re

from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.model.decisions.plan import Plan
from torchblame.model.failure import Ending
from torchblame.model.protocol.probing import OnlyTheWorkloadError, Variant

_FROM_A_TOOL = re.compile("Cpp|Triton|PTX|Subproc|CalledProcess|ImportError|OSError|PermissionError|FileNotFound")
_SIMPLEST = "import torch\ntorch.compile(lambda x: x + 0.375)(torch.ones(37, device={!r}))\n"
_ADVICE = {
    r"Python\.h: No such|'Python\.h' file not": "Install the headers of this Python, such as the package python3-dev.",
    r"omp\.h(: No such|' file not)|find -lg?omp": "Install OpenMP for this compiler, such as the package libomp-dev.",
    r"GLIBCXX_\S+ not found": "The libstdc++ that Python loads is older than the compiler's. Update it.",
    r"failed to map segment|^PermissionError": "Set TORCHINDUCTOR_CACHE_DIR to a folder whose files may be run.",
    r"^CppCompileError": "Name a working C++ compiler, such as a recent g++, in the environment variable CXX.",
}
"""What to change, by what the tool said. A compiler gives nothing but text."""


def rule_out(experiments: Experiments, run: FailingRun) -> None:
    """Raises InconclusiveError if the simplest kernel fails in the same way."""
    first, failure = run.outcome, run.failure
    # If the script caught the error, its type opens the message.
    error = failure.what if failure.ending is Ending.EXCEPTION else failure.message.partition(":")[0]
    if not _FROM_A_TOOL.search(error) or "inductor" not in first.backends:
        return
    experiments.progress.question("Can a kernel be built here at all?")
    device = max(first.devices, key=lambda kind: kind not in ("cpu", "meta"), default="cpu")
    try:
        simplest = (
            experiments.on(Variant(_SIMPLEST.format(device), "simplest.py", devices=(device,)))
            .once([Plan()])[0]
            .failure
        )
    except OnlyTheWorkloadError:
        return
    if simplest and simplest.what == error:
        raise InconclusiveError(
            f"Inductor cannot build even the simplest kernel here ({simplest})",
            "The fault is in the installation, and is not a bug to report to PyTorch.",
            *(advice for sign, advice in _ADVICE.items() if re.search(sign, f"{simplest.what}: {simplest.message}")),
            "The whole message, with the command that failed, is under `failure` in diagnosis.json.",
        )
