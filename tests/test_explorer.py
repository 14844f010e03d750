"""What the explorer's actions do, without a browser. `test_explorer_browser.py` has the real thing."""

import base64
import re

import pytest
import torch

import nbkit
from nbkit.draw import render
from nbkit.notebook.toolbar import toolbar


def box(explorer, words):
    """The id of the first box or frame whose text has these words."""
    groups = re.findall(r'<g id="([np]\d+)"(.*?)</g>', explorer.picture)
    return next(id for id, inside in groups if words in re.sub("<.*?>", "", inside))


def details(explorer):
    return " ".join(re.sub("<.*?>", " ", explorer.scene["details"]).split())


def follow(explorer, words):
    """Click a link in the side panel."""
    explorer._act(
        "go_to", int(re.search(rf'data-to="(\d+)">{re.escape(words)}<', explorer.scene["details"])[1])
    )


def inspect(tensor):
    explorer = nbkit.trace(lambda x: x.clone(), tensor).explore()
    explorer._act("activate", box(explorer, "clone"))
    return explorer


@pytest.fixture
def loop(nb):
    nb("x = torch.tensor(100.0)")
    nb("%immediate_on\nh = x * 1\nfor t in range(20):\n    h = h - 1\n    root = h.sqrt()\nother = x + 1")
    return nb


def test_ancestors_light_up(loop):
    explorer = loop("%explore")
    explorer._act("activate", box(explorer, "other"))
    assert box(explorer, "input") in explorer.scene["classes"]["ancestor"]
    assert box(explorer, "sqrt") in explorer.scene["classes"]["unrelated"]
    explorer._act("activate")
    assert explorer.scene["classes"]["unrelated"] == []


def test_a_feed_shows_the_trial_and_reset_shows_the_recording(loop):
    explorer = loop("%explore x=x / 2")
    assert ">51<" in explorer.picture and ">101<" not in explorer.picture
    explorer._act("reset")
    assert ">101<" in explorer.picture and explorer.scene["step"] is None


def test_running_to_the_first_nan_turns_the_loop_to_its_pass(loop):
    explorer = loop("%explore x=torch.tensor(4.0)")
    explorer._act("run_to_nan")
    assert "pass 5<" in explorer.picture and explorer.scene["focus"] == box(explorer, "sqrt")
    assert explorer.scene["classes"]["waiting"] == [box(explorer, "other")]
    explorer._act("turn", -1)
    assert "repeat 4 of 20" in details(explorer) and "Value float32 () 0 " in details(explorer)


def test_a_healthy_trial_has_no_first_nan(loop):
    explorer = loop("%explore")
    explorer._act("run_to_nan")
    assert explorer.scene["status"] == "No NaN in this trial."


def test_gradients_appear_with_the_backward_pass_and_are_the_trials_own(nb):
    nb("w, x = torch.tensor(2.0, requires_grad=True), torch.tensor(3.0)")
    nb("%immediate_on\nloss = w * x\nloss.backward()")
    nb["w"].grad = None
    explorer = nb("%explore x=x * 3")
    assert "grad 9" in explorer.picture and box(explorer, "w") not in explorer.scene["classes"]["no-gradient"]
    explorer._act("step_by", -1)
    assert box(explorer, "w") in explorer.scene["classes"]["no-gradient"]
    assert nb["w"].grad is None


def test_a_failing_trial_stops_at_its_node(nb):
    nb("x = torch.ones(3)\n%immediate_on\ny = x @ torch.ones(3)\nz = y * 7")
    explorer = nb("%explore x=torch.ones(4)")
    assert explorer.scene["focus"] == box(explorer, "RuntimeError") and "NodeError" in details(explorer)
    assert ">21<" not in explorer.picture


def test_a_refusal_is_shown_in_the_widget(nb):
    nb('%immediate_off\ny = -nbkit.placeholder("x", (3,))')
    explorer = nb("%explore")
    explorer._act("step_by", 1)
    assert "This graph needs a value for `x`" in details(explorer)


def test_an_unknown_feed_fails_the_cell(loop):
    with pytest.raises(nbkit.Refusal, match="no value named `nope`"):
        loop("%explore nope=x")


def test_a_slow_layout_keeps_the_old_picture(loop, monkeypatch):
    explorer = loop("%explore")
    before = explorer.picture
    monkeypatch.setattr(render, "SECONDS", 0.0001)
    explorer._act("activate", box(explorer, "loop"))
    assert explorer.picture == before and "The layout took more than" in details(explorer)
    explorer._act("activate", box(explorer, "other"))
    assert details(explorer).startswith("other = x + 1")


@pytest.mark.parametrize(
    "tensor, expected",
    [
        (torch.arange(1000.0), "Histogram"),
        (torch.eye(5), "Heat map"),
        (torch.eye(5).bool(), "20 of 25"),
        (torch.eye(5).bfloat16(), "0 to 1"),
        (torch.full((400,), torch.nan), "400 of 400"),
        (torch.ones(5, dtype=torch.cfloat), "magnitudes"),
        (torch.zeros(0, 3), "(0, 3)"),
        (torch.zeros(0, 3, 2), "(0, 3, 2)"),
    ],
)
def test_any_tensor_can_be_inspected(tensor, expected):
    assert expected in inspect(tensor).scene["details"]


def test_another_block_is_folded_like_the_first_and_shows_its_own_weights(nb):
    nb("""
class Inner(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight).sin()
model = nn.Sequential(*(nn.Sequential(Inner(1, 1), nn.ReLU()) for _ in range(5)))
nn.init.constant_(model[1][0].weight, 42)
%immediate_on
y = model(torch.ones(1, 1))""")
    explorer = nb("%explore y")
    explorer._act("activate", box(explorer, "linear("))
    explorer._act("turn", 1)
    assert explorer.scene["focus"] == box(explorer, "linear(")
    assert "weight now [[42]]" in details(explorer)
    follow(explorer, "weight")
    assert "model.1.0.weight parameter" in details(explorer) and "[[42]]" in details(explorer)


def test_an_empty_graph_can_be_explored():
    explorer = nbkit.get_graph().explore()
    for action in (("step_by", 1), ("run_to_nan",), ("search", "x"), ("turn", 1), ("reset",)):
        explorer._act(*action)
        assert "nbkit-alert" not in explorer.scene["details"]


def test_the_toolbar_shows_and_switches_the_mode():
    buttons = toolbar()
    nbkit.set_mode("graph")
    assert buttons.value == repr(buttons) == "graph"
    buttons.value = "immediate"
    assert nbkit.get_mode() == "immediate"
    buttons.close()
    assert toolbar() is not buttons and toolbar().value == "immediate"


@pytest.fixture
def fork(nb):
    nb("a = torch.tensor(2.0, requires_grad=True)")
    nb("%immediate_on\nb = a * 3\nc = a.square()\nloss = b * c\nloss.backward()\nother = a + 1")
    return nb


def test_the_backward_pass_of_a_target_is_stepped_op_by_op(fork):
    fork["a"].grad = None
    explorer = fork("%explore loss")
    explorer._act("step_to", 5)
    assert details(explorer).startswith("Back through loss = b * c")
    assert "Back to b local derivative 4 passed back 1 × 4 = 4" in details(explorer)
    assert box(explorer, "a2grad") in explorer.scene["classes"]["no-gradient"]
    assert len(explorer.scene["classes"]["flowing"]) == 2
    explorer._act("step_by", 1)
    assert "6 × 4 = 24 by c 24 sum 24 1 path to come" in details(explorer)
    assert explorer.scene["gradients"] == {box(explorer, "a2grad"): "grad 24 + …"}
    explorer._act("step_by", 1)
    assert "by c 24 + by b 12 sum 36" in details(explorer)
    assert explorer.scene["at_end"] and not explorer.scene["gradients"] and not explorer.scene["notice"]


def test_a_gradient_from_before_the_trial_is_told_apart(fork):
    explorer = fork("%explore loss a=torch.tensor(1.0)")
    assert "grad 9<" in explorer.picture and "from before" not in explorer.picture
    explorer = fork("%explore loss")
    explorer._act("step_to", 99)
    assert "+ 36 from before = 72" in explorer.picture and "a.grad 72" in details(explorer)
    assert "adds to the gradient that `a` held" in explorer.scene["notice"]


def test_operands_show_their_values_and_lead_to_their_nodes(fork):
    explorer = fork("%explore")
    explorer._act("activate", box(explorer, "b * c"))
    assert "Operands b 6 float32 () c 4 float32 ()" in details(explorer)
    follow(explorer, "c")
    assert explorer.scene["focus"] == box(explorer, "square")


@pytest.fixture
def spoiled(nb):
    nb(
        "model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))\nopt = torch.optim.SGD(model.parameters(), 0.1)"
    )
    nb("x = torch.ones(1, 2)\n%immediate_on\nroot = (model(x) - 99).sqrt()\nloss = root.sum()")
    nb("opt.zero_grad()\nloss.backward()\nopt.step()")
    return nb


@pytest.mark.parametrize("line", ["", "loss", "loss x=x + 1"])
def test_the_first_nan_is_the_recorded_one_once_the_weights_are_spoiled(spoiled, line):
    explorer = spoiled(f"%explore {line}")
    explorer._act("step_by", 1)
    assert "other weights than the recording did: `model.0.weight` and 3 others" in explorer.scene["notice"]
    explorer._act("run_to_nan")
    assert details(explorer).startswith("root = sqrt") and not explorer.scene["notice"]


def test_weights_that_changed_in_mode_off_are_noticed(fork):
    fork("%mode off\na.grad = None\nwith torch.no_grad(): a += 1")
    explorer = fork("%explore b")
    explorer._act("step_by", 1)
    assert explorer.scene["notice"].endswith("`a` changed since.")


def test_a_failed_replay_leaves_no_mark_on_the_next(nb):
    nb("x = torch.ones(3)\n%immediate_on\ny = x @ torch.ones(3)")
    assert not nb.run("%replay y x=torch.ones(4)").success
    assert "last replay" in nb("%explore").picture
    assert "last replay" not in nb("%explore x=x * 2").picture
    assert "last replay" not in nb("%explore").picture


def test_the_still_picture_shows_the_feed(loop, monkeypatch):
    shown = []
    monkeypatch.setattr("nbkit.notebook.explorer.widget.display", lambda bundle, raw: shown.append(bundle))
    loop("%explore x=x / 2")
    still = shown[-1]["text/html"]
    assert "a trial with another x" in still
    assert b">51<" in base64.b64decode(re.search(r'base64,([^"]+)', still)[1])


def test_a_search_takes_an_address_and_the_panel_gives_one_that_works_in_the_notebook(nb):
    nb("model = nn.Sequential(nn.Linear(3, 9), nn.ReLU(), nn.Linear(9, 1))\n%immediate_on")
    nb("other = torch.ones(2).sin().cos()\nx = torch.randn(2, 3)\nloss = model(x).exp().sum()")
    explorer = nb("%explore loss")
    explorer._act("search", "model[1]")
    assert "in model.1 (ReLU) model.1 Copy" in details(explorer)
    explorer._act("search", "exp")
    address = re.search('nbkit-address">(.*?)<', explorer.scene["details"])[1]
    assert nbkit.fetch(address).sum() == nb["loss"]
    explorer._act("search", "relu")
    explorer._act("search", address)
    assert explorer.scene["focus"] == box(explorer, "exp")


def test_a_nodes_cost_is_measured_on_request():
    explorer = nbkit.trace(lambda x: x @ x, torch.ones(5, 5)).explore()
    explorer._act("search", "matmul")
    assert "Cost Measure" in details(explorer)
    explorer._act("measure")
    assert re.search(r"Cost forward .* FLOPs 250 .*result 100 B", details(explorer))


def test_a_fed_value_does_not_pass_for_its_op_and_an_updated_weight_says_when_it_held_that(nb):
    nb("%immediate_on\nw, x = torch.tensor(2.0, requires_grad=True), torch.tensor(3.0)\n(w * x).backward()")
    nb("torch.optim.SGD([w], 0.5).step()")
    explorer = nb("%explore x=torch.tensor(7.0)")
    assert "fed<" in explorer.picture and "tensor(3.0)" not in explorer.picture
    assert "at first 0.5<" in explorer.picture
    explorer._act("reset")
    assert "tensor(3.0)" in explorer.picture and "now 0.5<" in explorer.picture
