"""A pruned graph never mixes old nodes with new weights, and takes what it cannot compute as it was."""

import pytest
import torch
from torch.testing import assert_close

import nbkit

SETUP = """\
%immediate_on --i-know
net, x = nn.Linear(2, 3), torch.randn(4, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
def train(count):
    for _ in range(count):
        opt.zero_grad(); (net(x) - 5).square().mean().backward(); opt.step()
"""


@pytest.mark.parametrize(
    "training",
    [
        "train(5)",
        "%mode off\ntrain(5)\n%mode immediate",
        "train(1)\nnbkit.get_graph().run()",
        "net.weight.data.mul_(2)",
        "%mode off\nnet.weight.data.mul_(2)\n%mode immediate",
        "%mode off\nnet.weight = nn.Parameter(net.weight * 2)\n%mode immediate",
    ],
)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("old = net.weight.detach().clone()", "out = (net.weight - old).norm()"),
        ("old = [p.detach().clone() for p in net.parameters()]", "out = net.weight[0] - old[0][0]"),
        ("old = net(x).detach()", "out = (old - 5).norm()"),
        ("old = net.weight.norm().item()", "out = net.weight / old"),
        ("old = torch.zeros(2, 3, 2); old[1].copy_(net.weight.detach())", "out = net.weight - old.sum(0)"),
    ],
)
def test_a_value_from_earlier_weights_is_an_input(nb, before, training, after):
    for cell in (SETUP, before, training, after):
        nb(cell)
    graph = nbkit.get_graph("out")
    graph._program.lint()
    assert_close(graph.run(fetch="out", trial=True), nb["out"])


@pytest.mark.parametrize("again", ["train(1)", "pass"])
def test_an_update_still_counts_once_its_cell_has_run_again(nb, again):
    nb(SETUP + "old = net.weight.detach().clone()")
    nb("train(1)", "training")
    nb("out = net.weight - old")
    for _ in range(2):
        nb(again, "training")
        assert_close(nbkit.get_graph("out").run(fetch="out"), nb["net"].weight - nb["old"])


def test_a_loop_that_may_stop_early_stays_out_of_an_earlier_result(nb):
    nb(SETUP + "out = x * 2")
    nb(
        "class Block(nn.Module):\n    def forward(self, t): h = net(t); h += 1; return F.relu(h, inplace=True)"
    )
    nb(
        "block = Block()\nfor _ in range(3):\n    loss = block(x).sum(); loss.backward()\n"
        "    for p in net.parameters(): p.data.sub_(p.grad); p.data *= 0.5\n    if loss.item() < -1e9: break"
    )
    assert [node.op for node in nbkit.get_graph("out").nodes] == ["randn", "mul"]


@pytest.mark.parametrize("update", ["mean = 0.9 * mean + 0.1 * h", "mean.mul_(0.9).add_(0.1 * h)"])
def test_a_running_mean_goes_on_from_its_recorded_value(nb, update):
    nb(
        SETUP
        + f"mean = torch.zeros(3)\nfor _ in range(4):\n    train(1); h = net(x).detach().mean(0); {update}"
    )
    graph, want = nbkit.get_graph("mean"), nb["mean"].clone()
    assert [node.op for node in graph.nodes].count("linear") == 1
    for _ in range(2):
        assert_close(graph.run(fetch="mean", trial=True), want)


def test_a_view_of_a_weight_is_no_snapshot(nb):
    for cell in (SETUP, "row = net.weight.detach()[0]", "train(2)", "out = row * 2", "train(2)"):
        nb(cell)
    assert_close(nbkit.get_graph("out").run(fetch="out"), nb["row"] * 2)


def test_a_score_of_the_last_pass_follows_a_feed_though_the_step_came_first(nb):
    nb(SETUP + "y = net(x); y.sum().backward(); opt.step(); top = y.max(1).values\n%mode off")
    fresh = torch.randn(4, 2)
    assert_close(nbkit.get_graph("top").run({"x": fresh}, "top"), nb["net"](fresh).max(1).values)


def test_an_earlier_value_that_is_gone_is_refused(nb):
    nb(SETUP + "old = net.weight.detach().repeat(9000, 1); train(1); out = old.sum() + net.weight; del old")
    with pytest.raises(nbkit.Refusal, match=r"computed before the update at In\[2\]"):
        nbkit.get_graph("out").run(fetch="out")


def test_a_feed_reaches_the_users_from_before_a_no_op(nb, mode):
    nb(
        f"x = torch.ones(2)\n%mode {mode}\nh = x * 2; a = h + 1; b = h.contiguous() * 3; c = F.dropout(h, 0.5, False)"
    )
    got = nbkit.get_graph().run({"h": torch.zeros(2)}, ["a", "b", "c"])
    assert_close(got, [torch.ones(2), torch.zeros(2), torch.zeros(2)])


@pytest.mark.parametrize("write", ["h[0] = 0", "h.data[0] = 0", "h.numpy()[0] = 0"])
def test_a_write_in_mode_off_is_kept_and_does_not_follow_a_feed(nb, write):
    nb(f"x = torch.ones(2)\n%immediate_on --i-know\nh = torch.relu_(x * 2)\n%mode off\n{write}")
    nb("%mode immediate\nz = h + x\n%mode off")
    assert_close(nbkit.get_graph("z").run(fetch="z"), nb["z"])
    for graph in (nbkit.get_graph(), nbkit.get_graph("z")):
        with pytest.raises(nbkit.Refusal, match="may have been made from `x`"):
            graph.run({"x": torch.zeros(2)}, "z")


@pytest.mark.parametrize("passes", [1, 3])
def test_a_leaf_that_each_pass_makes_starts_with_no_gradient(nb, mode, passes):
    body = "delta = torch.zeros(2, requires_grad=True); (x * delta).sum().backward(); out = delta.grad * 1"
    nb(f"x = torch.ones(2)\n%mode {mode}\nfor _ in range({passes}): {body}\n%mode off")
    for graph in (nbkit.get_graph(), nbkit.get_graph("out")):
        for k in (2.0, 3.0):
            assert_close(graph.run({"x": [k, k]}, "out"), torch.full((2,), k))


@pytest.mark.parametrize("start", ["torch.zeros(2)", "torch.zeros_like(x)"])
def test_an_attack_on_a_model_starts_anew(nb, mode, start):
    attack = (
        f"delta = {start}.requires_grad_()\nfor _ in range(2):\n"
        "    net(x + delta).square().sum().backward(); delta.data += 0.1 * delta.grad\nout = (x + delta).detach()"
    )
    nb(f"net, x = nn.Linear(2, 1), torch.ones(3, 2)\n%mode {mode}\n{attack}\n%mode off")
    for graph in (nbkit.get_graph(), nbkit.get_graph("out")):
        for x in torch.randn(2, 3, 2):
            exec(attack, want := {"torch": torch, "net": nb["net"], "x": x})
            assert_close(graph.run({"x": x}, "out"), want["out"])


def test_a_leaf_that_a_traced_attack_makes_and_updates_starts_anew(mode):
    def attack(x):
        delta = torch.zeros(2, requires_grad=True)
        for _ in range(2):
            (x + delta).square().sum().backward()
            delta.data += 0.1 * delta.grad
        return (x + delta).detach()

    graph = nbkit.trace(attack, torch.ones(2), mode=mode)
    for x in torch.randn(2, 2):
        assert_close(graph(x), attack(x))


@pytest.mark.parametrize("name", ["loss", "net.weight.grad"])
def test_a_pruned_replay_says_that_it_trains_nothing(nb, capsys, name):
    nb(SETUP + "loss = net(x).sum(); loss.backward(); opt.step()")
    nb(f"%replay {name} --update")
    assert f"`%replay {name} --step --update` runs one training step" in capsys.readouterr().out


def test_a_variable_outlasts_the_nodes_that_made_it(nb):
    nb("x = torch.ones(3)\n%immediate_on --i-know\ntable = x * 2\nnbkit.workspace().limit = 50")
    nb("for i in range(100):\n    pick = torch.tensor([1]); out = table[pick] + x")
    graph = nbkit.get_graph("out")
    assert_close(graph.run({"pick": [0]}, "out"), torch.full((3,), 3.0))
    with pytest.raises(nbkit.Refusal, match="may have been made from `x`"):
        graph.run({"x": torch.zeros(3)}, "out")


def test_the_last_of_many_replays_still_refuses_a_feed_of_what_it_came_from():
    inner = nbkit.trace(lambda t: t * 2, torch.ones(2))

    def outer(x):
        for i in range(40):
            inner(torch.ones(2) + i)
        return inner(x + 1) + 0

    with pytest.raises(nbkit.Refusal, match="may have been made from `x`"):
        nbkit.trace(outer, torch.ones(2))(torch.zeros(2))
