// Pan, zoom and keys for a Graphviz SVG. Shared by the explorer and the stand-alone page.

const MARGIN = 12;
// At this scale the smaller text is 9 px tall.
const READABLE = 0.85;
const LARGEST_FIT = 1.15;
const PAN_KEYS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

class Viewer {
  // `activate(id)` is called when a box or the title of a frame is clicked, or Enter is pressed on it.
  constructor(canvas, activate) {
    Object.assign(this, { canvas, activate, x: 0, y: 0, scale: 1, cursor: null, smallest: READABLE });
    this.adopt();
    canvas.addEventListener("pointerdown", (event) => this.drag(event));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey || !this.key(event)) return;
      event.preventDefault();
      event.stopPropagation();
    });
    // This also places the picture for the first time, once the canvas is on the page.
    this.resizes = new ResizeObserver(() => canvas.clientWidth && this.fit(this.smallest));
    this.resizes.observe(canvas);
  }

  close() {
    this.resizes.disconnect();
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

  // After a fold, a picture that fits is shown whole; a larger one keeps its place, unless it is `fresh`.
  show(svg, fresh) {
    this.canvas.innerHTML = svg;
    this.adopt();
    this.cursor = null;
    const { width, height } = this.size();
    const fits = width * READABLE < this.canvas.clientWidth && height * READABLE < this.canvas.clientHeight;
    if (fresh || (fits && this.scale <= LARGEST_FIT)) this.fit();
  }

  size() {
    return { width: this.svg?.width.baseVal.value ?? 0, height: this.svg?.height.baseVal.value ?? 0 };
  }

  find(id) {
    return this.canvas.querySelector(`[data-id="${id}"]`);
  }

  apply() {
    if (this.svg) this.svg.style.transform = `translate(${this.x}px, ${this.y}px) scale(${this.scale})`;
  }

  // If the whole picture needs a scale below `smallest`, the cursor or else the first box is shown.
  fit(smallest = READABLE) {
    if (!this.svg) return;
    const { width, height } = this.size();
    const [across, down] = [this.canvas.clientWidth, this.canvas.clientHeight];
    const whole = Math.min(LARGEST_FIT, (across - 2 * MARGIN) / width, (down - 2 * MARGIN) / height);
    this.smallest = smallest;
    this.scale = Math.max(whole, smallest, 0.01);
    this.x = (across - width * this.scale) / 2;
    this.y = Math.max(MARGIN, (down - height * this.scale) / 2);
    this.apply();
    this.bringIntoView(this.cursor ?? this.inReadingOrder(".node")[0]);
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.apply();
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const ratio = Math.min(6, Math.max(0.02, this.scale * factor)) / this.scale;
    this.scale *= ratio;
    this.smallest = this.scale;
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
    if (id && this.scale < READABLE) this.zoom(READABLE / this.scale);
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
    else if (key === "9") this.fit(0);
    else return false;
    return true;
  }

  inReadingOrder(selector) {
    return [...this.canvas.querySelectorAll(selector)]
      .map((element) => [element.getBBox(), element.dataset.id])
      .sort(([a], [b]) => a.y - b.y || a.x - b.x)
      .map(([, id]) => id);
  }

  moveCursor(by) {
    const ids = this.inReadingOrder(".node, .cluster");
    const at = ids.indexOf(this.cursor);
    if (ids.length) this.point(ids.at(at < 0 ? Math.min(by, 0) : (at + by) % ids.length));
  }
}
