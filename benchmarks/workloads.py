"""The workloads. Each gives a function of one tensor and an input for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Workload = tuple[nn.Module, torch.Tensor]
# A function that takes one step on a batch and its labels, with one of each.
Training = tuple[Callable[..., torch.Tensor], torch.Tensor, torch.Tensor]


class Chain(nn.Module):
    def __init__(self, length: int = 100) -> None:
        super().__init__()
        self.length = length

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(self.length):
            x = (x * 0.9 + 0.1).tanh()
        return x


class Logits(nn.Module):
    """A tensor in and a tensor out, which every peer accepts."""

    def __init__(self, **config: Any) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.gpt2 = GPT2LMHeadModel(GPT2Config(**config))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.gpt2(ids).logits


def load_libraries() -> None:
    """Once, so that no measurement has to."""
    import transformers

    transformers.logging.set_verbosity_error()
    Logits(n_embd=4, n_head=1, n_layer=1, vocab_size=2)


def chain() -> Workload:
    return Chain().eval(), torch.randn(8, 8)


def mlp() -> Workload:
    layers = [layer for _ in range(20) for layer in (nn.Linear(32, 32), nn.ReLU())]
    return nn.Sequential(*layers).eval(), torch.randn(8, 32)


def small_gpt2() -> Workload:
    return Logits(n_embd=64, n_head=4, use_cache=False).eval(), torch.randint(50257, (1, 16))


def cached_gpt2() -> Workload:
    """With so few words, the last layer no longer hides what the small ops cost."""
    return Logits(n_embd=64, n_head=4, vocab_size=1000).eval(), torch.randint(1000, (1, 16))


def gpt2() -> Workload:
    return Logits(use_cache=False).eval(), torch.randint(50257, (1, 64))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "chain": chain,
    "mlp": mlp,
    "small GPT-2": small_gpt2,
    "small GPT-2, cached": cached_gpt2,
    "GPT-2 124M": gpt2,
}


def adam_step() -> Training:
    """One Adam step of a 64-128-10 classifier on a batch of 64."""
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step, torch.randn(64, 64), torch.randint(10, (64,))


def step_by_hand() -> Training:
    """A character model as courses write it: five bare tensors, updated one by one, on a batch of 32."""
    shapes = [(27, 10), (30, 200), (200,), (200, 27), (27,)]
    parameters = [(torch.randn(shape) * 0.1).requires_grad_() for shape in shapes]
    table, w1, b1, w2, b2 = parameters

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        hidden = torch.tanh(table[x].view(-1, 30) @ w1 + b1)
        loss = nn.functional.cross_entropy(hidden @ w2 + b2, y)
        for p in parameters:
            p.grad = None
        loss.backward()
        lr = 0.1
        for p in parameters:
            p.data += -lr * p.grad
        return loss

    return step, torch.randint(27, (32, 3)), torch.randint(27, (32,))


TRAININGS: dict[str, Callable[[], Training]] = {"Adam step": adam_step, "step by hand": step_by_hand}

# Cells that have `x` and `array` of 4 MB, and a vector `w` that requires grad.
MEMORY = {
    "1,500 passes over 4 MB tensors": "for _ in range(1500):\n    h = (x * 2).relu(); total = h.sum()",
    "100 passes with a 4 MB array and a hook": (
        "def hooked():\n"
        "    h = x * w; mask = h.detach() + array\n"
        "    h.register_hook(lambda gradient: gradient * mask); h.sum().backward()\n"
        "for _ in range(100): hooked()"
    ),
    "Six 100 MB models, each dropped": (
        "for _ in range(6):\n"
        "    net = torch.nn.Linear(5000, 5000); net(torch.ones(1, 5000)).sum().backward()\n"
        "del net"
    ),
}
