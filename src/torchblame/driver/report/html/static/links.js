// What belongs together: source lines, the ops of each stage, the leaves of the schedule, and kernels.

const STAGES = [["dynamo", "Dynamo"], ["joint", "AOT joint"], ["aot", "AOT"], ["post_grad", "Post-grad"]];

const lineKey = (source) => `${source.line}:${source.file}`;
const sourcesOf = (fx, op) => (op.place === undefined ? [] : fx.places[op.place]);
const leavesOf = (node) => (node.members ? node.members.flatMap(leavesOf) : [node]);

// A pass may leave behind an op that reads nothing, and that nothing reads.
function isLeftOver(fx, op) {
  fx.read ??= new Set(fx.ops.flatMap((each) => each.inputs ?? []));
  return !op.inputs && fx.read.size > 0 && !fx.read.has(op.name);
}

class Links {
  // `part` is missing for a graph that never reached AOTAutograd.
  constructor(graph, part) {
    const stages = { dynamo: graph.dynamo, joint: graph.joint, aot: part?.aot, post_grad: part?.post_grad };
    this.stages = Object.fromEntries(Object.entries(stages).filter(([, fx]) => fx?.ops));
    this.kernels = part?.kernels ?? [];
    this.schedules = part?.schedules ?? {};
    const nodes = Object.values(this.schedules).flatMap((schedule) => schedule.nodes);
    this.leaves = new Map(nodes.flatMap(leavesOf).map((leaf) => [leaf.name, leaf]));
    const own = [stages.aot, stages.post_grad].filter(Boolean);
    const places = (own.length ? own : [stages.dynamo]).flatMap((fx) => fx?.places ?? []);
    this.lines = new Set(places.flat().map(lineKey));
  }

  ofLine(key) {
    const ops = this.#opsWhere((fx, op) => sourcesOf(fx, op).some((source) => lineKey(source) === key));
    return { ...this.#completed(ops), lines: new Set([key]) };
  }

  // Ops of other stages are related through the op of Dynamo's that they all came from.
  ofOps(stage, names, leaves) {
    const chosen = new Set(names);
    const own = (this.stages[stage]?.ops ?? []).filter((op) => chosen.has(op.name));
    const origins = new Set(own.map((op) => op.origin).filter(Boolean));
    const orphans = new Set(own.filter((op) => !op.origin).map((op) => op.name));
    const ops = this.#opsWhere((fx, op) => (origins.has(op.origin) || orphans.has(op.name)) && !isLeftOver(fx, op));
    ops[stage] = chosen;
    const lines = own.flatMap((op) => sourcesOf(this.stages[stage], op).slice(0, 1)).map(lineKey);
    return { ...this.#completed(ops, leaves), lines: new Set(lines) };
  }

  ofLeaves(names) {
    return this.ofOps("post_grad", names.flatMap((name) => this.leaves.get(name)?.ops ?? []), new Set(names));
  }

  // The leaves that stand for these ops. If all were inlined into other leaves, then those.
  leavesFor(ops) {
    const all = [...this.leaves.values()].filter((leaf) => leaf.ops?.some((name) => ops.has(name)));
    const own = all.filter((leaf) => ops.has(leaf.ops[0]));
    return new Set((own.length ? own : all).map((leaf) => leaf.name));
  }

  #opsWhere(test) {
    const named = (fx) => new Set(fx.ops.filter((op) => test(fx, op)).map((op) => op.name));
    return Object.fromEntries(Object.entries(this.stages).map(([stage, fx]) => [stage, named(fx)]));
  }

  #completed(ops, known) {
    const computes = (leaf) => leaf.ops?.some((name) => ops.post_grad?.has(name));
    const leaves = known ?? new Set([...this.leaves.values()].filter(computes).map((leaf) => leaf.name));
    const kernels = this.kernels.flatMap((kernel, index) => (kernel.nodes.some((name) => leaves.has(name)) ? [index] : []));
    return { ops, leaves, kernels: new Set(kernels) };
  }
}
