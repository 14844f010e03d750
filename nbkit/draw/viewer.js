// Pan, zoom and keys for a Graphviz SVG. Shared by the explorer and the stand-alone page.

const MARGIN = 12;
const PAN_KEYS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

class Viewer {
  // `activate(id)` is called when a box or the title of a frame is clicked, or Enter is pressed on it.
  constructor(canvas, activate) {
    Object.assign(this, { canvas, activate, x: 0, y: 0, scale: 1, cursor: null });
    this.adopt();
    canvas.addEventListener("pointerdown", (event) => this.drag(event));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey || !this.key(event)) return;
      event.preventDefault();
      event.stopPropagation();
    });
  }

  // Ids move to data-id, since a page can hold several pictures.
  adopt() {
    this.svg = this.canvas.querySelector("svg");
    for (const element of this.canvas.querySelectorAll("[id]")) {
      element.dataset.id = element.id;
      element.removeAttribute("id");
    }
    this.apply();
  }

  show(svg) {
    this.canvas.innerHTML = svg;
    this.adopt();
  }

  find(id) {
    return this.canvas.querySelector(`[data-id="${id}"]`);
  }

  apply() {
    if (this.svg) this.svg.style.transform = `translate(${this.x}px, ${this.y}px) scale(${this.scale})`;
  }

  // Below `smallest` the text would be unreadable, so the top of the picture is shown instead.
  fit(smallest = 0) {
    if (!this.svg) return;
    const [width, height] = [this.svg.width.baseVal.value, this.svg.height.baseVal.value];
    const [across, down] = [this.canvas.clientWidth, this.canvas.clientHeight];
    const whole = Math.min(1.15, (across - 2 * MARGIN) / width, (down - 2 * MARGIN) / height);
    this.scale = Math.max(whole, smallest, 0.01);
    this.x = Math.max(MARGIN, (across - width * this.scale) / 2);
    this.y = Math.max(MARGIN, (down - height * this.scale) / 2);
    this.apply();
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.apply();
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const ratio = Math.min(6, Math.max(0.02, this.scale * factor)) / this.scale;
    this.scale *= ratio;
    this.pan((this.x - x) * (ratio - 1), (this.y - y) * (ratio - 1));
  }

  // Pan an element into sight: to the middle, or by its top left corner if it is too large.
  bringIntoView(id) {
    const inner = this.find(id)?.getBoundingClientRect();
    if (!inner) return;
    const outer = this.canvas.getBoundingClientRect();
    const shift = (start, end, size) => {
      if (inner[start] >= outer[start] && inner[end] <= outer[end]) return 0;
      return outer[start] + Math.max(MARGIN, (outer[size] - inner[size]) / 2) - inner[start];
    };
    this.pan(shift("left", "right", "width"), shift("top", "bottom", "height"));
  }

  // Give a class to the elements with these ids, and to no others.
  mark(name, ids) {
    const wanted = new Set(ids);
    for (const element of this.canvas.querySelectorAll("[data-id]")) {
      element.classList.toggle(name, wanted.has(element.dataset.id));
    }
  }

  point(id) {
    this.cursor = id;
    this.mark("nbkit-cursor", [id]);
    this.bringIntoView(id);
  }

  drag(down) {
    if (down.button !== 0) return;
    const target = down.target.closest(".node, .cluster");
    let last = down;
    let dragged = false;
    this.canvas.setPointerCapture(down.pointerId);
    this.canvas.onpointermove = (move) => {
      dragged ||= Math.hypot(move.clientX - down.clientX, move.clientY - down.clientY) > 4;
      if (!dragged) return;
      this.pan(move.clientX - last.clientX, move.clientY - last.clientY);
      last = move;
    };
    this.canvas.onpointerup = this.canvas.onpointercancel = (up) => {
      this.canvas.onpointermove = this.canvas.onpointerup = this.canvas.onpointercancel = null;
      if (dragged || up.type !== "pointerup") return;
      this.cursor = target?.dataset.id ?? null;
      this.mark("nbkit-cursor", [this.cursor]);
      this.activate(this.cursor);
    };
  }

  // Until the canvas has the focus, the wheel scrolls the notebook.
  wheel(event) {
    if (!event.ctrlKey && !this.canvas.matches(":focus")) return;
    event.preventDefault();
    const { left, top } = this.canvas.getBoundingClientRect();
    this.zoom(Math.exp(-event.deltaY / 400), event.clientX - left, event.clientY - top);
  }

  // Returns whether the key was one of ours.
  key({ key, shiftKey }) {
    if (shiftKey && key in PAN_KEYS) this.pan(...PAN_KEYS[key].map((sign) => 60 * sign));
    else if (key === "ArrowDown" || key === "ArrowUp") this.moveCursor(key === "ArrowDown" ? 1 : -1);
    else if (key === "Enter" && !shiftKey) this.activate(this.cursor);
    else if (key === "+" || key === "=") this.zoom(1.25);
    else if (key === "-") this.zoom(0.8);
    else if (key === "0") this.fit();
    else return false;
    return true;
  }

  // In reading order, over boxes and frames.
  moveCursor(by) {
    const ids = [...this.canvas.querySelectorAll(".node, .cluster")]
      .map((element) => [element.getBBox(), element.dataset.id])
      .sort(([a], [b]) => a.y - b.y || a.x - b.x)
      .map(([, id]) => id);
    const at = ids.indexOf(this.cursor);
    if (ids.length) this.point(ids.at(at < 0 ? Math.min(by, 0) : (at + by) % ids.length));
  }
}
