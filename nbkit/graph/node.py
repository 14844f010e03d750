"""The two things that a graph is made of: values, and the nodes that make them.

A node points at its values and a value points at no node, so dropping old nodes frees them.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import torch

from nbkit import compat
from nbkit.graph.origin import Frame, Scope, Site
from nbkit.graph.primitives import get_attribute
from nbkit.graph.structure import leaves, replace, replace_deep

# A size is a number, a free size such as "batch" or "2*batch", or None where it depends on data.
Shape = tuple[int | str | None, ...]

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


class Live:
    """The way to the real tensor behind an input or a piece of state."""

    # The module attribute that holds it. Reading through this follows `model.to()` and reassignment.
    slot: tuple[torch.nn.Module, str] | None = None
    # Made by recorded ops, so that a startup graph can make it again.
    created = False
    # Made by the recorded code from Python data, so that each replay starts from a copy.
    constant = False
    # The values that a loader or a file may have made it from, out of the recorder's sight.
    behind: tuple[Value, ...] = ()
    # Still a graph-mode tensor: its startup has not run.
    pending = False
    # Its version when that startup had run.
    first_version: int | None = None

    def __init__(self, role: str, tensor: torch.Tensor | None) -> None:
        self.role = role  # "input", "placeholder", "parameter", "buffer" or "leaf"
        self.tensor = tensor
        # By optimizer or scheduler: what makes it start afresh when this is initialised again.
        self.restarts: dict[int, Callable[[], None]] = {}
        self._weak: Callable[[], torch.Tensor | None] = lambda: None

    def get(self) -> torch.Tensor | None:
        if self.slot:
            return get_attribute(*self.slot)
        return self._weak() if self.tensor is None else self.tensor

    def release(self) -> None:
        """Stop keeping the tensor alive."""
        if self.tensor is not None:
            self._weak, self.tensor = weakref.ref(self.tensor), None


class Value:
    """A tensor at one moment. With no dtype it is a free size, a hook's handle or a function."""

    # Most values need few of these, and recording is faster for each one that it does not set.
    name: str | None = None
    live: Live | None = None
    # For a view: whether its elements lie in order in memory.
    contiguous: bool | None = None
    # What immediate mode saw, while the budget for kept values lasts.
    kept: torch.Tensor | None = None
    gradient: torch.Tensor | None = None
    # The rest is the recorder's bookkeeping; see `record.tracker` and `record.infer`.
    held: Any = None  # the tensor, if it is a parameter or buffer
    weak: Callable[[], Any] | None = None  # or else a weak reference to it
    version: int | None = None  # torch's count of writes to it, when last seen
    large = False  # too large to keep
    suspect = False  # it holds a NaN or an infinity
    trouble: Any = None  # and if so, how many; see `explain.evidence`
    examples: tuple[Any, ...] | None = None  # its type at each example size
    placeholder: str | None = None  # a placeholder that it depends on
    vague = False  # a size behind it depends on data
    copied = False  # made by `deepcopy`
    declared = False  # named by `feed` or `trace`
    label: str | None = None  # for a free size: how it is written, such as "2*batch"
    passed: tuple[Any, ...] = ()  # the ops that returned it unchanged

    def __init__(self, shape: Shape, dtype: Any, device: Any, requires_grad: bool, site: Site) -> None:
        self.shape = shape
        self.dtype: torch.dtype | None = dtype
        self.device: torch.device | None = device
        self.requires_grad = requires_grad
        self.site = site
        self.memory = new_memory()

    def ref(self) -> Any:
        """The user's own tensor object, if it is alive. State is held; with no weak reference, it is the kept one."""
        if self.weak is not None:
            return self.weak()
        return self.kept if self.held is None else self.held

    def keep(self, tensor: torch.Tensor | None) -> None:
        """Keep another tensor, or none, without losing track of the user's."""
        if self.weak is None and self.kept is not None:
            self.weak = weakref.ref(self.kept)
        self.kept = tensor

    def peek(self) -> torch.Tensor | None:
        """The contents, if they are at hand without computing. State is given as it is now."""
        if self.live is not None and self.kept is None:
            return None if self.live.pending else self.live.get()
        tensor = self.ref() if self.kept is None else self.kept
        # A graph-mode tensor overrides dispatch, and has no contents.
        if not isinstance(tensor, torch.Tensor) or getattr(tensor, "has_no_value", False):
            return None
        return tensor if compat.version(tensor) == self.version else None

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


class Node:
    """One call: `result = func(*args, **kwargs)`, with a `Value` in place of each tensor."""

    kind = Kind.OP
    scope: Scope | None = None
    ambient = Ambient()
    # How many times this run had been at this site before: the loop iteration.
    repeat = 0
    # Autograd's counter just after the call.
    sequence = 0
    # The memories that it writes, and whether that wipes out what was there.
    writes: tuple[int, ...] = ()
    resets = False
    # Values that it uses without their being arguments: an optimizer's parameters, say.
    touches: tuple[Value, ...] = ()
    # Its result is its first argument, which `func` changes without returning it.
    returns_first = False
    # It calls the user's Python: a hook, a custom Function, a closure or a transformed function.
    opaque = False
    random = False
    # The random streams just before it drew, for trials to draw the same.
    draws: Any = None
    # Recorded in graph mode, so not computed; and the versions that its real operands had then.
    deferred = False
    versions: Any = None
    # Left out of listings and pictures.
    quiet = False
    # Recorded in case something uses it, and dropped if nothing does.
    optional = False
    live: Live | None = None
    guard: Guard | None = None
    reason: str | None = None
    # If it failed: the exception's type and message.
    error: str | None = None
    failed_name: str | None = None
    # NaNs and infinities in its result and in the gradients it passed back; see `explain.watch`.
    trouble: Any = None
    gradient_trouble: Any = None

    def __init__(
        self, op: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, site: Site
    ) -> None:
        self.op = op
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.result = result
        self.site = site

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        # A tuple, because a - b and b - a must draw differently.
        return (*leaves((self.args, self.kwargs), Value), *self.touches)

    @property
    def outputs(self) -> tuple[Value, ...]:
        result = self.result
        return (result,) if type(result) is Value else tuple(leaves(result, Value))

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
