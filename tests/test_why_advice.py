"""Each report names the line to change, and following its advice leaves nothing to report.

A case is a name, a cell, the report's first line after `->`, words of its advice after `says`, and the
edits that follow that advice, each as `old => new`.
"""

import pytest

SETUP = """\
torch.manual_seed(0)
%immediate_on --i-know --fresh
points = torch.randn(48, 4)
labels = points[:, :3].argmax(dim=1)
def train(model, opt, steps=20, x=points, y=labels, loss_of=F.cross_entropy):
    for step in range(steps):
        opt.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        opt.step()
def adam(model, lr=0.03):
    return torch.optim.Adam(model.parameters(), lr=lr)"""

CASES = """
== an update that rebinds its weight
w = torch.zeros(4, requires_grad=True)
for step in range(20):
    (points @ w - points.sum(1)).square().mean().backward()
    with torch.no_grad():
        w = w - 0.2 * w.grad  # cause
-> `backward` cannot reach `w`: its update replaced it with a tensor that requires no gradient
says `w -= ...`
w = w - 0.2 * w.grad => w -= 0.2 * w.grad; w.grad = None

== an update that only rebinds a loop's variable
net = nn.Linear(4, 3)
for step in range(12):
    net.zero_grad()
    F.cross_entropy(net(points), labels).backward()
    with torch.no_grad():
        for p in net.parameters():
            p = p - 0.5 * p.grad  # cause
-> Likely mistake: the update makes a new tensor, and the weights never change
says `p -= ...`
p = p - => p -=

== Adam in float16
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
net.half()  # cause
train(net, adam(net, 0.001), 4, points.half())
-> NaN was born in the update: Adam divides by zero in float16
says in float32
net.half() => pass
points.half() => points

== inputs that diverge
area = 800 + 2000 * torch.rand(48, 1)  # cause
net = nn.Linear(1, 1)
train(net, torch.optim.SGD(net.parameters(), lr=0.05), 30, area, area / 100, F.mse_loss)
-> inf was born in `loss` (mse_loss): the result is too large for float32, which ends at 3.4e+38
says `(area - area.mean(0)) / area.std(0)`
30, area, => 30, (area - area.mean(0)) / area.std(0),

== pixels that are not scaled
pixels = (points * 50 + 128).clamp(0, 255)  # cause
net = nn.Linear(4, 3)
train(net, adam(net, 0.01), 20, pixels)
-> Likely mistake: the model starts out far too confident
says `(pixels - pixels.mean(0)) / pixels.std(0)`
20, pixels) => 20, (pixels - pixels.mean(0)) / pixels.std(0))

== weights that start too large
net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3))
nn.init.normal_(net[2].weight, std=5)  # cause
train(net, adam(net))
-> Likely mistake: the model starts out far too confident
says scale `net.2.weight` by 0.01
std=5 => std=0.05

== a rate that is too high
net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))
opt = torch.optim.Adam(net.parameters(), lr=5.0)  # cause
train(net, opt, 30)
-> Likely mistake: the steps are too large for the weights
says try 0.01
lr=5.0 => lr=0.01

== a rate that is too high, by hand
rate = 1.1  # cause
w = torch.ones(4, requires_grad=True)
for step in range(12):
    (points @ w - points[:, 0]).square().mean().backward()
    w.data -= rate * w.grad
    w.grad = None
-> Likely mistake: the steps are too large for the weights
says try 0.01
1.1 => 0.01

== a rate that is raised midway
net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.3)
for step in range(60):
    if step == 40:
        opt.param_groups[0]["lr"] = 90.0  # cause
    opt.zero_grad(); F.cross_entropy(net(points), labels).backward(); opt.step()
-> Likely mistake: the training took a turn for the worse at step 42
says Keep the learning rate near 0.3
90.0 => 0.3

== a rate of zero
net = nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.0)  # cause
train(net, opt)
-> Likely mistake: the updates change nothing
says Raise the learning rate
lr=0.0 => lr=0.1

== a rate that is far too low
net = nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), lr=1e-6)  # cause
train(net, opt)
-> Likely mistake: the updates change next to nothing
says try 0.01
1e-6 => 0.01

== no step
net = nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.1)  # cause
for step in range(12):
    opt.zero_grad()
    F.cross_entropy(net(points), labels).backward()
    opt.step
-> Likely mistake: the gradients are computed, but nothing updates the weights
says `.step()`
opt.step => opt.step()

== gradients that pile up under a fused update
net = nn.Linear(4, 3)
weights = list(net.parameters())
for step in range(4):
    F.cross_entropy(net(points), labels).backward()
    with torch.no_grad():
        torch._foreach_add_(weights, [w.grad for w in weights], alpha=-0.1)  # cause
-> Likely mistake: gradients pile up from step to step, because nothing clears them
says `.grad = None`
-0.1) => -0.1); net.weight.grad = net.bias.grad = None

== gradients that pile up under an assignment
w = torch.zeros(4, requires_grad=True)
for step in range(4):
    (points @ w - 1).square().mean().backward()
    with torch.no_grad():
        w[:] = w - 0.1 * w.grad  # cause
-> Likely mistake: gradients pile up from step to step, because nothing clears them
says `.grad = None`
* w.grad => * w.grad; w.grad = None

== a detach in the middle
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
    def forward(self, x):
        h = self.body(x).detach()  # cause
        return self.head(h.relu())
net = Net()
train(net, adam(net))
-> Likely mistake: no gradient reaches `net.body.weight` and 1 more
says not a detached one
.detach() => .clone()

== a loss that is made a leaf again
net = nn.Linear(4, 3)
def loss_of(scores, y):
    return F.cross_entropy(scores, y).detach().requires_grad_()  # cause
train(net, adam(net), loss_of=loss_of)
-> Likely mistake: no gradient reaches any weight, so the optimizer changes nothing
says not a detached one
.detach().requires_grad_() => .clone()

== a loss that goes through a Python number
net = nn.Linear(4, 3)
def loss_of(scores, y):
    number = F.cross_entropy(scores, y).item()  # cause
    return torch.tensor(number, requires_grad=True)
train(net, adam(net), loss_of=loss_of)
-> Likely mistake: no gradient reaches any weight, so the optimizer changes nothing
says Keep tensors throughout
.item() => .clone()
torch.tensor(number, requires_grad=True) => number

== a rounding before the loss
net = nn.Linear(4, 1)
def loss_of(scores, y):
    decided = scores.sigmoid().round()  # cause
    return F.mse_loss(decided, y)
train(net, adam(net), y=(points[:, :1] > 0).float(), loss_of=loss_of)
-> Likely mistake: every gradient is zero
says Train on the smooth value
.round() => .clone()

== the softmax of one number
net = nn.Sequential(
    nn.Linear(4, 1),
    nn.Softmax(dim=1),  # cause
)
train(net, adam(net), y=(points[:, :1] > 0).float(), loss_of=F.mse_loss)
-> Likely mistake: every gradient is zero
says Use `sigmoid`
nn.Softmax(dim=1) => nn.Sigmoid()

== weights that start at zero
w1, w2 = torch.zeros(4, 8, requires_grad=True), torch.zeros(8, 3, requires_grad=True)  # cause
train(lambda x: (x @ w1).tanh() @ w2, torch.optim.SGD([w1, w2], lr=0.5))
-> Likely mistake: every gradient is zero
says small random numbers
torch.zeros(4, 8, requires_grad=True) => (0.1 * torch.randn(4, 8)).requires_grad_()

== gradients that vanish
layers = []
for _ in range(8):
    layers.append(nn.Linear(4, 4))
    layers.append(nn.Sigmoid())  # cause
net = nn.Sequential(*layers, nn.Linear(4, 3))
train(net, torch.optim.SGD(net.parameters(), lr=0.05))
-> Likely mistake: the gradients vanish on their way back
says `nn.init.kaiming_normal_`
nn.Sigmoid()) => nn.ReLU()); nn.init.kaiming_normal_(layers[-2].weight)

== gradients that explode
net = nn.Sequential(*[part for _ in range(14) for part in (nn.Linear(32, 32), nn.Tanh())])
for layer in net[::2]:
    nn.init.normal_(layer.weight, std=1.5)  # cause
train(net, adam(net, 1e-4), 12, torch.randn(16, 32), torch.zeros(16, 32), F.mse_loss)
-> Likely mistake: the gradients explode on their way back
says `nn.init.kaiming_normal_`
normal_(layer.weight, std=1.5) => kaiming_normal_(layer.weight)

== targets that are shuffled apart
net = nn.Linear(4, 3)
opt = adam(net, 0.01)
for step in range(100):
    y = labels[torch.randperm(48)]  # cause
    opt.zero_grad(); F.cross_entropy(net(points), y).backward(); opt.step()
-> Likely mistake: the loss stays at chance
says paired with its own target
[torch.randperm(48)] => .clone()

== a forgotten batch_first
rnn, head = nn.GRU(1, 8), nn.Linear(8, 3)  # cause
train(lambda x: head(rnn(x[..., None])[0][:, -1]), adam(nn.ModuleList([rnn, head])), 3)
-> Likely mistake in `rnn` (gru): the samples of a batch influence one another
says `batch_first=True`
nn.GRU(1, 8) => nn.GRU(1, 8, batch_first=True)

== a forgotten batch_first in an encoder
layer = nn.TransformerEncoderLayer(8, 2, 16)  # cause
embed, encoder, head = nn.Embedding(9, 8), nn.TransformerEncoder(layer, 2), nn.Linear(8, 9)
loader = torch.utils.data.DataLoader(torch.randint(9, (12, 5)), batch_size=6)
for tokens in loader:
    F.cross_entropy(head(encoder(embed(tokens))).flatten(0, 1), tokens.flatten()).backward()
-> the samples of a batch influence one another
says `batch_first=True`
(8, 2, 16) => (8, 2, 16, batch_first=True)

== a view in place of a transpose
rnn, head = nn.LSTM(2, 8), nn.Linear(8, 3)
def model(x):
    by_time = x.view(5, 48, 2)  # cause
    return head(rnn(by_time)[0][-1])
train(model, adam(nn.ModuleList([rnn, head])), 3, torch.randn(48, 5, 2))
-> Likely mistake in `by_time` (view): the samples of a batch influence one another
says `.permute(1, 0, 2)`
view(5, 48, 2) => permute(1, 0, 2)

== two directions joined by a view
rnn, head = nn.GRU(2, 8, batch_first=True, bidirectional=True), nn.Linear(16, 3)
def model(x):
    both = rnn(x)[1].view(48, 16)  # cause
    return head(both)
train(model, adam(nn.ModuleList([rnn, head])), 3, torch.randn(48, 5, 2))
-> Likely mistake in `both` (view): the samples of a batch influence one another
says `.transpose`
.view(48, 16) => .transpose(0, 1).reshape(48, 16)

== a softmax across the batch
net = nn.Sequential(
    nn.Linear(4, 3),
    nn.LogSoftmax(dim=0),  # cause
)
train(net, adam(net), 3, loss_of=F.nll_loss)
-> Likely mistake in `loss` (nll_loss): its log_softmax runs across the batch, not the classes
says `dim=1`
dim=0 => dim=1

== heads split by a view
words, project = torch.randn(3, 6, 8), nn.Linear(8, 8)
heads = project(words).view(3, 2, 6, 4)  # cause
mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
out = project(mixed.transpose(1, 2).reshape(3, 6, 8))
-> Likely mistake in `heads` (view): positions can see their future, in spite of the mask
says `.transpose`
view(3, 2, 6, 4) => view(3, 6, 2, 4).transpose(1, 2)

== a mask of floats
words = torch.randn(3, 2, 5, 8)
past = torch.ones(5, 5).tril()  # cause
out = F.scaled_dot_product_attention(words, words, words, attn_mask=past)
-> Likely mistake in `out` (scaled_dot_product_attention): the mask does not hide what it should
says `past == 1`
attn_mask=past => attn_mask=past == 1

== a mask that is the wrong way round
words = torch.randn(3, 2, 5, 8)
future = torch.ones(5, 5).triu(1).bool()  # cause
out = F.scaled_dot_product_attention(words, words, words, attn_mask=future)
-> Likely mistake in `out` (scaled_dot_product_attention): the mask does not hide what it should
says `~`
attn_mask=future => attn_mask=~future

== scores that are filled with zero
words, hidden = torch.randn(3, 5, 2), torch.ones(5, 5).triu(1).bool()
scores = (words @ words.mT).masked_fill(hidden, 0)  # cause
out = scores.softmax(-1) @ words
-> Likely mistake in `scores` (masked_fill): the mask does not hide what it should
says float("-inf")
hidden, 0) => hidden, float("-inf"))

== a masked copy that is thrown away
words, padding = torch.randn(3, 5, 2), torch.arange(5) >= torch.tensor([2, 5, 3])[:, None, None]
scores = words @ words.mT
scores.masked_fill(padding, -1e9)  # cause
out = scores.softmax(-1) @ words
-> Likely mistake in `masked_fill`: the mask does not hide what it should
says Assign it
scores.masked_fill => scores = scores.masked_fill

== dropout in evaluation
net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
train(net, adam(net))
accuracy = (net(points).argmax(1) == labels).float().mean()  # cause
-> Likely mistake: `net` is evaluated in training mode
says `net.eval()`
accuracy = => net.eval(); accuracy =

== F.dropout without the flag
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.2))  # cause
net = Net(4, 3).eval()
scores = net(points)
-> Likely mistake in `dropout`: dropout stays on after `eval()`
says `training=self.training`
0.2) => 0.2, training=self.training)

== a dropout layer made in forward
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(nn.Dropout()(x))  # cause
net = Net(4, 3)
scores = net.eval()(points)
-> Likely mistake in `net.Dropout` (dropout): dropout stays on after `eval()`
says `self.dropout = ...`
nn.Dropout()(x) => self.dropout(x)
net = Net(4, 3) => net = Net(4, 3); net.dropout = nn.Dropout()

== a layer made in forward
class Net(nn.Linear):
    def forward(self, x):
        return nn.Linear(8, 3)(super().forward(x))  # cause
net = Net(4, 8)
train(net, adam(net))
-> Likely mistake: the optimizer never updates a layer that is made anew on every pass
says as an attribute of the model
nn.Linear(8, 3)(super => self.head(super
net = Net(4, 8) => net = Net(4, 8); net.head = nn.Linear(8, 3)

== layers in a plain list
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.hidden = [nn.Linear(4, 4), nn.Linear(4, 4)]  # cause
    def forward(self, x):
        return super().forward(self.hidden[1](self.hidden[0](x)))
net = Net()
train(net, adam(net))
-> Likely mistake: the optimizer never updates `net.hidden.0.weight` and 3 more
says `nn.ModuleList(...)`
[nn.Linear(4, 4), nn.Linear(4, 4)] => nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

== an LSTM's tuple
rnn, head = nn.LSTM(4, 8), nn.Linear(8, 3)
states = rnn(points)  # cause
scores = head(states)
-> `head` (Linear) takes one tensor, but got a tuple
says `output, _ = ...`
states = => states, _ =

== classes in the last dimension
head = nn.Linear(4, 3)  # cause
loss = F.cross_entropy(head(points.view(6, 8, 4)), labels.view(6, 8))
-> `loss` (cross_entropy) got predictions of shape (6, 8, 3) and targets of shape (6, 8)
says `.movedim(-1, 1)`, and leave the targets
4)), => 4)).movedim(-1, 1),

== samples of different lengths
sentences = [torch.ones(length) for length in (5, 3)]
loader = torch.utils.data.DataLoader(sentences, batch_size=2)  # cause
for batch in loader: pass
-> RuntimeError at In[3], line 3: stack expects each tensor to be equal size, but got [5] at entry 0 and [3] at entry 1
says `collate_fn=lambda batch: nn.utils.rnn.pad_sequence(batch, batch_first=True)`
batch_size=2 => batch_size=2, collate_fn=lambda batch: nn.utils.rnn.pad_sequence(batch, batch_first=True)

== a NaN that a distribution rejects
spread = points.sqrt()  # cause
noise = torch.distributions.Normal(0.0, spread)
-> ValueError at In[3], line 2
says Make it positive first
points.sqrt() => F.softplus(points).sqrt()
"""

INNOCENT = """
== time first
rnn, head = nn.LSTM(2, 8), nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3))
train(lambda x: head(rnn(x)[0][-1]), adam(nn.ModuleList([rnn, head])), 3, torch.randn(6, 48, 2))

== one sequence, tagged at each step
rnn, head = nn.LSTM(4, 8), nn.Linear(8, 3)
train(lambda x: head(rnn(x.view(48, 1, 4))[0].view(48, 8)), adam(nn.ModuleList([rnn, head])), 3)

== a contrastive loss
net = nn.Linear(4, 8)
train(lambda x: net(x.view(48, 4)) @ net(x + 0.1).T, adam(net), 3, y=torch.arange(48))

== attention among the nodes of a graph
net, edges = nn.Linear(4, 3), (torch.rand(48, 48) > 0.5).float()
train(lambda x: (x @ x.T + edges).softmax(-1) @ net(x), adam(net), 3)

== batch norm by hand
net = nn.Linear(4, 3)
train(lambda x: (net(x) - net(x).mean(0)).view(48, 3), adam(net), 3)

== causal attention by hand, and a mask that is renormalised
words, project, past = torch.randn(3, 6, 8), nn.Linear(8, 8), torch.ones(6, 6).tril()
heads = project(words).view(3, 6, 2, 4).transpose(1, 2)
weights = (heads @ heads.mT).softmax(-1) * past
other = (weights / weights.sum(-1, keepdim=True)) @ heads
mixed = (heads @ heads.mT).masked_fill(past == 0, -1e9).softmax(-1) @ heads
out = project(mixed.transpose(1, 2).reshape(3, 6, 8))

== a search for the learning rate
net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
opt = torch.optim.SGD(net.parameters(), lr=1e-3)
for step in range(40):
    opt.zero_grad(); F.cross_entropy(net(points), labels).backward(); opt.step()
    opt.param_groups[0]["lr"] *= 1.35

== warm restarts
net = nn.Linear(4, 3)
opt = adam(net, 0.1)
schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, 15)
for step in range(33):
    opt.zero_grad(); F.cross_entropy(net(points), labels).backward(); opt.step(); schedule.step()

== an adapter that starts at zero
base, down, up = nn.Linear(4, 3).requires_grad_(False), nn.Linear(4, 2), nn.Linear(2, 3)
nn.init.zeros_(up.weight)
train(lambda x: base(x) + up(down(x)), adam(nn.ModuleList([base, down, up])))

== a hinge that is satisfied
net = nn.Linear(4, 1)
side = points[:, :1].sign()
train(net, adam(net, 0.5), 30, points + 3 * side, side, lambda s, y: (1 - s * y).relu().mean())

== a trunk under no_grad, and a layer that is not used
net = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 3), nn.Linear(8, 3)])
train(lambda x: net[1](torch.no_grad()(net[0])(x)), adam(net))

== accumulation over many passes
net = nn.Linear(4, 3)
opt = adam(net)
for step in range(24):
    (F.cross_entropy(net(points), labels) / 12).backward()
    if step % 12 == 11:
        opt.step(); opt.zero_grad()

== an attack on a trained model
net = nn.Linear(4, 3)
train(net, adam(net))
for step in range(12):
    x = points.clone().requires_grad_()
    net.zero_grad(); F.cross_entropy(net(x), labels).backward()
    nudged = x + 0.1 * x.grad.sign()

== dropout that is sampled on purpose
net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
train(net, adam(net))
with torch.no_grad():
    loss = F.cross_entropy(torch.stack([net(points) for _ in range(4)]).mean(0), labels)

== dropout that is asked for
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.2, training=True))
scores = Net(4, 3).eval()(points)

== a scaler that skips steps, with clipping
net, scaler = nn.Linear(4, 3), torch.amp.GradScaler("cpu", init_scale=2.0**22)
opt = adam(net)
for step in range(30):
    opt.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(net(points), labels)
    scaler.scale(loss).backward()
    scaler.unscale_(opt); nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    scaler.step(opt); scaler.update()

== a mistake that is marked
net = nn.Linear(4, 3)
train(lambda x: net(x).softmax(1), adam(net))  # nbkit: ok
"""


def cases(text):
    blocks = [block.strip().partition("\n") for block in text.split("\n== ")[1:]]
    return [pytest.param(body, id=name) for name, _, body in blocks]


def ask(nb, code):
    nb(SETUP)
    return nb.run(code, cell_id="case").success, nb("%why")


@pytest.mark.filterwarnings("ignore", "error:nbkit")
@pytest.mark.parametrize("case", cases(CASES))
def test_following_the_advice_leaves_nothing_to_report(nb, case):
    code, _, rest = case.partition("\n-> ")
    headline, advice, *edits = rest.splitlines()
    _, report = ask(nb, code)
    lines = str(report).splitlines()
    assert lines[0].endswith(headline)
    assert "  # cause" in str(report) and len(lines) <= 30
    assert advice.removeprefix("says ") in " ".join(lines)
    for edit in edits:
        code = code.replace(*edit.split(" => "))
    succeeded, report = ask(nb, code)
    assert succeeded and report.node is None, report


@pytest.mark.filterwarnings("ignore", "error:nbkit")
@pytest.mark.parametrize("code", cases(INNOCENT))
def test_code_that_only_looks_like_a_mistake_is_left_alone(nb, code):
    succeeded, report = ask(nb, code)
    assert succeeded and report.node is None, report
