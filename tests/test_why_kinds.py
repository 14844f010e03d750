"""`%why` finds the cause of many kinds of mistake, and leaves correct code that looks like them alone.

Each case is a name, a cell, and after `->` the report's first line.
"""

import pytest
from why_cases import cases

FAILURES = """
== channels last
conv = nn.Conv2d(3, 8, 3)
raw = torch.randn(4, 16, 16, 3)  # cause
imgs = raw / 255
out = conv(imgs)
-> `conv` (conv2d) takes 3 channels, but got 16

== channels between layers
net = nn.Sequential(
    nn.Conv2d(1, 8, 3),  # cause
    nn.ReLU(),
    nn.Conv2d(16, 4, 3),
)
out = net(torch.randn(2, 1, 8, 8))
-> `net.2` (conv2d) takes 16 channels, but got 8

== batch sizes of a loss
model = nn.Linear(4, 3)
x = torch.randn(8, 4)  # cause
y = torch.randint(3, (10,))
loss = F.cross_entropy(model(x), y)
-> `loss` (cross_entropy) got predictions of shape (8, 3) and targets of shape (10,)

== class out of range
model = nn.Linear(4, 3)
raw = torch.tensor([0, 1, 2])
y = raw + 1  # cause
loss = nn.CrossEntropyLoss()(model(torch.randn(3, 4)), y)
-> `cross_entropy` got class 3 at `y[2]`, but there are only 3 classes

== number of classes in a variable
classes = 2  # cause
m = nn.Linear(2, classes)
y = torch.LongTensor([0, 1, 2])
loss = F.cross_entropy(m(torch.randn(3, 2)), y)
-> `loss` (cross_entropy) got class 2 at `y[2]`, but there are only 2 classes

== float targets from torch.Tensor
y = torch.Tensor([0, 1, 2])  # cause
z = y[:2]
loss = F.cross_entropy(torch.randn(2, 3), z)
-> `loss` (cross_entropy) needs class numbers as int64, but `z` is float32

== integer targets
y = torch.tensor([0, 1, 1])  # cause
p = torch.randn(3).sigmoid()
loss = F.binary_cross_entropy(p, y)
-> `loss` (binary_cross_entropy) needs floats, but `y` is int64

== column of logits
head = nn.Linear(4, 1)  # cause
y = torch.ones(3)
loss = nn.BCEWithLogitsLoss()(head(torch.randn(3, 4)), y)
-> `binary_cross_entropy_with_logits` got predictions of shape (3, 1) and targets of shape (3,)

== float64 that only backward minds
y = torch.ones(3, 1).double()  # cause
m = nn.Linear(2, 1)
loss = F.huber_loss(m(torch.randn(3, 2)), y)
loss.backward()
-> `backward` failed in the gradient of `loss` (huber_loss), which got float32 and float64

== ragged stack
seqs = [torch.ones(n) for n in (3, 3, 4)]  # cause
b = torch.stack(seqs)
-> `b` (stack) cannot join (3,) and (4,)

== view with an old size
x = torch.rand(4, 3, 5, 5)
h = F.avg_pool2d(x, 2)  # cause
f = h.view(-1, 75)
-> `f` (view) cannot turn (4, 3, 2, 2) into (-1, 75)

== einsum
a = torch.rand(2, 3)
b = torch.rand(4, 5)  # cause
c = torch.einsum("ij,jk->ik", a, b)
-> `c` (einsum) has two sizes for `j`: 3 in `a` and 4 in `b`

== two devices
m = nn.Linear(2, 2).to("meta")
x = torch.randn(3, 2)
w = torch.randn(3, 2, device="meta")  # cause
y = x + w
-> `y` (add) got `x` on cpu and `w` on meta

== numpy on a tracked tensor
m = nn.Linear(2, 2)
out = m(torch.randn(3, 2))  # cause
arr = out.numpy()
-> `arr` (numpy) cannot hand `out` to NumPy while autograd is tracking it

== item of many
l = F.mse_loss(torch.randn(3), torch.randn(3), reduction="none")  # cause
v = l.item()
-> `v` (item) needs one element, but `l` has shape (3,)

== update outside no_grad
w = torch.randn(3, requires_grad=True)  # cause
(w * w).sum().backward()
w -= 0.1 * w.grad
-> `w` (sub_) changes `w` in place, but autograd is tracking it

== loss that is not reduced
crit = nn.MSELoss(reduction="none")  # cause
loss = crit(nn.Linear(2, 1)(torch.randn(3, 2)), torch.ones(3, 1))
loss.backward()
-> `backward` needs a single number, but `loss` has shape (3, 1)

== forward under no_grad
m = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
with torch.no_grad():
    h = m[0](torch.randn(3, 2))
    out = m[1](h)  # cause
loss = out.mean()
loss.backward()
-> `backward` cannot reach the weights: the gradient of `loss` is cut off on the way

== item into a list
m = nn.Linear(2, 1)
parts = []
for _ in range(3):
    parts.append(m(torch.randn(2)).sum().item())  # cause
total = torch.tensor(parts)
total.mean().backward()
-> `backward` has nothing to do: `total.mean()` does not depend on anything that requires a gradient

== round trip through numpy
m = nn.Linear(2, 1)
arr = m(torch.randn(3, 2)).detach().numpy()  # cause
back = torch.from_numpy(arr * 2)
back.mean().backward()
-> `backward` has nothing to do: `back.mean()` does not depend on anything that requires a gradient

== everything frozen
m = nn.Linear(2, 1)
for p in m.parameters():
    p.requires_grad = False  # cause
loss = m(torch.randn(3, 2)).mean()
loss.backward()
-> `backward` has nothing to do: `loss` does not depend on anything that requires a gradient

== step between two backward passes
g = nn.Linear(2, 2); d = nn.Linear(2, 1)
opt = torch.optim.SGD(d.parameters(), lr=0.1)
score = d(g(torch.randn(3, 2)))
score.mean().backward(retain_graph=True)
opt.step()  # cause
(-score).mean().backward()
-> `backward` needs `d.weight` as it was, but it has been changed in place

== backward twice
w = torch.randn(3, requires_grad=True)
loss = (w * w).sum()  # cause
loss.backward()
loss.backward() # again
-> `backward` ran on `loss` before, and that freed its graph

== running total
m = nn.Linear(2, 1)
total = 0
for i in range(3):
    total = total + m(torch.randn(3, 2)).square().mean()  # cause
    total.backward()
-> `backward` goes back through `total`, whose graph an earlier backward pass has freed

== recurrent state
rnn = nn.GRU(2, 5)
state = torch.zeros(1, 1, 5)
for chunk in torch.randn(3, 4, 1, 2):
    steps, state = rnn(chunk, state)  # cause
    steps.square().mean().backward()
-> `backward` goes back through `state`, whose graph an earlier backward pass has freed

== in-place layer
m = nn.Sequential(
    nn.Linear(2, 2),
    nn.Sigmoid(),
    nn.ReLU(inplace=True),  # cause
)
m(torch.randn(3, 2)).sum().backward()
-> `backward` needs `m.1(...)` as it was, but it has been changed in place

== write to a slice
w = torch.randn(3, requires_grad=True)
p = w.softmax(0)
p[0] = 0  # cause
p.sum().backward()
-> `backward` needs `p` as it was, but it has been changed in place

== in-place square
w = torch.randn(3, requires_grad=True)
h = w * 2
h *= h  # cause
h.sum().backward()
-> `backward` needs `h` as it was, but it has been changed in place

== overwritten input
w = torch.randn(3, requires_grad=True)
x = torch.randn(3)
y = (w * x).sum()
x.zero_()  # cause
y.backward()
-> `backward` needs `x` as it was, but it has been changed in place

== short last batch of a loader
from torch.utils.data import *
X = torch.randn(9, 3)
loader = DataLoader(TensorDataset(X), batch_size=4)  # cause
m = nn.BatchNorm1d(3)
for (xb,) in loader:
    m(xb)
-> `m` (batch_norm) cannot train on a batch of one

== attention width
att = nn.MultiheadAttention(8, 2)  # cause
x = torch.randn(5, 3, 6)
att(x, x, x)
-> `att` (multi_head_attention_forward) takes 8 features, but got 6

== index out of range
t = torch.randn(3, 4)
i = torch.arange(5)  # cause
t[:, i]
-> `getitem` got index 4 at `i[4]`, but dimension 1 of `t` has size 4

== op with no rule
a = torch.zeros(3, 3)  # cause
torch.linalg.inv(a)
-> `linalg_inv` failed on float32 (3, 3)

== dtype in graph mode
%immediate_off
x = nbkit.placeholder("x", ("batch", 8), torch.float64)  # cause
m = nn.Linear(8, 2)
y = m(x.relu())
-> `m` (linear) got float64 and float32

== size in graph mode
%immediate_off
x = nbkit.placeholder("x", ("batch", 7))  # cause
m = nn.Linear(8, 2)
y = m(x.relu())
-> `m` (linear) takes 8 features, but got 7

== view after permute
image = torch.ones(2, 3, 4)
turned = image.permute(2, 0, 1)  # cause
(turned + 1).view(-1)
-> `view` cannot turn (4, 2, 3) into (-1,): its elements are not in order in memory

== view after transpose in graph mode
%immediate_off
turned = torch.ones(2, 3).t()  # cause
(turned + 1).view(-1)
-> `view` cannot turn (3, 2) into (-1,): its elements are not in order in memory

== state of a recurrent layer
gru = nn.GRU(3, 4, num_layers=2)
start = torch.zeros(1, 5, 4)  # cause
gru(torch.ones(7, 5, 3), start)
-> `gru` (GRU) needs a state of shape (2, 5, 4), but `start` is (1, 5, 4)

== negative index into a table
table = nn.Embedding(5, 2)
ids = torch.arange(3) - 1  # cause
table(ids[:2])
-> `table` (embedding) got index -1 at `ids[:2][0]`, but the table has only 5 rows

== dimension that does not exist
row = torch.ones(1, 3).squeeze()  # cause
(row * 2).argmax(dim=1)
-> `argmax` asks for dimension 1 of `row * 2`, whose shape is (3,)

== gradient of an unused input
a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
copy = b.detach()  # cause
torch.autograd.grad((a * copy).sum(), [a, b])
-> `autograd.grad` is asked about `b`, which no gradient reaches
"""

NANS = """
== spread of one element
r = torch.randn(9)
last = r[8:]  # cause
z = (last - last.mean()) / last.std()
-> NaN was born in `std`: it is the std of a single element

== overflow in a softmax by hand
logits = torch.tensor([1., 2., 3.]) * 50  # cause
e = logits.exp()
p = e / e.sum()
-> NaN was born in `p` (div): inf / inf

== mean of an empty selection
x = torch.rand(4)
mask = x > 2  # cause
m = x[mask].mean()
-> NaN was born in `m` (mean): it is the mean of no elements

== acos at 1
a = torch.tensor([1., 0.], requires_grad=True)
c = (a * a).sum()  # cause
ang = c.acos()
ang.backward()
-> -inf was born in the gradient of `ang` (acos): acos(1) has no finite slope

== NaN in the data
import numpy as np
t = np.ones((4, 2), dtype="float32"); t[2, 1] = np.nan
x = torch.from_numpy(t)  # cause
m = nn.Linear(2, 1)
opt = torch.optim.SGD(m.parameters(), lr=0.1)
for i in range(4):
    loss = m(x[i:i+1]).square().mean()
    opt.zero_grad(); loss.backward(); opt.step()
-> NaN came in with `x[i:i+1]`, and reached `m` (linear)

== NaN in a literal
x = torch.tensor([1., float("nan")])  # cause
y = (x * 2).sum()
-> NaN came in with the numbers given to `x` (tensor)

== learning rate too high
m = nn.Linear(2, 1)
x = torch.randn(16, 2) * 10
y = torch.randn(16, 1)
opt = torch.optim.SGD(m.parameters(), lr=1.0)  # cause
for i in range(60):
    loss = F.mse_loss(m(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
-> inf was born in `loss` (mse_loss): the result is too large for float32, which ends at 3.4e+38

== large tensors
x = torch.randn(300, 300)
x[5] = 0  # cause
n = x.norm(dim=1, keepdim=True)
u = x / n
s = (u @ u.T).sum()
-> NaN was born in `u` (div): 0 / 0

== large mask written in place
s = torch.randn(4, 200, 200)
keep = torch.ones(200, 200).tril(-1)  # cause
s.masked_fill_(keep == 0, float("-inf"))
w = s.softmax(-1)
o = w.sum()
-> NaN was born in `w` (softmax): every entry of that row is -inf

== large gradient
w = torch.zeros(300, 300, requires_grad=True)
l = (w * 2).sqrt().sum()  # cause
l.backward()
-> inf was born in the gradient of `sqrt`

== masked target class
s = torch.randn(2, 3)
s[:, 0] = -torch.inf  # cause
l = F.cross_entropy(s, torch.tensor([0, 1]))
-> inf was born in `l` (cross_entropy): a target's class has a score of -inf

== spoiled parameter
w = nn.Parameter(torch.empty(3))
with torch.no_grad(): w.fill_(float("nan"))  # cause
y = (w * 2).sum()
-> NaN came in with `w`, and reached `mul`
"""

MISTAKES = """
== softmax layer before the loss
m = nn.Sequential(
    nn.Linear(2, 3),
    nn.Softmax(dim=1),  # cause
)
crit = nn.CrossEntropyLoss()
loss = crit(m(torch.randn(3, 2)), torch.tensor([0,1,2]))
-> Likely mistake in `crit` (cross_entropy): softmax is applied twice

== accuracy over every pair
m = nn.Linear(2, 1)
y = torch.ones(4)  # cause
acc = ((m(torch.randn(4, 2)) > 0) == y).float().mean()
-> Likely mistake in `eq`: (4, 1) against (4,) broadcasts to (4, 4)

== column into mse_loss
m = nn.Linear(2, 1)  # cause
y = torch.ones(4)
loss = nn.MSELoss()(m(torch.randn(4, 2)), y)
-> Likely mistake in `loss` (mse_loss): (4, 1) against (4,) broadcasts to (4, 4)

== updates by hand, never cleared
w = torch.randn(2, requires_grad=True)
for i in range(3):
    w.square().mean().backward()
    with torch.no_grad():
        w -= 0.1 * w.grad  # cause
-> Likely mistake: gradients pile up from step to step, because nothing clears them

== a graph that never clears
%immediate_off
x = nbkit.placeholder("x", ("batch", 2))
m = nn.Linear(2, 1)
opt = torch.optim.SGD(m.parameters(), lr=0.1)
loss = m(x).square().mean()
loss.backward()
opt.step()  # cause
-> Likely mistake: gradients pile up from step to step, because nothing clears them

== cleared before the step
m = nn.Linear(2, 1)
opt = torch.optim.SGD(m.parameters(), lr=0.01)
for i in range(3):
    m(torch.randn(4, 2)).square().mean().backward()
    opt.zero_grad()
    opt.step()  # cause
-> Likely mistake: the gradients are cleared before the optimizer has used them

== layers in a plain list
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(2, 2) for _ in range(2)]  # cause
        self.out = nn.Linear(2, 1)
    def forward(self, x):
        for l in self.layers:
            x = l(x).relu()
        return self.out(x)
m = Net()
opt = torch.optim.SGD(m.parameters(), lr=0.01)
m(torch.randn(4, 2)).square().mean().backward()
opt.step()
-> Likely mistake: the optimizer never updates `m.layers.0.weight` and 3 more

== softmax into nll_loss
chances = torch.ones(2, 3).softmax(1)  # cause
F.nll_loss(chances, torch.tensor([0, 1]))
-> Likely mistake in `nll_loss`: it gets probabilities, but takes log-probabilities

== log_softmax over the batch
logs = torch.ones(2, 3).log_softmax(0)  # cause
F.nll_loss(logs, torch.tensor([0, 1]))
-> Likely mistake in `nll_loss`: its log_softmax runs across the batch, not the classes
"""

CORRECT = """
== outer products and pairwise tables
a, b = torch.randn(5), torch.randn(5, requires_grad=True)
t = (a[:, None] - b).square().mean()
u = (a.unsqueeze(1) * b).sum()
v = (torch.randn(5, 1) * a).sum()
sc = nn.Linear(2, 1)(torch.randn(5, 2))
r = (sc - sc.squeeze(1)).relu().mean()
X = torch.randn(5, 2); sq = X.square().sum(1)
d = (X.square().sum(1, keepdim=True) + sq - 2 * X @ X.T).mean()
k = torch.exp(-(torch.randn(5, 1) - a) ** 2).mean()
eq = (a.view(-1, 1) == b).float().mean()

== accumulation, and three ways to clear
m = nn.Linear(2, 1); opt = torch.optim.SGD(m.parameters(), lr=0.1)
for i in range(8):
    m(torch.randn(3, 2)).mean().backward()
    if i % 2:
        nn.utils.clip_grad_norm_(m.parameters(), 1.); opt.step(); m.zero_grad()
for i in range(3):
    m(torch.randn(3, 2)).mean().backward(); opt.step()
    for p in m.parameters(): p.grad = None
for i in range(3):
    m(torch.randn(3, 2)).mean().backward()
    for p in m.parameters():
        p.data -= 0.1 * p.grad.data
        p.grad.data.zero_()

== two optimizers in turn
g, d = nn.Linear(2, 2), nn.Linear(2, 1)
og, od = torch.optim.Adam(g.parameters()), torch.optim.Adam(d.parameters())
for i in range(3):
    f = g(torch.randn(4, 2))
    od.zero_grad(); d(f.detach()).mean().backward(); od.step()
    og.zero_grad(); (-d(f)).mean().backward(); og.step()

== masks and handled NaNs
s = torch.randn(4, 4, requires_grad=True)
mask = torch.full((4, 4), -torch.inf).triu(1)
lm = torch.ones(4, 4).tril().log()
(s + mask).softmax(-1).square().sum().backward()
best = torch.tensor(float("inf"))
x = torch.tensor([0., 1.])
safe = torch.where(x > 0, x.log(), 0.)
n = (x / x).nan_to_num()
miss = torch.tensor([1., float("nan")]); mm = miss.nanmean()
buf = torch.empty(1000); buf[:] = 1
pick = (x.log() + 1).argmax()
z = x / x; z[z.isnan()] = 0
enc = nn.TransformerEncoderLayer(4, 2, 8)
enc(torch.randn(3, 2, 4), nn.Transformer.generate_square_subsequent_mask(3)).sum().backward()

== softmax where it belongs
m = nn.Linear(2, 3); o = m(torch.randn(4, 2)); y = torch.tensor([0,1,2,0])
a = F.cross_entropy(o, o.detach().softmax(1))
b = F.cross_entropy(o.log_softmax(1), y)
c = F.nll_loss(o.softmax(1).log(), y)
d = F.cross_entropy(o.softmax(1) @ torch.randn(3, 3), y)
e = F.kl_div(o.log_softmax(1), o.softmax(1), reduction="batchmean")

== frozen and loaded layers
body, head = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1)
opt = torch.optim.SGD(head.parameters(), lr=0.1)
head(body(torch.randn(3, 2))).mean().backward(); opt.step(); opt.zero_grad()
pre = nn.Linear(2, 2); pre.load_state_dict(body.state_dict())
head(pre(torch.randn(3, 2))).mean().backward(); opt.step()

== a closure that clears
m = nn.Linear(2, 1); opt = torch.optim.LBFGS(m.parameters()); x = torch.randn(4, 2)
def c():
    opt.zero_grad(); l = m(x).square().mean(); l.backward(); return l
for i in range(3): opt.step(c)

== a failure that the code catches
try: torch.ones(2) @ torch.ones(3)
except RuntimeError: pass
"""


def run(nb, code):
    nb("torch.manual_seed(0)\n%immediate_on --i-know --fresh")
    return nb.run(code)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", cases(FAILURES + NANS + MISTAKES))
def test_the_report_names_the_trouble_and_quotes_its_cause(nb, case):
    code, _, headline = case.partition("\n-> ")
    result = run(nb, code)
    report = nb("%why")
    lines = str(report).splitlines()
    assert result.success == (case not in FAILURES)
    assert lines[0].split(" mode: ")[-1] == headline
    assert "  # cause" in str(report) and len(lines) <= 30
    assert report.node.source.text.strip() in str(report)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("code", cases(CORRECT))
def test_correct_code_raises_no_alarm(nb, code):
    run(nb, code).raise_error()
    report = nb("%why")
    assert report.node is None, report
    assert str(report).startswith("Nothing looks wrong")
