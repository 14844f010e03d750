"""Where a number goes decides what it guards: logging never stops a replay, and no way back is missed."""

import math
import re
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbkit
from nbkit.source.flow.limits import counts_as_library

PRELUDE = """\
import collections, contextlib, copy, functools, heapq, io, json, logging, math, random, types, numpy as np, torch
from torch import nn
torch.manual_seed(0)
"""
RECORDED, FED, RESIZED = [1.0, 2.0, 3.0], [5.0, -3.0, -4.0], [2.0, 7.0, 1.0, 1.0, 4.0]


def cases(text):
    """`## name`, then cells that are parted by `--` and compute `out` from `x`."""
    found = re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", text, re.M)
    return [pytest.param(body.strip().split("\n--\n"), id=name) for name, body in found]


ONLY_LOGS = cases("""
## printed in every way
v = x.mean().item()
print("%d %.2f" % (1, v), f"{v:.1f} {x[0]:.1f}", "{}".format(v), str(x), x.shape, len(x), x.tolist())
logging.getLogger("a").debug("%s", v)
out = x * 2
## totals, lists and dicts
total, seen, curve, history = 0.0, 0, [], {"loss": [], "scale": 3}
for i in range(3):
    out = x * history["scale"] * i
    total += out.sum().item() * x.size(0)
    seen += len(x)
    curve.append(total / seen)
    history["loss"].append(out.max().item())
    if len(curve) % 2 == 0:
        out = out + 1
--
print(np.mean(curve), min(history["loss"]), json.dumps(history))
out = out + 1
## the best so far
best, bad = -math.inf, 0
for i in range(3):
    out = x * i
    score = out.sum().item()
    if score > best:
        best, bad = score, 0
        print("better", round(best, 2))
    else:
        bad += 1
## a tensor and a number come back together
def step(t):
    h = t * 2
    return h, h.sum().item()
def report(t):
    return {"h": t + 1, "top": t.max().item()}
h, level = step(x)
result = report(h)
out = result["h"] * 2
print(level, result["top"])
## a meter
class Meter:
    def __init__(self):
        self.sum, self.count, self.max = 0, 0, 0
    def update(self, value, n):
        self.sum += value * n
        self.count += n
        if value > self.max:
            self.max = value
    @property
    def mean(self):
        return self.sum / self.count
def run(t):
    meter = Meter()
    for i in range(2):
        t = t + t.sum() + t.mean() + t.max()
        meter.update(t[0].item(), len(t))
    print(meter.mean)
    return t
--
out = run(x)
## one meter for numbers, and another for tensors
class Meter:
    def __init__(self): self.sum = 0
    def update(self, value, n): self.sum += value * n
numbers, tensors = Meter(), Meter()
for i in range(3):
    out = x * i
    numbers.update(out.sum().item(), len(x))
    tensors.update(out.max(), len(x))
## a step that is mapped over batches
results = []
def step(t):
    results.append(t * 2)
    return results[-1].sum().item()
print(sum(map(step, [x, x + 1])))
out = results[0] + results[1]
## a total that a function hands on
def step(t, total):
    h = t * 2
    return h, total + h.sum().item()
out, total = x, 0
for _ in range(2):
    out, total = step(out, total)
## a progress bar
from tqdm import tqdm
bar = tqdm([1, 2], file=io.StringIO())
for k in bar:
    out = x * k
    bar.set_postfix(loss=out.sum().item(), raw=out.sum())
    bar.set_description(f"{out.sum():.2f}")
with tqdm(total=len(x), file=io.StringIO()) as other:
    out = out + 1
    other.update(len(x))
## a plot
from matplotlib.figure import Figure
def show(t):
    figure = Figure()
    panels = figure.subplots(1, 2)
    panels[0].plot(t.numpy())
    if t.sum() > 0:
        panels[1].set_title(f"{t.sum().item()}")
show(x)
out = x * 2
## a variable that is used again for something else
k = x.max().item()
print(k)
--
k = 3
--
def scale(t): return t * k
out = scale(x)
## a name that goes from tensor to number
loss = x.sum()
loss = loss.item()
out = x * 2
## a module that logs and counts its calls
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.levels, self.act = 0, [], nn.Tanh()
    def forward(self, t):
        self.calls += 1
        self.last = t.mean().item()
        self.levels.append(t.std().item())
        return self.act(t)
net = nn.Sequential(Net(), Net())
net[0].register_forward_hook(lambda module, args, result: print(result.max().item()))
out = net(net(x))
## a global log, written by a helper
log = []
def note(value): log.append(value)
--
note(x.sum().item())
out = x * 2
note(out.sum().item())
## numpy and a file
file = io.StringIO()
scores = np.concatenate([x.numpy(), np.asarray(x * 2)])
file.write(f"{scores.mean()}")
out = x * np.sqrt(2.0)
## a checkpoint on a new best
net, file = nn.Tanh(), io.BytesIO()
if x.sum().item() > 0:
    torch.save(net.state_dict(), file)
out = net(x)
## an interrupt is caught
try:
    total = 1 / x.sum().item()
    out = x * 2
except KeyboardInterrupt:
    print("stopped")
## ops that only serve a log
def accuracy(t):
    rate = (t > 0).sum() / len(t)
    return rate.item()
print(accuracy(x), x.sum() / x.size(0))
if x.sum() > 0:
    print(x.mean())
out = x * 2
## a record of results
Result = collections.namedtuple("Result", "h top")
first = dict(h=x * 2, top=x.max().item())
second = Result(first["h"] + 1, x.min().item())
out = second.h * 2
## a check that has the same outcome
for i in range(2):
    out = x * i
    level = out.sum().item()
    if not math.isfinite(level):
        raise RuntimeError(f"the level is {level}")
    print(level)
    if level > 1e9 or math.isnan(out.sum()):
        break
    out = out + 1
## a logger that takes keywords
class Log:
    def __init__(self): self.curves = collections.defaultdict(list)
    def add(self, **numbers):
        for name, number in numbers.items():
            self.curves[name].append(number)
log = Log()
for i in range(2):
    out = x * i
    log.add(loss=out.sum().item(), rows=len(x))
## a trainer that no variable holds
class Trainer:
    def __init__(self): self.log, self.k = {"loss": []}, 2
    def fit(self, t):
        for _ in range(2):
            t = t * self.k
            self.log["loss"].append(float(t.sum()))
        return t
out = Trainer().fit(x)
## a generator of tensors and numbers
def passes(t):
    for _ in range(2):
        t = t * 2
        yield t, t.sum().item()
for h, level in passes(x):
    print(level)
out = h + 1
## a log that is a tensor
curve = torch.zeros(2)
for i in range(2):
    out = x * i
    curve[i] = out.sum().item()
## a table of results
results = {}
for k in (1, 2):
    h = x * k
    results[k] = {"h": h, "level": h.sum().item()}
for k, result in results.items():
    print(result["level"])
    out = result["h"] + k
## a confusion matrix
counts = torch.zeros(2, 2)
for a, b in zip((x > 0).long().tolist(), (x > 1).long().tolist()):
    counts[a, b] += 1
out = x * 2
## a loop in a try
curve = []
try:
    for i in range(2):
        out = x * i
        curve.append(out.sum().item())
except RuntimeError as error:
    print(error)
## a loop over rows
for row in x:
    print(row.item())
out = x * 2
## a log file, and another file that is read
with open("log.txt", "w") as file:
    print(x.sum().item(), file=file)
np.save("scale.npy", 2.0)
out = x * float(np.load("scale.npy"))
## a note on a model that has two names
net = nn.Tanh()
holder = types.SimpleNamespace(model=net, k=2)
net.best = holder.best = x.max().item()
out = holder.model(x) * getattr(holder, "k")
""")

COMES_BACK = cases("""
## through text
out = x * float(f"{x[0]:.1f}")
## through a repr
out = x * ("-" in str(x * 1))
## through a list, in a later cell
peaks = []
peaks.append(x.max().item())
--
k = peaks[-1]
--
out = x / k
## through an alias
a = []
b = a
b.append(x.max().item())
out = x / a[0]
## through an alias from another cell
a = []
holder = {"peaks": a}
--
holder["peaks"].append(x.max().item())
--
out = x / a[0]
## through an alias in a function
def f(t):
    table = {"a": []}
    row = table["a"]
    row.append(t.max().item())
    return t / table["a"][0]
out = f(x)
## through a list that a function hands out
def f(t):
    table = []
    def get(): return table
    row = get()
    row.append(t.max().item())
    return t / table[0]
out = f(x)
## through a method that was put aside
peaks = []
log = peaks.append
log(x.max().item())
out = x / peaks[0]
## through something called print
seen = []
def print(value): seen.append(value)
print(x.max().item())
out = x / seen[0]
## through something called plt
class Keeper:
    def plot(self, value): self.kept = value
plt = Keeper()
plt.plot(x.max().item())
out = x / plt.kept
## through a helper that runs no op
def last(): return peaks[-1]
peaks = [x.max().item()]
--
out = x / last()
## through a global
def note(t):
    global k
    k = t.max().item()
note(x)
--
def use(t): return t / k
out = use(x)
## through a closure
def make(t):
    k = t.max().item()
    return lambda u: u / k
f = make(x)
--
out = f(x)
## through nonlocal
def f(t):
    k = 1
    def note():
        nonlocal k
        k = t.max().item()
    note()
    return t / k
out = f(x)
## through an argument that is changed
def note(into, t): into.append(t.max().item())
def f(t):
    peaks = []
    note(peaks, t)
    return t / peaks[0]
out = f(x)
## through a property
class Meter:
    def __init__(self): self.total = 0
    def add(self, v): self.total += v
    @property
    def half(self): return self.total / 2
def f(t):
    meter = Meter()
    meter.add(t.sum().item())
    return t * meter.half
out = f(x)
## through a constructor
class Scale:
    def __init__(self, k): self.k = k
    def __call__(self, t): return t * self.k
out = Scale(x.max().item())(x)
## through an index method
class Box:
    def __setitem__(self, i, v): self.v = v
    def __getitem__(self, i): return self.v
box = Box()
box[0] = x.max().item()
out = x * box[0]
## through a layer's setting
act = nn.LeakyReLU()
net = nn.Sequential(act)
act.negative_slope = x.max().item()
out = net(-x)
## through a layer's arguments
out = nn.Sequential(nn.LeakyReLU(x.max().item()))(-x)
## through setattr
options = types.SimpleNamespace(k=1)
setattr(options, "k", x.max().item())
out = x * options.k
## through a heap
heap = []
heapq.heappush(heap, x.max().item())
out = x * heap[0]
## through a generator
def peaks(t):
    for i in range(2):
        yield (t * (i + 1)).max().item()
source = peaks(x)
a = next(source)
out = x * next(source)
## through a comprehension and map
ks = list(map(lambda t: (t, t.max().item()), [x]))
out = sum(x * k for _, k in ks)
## through a default argument
def f(t, k=x.max().item()): return t * k
out = f(x)
## through a decorator
@torch.no_grad()
def f(t, k): return t * k
out = f(x, x.max().item())
## through the next pass
k, out = 1, x
for _ in range(2):
    out = x * k
    k = x.max().item()
## through a seed of Python's
random.seed(int(x[0]))
out = x * random.random()
## through a seed of numpy's
np.random.seed(int(x[0]))
out = x * np.random.rand()
## through an array
out = x + torch.from_numpy(np.cumsum(x.numpy()))
## through an array that a tensor shares
array = np.ones(1, dtype="float32")
shared = torch.from_numpy(array)
array[0] = x.max().item()
out = x * shared
## through a write to the array that was read
out = x * 1
array = out.numpy()
array *= 2
## through a hook
k = x.max().item()
w = torch.ones(1, requires_grad=True)
h = w * 1
h.register_hook(lambda g: g * k)
out = torch.autograd.grad(h.sum(), w)[0] * x
## through the last cell's value
x.max().item()
--
out = x * globals().get("_", 3.0)
## through eval
k = x.max().item()
out = x * eval("k")
## through globals
k = x.max().item()
out = x * globals()["k"]
## through printing to a buffer
buffer = io.StringIO()
print(x.max().item(), file=buffer)
out = x * float(buffer.getvalue())
## through a progress bar's count
from tqdm import tqdm
out = x
for _ in tqdm(range(int(x[0])), file=io.StringIO()):
    out = out * 2
## through a file
with open("peak.txt", "w") as file:
    file.write(str(x.max().item()))
--
out = x * float(open("peak.txt").read())
## through a checkpoint
torch.save({"peak": x.max().item()}, "peak.pt")
out = x * torch.load("peak.pt")["peak"]
## through an array's file
np.save("peaks", x.numpy())
out = x * torch.from_numpy(np.load("peaks.npy"))
## through a cache
@functools.cache
def peak(): return x.max().item()
peak()
--
out = x * peak()
## through an exception
def f(t): raise ValueError(t.max().item())
try:
    f(x)
except ValueError as error:
    out = x * error.args[0]
## through setattr on a layer
net, k = nn.Sequential(nn.LeakyReLU()), x.max().item()
net.apply(lambda layer: setattr(layer, "negative_slope", k))
out = net(-x)
## through getattr on a layer
layer = nn.Identity()
layer.k = x.max().item()
out = x * getattr(layer, "k")
## through an object's dict
class Options:
    def __init__(self, **given): self.__dict__.update(given)
out = x * Options(k=x.max().item()).k
## through a setter
class Scale:
    @property
    def k(self): return 1
    @k.setter
    def k(self, k): self.hidden = k
scale = Scale()
scale.k = x.max().item()
out = x * scale.hidden
## through a class's list
class Seen:
    all = []
    def add(self, k): self.all.append(k)
Seen().add(x.max().item())
out = x * Seen.all[0]
## through a default that is a list
def remember(k, seen=[]):
    seen.append(k)
    return seen[0]
remember(x.max().item())
out = x * remember(1)
## through a list that two objects hold
class Holder:
    def __init__(self, items): self.items = items
def f(t):
    items = []
    Holder(items).items.append(t.max().item())
    return t * items[0]
out = f(x)
## through a shallow copy
def f(t):
    table = {"peaks": []}
    other = dict(table)
    other["peaks"].append(t.max().item())
    return t * table["peaks"][0]
out = f(x)
## through a view of an array
array = np.zeros(2)
row = array.reshape(1, 2)
np.add(row, x.max().item(), out=row)
out = x * array[0]
## through a table of callbacks
seen = []
def keep(k): seen.append(k)
def fire(callbacks, k):
    for callback in callbacks.values():
        callback(k)
fire({"keep": keep}, x.max().item())
out = x * seen[0]
## through a generator that is enumerated
def peaks(t): yield t.max().item(), 1
for i, (k, _) in enumerate(peaks(x)):
    out = x * k
## through a seed of torch's
torch.manual_seed(int(x[0]))
out = x + torch.rand(1)
## through a seed of a generator's
out = x + torch.rand(1, generator=torch.Generator().manual_seed(int(x[0])))
## through a subclass of tensors
class Tagged(torch.Tensor): pass
out = x * x.as_subclass(Tagged).max().item()
## by a library's check that fails
try:
    torch.testing.assert_close(x, x.abs())
    out = x * 2
except AssertionError:
    out = x * 3
## after a check
k = x.max().item()
assert k < 100
--
out = x * k
## by a check that has another outcome
level = x.sum().item()
out = x * 2 if 0 < level else x
## by sorting in place
ks = [2.0, 1.0, 3.0]
ks.sort(key=lambda k: (x[0] - k).abs().item())
out = x * ks[0]
## by using up an iterator
ks = iter(range(9))
for k in ks:
    if k >= x[0]:
        break
out = x * next(ks)
## by an error that is suppressed
out = x * 3
with contextlib.suppress(ValueError):
    math.sqrt(x.sum().item())
    out = x * 2
## by a branch that was not taken
out = x * 2
alias = out
--
if x.sum() < 0:
    alias.add_(1)
## by a helper that was not called
out = x * 2
def bump(): out[0] = 9
if x.sum() < 0:
    bump()
## by choosing the tensor that is written
out, other = x * 2, x * 3
target = other
if x.sum() < 0:
    target = out
--
target.add_(1)
## by choosing the tensor that a helper writes
def bump(t): t += 1
out = x * 2
bump([out, x * 3][int(x.sum() > 0)])
## by a flag
flag = 1
if x.sum() < 0:
    flag = 2
--
out = x * flag
## by choosing a function
f = torch.sin if x.sum() > 0 else torch.cos
out = f(x)
## by choosing among tensors
options = {True: x * 2, False: x * 3}
out = options[bool(x.sum() > 0)]
## by sorting
out = sorted([x * 2, x * -1, x * 1], key=lambda t: t.sum())[0]
## by two tests in one condition
out = x * 2 if x.sum() > 0 and x.abs().sum() > 0 else x
## by leaving a loop
out = x
for _ in range(3):
    out = out * 2
    if out.sum() < 0:
        break
## by a while loop
out = x * 1
while out.sum() > 1:
    out = out / 2
## by returning early
def f(t):
    if t.sum().item() < 0:
        return t
    return t * 2
out = f(x)
## by filtering
out = torch.stack([v for v in x if v > 0])
## by the length of a list
hits = []
if x.sum() > 0:
    hits.append(1)
out = x * len(hits)
## by an error that is caught
try:
    math.sqrt(x.sum().item())
    out = x * 2
except ValueError:
    out = x * 3
## by a match
match int(x[0]):
    case 1: out = x * 2
    case _: out = x * 3
## by a context manager
with torch.autocast("cpu", enabled=bool(x.sum() < 0)):
    out = x[None] @ x[:, None]
## by a draw that was not made
torch.manual_seed(1)
if x.sum() < 0:
    torch.rand(3)
out = x + torch.rand(1)
""")


@pytest.fixture(autouse=True)
def files_go_elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def eager(cells, x):
    variables = {"x": torch.tensor(x), "__name__": "__main__"}
    for cell in (PRELUDE, *cells):
        exec(cell, variables)
    return variables["out"]


def record(nb, cells):
    nb(PRELUDE + f"x = torch.tensor({RECORDED})")
    for cell in ("%immediate_on --i-know", *cells, "%mode off"):
        nb(cell)
    return nbkit.get_graph(), nbkit.get_graph("out")


@pytest.mark.parametrize("cells", ONLY_LOGS)
def test_a_program_that_only_logs_is_never_refused(nb, cells):
    for graph in record(nb, cells):
        for x in (FED, RESIZED):
            assert_close(graph.run({"x": x}, "out"), eager(cells, x))


@pytest.mark.parametrize("cells", COMES_BACK)
def test_a_number_that_comes_back_is_a_guard(nb, cells):
    for graph in record(nb, cells):
        assert_close(graph.run({"x": RECORDED}, "out"), eager(cells, RECORDED))
        with pytest.raises(nbkit.Refusal, match=r"cannot follow In\["):
            graph.run({"x": FED}, "out")


@pytest.mark.parametrize(
    "cells",
    [["%%time\nk = x.max().item()", "out = x * k"], ["k = x.max().item()", "%time j = k", "out = x * j"]],
)
def test_a_number_is_followed_through_magics(nb, cells):
    for graph in record(nb, cells):
        with pytest.raises(nbkit.Refusal, match=r"x.max\(\).item\(\)"):
            graph.run({"x": FED}, "out")


def test_code_that_is_nested_too_deeply_keeps_its_guards(nb):
    for graph in record(nb, ["k = x.max().item()", "out = x * (k" + " + 0" * 700 + ")"]):
        with pytest.raises(nbkit.Refusal, match=r"x.max\(\).item\(\)"):
            graph.run({"x": FED}, "out")


def test_for_eval_does_not_take_a_hand_written_dropout_for_torchs(nb):
    nb("def dropout(t, training): return t * (torch.rand_like(t) > 0.5) if training else t")
    nb("class Net(nn.Module):\n    def forward(self, t): return dropout(t, self.training)")
    with pytest.raises(nbkit.Refusal, match="branched on `training`"):
        nbkit.trace(nb["Net"](), torch.ones(2)).for_eval()


def test_a_number_is_followed_through_cells_in_mode_off(nb):
    cells = ["k = x.max().item()", "%mode off", "j = k + 1", "%mode immediate", "out = x * j"]
    with pytest.raises(nbkit.Refusal, match=r"x.max\(\).item\(\)"):
        record(nb, cells)[1].run({"x": FED}, "out")


def test_an_old_run_of_a_cell_still_guards_what_used_its_number(nb):
    record(nb, ["out = x * 1"])
    nb("%mode immediate")
    nb("k = x.max().item()", "first")
    nb("out = x * k", "second")
    nb("k = 1", "first")
    for graph in (nbkit.get_graph(), nbkit.get_graph("out")):
        with pytest.raises(nbkit.Refusal, match=r"x.max\(\).item\(\)"):
            graph.run({"x": FED}, "out")


@pytest.mark.parametrize(
    "other",
    [
        "y = x / x.max().item()",
        "y = x * 1\nif x.sum() > 0:\n    y += 1",
        "y = x.view(len(x), 1)",
        "y = torch.from_numpy(x.numpy() * 2); y /= 2",
        "y = nn.Tanh()(x * x.max().item()); y[0] = 0",
    ],
)
def test_a_guard_stays_out_of_a_graph_that_it_cannot_reach(nb, other):
    whole, pruned = record(nb, [f"{other}\nout = x.relu()"])
    assert [node.op for node in pruned.nodes] == ["input", "relu"]
    with pytest.raises(nbkit.Refusal):
        whole.run({"x": [-9.0] * 5})


def test_a_saved_graph_keeps_a_guard_that_has_no_node_after_it(nb, tmp_path):
    whole, _ = record(nb, ["a, b = x * 2, x * 3", "out = a if x.sum() > 0 else b"])
    whole.save(tmp_path / "graph.nbkit")
    with pytest.raises(nbkit.Refusal, match=r"x.sum\(\) > 0"):
        nbkit.load(tmp_path / "graph.nbkit").prune("out").run({"x": FED}, "out")


def test_a_number_that_a_traced_function_returns_is_a_guard(mode):
    graph = nbkit.trace(lambda x: (x * 2, x.sum().item()), torch.ones(2), mode=mode)
    with pytest.raises(nbkit.Refusal, match=r"item\(\)"):
        graph(torch.zeros(2))


def test_the_code_around_a_traced_call_is_no_part_of_it():
    def rescale(x, log):
        log.append(x.max().item())
        return x / x.max()

    def traced(function):
        log = []
        return nbkit.trace(lambda x: function(x, log), torch.ones(2))

    assert_close(traced(rescale)(torch.tensor([1.0, 2.0])), torch.tensor([0.5, 1.0]))


def test_a_check_in_a_helper_guards_what_follows_it():
    def check(t):
        assert t.min() > 0

    def f(t):
        check(t)
        return t.log()

    graph = nbkit.trace(f, torch.ones(2))
    assert_close(graph(torch.full((2,), 2.0)), f(torch.full((2,), 2.0)))
    with pytest.raises(nbkit.Refusal, match=r"assert t\.min"):
        graph(-torch.ones(2))


def test_a_check_on_a_number_is_saved_and_exported_as_that_check(mode, tmp_path):
    def f(x):
        if not math.isfinite(x.sum().item()) or x.max().item() > 100:
            raise ValueError
        return x + 1

    graph = nbkit.trace(f, torch.ones(2), mode=mode)
    assert "guard isfinite(%1) == True" in str(graph) and "guard gt(%2, 100) == False" in str(graph)
    graph.save(tmp_path / "graph.nbkit")
    for replay in (graph, nbkit.load(tmp_path / "graph.nbkit"), graph.to_fx()):
        assert_close(replay(torch.zeros(2)), torch.ones(2))
        for bad in (math.nan, 101.0):
            with pytest.raises((nbkit.Refusal, RuntimeError), match="when recorded"):
                replay(torch.full((2,), bad))


def test_a_loop_over_rows_counts_them_though_it_uses_none(nb):
    for graph in record(nb, ["out = x.sum()\nfor _ in x:\n    out = out * 2"]):
        assert_close(graph.run({"x": FED}, "out"), torch.tensor(-16.0))
        with pytest.raises(nbkit.Refusal, match="The length of `x` was 3"):
            graph.run({"x": RESIZED}, "out")


def test_a_pruned_graph_has_the_size_guard_of_its_own_pass_alone(nb):
    _, pruned = record(nb, ["for _ in range(3):\n    out = x.view(x.size(0), 1)"])
    assert [node.op for node in pruned.nodes] == ["input", "size", "view"]


def test_a_call_of_a_model_with_a_cache_needs_no_earlier_call(nb):
    transformers = pytest.importorskip("transformers")
    nb["net"] = transformers.GPT2Model(transformers.GPT2Config(n_embd=4, n_head=1, n_layer=1)).eval()
    nb("ids = torch.tensor([[1, 2]])\n%immediate_on --i-know")
    nb("first = net(ids).last_hidden_state")
    nb("second = net(ids).last_hidden_state")
    first, second = ([node.op for node in nbkit.get_graph(name).nodes] for name in ("first", "second"))
    assert sorted(first) == sorted(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("torch.save(x * 2, 'h.pt')", "h = torch.load('h.pt')"),
        ("h = copy.copy(x * 2)", "pass"),
        ("(h,) = next(iter(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x * 2), 3)))", "pass"),
    ],
)
def test_a_copy_from_an_earlier_cell_refuses_a_feed_of_what_it_came_from(nb, first, second):
    for graph in record(nb, [first, second, "out = h + x"]):
        with pytest.raises(nbkit.Refusal, match="may have been made from `x`"):
            graph.run({"x": FED}, "out")


class Ramp(nn.Module):
    calls = 0

    def forward(self, x):
        y = x * self.calls
        self.calls += 1
        return y


def test_a_number_that_forward_changes_is_a_guard(mode):
    ramp, x = Ramp(), torch.ones(2)
    graph = nbkit.trace(ramp, x, mode=mode)
    with pytest.raises(nbkit.Refusal, match=r"`ramp.calls` was 0 when recorded, and is 1 now"):
        graph(x)
    ramp.calls = 0
    graph.run(trial=True)
    assert_close((graph(x), ramp.calls), (x * 0, 1))


def test_so_it_is_if_forward_is_called_by_hand():
    ramp = Ramp()
    with pytest.raises(nbkit.Refusal, match=r"calls` was 0 when recorded, and is 1 now"):
        nbkit.trace(lambda x: ramp.forward(x), torch.ones(2))(torch.ones(2))


@pytest.mark.parametrize(
    "last", ["act.negative_slope = x.max().item()", "opt.param_groups[0]['lr'] = x.max().item()"]
)
def test_a_number_that_is_left_for_the_next_run_is_a_guard(nb, last):
    setup = "act, w = nn.LeakyReLU(), torch.ones(3, requires_grad=True); opt = torch.optim.SGD([w], 0.1)"
    whole, _ = record(nb, [setup, f"out = act(x * w); out.sum().backward(); opt.step()\n{last}"])
    with pytest.raises(nbkit.Refusal, match=r"x.max\(\).item\(\)"):
        whole.run({"x": FED})


def test_a_number_that_forward_sets_before_using_it_needs_no_old_value():
    class Scaled(nn.Module):
        def forward(self, x):
            self.rows = len(x)
            return x / self.rows

    graph = nbkit.trace(Scaled(), torch.ones(2))
    assert_close(graph(torch.full((2,), 4.0)), torch.full((2,), 2.0))
    with pytest.raises(nbkit.Refusal, match=r"len\(x\)"):
        graph(torch.ones(3))


def test_the_size_of_a_buffer_is_guarded():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(1))

        def forward(self, x):
            y = x + len(self.keys)
            self.keys = torch.cat([self.keys, x[:1]])
            return y

    with pytest.raises(nbkit.Refusal, match=r"len\(self.keys\)"):
        nbkit.trace(Cache(), torch.ones(2))(torch.ones(2))


def test_assume_goes_past_guards_with_one_warning(nb):
    record(nb, ["k = x.max().item()\nout = x / k if x.sum() > 0 else x"])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        nb("%replay out --assume")
        assert not said
        got = nb(f"%replay out x={str(FED).replace(' ', '')} --assume")
    assert_close(got, torch.tensor(FED) / 3)
    assert len(said) == 1
    assert "k = x.max().item()" in str(said[0].message) and "if x.sum() > 0" in str(said[0].message)


@pytest.mark.parametrize("read", ["len(x)", "x.abs().max().item()", "loss.item()"])
def test_a_guard_is_checked_before_the_update_if_it_can_be(nb, read):
    nb("net, x = nn.Linear(2, 1), torch.ones(3, 2); opt = torch.optim.SGD(net.parameters(), 0.1)")
    nb(f"%immediate_on --i-know\nloss = net(x).sum(); loss.backward(); opt.step(); y = x / {read}\n%mode off")
    before = nb["net"].weight.detach().clone()
    with pytest.raises(nbkit.Refusal, match="No update had been applied"):
        nbkit.get_graph().run({"x": torch.zeros(5, 2)})
    assert_close(nb["net"].weight.detach(), before)


def test_an_array_that_was_let_go_refuses_only_where_it_is_needed(nb):
    nb("nbkit.workspace().budget = 10_000; x = torch.ones(5000)\n%immediate_on --i-know")
    nb("print(x.numpy().sum()); a = x * 2")
    nb("b = x * x.numpy().sum()")
    assert_close(nbkit.get_graph("a").run({"x": torch.zeros(2)}, "a"), torch.zeros(2))
    with pytest.raises(nbkit.Refusal, match="budget"):
        nbkit.get_graph("b").run(fetch="b")


STEP = """
net = nn.Linear(2, 1); opt = torch.optim.SGD(net.parameters(), 0.1)
batches, best, bad, rate = torch.utils.data.DataLoader(torch.randn(12, 2), 4), 1e9, 0, 1.0
for x in batches:
    loss = net(x).square().mean() * rate
    {before}
    opt.zero_grad(); loss.backward(); opt.step()
    {after}
"""


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("if loss.item() < 1e-30: break", ""),
        ("", "if loss.item() < 1e-30: net.eval(); break"),
        (
            "",
            "bad = 0 if loss.item() < best else bad + 1; best = min(best, loss.item())\n    if bad > 9: break",
        ),
        (
            "",
            "if loss.item() < best: best = loss.item(); kept = {k: v.clone() for k, v in net.state_dict().items()}",
        ),
    ],
)
def test_early_stopping_does_not_guard_a_step(nb, before, after):
    nb("%immediate_on --i-know" + STEP.format(before=before, after=after) + "%mode off")
    assert not [node for node in nbkit.get_graph(step=-1).nodes if node.guard]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("if loss.item() > 1e9: continue", ""),
        ("", "rate = 1.0 if loss.item() < 1e9 else 0.5"),
        ("", "if loss.item() > 1e9: opt.param_groups[0]['lr'] /= 2"),
        ("", "if loss.item() > 1e9: opt.step()"),
    ],
)
def test_a_number_that_steers_training_guards_a_step(nb, before, after):
    nb("%immediate_on --i-know" + STEP.format(before=before, after=after) + "%mode off")
    assert [node for node in nbkit.get_graph(step=-1).nodes if node.guard]


def test_with_too_much_code_to_follow_every_guard_stays(nb, monkeypatch):
    monkeypatch.setattr("nbkit.source.flow.limits.STEPS", 0)
    monkeypatch.setattr("nbkit.source.flow.limits.STEPS_PER_CALL", 0)
    for graph in record(nb, ["k = x.max().item()", "out = x * k"]):
        assert_close(graph.run({"x": RECORDED}, "out"), torch.tensor(RECORDED) * max(RECORDED))
        with pytest.raises(nbkit.Refusal, match=r"x.max\(\).item\(\)"):
            graph.run({"x": FED}, "out")


def test_a_large_package_of_ones_own_is_followed_as_a_library(nb, tmp_path, monkeypatch):
    (package := tmp_path / "large_clone").mkdir()
    (package / "rest.py").write_text("#" * 400_000)
    (package / "__init__.py").write_text("def peak(t):\n    return t.max().item()\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert counts_as_library(str(package / "__init__.py")) and not counts_as_library(__file__)
    for graph in record(nb, ["import large_clone", "out = x * large_clone.peak(x)"]):
        with pytest.raises(nbkit.Refusal, match=r"t.max\(\).item\(\)"):
            graph.run({"x": FED}, "out")
