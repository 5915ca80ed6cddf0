// Lays a folded scene out in layers, from the inputs down. Each open module or repeat is a frame that is laid
// out by itself and is then one box in the frame around it.

const GAP = { x: 22, lane: 12, y: 32, frame: 14, title: 30, loop: 26, snap: 24 };

// The least distance between the middles of two neighbours in a row.
const distance = (a, b) => (a.width + b.width) / 2 + (a.lane && b.lane ? GAP.lane : GAP.x);

// The boxes of one frame and the points that its edges pass, in rows.
class Layers {
  constructor(boxes) {
    this.boxes = boxes;
    this.rows = [];
    this.points = new Map();
    this.joined = new Set();
    this.count = 0;
    for (const box of boxes) Object.assign(box, { rank: 0, up: [], down: [], serial: this.count++ });
  }

  // `pieces` join two boxes, or a box and the frame's top (`from` is null) or bottom (`to` is null).
  rank(pieces) {
    const inner = pieces.filter((piece) => piece.from && piece.to);
    inner.sort((a, b) => a.to.order - b.to.order);
    for (const { from, to } of inner) to.rank = Math.max(to.rank, from.rank + 1);
    // A box moves down to just above its first user unless that would lengthen more edges than it shortens.
    const users = new Map(this.boxes.map((box) => [box, []]));
    const operands = new Map(this.boxes.map((box) => [box, 0]));
    for (const { from, to } of inner) {
      users.get(from).push(to);
      operands.set(to, operands.get(to) + (from.order >= 0 ? 1 : 0));
    }
    for (const box of [...this.boxes].sort((a, b) => b.order - a.order)) {
      if (users.get(box).length <= operands.get(box)) continue;
      box.rank = users.get(box).reduce((lowest, user) => Math.min(lowest, user.rank), Infinity) - 1;
    }
    const ranks = [...new Set(this.boxes.map((box) => box.rank))].sort((a, b) => a - b);
    const rowOf = new Map(ranks.map((rank, row) => [rank, row + 1]));
    this.rows = Array.from({ length: ranks.length + 2 }, () => []);
    for (const box of this.boxes) this.rows[(box.rank = rowOf.get(box.rank))].push(box);
  }

  // Edges from one source share their lane for as long as they run together.
  point(link, rank) {
    const key = `${link.from.id} ${rank}`;
    if (!this.points.has(key)) {
      const point = { width: 0, height: 0, rank, up: [], down: [], lane: true, source: link.from, serial: this.count++ };
      this.points.set(key, point);
      this.rows[rank].push(point);
    }
    return this.points.get(key);
  }

  route(piece) {
    const first = piece.from ? piece.from.rank : 0;
    const last = piece.to ? piece.to.rank : this.rows.length - 1;
    piece.stops = [piece.from ?? this.point(piece.link, first)];
    for (let rank = first + 1; rank < last; rank++) piece.stops.push(this.point(piece.link, rank));
    piece.stops.push(piece.to ?? this.point(piece.link, last));
    for (let i = 1; i < piece.stops.length; i++) this.join(piece.stops[i - 1], piece.stops[i], piece.link);
  }

  join(upper, lower, link) {
    const key = `${upper.serial} ${lower.serial} ${link.from.id}`;
    if (this.joined.has(key)) return;
    this.joined.add(key);
    const shift = (upper.exits?.get(link.from) ?? 0) - (lower.entries?.get(link.from) ?? 0);
    const weight = upper.lane && lower.lane ? 4 : upper.lane || lower.lane || upper.order < 0 ? 0.4 : 2;
    upper.down.push({ other: lower, shift: -shift, weight });
    lower.up.push({ other: upper, shift, weight });
  }

  // Sorts each row by where its neighbours are, which removes most crossings.
  order() {
    const number = (row) => row.forEach((node, i) => (node.x = (i + 0.5) / row.length));
    this.rows.forEach(number);
    for (let sweep = 0; sweep < 7; sweep++) {
      const side = sweep % 2 === 0 ? "down" : "up";
      for (const row of side === "up" ? this.rows : [...this.rows].reverse()) {
        for (const node of row) {
          const near = node[side];
          if (near.length > 0) node.x = near.reduce((sum, { other, shift }) => sum + other.x + shift / 1e4, 0) / near.length;
        }
        row.sort((a, b) => a.x - b.x);
        number(row);
      }
    }
  }

  // Moves each row as near to its neighbours as the gaps allow: an isotonic regression, by pooling.
  settle(row, sides) {
    const pools = [];
    let offset = 0;
    row.forEach((node, i) => {
      if (i > 0) offset += distance(row[i - 1], node);
      node.offset = offset;
      let pool = { sum: (node.x - offset) * 0.001, weight: 0.001, nodes: [node] };
      for (const { other, shift, weight } of sides.flatMap((side) => node[side])) {
        // Weights that fall with the distance make it a median, which leaves edges straight.
        const pull = sides.length === 1 ? weight : weight / (1 + Math.abs(other.x + shift - node.x));
        pool.sum += (other.x + shift - offset) * pull;
        pool.weight += pull;
      }
      while (pools.length > 0 && pools.at(-1).sum / pools.at(-1).weight > pool.sum / pool.weight) {
        const left = pools.pop();
        pool = { sum: left.sum + pool.sum, weight: left.weight + pool.weight, nodes: left.nodes.concat(pool.nodes) };
      }
      pools.push(pool);
    });
    for (const pool of pools) for (const node of pool.nodes) node.x = pool.sum / pool.weight + node.offset;
  }

  place() {
    const upwards = [...this.rows].reverse();
    for (const row of upwards) this.settle(row, ["down"]);
    for (const row of this.rows) this.settle(row, ["up"]);
    const sweeps = this.count > 2000 ? 2 : 30;
    for (let sweep = 0; sweep < sweeps; sweep++) {
      for (const row of sweep % 2 === 0 ? upwards : this.rows) this.settle(row, ["up", "down"]);
    }
    for (const row of this.rows) row.forEach((node, i) => Object.assign(node, { before: row[i - 1], after: row[i + 1] }));
    this.straighten();
  }

  // Puts each lane on one vertical line, and each box right below the one that feeds it, where there is room.
  straighten() {
    const align = (nodes, x) => {
      const low = nodes.reduce((most, node) => Math.max(most, node.before ? node.before.x + distance(node.before, node) : -Infinity), -Infinity);
      const high = nodes.reduce((least, node) => Math.min(least, node.after ? node.after.x - distance(node, node.after) : Infinity), Infinity);
      if (low <= high) for (const node of nodes) node.x = Math.max(low, Math.min(high, x));
    };
    for (const row of this.rows) {
      for (const box of row.filter((node) => !node.lane)) {
        const above = box.up.find(({ other, shift }) => !other.lane && Math.abs(other.x + shift - box.x) < GAP.snap);
        if (above) align([box], above.other.x + above.shift);
      }
    }
    const lanes = new Map();
    for (const point of this.points.values()) {
      if (!lanes.has(point.source)) lanes.set(point.source, []);
      lanes.get(point.source).push(point);
    }
    for (const lane of lanes.values()) align(lane, lane[lane.length >> 1].x);
  }
}

function layOutFrame(frame) {
  const layers = new Layers(frame.boxes);
  layers.rank(frame.pieces);
  for (const piece of frame.pieces) layers.route(piece);
  layers.order();
  layers.place();
  const nodes = layers.rows.flat();
  const left = nodes.reduce((least, node) => Math.min(least, node.x - node.width / 2), Infinity);
  const right = nodes.reduce((most, node) => Math.max(most, node.x + node.width / 2), -Infinity);
  const margin = frame.item.type === "repeat" ? GAP.loop : 0;
  frame.width = Math.max(right - left + 2 * GAP.frame + margin, frame.width);
  // Positions count from the middle of the frame's top.
  let y = 0;
  layers.rows.forEach((row, rank) => {
    // Edges enter straight down past the title.
    const height = row.reduce((most, node) => Math.max(most, node.height), rank === 0 ? GAP.title - 6 : 0);
    for (const node of row) {
      node.x -= (left + right + margin) / 2;
      Object.assign(node, { y: y + (height - node.height) / 2, rowTop: y, rowBottom: y + height });
    }
    frame.height = y;
    y += height + (rank === 0 ? (row.length > 0 ? 22 : 10) : rank === layers.rows.length - 2 ? GAP.frame : GAP.y);
  });
  for (const piece of frame.pieces) {
    if (!piece.from) frame.entries.set(piece.link.from, piece.stops[0].x);
    if (!piece.to) frame.exits.set(piece.link.from, piece.stops.at(-1).x);
  }
}

// Cuts a link into one piece for each frame that it passes through.
function cutLink(link, boxes) {
  const chain = (item) => {
    const found = [];
    for (let box = boxes.get(item); box.frame; box = box.frame) found.push(box);
    return found;
  };
  const [up, down] = [chain(link.from), chain(link.to)];
  while (up.at(-1) === down.at(-1)) [up, down].forEach((list) => list.pop());
  const middle = { from: up.pop(), to: down.pop() };
  link.pieces = [...up.map((from) => ({ from, to: null })), middle, ...down.reverse().map((to) => ({ from: null, to }))];
  for (const piece of link.pieces) {
    piece.link = link;
    piece.frame = (piece.from ?? piece.to).frame;
    piece.frame.pieces.push(piece);
  }
}

// The corners of a link, which joins them by vertical lines and S-curves in turn.
function pathPoints(link) {
  const points = [];
  for (const { stops, frame } of link.pieces) {
    for (const stop of stops) {
      const ports = stop === stops[0] ? stop.exits : stop.entries;
      const x = frame.middle + stop.x + (ports?.get(link.from) ?? 0);
      const top = stop === stops[0] && !stop.lane ? stop.y + stop.height : stop.rowTop;
      const bottom = stop === stops.at(-1) && !stop.lane ? stop.y : stop.rowBottom;
      points.push([x, frame.top + top], [x, frame.top + bottom]);
    }
  }
  return points;
}

// Slides both ends of each link along their boxes towards where the link is headed, which spares it a bend,
// and keeps the arrows that end at one box apart.
function slideEnds(links, boxes) {
  const within = (box, x) => Math.max(box.middle - box.width * 0.3, Math.min(box.middle + box.width * 0.3, x));
  const arriving = new Map();
  for (const link of links) {
    const { points } = link;
    points[0][0] = points[1][0] = within(boxes.get(link.from), points.length > 4 ? points[2][0] : (points[1][0] + points[2][0]) / 2);
    if (!arriving.has(link.to)) arriving.set(link.to, []);
    arriving.get(link.to).push(points);
  }
  for (const [item, paths] of arriving) {
    const box = boxes.get(item);
    const step = Math.min(20, (box.width * 0.6) / paths.length);
    paths.sort((a, b) => a.at(-3)[0] - b.at(-3)[0]);
    let least = -Infinity;
    paths.forEach((points, i) => {
      const most = within(box, Infinity) - (paths.length - 1 - i) * step;
      points.at(-1)[0] = points.at(-2)[0] = Math.min(most, Math.max(least, within(box, points.at(-3)[0])));
      least = points.at(-1)[0] + step;
    });
  }
}

// `measure` gives the size of a closed item, and the least width of an open one.
function layOut(scene, measure) {
  const boxes = new Map();
  const frameOf = new Map();
  for (const item of scene.below(scene.items[ROOT], (group) => scene.drawnChildren(group))) {
    const frame = frameOf.get(item.parent) ?? null;
    const framed = item.open && (item.id === ROOT || item.type === "module" || item.type === "repeat");
    frameOf.set(item, frame);
    if (item.open && !framed) continue;
    const box = { item, frame, order: item.length > 0 ? item.first : -1, ...measure(item) };
    if (framed) frameOf.set(item, Object.assign(box, { boxes: [], pieces: [], entries: new Map(), exits: new Map() }));
    frame?.boxes.push(box);
    boxes.set(item, box);
  }
  const links = scene.drawnLinks();
  const forward = links.filter((link) => !link.loops);
  for (const link of forward) cutLink(link, boxes);
  const all = [...boxes.values()];
  for (const box of [...all].reverse()) if (box.boxes) layOutFrame(box);
  for (const box of all) {
    box.middle = box.frame ? box.frame.middle + box.x : box.width / 2;
    box.top = box.frame ? box.frame.top + box.y : 0;
    box.left = box.middle - box.width / 2;
  }
  for (const link of forward) link.points = pathPoints(link);
  slideEnds(forward, boxes);
  return { boxes, links, bounds: all[0] };
}
