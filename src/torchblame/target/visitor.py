"""Runs a script in an environment that may have only torch, and writes how it ended as JSON.

It is run by its path, with a Python that may be older, so it imports nothing of torchblame's.
Its arguments are the file to write and the script.
"""

from __future__ import annotations

import json
import os
import runpy
import sys
import traceback


def errors_in(error: BaseException | None) -> list[dict[str, object]]:
    """Returns the error, and those that led to it."""
    found: list[dict[str, object]] = []
    while error is not None and len(found) < 20:
        files = [os.path.basename(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        is_comparison = isinstance(error, AssertionError) and "_comparison.py" in files
        found.append({"what": type(error).__name__, "message": str(error)[:4000], "is_comparison": is_comparison})
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return found


def main(answer: str, script: str) -> None:
    sys.argv[:], sys.path[0], errors = [script], os.path.dirname(script), []
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        errors = errors_in(stop) if stop.code else []
    except Exception as error:
        errors = errors_in(error)
    dynamo, config = sys.modules.get("torch._dynamo.utils"), sys.modules.get("torch._dynamo.config")
    counters = getattr(dynamo, "counters", {})
    has_compiled = any(counters.get(name) for name in ("stats", "inductor", "aot_autograd"))
    is_off = any(getattr(config, name, False) for name in ("disable", "suppress_errors"))
    is_off = is_off or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    with open(answer, "w", encoding="utf-8") as file:
        json.dump({"errors": errors, "has_compiled": has_compiled, "is_off": is_off}, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
