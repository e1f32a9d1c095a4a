// What answers to a search: an op by its name in any stage, by its module, or by its line and the text of that.

function opsMatching(links, query) {
  const hit = (...texts) => texts.some((text) => text?.toLowerCase().includes(query));
  const isMatch = (fx, op) => !op.kind && (hit(op.name, op.target) || sourcesOf(fx, op).slice(0, 1)
    .some((source) => hit(source.module, `${baseName(source.file)}:${source.line}`)));
  const inText = (fx, op) => sourcesOf(fx, op).slice(0, 1).some((source) => hit(source.text));
  const where = (test) => Object.entries(links.stages)
    .map(([stage, fx]) => [stage, fx.ops.filter((op) => test(fx, op)).map((op) => op.name)]).filter(([, names]) => names.length);
  const found = where(isMatch);
  return found.length ? found : where(inText);
}

// The indices of the scheduler's nodes that compute such an op, or that have such a name, buffer or kernel.
function nodesMatching(links, schedule, query) {
  const hit = (...texts) => texts.some((text) => text?.toLowerCase().includes(query));
  const ops = new Set(opsMatching(links, query).flatMap(([stage, names]) => [...(links.ofOps(stage, names).ops.post_grad ?? [])]));
  const launched = new Set(links.kernels.filter((kernel) => kernel.name.toLowerCase() === query).flatMap((kernel) => kernel.nodes));
  const isMatch = (leaf) => launched.has(leaf.name) || leaf.ops?.some((name) => ops.has(name))
    || hit(leaf.name, ...(leaf.writes ?? []).map((buffer) => buffer.name));
  return (schedule?.nodes ?? []).flatMap((node, index) => {
    const box = schedule.picture.boxes[index];
    return hit(box.title, ...box.reads) || leavesOf(node).some(isMatch) ? [index] : [];
  });
}
