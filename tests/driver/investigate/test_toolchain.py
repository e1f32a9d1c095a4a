"""A broken installation is named with what to install, and no decision is searched for."""

import pytest
from fake_compiler import FakeCompiler, needs
from msgspec.structs import replace

from torchblame.model.decisions.plan import Rung
from torchblame.model.diagnosis import Verdict
from torchblame.model.failure import Ending, Failure

GCC_FAILED = "Command '['/usr/bin/gcc', '/tmp/a/cuda_utils.c']' returned non-zero exit status 1."
PTXAS_FAILED = "No valid triton configs. PTXASError: PTXAS error: Internal Triton PTX codegen error\n`ptxas` stderr:\n"


class Machine(FakeCompiler):
    output = ""

    def name_of(self, variant):
        return variant.name

    def width_of(self, variant):
        return 1

    def _outcome(self, request):
        return replace(super()._outcome(request), output=self.output)


def raised(what, message):
    return Failure(Ending.EXCEPTION, what, "build.py", message, compiling=True)


def broken(failure, output=""):
    machine = Machine(lambda on, request: request.plan.rung is Rung.FULL and failure)
    machine.output = output
    return machine


@pytest.mark.parametrize(
    ("what", "message", "output", "advice", "probes"),
    [
        ("RuntimeError", "Failed to find C compiler. Please specify via CC", "", "Install gcc", 1),
        ("CalledProcessError", GCC_FAILED, "fatal error: Python.h: No such file or directory", "python3-dev", 1),
        ("CppCompileError", "C++ compile error\nfatal error: 'Python.h' file not found", "", "python3-dev", 1),
        ("CalledProcessError", GCC_FAILED, "/usr/bin/ld: cannot find -l:libcuda.so.1", "TRITON_LIBCUDA_PATH", 1),
        ("AssertionError", "libcuda.so cannot found!", "", "TRITON_LIBCUDA_PATH", 1),
        ("RuntimeError", "Cannot find ptxas", "", "Reinstall Triton", 1),
        ("NoTritonConfigsError", f"{PTXAS_FAILED}fatal : Unsupported .version 8.7", "", "recent CUDA toolkit", 1),
        ("NoTritonConfigsError", f"{PTXAS_FAILED}'sm_121a' is not defined for option 'gpu-name'", "", "this GPU", 1),
        ("GPUTooOldForTriton", "Found Tesla P100 which is too old", "", "Use a newer one", 1),
        ("TritonMissing", "Cannot find a working triton installation.", "", "Install the Triton", 1),
        ("ImportError", "cannot import name 'triton_key' from 'triton.compiler.compiler'", "", "not seem to fit", 1),
        ("AttributeError", "type object 'CompiledKernel' has no attribute 'launch_enter_hook'", "", "seem to fit", 2),
        ("RuntimeError", "Triton Error [CUDA]: device kernel image is invalid", "", "driver is older", 2),
        ("CalledProcessError", GCC_FAILED, "", "environment variable CC", 2),
        ("CppCompileError", "C++ compile error", "", "environment variable CXX", 2),
    ],
)
def test_each_kind_of_defect_has_its_advice(what, message, output, advice, probes):
    machine = broken(raised(what, message), output)
    diagnosis = machine.diagnose()
    assert (diagnosis.verdict, machine.count) == (Verdict.INCONCLUSIVE, probes)
    assert advice in " ".join(diagnosis.advice)


def test_a_defect_is_named_although_the_script_caught_the_error():
    caught = Failure(Ending.STATUS, "1", message="RuntimeError: Failed to find C compiler.", compiling=True)
    assert "Install gcc" in " ".join(broken(caught).diagnose().advice)


@pytest.mark.parametrize(
    "failure",
    [
        raised("NoTritonConfigsError", f"{PTXAS_FAILED}error : Arguments mismatch for instruction 'mov'"),
        raised("CompilationError", "AttributeError(\"module 'triton.language' has no attribute 'erfx'\")"),
    ],
)
def test_a_tool_that_refuses_only_one_kernel_leads_to_its_lowering(failure):
    machine = Machine(lambda on, request: not request.variant and needs("lowering:7")(on, request) and failure)
    assert [each.id for each in machine.diagnose().culprits] == ["lowering:7"]


def test_the_scripts_own_bad_import_is_not_blamed_on_the_installation():
    failure = Failure(Ending.EXCEPTION, "ImportError", "train.py:3", "cannot import name 'jitt' from 'triton'")
    diagnosis = Machine(lambda on, request: not request.variant and failure).diagnose()
    assert diagnosis.verdict is Verdict.FAILS_WITHOUT_COMPILE
