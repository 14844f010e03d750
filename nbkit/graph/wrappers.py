"""Seeing through the objects that frameworks put around an optimizer."""

from __future__ import annotations

from torch.optim import Optimizer


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer that does the work.

    One that shares its state and groups with an optimizer that it holds only passes calls on, unless it
    has numbers of its own: a counter, or a rate at which it averages.

    >>> import torch
    >>> plain = torch.optim.SGD([torch.zeros(1)])
    >>> unwrapped(plain) is plain
    True
    """
    attributes = vars(optimizer).values()
    inner = next((item for item in attributes if isinstance(item, Optimizer)), None)
    if inner is None or any(type(item) in (int, float) for item in attributes):
        return optimizer
    shared = all(getattr(optimizer, name, None) is getattr(inner, name) for name in ("state", "param_groups"))
    return unwrapped(inner) if shared else optimizer
