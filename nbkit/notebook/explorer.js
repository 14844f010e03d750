// The explorer's front. It only shows what the kernel sends and reports what the user does.
// `Viewer` comes from draw/viewer.js, which is put in front of this file.

const PLAY_PAUSE_MS = 450;
const READABLE = 0.75;

const LAYOUT = `
<div class="nbkit-bar">
  <input type="search" placeholder="Search names, ops, modules" aria-label="Search">
  <span class="nbkit-status" role="status"></span>
  <button data-do="out" aria-label="Zoom out" title="Zoom out (-)">−</button>
  <button data-do="in" aria-label="Zoom in" title="Zoom in (+)">+</button>
  <button data-do="fit" title="Fit (0)">Fit</button>
  <button data-do="reset" title="Back to the recorded values and the first folds">Reset</button>
</div>
<div class="nbkit-main">
  <div class="nbkit-canvas" tabindex="0" role="application" aria-label="Graph"></div>
  <div class="nbkit-details" aria-live="polite"></div>
</div>
<div class="nbkit-bar">
  <button data-do="back" title="Step back (←)">Back</button>
  <button data-do="play" title="Play a trial (space)">Play</button>
  <button data-do="forward" title="Step forward (→)">Step</button>
  <input type="range" min="0" value="0" aria-label="Step">
  <span class="nbkit-count"></span>
  <button data-do="nan">Run to first NaN</button>
</div>`;

const KEYS = { ArrowLeft: "back", ArrowRight: "forward", " ": "play", "/": "search", "[": "earlier", "]": "later" };

function render({ model, el }) {
  const root = document.createElement("div");
  root.className = "nbkit-viewer";
  root.innerHTML = LAYOUT;
  // Or JupyterLab would take the arrow keys to move between cells.
  root.dataset.lmSuppressShortcuts = "true";
  // The still picture that follows is for readers without a kernel.
  const hideStill = document.createElement("style");
  hideStill.textContent = `.${model.get("still")} { display: none; }`;
  el.append(root, hideStill);

  const part = (selector) => root.querySelector(selector);
  const [canvas, search, slider] = [".nbkit-canvas", "[type=search]", "[type=range]"].map(part);
  const ask = (action, argument = null) => model.send({ action, argument });
  const viewer = new Viewer(canvas, (id) => ask("activate", id));

  // The next step is asked for only once the last has arrived, so a busy kernel gets no backlog.
  let playing = false;
  let timer;
  function play(on) {
    playing = on;
    clearTimeout(timer);
    part("[data-do=play]").textContent = on ? "Pause" : "Play";
  }

  const actions = {
    in: () => viewer.zoom(1.25),
    out: () => viewer.zoom(0.8),
    fit: () => viewer.fit(),
    search: () => search.focus(),
    reset: () => ask("reset"),
    back: () => ask("step_by", -1),
    forward: () => ask("step_by", 1),
    nan: () => ask("run_to_nan"),
    earlier: () => ask("turn", -1),
    later: () => ask("turn", 1),
    play() {
      play(!playing);
      if (playing) model.get("scene").at_end ? ask("step_to", 0) : ask("step_by", 1);
    },
  };
  function perform(name) {
    if (["reset", "back", "forward", "nan"].includes(name)) play(false);
    actions[name]?.();
  }

  root.addEventListener("click", (event) => perform(event.target.dataset.do));
  canvas.addEventListener("keydown", (event) => {
    if (event.defaultPrevented || event.ctrlKey || event.metaKey || !(event.key in KEYS)) return;
    event.preventDefault();
    event.stopPropagation();
    perform(KEYS[event.key]);
  });
  search.addEventListener("keydown", (event) => event.key === "Enter" && ask("search", search.value));
  search.addEventListener("input", () => search.value || ask("search", ""));
  slider.addEventListener("change", () => {
    play(false);
    ask("step_to", Number(slider.value));
  });

  let shown;
  function update() {
    const scene = model.get("scene");
    if (shown !== model.get("picture")) {
      viewer.show((shown = model.get("picture")));
      // After a fold, a picture that fits is shown whole; a larger one keeps its zoom.
      const size = viewer.svg?.getBoundingClientRect();
      const fits = size && size.width < canvas.clientWidth && size.height < canvas.clientHeight;
      if (fits || !scene.focus) viewer.fit(fits ? viewer.scale : READABLE);
    }
    for (const [name, ids] of Object.entries(scene.classes)) viewer.mark(`nbkit-${name}`, ids);
    viewer.point(scene.focus);
    // The kernel escapes all text in this.
    part(".nbkit-details").innerHTML = scene.details;
    part(".nbkit-status").textContent = scene.status;
    part(".nbkit-count").textContent = scene.step === null ? "as recorded" : `${scene.step + 1} of ${scene.steps}`;
    slider.max = scene.steps - 1;
    slider.value = scene.step ?? 0;
    clearTimeout(timer);
    if (scene.step === null || scene.at_end) play(false);
    else if (playing) timer = setTimeout(() => ask("step_by", 1), PLAY_PAUSE_MS);
  }
  model.on("change:scene", update);
  update();

  // The canvas has no size until it is on the page.
  const placed = new ResizeObserver(() => {
    if (!canvas.clientWidth) return;
    placed.disconnect();
    viewer.fit(READABLE);
    viewer.bringIntoView(model.get("scene").focus);
  });
  placed.observe(canvas);

  return () => {
    play(false);
    placed.disconnect();
    model.off("change:scene", update);
  };
}

export default { render };
