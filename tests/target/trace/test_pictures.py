"""Boxes, folds and their layout, on made-up schedules."""

from itertools import combinations, pairwise
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from torchblame.driver.report import tracefiles
from torchblame.driver.report.pictures.dot import dot_of
from torchblame.driver.report.pictures.drawing import drawing_of
from torchblame.driver.report.pictures.folding import MOST_LOOSE, picture_of
from torchblame.driver.report.pictures.layout import layout_of
from torchblame.driver.report.pictures.svg import svg_of
from torchblame.model.source import Source
from torchblame.model.trace import Buffer, FxGraph, Node, NodeKind, Op, OpKind, Part, Schedule, TracedGraph


def leaf(number, *reads, kind=NodeKind.PLAIN):
    writes = (Buffer(f"buf{number}", f"f32[{number + 1}]"),)
    return Node(f"op{number}", kind, "SchedulerNode", ops=(f"call{number}",), reads=reads, writes=writes)


def picture(nodes, ops, places=()):
    fx = FxGraph(tuple(ops), tuple(places))
    return picture_of(TracedGraph("f#0"), Part("forward", post_grad=fx), Schedule(tuple(nodes)))


def calls(count):
    return [Op(f"call{number}", "aten.exp.default") for number in range(count)]


def chain(count):
    return [leaf(number, f"buf{number - 1}") for number in range(count)]


def test_a_fused_node_shows_its_members_and_takes_their_edges():
    first, second, third, last = chain(4)
    drawn = picture([first, Node("op1_op2", NodeKind.FUSED, "FusedSchedulerNode", (second, third)), last], calls(4))
    assert drawn.boxes[1].title == "fused · 2 members"
    assert [(row.value, row.after) for row in drawn.boxes[1].rows] == [("f32[2]", ()), ("f32[3]", (0,))]
    assert drawn.edges == ((0, 1), (1, 2))


def test_a_foreach_node_of_hundreds_has_a_count_and_no_shape():
    pairs = [Node(f"pair{n}", NodeKind.FUSED, "FusedSchedulerNode", (leaf(n), leaf(n + 300))) for n in range(300)]
    dot = dot_of(drawing_of(picture([Node("all", NodeKind.FOREACH, "Foreach", tuple(pairs))], calls(600)), "step"))
    assert "foreach · 600 members" in dot
    assert "f32" not in dot
    assert dot.count("<tr>") == 2


def test_a_huge_fused_node_is_cut_short_and_loses_no_member():
    (box,) = picture([Node("all", NodeKind.FUSED, "FusedSchedulerNode", tuple(chain(50)))], calls(50)).boxes
    assert (len(box.rows), box.rows[-1].label) == (8, "and 43 more")
    assert sum(len(row.leaves) for row in box.rows) == 50


def test_like_layers_are_folded_and_an_unlike_one_is_not():
    places = [(Source("model.py", 1 + (n >= 6), module=f"blocks.{n // 2}.mlp"),) for n in range(8)]
    ops = [Op(f"call{number}", "aten.exp.default", place=number) for number in range(8)]
    (fold,) = picture(chain(8), ops, places).folds
    assert fold.noun == "layer"
    assert [(s.name, s.boxes) for s in fold.sections] == [(f"blocks.{n}", (2 * n, 2 * n + 1)) for n in range(3)]


def test_the_same_work_on_many_parameters_is_folded():
    parameters = [Op(f"arg{number}", f"layer{number}.weight", OpKind.PARAMETER) for number in range(30)]
    drawn = picture([leaf(number, f"arg{number}") for number in range(30)], [*parameters, *calls(30)])
    dot = dot_of(drawing_of(drawn, "step"))
    assert all(text in dot for text in ("29 more parameters", "layer1.weight", "to layer29.weight"))
    assert dot.count("<table") == 2


def test_a_long_graph_that_never_repeats_is_cut_into_sections():
    count = 2 * MOST_LOOSE
    (fold,) = picture(chain(count), calls(count)).folds
    assert [index for section in fold.sections for index in section.boxes] == list(range(count))


@st.composite
def graphs(draw):
    """The sizes of up to 12 boxes, and edges between them that may form cycles."""
    sizes = draw(st.lists(st.tuples(st.integers(20, 300), st.integers(20, 200)), max_size=12))
    names = [f"n{index}" for index in range(len(sizes))]
    pairs = [(one, other) for one in names for other in names if one != other]
    edges = draw(st.lists(st.sampled_from(pairs), unique=True, max_size=30)) if pairs else []
    return dict(zip(names, sizes, strict=True)), edges


def overlap(one, other):
    return all(one[axis] < other[axis + 2] - 1e-6 and other[axis] < one[axis + 2] - 1e-6 for axis in (0, 1))


@settings(deadline=None)
@given(graphs())
def test_boxes_stand_apart_and_each_edge_joins_its_two_and_crosses_none(graph):
    sizes, edges = graph
    layout = layout_of(sizes, edges)
    frames = {name: (x, y, x + sizes[name][0], y + sizes[name][1]) for name, (x, y) in layout.corners.items()}
    assert frames.keys() == sizes.keys()
    assert all(min(frame) > -1e-6 for frame in frames.values())
    assert all(right < layout.width + 1e-6 and bottom <= layout.height for _, _, right, bottom in frames.values())
    assert not any(overlap(one, other) for one, other in combinations(frames.values(), 2))
    for ends, route in zip(edges, layout.routes, strict=True):
        for name, (x, y) in zip(ends, (route[0], route[-1]), strict=True):
            left, top, right, bottom = frames[name]
            assert left < x < right and y in (top, bottom)
        for (x1, y1), (x2, y2) in pairwise(route):
            stretch = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
            assert not any(overlap(stretch, frame) for frame in frames.values())


def test_strands_that_need_not_cross_do_not():
    corners = layout_of(dict.fromkeys("abcd", (50, 20)), [("a", "d"), ("b", "c")]).corners
    assert (corners["a"][0], corners["b"][0]) == (corners["d"][0], corners["c"][0])


def test_an_svg_has_every_box_and_edge_with_the_input_on_top():
    drawn = picture([leaf(0, "arg"), *chain(3)[1:]], [Op("arg", "x", OpKind.INPUT), *calls(3)])
    root = ElementTree.fromstring(svg_of(drawing_of(drawn, "step")))
    boxes = [list(box.itertext()) for box in root.findall(".//*[@class='node']")]
    assert boxes == [["x"], *([f"op{number}", f"exp  f32[{number + 1}]"] for number in range(3))]
    assert [edge.get("stroke-dasharray") for edge in root.findall(".//*[@class='edge']")] == [None] * 3


def test_when_time_is_up_only_the_svg_files_are_missing(sample, monkeypatch):
    every, _ = tracefiles.files_of(sample)
    monkeypatch.setattr(tracefiles, "PATIENCE", 0)
    files, note = tracefiles.files_of(sample)
    assert set(files) == {path for path in every if not path.endswith(".svg")}
    assert note.endswith("SVG files could not be drawn: drawing took more than 0 s")
