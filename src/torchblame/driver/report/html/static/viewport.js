// Pan and zoom over a drawing, by pointer and by keyboard.

const READABLE = 0.8, MARGIN = 18;
const PANS = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] };

class Viewport {
  constructor(label, pick = () => {}) {
    this.x = this.y = 0;
    this.scale = 1;
    this.drawing = laidOut(new Map(), []);
    this.canvas = svg("svg", { tabindex: 0, role: "application", "aria-label": label });
    this.tools = html("div", { class: "tools" },
      button("+", "Zoom in", () => this.zoom(1.25)), button("−", "Zoom out", () => this.zoom(0.8)),
      button("Fit", "Fit the whole graph", () => this.fit()));
    this.overview = new Overview((at) => this.#centre(at));
    this.element = html("div", { class: "drawing" }, this.canvas, this.overview.element, this.tools);
    new ResizeObserver(() => this.#track()).observe(this.canvas);
    this.canvas.addEventListener("keydown", (event) => this.#key(event));
    this.canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    this.canvas.addEventListener("pointerdown", (event) => this.#drag(event, pick));
    for (const name of ["touchstart", "touchmove", "touchend"]) this.canvas.addEventListener(name, (event) => this.#pinch(event), { passive: false });
  }

  show(drawing) {
    this.drawing = drawing;
    this.canvas.replaceChildren(drawing.element);
    this.overview.show(drawing);
    this.#move(0, 0);
  }

  // As much as can be read, around a box if one is given and otherwise from the top.
  open(at) {
    this.scale = Math.max(READABLE, this.#fitting());
    const first = [...this.drawing.placed.values()].reduce((top, each) => (each.y < top.y ? each : top), { x: 0, y: Infinity });
    // A box is put above the middle, since what follows from it matters more than what leads to it.
    this.#centre(at ? { x: at.x, y: at.y + this.canvas.clientHeight / 5 / this.scale } : { x: first.x, y: 0 });
  }

  fit() {
    this.scale = this.#fitting();
    this.#centre({ x: 0, y: 0 });
  }

  reveal(at) {
    const { width, height } = this.canvas.getBoundingClientRect();
    const within = (centre, size, offset, room) => Math.abs(centre * this.scale + offset - room / 2) <= (room - size * this.scale) / 2;
    if (!within(at.x, at.width, this.x, width) || !within(at.y, at.height, this.y, height)) this.#centre(at);
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const ratio = Math.max(0.01, Math.min(4, this.scale * factor)) / this.scale;
    this.scale *= ratio;
    this.#move((x - this.x) * (1 - ratio), (y - this.y) * (1 - ratio));
  }

  #fitting() {
    const { width, height } = this.canvas.getBoundingClientRect();
    return Math.max(0.01, Math.min(1, (width - 2 * MARGIN) / this.drawing.width, (height - 2 * MARGIN) / this.drawing.height));
  }

  // It stops at the drawing's edge, so that no room is spent on nothing.
  #centre(at) {
    const { width, height } = this.canvas.getBoundingClientRect();
    const offset = (centre, size, room) => size * this.scale <= room - MARGIN
      ? (room - size * this.scale) / 2
      : Math.max(room - MARGIN - size * this.scale, Math.min(MARGIN, room / 2 - centre * this.scale));
    this.#move(offset(at.x, this.drawing.width, width) - this.x, offset(at.y, this.drawing.height, height) - this.y);
  }

  #move(x, y) {
    this.x += x;
    this.y += y;
    this.drawing.element.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
    requestAnimationFrame(() => this.#track());
  }

  #track() {
    const { x, y, scale, canvas } = this;
    this.overview.follow({ x: -x / scale, y: -y / scale, width: canvas.clientWidth / scale, height: canvas.clientHeight / scale });
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (Object.hasOwn(PANS, event.key)) this.#move(...PANS[event.key]);
    else if (event.key === "+" || event.key === "=") this.zoom(1.25);
    else if (event.key === "-") this.zoom(0.8);
    else if (event.key === "0") this.fit();
    else return;
    event.preventDefault();
  }

  // Until the graph has been clicked, the wheel scrolls the page. A pinch arrives as the wheel with Ctrl.
  #wheel(event) {
    if (!event.ctrlKey && document.activeElement !== this.canvas) return;
    event.preventDefault();
    const { left, top } = this.canvas.getBoundingClientRect();
    this.zoom(Math.exp(-Math.max(-50, Math.min(50, event.deltaY)) / 250), event.clientX - left, event.clientY - top);
  }

  // Two fingers move and zoom the drawing. One that goes up or down is left to scroll the page.
  #pinch(event) {
    const before = this.fingers, [one, other] = event.touches, { left, top } = this.canvas.getBoundingClientRect();
    this.fingers = other && {
      x: (one.clientX + other.clientX) / 2 - left, y: (one.clientY + other.clientY) / 2 - top,
      span: Math.hypot(one.clientX - other.clientX, one.clientY - other.clientY) || 1,
    };
    if (this.fingers && event.cancelable) event.preventDefault();
    if (!before || !this.fingers) return;
    this.#move(this.fingers.x - before.x, this.fingers.y - before.y);
    this.zoom(this.fingers.span / before.span, this.fingers.x, this.fingers.y);
  }

  #drag(start, pick) {
    if (start.button || !start.isPrimary) return;
    const ended = new AbortController(), { signal } = ended;
    let last = start, travelled = 0;
    addEventListener("pointermove", (event) => {
      if (this.fingers) return ended.abort();
      const x = event.clientX - last.clientX, y = event.clientY - last.clientY;
      travelled += Math.hypot(x, y);
      last = event;
      this.#move(x, y);
    }, { signal });
    addEventListener("pointercancel", () => ended.abort(), { signal });
    addEventListener("pointerup", () => {
      ended.abort();
      const box = start.target.closest(".box");
      if (box && travelled < 5) pick(box.dataset.box, start.target.closest(".row")?.dataset.row);
    }, { signal });
  }
}
