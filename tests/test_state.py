"""Startup and main graphs, pruning, evaluation, trials, and tensors that outlive graph mode."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nbkit


def build():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))


def ops(graph):
    return [node.op for node in graph.nodes if node.op not in ("input", "parameter", "buffer", "leaf")]


def train(model, opt, x):
    opt.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    opt.step()
    return loss


def test_startup_holds_seeding_creation_and_the_first_writes(mode):
    def setup():
        torch.manual_seed(5)
        noise = torch.randn(3)
        model = nn.Linear(3, 3)
        nn.init.trunc_normal_(model.weight)
        model.bias.data.mul_(2)
        w = (torch.randn(3) * 0.1).requires_grad_()
        return noise, model.double(), w

    _, eager, eager_w = setup()
    x = torch.ones(3, dtype=torch.float64)
    with nbkit.mode(mode):
        _, model, w = setup()
        y = model(x) * w
    graph = nbkit.get_graph()
    assert ops(graph) == ["randn", "linear", "mul"]
    assert ops(graph.startup)[0] == "manual_seed"
    for both in (graph, graph.startup):
        assert {"model.weight", "model.bias", "w"} <= {node.name for node in both.nodes}
    assert_close(graph.run({"x": x * 2}, "y"), eager(x * 2) * eager_w)
    weight = model.weight
    with torch.no_grad():
        weight.zero_()
    graph.startup.run()
    assert model.weight is weight
    assert_close((model.state_dict(), w), (eager.state_dict(), eager_w), rtol=0, atol=0)


def test_state_from_before_the_recording_has_no_startup(mode):
    model, x = build(), torch.randn(5, 4)
    before = copy.deepcopy(model.state_dict())
    with nbkit.mode(mode):
        model(x)
    startup = nbkit.get_graph().startup
    assert ops(startup) == []
    assert "model.0.weight" in [node.name for node in startup.nodes]
    startup.run()
    assert_close(model[0].weight, before["0.weight"])


def test_weights_made_from_an_array_start_again_from_that_array(mode):
    x = torch.ones(2)
    with nbkit.mode(mode):
        w = nn.Parameter(torch.from_numpy(torch.tensor([1.0, 2.0]).numpy().copy()))
        opt = torch.optim.Adagrad([w], lr=0.5)
        (w * x).sum().backward()
        opt.step()
    graph = nbkit.get_graph()
    for _ in range(2):
        graph.run()
        graph.startup.run()
        assert_close(w.detach(), torch.tensor([1.0, 2.0]))
        assert w.grad is None
    graph.run()
    assert_close(w.detach(), torch.tensor([0.5, 1.5]))


def test_a_deep_copy_made_while_recording_is_state_of_its_own(mode):
    x = torch.randn(5, 4)
    with nbkit.mode(mode):
        model = build()
        twin = copy.deepcopy(model)
        y = twin(x)
    graph = nbkit.get_graph()
    graph.startup.run()
    graph.run()
    graph.run()
    assert (model[1].num_batches_tracked.item(), twin[1].num_batches_tracked.item()) == (0, 2)
    assert type(twin[0].weight) is nn.Parameter
    assert_close(twin[0].weight, model[0].weight)


def test_a_pruned_graph_is_one_forward_pass_on_the_weights_of_now():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    opt = torch.optim.SGD(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(torch.randn(3000, 4), batch_size=3, shuffle=True)
    with nbkit.mode("immediate"):
        for x in loader:
            loss = train(model, opt, x.view(x.size(0), -1))
            if loss.item() < 0:
                break
    graph = nbkit.get_graph("loss")
    assert ops(graph) == ["size", "view", "linear", "relu", "linear", "square", "mean"]
    fresh = torch.randn(3, 4)
    assert_close(graph.run({"x": fresh}, "loss"), model(fresh).square().mean())


def test_pruning_keeps_the_guards_and_draws_that_decide_the_result(mode):
    x, gate = torch.ones(3), torch.tensor(1.0)
    with nbkit.mode(mode):
        torch.rand(2)
        y = x + torch.rand(3) if gate > 0 else x
        other = x.cos()
    graph = nbkit.get_graph("y")
    assert ops(graph) == ["gt", "bool", "rand", "add"]
    torch.manual_seed(1)
    got = graph.run(fetch="y")
    torch.manual_seed(1)
    torch.rand(2)
    assert_close(got, x + torch.rand(3))
    with pytest.raises(nbkit.Refusal, match="if gate > 0"):
        graph.run({"gate": -gate})


def test_a_graph_pruned_to_a_gradient_has_its_backward_pass(mode):
    w, x = torch.ones(3, requires_grad=True), torch.ones(3)
    with nbkit.mode(mode):
        for _ in range(5):
            w.grad = None
            (w * x).sum().backward()
    graph = nbkit.get_graph("w.grad")
    assert ops(graph) == ["set_grad", "mul", "sum", "backward", "grad"]
    assert_close(graph.run({"x": x * 3}, "w.grad"), x * 3)


def test_feeding_an_intermediate_value_skips_its_producers():
    with nbkit.mode("graph"):
        x = nbkit.placeholder("x", (2,))
        h = x.view(x.size(0)).exp()
        h += 1
        y = h * 2
    graph = nbkit.get_graph()
    assert_close(graph.run({"h": [1, 2]}, "y"), torch.tensor([2.0, 4.0]))
    assert list(graph.run({"h": [1, 2]})) == ["h", "y"]


def test_feeding_a_parameter_replaces_it_for_that_run(mode):
    model, x = nn.Linear(2, 1, bias=False), torch.ones(2)
    with nbkit.mode(mode):
        y = model(x)
    graph = nbkit.get_graph()
    assert graph.run({"model.weight": [[2, 3]]}, "y").item() == 5
    assert_close(graph.run(fetch="y"), model(x))


def test_a_trained_copy_of_a_fed_value_refuses_rather_than_ignoring_the_feed(mode):
    x = torch.ones(2)
    with nbkit.mode(mode):
        z = x.clone().requires_grad_()
        opt = torch.optim.SGD([z], 0.1)
        (z * x).sum().backward()
        opt.step()
    with pytest.raises(nbkit.Refusal, match="`z` was made from `x`"):
        nbkit.get_graph().run({"x": x * 2})


def test_for_eval_equals_the_model_in_evaluation(mode):
    model, x = build(), torch.randn(5, 4)
    opt = torch.optim.Adam(model.parameters())
    with nbkit.mode(mode):
        loss = train(model, opt, x)
    step = nbkit.get_graph()
    step.run()
    before = copy.deepcopy(model.state_dict())
    got = step.for_eval().run({"x": x[:1]}, "loss")
    assert_close(model.state_dict(), before)
    assert_close(got, model.eval()(x[:1]).square().mean())
    with pytest.raises(nbkit.Refusal, match=r"`model\S*` is in evaluation mode, but was in training mode"):
        step.run()


def test_for_eval_drops_an_update_by_hand(mode):
    w, x = torch.ones(2, requires_grad=True), torch.ones(2)
    with nbkit.mode(mode):
        loss = (w * x).sum()
        loss.backward()
        with torch.no_grad():
            w -= w.grad
        w.grad.zero_()
    assert ops(nbkit.get_graph().for_eval()) == ["mul", "sum"]


class Noisy(nn.Module):
    def forward(self, x):
        x = F.dropout(x, 0.5, self.training)
        if self.training:
            x = x + torch.randn_like(x)
        return x


def test_for_eval_refuses_code_that_branched_on_training(mode):
    with pytest.raises(nbkit.Refusal, match=r"if self.training:"):
        nbkit.trace(Noisy(), torch.ones(2), mode=mode).for_eval()


def test_a_trial_repeats_the_recorded_draws():
    x = torch.ones(50)
    with nbkit.mode("immediate"):
        y = F.dropout(x) + torch.randn(50)
    graph = nbkit.get_graph()
    assert_close(graph.run(fetch="y", trial=True), y)
    assert not torch.equal(graph.run(fetch="y"), y)


def test_a_trial_does_not_spoil_a_backward_pass_that_is_still_to_come(mode):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(5, 4)
    opt = torch.optim.Adam(model.parameters())
    with nbkit.mode(mode):
        train(model, opt, x)
    state = copy.deepcopy(opt.state_dict()["state"])
    pending = model(x).sum()
    nbkit.get_graph().run(trial=True)
    pending.backward()
    assert_close(opt.state_dict()["state"], state)


def test_a_refusal_says_whether_an_update_was_applied():
    model, x = nn.Linear(4, 1), torch.randn(5, 4)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    with nbkit.mode("immediate"):
        y = train(model, opt, x) / model.bias.item()
    with pytest.raises(nbkit.Refusal, match=r"when recorded(.|\n)*already been applied.*`step`"):
        nbkit.get_graph().run({"x": x[:2]})


def test_graph_mode_tensors_become_what_eager_would_have_made():
    def make():
        torch.manual_seed(2)
        a = torch.randn(4)
        model = nn.Linear(4, 2)
        b = torch.randn(4)
        view = a[:2]
        a += b
        return a, b, view, model, model(a).sum()

    want = make()
    torch.manual_seed(9)
    stream = torch.get_rng_state()
    with nbkit.mode("graph"):
        a, b, view, model, loss = make()
    assert_close(torch.get_rng_state(), stream)
    assert_close(b + 0, want[1])
    assert_close((a + 0, view + 0, loss + 0), (want[0], want[2], want[4]))
    assert type(a) is torch.Tensor and type(model.bias) is nn.Parameter
    loss.backward()
    assert_close(model.bias.grad, torch.ones(2))
    a.zero_()
    assert view.tolist() == [0, 0]


@pytest.mark.parametrize(
    "use", ["call", "save", "pickle", "load", "copy", "convert", "optimize", "immediate"]
)
def test_a_graph_mode_model_is_real_on_its_first_use(use):
    torch.manual_seed(4)
    eager = build().eval()
    with nbkit.mode("graph"):
        model = build().eval()
    torch.manual_seed(4)
    x = torch.ones(2, 4)
    if use in ("save", "pickle"):
        torch.save(model if use == "pickle" else model.state_dict(), file := io.BytesIO())
        file.seek(0)
        loaded = torch.load(file, weights_only=use == "save")
        assert_close(loaded.state_dict() if use == "pickle" else loaded, eager.state_dict())
    elif use == "load":
        model.load_state_dict((eager := build().eval()).state_dict())
    elif use == "copy":
        model = copy.deepcopy(model)
    elif use == "convert":
        model.double().float()
    elif use == "optimize":
        torch.optim.SGD(model.parameters(), 0.1).step()
    with nbkit.mode("immediate" if use == "immediate" else "off"):
        assert_close(model(x), eager(x))
    assert {type(p) for p in model.parameters()} == {nn.Parameter}


def test_python_gets_values_on_demand_in_graph_mode():
    stream = torch.get_rng_state()
    with nbkit.mode("graph"):
        a, b = torch.rand(()), torch.rand(())
        first, second, again = a.item(), b.item(), (a * 2).item()
        text = f"{a:.3f} {a}"
    assert_close(torch.get_rng_state(), stream)
    assert first != second and again == 2 * first and a.item() == first
    assert text == f"{first:.3f} tensor(shape=(), dtype=float32, not computed)"


def test_a_value_that_cannot_be_known_is_refused():
    w = torch.ones(2, requires_grad=True)
    with nbkit.mode("graph"):
        x = nbkit.placeholder("x", (2,))
        with pytest.raises(nbkit.Refusal, match=r"placeholder `x`(.|\n)*%mode off"):
            (x + 1).sum().item()
        w.sum().backward()
        assert w.grad.tolist() == [1, 1]
        torch.optim.SGD([w], 0.1).step()
        later = w * 2
        with pytest.raises(nbkit.Refusal, match=r"follows the update(.|\n)*%mode off"):
            later.sum().item()
    assert w.grad is None and w.tolist() == [1, 1]
    for unknown in (x, later):
        with pytest.raises(nbkit.Refusal):
            unknown + 1


def test_graph_mode_infers_shapes_with_free_and_unknown_sizes():
    with nbkit.mode("graph"):
        x = nbkit.placeholder("x", ("batch", 3, "side", "side"))
        flat = x.flatten(0, 1)
        cropped = nn.Conv2d(3, 4, 3)(x)
        picked = x[x > 0]
    shapes = {node.name: node.shape for node in nbkit.get_graph().nodes}
    assert shapes["flat"] == ("3*batch", "side", "side")
    assert shapes["cropped"] == ("batch", 4, "side-2", "side-2")
    assert shapes["picked"] == (None,)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x @ torch.ones(4, 2),
        lambda x: x + x.sum(1),
        lambda x: F.linear(x.double(), torch.ones(2, 3)),
        lambda x: F.cross_entropy(x, x[:, 0].int()),
        lambda x: F.layer_norm(x.double(), (3,), torch.ones(3)),
        lambda x: x.T.view(-1),
        lambda x: x.sum().backward(),
        lambda x: x[:, 3],
    ],
)
def test_graph_mode_fails_at_once_and_as_eager_does(mistake):
    with pytest.raises(Exception) as eager:
        mistake(torch.ones(5, 3))
    with nbkit.mode("graph"), pytest.raises(eager.type) as recorded:
        mistake(nbkit.placeholder("x", ("batch", 3)))
    assert str(recorded.value) == str(eager.value)


def test_python_cannot_take_the_number_of_a_placeholders_free_size():
    with nbkit.mode("graph"), pytest.raises(nbkit.Refusal, match="`batch` of the placeholder `x` is free"):
        len(nbkit.placeholder("x", ("batch", 3)))


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x": torch.ones(2, 3)}, "needs a value for `y`"),
        (
            {"x": torch.ones(2, 4), "y": torch.ones(2)},
            r"float32 \(2, 4\), and the graph needs float32 \(batch, 3\)",
        ),
        ({"x": torch.ones(2, 3).double().numpy(), "y": [1, 2]}, r"Convert it with `.to\(torch.float32\)`"),
        ({"x": torch.ones(2, 3), "y": torch.ones(1)}, "`batch` is 2 in `x` but 1 in `y`"),
        ({"x": "text", "y": torch.ones(1)}, "`x` needs a tensor"),
        ({"xs": torch.ones(2, 3)}, "no value named `xs` in this graph. It has `x`, `y`, `z`"),
    ],
)
def test_a_feed_that_does_not_fit_is_refused(feed, message):
    with nbkit.mode("graph"):
        z = nbkit.placeholder("x", ("batch", 3)).sum(1) + nbkit.placeholder("y", ("batch",))
    with pytest.raises(nbkit.Refusal, match=message):
        nbkit.get_graph().run(feed)


def test_batches_from_a_cached_reader_feed_a_training_step(tmp_path):
    samples = [{"x": x, "y": int(x[0] > 0)} for x in torch.randn(250, 4)]
    with nbkit.mode("graph"):
        x = nbkit.placeholder("x", ("batch", 4))
        y = nbkit.placeholder("y", ("batch",), torch.long)
        model = nn.Linear(4, 2)
        opt = torch.optim.Adam(model.parameters(), 0.1)
        loss = F.cross_entropy(model(x), y)
        opt.zero_grad(), loss.backward(), opt.step()
        step = nbkit.get_graph()
    reader = nbkit.CachedReader(samples, tmp_path / "cache", shuffle=True)
    losses = [step.run(batch, "loss").item() for _ in range(10) for batch in reader]
    assert losses[-1] < losses[0] / 3


def test_a_traced_result_with_its_inputs_name_is_what_that_name_fetches(mode):
    def double(x):
        x = x * 2
        return x

    assert nbkit.trace(double, torch.ones(1), mode=mode).run({"x": [4]}, "x").item() == 8


class Probing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
        self.head = nn.Linear(self.body(torch.zeros(2, 4)).size(1), 2)
        nn.init.orthogonal_(self.body[0].weight)

    def forward(self, x):
        return self.head(self.body(x))


def two_models(x):
    first, second = nn.Linear(4, 4), nn.Linear(4, 2)
    first(x)
    nn.init.xavier_uniform_(second.weight)
    return second


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Probing(),
        two_models,
        lambda x: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
        lambda x: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)),
    ],
)
def test_initialisation_is_not_repeated_by_each_run(mode, make):
    x = torch.randn(5, 4)
    torch.manual_seed(1)
    eager = make(x)
    with nbkit.mode(mode):
        model = make(x)
        y = model(x)
    graph = nbkit.get_graph()
    torch.manual_seed(1)
    graph.startup.run()
    for _ in range(2):
        assert_close(graph.run(fetch="y"), eager(x))
    assert_close(model.state_dict(), eager.state_dict())


def test_a_graph_mode_tensor_continues_the_autograd_history_of_a_real_one():
    w = torch.ones(2, requires_grad=True)
    with nbkit.mode("immediate"):
        h = w * 3
    with nbkit.mode("graph"):
        k = h * 2
    k.sum().backward()
    assert w.grad.tolist() == [6, 6]


def test_a_graph_mode_tensor_refuses_once_what_it_was_made_from_has_changed():
    x = torch.ones(2)
    with nbkit.mode("graph"):
        model = nn.Linear(2, 2)
        before, doubled = model.weight.detach().clone(), x * 2
    nn.init.zeros_(model.weight)
    x.zero_()
    for stale in (before, doubled):
        with pytest.raises(nbkit.Refusal, match="has changed since"):
            stale + 0


def test_a_pruned_graph_needs_only_the_flags_of_its_own_calls(mode):
    model, x = build(), torch.randn(5, 4)
    with nbkit.mode(mode):
        model(x)
    model.eval()
    with nbkit.mode(mode):
        y = model(x)
    assert_close(nbkit.get_graph("y").run(fetch="y"), model(x))


def test_a_replaced_layer_is_refused(mode):
    model, x = build(), torch.randn(5, 4)
    graph = nbkit.trace(model, x, mode=mode)
    graph(x)
    model[3] = nn.Linear(8, 2)
    with pytest.raises(nbkit.Refusal, match=r"`model\.3` has been replaced"):
        graph(x)


def test_an_input_with_two_names_is_fed_by_the_one_that_the_code_used(mode):
    data = torch.ones(2)
    x = data
    with nbkit.mode(mode):
        x = x * 2
    assert nbkit.get_graph().run({"x": data * 3}, "x").tolist() == [6, 6]


def test_the_result_of_another_replay_refuses_a_feed_of_what_it_came_from():
    inner, x = nbkit.trace(torch.sin, torch.ones(2)), torch.ones(2)
    with nbkit.mode("immediate"):
        y = inner(x + 1) + x
    with pytest.raises(nbkit.Refusal, match="may have been made from `x`"):
        nbkit.get_graph().run({"x": x * 2})
