"""`torchblame run --culprit-only` beside torch's own bisector, on the same scripts of the corpus.

Each tool starts from its own copy of the cache that one plain run left. A plain run is timed from such a copy too.
Name scripts to run others than the usual five. The machine should be otherwise idle.
"""

import argparse
import json
import os
import re
import runpy
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CORPUS = Path(__file__).parents[1] / "corpus"
USUAL = ("bad_lowering", "scan_cleanup", "texture_classifier", "photo_enhancer", "metrics_flush")
PLAIN_RUNS = 3
corpus = runpy.run_path(str(CORPUS / "check.py"))


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    memory: int
    """The peak of the proportional set sizes, which count a page that forks share only once."""
    output: str
    finished: bool

    def __str__(self) -> str:
        return (
            f"{'' if self.finished else 'over '}{self.wall:.0f} s | {self.cpu:.0f} s | {self.memory / 2**20:,.0f} MiB"
        )


@dataclass(frozen=True)
class Ratios:
    plain_runs: float
    faster: float | None = None
    """Than the bisector."""
    finished: bool = True

    def __str__(self) -> str:
        faster = "" if self.faster is None else f"{'' if self.finished else 'over '}{self.faster:.1f}"
        return f"{faster} | {self.plain_runs:.1f}"


def measure(command: list[str], folder: Path, cache: Path, limit: float = float("inf")) -> Cost:
    """CPU time is the whole machine's, less our own, because forked probes are nobody's waited-for children."""
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache), "PYTHONUNBUFFERED": "1"}
    started, busy, memory = time.monotonic(), _busy_seconds(), 0
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = psutil.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        while process.poll() is None and time.monotonic() < started + limit:
            with suppress(psutil.Error):
                memory = max(
                    memory, sum(p.memory_full_info().pss for p in (process, *process.children(recursive=True)))
                )
                process.wait(2)
        wall, finished = time.monotonic() - started, process.poll() is not None
        if not finished:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return Cost(wall, _busy_seconds() - busy, memory, output.read(), finished)


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system - time.process_time()


def compare(case: Path, options: argparse.Namespace, work: Path) -> Ratios:
    """Prints the rows of one script."""
    plain = [sys.executable, case.name]
    shutil.copy(case, work)
    cache, left = work / "cache", work / "left"
    measure(plain, work, cache)
    cache.rename(left)

    def from_that_cache(command: list[str], limit: float = float("inf")) -> Cost:
        shutil.rmtree(cache, ignore_errors=True)
        shutil.copytree(left, cache)
        return measure(command, work, cache, limit)

    alone = sorted((from_that_cache(plain) for _ in range(PLAIN_RUNS)), key=lambda cost: cost.wall)[PLAIN_RUNS // 2]
    print(f"| {case.stem} | plain run | | 1 | {alone} |", flush=True)

    ours = from_that_cache([sys.executable, "-m", "torchblame", "run", "--culprit-only", case.name])
    diagnosis = json.loads((work / "torchblame-out" / "diagnosis.json").read_text())
    answer = "; ".join(corpus["misses"](case, diagnosis)) or "right, with its line"
    print(f"| | torchblame | {answer} | {diagnosis['probes']} | {ours} |", flush=True)
    if options.only_torchblame:
        return Ratios(ours.wall / alone.wall)

    counted = ["sh", "-c", 'echo "a run starts"; exec "$@"', "sh", *plain]
    theirs = from_that_cache(
        [sys.executable, "-m", "torch._inductor.compiler_bisector", "run", *counted], options.patience * ours.wall
    )
    print(
        f"| | bisector | {_bisectors_answer(case, theirs)} | {theirs.output.count('a run starts')} | {theirs} |",
        flush=True,
    )
    return Ratios(ours.wall / alone.wall, theirs.wall / ours.wall, theirs.finished)


def _bisectors_answer(case: Path, cost: Cost) -> str:
    """It never gives a line, so it is right if it names the culprit."""
    if not (found := re.search(r"Bisection complete: (.*)", cost.output)):
        return "stopped" if not cost.finished else "crashed"
    words = corpus["wanted_words"](corpus["truth_of"](case))
    said = " ".join(re.findall(r"='([^']*)'", found[1])) or found[1]
    return f"{'right' if all(any(word in said.lower() for word in each) for each in words) else 'wrong'}: {said[:70]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=USUAL)
    parser.add_argument(
        "--patience", type=float, default=10, metavar="X", help="stop the bisector at X times our time [10]"
    )
    parser.add_argument("--only-torchblame", action="store_true")
    options = parser.parse_args()
    print("| Script | Tool | Answer | Runs | Wall time | CPU time | Peak memory |\n|---|---|---|---|---|---|---|")
    ratios = {}
    for name in options.names:
        with tempfile.TemporaryDirectory() as work:
            ratios[name] = compare(next(CORPUS.glob(f"*/{name}.py")), options, Path(work))
    each = list(ratios.values())
    ratios["geometric mean"] = Ratios(
        statistics.geometric_mean(one.plain_runs for one in each),
        None if options.only_torchblame else statistics.geometric_mean(one.faster for one in each),
        all(one.finished for one in each),
    )
    print("\n| Script | Times faster than the bisector | Plain runs |\n|---|---|---|")
    for name, one in ratios.items():
        print(f"| {name} | {one} |")


if __name__ == "__main__":
    main()
