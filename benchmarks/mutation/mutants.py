"""Makes the mutants of a seed, and finds out without torchblame what each does to its program's results."""

import hashlib
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from filelock import FileLock

from . import faults, oracle, programs
from .drawing import draw
from .faults import Fault
from .processes import CrashError, isolated

T = TypeVar("T")
_HERE = Path(__file__).parent
_IN_A_SCRIPT = ("changes.py", "faults.py", "programs.py")


@dataclass(frozen=True)
class Mutant:
    program: str
    dtype: str
    fault: Fault | None

    def inject(self) -> None:
        if self.fault:
            faults.inject(self.fault)

    def script(self) -> str:
        """Returns the mutant as a script that needs only torch."""
        parts = [re.sub(r"^from \..*\n", "", (_HERE / name).read_text(), flags=re.MULTILINE) for name in _IN_A_SCRIPT]
        ending = [
            "config.fx_graph_cache = False  # The fault is no part of a cache key.",
            "torch._functorch.config.enable_autograd_cache = False",
            *([f"inject({self.fault!r})"] if self.fault else []),
            f"run({self.program!r}, {self.dtype!r}, backend='inductor')\n",
        ]
        return "\n\n".join([*parts, "\n".join(ending)])


@dataclass(frozen=True)
class Effect:
    sizes: dict[str, float]
    crash: str = ""


def version() -> str:
    """Returns a hash of all that decides which mutants there are, and what they do."""
    sources = [(_HERE / name).read_text() for name in (*_IN_A_SCRIPT, "drawing.py", "oracle.py", "mutants.py")]
    return hashlib.sha256(repr((sources, torch.__version__)).encode()).hexdigest()[:8]


def possible_faults(program: str, dtype: str) -> set[Fault]:
    """Returns the faults that would be in force both as the program compiles and as the oracle compiles it."""

    def survey(fallback_random: bool) -> set[Fault]:
        possible = faults.survey()
        torch._inductor.config.fallback_random = fallback_random
        programs.run(program, dtype, backend="inductor")
        return possible

    return isolated(lambda: survey(False)) & isolated(lambda: survey(True))


class Mutants:
    """Keeps what it has worked out in a folder."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._seed = folder, seed
        folder.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, id: str) -> Mutant:
        program, dtype, number = id.split("-")
        if number == "0":
            return Mutant(program, dtype, None)
        possible = self._kept(f"{program}-{dtype}.faults", lambda: possible_faults(program, dtype))
        return Mutant(program, dtype, draw(possible, f"{self._seed}/{program}/{dtype}", int(number))[-1])

    def effect(self, mutant: Mutant) -> Effect:
        program, dtype = mutant.program, mutant.dtype

        def references() -> oracle.References:
            exact = isolated(lambda: programs.run(program, dtype, in_float64=True))
            eager = isolated(lambda: programs.run(program, dtype))
            return oracle.References(exact, eager, self._compiled(Mutant(program, dtype, None)))

        def measure() -> Effect:
            known = self._kept(f"{program}-{dtype}.references", references)
            try:
                return Effect(oracle.sizes(self._compiled(mutant), known))
            except CrashError as crash:
                return Effect({}, str(crash))

        return self._kept(f"{_key(mutant)}.effect", measure)

    def graphs(self, mutant: Mutant) -> Path:
        return self._folder / f"{_key(mutant)}.graphs"

    def _compiled(self, mutant: Mutant) -> oracle.Results:
        def run() -> oracle.Results:
            mutant.inject()
            torch._inductor.config.fallback_random = True
            return programs.run(mutant.program, mutant.dtype, backend="inductor")

        return isolated(run)

    def _kept(self, name: str, make: Callable[[], T]) -> T:
        path = self._folder / name
        with FileLock(f"{path}.lock"):
            if not path.exists():
                draft = self._folder / f"{name}.draft"
                draft.write_bytes(pickle.dumps(make()))
                draft.replace(path)
        return pickle.loads(path.read_bytes())


def _key(mutant: Mutant) -> str:
    return f"{mutant.program}-{mutant.dtype}-{hashlib.sha256(repr(mutant.fault).encode()).hexdigest()[:12]}"
