"""Autotuning's choices are decisions, and no probe leaves them to chance."""

import json
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from msgspec import structs
from planting import EVERYTHING, line_of, named
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from torchblame.driver.repro.tuning import same_winner
from torchblame.model.decisions.decision import choice_id, choice_in, namesakes_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import AS_IT_IS
from torchblame.model.protocol.places import Places
from torchblame.target.decisions.dynamo import graphs
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.decisions.triton import launches
from torchblame.target.decisions.triton.winners import Winners
from torchblame.target.frontends import torch_compile
from torchblame.target.hosts.held.recompiling import forget_loaded_kernels

pytestmark = pytest.mark.hooks


@pytest.fixture
def places(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    forget_loaded_kernels()
    return Places(*(str(tmp_path / name) for name in ("kernels", "graphs", "first", "user")))


@pytest.fixture
def fastest(monkeypatch):
    """Makes the block size win that is nearest to the one given, and returns those that were timed."""

    def choose(size):
        timed = []

        def bench(tuner, launcher, *args, **kwargs):
            (block,) = (value for name, value in launcher.config.kwargs.items() if "BLOCK" in name)
            timed.append(block)
            return float(abs(block - size))

        monkeypatch.setattr(CachingAutotuner, "bench", bench)
        return timed

    return choose


def gate(x):
    return x.sigmoid().relu()


@pytest.fixture
def launched(device, monkeypatch):
    """A check for `under` that returns the XBLOCK with which the sigmoid ran."""
    monkeypatch.setattr(TritonOverrides, "sigmoid", staticmethod(lambda x: f"({x} * 0 + XBLOCK)"))
    return lambda: int(torch.compile(gate)(torch.ones(1024, device=device))[0])


@pytest.mark.parametrize("size", [128, 256])
def test_probes_take_the_first_runs_winner_and_time_nothing(under, fastest, launched, size):
    fastest(size)
    assert under(AS_IT_IS, launched)[0] == size
    timed = fastest(384 - size)
    block, outcome = under(EVERYTHING, launched)
    decision = named(outcome, Kind.LAUNCH_CONFIG, f"XBLOCK={size}")
    assert block == size
    assert decision.source[0].line == line_of(gate, "return")
    sigmoid = named(outcome, Kind.LOWERING, "sigmoid")
    assert under(EVERYTHING.only([Kind.LOWERING], [sigmoid.id]), launched)[0] == size
    assert under(EVERYTHING.without([decision.id]), launched)[0] == 384 - size
    assert not timed


@pytest.mark.parametrize("is_hooked_first", [False, True])
def test_a_workaround_on_trial_is_not_overruled_by_the_first_runs_winner(under, fastest, launched, is_hooked_first):
    def worked_around(function):
        board = Switchboard(AS_IT_IS.without([namesakes_id(decision)]), lambda event: None)
        with torch_compile.hook(board), graphs.hook(board), launches.hook(board):
            return function()

    fastest(128)
    under(AS_IT_IS, launched)
    decision = named(under(EVERYTHING, launched)[1], Kind.LAUNCH_CONFIG)
    if is_hooked_first:
        assert worked_around(lambda: under(EVERYTHING, launched))[0] == 256
    else:
        assert under(EVERYTHING, lambda: worked_around(launched))[0] == 256


@pytest.mark.parametrize("size", [128, 256])
def test_a_repro_makes_the_guilty_configuration_win_whatever_the_timing(under, fastest, launched, size):
    fastest(size)
    decision = named(under(EVERYTHING, launched)[1], Kind.LAUNCH_CONFIG)
    (choice,) = (each for each in decision.choices if f"XBLOCK={size}" in each)
    guilty = structs.replace(decision, id=choice_id(decision.id, choice))
    fastest(384 - size)
    exec("\n".join(each.text for each in same_winner([guilty])), {})
    assert under(AS_IT_IS, launched)[0] == size


def test_the_configuration_that_brought_the_first_run_down_is_the_one_that_probes_launch(under, launched, monkeypatch):
    def bench(tuner, launcher, *args, **kwargs):
        tried.append(launcher.config.kwargs["XBLOCK"])
        return 1 / (2 - len(tried))

    tried = []
    monkeypatch.setattr(CachingAutotuner, "bench", bench)
    with pytest.raises(ZeroDivisionError):
        under(AS_IT_IS, launched)
    assert under(EVERYTHING, launched)[0] == tried[1]


def test_the_users_stored_winner_is_borrowed_even_if_autotuning_would_not_offer_it(under, fastest, launched, places):
    fastest(256)
    under(AS_IT_IS, launched)
    (stored,) = Path(places.kernels).glob("*/*.best_config")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"XBLOCK": 32}))
    theirs = Path(places.users_cache) / stored.relative_to(places.kernels)
    theirs.parent.mkdir(parents=True)
    stored.rename(theirs)
    for winner in Path(places.first_kernels).glob("winners/*/*"):
        winner.unlink()
    PyCodeCache.cache_clear()

    assert under(AS_IT_IS, launched)[0] == 32
    block, outcome = under(EVERYTHING, launched)
    assert block == 32
    assert under(EVERYTHING.without([named(outcome, Kind.LAUNCH_CONFIG).id]), launched)[0] in (128, 256)
    assert json.loads(theirs.read_text())["XBLOCK"] == 32


@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32, 64)], key=[])
@triton.jit
def write_block_size(out, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), BLOCK)


def test_a_users_own_autotuned_kernel_is_pinned_and_can_be_switched(under, fastest, device):
    def function(x):
        out = torch.zeros_like(x)
        write_block_size[lambda meta: (64 // meta["BLOCK"],)](out)
        return out

    def sizes():
        return set(torch.compile(function)(torch.ones(64, device=device)).tolist())

    fastest(32)
    assert under(AS_IT_IS, sizes)[0] == {32}
    fastest(64)
    found, outcome = under(EVERYTHING, sizes)
    decision = named(outcome, Kind.LAUNCH_CONFIG, "of write_block_size")
    assert found == {32}
    assert under(EVERYTHING.without([decision.id]), sizes)[0] == {16}
    others = [choice_id(decision.id, each) for each in decision.choices if "BLOCK=64" not in each]
    assert choice_in(decision.id).startswith("BLOCK=32")
    assert under(EVERYTHING.without(others), sizes)[0] == {64}


def test_a_later_run_cannot_change_a_winner(tmp_path):
    first, later = Winners(tmp_path), Winners(tmp_path)
    first.put("kernel", "tried")
    first.put("kernel", "won")
    later.put("kernel", "another")
    assert (later.get("kernel"), later.get("other kernel")) == ("won", None)
