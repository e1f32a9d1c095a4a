// The scheduler graph of the explorer: folding, highlights and search.

const leavesIn = (box) => box.rows.flatMap((row) => row.leaves);

class Schedule {
  // `choose` is given the index of a node, and the leaves of it that were picked.
  constructor(element, choose) {
    this.element = element;
    this.choose = choose;
    this.viewport = new Viewport("Scheduler graph", (key, row) => this.#pick(key, row));
    this.refold = button("Fold", "Fold the repeats again", () => this.#start());
    this.viewport.tools.prepend(this.refold);
    this.viewport.canvas.addEventListener("keydown", (event) => this.#key(event));
  }

  show(picture, guilty, whyNot) {
    this.picture = picture?.boxes.length ? picture : undefined;
    this.guilty = guilty;
    this.lit = new Set();
    this.matches = [];
    refill(this.element, this.picture ? this.viewport.element : empty(whyNot));
    if (!this.picture) return;
    this.folds = new Folds(picture);
    this.refold.hidden = !picture.folds.length;
    this.#start();
  }

  light(leaves) {
    if (!this.picture) return;
    this.lit = leaves;
    const indices = this.#holding(leaves);
    if (!indices.map(String).includes(this.current)) this.current = undefined;
    if (indices.length && this.current === undefined) this.#reveal(indices.find((i) => !this.folds.isHidden(i)) ?? indices[0]);
    this.#paint();
  }

  typicalLeaves() {
    return this.picture ? leavesIn(this.picture.boxes[this.#typical()]) : [];
  }

  mark(matches) {
    this.matches = matches;
    if (this.picture) this.#paint();
  }

  goTo(index) {
    this.#reveal(index);
    this.#pick(String(index));
  }

  #start() {
    const guilty = this.#holding(this.guilty);
    this.folds.reset(guilty);
    this.#draw();
    this.viewport.open(this.#placed(guilty.find((index) => !this.folds.isHidden(index)) ?? this.#typical()));
  }

  // With no culprit, the reader starts at the largest fusion in view, in what repeats if anything does.
  #typical() {
    const { boxes } = this.picture, isGenerated = (box) => !["input", "extern", "nop"].includes(box.kind);
    const worth = (index) => this.folds.isHidden(index) || !isGenerated(boxes[index]) ? 0
      : boxes[index].rows.length * (this.folds.home.has(index) ? 3 : 1);
    return [...boxes.keys()].reduce((best, index) => (worth(index) > worth(best) ? index : best));
  }

  #holding(leaves) {
    return this.picture.boxes.flatMap((box, index) => (leavesIn(box).some((name) => leaves.has(name)) ? [index] : []));
  }

  #placed(index) {
    return this.viewport.drawing.placed.get(this.view.keys[index]);
  }

  #reveal(index) {
    if (this.folds.isHidden(index)) {
      this.folds.unfold(this.folds.home.get(index));
      this.#draw();
    }
    this.viewport.reveal(this.#placed(index));
  }

  #draw() {
    this.current = undefined;
    this.view = this.folds.visible();
    this.viewport.show(laidOut(this.view.boxes, this.view.edges));
    const keys = this.#holding(this.guilty).map((index) => this.view.keys[index]);
    for (const { element, width } of [...new Set(keys)].map((key) => this.viewport.drawing.placed.get(key))) {
      element.append(svg("text", { class: "blame", x: width - 4, y: -4, "text-anchor": "end" }, "culprit"));
    }
    this.#paint();
  }

  #paint() {
    const keysOf = (indices) => new Set(indices.map((index) => this.view.keys[index]));
    const marks = {
      lit: keysOf(this.#holding(this.lit)), guilty: keysOf(this.#holding(this.guilty)),
      match: keysOf(this.matches), current: new Set([this.current]),
    };
    for (const [key, { element }] of this.viewport.drawing.placed) {
      for (const [name, keys] of Object.entries(marks)) {
        for (const each of [element, this.viewport.overview.marks.get(key)]) each.classList.toggle(name, keys.has(key));
      }
      element.querySelectorAll(".row").forEach((row, index) => {
        const { leaves } = this.view.boxes.get(key).rows[index];
        for (const name of ["lit", "guilty"]) row.classList.toggle(name, leaves.some((leaf) => this[name].has(leaf)));
      });
    }
  }

  #pick(key, row) {
    const box = this.view.boxes.get(key);
    if (box.kind === "fold") return this.goTo(box.first.boxes[0]);
    if (box.kind === "input") return;
    this.current = key;
    this.choose(Number(key), row === undefined ? leavesIn(box) : box.rows[row].leaves);
  }

  #key(event) {
    if (event.key === "Enter" && this.current !== undefined) return this.#pick(this.current);
    if (event.key !== "j" && event.key !== "k") return;
    const keys = [...this.view.boxes].filter(([, box]) => box.kind !== "input").map(([key]) => key);
    const from = keys.indexOf(this.current ?? this.view.keys[this.#holding(this.lit)[0]]);
    this.current = keys[Math.max(0, Math.min(keys.length - 1, from + (event.key === "j" ? 1 : -1)))];
    this.viewport.reveal(this.viewport.drawing.placed.get(this.current));
    if (this.view.boxes.get(this.current).kind === "fold") this.#paint();
    else this.#pick(this.current);
  }
}
