"""Each kind of program that fools a tracer: its replay equals eager, or refuses and names the line."""

import pytest
from judge import judge

import nbkit

LINEAR = "net = nn.Linear(6, 2)\n"
MLP = "net = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 2))\n"
STEP = "opt.zero_grad()\nout = net(x).square().mean()\nout.backward()\nopt.step()\n"
CHECKPOINT = MLP + "from torch.utils.checkpoint import checkpoint\n"
TRANSFORMS = LINEAR + "from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap\n"
FLIP = """
class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t, scale):
        ctx.scale = scale
        return t.clone()
    @staticmethod
    def backward(ctx, g):
        return -ctx.scale * g, None
flip = Flip.apply
"""

# name: (set-up, body). These replay exactly, on any number of rows once that size is free.
EXACT = {
    "write through a view": (
        "",
        "y = x + 1\nrow = y.T[2]\ny[:, 1:4] *= 3\nrow.neg_()\nout = y + row[:, None]",
    ),
    "input written in place": ("", "s = x.sum()\nx.mul_(2).unsqueeze_(0)\nout = x + s"),
    "setitem with a mask": ("", "y = x.clone()\ny[y < 0] = 0\ny[:, [0, 2]] = x[:, :2]\nout = y"),
    "out argument": ("total = torch.zeros(6)", "torch.add(total, x.sum(0), out=total)\nout = total * 1"),
    "data attribute": (LINEAR, "net.weight.data -= x.mean(0)\nnet.bias.data = x[0, :2] * 1\nout = net(x)"),
    "set_": ("", "y = torch.empty(0)\ny.set_(x * 2)\nout = y + 1"),
    "inplace activation": ("", "y = x * 1\nz = y.view(-1)\nF.relu(y, inplace=True)\nout = z.sum()"),
    "constant written in place": ("", "t = torch.from_numpy(np.ones(6, 'float32'))\nt += x[0]\nout = t * 1"),
    "legacy constructor": ("", "t = torch.Tensor([1, 2, 3, 4, 5, 6])\nt += x[0]\nout = t * 1"),
    "list changed after use": ("", "i = [0, 1]\ny = x[:, i]\ni[0] = 5\nout = y + x[:, i]"),
    "array changed after use": ("", "i = np.array([0, 1])\ny = x[:, i]\ni[0] = 5\nout = y + x[:, i]"),
    "recycled ids": ("", "out = x\nfor k in range(20):\n    out = out + torch.tensor(np.float32([k]))"),
    "batch norm": (MLP, "net.train()\nnet(x)\nnet.eval()\nout = net(x)"),
    "tied weights": (
        "net = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))\nnet[1].weight = net[0].weight\n"
        "opt = torch.optim.SGD(net.parameters(), 0.1)",
        STEP,
    ),
    "buffer reassigned": (
        "net = nn.Module()\nnet.register_buffer('level', torch.ones(6))",
        "old = net.level\nnet.level = old * 0.5 + x.mean(0)\nout = net.level - old",
    ),
    "attribute carried between calls": (
        """
        class Cell(nn.Module):
            def __init__(self):
                super().__init__()
                self.h = torch.zeros(6)
            def forward(self, t):
                self.h = (self.h + t.mean(0)).tanh()
                return self.h * 2
        net = Cell()
        """,
        "net(x)\nout = net(x * 2)",
    ),
    "attribute read into a variable": (
        """
        class Cell(nn.Module):
            def forward(self, t):
                h = self.h
                self.h = h + t.mean(0)
                return h * 2
        net = Cell()
        net.h = torch.zeros(6)
        """,
        "out = net(x)",
    ),
    "free size in a closure": ("", "n = x.size(0)\nout = torch.vmap(lambda r: r.expand(n, 6).sum(0) / n)(x)"),
    "spectral norm": ("net = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 2))", "out = net(x)"),
    "embedding with max_norm": ("net = nn.Embedding(6, 4, max_norm=0.5)", "out = net(x.argmax(1))"),
    "model converted": (MLP, "net.double()\nout = net(x.double())"),
    "forward hooks": (
        LINEAR + "seen = []\nnet.register_forward_hook(lambda m, a, r: seen.append(r) or r * 2)",
        "out = net(x) + seen[-1]",
    ),
    "tensor hook with a closure": (
        LINEAR,
        "h = net(x)\nmask = x[:, :2] > 0\nh.register_hook(lambda g: g * mask)\nh.retain_grad()\n"
        "h.square().sum().backward()\nout = h.grad",
    ),
    "hook removed": (
        LINEAR,
        "handle = net.weight.register_hook(lambda g: 2 * g)\nnet(x).sum().backward()\nhandle.remove()\n"
        "out = net.weight.grad * 1",
    ),
    "module backward hook": (
        MLP + "net[3].register_full_backward_hook(lambda m, gin, gout: (gin[0] * 5,))",
        "out = net(x).square().sum()\nout.backward()",
    ),
    "custom Function": (LINEAR + FLIP, "out = Flip.apply(net(x), 2.0).square().sum()\nout.backward()"),
    "custom Function bound early": (LINEAR + FLIP, "out = flip(net(x), 3.0).square().sum()\nout.backward()"),
    "checkpoint": (
        CHECKPOINT,
        "out = checkpoint(net, x, use_reentrant=False).square().sum()\nout.backward()",
    ),
    "reentrant checkpoint": (
        CHECKPOINT + "first = nn.Linear(6, 6)",
        "gate = x.sigmoid()\nout = checkpoint(lambda h: net(h * gate), first(x), use_reentrant=True).square().sum()\n"
        "out.backward()",
    ),
    "autocast": (
        LINEAR,
        "with torch.autocast('cpu'):\n    y = net(x)\n    with torch.no_grad():\n        z = net(x)\nout = y + z",
    ),
    "grad mode": (
        LINEAR,
        "with torch.no_grad():\n    t = net(x * 2)\n    with torch.enable_grad():\n        y = net(x)\n"
        "out = (y - t).square().sum()\nout.backward()",
    ),
    "inference mode": (LINEAR, "with torch.inference_mode():\n    y = net(x)\n    y += 1\nout = y * 2"),
    "default dtype": (
        "",
        "torch.set_default_dtype(torch.float64)\nt = torch.ones(6)\n"
        "torch.set_default_dtype(torch.float32)\nout = x * t",
    ),
    "unused draw": ("", "torch.randn(5)\nout = F.dropout(x) + torch.randperm(6)"),
    "seeding": (
        "from torch import manual_seed",
        "manual_seed(3)\na = torch.rand(6)\ntorch.manual_seed(3)\nout = x * a",
    ),
    "forked stream": (
        "",
        "with torch.random.fork_rng():\n    a = torch.rand(6)\nout = x * a + torch.rand(6)",
    ),
    "generator": ("g = torch.Generator().manual_seed(1)", "out = x + torch.randn(6, generator=g)"),
    "generator seeded again": (
        "g = torch.Generator().manual_seed(7)",
        "g.manual_seed(7)\na = torch.rand(6, generator=g)\ng.manual_seed(7)\nout = x * a + torch.rand(6, generator=g)",
    ),
    "distribution": ("", "d = torch.distributions.Normal(x, x.exp())\nout = d.log_prob(d.rsample())"),
    "categorical": ("", "d = torch.distributions.Categorical(logits=x)\nout = d.log_prob(d.sample())"),
    "vmap with a closure": (TRANSFORMS, "w = x.mean(0)\nout = vmap(lambda row: net(row * w))(x)"),
    "per-sample gradients": (
        TRANSFORMS
        + "f = vmap(grad(lambda p, r: torch.func.functional_call(net, p, (r,)).sin().sum()), (None, 0))",
        "out = f(dict(net.named_parameters()), x)['weight']",
    ),
    "vjp": (TRANSFORMS, "y, pull = vjp(torch.sin, x)\nout = pull(y)[0]"),
    "jvp": (TRANSFORMS, "out = jvp(net, (x,), (x.cos(),))[1]"),
    "jacobians": (TRANSFORMS, "out = jacrev(torch.sin)(x[0]) + jacfwd(torch.cos)(x[1])"),
    "hessian": (TRANSFORMS, "out = hessian(lambda t: net(t).sin().sum())(x[0])"),
    "gradient penalty": (
        LINEAR,
        "xi = x.detach().requires_grad_()\n(g,) = torch.autograd.grad(net(xi).sin().sum(), xi, create_graph=True)\n"
        "out = g.square().sum()\nout.backward()",
    ),
    "gradient of the input": (LINEAR, "x.requires_grad_()\nnet(x).sin().sum().backward()\nout = x.grad"),
    "complex": ("", "z = torch.fft.rfft(x)\nz.imag.mul_(2)\nout = torch.view_as_real(z.conj() * z)"),
    "structured results": (
        "",
        "top = x.topk(2)\nlow, high = x.aminmax(dim=1)\nout = top.values[:, 1] + high - low",
    ),
    "sizes from data": ("", "rows, _ = (x > 0).nonzero(as_tuple=True)\nout = x[x > 0].sum() + x[rows].sum()"),
    "tensor from tensors": ("", "out = torch.tensor([x.sum(), x.max()]) * 2"),
    "sizes in arithmetic": (
        "",
        "n, d = x.shape\nout = x.view(n * 2, d // 2)[: n - 1].sum() / n**0.5\n"
        "out = out + torch.arange(n).sum() + torch.zeros(n, 2).numel()",
    ),
    "manual update": (
        "w = torch.randn(6, requires_grad=True)",
        "out = (x @ w).square().mean()\nout.backward()\nwith torch.no_grad():\n    w -= 0.1 * w.grad\nw.grad.zero_()",
    ),
    "gradient cleared if there is one": (
        "w = torch.randn(6, requires_grad=True)",
        "if w.grad is not None:\n    w.grad.zero_()\nout = (x @ w).square().mean()\nout.backward()",
    ),
    "clipping and a schedule": (
        MLP + "opt = torch.optim.AdamW(net.parameters(), 0.05)\nlr = torch.optim.lr_scheduler.StepLR(opt, 2)",
        "opt.zero_grad()\nout = net(x).square().mean()\nout.backward()\n"
        "nn.utils.clip_grad_norm_(net.parameters(), 0.1)\nopt.step()\nlr.step()",
    ),
    "plateau schedule": (
        LINEAR + "opt = torch.optim.SGD(net.parameters(), 0.1)\n"
        "lr = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)",
        STEP + "lr.step(out.detach())",
    ),
    "rate set by hand": (
        LINEAR + "opt = torch.optim.SGD(net.parameters(), 0.1)",
        "for rate in (0.3, 0.01):\n    opt.param_groups[0]['lr'] = rate\n    " + STEP.replace("\n", "\n    "),
    ),
    "optimizer closure": (
        LINEAR + "opt = torch.optim.LBFGS(net.parameters(), max_iter=2)",
        "y = x[:, :2].sin()\ndef closure():\n    opt.zero_grad()\n    loss = (net(x) - y).square().mean()\n"
        "    loss.backward()\n    return loss\nout = opt.step(closure)",
    ),
    "frozen layer": (
        MLP + "opt = torch.optim.SGD(net.parameters(), 0.1)",
        "net[0].requires_grad_(False)\n" + STEP + "net[0].requires_grad_(True)",
    ),
    "moving average of weights": (
        LINEAR + "slow = nn.Linear(6, 2)",
        "slow.load_state_dict({k: (v + slow.state_dict()[k]) / 2 for k, v in net.state_dict().items()})\nout = slow(x)",
    ),
    "flag set by hand": (
        "net = nn.Dropout()",
        "net.training = False\ny = net(x)\nnet.training = True\nout = y + net(x)",
    ),
    "Variable": (
        LINEAR,
        "v = torch.autograd.Variable(x * 2, requires_grad=True)\nnet(v).sin().sum().backward()\nout = v.grad",
    ),
    "TorchScript": (
        MLP + "net = torch.jit.script(net)\nf = torch.jit.trace(torch.sin, torch.ones(2))",
        "out = net(f(x * 2)).square().sum()\nout.backward()",
    ),
    "looking": (
        "log, total = [], 0.0",
        "y = x * 2\nprint(y.shape, f'{y.sum():.2f}')\nlog.append(y.max().item())\n"
        "total += y.sum().item() * len(y)\nout = y + 1",
    ),
}

# These are exact in immediate mode; graph mode may refuse them.
IMMEDIATE = {
    "sparse": (
        "a = torch.eye(6).to_sparse()",
        "out = torch.sparse.mm(a, x.T) + x.relu().to_sparse().to_dense().T",
    ),
    "lazy layer": ("net = nn.LazyLinear(2)", "out = net(x)"),
    "fused encoder": (
        "net = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 1).eval()\n"
        "pad = torch.tensor([[False, False, True]] * 4)",
        "with torch.no_grad():\n    out = net(x.view(4, 3, 2), src_key_padding_mask=pad)",
    ),
    "numpy writes between uses": (
        "",
        "a = np.zeros(6, 'float32')\nt = torch.from_numpy(a)\ny = x + t\na[:] = 3\nout = y * t",
    ),
    "view made out of sight": ("", "out = torch.Tensor(x * 2) + 1"),
    "default generator": ("", "torch.default_generator.manual_seed(3)\nout = x + torch.rand(6)"),
    "compiled function": ("f = torch.compile(lambda t: t.sin() * 2, backend='eager')", "out = f(x) + 1"),
}

# name: (body, the line to name). Python read something that another input changes.
REFUSED = {
    "branch": ("out = x * 2 if x[0, 0] < -1.52 else x * 3\nout = out + 1", "out = x"),
    "item": ("scale = x.max().item()\nout = x / scale", "scale = "),
    "tolist": ("order = x[0].argsort().tolist()\nout = x[:, order]", "order = "),
    "numpy": ("out = torch.from_numpy(np.cumsum(x.numpy(), 1)) + x", "out = "),
    "length of a selection": ("out = x.sum() / len(x[x > 0.1])", "out = "),
    "read inside an append": ("parts = []\nparts.append(x / x.max().item())\nout = parts[0]", "parts.append"),
    "read inside a total": ("out = x * 0\nout += x.max().item()", r"out \+="),
    "branch with nothing after it": ("out = x * 2\nif x[0, 0] < -0.5:\n    out = out + 1", "if x"),
    "tensor picked from a list": ("i = x[0, :3].argmax().item()\nout = [x, x * 2, x * 3][i]", "i = "),
    "larger of two": ("a, b = x[0, 0], x[0, 0] * 0 - 1.2\nout = max(a, b)", "out = "),
    "shallow copy": ("out = copy.copy(x * 2) + 1", "out = "),
    "hook on a grad_fn": (
        "y = x.requires_grad_() * 2\ny.grad_fn.register_prehook(lambda g: g)\nout = y + 1",
        "y.grad_fn",
    ),
    "helper that returns a number": (
        "def peak(t):\n    return t.max().item()\nout = x / peak(x)",
        "return t",
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_replay_equals_eager(nb, mode, name):
    judge(nb, mode, *EXACT[name])


@pytest.mark.parametrize("name", EXACT)
def test_replay_follows_a_free_size(nb, mode, name):
    judge(nb, mode, *EXACT[name], rows=7, free=True)


@pytest.mark.parametrize("name", IMMEDIATE)
def test_replay_equals_eager_from_immediate_mode(nb, name):
    judge(nb, "immediate", *IMMEDIATE[name])


@pytest.mark.parametrize("name", REFUSED)
def test_replay_refuses_and_names_the_line(nb, mode, name):
    body, line = REFUSED[name]
    with pytest.raises(nbkit.Refusal, match=rf"In\[4\], line \d.*: ({line})"):
        judge(nb, mode, "", body)


OPTIMIZERS = "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop SGD".split()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_replays(nb, mode, name):
    judge(nb, mode, f"{MLP}opt = torch.optim.{name}(net.parameters())", STEP)


def test_a_batch_refuses_a_feed_of_the_data_behind_its_loader(nb):
    nb("data = torch.ones(4, 2)\n%immediate_on\nscaled = data * 2")
    nb("scaled = scaled + 1\nfor x in torch.utils.data.DataLoader(scaled, batch_size=4):\n    y = x.sum()")
    with pytest.raises(nbkit.Refusal, match="may have been made from `data` by a loader"):
        nb("nbkit.get_graph().run({'data': data * 5})")


def test_a_function_that_reaches_a_computed_tensor_on_its_own_is_refused(nb, mode):
    body = "box.h = x.sum(0)\nout = torch.vmap(lambda row: row * box.h)(x)"
    with pytest.raises(nbkit.Refusal, match="Pass it to that function as an argument"):
        judge(nb, mode, "import types\nbox = types.SimpleNamespace()", body)


def test_a_result_from_another_thread_is_an_input(nb):
    nb("from concurrent.futures import ThreadPoolExecutor\nx = torch.zeros(2)\n%immediate_on")
    nb("with ThreadPoolExecutor() as pool:\n    z = pool.submit(torch.cos, x).result()\ny = z + x")
    assert [node.name for node in nbkit.get_graph().inputs] == ["z", "x"]
