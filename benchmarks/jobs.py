"""`torchblame run --culprit-only` on the faulty jobs of the corpus, beside a plain run of each.

Both start from an empty cache and an empty folder. Name jobs to run only those. The machine should be otherwise idle.
"""

import json
import os
import runpy
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from bisector import CORPUS, Cost, measure

corpus = runpy.run_path(str(CORPUS / "check.py"))


def from_nothing(case: Path, command: list[str], work: Path) -> Cost:
    """torch keeps its precompiled header in the temporary folder, so that is emptied too."""
    (work / "tmp").mkdir(parents=True)
    (work / "job").mkdir()
    shutil.copy(case, work / "job")
    os.environ.update(STARTS_LOG=str(work / "starts"), TMPDIR=str(work / "tmp"))
    return measure([sys.executable, *command, case.name], work / "job", work / "cache")


def table_of(cases: list[Path]) -> None:
    print(
        "| Job | Answer | Probes | Plain run | torchblame | Its CPU time | Plain runs |\n|---|---|---|---|---|---|---|"
    )
    ratios = []
    for case in cases:
        with tempfile.TemporaryDirectory() as work:
            plain = from_nothing(case, [], Path(work, "plain"))
            ours = from_nothing(case, ["-m", "torchblame", "run", "--culprit-only"], Path(work, "ours"))
            diagnosis = json.loads(Path(work, "ours/job/torchblame-out/diagnosis.json").read_text())
        ratios.append(ours.wall / plain.wall)
        answer = "; ".join(corpus["misses"](case, diagnosis)) or "right"
        costs = f"{plain.wall:.1f} s | {ours.wall:.1f} s | {ours.cpu:.0f} s | {ratios[-1]:.1f}"
        print(f"| {case.stem} | {answer} | {diagnosis['probes']} | {costs} |", flush=True)
    print(f"| geometric mean | | | | | | {statistics.geometric_mean(ratios):.1f} |")


if __name__ == "__main__":
    faulty = [case for case in sorted(CORPUS.glob("jobs/*.py")) if corpus["truth_of"](case)["verdict"] == "fault"]
    table_of([case for case in faulty if case.stem in sys.argv[1:] or not sys.argv[1:]])
