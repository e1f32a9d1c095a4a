"""What comparing every call with eager costs: time for each training step, and memory over a long run.

The model is a small transformer encoder, compiled with Inductor. Plain and checked steps take turns in one process,
so that both meet the same load.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import psutil
import torch
from torch import nn

from torchblame.model.checks.comparison import Checking
from torchblame.target.compare import EagerChecker
from torchblame.target.frontends.callables import wrapping_functions


def trainer(model: nn.Module, backend: object, shape: tuple[int, ...]) -> Callable[[], None]:
    compiled = torch.compile(model, backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        x = torch.randn(shape)
        nn.functional.mse_loss(compiled(x), x.roll(1, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


def timed(step: Callable[[], None]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    step()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--timed-steps", type=int, default=200)
    parser.add_argument("--steps", type=int, default=2000, help="checked steps in all, for the memory figures")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(options.width, 4, 4 * options.width, options.dropout, batch_first=True)
    model = nn.Sequential(layer, copy.deepcopy(layer), nn.Linear(options.width, options.width))
    shape = options.batch, options.length, options.width
    checker = EagerChecker(Checking(), print)
    inductor = torch._dynamo.lookup_backend("inductor")
    plain = trainer(copy.deepcopy(model), inductor, shape)
    with wrapping_functions(checker.sampled):
        checked = trainer(model, checker.backend(inductor, "model"), shape)

    times = [(*timed(plain), *timed(checked)) for _ in range(options.timed_steps)]
    for name, average in (("median", statistics.median), ("mean", statistics.mean)):
        plain_wall, plain_cpu, wall, cpu = (1000 * average(column) for column in zip(*times, strict=True))
        print(f"{name:<6} wall: compiled {plain_wall:.1f} ms, checked {wall:.1f} ms, {wall / plain_wall:.2f}x")
        print(f"{name:<6} CPU:  compiled {plain_cpu:.1f} ms, checked {cpu:.1f} ms, {cpu / plain_cpu:.2f}x")
    for done in range(options.timed_steps, options.steps + 1):
        if done in (options.timed_steps, options.steps // 2, options.steps):
            print(f"resident after {done} steps: {psutil.Process().memory_info().rss / 2**20:.0f} MiB", flush=True)
        checked()
    tally = checker.tally
    print(f"{tally.compared} calls and {tally.backward_compared} backward passes compared, {tally.undecided} undecided")
    print(f"{len(tally.originals[0].compared)} calls compared with the original module")
    print("worst rounding:", tally.worst_rounding)


if __name__ == "__main__":
    main()
