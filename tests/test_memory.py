"""What a recording and a replay keep alive, and that long graphs need no recursion."""

import gc
import weakref

import numpy as np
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


@pytest.fixture
def tight(nb):
    """A notebook whose budget is smaller than one `model()`, each of which is listed in `made`."""
    nbkit.workspace().budget = 100_000
    nb(
        "import weakref\nmade, x = [], torch.ones(1, 200)\n"
        "def model():\n"
        "    net = nn.Sequential(nn.Linear(200, 200), nn.Dropout(), nn.Linear(200, 1))\n"
        "    made.append(weakref.ref(net[0].weight.untyped_storage()))\n"
        "    return net\n"
        "def train(net):\n"
        "    optimizer = torch.optim.Adam(net.train().parameters())\n"
        "    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)\n"
        "    for _ in range(2):\n"
        "        optimizer.zero_grad()\n"
        "        loss = net(x).view(-1).sum()\n"
        "        loss.backward(); optimizer.step(); schedule.step()\n"
        "    print(loss.item(), net.eval()(x).shape)\n"
        "%immediate_on"
    )
    return nb


def alive(nb, made=None):
    gc.collect()
    return [ref() is not None for ref in made or nb["made"]]


def test_dropped_models_are_freed_and_the_rest_still_replays(tight):
    tight("a = x * 2\nfor _ in range(3):\n    net = model(); train(net)\nb = a + 1")
    assert alive(tight) == [False, False, True]
    tight("%mode off")
    tight("del net")
    assert not any(alive(tight))
    graph = nbkit.get_graph()
    assert [node.op for node in graph.nodes] == ["input", "mul", "add"]
    assert graph.run({"x": torch.zeros(1, 200)}, "b").sum() == 200


def test_models_are_freed_while_a_loop_makes_more(tight):
    assert tight("for _ in range(6):\n    train(model())\nsum(ref() is not None for ref in made)") <= 2


def test_models_whose_loop_stops_early_on_their_own_loss_are_freed(tight):
    tight(
        "def trial():\n"
        "    net = model(); optimizer = torch.optim.SGD(net.parameters())\n"
        "    for _ in range(2):\n"
        "        loss = net(x).sum(); loss.backward(); optimizer.step()\n"
        "        if loss.item() > 100: break\n"
        "    return loss.item()\n"
        "losses = [trial() for _ in range(3)]"
    )
    assert not any(alive(tight))


def test_a_model_that_graph_mode_made_real_is_freed(tight):
    tight("%immediate_off\nlayer = nn.Linear(200, 200)\nprint(layer(x).sum().item())")
    weight = weakref.ref(tight["layer"].weight.untyped_storage())
    tight("del layer")
    assert alive(tight, [weight]) == [False]
    assert tight("(x * 2).sum().item()") == 400


def test_a_reset_frees_a_model_even_if_it_failed(tight):
    made = tight["made"]
    tight("net = model(); train(net)\ntry: net(x[:, :3])\nexcept RuntimeError: pass")
    tight("%reset -f")
    assert alive(tight, made) == [False]


def test_the_report_on_a_failure_does_not_hold_its_model(tight):
    tight("net = model()\ntry: net(x[:, :3])\nexcept RuntimeError as error: report = error.nbkit_report")
    tight("layer = weakref.ref(net[0])\ndel net")
    assert alive(tight, [tight["layer"]]) == [False] and "linear" in str(tight["report"])


@pytest.mark.parametrize(
    "keeps",
    [
        "with torch.no_grad(): out = net.eval()(x)",
        "with torch.no_grad(): out = x * net.eval()(x).item()",
        "box = {'deep': [net.eval()]}; out = box['deep'][0](x)",
    ],
)
def test_state_that_a_live_variable_depends_on_stays(tight, keeps):
    tight(f"train(model())\nnet = model()\n{keeps}\ndel net")
    assert alive(tight) == [False, True]
    torch.testing.assert_close(nbkit.get_graph("out").run(fetch="out"), tight["out"])


def test_a_model_that_a_graph_has_stays_for_that_graph(tight):
    tight(
        "net = model().eval()\nout = net(x)\ngraph = nbkit.get_graph('out')\n%mode off\n"
        "want = out.tolist()\ndel net, out"
    )
    assert tight["graph"].run(fetch="out").tolist() == tight["want"]
    tight("import gc; del graph; gc.collect()")
    assert alive(tight) == [False]


def test_a_small_dropped_model_stays_within_the_budget(nb):
    nb("%immediate_on\nnn.Linear(3, 3)(torch.ones(3)).sum().backward()")
    assert "backward" in [node.op for node in nbkit.get_graph().nodes]


def test_a_seed_gives_the_same_weights_when_an_earlier_model_is_gone(tight):
    tight("torch.manual_seed(3)\ntrain(model())\nnet = model()\nout = net(x)")
    want = tight["net"][0].weight.detach().clone()
    assert alive(tight) == [False, True]
    nbkit.get_graph().startup.run()
    assert torch.equal(tight["net"][0].weight, want)


def test_arrays_count_against_the_budget():
    nbkit.workspace().budget = 100_000
    x, array = torch.ones(10_000), np.arange(5000)
    with nbkit.mode("immediate"):
        total = 0
        for _ in range(20):
            y = x[array]
            total = total + y
    nodes = nbkit.get_graph().nodes
    assert sum(isinstance(item, np.ndarray) for node in nodes for item in node.args) <= 5
    with pytest.raises(nbkit.Refusal, match="budget"):
        nbkit.get_graph().run(fetch="total")
    assert torch.equal(nbkit.get_graph("y").run(fetch="y"), y)


def test_a_tensor_made_from_a_long_list_outlives_the_list():
    nbkit.workspace().budget = 10_000
    with nbkit.mode("immediate"):
        data = torch.tensor([[0.5, n] for n in range(1000)])
        total = data.sum()
    graph = nbkit.get_graph("total")
    assert not any(isinstance(item, list) for node in graph.nodes for item in node.args)
    assert graph.run(fetch="total") == total


def test_a_hook_keeps_no_tensor_alive_and_its_arrays_count_against_the_budget():
    nbkit.workspace().budget = 200_000
    w, masks, arrays = torch.ones(20_000, requires_grad=True), [], []

    def step():
        h = w * 2
        mask, array = h.detach() + 1, np.ones(20_000, "f")
        masks.append(weakref.ref(mask))
        arrays.append(weakref.ref(array))
        h.register_hook(lambda gradient: gradient * mask * array[0].item())
        h.sum().backward()

    with nbkit.mode("immediate"):
        for _ in range(20):
            step()
    assert not any(alive(None, masks)) and sum(alive(None, arrays)) <= 8


def test_a_read_that_is_too_large_to_keep_refuses_only_where_it_is_used():
    nbkit.workspace().budget = 10_000
    x = torch.ones(10_000)
    with nbkit.mode("immediate"):
        first = x + 1
        second = x * float(first.numpy()[0])
    assert torch.equal(nbkit.get_graph("first").run(fetch="first"), first)
    with pytest.raises(nbkit.Refusal, match="budget"):
        nbkit.get_graph("second").run(fetch="second")
    assert second[0] == 2


def test_beside_large_results_what_is_kept_is_plain_bytes_and_can_still_be_read():
    large, w, small = torch.ones(1000, 1000), torch.ones((), requires_grad=True), []
    with nbkit.mode("immediate"):
        for x in torch.utils.data.DataLoader(torch.arange(40.0)):
            scale = x * w
            total = (large * scale).mean()
            total.backward()
            small.append(weakref.ref(x))
    graph = nbkit.get_graph()
    assert sum(alive(None, small)) < 12
    products = [node.result for node in graph.nodes if node.name == "scale"]
    assert [graph._trace.tensor(value).item() for value in products] == list(range(40))
    assert graph._trace.gradient(products[1]).item() == pytest.approx(1, rel=1e-3)
    w.grad = None
    graph.run()
    assert w.grad.item() == pytest.approx(sum(range(40)), rel=1e-3)
