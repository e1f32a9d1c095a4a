"""How a compiled call differed from an eager run of the same code, and how many calls were compared."""

from collections import Counter
from enum import Enum

from msgspec import Struct, structs


class Checking(Struct, frozen=True):
    """Which calls to compare, and how closely. Calls are counted from 1, for each compiled function apart."""

    first: int | None = None
    """No call after this one is compared."""
    every: int = 1
    """Calls 1, 1 + every, 1 + 2 * every and so on are compared."""
    rtol: float | None = None
    """A difference up to this, relative to the tensor's scale, is no fault. By default only rounding is none."""
    atol: float | None = None
    """A difference of at most this in every element is no fault either."""
    strict: bool = False
    """Whether every difference is judged, whatever the tolerances and however usual it is."""
    whole_callable: bool = False
    """Whether to compare the user's own function or module as well as the graphs traced from it."""

    def __post_init__(self) -> None:
        if self.every < 1 or (self.first is not None and self.first < 1):
            raise ValueError("`first` and `every` count calls, so they must be at least 1")
        if not all(limit is None or limit >= 0 for limit in (self.rtol, self.atol)):
            raise ValueError("`rtol` and `atol` must be zero or more")

    @property
    def flags(self) -> tuple[str, ...]:
        """The options on the command line without which a fault might not show."""
        words: list[str] = []
        for flag, limit in (("--rtol", self.rtol), ("--atol", self.atol)):
            if limit is not None:
                words += [flag, f"{limit:g}"]
        return (*words, "--whole-callable") if self.whole_callable else tuple(words)

    def selects(self, call: int) -> bool:
        return (self.first is None or call <= self.first) and (call - 1) % self.every == 0


class ValueRole(Enum):
    OUTPUT = "output"
    INPUT = "mutated input"
    GRADIENT = "gradient of"
    STATE = "the Python value"


class Value(Struct, frozen=True):
    role: ValueRole
    name: str
    """The position of an output, or the name of an input."""

    def __str__(self) -> str:
        return f"{self.role.value} {self.name}"


class DifferenceKind(Enum):
    """How a value differs from eager's. Each text reads well after the name of a Value."""

    VALUES = "has other values than in eager"
    NON_FINITE = "has NaN or infinity in other places than in eager"
    TYPE = "is another kind of object than in eager"
    SHAPE = "has another shape than in eager"
    DTYPE = "has another dtype than in eager"
    DEVICE = "is on another device than in eager"
    REQUIRES_GRAD = "has another requires_grad than in eager"
    ALIASING = "shares memory otherwise than in eager"
    DISTRIBUTION = "is distributed otherwise than in eager"
    SLOPE = "or of another input does not fit the random numbers that the forward pass drew"
    MISSING_GRADIENT = "is missing"


class Judgement(Enum):
    FAULT = "fault"
    ROUNDING = "rounding"
    UNDECIDED = "undecided"
    """There was no float64 reference, or it could not settle the matter."""


class Difference(Struct, frozen=True):
    """One value that differs from eager's. Figures are relative to its scale; for integers, the share that differ."""

    function: str
    call: int
    value: Value
    aspect: DifferenceKind
    judgement: Judgement
    distance: float | None = None
    """The difference between compiled and eager."""
    compiled_error: float | None = None
    """The error of the compiled result against a float64 run."""
    eager_error: float | None = None
    detail: str = ""
    is_against_original: bool = False
    """Whether eager was the user's own function, and not the graph that Dynamo made of it."""

    @property
    def symptom(self) -> str:
        """A name for the failure that is stable across plans, unlike which value goes wrong first, and how."""
        return "wrong gradient" if self.value.role is ValueRole.GRADIENT else "wrong result"

    def __str__(self) -> str:
        notes = [self.detail] if self.detail else []
        if self.compiled_error is not None and self.eager_error is not None:
            notes.append(f"error against float64: compiled {self.compiled_error:.1e}, eager {self.eager_error:.1e}")
        elif self.distance is not None:
            notes.append(f"relative difference {self.distance:.1e}")
        ending = {Judgement.ROUNDING: ", which is rounding", Judgement.UNDECIDED: ", which may or may not be a fault"}
        sentence = f"in call {self.call} of {self.function}, {self.value} {self.aspect.value}"
        return sentence + ending.get(self.judgement, "") + (f" ({'; '.join(notes)})" if notes else "")


class NotCompared(Enum):
    """Why a call, or its backward pass, was not compared. The value reads well after a count."""

    NOT_SELECTED = "not selected"
    AFTER_FAULT = "after the first fault"
    COLLECTIVE = "that may communicate with other processes"
    SIDE_EFFECT = "with effects outside their arguments"
    UNCOPYABLE = "with an input that cannot be copied"
    RANDOM = "whose random numbers eager cannot repeat"
    FAILED = "where the eager run or the comparison raised an error"
    SHARED_HISTORY = "whose gradients pass between views of one tensor"
    COMPILED_AUTOGRAD = "under compiled autograd"
    BACKLOG = "that waited behind too many later calls"
    CHANGED = "whose inputs were changed or freed before they could be compared"
    UNREADABLE = "with a result whose numbers cannot be read"
    NO_SLOPE = "that finite differences cannot check"
    CAPTURING = "during the capture of a CUDA graph, whose replays cannot be checked either"
    UNREHEARSABLE = "whose original module could not be run on copies"
    ORIGINAL_CHANGED = "made after the original module or the weights had changed"
    OTHER_AUTOCAST = "made under another autocast than the export was"
    HIDDEN_STATE = "that depend on state inside the package"
    EXPORTED = "of an exported program"


BY_CHOICE = frozenset({NotCompared.NOT_SELECTED, NotCompared.AFTER_FAULT})


class Check(Enum):
    """One of the things that are checked in a call."""

    RESULTS = "results"
    EVERY_RESULT = "every result"
    """That none of the results or gradients was passed over for its type."""
    GRADIENTS = "gradients"
    DRAWS = "draws"
    """The compiler's own random numbers. This and the next are checked once for a graph."""
    SLOPES = "slopes"
    """The gradients under those numbers."""
    REPLAYS = "replays"
    """That its CUDA graph gives what its kernels give. Only a graph that draws random numbers needs this apart."""
    EXPORT = "export"
    """That an exported program gives what its original module gives."""


_FURTHER = (Check.DRAWS, Check.SLOPES, Check.REPLAYS)
"""The checks that make up for comparing a twin in place of the program's own call."""


_SUBJECTS = {
    Check.RESULTS: "the results of {}",
    Check.EVERY_RESULT: "some results of {}",
    Check.GRADIENTS: "the gradients of {}",
    Check.DRAWS: "the compiler's own random numbers in {}",
    Check.SLOPES: "the gradients of {} under the compiler's own random numbers",
    Check.REPLAYS: "the CUDA graphs of {}",
    Check.EXPORT: "the effects of exporting {}",
}


class Omission(Struct, frozen=True):
    """The calls of one function in which one check was not made, for one reason other than the user's choice."""

    function: str
    check: Check
    reason: NotCompared
    calls: int = 1
    first: int = 1
    last: int = 1
    """The numbers of the first and the last of those calls."""
    made: int = 0
    """In how many other calls of the function the check was made."""
    has_other_results: bool = False
    """Whether the function's results were compared with those of its graph, as a package's are."""

    @property
    def key(self) -> tuple[str, Check, NotCompared]:
        return self.function, self.check, self.reason

    @property
    def forbids_healthy(self) -> bool:
        """Whether a check broke down, or some result or gradient of the function was never compared at all."""
        is_further = self.check in _FURTHER or (self.check is Check.EXPORT and self.has_other_results)
        return self.reason is NotCompared.FAILED or not (self.made or is_further)

    def __add__(self, other: "Omission") -> "Omission":
        first, last = min(self.first, other.first), max(self.last, other.last)
        return structs.replace(
            self, calls=self.calls + other.calls, first=first, last=last, made=self.made + other.made
        )

    def could_hide(self, fault: Difference) -> bool:
        """Whether this is a check that would have to be made for the fault to show."""
        if self.function != fault.function or self.check is Check.EVERY_RESULT:
            return False
        if self.check in (Check.DRAWS, Check.SLOPES):
            return fault.aspect is (DifferenceKind.DISTRIBUTION if self.check is Check.DRAWS else DifferenceKind.SLOPE)
        if self.reason is NotCompared.RANDOM and fault.aspect is DifferenceKind.DISTRIBUTION:
            return False  # A distribution is checked whether or not eager can repeat the numbers.
        is_needed = self.check in (Check.RESULTS, Check.REPLAYS, Check.EXPORT) or fault.value.role is ValueRole.GRADIENT
        return is_needed and self.first <= fault.call <= self.last

    def __str__(self) -> str:
        what = _SUBJECTS[self.check].format(self.function)
        calls = f"{self.calls:,} {'call' if self.calls == 1 else 'calls'} {self.reason.value}"
        return f"{what} were not checked in {calls}" if self.made else f"{what} were never checked ({calls})"


class OriginalCalls(Struct, frozen=True):
    """The calls of one compiled function that were compared with its original Python, which checks Dynamo."""

    function: str
    calls: int = 0
    compared: tuple[int, ...] = ()
    """Their numbers."""
    with_gradients: tuple[int, ...] = ()
    hindered: int = 0
    """How many others were to be compared, and could not be."""
    reason: str = ""
    """Why the first of those could not. It reads well after "it"."""
    skips_gradients: bool = False
    """Whether the results of a compared call took gradients, and those were not to be compared."""

    def has_judged(self, fault: Difference) -> bool:
        numbers = self.with_gradients if fault.value.role is ValueRole.GRADIENT else self.compared
        return self.function == fault.function and fault.call in numbers


class Tally(Struct, frozen=True):
    compared: int = 0
    """Calls whose outputs and inputs were compared."""
    skipped: tuple[tuple[NotCompared, int], ...] = ()
    backward_compared: int = 0
    """Of those calls, the ones whose gradients were compared too."""
    backward_skipped: tuple[tuple[NotCompared, int], ...] = ()
    undecided: int = 0
    """Differences that were judged neither way."""
    first_undecided: Difference | None = None
    worst_rounding: Difference | None = None
    """The largest difference that was rounding, to within a factor of two. None if all agreed bit for bit."""
    fault: Difference | None = None
    hindered: tuple[str, ...] = ()
    """The functions with a call whose results could not be compared."""
    unsupported: tuple[str, ...] = ()
    """The types of the inputs and results that could not be copied or compared."""
    omissions: tuple[Omission, ...] = ()
    error: str = ""
    """The first error that a comparison raised."""
    originals: tuple[OriginalCalls, ...] = ()
    """One for each function in each process."""
    usual_rounding: float = 0.0
    """The largest such difference of a size that is usual for its dtype. A value that is all noise has a larger one."""

    def __add__(self, other: "Tally") -> "Tally":
        roundings = filter(None, (self.worst_rounding, other.worst_rounding))
        return Tally(
            self.compared + other.compared,
            _summed(self.skipped, other.skipped),
            self.backward_compared + other.backward_compared,
            _summed(self.backward_skipped, other.backward_skipped),
            self.undecided + other.undecided,
            self.first_undecided or other.first_undecided,
            max(roundings, key=lambda difference: difference.distance or 0.0, default=None),
            self.fault or other.fault,
            tuple(dict.fromkeys([*self.hindered, *other.hindered])),
            tuple(dict.fromkeys([*self.unsupported, *other.unsupported])),
            _merged([*self.omissions, *other.omissions]),
            self.error or other.error,
            (*self.originals, *other.originals),
            max(self.usual_rounding, other.usual_rounding),
        )

    @property
    def obstacles(self) -> set[NotCompared]:
        """Why calls that the user wanted compared were not."""
        reasons = {reason for reason, _ in (*self.skipped, *self.backward_skipped)}
        return (reasons | {omission.reason for omission in self.omissions}) - BY_CHOICE

    def doubts_over(self, failing: "Tally") -> bool:
        """Whether this run may have missed the fault that the `failing` run showed."""
        if (fault := failing.fault) is None:
            return False
        if fault.is_against_original:
            return not any(each.has_judged(fault) for each in self.originals)
        never_reached = self.compared + sum(count for _, count in self.skipped) < fault.call
        if never_reached or any(omission.could_hide(fault) for omission in self.omissions):
            return True
        judged = self.backward_compared if fault.value.role is ValueRole.GRADIENT else self.compared
        # A plan may split the function, so that the wrong op lies in one of another name.
        obstacles = self.obstacles - ({NotCompared.RANDOM} if fault.aspect is DifferenceKind.DISTRIBUTION else set())
        doubt = self.first_undecided
        at_same_place = doubt is not None and (doubt.function, doubt.call) == (fault.function, fault.call)
        return (not judged and bool(obstacles)) or (at_same_place and not failing.undecided)

    def __str__(self) -> str:
        text = f"compiled calls compared with eager: {self.compared:,}"
        text += f", with their gradients: {self.backward_compared:,}"
        for what, counts in (("not compared", self.skipped), ("gradients not compared", self.backward_skipped)):
            if counts:
                text += f"; {what}: " + ", ".join(f"{count:,} {reason.value}" for reason, count in counts)
        text += "".join(f"; {each}" for each in self.omissions if each.check in _FURTHER)
        return text + (f"; cannot be compared: {', '.join(self.unsupported)}" if self.unsupported else "")


def _merged(omissions: list[Omission]) -> tuple[Omission, ...]:
    found: dict[tuple[str, Check, NotCompared], Omission] = {}
    for each in omissions:
        found[each.key] = found[each.key] + each if each.key in found else each
    return tuple(found.values())


def _summed(*counts: tuple[tuple[NotCompared, int], ...]) -> tuple[tuple[NotCompared, int], ...]:
    return tuple(sum((Counter(dict(each)) for each in counts), Counter[NotCompared]()).most_common())
