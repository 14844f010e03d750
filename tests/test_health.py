"""The vital signs are what torch says they are, and `%health` shows them."""

import gc
import pickle
import weakref

import pytest
import torch

import nbkit
from nbkit.api import workspaces
from nbkit.explain.findings import probe

MODEL = """\
torch.manual_seed(0)
%immediate_on --i-know --fresh
x = torch.randn(32, 4); y = x[:, :3].argmax(1)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.25)"""
STEP = "opt.zero_grad(); loss = F.cross_entropy(net(x), y); loss.backward(); opt.step()"


@pytest.fixture
def nb(nb):
    nb(MODEL)
    return nb


def vitals():
    return workspaces.recording_of().watch.trainings.monitors[-1].vitals


def rms(tensor):
    return tensor.square().mean().sqrt().item()


@pytest.mark.parametrize("rows", [32, 4096])
def test_a_reading_is_what_torch_gives(nb, rows):
    nb(f"x = torch.randn({rows}, 4); y = x[:, :3].argmax(1); net[0].bias.data[:2] = -50; seen = []")
    nb(
        "for step in range(3):\n"
        "    opt.zero_grad(); h = net[0](x); loss = F.cross_entropy(net[2](net[1](h)), y); loss.backward()\n"
        "    w, b = net[0].parameters()\n"
        "    seen.append([t.detach().clone() for t in (loss, h, w, w.grad, b.grad)])\n"
        "    opt.step()\n"
        "%mode off"
    )
    loss, h, weight, gradient, of_bias = nb["seen"][1]
    signs = vitals().readings[1].layers["net.0"]
    assert vitals().loss.points()[1] == (1, pytest.approx(loss.item()))
    assert signs.gradient == pytest.approx(torch.cat([gradient.flatten(), of_bias]).norm().item(), rel=1e-4)
    assert signs.ratio == pytest.approx(rms(0.25 * gradient) / rms(weight), rel=1e-3)
    assert signs.spread == pytest.approx(h.std(correction=0).item(), rel=1e-4)
    assert (signs.activation, signs.stuck) == ("relu", 0.25)
    assert vitals().rate.points()[-1] == (2, 0.25)


def test_a_long_run_keeps_few_plain_numbers(nb):
    nb("w = torch.ones(1, requires_grad=True)\nfor step in range(2000):\n    (w * w).backward()")
    assert vitals().steps == 2000 and len(vitals().readings) < 32 and len(vitals().loss.means) < 256
    assert b"torch" not in pickle.dumps(vitals())


def test_a_scalers_factor_is_taken_out(nb):
    nb(
        "scaler = torch.amp.GradScaler('cpu')\nloss = F.cross_entropy(net(x), y)\nscaler.scale(loss).backward()"
    )
    nb("scaler.unscale_(opt)\n%mode off")
    wanted = torch.cat([p.grad.flatten() for p in nb["net"][2].parameters()]).norm().item()
    assert vitals().first_loss == pytest.approx(nb["loss"].item())
    assert vitals().readings[0].layers["net.2"].gradient == pytest.approx(wanted, rel=1e-4)


def test_the_rate_of_an_update_by_hand_is_measured(nb):
    nb(
        "weights = list(net.parameters())\nfor step in range(12):\n"
        "    slopes = torch.autograd.grad(F.cross_entropy(net(x), y), weights)\n"
        "    for w, slope in zip(weights, slopes): w.data -= 0.3 * slope"
    )
    assert str(nb("%health")).splitlines()[3].endswith("0.3 -> 0.3")


def test_a_healthy_run_shows_its_layers_and_what_was_checked(nb):
    nb(f"for step in range(30):\n    {STEP}")
    report = nb("%health")
    lines = str(report).splitlines()
    assert report.node is None and lines[0].startswith("Training at In[3], line 2: 30 steps, loss 1.")
    assert [
        line.split()[0] for line in lines[2:9] if line
    ] == "loss learning gradient layer, net.0 net.2".split()
    assert "dead (relu)" in lines[7] and "Checked: " in str(report) and "Not checked: " in str(report)
    page = report._repr_html_()
    assert page.count("<img") == 6 and "<table" in page and "<script" not in page


def test_a_turn_that_the_run_recovers_from_is_told_and_not_blamed(nb):
    nb("y[:8] = (y[:8] + 1) % 3")
    nb(f"for step in range(150):\n    opt.param_groups[0]['lr'] = 100.0 if step == 60 else 0.25\n    {STEP}")
    report = nb("%health")
    assert report.node is None
    assert "At step 61 the loss jumped" in str(report) and "from 0.25 to 100 at step 60" in " ".join(
        str(report).split()
    )


def test_weights_in_lists_and_plain_objects_are_named_by_their_path(nb):
    nb("class Layer:\n    def __init__(self): self.w = torch.ones(4, 4, requires_grad=True)")
    nb("layers, last = [Layer(), Layer()], {'w': torch.ones(4, requires_grad=True)}")
    nb("for step in range(3):\n    (x @ layers[0].w @ layers[1].w @ last['w']).sum().backward()")
    names = [line.split()[0] for line in str(nb("%health")).splitlines() if line]
    assert {"layers[0].w", "layers[1].w", "last['w']"} <= set(names)


def test_lbfgs_is_said_not_to_be_measured(nb):
    nb("def closure():\n    loss = net(x).sum(); loss.backward(); return loss")
    nb("torch.optim.LBFGS(net.parameters(), max_iter=2).step(closure)")
    assert "as LBFGS does, is not measured" in " ".join(str(nb("%health")).split())


def test_many_layers_fit_on_a_screen(nb):
    nb("net = nn.Sequential(*[nn.Linear(4, 4) for _ in range(40)]); opt = torch.optim.Adam(net.parameters())")
    nb(f"for step in range(3):\n    {STEP}")
    assert len(str(nb("%health")).splitlines()) <= 30 and "net.39" in str(nb("%health"))
    assert all(f"net.{at} " in str(nb("%health --full")) for at in (10, 20, 30))


def test_fit_keeps_the_same_history(nb):
    nb(f"batches = [(x.clone(), y.clone())] * 2\nfor x, y in batches:\n    {STEP}\n%mode off")
    nbkit.get_graph(step=-1).fit(nb["batches"] * 10)
    assert ": 20 steps" in str(nbkit.health()).splitlines()[0]
    assert vitals().readings[-2].layers["net.0"].stuck is not None and vitals().rate.means[-1] == 0.25


def test_with_no_training_it_says_what_to_do(nb):
    assert str(nb("%health")).startswith("There are no vital signs: no training loop has run.")


def test_the_report_keeps_no_model_alive(nb):
    nb(f"for step in range(3):\n    {STEP}\n%mode off")
    report, weight = nbkit.health(), weakref.ref(nb["net"][0].weight)
    nb("del net, opt, loss\n%workspace --reset")
    gc.collect()
    assert weight() is None and "<img" in report._repr_html_()


RECURRENT = """\
rnn, head = nn.LSTM(1, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))
calls = []
rnn.weight_ih_l0.register_hook(lambda gradient: calls.append(1))
F.cross_entropy(head(rnn(x[..., None])[0][:, -1]), y).backward()
%mode off"""


def test_trials_change_nothing_and_run_no_hook(nb):
    nb(RECURRENT)

    def state():
        tensors = [*nb["head"].state_dict().values(), *(p.grad for p in nb["rnn"].parameters())]
        return [tensor.clone() for tensor in (*tensors, torch.get_rng_state())]

    before = state()
    assert nbkit.why().node.op == "lstm"
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert nb["calls"] == [1]


def test_a_trial_that_would_take_too_long_is_listed_as_not_checked(nb, monkeypatch):
    monkeypatch.setattr(probe, "SECONDS", -1)
    nb(RECURRENT)
    assert "Not checked: that samples stay apart, because trials of this model take more" in " ".join(
        str(nbkit.why()).split()
    )


def test_a_custom_function_is_not_run_again(nb):
    nb(
        "calls = []\nclass Same(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda ctx, x: calls.append(1) or x.clone())\n"
        "    backward = staticmethod(lambda ctx, g: g)\n"
        "F.cross_entropy(Same.apply(net(x.view(32, 4))), y).backward()"
    )
    assert "because a trial would run the code called at In[3], line 5 again" in " ".join(
        str(nb("%why")).split()
    )
    assert nb["calls"] == [1]
