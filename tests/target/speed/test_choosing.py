import pytest

from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.speed.account import SlowDecision
from torchblame.model.speed.ratios import Ratio
from torchblame.target.speed.switches import best_of


@pytest.mark.parametrize(
    ("intervals", "chosen"),
    [
        ([(1.11, 1.25), (1.15, 1.35)], 0),
        ([(1.11, 1.25), (1.5, 1.7)], 1),
        ([(0.9, 1.6), (1.15, 1.2)], 1),
        ([(0.9, 1.0), (1.0, 1.2)], 1),
    ],
    ids=["no clear winner", "a clear winner", "only one gains for sure", "none gains"],
)
def test_a_less_likely_cause_wins_only_by_a_clear_margin(intervals, chosen):
    trials = [
        SlowDecision(
            Decision(Kind.LOWERING, "id", "op"),
            (),
            "kernel",
            2.0,
            1.0,
            Ratio(value=(low + high) / 2, low=low, high=high),
        )
        for low, high in intervals
    ]
    assert best_of(trials) is trials[chosen]
