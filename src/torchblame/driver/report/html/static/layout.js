// Draws boxes and arrows. To dagre a fusion group is one node, and its members are rows inside it.

const LETTER = 7.25, ROW = 22, TITLE = 19, PAD = 6, GUTTER = 14;

function measured(box) {
  const gutter = box.rows.some((row) => row.after?.length) ? GUTTER : 0;
  const rows = box.rows.map((row) => row.label.length + (row.value ? row.value.length + 2 : 0));
  const letters = Math.max(box.title.length * 0.93, (box.note?.length ?? 0) * 0.93, ...rows);
  const top = box.title ? TITLE : 3;
  return { gutter, top, width: letters * LETTER + 4 * PAD + gutter, height: top + box.rows.length * ROW + (box.note ? TITLE : 3) };
}

function drawnRow(row, index, { gutter, top, width }) {
  const y = top + index * ROW, left = PAD + gutter;
  return svg("g", { class: "row", "data-row": index },
    svg("rect", { x: left, y, width: width - left - PAD, height: ROW - 2, rx: 3 }),
    svg("text", { x: left + PAD, y: y + 14 }, row.label),
    svg("text", { class: "minor", x: width - 2 * PAD, y: y + 14, "text-anchor": "end" }, row.value),
    (row.after ?? []).map((earlier) => {
      const from = top + earlier * ROW + 13, bend = left - Math.min(22, 6 + 4 * (index - earlier));
      return svg("path", { class: "edge", d: `M${left} ${from}C${bend} ${from} ${bend} ${y + 7} ${left} ${y + 7}` });
    }));
}

function drawnBox(key, box, at) {
  const frame = (offset) => svg("rect", { x: offset, y: offset, width: at.width, height: at.height, rx: box.kind === "input" ? 14 : 7 });
  const group = (box.rows.length > 1 && box.kind !== "fold") || box.kind === "foreach" ? " group" : "";
  return svg("g", { class: `box ${box.kind}${group}`, "data-box": key, transform: `translate(${at.x - at.width / 2} ${at.y - at.height / 2})` },
    box.kind === "fold" && [frame(8), frame(4)],
    frame(0),
    svg("text", { class: "title", x: 2 * PAD, y: 13.5 }, box.title),
    box.rows.map((row, index) => drawnRow(row, index, at)),
    box.note && svg("text", { class: "title", x: 2 * PAD, y: at.height - 7 }, box.note));
}

function drawnEdge(points) {
  const [before, end] = points.slice(-2);
  const curves = points.slice(1, -1).map((point, index) => {
    const next = points[index + 2];
    return `Q${point.x} ${point.y} ${(point.x + next.x) / 2} ${(point.y + next.y) / 2}`;
  });
  const angle = (Math.atan2(end.y - before.y, end.x - before.x) * 180) / Math.PI;
  return [
    svg("path", { class: "edge", d: `M${points[0].x} ${points[0].y}${curves.join("")}L${end.x} ${end.y}` }),
    svg("path", { class: "arrow", d: "M0 0L-7 3.5V-3.5Z", transform: `translate(${end.x} ${end.y}) rotate(${angle})` }),
  ];
}

// `boxes` maps keys to boxes in running order, and `edges` are pairs of keys.
// Each entry of `placed` has a centre, a size and an element.
function laidOut(boxes, edges) {
  const graph = new dagre.graphlib.Graph({ multigraph: true }).setGraph({ nodesep: 18, edgesep: 8, ranksep: 32 });
  // dagre keeps nodes in plain objects, where a name such as `constructor` is taken.
  const id = (key) => `#${key}`;
  for (const [key, box] of boxes) graph.setNode(id(key), measured(box));
  // Folding can make a cycle. Left to itself, dagre may break it so that the end of the program comes out on top.
  const order = new Map([...boxes.keys()].map((key, index) => [key, index]));
  for (const [source, target] of edges.filter(([source, target]) => source !== target)) {
    const back = order.get(source) > order.get(target), [upper, lower] = back ? [target, source] : [source, target];
    graph.setEdge(id(upper), id(lower), { back }, String(back));
  }
  if (boxes.size) dagre.layout(graph);
  const placed = new Map([...boxes].map(([key, box]) => {
    const at = graph.node(id(key));
    return [key, { ...at, element: drawnBox(key, box, at) }];
  }));
  const arrows = graph.edges().map((edge) => graph.edge(edge)).map(({ back, points }) => drawnEdge(back ? points.reverse() : points));
  const { width = 0, height = 0 } = graph.graph();
  return { placed, width, height, element: svg("g", {}, arrows, [...placed.values()].map((at) => at.element)) };
}
