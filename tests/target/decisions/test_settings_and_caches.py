import threading
from pathlib import Path

import pytest
import torch
from planting import NO_KERNELS, agrees, named
from torch._dynamo.utils import counters
from torch._inductor import config

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import AS_IT_IS, Caches, Plan, Rung
from torchblame.model.decisions.settings import SETTINGS, Setting, settings_in
from torchblame.target.decisions import hooks
from torchblame.target.decisions.settings import objection
from torchblame.target.patching import UnavailableError, replaced, resolve, wrapped


def product(x):
    return x @ x


def test_a_flip_beats_the_scripts_options_in_every_thread(under):
    seen = []

    def look(graph):
        thread = threading.Thread(target=lambda: seen.append(config.split_reductions))
        thread.start()
        thread.join()
        seen.append(config.split_reductions)

    flip = Setting("inductor.split_reductions", False)
    with config.patch(post_grad_custom_post_pass=look):
        outcome = under(NO_KERNELS.without([flip.id]), agrees(product, torch.eye(2), options={flip.entry: True}))[1]
    assert seen == [False, False]
    assert flip.id in outcome.refused
    assert config.split_reductions


def test_only_flips_that_change_something_are_offered(under):
    options = {"layout_optimization": False, "coordinate_descent_tuning": True}
    outcome = under(Plan(Rung.DYNAMO), agrees(product, torch.eye(2), options=options))[1]
    offered = {setting.name: setting.value for setting in settings_in(tuple(each.id for each in outcome.decisions))}
    assert (offered["inductor.coordinate_descent_tuning"], offered["functorch.cse"]) == (False, False)
    assert (offered["inductor.layout_optimization"], offered.get("inductor.freezing")) == (True, None)


def test_every_setting_of_the_table_is_taken_or_reported(under):
    outcome = under(Plan(Rung.DYNAMO), agrees(product, torch.eye(2)))[1]
    assert {f"the setting {s.name}" for s in SETTINGS if objection(s)} == set(outcome.unavailable)
    assert len(outcome.unavailable) <= 2


def test_wrong_settings_are_objected_to():
    assert "Did you mean inductor.split_reductions?" in objection(Setting("inductor.split_reduction", False))
    assert "of type bool" in objection(Setting("inductor.split_reductions", "no"))


def twice():
    for _ in range(2):
        torch._dynamo.reset()
        torch.compile(product)(torch.eye(2))
    return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]


def test_the_graph_caches_are_off_unless_asked_for(under, places):
    assert under(Plan(), twice)[0] == (0, 0)
    assert not list(Path(places.graphs).rglob("*"))


def test_one_graph_cache_can_be_switched_off(under, places, tmp_path):
    cached = Plan(caches=Caches.EMPTY)
    hits, outcome = under(cached, twice)
    assert hits == (1, 1)
    Path(places.graphs).rename(tmp_path / "used")
    assert under(cached.without([named(outcome, Kind.CACHE, "AOTAutograd").id]), twice)[0] == (0, 1)


def test_the_first_run_reads_the_users_entries_and_writes_none(under, places):
    under(AS_IT_IS, twice)
    user = Path(places.graphs).rename(places.users_cache)
    before = sorted(user.rglob("*"))

    def run():
        torch.compile(lambda x: x @ x.t())(torch.eye(2))
        return twice()

    assert under(AS_IT_IS, run)[0][0] == 2
    assert sorted(user.rglob("*")) == before


def test_a_hook_that_does_not_fit_is_reported(under, monkeypatch):
    monkeypatch.delattr(resolve("torch._inductor.scheduler:Scheduler"), "create_foreach_nodes")
    outcome = under(Plan(Rung.DYNAMO), agrees(product, torch.eye(2)))[1]
    assert any(what.startswith("fusions: this torch has no") for what in outcome.unavailable)


def test_a_function_with_other_parameters_does_not_fit():
    with pytest.raises(UnavailableError, match="takes"), wrapped("textwrap:dedent", print, takes=("string",)):
        pass


def test_every_patch_is_undone(places):
    names = ("_dynamo.eval_frame", "_dynamo.convert_frame", "_inductor.compile_fx", "_inductor.graph:GraphLowering")
    holders = [resolve(f"torch.{name}") for name in (*names, "_inductor.scheduler:Scheduler", "_inductor.codecache")]

    def state():
        kernels = dict(torch.ops.aten.dropout.default.py_kernels)
        return [{name: id(value) for name, value in vars(holder).items()} for holder in holders], kernels

    with hooks.in_force(Plan(), places, lambda event: None):
        pass
    before = state()
    with hooks.in_force(Plan(), places, lambda event: None):
        assert state() != before
    assert state() == before
    assert config.fx_graph_cache


def test_replacing_an_inherited_method_leaves_no_trace():
    import collections

    with replaced("collections:UserList.__iter__", None):
        assert collections.UserList.__iter__ is None
    assert "__iter__" not in vars(collections.UserList)


@pytest.mark.parametrize(("plan", "hits"), [(AS_IT_IS, 2), (AS_IT_IS.cleared(), 1)])
def test_the_first_run_has_the_keys_of_a_plain_run(under, places, monkeypatch, plan, hits):
    with monkeypatch.context() as plain:
        plain.setenv("TORCHINDUCTOR_CACHE_DIR", places.users_cache)
        twice()
    (from_autograd, _), outcome = under(plan, twice)
    assert (from_autograd, outcome.refused) == (hits, plan.off)
    assert not outcome.of(Kind.PASS)
