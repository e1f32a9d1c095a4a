"""Boxes and folds, on schedules made by hand."""

from torchblame.driver.report.pictures.dot import dot_of
from torchblame.driver.report.pictures.folding import MOST_LOOSE, picture_of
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
    dot = dot_of(picture([Node("all", NodeKind.FOREACH, "Foreach", tuple(pairs))], calls(600)), "step")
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
    dot = dot_of(drawn, "step")
    assert all(text in dot for text in ("29 more parameters", "layer1.weight", "to layer29.weight"))
    assert dot.count("<table") == 2


def test_a_long_graph_that_never_repeats_is_cut_into_sections():
    count = 2 * MOST_LOOSE
    (fold,) = picture(chain(count), calls(count)).folds
    assert [index for section in fold.sections for index in section.boxes] == list(range(count))
