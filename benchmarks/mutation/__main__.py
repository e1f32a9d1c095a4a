"""The benchmark's command line."""

import argparse
import fnmatch
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import msgspec

from . import __doc__ as method
from . import summary
from .mutants import Mutants, version
from .processes import warm_up
from .programs import DTYPES, PROGRAMS
from .trials import Trial, try_out


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("mutation", description=method, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=6, metavar="N", help="faults for each program in each dtype")
    parser.add_argument("--out", type=Path, default=Path("build/mutation"), metavar="DIR")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="mutants to run at once")
    parser.add_argument("--detect-only", action="store_true", help="compare, and do not search")
    parser.add_argument("--fresh", action="store_true", help="forget torchblame's earlier answers for these mutants")
    parser.add_argument(
        "--match", default="*", metavar="GLOB", help="only these ids; '*-0' are the unmodified programs"
    )
    parser.add_argument("--sample", type=int, metavar="N", help="only this many, picked at random")
    parser.add_argument("--shard", default="1/1", metavar="K/N", help="only the Kth of N parts")
    parser.add_argument("--stop-after", type=int, metavar="N", help="run at most this many of those that are left")
    parser.add_argument("--only", metavar="ID", help="run one mutant, tell everything, and record nothing")
    parser.add_argument("--write", metavar="ID", help="write one mutant into --out, as a script for `torchblame run`")
    options = parser.parse_args()
    for id in filter(None, (options.only, options.write)):
        if id not in every_id(options.each):
            parser.error(f"there is no mutant {id}. An id is such as mlp-bfloat16-3, with a number up to --each.")
    return options


def every_id(each: int) -> list[str]:
    return [f"{program}-{dtype}-{number}" for program in PROGRAMS for dtype in DTYPES for number in range(each + 1)]


def chosen_ids(options: argparse.Namespace) -> list[str]:
    ids = fnmatch.filter(every_id(options.each), options.match)
    if options.sample is not None:
        ids = random.Random(options.seed).sample(ids, len(ids))[: options.sample]
    part, parts = map(int, options.shard.split("/"))
    return ids[part - 1 :: parts]


def recorded(path: Path) -> dict[str, Trial]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    return {trial.id: trial for trial in (msgspec.json.decode(line, type=Trial) for line in lines)}


def main() -> int:
    options = arguments()
    out, search = options.out.absolute(), not options.detect_only
    folder = out / version()
    mutants = Mutants(folder / "mutants", options.seed)
    if options.write:
        warm_up(out)
        script = out / f"{options.write}.py"
        script.write_text(mutants[options.write].script())
        print(script)
        return 0
    if options.only:
        warm_up(out)
        trial = try_out(mutants, options.only, search=search, out=out / "torchblame-out")
        print(summary.line(trial), trial.crash or trial.said, sep="\n")
        return int(summary.is_failure(trial, search=search))

    ids, path = chosen_ids(options), folder / f"seed-{options.seed}-{'search' if search else 'detect'}.jsonl"
    known = recorded(path)
    if options.fresh:
        known = {id: trial for id, trial in known.items() if id not in ids}
        path.write_bytes(msgspec.json.Encoder().encode_lines(known.values()))
    if left := [id for id in ids if id not in known][: options.stop_after]:
        warm_up(out)
        pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork"))
        try:
            for done in as_completed([pool.submit(try_out, mutants, id, search=search) for id in left]):
                with path.open("ab") as file:
                    file.write(msgspec.json.encode(done.result()) + b"\n")
                print(summary.line(done.result()), file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)

    known = recorded(path)
    trials = [known[id] for id in ids if id in known]
    print(*summary.report(trials, search=search), sep="\n")
    targets = [*summary.targets(trials, search=search), (f"{len(trials)} of {len(ids)} run", len(trials) == len(ids))]
    print(*(f"{'met' if is_met else 'NOT MET':<8} {text}" for text, is_met in targets), path, sep="\n")
    return 0 if all(is_met for _, is_met in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
