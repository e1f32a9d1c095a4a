"""What a fake kernel or a schema promised the compiler, where the real op did something else."""

from collections.abc import Callable
from enum import Enum
from typing import Literal

from msgspec import Struct

from torchblame.model.source import Source

OpScope = Literal["all", "custom"]


class Aspect(Enum):
    """What a fake kernel or a schema got wrong."""

    OUTPUTS = "outputs"
    """How many there are, how they are nested, and which of them are tensors."""
    SHAPE = "shape"
    DTYPE = "dtype"
    DEVICE = "device"
    LAYOUT = "layout"
    """Strided or sparse, and the lazy conjugate and negative bits."""
    STRIDES = "strides"
    STORAGE_OFFSET = "storage_offset"
    REQUIRES_GRAD = "requires_grad"
    VALUE = "value"
    """A plain number that a custom op returns."""
    ALIASING = "aliasing"
    """The fake and the real output share memory with different tensors."""
    UNDECLARED_ALIAS = "undeclared_alias"
    UNDECLARED_MUTATION = "undeclared_mutation"
    MISSING_FAKE = "missing_fake"
    FAKE_RAISES = "fake_raises"


class Seen(Enum):
    EAGER = "eager"
    DECOMPOSED = "decomposed"


class Skip(Enum):
    """Why a call was not compared. The value reads well after a count."""

    OUT_OF_SCOPE = "outside the scope"
    IGNORED = "ignored"
    NO_FAKE = "with no fake kernel"
    DATA_DEPENDENT = "that need the data"
    SUBCLASS = "on tensor subclasses"
    NOT_STRIDED = "on sparse, nested or quantized tensors"
    OPAQUE_ARGUMENT = "with an argument that has no fake"
    HIGHER_ORDER = "that take a function or a kernel"
    ONLY_NUMBERS_DIFFER = "that differ from checked calls only in their numbers"


class Lie(Struct, frozen=True):
    aspect: Aspect
    subject: str
    """Such as `output`, `output[1]` or `argument table`."""
    promised: str
    real: str

    def __str__(self) -> str:
        return f"{self.aspect.value.replace('_', ' ')}, {self.subject}: promised {self.promised}, real {self.real}"


class Mismatch(Struct, frozen=True):
    """Everything that one op gets wrong at one call site."""

    op: str
    custom: bool
    lies: tuple[Lie, ...]
    inputs: str
    """The arguments of the first call that showed a lie."""
    source: tuple[Source, ...]
    """The call site, innermost line first. For an op that autograd runs, the line of the forward op."""
    backward: bool
    seen: Seen
    fake_kernel: Source | None
    definition: Source | None
    """Where a custom op, and so its schema, is declared."""
    advice: str
    kernel_writes: tuple[str, ...] = ()
    """If `op` is a Triton kernel, the arguments that it writes although the compiler takes them for read-only."""

    @property
    def site(self) -> str:
        return site_of(self.op, self.source)

    def __str__(self) -> str:
        notes = ["backward"] if self.backward else []
        if self.seen is Seen.DECOMPOSED:
            notes.append("decomposed graph")
        rows = [("lie", str(lie)) for lie in self.lies]
        rows += [("source", f"{place.file}:{place.line}   {place.text}") for place in self.source]
        rows.append(("inputs", self.inputs))
        for label, place in (("defined", self.definition), ("fake", self.fake_kernel)):
            if place:
                rows.append((label, f"{place.file}:{place.line}"))
        rows.append(("fix", self.advice))
        title = f"{self.op} ({', '.join(notes)})" if notes else self.op
        return "\n".join([title, *(f"  {label:<8} {text}" for label, text in rows)])


def site_of(op: str, source: tuple[Source, ...]) -> str:
    """Names an op at a call site, the same way in every process."""
    return " ".join([op, *(f"{place.file}:{place.line}" for place in source)])


class Coverage(Struct, frozen=True):
    checked: int = 0
    """Calls that were compared, or that repeat the op and input metadata of one that was."""
    fake_runs: int = 0
    skipped: dict[Skip, int] = {}

    def __add__(self, other: "Coverage") -> "Coverage":
        reasons = [reason for reason in Skip if reason in self.skipped or reason in other.skipped]
        skipped = {reason: self.skipped.get(reason, 0) + other.skipped.get(reason, 0) for reason in reasons}
        return Coverage(self.checked + other.checked, self.fake_runs + other.fake_runs, skipped)

    def __str__(self) -> str:
        text = f"op calls checked: {self.checked:,} (fake runs: {self.fake_runs:,})"
        skipped = ", ".join(f"{count:,} {reason.value}" for reason, count in self.skipped.items())
        return f"{text}; skipped: {skipped}" if skipped else text


class CrossrefResult:
    """What `torchblame.crossref()` has found so far. It stays readable after the block ends."""

    def __init__(self, by_site: dict[str, Mismatch], coverage: Callable[[], Coverage]) -> None:
        self._by_site = by_site
        self._coverage = coverage

    @property
    def mismatches(self) -> tuple[Mismatch, ...]:
        """One for each op and call site, in the order they were met."""
        return tuple(self._by_site.values())

    @property
    def coverage(self) -> Coverage:
        return self._coverage()

    def __str__(self) -> str:
        mismatches, coverage = self.mismatches, self.coverage
        if mismatches:
            verdict = f"{len(mismatches)} mismatches" if len(mismatches) > 1 else "1 mismatch"
        else:
            verdict = "no mismatch" if coverage.checked else "nothing was checked"
        return "\n\n".join([*map(str, mismatches), f"{verdict}; {coverage}"])


class MismatchWarning(UserWarning):
    """Issued by the `torchblame_crossref` backend."""
