"""Lets probes share their index algebra, which can take most of a compile and is the same under every plan."""

import hashlib
import io
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchblame.target.patching import wrapped

WORTH_KEEPING = 0.005
"""Seconds."""


@contextmanager
def shared_in(folder: Path) -> Iterator[None]:
    """What one process has simplified, any other looks up. An answer is used only for an equal question."""

    def simplify(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or (name := _name_of(args[0])) is None:
            return original(*args, **kwargs)
        with suppress(Exception):
            question, answer = pickle.loads((folder / name).read_bytes())
            if question == args[0]:
                return answer
        started = time.perf_counter()
        answer = original(*args)
        if time.perf_counter() - started >= WORTH_KEEPING:
            with suppress(Exception):
                _keep(folder / name, (args[0], answer))
        return answer

    with wrapped("sympy:simplify", simplify):
        yield


def _name_of(expression: Any) -> str | None:
    """Printing it would not tell torch's Max from sympy's, nor a positive symbol from any other."""
    if not getattr(expression, "args", None):
        return None
    pickler = pickle.Pickler(content := io.BytesIO())
    pickler.fast = True  # The bytes must not depend on which parts are one object.
    try:
        pickler.dump(expression)
    except Exception:
        return None
    return hashlib.sha256(content.getvalue()).hexdigest()


def _keep(path: Path, pair: tuple[Any, Any]) -> None:
    content = pickle.dumps(pair)
    if pickle.loads(content) == pair:  # Loading builds an expression anew, which may rewrite it.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(content)
        os.replace(draft.name, path)
