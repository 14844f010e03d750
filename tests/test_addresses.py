"""Every value has an address. Hooks and autograd are the judges."""

import re
from pathlib import Path

import pytest
import torch
from test_docs import EXAMPLE, output_of
from torch import nn
from torch.testing import assert_close

import nbkit

MODEL = """
class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc, self.act, self.skip = nn.Linear(width, width), nn.ReLU(inplace=True), nn.Identity()
    def forward(self, x):
        h = self.fc(x)
        scores = h @ h.mT
        mixed = scores.softmax(-1) @ h
        out = self.act(self.skip(mixed * 2))
        return out, scores
class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.act = nn.Linear(4, width), nn.ReLU(inplace=True)
        self.blocks, self.head = nn.ModuleList([Block(width), Block(width)]), nn.Linear(width, 2)
    def forward(self, x):
        x = self.act(self.first(x))
        for block in self.blocks:
            x, _ = block(x)
        return self.head(x)
torch.manual_seed(0)
"""


def hooked(net, x, path, edit=lambda out: out):
    """The loss, and the module's output and its gradient, as hooks see them."""
    seen = []

    def hook(module, args, out):
        seen.append(edit(out[0] if isinstance(out, tuple) else out))
        return (seen[-1].clone(), *out[1:]) if isinstance(out, tuple) else seen[-1].clone()

    with nbkit.mode("off"), net.get_submodule(path).register_forward_hook(hook):
        loss = net(x).square().sum()
        return loss, seen[-1], torch.autograd.grad(loss, seen[-1])[0]


def record(nb, rows=3, mode="immediate", after=""):
    nb(f"{MODEL}net, x = Net(64), torch.randn(2, {rows}, 4)")
    nb(f"%mode {mode}\nloss = net(x).square().sum()\nloss.backward()\n{after}")
    nb("%mode off")
    return nb["net"], nb["x"]


PATHS = ["first", "act", "blocks.0", "blocks.0.skip", "blocks.1.fc", "blocks.1.act", "head"]


@pytest.mark.parametrize("rows", [3, 200], ids=["kept", "too large to keep"])
def test_module_outputs_and_gradients_are_those_that_hooks_see(nb, mode, rows):
    net, x = record(nb, rows, mode)
    graph = nbkit.get_graph()
    for path in PATHS:
        both = [f"net.{path}", f"net.{path}.grad"]
        want = list(hooked(net, x, path)[1:])
        assert_close([nbkit.fetch(address) for address in both], want)
        assert_close(graph.run(fetch=both, trial=True), want)
        assert_close(nbkit.get_graph(*both).run(fetch=both, trial=True), want)


@pytest.mark.parametrize("path", PATHS)
def test_replacing_or_editing_recomputes_what_follows(nb, path):
    net, x = record(nb)
    address, other = f"net.{path}", torch.randn(2, 3, 4)
    patch = hooked(net, other, path)[1].detach()
    before = patch.clone()
    for graph in (nbkit.get_graph("loss"), nbkit.get_graph("loss", address)):
        want = hooked(net, x, path, lambda out: patch.clone().requires_grad_())[0]
        assert_close(graph.run({address: patch}, "loss"), want)
        assert_close(graph.run({address: lambda out: patch}, "loss"), want)
        for scale in (0.5, -2):
            want = hooked(net, other, path, lambda out, by=scale: out * by)[0]
            assert_close(graph.run({"x": other, address: lambda out, by=scale: out.mul_(by)}, "loss"), want)
    assert_close(patch, before)


def test_an_edit_reaches_gradients_steps_and_the_magic(nb):
    net, x = record(nb)
    loss, _, gradient = hooked(net, x, "first", lambda out: out + 1)
    feed = {"net.first": lambda out: out + 1}
    assert_close(nbkit.get_graph().run(feed, "net.first.grad", trial=True), gradient)
    assert_close(nbkit.get_graph("loss").steps(feed)[-1].value, loss)
    assert_close(nb("%replay loss net.first#1=lambda out, shift=1: out + shift  # a comment"), loss)


@pytest.mark.parametrize(
    ("edit", "message"), [(lambda out: 3, "returned a int"), (lambda out: out[9], "raised IndexError")]
)
def test_a_bad_edit_is_named(nb, edit, message):
    record(nb)
    with pytest.raises(nbkit.Refusal, match=f"fed as `net.first` {message}"):
        nbkit.get_graph("loss").run({"net.first": edit})


def test_ops_and_variables_inside_a_call(nb):
    net, x = record(nb)
    h = hooked(net, x, "blocks.1.fc")[1]
    for address in ("net.blocks.1.h", "net.blocks[1].h", "blocks.1.h", "net#1.blocks.1.h"):
        assert_close(nbkit.fetch(address), h)
    assert_close(nbkit.fetch("net.blocks.1.scores"), h @ h.mT)
    assert_close(nbkit.fetch("net.blocks.1.softmax"), (h @ h.mT).softmax(-1))
    assert_close(nbkit.fetch("net.x"), hooked(net, x, "blocks.1")[1])


@pytest.mark.parametrize(
    "address", ["scores", "fc", "net.softmax", "net.blocks.0.matmul", "net.blocks", "nte"]
)
def test_what_a_refusal_offers_works_as_typed(nb, address):
    record(nb)
    with pytest.raises(nbkit.Refusal) as refusal:
        nbkit.fetch(address)
    offered = re.findall(r"`(.*?)`", str(refusal.value))[1:]
    values = [nbkit.fetch(other) for other in offered]
    assert len(values) > 1
    assert "ambiguous" not in str(refusal.value) or not torch.equal(values[0], values[1])


def test_every_label_node_and_printed_address_leads_to_its_value(nb):
    record(nb)
    graph = nbkit.get_graph("loss")
    for step, line in zip(graph.steps(), str(graph).splitlines(), strict=True):
        addresses = [line.partition(" = ")[0], step.node, graph._program.address(step.node)]
        for value in graph.run(fetch=addresses):
            assert_close(value, step.value)
    assert_close(nbkit.get_graph(graph.nodes[-2]).run(fetch=graph.nodes[-2]).sum(), nb["loss"])


def test_earlier_calls_and_passes(nb):
    nb("""def score(out):
    total = out.sum()
    total = total * 2
    return out.max(), total
def train():
    for x in xs:
        peak, loss = score(net(x))
net, xs = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), list(torch.randn(3, 2))""")
    nb("%immediate_on\ntrain()\n%mode off")
    outs = [nb["net"](x) for x in nb["xs"]]
    for number, out in [(1, outs[0]), (2, outs[1]), (-1, outs[2])]:
        assert_close(nbkit.fetch(f"net#{number}"), out)
        assert_close(nb(f"%replay net#{number}.1.tanh"), out)
        assert_close(nbkit.fetch(f"train.loss#{number}"), out.sum() * 2)
        assert_close(nbkit.fetch(f"train.peak#{number}"), out.max())
    assert_close(nbkit.fetch("train.loss"), outs[2].sum() * 2)
    with pytest.raises(nbkit.Refusal, match="`net#1` to `net#3`"):
        nbkit.fetch("net#4")


def test_variables_in_library_code(nb):
    nb("layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)\nx = torch.randn(3, 4)")
    nb("%immediate_on\ny = layer(x)\n%mode off")
    assert_close(nbkit.fetch("layer.x"), nb["y"])
    assert_close(nbkit.fetch("layer.self_attn"), nb("layer.self_attn(x, x, x)[0]"))


@pytest.mark.parametrize(
    "change",
    [
        "%immediate_on\ntorch.optim.SGD(net.parameters(), 0.1).step()",
        "torch.optim.SGD(net.parameters(), 0.1).step()",
        "net.first.weight.data[3] = 1",
        "net.first.bias = nn.Parameter(torch.ones(64))",
        "x.mul_(2);",
    ],
)
def test_a_value_that_was_not_kept_is_refused_once_its_state_has_changed(nb, change):
    record(nb, rows=200)
    nb(change)
    for address in ("net.first", "net.blocks.0.grad"):
        with pytest.raises(nbkit.Refusal, match=f"`%replay {address}`"):
            nbkit.fetch(address)
    assert nb("%replay net.first").shape == (2, 200, 64)


def test_a_change_after_the_value_does_not_matter(nb):
    net, x = record(nb, rows=200)
    want = hooked(net, x, "first")[1]
    nb("nn.init.zeros_(net.head.weight)\nnet.eval();")
    assert_close(nbkit.fetch("net.first"), want)


def test_computing_again_repeats_draws_and_changes_nothing(nb):
    nb("net, x = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(100), nn.Tanh()), torch.randn(300, 100)")
    nb("%immediate_on\ny = net(x)\n%mode off")
    before = nb["net"][1].running_mean.clone(), torch.get_rng_state()
    assert_close(nbkit.fetch("net.1").tanh(), nb["y"])
    assert_close((nb["net"][1].running_mean, torch.get_rng_state()), before)


def test_the_gradient_of_what_requires_none(nb):
    net, x = record(nb)
    leaf = x.clone().requires_grad_()
    assert_close(nbkit.fetch("x.grad"), torch.autograd.grad(net(leaf).square().sum(), leaf)[0])
    assert not x.requires_grad
    with pytest.raises(nbkit.Refusal, match="pruned of its backward pass"):
        nbkit.get_graph("loss").run(fetch="net.first.grad")
    with pytest.raises(nbkit.Refusal, match="fetched but not fed"):
        nbkit.get_graph().run({"net.first.grad": x})


def test_a_module_that_returns_its_argument_is_not_replaced_by_guesswork():
    skip, x = nn.Identity(), torch.ones(2)
    graph = nbkit.trace(lambda x: skip(x) + x.sin(), x)
    assert_close(graph.run(fetch="skip"), x)
    with pytest.raises(nbkit.Refusal, match="Feed `x` to replace both"):
        graph.run({"skip": x * 2})


@pytest.mark.parametrize("passing", ["nn.Dropout().eval()", "nn.Identity()"])
def test_it_is_replaced_where_its_caller_keeps_no_other_hold_on_the_tensor(nb, passing):
    nb(f"{MODEL}net, x = nn.Sequential(nn.Linear(4, 4), {passing}, nn.Softmin(0), nn.Tanh()), torch.ones(4)")
    nb("class Twice(nn.Module):\n    def forward(self, h):\n        return h + h.sin()\nnet[2] = Twice()")
    nb("%immediate_on\nloss = net(x).square().sum()\n%mode off")
    assert_close(nb("%replay loss net.1=torch.exp"), hooked(nb["net"], nb["x"], "1", torch.exp)[0])


def test_a_loaded_graph_has_the_same_addresses(nb, tmp_path):
    record(nb)
    asked = [
        "net.first",
        "net.blocks.0",
        "net.blocks.0.skip",
        "net.blocks.1.mixed",
        "net.x#2",
        "net.first.grad",
    ]
    for graph in (nbkit.get_graph(), nbkit.get_graph(*asked)):
        graph.save(tmp_path / "graph")
        assert_close(nbkit.load(tmp_path / "graph").run(fetch=asked), [nbkit.fetch(a) for a in asked])


def test_a_file_of_the_first_version_has_module_outputs():
    graph = nbkit.load(Path(__file__).parent / "fixtures" / "graph-v1.nbkit")
    asked = ["model.1", "model.2", "model.3", "model", "score.logits", "logits", "model.grad"]
    y = torch.tensor([0, 2, 1])
    normed, active, *same, logits, gradient = graph.run({"x": torch.randn(3, 4), "y": y}, asked, trial=True)
    assert_close([active, *same], [normed.relu(), logits, logits, logits])
    assert_close(gradient, (logits.softmax(1) - torch.eye(3)[y]) / 3)


def test_an_old_variable_that_hides_a_newer_one_says_so(nb):
    nb("%immediate_on\nloss = torch.ones(1) * 2\ndef train():\n    loss = torch.ones(1) * 3")
    nb("train()")
    with pytest.warns(UserWarning, match="`train.loss`"):
        assert nbkit.fetch("loss") == 2


def test_layers_in_plain_lists_and_written_by_hand_have_names(nb):
    nb("""class Double:
    def __call__(self, x):
        self.out = x * 2
        return self.out
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Tanh(), Double(), nn.Tanh()]
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x
net, x = Net(), torch.ones(2)""")
    nb("%immediate_on\ny = net(x)\n%mode off")
    assert_close(nbkit.fetch("net.layers[0]"), nb["x"].tanh())
    assert_close([nbkit.fetch("Double"), nbkit.fetch("Double.out")], [nb["x"].tanh() * 2] * 2)
    assert "__call__" not in nbkit.get_graph().to_dot(depth=3).source


def test_a_module_is_renamed_only_in_later_graphs(nb):
    nb("%immediate_on\nlayer = nn.Tanh()\ny = layer(torch.ones(2))")
    first = nbkit.get_graph()
    nb("model = nn.Sequential(layer)")
    assert (nbkit.get_graph().nodes[-1].module, first.nodes[-1].module) == ("model.0", "layer")
    assert_close(nbkit.fetch("model.0"), first.run(fetch="layer"))


def test_the_manuals_recipes_give_what_hooks_give(nb, capsys):
    nb("%unload_ext nbkit")
    page = (Path(__file__).parent.parent / "docs" / "addresses.md").read_text(encoding="utf-8")
    for source, shown in EXAMPLE.findall(page):
        output, succeeded = output_of(nb, source, capsys)
        assert output == shown if shown else succeeded, output
    net, model, seen = nb["net"], nb["model"], []

    def keep(module, args, out):
        seen.append(out)

    with net[1].register_forward_hook(keep):
        (slopes,) = torch.autograd.grad(net(nb["image"]).max(), seen)
    assert_close(nb["cam"], (slopes.mean((2, 3), keepdim=True) * seen[0]).sum(1).relu())
    assert nb["cam"].any()
    mlp = model.transformer.h[1].mlp
    with mlp.register_forward_hook(keep):
        assert_close(nb["attention"], model(nb["clean"], output_attentions=True).attentions[2])
    with mlp.register_forward_hook(lambda *ignored: seen[-1]):
        assert_close(nb["patched"], model(nb["spoiled"]).logits)


TRAINING = """
net = nn.Sequential(nn.Linear(4, 300), nn.ReLU(inplace=True), nn.Linear(300, 2))
opt, data = torch.optim.Adam(net.parameters()), list(torch.randn(3, 100, 4))
def train():
    for x in data:
        opt.zero_grad()
        loss = net(x).square().sum()
        loss.backward()
        opt.step()
"""


def test_addresses_in_a_training_step_and_after_training(nb):
    nb(f"{TRAINING}%immediate_on\ntrain()\ny = net(data[-1])\n%mode off")
    want = list(hooked(nb["net"], nb["data"][-1], "0"))
    assert_close(nb("%replay --step train.loss net.0 net.0.grad"), want)
    assert_close(nbkit.fetch("net.0"), want[1])
    assert_close(nbkit.fetch("train.x#2"), nb["data"][1])


def test_the_parts_of_a_nested_result_go_by_their_variables(nb, tmp_path):
    nb("""
class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(2, 3)
    def forward(self, x):
        out, (h, c) = self.rnn(x)
        _, (first, second) = x.max(0)
        return out + h * c
net, x = Reader(), torch.randn(4, 2)
""")
    nb("%immediate_on\ny = net(x)\n%mode off")
    out, (h, c) = nb["net"].rnn(nb["x"])
    nbkit.get_graph().save(tmp_path / "net.nbkit")
    names = ["net.out", "net.h", "net.c"]
    assert_close([nbkit.fetch(name) for name in names], [out, h, c])
    assert_close(nbkit.load(tmp_path / "net.nbkit").run(fetch=names), [out, h, c])
    with pytest.raises(nbkit.Refusal, match="no value named"):
        nbkit.fetch("net.second")


def test_a_layer_can_be_counted_from_the_end_of_its_container(nb):
    nb(MODEL + "net, x = Net(3), torch.randn(2, 4)")
    nb("%immediate_on\ny = net(x)\n%mode off")
    assert_close(nbkit.fetch("net.blocks[-1].fc"), nbkit.fetch("net.blocks.1.fc"))
    assert_close(nbkit.fetch("net.blocks[-2]"), nbkit.fetch("net.blocks.0"))
    with pytest.raises(nbkit.Refusal, match="no value named"):
        nbkit.fetch("net.blocks[-3]")


def test_a_sequential_has_no_variable_called_input(nb):
    nb("net, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(2)\n%immediate_on\ny = net(x)")
    with pytest.raises(nbkit.Refusal, match="no value named"):
        nbkit.fetch("net.input")


@pytest.mark.parametrize("passing", [nn.Identity(), nn.Dropout().eval()], ids=str)
@pytest.mark.parametrize(
    "body", [lambda m, h: m(h) + h, lambda m, h: torch.cat([h, m(h)]), lambda m, h: (h.sin(), m(h))]
)
def test_replacing_a_module_that_hands_back_its_argument_is_what_a_hook_does_or_is_refused(passing, body):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.skip = passing

        def forward(self, x):
            return body(self.skip, x.tanh())

    net, x = Net(), torch.ones(2)
    graph = nbkit.trace(lambda x: net(x), x)
    with net.skip.register_forward_hook(lambda *_: torch.zeros(2)):
        want = net(x)
    try:
        got = graph.run({"net.skip": torch.zeros(2)}, "output_0" if isinstance(want, tuple) else "output")
    except nbkit.Refusal as refusal:
        assert "returned the very tensor that it was given" in str(refusal)
    else:
        assert_close(got, want[0] if isinstance(want, tuple) else want)
