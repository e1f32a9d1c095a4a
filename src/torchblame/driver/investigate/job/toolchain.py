"""Can this machine build any kernel at all? If not, every lowering would look guilty."""

import re
from dataclasses import dataclass

from torchblame.driver.investigate.experiments import Experiments, InconclusiveError
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.model.decisions.plan import Plan
from torchblame.model.failure import Ending, Failure
from torchblame.model.protocol.probing import OnlyTheWorkloadError, Variant


@dataclass(frozen=True)
class _Defect:
    sign: str
    """A pattern for what the tool says. A compiler gives nothing but text."""
    advice: str
    is_certain: bool = False
    """Whether no kernel could provoke those words on a sound machine."""


_ITS_TRITON = "the Triton that this torch was built for. `pip install` of the same torch version brings it along"
_MISFIT = f"This Triton does not seem to fit this torch. Install {_ITS_TRITON}."
_UNKNOWN_GPU = (
    "This torch, Triton or ptxas does not know this GPU. Install a torch that is built for it, "
    "or name the ptxas of a CUDA toolkit that supports it in TRITON_PTXAS_PATH."
)
_OTHER_PTXAS = "Unset TRITON_PTXAS_PATH, or name the ptxas of a recent CUDA toolkit in it."
_DEFECTS = (
    _Defect("Failed to find C compiler", "Install gcc or clang, which Triton needs, or name one in CC.", True),
    _Defect(
        r"Python\.h: No such|'Python\.h' file not",
        "Install the headers of this Python, such as the package python3-dev.",
        True,
    ),
    _Defect(
        r"libcuda\.so cannot found|cannot find -l:?(lib)?cuda\b|libcuda\.so\S*: cannot open",
        "Install the NVIDIA driver's libcuda.so.1 and run ldconfig, or name its folder in TRITON_LIBCUDA_PATH.",
        True,
    ),
    _Defect("Cannot find ptxas", "Reinstall Triton, which ships ptxas, or name one in TRITON_PTXAS_PATH.", True),
    _Defect(
        "^GPUTooOldForTriton", "Triton cannot compile for this GPU. Use a newer one, or backend='aot_eager'.", True
    ),
    _Defect("^TritonMissing", f"Install {_ITS_TRITON}.", True),
    _Defect(r"^ImportError: cannot import name \S+ from 'triton|^ModuleNotFoundError: .* 'triton", _MISFIT, True),
    _Defect("is not defined for option 'gpu-name'|computeCapability not supported", _UNKNOWN_GPU, True),
    _Defect("no kernel image is available", _UNKNOWN_GPU),
    _Defect(r"Unsupported \.version", _OTHER_PTXAS, True),
    _Defect(
        "device kernel image is invalid|compiled with an unsupported toolchain",
        "The NVIDIA driver is older than Triton's ptxas. Update it, or name an older ptxas in TRITON_PTXAS_PATH.",
    ),
    _Defect("PTXAS error", _OTHER_PTXAS),
    _Defect(
        r"omp\.h(: No such|' file not)|find -lg?omp",
        "Install OpenMP for this compiler, such as the package libomp-dev.",
    ),
    _Defect(r"GLIBCXX_\S+ not found", "The libstdc++ that Python loads is older than the compiler's. Update it."),
    _Defect("failed to map segment", "Set TORCHINDUCTOR_CACHE_DIR to a folder whose files may be run."),
)
"""The first that fits is the one that is told."""
_BY_TYPE = {
    "PermissionError": _DEFECTS[-1].advice,
    "CppCompileError": "Name a working C++ compiler, such as a recent g++, in the environment variable CXX.",
    "CalledProcessError": "Name a working C compiler, such as a recent gcc, in the environment variable CC.",
}
_FROM_A_TOOL = re.compile("Cpp|Triton|PTX|Subproc|CalledProcess|ImportError|OSError|PermissionError|FileNotFound")
_IN_TRITON = re.compile(r"triton|JITFunction|CompiledKernel|^CompilationError", re.IGNORECASE)
_SIMPLEST = """import torch
x = torch.ones(37, device={!r})
try:
    torch.compile(lambda x: x + 0.375)(x)
except Exception:
    torch.compile(lambda x: -x)(x)
"""
"""It fails only if two kernels do that have no op in common."""


def rule_out(experiments: Experiments, run: FailingRun) -> None:
    """Raises InconclusiveError if a tool is missing, or if the simplest kernels fail in the same way."""
    first, failure = run.outcome, run.failure
    if failure.on_device or failure.ending not in (Ending.EXCEPTION, Ending.STATUS):
        return
    defect, error = _defect_in(failure, first.output), _words(failure).partition(":")[0]
    if defect and defect.is_certain and (failure.compiling or failure.in_generated_code):
        raise _broken(f"kernels cannot be built here ({failure})", defect.advice)
    if not (defect or _FROM_A_TOOL.search(error) or _is_tritons(failure)) or "inductor" not in first.backends:
        return
    experiments.progress.question("Can a kernel be built here at all?")
    device = max(first.devices, key=lambda kind: kind not in ("cpu", "meta"), default="cpu")
    try:
        outcome = experiments.on(Variant(_SIMPLEST.format(device), "simplest.py", devices=(device,))).once([Plan()])[0]
    except OnlyTheWorkloadError:
        return
    if (simplest := outcome.failure) and simplest.what == error:
        defect = _defect_in(simplest, outcome.output)
        advice = defect.advice if defect else _BY_TYPE.get(error)
        if advice is None and _is_tritons(simplest):
            advice = _MISFIT
        raise _broken(f"Inductor cannot build even the simplest kernel here ({simplest})", advice)


def _words(failure: Failure) -> str:
    """Returns the error's type and message. If the script caught the error, its type opens the message already."""
    return f"{failure.what}: {failure.message}" if failure.ending is Ending.EXCEPTION else failure.message


def _defect_in(failure: Failure, output: str) -> _Defect | None:
    words = _words(failure)
    if words.startswith("CalledProcessError"):  # Triton's C compiler prints its complaint, and leaves only a status.
        words += f"\n{output}"
    return next((defect for defect in _DEFECTS if re.search(defect.sign, words)), None)


def _is_tritons(failure: Failure) -> bool:
    """Whether the error may have arisen in Triton, or where torch calls it."""
    place = f"{failure.raised_at} {failure.signature}"
    return not failure.op and bool(_IN_TRITON.search(f"{_words(failure)} {place}"))


def _broken(reason: str, advice: str | None) -> InconclusiveError:
    return InconclusiveError(
        reason,
        "The fault is in the installation, and is not a bug to report to PyTorch.",
        *filter(None, [advice]),
        "The whole message is under `failure` in diagnosis.json.",
    )
