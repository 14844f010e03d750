"""The backward pass, op by op. Autograd is the judge."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nbkit


def chain_of(function, *inputs):
    def with_backward(*inputs):
        function(*inputs).sum().backward()

    steps = nbkit.trace(with_backward, *inputs).steps()
    return steps, steps[-1].chain


def written(x):
    h = x * 2
    h[0] = x[1].sin()
    h[1:].mul_(3)
    return h.relu_() + x


FUNCTIONS = {
    "square": lambda x: x * x,
    "fork": lambda x: x.sin() * x.exp() + x,
    "linear": lambda x: F.linear(x.view(2, 2), x.view(2, 2).T, x[:2]),
    "broadcast": lambda x: x[:, None] * x.mean(),
    "softmax": lambda x: x.softmax(0) * torch.arange(4),
    "split": lambda x: torch.mul(*x.chunk(2)),
    "passed_on": lambda x: x.contiguous().float().tanh() * x,
    "dropout": lambda x: F.dropout(x) * x,
    "written": written,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_paths_to_each_value_add_up_to_its_gradient(name):
    torch.manual_seed(0)
    x = torch.randn(4, requires_grad=True)
    steps, chain = chain_of(FUNCTIONS[name], x)
    paths = [path for turn in chain for path in turn.paths.values()]
    assert_close([path for path in paths if path.to.memory == steps[0].node.result.memory][-1].total, x.grad)
    for path in paths:
        if path.local is not None:
            (incoming,) = path.through.incoming.values()
            assert_close(incoming.flatten() @ path.local, path.gradient.flatten())
    assert any(path.local is not None for path in paths)


def test_the_local_derivative_is_known_where_no_gradient_comes_in():
    _, chain = chain_of(lambda x: x.square() * 0, torch.tensor(3.0, requires_grad=True))
    (path,) = chain[-1].paths.values()
    assert (path.local.item(), path.gradient.item()) == (6, 0)


def test_a_layer_is_one_turn_with_a_path_to_each_operand():
    layer, x = nn.Linear(40, 40), torch.randn(3, 40)
    _, (_, turn) = chain_of(layer, x)
    found = {value.name.rpartition(".")[2]: path for value, path in turn.paths.items()}
    assert_close(found["weight"].gradient, layer.weight.grad)
    assert_close(found["bias"].gradient, layer.bias.grad)
    assert len(found) == 2 and found["weight"].local is None


def test_a_custom_function_shows_its_own_derivative_and_is_not_called_again():
    calls = []

    class Straight(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(x)
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 0.5

    _, chain = chain_of(Straight.apply, torch.tensor(0.3, requires_grad=True))
    before = len(calls)
    assert [path.local.item() for path in chain[-1].paths.values()] == [0.5] and len(calls) == before


def test_a_target_brings_its_hooks_its_clearing_and_the_scaling_of_its_loss(nb):
    nb("""w = torch.tensor(2.0, requires_grad=True)
%immediate_on
for _ in range(2):
    if w.grad is not None:
        w.grad.zero_()
    h = w * 3
    h.register_hook(lambda gradient: gradient * 10)
    loss = h.square()
    (loss / 4).backward()""")
    explorer = nb("%explore loss")
    explorer._act("step_to", 99)
    assert f"grad {nb['w'].grad:.4g}<" in explorer.picture and "from before" not in explorer.picture
