"""A call that launches Triton kernels is written down as a script, which gives the same results."""

import pytest
import torch
import triton
import triton.language as tl

from torchblame.target.capture.spelling import UnspellableError

pytestmark = pytest.mark.hooks


@triton.jit
def doubled(x):
    return x * 2


@triton.jit
def apply(source, target, count, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + index, mask=index < count).to(DTYPE)
    tl.store(target + index, doubled(x), mask=index < count)


tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (8, 32)], key=["count"])(apply)
guessed = triton.heuristics({"BLOCK": lambda given: 16})(apply)


@pytest.mark.parametrize(
    ("kernel", "options"), [(apply, {"BLOCK": 16}), (apply, {"BLOCK": 16, "num_warps": 2}), (tuned, {}), (guessed, {})]
)
def test_a_launch_is_replayed(transcribed, device, kernel, options):
    def function(x):
        y = torch.zeros_like(x)
        kernel[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](x, y, 40, tl.float16, **options)
        return y + 1

    x = torch.randn(50, device=device)[10:]
    _, program, replay = transcribed(function, x)
    assert [step.launches for step in program.steps] == [False, True, False]
    torch.testing.assert_close(replay()[0], (x.half() * 2).float() + 1, rtol=0, atol=0)


def test_a_kernel_that_a_script_could_not_name_is_refused(transcribed, device):
    @triton.jit
    def local(target):
        tl.store(target, 1.0)

    with pytest.raises(UnspellableError, match="no name in its module"):
        transcribed(lambda x: (local[(1,)](x), x + 1)[1], torch.zeros(2, device=device))
