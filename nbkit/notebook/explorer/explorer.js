// The explorer's front. It only shows what the kernel sends and reports what the user does.
// `Viewer` comes from draw/viewer.js, which is put in front of this file.

const PLAY_PAUSE_MS = 450;
const PATIENCE_MS = 2000;
const GRADIENT_ROW = 'text[fill="#7b2fb8"]';

const LAYOUT = `
<div class="nbkit-bar">
  <input type="search" placeholder="Search, or type an address" aria-label="Search">
  <span class="nbkit-status" role="status"></span>
  <button data-do="out" aria-label="Zoom out" title="Zoom out (-)">−</button>
  <button data-do="in" aria-label="Zoom in" title="Zoom in (+)">+</button>
  <button data-do="fit" title="As much as can be read (0)">Fit</button>
  <button data-do="all" title="The whole picture, however small (9)">All</button>
  <button data-do="enlarge" title="Full screen. You can also drag the lower right corner">Enlarge</button>
  <button data-do="reset" title="Back to the recorded values and the first folds">Reset</button>
</div>
<div class="nbkit-notice" role="note"></div>
<div class="nbkit-main">
  <div class="nbkit-canvas" tabindex="0" role="application" aria-label="Graph"></div>
  <div class="nbkit-details" tabindex="0" aria-live="polite"></div>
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

// In a notebook `x` cuts the cell and `d d` deletes it. Only saving and leaving are its business here.
function isForTheNotebook({ key, ctrlKey, metaKey }) {
  return key === "Escape" || ((ctrlKey || metaKey) && key.toLowerCase() === "s");
}

// What stands between backticks is code.
function write(element, words) {
  const code = (textContent) => Object.assign(document.createElement("code"), { textContent });
  element.replaceChildren(...words.split("`").map((piece, at) => (at % 2 ? code(piece) : piece)));
}

function render({ model, el }) {
  const root = document.createElement("div");
  root.className = "nbkit-viewer";
  root.innerHTML = LAYOUT;
  // So that a click between the controls does not hand the keys to the notebook.
  root.tabIndex = -1;
  // The still picture that follows is for readers without a kernel.
  const hideStill = document.createElement("style");
  hideStill.textContent = `.${model.get("still")} { display: none; }`;
  el.append(root, hideStill);

  const part = (selector) => root.querySelector(selector);
  const [canvas, details, search, slider] = [".nbkit-canvas", ".nbkit-details", "[type=search]", "[type=range]"].map(part);
  const viewer = new Viewer(canvas, (id) => ask("activate", id));

  let unanswered = 0;
  let impatience;
  function ask(action, argument = null) {
    if (unanswered++ === 0) {
      impatience = setTimeout(() => (part(".nbkit-status").textContent = "Waiting for the kernel…"), PATIENCE_MS);
    }
    model.send({ action, argument });
  }

  // The next step is asked for only once the last has arrived, so a busy kernel gets no backlog.
  let playing = false;
  let timer;
  function play(on) {
    playing = on;
    clearTimeout(timer);
    part("[data-do=play]").textContent = on ? "Pause" : "Play";
  }

  let dragged = null;
  function followSlider() {
    if (dragged === null || unanswered) return;
    // Until a trial is made, the slider lacks the steps of its backward passes.
    ask("step_to", dragged === Number(slider.max) ? Number.MAX_SAFE_INTEGER : dragged);
    dragged = null;
  }

  const actions = {
    in: () => viewer.zoom(1.25),
    out: () => viewer.zoom(0.8),
    fit: () => viewer.fit(),
    all: () => viewer.fit(0),
    enlarge: () => (document.fullscreenElement ? document.exitFullscreen() : root.requestFullscreen()),
    search: () => search.focus(),
    reset: () => ask("reset"),
    back: () => ask("step_by", -1),
    // The button starts again at the end. The key does not, since it may be held down.
    forward: (button) => (button && model.get("scene").at_end ? ask("step_to", 0) : ask("step_by", 1)),
    nan: () => ask("run_to_nan"),
    earlier: () => ask("turn", -1),
    later: () => ask("turn", 1),
    measure: () => ask("measure"),
    go_to: (button) => ask("go_to", Number(button.dataset.to)),
    copy(button) {
      getSelection().selectAllChildren(part(".nbkit-address"));
      // The clipboard API is missing on a server that is reached by plain http.
      if (document.execCommand("copy")) button.textContent = "Copied";
    },
    play() {
      play(!playing);
      if (playing) model.get("scene").at_end ? ask("step_to", 0) : ask("step_by", 1);
    },
  };
  function perform(name, button) {
    if (["reset", "back", "forward", "nan"].includes(name)) play(false);
    actions[name]?.(button);
  }

  root.addEventListener("click", ({ target }) => perform(target.dataset.do, target));
  root.addEventListener("keydown", (event) => {
    if (isForTheNotebook(event)) return;
    event.stopPropagation();
    const { key, target } = event;
    const hasItsOwnUse = target.matches("input") || (key === " " && target.matches("button"));
    if (hasItsOwnUse || event.ctrlKey || event.metaKey || event.altKey || !(key in KEYS)) return;
    event.preventDefault();
    perform(KEYS[key]);
  });
  root.addEventListener("fullscreenchange", () => {
    part("[data-do=enlarge]").textContent = document.fullscreenElement ? "Shrink" : "Enlarge";
  });
  search.addEventListener("keydown", (event) => event.key === "Enter" && ask("search", search.value));
  search.addEventListener("input", () => search.value || ask("search", ""));
  slider.addEventListener("input", () => {
    play(false);
    dragged = Number(slider.value);
    part(".nbkit-count").textContent = `${dragged + 1} of ${Number(slider.max) + 1}`;
    followSlider();
  });

  let shown;
  function showPicture(scene) {
    if (shown !== model.get("picture")) viewer.show((shown = model.get("picture")), !scene.focus);
    for (const [name, ids] of Object.entries(scene.classes)) viewer.mark(`nbkit-${name}`, ids);
    viewer.mark("nbkit-growing", Object.keys(scene.gradients));
    for (const box of canvas.querySelectorAll(".node")) {
      const [row, ...others] = box.querySelectorAll(GRADIENT_ROW);
      if (!row) continue;
      row.dataset.final ??= row.textContent;
      row.textContent = scene.gradients[box.dataset.id] ?? row.dataset.final;
      // Graphviz placed the row by its start, so a longer text would be off centre.
      row.setAttribute("dx", 2.6 * (row.dataset.final.length - row.textContent.length));
      for (const each of [row, ...others]) each.classList.add("nbkit-gradient");
    }
    viewer.point(scene.focus);
  }

  // The control that has the focus is replaced too, and the keys must not fall to the notebook.
  function showDetails(html) {
    const focused = details.contains(document.activeElement) && document.activeElement;
    const title = () => details.querySelector("h4")?.textContent;
    const before = title();
    details.innerHTML = html; // the kernel escapes all text in this
    if (title() !== before) details.scrollTop = 0;
    if (!focused || focused === details) return;
    const isTurn = ["earlier", "later"].includes(focused.dataset.do);
    ((isTurn && part(`[data-do=${focused.dataset.do}]`)) || details).focus({ preventScroll: true });
  }

  function update() {
    const scene = model.get("scene");
    unanswered = Math.max(0, unanswered - 1);
    clearTimeout(impatience);
    write(part(".nbkit-status"), scene.status);
    write(part(".nbkit-notice"), scene.notice);
    part("[data-do=forward]").textContent = scene.at_end ? "Restart" : "Step";
    showPicture(scene);
    showDetails(scene.details);
    slider.max = scene.steps - 1;
    if (dragged === null && !unanswered) {
      const place = `${scene.backward ? "backward, " : ""}${scene.step + 1} of ${scene.steps}`;
      part(".nbkit-count").textContent = scene.step === null ? "as recorded" : place;
      slider.value = scene.step ?? 0;
    }
    followSlider();
    clearTimeout(timer);
    if (scene.step === null || scene.at_end) play(false);
    else if (playing) timer = setTimeout(() => ask("step_by", 1), PLAY_PAUSE_MS);
  }
  model.on("change:scene", update);
  update();
  // A tall picture gets a taller canvas, as far as the window allows.
  root.style.setProperty("--nbkit-height", `clamp(440px, ${viewer.size().height + 30}px, 72vh)`);

  // With its kernel gone, the explorer makes way for the still picture.
  function retire() {
    play(false);
    root.remove();
    hideStill.remove();
  }
  const kernel = model.widget_manager?.kernel;
  const watch = (_, status) => ["restarting", "autorestarting", "terminating", "dead"].includes(status) && retire();
  kernel?.statusChanged.connect(watch);
  kernel?.disposed.connect(retire);

  return () => {
    retire();
    viewer.close();
    kernel?.statusChanged.disconnect(watch);
    kernel?.disposed.disconnect(retire);
    model.off("change:scene", update);
  };
}

export default { render };
