"""`Graph.save` and `nbkit.load`, judged by eager torch."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.testing import assert_close

import nbkit
from nbkit.store import allowed

FIXTURE = Path(__file__).parent / "fixtures" / "graph-v1.nbkit"


@pytest.fixture
def reload(tmp_path):
    def saved_and_loaded(graph):
        graph.save(tmp_path / "saved.nbkit")
        return nbkit.load(tmp_path / "saved.nbkit")

    return saved_and_loaded


def trainer(model, optimizer, schedule=None):
    def step(x):
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if schedule is not None:
            schedule.step(*[loss.detach()] * isinstance(schedule, schedules.ReduceLROnPlateau))
        return loss

    return step


def in_regions(x):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return x @ x.T


FUNCTIONS = {
    "indexing": lambda x: x[..., None, 1::2][:, :, [1, 0]][:, 0, np.array([1])].T,
    "numbers": lambda x: x.masked_fill(x > 0, float("-inf")).exp() * (1 - 2j) * np.float32(3),
    "types": lambda x: x.type(torch.LongTensor).to(float).to("cpu", memory_format=torch.contiguous_format),
    "free size": lambda x: x.view(x.size(0) * 2, -1) / x.size(0) ** 0.5,
    "constants": lambda x: x + torch.tensor(range(4)) + torch.from_numpy(np.arange(4.0)).add_(1),
    "random": lambda x: F.dropout(x, 0.5) + torch.randn_like(x),
    "regions": in_regions,
    "aten": lambda x: torch.ops.aten.add.Tensor(x, torch.ops.aten.relu(x), alpha=2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_loaded_graph_computes_what_eager_does_at_another_size(name, mode, reload):
    graph = nbkit.trace(FUNCTIONS[name], nbkit.feed("x", torch.randn(3, 4), {0: "batch"}), mode=mode)
    loaded = reload(reload(graph))
    for seed in (1, 2):
        fresh = torch.randn(5, 4)
        torch.manual_seed(seed)
        expected = FUNCTIONS[name](fresh)
        torch.manual_seed(seed)
        assert_close(loaded(fresh), expected)


def test_gpt2_goes_on_training_with_its_weights_tied(mode, reload):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)

    def step(ids):
        model.zero_grad()
        output = model(ids, labels=ids)
        output.loss.backward()
        optimizer.step()
        return output

    graph = nbkit.trace(step, torch.randint(50, (2, 7)), mode=mode)
    loaded = reload(graph)
    assert str(loaded) == str(graph)
    assert [(n.stack, n.module) for n in loaded.nodes] == [(n.stack, n.module) for n in graph.nodes]
    for seed, ids in enumerate(torch.randint(50, (3, 2, 7))):
        torch.manual_seed(seed)
        output = loaded(ids)
        torch.manual_seed(seed)
        assert_close(output.logits, step(ids).logits)
    assert_close(loaded.for_eval()(ids).logits, model.eval()(ids).logits)


def assert_trains_alike(step, reload, mode="immediate"):
    graph = nbkit.trace(step, torch.randn(5, 3), mode=mode)
    step(torch.randn(5, 3))
    loaded = reload(graph)
    for x in torch.randn(5, 5, 3):
        assert_close(loaded(x), step(x))


@pytest.mark.parametrize("name", [n for n in allowed.OPTIMIZERS if n != "SparseAdam"])
def test_each_optimizer_goes_on_from_its_state(name, reload):
    model = nn.Linear(3, 2, bias=False)
    assert_trains_alike(trainer(model, getattr(torch.optim, name)(model.parameters(), lr=0.05)), reload)


SCHEDULES = {
    "ChainedScheduler": lambda o: [[schedules.StepLR(o, 2), schedules.ExponentialLR(o, 0.9)]],
    "ConstantLR": lambda o: [o, 0.5, 4],
    "CosineAnnealingLR": lambda o: [o, 5],
    "CosineAnnealingWarmRestarts": lambda o: [o, 3],
    "CyclicLR": lambda o: [o, 0.01, 0.2, 2, 2, "triangular2"],
    "ExponentialLR": lambda o: [o, 0.5],
    "LinearLR": lambda o: [o],
    "MultiStepLR": lambda o: [o, [3, 3, 5]],
    "OneCycleLR": lambda o: [o, 0.3, 20],
    "PolynomialLR": lambda o: [o],
    "ReduceLROnPlateau": lambda o: [o, "max", 0.5, 1],
    "SequentialLR": lambda o: [o, [schedules.LinearLR(o), schedules.ExponentialLR(o, 0.5)], [4]],
    "StepLR": lambda o: [o, 2],
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", allowed.SCHEDULERS)
def test_each_scheduler_goes_on_from_its_state(name, mode, reload):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = getattr(schedules, name)(*SCHEDULES[name](optimizer))
    assert_trains_alike(trainer(model, optimizer, schedule), reload, mode)


LESSON = [
    """torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)""",
    """def score(features):
    logits = model(features.view(features.size(0), -1))
    return logits""",
    """loss = F.cross_entropy(score(x), y)
optimizer.zero_grad()
loss.backward()
optimizer.step()
schedule.step()""",
]
BATCH = {"x": torch.linspace(-3, 3, 20).sin().view(5, 4), "y": torch.tensor([0, 1, 2, 1, 0])}


def record_lesson(nb, mode):
    nb(f"%mode {mode}")
    if mode == "graph":
        nb("x, y = nbkit.placeholder('x', ('batch', 4)), nbkit.placeholder('y', ('batch',), torch.long)")
    else:
        nb["rows"], nb["free"] = torch.eye(2, 4), {0: "batch"}
        nb("x, y = nbkit.feed('x', rows, free), nbkit.feed('y', [0, 1], free)")
    for cell in LESSON:
        nb(cell)
    nb("%mode off")
    return nbkit.get_graph()


def eager_losses(count):
    names = {"torch": torch, "nn": nn, "F": F, **BATCH}
    exec("\n".join(LESSON[:2]), names)
    losses = []
    for _ in range(count):
        exec(LESSON[2], names)
        losses.append(names["loss"])
    return losses


def test_startup_initialises_a_loaded_graph_again(nb, mode, reload):
    graph = record_lesson(nb, mode)
    graph.run(BATCH)
    loaded = reload(reload(graph))
    loaded.run(BATCH)
    loaded.startup.run()
    assert_close([loaded.run(BATCH, "loss") for _ in range(3)], eager_losses(3))


def test_saving_changes_nothing_and_the_loaded_graph_owns_its_state(nb, reload):
    graph, expected = record_lesson(nb, "graph"), eager_losses(4)
    first = graph.run(BATCH, "loss")
    stream = torch.get_rng_state()
    loaded = reload(graph)
    assert torch.equal(torch.get_rng_state(), stream)
    assert_close([first, *(loaded.run(BATCH, "loss") for _ in range(3))], expected)
    assert_close([first, *(graph.run(BATCH, "loss") for _ in range(3))], expected)


def test_a_new_process_trains_draws_and_shows_the_original_stack(nb, tmp_path):
    record_lesson(nb, "graph").save(tmp_path / "step.nbkit")
    torch.save((BATCH, eager_losses(3)), tmp_path / "case.pt")
    script = """
import nbkit, torch
batch, expected = torch.load("case.pt")
graph = nbkit.load("step.nbkit")
torch.testing.assert_close([graph.run(batch, "loss") for _ in range(3)], expected)
assert "cross_entropy" in graph.to_dot().source
try:
    graph.run(batch | {"y": batch["y"] + 7})
except nbkit.NodeError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "In[6], line 1" in done.stdout
    assert "loss = F.cross_entropy(score(x), y)" in done.stdout


def test_a_version_1_file_still_loads():
    """The fixture is the lesson in graph mode, saved after one step. It must never be made again."""
    loaded = nbkit.load(FIXTURE)
    # What eager torch gave at the time, so that this holds even if seeds come to give other weights.
    assert [loaded.run(BATCH, "loss").item() for _ in range(2)] == pytest.approx([0.87878, 0.79093], rel=1e-3)
    view = next(node for node in loaded.nodes if node.op == "view")
    assert [str(frame) for frame in view.stack] == ["In[6], line 1", "In[5], line 2, in score"]
    loaded.startup.run()
    assert_close(loaded.run(BATCH, "loss"), eager_losses(1)[0])


def test_a_version_2_file_still_loads():
    """The fixture is the step of a loop, with a carried value, two batch sizes, a `LambdaLR` and a guard on a test.

    It must never be made again. The numbers are those that eager torch gave when the loop went on.
    """
    step = nbkit.load(FIXTURE.with_name("graph-v2.nbkit"))
    assert step.run(fetch="model.c", trial=True).sum().item() == pytest.approx(-2.20114, rel=1e-3)
    x, y = torch.linspace(-1, 1, 40).view(5, 4, 2), torch.linspace(0, 1, 5).view(5, 1)
    losses = step.fit(list(zip(x.split(3), y.split(3))), epochs=2, fetch="loss")
    assert losses.tolist() == pytest.approx([0.063107, 0.4096, 0.070409, 0.328112], rel=1e-3)


def test_a_failing_graph_keeps_its_failed_node(nb, mode, reload):
    nb(f"%mode {mode}")
    nb("def attend(query, keys):\n    scores = query @ keys")
    assert not nb.run("attend(torch.ones(2, 3), torch.ones(4, 5))").success
    graph = nbkit.get_graph()
    loaded = reload(graph)
    assert "FAILED: RuntimeError" in str(loaded)
    assert (loaded.nodes[-1].name, loaded.nodes[-1].stack) == ("scores", graph.nodes[-1].stack)


def test_guards_still_refuse(reload):
    def forgiving(x):
        try:
            x = x.view(2, 2)
        except RuntimeError:
            x = x + 1
        return x * 2 if x.sum() > 0 else x

    loaded = reload(nbkit.trace(forgiving, torch.ones(3)))
    assert_close(loaded(torch.zeros(3)), forgiving(torch.zeros(3)))
    with pytest.raises(nbkit.Refusal, match=r"x.sum\(\) > 0"):
        loaded(torch.full((3,), -5.0))
    with pytest.raises(nbkit.Refusal, match="It failed when recorded"):
        loaded(torch.ones(4))


def test_feeds_that_the_graph_could_not_follow_are_still_refused(reload):
    def repeats(x):
        first, second = x.sin(), x.sin()
        return first * second + torch.ones(2).exp()

    simplified, x = reload(nbkit.trace(repeats, torch.zeros(2)).simplify()), torch.randn(2)
    assert_close(simplified(x), repeats(x))
    with pytest.raises(nbkit.Refusal, match="was merged"):
        simplified.run({"first": x})
    batched = reload(nbkit.trace(lambda x: next(iter(torch.utils.data.DataLoader(x, 2))) * 2, torch.ones(4)))
    with pytest.raises(nbkit.Refusal, match="by a loader"):
        batched(torch.zeros(4))


def test_a_graph_that_switches_modes_and_rebinds_a_buffer(mode, reload):
    model = nn.Sequential(nn.BatchNorm1d(3))
    model.register_buffer("total", torch.zeros(3))

    def step(x):
        model.train()
        model.total = model.total + model(x)[0]
        model[0].training = False
        return model(x) + model.total

    assert_trains_alike(step, reload, mode)


def test_a_trial_repeats_the_recorded_draws_and_a_generator_goes_on(nb, reload):
    nb("generator = torch.Generator().manual_seed(3)\n%immediate_on --i-know")
    nb("noise = torch.rand(3)\nown = torch.rand(3, generator=generator)")
    nb("%mode off")
    loaded = reload(nbkit.get_graph())
    assert_close(loaded.run(fetch=["noise", "own"], trial=True), [nb["noise"], nb["own"]])
    assert_close(loaded.run(fetch="own"), torch.rand(3, generator=nb["generator"]))


def test_shared_memory_strides_and_gradients_survive(reload):
    base, w = torch.arange(12.0).view(3, 4), torch.ones(3, requires_grad=True)
    column, wide = base[:, 1], torch.ones(1, dtype=torch.bfloat16).expand(3)
    sparse = torch.eye(3).to_sparse()

    def step(x):
        base.add_(x)
        (w * column * wide).sum().backward()
        return torch.sparse.mm(sparse, w.grad[:, None]) * column.stride(0)

    loaded = reload(nbkit.trace(step, torch.ones(())))
    for x in torch.randn(2):
        assert_close(loaded(x), step(x))


def test_a_slice_does_not_bring_the_rest_of_its_data(tmp_path):
    rows = torch.full((100_000, 2), 0x5EC2E7, dtype=torch.int32)
    rows[:, 0] = 1
    nbkit.trace(torch.neg, rows[500:504, 0]).save(tmp_path / "saved.nbkit")
    saved = (tmp_path / "saved.nbkit").read_bytes()
    assert len(saved) < 50_000
    assert rows[0, 1].numpy().tobytes() not in saved


def test_result_objects_keep_their_fields(reload):
    Report = dataclasses.make_dataclass("Report", ["top", "note"])
    result = reload(nbkit.trace(lambda x: Report(x.topk(1), "hi"), torch.zeros(3)))(torch.arange(3.0))
    assert (result.top.indices.item(), result["top"][0].item(), result.note) == (2, 2.0, "hi")


def test_the_tensor_constructor_on_a_tensor(reload):
    graph, x = nbkit.trace(lambda x: torch.Tensor(x * 2) + 1, torch.zeros(3)), torch.randn(3)
    assert_close(reload(graph)(x), x * 2 + 1)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2


class Mine(torch.optim.SGD):
    pass


def hooked_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_post_hook(lambda *arguments: None)
    return trainer(model, optimizer)


def hooked_parameter(model):
    model.weight.register_hook(torch.neg)
    return trainer(model, torch.optim.SGD(model.parameters()))


def scheduled(make):
    return lambda model: trainer(model, optimizer := torch.optim.SGD(model.parameters()), make(optimizer))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda model: lambda x: Double.apply(x), "`Double.apply` runs Python of its own"),
        (lambda model: lambda x: x.clone().apply_(abs), "`apply_` is not among the torch functions"),
        (lambda model: trainer(model, Mine(model.parameters())), "`Mine` is not among"),
        (hooked_optimizer, "has hooks"),
        (hooked_parameter, "has a gradient hook"),
        (scheduled(lambda o: schedules.LambdaLR(o, lambda epoch: torch.rand(()))), "step's number alone"),
        (scheduled(lambda o: schedules.CyclicLR(o, 0, 1, scale_fn=lambda x: 1)), "holds a function of yours"),
    ],
)
def test_what_is_not_data_is_refused_with_its_line_and_the_old_file_stays(make, reason, tmp_path):
    graph, path = nbkit.trace(make(nn.Linear(3, 2)), torch.ones(5, 3)), tmp_path / "saved.nbkit"
    path.write_text("old")
    with pytest.raises(nbkit.Refusal, match=rf"`save` cannot express test_save.py, line \d+.*\n.*{reason}"):
        graph.save(path)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["saved.nbkit"])


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    graph, path = nbkit.trace(torch.neg, torch.ones(100_000)), tmp_path / "saved.nbkit"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"saved\.nbkit"):
            graph.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["saved.nbkit"])


def test_saving_and_loading_while_recording_record_nothing(mode, reload):
    graph = nbkit.trace(nn.Linear(2, 2), torch.ones(2))
    with nbkit.mode(mode):
        loaded = reload(graph)
    assert not nbkit.get_graph().nodes
    assert_close(loaded(torch.ones(2)), graph(torch.ones(2)))
