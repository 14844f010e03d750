"""The two things that a graph is made of: values, and the nodes that make them.

Neither changes once it is in a program: what a run saw is in a `Trace`. A node points at its values
and a value points at no node, so dropping old nodes frees them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import torch

from nbkit.graph.live import Live, Tracked
from nbkit.graph.origin import Frame, Scope, Site
from nbkit.graph.structure import leaves, replace, replace_deep

# A size is a number, a free size such as "batch" or "2*batch", or None where it depends on data.
Shape = tuple[int | str | None, ...]

# Each random stream is a generator or a device, with its state.
Streams = list[tuple[torch.Generator | torch.device, torch.Tensor]]

# Tensors that share storage share a memory number. The gradient of memory m is memory -m.
new_memory = itertools.count(1).__next__
# Gradient hooks count as writes to this memory, which every backward pass reads.
HOOKS = 0


class Kind(StrEnum):
    INPUT = "input"  # hands over an input or a piece of state: see `Node.live`
    OP = "op"  # computes
    SIZE = "size"  # reads a free size, or does arithmetic on one
    GUARD = "guard"  # checks that Python would read what it read when recorded
    BACKWARD = "backward"
    UPDATE = "update"  # calls an optimizer or a scheduler, or clears gradients
    SETTING = "setting"  # seeds, calls train() or eval(), or sets a module's attribute
    LOST = "lost"  # stands for something that cannot be replayed: see `Node.reason`


class Ambient(NamedTuple):
    """The settings that change what an op does without being its arguments."""

    grad: bool = True
    inference: bool = False
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    default_dtype: torch.dtype = torch.float32


USUAL = Ambient()


class Value:
    """A tensor at one moment. With no dtype it is a free size, a hook's handle or a function."""

    name: str | None = None
    # For an input or a piece of state: the way to the real tensor.
    live: Live | None = None
    # For a view: whether its elements lie in order in memory.
    contiguous: bool | None = None
    # A placeholder that it depends on.
    placeholder: str | None = None
    # Named by `feed` or `trace`.
    declared = False
    # For a free size: how it is written, such as "2*batch".
    label: str | None = None

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype | None,
        device: torch.device | None,
        requires_grad: bool,
        site: Site,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.requires_grad = requires_grad
        self.site = site
        self.memory = new_memory()
        self.tracked = Tracked()

    @property
    def is_weight(self) -> bool:
        """Whether it is a parameter, a buffer or a leaf that requires grad."""
        return self.live is not None and self.live.role in ("parameter", "buffer", "leaf")

    @property
    def has_free_size(self) -> bool:
        return any(isinstance(size, str) for size in self.shape)

    def copy(self, **changes: object) -> Value:
        """The same value under another name, say. A `Trace` takes the two for one."""
        value = Value.__new__(Value)
        value.__dict__.update(self.__dict__, **changes)
        return value

    def __repr__(self) -> str:
        return f"<{self.name or 'value'} {type_text(self)}>"


@dataclass(frozen=True)
class Guard:
    """What Python read. The guard's node reads it again, and a replay refuses if it differs."""

    what: str  # "value", "size", "layout", "gradient" (whether there is one) or "failure"
    expected: Any
    # The variables that a branch on it could change, though no node was recorded after it.
    at_stake: frozenset[str] = frozenset()


class Built(NamedTuple):
    """An argument that each replay builds anew: a function whose closure holds tensors."""

    func: Callable[..., Any]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Returning:
    """The function of a node that `returns_first`, made to return that argument."""

    func: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.func(*args, **kwargs)
        return args[0]


def fill(template: Any, lookup: Callable[[Value], Any]) -> Any:
    """The real arguments for a node's `args` or `kwargs`."""

    def real(item: Value | Built) -> Any:
        return item.func(*fill(item.args, lookup)) if isinstance(item, Built) else lookup(item)

    return replace(template, (Value, Built), real)


def values_in(template: Any) -> list[Value]:
    """The values in what a traced call took or returned."""
    found: list[Value] = []
    replace_deep(template, Value, found.append)
    return found


def paired(template: Any, result: Any) -> Iterator[tuple[Value, Any]]:
    """Each value of a node's `result`, with the real object in its place."""
    if type(template) is Value:
        yield template, result
    elif isinstance(template, dict):
        for key, item in template.items():
            yield from paired(item, result[key])
    elif isinstance(template, (tuple, list)):
        for item, part in zip(template, result):
            yield from paired(item, part)


class Node:
    """One call: `result = func(*args, **kwargs)`, with a `Value` in place of each tensor."""

    kind = Kind.OP
    # The memories that it writes, and whether that wipes out what was there.
    writes: tuple[int, ...] = ()
    resets = False
    # Values that it uses without their being arguments: an optimizer's parameters, say.
    touches: tuple[Value, ...] = ()
    # Its result is its first argument, which `func` changes without returning it.
    returns_first = False
    # It calls the user's Python: a hook, a custom Function, a closure or a transformed function.
    opaque = False
    # It talks to other processes, which wait for it: pruning keeps it, and no trial runs it.
    sends = False
    random = False
    # The random streams just before it drew, for trials to draw the same. Graph mode leaves the
    # list empty until the first trial.
    draws: Streams | None = None
    # Recorded in graph mode, so not computed; and the versions that its real operands had then.
    deferred = False
    versions: dict[Tracked, int] | None = None
    # Left out of listings and pictures.
    quiet = False
    # Recorded in case something uses it, and dropped if nothing does.
    optional = False
    live: Live | None = None
    guard: Guard | None = None
    reason: str | None = None
    # If the recorded call failed: the exception's type and message.
    error: str | None = None
    failed_name: str | None = None

    def __init__(
        self, op: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, site: Site
    ) -> None:
        self.op = op
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.result = result
        self.site = site
        self.scope: Scope | None = None
        self.ambient = USUAL
        # How many times this run had been at this site before: the loop iteration.
        self.repeat = 0

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        # A tuple, because a - b and b - a must draw differently.
        return (*leaves((self.args, self.kwargs), Value), *self.touches)

    @property
    def outputs(self) -> tuple[Value, ...]:
        result = self.result
        return (result,) if type(result) is Value else () if result is None else tuple(leaves(result, Value))

    @property
    def tensors(self) -> list[Value]:
        """The distinct operands that are tensors."""
        return [value for value in dict.fromkeys(self.inputs) if value.dtype is not None]

    @property
    def name(self) -> str | None:
        return next((value.name for value in self.outputs if value.name), self.failed_name)

    @property
    def shape(self) -> Shape | None:
        return tuple(self.outputs[0].shape) if self.outputs else None

    @property
    def dtype(self) -> torch.dtype | None:
        return self.outputs[0].dtype if self.outputs else None

    @property
    def module(self) -> str | None:
        return self.scope.module.path if self.scope else None

    @property
    def stack(self) -> tuple[Frame, ...]:
        return self.site.frames

    @property
    def source(self) -> Frame:
        return self.site.source

    def copy(self, **changes: Any) -> Node:
        """Nodes are shared between graphs, so a pass changes a copy."""
        node = Node.__new__(Node)
        node.__dict__.update(self.__dict__, **changes)
        node.__dict__.pop("inputs", None)
        return node

    def with_values(self, change: Callable[[Value], Value]) -> Node:
        """A copy with `change(value)` in place of each operand and result."""
        args, kwargs, touches, result = replace(
            (self.args, self.kwargs, self.touches, self.result), Value, change
        )
        return self.copy(args=args, kwargs=kwargs, touches=touches, result=result)

    def __repr__(self) -> str:
        return f"<Node {f'{self.name} = ' if self.name else ''}{self.op} at {self.source}>"


def input_node(value: Value, live: Live) -> Node:
    node = Node(live.role, None, (), {}, value, value.site)
    node.kind, node.live = Kind.INPUT, live
    return node


def lost_node(value: Value | None, site: Site, reason: str) -> Node:
    node = Node("lost", None, (), {}, value, site)
    node.kind, node.reason = Kind.LOST, reason
    return node


def shape_text(shape: Shape) -> str:
    """
    >>> shape_text(("batch", None, 10)), shape_text((3,))
    ('(batch, ?, 10)', '(3,)')
    """
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"({', '.join(sizes)}{',' if len(sizes) == 1 else ''})"


def dtype_text(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def type_text(value: Value) -> str:
    """Such as `float32 (batch, 10)`, with the device if that is not the CPU."""
    if value.dtype is None:
        return ""
    device = f" on {value.device}" if value.device is not None and value.device.type != "cpu" else ""
    return f"{dtype_text(value.dtype)} {shape_text(value.shape)}{device}"
