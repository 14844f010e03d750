"""`Graph.cost`: torch's own counter and profiler judge the FLOPs and the peak."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nbkit
from nbkit.observe import stopwatch
from nbkit.replay import costing


@pytest.fixture(autouse=True)
def _fewest_trials(monkeypatch):
    monkeypatch.setattr(costing, "_SECONDS", 0)


def training(kind=torch.optim.Adam):
    model = nn.Sequential(
        nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10)
    )
    optimizer = kind(model.parameters())

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step, (torch.randn(512, 64), torch.randint(10, (512,)))


def by_name(table):
    return {row.name: row for row in table.rows}


def test_flops_of_a_step_are_torchs_and_backward_is_charged_to_the_forward_op(mode):
    _, _, step, batch = training()
    rows = by_name(nbkit.trace(step, *batch, mode=mode).cost(by="module"))
    with FlopCounterMode(display=False) as counter:
        step(*batch)
    assert sum(row.flops for row in rows.values()) == counter.get_total_flops()
    # The input needs no gradient, so the first layer takes one product back and the last takes two.
    assert rows["model.0"].backward_flops == rows["model.0"].forward_flops == 2 * 512 * 64 * 256
    assert rows["model.4"].backward_flops == 2 * rows["model.4"].forward_flops
    assert (rows["model.4"].seconds is None) == (mode == "graph")


def test_every_grouping_counts_each_op_once():
    _, _, step, batch = training()
    graph = nbkit.trace(step, *batch)
    totals = {
        tuple(
            sum(getattr(row, name) for row in graph.cost(by=by).rows) for name in ("calls", "flops", "bytes")
        )
        for by in ("line", "module", "op")
    }
    assert len(totals) == 1


def test_views_and_writes_in_place_make_no_bytes_and_what_is_saved_counts_once(mode):
    w = torch.randn(100, requires_grad=True)
    graph = nbkit.trace(lambda x: (x * w).view(10, 10).add_(1).exp().sin(), torch.randn(100), mode=mode)
    found = {row.name: (row.bytes, row.saved_bytes) for row in graph.cost(by="op").rows}
    assert found == {"mul": (400, 400), "view": (0, 0), "add": (0, 0), "exp": (400, 400), "sin": (400, 0)}


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad])
def test_the_peak_is_what_the_profiler_sees_in_a_later_eager_step(mode, kind):
    model, optimizer, step, batch = training(kind)
    table = nbkit.trace(step, *batch, mode=mode).cost()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step(*batch)
        step(*batch)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    state = sum(tensor.nbytes for entry in optimizer.state.values() for tensor in entry.values())
    before = sum(tensor.nbytes for tensor in (*model.state_dict().values(), *batch))
    before += state if mode == "immediate" or kind is torch.optim.Adagrad else 0
    assert table.peak_bytes == pytest.approx(before + changes.cumsum(0).max().item(), rel=0.05)
    assert table.total.state_bytes == table.alive.get("optimizer state", 0) == state
    assert sum(table.alive.values()) == table.peak_bytes


def test_measuring_changes_nothing(mode):
    model, optimizer, step, batch = training()
    step(*batch)
    graph = nbkit.trace(step, *batch, mode=mode)

    def everything():
        gradients = [parameter.grad for parameter in model.parameters()]
        return model.state_dict(), optimizer.state_dict()["state"], gradients, torch.get_rng_state()

    before, recorded = copy.deepcopy(everything()), len(nbkit.get_graph().nodes)
    with nbkit.mode("immediate"):
        graph.cost()
    assert_close(everything(), before, rtol=0, atol=0)
    assert len(nbkit.get_graph().nodes) == recorded


class Sleepy(torch.autograd.Function):
    """Moves a pretended clock: by 2 seconds forward and 5 backward, and by far more on one call."""

    now, calls = 0.0, 0

    @staticmethod
    def forward(ctx, x):
        Sleepy.calls += 1
        Sleepy.now += 1000 if Sleepy.calls in (2, 4) else 2
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Sleepy.now += 5
        return gradient


def test_times_are_medians_after_a_warm_up_and_backward_time_goes_to_the_forward_line(monkeypatch):
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: Sleepy.now)

    def step(x):
        slow = Sleepy.apply(x)
        slow.sum().backward()

    top, rest = nbkit.trace(step, torch.ones(3, requires_grad=True)).cost().rows
    assert top.name.endswith("slow = Sleepy.apply(x)")
    assert (top.forward_seconds, top.backward_seconds, top.seconds, rest.seconds) == (2, 5, 7, 0)


def test_the_stopwatch_waits_for_an_accelerator(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    watch = stopwatch.Stopwatch([torch.device("cpu"), torch.device("cuda:1")])
    node = nbkit.trace(torch.sin, torch.ones(1)).nodes[-1]
    watch.before(node, ())
    watch.after(node, None)
    assert waited == [torch.device("cuda:1")] * 2


def test_attention_is_counted_and_ops_with_no_formula_are_named(mode):
    def attend(q):
        return F.gelu(F.scaled_dot_product_attention(q, q, q).transpose(1, 2))

    table = nbkit.trace(attend, torch.randn(2, 3, 16, 8), mode=mode).cost()
    assert table.total.flops == 2 * (2 * 2 * 3 * 16 * 16 * 8)
    assert table.without_formula == ["gelu"] and "no FLOP formula for gelu" in str(table)


def test_inference_mode_is_counted_too(mode):
    layer = nn.Linear(8, 4)
    graph = nbkit.trace(torch.inference_mode()(lambda x: layer(x)), torch.randn(2, 8), mode=mode)
    assert graph.cost().total.flops == 2 * 2 * 8 * 4


def test_a_step_of_a_model_far_too_large_is_costed_for_any_batch_size():
    with nbkit.mode("graph"):
        model = nn.Linear(10**6, 10**6, bias=False)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        loss = model(nbkit.placeholder("x", ("batch", 10**6))).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        model.zero_grad()
    graph = nbkit.get_graph()
    with pytest.raises(nbkit.Refusal, match=r'size of `x`(.|\n)*torch.empty\(8, 1000000.*device="meta"'):
        graph.cost()
    for x in (torch.empty(64, 10**6, device="meta"), torch.zeros(2, 10**6)):
        table = graph.cost({"x": x})
        assert table.total.flops == 2 * (2 * len(x) * 10**12) and table.total.seconds is None
        assert [table.alive[use] // 10**12 for use in ("weights", "gradients", "optimizer state")] == [
            4,
            4,
            8,
        ]
    assert not optimizer.state and schedule.last_epoch == 0


def test_a_function_that_reaches_weights_on_its_own_does_not_allocate_them():
    with nbkit.mode("graph"):
        model = nn.Linear(10**6, 10**6)
        y = torch.func.vmap(model)(nbkit.placeholder("x", (4, 10**6)))
    assert nbkit.get_graph("y").cost().total.flops == 2 * 4 * 10**12


def test_a_size_that_depends_on_values_is_refused_by_its_line():
    with nbkit.mode("graph"):
        x = nbkit.placeholder("x", (4,))
        kept = x[x > 0] * 2
    with pytest.raises(nbkit.Refusal, match=r"`getitem` depends on values.*\n.*kept = x\[x > 0\]"):
        nbkit.get_graph("kept").cost()


def test_a_feed_sets_the_size_and_one_with_no_data_runs_nothing():
    layer = nn.Linear(8, 4)
    graph = nbkit.trace(lambda x: layer(x), torch.randn(2, 8))
    real, dry = (graph.cost({"x": torch.zeros(32, 8, device=device)}).total for device in ("cpu", "meta"))
    assert real.flops == dry.flops == 2 * 32 * 8 * 4
    assert real.seconds > 0 and dry.seconds is None


def test_it_says_that_a_checkpoint_is_not_repeated():
    layer = nn.Linear(8, 8)
    graph = nbkit.trace(lambda x: checkpoint(layer, x, use_reentrant=False), torch.randn(2, 8))
    assert "without checkpointing" in str(graph.cost())


def test_bad_arguments_are_named():
    graph = nbkit.trace(lambda x: x @ torch.ones(2, 2), torch.ones(2))
    with pytest.raises(ValueError, match='"line", "module" or "op"; got \'layer\''):
        graph.cost(by="layer")
    with pytest.raises(TypeError, match="`feed` maps names"):
        graph.cost("module")
    for device in ("cpu", "meta"):
        with pytest.raises(nbkit.NodeError, match="matmul"):
            graph.cost({"x": torch.ones(3, device=device)})


def test_a_long_table_is_cut_to_a_screen_and_its_html_is_escaped():
    deep = nn.Sequential(*(nn.Linear(4, 4) for _ in range(40)))
    graph = nbkit.trace(lambda x: deep(x) < x, torch.ones(4))
    table = graph.cost(by="module")
    assert len(table.rows) == 41 and len(str(table).splitlines()) <= 30 and "27 more" in str(table)
    assert "deep(x) &lt; x" in graph.cost()._repr_html_()


def test_the_magic_takes_names_a_step_a_feed_and_a_graph(nb):
    nb("%immediate_on --i-know\nnet = nn.Linear(4, 2)\nopt = torch.optim.Adam(net.parameters())")
    nb(
        "for x in torch.randn(3, 8, 4):\n    loss = net(x).sum()\n    loss.backward()\n"
        "    opt.step()\n    opt.zero_grad()"
    )
    step = by_name(nb("%cost --step"))
    assert step["In[3], line 2: loss = net(x).sum()"].flops == 2 * (2 * 8 * 4 * 2)
    assert step["In[3], line 4: opt.step()"].state_bytes > 0
    nb("z = nbkit.feed('z', torch.ones(1, 4))\ny = net(z)\ngraph = nbkit.get_graph('y')")
    for line in ("%cost y --by module z=torch.ones(5, 4)", "%cost graph --by module z=torch.ones(5, 4)"):
        assert [(row.name, row.flops) for row in nb(line).rows] == [("net", 2 * 5 * 4 * 2)]


def test_a_value_that_python_read_does_not_stop_it_but_a_size_does():
    graph = nbkit.trace(lambda x: x.view(len(x), 1) @ x[None] if x.sum() > 0 else x, torch.ones(4))
    table = graph.cost({"x": -torch.ones(4)})
    assert table.total.flops == 2 * 4 * 4 and "the recorded path" in str(table)
    for device in ("cpu", "meta"):
        with pytest.raises(nbkit.Refusal, match="size"):
            graph.cost({"x": torch.ones(5, device=device)})


def test_a_value_that_is_fed_counts_as_an_input_and_not_as_the_work_of_its_line(nb):
    nb("%immediate_on\nx = torch.randn(4, 8)\ny = x.exp()")
    table = nbkit.get_graph("y").cost({"x": torch.ones(16, 8)}, by="op")
    assert [(row.name, row.bytes) for row in table.rows] == [("exp", 512)]
    assert table.alive == {"inputs": 512, "results": 512}
