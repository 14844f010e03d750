"""The explorer, the toolbar and the pictures, in real JupyterLab in Chromium."""

import json
import re
from importlib.metadata import version

import pytest
import torch
from browser import CHROMIUM, NO_CHROMIUM, jupyterlab
from playwright.sync_api import expect

import nbkit

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason=NO_CHROMIUM)

MARKUP = "<img src=x onerror=window.injected=1>"
CELLS = [
    "%load_ext nbkit\nimport torch, nbkit\nx = torch.rand(6, 8)\n%immediate_on --i-know",
    f"""\
def block(h):
    inner = layer(h).exp()
    return inner + 1

layer = torch.nn.Linear(8, 8)
odd = nbkit.feed("{MARKUP}", torch.ones(8))
logs = x.log()  # {MARKUP}
hidden = block(logs)
loss = (hidden * odd).sum()
wave = logs
for _ in range(9):
    wave = wave.sin().cos()
loss.backward()""",
    "%explore x=torch.rand(6, 8) - 0.5",
    "%graph",
    "from nbkit.notebook.toolbar import toolbar\ntoolbar()",
    "print(nbkit.get_mode())",
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab
        assert lab.outside == []


@pytest.fixture(scope="module")
def notebook(lab):
    page = lab.open("explore", CELLS)
    lab.run_all(page)
    return page


@pytest.fixture
def page(notebook):
    notebook.get_by_role("button", name="Reset", exact=True).click()
    expect(notebook.locator(".nbkit-count")).to_have_text("as recorded")
    expect(notebook.locator(".nbkit-details")).to_contain_text("Click a node")
    notebook.get_by_role("button", name="Fit", exact=True).click()
    return notebook


def node(page, words):
    return page.locator(".nbkit-canvas .node", has_text=words)


def details(page):
    return page.locator(".nbkit-details")


def has_class(name):
    return re.compile(rf"\bnbkit-{name}\b")


def test_a_click_shows_source_values_and_ancestors(page):
    node(page, "inner = exp").click()
    expect(details(page).locator("mark").first).to_have_text("layer(h).exp()")
    expect(details(page)).to_contain_text("In[2], line 2, in block")
    expect(details(page).get_by_label("Heat map")).to_have_count(2)
    expect(node(page, "logs = log")).to_have_class(has_class("ancestor"))
    expect(node(page, "loss = sum")).to_have_class(has_class("unrelated"))


def test_clicks_fold_and_unfold_and_search_unfolds(page):
    page.locator(".nbkit-canvas .cluster text", has_text="block()").click()
    expect(node(page, "inner = exp")).to_have_count(0)
    node(page, "block()").click()
    page.locator(".nbkit-canvas .cluster text", has_text="block()").click()
    expect(node(page, "inner = exp")).to_have_count(0)
    search = page.get_by_label("Search", exact=True).last
    search.fill("inner")
    search.press("Enter")
    expect(node(page, "inner = exp")).to_have_class(has_class("selected"))
    expect(page.locator(".nbkit-status")).to_have_text("Match 1 of 1")


def test_pan_zoom_and_fit(page):
    target = node(page, "loss = sum")
    start = target.bounding_box()
    canvas = page.locator(".nbkit-canvas").bounding_box()
    page.mouse.move(canvas["x"] + 10, canvas["y"] + 100)
    page.mouse.down()
    page.mouse.move(canvas["x"] + 60, canvas["y"] + 100)
    page.mouse.up()
    assert target.bounding_box()["x"] == pytest.approx(start["x"] + 50, abs=1)
    page.keyboard.press("+")
    assert target.bounding_box()["width"] == pytest.approx(start["width"] * 1.25, abs=1)
    page.keyboard.press("0")
    assert target.bounding_box()["x"] == pytest.approx(start["x"], abs=1)


def test_the_keyboard_selects_and_steps(page):
    page.locator(".nbkit-canvas").focus()
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    expect(details(page).locator("h4")).to_have_text("loss.backward()")
    for key, step in (("ArrowRight", 1), ("ArrowRight", 2), ("ArrowLeft", 1)):
        page.keyboard.press(key)
        expect(page.locator(".nbkit-count")).to_contain_text(f"{step} of")


def test_values_appear_as_a_trial_plays(page):
    value = node(page, "loss = sum").locator("text", has_text="nan").first
    page.get_by_role("button", name="Run to first NaN").click()
    expect(details(page).locator("h4")).to_have_text("logs = log(x)")
    expect(value).to_be_hidden()
    page.get_by_role("button", name="Play", exact=True).click()
    expect(page.locator(".nbkit-count")).to_contain_text("backward")
    expect(value).to_be_visible()
    expect(page.get_by_role("button", name="Play", exact=True)).to_be_visible()
    page.get_by_role("slider").fill("0")
    expect(value).to_be_hidden()


def notebook_state(page):
    return page.evaluate("""() => {
        const { content } = jupyterapp.shell.currentWidget;
        const cells = content.widgets.map(({ model }) => [model.type, model.sharedModel.source, model.executionCount]);
        return [content.activeCellIndex, cells];
    }""")


def show_the_loop(page):
    search = page.locator(".nbkit-viewer [type=search]")
    search.fill("cos")
    search.press("Enter")
    expect(details(page)).to_contain_text("repeat 1 of 9")


def test_no_control_lets_stray_keys_edit_the_notebook(page):
    show_the_loop(page)
    before = notebook_state(page)
    controls = page.locator(".nbkit-viewer :is(button, input, [tabindex])")
    assert controls.count() > 15
    # As handles, since an arrow moves the slider, and the side panel then has other controls.
    for control in controls.element_handles():
        control.focus()
        for key in ("x", "d", "d", "a", "b", "m", "1", "z", "j", "Control+Shift+ArrowUp", "Shift+M"):
            page.keyboard.press(key)
        assert control.evaluate("control => control === document.activeElement")
    # Between the controls too.
    for place in (".nbkit-count", ".nbkit-details h4"):
        page.locator(place).click()
        page.keyboard.type("xdd")
    assert notebook_state(page) == before


def test_saving_gets_through(lab, page):
    page.evaluate("jupyterapp.shell.currentWidget.model.dirty = true")
    page.locator(".nbkit-canvas").click(position={"x": 5, "y": 5})
    page.keyboard.press("Control+s")
    page.wait_for_function("!jupyterapp.shell.currentWidget.model.dirty")


def test_the_focus_stays_inside_when_the_panel_is_replaced(page):
    show_the_loop(page)
    page.get_by_label("Later repeat").click()
    expect(details(page)).to_contain_text("repeat 2 of 9")
    page.keyboard.press("Enter")
    expect(details(page)).to_contain_text("repeat 3 of 9")
    details(page).locator(".nbkit-link").first.click()
    expect(details(page).locator("h4")).to_contain_text("sin")
    expect(details(page)).to_be_focused()


def test_the_slider_follows_the_arrows_and_shows_each_step_while_dragged(page):
    slider = page.get_by_role("slider")
    slider.focus()
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    expect(page.locator(".nbkit-count")).to_contain_text("4 of")
    place = slider.bounding_box()
    page.mouse.move(place["x"] + 20, place["y"] + 5)
    page.mouse.down()
    page.mouse.move(place["x"] + place["width"], place["y"] + 5, steps=8)
    expect(details(page).locator("h4")).to_contain_text("Back through")
    page.mouse.up()


def test_the_end_of_the_slider_is_the_end_of_the_backward_pass_and_step_then_starts_again(page):
    page.get_by_role("slider").press("End")
    expect(page.locator(".nbkit-count")).to_have_text(re.compile(r"backward, (\d+) of \1$"))
    page.get_by_role("button", name="Restart", exact=True).click()
    expect(page.locator(".nbkit-count")).to_have_text(re.compile("^1 of"))


def test_an_address_can_be_searched_and_copied(page):
    search = page.locator(".nbkit-viewer [type=search]")
    search.fill("block.inner")
    search.press("Enter")
    expect(details(page).locator("h4")).to_contain_text("inner = exp")
    address = details(page).locator(".nbkit-address").inner_text()
    page.get_by_label("Copy the address").click()
    search.fill("")
    search.press("Control+v")
    expect(search).to_have_value(address)


def is_in_sight(page, target):
    inner, outer = target.bounding_box(), page.locator(".nbkit-canvas").bounding_box()
    return all(
        outer[at] <= inner[at] and inner[at] + inner[size] <= outer[at] + outer[size]
        for at, size in (("x", "width"), ("y", "height"))
    )


def test_fit_stays_readable_and_a_search_zooms_back_in(page):
    for _ in range(8):
        page.get_by_label("Zoom out").click()
    show_the_loop(page)
    selected = page.locator(".nbkit-selected")
    assert selected.locator("text").first.bounding_box()["height"] > 10 and is_in_sight(page, selected)
    page.locator(".nbkit-main").evaluate("main => main.style.height = '240px'")
    page.get_by_role("button", name="All", exact=True).click()
    assert all(is_in_sight(page, box) for box in page.locator(".nbkit-canvas .node").all())
    page.get_by_role("button", name="Fit", exact=True).click()
    assert selected.locator("text").first.bounding_box()["height"] > 10 and is_in_sight(page, selected)
    page.locator(".nbkit-main").evaluate("main => main.style.height = ''")


def test_the_canvas_can_be_enlarged(page):
    canvas, main = page.locator(".nbkit-canvas"), page.locator(".nbkit-main")
    main.evaluate(
        "main => main.scrollIntoView({ block: 'end' }) ?? main.closest('.jp-WindowedPanel-outer').scrollBy(0, 200)"
    )
    before, place = canvas.bounding_box(), main.bounding_box()
    corner = place["x"] + place["width"] - 4, place["y"] + place["height"] - 4
    page.mouse.move(*corner)
    page.mouse.down()
    page.mouse.move(corner[0], corner[1] + 80)
    page.mouse.up()
    assert canvas.bounding_box()["height"] == pytest.approx(before["height"] + 80, abs=2)
    main.evaluate("main => main.style.height = ''")
    page.get_by_role("button", name="Enlarge").click()
    shrink = page.get_by_role("button", name="Shrink")
    expect(shrink).to_be_visible()
    assert canvas.bounding_box()["width"] > before["width"] + 100
    shrink.click()
    expect(shrink).to_have_count(0)


@pytest.mark.parametrize("width", [900, 600])
def test_a_narrow_window_keeps_the_selection_and_every_control_in_sight(page, width):
    show_the_loop(page)
    size = page.viewport_size
    page.set_viewport_size({**size, "width": width})
    page.wait_for_function(f"document.querySelector('.nbkit-viewer').getBoundingClientRect().right < {width}")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert is_in_sight(page, page.locator(".nbkit-selected"))
    for control in page.locator(".nbkit-bar > *").all():
        place = control.bounding_box()
        assert place["x"] + place["width"] <= width
    page.set_viewport_size(size)


def test_faded_boxes_take_the_colours_of_a_dark_theme(lab, page):
    node(page, "logs = log").click()
    faded = node(page, "loss = sum")
    expect(faded).to_have_class(has_class("unrelated"))
    page.emulate_media(color_scheme="dark")
    expect(faded.locator("path")).to_have_css("fill", "rgb(17, 17, 17)")
    expect(faded.locator("text").first).to_have_css("fill", re.compile(r"rgba?\(255, 255, 255"))
    page.emulate_media(color_scheme="light")
    page.wait_for_selector("#jupyterlab-splash", state="detached")


def test_markup_is_shown_as_text(page):
    node(page, MARKUP).first.click()
    expect(details(page).locator("h4")).to_contain_text(MARKUP)
    node(page, "logs = log").click()
    expect(details(page)).to_contain_text(f"# {MARKUP}")
    assert page.locator(".nbkit-viewer img").count() == 0 and page.evaluate("window.injected") is None


@pytest.mark.skipif(int(version("ipywidgets").split(".")[0]) < 8, reason="JupyterLab 4 needs ipywidgets 8")
def test_the_toolbar_switches_the_mode(lab, page):
    expect(page.locator(".widget-toggle-button.mod-active")).to_have_text("immediate")
    page.locator(".widget-toggle-button", has_text="graph").click()
    lab.cell(page, 5).locator(".cm-content").click()
    lab.command(page, "notebook:run-cell")
    expect(lab.cell(page, 5).locator(".jp-OutputArea")).to_have_text("graph")


def test_an_untrusted_copy_without_the_kernel_shows_still_pictures(lab, page):
    expect(lab.cell(page, 2).locator("img")).to_be_hidden()
    lab.command(page, "docmanager:save")
    saved = json.loads((lab.folder / "explore.ipynb").read_text())
    assert len(json.dumps(saved["cells"][2])) < 150_000
    # Any change breaks the signature that makes a notebook trusted.
    saved["cells"][0]["source"] = "# edited"
    (lab.folder / "copy.ipynb").write_text(json.dumps(saved))
    copy = lab.open("copy")
    for index in (2, 3):
        image = lab.cell(copy, index).locator("img")
        expect(image).to_be_visible()
        assert image.evaluate("image => image.naturalWidth") > 100
    copy.close()


def test_a_reload_keeps_it_alive_and_a_restart_leaves_the_still_picture(lab, page):
    """The last of the tests that share the notebook, since it ends its kernel."""
    lab.command(page, "docmanager:save")
    lab.reload(page)
    page.get_by_role("button", name="Step", exact=True).click()
    expect(page.locator(".nbkit-count")).to_contain_text("1 of")
    output = lab.cell(page, 2).locator(".jp-OutputArea")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    for reloads in (False, True):
        if reloads:
            lab.reload(page)
            expect(page.get_by_text("model not found").first).to_be_attached()
        expect(output.locator("img")).to_be_visible()
        expect(page.locator(".nbkit-viewer")).to_have_count(0)
        assert output.inner_text().strip().startswith("Run this cell to explore.")


def test_the_stand_alone_page(lab):
    nbkit.trace(lambda x: (x + 1).relu(), torch.zeros(9)).draw(lab.folder / "graph.html")
    page = lab.browser.new_page()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((lab.folder / "graph.html").as_uri())
    before = node(page, "x + 1").bounding_box()["width"]
    page.keyboard.press("-")
    assert node(page, "x + 1").bounding_box()["width"] < before
    node(page, "x + 1").click()
    expect(details(page).locator("mark").last).to_have_text("x + 1")
    assert len(requests) == 1
    page.close()
