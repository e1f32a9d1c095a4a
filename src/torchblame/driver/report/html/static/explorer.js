// Joins the panes: whatever is chosen in one is lit in all the others.

const FUSION_STAGES = [["post_fusion", "After fusion"], ["pre_fusion", "Before fusion"]];
const MOST_LISTED = { parameter: 0, input: 8, getitem: 200 }, LONGEST_RUN = 12;
const NUMBERED = /_\d+$/;
const NOTHING = { lines: new Set(), ops: {}, leaves: new Set(), kernels: new Set() };

class Explorer {
  constructor(data) {
    this.data = data;
    this.units = data.graphs.flatMap((graph) => (graph.parts.length ? graph.parts : [undefined])
      .map((part) => ({ graph, part, links: new Links(graph, part) })));
    this.source = new List(byId("source"), (key) => this.#chooseLine(key));
    this.ops = new List(byId("ops"), (name) => this.#select(this.unit.links.ofOps(byId("stage").value, [name]), { op: name }));
    this.kernels = new List(byId("kernels"), (index) => this.#chooseKernel(index));
    this.schedule = new Schedule(byId("schedule"), (node, leaves) => this.#select(this.unit.links.ofLeaves(leaves), { node }));
    this.#listen();
    this.#showSource();
    offer(byId("part"), this.units.map((unit, index) => [index, this.#title(unit)]));
    this.#restore();
    this.isStarted = true;
  }

  #restore() {
    this.#open(this.units[address.get("graph")] ?? this.#firstUnit());
    const shows = (menu) => [...byId(menu).options].some((option) => option.value === address.get(menu));
    for (const menu of ["stage", "fusion"].filter(shows)) {
      byId(menu).value = address.get(menu);
      byId(menu).dispatchEvent(new Event("change"));
    }
    byId("search").value = address.get("search") ?? "";
    if (address.get("search")) this.#search();
    const [line, file] = (address.get("line") ?? "").split("-"), { links } = this.unit;
    const key = lineKey({ file: this.data.files[file]?.file, line });
    if (this.source.rows.has(key)) this.#chooseLine(key);
    else if (this.ops.rows.has(address.get("op"))) this.ops.choose(address.get("op"));
    else if (links.kernels[address.get("kernel")]) this.#chooseKernel(Number(address.get("kernel")));
    else if (this.#shown?.nodes[address.get("node")]) this.schedule.goTo(Number(address.get("node")));
  }

  // A line is written as its number and the index of its file, so that the address holds no path.
  #remember({ line, op, kernel, node }) {
    if (!this.isStarted) return;
    const place = line && this.data.files.findIndex(({ file }) => line.slice(line.indexOf(":") + 1) === file);
    const menus = { graph: byId("part").value, stage: byId("stage").value, fusion: byId("fusion").value };
    address.set({ at: "explorer", ...menus, search: byId("search").value, line: line && `${parseInt(line)}-${place}`, op, kernel, node });
  }

  #listen() {
    // An op belongs to its stage, and a node to its schedule, so neither stays chosen when that changes.
    const keepingSelection = (show, lost) => () => { show(); this.#select(this.selection, { ...this.chosen, [lost]: undefined }); };
    byId("part").addEventListener("change", () => this.#open(this.units[byId("part").value]));
    byId("stage").addEventListener("change", keepingSelection(() => this.#showOps(), "op"));
    byId("fusion").addEventListener("change", keepingSelection(() => this.#showSchedule(), "node"));
    byId("module").addEventListener("click", () => refill(byId("details"), html("h3", {}, "output_code.py"), colouredCode(this.unit.part.code)));
    for (const link of document.querySelectorAll("[data-line]")) link.addEventListener("click", () => this.#chooseLine(link.dataset.line));
    byId("search").addEventListener("input", () => this.#search());
    byId("search").addEventListener("keydown", (event) => event.key === "Enter" && this.#nextMatch(event.shiftKey ? -1 : 1));
    addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target === byId("search")) return;
      event.preventDefault();
      byId("search").focus();
    });
  }

  #title({ graph, part }) {
    const ending = graph.discarded ? " (discarded)" : graph.failure ? " (failed)" : "";
    return `${this.data.graphs.indexOf(graph)}. ${graph.function}${part ? `: ${part.name}` : ""}${ending}`;
  }

  #isFocus({ graph, part }) {
    const { focus, graphs } = this.data;
    return focus && graph === graphs[focus.graph] && part === graph.parts[focus.part];
  }

  // The culprit's graph, or one that failed, or the largest. A recompile is often a little larger, and harder to read.
  #firstUnit() {
    const size = ({ graph, part }) => (graph.discarded ? 0 : graph.dynamo?.ops?.length ?? 0) * (part?.code ? 2 : 1);
    return this.units.find((unit) => this.#isFocus(unit)) ?? this.units.find(({ graph, part }) => graph.failure && !part?.code)
      ?? this.units.reduce((largest, unit) => (size(unit) > 1.25 * size(largest) ? unit : largest));
  }

  #open(unit) {
    const { graph, part, links } = (this.unit = unit), { focus } = this.data;
    this.guilty = this.#isFocus(unit) ? links.ofOps(focus.stage, focus.ops) : NOTHING;
    // Of what a rewrite matched, an op on another line that is still there was only read.
    const onLine = focus?.stage !== "post_grad" && this.data.blamed[0] && links.ofLine(lineKey(this.data.blamed[0])).ops.post_grad;
    this.guiltyLeaves = links.leavesFor(new Set([...(this.guilty.ops.post_grad ?? [])].filter((name) => !onLine || onLine.has(name))));
    byId("part").value = this.units.indexOf(unit);
    byId("stopped").hidden = !graph.failure;
    byId("stopped").textContent = `The compile stopped here: ${graph.failure}`;
    byId("module").hidden = !part?.code;
    const stages = STAGES.filter(([stage]) => links.stages[stage]);
    offer(byId("stage"), stages, this.#isFocus(unit) ? focus.stage : stages.at(-1)?.[0]);
    offer(byId("fusion"), FUSION_STAGES.filter(([stage]) => links.schedules[stage]), "post_fusion");
    this.#showOps();
    this.#showKernels();
    this.#showSchedule();
    refill(byId("pass-list"), passList(graph));
    const typical = this.schedule.typicalLeaves();
    if (this.#isFocus(unit)) {
      const guilty = links.ofOps(focus.stage, focus.ops, this.guiltyLeaves.size ? this.guiltyLeaves : undefined);
      this.#select({ ...guilty, lines: new Set([...this.data.blamed.map(lineKey), ...guilty.lines]) }, {});
    } else if (typical.length) this.#select(links.ofLeaves(typical), {});
    else {
      this.#select(NOTHING, {});
      this.source.scrollTo(links.lines);
    }
  }

  #showSource() {
    const blamed = new Set(this.data.blamed.map(lineKey));
    const compiled = new Set(this.units.flatMap((unit) => [...unit.links.lines, ...(unit.graph.dynamo?.places ?? []).flat().map(lineKey)]));
    this.source.show(() => this.data.files.map(({ file, name, lines }) => html("div", { role: "group", "aria-label": name },
      html("div", { class: "file", title: name }, name),
      lines.map(([line, tokens], index) => {
        const key = lineKey({ file, line });
        const attributes = { class: `line${blamed.has(key) ? " guilty" : ""}${index && lines[index - 1][0] !== line - 1 ? " gap" : ""}` };
        const children = [html("span", { class: "number" }, String(line)), html("span", {}, coloured(tokens))];
        return compiled.has(key) ? this.source.option(key, attributes, children) : html("div", attributes, children);
      }))));
  }

  #showOps() {
    const stage = byId("stage").value, ops = this.unit.links.stages[stage]?.ops ?? [], guilty = this.guilty.ops[stage];
    const row = (op) => this.ops.option(op.name, { class: guilty?.has(op.name) ? "line guilty" : "line" }, opText(op));
    const sort = (op) => op.kind ?? op.target, count = (kind) => ops.filter((op) => sort(op) === kind).length;
    const unlisted = Object.keys(MOST_LISTED).filter((kind) => count(kind) > MOST_LISTED[kind]);
    const note = `Not listed: ${unlisted.map((kind) => counted(count(kind), kind)).join(", ")}`;
    const remark = (text) => html("div", { class: "line c" }, text);
    // A foreach op may turn into one op for each of hundreds of tensors.
    const runs = [], isAlike = (one, other) => one?.target === other.target && one.place === other.place && !guilty?.has(other.name);
    for (const op of ops.filter((op) => !unlisted.includes(sort(op)))) isAlike(runs.at(-1)?.[0], op) ? runs.at(-1).push(op) : runs.push([op]);
    const rows = (run) => (run.length > LONGEST_RUN ? [row(run[0]), remark(`and ${run.length - 1} more like it`)] : run.map(row));
    this.ops.show(() => [unlisted.length > 0 && remark(note), runs.map(rows)]);
  }

  #showKernels() {
    const row = (kernel, index) => this.kernels.option(index,
      { class: kernel.nodes.some((name) => this.guiltyLeaves.has(name)) ? "line guilty" : "line", title: kernel.name },
      html("span", { class: "number" }, String(index + 1)),
      // A long name is cut in the middle, since only its end tells it from the others.
      html("span", { class: "stem" }, kernel.name.replace(NUMBERED, "")), kernel.name.match(NUMBERED)?.[0]);
    const { kernels } = this.unit.links;
    this.kernels.show(() => (kernels.length ? kernels.map(row) : empty("No kernel was recorded for this graph.")));
  }

  get #shown() {
    return this.unit.links.schedules[byId("fusion").value];
  }

  #showSchedule() {
    const whyNot = this.#shown ? "This graph needs no kernel." : `This graph never reached Inductor's scheduler. Its backend is ${this.unit.graph.backend}.`;
    this.schedule.show(this.#shown?.picture, this.guiltyLeaves, whyNot);
    byId("search").value = byId("matches").textContent = "";
    this.matches = [];
    this.elsewhere = undefined;
  }

  #chooseLine(key) {
    const has = (unit) => unit.links.lines.has(key), owner = has(this.unit) ? this.unit : this.units.find(has);
    if (owner && owner !== this.unit) this.#open(owner);
    this.#select(this.unit.links.ofLine(key), { line: key });
  }

  #chooseKernel(index) {
    this.#select(this.unit.links.ofLeaves(this.unit.links.kernels[index].nodes), { kernel: index });
  }

  #select(selection, chosen) {
    const { lines, ops, leaves, kernels } = (this.selection = selection), { links, part } = this.unit;
    this.#remember((this.chosen = chosen));
    const litOps = ops[byId("stage").value] ?? new Set();
    this.source.light(lines, chosen.line);
    this.ops.light(litOps, chosen.op);
    this.kernels.light(kernels, chosen.kernel);
    this.schedule.light(leaves);
    const counts = [counted(lines.size, "line"), counted(litOps.size, "op"), counted(kernels.size, "kernel call")];
    byId("status").textContent = selection === NOTHING ? "Choose a source line, an op, a node or a kernel." : `Lit: ${counts.join(", ")}`;
    const node = this.#shown?.nodes[chosen.node], kernel = links.kernels[this.kernels.cursor];
    const nothing = selection === NOTHING ? "The code of the chosen kernel appears here." : "No kernel computes this.";
    refill(byId("details"), node && nodeDetails(node, links), kernel ? kernelDetails(kernel, links, part.code, this.data.code) : empty(nothing));
    byId("details").scrollTo(0, 0);
  }

  #search() {
    const query = byId("search").value.trim().toLowerCase(), { links } = this.unit;
    this.matches = query ? nodesMatching(links, this.#shown, query) : [];
    this.schedule.mark(this.matches);
    this.elsewhere = undefined;
    byId("matches").textContent = "";
    this.#remember(this.chosen);
    if (this.matches.length || !query) return this.#showMatch(0);
    const [found] = opsMatching(links, query);
    if (found) this.#select(links.ofOps(...found), {});
    else this.elsewhere = this.units.find((unit) => opsMatching(unit.links, query).length);
    const other = this.elsewhere && `Enter: in ${this.#title(this.elsewhere)}`;
    byId("matches").textContent = found ? "in no kernel" : other ?? "no match";
  }

  #nextMatch(step) {
    if (!this.elsewhere) return this.#showMatch(this.match + step);
    const query = byId("search").value;
    this.#open(this.elsewhere);
    byId("search").value = query;
    this.#search();
  }

  #showMatch(position) {
    if (!this.matches.length) return;
    this.match = (position + this.matches.length) % this.matches.length;
    byId("matches").textContent = `${this.match + 1} of ${this.matches.length}`;
    this.schedule.goTo(this.matches[this.match]);
  }
}
