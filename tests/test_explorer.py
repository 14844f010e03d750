"""What the explorer's actions do, without a browser. `test_explorer_browser.py` has the real thing."""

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
    assert "weight Value, as it is now float32 (1, 1) [[42]]" in details(explorer)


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
