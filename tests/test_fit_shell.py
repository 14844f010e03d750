"""`python -m nbkit fit`, alone and under torchrun."""

import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from torch.testing import assert_close

import nbkit
from nbkit.__main__ import main
from nbkit.parallel.shell import Training

FIT = ["fit", "step.nbkit", "data.cache", "--shuffle", "--checkpoint-every", "7"]


@pytest.fixture
def files(nb, tmp_path, monkeypatch):
    """A step with dropout, batch norm and Adam, and nine batches for it."""
    monkeypatch.chdir(tmp_path)
    nb("model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))")
    nb("opt = torch.optim.Adam(model.parameters(), 0.01)\n%immediate_off")
    nb('x, y = nbkit.placeholder("x", (4, 4)), nbkit.placeholder("y", (4,), torch.long)')
    nb("loss = F.cross_entropy(model(x), y)\nopt.zero_grad(); loss.backward(); opt.step()\n%mode off")
    nbkit.get_graph().save("step.nbkit")
    nbkit.CachedReader([{"x": torch.randn(4), "y": n % 3} for n in range(36)], "data.cache").build_cache()


def state(path):
    program = nbkit.load(path)._program
    return {value.name: value.live.get() for value in program.producer if program.is_state(value)}


def fit(monkeypatch, *options):
    monkeypatch.setattr(sys, "argv", ["nbkit", *FIT, *options])
    main()


def test_alone_it_goes_on_from_a_checkpoint_to_the_same_weights(files, monkeypatch, capsys):
    fit(monkeypatch, "--epochs", "3", "-o", "whole.nbkit")
    step = Training._step

    def interrupted(self, batches, share, number):
        if number == 16:
            raise KeyboardInterrupt
        step(self, batches, share, number)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Interrupted"):
        patch.setattr(Training, "_step", interrupted)
        fit(patch, "--epochs", "3", "-o", "broken.nbkit")
    with pytest.raises(SystemExit, match="from a run with another seed"):
        fit(monkeypatch, "--seed", "1", "-o", "broken.nbkit")
    fit(monkeypatch, "--epochs", "3", "-o", "broken.nbkit")
    assert "Going on from step 14" in capsys.readouterr().out
    assert_close(state("broken.nbkit"), state("whole.nbkit"), rtol=0, atol=0)
    assert not torch.equal(state("whole.nbkit")["model.0.weight"], state("step.nbkit")["model.0.weight"])
    assert sorted(os.listdir()) == ["broken.nbkit", "data.cache", "step.nbkit", "whole.nbkit"]


def test_what_is_wrong_with_the_files_is_said_in_one_line(files, monkeypatch):
    with pytest.raises(SystemExit, match="a folder that exists"):
        fit(monkeypatch, "-o", "nowhere/out.nbkit")
    with open("out.nbkit.checkpoint", "w") as file:
        file.write("half")
    with pytest.raises(SystemExit, match="checkpoint is damaged"):
        fit(monkeypatch, "-o", "out.nbkit")
    with pytest.raises(SystemExit, match=r"`x`.*\(5, 4\)"):
        fit(monkeypatch, "-o", "other.nbkit", "--batch-size", "5")


def agents(output):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [*torchrun, "-m", "nbkit", *FIT, "--epochs", "30", "-o", output]
    return [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(2)]


def finished(running):
    try:
        said = "".join(agent.communicate(timeout=400)[0] for agent in running)
    finally:
        for agent in running:
            agent.terminate()
    assert [agent.returncode for agent in running] == [0, 0]
    return said


def test_two_torchrun_agents_get_past_a_killed_worker_to_the_same_weights(files):
    finished(agents("whole.nbkit"))
    running = agents("broken.nbkit")
    while not os.path.exists("broken.nbkit.checkpoint") and running[1].poll() is None:
        time.sleep(0.01)
    psutil.Process(running[1].pid).children()[0].kill()
    assert "Going on from step" in finished(running)
    assert_close(state("broken.nbkit"), state("whole.nbkit"), rtol=0, atol=0)
