// Pans and zooms the graph by pointer, wheel and two fingers.

class Camera {
  constructor(surface, canvas) {
    Object.assign(this, { surface, canvas, x: 0, y: 0, scale: 1, pointers: new Map(), travelled: 0 });
    surface.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    surface.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      this.pointers.set(event.pointerId, this.position(event));
      this.travelled = 0;
    });
    window.addEventListener("pointermove", (event) => this.onMove(event));
    for (const name of ["pointerup", "pointercancel"]) window.addEventListener(name, (event) => this.pointers.delete(event.pointerId));
  }

  // Whether the click that just ended was the end of a drag.
  get dragged() {
    return this.travelled > 4;
  }

  get size() {
    return this.surface.getBoundingClientRect();
  }

  position(event) {
    return { x: event.clientX - this.size.left, y: event.clientY - this.size.top };
  }

  onWheel(event) {
    event.preventDefault();
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 20;
    if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(-Math.max(-40, Math.min(40, event.deltaY * unit)) / 150), this.position(event));
    else this.pan(-event.deltaX * unit, -event.deltaY * unit);
  }

  onMove(event) {
    const before = this.pointers.get(event.pointerId);
    if (!before) return;
    const now = this.position(event);
    this.pointers.set(event.pointerId, now);
    this.travelled += Math.hypot(now.x - before.x, now.y - before.y);
    const other = [...this.pointers.values()].find((point) => point !== now);
    const reach = (point) => Math.max(1, Math.hypot(point.x - other.x, point.y - other.y));
    if (other) this.zoom(reach(now) / reach(before), other);
    else this.pan(now.x - before.x, now.y - before.y);
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.canvas.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
  }

  zoom(factor, about = { x: this.size.width / 2, y: this.size.height / 2 }) {
    const change = Math.max(0.002, Math.min(3, this.scale * factor)) / this.scale;
    this.scale *= change;
    this.pan((about.x - this.x) * (1 - change), (about.y - this.y) * (1 - change));
  }

  scaleFor(area) {
    return Math.max(0.002, Math.min(1.1, (this.size.width - 48) / area.width, (this.size.height - 48) / area.height));
  }

  centre(area, scale = this.scale) {
    this.scale = scale;
    this.x = this.size.width / 2 - (area.left + area.width / 2) * scale;
    this.y = this.size.height / 2 - (area.top + area.height / 2) * scale;
    this.pan(0, 0);
  }

  // Moves as little as it takes to have the area in sight, and its top left corner if it is too large.
  bringIntoView(area) {
    const shift = (start, length, room) => Math.max(24 - start, Math.min(0, room - 24 - start - length));
    this.pan(
      shift(this.x + area.left * this.scale, area.width * this.scale, this.size.width),
      shift(this.y + area.top * this.scale, area.height * this.scale, this.size.height),
    );
  }
}
