"""Decides how much checking each call needs, and groups the lies by op and call site."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from torchblame.model.checks.mismatch import Aspect, Coverage, Lie, Mismatch, Skip, site_of
from torchblame.model.source import Source
from torchblame.target.compare.copies.checksum import state_of
from torchblame.target.crossref.advice import FOR_TRITON_KERNELS, advice_for
from torchblame.target.crossref.comparison import compare, undeclared_aliases
from torchblame.target.crossref.fakes import operators
from torchblame.target.crossref.fakes.calls import NamedInputs, OpCall
from torchblame.target.crossref.fakes.kernels import called_under_autocast
from torchblame.target.crossref.fakes.operators import Operator
from torchblame.target.crossref.fakes.origins import Origins
from torchblame.target.crossref.fakes.promises import FakeRaised, Outputs, outputs_of, promise_of
from torchblame.target.crossref.fakes.tensors import describe
from torchblame.target.crossref.fakes.writes import ReturnedMemory, read_only_tensors
from torchblame.target.crossref.history import CallRecord, History, is_sampled
from torchblame.target.crossref.selection import Selection

_AGREED = Outputs(None, {})
"""Takes the place of a built-in op's promise once it has been compared, since only the lies are needed again."""
_NO_FAKE = Lie(Aspect.MISSING_FAKE, "output", "nothing (the op has no fake kernel)", "the op runs")


class CrossChecker:
    """Calls `on_mismatch` as soon as an op lies at a new call site.

    If the op later lies there in a further aspect, it is called again with the same `site` and all the lies so far.
    """

    def __init__(self, on_mismatch: Callable[[Mismatch], None], selection: Selection) -> None:
        self.origins = Origins()
        self._on_mismatch = on_mismatch
        self._selection = selection
        self._history = History()
        self._returned: defaultdict[str, ReturnedMemory] = defaultdict(ReturnedMemory)
        self._by_site: dict[str, Mismatch] = {}
        self._without_fake: dict[str, tuple[Operator, Mismatch]] = {}
        self._checked = 0
        self._fake_runs = 0
        self._skipped: Counter[Skip] = Counter()
        self._reporting = threading.RLock()

    @property
    def coverage(self) -> Coverage:
        skipped = {reason: self._skipped[reason] for reason in Skip if reason in self._skipped}
        return Coverage(self._checked, self._fake_runs, skipped)

    def skip(self, reason: Skip) -> None:
        self._skipped[reason] += 1

    def observe(self, call: OpCall, run: Callable[[], Any]) -> Any:
        """Calls `run` exactly once, checks the call, and returns its result."""
        if reason := self._selection.excludes(call.operator) or call.obstacle:
            self.skip(reason)
            return run()
        record = self._history.record_for(tuple(call.family), tuple(call.numbers))
        return (self._observe_custom if call.operator.custom else self._observe_built_in)(call, run, record)

    def admits_launch(self, kernel: str) -> bool:
        """Whether a launch of this Triton kernel is to be checked. One that is not is counted."""
        if reason := self._selection.ignores(kernel):
            self.skip(reason)
        return reason is None

    def launched(
        self, kernel: str, definition: Sequence[Source], tensors: Mapping[str, Any], missed: Sequence[str]
    ) -> None:
        """Takes a checked launch of a Triton kernel, with the arguments whose writes the compiler would miss."""
        self._checked += 1
        if not missed:
            return
        origin = self.origins.current()
        self._publish(
            Mismatch(
                op=kernel,
                custom=True,
                lies=tuple(Lie(Aspect.UNDECLARED_MUTATION, f"argument {x}", "read-only", "written to") for x in missed),
                inputs=str(NamedInputs({name: describe(tensor) for name, tensor in tensors.items()}, 0)),
                source=origin.source,
                backward=origin.backward,
                seen=origin.seen,
                fake_kernel=None,
                definition=next(iter(definition), None),
                advice=FOR_TRITON_KERNELS,
                kernel_writes=tuple(missed),
            )
        )

    def report_missing_fakes(self) -> None:
        """Reports the ops that still have no fake kernel. Call it last: a program may register one after first use."""
        while self._without_fake:
            operator, mismatch = self._without_fake.pop(next(iter(self._without_fake)))
            if not operators.can_be_traced(operator):
                self._publish(mismatch)

    def _observe_built_in(self, call: OpCall, run: Callable[[], Any], record: CallRecord | None) -> Any:
        """Checks a built-in op once for each set of arguments, since its metadata depends on nothing else."""
        if record is None or (record.promise is not None and not record.lies):
            self._count(record)
            return run()
        inputs = call.inputs()
        result = run()
        if record.promise is None:
            self._ask_fake(call.operator, inputs, outputs_of(result, call.named_arguments()), record)
            if not isinstance(record.promise, Skip):
                record.promise = _AGREED
        self._count(record)
        self._report(call.operator, inputs, record.lies)
        return result

    def _observe_custom(self, call: OpCall, run: Callable[[], Any], record: CallRecord | None) -> Any:
        """Checks every call of a custom op against the cached fake result, since its kernel may depend on the data."""
        operator, inputs = call.operator, call.inputs()
        if record:
            record.calls += 1
        read_data = record is not None and is_sampled(record.calls)
        watched = read_only_tensors(call)
        before = {name: state_of(tensor, read_data=read_data) for name, tensor in watched.items()}
        result = run()

        real = outputs_of(result, call.named_arguments())
        lies = [
            Lie(Aspect.UNDECLARED_MUTATION, f"argument {name}", "read-only", "written to")
            for name, tensor in watched.items()
            if state_of(tensor, read_data=read_data) != before[name]
        ]
        aliased = list(undeclared_aliases(operator, real))
        if not aliased and not operator.may_alias:
            aliased = [
                Lie(Aspect.UNDECLARED_ALIAS, path, "new memory", "memory that an earlier call returned")
                for path in self._returned[operator.name].returned_again(result)
            ]
        lies += aliased

        if operators.has_own_fake(operator):
            lies += self._compare_custom(operator, inputs, real, record) if record else ()
            self._count(record)
        elif operators.can_be_traced(operator) and result is None:
            self._checked += 1  # With no outputs, the schema is the whole promise.
        else:
            self.skip(Skip.NO_FAKE)
            if not operators.can_be_traced(operator):
                self._note_missing_fake(operator, inputs)
        self._report(operator, inputs, lies)
        return result

    def _compare_custom(
        self, operator: Operator, inputs: NamedInputs, real: Outputs, record: CallRecord
    ) -> Sequence[Lie]:
        promise = record.promise
        # Only a new fake run may accuse: the old promise could rest on a global setting that has changed since.
        if (
            not isinstance(promise, (Outputs, FakeRaised))
            or tuple(compare(operator, inputs, promise, real)) != record.lies
        ):
            self._ask_fake(operator, inputs, real, record)
        return record.lies

    def _ask_fake(self, operator: Operator, inputs: NamedInputs, real: Outputs, record: CallRecord) -> None:
        promise = promise_of(operator, inputs)
        if not isinstance(promise, Skip):
            self._fake_runs += 1
            record.lies = tuple(compare(operator, inputs, promise, real))
        record.promise = promise

    def _count(self, record: CallRecord | None) -> None:
        if record is None:
            self.skip(Skip.ONLY_NUMBERS_DIFFER)
        elif isinstance(record.promise, Skip):
            self.skip(record.promise)
        else:
            self._checked += 1

    def _note_missing_fake(self, operator: Operator, inputs: NamedInputs) -> None:
        site = site_of(operator.name, self.origins.current().source)
        if site not in self._without_fake:
            self._without_fake[site] = operator, self._mismatch(operator, inputs, [_NO_FAKE])

    def _report(self, operator: Operator, inputs: NamedInputs, lies: Sequence[Lie]) -> None:
        if not lies:
            return
        known = self._by_site.get(site_of(operator.name, self.origins.current().source))
        if known is None or not _aspects(lies) <= _aspects(known.lies):
            self._publish(self._mismatch(operator, inputs, lies))

    def _mismatch(self, operator: Operator, inputs: NamedInputs, lies: Sequence[Lie]) -> Mismatch:
        origin = self.origins.current()
        return Mismatch(
            op=operator.name,
            custom=operator.custom,
            lies=tuple(lies),
            inputs=str(inputs),
            source=origin.source,
            backward=origin.backward,
            seen=origin.seen,
            fake_kernel=operators.fake_kernel_source(operator),
            definition=operators.definition_source(operator),
            advice=advice_for(lies, custom=operator.custom, autocast=called_under_autocast()),
        )

    def _publish(self, mismatch: Mismatch) -> None:
        with self._reporting:
            if known := self._by_site.get(mismatch.site):
                new = [lie for lie in mismatch.lies if (lie.aspect, lie.subject) not in _aspects(known.lies)]
                if not new:
                    return
                advice = known.advice
                if known.custom and not known.kernel_writes:
                    advice += " " + advice_for(new, custom=True, autocast=False)
                writes = tuple(dict.fromkeys([*known.kernel_writes, *mismatch.kernel_writes]))
                mismatch = replace(known, lies=(*known.lies, *new), advice=advice, kernel_writes=writes)
            self._by_site[mismatch.site] = mismatch
            self._on_mismatch(mismatch)


def _aspects(lies: Sequence[Lie]) -> set[tuple[Aspect, str]]:
    return {(lie.aspect, lie.subject) for lie in lies}
