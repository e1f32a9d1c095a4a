"""`torchblame demo`: a whole diagnosis of a script that ships with the package."""

import os
from importlib.resources import files
from pathlib import Path

from torchblame.driver.investigate.scope import Scope
from torchblame.driver.run.folder import claimed
from torchblame.driver.session.diagnosing import Options, diagnose
from torchblame.model.diagnosis import Verdict
from torchblame.model.results import EXAMPLE
from torchblame.model.workload import Form, Workload


def solve_example(out: Path) -> bool:
    """Whether the diagnosis points at the line that the example marks as the one that goes wrong."""
    example = files("torchblame").joinpath("demo", "example.py").read_bytes()
    # A copy outside the package is the user's own file, to the report and to anyone who wants to edit it.
    with claimed(out) as folder:
        script = folder.write(EXAMPLE, example)
    workload = Workload(Form.SCRIPT, os.path.relpath(script), (), os.getcwd())
    diagnosis = diagnose("run", workload, Options(out, Scope(culprit_only=True)))
    lines = [source.text for culprit in diagnosis.culprits[:1] for source in culprit.source[:1]]
    return diagnosis.verdict is Verdict.FAULT and any("# goes wrong here" in line for line in lines)
