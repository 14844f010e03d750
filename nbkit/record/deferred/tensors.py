"""The tensors of graph mode: a shape and a dtype, which become real on first use elsewhere."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Value, dtype_text, shape_text
from nbkit.graph.ops import Role, describe
from nbkit.graph.structure import leaves
from nbkit.record.sizes.examples import Meta


class Deferred(torch.Tensor):
    has_no_value = True
    value: Value
    # Computes the value, and turns this very object into the real tensor.
    realize: Callable[[Deferred], None]

    def __new__(cls, value: Value, realize: Callable[[Deferred], None]) -> Any:
        meta = first_meta(value)
        options: dict[str, Any] = {
            "dtype": meta.dtype,
            "device": meta.device,
            "requires_grad": meta.requires_grad,
        }
        with torch.inference_mode(False):
            tensor = compat.make_wrapper(cls, meta.shape, meta.stride, **options)
        tensor.value, tensor.realize = value, realize
        return tensor

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only where no recorder took the call."""
        kwargs = kwargs or {}
        op = describe(func)
        if args and isinstance(args[0], Deferred):
            value = args[0].value
            if op.role is Role.SHOW and value.placeholder:
                return text(value)
            fixed = op.role is Role.SIZE and all(isinstance(size, int) for size in value.shape)
            if fixed or op.role in (Role.LAYOUT, Role.IGNORE, Role.AUTOGRAD):
                return about(value, func, args, kwargs)
        make_real((args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        value = leaves((args, kwargs), Deferred)[0].value
        raise Refusal(
            f"`{func}` got the graph-mode tensor made at {value.site.quote()}\n"
            "It has no value yet. After `%mode off`, any ordinary use of it, such as printing, computes it."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.realize(self)
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return torch.overrides.handle_torch_function(deepcopy, (self,), self, memo)

    def become(self, real: torch.Tensor) -> None:
        """Take over the contents of `real`, so that every variable and module that holds this has them."""
        this: Any = self
        del this.value, this.realize
        if compat.swap_contents(this, real) and real.requires_grad:
            # An autograd Function had already taken the empty shell as its input.
            with compat.without_overrides():
                real.register_hook(lambda gradient: this.backward(gradient))
        this.__class__ = torch.nn.Parameter if compat.unmark_parameter(this) else torch.Tensor


class Unknowable(Deferred, compat.FakeTensor):  # type: ignore[misc]
    """Depends on a placeholder. Libraries skip their checks of values for a `FakeTensor`."""

    device = torch.Tensor.device
    tolist = torch.Tensor.tolist  # type: ignore[assignment]
    # From torch 2.14 on, `FakeTensor` answers these from attributes that only its own constructor sets.
    layout, is_mkldnn = torch.Tensor.layout, torch.Tensor.is_mkldnn
    to_dense = torch.Tensor.to_dense  # type: ignore[assignment]
    __new__ = Deferred.__new__  # type: ignore[assignment]


def deepcopy(tensor: torch.Tensor, memo: Any) -> torch.Tensor:
    return copy.deepcopy(tensor, memo)


def first_meta(value: Value) -> Meta:
    assert value.tracked.examples is not None
    return next(meta for meta in value.tracked.examples if meta is not None)


def about(value: Value, func: Any, args: Any, kwargs: Any) -> Any:
    """Answer a question about a tensor's type from what is known of it."""
    meta, name = first_meta(value), describe(func).name
    known = {
        "dtype": meta.dtype,
        "device": meta.device,
        "requires_grad": meta.requires_grad,
        "is_leaf": meta.leaf,
    }
    if name in known:
        return known[name]
    with compat.without_overrides():
        if name in ("hash", "dir", "_cdata") or (
            name.startswith("is_") and name != "is_contiguous" and not args[1:]
        ):
            return func(*args, **kwargs)
        return func(meta._replace(device=torch.device("meta")).build(), *args[1:], **kwargs)


def make_real(tree: Any) -> None:
    for tensor in leaves(tree, Deferred):
        # Making one real can make others real too.
        if isinstance(tensor, Deferred):
            tensor.realize(tensor)


def text(value: Value) -> str:
    return f"tensor(shape={shape_text(value.shape)}, dtype={dtype_text(value.dtype)}, not computed)"
