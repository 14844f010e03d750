"""A trial is undone whole, wherever an interrupt falls."""

import copy
import random

import pytest
import torch
from test_harmless import interrupt_at
from torch import nn
from torch.testing import assert_close

import nbkit


@pytest.mark.parametrize("autocast", [False, True])
def test_an_interrupted_trial_leaves_nothing_changed(autocast):
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1))
    optimizer = torch.optim.Adam(net.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    total = torch.zeros(())

    def step(x):
        net.train()
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = net(x).float().square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        with torch.no_grad():
            total.add_(loss)
        net.eval()

    def everything():
        state = optimizer.state_dict()
        tensors = [net.state_dict(), state["state"], total, [p.grad for p in net.parameters()]]
        plain = [state["param_groups"], scheduler.state_dict(), [m.training for m in net.modules()]]
        plain += [
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            [p.requires_grad for p in net.parameters()],
        ]
        return copy.deepcopy(([*tensors, torch.get_rng_state()], plain))

    graph = nbkit.trace(step, torch.randn(4, 3))
    tensors, plain = everything()
    graph.run(trial=True)
    with interrupt_at(None) as lines:
        graph.run(trial=True)
    for count in random.Random(0).sample(range(1, len(lines)), 150):
        with interrupt_at(count):
            graph.run(trial=True)
        now = everything()
        assert_close(now[0], tensors, rtol=0, atol=0, msg=f"after an interrupt at line {count}")
        assert now[1] == plain
    assert nbkit.trace(torch.sin, torch.ones(1)).nodes[-1].op == "sin"
