"""Saving and restoring random streams, on any device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from nbkit.graph.node import Kind, Node, Streams
from nbkit.observe.observer import Observer

_CPU = torch.device("cpu")


def sources(node: Node) -> list[Any]:
    """The streams that a node can draw from."""
    if node.draws and node.kind is not Kind.SETTING:
        return [source for source, _ in node.draws]
    if generators := [a for a in (*node.args, *node.kwargs.values()) if isinstance(a, torch.Generator)]:
        return generators
    devices = [value.device for value in (*node.inputs, *node.outputs) if value.device is not None]
    if node.kind is Kind.SETTING:
        # `torch.manual_seed` seeds every device.
        devices += _accelerators()
    elif node.kwargs.get("device") is not None:
        devices.append(torch.device(node.kwargs["device"]))
    elif not devices:
        devices.append(torch.get_default_device())
    return [device for device in dict.fromkeys([_CPU, *devices]) if device.type != "meta"]


def _accelerators() -> list[torch.device]:
    """The ones in use, since asking another for its state would start it."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None or not getattr(torch.get_device_module(kind), "is_initialized", lambda: True)():
        return []
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]


def of_nodes(nodes: Iterable[Node]) -> list[Any]:
    return list(dict.fromkeys(source for node in nodes if node.random for source in sources(node)))


def save(streams: Iterable[torch.Generator | torch.device]) -> Streams:
    return [(source, _state(source)) for source in streams]


def restore(saved: Streams) -> None:
    for source, state in saved:
        if isinstance(source, torch.Generator):
            source.set_state(state)
        elif source.type == "cpu":
            torch.default_generator.set_state(state)
        else:
            torch.get_device_module(source).set_rng_state(state, source)


def moved(saved: Streams) -> bool:
    return not all(torch.equal(state, _state(source)) for source, state in saved)


@contextlib.contextmanager
def untouched(streams: Iterable[Any]) -> Iterator[None]:
    """Leave the streams as they were found."""
    saved = save(streams)
    try:
        yield
    finally:
        restore(saved)


def repeat(node: Node) -> None:
    """Set the streams so that a node draws what it drew before. Graph mode's nodes begin now."""
    if node.draws:
        restore(node.draws)
    elif node.draws is not None:
        node.draws.extend(save(sources(node)))


def draws(node: Node) -> bool:
    """Seeding also counts as `random`."""
    return node.random and node.kind is not Kind.SETTING


class SameDraws(Observer):
    """Makes each node draw what it drew when it was recorded."""

    selection = "draws"

    def wants(self, node: Node) -> bool:
        return draws(node)

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        repeat(node)


def _state(source: Any) -> torch.Tensor:
    if isinstance(source, torch.Generator):
        return source.get_state()
    if source.type == "cpu":
        return torch.default_generator.get_state()
    return torch.get_device_module(source).get_rng_state(source)
