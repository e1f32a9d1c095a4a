// The pane that says what the chosen node is, and shows the code of its kernel.

const MOST_NAMED = 6;

function some(names) {
  const distinct = [...new Set(names)], more = distinct.length - MOST_NAMED;
  return distinct.slice(0, MOST_NAMED).join(", ") + (more > 0 ? ` and ${more} more` : "");
}

function nodeDetails(node, links) {
  const leaves = leavesOf(node), fx = links.stages.post_grad;
  const ops = new Map((fx?.ops ?? []).map((op) => [op.name, op]));
  const written = leaves.flatMap((leaf) => leaf.writes ?? []);
  const own = new Set(written.map((buffer) => buffer.name));
  const main = leaves.map((leaf) => ops.get(leaf.ops?.[0])).filter(Boolean);
  const shaped = (buffer) => `${buffer.name} ${buffer.value ?? ""}`.trim();
  const facts = [
    ["class", node.type],
    ["module", some(main.map((op) => sourcesOf(fx, op)[0]?.module).filter(Boolean))],
    ["reads", some(leaves.flatMap((leaf) => leaf.reads ?? []).filter((name) => !own.has(name))
      .map((name) => (ops.get(name)?.kind ? ops.get(name).target : name)))],
    ["writes", node.members ? "" : some(written.map(shaped))],
  ];
  const member = (leaf) => `${leaf.name}  ${ops.get(leaf.ops?.[0])?.target ?? ""} → ${(leaf.writes ?? []).map(shaped).join(", ")}`;
  return [
    html("h3", {}, node.name),
    html("dl", { class: "facts" }, facts.filter(([, value]) => value).map(([label, value]) => [html("dt", {}, label), html("dd", {}, value)])),
    node.members && html("details", {}, html("summary", {}, counted(leaves.length, "member")), html("pre", {}, leaves.map(member).join("\n"))),
  ];
}

function kernelDetails(kernel, links, module, codes) {
  const heading = html("h3", {}, kernel.name);
  if (kernel.language) return [heading, colouredCode(kernel.language === "cpp" ? narrowed(codes[kernel.code]) : codes[kernel.code])];
  // An extern kernel has no code of its own here, so its call in the generated module is shown.
  const buffers = kernel.nodes.flatMap((name) => links.leaves.get(name)?.writes ?? []).map((buffer) => buffer.name);
  const calls = module.split("\n").map((line) => line.trim()).filter((line) => line.includes(`${kernel.name}(`));
  const own = calls.filter((line) => buffers.some((name) => line.startsWith(`${name} =`) || line.endsWith(`out=${name})`)));
  return [heading, own.length ? html("pre", { class: "wrap" }, own.join("\n")) : empty("An extern kernel: Inductor calls it, and generates no code for it.")];
}
