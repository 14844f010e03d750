"""The shortcut makes the nodes that the full path makes, and notes the same about them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbkit
from nbkit.api import workspaces
from nbkit.graph.node import Node, Value
from nbkit.graph.structure import replace
from nbkit.graph.trails import Contents
from nbkit.record import modes, shortcut
from nbkit.record.immediate import Immediate


def arithmetic(x, w):
    y = (x * 2 + 1).tanh() @ w
    z = torch.cat([y, y.exp()], dim=-1)
    return F.layer_norm(z, z.shape[-1:], weight=z[0], eps=1e-3).sum(0, keepdim=True).argmax()


def views(x, w):
    rows = x.view(x.size(0), -1)[..., 1:][None, :, ::2].transpose(0, 1)
    first, second = (x @ w).split(len(x) // 2)
    same = first.contiguous().to(x.dtype).float()
    return (
        rows.reshape(-1),
        w.t()[0].detach(),
        w.data,
        same.view_as(second),
        x[torch.tensor([0, 1])],
        x.T.data,
    )


def reads(x, w):
    rows, columns = x.shape
    y = x.new_zeros(rows, columns) + x.size(-1) + x.dim() + w.shape[0] + w.dim() + x.numel()
    part = y[: 1 + int(y[0, 0].item()) % 2]
    return part.shape, part.dtype, part.device, part.is_contiguous(), part.requires_grad, part.sum().item()


def writes(x, w):
    y = x * 1
    y += 1
    y[0] = y[1]
    y.view(-1).mul_(2).add_(y.view(-1), alpha=0.5)
    F.relu(y, inplace=True)
    y.unsqueeze_(0)
    h = x @ w
    h.relu_()
    y += h
    return y, torch.add(x, 1, out=torch.empty_like(x))


def update_by_hand(x, w):
    w.grad = None
    (x @ w).square().mean().backward()
    w.data += -0.01 * w.grad
    w.data.add_(w.grad.data, alpha=-0.01)
    w.data = w.data * 0.99
    with torch.no_grad():
        w -= 0.01 * w.grad
    w.grad.zero_()


def layers(x, w):
    torch.manual_seed(0)
    y = F.dropout(F.dropout(x, 0.5, training=False), 0.5) @ w
    heads = y.view(1, 1, *y.shape)
    y = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.0, is_causal=True)
    return nn.Identity()(y).softmax(-1)


def settings(x, w):
    with torch.no_grad():
        a = (x @ w).t()
    with torch.inference_mode():
        b = (a + 1).t().add_(1)
    with torch.autocast("cpu"):
        c = x @ w
    return b, c, torch.ones(2, requires_grad=True) * 2, torch.from_numpy(np.ones(2)) * 2, x.to_sparse() * 2


def in_place_layers(x, w):
    ids = torch.zeros(len(x), dtype=torch.long)
    h = F.relu(F.embedding(ids, w) + x, inplace=True)
    means, variances = torch.zeros(len(x)), torch.ones(len(x))
    for training in (False, True):
        h = F.batch_norm(h, means, variances, training=training)
    shared = x * 2
    shared.numpy()[0] = 0
    ids += 1
    return (h + shared).contiguous().contiguous(), x * 3


def nans(x, w):
    root = (x - 1).sqrt()
    carried = root.t()[1:] * 2
    with torch.no_grad():
        y = x * 0
        y /= y
    w.data.view(-1)[:1].div_(0.0).nan_to_num_(posinf=1.0, neginf=1.0)
    try:
        x @ w[:1]
    except RuntimeError:
        return carried


def described(program, size):
    """The nodes of three passes as plain data, with values, memories and sites numbered in order."""
    torch.manual_seed(0)
    nbkit.workspace().reset()
    x, w = torch.rand(size, size), torch.rand(size, size).requires_grad_()
    with nbkit.mode("immediate"):
        results = [program(x, w) for _ in range(3)]
    recording, numbers = workspaces.recording_of(), {}

    def number(item):
        return numbers.setdefault(item, len(numbers))

    def memory(m):
        return m > 0, number(abs(m))

    def value(v):
        fields = {name: getattr(v, name) for name in {*vars(v), *FIELDS[Value]} - {"tracked"}}
        trouble = recording.trace.trouble(v)
        seen = (trouble.nans, trouble.born, v.tracked.large, bool(v.live or v.tracked.sequence))
        return fields | {
            "id": number(v),
            "memory": memory(v.memory),
            "site": number(v.site),
            "live": v.live and v.live.role,
            "seen": seen,
            "kept": v.tracked.kept is not None,
        }

    def node(n):
        fields = {name: getattr(n, name) for name in {*vars(n), *FIELDS[Node]} - {"inputs", "live", "func"}}
        fields |= {"site": number(n.site), "scope": number(n.scope), "draws": bool(n.draws)}
        fields |= {"writes": [*map(memory, n.writes)], "func": getattr(n.func, "__name__", None)}
        if n.guard and isinstance(n.guard.expected, Contents):
            fields["guard"] = repr(n.guard.expected.get())
        return replace(dict(sorted(fields.items())), Value, value)

    del results
    return [node(n) for n in recording.nodes]


FIELDS = {
    kind: {name for name, item in vars(kind).items() if name[0] != "_" and not hasattr(item, "__get__")}
    for kind in (Node, Value)
}


@pytest.mark.parametrize("size", [6, 140], ids=["small", "large"])
@pytest.mark.parametrize(
    "program", [arithmetic, views, reads, writes, update_by_hand, layers, in_place_layers, settings, nans]
)
def test_the_shortcut_records_what_the_full_path_does(program, size, monkeypatch):
    handed_back = []
    dispatch = Immediate.dispatch
    monkeypatch.setattr(Immediate, "dispatch", lambda *args: handed_back.append(1) or dispatch(*args))
    monkeypatch.setattr(shortcut, "WAYS", {})
    learning = described(program, size)
    handed_back.clear()
    learned, few = described(program, size), len(handed_back)
    handed_back.clear()
    monkeypatch.setattr(modes, "Shortcut", Immediate)
    full = described(program, size)
    assert few < len(handed_back)
    for recorded in (learning, learned):
        assert [n["op"] for n in recorded] == [n["op"] for n in full]
        for ours, theirs in zip(recorded, full):
            assert ours == theirs
