import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbkit
from nbkit.replay import stepping


def by_name(steps):
    return {step.node.name: step for step in steps}


def test_steps_hold_eager_values_for_a_new_input(mode):
    def function(x):
        h = x.sin()
        top, where = h.max(0)
        return top, where

    fresh = torch.randn(5)
    first, second, third = nbkit.trace(function, torch.zeros(5), mode=mode).steps({"x": fresh})
    assert_close([first.value, second.value, third.value], [fresh, fresh.sin(), tuple(fresh.sin().max(0))])
    assert repr(second).startswith("<Step h = sin: float32 (5,) at test_steps.py, line")


def test_a_later_write_leaves_an_earlier_step_alone():
    _, doubled, written = nbkit.trace(lambda x: (x * 2).add_(1), torch.ones(1)).steps()
    assert (doubled.value.item(), written.value.item()) == (2, 3)


def test_stepping_through_training_gives_gradients_and_changes_nothing(nb, mode):
    nb(f"""%mode {mode}
model = nn.Linear(3, 1)
opt = torch.optim.SGD(model.parameters(), 0.1)
x = nbkit.feed("x", torch.ones(2, 3))
h = model(x)
loss = h.square().sum()
opt.zero_grad(); loss.backward(); opt.step()
%mode off""")
    fresh = torch.randn(2, 3)
    graph = nbkit.get_graph()
    found = by_name(graph.steps({"x": fresh}))
    h = nb["model"](fresh).detach()
    assert_close(found["h"].value, h)
    assert_close(found["h"].gradient, 2 * h)
    assert_close(found["model.weight"].gradient, 2 * h.T @ fresh)
    assert_close(by_name(graph.steps({"x": fresh}))["h"].value, h)


def test_a_step_has_the_gradient_of_this_trial_without_what_earlier_passes_left():
    w, x = torch.tensor(3.0, requires_grad=True), torch.tensor(2.0)
    with nbkit.mode("immediate"):
        (w * x).backward()
    assert by_name(nbkit.get_graph().steps({"x": 5.0}))["w"].gradient == 5
    assert w.grad == 2


def test_steps_repeat_the_recorded_draws():
    with nbkit.mode("immediate"):
        dropped = nn.Dropout()(torch.ones(50))
    assert_close(nbkit.get_graph(dropped).steps()[-1].value, dropped)


def test_a_failure_is_the_last_step():
    def function(x):
        product = x.relu() @ torch.ones(3)
        return product + 1

    *before, last = nbkit.trace(function, torch.zeros(3)).steps({"x": torch.zeros(4)})
    assert last.node.name == "product" and last.value is None and isinstance(last.error, nbkit.NodeError)
    assert [step.error for step in before] == [None] * 3


def test_a_result_too_large_to_keep_is_none_rather_than_the_recorded_one(monkeypatch):
    monkeypatch.setattr(stepping, "LARGEST", 16)
    found = nbkit.trace(torch.sum, torch.zeros(9)).steps({"x": torch.ones(9)})
    assert [step.value for step in found] == [None, 9]


def test_bad_feeds():
    graph = nbkit.trace(lambda x: -x, torch.zeros(3))
    with pytest.raises(nbkit.Refusal, match="no value named `z`"):
        graph.steps({"z": torch.zeros(3)})
    with pytest.raises(TypeError, match="`feed` maps names to tensors"):
        graph.steps([torch.zeros(3)])
