// The folding of one pass. It starts as gradsan chose it, and follows viz/drawing/scene.cpp from there.

const ROOT = 0;
const IMPORTANCE = ["related", "constant", "alias", "gradient", "saved", "write", "cut"];

class Scene {
  constructor(data) {
    this.data = data;
    this.items = data.items.map(([type, card, first, length, open, shown, layers, reached, children], id) => ({
      id, type, first, length, layers, reached, children,
      card: data.cards[card],
      parent: null,
      start: { open: open === 1, shown },
    }));
    for (const item of this.items) {
      item.children = item.children.map((id) => this.items[id]);
      for (const child of item.children) child.parent = item;
    }
    this.sequence = data.sequence.map((id) => this.items[id]);
    this.reset();
  }

  reset() {
    for (const item of this.items) Object.assign(item, item.start, { unrolled: false });
  }

  // `top` and all inside it, each group before its children.
  below(top, childrenOf = (item) => item.children) {
    const found = [];
    for (const stack = [top]; stack.length > 0; ) {
      const item = stack.pop();
      found.push(item);
      const children = childrenOf(item);
      for (let i = children.length - 1; i >= 0; i--) stack.push(children[i]);
    }
    return found;
  }

  drawnChildren(item) {
    if (!item.open) return [];
    return item.type === "repeat" && !item.unrolled ? [item.children[item.shown]] : item.children;
  }

  // Opens what hides an item.
  reveal(item) {
    for (let inner = item; inner.parent; inner = inner.parent) {
      const outer = inner.parent;
      if (outer.type === "repeat") this.showInstance(outer, outer.children.indexOf(inner));
    }
    for (let outer = item.parent; outer; outer = outer.parent) outer.open = true;
  }

  // Opens a group, and the groups inside it that would otherwise stand alone in its frame.
  unfold(item) {
    for (let group = item; group; ) {
      group.open = true;
      const inside = this.drawnChildren(group);
      group = inside.length === 1 && inside[0].type !== "vertex" ? inside[0] : null;
    }
  }

  // Folds another instance of a repeat like the one that was shown.
  copyFolding(repeat, position) {
    const model = this.below(repeat.children[repeat.shown]).filter((item) => item.type !== "vertex");
    const copy = this.below(repeat.children[position]).filter((item) => item.type !== "vertex");
    if (model.length === copy.length) copy.forEach((item, i) => (item.open = model[i].open || item.type === "instance"));
  }

  showInstance(repeat, position) {
    if (repeat.unrolled) return;
    this.copyFolding(repeat, position);
    repeat.shown = position;
  }

  toggleUnrolled(repeat) {
    repeat.unrolled = !repeat.unrolled;
    if (repeat.unrolled) repeat.children.forEach((_, position) => this.copyFolding(repeat, position));
  }

  // The box that a vertex is drawn in, and the vertex that stands for it in the instances that are shown.
  placeOf(vertex) {
    for (let otherLayer = false; ; ) {
      let box = vertex;
      let hidden = null;
      for (let inner = vertex; inner.parent; inner = inner.parent) {
        const outer = inner.parent;
        if (!outer.open) [box, hidden] = [outer, null];
        else if (outer.type === "repeat" && !outer.unrolled && outer.children[outer.shown] !== inner) hidden = inner;
      }
      if (!hidden) return { box, vertex, otherLayer };
      otherLayer ||= hidden.parent.layers;
      if (vertex.length === 0) return null;
      vertex = this.sequence[hidden.parent.children[hidden.parent.shown].first + vertex.first - hidden.first];
    }
  }

  drawnLinks() {
    const links = new Map();
    for (const [fromId, toId, ownKind, findings] of this.data.links) {
      const from = this.placeOf(this.items[fromId]);
      const to = this.placeOf(this.items[toId]);
      if (!from || !to) continue;
      const loops = from.vertex.length > 0 && to.vertex.length > 0 && from.vertex.first >= to.vertex.first;
      if (loops ? to.otherLayer : from.box === to.box) continue;
      const inside = to.box.type !== "vertex" && (ownKind === "alias" || ownKind === "write");
      const kind = inside ? (from.vertex.reached ? "gradient" : "constant") : ownKind;
      const key = `${from.box.id} ${loops ? "next" : to.box.id}`;
      if (!links.has(key)) links.set(key, { from: from.box, to: to.box, kind, loops, findings: new Set() });
      const link = links.get(key);
      if (IMPORTANCE.indexOf(kind) > IMPORTANCE.indexOf(link.kind)) link.kind = kind;
      for (const finding of findings) link.findings.add(finding);
    }
    return [...links.values()];
  }

  search(query) {
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    if (words.length === 0) return [];
    const matches = (card) => {
      const text = [card.title, card.heading, card.aside, card.band, card.tooltip].join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    };
    const cards = new Set(this.data.cards.filter(matches));
    const named = (item) => item.type === "vertex" || item.type === "module";
    const exact = (item) => [item.card.title, item.card.heading].some((text) => text.toLowerCase() === words.join(" "));
    const found = this.below(this.items[ROOT]).filter((item) => named(item) && cards.has(item.card));
    return [...found.filter(exact), ...found.filter((item) => !exact(item))];
  }
}
