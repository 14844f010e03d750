"""Declaring inputs."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbkit.graph.live import Live
from nbkit.graph.node import Value, input_node
from nbkit.record import modes
from nbkit.record.deferred.tensors import Unknowable
from nbkit.record.recording import Recording
from nbkit.record.sizes import propagate
from nbkit.record.sizes.examples import WORLDS, Meta
from nbkit.replay.feeds import as_tensor


def placeholder(name: str, shape: Sequence[int | str], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """An input with no value yet. A string in `shape` is a free size.

    >>> import nbkit
    >>> with nbkit.mode("graph"):
    ...     print(nbkit.placeholder("x", ("batch", 64)).relu())
    tensor(shape=(batch, 64), dtype=float32, not computed)
    """
    _check_name(name)
    if not isinstance(shape, (tuple, list)) or not all(map(_is_size, shape)):
        raise TypeError(
            f'A shape is a tuple of sizes and names for free ones, like ("batch", 64); got {shape!r}.'
        )
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"The dtype of a placeholder is one of torch's, like torch.long; got {dtype!r}.")
    recording = modes.current().recording
    with modes.paused():
        value = Value((), dtype, torch.get_default_device(), False, recording.stack.site(_caller()))
        meta = Meta((-1,), (), dtype, torch.get_default_device())
        sizes = [recording.free_sizes.declare(s) if isinstance(s, str) else [s] * WORLDS for s in shape]
        propagate.settle(
            recording, value, [meta.resized([s[w] for s in sizes]) for w in range(WORLDS)], False
        )
        value.shape, value.name, value.placeholder = tuple(shape), name, name
        value.live = Live("placeholder", None)
        tensor = Unknowable(value, lambda tensor: modes.make_real(recording, tensor))
        recording.tracker.bind(tensor, value)
        recording.append(input_node(value, value.live))
    recording.tracker.names[name] = value
    return tensor


def feed(name: str, value: Any, dynamic: Mapping[int, str] | None = None) -> torch.Tensor:
    """Name a tensor, array or list as an input, and return the tensor. `dynamic` frees sizes.

    >>> import nbkit
    >>> nbkit.feed("x", [[1.0, 2.0]], dynamic={0: "batch"})
    tensor([[1., 2.]])
    """
    _check_name(name)
    with modes.paused():
        return add_input(modes.current().recording, name, as_tensor(name, value), dynamic)


def add_input(
    recording: Recording, name: str, tensor: torch.Tensor, dynamic: Mapping[int, str] | None
) -> torch.Tensor:
    tracker, site = recording.tracker, recording.stack.site(_caller())
    known = tracker.known(tensor)
    if known is not None and known.placeholder:
        raise ValueError(
            f"`{name}` depends on the placeholder `{known.placeholder}`, so it has no value to feed."
        )
    if known is not None and hasattr(tensor, "has_no_value"):
        tensor.realize(tensor)  # type: ignore[attr-defined]
    if dynamic is not None and not isinstance(dynamic, Mapping):
        raise TypeError(f'`dynamic` maps dimensions to names, like {{0: "batch"}}; got {dynamic!r}.')
    for dim, size in (dynamic or {}).items():
        if (
            not isinstance(dim, int)
            or not -tensor.dim() <= dim < tensor.dim()
            or not isinstance(size, str)
            or not size
        ):
            raise ValueError(
                f'`dynamic` maps dimensions to names, like {{0: "batch"}}; got {dim!r}: {size!r}, '
                f"and `{name}` has {tensor.dim()} dimensions."
            )
    # One tensor under two names is two inputs, which can be fed apart.
    if known is not None and known.declared and known.name != name:
        tensor = tensor.view_as(tensor)
    value = tracker.add_input(tensor, site, "input", name)
    value.declared = True
    if dynamic:
        meta, free = Meta.of(tensor), {dim % tensor.dim(): size for dim, size in dynamic.items()}
        declare = recording.free_sizes.declare
        sizes = [declare(free[d], n) if d in free else [n] * WORLDS for d, n in enumerate(meta.shape)]
        value.tracked.examples = tuple(
            meta.resized([size[world] for size in sizes]) for world in range(WORLDS)
        )
        value.shape = tuple(free.get(dim, size) for dim, size in enumerate(meta.shape))
    tracker.names[name] = value
    return tensor


def _caller() -> Any:
    return sys._getframe(2)


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"An input's name is a string that is not empty; got {name!r}.")


def _is_size(size: Any) -> bool:
    return bool(size) if isinstance(size, str) else type(size) is int and size >= 0
