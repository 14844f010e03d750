"""Each report names the line to change, and following its advice leaves nothing to report.

A case is a name, a cell, the report's first line after `->`, words of its advice after `says`, and the
edits that follow that advice, each as `old => new`.
"""

import pytest
from why_cases import ask, cases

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
for step in range(3):
    y = labels[torch.randperm(48)]  # cause
    opt.zero_grad(); F.cross_entropy(net(points), y).backward(); opt.step()
-> Likely mistake: the inputs and the targets are shuffled apart
says paired with its own target
[torch.randperm(48)] => .clone()

== two loaders that each shuffle
net, inputs = nn.Linear(4, 3), DataLoader(points, 48, shuffle=True)
targets = DataLoader(labels, 48, shuffle=True)  # cause
opt = adam(net, 0.01)
for epoch in range(100):
    for x, y in zip(inputs, targets):
        opt.zero_grad(); F.cross_entropy(net(x), y).backward(); opt.step()
-> Likely mistake: the loss stays at chance
says paired with its own target
zip(inputs, targets) => DataLoader(TensorDataset(points, labels), 48, shuffle=True)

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

== an optimizer of an earlier model
net = mlp()
opt = adam(net)  # cause
net = mlp(h=8)
train(net, opt, 3)
-> Likely mistake: the optimizer never updates `net.0.weight` and 3 more
says holds the weights of another model
net, opt, 3 => net, adam(net), 3

== a plain tensor in a model
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x @ self.mix)
net = Net(4, 3)
net.mix = torch.eye(4, requires_grad=True)  # cause
train(net, adam(net), 3)
-> Likely mistake: the optimizer never updates a plain tensor of `net`
says `nn.Parameter(...)`
torch.eye(4, requires_grad=True) => nn.Parameter(torch.eye(4))

== a parameter that is converted
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.mix = nn.Parameter(torch.eye(4).double()).float()  # cause
    def forward(self, x):
        return super().forward(x @ self.mix)
net = Net()
train(net, adam(net), 3)
-> Likely mistake: the optimizer never updates a parameter that was converted after it was made
says wrap it last
.double()).float() => .double().float())

== a layer whose result is dropped
class Net(nn.Linear):
    def forward(self, x):
        hidden = self.first(x).relu()  # cause
        return super().forward(x)
net = Net(4, 3); net.first = nn.Linear(4, 4)
train(net, adam(net), 3)
-> Likely mistake: no gradient reaches `net.first.weight` and 1 more
says Pass that result on
forward(x) => forward(hidden)

== a threshold between two layers
net = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 3)])
train(lambda x: net[1]((net[0](x) > 0).float()), adam(net), 3)  # cause
-> Likely mistake: no gradient reaches `net.0.weight` and 1 more
says such as `sigmoid`
(net[0](x) > 0).float() => net[0](x).sigmoid()

== a weight that an update by hand leaves out
w1 = torch.randn(4, 8, requires_grad=True)  # cause
w2 = torch.zeros(8, 3, requires_grad=True)
for step in range(12):
    F.cross_entropy((points @ w1).tanh() @ w2, labels).backward()
    for w in [w2]:
        w.data -= 0.1 * w.grad; w.grad = None
-> Likely mistake: nothing updates `w1`
says Update it with the others
[w2] => [w1, w2]

== a model that is made in the loop
for step in range(12):
    net = nn.Linear(4, 3); opt = sgd(net)  # cause
    opt.zero_grad(); F.cross_entropy(net(points), labels).backward(); opt.step()
-> Likely mistake: the model is made anew on every pass, so it forgets what it has learned
says before the loop
net = nn.Linear(4, 3); opt = sgd(net) => pass
for step => net = nn.Linear(4, 3); opt = sgd(net)\\nfor step

== no backward pass
net = mlp(); opt = adam(net)
for step in range(5):
    loss = F.cross_entropy(net(points), labels)  # cause
    opt.zero_grad(); loss.backward; opt.step()
-> Likely mistake: the optimizer steps, but no backward pass gives it gradients
says `loss.backward()`
loss.backward; => loss.backward();

== a step outside the loop
net = mlp(); opt = adam(net)
for step in range(12):
    opt.zero_grad(); F.cross_entropy(net(points), labels).backward()
opt.step()  # cause
-> Likely mistake: most gradients are thrown away unused
says Indent it
opt.step() =>     opt.step()

== an accumulation that is cleared on every pass
net = mlp(); opt = adam(net)
for step in range(12):
    opt.zero_grad()  # cause
    F.cross_entropy(net(points), labels).backward()
    if step % 4 == 3: opt.step()
-> Likely mistake: most gradients are thrown away unused
says only after that update
opt.zero_grad() => pass
opt.step() => opt.step(); opt.zero_grad()

== parameters that are used up
net = mlp()
weights = net.parameters()  # cause
for step in range(12):
    net.zero_grad(); F.cross_entropy(net(points), labels).backward()
    for w in weights:
        w.data -= 0.1 * w.grad
-> Likely mistake: most gradients are thrown away unused
says keep a `list`
net.parameters() => list(net.parameters())

== a second optimizer that never steps
body, head = nn.Linear(4, 8), nn.Linear(8, 3)
first, second = adam(body), adam(head)
for step in range(20):
    first.zero_grad(); second.zero_grad()  # cause
    F.cross_entropy(head(body(points)), labels).backward(); second.step()
-> Likely mistake: only one of the optimizers steps
says on each of them
second.step() => first.step(); second.step()

== a gradient that is None in an update by hand
w = torch.ones(4, requires_grad=True)
for step in range(3):
    (points @ w).square().mean().backward()
    with torch.no_grad():
        w = w - 0.1 * w.grad  # cause
    w.grad.zero_()
-> AttributeError at In[3], line 6: 'NoneType' object has no attribute 'zero_'
says `w -= ...`
w = w - => w -=

== an update with the wrong sign
w = torch.zeros(4, requires_grad=True)
for step in range(12):
    ((points @ w - points[:, 0]) ** 2).mean().backward()
    w.data += 0.1 * w.grad  # cause
    w.grad = None
-> Likely mistake: the update goes uphill
says Subtract the gradient
+= => -=

== a log-likelihood with no minus sign
net = mlp()
train(net, adam(net), loss_of=lambda s, y: s.softmax(1)[torch.arange(48), y].log().mean())  # cause
-> Likely mistake: the loss lacks its minus sign
says Put a minus sign
y: s => y: -s

== a scheduler that steps after each batch
net = mlp(); opt = sgd(net, 0.05)
schedule = torch.optim.lr_scheduler.StepLR(opt, 2, gamma=0.1)
for step in range(40):
    opt.zero_grad(); F.cross_entropy(net(points), labels).backward(); opt.step()
    schedule.step()  # cause
-> Likely mistake: the updates change next to nothing
says once in an epoch
schedule.step() => if step % 20 == 19: schedule.step()

== a warm-up that never steps
net = mlp(); opt = adam(net)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: min(step / 5, 1))  # cause
for step in range(12):
    opt.zero_grad(); F.cross_entropy(net(points), labels).backward(); opt.step()
-> Likely mistake: the updates change nothing
says after each update
opt.step() => opt.step(); schedule.step()

== clipping to nothing
net = mlp(); opt = sgd(net)
for step in range(12):
    opt.zero_grad(); F.cross_entropy(net(points), labels).backward()
    nn.utils.clip_grad_norm_(net.parameters(), 1e-7)  # cause
    opt.step()
-> Likely mistake: the updates change next to nothing
says a norm of 1
1e-7 => 1

== updates that bfloat16 rounds away
net = mlp().bfloat16()  # cause
train(net, sgd(net, 2e-4), x=points.bfloat16())
-> nothing
says in float32
.bfloat16() => .float()

== a momentum above 1
net = mlp(o=1, act=nn.Tanh)
opt = torch.optim.SGD(net.parameters(), lr=0.01, momentum=1.2)  # cause
train(net, opt, 60, y=points[:, :1], loss_of=F.mse_loss)
-> Likely mistake: the steps are too large for the weights
says `momentum=0.9`
1.2 => 0.9

== too much weight decay
net = mlp()
opt = torch.optim.SGD(net.parameters(), lr=0.1, weight_decay=5.0)  # cause
train(net, opt, 30)
-> Likely mistake: the loss stays at chance
says `weight_decay=1e-4`
5.0 => 1e-4

== an input that whole-number division wipes out
raw = torch.randint(255, (48, 4))
x = (raw // 255).float()  # cause
net = mlp()
train(net, adam(net), x=x, y=raw[:, :3].argmax(1))
-> Likely mistake: the loss stays at chance
says `floordiv` throws away
// => /

== pixels into a tanh
pixels = 1000 + 300 * points  # cause
net = mlp(act=nn.Tanh)
train(net, sgd(net), x=pixels)
-> Likely mistake: `net.0` is saturated from the start
says `(pixels - pixels.mean(0)) / pixels.std(0)`
x=pixels => x=(pixels - pixels.mean(0)) / pixels.std(0)

== weights that all start equal
net = mlp(act=nn.Tanh)
for p in net.parameters(): nn.init.constant_(p, 0.1)  # cause
train(net, sgd(net))
-> Likely mistake: the 16 units of `net.0` are all the same
says small random numbers
constant_(p, 0.1) => normal_(p, std=0.1)

== scores that are scaled up
net = mlp()
train(lambda x: net(x) * 100, adam(net, 0.001))  # cause
-> Likely mistake: the model starts out far too confident
says as the last layer made them
* 100, => * 1,

== a dropout that drops everything
net = mlp(act=lambda: nn.Dropout(1.0))  # cause
train(net, adam(net))
-> Likely mistake: the gradient of `net.0` is zero
says `p=0.1`
1.0 => 0.1

== a cross entropy of one class
net = nn.Linear(4, 1)  # cause
train(net, adam(net), 3, y=(points[:, :1] > 0).float(), loss_of=F.cross_entropy)
-> with only one class, the loss is always 0
says `binary_cross_entropy_with_logits`
F.cross_entropy => F.binary_cross_entropy_with_logits

== a sigmoid that cannot reach its targets
net = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())  # cause
train(net, adam(net), 3, y=50 + points[:, :1], loss_of=F.mse_loss)
-> the sigmoid before it can never reach the targets
says Remove it
nn.Sigmoid() => nn.Identity()

== a view that puts channels first
images, net = torch.randn(8, 4, 4, 3), nn.Sequential(nn.Conv2d(3, 3, 4), nn.Flatten())
moved = images.view(8, 3, 4, 4)  # cause
train(net, adam(net), 3, moved, labels[:8])
-> Likely mistake in `moved` (view): it scrambles the numbers
says `.permute(0, 3, 1, 2)`
view(8, 3, 4, 4) => permute(0, 3, 1, 2)

== a forgotten batch_first in a language model
words, embed, head = torch.randint(7, (8, 6)), nn.Embedding(7, 4), nn.Linear(8, 7)
rnn = nn.LSTM(4, 8)  # cause
F.cross_entropy(head(rnn(embed(words[:, :-1]))[0]).flatten(0, 1), words[:, 1:].flatten()).backward()
-> the samples of a batch influence one another
says `batch_first=True`
LSTM(4, 8) => LSTM(4, 8, batch_first=True)

== a mask that is off by one
words, attend = torch.randn(3, 6, 8), nn.MultiheadAttention(8, 2, batch_first=True)
future = torch.ones(6, 6).triu(2).bool()  # cause
attend(words, words, words, attn_mask=future)
-> the mask does not hide what it should
says Lower the `diagonal`
triu(2) => triu(1)

== a padding mask that is the wrong way round
ids, words = torch.tensor([[3, 4, 5, 0, 0], [1, 2, 0, 0, 0]]), torch.randn(2, 5, 8)
real = ids != 0  # cause
nn.MultiheadAttention(8, 2, batch_first=True)(words, words, words, key_padding_mask=real)
-> the mask does not hide what it should
says shows only the padding
mask=real => mask=~real

== a padding mask on the rows
words, padding = torch.randn(3, 5, 4), torch.arange(5) >= torch.tensor([2, 5, 3])[:, None]
scores = (words @ words.mT).masked_fill(padding[..., None], -1e9)  # cause
out = scores.softmax(-1) @ words
-> the mask does not hide what it should
says `.mT`
padding[..., None] => padding[..., None].mT

== scores that are set to zero
words, future = torch.randn(3, 5, 4), torch.ones(5, 5).triu(1).bool()
scores = words @ words.mT
scores[:, future] = 0  # cause
out = scores.softmax(-1) @ words
-> the mask does not hide what it should
says float("-inf")
scores[:, future] = 0 => scores = scores.masked_fill(future, float("-inf"))

== a decoder's mask of floats
words, model = torch.randn(3, 5, 8), nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
future = torch.ones(5, 5).triu(1)  # cause
model(words, words, tgt_mask=future)
-> the mask does not hide what it should
says `future == 1`
mask=future => mask=future == 1

== training that goes on after eval
net = nn.Sequential(nn.Dropout(), nn.Linear(4, 3))
for epoch in range(2):
    train(net, adam(net), 2)
    net.eval()  # cause
    loss = F.cross_entropy(net(points), labels)
-> Likely mistake: `net` goes on training in evaluation mode
says `net.train()`
    train(net =>     net.train(); train(net

== dropout in a plain function
net = nn.Linear(4, 3)
with torch.no_grad():
    scores = net(F.dropout(points, 0.5))  # cause
    loss = F.cross_entropy(scores, labels)
-> dropout stays on in an evaluation
says `training=False`
0.5) => 0.5, training=False)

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
        code = code.replace(*edit.replace("\\n", "\n").split(" => "))
    succeeded, report = ask(nb, code)
    assert succeeded and report.node is None, report
