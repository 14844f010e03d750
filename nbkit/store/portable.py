"""What can leave the process, as a file or as an export, and the refusals for what cannot."""

from __future__ import annotations

import contextlib
import keyword
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from nbkit import compat
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node
from nbkit.graph.program import Program
from nbkit.graph.step import resume
from nbkit.replay.initialise import start_waiting
from nbkit.store import allowed

_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.complex128}


class NotPortable(Exception):
    """Says why something cannot be written down; `at` adds the line."""


@contextlib.contextmanager
def at(node: Node, method: str) -> Iterator[None]:
    try:
        yield
    except NotPortable as reason:
        raise Refusal(f"`{method}` cannot express {node.site.quote()}\nThe reason: {reason}.") from None


def make_state(program: Program) -> None:
    """State from graph mode has no contents until its startup has run."""
    start_waiting(program, list(program.producer))


def check_node(node: Node) -> None:
    if node.kind is Kind.LOST:
        raise NotPortable(node.reason)
    if node.opaque:
        raise NotPortable(
            f"`{node.op}` runs Python of its own (a hook, a custom Function, a closure or a transformed "
            "function). Prune the graph to results that do not need it, or write it with torch's own ops"
        )


def function_name(node: Node, func: Any) -> str:
    # A library may have swapped one of torch's initialisers, whose own code then passes on the substitute.
    if node.stack and node.stack[-1].file == torch.nn.init.__file__ and node.stack[-1].function == node.op:
        func = getattr(torch.nn.init, node.op)
    if func is resume:
        raise NotPortable(
            f"the step carries `{node.inputs[0].name or 'its result'}` from run to run. `save` can keep that"
        )
    if (name := allowed.name_of(func)) is None:
        raise NotPortable(f"`{node.op}` is not among the torch functions that nbkit knows to be plain ops")
    return name


def contents(node: Node, differentiated: bool) -> torch.Tensor | None:
    """The tensor behind an input node. None for a placeholder, and for one that is gone."""
    assert node.live is not None
    if (tensor := node.live.get()) is None:
        return None
    # Any use makes a graph-mode tensor real.
    tensor.detach()
    subject = f"`{node.name}`" if node.name else "a tensor there"
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise NotPortable(f"{subject} is a {type(tensor).__name__}, whose behaviour is not data")
    if differentiated and any(compat.gradient_hooks(tensor)):
        raise NotPortable(f"{subject} has a gradient hook, which is your own Python. Remove the hook first")
    if differentiated and not tensor.is_leaf and node.result.requires_grad:
        raise NotPortable(
            f"the backward pass goes on through {subject} into ops that this graph does not have. "
            "Record those too, or detach it"
        )
    return tensor


def differentiates(program: Program) -> bool:
    return any(node.kind is Kind.BACKWARD for node in program.nodes)


def check_object(target: Any) -> None:
    """An optimizer, a scheduler, or a module whose `zero_grad` is called, must be torch's own."""
    kind = type(target)
    if isinstance(target, torch.nn.Module):
        owner = next(base for base in kind.__mro__ if "zero_grad" in vars(base))
        if owner is not torch.nn.Module:
            raise NotPortable(f"`{kind.__name__}` has a `zero_grad` of its own")
    elif isinstance(target, torch.optim.Optimizer):
        if kind.__name__ not in allowed.OPTIMIZERS or kind is not getattr(torch.optim, kind.__name__, None):
            raise NotPortable(f"`{kind.__name__}` is not among these: {', '.join(allowed.OPTIMIZERS)}")
        if compat.has_own_step(target):
            raise NotPortable(f"the `step` of this `{kind.__name__}` has hooks, or was replaced")
    elif hasattr(target, "lr_lambdas"):
        raise NotPortable(f"this `{kind.__name__}` holds a function of yours")
    elif kind.__name__ not in allowed.SCHEDULERS or kind is not getattr(lr_scheduler, kind.__name__):
        raise NotPortable(f"`{kind.__name__}` is not among these: {', '.join(allowed.SCHEDULERS)}")
    elif any(callable(item) for key, item in vars(target).items() if key != compat.OWN_SCALE_FUNCTION):
        raise NotPortable(f"this `{kind.__name__}` holds a function of yours")


def is_keyword_argument(key: str) -> bool:
    """Whether `key=` can stand in a call. It is the only text from a graph that generated code spells out."""
    return key.isascii() and key.isidentifier() and not keyword.iskeyword(key) and not key.startswith("__")


def plain_call(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """`torch.Tensor(t)` is recorded with a class among its arguments, and is only a view."""
    if func is torch.Tensor.as_subclass and args[1] is torch.Tensor:
        return torch.Tensor.view_as, (args[0], args[0]), {}
    return func, args, kwargs


def plain_argument(item: Any) -> Any:
    """The same to torch, but data where `item` is a class or a range.

    >>> plain_argument(float), plain_argument(torch.LongTensor), plain_argument(range(2))
    (torch.float64, 'torch.LongTensor', [0, 1])
    """
    if isinstance(item, type(torch.FloatTensor)) and isinstance(getattr(item, "dtype", None), torch.dtype):
        return f"{item.__module__}.{item.__name__}"
    if isinstance(item, type):
        return _PYTHON_DTYPES.get(item, item)
    return list(item) if isinstance(item, range) else item
