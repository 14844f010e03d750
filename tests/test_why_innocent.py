"""Code that only looks like a mistake. A false alarm costs more than a miss."""

import pytest
from why_cases import ask, cases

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

== an attack on the input of a fixed model
net, nudge = mlp(), torch.zeros(48, 4, requires_grad=True)
train(net, adam(net))
for step in range(20):
    F.cross_entropy(net(points + nudge), labels).backward()
    nudge.data = (nudge + 0.05 * nudge.grad.sign()).clamp(-1, 1); nudge.grad.zero_()

== going up a likelihood
w = torch.zeros(4, 3, requires_grad=True)
for step in range(12):
    (points @ w).log_softmax(1)[torch.arange(48), labels].mean().backward()
    w.data += 0.5 * w.grad; w.grad = None

== forgetting on purpose
net = mlp()
train(net, adam(net))
for step in range(12):
    net.zero_grad(); F.cross_entropy(net(points[:8]), labels[:8]).backward()
    for p in net.parameters(): p.data += 0.1 * p.grad

== a loss at its very minimum
w = torch.zeros(1, requires_grad=True)
for step in range(20):
    F.mse_loss(w.expand(2), torch.tensor([1.0, 3.0])).backward()
    w.data -= 0.5 * w.grad; w.grad = None

== one number fitted to all the samples
scores = torch.zeros(3, requires_grad=True)
train(lambda x: scores.expand(48, 3), torch.optim.Adam([scores], lr=0.1), 100)

== a long warm-up
net = mlp()
opt = adam(net, 1e-3)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: step / 4000)
for step in range(100):
    opt.zero_grad(); F.cross_entropy(net(points), labels).backward(); opt.step(); schedule.step()

== a second task
net = mlp()
opt = adam(net)
for step in range(70):
    opt.zero_grad(); F.cross_entropy(net(points), (labels + (step > 60)) % 3).backward(); opt.step()

== a slow start on large numbers
celsius, line = torch.linspace(-10, 40, 24)[:, None], nn.Linear(1, 1)
train(line, adam(line, 0.001), 30, celsius, 1.8 * celsius + 32, F.mse_loss)

== a critic that steps five times as often
maker, critic = mlp(2, 8, 4), mlp(4, 8, 1)
first, second = adam(maker, 0.01), adam(critic, 0.01)
for step in range(20):
    first.zero_grad(); second.zero_grad()
    (critic(maker(torch.randn(48, 2))).mean() - critic(points).mean()).backward(); second.step()
    if step % 5 == 4:
        first.zero_grad(); (-critic(maker(torch.randn(48, 2))).mean()).backward(); first.step()

== Q-learning
net, old = mlp(), mlp()
opt = adam(net, 0.01)
for step in range(30):
    goal = 1 + step * old(points[1:]).amax(1).detach()
    opt.zero_grad(); F.mse_loss(net(points[:-1])[:, 0], goal).backward(); opt.step()

== a contrastive loss that runs both ways
left, right, rows = nn.Linear(4, 8), nn.Linear(4, 8), torch.arange(48)
table = left(points) @ right(points).T
(F.nll_loss(table.log_softmax(1), rows) + F.nll_loss(table.log_softmax(0), rows)).backward()

== a ranking of the samples
F.kl_div(nn.Linear(4, 1)(points).log_softmax(0), points[:, :1].softmax(0), reduction="sum").backward()

== a loss added up over as many samples as steps
rnn, head, words = nn.GRU(2, 4), nn.Linear(4, 3), torch.randn(6, 6, 2)
scores = head(rnn(words.transpose(0, 1))[0]).transpose(0, 1)
sum(F.cross_entropy(scores[i], labels[:6]) for i in range(6)).backward()

== a language model with time first
words, embed, rnn, head = torch.randint(7, (7, 4)), nn.Embedding(7, 4), nn.LSTM(4, 8), nn.Linear(8, 7)
F.cross_entropy(head(rnn(embed(words[:-1]))[0]).view(-1, 7), words[1:].flatten()).backward()

== patches, and channels that are shuffled
images, conv, head = torch.randn(4, 6, 4, 4), nn.Conv2d(6, 6, 1), nn.Linear(24, 3)
shuffled = conv(images).view(4, 2, 3, 4, 4).transpose(1, 2).reshape(4, 6, 2, 2, 2, 2)
F.cross_entropy(head(shuffled.permute(0, 2, 4, 1, 3, 5).reshape(4, 4, 24)).mean(1), labels[:4]).backward()

== attention in both directions, and padding on the left
words, past = torch.randn(3, 6, 8), torch.ones(6, 6).tril().bool()
forward = (words @ words.mT).masked_fill(~past, -1e9).softmax(-1) @ words
backward = (words @ words.mT).masked_fill(~past.T, -1e9).softmax(-1) @ words
ids = torch.tensor([[0, 0, 0, 3, 4, 5], [0, 0, 1, 2, 3, 4], [0, 0, 0, 0, 5, 5]])
nn.MultiheadAttention(8, 2, batch_first=True)(words, words, words, key_padding_mask=ids == 0)

== one order, given in two ways
net, order = mlp(), torch.randperm(48)
train(net, adam(net), 3, points[order], labels[order.tolist()])

== one order, drawn twice
net = mlp()
torch.manual_seed(1); x = points[torch.randperm(48)]
torch.manual_seed(1); y = labels[torch.randperm(48)]
train(net, adam(net), 3, x, y)

== mixing in other samples
net = mlp()
train(net, adam(net), 3, 0.9 * points + 0.1 * points[torch.randperm(48)])

== stopping before the last backward pass
net = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 3))
opt = adam(net)
for step in range(5):
    scores = net(points)
    right = (scores.argmax(1) == labels).sum()
    if step == 4: break
    opt.zero_grad(); F.cross_entropy(scores, labels).backward(); opt.step()

== votes and spreads from dropout
net = nn.Sequential(nn.Dropout(), nn.Linear(4, 3))
train(net, adam(net), 3)
with torch.no_grad():
    votes = torch.stack([net(points[32:]) for _ in range(4)]).mean(0)
    right = (votes.argmax(1) == labels[32:]).sum()
    spread = net(points[:1].repeat(20, 1)).std(0)

== batch norm that is frozen midway
net = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
for epoch in range(3):
    if epoch == 1: net.eval()
    train(net, adam(net), 2)

== gradients that are clipped for each sample
net = nn.Linear(4, 3, bias=False)
opt = sgd(net)
for step in range(4):
    total = torch.zeros(3, 4)
    for i in range(4):
        opt.zero_grad(); F.cross_entropy(net(points[i]), labels[i]).backward()
        total += net.weight.grad.clamp(-1, 1)
    net.weight.grad = total; opt.step()

== momentum that takes the gradient first
w, speed = torch.zeros(4, 3, requires_grad=True), torch.zeros(4, 3)
for step in range(5):
    F.cross_entropy(points @ w, labels).backward()
    speed.mul_(0.9).add_(w.grad); w.grad.zero_(); w.data -= 0.1 * speed

== a differential equation
net, waves, time = mlp(4, 8, 1, nn.Tanh), torch.randn(1, 4), torch.rand(16, 1, requires_grad=True)
opt = adam(net)
for step in range(10):
    (slope,) = torch.autograd.grad(net((time @ waves).sin()).sum(), time, create_graph=True)
    opt.zero_grad(); (slope - 1).square().mean().backward(); opt.step()

== a second head that the loss ignores
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x), self.other(x)
net = Net(4, 3); net.other = nn.Linear(4, 1)
train(lambda x: net(x)[0], adam(net), 3)

== an average of weights inside the model
net = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
opt = adam(net)
for step in range(4):
    opt.zero_grad(); F.mse_loss(net[0](points), net[1](points).detach()).backward(); opt.step()
    for old, new in zip(net[1].parameters(), net[0].parameters()): old.data.lerp_(new.data, 0.1)

== weights that are frozen and thawed on every pass
net = nn.Linear(4, 3)
opt = adam(net)
for step in range(12):
    net.requires_grad_(False).requires_grad_(True)
    opt.zero_grad(); F.cross_entropy(net(points), labels).backward(); opt.step()

== a schedule that is only plotted
opt = sgd(mlp())
schedule = torch.optim.lr_scheduler.StepLR(opt, 3)
for step in range(12): opt.step(); schedule.step()
"""


@pytest.mark.filterwarnings("ignore", "error:nbkit")
@pytest.mark.parametrize("code", cases(INNOCENT))
def test_code_that_only_looks_like_a_mistake_is_left_alone(nb, code):
    succeeded, report = ask(nb, code)
    assert succeeded and report.node is None, report
