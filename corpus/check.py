"""Diagnoses scripts whose cause is known, and says which diagnoses are right.

Beside each NAME.py is a NAME.json with the truth, which is model-labelled from the upstream fix or an experiment.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

TOP = 3
"""How many culprits, and how many lines of each, a reader looks at."""
MOST_OPS, MOST_LINES = 8, 50
WRONG = "WRONG CULPRIT"
INTERPRETER = Path(__file__).parent / "triton" / "triton_on_cpu.py"
OPENINGS = {"cuda": 'import torch; torch.set_default_device("cuda"); ', "interpreter": f"import {INTERPRETER.stem}; "}
"""What moves a script that was written for the CPU. It goes into the first line, so that no line moves."""
_GRAPHS = {"TORCHINDUCTOR_CUDAGRAPHS": "1"}
MODES = {
    "default": {},
    "reduce-overhead": _GRAPHS,
    "max-autotune": _GRAPHS | {"TORCHINDUCTOR_MAX_AUTOTUNE": "1", "TORCHINDUCTOR_COORDINATE_DESCENT_TUNING": "1"},
}


def truth_of(case: Path) -> dict[str, Any]:
    truth: dict[str, Any] = json.loads(case.with_suffix(".json").read_text())
    return truth


def wanted_words(truth: dict[str, Any]) -> list[list[str]]:
    """A right diagnosis has a culprit with a word from each list."""
    return truth.get("all_of") or [truth["culprit"]] if truth.keys() & {"all_of", "culprit"} else []


def misses(case: Path, diagnosis: dict[str, Any]) -> Iterator[str]:
    truth = truth_of(case)
    if diagnosis["verdict"] != truth["verdict"]:
        yield f"{diagnosis['verdict']}: {diagnosis['summary']}"
        return
    # The stage of a real bug can be argued about.
    if truth["source"] == "planted" and truth.get("stage", diagnosis["stage"]) != diagnosis["stage"]:
        yield f"the stage is {diagnosis['stage']}"
    if diagnosis["starts"] > truth.get("starts", math.inf):
        yield f"{diagnosis['starts']} starts"
    culprits = {_label(culprit): culprit for culprit in diagnosis["culprits"][:TOP]}
    places = set()
    for words in wanted_words(truth):
        named = [culprit for label, culprit in culprits.items() if any(word in label for word in words)]
        if not named:
            yield f"{WRONG}: {', '.join(culprits)}" if culprits else "no culprit"
            return
        places |= {(os.path.basename(source["file"]), source["line"]) for source in named[0]["source"][:TOP]}
    has_line = "lines" not in truth or any((case.name, line) in places for line in truth["lines"])
    if not has_line or truth.get("file", "") not in {"", *(file for file, _ in places)}:
        yield f"it points at {sorted(places)}"


def _label(culprit: dict[str, Any]) -> str:
    """The words by which a culprit is known. A statement goes by its text."""
    text = [source["text"] for source in culprit["source"][:1] if culprit["kind"] == "statement"]
    return " ".join([culprit["kind"], culprit["name"], *culprit["ops"][:6], *text]).lower()


def sequel_misses(diagnosis: dict[str, Any]) -> Iterator[str]:
    """torchblame writes neither until it has seen it work in a fresh process."""
    repro = diagnosis["repro"]
    if not diagnosis["workaround"]:
        yield "no workaround"
    if not repro or not repro["fresh"]:
        yield "no repro"
    elif (repro["ops"] or 0) > MOST_OPS or repro["lines"] > MOST_LINES:
        yield f"the repro has {repro['ops']} ops in {repro['lines']} lines"


def against_misses(case: Path, diagnosis: dict[str, Any]) -> Iterator[str]:
    """A real bug's label lists those of torch 2.13.0 and 2.16.0 on which its script fails."""
    if not diagnosis["against"]:
        yield "nothing was run with the other torch"
    for other in diagnosis["against"]:
        release = other["torch"].partition("+")[0]
        if other["fares"] != ("fails" if release in truth_of(case)["fails_on"] else "passes"):
            yield f"with torch {release}, {other['subject']}: {other['fares']}"


def adapted(case: Path, options: argparse.Namespace) -> str:
    text = case.read_text()
    if options.silent:
        text = text.replace("torch.testing.assert_close", "(lambda *_, **__: 0)")
    if options.on and "needs" not in truth_of(case):  # A Triton case chooses its own device.
        text = OPENINGS[options.on] + (text.replace('"cpu"', '"cuda"') if options.on == "cuda" else text)
    return text


def check(case: Path, options: argparse.Namespace, work: Path, cache: Path) -> bool:
    folder = work / case.stem
    folder.mkdir(parents=True)
    (folder / case.name).write_text(adapted(case, options))
    if options.on == "interpreter" or "needs" in truth_of(case):
        shutil.copy(INTERPRETER, folder)
    flags = [*truth_of(case).get("options", []), *["--culprit-only"] * (not options.whole)]
    flags += ["--against", str(options.against.absolute())] if options.against else []
    command = [sys.executable, "-m", "torchblame", "run", *flags, case.name]
    environment = os.environ | MODES[options.mode] | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    environment["STARTS_LOG"] = str(work / f"{case.stem}.starts")
    run = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    try:
        diagnosis = json.loads((folder / "torchblame-out" / "diagnosis.json").read_text())
    except OSError:
        print(f"{case.stem:24} no diagnosis: {run.stderr[-300:]}", flush=True)
        return False
    found = list(misses(case, diagnosis))
    found += sequel_misses(diagnosis) if options.whole and diagnosis["verdict"] == "fault" else []
    found += against_misses(case, diagnosis) if options.against else []
    cost = f"{diagnosis['seconds']:4.0f} s {diagnosis['probes']:4} probes"
    print(f"{case.stem:24} {cost}  {'; '.join(found) or 'right'}", flush=True)
    return not found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--whole", action="store_true", help="also ask for a workaround and a small repro")
    parser.add_argument("--silent", action="store_true", help="take each script's own check out first")
    parser.add_argument("--against", type=Path, metavar="PYTHON", help="also ask whether its torch has each real bug")
    parser.add_argument("--on", choices=OPENINGS, help="make Triton kernels, for the GPU or for Triton's interpreter")
    parser.add_argument("--mode", choices=MODES, default="default", help="compile with the settings of this mode")
    parser.add_argument("--at-once", type=int, default=1, metavar="N", help="how many to diagnose at once")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder in which to leave the results")
    options = parser.parse_args()
    options.cases = [case for case in options.cases if case.name != INTERPRETER.name]
    options.cases = [case for case in options.cases if not (options.on and truth_of(case).get("needs_cpp"))]
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(options.at_once) as threads:
        # Anyone who meets a bug has compiled before, so that the cache knows what the CPU can do.
        cache, work = Path(temporary, "cache"), options.keep or Path(temporary, "work")
        once = "import torch; torch.compile(torch.sin)(torch.ones(9))"
        subprocess.run(
            [sys.executable, "-c", once], env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}, check=True
        )
        right = sum(threads.map(lambda case: check(case, options, work, cache), options.cases))
    print(f"{right} of {len(options.cases)} right")
    return int(right < len(options.cases))


if __name__ == "__main__":
    sys.exit(main())
