"""A user's own distributed code replays right or refuses. Two ranks talk through gloo and a file store."""

import contextlib
import copy
import datetime
import os
import subprocess
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import nbkit

CASES = {}


def on_both_ranks(case):
    CASES[case.__name__] = case


def batch(seed):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(10 * seed + dist.get_rank()))


def trainer(**options):
    torch.manual_seed(dist.get_rank())
    ddp = DistributedDataParallel(
        nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), **options
    )
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        with ddp.no_sync():
            ddp(x * 2).square().mean().backward()
        loss = ddp(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return ddp, step


@on_both_ranks
def ddp_averages_gradients_and_shares_buffers():
    for mode in ("immediate", "graph"):
        (want, eager), (got, step) = trainer(), trainer()
        graph = nbkit.trace(step, batch(0), mode=mode)
        if mode == "immediate":
            eager(batch(0))
        for seed in (1, 2, 3):
            assert_close(graph(batch(seed)), eager(batch(seed)))
        assert_close(got.state_dict(), want.state_dict())


@on_both_ranks
def ddp_built_while_recording_starts_from_rank_zero_again():
    with nbkit.workspace("built"), nbkit.mode("immediate"):
        ddp, step = trainer()
        first = copy.deepcopy(ddp.module[0].weight)
        step(batch(0))
        graph = nbkit.get_graph()
    graph.startup.run()
    assert_close(ddp.module[0].weight, first)


@on_both_ranks
def ddp_with_an_option_that_cannot_be_repeated_refuses():
    graph = nbkit.trace(trainer(find_unused_parameters=True)[1], batch(0))
    with pytest.raises(nbkit.Refusal, match="find_unused_parameters"):
        graph(batch(1))


def reduced(x):
    y = x * 2
    dist.all_reduce(y)
    return y + 1


def reduced_later(x):
    y = x * 2
    work = dist.all_reduce(y, async_op=True)
    z = x + 1
    work.wait()
    return y + z


def gathered(x):
    parts = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(parts, x)
    dist.barrier()
    return torch.cat(parts)


def gathered_at_one(x):
    parts = [torch.zeros_like(x) for _ in range(2)]
    dist.gather(x, parts if dist.get_rank() == 0 else None, dst=0)
    return torch.cat(parts)


def sent(x):
    y = x * 2
    dist.send(x * 3, 1) if dist.get_rank() == 0 else dist.recv(y, 0)
    return y + 1


@on_both_ranks
def collectives_replay_whole_and_pruned():
    for function in (reduced, reduced_later, gathered, gathered_at_one, sent):
        for mode in ("immediate",) if function is reduced_later else ("immediate", "graph"):
            x = batch(0)
            with nbkit.workspace(f"{function.__name__} {mode}"):
                with nbkit.mode(mode):
                    x = nbkit.feed("x", x)
                    out = function(x)
                graphs = nbkit.get_graph(), nbkit.get_graph("out"), nbkit.get_graph("out").simplify()
                for graph in graphs:
                    assert_close(graph.run({"x": batch(1)}, "out"), function(batch(1)))


@on_both_ranks
def calls_that_cannot_be_repeated_refuse():
    def by_group(x):
        dist.group.WORLD.allreduce([y := x * 2]).wait()
        return y

    def unwaited(x):
        (dist.isend(x, 1) if dist.get_rank() == 0 else dist.irecv(x, 0)).wait()
        return x + 1

    for function, reason in ((by_group, "process group"), (unwaited, "when to wait")):
        graph = nbkit.trace(function, batch(0))
        with pytest.raises(nbkit.Refusal, match=reason):
            graph(batch(1))


@on_both_ranks
def a_trial_on_one_rank_runs_no_collective():
    w = torch.ones(3, requires_grad=True)
    w.register_post_accumulate_grad_hook(lambda w: dist.all_reduce(w.grad))
    functions = (reduced, trainer()[1], lambda x: (x * w).sum().backward())
    for graph in [nbkit.trace(function, batch(0)) for function in functions]:
        if dist.get_rank() == 0:
            with pytest.raises(nbkit.Refusal, match="A trial cannot run"):
                graph.run(trial=True)


@on_both_ranks
def a_nan_on_one_rank_is_hunted_without_a_collective():
    w = torch.ones(3, requires_grad=True)
    w.register_post_accumulate_grad_hook(lambda w: dist.all_reduce(w.grad))
    functions = (lambda x: reduced(x) * x.log(), trainer()[1], lambda x: (x.log() + w).sum().backward())
    for function in functions:
        graph = nbkit.trace(function, batch(0).abs())
        graph(batch(1).abs() * (1 if dist.get_rank() else torch.nan))
        with contextlib.redirect_stdout(None):
            if dist.get_rank() == 0:
                str(nbkit.why())


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    store = tmp_path_factory.mktemp("gloo") / "store"
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "env": os.environ | loopback,
    }
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), store], **options) for rank in (0, 1)]
    try:
        return [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(outputs, name):
    for output in outputs:
        assert f"passed {name}" in output, output


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank, timeout = int(sys.argv[1]), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", timeout, world_size=2, rank=rank)
    for number, (name, case) in enumerate(CASES.items()):
        try:
            case()
            # A collective that ran on one rank alone would be paired with this one.
            dist.all_reduce(total := torch.tensor([number]))
            assert total == 2 * number
        except Exception:
            traceback.print_exc()
            break
        print("passed", name, flush=True)
    dist.destroy_process_group()
