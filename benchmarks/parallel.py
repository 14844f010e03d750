"""Two workers against hand-written DistributedDataParallel, and against one worker. Needs two idle cores."""

import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import nbkit

WIDTH, BATCH, BATCHES = 512, 512, 40
JOB_SECONDS = 30


def build():
    torch.manual_seed(0)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(WIDTH, 10))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def hand_written(rank, folder, epochs):
    """One rank of plain DDP, on the same cache. Rank 0 prints the seconds that a step took."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model, optimizer = build()
    model = nn.parallel.DistributedDataParallel(model)
    batches = list(nbkit.CachedReader(None, f"{folder}/cache", BATCH))[rank::2]
    dist.barrier()
    start = time.perf_counter()
    for batch in batches * epochs:
        optimizer.zero_grad()
        F.cross_entropy(model(batch["x"]), batch["y"]).backward()
        optimizer.step()
    print((time.perf_counter() - start) / len(batches) / epochs)
    dist.destroy_process_group()


def timed(step, reader, epochs, workers):
    start = time.perf_counter()
    step.fit(reader, epochs, workers=workers)
    return time.perf_counter() - start


def main(folder):
    samples = [{"x": torch.randn(WIDTH), "y": n % 10} for n in range(BATCH * BATCHES)]
    reader = nbkit.CachedReader(samples, f"{folder}/cache", BATCH)
    model, optimizer = build()
    with nbkit.mode("graph"):
        x, y = nbkit.placeholder("x", (BATCH, WIDTH)), nbkit.placeholder("y", (BATCH,), torch.long)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    step = nbkit.get_graph()
    timed(step, reader, 1, 1)
    epochs = max(2, round(JOB_SECONDS / timed(step, reader, 1, 1)))
    one, two, short = (
        timed(step, reader, epochs, 1),
        timed(step, reader, epochs, 2),
        timed(step, reader, 1, 2),
    )
    # The difference between a long run and a short one leaves out starting the workers.
    ours = (two - short) / (epochs - 1) / (BATCHES / 2)
    commands = [[sys.executable, __file__, str(rank), folder, str(epochs)] for rank in (0, 1)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    theirs = max(float(rank.communicate()[0].split()[-1]) for rank in ranks)
    print(f"A step of two workers: {ours * 1e3:.1f} ms, {ours / theirs:.2f} times hand-written DDP")
    print(f"One worker {one:.1f} s, two {two:.1f} s: {one / two:.2f} times as fast")
    print(f"Starting and ending two workers: {short - ours * BATCHES / 2:.1f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if len(sys.argv) > 1:
        hand_written(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as name:
            main(name)
