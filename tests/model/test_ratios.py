import random

import pytest

from torchblame.model.speed.ratios import ratio_of


@pytest.mark.parametrize("count", [6, 10, 30, 100])
def test_the_interval_holds_the_true_ratio_nineteen_times_in_twenty_whatever_stalls(count):
    draws = random.Random(count)

    def noisy(seconds):
        return seconds * draws.lognormvariate(0, 0.3) * (50 if draws.random() < 0.1 else 1)

    found = [ratio_of((noisy(3.0), noisy(1.0)) for _ in range(count)) for _ in range(1000)]
    assert 935 < sum(each.low <= 3 <= each.high for each in found) < 995


def test_two_pairs_say_nothing():
    assert ratio_of([(2.0, 1.0), (2.0, 1.0)]) is None
