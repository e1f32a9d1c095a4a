// A small map of a drawing that does not fit its viewport. It shows the part in view, and a click goes elsewhere.

const OVERVIEW = { width: 84, height: 150 };

class Overview {
  constructor(goTo) {
    this.size = { width: 0, height: 0 };
    this.frame = svg("rect", { class: "frame" });
    this.element = svg("svg", { class: "overview", "aria-hidden": true, preserveAspectRatio: "none" });
    const follow = (event) => event.buttons === 1
      && goTo(new DOMPoint(event.clientX, event.clientY).matrixTransform(this.element.getScreenCTM().inverse()));
    filled(this.element, { pointerdown: follow, pointermove: follow }, []);
  }

  show({ placed, width, height }) {
    this.size = { width, height };
    const scale = Math.min(1, OVERVIEW.width / width, OVERVIEW.height / height);
    this.marks = new Map([...placed].map(([key, at]) =>
      [key, svg("rect", { x: at.x - at.width / 2, y: at.y - at.height / 2, width: at.width, height: at.height })]));
    this.element.replaceChildren();
    filled(this.element, { viewBox: `0 0 ${width} ${height}`, width: Math.max(24, width * scale), height: Math.max(24, height * scale) },
      [[...this.marks.values()], this.frame]);
  }

  // `view` is in the drawing's own coordinates.
  follow(view) {
    const { width, height } = this.size;
    const isWhole = view.x <= 0 && view.y <= 0 && view.x + view.width >= width && view.y + view.height >= height;
    this.element.toggleAttribute("hidden", isWhole);
    filled(this.frame, view, []);
  }
}
