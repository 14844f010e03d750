"""Small notebooks written as text, and the cell that each of them follows."""

import pytest

SETUP = """\
import copy, numpy as np
from torch.utils.data import DataLoader, TensorDataset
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
    return torch.optim.Adam(model.parameters(), lr=lr)
def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)
def mlp(i=4, h=16, o=3, act=nn.ReLU):
    return nn.Sequential(nn.Linear(i, h), act(), nn.Linear(h, o))"""


def cases(text):
    blocks = [block.strip().partition("\n") for block in text.split("\n== ")[1:]]
    return [pytest.param(body, id=name) for name, _, body in blocks]


def ask(nb, code):
    nb(SETUP)
    return nb.run(code, cell_id="case").success, nb("%why")
