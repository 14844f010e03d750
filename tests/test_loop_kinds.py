"""Each kind of training loop: its step, run on further batches, leaves the weights that the loop would."""

import textwrap
import warnings

import pytest
import torch
from torch.testing import assert_close

import nbkit

PRELUDE = """\
import copy, itertools, math, numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 3))
opt = torch.optim.Adam(net.parameters(), lr=0.05)
state = net.state_dict
def data(rows):
    return torch.randn(rows, 4), torch.randint(3, (rows,))
X, Y = data(27)
batches = DataLoader(TensorDataset(X, Y), 8, shuffle=True)
def update(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
LIST = "batches = [data(rows) for rows in (8, 8, 8, 3)]\n"
SIX = "batches = [data(8) for _ in range(6)]\n"
SLICES = "zip(X.split(8), Y.split(8))"
WEIGHTS = "w, b = torch.randn(4, 3, requires_grad=True), torch.zeros(3, requires_grad=True)\nstate = lambda: (w, b)\n"
CRITIC = """
maker, critic = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
maker_opt, critic_opt = (torch.optim.RMSprop(m.parameters(), lr=0.02) for m in (maker, critic))
state = lambda: [maker.state_dict(), critic.state_dict()]
def criticise(real):
    critic_opt.zero_grad()
    (critic(maker(torch.randn(len(real), 2)).detach()).mean() - critic(real).mean()).backward()
    critic_opt.step()
    for p in critic.parameters():
        p.data.clamp_(-0.3, 0.3)
def make():
    maker_opt.zero_grad()
    critic(maker(torch.randn(8, 2))).mean().neg().backward()
    maker_opt.step()
"""
CELL = "cell = nn.GRUCell(4, 3)\nopt = torch.optim.SGD(cell.parameters(), lr=0.5)\nstate = cell.state_dict\n"

# name: (set-up, loop, what `fit` is given if that is not `batches`)
KINDS = {
    "a loader": ("", "for x, y in batches:\n    update(F.cross_entropy(net(x), y))"),
    "a list made while recording, in a function": (
        LIST
        + "def train():\n    for i, (x, y) in enumerate(batches):\n        update(F.cross_entropy(net(x), y))",
        "train()",
    ),
    "a comprehension": (LIST, "[update(F.cross_entropy(net(x), y)) for x, y in batches]"),
    "fields that are unused, and alike": (
        "batches = [(torch.randn(8, 4), torch.randn(8, 4), torch.randn(8, 4)) for _ in range(3)]",
        "for target, _, x in batches:\n    update(F.mse_loss(net(x), target[:, :3]))",
    ),
    "variables that are reassigned": (
        LIST,
        """
        for x, y in batches:
            x, y = x.view(-1, 4) * 2, y.flip(0)
            x = net(x)
            update(F.cross_entropy(x, y))
        """,
    ),
    "a variable that is given something else": (
        "batches = [(torch.randn(8, 4), torch.randn(8, 4)) for _ in range(3)]",
        """
        for x, y in batches:
            x, y = x + torch.randn(8, 4), x
            update(F.mse_loss(net(x), y[:, :3]))
        """,
    ),
    "variables that are both made from one": (
        "batches = DataLoader(TensorDataset(X, X * 3), 9)\n"
        "def distort(x, y):\n    return (x * 2).sin().cos(), x[:, :3]",
        "for x, y in batches:\n    x, y = distort(x, y)\n    update(F.mse_loss(net(x), y))",
    ),
    "a batch that requires a gradient": (
        LIST + "batches = [(x.numpy(), y) for x, y in batches]\n"
        "batches = [(torch.from_numpy(x).requires_grad_(), y) for x, y in batches]",
        """
        for x, y in batches:
            (slope,) = torch.autograd.grad(F.cross_entropy(net(x), y), x)
            update(F.cross_entropy(net(x.detach() + 0.1 * slope.sign()), y))
        """,
    ),
    "an index into the pieces of a tensor": (
        "xs, ys = X.split(8), Y.split(8)",
        "for i in range(4):\n    update(F.cross_entropy(net(xs[i]), ys[i]))",
        SLICES,
    ),
    "an average that is gone with its function": (
        """
def train():
    mean = torch.zeros(300, 300)
    for x, y in batches:
        mean = 0.9 * mean + x.mean()
        update(F.cross_entropy(net(x), y))
""",
        "train()",
    ),
    "dicts": (
        "batches = DataLoader([{'a': x, 'id': 'text', 'b': y} for x, y in zip(X, Y)], 8)",
        """
        for batch in batches:
            batch = {key: batch[key].to("cpu") for key in "ab"}
            update(F.cross_entropy(net(batch["a"]), batch["b"]))
        """,
    ),
    "a batch that is unpacked later": (
        LIST,
        "for batch in batches:\n    x, y = batch\n    update(F.cross_entropy(net(x), y))",
    ),
    "two loaders side by side": (
        "batches = list(zip(batches, DataLoader(X, 8)))",
        "for (x, y), more in batches:\n    update(F.cross_entropy(net(x), y) + net(more).square().mean())",
    ),
    "a generator that computes": (
        "def halves():\n    for i in range(0, 27, 8):\n        yield X[i : i + 8] / 2, Y[i : i + 8]",
        "for x, y in halves():\n    update(F.cross_entropy(net(x), y))",
        "halves()",
    ),
    "next": (
        "",
        """
        stream, done = iter(batches), 0
        while done < 4:
            x, y = next(stream)
            update(F.cross_entropy(net(x), y))
            done += 1
        """,
    ),
    "an index into a list": (
        LIST,
        "for i in range(4):\n    x, y = batches[i]\n    update(F.cross_entropy(net(x), y))",
    ),
    "arrays": (
        LIST + "batches = [(y.numpy(), x.double().numpy()) for x, y in batches]",
        """
        for b, a in batches:
            x, y = torch.tensor(a, dtype=torch.float32), torch.from_numpy(b)
            update(F.cross_entropy(net(x), y))
        """,
    ),
    "slices": (
        "",
        "for i in range(0, 27, 8):\n    update(F.cross_entropy(net(X[i : i + 8]), Y[i : i + 8]))",
        SLICES,
    ),
    "slices of a permutation": (
        "order = torch.randperm(27)",
        """
        for i in range(0, 27, 8):
            chosen = order[i : i + 8]
            x, y = X[chosen], Y[chosen].view(-1)
            update(F.cross_entropy(net(x), y))
        """,
        "[(X[chosen], Y[chosen]) for chosen in order.split(8)]",
    ),
    "a batch that is drawn": (
        "",
        "for _ in range(4):\n    at = torch.randint(len(X), (8,))\n    update(F.cross_entropy(net(X[at]), Y[at]))",
        "range(4)",
    ),
    "a batch that is drawn ahead": (
        "def draw():\n    at = torch.randint(27, (8,))\n    return X[at], Y[at]\nx, y = draw()",
        "for _ in range(4):\n    loss = F.cross_entropy(net(x), y)\n    x, y = draw()\n    update(loss)",
        "range(4)",
    ),
    "all the data at once": ("", "for _ in range(3):\n    update(F.cross_entropy(net(X), Y))", "range(3)"),
    "sizes that Python reads": (
        "",
        """
        for x, y in batches:
            rows, columns = x.shape
            scores = net(x.view(rows * 2, columns // 2).view(rows, columns) + torch.randn(rows, 1))
            update(F.cross_entropy(scores, y, reduction="sum") / float(len(y)))
        """,
    ),
    "a criterion made in each pass": (
        "",
        "for x, y in batches:\n    update(nn.CrossEntropyLoss()(net(x), y))",
    ),
    "logging, evaluation and early stopping": (
        "curve, total = torch.zeros(9), torch.zeros(())",
        """
        best, waited = math.inf, 0
        for i, (x, y) in enumerate(batches):
            net.train()
            loss = F.cross_entropy(net(x), y)
            if loss.item() < 1e-9:
                break
            update(loss)
            curve[i] = loss.detach()
            total += loss.detach()
            if i % 2:
                with torch.no_grad():
                    score = F.cross_entropy(net.eval()(X), Y).item()
                best, waited = min(best, score), 0 if score < best else waited + 1
                if waited > 5:
                    break
        """,
    ),
    "training and validation in one loop": (
        "",
        """
        for phase in ("train", "validate"):
            net.train(phase == "train")
            for x, y in batches:
                opt.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    loss = F.cross_entropy(net(x), y)
                    if phase == "train":
                        loss.backward()
                        opt.step()
        """,
    ),
    "a later loop that only takes gradients": (
        "",
        """
        for x, y in batches:
            update(F.cross_entropy(net.train()(x), y))
        for x in X[:2]:
            x = x[None].clone().requires_grad_()
            net.eval()(x).max().backward()
        """,
    ),
    "accumulation": (
        SIX,
        """
        for i, (x, y) in enumerate(batches):
            (F.cross_entropy(net(x), y) / 3).backward()
            if (i + 1) % 3 == 0:
                opt.step()
                opt.zero_grad()
        """,
    ),
    "accumulation that ends each epoch with an update": (
        "batches = [data(8) for _ in range(5)]",
        """
        for i, (x, y) in enumerate(batches):
            (F.cross_entropy(net(x), y) / 2).backward()
            if i % 2 or i == len(batches) - 1:
                opt.step()
                opt.zero_grad()
        """,
    ),
    "accumulation with a short last batch": (
        "",
        """
        for i, (x, y) in enumerate(batches):
            (F.cross_entropy(net(x), y, reduction="sum") / len(x)).backward()
            if i % 2:
                opt.step()
                opt.zero_grad()
        """,
    ),
    "accumulation over slices": (
        "",
        """
        for i in range(0, 24, 6):
            x, y = X[i : i + 6], Y[i : i + 6]
            F.cross_entropy(net(x), y).backward()
            if i % 12:
                opt.step()
                opt.zero_grad()
        """,
        "zip(X[:24].split(6), Y[:24].split(6))",
    ),
    "accumulation within a batch": (
        SIX,
        """
        for x, y in batches:
            opt.zero_grad()
            for part, labels in zip(x.chunk(2), y.chunk(2)):
                F.cross_entropy(net(part), labels).backward()
            opt.step()
        """,
    ),
    "accumulation of the losses": (
        SIX,
        """
        total = 0
        for i, (x, y) in enumerate(batches):
            total = total + F.cross_entropy(net(x), y)
            if i % 2:
                update(total)
                total = 0
        """,
    ),
    "accumulation with an update after each epoch": (
        "batches = [data(8) for _ in range(5)]",
        """
        for i, (x, y) in enumerate(batches):
            F.cross_entropy(net(x), y).backward()
            if i % 2:
                opt.step()
                opt.zero_grad()
        opt.step()
        opt.zero_grad()
        """,
    ),
    "a batch that is stacked from arrays": (
        """
def draw():
    at = torch.randint(27, (8,)).tolist()
    return tuple(torch.stack([torch.from_numpy(np.array(part[i])) for i in at]) for part in arrays)
arrays = X.numpy(), Y.numpy()
""",
        "for _ in range(4):\n    x, y = draw()\n    update(F.cross_entropy(net(x), y))",
        "(draw() for _ in range(4))",
    ),
    "a range over the rows": (
        "",
        "for x, y in batches:\n    update(-net(x).log_softmax(1)[range(len(y)), y].mean())",
    ),
    "a running mean that nothing uses": (
        "mean = torch.zeros(4)\nstate = lambda: mean",
        "for x, y in batches:\n    mean += 0.1 * (x.mean(0) - mean)\n    update(F.cross_entropy(net(x), y))",
    ),
    "a scaler with a fused optimizer": (
        "opt, scaler = torch.optim.AdamW(net.parameters(), fused=True), torch.amp.GradScaler('cpu')",
        """
        for x, y in batches:
            opt.zero_grad()
            scaler.scale(F.cross_entropy(net(x), y)).backward()
            scaler.step(opt)
            scaler.update()
        """,
    ),
    "several updates on one batch": (
        "",
        "for x, y in batches:\n    for _ in range(2):\n        update(F.cross_entropy(net(x), y))",
    ),
    "clipping, a schedule and mixed precision": (
        "schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 1 / (n + 1))\n"
        "scaler = torch.amp.GradScaler('cpu', growth_interval=3)\n"
        "state = lambda: (net.state_dict(), scaler.get_scale())",
        """
        for x, y in batches:
            opt.zero_grad()
            with torch.autocast("cpu"):
                loss = F.cross_entropy(net(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(net.parameters(), 0.3)
            scaler.step(opt)
            scaler.update()
            schedule.step()
        """,
    ),
    "torch's average of weights": (
        "from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn\n"
        "mean = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9))\nstate = mean.state_dict",
        "for x, y in batches:\n    update(F.cross_entropy(net(x), y))\n    mean.update_parameters(net)",
    ),
    "an average of weights in place": (
        "means = [p.detach().clone() for p in net.parameters()]\nstate = lambda: means",
        """
        for x, y in batches:
            update(F.cross_entropy(net(x), y))
            for mean, p in zip(means, net.parameters()):
                mean.mul_(0.9).add_(p.detach(), alpha=0.1)
        """,
    ),
    "an average of weights that is reassigned": (
        "means = {name: p.detach().clone() for name, p in net.named_parameters()}\nstate = lambda: means",
        """
        for x, y in batches:
            update(F.cross_entropy(net(x), y))
            for name, p in net.named_parameters():
                means[name] = 0.9 * means[name] + 0.1 * p.data
        """,
    ),
    "a teacher that follows its student": (
        "teacher = copy.deepcopy(net).requires_grad_(False)\nstate = teacher.state_dict",
        """
        for x, _ in batches:
            update(F.mse_loss(net(x), teacher(x + 1)))
            with torch.no_grad():
                for ours, theirs in zip(teacher.parameters(), net.parameters()):
                    ours.data = ours.data * 0.5 + theirs.data * 0.5
        """,
    ),
    "a hidden state": (
        SIX + CELL + "hidden = torch.zeros(8, 3)",
        "for x, y in batches:\n    hidden = cell(x, hidden.detach())\n    update(F.cross_entropy(hidden, y))",
    ),
    "a hidden state on a module": (
        SIX + CELL + "cell.hidden = torch.zeros(8, 3)",
        """
        for x, y in batches:
            cell.hidden = cell(x, cell.hidden.detach())
            update(F.cross_entropy(cell.hidden, y))
        """,
    ),
    "the batch before": (
        SIX + "last = torch.zeros(8, 4)\nstate = lambda: (net.state_dict(), batches)",
        "for x, y in batches:\n    update(F.cross_entropy(net(x - last), y))\n    last = x",
    ),
    "momentum by hand": (
        WEIGHTS + "speeds = [torch.zeros(4, 3), torch.zeros(3)]",
        """
        for x, y in batches:
            F.cross_entropy(x @ w + b, y).backward()
            with torch.no_grad():
                for i, p in enumerate((w, b)):
                    speeds[i] = 0.9 * speeds[i] + p.grad
                    p -= 0.1 * speeds[i]
                    p.grad.zero_()
        """,
    ),
    "weights that are reassigned": (
        WEIGHTS,
        """
        for x, y in batches:
            F.cross_entropy(x @ w + b, y).backward()
            w, b = [(p - 0.1 * p.grad).detach().requires_grad_() for p in (w, b)]
        """,
    ),
    "autograd.grad": (
        WEIGHTS,
        """
        for x, y in batches:
            for p, gradient in zip((w, b), torch.autograd.grad(F.cross_entropy(x @ w + b, y), (w, b))):
                p.data.sub_(gradient, alpha=0.1)
        """,
    ),
    "torch.func": (
        "w = torch.randn(4, 3)\nstate = lambda: w",
        "for x, y in batches:\n    w = w - 0.1 * torch.func.grad(lambda w: F.cross_entropy(x @ w, y))(w)",
    ),
    "gradients worked out by hand": (
        "w = torch.randn(4, 3)\nstate = lambda: w",
        "for x, y in batches:\n    error = (x @ w).softmax(1) - F.one_hot(y, 3)\n    w -= 0.1 * x.T @ error",
    ),
    "gradients by hand, and weights that are reassigned": (
        "w = torch.randn(4, 3)\nstate = lambda: w",
        "for x, y in batches:\n    error = (x @ w).softmax(1) - F.one_hot(y, 3)\n    w = w - 0.1 * x.T @ error",
    ),
    "an attack inside the step": (
        "",
        """
        for x, y in batches:
            noise = torch.zeros_like(x, requires_grad=True)
            for _ in range(2):
                F.cross_entropy(net(x + noise), y).backward()
                noise.data += 0.1 * noise.grad.sign()
                noise.grad.zero_()
            update(F.cross_entropy(net(x + noise.detach()), y))
        """,
    ),
    "a critic with a loop of its own": (
        CRITIC,
        "for real, _ in batches:\n    make()\n    for _ in range(2):\n        criticise(real)",
    ),
    "a generator in every third pass": (
        SIX + CRITIC,
        "for i, (real, _) in enumerate(batches):\n    criticise(real)\n    if i % 3 == 0:\n        make()",
    ),
    "weights that are frozen in turn": (
        CRITIC,
        """
        for real, _ in batches:
            critic.requires_grad_(True)
            criticise(real)
            critic.requires_grad_(False)
            make()
        """,
    ),
    "a closure": (
        "",
        """
        for x, y in batches:
            def closure():
                opt.zero_grad()
                loss = F.cross_entropy(net(x), y)
                loss.backward()
                return loss
            opt.step(closure)
        """,
    ),
}
CLOSURE = KINDS["a closure"][1]
OWN = """
class Own(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
    @torch.no_grad()
    def step(self, closure=None):
        run = torch.enable_grad()(closure)
        def move(rate):
            for p in self.param_groups[0]["params"]:
                p.add_(p.grad if p.grad is not None else p, alpha=rate)
        BODY
        return loss
opt = Own(net.parameters())
"""
# These call Python in each replay, so they cannot be saved.
UNSAVED = {
    "LBFGS": ("opt = torch.optim.LBFGS(net.parameters(), lr=0.1, max_iter=3)", CLOSURE + "net.eval()"),
    "an optimizer that uses the loss": (
        OWN.replace("BODY", "loss = run(); move(-0.1 * loss.item())"),
        CLOSURE,
    ),
    "one that calls twice": (OWN.replace("BODY", "loss = run(); move(0.01); run(); move(-0.1)"), CLOSURE),
    "one that moves first": (OWN.replace("BODY", "move(0.01); loss = run(); move(-0.1)"), CLOSURE),
}
UNSAVED["torch.func"] = KINDS.pop("torch.func")


def trained_further(setup, loop):
    variables = {}
    exec(setup, variables)
    exec(loop, variables)
    torch.manual_seed(2)
    variables["net"].train()
    exec(loop, variables)
    return variables["state"]()


@pytest.mark.parametrize("kind", [*KINDS, *UNSAVED])
def test_the_step_goes_on_as_the_loop_would(nb, kind, tmp_path):
    setup, loop, *given = (KINDS | UNSAVED)[kind]
    setup, loop, given = PRELUDE + setup, textwrap.dedent(loop), given[0] if given else "batches"
    expected = trained_further(setup, loop)
    for cell in ("%immediate_on --i-know", setup, loop, "%mode off"):
        nb(cell)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step = nbkit.get_graph(step=-1)
    step._program.lint()
    steps = [step]
    if kind in KINDS:
        step.save(tmp_path / "step.nbkit")
        steps.append(nbkit.load(tmp_path / "step.nbkit"))
    fetch = "loss" if "loss" in step._program.names and "epoch" not in kind else None
    losses = []
    for graph in steps:
        torch.manual_seed(2)
        losses.append(graph.fit(nb(given), fetch=fetch))
        assert_close(nb["state"](), expected, rtol=0, atol=0)
    assert_close(losses[0], losses[-1], rtol=0, atol=0)
