"""The op table binds arguments by name, however a call was spelled, and knows what torch's ops do."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import nbkit
from nbkit.graph.ops import Family, arguments, describe, facts, is_a, plain, with_arguments


def last_node(call):
    return nbkit.trace(call, torch.ones(2, 3)).nodes[-1]


@pytest.mark.parametrize(
    "call, expected",
    [
        (lambda x: x.softmax(-1), {"dim": -1}),
        (lambda x: torch.softmax(input=x, dim=1), {"dim": 1}),
        (lambda x: F.softmax(x, 0), {"dim": 0}),
        (lambda x: torch.ops.aten.softmax.int(x, 1), {"dim": 1}),
        (lambda x: x.sum(axis=1, keepdims=True), {"dim": 1, "keepdim": True}),
        (lambda x: x.sum((0, 1)), {"dim": (0, 1), "keepdim": False}),
        (lambda x: x.max(1)[0], {"dim": 1}),
        (lambda x: x.std(1), {"dim": 1}),
        (lambda x: torch.cat([x, x]), {"dim": 0}),
        (lambda x: x.view(3, 2), {"size": (3, 2)}),
        (lambda x: x.permute(1, 0), {"dims": (1, 0)}),
        (lambda x: x.to(torch.float64), {"dtype": torch.float64}),
        (lambda x: x.where(x > 0, 7), {"other": 7}),
        (lambda x: x[1], {"index": 1}),
        (lambda x: 2 - x, {"other": 2}),
        (lambda x: x * 3, {"other": 3}),
        (lambda x: torch.einsum("ab,ab->a", x, x), {"equation": "ab,ab->a"}),
        (lambda x: torch.dropout(x, 0.5, train=True), {"p": 0.5, "training": True}),
        (lambda x: F.conv1d(x, torch.ones(1, 2, 1), padding="same"), {"padding": "same", "groups": 1}),
        (lambda x: F.max_pool1d(x, 2), {"kernel_size": 2}),
        (lambda x: F.cross_entropy(x, torch.tensor([0, 1])), {"ignore_index": -100}),
    ],
)
def test_arguments_are_bound_by_name(call, expected):
    found = arguments(last_node(call))
    assert {name: found[name] for name in expected} == expected


def test_both_spellings_of_backward_have_outputs():
    w = torch.ones(3, requires_grad=True)
    for backward in (torch.Tensor.backward, torch.autograd.backward):
        found = arguments(last_node(lambda x: backward(x * w, x)))  # noqa: B023
        assert found["outputs"] is not None and found["grad_outputs"].name == "x"


def test_an_argument_is_changed_where_it_was_passed():
    by_position = with_arguments(last_node(lambda x: torch.dropout(x, 0.5, True)), training=False)
    by_keyword = with_arguments(last_node(lambda x: torch.dropout(x, 0.5, train=True)), training=False)
    assert by_position.args[2] is False and by_keyword.kwargs == {"train": False}


def test_spellings_share_a_family_and_keep_their_symbol():
    node = last_node(lambda x: x.clone().sub_(1))
    assert (plain(node), facts(node).symbol) == ("sub", "-=")
    assert is_a(node, Family.MOVE | Family.BY_ELEMENT) and not is_a(node, Family.MOVE)


def test_every_function_that_a_mode_can_see_is_known():
    functions = [f for group in torch.overrides.get_overridable_functions().values() for f in group]
    assert [f for f in functions if not describe(f).known] == []


def test_no_op_of_torchs_writes_or_draws_more_than_the_table_says():
    script = Path(__file__).with_name("op_sweep.py")
    output = subprocess.run([sys.executable, script, "3"], capture_output=True, text=True, check=True).stdout
    seen = json.loads(output.splitlines()[-1])
    assert seen.get("unknown writes", []) == seen.get("unknown draws", []) == []
    assert len(seen["ran"]) > 1500 and len(seen["wrote"]) > 250 and len(seen["drew"]) > 50
