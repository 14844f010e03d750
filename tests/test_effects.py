"""What an op writes or draws is known or observed, never assumed absent."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function_variadic
from torch.testing import assert_close

import nbkit
from nbkit import compat

CALLS = torch.zeros(())


@torch.library.custom_op("nbkit_test::tagged", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def tagged(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


@torch.library.custom_op("nbkit_test::untagged", mutates_args=())
def untagged(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


for op in (tagged, untagged):
    op.register_fake(torch.empty_like)


@torch.library.custom_op("nbkit_test::declared", mutates_args=("total",))
def declared(x: torch.Tensor, total: torch.Tensor) -> None:
    total.add_(x)


@torch.library.custom_op("nbkit_test::undeclared", mutates_args=())
def undeclared(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total.add_(x)
    return x.clone()


def overridable(function):
    """A library's function that hands itself to a mode whole, as those of `torch.nn.functional` do."""

    def call(*args):
        return (
            handle_torch_function(call, args, *args)
            if has_torch_function_variadic(*args)
            else function(*args)
        )

    return call


@overridable
def plainly(x, total):
    total.add_(x)


@overridable
def through_data(x, total):
    total.data.add_(x)


@overridable
def through_numpy(x, total):
    total.numpy()[:] += x.numpy()


@overridable
def sometimes(x, total):
    if x.sum() > 10:
        total.add_(x)
    return x + 1


@overridable
def counting(x):
    CALLS.add_(1)
    return x + 1


@overridable
def noisy(x):
    return x + torch.rand_like(x)


@pytest.mark.parametrize("op", [tagged, untagged, noisy], ids=["tagged", "untagged", "python"])
def test_a_library_op_that_draws_is_never_merged_and_a_trial_draws_the_same(op, mode):
    graph = nbkit.trace(lambda x: op(x) - op(x), torch.zeros(3), mode=mode)
    stream = torch.get_rng_state()
    assert_close(graph.run(trial=True), graph.run(trial=True))
    assert torch.equal(stream, torch.get_rng_state())
    assert graph.simplify()(torch.zeros(3)).all()


@pytest.mark.parametrize(
    "op, mode",
    [(op, "immediate") for op in (declared, undeclared, plainly, through_data, through_numpy)]
    + [(op, "graph") for op in (declared, plainly, through_data)],
)
def test_pruning_keeps_a_library_ops_write_and_a_trial_undoes_it(nb, op, mode):
    nb["op"], nb["x"], nb["kept"] = op, torch.ones(2), torch.zeros(2)
    nb(f"%mode {mode}")
    nb("total = x * 0\nop(x, total)\nop(x, kept)\nout = total * 2")
    nb("%mode off")
    assert_close(nbkit.get_graph("out").run({"x": torch.full((2,), 3.0)}, "out"), torch.full((2,), 6.0))
    before = nb["kept"].clone()
    nbkit.get_graph().run(trial=True)
    assert_close(nb["kept"], before)


def test_a_trial_undoes_a_write_that_was_not_seen_when_recording():
    total = torch.zeros(2)
    graph = nbkit.trace(lambda x: sometimes(x, total), torch.ones(2))
    graph.run({"x": torch.full((2,), 9.0)}, trial=True)
    assert not total.any()


def test_a_trial_undoes_a_write_to_a_tensor_that_the_op_reaches_on_its_own():
    if not hasattr(torch.overrides, "redispatch_function"):
        pytest.skip("this torch cannot show a mode the inside of a function")
    graph = nbkit.trace(counting, torch.ones(2))
    before = CALLS.clone()
    graph.run(trial=True)
    assert_close(CALLS, before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        torch.ao.quantization.FusedMovingAvgObsFakeQuantize,
        lambda: torch.export.export(nn.BatchNorm1d(3), (torch.randn(4, 3),)).module(),
        lambda: torch.export.export(
            nn.InstanceNorm1d(4, track_running_stats=True), (torch.randn(4, 3),)
        ).module(),
    ],
)
def test_a_trial_leaves_observers_and_exported_norms_alone(make):
    net, x = make(), torch.randn(4, 3)
    net(x)
    graph = nbkit.trace(lambda x: net(x), x)
    before = copy.deepcopy(net.state_dict())
    graph.run({"x": x * 100}, trial=True)
    assert_close(net.state_dict(), before)


aten = torch.ops.aten
SWITCHED = {
    "dropout_": lambda x, mean, var, on: torch.dropout_(x * 1, 0.5, on),
    "by keyword": lambda x, mean, var, on: torch.feature_dropout(input=x, p=0.5, train=on),
    "alpha": lambda x, mean, var, on: torch.alpha_dropout_(x * 1, 0.5, on),
    "native_dropout": lambda x, mean, var, on: torch.native_dropout(x, 0.5, on)[0],
    "aten dropout": lambda x, mean, var, on: aten.dropout.default(x, 0.5, on),
    "rrelu_": lambda x, mean, var, on: torch.rrelu_(-x, 0.1, 0.3, on),
    "batch_norm": lambda x, mean, var, on: torch.batch_norm(x, None, None, mean, var, on, 0.1, 1e-5, False),
    "native": lambda x, mean, var, on: torch.native_batch_norm(x, None, None, mean, var, on, 0.1, 1e-5)[0],
    "legit": lambda x, mean, var, on: aten._native_batch_norm_legit(x, None, None, mean, var, on, 0.1, 1e-5)[
        0
    ],
    "instance": lambda x, mean, var, on: torch.instance_norm(x, None, None, mean, var, on, 0.1, 1e-5, False),
    "no statistics": lambda x, mean, var, on: F.batch_norm(x, None, None, training=True),
    "attention": lambda x, mean, var, on: aten.scaled_dot_product_attention(x, x, x, None, 0.5 * on),
}


@pytest.mark.parametrize("name", SWITCHED)
def test_for_eval_switches_low_level_ops(name, mode):
    call, x, mean, var = SWITCHED[name], torch.rand(8, 2, 3) + 5, torch.zeros(2), torch.ones(2)
    graph = nbkit.trace(lambda x: call(x, mean, var, True), x, mode=mode).for_eval()
    before = mean.clone()
    assert_close(graph(x), call(x, mean, var, False))
    assert_close(mean, before)


@pytest.mark.parametrize(
    "call", [untagged, lambda x: torch.batch_norm_update_stats(x, torch.zeros(2), torch.ones(2), 0.1)[0]]
)
def test_for_eval_refuses_an_op_with_no_known_switch(call):
    with pytest.raises(nbkit.Refusal, match="cannot tell what"):
        nbkit.trace(lambda x: call(x), torch.randn(4, 2)).for_eval()


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("fused, clips", [(True, False), (True, True), (False, True)])
def test_a_scaler_carries_its_scale_from_replay_to_replay(fused, clips, warm):
    def make():
        torch.manual_seed(0)
        net, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.1, fused=fused)

        def step(x):
            optimizer.zero_grad()
            scaler.scale(net(x).square().mean()).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()

        if warm:
            step(x)
        return net, scaler, step

    x = torch.ones(2, 3)
    (want, want_scaler, eager), (got, got_scaler, step) = make(), make()
    graph = nbkit.trace(step, x)
    eager(x)
    # A fused optimizer skips the step that overflows by itself, where the others need Python to.
    for batch in (x * 2, x, x * 1e30 if fused else x, x * 3):
        graph.run({"x": batch}, trial=True)
        graph(batch)
        eager(batch)
        assert_close((got.weight, got.weight.grad), (want.weight, want.weight.grad), equal_nan=True)
        assert got_scaler.state_dict() == want_scaler.state_dict()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=3):
        return x.round(), x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, gradient, unused):
        return gradient * ctx.factor, None


reverse, scale = Reverse.apply, Scale.apply


@pytest.mark.parametrize(
    "call", [reverse, lambda w: Reverse.apply(w), lambda w: scale(w)[0], lambda w: Scale.apply(w, 5)[0]]
)
def test_a_custom_function_keeps_its_backward_however_it_was_looked_up(call, mode):
    def gradient(w):
        return torch.autograd.grad((call(w * 2) * w).sum(), w)[0]

    graph = nbkit.trace(gradient, torch.tensor([1.3, 2.6], requires_grad=True), mode=mode)
    fresh = torch.tensor([-4.2, 0.7], requires_grad=True)
    assert_close(graph(fresh), gradient(fresh))


def test_a_custom_function_can_be_defined_and_changed_while_recording():
    def run(x):
        class Twice(torch.autograd.Function):
            pass

        Twice.forward = staticmethod(lambda ctx, x: x * 2)
        return Twice.apply(x) + Reverse.forward(None, x)

    assert_close(nbkit.trace(run, torch.ones(2))(torch.full((2,), 2.0)), torch.full((2,), 6.0))


def test_an_op_called_with_keywords_alone_replays_off_the_cpu(mode):
    x = torch.ones(2, 3, device="meta")
    assert nbkit.trace(lambda x: torch.cat(tensors=[x, x], dim=1), x, mode=mode)(x).shape == (2, 6)


def test_autocast_on_mps_is_recorded(monkeypatch):
    # As in a build that has MPS. Its flag can be set in any.
    monkeypatch.setattr(compat, "any_autocast", compat.any_autocast_with_mps)
    monkeypatch.setattr("nbkit.record.shortcut.any_autocast", compat.any_autocast_with_mps)

    def under_autocast(x):
        torch.set_autocast_enabled("mps", True)
        try:
            return x.view(-1, 1).unbind()
        finally:
            torch.set_autocast_enabled("mps", False)

    assert dict(nbkit.trace(under_autocast, torch.ones(2)).nodes[-1].ambient.autocast).keys() == {"mps"}


@pytest.mark.parametrize("device", ["cuda", "mps", "xpu"])
def test_a_replay_seeds_and_restores_a_devices_stream_again(device, mode, monkeypatch):
    module, calls = getattr(torch, device), []
    monkeypatch.setattr(module, "manual_seed", calls.append)
    monkeypatch.setattr(module, "get_rng_state", lambda: torch.tensor([len(calls)], dtype=torch.uint8))
    monkeypatch.setattr(module, "set_rng_state", lambda state: calls.append(state.item()))

    def reseed():
        state = module.get_rng_state()
        module.manual_seed(7)
        module.set_rng_state(state)

    graph = nbkit.trace(reseed, mode=mode)
    calls[:] = ["one", "two", "three"]
    graph()
    assert calls[3:] == [7, 3]


def test_a_trial_restores_a_generator_that_a_custom_function_keeps():
    generator = torch.Generator().manual_seed(0)

    class Noise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + torch.rand(2, generator=generator)

    drawn = []
    graph = nbkit.trace(lambda x: drawn.append(Noise.apply(x)) or drawn[0], torch.zeros(2))
    state = generator.get_state()
    assert_close(list(graph.steps())[-1].value, drawn[0])
    assert torch.equal(state, generator.get_state())
