"""Makes one call many times over, to hold the compiler's own random numbers against eager's."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchblame.debug_log import swallowed
from torchblame.model.checks.comparison import Difference, DifferenceKind, Judgement, Value
from torchblame.target.compare.copies.snapshots import is_plain
from torchblame.target.compare.copies.wrappers import is_sparse, parts_of
from torchblame.target.compare.draws.distribution import PILOT_SEED, beyond_rounding, deviations
from torchblame.target.compare.draws.statistics import Place, Sample, Scale, Trial, rms, statistics_of
from torchblame.target.compare.draws.windows import Results, windows_of
from torchblame.target.compare.judging.distance import numbers
from torchblame.target.compare.reference.ambient import RandomState
from torchblame.target.compare.reference.interception import Interceptor, Site
from torchblame.target.compare.state import ComparedCall
from torchblame.target.compare.subject import Flat, Run
from torchblame.target.compare.trials.float64 import Float64
from torchblame.target.compare.trials.recording import Recording

_WORK, _WORK_OF_AN_OP = 1 << 22, 1 << 11
"""How many elements the calls of one trial may read and write, and how many each op counts for besides."""
_FEWEST_CALLS, _MOST_CALLS = 2, 64
_ELEMENTS = 1 << 18
"""How many numbers a trial keeps."""


def compare_draws(
    call: ComparedCall, compiled: Flat, twin: Flat | None, values: list[Value]
) -> list[Difference] | None:
    """Returns the result that is distributed otherwise than in eager, if any. None if no result is random this time.

    A twin that was seen to agree with eager stands in for it, since it rounds as the compiled code does.
    """
    calls, reference = _Calls(call), twin or call.inputs.eager
    survey = _Survey()
    eager = next(calls.in_a_row(call.inputs.eager, PILOT_SEED, 1, survey))
    count = min(max(_WORK // survey.work, _FEWEST_CALLS), _MOST_CALLS)
    windows = windows_of(eager, calls.in_a_row(call.inputs.eager, PILOT_SEED + 1, count), _ELEMENTS // count)
    if not windows:
        return None
    eager = {place: window.cut(eager[place]) for place, window in windows.items()}

    def stacked(function: Flat, seed: int, count: int, mode: Any = None) -> dict[Place, Any]:
        rows = [
            [each.cut(results[place]) for place, each in windows.items()]
            for results in calls.in_a_row(function, seed, count, mode)
        ]
        return {place: torch.stack(column) for place, column in zip(windows, zip(*rows, strict=True), strict=True)}

    scales = {}
    for place, pilot in stacked(reference, PILOT_SEED, max(count, 4)).items():
        error = pilot[0] - eager[place] if twin else call.precision.tolerance * eager[place]
        scales[place] = Scale.of(pilot, rms(error.nan_to_num(0, 0, 0)), call.precision)

    def trial(function: Flat, seed: int, mode: Any = None) -> Trial:
        return {place: Sample(each, scales[place]) for place, each in stacked(function, seed, count, mode).items()}

    names = {place: str(values[place[0]]) for place in windows}
    statistics = list(statistics_of(scales, names, count, call.precision))
    found, judgement = deviations(statistics, partial(trial, compiled), partial(trial, reference)), Judgement.FAULT
    try:
        found = found and beyond_rounding(
            found, partial(trial, call.inputs.eager, mode=_WideDraws(call.ambient.devices))
        )
    except Exception:
        swallowed("drawing in float64")
        if not twin or survey.draws_narrow:
            judgement = Judgement.UNDECIDED
    return [
        call.difference(values[each.statistic.places[0][0]], DifferenceKind.DISTRIBUTION, judgement, detail=str(each))
        for each in found[:1]
    ]


class _Calls:
    """Makes the call again on copies of its inputs."""

    def __init__(self, call: ComparedCall) -> None:
        self._call, self._snapshot = call, call.snapshot.private()

    def in_a_row(self, function: Flat, seed: int, count: int, mode: Any = None) -> Iterator[Results]:
        """Yields the results of calls that each draw on from where the last left the generators."""
        ambient = self._call.ambient
        for number in range(count):
            with ambient.again():
                if not number:
                    ambient.random.seed(seed)
                copies = self._snapshot.copies(wide=isinstance(mode, Float64), lend=True)
                with mode or nullcontext():
                    run = Run.on_copies(function, copies, self._call.ranks())
                ambient = replace(ambient, random=RandomState.of(ambient.devices))
            results = self._numbers(run)
            del run, copies  # They hold the activations.
            yield results

    def _numbers(self, run: Run) -> Results:
        read_only = {len(run.outputs) + index for index in self._call.subject.read_only}
        return {
            (index, path): numbers(part)
            for index, result in enumerate(run.results)
            if index not in read_only
            for path, part in parts_of(result).items()
            if isinstance(part, (int, float))
            or (isinstance(part, torch.Tensor) and (is_plain(part) or is_sparse(part)))
        }


class _Survey(Interceptor):
    """Measures how dear a call is, in a way that does not depend on the clock."""

    work = _WORK_OF_AN_OP
    draws_narrow = False
    """Whether eager draws 16-bit floats, which it does from far fewer values than compiled code."""

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((result, args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self.work += _WORK_OF_AN_OP + (0 if op.is_view else sum(tensor.numel() for tensor in tensors))
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.draws_narrow |= any(each.is_floating_point() and each.element_size() < 4 for each in tensors)
        return result


class _NewDraws(Recording):
    def repeat(self, op: Any, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)


class _WideDraws(Float64):
    """Runs in float64, and draws in float64 too."""

    def __init__(self, devices: frozenset[Any]) -> None:
        super().__init__(_NewDraws(devices))

    def decide(self, site: Site, jump: Any) -> Any:
        return jump.run()
