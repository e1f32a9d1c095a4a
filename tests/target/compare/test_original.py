"""Dynamo's own faults show against a rehearsal of the original, and the program sees nothing of that rehearsal."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchblame.model.checks.comparison import DifferenceKind
from torchblame.target.agent.reporting import report_waiting
from torchblame.target.frontends.callables import wrapping_functions

pytestmark = pytest.mark.hooks
SCALE, CALLS, LOG = 2.0, 0, []


@pytest.fixture
def job(bench):
    """A bench on which torch.compile is wrapped as in a job. A coverage tool's tracer would prevent rehearsals."""
    tracer = sys.gettrace()
    sys.settrace(None)
    with wrapping_functions(bench.checker.sampled):
        yield bench
    sys.settrace(tracer)


def record(job):
    (only,) = job.tally.originals
    return only


def assert_agrees(job, compared):
    assert (job.faults, record(job).reason, record(job).compared) == ([], "", compared)


def unguarded(function):
    return torch.compile(function, backend="eager", options={"guard_filter_fn": lambda guards: [False] * len(guards)})


def other_draws(gm, example_inputs):
    """A backend with a random stream of its own, as Inductor has."""

    def run(*args):
        torch.rand(1)
        return gm(*args)

    return run


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.norm, self.drop, self.down = (
            nn.Linear(4, 8),
            nn.BatchNorm1d(8),
            nn.Dropout(dropout),
            nn.Linear(8, 2),
        )
        self.dim = 1

    def forward(self, x):
        return self.down(self.drop(self.norm(self.up(x)).relu())).cumsum(self.dim)


def with_a_global():
    return lambda x: x * SCALE, lambda patch: patch.setitem(globals(), "SCALE", 3.0)


def with_a_cell():
    power = 2

    def change(patch):
        nonlocal power
        power = 3

    return lambda x: x**power, change


def with_an_attribute():
    net = Net()
    return net, lambda patch: patch.setattr(net, "dim", 0)


def with_a_hook():
    net = Net()
    return net, lambda patch: net.up.register_forward_hook(lambda module, args, out: out.flip(1))


def with_a_method():
    class Head:
        def squash(self, x):
            return x.tanh()

    head = Head()
    return lambda x: head.squash(x + 1), lambda patch: patch.setattr(Head, "squash", lambda self, x: x.sigmoid())


@pytest.mark.parametrize("make", [with_a_global, with_a_cell, with_an_attribute, with_a_hook, with_a_method])
def test_a_stale_graph_shows_in_the_first_call_after_the_change(job, make, monkeypatch):
    function, change = make()
    compiled = unguarded(function)
    for _ in range(10):
        compiled(torch.randn(3, 4))
    assert_agrees(job, (1, 2, 3, 4, 8))
    change(monkeypatch)
    compiled(torch.randn(3, 4))
    assert [(each.call, each.is_against_original) for each in job.faults] == [(11, True)], record(job)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_stale_step_size_shows_beside_a_large_state(job, in_place):
    options = types.SimpleNamespace(rate=1e-4)
    step = unguarded(lambda w, g: w.sub_(g * options.rate) if in_place else w - g * options.rate)
    step(*torch.randn(2, 256).unbind())
    assert_agrees(job, (1,))
    options.rate = 2e-4
    step(*torch.randn(2, 256).unbind())
    assert (job.fault.call, job.fault.is_against_original) == (2, True)


def test_a_python_float_that_a_graph_has_in_float32_is_no_fault(job):
    def in_float32(gm, example_inputs):
        return lambda x: (x / (1 - torch.tensor(0.9999)),)

    torch.compile(lambda x: x / (1 - 0.9999), backend=in_float32)(torch.randn(256))
    assert_agrees(job, (1,))


def test_a_write_that_only_the_stale_graph_makes(job):
    state = types.SimpleNamespace(is_on=True, total=torch.zeros(8))

    def step(x):
        if state.is_on:
            state.total.add_(x)
        return x * 2

    compiled = unguarded(step)
    compiled(torch.ones(8))
    state.is_on = False
    compiled(torch.ones(8))
    assert "total has other values than in eager (eager does not write to it)" in str(job.fault)


@pytest.mark.parametrize(("size", "reason"), [(8, ""), (100_000, "may write to a large tensor")])
def test_a_tensor_that_only_shares_a_version_is_not_written_to(job, size, reason):
    state = types.SimpleNamespace(total=torch.zeros(size))
    state.first = state.total.detach()
    state.total.data = torch.ones(8)
    torch.compile(lambda x: state.total.add_(x) * 2, backend="eager")(torch.ones(8))
    assert (job.faults, record(job).reason[:27]) == ([], reason)


@pytest.mark.parametrize("narrow", [False, True])
def test_gradients_that_are_not_held_against_the_original_are_noted(job, narrow):
    with torch.autocast("cpu", enabled=narrow):
        result = torch.compile(nn.Linear(4, 4), backend="eager")(torch.randn(2, 4))
    result.sum().backward()
    assert (record(job).skips_gradients, record(job).with_gradients) == ((True, ()) if narrow else (False, (1,)))


def test_a_stale_graph_shows_under_dropout_that_eager_cannot_repeat(job):
    net = Net(dropout=0.5)
    compiled = job.compile(net, inner=other_draws)
    for _ in range(2):
        compiled(torch.randn(6, 4)).sum().backward()
    assert (record(job).compared, record(job).with_gradients, job.faults) == ((1, 2), (1, 2), [])
    net.down.register_forward_hook(lambda module, args, out: out + 1)
    compiled(torch.randn(6, 4))
    assert job.fault.call == 3


def test_an_ignored_backward_hook_shows_and_its_effects_are_not_repeated(job):
    net, seen = Net(), []
    compiled = unguarded(net)
    compiled(torch.randn(3, 4)).square().sum().backward()

    def halve(module, given, received):
        seen.append(1)
        return (given[0] / 2,)

    net.down.register_full_backward_hook(halve)
    compiled(torch.randn(3, 4)).square().sum().backward()
    assert (job.fault.call, job.fault.symptom, seen) == (2, "wrong gradient", [])


class Counter:
    total = 0

    def __init__(self):
        self.steps, self.last, self.order = 0, None, collections.OrderedDict(a=1, b=2)


def appends(x, counter):
    LOG.append(x + 1)


def counts(x, counter):
    counter.steps += 1


def counts_in_a_global(x, counter):
    global CALLS
    CALLS += 1


def counts_in_the_class(x, counter):
    type(counter).total += 1


def reorders(x, counter):
    counter.order.move_to_end("a")


def keeps(x, counter):
    counter.last = x * 2


EFFECTS = {
    appends: "LOG",
    counts: "args[1].steps",
    counts_in_a_global: "CALLS",
    counts_in_the_class: "Counter.total",
    reorders: "args[1].order (key 0)",
    keeps: "args[1].last",
}


@pytest.mark.parametrize(("function", "place"), EFFECTS.items())
def test_a_dropped_effect_is_named_and_not_made(bench, function, place, job):
    counter = Counter()
    before = copy.deepcopy((vars(counter), Counter.total, CALLS, len(LOG)))
    job.checker.sampled(function, lambda x, counter: None, "f")(torch.ones(2), counter)
    assert str(job.fault.value) == f"the Python value {place}"
    assert (vars(counter), Counter.total, CALLS, len(LOG)) == before


@pytest.mark.parametrize("function", EFFECTS)
def test_an_effect_that_is_made_agrees(job, function):
    job.checker.sampled(function, function, "f")(torch.ones(2), Counter())
    assert_agrees(job, (1,))


def test_a_wrong_tensor_in_an_attribute_shows(job):
    job.checker.sampled(keeps, lambda x, counter: setattr(counter, "last", x * 3), "f")(torch.ones(2), Counter())
    assert (str(job.fault.value), job.fault.aspect) == ("the Python value args[1].last", DifferenceKind.VALUES)


def test_a_wrong_python_result_shows(job):
    job.checker.sampled(lambda x: {"n": len(x), "y": x + 1}, lambda x: {"n": 1, "y": x + 1}, "f")(torch.ones(2))
    assert "output n has other values than in eager (compiled 1, eager 2)" in str(job.fault)


def test_prints_counters_draws_and_buffers_happen_once(job, capsys):
    logger = logging.getLogger("torchblame_test.job")
    logger.handlers = [logging.StreamHandler(sys.stdout)]

    def train(compile_):
        torch.manual_seed(0)
        random.seed(0)
        net, history, own, generator = Net(0.3), [], random.Random(1), torch.Generator().manual_seed(2)

        def step(x, seen=[]):  # noqa: B006
            seen.append(1)
            step.calls += 1
            print("step", len(seen), step.calls)
            logging.getLogger("torchblame_test.job").warning("logged")
            loss = net(x + torch.rand(4, generator=generator)).square().mean() * random.random() * own.random()
            history.append(loss.detach())
            return loss

        step.calls = 0
        compiled = compile_(step)
        for _ in range(3):
            compiled(torch.randn(5, 4)).backward()
        draws = torch.rand(1), torch.tensor([random.random(), own.random()]), torch.rand(1, generator=generator)
        return [*history, *net.state_dict().values(), net.up.weight.grad, *draws], capsys.readouterr().out

    (expected, printed), (actual, also) = train(lambda f: f), train(lambda f: job.checker.sampled(f, f, "step"))
    assert (also, printed.count("logged")) == (printed, 3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert_agrees(job, (1, 2, 3))


def outward(folder):
    """Returns functions that each add one to a figure outside any copy, with a way to read that figure."""
    path, numbers, lazy = folder / "log", itertools.count(), (n for n in range(9))
    path.write_text("")
    file, size = path.open("a"), lambda: (file.flush(), len(path.read_text()))[1]

    def opens():
        with open(path, "a") as opened:
            opened.write("x")

    def in_finally():
        try:
            time.time()
        finally:
            os.write(descriptor, b"x")

    def halfway():
        try:
            yield 1
        finally:
            os.write(descriptor, b"x")

    def loops():
        for _ in lazy:
            break

    def leaves_a_generator():
        kept = halfway()
        next(kept)
        return kept

    def imports():
        import os

        os.environ["TORCHBLAME_TEST_COUNT"] = os.environ.get("TORCHBLAME_TEST_COUNT", "") + "x"

    @functools.cache
    def cached():
        file.write("x")

    descriptor = file.fileno()
    return {
        "open": (opens, size),
        "file": (lambda: file.write("x"), size),
        "partial": (functools.partial(os.write, descriptor, b"x"), size),
        "map": (lambda: list(map(file.write, "x")), size),
        "finally": (in_finally, size),
        "generator's finally": (leaves_a_generator, size),
        "cache": (cached, size),
        "next": (lambda: next(numbers), lambda: next(numbers)),
        "for": (loops, lambda: next(lazy)),
        "import": (imports, lambda: len(os.environ.pop("TORCHBLAME_TEST_COUNT"))),
    }, file


@pytest.mark.parametrize(
    "kind", ["open", "file", "partial", "map", "finally", "generator's finally", "cache", "next", "for", "import"]
)
def test_an_outward_effect_stops_the_rehearsal_before_it_happens(job, tmp_path, kind):
    effects, file = outward(tmp_path)
    effect, figure = effects[kind]
    with file:
        job.checker.sampled(lambda x: (effect(), x + 1)[1], lambda x: (effect(), x + 1)[1], "f")(torch.ones(2))
        gc.collect()
        assert figure() == 1
    assert (job.faults, record(job).compared, record(job).hindered) == ([], (), 1)


def test_a_custom_op_is_not_called_again(job):
    calls = []

    @torch.library.custom_op("torchblame_test::rehearsed", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    def function(x):
        return torch.ops.torchblame_test.rehearsed(x)

    job.checker.sampled(function, function, "f")(torch.ones(2))
    assert (calls, record(job).hindered) == ([1], 1)


def test_large_tensors_are_written_once(job):
    table = torch.zeros(3 << 20)
    job.checker.sampled(lambda x: table.add_(x)[:2] * 1, lambda x: table.add_(x)[:2] * 1, "f")(torch.ones(()))
    assert (table.min(), table.max(), table._version) == (1, 1, 1)
    assert_agrees(job, (1,))


def test_the_timer_that_torchblame_sets_in_each_rank_is_no_thread_of_the_program(job):
    report_waiting(lambda event: None, time.time() + 600)
    try:
        job.checker.sampled(lambda x: x + 1, lambda x: x + 1, "f")(torch.ones(2))
    finally:
        for timer in (each for each in threading.enumerate() if isinstance(each, threading.Timer)):
            timer.cancel()
            timer.join()
    assert_agrees(job, (1,))


def test_a_rehearsal_may_ask_about_ranks_and_queues_no_collective(job):
    def asks(x):
        return x + torch.distributed.is_initialized()

    def coalesces(x):
        with torch.distributed._coalescing_manager():
            torch.distributed.all_reduce(x)
            return x / torch.distributed.get_world_size()

    job.checker.sampled(asks, asks, "f")(torch.ones(2))
    assert_agrees(job, (1,))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert job.checker.sampled(coalesces, coalesces, "g")(torch.ones(2)).tolist() == [1, 1]
    finally:
        torch.distributed.destroy_process_group()


def test_nothing_is_rehearsed_beside_another_thread_of_the_program(job):
    done = threading.Event()
    (thread := threading.Thread(target=lambda: done.wait())).start()
    job.checker.sampled(lambda x: x, lambda x: x, "f")(torch.ones(2))
    done.set()
    thread.join()
    assert record(job).reason == "runs beside other threads of the program"


def test_a_signal_during_a_rehearsal_is_handled_after_it(job):
    from torchblame.target.compare.original.surroundings import undisturbed

    seen = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: seen.append("handled"))
    with undisturbed():
        signal.raise_signal(signal.SIGUSR1)
        seen.append("rehearsed")
    signal.signal(signal.SIGUSR1, before)
    assert seen == ["rehearsed", "handled"]


def test_code_that_asks_whether_it_is_compiled_is_no_fault(job):
    torch.compile(lambda x: x + (1 if torch.compiler.is_compiling() else 2), backend="eager")(torch.ones(2))
    assert (job.faults, record(job).compared) == ([], ())
    assert "on purpose" in record(job).reason


def test_dynamo_compiles_what_it_would_have_compiled(job):
    graphs = []

    def backend(gm, example_inputs):
        graphs.append(gm)
        return gm.forward

    inner, net = torch.compile(lambda x: x.sin() * SCALE, backend=backend), torch.compile(Net(), backend=backend)
    outer = torch.compile(lambda x: net(inner(x)).sum(), backend=backend, fullgraph=True)
    for _ in range(5):
        outer(torch.randn(3, 4)).backward()
    assert len(graphs) == 1
    assert_agrees(job, (1, 2, 3, 4))


def test_a_compiled_module_can_still_be_copied_pickled_and_freed(job):
    net = torch.compile(Net(), backend="eager")
    for each in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        each(torch.randn(3, 4)).sum().backward()
    assert_agrees(job, (1, 2, 3))
    weight = weakref.ref(net.up.weight)
    del net, each
    gc.collect()
    assert weight() is None


@dataclasses.dataclass
class Cache:
    keys: list = dataclasses.field(default_factory=list)
    length: int = 0


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)
        self.register_buffer("slots", torch.zeros(8, 4))

    @functools.cached_property
    def scale(self):
        return 4**-0.5

    @torch.no_grad()
    def forward(self, x, cache):
        cache.keys.append(self.project(x))
        self.slots[cache.length] = x[0]
        cache.length += 1
        keys = torch.cat(cache.keys)
        return F.scaled_dot_product_attention(x[None], keys[None], keys[None], scale=self.scale).max(-1), cache


@contextlib.contextmanager
def noted(log):
    log.append("in")
    yield
    log.append("out")


def decoding():
    decoder, cache = Decoder(), Cache()
    return decoder, lambda f: f(torch.randn(1, 4), cache)


def breaking():
    net, losses, log = Net(), [], []

    def step(x):
        with noted(log):
            loss = net(x).square().mean()
        losses.append(loss.item())
        return loss * 2 if loss > 0 else loss

    return step, lambda f: f(torch.randn(5, 4)).backward()


def optimizing():
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters())

    def call(step):
        net(torch.randn(5, 4)).square().sum().backward()
        step()

    return lambda: optimizer.step(), call


def whole_steps():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, lambda f: f(torch.randn(5, 4))


def attending():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=True)
    return layer, lambda f: f(torch.randn(2, 3, 8)).square().sum().backward()


def checkpointing():
    net = nn.Linear(4, 4)

    def forward(x):
        with torch.autocast("cpu"):
            return torch.utils.checkpoint.checkpoint(lambda x: net(x).tanh(), x, use_reentrant=False).float()

    return forward, lambda f: f(torch.randn(5, 4)).square().sum().backward()


def transforming():
    return (lambda x: torch.func.vmap(torch.func.grad(lambda r: r.sin().sum()))(x)), lambda f: f(torch.randn(5, 4))


@pytest.mark.parametrize("make", [decoding, breaking, optimizing, whole_steps, attending, checkpointing, transforming])
def test_healthy_programs_agree(job, make):
    function, call = make()
    compiled = job.compile(function)
    for _ in range(3):
        call(compiled)
    assert_agrees(job, (1, 2, 3))


LIBRARY = """
import functools
import torch

numbers = {}

@functools.cache
def say_once(text):
    print(text)

@functools.cache
def width(name):
    return len(name)

@functools.cache
def uses():
    return torch.zeros(())

def number(thing):
    return numbers.setdefault(id(thing), len(numbers) + 1)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    module = types.ModuleType("installed_library")
    module.__file__ = str(tmp_path / "site-packages" / "installed_library.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(LIBRARY, module.__file__, "exec"), vars(module))
    return module


def call_as_its_own_compiled_form(job, function, times=2):
    checked = job.checker.sampled(function, function, "f")
    return [checked(torch.ones(2)) for _ in range(times)]


def assert_refused(job, words):
    assert (job.faults, record(job).compared) == ([], ())
    assert words in record(job).reason


def test_a_librarys_cache_gains_no_entry(job, library, capsys):
    call_as_its_own_compiled_form(job, lambda x: (library.say_once("deprecated"), x * library.width("abc")))
    assert capsys.readouterr().out == "deprecated\n"
    assert_agrees(job, (1, 2))


def test_a_tensor_in_a_librarys_cache_is_written_once(job, library):
    call_as_its_own_compiled_form(job, lambda x: x * library.uses().add_(1))
    assert library.uses() == 2
    assert_refused(job, "keeps in its cache")


def test_a_library_that_goes_by_ids_is_no_fault(job, library):
    net = Net()
    call_as_its_own_compiled_form(job, lambda x: x * library.number(net))
    assert_refused(job, "id or hash")


@pytest.mark.parametrize("is_default", [False, True])
def test_what_a_context_variable_holds_is_changed_once(job, is_default):
    log = []
    current = contextvars.ContextVar("current", default=log if is_default else None)
    if not is_default:
        current.set(log)
    call_as_its_own_compiled_form(job, lambda x: current.get().append(1))
    assert log == [1, 1]
    assert_agrees(job, (1, 2))


def test_what_an_enum_holds_is_changed_once(job):
    phase = enum.Enum("Phase", {"TRAIN": []})
    call_as_its_own_compiled_form(job, lambda x: phase.TRAIN.value.append(1))
    assert phase.TRAIN.value == [1, 1]
    assert_refused(job, "an enum")


def test_cached_parametrizations_keep_the_programs_weight(job):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    with nn.utils.parametrize.cached():
        sum(call_as_its_own_compiled_form(job, layer)).sum().backward()
    assert all(each.grad is not None for each in layer.parameters())


def test_a_bare_except_cannot_keep_a_rehearsal_going(job):
    def retries(x):
        for _ in range(3):
            try:
                return x * (time.time() > 0)
            except:  # noqa: E722
                continue
        return None

    call_as_its_own_compiled_form(job, retries)
    assert_refused(job, "catches every exception")


def test_a_signal_wakes_an_event_loop_once():
    from torchblame.target.compare.original.surroundings import undisturbed

    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        handler, waker = signal.signal(signal.SIGUSR1, lambda *_: None), signal.set_wakeup_fd(writer.fileno())
        with undisturbed():
            signal.raise_signal(signal.SIGUSR1)
        signal.set_wakeup_fd(waker)
        signal.signal(signal.SIGUSR1, handler)
        assert len(reader.recv(8)) == 1


def test_a_new_hook_gets_the_same_id(job):
    net = Net()
    call_as_its_own_compiled_form(job, lambda x: net.register_forward_hook(lambda *_: None) and x)
    assert_agrees(job, (1, 2))


@pytest.mark.parametrize("level", [logging.DEBUG, logging.ERROR])
def test_loggers_keep_their_levels(job, level):
    logging.getLogger("torchblame_test.levels").setLevel(level)
    held = logging.getLogger("torchblame_test.levels.held")

    def function(x):
        return held.isEnabledFor(logging.INFO), logging.getLogger("torchblame_test.levels.new").getEffectiveLevel()

    call_as_its_own_compiled_form(job, function)
    assert_agrees(job, (1, 2))


def test_the_order_of_a_set_of_names_is_no_fault(job):
    names = [f"loss_{number}" for number in range(20)]
    job.compile(lambda x: dict.fromkeys(set(names) - {"loss_0"}, x + 1))(torch.ones(2))
    assert job.faults == []


def test_another_order_of_keys_is_a_fault_without_a_set(job):
    job.checker.sampled(lambda x: {"a": x, "b": x}, lambda x: {"b": x, "a": x}, "f")(torch.ones(2))
    assert "compiled 'b', eager 'a'" in str(job.fault)


def test_a_cache_by_weak_identity_is_no_fault(job):
    cache, weight = torch.utils.weak.WeakIdKeyDictionary(), torch.ones(2)
    cache[weight] = 3
    call_as_its_own_compiled_form(job, lambda x: cache.get(weight, 0))
    assert_refused(job, "cannot be copied")


def test_an_unseeded_generator_is_no_fault(job):
    call_as_its_own_compiled_form(job, lambda x: random.Random().random())
    assert_refused(job, "seeds a generator")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_padding_that_only_eager_leaves_out_is_no_fault(job):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    with torch.no_grad():
        job.compile(encoder)(torch.randn(2, 3, 8), src_key_padding_mask=torch.tensor([[0, 0, 1], [0, 0, 0]]).bool())
    assert_refused(job, "nested tensor")
