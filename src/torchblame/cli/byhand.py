"""`torchblame start`, `good`, `bad`, `skip` and `end`: the search, for a job that a person launches and judges."""

import json
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import click
from msgspec import structs
from rich.console import Console

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.job.questions import RESUME, find_cause, investigate
from torchblame.driver.investigate.scope import Scope
from torchblame.driver.report.html.proof import plan_words
from torchblame.driver.report.text import diagnosis_text, phrase_of, printable, short
from torchblame.driver.run import journal, preflight
from torchblame.driver.run.folder import Folder, claimed
from torchblame.driver.run.hosts.byhand import ByHand
from torchblame.driver.run.processes.commands import is_plain
from torchblame.driver.session.earlier import tell_where
from torchblame.driver.session.results import store_diagnosis, write_report
from torchblame.model.checks.options import CheckOptions
from torchblame.model.decisions.plan import Watch
from torchblame.model.diagnosis import Diagnosis
from torchblame.model.errors import UsageError
from torchblame.model.protocol.probing import Progress
from torchblame.model.results import DEFAULT_FOLDER, DIAGNOSIS, TRACE
from torchblame.model.workload import Form, Workload

_JOURNAL = "journal.jsonl"
ReadOptions = Callable[[Sequence[str]], tuple[Scope, int]]
"""Turns the options of `start` into a scope and a number of repeats."""


class _Questions(Progress):
    last = ""

    def question(self, text: str) -> None:
        self.last = text


@dataclass(frozen=True)
class _Search:
    folder: Folder
    prober: ByHand
    scope: Scope
    repeat: int

    def so_far(self) -> tuple[Diagnosis, str]:
        """Returns what the verdicts on record lead to, and the question at which they run out."""
        questions = _Questions()
        experiments = Experiments(self.prober, questions, self.scope, self.repeat)
        diagnosis, first = investigate(find_cause, experiments)[0], experiments.findings.first
        advice = tuple(text for text in diagnosis.advice if text != RESUME)
        torch = first.torch if first else None
        return structs.replace(diagnosis, command="start", advice=advice, torch=torch), questions.last


def start(out: Path, words: Sequence[str], read_options: ReadOptions, *, resume: bool) -> int:
    """Begins a search, or shows its step. The journal's header keeps the options as the command line of a workload."""
    if not resume:
        if not is_plain(out.absolute()):
            raise UsageError(f"Inductor cannot build kernels under a path like {out.absolute()}. Choose another --out.")
        preflight.check_settings(read_options(words)[0].extra_settings)
        with claimed(out) as folder:
            if (folder.by_hand / _JOURNAL).exists():
                raise UsageError(
                    f"a search by hand is under way in {out}. `torchblame start --resume` shows its step, "
                    "and `torchblame end` ends it."
                )
            tell_where(folder.set_aside())
            folder.by_hand.mkdir(exist_ok=True)
            workload = Workload(Form.COMMAND, "start", tuple(words), os.getcwd())
            header = journal.Header(workload=workload, torch=None, timeout=None, checks=CheckOptions(), files={})
            journal.start(folder.by_hand / _JOURNAL, header)
    with _under_way(out, read_options) as search:
        return _go_on(search)


def judge(out: Path, is_good: bool | None, read_options: ReadOptions) -> int:
    with _under_way(out, read_options) as search:
        search.so_far()
        if search.prober.wanted is None:
            raise UsageError("the search has its answer. `torchblame end` shows it again, and clears up.")
        search.prober.offer()  # Another release of torchblame may have made the last offer.
        search.prober.record(is_good)
        return _go_on(search)


def end(out: Path, read_options: ReadOptions) -> None:
    with _under_way(out, read_options) as search:
        _conclude(search, search.so_far()[0])
        shutil.rmtree(search.folder.by_hand)
    click.echo("The search has ended, and its setting no longer does anything.", err=True)


@contextmanager
def _under_way(out: Path, read_options: ReadOptions) -> Iterator[_Search]:
    path = Folder(out.absolute()).by_hand / _JOURNAL
    if not path.exists():
        raise UsageError(f"no search by hand is under way in {out}. Begin one with `torchblame start`.")
    with claimed(out) as folder:
        header, record = journal.reopen(path)
        scope, repeat = read_options(header.workload.args)
        yield _Search(folder, ByHand(folder.by_hand, record, repeat), replace(scope, compare=False), repeat)


def _go_on(search: _Search) -> int:
    diagnosis, question = search.so_far()
    search.prober.offer()
    if (wanted := search.prober.wanted) is None:
        _conclude(search, diagnosis)
        click.echo("`torchblame end` clears up.", err=True)
        return diagnosis.verdict.exit_status
    lines = [f"Step {search.prober.count + 1}: {question}  ({plan_words(wanted.plan, {})})"]
    for culprit in diagnosis.culprits[:1]:
        lines.append(f"The culprit is proven: {phrase_of(culprit)}. `torchblame end` does without further detail.")
    if Watch.FAKES in wanted.plan.watch:
        lines.append("This run is slow, and only records. A few steps of the job will do, and either verdict.")
    setting = f"PYTHONPATH={shlex.quote(str(search.prober.boot))}${{PYTHONPATH:+:$PYTHONPATH}}"
    out = short(search.folder.path)
    option = "" if out == DEFAULT_FOLDER else f", with --out {shlex.quote(out)}"
    lines += ["Launch the job with this setting:", "", f"    {setting}", ""]
    click.echo(printable("\n".join([*lines, f"Then run `torchblame good`, `bad` or `skip`{option}."])))
    return 0


def _has_only_our_results(folder: Folder) -> bool:
    """Whether the results are this search's. Another command may have used the folder between two of its steps."""
    diagnosis = folder.path / DIAGNOSIS
    is_ours = diagnosis.exists() and json.loads(diagnosis.read_bytes()).get("command") == "start"
    return is_ours and not (folder.path / TRACE).exists()


def _conclude(search: _Search, diagnosis: Diagnosis) -> None:
    console = Console(soft_wrap=True)
    console.print(diagnosis_text(diagnosis, search.folder.path))
    if _has_only_our_results(search.folder):
        search.folder.clear_results()
    else:
        tell_where(search.folder.set_aside())
    store_diagnosis(diagnosis, search.folder)
    write_report(diagnosis, search.folder, search.folder.by_hand / _JOURNAL, console, "the job was run by hand")
