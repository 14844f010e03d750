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
loss.backward()""",
    "%explore x=x - 0.5",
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
    expect(details(page).locator("h4")).to_have_text("loss.backward()")
    expect(value).to_be_visible()
    expect(page.get_by_role("button", name="Play", exact=True)).to_be_visible()
    page.get_by_role("slider").fill("0")
    expect(value).to_be_hidden()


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
