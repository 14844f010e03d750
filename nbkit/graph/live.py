"""The two ways from a frozen value to a real tensor. They are all that changes behind a program."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Container
from typing import Any, Literal

import torch

from nbkit import compat
from nbkit.graph.packed import Packed, pack
from nbkit.graph.primitives import get_attribute

LiveRole = Literal["input", "placeholder", "parameter", "buffer", "leaf"]


class Live:
    """The way to the real tensor behind an input or a piece of state."""

    # The module attribute that holds it. Reading through this follows `model.to()` and reassignment.
    slot: tuple[torch.nn.Module, str] | None = None
    # Made by recorded ops, so that a startup graph can make it again.
    created = False
    # Made by the recorded code from Python data, so that each replay starts from a copy.
    constant = False
    # The values that a loader or a file may have made it from, out of the recorder's sight.
    behind: Container[Tracked] = ()
    # Still a graph-mode tensor: its startup has not run.
    pending = False
    # Its version when that startup had run.
    first_version: int | None = None
    # Another input lies in the same memory.
    aliased = False
    _packed: Packed | None = None

    def __init__(self, role: LiveRole, tensor: torch.Tensor | None) -> None:
        self.role = role
        self.tensor = tensor
        # By optimizer or scheduler: what makes it start afresh when this is initialised again.
        self.restarts: dict[int, Callable[[], None]] = {}
        self._weak: Callable[[], torch.Tensor | None] = lambda: None

    def get(self) -> torch.Tensor | None:
        if self.slot:
            return get_attribute(*self.slot)
        if self._packed is not None:
            self.tensor, self._packed = self._packed.unpack(), None
        return self._weak() if self.tensor is None else self.tensor

    def release(self) -> None:
        """Stop keeping the tensor alive."""
        self._packed = None
        if self.tensor is not None:
            self._weak, self.tensor = weakref.ref(self.tensor), None

    def pack(self) -> bool:
        """Hold an input that only we still have as plain bytes. False if the user has it yet."""
        if self.tensor is None or self.role != "input" or self.aliased:
            return True
        if sys.getrefcount(self.tensor) > 2:
            return False
        if (packed := pack(self.tensor)) is not None:
            self._packed, self.tensor = packed, None
        return True


class Tracked:
    """The recorder's slot on a value, in place of a side table, which would slow every op.

    Copies of a value share it, so it also serves as the value's identity. Outside `record/` and
    `observe/`, ask a `Trace` instead of looking inside.
    """

    # Most values need none of these, and recording is faster for each one that it does not set.
    sequence = 0  # autograd's counter just after it was made, if it requires grad
    packed: Packed | None = None  # in place of `kept`
    kept_gradient: torch.Tensor | Packed | None = None
    borrowed = False  # a gradient, or a view of what is not kept
    vague = False  # a size behind it depends on data
    copied = False  # made by `deepcopy`
    passed: tuple[Callable[..., Any], ...] = ()  # the ops that returned it unchanged
    sealed = False  # a graph has it, so the value itself can no longer be renamed
    name: str | None = None  # and what it has been renamed to since

    def __init__(self) -> None:
        # Every op reads these, and Python finds an attribute faster if the class has no default for it.
        self.held: torch.Tensor | None = None  # the user's tensor, if it is a parameter or buffer
        self.weak: Callable[[], torch.Tensor | None] | None = None  # or else a weak reference to it
        self.version: int | None = None  # torch's count of writes to it, when last seen
        self.kept: torch.Tensor | None = None  # what immediate mode saw, while the budget lasts
        self.large = False  # too large to keep
        self.examples: tuple[Any, ...] | None = None  # its type at each example size; see `record.sizes`

    def ref(self) -> Any:
        """The user's own tensor object, if it is alive. With no weak reference, it is the held or kept one."""
        if self.weak is not None:
            return self.weak()
        return self.kept if self.held is None else self.held

    def keep(self, tensor: torch.Tensor | None) -> None:
        """Keep another tensor, or none, without losing track of the user's."""
        if self.weak is None and self.kept is not None:
            self.weak = weakref.ref(self.kept)
        self.kept, self.packed = tensor, None

    def pack(self) -> None:
        kept = self.kept
        if kept is not None and compat.version(kept) == self.version and (packed := pack(kept)):
            self.keep(None)
            self.packed = packed
        if isinstance(self.kept_gradient, torch.Tensor):
            self.kept_gradient = pack(self.kept_gradient) or self.kept_gradient

    def kept_tensor(self) -> torch.Tensor | None:
        return self.kept if self.packed is None else self.packed.unpack()

    @property
    def gradient(self) -> torch.Tensor | None:
        gradient = self.kept_gradient
        return gradient.unpack() if isinstance(gradient, Packed) else gradient

    def unchanged(self) -> torch.Tensor | None:
        """The kept tensor or the user's, if it has contents and nothing has written to it since."""
        if self.packed is not None:
            return self.packed.unpack()
        tensor = self.ref() if self.kept is None else self.kept
        if not isinstance(tensor, torch.Tensor) or has_no_value(tensor):
            return None
        return tensor if compat.version(tensor) == self.version else None


def has_no_value(item: object) -> bool:
    """Whether this is a tensor of graph mode, which has a type and no contents."""
    return hasattr(item, "has_no_value")
