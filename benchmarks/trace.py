"""What tracing adds to an uncached compile of distilgpt2, beside TORCH_COMPILE_DEBUG=1, and what its report weighs.

Each compile runs in a process of its own, with an empty cache. Needs `transformers`, which downloads the model.
Opening the report needs `playwright` and Chromium.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

VARIANTS = {"plain": {}, "torchblame": {}, "TORCH_COMPILE_DEBUG": {"TORCH_COMPILE_DEBUG": "1"}}
OPENINGS = 5


def cpu_time() -> float:
    """Of this process and of those that it has waited for: the C++ compiler."""
    return sum(os.times()[:4])


def measure(options: argparse.Namespace) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM

    import torchblame

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(options.train)
    ids = torch.randint(model.config.vocab_size, (2, 16))
    # Imports and the probing of the CPU happen once in a process. Counting them would flatter the overhead.
    torch.compile(torch.sin)(torch.ones(9))
    wall, cpu = time.perf_counter(), cpu_time()
    tracing = torchblame.trace("torchblame-out") if options.variant == "torchblame" else nullcontext()
    with tracing, torch.set_grad_enabled(options.train):
        result = torch.compile(model)(ids, use_cache=False).logits.mean()
        if options.train:
            result.backward()
    return {"wall": time.perf_counter() - wall, "CPU": cpu_time() - cpu, "result": result.item()}


def compile_in(folder: Path, variant: str) -> dict[str, float]:
    folder.mkdir(parents=True)
    # With one compile thread there is no pool of workers, whose CPU time would go uncounted.
    fixed = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [sys.executable, os.path.abspath(__file__), *sys.argv[1:], "--variant", variant]
    run = subprocess.run(
        command, cwd=folder, env=os.environ | fixed | VARIANTS[variant], capture_output=True, text=True
    )
    if run.returncode:
        sys.exit(f"{variant} failed with status {run.returncode}:\n{run.stderr[-2000:]}")
    figures: dict[str, float] = json.loads(run.stdout.splitlines()[-1])
    return figures


def one_round(folder: Path, one_core: bool) -> dict[str, dict[str, float]]:
    with ThreadPoolExecutor(len(VARIANTS) if one_core else 1) as threads:
        return dict(zip(VARIANTS, threads.map(lambda name: compile_in(folder / name, name), VARIANTS), strict=True))


def opening_times(report: Path, browser: str) -> tuple[float, float]:
    """Wall and renderer CPU time from navigation until the explorer has been painted, each in a new context."""
    from playwright.sync_api import sync_playwright

    walls, cpus = [], []
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=browser)
        for _ in range(OPENINGS):
            page = chromium.new_page(viewport={"width": 1366, "height": 768})
            tools = page.context.new_cdp_session(page)
            tools.send("Performance.enable")
            page.goto(report.as_uri())
            page.wait_for_function("() => document.querySelector('#schedule .box')")
            painted = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
            walls.append(page.evaluate(painted) / 1000)
            metrics = tools.send("Performance.getMetrics")["metrics"]
            cpus += [metric["value"] for metric in metrics if metric["name"] == "ProcessTime"]
            page.close()
    return statistics.median(walls), statistics.median(cpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", action="store_true", help="compile the backward graph too")
    parser.add_argument(
        "--one-core",
        action="store_true",
        help="for a busy Linux machine: the variants share a core at the same time, so other load slows them alike",
    )
    parser.add_argument("--variant", choices=VARIANTS, help="measure this one in this process, and print JSON")
    options = parser.parse_args()
    if options.variant:
        if options.one_core:
            os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        print(json.dumps(measure(options)))
        return

    with tempfile.TemporaryDirectory() as folder:
        rounds = [one_round(Path(folder, str(number)), options.one_core) for number in range(options.rounds)]
        for variant in VARIANTS:
            print(variant)
            for clock in ("CPU",) if options.one_core else ("CPU", "wall"):
                seconds = statistics.median(each[variant][clock] for each in rounds)
                added = ", ".join(f"{each[variant][clock] / each['plain'][clock] - 1:+.0%}" for each in rounds)
                print(f"  {clock:<5} median {seconds:5.1f} s; over plain in each round: {added}")
        print("distinct results:", len({run["result"] for each in rounds for run in each.values()}))
        report = Path(folder, "0", "torchblame", "torchblame-out", "report.html")
        print(f"report.html: {report.stat().st_size / 1e6:.2f} MB")
        if browser := shutil.which("chromium"):
            print("opens in {:.2f} s wall, {:.2f} s CPU".format(*opening_times(report, browser)))
        else:
            print("not opened, for lack of chromium")


if __name__ == "__main__":
    main()
