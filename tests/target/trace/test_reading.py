"""What a reader does with report.html, from the verdict to the kernel, with a mouse and by touch."""

import textwrap
from pathlib import Path

import pytest
import torch
from command_line import torchblame, write
from torch import nn

from torchblame.driver.report.html import PageFacts, page
from torchblame.model.checks.kernels import KernelError
from torchblame.model.decisions.kinds import Kind
from torchblame.model.diagnosis import Culprit, Diagnosis, Verdict

aten = torch.ops.aten
LINE = "gate = torch.sigmoid(h)"
PATTERN = """
    import torch
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunction, Ignored, KeywordArg, register_graph_pattern

    aten = torch.ops.aten
    ones = CallFunction(aten.full.default, Ignored(), Ignored(), dtype=Ignored(), layout=Ignored(), device=Ignored(),
                        pin_memory=Ignored(), _users=2)

    @register_graph_pattern(CallFunction(aten.maximum.default, KeywordArg("x"), ones), pass_dict=pass_patterns[1])
    def drop_floor(match, x):
        match.output_node().replace_all_uses_with(x)
        match.graph.erase_node(match.output_node())

    def model(x):
        floor = torch.arange(8).new_full((8,), 0.5, dtype=x.dtype)
        h = x.sin()
        h = torch.maximum(h, floor)  # guilty
        return h.cos(), floor

    torch.compile(model)(torch.linspace(-1, 1, 8))
"""
FAKE = """
    import torch

    @torch.library.custom_op("tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return (x * 2).t().contiguous().t()

    @twice.register_fake
    def promise(x):
        return x.new_empty(x.shape)

    torch.compile(lambda x: twice(x))(torch.ones(2, 3))
"""


def texts(report, selector):
    return report.locator(selector).all_text_contents()


def diagnosed(folder, script):
    write(folder / "job.py", textwrap.dedent(script))
    result = torchblame("run", "--reduce-seconds", "0.1", "job.py", cwd=folder)
    assert result.returncode == 1, result.stdout + result.stderr
    return folder / "torchblame-out" / "report.html"


@pytest.fixture
def blaming(sample, tmp_path):
    """The page of a fault in the sample's sigmoid."""
    fx = sample.graphs[0].parts[0].post_grad
    op = next(op for op in fx.ops if "sigmoid" in op.target)
    kernels = (KernelError("cpp_fused_" + "sigmoid_mul_" * 6, (op.target,) * 4, fx.sources(op), 0.5, wrong=True),)
    culprit = Culprit(Kind.LOWERING, op.target, (op.target,), fx.sources(op))
    diagnosis = Diagnosis(verdict=Verdict.FAULT, summary="wrong result", culprits=(culprit,), kernels=kernels)
    (path := tmp_path / "report.html").write_bytes(page(sample, PageFacts(diagnosis, Path("out"))))
    return path


@pytest.mark.usefixtures("used_before")
def test_a_pattern_opens_on_its_line_and_leads_to_the_users_own_kernel(opened, tmp_path):
    report = opened(diagnosed(tmp_path, PATTERN))
    assert "pattern" in report.text_content("h1")
    cursor = report.get_attribute("#source", "aria-activedescendant")
    assert "# guilty" in report.text_content(f"#{cursor}")
    assert any("aten.maximum" in op for op in texts(report, "#ops .guilty"))

    assert "off" not in report.text_content("#explorer > p.quiet:not(.keys)")
    report.locator("#source [role=option]", has_text="h.cos()").click()
    (kernel,) = texts(report, "#kernels .lit")
    assert "cpp_fused" in kernel and "sin" in kernel
    report.locator("#kernels .lit").click()
    assert any("h.cos()" in line for line in texts(report, "#source .lit"))


def test_an_assignment_to_a_row_leads_to_its_kernel(traced, opened, out):
    def store(table, x):
        row = x.tanh()
        table[1] = row
        return row.cos()

    traced(lambda: torch.compile(store)(torch.zeros(4, 8), torch.ones(8)))
    report = opened(out / "report.html")
    report.locator("#source [role=option]", has_text="table[1] =").click()
    (kernel,) = texts(report, "#kernels .lit")
    assert "cpp_fused" in kernel


def test_an_op_that_a_pass_left_behind_is_not_painted(opened, tmp_path):
    from torchblame.model.source import Source
    from torchblame.model.trace import FxGraph, Op, OpKind, Part, Trace, TracedGraph

    places = ((Source("m.py", 1, "ones = x.new_ones(4)"),), (Source("m.py", 2, "y = ones.cumsum(0)"),))
    full = Op("full", "aten.full", place=0, origin="ones")

    def graph(name, target, *inputs):
        last = Op(name, target, inputs=inputs, place=1, origin="y")
        return FxGraph((full, last, Op("output", "output", OpKind.OUTPUT, inputs=(name,))), places)

    part = Part("forward", aot=graph("cumsum", "aten.cumsum", "full"), post_grad=graph("iota", "prims.iota"))
    trace = Trace(graphs=(TracedGraph("f#0", function="f", dynamo=part.aot, parts=(part,)),))
    culprit = Culprit(Kind.PATTERN, "ones_cumsum", ("aten.cumsum", "aten.full"), (*places[1], *places[0]))
    diagnosis = Diagnosis(verdict=Verdict.FAULT, summary="wrong result", culprits=(culprit,))
    (path := tmp_path / "report.html").write_bytes(page(trace, PageFacts(diagnosis, tmp_path)))
    report = opened(path)
    assert [op.split()[0] for op in texts(report, "#ops .guilty")] == ["full", "cumsum"]
    assert "cumsum" in report.text_content("#" + report.get_attribute("#source", "aria-activedescendant"))
    report.select_option("#stage", "post_grad")
    assert [op.split()[0] for op in texts(report, "#ops .guilty")] == ["iota"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_chosen_line_looks_chosen_and_the_verdict_leads_to_it(opened, blaming, scheme):
    report = opened(blaming)
    report.emulate_media(color_scheme=scheme)

    def colour(text):
        row = report.locator("#source [role=option]", has_text=text)
        words = row.evaluate("row => getComputedStyle(row).backgroundColor")
        return [float(each) for each in words.partition("(")[2].rstrip(")").split(",")[:3]]

    chosen = colour(LINE)
    report.locator("#source [role=option]", has_text="self.up(x)").click()
    assert sum(abs(one - other) for one, other in zip(chosen, colour(LINE), strict=True)) > 60

    report.evaluate("scrollTo(0, 0)")
    report.locator("#verdict a.guilty").click()
    assert texts(report, "#source [aria-selected=true]")[0].endswith(LINE)
    assert report.locator("#explorer").bounding_box()["y"] < 100


@pytest.mark.parametrize("pane", ["#source", "#ops", "#kernels"])
def test_the_address_keeps_the_place(opened, blaming, pane):
    def place(report):
        menus = [report.input_value(menu) for menu in ("#part", "#stage", "#fusion")]
        theme = report.evaluate("document.documentElement.dataset.theme")
        return menus, theme, texts(report, ".list [aria-selected=true]"), texts(report, ".list .lit")

    report = opened(blaming)
    untouched = place(report)
    report.click("#theme")
    report.select_option("#part", index=1)
    report.select_option("#stage", "aot")
    report.select_option("#fusion", "pre_fusion")
    report.locator(f"{pane} [role=option]").last.click()
    chosen = place(report)
    assert chosen != untouched and chosen[2]
    assert "/" not in report.url.partition("#")[2]
    report.reload()
    report.wait_for_selector("[aria-busy]", state="detached")
    assert place(report) == chosen
    assert report.locator("#explorer").bounding_box()["y"] < 100


def test_search_knows_ops_as_the_user_wrote_them(traced, opened, out):
    def model(x, weight):
        return nn.functional.dropout(nn.functional.linear(x, weight), 0.5).cumsum(0).view(-1)

    traced(lambda: torch.compile(model)(torch.ones(4, 4), torch.ones(4, 4)))
    report = opened(out / "report.html")
    for word in ("cumsum", "dropout", "linear"):
        report.fill("#search", word)
        assert report.text_content("#matches").startswith("1 of "), word
        assert report.locator("#schedule .box.current").count() == 1


def test_torchs_own_modules_and_optimizers_have_their_own_names_lines_and_breaks(traced, opened, out):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    optimizer = torch.optim.Adam(model.parameters())

    def work():
        torch.compile(model, backend="aot_eager")(torch.ones(3, 4)).sum().backward()
        torch.compile(lambda: optimizer.step(), backend="aot_eager")()

    traced(work)
    report = opened(out / "report.html")
    names = texts(report, "#part option")
    assert [name.split()[1].rstrip(":") for name in names] == ["Sequential", "Sequential", "Adam.step"]
    for index, op, file in (
        (0, "aten.addmm", "linear.py"),
        (0, "aten.relu", "activation.py"),
        (2, "lerp|sqrt", "adam.py"),
    ):
        report.select_option("#part", index=index)
        report.locator("#ops [role=option]").locator(f"text=/{op}/").first.click()
        assert report.locator("#source [role=group]:has(.lit)").get_attribute("aria-label").endswith(file)
    breaks = texts(report, "#dynamo summary")
    assert breaks
    assert all("optimizer.py" in each and "torch's own code" in each for each in breaks), breaks


@pytest.mark.usefixtures("used_before")
def test_the_page_of_a_lying_fake_kernel_shows_it_and_how_to_mend_it(opened, tmp_path):
    report = opened(diagnosed(tmp_path, FAKE))
    assert any("register_fake" in line or "def promise" in line for line in texts(report, "#verdict .involved"))
    assert report.locator("#verdict dt", has_text="fix").count() == 1
    assert "fake_kernel:" not in report.inner_text("#verdict") + report.inner_text("#proof")


def test_a_pass_that_changes_a_dtype_shows_the_new_one_from_there_on(traced, opened, out):
    def narrow(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
            node.update_arg(1, torch.float16)

    with torch._inductor.config.patch(post_grad_custom_post_pass=narrow):
        traced(lambda: torch.compile(lambda x: x.double().sin().cos())(torch.ones(4)))
    report = opened(out / "report.html")
    report.locator("#pass-list summary", has_text="narrow").click()
    report.wait_for_selector("#pass-list .change")
    before, after = texts(report, "#pass-list .change .code")
    assert ("f64[4]" in before, "f16[4]" in before, "f64[4]" in after, "f16[4]" in after) == (True, False, False, True)
    report.select_option("#stage", "post_grad")
    assert report.locator("#ops [role=option]", has_text="aten.cos").text_content().endswith("f16[4]")


def test_on_a_phone(browser, blaming):
    context = browser.new_context(viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    report = context.new_page()
    report.goto(blaming.as_uri())
    report.wait_for_selector("[aria-busy]", state="detached")
    report.locator("#errors summary").tap()
    assert report.evaluate("document.documentElement.scrollWidth") <= 390
    cut_off = (
        "cells => cells.filter(c => c.getBoundingClientRect().right > 390 || c.scrollWidth > c.clientWidth).length"
    )
    assert report.locator("td").count() > 0
    assert report.locator("td").evaluate_all(cut_off) == 0

    graph, screen = report.locator("#schedule [role=application]"), context.new_cdp_session(report)
    graph.evaluate("graph => graph.scrollIntoView({block: 'center'})")
    box = graph.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def touch(*moments):
        for kind, points in (
            ("touchStart", moments[0]),
            *(("touchMove", each) for each in moments[1:]),
            ("touchEnd", ()),
        ):
            screen.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y} for x, y in points]}
            )

    def scale():
        return graph.evaluate("graph => graph.firstChild.transform.baseVal.consolidate().matrix.a")

    before, top = scale(), report.evaluate("scrollY")
    touch(*([(x - apart, y), (x + apart, y)] for apart in range(30, 100, 10)))
    assert scale() > 1.5 * before
    assert report.evaluate("[scrollY, visualViewport.scale]") == [top, 1]
    touch(*([(x, y + down)] for down in range(0, 160, 20)))
    report.wait_for_function(f"() => scrollY < {top} - 50")
    context.close()
