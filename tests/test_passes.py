"""Constant folding, merging, and running through torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nbkit
from nbkit import compat


def ops(graph):
    return [node.op for node in graph.nodes]


def test_folding_leaves_draws_and_written_tensors_alone(mode):
    def function(x):
        total = torch.zeros(2)
        total += x * torch.arange(2.0).exp()
        return total + torch.rand(2) * 0, torch.ones(2) * 2

    graph = nbkit.trace(function, torch.zeros(2), mode=mode).simplify(merge=False)
    assert ops(graph) == ["input", "zeros", "constant", "mul", "add_", "rand", "mul", "add", "constant"]
    for _ in range(2):
        results = graph(torch.ones(2))
        assert_close(results, function(torch.ones(2)))
        results[1].zero_()


def test_merging_respects_writes_draws_and_the_types_of_numbers(mode):
    def function(x):
        a, b = x.cos().sum(), x.cos().sum()
        x += 1
        return a, b, x.cos().sum(), torch.rand(2), torch.rand(2), x.long() * 1, x.long() * 1.0

    graph = nbkit.trace(function, torch.zeros(2), mode=mode).simplify(fold=False)
    assert [ops(graph).count(op) for op in ("cos", "rand", "long", "mul")] == [2, 2, 1, 2]
    torch.manual_seed(1)
    got = graph(torch.ones(2))
    torch.manual_seed(1)
    assert_close(got, function(torch.ones(2)))


def test_a_merged_value_cannot_be_fed():
    x = torch.ones(2)
    with nbkit.mode("graph"):
        a, b = x.sin(), x.sin()
        c = a + b
    with pytest.raises(nbkit.Refusal, match="`b` was merged"):
        nbkit.get_graph().simplify().run({"b": x})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
def test_numbers_in_arithmetic_give_eagers_bits_whatever_is_fed(dtype):
    def function(x):
        return x * 0.9, x / 3, x + 16_777_217, x - 1e-3

    x = (torch.randn(1000) * 9).to(dtype)
    assert_close(nbkit.trace(function, torch.ones(1000))(x), function(x), rtol=0, atol=0)


@pytest.mark.skipif(not compat.has_compiler(), reason="torch.compile needs a C++ compiler")
def test_a_compiled_step_trains_as_eager_does_and_names_a_failing_node():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 1))
        opt = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            opt.zero_grad()
            loss = F.softplus(model(x)).mean()
            loss.backward()
            opt.step()
            return loss

        return model, step

    x = torch.randn(5, 3)
    eager, step = build()
    wanted = [step(x) for _ in range(3)]
    model, step = build()
    compiled = nbkit.trace(step, x, mode="graph").compile()
    assert_close([compiled(x) for _ in range(3)], wanted)
    assert_close(model.state_dict(), eager.state_dict())
    with pytest.raises(nbkit.NodeError) as failure:
        compiled(torch.ones(5, 2))
    assert (failure.value.node.op, failure.value.node.module) == ("linear", "model.0")


def test_compile_says_when_there_is_no_compiler():
    from torch._inductor import config

    graph = nbkit.trace(torch.sin, torch.ones(2))
    with (
        config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(nbkit.Refusal, match=r"needs a C\+\+"),
    ):
        graph.compile()
