"""Capture time and recompiles of `torchblame.compiled_autograd` under each policy for sizes.

Each measurement has a process of its own. The backend is aot_eager, so that no time goes into building kernels.
"""

import json
import subprocess
import sys
import time

WIDTH, LAYERS = 32, 8
BATCHES = {
    "one size": [16] * 6,
    "changing": [16, 16, 24, 20, 12, 16],
    "equal to the width, then not": [WIDTH, WIDTH, 24, 20, 12, WIDTH],
}


def measure(policy: str, batches: list[int]) -> dict[str, float]:
    import torch
    from torch._dynamo.compiled_autograd import AutogradCompilerInstance
    from torch._dynamo.utils import counters

    import torchblame

    capturing = 0.0
    begin, end = AutogradCompilerInstance.begin_capture, AutogradCompilerInstance.end_capture

    def timed_begin(*args):
        nonlocal capturing
        capturing -= time.process_time()
        return begin(*args)

    def timed_end(*args):
        nonlocal capturing
        result = end(*args)
        capturing += time.process_time()
        return result

    AutogradCompilerInstance.begin_capture = torch.compiler.disable(timed_begin)
    AutogradCompilerInstance.end_capture = torch.compiler.disable(timed_end)
    torch.set_num_threads(1)
    torch.compile(torch.sin, backend="aot_eager")(torch.ones(1))
    counters.clear()
    layers = (layer for _ in range(LAYERS) for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()))
    model = torch.nn.Sequential(*layers)
    started = time.process_time()
    for batch in batches:
        model.zero_grad()
        loss = model(torch.randn(batch, WIDTH)).square().mean()
        with torchblame.compiled_autograd(policy, backend="aot_eager"):
            loss.backward()
    return {
        "captures": counters["compiled_autograd"]["captures"],
        "capturing": capturing,
        "compiles": counters["stats"]["unique_graphs"],
        "total": time.process_time() - started,
    }


def main() -> None:
    print(
        "| Batch sizes | Policy | Captures | Capture, CPU | Compiles | All six steps, CPU |\n|---|---|---|---|---|---|"
    )
    for name in BATCHES:
        for policy in ("static", "duck", "dynamic"):
            output = subprocess.run([sys.executable, __file__, policy, name], capture_output=True, check=True).stdout
            row = "{captures} | {capturing:.2f} s | {compiles} | {total:.1f} s".format(**json.loads(output))
            print(f"| {name} | {policy} | {row} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1], BATCHES[sys.argv[2]])))
    else:
        main()
