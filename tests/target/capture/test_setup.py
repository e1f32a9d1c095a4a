"""Which statements of a script come along with a captured call."""

import textwrap

import pytest

from torchblame.target.capture.slicing import slice_setup


def carried(script, wanted=()):
    """Lines that end in `# running` are on the stack."""
    text = textwrap.dedent(script)
    running = [number for number, line in enumerate(text.split("\n"), 1) if line.endswith("# running")]
    return [statement.text for statement in slice_setup("train.py", text, running, wanted)]


def test_a_patch_comes_with_what_it_needs_and_without_the_data():
    script = """
    import time
    import torch
    from torch._inductor.lowering import lowerings

    aten = torch.ops.aten
    time.sleep(20)
    data = torch.load("huge.pt")
    lowerings[aten.neg.default] = lowerings[aten.abs.default]
    torch.compile(torch.neg)(data)  # running
    """
    assert carried(script) == [
        "import torch",
        "from torch._inductor.lowering import lowerings",
        "aten = torch.ops.aten",
        "lowerings[aten.neg.default] = lowerings[aten.abs.default]",
    ]


def test_a_custom_op_comes_with_its_fake_and_its_helpers_but_is_not_called():
    script = """
    import torch

    @torch.library.custom_op("mine::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return later(x)

    def later(x):
        return 2 * x

    def unrelated():
        pass

    twice.register_fake(torch.empty_like)
    print(twice(torch.ones(1)))
    torch.compile(twice)(torch.ones(1))  # running
    """
    assert [text.split("(")[0] for text in carried(script)] == [
        "import torch",
        "@torch.library.custom_op",
        "def later",
        "twice.register_fake",
    ]


def test_what_has_not_run_yet_is_left_out():
    script = """
    import torch
    torch.set_flush_denormal(True)
    torch.compile(torch.neg)(torch.ones(1))  # running
    torch.set_default_device("cuda")
    """
    assert carried(script) == ["import torch", "torch.set_flush_denormal(True)"]


def test_a_patch_inside_main_and_an_open_with_block_is_carried():
    script = """
    import torch
    from unittest import mock

    def main():
        torch._inductor.lowering.needs_realized_inputs.clear()
        with mock.patch("torch._inductor.lowering.FALLBACK", None):
            torch.compile(torch.neg)(torch.ones(1))  # running

    if __name__ == "__main__":
        main()  # running
    """
    assert carried(script)[-2:] == [
        "torch._inductor.lowering.needs_realized_inputs.clear()",
        "patches.enter_context(mock.patch('torch._inductor.lowering.FALLBACK', None))",
    ]


@pytest.mark.parametrize(
    ("statement", "is_carried"),
    [
        ('os.environ["TORCHINDUCTOR_FREEZING"] = "1"', True),
        ('os.environ["WANDB_KEY"] = "secret"', False),
        ("torch._inductor.config.freezing = True", False),
        ("torch._dynamo.mark_dynamic(x, 0)", False),
        ("torch.manual_seed(0)", False),
        ("torch.backends.cudnn.benchmark = True", False),
        ("torch.ops.load_library('ops.so')", True),
    ],
)
def test_single_statements(statement, is_carried):
    assert (statement in carried(f"import os, torch\n{statement}\ntrain()  # running")) == is_carried


def test_a_name_that_the_graph_uses_is_defined():
    assert carried("def backend(gm, inputs):\n    return gm\nrun()  # running", ["backend"]) == [
        "def backend(gm, inputs):\n    return gm"
    ]


@pytest.mark.parametrize(
    "deed", ["shutil.rmtree(folder)", "open(folder, 'w')", "torch.save(1, folder)", "Cleaner()", "remove(folder)"]
)
def test_a_patch_that_comes_with_a_deed_outside_the_process_is_left_behind(deed):
    script = f"""
    import shutil, torch
    from os import remove

    class Cleaner:
        def __init__(self):
            shutil.rmtree("runs")

    def prepare(folder):
        torch._inductor.lowering.lowerings.clear()
        {deed}

    prepare("runs")
    train()  # running
    """
    assert carried(script) == []


def test_a_patch_that_depends_on_the_arguments_is_left_behind_and_the_others_stay():
    script = """
    import argparse, torch, mine

    args = argparse.ArgumentParser().parse_args()
    torch._inductor.lowering.lowerings[args.op] = None
    torch._inductor.lowering.lowerings[1] = mine.lowering(2)
    train()  # running
    """
    assert carried(script) == [
        "import argparse, torch, mine",
        "torch._inductor.lowering.lowerings[1] = mine.lowering(2)",
    ]


def test_a_triton_kernel_and_a_patch_of_its_analysis_come_along_but_no_launch_does():
    script = """
    import triton
    from torch._higher_order_ops import triton_kernel_wrap

    @triton.autotune([triton.Config({"BLOCK": 8})], key=[])
    @triton.jit
    def fill(out, BLOCK):
        pass
    fill[(triton.cdiv(9, 8),)](data)
    triton_kernel_wrap.MUTATION_OPS = {}
    model(data)  # running
    """
    *imports, kernel, patch = carried(script, ["fill"])
    assert imports == ["import triton", "from torch._higher_order_ops import triton_kernel_wrap"]
    assert kernel.startswith("@triton.autotune")
    assert patch == "triton_kernel_wrap.MUTATION_OPS = {}"
