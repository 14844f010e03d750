"""What a recording and a replay keep alive, and that long graphs need no recursion."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import nbkit


def test_a_recording_keeps_no_large_activation_and_no_autograd_graph():
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()

    saved = []

    def pack(tensor):
        saved.append(weakref.ref(box := Saved(tensor)))
        return box

    w = torch.ones(2, requires_grad=True)
    with nbkit.mode("immediate"), torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box.tensor):
        large = torch.ones(1000, 1000) * 2
        small = (large[0, :2] * w).exp()
        storage = torch.multiprocessing.reductions.StorageWeakRef(large.untyped_storage())
        del large, small
        assert storage.expired()
        assert saved and not any(ref() for ref in saved)


def test_the_budget_bounds_what_is_kept_and_a_graph_that_lost_an_input_refuses():
    nbkit.workspace().budget = 100_000
    batches = []
    with nbkit.mode("immediate"):
        for x in torch.utils.data.DataLoader(torch.ones(200, 1000)):
            batches.append(weakref.ref(x))
            y = x * 2
    gc.collect()
    assert sum(ref() is not None for ref in batches) <= 25
    with pytest.raises(nbkit.Refusal, match="budget"):
        nbkit.get_graph().run()
    assert nbkit.get_graph("y").run(fetch="y").sum() == 2000


def test_a_replay_frees_each_value_after_its_last_use():
    class Counting(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.made, self.peak = [], 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.made += [weakref.ref(result)] if isinstance(result, torch.Tensor) else []
            self.peak = max(self.peak, sum(ref() is not None for ref in self.made))
            return result

    model, x = nn.Sequential(*(nn.Tanh() for _ in range(30))), torch.ones(3)
    graph = nbkit.trace(model, x)
    peaks = []
    for function in (graph, model):
        with Counting() as counting:
            function(x)
        peaks.append(counting.peak)
    assert peaks[0] <= peaks[1] == 2


def test_a_loop_keeps_the_values_of_its_first_and_last_passes():
    x = torch.zeros(1)
    with nbkit.mode("immediate"):
        for _ in range(2000):
            x = x + 1
    graph = nbkit.get_graph()
    kept = [graph._trace.tensor(node.result) is not None for node in graph.nodes[1:]]
    assert kept[0] and all(kept[-100:]) and sum(kept) < 1000


def test_a_chain_of_20000_nodes_is_pruned_and_replayed():
    x = torch.zeros(1)
    with nbkit.mode("immediate"):
        y = x
        for _ in range(20_000):
            y = y + 1
    assert nbkit.get_graph("y").run({"x": x + 5}, "y").item() == 20_005


@pytest.mark.parametrize("size", [4, 400])
def test_later_passes_of_a_loop_note_views_and_nans_as_the_first_does(size):
    x = torch.ones(size, size)
    with nbkit.mode("immediate"):
        for offset in (0.0, 0.5, 2.0):
            y = x * 2
            y.t().view(-1, size).mul_(0.5)
            root = (y - offset).sqrt()
    blamed = nbkit.why().node
    assert (blamed.op, blamed.repeat) == ("sqrt", 2)
    assert nbkit.get_graph("root").run({"x": x * 6}, "root")[0, 0] == 2
