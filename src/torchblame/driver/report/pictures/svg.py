"""DOT to SVG, with the Graphviz that pygraphviz bundles.

Layout runs in a process of its own, so that a crash or an endless layout costs only the pictures.
"""

import json
import subprocess
import sys
from collections.abc import Sequence

from torchblame.driver.run.processes.commands import python_running

PATIENCE = 60.0


def svgs_of(dots: Sequence[str]) -> tuple[list[bytes], str | None]:
    """The SVG of each, for as many as could be drawn, and why the rest could not."""
    if not dots:
        return [], None
    try:
        run = subprocess.run(
            python_running(__name__), input=json.dumps(dots).encode(), capture_output=True, timeout=PATIENCE
        )
        said = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        output, problem = run.stdout, said or f"Graphviz ended with status {run.returncode}"
    except subprocess.TimeoutExpired as late:
        output, problem = late.stdout or b"", f"Graphviz took more than {PATIENCE:g} s"
    except OSError as error:
        output, problem = b"", str(error)
    drawn = output.split(b"\0")[1:-1]
    return drawn, None if len(drawn) == len(dots) else problem


def main() -> None:
    import pygraphviz

    sys.stdout.buffer.write(b"\0")  # Whatever start-up code has printed ends here.
    for dot in json.load(sys.stdin):
        sys.stdout.buffer.write(pygraphviz.AGraph(string=dot).draw(format="svg", prog="dot") + b"\0")
        sys.stdout.buffer.flush()
