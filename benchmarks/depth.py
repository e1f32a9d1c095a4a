"""How a diagnosis grows with the model: one planted fault in the middle of 4 layers, and of 40. And `--help`."""

import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

from bisector import measure

SCRIPT = """
import torch
from torch._inductor.lowering import lowerings

lowerings[torch.ops.aten.tanh.default] = lowerings[torch.ops.aten.sin.default]
layers = torch.nn.ModuleList(
    torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32))
    for _ in range({depth})
)

def model(x):
    for number, layer in enumerate(layers):
        x = x + layer(x)
        if number == {depth} // 2:
            x = x.tanh()
    return x

x = torch.randn(16, 32)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model)(x), model(x), rtol=1e-3, atol=1e-3)
"""


def main() -> None:
    print("| Layers | Run | Probes | Wall time | CPU time | Peak memory |\n|---|---|---|---|---|---|")
    for depth in (4, 40):
        with tempfile.TemporaryDirectory() as name:
            work, cache = Path(name), Path(name, "cache")
            (work / "deep.py").write_text(SCRIPT.format(depth=depth))
            print(f"| {depth} | plain, empty cache | | {measure([sys.executable, 'deep.py'], work, cache)} |")
            print(f"| | plain, again | | {measure([sys.executable, 'deep.py'], work, cache)} |")
            cost = measure([sys.executable, "-m", "torchblame", "run", "--culprit-only", "deep.py"], work, cache)
            diagnosis = json.loads((work / "torchblame-out" / "diagnosis.json").read_text())
            assert [culprit["name"] for culprit in diagnosis["culprits"]] == ["aten.tanh.default"], cost.output
            print(f"| | torchblame | {diagnosis['probes']} | {cost} |", flush=True)
    command = [sys.executable, "-m", "torchblame", "--help"]
    seconds = timeit.repeat(lambda: subprocess.run(command, capture_output=True, check=True), number=1, repeat=11)
    print(f"\n`torchblame --help` takes {statistics.median(seconds):.2f} s.")


if __name__ == "__main__":
    main()
