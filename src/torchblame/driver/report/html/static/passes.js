// What a pass changed: the ops that it touched and their neighbours, before and after.

const MOST_DRAWN_OPS = 60;
const SIGNS = { removed: "−", added: "+", changed: "~" };

function opsDrawing(ops, stateOf, label) {
  const shortened = (text) => (text.length > 32 ? `…${text.slice(-31)}` : text);
  const boxes = new Map(ops.map((op) => [op.name, {
    kind: stateOf(op) || (op.kind ? "input" : "plain"),
    title: op.kind ? "" : `${op.name}${stateOf(op) && ` · ${stateOf(op)}`}`,
    rows: [{ label: shortened(op.target), value: shortened(op.value ?? "") }],
  }]));
  const edges = ops.flatMap((op) => (op.inputs ?? []).filter((name) => boxes.has(name)).map((name) => [name, op.name]));
  const viewport = new Viewport(label);
  viewport.show(laidOut(boxes, edges));
  requestAnimationFrame(() => viewport.open(viewport.drawing.placed.get(ops.find(stateOf)?.name)));
  return viewport.element;
}

function passSide(title, fx, other, touched, ownState) {
  const ops = fx?.ops ?? [], others = new Set((other?.ops ?? []).map((op) => op.name));
  const stateOf = (op) => (touched.has(op.name) ? (others.has(op.name) ? "changed" : ownState) : "");
  const line = (op) => html("div", { class: `line ${stateOf(op)}` },
    html("span", { class: "number" }, SIGNS[stateOf(op)]), opText(op),
    sourcesOf(fx, op).slice(0, 1).map((source) => html("span", { class: "c" }, `  # ${baseName(source.file)}:${source.line}`)));
  return html("figure", { class: "card" }, html("figcaption", {}, title),
    Math.max(ops.length, others.size) <= MOST_DRAWN_OPS && opsDrawing(ops, stateOf, `${title} the pass`),
    html("div", { class: "code", tabindex: 0 }, ops.map(line)));
}

function passChange(run) {
  const touched = new Set(run.touched);
  return touched.size > 0 && html("div", { class: "change pair" },
    passSide("Before", run.before, run.after, touched, "removed"), passSide("After", run.after, run.before, touched, "added"));
}

function passCaption(run) {
  const where = run.part ? `${run.phase}, ${run.part}` : run.phase;
  return `${where}: ${counted(run.touched?.length ?? 0, "op")} touched${run.finished === false ? ", and then it raised" : ""}`;
}

function guiltyPass(run) {
  return [html("p", {}, html("code", {}, run.name), ` (${passCaption(run)})`), passChange(run)];
}

function passList(graph) {
  const runs = graph.passes, did = (run) => run.touched || run.finished === false;
  const entry = (run) => {
    const details = html("details", { class: "entry" }, html("summary", {}, html("code", {}, run.name), html("span", {}, passCaption(run))));
    details.addEventListener("toggle", () => filled(details, {}, [passChange(run)]), { once: true });
    return details;
  };
  const idle = [...new Set(runs.filter((run) => !did(run)).map((run) => `${run.name} (${run.phase})`))];
  const none = runs.length ? `No pass changed the graph of ${graph.function}.` : `No pass was recorded for ${graph.function}.`;
  return [
    runs.some(did) ? html("div", { class: "card" }, runs.filter(did).map(entry)) : html("p", { class: "quiet" }, none),
    idle.length > 0 && html("details", {}, html("summary", {}, `${idle.length} changed no op`), html("p", { class: "quiet" }, idle.join(", "))),
  ];
}
