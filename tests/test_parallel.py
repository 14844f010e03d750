"""`fit(workers=n)` in real processes, judged by DistributedDataParallel or by one process with all the batches."""

import copy
import signal
import subprocess
import sys
import tempfile

import ddp_judge
import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nbkit
from nbkit.parallel.averaging import averaged
from nbkit.parallel.collectives import Workers

LINEAR = "model = nn.Linear(4, 3)\nopt = torch.optim.SGD(model.parameters(), lr=0.1)\n"
PLACEHOLDERS = 'x, y = nbkit.placeholder("x", (2, 4)), nbkit.placeholder("y", (2,), torch.long)\n'
UPDATE = "opt.zero_grad(); loss.backward(); opt.step()"


@pytest.fixture(autouse=True)
def _nothing_is_left_behind(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    before = (
        set(psutil.Process().children()),
        signal.getsignal(signal.SIGINT),
        signal.getsignal(signal.SIGTERM),
    )
    yield
    assert not set(psutil.Process().children()) - before[0]
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before[1:]
    assert not list(temporary.glob("nbkit*"))


def deferred_step(nb, loss="F.cross_entropy(model(x), y)", setup=LINEAR):
    nb(setup)
    nb(f"%immediate_off\n{PLACEHOLDERS}loss = {loss}\n{UPDATE}\n%mode off")
    return nbkit.get_graph()


def pairs(count):
    return [(torch.randn(2, 4), torch.randint(3, (2,))) for _ in range(count)]


def workers():
    return [p for p in psutil.Process().children() if "nbkit.parallel.worker" in p.cmdline()]


def test_weights_equal_ddp_with_clipping_batch_norm_and_an_uneven_last_round(tmp_path):
    judges = [subprocess.Popen([sys.executable, ddp_judge.__file__, str(rank), tmp_path]) for rank in (0, 1)]
    assert [judge.wait(300) for judge in judges] == [0, 0]
    model, optimizer, schedule = ddp_judge.build()
    batches = ddp_judge.data()
    with nbkit.mode("immediate"):
        for x, y in batches[:1]:
            ddp_judge.step(model, optimizer, schedule, x, y)
    nbkit.get_graph(step=-1).fit([{"x": x, "y": y} for x, y in batches], workers=2)
    weights, optimizer_state, schedule_state = torch.load(tmp_path / "want.pt")
    assert_close(model.state_dict(), weights)
    assert_close(optimizer.state_dict()["state"], optimizer_state["state"])
    assert optimizer.param_groups[0]["lr"] == optimizer_state["param_groups"][0]["lr"]
    assert schedule.state_dict() == schedule_state
    assert "4 steps" in str(nbkit.health())


def test_a_shuffled_cache_is_shared_out_and_what_is_fetched_has_a_row_a_step(nb, tmp_path):
    nb(
        LINEAR
        + "%immediate_off\n"
        + PLACEHOLDERS
        + "scores = model(x)\nloss = F.cross_entropy(scores, y)\n"
        + UPDATE
    )
    nb("%mode off")
    twin, samples = copy.deepcopy(nb["model"]), [{"x": x[0], "y": y[0]} for x, y in pairs(12)]
    reader = nbkit.CachedReader(samples, tmp_path / "cache", 2, shuffle=True, seed=3)
    losses, scores = nbkit.get_graph().fit(reader, epochs=2, fetch=["loss", "scores"], workers=2)
    optimizer, want = torch.optim.SGD(twin.parameters(), lr=0.1), []
    for batch in [
        b for reader in [nbkit.CachedReader(None, tmp_path / "cache", 4, True, seed=3)] * 2 for b in reader
    ]:
        optimizer.zero_grad()
        (loss := F.cross_entropy(out := twin(batch["x"]), batch["y"])).backward()
        optimizer.step()
        want.append((loss.detach(), out.detach()))
    assert_close((losses, scores), tuple(map(torch.stack, zip(*want))))
    assert_close(nb["model"].state_dict(), twin.state_dict())


def test_each_worker_draws_its_own_numbers_and_a_seed_repeats_them(nb):
    nb(LINEAR + "%immediate_off\n" + PLACEHOLDERS + "noise = torch.randn(1)")
    nb(f"loss = F.cross_entropy(model(x + noise), y)\n{UPDATE}\n%mode off")
    # As arrays, which is how some loaders give them.
    batches, drawn = [(x.numpy(), y.numpy().astype(np.int32)) for x, y in pairs(4)], []
    for _ in range(2):
        torch.manual_seed(5)
        drawn.append(nbkit.get_graph().fit(batches, fetch="noise", workers=2))
    assert_close(*drawn)
    assert len(drawn[0].unique()) == 4


def test_a_carried_value_stays_with_its_worker_even_through_an_idle_round(nb):
    nb("w = torch.ones(1, requires_grad=True)\nh = torch.zeros(1)\n%immediate_on")
    nb(
        "for x in torch.zeros(2, 1):\n    h = h.detach() + x\n    loss = (w * h).sum()\n    loss.backward()\n"
        "    with torch.no_grad():\n        w -= w.grad\n    w.grad = None\n%mode off"
    )
    nbkit.get_graph(step=-1).fit([{"x": torch.tensor([n])} for n in (1.0, 10.0, 100.0)], epochs=2, workers=2)
    assert nb["w"].item() == 1 - (1 + 10) / 2 - 101 - (102 + 20) / 2 - 202


def test_a_failure_comes_back_with_its_line_its_rank_and_the_state_of_the_model(nb):
    step, batches = deferred_step(nb), pairs(4)
    before = copy.deepcopy(nb["model"].state_dict())
    batches[1][1][0] = 7
    with pytest.raises(nbkit.NodeError) as caught:
        step.fit(batches, workers=2)
    text = str(caught.value.report)
    assert "In[3], line 3  loss = F.cross_entropy(model(x), y)" in text
    assert "worker of rank 1 (of 2), in step 0" in text and "as they were before `fit`" in text
    assert caught.value.node.op == "cross_entropy" and str(nbkit.why()) == text
    assert_close(nb["model"].state_dict(), before)


def test_a_guard_that_a_worker_went_past_is_quoted_in_the_notebook(nb):
    nb(LINEAR + "x, y = torch.ones(2, 4), torch.tensor([0, 1])")
    nb(f"%immediate_on\nloss = F.cross_entropy(model(x) / x.max().item(), y)\n{UPDATE}\n%mode off")
    batches = [{"x": x, "y": y} for x, y in pairs(2)]
    with pytest.warns(UserWarning, match=r"went past these lines.*\n.*x.max\(\).item\(\)") as caught:
        nbkit.get_graph().fit(batches, workers=2, assume=True)
    assert len(caught) == 1


def test_why_explains_a_nan_that_one_worker_made(nb):
    step, batches = deferred_step(nb, "F.cross_entropy(model(x.sqrt()), y)"), pairs(6)
    batches = [(x.abs() * (-1 if number == 3 else 1), y) for number, (x, y) in enumerate(batches)]
    assert step.fit(batches, fetch="loss", workers=2).isnan().tolist() == [False, True, True]
    report = nbkit.why()
    assert report.node.op == "sqrt" and "rank 1 (of 2), in step 1" in str(report)


def counting_step(nb):
    """Each step takes exactly 1 from each weight."""
    setup = (
        "model = nn.Linear(4, 3)\nnn.init.zeros_(model.bias)\nopt = torch.optim.SGD(model.parameters(), lr=1)"
    )
    return deferred_step(nb, "model.bias.sum() + 0 * model(x).sum()", setup)


def endless(after, action):
    """Batches for ever. The workers hold only so many, so by then they have trained on some."""
    batch = pairs(1)[0]
    for number in range(sys.maxsize):
        if number == after:
            action()
        yield batch


def test_an_interrupt_keeps_the_steps_that_it_names(nb):
    def interrupt():
        listening = [
            c for p in (psutil.Process(), *workers()) for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        signal.raise_signal(signal.SIGINT)

    step = counting_step(nb)
    with pytest.raises(KeyboardInterrupt) as caught:
        step.fit(endless(2000, interrupt), workers=2)
    steps = -int(nb["model"].bias[0].item())
    assert steps > 0 and f"as after {steps} steps" in caught.value.__notes__[0]


def test_a_killed_worker_ends_the_others(nb):
    def kill():
        next(p for p in workers() if p.environ()["RANK"] == "1").kill()

    step = counting_step(nb)
    with pytest.raises(RuntimeError, match="rank 1 was killed by SIGKILL") as caught:
        step.fit(endless(2000, kill), workers=2)
    steps = -int(nb["model"].bias[0].item())
    assert (f"as after {steps} steps" if steps else "as they were before") in caught.value.__notes__[0]


def test_a_graph_that_cannot_be_saved_is_refused_before_a_batch_is_read(nb):
    step = deferred_step(nb, setup=LINEAR + "model.bias.register_hook(lambda g: g * 2)")
    with pytest.raises(nbkit.Refusal, match="gradient hook"):
        step.fit(endless(0, pytest.fail), workers=2)
    with pytest.raises(ValueError, match="`workers` is a whole number"):
        step.fit([], workers=0)


def parallel_ops(step, *inputs, **options):
    program = averaged(nbkit.trace(step, *inputs)._program, Workers(), **options)
    program.lint()
    kept = ("broadcast", "linear", "backward", "autograd.grad", "all_reduce", "step", "sub_")
    return [node.op for node in program.nodes if node.op in kept]


def test_accumulated_gradients_are_averaged_once_in_buckets_and_buffers_are_sent_before_each_call():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        for half in x.chunk(2):
            model(half).sum().backward()
        optimizer.step()

    one_pass = ["broadcast", "broadcast", "linear", "backward"]
    assert parallel_ops(step, torch.randn(4, 4)) == [*one_pass, *one_pass, "all_reduce", "step"]
    assert parallel_ops(step, torch.randn(4, 4), bucket=40).count("all_reduce") == 2


def test_gradients_that_autograd_returns_are_averaged_too(nb):
    nb("w = torch.zeros(2, requires_grad=True)\n%immediate_off\nx = nbkit.placeholder('x', (2,))")
    nb("(g,) = torch.autograd.grad((w * x).sum(), [w])\nwith torch.no_grad():\n    w -= g\n%mode off")
    nbkit.get_graph().fit([torch.ones(2), torch.full((2,), 3.0)], workers=2)
    assert nb["w"].tolist() == [-2, -2]
