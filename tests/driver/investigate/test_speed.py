"""From an account of a job's time, which is made up here, to the verdict."""

import pytest

from torchblame.driver.investigate.speed import trial, verdicts
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.diagnosis import Verdict
from torchblame.model.source import Source
from torchblame.model.speed.account import (
    Account,
    Break,
    Bypass,
    Compile,
    FailedGuard,
    Function,
    GraphTimes,
    Phase,
    Repetition,
    Result,
    Runs,
    SlowDecision,
)
from torchblame.model.speed.diagnosis import Basis
from torchblame.model.speed.ratios import Ratio


def at(line):
    return (Source("job.py", line),)


def graph(seconds=10.0, speeds=(3.0,) * 10, **more):
    return GraphTimes(
        "g", "step", "inductor", 100, Runs(1000, seconds, [(each, 1.0) for each in speeds]), Runs(), **more
    )


def compiled(seconds=5.0, graphs=None, **more):
    return Compile("step", at(1), Result.COMPILED, {Phase.INDUCTOR: seconds}, graphs=graphs or [graph()], **more)


def job(*compiles, between=0.0, rest=0.0, **more):
    function = Function("step", at(1), 0, 1000, True, between, compiles=list(compiles), **more)
    account = Account(functions=[function], is_whole=True)
    account.seconds = account.compile_seconds + sum(each.seconds for each in function.graphs) + between + rest
    return account


def answer(account):
    return verdicts.concluded(account, verdicts.leads_in(account))


def recompiled(value, seconds=5.0):
    guard = FailedGuard("n", "n == 0", (str(value),), at(7), "L['n']")
    return compiled(seconds, [graph(0.0, ())], guard=guard)


def given_up(samples, hints=()):
    found = Break("Tensor.item()", at(9), 9, hints=hints)
    return Compile(
        "step", at(1), Result.SKIPPED, breaks=[found], error="graph break in loop", eager_samples={0: samples}
    )


def test_the_first_line_says_when_compiling_is_earned_back():
    found = answer(job(compiled(41.0)))
    assert (found.verdict, found.payoff.break_even) == (Verdict.HEALTHY, 2050)
    assert "3.0 (3.0 to 3.0) times as fast" in found.summary
    assert "took 41 s and is earned back after 2,050 calls" in found.summary


@pytest.mark.parametrize(("speed", "seconds", "why"), [(3.0, 500.0, "too short"), (1.0, 20.0, "no faster")])
def test_a_compile_that_cannot_pay_is_the_culprit_if_nothing_else_is(speed, seconds, why):
    (cost,) = answer(job(compiled(seconds, [graph(speeds=[speed] * 10)]))).culprits
    assert cost.kind == "compile_time"
    assert why in cost.details[0]


def test_a_job_that_the_budget_ended_is_not_called_too_short():
    account = job(compiled(500.0))
    account.was_ended = True
    assert answer(account).verdict is Verdict.HEALTHY


def test_a_machine_too_noisy_to_tell_gives_no_verdict():
    found = answer(job(compiled(0.5, [graph(speeds=[0.3, 0.5, 0.6, 1.0, 1.1, 2.0, 2.5, 4.0])])))
    assert (found.verdict, found.culprits) == (Verdict.INCONCLUSIVE, ())


def test_a_job_that_could_not_be_timed_in_eager_is_not_healthy():
    found = answer(job(compiled(graphs=[graph(speeds=(), unmeasured="it communicates with other ranks")])))
    assert found.verdict is Verdict.INCONCLUSIVE
    assert "communicates with other ranks" in found.notes[0]


def test_a_gain_within_the_noise_is_no_finding():
    decision = Decision(Kind.LOWERING, "lowering:a", "aten.pad", ("aten.pad",), at(4))
    doubt = SlowDecision(decision, ("lowering:a",), "kernel", 2e-3, 1e-3, Ratio(1.6, 0.9, 2.4))
    assert answer(job(compiled(graphs=[graph(doubts=[doubt])]))).verdict is Verdict.INCONCLUSIVE
    (cost,) = answer(job(compiled(graphs=[graph(slow=[doubt])]))).culprits
    assert (cost.kind, cost.seconds) == ("lowering", pytest.approx(3.75))


def test_one_recompile_is_minor_and_many_are_grouped_by_their_variable():
    once = answer(job(compiled(), recompiled(1)))
    assert (once.verdict, [cost.kind for cost in once.minor]) == (Verdict.HEALTHY, ["recompile"])
    (cost,) = answer(job(compiled(), *map(recompiled, (1, 2, 3)))).culprits
    assert (cost.seconds, cost.source[0].line, cost.details[1]) == (15.0, 7, "n was 1, 2, 3")


@pytest.mark.parametrize(
    ("recompiles", "costs"), [(1, [("compile_time", 54)]), (3, [("recompile", 90), ("compile_time", 27)])]
)
def test_repeated_blocks_are_charged_with_a_recompile_unless_those_are_many(recompiles, costs):
    layers = graph(1.0, repetitions=[Repetition(10, 100, at(5), "Layer")])
    found = answer(job(compiled(30.0, [layers]), *(recompiled(n, 30.0) for n in range(recompiles))))
    assert [(cost.kind, round(cost.seconds)) for cost in found.culprits] == costs


def test_a_recompile_of_a_decorators_wrapper_is_named_as_its_graph_is():
    compiles = [compiled(), recompiled(1)]
    for each in compiles:
        each.name = "wrapper"
    assert answer(job(*compiles)).minor[0].name == "n changes, so step is compiled again"


def test_costs_are_ranked_by_seconds_and_not_by_count():
    cheap = [compiled(0.1, [graph(0.1)], breaks=[Break("print", at(n), n)], is_resumed=n > 3) for n in (3, 4, 5)]
    found = answer(job(*cheap, given_up(90), *map(recompiled, (1, 2, 3)), between=40.0, samples=100))
    assert [(cost.kind, round(cost.seconds)) for cost in found.culprits] == [("graph_break", 36), ("recompile", 15)]
    assert len(found.minor) == 3


def test_a_break_at_a_slow_call_of_the_programs_own_is_not_charged_with_that_call():
    found = answer(job(compiled(breaks=[Break("time.sleep", at(3), 3)]), between=100.0, samples=1000))
    assert not found.culprits
    assert found.minor[0].seconds == pytest.approx(0.1)


@pytest.mark.parametrize(("running", "is_slow"), [(1.0, True), (100.0, False)])
def test_an_unrolled_loop_matters_only_if_the_job_does_not_earn_it_back(running, is_slow):
    unrolled = graph(running, repetitions=[Repetition(10, 100, at(5))])
    found = answer(job(compiled(30.0, [unrolled])))
    assert [cost.seconds for cost in (found.culprits if is_slow else found.minor)] == [pytest.approx(27)]


def test_a_script_may_call_the_original_beside_the_compiled_function():
    assert not answer(job(compiled(), rest=30.0, bypasses={"": Bypass("", at(8), 30.0)})).culprits
    (cost,) = answer(job(compiled(), rest=30.0, bypasses={"generate": Bypass("generate", at(8), 30.0)})).culprits
    assert (cost.kind, cost.source[0].line) == ("not_compiled", 8)


@pytest.mark.parametrize(("step", "seconds"), [(0.01, 30.0), (0.04, 0.0)])
def test_a_trial_turns_the_most_that_a_break_can_cost_into_what_it_does(step, seconds):
    hints = ("Set `torch._dynamo.config.capture_scalar_outputs = True`.",)
    other = compiled(graphs=[graph(0.0)])
    before = job(other, given_up(100, hints), between=40.0, samples=100, steps=dict.fromkeys(range(20), 0.04))
    after = job(compiled(), steps=dict.fromkeys(range(20), step))
    tried = trial.judged(verdicts.leads_in(before), before, after)
    (lead,) = tried.leads
    assert (lead.cost.seconds, lead.cost.basis) == (pytest.approx(seconds), Basis.MEASURED)
    assert lead.matters is lead.cost.is_cured is bool(tried.gain) is bool(seconds)


def test_a_break_that_kept_everything_from_being_compiled_outlasts_a_trial_with_no_gain():
    hints, steps = ("Set `torch._dynamo.config.capture_scalar_outputs = True`.",), dict.fromkeys(range(20), 0.04)
    before = job(given_up(100, hints), between=40.0, samples=100, steps=steps)
    (lead,) = trial.judged(verdicts.leads_in(before), before, job(compiled(), steps=steps)).leads
    assert (lead.matters, lead.cost.basis, lead.cost.is_cured) == (True, Basis.AT_MOST, False)
    assert lead.cost.tried.startswith("it does not help")


def test_a_switch_that_leaves_the_recompiles_is_no_cure():
    account = job(compiled(), *map(recompiled, (1, 2, 3)))
    tried = trial.judged(verdicts.leads_in(account), account, account)
    assert (tried.gain, tried.leads[0].cost.is_cured) == ("", False)


@pytest.mark.parametrize(("is_whole", "verdict"), [(True, Verdict.SLOW), (False, Verdict.INCONCLUSIVE)])
def test_only_a_whole_account_shows_that_a_function_is_never_called(is_whole, verdict):
    assert answer(Account(seconds=9.0, functions=[Function("step", at(1))], is_whole=is_whole)).verdict is verdict


def test_a_compile_that_outlasts_the_budget_is_the_culprit():
    endless = Compile("step", at(1), phases={Phase.TRACING: 600.0})
    account = Account(seconds=601.0, functions=[Function("step", at(1), calls=1, compiles=[endless])], was_ended=True)
    found = answer(account)
    assert [(cost.kind, cost.seconds) for cost in (*found.culprits, *found.minor)] == [("compile_time", 600.0)]


def test_a_model_of_small_ops_is_not_told_to_run_eagerly():
    small = graph()
    small.forward.pairs = [(1e-3, 1e-3)] * 10
    assert answer(job(compiled(20.0, [small]))).verdict is Verdict.INCONCLUSIVE


def test_a_frame_that_was_given_up_in_one_call_is_charged_with_the_calls_of_another():
    account = job(given_up(0))
    account.functions.append(Function("step", at(2), 1, 1000, seconds=40.0, samples=100))
    account.compiles[0].eager_samples, account.seconds = {1: 50}, 40.0
    assert [(cost.kind, cost.seconds) for cost in answer(account).culprits] == [("graph_break", 20.0)]


def test_fewer_compiles_are_no_cure_if_the_steps_lose_more():
    before = job(compiled(), *map(recompiled, (1, 2, 3)), rest=90.0, steps=dict.fromkeys(range(20), 0.1))
    gains = [
        trial.judged(verdicts.leads_in(before), before, job(compiled(), steps=dict.fromkeys(range(20), step))).gain
        for step in (0.11, 0.12)
    ]
    assert list(map(bool, gains)) == [True, False]


@pytest.mark.parametrize(
    ("gap", "words"),
    [({"unmeasured": "it has effects"}, "timed in eager"), ({"unexamined": "time ran out"}, "kernel was examined")],
)
def test_the_first_line_of_a_healthy_job_says_what_was_not_checked(gap, words):
    found = answer(job(compiled(graphs=[graph(), graph(5.0, **gap)])))
    assert found.verdict is Verdict.HEALTHY
    assert found.summary.endswith(words)


def test_a_switch_that_only_brings_out_the_next_break_leaves_the_cost_and_names_that_break():
    hints, steps = ("Set `torch._dynamo.config.capture_scalar_outputs = True`.",), dict.fromkeys(range(20), 0.04)
    before = job(given_up(100, hints), between=40.0, samples=100, steps=steps)
    after = job(given_up(100), between=40.0, samples=100, steps=steps)
    after.compiles[0].breaks = [Break("Data-dependent branching", (Source("job.py", 11, "if x > 0:"),), 11)]
    (lead,) = trial.judged(verdicts.leads_in(before), before, after).leads
    assert (lead.matters, lead.cost.seconds, lead.cost.is_cured) == (True, 40.0, False)
    assert lead.cost.tried.endswith("at line 11: if x > 0:")


def test_far_more_calls_of_the_original_than_of_the_compiled_function_are_a_cost():
    (cost,) = answer(job(compiled(), rest=200.0, bypasses={"": Bypass("", at(8), 200.0)})).culprits
    assert (cost.name, cost.seconds) == ("the compiled step is seldom called", 200.0)


def test_time_in_the_original_counts_in_a_job_that_the_budget_ended():
    function = Function("step", at(1), bypasses={"": Bypass("", at(8), 200.0)})
    (cost,) = answer(Account(seconds=201.0, functions=[function], was_ended=True)).culprits
    assert cost.name == "the compiled step is not yet called"


def test_the_budget_does_not_make_repeated_blocks_a_culprit():
    account = job(compiled(30.0, [graph(1.0, repetitions=[Repetition(10, 100, at(5), "Layer")])]))
    account.was_ended = True
    assert answer(account).verdict is Verdict.HEALTHY


def test_recompiles_of_one_function_add_up_over_their_variables():
    again = [compiled(10.0, [graph(0.0, ())], guard=FailedGuard(name, name)) for name in "aabbcc"]
    assert [cost.seconds for cost in answer(job(compiled(), *again)).culprits] == [20.0] * 3


def test_breaks_that_are_each_small_add_up():
    breaks = [given_up(8) for _ in range(12)]
    for line, each in enumerate(breaks):
        each.breaks = [Break("print", at(line), line)]
    assert [cost.seconds for cost in answer(job(*breaks, between=100.0, samples=100)).culprits] == [8.0, 8.0]


def test_calls_that_are_far_slower_than_eager_are_not_blamed_on_the_compile():
    assert answer(job(compiled(20.0, [graph(speeds=[0.2] * 10)]))).verdict is Verdict.INCONCLUSIVE


def test_a_break_in_one_function_does_not_explain_why_another_is_skipped():
    account = job(compiled(breaks=[Break("print", at(3), 3)]), rest=50.0)
    account.functions.append(Function("other", at(20), 1, 1000, seconds=50.0))
    assert [cost.name for cost in answer(account).culprits] == ["Dynamo skips other"]


def test_a_function_that_cannot_be_cached_is_listed_once():
    found = answer(job(compiled(1.0, uncached="why"), compiled(2.0, uncached="why"), rest=100.0))
    assert [cost.seconds for cost in found.minor if cost.name == "step cannot be cached"] == [3.0]
