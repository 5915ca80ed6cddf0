// Connects the findings, the toolbar and the keyboard to the graph.

const byId = (id) => document.getElementById(id);
const articles = [...document.querySelectorAll(".finding")];
const READABLE = 0.72; // the least scale at which the text of a box can be read

function enclosing(boxes) {
  const edge = (pick, side) => boxes.map(side).reduce((a, b) => pick(a, b));
  const [left, top] = [edge(Math.min, (box) => box.left), edge(Math.min, (box) => box.top)];
  return {
    left, top,
    width: edge(Math.max, (box) => box.left + box.width) - left,
    height: edge(Math.max, (box) => box.top + box.height) - top,
  };
}

class GraphView {
  constructor(data) {
    Object.assign(this, { data, scenes: [], finding: null, selected: null, matches: [], match: -1 });
    this.severities = articles.map((article) => article.dataset.severity);
    this.camera = new Camera(byId("graph"), byId("canvas"));
    defineArrows(byId("arrows"));
    data.scenes.forEach((scene, position) => byId("pass").add(new Option(scene.title, position)));
    byId("pass").disabled = data.scenes.length === 1;
    this.showScene(0);
  }

  showScene(position) {
    this.scene = this.scenes[position] ??= new Scene(this.data.scenes[position]);
    byId("pass").value = position;
    this.selected = null;
    this.matches = [];
    byId("found").textContent = "";
    this.redraw();
    this.overview();
  }

  redraw() {
    this.layout = layOut(this.scene, measure);
    draw(this.layout, byId("canvas"), this.severities);
    this.decorate();
  }

  // The whole graph if it can be read like that, and else its top.
  overview() {
    const { bounds } = this.layout;
    const scale = this.camera.scaleFor(bounds);
    const readable = Math.max(scale, Math.min(0.85, this.camera.scaleFor({ width: bounds.width, height: 1 })));
    this.camera.centre(bounds, scale >= READABLE ? scale : readable);
    if (scale < READABLE) this.camera.pan(0, -this.camera.y);
  }

  fit() {
    this.camera.centre(this.layout.bounds, this.camera.scaleFor(this.layout.bounds));
  }

  decorate() {
    const matches = new Set(this.matches);
    for (const { item, element } of this.layout.boxes.values()) {
      element?.classList.toggle("chosen", !item.open && item.card.findings.includes(this.finding));
      element?.classList.toggle("selected", item === this.selected);
      element?.classList.toggle("match", matches.has(item));
    }
    for (const link of this.layout.links) {
      link.element.classList.toggle("aside", this.finding !== null && !link.findings.has(this.finding));
      link.element.classList.toggle("near", link.from === this.selected || link.to === this.selected);
    }
    this.inspect();
  }

  inspect() {
    const card = this.selected?.card;
    byId("inspector").hidden = !card?.tooltip;
    if (!card) return;
    const [place, ...lines] = card.tooltip.split("\n");
    byId("inspected").textContent = `${card.title} · ${place}`;
    byId("inspected-source").textContent = lines.join("\n");
  }

  // Returns whether the finding is in a graph.
  showFinding(finding) {
    const position = this.data.findings[finding];
    this.finding = position === null ? null : finding;
    if (position !== null && this.scene !== this.scenes[position]) this.showScene(position);
    const marked = this.scene.items.filter((item) => item.type === "vertex" && item.card.findings.includes(this.finding));
    const story = marked.filter((item) => item.card.band || item.card.related);
    const guilty = story.find((item) => item.card.band.includes(` ${finding + 1}: `));
    for (const item of guilty ? [...story, guilty] : story) this.scene.reveal(item);
    this.selected = null;
    this.redraw();
    if (!guilty) return false;
    const area = enclosing(story.map((item) => this.layout.boxes.get(item)).filter(Boolean));
    const scale = Math.min(1, this.camera.scaleFor(area));
    if (this.camera.scaleFor(this.layout.bounds) >= READABLE) this.fit();
    else if (scale >= READABLE) this.camera.centre(area, scale);
    else this.camera.centre(this.layout.boxes.get(guilty), Math.min(0.9, this.camera.scaleFor(this.layout.boxes.get(guilty))));
    return true;
  }

  showItem(item) {
    this.scene.reveal(item);
    this.selected = item;
    this.redraw();
    const box = this.layout.boxes.get(item);
    this.camera.centre({ ...box, height: Math.min(box.height, 300) }, Math.max(this.camera.scale, 0.9));
  }

  search(query) {
    this.matches = this.scene.search(query);
    this.match = -1;
    byId("found").textContent = query.trim() ? `${this.matches.length} found` : "";
    this.decorate();
  }

  nextMatch(step) {
    const count = this.matches.length;
    if (count === 0) return;
    this.match = (Math.max(this.match, step < 0 ? 0 : -1) + step + count) % count;
    byId("found").textContent = `${this.match + 1} of ${count}`;
    this.showItem(this.matches[this.match]);
  }

  // Does what a box or a frame's button offers, and keeps it where it is on the screen.
  activate(element) {
    const item = this.scene.items[element.dataset.item];
    const { action } = element.dataset;
    if (item.type === "vertex") {
      this.selected = this.selected === item ? null : item;
      this.decorate();
      return;
    }
    const before = this.layout.boxes.get(item);
    if (action === "open") this.scene.unfold(item);
    if (action === "close") item.open = false;
    if (action === "unroll") this.scene.toggleUnrolled(item);
    if (action === "next") this.scene.showInstance(item, (item.shown + 1) % item.children.length);
    this.selected = null;
    this.redraw();
    // An open span has no frame of its own: its first box takes its place.
    const after = this.scene.below(item).map((inner) => this.layout.boxes.get(inner)).find(Boolean);
    this.camera.pan((before.middle - after.middle) * this.camera.scale, (before.top - after.top) * this.camera.scale);
    const same = byId("canvas").querySelector(`[data-item="${item.id}"][data-action="${action}"]`);
    (same ?? after.element).focus({ preventScroll: true });
  }

  refold() {
    this.scene.reset();
    this.selected = null;
    this.redraw();
    this.overview();
  }
}

function connectGraph(view) {
  const graph = byId("graph");
  const control = (event) => event.target.closest("[data-action]");
  graph.addEventListener("click", (event) => {
    if (control(event) && !view.camera.dragged) view.activate(control(event));
  });
  // On an SVG element, a focus listener would make the element itself a stop for Tab.
  graph.parentElement.addEventListener("focusin", (event) => {
    if (!control(event) || !event.target.matches(":focus-visible")) return;
    const box = view.layout.boxes.get(view.scene.items[control(event).dataset.item]);
    view.camera.bringIntoView(box.boxes ? { ...box, height: GAP.title } : box);
  });
  graph.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: [80, 0], ArrowRight: [-80, 0], ArrowUp: [0, 80], ArrowDown: [0, -80] }[event.key];
    if (move) view.camera.pan(...move);
    else if ((event.key === "Enter" || event.key === " ") && control(event)) view.activate(control(event));
    else return;
    event.preventDefault();
  });
}

function connectToolbar(view) {
  const search = byId("search");
  byId("zoom-in").addEventListener("click", () => view.camera.zoom(1.25));
  byId("zoom-out").addEventListener("click", () => view.camera.zoom(0.8));
  byId("fit").addEventListener("click", () => view.fit());
  byId("refold").addEventListener("click", () => view.refold());
  byId("pass").addEventListener("change", (event) => view.showScene(Number(event.target.value)));
  search.addEventListener("input", () => view.search(search.value));
  search.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && view.matches.length === 0) view.search(search.value);
    if (event.key === "Enter") view.nextMatch(event.shiftKey ? -1 : 1);
    if (event.key === "Escape") byId("graph").focus();
  });
  for (const button of document.querySelectorAll("[data-find]")) {
    button.addEventListener("click", () => {
      view.search((search.value = button.dataset.find));
      view.nextMatch(1);
    });
  }
}

function choose(view, position) {
  articles.forEach((article, i) => {
    article.classList.toggle("chosen", i === position);
    article.querySelector(".choose").setAttribute("aria-pressed", i === position);
  });
  if (!view) return;
  const shown = view.showFinding(position);
  byId("status").textContent = shown ? "" : `Finding ${position + 1} is in none of these graphs; gradsan graph --focus ${position + 1} draws it.`;
}

function connectKeys(view) {
  const buttons = { "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", 0: "fit", r: "refold", t: "theme" };
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
    const step = { j: 1, k: -1 }[event.key];
    if (step && articles.length > 0) {
      const current = articles.findIndex((article) => article.classList.contains("chosen"));
      const position = Math.max(0, Math.min(articles.length - 1, current + step));
      choose(view, position);
      articles[position].querySelector(".choose").focus();
    } else if (event.key === "/") byId("search").focus();
    else if (buttons[event.key]) byId(buttons[event.key]).click();
    else return;
    event.preventDefault();
  });
}

function connectTheme() {
  const root = document.documentElement;
  byId("theme").addEventListener("click", () => {
    const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = dark ? "light" : "dark";
  });
}

function start() {
  const data = JSON.parse(byId("graphs").textContent);
  const view = data.scenes.length > 0 ? new GraphView(data) : null;
  if (view) {
    connectGraph(view);
    connectToolbar(view);
  } else {
    byId("stage").classList.add("empty");
    byId("status").textContent = data.problem;
  }
  articles.forEach((article, position) => {
    article.addEventListener("click", (event) => {
      if (event.target.closest(".choose") || getSelection().isCollapsed) choose(view, position);
    });
  });
  connectTheme();
  connectKeys(view);
  const first = articles.findIndex((article) => article.dataset.severity !== "note");
  if (view && first >= 0) choose(view, first);
}

start();
