"""What is noted about real compiles. No kernel is built, and nothing depends on how long anything takes."""

import logging
import random
import threading
from contextlib import ExitStack

import numpy
import pytest
import torch
from planting import line_of
from torch import nn
from torch._inductor import cudagraph_utils
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

from torchblame.driver.investigate.speed.verdicts import leads_in
from torchblame.model.decisions.plan import AS_IT_IS
from torchblame.model.speed.account import Observing, Result
from torchblame.target.compare.reference.ambient import never_traced
from torchblame.target.decisions.hooks import in_force
from torchblame.target.frontends.callables import wrapping_functions
from torchblame.target.speed.observer import Observer

pytestmark = pytest.mark.hooks
log = logging.getLogger("job")


def as_traced(gm, example_inputs):
    return gm.forward


def compiled(target, **options):
    return torch.compile(target, backend=as_traced, **options)


def cost_of(account, kind):
    (cost,) = (lead.cost for lead in leads_in(account) if lead.cost.kind == kind)
    return cost


def with_switch(cost, job):
    """Returns the job with the cost's switch in force, and then undone."""

    def switched():
        config = torch._dynamo.config
        sets = {name: set(getattr(config, name)) for name in ("ignore_logger_methods", "reorderable_logging_functions")}
        with config.patch(capture_scalar_outputs=False, **sets), torch.compiler.config.patch(dynamic_sources=""):
            exec("\n".join(["import torch", *cost.switch.imports, *cost.switch.statements]), {})
            job()

    return switched


class Counting(nn.Module):
    def __init__(self, count=0):
        super().__init__()
        self.count = count

    def forward(self, x):
        return x * 2 + self.count


def test_an_attribute_that_changes_is_named_with_its_values_and_its_line_and_made_dynamic(observe):
    def job():
        model = compiled(module := Counting())
        for module.count in range(2, 14):
            model(torch.ones(3))

    cost = cost_of(observe(job), "recompile")
    assert cost.name == "self.count changes, so Counting.forward is compiled again"
    assert cost.source[0].line == line_of(Counting.forward, "return")
    assert "self.count was 2, 3, 4, 5, 6, 7 and more" in cost.details
    assert "recompile_limit of 8" in cost.details[-1]
    assert len(observe(with_switch(cost, job)).compiles) == 1


def test_one_function_is_seen_to_be_compiled_for_each_layer(observe):
    layers = [Counting(index) for index in range(4)]
    account = observe(lambda: [compiled(layer)(torch.ones(3)) for layer in layers])
    assert "compiled for each module" in cost_of(account, "recompile").name


def test_a_size_that_changes_is_named(observe):
    def job():
        function = compiled(lambda batch: batch.sin(), dynamic=False)
        for size in (3, 4, 5):
            function(torch.ones(size))

    cost = cost_of(observe(job), "recompile")
    assert cost.name.startswith("the size of batch changes")
    assert cost.details[1] == "the size was 3, 4, 5"


def logs(x):
    for _ in range(2):
        x = x.sin()
        log.debug("turn")
    return x


def prints(x):
    for _ in range(2):
        x = x.sin()
        print("turn")
    return x


def reads(x):
    for _ in range(2):
        x = x * x.sum().item()
    return x


@pytest.mark.parametrize(("function", "text"), [(logs, "log.debug"), (prints, "print("), (reads, "item")])
def test_a_break_in_a_loop_gives_up_the_function_until_its_switch_is_thrown(observe, function, text):
    def job():
        compiled(function)(torch.ones(3))

    cost = cost_of(observe(job), "graph_break")
    assert (cost.name, cost.source[0].line) == (f"a graph break gives up {function.__name__}", line_of(function, text))
    assert "in a loop" in cost.details[1]
    assert [(each.result, each.breaks) for each in observe(with_switch(cost, job)).compiles] == [(Result.COMPILED, [])]


@pytest.fixture
def looked_at(observe):
    """A C call during which the stack is sampled, as it is during an op."""

    def look():
        lock = threading.Lock()
        lock.acquire()
        threading.Timer(0.2, lambda: (observe.look(), lock.release())).start()
        return lock

    return torch.compiler.disable(look)


def test_eager_time_goes_to_the_break_that_gave_the_function_up_but_not_that_of_its_own_line(observe, looked_at):
    def function(x):
        for _ in range(1):
            looked_at().acquire()
            looked_at().acquire()
        return x + 1

    (noted,) = observe(lambda: compiled(function)(torch.ones(3))).functions
    assert (noted.samples, noted.compiles[0].eager_samples) == (2, {0: 1})


def test_a_method_that_goes_round_the_compiled_module_is_found_at_its_call(observe, looked_at):
    class Model(nn.Module):
        def forward(self, x):
            looked_at().acquire()

        def encode(self, x):
            return self(x)

    def job():
        model = compiled(Model())
        model.encode(torch.ones(3))
        Model().encode(torch.ones(3))

    cost = cost_of(observe(job), "not_compiled")
    assert (cost.name, cost.seconds) == ("Model.encode goes round the compiled module", 0.01)
    assert [each.line for each in cost.source] == [line_of(job, "model.encode"), line_of(compiled, "torch.compile")]


def test_a_method_that_calls_submodules_itself_is_found_and_one_that_calls_none_is_not(observe, looked_at):
    class Part(nn.Module):
        def forward(self):
            looked_at().acquire()

    class Model(nn.Module):
        def forward(self, x):
            return x

        def decode(self):
            Part()()

        def save(self):
            looked_at().acquire()

    def job():
        (model := compiled(Model())).decode()
        model.save()

    cost = cost_of(observe(job), "not_compiled")
    assert (cost.name, cost.source[0].line) == ("Model.decode is not compiled", line_of(job, "decode"))


def test_a_custom_op_that_is_timed_takes_none_of_the_jobs_random_numbers(observe):
    @torch.library.custom_op("torchblame_speed::shaken", mutates_args=())
    def shaken(x: torch.Tensor) -> torch.Tensor:
        return x + random.random() + numpy.random.normal()

    shaken.register_fake(torch.empty_like)

    def job():
        random.seed(0)
        numpy.random.seed(0)
        function = compiled(lambda x: shaken(x))
        results.append([function(torch.ones(())).item() for _ in range(8)])

    results = []
    job()
    assert observe(job).functions[0].graphs[0].forward.pairs
    assert results[1] == results[0]


def test_a_suppressed_error_is_told(observe):
    def broken(gm, example_inputs):
        raise ValueError("no such kernel")

    with torch._dynamo.config.patch(suppress_errors=True):
        account = observe(lambda: torch.compile(lambda x: x + 1, backend=broken)(torch.ones(3)))
    assert "no such kernel" in cost_of(account, "not_compiled").details[0]


def test_a_stance_that_keeps_dynamo_off_is_told(observe):
    with torch.compiler.set_stance("force_eager"):
        account = observe(lambda: compiled(lambda x: x + 1)(torch.ones(3)))
    assert "force_eager" in cost_of(account, "not_compiled").details[0]


def test_an_unrolled_loop_is_placed_at_its_first_line(observe):
    def function(x):
        x = x.abs()
        for _ in range(20):
            x = x.sin() + x.cos().sin()
        return x

    cost = cost_of(observe(lambda: compiled(function)(torch.ones(3))), "compile_time")
    assert (cost.name, cost.source[0].line) == ("a loop in function is unrolled 20 times", line_of(function, "for"))


def test_repeated_blocks_are_named_by_their_class(observe):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))

        def forward(self, x):
            return x + self.inner(x).sin().cos().abs()

    model = nn.Sequential(*(Block() for _ in range(6)))
    cost = cost_of(observe(lambda: compiled(model)(torch.ones(3))), "compile_time")
    assert cost.name.startswith("Block is compiled 6 times over")


def test_the_reason_for_skipping_cuda_graphs_is_told(observe):
    def skipping(gm, example_inputs):
        cudagraph_utils.log_cudagraph_skip_and_bump_counter("skipping cudagraphs due to mutated inputs")
        return gm.forward

    account = observe(lambda: torch.compile(lambda x: x + 1, backend=skipping)(torch.ones(3)))
    assert cost_of(account, "cudagraphs").details == ("skipping cudagraphs due to mutated inputs",)


def test_a_cuda_graph_that_is_recorded_again_and_again_is_charged_for_that(observe, clock, monkeypatch):
    def record_function(manager, inputs, function_id):
        clock.now += 0.5

    def recording(gm, example_inputs):
        return lambda x: CUDAGraphTreeManager.record_function(None, [x], 0) or gm(x)

    def job():
        step = torch.compile(lambda x: x + 1, backend=recording)
        for _ in range(12):
            step(torch.ones(3))

    monkeypatch.setattr(CUDAGraphTreeManager, "record_function", record_function)
    cost = cost_of(observe(job), "cudagraphs")
    assert (cost.name.endswith("is recorded 12 times"), cost.seconds) == (True, pytest.approx(6, rel=0.01))


def test_the_steps_of_a_trial_do_not_pay_for_the_comparison_once_it_is_over(places, tmp_path, monkeypatch):
    def comparing(backend, graph):
        def compile_graph(gm, example_inputs):
            code = backend(gm, example_inputs)
            return lambda *args: passed.append("graph") or code(*args)

        return compile_graph

    def around(original, function, name):
        return never_traced(lambda *args: passed.append("function") or function(*args))

    monkeypatch.setattr(Observer, "_look_on", lambda *_: None)
    passed, observer = [], Observer(Observing(str(tmp_path), experiments=False), places, comparing, compared=2)
    with ExitStack() as stack:
        stack.enter_context(wrapping_functions(around))
        stack.enter_context(in_force(AS_IT_IS, places, lambda event: None, observer.adapt))
        observer.start(stack)
        step = compiled(lambda x: x * 3)
        assert [step(torch.tensor(n)).item() for n in range(5)] == [0, 3, 6, 9, 12]
    assert passed == ["function", "graph"] * 2


def test_kernels_of_another_backend_are_said_not_to_be_examined(observe):
    (function,) = observe(lambda: compiled(lambda x: x + 1)(torch.ones(3))).functions
    assert function.graphs[0].unexamined.startswith("its backend is as_traced")


def test_training_is_timed_in_both_directions_and_ends_as_it_would_have(observe):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        optimizer, step = torch.optim.SGD(model.parameters(), lr=0.1), torch.compile(model, backend="aot_eager")
        for _ in range(8):
            step(torch.randn(5, 4)).square().sum().backward()
            optimizer.step()
        ends.append([*model.state_dict().values(), torch.get_rng_state()])

    ends = []
    train()
    (function,) = observe(train).functions
    (graph,) = function.graphs
    assert (function.calls, graph.forward.count, graph.backward.count) == (8, 8, 8)
    assert (len(graph.forward.pairs), len(graph.backward.pairs)) == (5, 5)
    torch.testing.assert_close(ends[1], ends[0], rtol=0, atol=0)


def test_a_graph_with_an_effect_is_not_run_again(observe):
    calls = []

    @torch.library.custom_op("torchblame_speed::note", mutates_args=())
    def note(x: torch.Tensor) -> None:
        calls.append(1)

    note.register_fake(lambda x: None)

    def job():
        function = compiled(lambda x: (note(x), x + 1))
        for _ in range(5):
            function(torch.ones(3))

    (graph,) = observe(job).functions[0].graphs
    assert (len(calls), graph.forward.pairs) == (5, [])
    assert "effects" in graph.unmeasured
