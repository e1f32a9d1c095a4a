"""Each fake bug is a boolean formula over the decisions that are on."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchblame.driver.search.answer import Answer
from torchblame.driver.search.boundary import first_true
from torchblame.driver.search.minimise import LARGEST_SET, isolate, shortest_run, smallest_cure
from torchblame.driver.search.repeats import DOUBT, passes_needed

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
widths = st.sampled_from([1, 2, 3, 8])


class Oracle:
    def __init__(self, answer):
        self.answer, self.seen, self.rounds = answer, {}, 0

    def __call__(self, sets):
        self.rounds += any(ids not in self.seen for ids in sets)
        return [self.seen.setdefault(ids, self.answer(ids)) for ids in sets]


def fails_with(*terms):
    """Fails when all the decisions of any one term are on."""
    return Oracle(lambda on: Answer.FAILS if any(set(term) <= on for term in terms) else Answer.PASSES)


@st.composite
def formulas(draw):
    count = draw(st.integers(1, 200))
    term = st.frozensets(st.integers(0, count - 1), min_size=1, max_size=4)
    return range(count), draw(st.lists(term, min_size=1, max_size=3))


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("culprit", [0, 9_999, *random.Random(0).sample(range(10_000), 20)])
def test_one_culprit_among_ten_thousand_takes_at_most_twenty_probes(culprit, width):
    oracle = fails_with([culprit])
    assert isolate(range(10_000), oracle, width=width).needed == (culprit,)
    assert len(oracle.seen) <= 20


def test_more_workers_mean_fewer_rounds():
    rounds = []
    for width in (1, 2, 8, 64):
        oracle = fails_with([6_789])
        isolate(range(10_000), oracle, width=width)
        rounds.append(oracle.rounds)
    assert rounds == sorted(set(rounds), reverse=True)
    assert rounds[-1] <= 5


@seeded
@given(formulas(), widths, st.frozensets(st.integers(0, 199), max_size=5))
def test_finds_a_minimal_term_whatever_the_hint(formula, width, hint):
    items, terms = formula
    found = isolate(items, fails_with(*terms), width=width, likely=hint)
    assert frozenset(found.needed) in terms
    assert not any(term < frozenset(found.needed) for term in terms)
    assert found.supporting == ()


@seeded
@given(formulas())
def test_probes_grow_with_the_answer_and_the_logarithm_of_the_suspects(formula):
    items, terms = formula
    oracle = fails_with(*terms)
    found = isolate(items, oracle)
    assert len(oracle.seen) <= len(found.needed) * (math.ceil(math.log2(len(items))) + 3)


def test_a_right_hint_takes_two_probes():
    oracle = fails_with([4_321])
    assert isolate(range(10_000), oracle, likely={4_321}).needed == (4_321,)
    assert len(oracle.seen) == 2


@seeded
@given(st.integers(1, 40), st.integers(0, 2**32), widths)
def test_even_random_answers_never_give_an_unproven_result(count, seed, width):
    chance = random.Random(seed)
    oracle = Oracle(lambda on: chance.choice(list(Answer)))
    found = isolate(range(count), oracle, width=width)
    if found is not None:
        whole = frozenset([*found.needed, *found.supporting])
        assert oracle.seen[whole] is Answer.FAILS
        assert all(oracle.seen[whole - {item}] is Answer.PASSES for item in found.needed)


def test_a_decision_that_the_program_cannot_run_without_is_not_blamed():
    oracle = Oracle(lambda on: Answer.OTHER if 70 not in on else Answer.FAILS if 20 in on else Answer.PASSES)
    found = isolate(range(100), oracle)
    assert (found.needed, found.supporting) == ((20,), (70,))


@pytest.mark.parametrize("answer", list(Answer))
def test_an_answer_that_never_changes_blames_nothing(answer):
    assert isolate(range(50), Oracle(lambda on: answer)) is None


def test_gives_up_on_a_set_too_large_to_explain_anything():
    assert isolate(range(100), fails_with(range(LARGEST_SET + 1))) is None


@seeded
@given(formulas(), widths)
def test_a_cure_is_minimal(formula, width):
    items, terms = formula
    cures = Oracle(lambda off: Answer.PASSES if any(term <= off for term in terms) else Answer.FAILS)
    found = frozenset(smallest_cure(items, cures, width=width))
    assert found in terms
    assert not any(term < found for term in terms)


def test_settings_that_do_not_cure_cost_one_probe():
    oracle = Oracle(lambda off: Answer.FAILS)
    assert smallest_cure(range(50), oracle) is None
    assert len(oracle.seen) == 1


@pytest.mark.parametrize(("breaks", "cures"), [(3, 40), (40, 3), (20, 21)])
def test_a_switch_that_breaks_the_program_does_not_hide_the_cure(breaks, cures):
    oracle = Oracle(lambda off: Answer.OTHER if breaks in off else Answer.PASSES if cures in off else Answer.FAILS)
    assert smallest_cure(range(50), oracle) == (cures,)


def test_a_switch_that_only_mends_what_another_breaks_is_no_part_of_the_cure():
    def answer(off):
        return Answer.OTHER if 0 in off and 2 not in off else Answer.PASSES if 1 in off else Answer.FAILS

    assert smallest_cure(range(5), Oracle(answer)) == (1,)


@seeded
@given(st.integers(0, 499), st.integers(1, 30), widths)
def test_finds_the_run_between_two_ops(start, length, width):
    run = tuple(range(start, start + length))
    assert shortest_run(range(530), fails_with(run), width=width) == run


@seeded
@given(st.integers(1, 1000), widths, st.lists(st.integers(-5, 1005), max_size=4))
def test_the_boundary_does_not_depend_on_guesses_or_width(boundary, width, guesses):
    assert first_true(lambda ns: [n >= boundary for n in ns], 0, 1000, width=width, guesses=guesses) == boundary


@pytest.mark.parametrize(("failures", "runs"), [(1, 1), (6, 10), (10, 100), (50, 50)])
def test_enough_passes_make_luck_unlikely(failures, runs):
    assert (1 - failures / runs) ** passes_needed(failures, runs) <= 2 * DOUBT


def test_a_rarer_failure_needs_more_passes():
    assert passes_needed(20, 20) < passes_needed(12, 20) < passes_needed(2, 20)


@seeded
@given(formulas(), st.integers(0, 250))
def test_a_favourite_changes_only_the_number_of_questions(formula, favourite):
    items, terms = formula
    assert frozenset(isolate(items, fails_with(*terms), favourite=favourite).needed) in terms


def test_a_guilty_favourite_takes_two_questions():
    oracle = fails_with([7])
    assert (isolate(range(1000), oracle, favourite=7).needed, len(oracle.seen)) == ((7,), 2)
