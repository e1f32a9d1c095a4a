// A list box with one tab stop. Rows that have a key can be chosen, by pointer or by keyboard.

const STEPS = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity, Enter: 0, " ": 0 };

class List {
  constructor(element, choose) {
    this.element = element;
    this.choose = choose;
    this.rows = new Map();
    element.addEventListener("keydown", (event) => this.#step(event));
  }

  option(key, attributes, ...children) {
    const id = `${this.element.id}-${this.rows.size}`;
    const row = html("div", { ...attributes, id, role: "option", click: () => this.choose(key) }, ...children);
    this.rows.set(key, row);
    return row;
  }

  // `build` makes the rows, through `option`.
  show(build) {
    this.rows.clear();
    this.cursor = this.chosen = undefined;
    refill(this.element, build());
  }

  // `chosen` is the row that the reader picked, if it was in this list.
  light(keys, chosen) {
    this.rows.get(this.chosen)?.removeAttribute("aria-selected");
    for (const [key, row] of this.rows) row.classList.toggle("lit", keys.has(key));
    this.chosen = chosen;
    const lit = [...this.rows.keys()].filter((key) => keys.has(key));
    this.cursor = chosen ?? lit.find((key) => this.rows.get(key).classList.contains("guilty")) ?? lit[0];
    const row = this.rows.get(this.cursor);
    this.element.setAttribute("aria-activedescendant", row?.id ?? "");
    if (!row) return;
    if (chosen !== undefined) row.setAttribute("aria-selected", "true");
    this.#reveal(row, chosen === undefined ? 80 : 24);
  }

  scrollTo(keys) {
    const first = [...this.rows.keys()].find((key) => keys.has(key));
    if (first !== undefined) this.#reveal(this.rows.get(first), 80);
  }

  // scrollIntoView would move the page as well.
  #reveal(row, roomBelow) {
    const { scrollTop, clientHeight } = this.element, top = row.offsetTop - scrollTop;
    if (top < 24 || top > clientHeight - roomBelow) this.element.scrollTop = row.offsetTop - clientHeight / 3;
  }

  #step(event) {
    const keys = [...this.rows.keys()];
    if (!Object.hasOwn(STEPS, event.key) || !keys.length) return;
    event.preventDefault();
    this.choose(keys[Math.max(0, Math.min(keys.length - 1, keys.indexOf(this.cursor) + STEPS[event.key]))]);
  }
}
