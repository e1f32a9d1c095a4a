"""report.html in headless Chromium. The `opened` fixture fails a test on any console message or request."""

from pathlib import Path

import pytest

from torchblame.driver.report.html import PageFacts, page
from torchblame.model.checks.kernels import KernelError
from torchblame.model.decisions.kinds import Kind
from torchblame.model.diagnosis import Culprit, Diagnosis, Verdict
from torchblame.model.source import Source
from torchblame.model.trace import Buffer, FxGraph, Node, NodeKind, Op, Part, Schedule, Trace, TracedGraph

LINE = "gate = torch.sigmoid(h)"


@pytest.fixture
def show(opened, tmp_path):
    def write_and_open(trace, *culprits, **scripts):
        diagnosis = Diagnosis(verdict=Verdict.FAULT, summary="wrong result", culprits=culprits)
        findings = PageFacts(diagnosis, Path("out"), scripts=scripts) if culprits else None
        (tmp_path / "report.html").write_bytes(page(trace, findings))
        return opened(tmp_path / "report.html")

    return write_and_open


def lit(report, pane):
    return report.locator(f"{pane} .lit").all_text_contents()


def layered(layers):
    """A chain of layers, each of which is an `exp` and a `neg`."""
    count = 2 * layers
    places = tuple((Source("model.py", 1 + n % 2, "x = f(x)", f"blocks.{n // 2}"),) for n in range(count))
    fx = FxGraph(tuple(Op(f"call{n}", ("aten.exp", "aten.neg")[n % 2], place=n) for n in range(count)), places)
    nodes = tuple(
        Node(f"op{n}", NodeKind.PLAIN, "SchedulerNode", (), (f"call{n}",), (f"buf{n - 1}",), (Buffer(f"buf{n}"),))
        for n in range(count)
    )
    part = Part("forward", post_grad=fx, post_fusion=Schedule(nodes))
    return Trace(graphs=(TracedGraph("f#0", function="f", dynamo=fx, parts=(part,)),))


def test_a_source_line_an_op_and_a_kernel_each_light_the_other_two(show, sample):
    report = show(sample)
    report.select_option("#part", label="0. Gate.forward: forward")
    extern, generated = (kernel.name for kernel in sample.graphs[0].parts[0].kernels)

    report.locator("#kernels [role=option]", has_text=extern).click()
    assert ["self.up(x)" in line for line in lit(report, "#source")] == [True]
    assert any("aten.addmm" in op for op in lit(report, "#ops"))

    report.locator("#source [role=option]", has_text=LINE).click()
    assert ["aten.sigmoid" in op for op in lit(report, "#ops")] == [True]
    assert lit(report, "#kernels") == [f"2{generated}"]
    assert 'extern "C"' in report.text_content("#details")
    assert report.locator("#schedule .box.fused.lit .row.lit").count() >= 1

    report.locator("#ops [role=option]", has_text="aten.addmm").click()
    assert ["self.up(x)" in line for line in lit(report, "#source")] == [True]
    assert lit(report, "#kernels") == [f"1{extern}"]
    assert f"{extern}(" in report.text_content("#details")


def test_every_graph_and_stage_can_be_shown_at_laptop_width(show, sample):
    report = show(sample)
    for part in range(report.locator("#part option").count()):
        report.select_option("#part", index=part)
        for menu in ("#stage", "#fusion"):
            for choice in range(report.locator(f"{menu} option").count()):
                report.select_option(menu, index=choice)
                assert report.locator("#ops [role=option]").count()
                assert report.locator("#schedule .box").count()
    assert report.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_by_keyboard_alone(show, sample):
    report = show(sample)
    stops = []
    while "kernels" not in stops:
        report.keyboard.press("Tab")
        stops.append(report.evaluate("document.activeElement.id || document.activeElement.ariaLabel"))
        assert len(stops) < 40
    assert {"theme", "part", "source", "ops", "search", "Scheduler graph"} <= set(stops)
    report.keyboard.press("Home")
    before = lit(report, "#source")
    report.keyboard.press("ArrowDown")
    assert lit(report, "#source") != before

    report.focus("#schedule [role=application]")
    views = []
    for key in ("ArrowLeft", "+", "0"):
        report.keyboard.press(key)
        views.append(report.get_attribute("#schedule [role=application] > g", "transform"))
    assert len(set(views)) == 3


def test_layers_are_folded_and_search_unfolds_them(show):
    report = show(layered(30))
    assert report.locator("#schedule .box").count() == 3
    assert "+ 29 more layers" in report.text_content("#schedule .box.fold")
    report.keyboard.press("/")
    report.keyboard.insert_text("blocks.17")
    assert report.text_content("#matches") == "1 of 2"
    assert "op34" in report.text_content("#schedule .box.current")
    report.fill("#search", "no such thing")
    assert report.text_content("#matches") == "no match"


def test_the_graph_opens_at_the_culprit(show):
    culprit = Culprit(Kind.LOWERING, "aten.neg", ("aten.neg",), (Source("model.py", 2, "x = f(x)", "blocks.17"),))
    report = show(layered(30), culprit)
    guilty = report.locator("#schedule .box.guilty")
    assert "op35" in guilty.text_content()
    box, pane = guilty.bounding_box(), report.locator("#schedule").bounding_box()
    assert pane["y"] < box["y"] < pane["y"] + pane["height"] - box["height"]
    assert "x = f(x)" in report.text_content("#verdict .guilty")


def test_copying_and_the_two_themes(show):
    code = 'import torch\n\nif 1 < 2:\n    print("&")\n'
    report = show(None, Culprit(Kind.PASS, "mine"), **{"repro.py": code})
    report.get_by_label("Copy repro.py").click()
    report.get_by_text("Copied").wait_for()
    assert report.evaluate("navigator.clipboard.readText()") == code

    def background():
        return report.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    report.emulate_media(color_scheme="dark")
    assert background() != light
    report.click("#theme")
    assert background() == light


@pytest.mark.parametrize(("errors", "said"), [((0, 1e-7, 0.5), "kernel is number 3"), ((0,), "No kernel is off")])
def test_the_plot_of_error_per_kernel(opened, tmp_path, errors, said):
    kernels = tuple(KernelError(f"kernel{n}", (), (), error, wrong=error > 0.1) for n, error in enumerate(errors))
    diagnosis = Diagnosis(verdict=Verdict.FAULT, summary="wrong result", kernels=kernels)
    (tmp_path / "report.html").write_bytes(page(None, PageFacts(diagnosis, tmp_path)))
    report = opened(tmp_path / "report.html")
    assert said in report.text_content("#errors p")
    depths = [float(mark.get_attribute("cy")) for mark in report.locator("#errors circle").all()]
    assert (len(set(depths)), depths) == (len(errors), sorted(depths, reverse=True))
