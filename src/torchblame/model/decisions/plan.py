"""What a probe allows the compiler to do."""

import json
from collections.abc import Collection, Iterable
from enum import Enum
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from torchblame.model.decisions.decision import decision_id, kind_of
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.settings import settings_in
from torchblame.model.errors import UsageError
from torchblame.model.formats import refuse_newer

STORED_ENTRIES = decision_id(Kind.CACHE, "stored")


class Rung(str, Enum):
    """How far down the compiler a graph goes. Each rung includes those before it."""

    NONE = "none"
    DYNAMO = "dynamo"
    AOT_AUTOGRAD = "aot_autograd"
    DECOMPOSITION = "decomposition"
    INDUCTOR = "inductor"
    """Plain Inductor in place of the script's own backend."""
    FULL = "full"
    """The backend that the script asked for, with its mode and options."""


class Caches(str, Enum):
    """Where compiled graphs come from. Whatever a probe writes goes under the output folder."""

    USER = "user"
    """The user's entries may be read, as in a plain run."""
    EMPTY = "empty"
    """Graph caches are on, and start empty."""
    OFF = "off"


class Watch(str, Enum):
    """What a probe records besides its decisions. Each slows it down."""

    FORWARD_LINES = "forward_lines"
    """The line that made each autograd node."""
    GRADIENTS = "gradients"
    FAKES = "fakes"
    EAGER = "eager"
    """Compiled calls are compared with eager, and the first that is wrong ends the run."""
    STRICT = "strict"
    """With EAGER: every difference is held against float64, however small."""
    KERNELS = "kernels"
    LAUNCHES = "launches"
    """The GPU is waited for after each kernel, to see which one faults."""
    TRACE = "trace"
    SETTINGS = "settings"
    """Which of torch's settings the compiler reads."""


class FatalCall(Struct, frozen=True):
    """The compiled call in which a kernel faulted on the GPU, after which its tensors could not be read."""

    function: str
    call: int
    in_backward: bool


class Plan(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A decision is on unless it is in `off`, or its kind is in `closed` and it is not in `on`.

    Closing a kind also covers decisions that arise only because others are off. The tuples are sorted, so that
    equal plans are equal values.
    """

    rung: Rung = Rung.FULL
    caches: Caches = Caches.OFF
    off: tuple[str, ...] = ()
    closed: tuple[Kind, ...] = ()
    on: tuple[str, ...] = ()
    watch: tuple[Watch, ...] = ()
    until: tuple[str, int] | None = None
    """A function and the number of a call. The run passes if it goes on for a while after that."""
    jitter: float = 0.0
    """Noise of this size, relative to each tensor's scale, is added to results and gradients. It imitates rounding."""
    capture_before: FatalCall | None = None
    """With EAGER: this call is captured before it is made."""

    @property
    def is_undisturbed(self) -> bool:
        """Whether it runs with no hook on any decision: the first run, and the same with the user's cache cleared."""
        watch = tuple(each for each in self.watch if each not in (Watch.EAGER, Watch.TRACE))
        plain = replace(self, until=None, capture_before=None, watch=watch)
        return plain in (AS_IT_IS, AS_IT_IS.cleared())

    @property
    def is_as_launched(self) -> bool:
        """Whether it stands for the user's own run, and so may take no short cut."""
        return self.caches is Caches.USER or self.is_undisturbed

    def touches(self, kinds: Collection[Kind]) -> bool:
        """Whether any decision of these kinds may be off."""
        return any(kind in kinds for kind in (*self.closed, *map(kind_of, self.off)))

    def cleared(self) -> "Plan":
        return self.using(Caches.EMPTY).without([STORED_ENTRIES])

    def watching(self, what: Watch) -> "Plan":
        return replace(self, watch=tuple(sorted({*self.watch, what})))

    def at(self, rung: Rung) -> "Plan":
        return replace(self, rung=rung)

    def using(self, caches: Caches) -> "Plan":
        return replace(self, caches=caches)

    def without(self, ids: Iterable[str]) -> "Plan":
        """This plan with these decisions off as well."""
        gone = set(ids)
        return replace(self, off=tuple(sorted({*self.off, *gone})), on=tuple(i for i in self.on if i not in gone))

    def only(self, kinds: Collection[Kind], ids: Iterable[str] = ()) -> "Plan":
        """This plan with every decision of these kinds off, except those named."""
        kept = (id for id in self.on if kind_of(id) not in kinds)
        return replace(self, closed=tuple(sorted({*self.closed, *kinds})), on=tuple(sorted({*kept, *ids})))

    def reopened(self, kinds: Collection[Kind]) -> "Plan":
        """This plan with these kinds no longer closed."""
        return replace(self.only(kinds), closed=tuple(kind for kind in self.closed if kind not in kinds))


AS_IT_IS = Plan(caches=Caches.USER)
COMPARED = AS_IT_IS.watching(Watch.EAGER)
TRACED = AS_IT_IS.watching(Watch.TRACE)
UNCOMPILED = Plan(rung=Rung.NONE)

FORMAT = 1


class _PlanFile(Struct, frozen=True):
    plan: Plan


def stored(plan: Plan) -> bytes:
    return msgspec.json.format(msgspec.json.encode({"format": FORMAT, "plan": plan})) + b"\n"


def load(path: Path) -> Plan:
    """Reads a plan file, which a person may have edited."""
    try:
        content = path.read_bytes()
        refuse_newer(text := content.decode(json.detect_encoding(content)), FORMAT, path)
        plan = msgspec.json.decode(text, type=_PlanFile).plan
    except OSError as error:
        raise UsageError(f"cannot read the plan {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not a plan: {error}.") from error
    check_ids([*plan.off, *plan.on])
    return plan


def check_ids(ids: Iterable[str]) -> None:
    for id in ids:
        try:
            kind_of(id)
        except ValueError:
            raise UsageError(f"{id!r} is not the id of a decision. `torchblame decisions SCRIPT` lists them.") from None
        settings_in((id,))
