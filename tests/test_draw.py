"""What pictures show. Most tests read the SVG, since that is what people see."""

import base64
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from IPython.core.error import UsageError
from picture import SVG, Picture, embedded
from torch import nn

import nbkit
from nbkit import draw
from nbkit.draw import pictures, render

MARKUP = '<b>&amp;"\\N</b>{|}'


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.fc(self.norm(x)).relu()


@pytest.fixture
def tower(nb):
    nb["model"] = nn.Sequential(nn.Linear(4, 8), *(Block() for _ in range(6)), nn.Linear(8, 2))
    nb("x = torch.randn(3, 4)")
    nb("%immediate_on\nout = model(x)")
    return nb


def test_an_expression_shows_values_and_gradients(nb):
    nb("%immediate_on\na = torch.tensor(2.0, requires_grad=True)\nb = a * 3\nc = 1 - b\nc.backward()")
    picture = Picture(nb("%graph"))
    assert picture.boxes == [
        ["a", "2", "grad -3"],
        ["b = a * 3", "6", "grad -1"],
        ["c = 1 - b", "-5", "grad 1"],
        ["c.backward()"],
    ]
    assert picture.size[0] > picture.size[1]


def test_state_that_has_changed_says_so(nb):
    nb("%immediate_on\nw = torch.tensor(2.0, requires_grad=True)\nloss = w * w\nloss.backward()")
    nb("with torch.no_grad():\n    w -= 0.25 * w.grad")
    assert Picture(nb("%graph loss")).boxes == [["w", "now 1", "grad 4"], ["loss = w * w", "4", "grad 1"]]


def test_the_order_of_operands_shows():
    first = nbkit.trace(lambda x: x.sin() - x.cos(), torch.zeros(9)).to_dot().source
    assert re.findall(r"headlabel=(\d)", first) == ["1", "2"]


def test_graph_mode_draws_free_sizes_and_dashes(nb):
    nb('%immediate_off\nx = nbkit.placeholder("x", ("batch", 4))\ny = x.view(x.size(0), 2, 2).relu()')
    graph = nb("%graph y")
    assert Picture(graph).boxes[-1] == ["y = relu", "batch × 2 × 2"]
    assert graph.to_dot().source.count("dashed") == 3


def test_repeated_blocks_roll_up(tower):
    picture = Picture(tower("%graph out"))
    assert picture.frames == ["model Sequential", "[1–6] Block ×6"]
    assert picture.titles == [
        "x input",
        "[0] Linear",
        "norm LayerNorm",
        "fc Linear",
        "relu",
        "add",
        "[7] Linear",
    ]
    assert {("[0] Linear", "add", "value"), ("add", "[7] Linear", "value")} < picture.arrows
    assert {kind for _, _, kind in picture.arrows} == {"value"}


def test_blocks_of_different_sizes_do_not_roll_up():
    model = nn.Sequential(*(nn.Linear(size, size + 1) for size in range(2, 16)))
    assert len(Picture(nbkit.trace(model, torch.zeros(1, 2))).boxes) == 15


def test_a_pattern_of_layers_rolls_up():
    model = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(8, 8), nn.ReLU())))
    assert Picture(nbkit.trace(model, torch.zeros(1, 8))).frames[-1] == "Linear, ReLU ×20"


def test_depth(tower):
    assert Picture(tower("%graph --depth 0")).boxes[1] == ["model Sequential", "out: 3 × 2 · 586 parameters"]
    assert Picture(tower("%graph --depth 1")).titles[1:] == ["[0] Linear", "[1–6] Block ×6", "[7] Linear"]


def test_one_module_with_its_parameters(tower):
    picture = Picture(tower("%graph --module model.2 --parameters --direction right"))
    assert ("model.2.fc.weight parameter", "fc Linear", "value") in picture.arrows
    assert not any("model.3" in title for title in picture.titles)
    assert ("model.1", "norm LayerNorm", "value") in picture.arrows


def test_startup(nb):
    nb("%immediate_off\nmodel = nn.Linear(4, 2)\ny = model(torch.ones(1, 4))")
    assert "uniform_" in str(Picture(nb("%graph --startup --depth 9")).titles)
    assert "uniform_" not in str(Picture(nb("%graph --depth 9")).titles)


def test_a_loop_shows_its_last_pass_and_what_it_carries(nb):
    nb("%immediate_on\nh = torch.ones(())\nfor t in range(100):\n    g = h + t\n    h = g * 1\nout = -h")
    picture = Picture(nb("%graph"))
    assert picture.frames == ["loop ×100 In[2], line 3 · pass 100"]
    assert picture.boxes[1:3] == [["g = h + 99", "4951"], ["h = g * 1", "4951"]]
    assert ("h = g * 1", "g = h + 99", "carried") in picture.arrows


def test_a_loop_around_one_function_call_is_still_a_loop(nb):
    nb("def cell(h):\n    return (h + 1).tanh()")
    nb("%immediate_on\nh = torch.ones(9)\nfor _ in range(20): h = cell(h)")
    assert Picture(nb("%graph")).frames == ["loop ×20 In[3], line 3 · pass 20", "cell()"]


def test_a_training_loop(nb, mode):
    nb("model = nn.Linear(4, 2)\nopt = torch.optim.SGD(model.parameters(), 0.1)\nx = torch.randn(3, 4)")
    nb(f"""%mode {mode}
for _ in range(5):
    loss = model(x).sum()
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()""")
    picture = Picture(nb("%graph --backward"))
    assert picture.frames == ["loop ×5 In[3], line 2 · pass 5"]
    assert {
        ("loss.backward()", "clip_grad_norm_()", "gradient"),
        ("clip_grad_norm_()", "SGD.step()", "gradient"),
        ("SGD.step()", "model Linear", "update"),
    } < picture.arrows
    assert "update" not in nb("%graph").to_dot().source


def test_weights_updated_by_hand_stay_outside_the_loop(nb):
    nb("""%immediate_on
w = torch.ones(9, requires_grad=True)
for _ in range(5):
    loss = w.sum()
    loss.backward()
    with torch.no_grad():
        w -= w.grad
    w.grad = None""")
    arrows = Picture(nb("%graph --backward")).arrows
    assert {("w", "loss = sum(w)", "value"), ("w -= w.grad", "w", "update")} < arrows
    assert ("loss.backward()", "w.grad", "gradient") in arrows


def test_a_short_loop_is_drawn_in_full(nb):
    nb("%immediate_on\nh = torch.ones(())\nfor _ in range(2):\n    h = h * 2")
    assert Picture(nb("%graph")).frames == ["loop In[2], line 3", "pass 1", "pass 2"]


def test_arrows_follow_writes_in_place(nb):
    nb("%immediate_on\na = torch.ones(9)\nv = a[:5]\nv.zero_()\ns = a.sum()")
    assert ("zero_(v)", "s = sum(a)", "value") in Picture(nb("%graph")).arrows


def test_the_example_given_to_feed_is_not_drawn(nb):
    nb('%immediate_on\nx = nbkit.feed("x", torch.randn(9) * 2)\ny = -x')
    assert Picture(nb("%graph")).titles == ["x input", "y = neg(x)"]


def test_a_failure_opens_the_folds(tower):
    tower("%mode off\nmodel[4].fc = nn.Linear(5, 8)\n%immediate_on --fresh")
    assert not tower.run("out = model(x)").success
    graph = tower("%graph --depth 0")
    picture = Picture(graph)
    assert "[4] Block" in picture.frames
    assert picture.boxes[-1] == ["fc Linear", "3 × 8 and 8 × 5 and (8,)", "failed: RuntimeError"]
    assert graph.to_dot().source.count("color=red") == 1


def test_a_failed_replay_is_red_until_one_goes_well(tower):
    assert not tower.run("%replay out x=torch.ones(3, 5)").success
    graph = tower("%graph out")
    assert ["[0] Linear", "failed: in the last replay"] in Picture(graph).boxes
    graph.run()
    assert "color=red" not in tower("%graph out").to_dot().source


def test_a_loop_shows_the_pass_where_a_nan_began(nb):
    nb("%immediate_on\nh = torch.ones(9)\nfor t in range(50):\n    h = h + (h * 0 + 30.5 - t).log()")
    picture = Picture(nb("%graph"))
    assert picture.frames == ["loop ×50 In[2], line 3 · pass 32"]
    assert ["log", "(9,)", "▲ 9 NaN"] in picture.boxes


def test_a_mark_is_drawn_as_text():
    graph = nbkit.trace(torch.relu, torch.zeros(9))
    svg = embedded(
        draw.neighbourhood(graph._program, graph._trace, graph.nodes[-1], {graph.nodes[-1]: MARKUP})
    )
    assert f"? {MARKUP}" in [text.text for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_markup_in_names_stays_text(nb, tmp_path):
    nb["model"] = nn.ModuleDict({MARKUP: Block()})
    nb["MARKUP"] = MARKUP
    nb("%immediate_on\ny = model[MARKUP](torch.ones(1, 8))  # </template><script>alert(1)</script>")
    graph = nb("%graph")
    assert MARKUP in Picture(graph).frames[0]
    graph.draw(tmp_path / "g.html")
    page = (tmp_path / "g.html").read_text()
    assert page.count("<script") == 1 and "&lt;script&gt;alert(1)" in page


def test_the_neighbourhood_of_a_failure(nb):
    nb.run("%immediate_on\na = torch.ones(2, 3)\nb = torch.ones(4, 5)\nc = a @ b")
    graph = nbkit.get_graph()
    node = graph.nodes[-1]
    svg = embedded(
        draw.neighbourhood(graph._program, graph._trace, node, shapes={node.inputs[0]: "7 × 7"})
    ).decode()
    assert "7 × 7" in svg and "4 × 5" in svg and "2 × 3" not in svg and "RuntimeError" in svg


def test_gpt2_fits_a_page():
    transformers = pytest.importorskip("transformers")
    with nbkit.mode("graph"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
        logits = model(nbkit.placeholder("tokens", (1, 64), torch.long)).logits
    picture = Picture(nbkit.get_graph(logits))
    assert "h.0–11 GPT2Block ×12" in picture.frames
    assert picture.size[0] <= 1000 and picture.size[1] <= 1200 and len(picture.svg) <= 100_000


@pytest.mark.parametrize(
    "source",
    [
        "\n".join(f"h = h.{('sin', 'cos', 'tanh')[i * i % 7 % 3]}()" for i in range(1500)),
        "for i in range(2000):\n    h = h.sin() if i * i % 11 % 2 else h.cos() + 1",
        "def deep(h, n):\n    return deep(h.sin(), n - 1).cos() if n else h\nh = deep(h, 400)",
        "h = torch.stack([x + h for x in many]).sum(0)",
        "h = torch.stack(many).sum(0)",
    ],
    ids=["straight", "irregular", "recursive", "wide", "inputs"],
)
def test_large_graphs_fit_a_page(nb, source):
    nb("h = torch.ones(9)\nmany = [torch.ones(9) for _ in range(1000)]\n%immediate_on")
    nb(source)
    graph = nb("%graph")
    assert len(graph.nodes) > 800
    assert max(Picture(graph).size) <= 1300
    assert len(graph._repr_mimebundle_()["text/plain"]) < 100_000


def test_the_same_code_gives_the_same_dot():
    def dot():
        return nbkit.trace(nn.Sequential(*(Block() for _ in range(4))), torch.zeros(2, 8)).to_dot().source

    assert dot() == dot()


def test_an_empty_graph_says_so():
    assert Picture(nbkit.get_graph()).note == "An empty graph: nothing is recorded."


@pytest.mark.parametrize(
    "suffix, start",
    [("svg", b"<svg"), ("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph"), ("html", b"<!doctype")],
)
def test_files(tower, tmp_path, monkeypatch, suffix, start):
    monkeypatch.chdir(tmp_path)
    tower(f'%graph out -o "my graph.{suffix}"')
    (file,) = tmp_path.iterdir()
    assert file.name == f"my graph.{suffix}" and file.read_bytes().startswith(start)


def test_a_display_suits_notebooks_github_and_terminals(tower):
    graph = tower("%graph out")
    bundle = graph._repr_mimebundle_()
    assert bundle["text/html"].startswith('<img src="data:image/svg+xml;base64,')
    assert base64.b64decode(bundle["image/png"]).startswith(b"\x89PNG")
    assert bundle["text/plain"] == str(graph)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"deep": 1}, TypeError, "no option `deep`. It has depth, module, direction, parameters, backward"),
        ({"depth": -1}, ValueError, "`depth` is a number of levels, 0 or more; got -1"),
        ({"direction": "up"}, ValueError, '`direction` is "down" or "right"'),
        ({"module": nn.ReLU()}, TypeError, "`module` is a path"),
        ({"module": "model.9"}, nbkit.Refusal, "no module `model.9` in this graph. It has `model"),
    ],
)
def test_bad_options(tower, options, error, message):
    with pytest.raises(error, match=message):
        nbkit.get_graph().to_dot(**options)


@pytest.mark.parametrize("line", ["--depth -1", "--depth x", "-o g.jpg", "-o no/such/folder/g.svg"])
def test_bad_arguments_fail_the_cell(tower, line):
    assert isinstance(tower.run(f"%graph {line}").error_in_exec, UsageError)


def test_a_slow_layout_gives_the_listing(tower, monkeypatch):
    monkeypatch.setattr(render, "SECONDS", 0.0001)
    graph = nbkit.get_graph()
    with pytest.warns(UserWarning, match="The layout took more than 0.0001 s. Showing the listing"):
        assert graph._repr_mimebundle_() == {"text/plain": str(graph)}
    assert draw.neighbourhood(graph._program, graph._trace, graph.nodes[-1]) == ""


def test_a_slow_layout_gives_a_coarser_picture_if_there_is_one(tower, monkeypatch):
    def choosy(source, *formats):
        if "cylinder" in source:
            raise render.TooSlow("Too slow.")
        return render.render(source, *formats)

    monkeypatch.setattr(pictures, "render", choosy)
    assert Picture(tower("%graph --parameters")).note == "Too slow. This is a coarser picture."


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for dot is a shell script")
def test_without_pygraphviz_a_dot_program_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(render.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(render.RenderError, match="pip install pygraphviz"):
        render.render("digraph {}", "png")
    (tmp_path / "dot").write_text('#!/bin/sh\necho "$1"')
    (tmp_path / "dot").chmod(0o755)
    assert render.render("digraph {}", "png") == [b"-Tpng\n"]


def test_loading_the_extension_imports_no_drawing():
    code = (
        "import sys, nbkit.notebook.extension\n"
        "assert not {'nbkit.draw', 'graphviz', 'anywidget', 'ipywidgets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
