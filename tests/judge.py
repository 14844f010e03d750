"""Let torch judge: run a cell again and again eagerly, and compare replays of its recording with that."""

import textwrap

import torch
from torch.testing import assert_close

import nbkit

PRELUDE = """\
import copy, math, numpy as np, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
"""


def draw(rows, seed):
    torch.manual_seed(seed)
    x = torch.randn(rows, 6)
    torch.manual_seed(seed + 50)
    return x


def observe(out, variables, watched):
    """The result, the random stream, and all the state that the set-up made."""
    seen = {"out": out, "stream": torch.get_rng_state()}
    for name in watched:
        item = variables[name]
        if isinstance(item, torch.Generator):
            seen[name] = item.get_state()
            continue
        tensors = item.state_dict(keep_vars=True) if isinstance(item, torch.nn.Module) else {"": item}
        for key, tensor in tensors.items():
            if torch.nn.parameter.is_lazy(tensor):
                continue
            seen[f"{name}.{key}"] = tensor
            if tensor.is_leaf and tensor.grad is not None:
                seen[f"{name}.{key}.grad"] = tensor.grad
    return {key: tensor.detach().clone() for key, tensor in seen.items()}


def state_names(variables):
    kinds = (torch.nn.Module, torch.Tensor, torch.Generator)
    return [name for name, item in variables.items() if isinstance(item, kinds) and name[0] != "_"]


def judge(nb, mode, setup, body, rows=4, free=False):
    """Record `body` on 4 rows. Three replays on `rows` must do what eager does, and a trial nothing."""
    setup, body = PRELUDE + textwrap.dedent(setup), textwrap.dedent(body)
    rounds = [(4, 1)] * (mode == "immediate") + [(rows, seed) for seed in (2, 3, 4)]
    eager = {"__name__": "__main__"}
    exec(setup, eager)
    watched, expected = state_names(eager), []
    for size, seed in rounds:
        eager["x"] = draw(size, seed)
        exec(body, eager)
        expected.append(observe(eager["out"], eager, watched))

    variables = nb.shell.user_ns
    nb(setup)
    nb["x"] = draw(4, 1)
    before = observe(torch.zeros(()), variables, watched)
    nb(f"%mode {mode}")
    if free:
        nb("x = nbkit.feed('x', x, dynamic={0: 'batch'})")
    nb(body)
    nb("%mode off")
    if mode == "immediate":
        assert_close(observe(nb["out"], variables, watched), expected.pop(0), rtol=0, atol=0)
    else:
        assert_close(observe(torch.zeros(()), variables, watched), before, rtol=0, atol=0)
    graph = nbkit.get_graph()
    graph._program.lint()
    for (size, seed), want in zip(rounds[-3:], expected):
        x = draw(size, seed)
        before = observe(x, variables, watched)
        graph.run({"x": x}, "out", trial=True)
        assert_close(observe(x, variables, watched), before, rtol=0, atol=0)
        assert_close(observe(graph.run({"x": x}, "out"), variables, watched), want)
    return graph
