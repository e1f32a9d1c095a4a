import pytest
from msgspec import structs

from torchblame.driver.report.html import speed_page
from torchblame.model.diagnosis import Verdict
from torchblame.model.speed.account import Phase
from torchblame.model.speed.diagnosis import Cost, SpeedDiagnosis, Spending


def test_the_bars_are_to_scale_and_a_costs_line_leads_into_the_explorer(sample, opened, tmp_path):
    places = sample.graphs[0].dynamo.places
    first, last = places[0][0], places[-1][0]
    assert first.line != last.line
    costs = Cost("recompile", "<b>n</b> changes", 6.0, (first,)), Cost("graph_break", "a break", 2.0, (last,))
    spending = Spending("step", (first,), 100, 3, {Phase.INDUCTOR: 6.0}, 1.0, 2.0)
    diagnosis = SpeedDiagnosis(verdict=Verdict.SLOW, summary="s", culprits=costs, spending=(spending,), job_seconds=12)
    (path := tmp_path / "report.html").write_bytes(speed_page(diagnosis, sample))
    page = opened(path)
    bar = page.locator("#time .bar").first
    widths = [part.bounding_box()["width"] / bar.bounding_box()["width"] for part in bar.locator("span").all()]
    assert widths == pytest.approx([6 / 12, 1 / 12, 2 / 12, 3 / 12], abs=0.01)
    assert page.locator("#costs h3").first.inner_text().startswith("<b>n</b> changes")
    page.locator("#costs a").last.click()
    assert page.locator("#source [aria-selected=true] .number").all_inner_texts() == [str(last.line)]


def test_passes_that_were_not_recorded_are_not_said_to_have_changed_nothing(sample, opened, tmp_path):
    trace = structs.replace(sample, graphs=tuple(structs.replace(graph, passes=()) for graph in sample.graphs))
    (path := tmp_path / "report.html").write_bytes(speed_page(SpeedDiagnosis(verdict=Verdict.SLOW, summary="s"), trace))
    opened(path).get_by_text("No pass was recorded").wait_for(timeout=10_000)
