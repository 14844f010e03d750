"""Graph mode computes values on demand, and what it refuses costs nothing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nbkit
from nbkit.replay.executable import Executable

TARGETS, LENGTHS = torch.tensor([[1, 2], [2, 1]]), torch.tensor([5, 5])
WITHOUT_A_RULE = {
    "detach_": lambda x: (x.clone().requires_grad_() * 2).detach_(),
    "lstsq": lambda x: torch.linalg.lstsq(x, x[:, :2].exp()).solution,
    "ctc_loss": lambda x: F.ctc_loss(x.expand(2, 5, 3).transpose(0, 1), TARGETS, LENGTHS, LENGTHS - 3),
    "ctc_loss with tuples": lambda x: F.ctc_loss(x.expand(2, 5, 3).transpose(0, 1), TARGETS, (5, 5), (2, 2)),
    "lengths": lambda x: torch.segment_reduce(x, "sum", lengths=torch.tensor([2, 1, 2])),
    "chalf": lambda x: x.chalf().cfloat(),
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", WITHOUT_A_RULE)
def test_an_op_that_fake_tensors_stumble_on_replays(name, mode):
    call, fresh = WITHOUT_A_RULE[name], torch.randn(5, 3)
    assert_close(nbkit.trace(call, torch.randn(5, 3), mode=mode)(fresh), call(fresh))


def test_an_op_that_cannot_be_inferred_is_refused_with_its_line(nb):
    nb("%immediate_off\nlengths = nbkit.placeholder('lengths', (2,), dtype=torch.long)")
    with pytest.raises(nbkit.Refusal, match=r"cannot tell the shape of `ctc_loss` at In\[3\], line 1"):
        nb("F.ctc_loss(torch.zeros(5, 2, 3), torch.ones(2, 2).long(), lengths, lengths)")


READS = {
    "apart": "seen.append((x * i).sum().item())",
    "a chain": "x = x * 0.9 + 1; seen.append(x.sum().item())",
    "in place": "x += i; seen.append(x.sum().item())",
    "through a view": "row[0] += 1; seen.append(x.sum().item() + row.sum().item())",
    "draws": "x = x + torch.randn(2, 2); torch.rand(3); seen.append(x.sum().item())",
    "a model": "x = net(x).tanh(); seen.append(x.sum().item())",
    "an older value": "y = x * 2; x.mul_(0.5); seen.append(x.sum().item() + (x + y).sum().item())",
}


def loop(name, count):
    setup = "torch.manual_seed(0); net, seen = nn.Linear(2, 2), []; x = torch.ones(2, 2)"
    return f"{setup}{'; row = x[0]' * ('row' in READS[name])}\nfor i in range({count}):\n    {READS[name]}"


@pytest.mark.parametrize("name", READS)
def test_values_read_one_after_another_are_those_of_eager(nb, name):
    nb(loop(name, 6))
    want = nb["seen"]
    nb("%immediate_off")
    nb(loop(name, 6))
    assert nb["seen"] == want


@pytest.mark.parametrize("name", sorted(READS.keys() - {"through a view"}))
def test_a_read_does_not_compute_the_earlier_ones_again(nb, name, monkeypatch):
    sizes, trial = [], Executable.trial
    monkeypatch.setattr(
        Executable, "trial", lambda self, *a: sizes.append(len(self.nodes)) or trial(self, *a)
    )
    nb("%immediate_off")
    nb(loop(name, 30))
    assert max(sizes[-10:]) <= max(sizes[:6])


def test_gradients_can_be_read_again_after_their_tensors_became_real(nb):
    setup = """
w = torch.ones(3, requires_grad=True)
mid = (w * outside).exp(); mid.retain_grad()
mid.tanh().sum().backward()
"""
    nb("outside = torch.ones(3, requires_grad=True).sin()" + setup + "want = mid.grad.tolist()")
    nb("outside = torch.ones(3, requires_grad=True).sin()\n%immediate_off")
    nb(setup)
    nb("%mode off\nprint(mid)\n%immediate_off")
    assert nb("mid.grad.tolist()") == nb("mid.grad.tolist()") == nb["want"]


@pytest.mark.parametrize(
    "save", ["torch.save(net.state_dict(), path)", "early({'a': [out]}, path)", "np.save(path, out)"]
)
def test_a_refused_save_leaves_the_old_file(nb, tmp_path, save):
    nb["path"], nb["np"], nb["early"] = tmp_path / "old.npy", np, torch.save
    nb["path"].write_bytes(b"precious")
    nb("%immediate_off")
    nb("net = nn.Linear(2, 1); opt = torch.optim.SGD(net.parameters(), lr=0.1)")
    nb("net(torch.ones(1, 2)).sum().backward(); opt.step(); out = net(torch.ones(1, 2)).detach()")
    with pytest.raises(nbkit.Refusal, match="follows the update"):
        nb(save)
    assert nb["path"].read_bytes() == b"precious"


def test_a_save_that_can_be_computed_is_written(nb, tmp_path):
    nb["path"] = tmp_path / "new.pt"
    nb("%immediate_off")
    nb("torch.save({'twos': torch.ones(2) * 2}, path)")
    nb("%mode off")
    assert_close(torch.load(nb["path"]), {"twos": torch.full((2,), 2.0)})


def halve(x: torch.Tensor) -> torch.Tensor:
    return F.relu(x) / 2


TRACERS = {
    "script": lambda net, x: torch.jit.script(net),
    "script a function": lambda net, x: lambda x, scripted=torch.jit.script(halve): scripted(net(x)),  # noqa: B008
    "trace": lambda net, x: torch.jit.trace(net, x),
    "export": lambda net, x: torch.export.export(net, (x,)).module(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRACERS)
def test_torchs_own_tracers_work_while_recording(nb, name, mode):
    nb["convert"], nb["x"] = TRACERS[name], torch.randn(3, 2)
    nb(f"%mode {mode}")
    nb("net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Dropout()).eval()")
    nb("converted = convert(net, x); out = converted(x); after = nn.Tanh()(out)")
    nb("%mode off")
    fresh, graph = torch.randn(3, 2), nbkit.get_graph("after")
    assert_close(graph.run({"x": fresh}, "after"), nb["converted"](fresh).tanh())
    assert graph.nodes[-1].module == "Tanh"
    assert nn.Module.__call__.__module__.startswith("torch")


def test_models_that_are_read_one_after_another_get_the_weights_that_eager_gives():
    def three_models():
        return [torch.nn.Linear(2, 2).weight.tolist() for _ in range(3)]

    with nbkit.mode("graph"):
        deferred = three_models()
    assert deferred == three_models()


def test_a_placeholder_keeps_none_of_the_answers_of_a_fake_tensor():
    with nbkit.mode("graph"):
        rows = nbkit.placeholder("rows", ("n", 3))
    assert (rows.layout, rows.is_mkldnn) == (torch.strided, False)
    graph = nbkit.trace(lambda x: x.sum(0) / x.size(0), rows, mode="graph")
    assert graph(torch.ones(4, 3)).tolist() == [1, 1, 1]
