"""What checking costs on distilgpt2 training: eager, torchblame.crossref() and torch's CrossRefFakeMode.

Each runs in a process of its own, one after another. Needs `transformers`, which downloads the model.
"""

import argparse
import json
import platform
import resource
import statistics
import subprocess
import sys
import time
from contextlib import AbstractContextManager, nullcontext

VARIANTS = ("eager", "torchblame", "CrossRefFakeMode")


def checking(variant: str) -> AbstractContextManager[object]:
    from torch._subclasses import CrossRefFakeMode

    import torchblame

    return {"eager": nullcontext, "torchblame": torchblame.crossref, "CrossRefFakeMode": CrossRefFakeMode}[variant]()


def measure(options: argparse.Namespace) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    wall, cpu = [], []
    with checking(options.variant):
        for _ in range(options.warmup + options.steps):
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            ids = torch.randint(model.config.vocab_size, (options.batch, options.length))
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            wall.append(time.perf_counter() - wall_start)
            cpu.append(time.process_time() - cpu_start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Bytes on macOS, KiB elsewhere.
    return {
        "first step CPU (s)": cpu[0],
        "step wall (s)": statistics.median(wall[options.warmup :]),
        "step CPU (s)": statistics.median(cpu[options.warmup :]),
        "peak RSS (GiB)": peak / (2**30 if platform.system() == "Darwin" else 2**20),
        "loss": loss.item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--variant", choices=VARIANTS, help="measure this one in this process, and print JSON")
    options = parser.parse_args()
    if options.variant:
        print(json.dumps(measure(options)))
        return

    eager: dict[str, float] = {}
    for variant in VARIANTS:
        run = subprocess.run(
            [sys.executable, __file__, *sys.argv[1:], "--variant", variant], capture_output=True, text=True
        )
        if run.returncode:
            print(f"{variant} failed with status {run.returncode}:\n{run.stderr[-1000:]}")
            if not eager:
                sys.exit(1)
            continue
        figures = json.loads(run.stdout.splitlines()[-1])
        eager = eager or figures
        print(f"{variant} (last loss {figures.pop('loss')!r})")
        for name, value in figures.items():
            print(f"  {name:<20} {value:6.2f}   {value / eager[name]:.2f}x", flush=True)


if __name__ == "__main__":
    main()
