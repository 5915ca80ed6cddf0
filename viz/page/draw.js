// Draws a layout as SVG. Users' text only ever goes into text nodes and attributes.

const SIGNS = { input: "▽", parameter: "◆", module: "▣", ops: "≡", view: "◇", function: "ƒ", cut: "✂", write: "✎", saved: "●", backward: "▲" };
const SANS = 'system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif';
const MONO = 'ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace';
const TEXT = {
  band: { font: `700 13px ${SANS}`, height: 28 },
  title: { font: `650 13px ${SANS}`, height: 20 },
  light: { font: `12px ${SANS}`, height: 17 },
  shape: { font: `11px ${MONO}`, height: 17 },
  quiet: { font: `11px ${SANS}`, height: 15 },
  plain: { font: `12px ${SANS}`, height: 17 },
  code: { font: `12px ${MONO}`, height: 24 },
  alert: { font: `650 12px ${SANS}`, height: 17 },
};
const PADDING = { x: 10, y: 5 };
const MOST_UNROLLED = 2500; // ops

const ruler = document.createElement("canvas").getContext("2d");
const widths = new Map();

function textWidth(text, style) {
  const key = `${style} ${text}`;
  if (!widths.has(key)) {
    ruler.font = TEXT[style].font;
    widths.set(key, ruler.measureText(text).width);
  }
  return widths.get(key);
}

function svg(name, attributes, parent, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  if (text !== undefined) element.textContent = text;
  parent?.append(element);
  return element;
}

function drawText(parent, text, style, x, y, anchor = "start") {
  if (text) svg("text", { x, y, class: style, "text-anchor": anchor }, parent, text).style.font = TEXT[style].font;
}

function linesOf(card) {
  const title = SIGNS[card.look] ? `${SIGNS[card.look]} ${card.title}` : card.title;
  const style = card.look === "view" && !card.band ? "light" : "title";
  const lines = [{ style, left: title, right: card.aside, rightStyle: "shape" }];
  for (const [rowStyle, left, right] of card.rows) lines.push({ style: rowStyle, left, right, rightStyle: rowStyle });
  return lines;
}

function frameButtons(item) {
  if (item.type !== "repeat") return [];
  const buttons = item.unrolled ? [] : [["next", `${item.shown + 1} ›`, "Show the next one"]];
  if (item.length <= MOST_UNROLLED) {
    buttons.push(item.unrolled ? ["unroll", "once", "Draw it once"] : ["unroll", "all", "Draw all of them"]);
  }
  return buttons;
}

const buttonWidth = ([, text]) => textWidth(text, "quiet") + 16;
const frameTitle = (item) => `▾ ${item.card.title}`;

function measure(item) {
  const { card } = item;
  if (item.open) {
    const buttons = frameButtons(item).reduce((sum, button) => sum + buttonWidth(button) + 6, 0);
    return { width: textWidth(frameTitle(item), "title") + textWidth(item.card.heading, "quiet") + buttons + 40, height: 0 };
  }
  let width = card.band ? textWidth(`✖ ${card.band}`, "band") : 40;
  let height = card.band ? TEXT.band.height : 0;
  for (const line of linesOf(card)) {
    width = Math.max(width, textWidth(line.left, line.style) + (line.right ? 18 + textWidth(line.right, line.rightStyle) : 0));
    height += TEXT[line.style].height;
  }
  return { width: width + 2 * PADDING.x, height: height + 2 * PADDING.y };
}

function describe(item) {
  const { card } = item;
  return [card.band, card.title, card.aside, ...card.rows.flatMap(([, left, right]) => [left, right])].filter(Boolean).join(", ");
}

function drawBox(box, parent) {
  const { item, width, height } = box;
  const { card } = item;
  const classes = ["box", card.look, card.severity, card.band && "guilty", card.related && "related", card.no_gradient && "no-gradient"];
  const group = svg("g", {
    class: classes.filter(Boolean).join(" "),
    transform: `translate(${box.left} ${box.top})`,
    tabindex: 0, role: "button", "aria-label": describe(item), "data-item": item.id, "data-action": "open",
  }, parent);
  if (item.type !== "vertex") {
    group.setAttribute("aria-expanded", "false");
    svg("rect", { class: "body", x: 3, y: 3, width, height, rx: 7 }, group);
  }
  svg("rect", { class: "halo", x: -5, y: -5, width: width + 10, height: height + 10, rx: 11 }, group);
  svg("rect", { class: "body", width, height, rx: 7 }, group);
  let y = PADDING.y;
  if (card.band) {
    svg("path", { class: "stripe", d: `M0 ${TEXT.band.height}V7a7 7 0 0 1 7-7H${width - 7}a7 7 0 0 1 7 7V${TEXT.band.height}z` }, group);
    drawText(group, `✖ ${card.band}`, "band", PADDING.x, TEXT.band.height / 2);
    y += TEXT.band.height;
  }
  for (const line of linesOf(card)) {
    const step = TEXT[line.style].height;
    if (line.style === "code") svg("rect", { class: "quote", x: 5, y: y + 2, width: width - 10, height: step - 4, rx: 4 }, group);
    drawText(group, line.left, line.style, PADDING.x, y + step / 2);
    drawText(group, line.right, line.rightStyle, width - PADDING.x, y + step / 2, "end");
    y += step;
  }
  return group;
}

// The frame goes below the edges, and its title above them.
function drawFrame(box, below, above) {
  const { item, width, height } = box;
  svg("rect", { class: `frame ${item.type}`, x: box.left, y: box.top, width, height, rx: 10 }, below);
  const control = (action, label, x) => svg("g", {
    class: `handle ${item.type}`, transform: `translate(${x} ${box.top + 5})`,
    tabindex: 0, role: "button", "aria-label": label, "data-item": item.id, "data-action": action,
  }, above);
  const handle = control("close", `${item.card.title} ${item.card.heading}`, box.left + 5);
  handle.setAttribute("aria-expanded", "true");
  const titleWidth = textWidth(frameTitle(item), "title");
  svg("rect", { class: "halo", width: titleWidth + textWidth(item.card.heading, "quiet") + 20, height: 22, rx: 6 }, handle);
  drawText(handle, frameTitle(item), "title", 6, 11);
  drawText(handle, item.card.heading, "quiet", titleWidth + 14, 11.5);
  let x = box.left + width;
  for (const button of frameButtons(item).reverse()) {
    x -= buttonWidth(button) + 6;
    const group = control(button[0], button[2], x);
    svg("title", {}, group, button[2]);
    svg("rect", { class: "halo key", width: buttonWidth(button), height: 22, rx: 6 }, group);
    drawText(group, button[1], "quiet", 8, 11);
  }
  return handle;
}

function forwardPath(points) {
  let path = `M${points[0]}`;
  points.slice(1).forEach(([x, y], i) => {
    const [fromX, fromY] = points[i];
    if (x === fromX && y === fromY) return;
    // The curve ends a little early, so that the arrow head points straight down.
    const end = i >= points.length - 3 ? Math.max(fromY, y - 8) : y;
    const middle = (fromY + end) / 2;
    path += Math.abs(x - fromX) < 0.5 ? `V${y}` : `C${fromX},${middle} ${x},${middle} ${x},${end}V${y}`;
  });
  return path;
}

// A link to the next step runs up the right margin of its repeat.
function loopPath(link, boxes, lane) {
  const [from, to] = [boxes.get(link.from), boxes.get(link.to)];
  const holds = (frame) => frame.item.first <= to.item.first && to.item.first < frame.item.first + frame.item.length;
  let frame = from.frame;
  while (frame.frame && !(frame.item.type === "repeat" && holds(frame))) frame = frame.frame;
  const x = frame.left + frame.width - 8 - (lane % 3) * 5;
  const [start, end] = [from.top + from.height * 0.72, to.top + to.height * 0.28];
  const turn = start > end ? 5 : -5;
  return `M${from.left + from.width},${start}H${x - 5}q5,0 5,${-turn}V${end + turn}q0,${-turn} -5,${-turn}H${to.left + to.width + 3}`;
}

function drawLink(link, path, parent, severities) {
  const tone = link.findings.size > 0 ? severities[[...link.findings][0]] : link.loops ? "loop" : "plain";
  const group = svg("g", { class: `link ${link.kind} ${tone}${link.findings.size > 0 ? " path" : ""}` }, parent);
  svg("path", { d: path, "marker-end": `url(#${link.kind}-${tone})` }, group);
  if (link.kind === "write") svg("path", { d: path, class: "core" }, group);
  return group;
}

function defineArrows(parent) {
  const heads = {
    gradient: "M1 1.5L10 6L1 10.5z", constant: "M1 1.5L10 6L1 10.5z", alias: "M0 6L5 2L10 6L5 10z",
    write: "M2 2h8v8h-8z", cut: "M6 -2h3v16h-3z", saved: "M2 6a4 4 0 1 0 8 0a4 4 0 1 0 -8 0", related: "M0 0",
  };
  for (const [kind, d] of Object.entries(heads)) {
    for (const tone of ["plain", "loop", "error", "warning", "note"]) {
      const marker = svg("marker", {
        id: `${kind}-${tone}`, class: `head ${kind} ${tone}`, refX: 10, refY: 6,
        markerWidth: 12, markerHeight: 12, markerUnits: "userSpaceOnUse", orient: "auto", overflow: "visible",
      }, parent);
      svg("path", { d }, marker);
    }
  }
}

// Adds to each box and link of the layout its `element`.
function draw(layout, canvas, severities) {
  canvas.replaceChildren();
  const [frames, links, boxes] = [0, 1, 2].map(() => svg("g", {}, canvas));
  for (const box of layout.boxes.values()) {
    if (box.frame) box.element = box.boxes ? drawFrame(box, frames, boxes) : drawBox(box, boxes);
  }
  let lane = 0;
  for (const link of [...layout.links].sort((a, b) => a.findings.size - b.findings.size)) {
    const path = link.loops ? loopPath(link, layout.boxes, lane++) : forwardPath(link.points);
    link.element = drawLink(link, path, links, severities);
  }
}
