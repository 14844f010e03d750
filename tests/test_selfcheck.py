"""On an untested torch, a patch that is no longer reached makes replays refuse."""

import pytest
import torch
from torch.testing import assert_close

import nbkit
from nbkit import compat
from nbkit.record import selfcheck
from nbkit.record.patches import functions


@pytest.fixture(autouse=True)
def untested_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    selfcheck.missed_patches.cache_clear()
    yield
    selfcheck.missed_patches.cache_clear()


def test_a_torch_that_reaches_every_patch_replays_and_is_left_as_it_was(mode):
    stream = torch.get_rng_state()
    with torch.no_grad():
        graph = nbkit.trace(torch.tanh, torch.zeros(2), mode=mode)
    assert selfcheck.missed_patches() == ()
    assert [node.op for node in graph.nodes][1:] == ["tanh"]
    assert_close(graph(torch.ones(2)), torch.ones(2).tanh())
    assert torch.equal(stream, torch.get_rng_state())


def test_a_patch_that_is_bypassed_makes_whole_and_pruned_replays_refuse(nb, mode, monkeypatch):
    monkeypatch.setattr(functions, "install", lambda patches: None)
    nb(f"%mode {mode}")
    nb("y = torch.ones(2) * 2")
    nb("%mode off")
    assert_close(nb["y"], torch.full((2,), 2.0)) if mode == "immediate" else None
    for graph in (nbkit.get_graph(), nbkit.get_graph("y")):
        with pytest.raises(
            nbkit.Refusal, match=r"on torch 2\.99\.0 nbkit cannot see a custom autograd Function"
        ):
            graph.run()


def test_a_private_name_that_is_gone_does_not_stop_recording(monkeypatch):
    monkeypatch.setattr(compat, "TRUNCATED_NORMAL", "_renamed_since")
    graph = nbkit.trace(torch.tanh, torch.zeros(2))
    with pytest.raises(nbkit.Refusal, match="cannot see `trunc_normal_`"):
        graph(torch.ones(2))
