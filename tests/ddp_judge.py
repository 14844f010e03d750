"""Torch's own DistributedDataParallel, as the judge of `fit(workers=2)`: `python ddp_judge.py RANK FOLDER`."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def data():
    """Seven batches for two workers, and the last one is short."""
    stream = torch.Generator().manual_seed(1)
    x, y = torch.randn(39, 4, generator=stream), torch.randint(3, (39,), generator=stream)
    return list(zip(x.split(6), y.split(6)))


def step(model, optimizer, schedule, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()
    schedule.step()


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model, optimizer, schedule = build()
    step(model, optimizer, schedule, *data()[0])
    wrapped = nn.parallel.DistributedDataParallel(model)
    for batch in data()[rank:6:2]:
        step(wrapped, optimizer, schedule, *batch)
    with wrapped.join(divide_by_initial_world_size=False):
        for batch in data()[6 + rank :]:
            step(wrapped, optimizer, schedule, *batch)
    if rank == 0:
        torch.save((model.state_dict(), optimizer.state_dict(), schedule.state_dict()), f"{folder}/want.pt")
    dist.destroy_process_group()
