"""What `torchblame slow` costs, and whether it is right: on the scripts of `corpus/slow/`, beside a plain run of each.

A script that gets a workaround is then run with it. Each run starts from an empty cache. With `--step`, it measures
what observing adds to a training step of distilgpt2, which needs transformers. The machine should be otherwise idle.
"""

import atexit
import json
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bisector import CORPUS
from jobs import from_nothing

_ROUNDS, _STEPS, _UNTIL_SETTLED = 80, 1, 40


def is_right(case: Path, diagnosis: dict) -> bool:
    truth = json.loads(case.with_suffix(".json").read_text())
    if diagnosis["verdict"] != truth["verdict"] or not diagnosis["culprits"]:
        return diagnosis["verdict"] == truth["verdict"]
    first = diagnosis["culprits"][0]
    words = " ".join([first["kind"], first["name"], *first["ops"]])
    return any(word in words for word in truth["culprit"]) and first["source"][0]["line"] in truth["lines"]


def with_workaround(case: Path, results: Path, work: Path) -> str:
    if not (results / "workaround.py").exists():
        return ""
    code = f"import runpy, sys; sys.path.append({str(results)!r}); import workaround; "
    code += "runpy.run_path(sys.argv[1], run_name='__main__'); print('it came to its end')"
    cured = from_nothing(case, ["-c", code], work)
    return f"{cured.wall:.1f} s" if "it came to its end\n" in cured.output else "fails"


def whole_diagnoses() -> None:
    print("| Script | Answer | Starts | Plain run | torchblame | Plain runs | With the workaround |")
    print("|---|---|---|---|---|---|---|")
    ratios = []
    for case in sorted(CORPUS.glob("slow/*.py")):
        with tempfile.TemporaryDirectory() as work:
            plain = from_nothing(case, [], Path(work, "plain"))
            ours = from_nothing(case, ["-m", "torchblame", "slow"], Path(work, "ours"))
            results = Path(work, "ours/job/torchblame-out")
            diagnosis = json.loads((results / "diagnosis.json").read_text())
            cured = with_workaround(case, results, Path(work, "cured"))
        ratios.append(ours.wall / plain.wall)
        answer = "right" if is_right(case, diagnosis) else f"not the label's: {diagnosis['verdict']}"
        costs = f"{plain.wall:.1f} s | {ours.wall:.1f} s | {ratios[-1]:.1f} | {cured}"
        print(f"| {case.stem} | {answer} | {diagnosis['probes']} | {costs} |", flush=True)
    print(f"| geometric mean | | | | | {statistics.geometric_mean(ratios):.1f} | |")


def one_step() -> None:
    """Plain and observed steps take turns in one process. The sampler's thread sleeps through the plain ones."""
    import torch
    from transformers import AutoModelForCausalLM

    from torchblame.model.decisions.plan import AS_IT_IS
    from torchblame.model.protocol.places import Places
    from torchblame.model.protocol.spec import users_cache
    from torchblame.model.speed.account import Observing
    from torchblame.model.speed.ratios import ratio_of
    from torchblame.target.decisions.hooks import in_force
    from torchblame.target.speed.observer import Observer

    model, ids = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), torch.randint(20_000, (1, 32))

    def loss() -> torch.Tensor:
        """It has no graph break, or both steps would share the graphs of the model's own frames."""
        return torch.nn.functional.cross_entropy(model(ids, use_cache=False).logits[0], ids[0])

    def timed(step: object, count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            step().backward()
            model.zero_grad()
        return time.perf_counter() - started

    plain = torch.compile(lambda: loss(), fullgraph=True)
    timed(plain, 3)
    atexit.register(shutil.rmtree, work := tempfile.mkdtemp())  # The observer stores its account at exit.
    with ExitStack() as hooks:
        places = Places(users_cache(), f"{work}/graphs", users_cache(), users_cache())
        observer = Observer(Observing(work), places)
        hooks.enter_context(in_force(AS_IT_IS, places, lambda event: None, observer.adapt))
        with ExitStack() as observing:
            observer.start(observing)
            observed = torch.compile(lambda: loss(), fullgraph=True)
            timed(observed, _UNTIL_SETTLED)
        (graph,) = (graph for function in observer.account.functions for graph in function.graphs)
        assert graph.backward.count == _UNTIL_SETTLED, "the steps were not observed"
        print(f"experiments, once: {observer.account.own_seconds:.0f} s", graph.unmeasured)
        pairs = []
        for _ in range(_ROUNDS):
            with ExitStack() as observing:
                observer.start(observing)
                seconds = timed(observed, _STEPS)
            pairs.append((seconds, timed(plain, _STEPS)))
    print(f"an observed step takes {ratio_of(pairs)} of a plain one")


if __name__ == "__main__":
    one_step() if sys.argv[1:] == ["--step"] else whole_diagnoses()
