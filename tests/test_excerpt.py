"""A graph that is made without the middles of long loops is the graph that the whole recording gives."""

import pytest

import nbkit
from nbkit.api import workspaces
from nbkit.api.targets import from_excerpt, pruned
from nbkit.graph import excerpt

SETUP = """
x = torch.ones(3, 2)
net = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Linear(2, 1))
opt, log, a = torch.optim.SGD(net.parameters(), 0.01), [], torch.ones(2)
before = net(x)
"""
LOOP = """
for i in range(80):
    opt.zero_grad()
    loss = net(x.view(x.size(0), -1)).square().mean()
    loss.backward()
    opt.step()
    log.append(loss.item())
    {}
"""
# A line of the loop, a later cell, a target, and whether the middle can be left out.
CASES = {
    "unrelated": ("", "y = a + 1", "y", True),
    "the last loss": ("", "", "loss", True),
    "the trained model": ("", "y = net(x)", "y", True),
    "a layer of it": ("", "y = net(x)", "net.0", True),
    "a layer's gradient": ("", "", "net.0.grad", True),
    "a weight's gradient": ("", "", "net.0.weight.grad", True),
    "from earlier weights": ("", "y = before + net(x)", "y", True),
    "a model made afterwards": ("", "y = nn.Linear(2, 2)(a)", "y", True),
    "a running sum": ("a = a + 1", "", "a", False),
    "a value from the middle": ("if i == 40: y = a * 2", "", "y", False),
    "a write in the middle": ("if i == 40: a[0].mul_(2)", "y = a + 1", "y", False),
    "a number from the middle": ("if i == 40: top = x.max().item()", "y = a * top", "y", False),
    "a branch in the middle": ("if i == 40 and len(x * 2) > 9: a.zero_()", "y = a + x", "y", False),
    "a draw in the middle": ("if i == 40: torch.rand(3)", "", "loss", False),
    "a layer's last call in the middle": ("if i < 40: act(a)", "", "act", False),
    "a model made in the middle": ("if i == 40: other = nn.Linear(2, 2)", "y = other(a)", "y", False),
    "a model made after plain draws": ("torch.rand(1)", "y = nn.Linear(2, 2)(a)", "y", False),
    "a model initialised in the middle": (
        "if i == 0: other = nn.Linear(2, 2)\n    if i == 40: nn.init.ones_(other.bias)",
        "y = other(a)",
        "y",
        False,
    ),
}


@pytest.mark.parametrize(("line", "later", "target", "short"), CASES.values(), ids=CASES)
def test_it_is_the_same_graph(nb, monkeypatch, line, later, target, short):
    monkeypatch.setattr(excerpt, "SHORT", 0)
    nb("act = nn.Tanh()\n%immediate_on")
    for cell in (SETUP, LOOP.format(line), later, "%mode off"):
        nb(cell)
    graph, recording = nbkit.get_graph(target), workspaces.recording_of()
    whole = nbkit.Graph(pruned(recording.program(), [target]), recording.trace)
    assert (str(graph), str(graph.startup)) == (str(whole), str(whole.startup))
    assert (from_excerpt(recording, [target], ()) is not None) == short


def test_why_says_the_same_of_an_unrelated_value(nb, monkeypatch):
    for cell in ("%immediate_on", SETUP, LOOP.format(""), "y = a + 1", "%mode off"):
        nb(cell)
    whole = str(nbkit.why("y"))
    monkeypatch.setattr(excerpt, "SHORT", 0)
    monkeypatch.setattr(workspaces.recording_of(), "history", None)
    assert str(nbkit.why("y")) == whole
