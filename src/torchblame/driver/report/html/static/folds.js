// Which sections of a picture are drawn in full. One box stands for each run of sections that are not.

const MOST_OPEN = 200;

class Folds {
  constructor(picture) {
    this.picture = picture;
    this.home = new Map();
    for (const fold of picture.folds) {
      for (const section of fold.sections) for (const index of section.boxes) this.home.set(index, section);
    }
    this.reset();
  }

  // Opens one section of each fold: the one that has a wanted box, or else the first.
  reset(wanted = []) {
    const homes = new Set(wanted.map((index) => this.home.get(index)));
    this.open = new Set(this.picture.folds.map((fold) => fold.sections.find((s) => homes.has(s)) ?? fold.sections[0]));
  }

  isHidden(index) {
    return this.home.has(index) && !this.open.has(this.home.get(index));
  }

  // Layout gets slow with hundreds of boxes, so the sections that were opened first close again.
  unfold(section) {
    this.open.add(section);
    const size = () => [...this.open].reduce((sum, each) => sum + each.boxes.length, 0);
    for (const each of this.open) if (each !== section && size() > MOST_OPEN) this.open.delete(each);
  }

  // The boxes to draw by key, in running order; the edges between them; and the key under which each box is drawn.
  visible() {
    const keys = this.picture.boxes.map((_, index) => String(index));
    const standIns = new Map();
    for (const fold of this.picture.folds) {
      const runs = [[]];
      for (const section of fold.sections) this.open.has(section) ? runs.push([]) : runs.at(-1).push(section);
      for (const run of runs.filter((run) => run.length)) {
        const key = `fold-${standIns.size}`, members = run.flatMap((section) => section.boxes);
        const span = run.length > 1 ? [run[0].name, `to ${run.at(-1).name}`] : [run[0].name];
        standIns.set(key, {
          kind: "fold", title: `+ ${counted(run.length, `more ${fold.noun}`)}`, rows: span.map((label) => ({ label, leaves: [] })),
          note: counted(members.length, "node"), first: run[0], middle: members[members.length >> 1],
        });
        for (const index of members) keys[index] = key;
      }
    }
    const turn = ([key, box]) => (box.kind === "input" ? -1 : box.middle ?? Number(key));
    const all = [...new Set(keys)].map((key) => [key, standIns.get(key) ?? this.picture.boxes[key]]);
    const boxes = new Map(all.sort((one, other) => turn(one) - turn(other)));
    return { boxes, keys, edges: this.picture.edges.map(([source, target]) => [keys[source], keys[target]]) };
  }
}
