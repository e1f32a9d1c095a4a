"""Peak memory of `torchblame run --culprit-only` against a plain run of the same job, at two sizes of model.

The figure is the sum over all processes of the command, with shared pages counted once (PSS), sampled as it runs.
Every run starts from an empty cache. It needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from torchblame.model.decisions import plan as plans
from torchblame.model.decisions.plan import Plan, Watch

JOB = """
import torch
from torch import nn
from torch._inductor.lowering import lowerings

aten, kind, fault, numbers = torch.ops.aten, {kind!r}, {fault!r}, {megabytes} * 250_000
if fault == "result":
    lowerings[aten.erf.default] = lowerings[aten.tanh.default]
if fault == "gradient":
    lowerings[aten.exp.default] = lowerings[aten.exp2.default]


class Layers(nn.Module):
    def __init__(self, depth, width, dropout):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        for layer in self.layers:
            x = x + torch.erf(layer(x))
        return self.dropout(x)


torch.manual_seed(0)
if kind == "embedding":
    model = nn.Sequential(nn.Embedding(numbers // 256, 256), Layers(1, 256, 0.0))
    x = torch.randint(numbers // 256, (32,))
else:
    width = round((numbers / 12) ** 0.5)
    model, x = Layers(12, width, 0.1 if kind == "dropout" else 0.0), torch.randn(32, width)
compiled, optimizer = torch.compile(model), torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(3):
    with torch.set_grad_enabled(kind != "inference"):
        loss = compiled(x).square().mean()
    if kind != "inference":
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
KINDS = ("training", "dropout", "embedding", "inference")
FAULTS = ("none", "result", "gradient")


def measure(command: list[str], folder: Path) -> tuple[float, float, int]:
    """The peak in MiB, the seconds taken and the exit status."""
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        start, peak = time.monotonic(), 0
        process = psutil.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(True))))
            time.sleep(0.05)
    return peak / 2**20, time.monotonic() - start, process.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[40, 400], help="of parameters")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--first-run", action="store_true", help="measure the compared run alone, with no search")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "plan.json").write_bytes(plans.stored(Plan().watching(Watch.EAGER)))
        words = ["probe", "--plan", "plan.json"] if options.first_run else ["run", "--culprit-only"]
        print(f"{'job':<10} {'MB':>4} {'fault':<9} {'plain MiB':>9} {'ours MiB':>9} {'ratio':>6} {'seconds':>8} status")
        for megabytes in options.megabytes:
            for kind in options.kinds:
                job = folder / "job.py"
                job.write_text(JOB.format(kind=kind, fault="none", megabytes=megabytes))
                plain, _, status = measure([sys.executable, job.name], folder)
                if status:
                    sys.exit(f"The plain run of {kind} exited with {status}.")
                for fault in options.faults:
                    if (kind, fault) == ("inference", "gradient"):
                        continue
                    job.write_text(JOB.format(kind=kind, fault=fault, megabytes=megabytes))
                    peak, seconds, status = measure([sys.executable, "-m", "torchblame", *words, job.name], folder)
                    figures = f"{plain:>9,.0f} {peak:>9,.0f} {peak / plain:>6.2f} {seconds:>8.0f} {status:>6}"
                    print(f"{kind:<10} {megabytes:>4} {fault:<9} {figures}", flush=True)


if __name__ == "__main__":
    main()
