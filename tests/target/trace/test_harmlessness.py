"""Tracing neither breaks nor changes a compile."""

import multiprocessing
import os
import re
import time
from contextlib import ExitStack

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.graph import GraphLowering

import torchblame
from torchblame.driver.report import html, tracefiles
from torchblame.target.patching import wrapped
from torchblame.target.trace import fx, kernels, schedules


def noisy(x):
    return torch.nn.functional.dropout(x.sin(), 0.5).sum(1)


def double(x):
    return torch.compile(lambda x: x * 2, backend="aot_eager")(x)


@pytest.mark.hooks
def test_results_and_code_are_the_same_and_a_warm_cache_hides_nothing(traced, monkeypatch):
    results, modules = [], []
    # torch numbers the graphs of a process, and writes that number into a comment.
    monkeypatch.setattr(GraphLowering, "save_output_code", lambda code: modules.append(re.sub("# AOT ID.*", "", code)))

    def train():
        torch.manual_seed(0)
        compiled = torch.compile(noisy, dynamic=True)
        for rows in (4, 6):
            x = torch.rand(rows, 8, requires_grad=True)
            (y := compiled(x)).sum().backward()
            results.extend([y.tolist(), x.grad.tolist()])

    def untraced():
        torch.compiler.reset()
        hits = counters["inductor"]["fxgraph_cache_hit"]
        train()
        return counters["inductor"]["fxgraph_cache_hit"] - hits

    assert untraced() == 0
    trace = traced(train)
    assert results[:4] == results[4:]
    assert len(modules) == 4
    assert modules[:2] == modules[2:]
    assert [re.sub("# AOT ID.*", "", part.code) for part in trace.graphs[0].parts] == modules[:2]
    assert (trace.notes, trace.recompiles) == ((), ())
    assert untraced() == 2, "the cache was warm during the trace, and is in use again after it"


def test_a_failure_in_recording_becomes_a_note(traced, monkeypatch):
    def fail(*args, **kwargs):
        raise KeyError("surprise")

    monkeypatch.setattr(fx, "_value", fail)
    monkeypatch.setattr(schedules, "schedule_of", fail)
    monkeypatch.setitem(kernels._BACKENDS, "triton", "torch._inductor.codegen.triton:Renamed")
    x = torch.rand(4, 4)
    trace = traced(lambda: torch.testing.assert_close(torch.compile(torch.mm)(x, x), x @ x))
    notes = "\n".join(trace.notes)
    assert "Could not record triton kernels: UnavailableError" in notes
    assert re.search("Could not record Dynamo's graph of .*: KeyError: 'surprise'", notes)
    assert re.search("Could not record a schedule of .*: KeyError: 'surprise'", notes)
    assert "extern_kernels.mm" in trace.graphs[0].parts[0].code


def test_a_failure_in_drawing_costs_only_the_svg_files(traced, out, monkeypatch):
    monkeypatch.setattr(tracefiles, "svg_of", lambda drawing: 1 / 0)
    trace = traced(lambda: torch.compile(torch.mm)(torch.rand(4, 4), torch.rand(4, 4)))
    assert trace.notes == ("2 of 2 SVG files could not be drawn: ZeroDivisionError: division by zero",)
    assert len(list(out.glob("graphs/**/*.dot"))) == 2
    assert trace.notes[0] in (out / "report.html").read_text()


def test_a_failure_in_writing_is_a_warning_and_hides_no_exception(out, monkeypatch):
    monkeypatch.setattr(html, "_of_trace", lambda trace: 1 / 0)
    with pytest.warns(match="could not write the trace"), pytest.raises(KeyError, match="mine"), torchblame.trace(out):
        raise KeyError("mine")


def test_the_users_own_debug_output_goes_on_inside_the_block(traced, tmp_path):
    with torch._inductor.config.patch({"trace.enabled": True, "trace.debug_dir": str(tmp_path / "theirs")}):
        trace = traced(lambda: torch.compile(torch.mm)(torch.rand(4, 4), torch.rand(4, 4)))
    (theirs,) = tmp_path.glob("theirs/**/ir_post_fusion.txt")
    assert (trace.notes, trace.graphs[0].parts[0].post_fusion.readable) == ((), theirs.read_text())


def test_only_our_own_files_are_replaced(traced, out):
    traced(lambda: double(torch.ones(2)))
    (first,) = (out / "graphs").iterdir()
    (first / "mine.txt").write_text("mine")
    trace = traced(lambda: None)
    assert "torch.compiler.reset()" in trace.notes[0]
    assert os.listdir(first) == ["mine.txt"]

    (out / "report.html").write_text("edited")
    with pytest.raises(ValueError, match=r"report\.html was not written by torchblame"), torchblame.trace(out):
        pytest.fail("the block must not run")
    assert (out / "report.html").read_text() == "edited"


@pytest.mark.hooks
def test_a_program_that_saves_its_cache_or_compiles_in_the_background_still_works(traced, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.fx_compile_async", True)
    saved = []

    def program():
        torch.compile(lambda x: x @ x)(torch.ones(2, 2))
        saved.append(torch.compiler.save_cache_artifacts())

    assert traced(program).graphs[0].parts[0].code
    assert saved[0][1].inductor_artifacts


def test_a_hook_that_is_put_on_inside_the_block_outlasts_it(out):
    calls = []
    with ExitStack() as lasting:
        with torchblame.trace(out):
            entry_point = "torch._dynamo.output_graph:OutputGraph._call_user_compiler"
            lasting.enter_context(wrapped(entry_point, lambda original, *args: calls.append(1) or original(*args)))
        torch.compile(lambda x: x + 3, backend="eager")(torch.ones(1))
    assert calls == [1]


def test_neither_an_edited_draft_nor_a_forked_worker_nor_another_rank_is_in_the_way(traced, out, monkeypatch):
    out.mkdir()
    (out / "issue.md").write_text("mine")
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True)
    try:
        traced(worker.start)
        with torchblame.trace(out):
            monkeypatch.setenv("RANK", "1")
            monkeypatch.setenv("WORLD_SIZE", "2")
            with torchblame.trace(out):
                pass
    finally:
        worker.kill()
    assert ((out / "rank-1" / "trace.json").exists(), (out / "issue.md").read_text()) == (True, "mine")


def test_an_error_that_utf8_cannot_hold_is_kept(traced):
    def program():
        raise ValueError("cannot read caf\udce9.jpg")

    assert traced(program, raises=ValueError).failure.message == "cannot read caf?.jpg"
