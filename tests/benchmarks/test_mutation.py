"""The mutation benchmark's generator, oracle and targets."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.mutation import oracle, programs, summary
from benchmarks.mutation.changes import KINDS, Call, changed, changes_of
from benchmarks.mutation.drawing import draw
from benchmarks.mutation.faults import SITES, Fault
from benchmarks.mutation.trials import Trial

aten = torch.ops.aten
X, Y = torch.arange(1.0, 17.0).view(4, 4), torch.arange(16.0, 0.0, -1.0).view(4, 4) / 2 + 2.5
CALLS = [
    Call(op, args, {}, op(*args))
    for op, args in [
        (aten.sub.Tensor, (X, Y)),
        (aten.add.Tensor, (X, 1e-5)),
        (aten.le.Scalar, (X, 14)),
        (aten.cumsum.default, (X, 1)),
        (aten.log.default, (X,)),
    ]
]
POSSIBLE = [
    Fault(site, str(call.op), str(call.op), call.signature, change)
    for site in SITES
    for call in CALLS
    for change in changes_of(call)
]


def test_a_seed_decides_the_faults():
    drawn = draw(POSSIBLE, "0", 20)
    assert len(set(drawn)) == 20
    assert draw(POSSIBLE[::-1], "0", 20) == drawn
    assert draw(POSSIBLE, "0", 5) == drawn[:5]
    assert draw(POSSIBLE, "0/other", 20) != drawn


def test_every_kind_is_drawn_at_every_site():
    drawn = draw(POSSIBLE, "0", 120)
    assert {(fault.site, fault.change.kind) for fault in drawn} == {(site, kind) for site in SITES for kind in KINDS}
    assert {bool(fault.signature) for fault in drawn} == {True, False}


@pytest.mark.parametrize("call", CALLS, ids=lambda call: str(call.op))
def test_changes_alter_values_and_keep_shape_and_dtype(call):
    def emit(op, *args, **kwargs):
        return op(*args, **kwargs)

    results = [changed(change, call, emit, call.args, {}) for change in changes_of(call)]
    assert {(result.shape, result.dtype) for result in results} == {(call.result.shape, call.result.dtype)}
    assert sum(not torch.equal(result, call.result) for result in results) >= 0.75 * len(results) > 0


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_every_program_runs_wholly_in_float64(name):
    results = programs.run(name, "bfloat16", in_float64=True).values()
    assert {x.dtype for x in results if x.is_floating_point()} == {torch.float64}
    assert all(x.isfinite().all() for x in results)


@pytest.mark.parametrize(
    ("eager", "unmodified", "mutant", "size"),
    [
        (1.0, 1.0, 1 + 2**-20, 16),  # Where eager is exact, its error counts as one rounding.
        (1 + 2**-22, 1.0, 1 + 2**-20, 4),
        (1.0, 2.0, 2.0, 0),
        (1.0, 1.0, math.nan, math.inf),
        (3, 3, 4, math.inf),
        (3, 3, 3, 0),
    ],
)
def test_the_oracle_measures_in_units_of_eagers_error(eager, unmodified, mutant, size):
    exact, eager, unmodified, mutant = ({"y": torch.tensor([x])} for x in (round(eager), eager, unmodified, mutant))
    assert oracle.sizes(mutant, oracle.References(exact, eager, unmodified)) == {"y": size}


@pytest.mark.parametrize(
    ("missed", "wrong", "unmodified", "is_met"),
    [(3, 12, "healthy", True), (4, 0, "healthy", False), (3, 13, "healthy", False), (0, 0, "fault", False)],
)
def test_the_targets(missed, wrong, unmodified, is_met):
    def mutant(number):
        answer = {"verdict": "fault" if number >= missed else "inconclusive", "is_right": number >= missed + wrong}
        return Trial(str(number), str(number % 20), "float32", fault="some", changed=("output 0",), **answer)

    trials = [*map(mutant, range(300)), Trial("plain", "0", "float32", verdict=unmodified)]
    assert all(met for _, met in summary.targets(trials, search=True)) is is_met


@pytest.mark.slow
def test_a_mutant_is_drawn_from_a_real_compile_and_diagnosed(tmp_path):
    command = [sys.executable, "-m", "benchmarks.mutation", "--out", tmp_path, "--only", "mlp-float32-2"]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "mlp-float32-2: fault " in ran.stdout
