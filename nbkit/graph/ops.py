"""The op table: all that nbkit knows about single ops. Other code asks here, and tests no names.

>>> import torch, nbkit
>>> node = nbkit.trace(lambda x: x.softmax(-1), torch.ones(2)).nodes[-1]
>>> arguments(node)["dim"], is_a(node, Family.SOFTMAX), facts(node).writes
(-1, True, None)

What an op writes and draws comes from torch's schemas and tags, and from the few exceptions below.
An op that torch does not vouch for is not `known`, and the recorder watches each of its calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from nbkit import compat
from nbkit.graph.families import FAMILIES, REFLECTED, SPELLINGS, SYMBOLS, Family, words
from nbkit.graph.node import Kind, Node
from nbkit.graph.signatures import Args, Kwargs, Signature, nearest, signatures_of

__all__ = [
    "Family",
    "Op",
    "Role",
    "arguments",
    "describe",
    "facts",
    "is_a",
    "named",
    "plain",
    "with_arguments",
    "words",
]


class Role(Enum):
    COMPUTE = auto()
    IGNORE = auto()  # has no bearing on values
    SHOW = auto()  # turns a tensor into text
    SIZE = auto()  # hands sizes to Python
    LAYOUT = auto()  # hands the rank, dtype, device or strides to Python
    VALUE = auto()  # hands contents to Python
    GRADIENT = auto()  # reads `.grad`
    BACKWARD = auto()
    HOOK = auto()
    COPY = auto()  # deepcopy
    AUTOGRAD = auto()  # exposes autograd's own nodes
    RAW = auto()  # exposes the storage, as pickling does
    COLLECTIVE = auto()  # talks to other processes, which wait for it
    FOREIGN = auto()  # another library's: it may write or draw more than it declares


_ROLES = {
    Role.IGNORE: words(
        """_set_grad_enabled hash dir requires_grad is_leaf retains_grad output_nr _version _base
        _backward_hooks _post_accumulate_grad_hooks is_inference _is_view _cdata device_ _parse_to name
        _record_function_enter_new _record_function_exit is_shared is_pinned record_stream grad_dtype"""
    ),
    Role.SHOW: words("repr str format"),
    Role.SIZE: words("shape size len numel nelement"),
    Role.LAYOUT: words(
        """dim ndim ndimension dtype device layout is_floating_point is_complex is_signed is_cuda is_cpu
        is_mps is_xpu is_meta is_sparse is_sparse_csr is_nested is_quantized is_mkldnn is_contiguous stride
        element_size itemsize get_device names has_names"""
    ),
    Role.VALUE: words(
        """item tolist numpy array bool_ int_ float_ complex_ index_ contains equal allclose is_nonzero
        _nested_tensor_from_mask_left_aligned"""
    ),
    Role.GRADIENT: words("grad"),
    Role.BACKWARD: words("backward autograd.grad"),
    Role.HOOK: words("register_hook register_post_accumulate_grad_hook retain_grad"),
    Role.COPY: words("deepcopy"),
    Role.AUTOGRAD: words("grad_fn"),
    Role.RAW: words("reduce_ex setstate untyped_storage storage _typed_storage data_ptr share_memory_"),
}
_IN_PLACE_OPERATORS = words(
    "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
)
# Written in Python, so ATen's tags say nothing about them.
_RANDOM = words(
    """gumbel_softmax fractional_max_pool2d fractional_max_pool3d fractional_max_pool2d_with_indices
    fractional_max_pool3d_with_indices kaiming_uniform_ trunc_normal_ svd_lowrank pca_lowrank lobpcg"""
)
# Every other op that takes running statistics updates them, although few schemas say so.
_READS_STATISTICS = words(
    """_batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit_no_training
    _native_batch_norm_legit_functional batch_norm_backward native_batch_norm_backward"""
)
# Where torch defines its own Python functions on tensors. The tests run these and check the table.
_TORCH_MODULES = words(
    """torch torch._tensor torch.functional torch.nn.functional torch.nn.init torch.autograd torch._lowrank
    torch._lobpcg"""
)
_NO_FAMILY = Family(0)


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    role: Role = Role.COMPUTE
    # Given args and kwargs: the arguments that it writes, and whether it draws. None means never.
    writes: Callable[[Args, Kwargs], Any] | None = None
    draws: Callable[[Args, Kwargs], bool] | None = None
    signatures: tuple[Signature, ...] = ()

    @property
    def known(self) -> bool:
        """Whether `writes` and `draws` are the whole truth."""
        return self.role is not Role.FOREIGN

    @property
    def plain(self) -> str:
        """One name for all its spellings: `a += b`, `a.add_(b)` and `a + b` are all "add"."""
        name = self.name.rstrip("_")
        return SPELLINGS.get(name, name)

    @property
    def family(self) -> Family:
        return FAMILIES.get(self.plain, _NO_FAMILY)

    @property
    def symbol(self) -> str | None:
        """The operator that people write for it, such as "+"."""
        return SYMBOLS.get(self.name)

    @property
    def reflected(self) -> bool:
        """Whether its operands stand around `symbol` in the other order."""
        return self.name in REFLECTED

    @property
    def evaluation(self) -> dict[str, Any]:
        """The arguments that switch its training behaviour off; empty if it has none."""
        if _takes(self.signatures, "training"):
            return {"training": False}
        return {"dropout_p": 0.0} if _takes(self.signatures, "dropout_p") else {}

    def bind(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """The arguments of a call by name, with the defaults of the rest."""
        return _bind(self.signatures, args, kwargs)

    def written(self, args: Args, kwargs: Kwargs) -> Any:
        """The arguments, possibly nested, that this call writes."""
        found = self.writes(args, kwargs) if self.writes else None
        if kwargs:
            if kwargs.get("out") is not None:
                return [kwargs["out"], found] if found is not None else kwargs["out"]
            if kwargs.get("inplace") and self.known:
                return first_argument(args, kwargs)
        return found


def facts(node: Node) -> Op:
    """What is known of a node's op. Of a node that calls no torch function, only what its name tells."""
    is_call = node.func is not None and not node.opaque and node.kind not in (Kind.UPDATE, Kind.SETTING)
    return op if is_call and (op := describe(node.func)).name == node.op else named(node.op)


def is_a(node: Node, family: Family) -> bool:
    """Whether the op is in the family, or in any of several: `Family.MOVE | Family.RESHAPE`."""
    return bool(named(node.op).family & family)


def plain(node: Node) -> str:
    return named(node.op).plain


def arguments(node: Node) -> dict[str, Any]:
    """A node's arguments by name, however they were passed, with the defaults of the rest."""
    return facts(node).bind(node.args, node.kwargs)


def with_arguments(node: Node, **changes: Any) -> Node:
    """A copy of a node with other values for some of its arguments."""
    signature = nearest(facts(node).signatures, node.args, node.kwargs)
    args, kwargs = list(node.args), dict(node.kwargs)
    for name, item in changes.items():
        if name in signature.positional[: len(args)]:
            args[signature.positional.index(name)] = item
        else:
            kwargs[signature.parameters[name].keyword] = item
    return node.copy(args=tuple(args), kwargs=kwargs)


def first_argument(args: Args, kwargs: Kwargs) -> Any:
    return args[0] if args else kwargs.get("input", next(iter(kwargs.values())))


KNOWN: dict[Any, Op] = {}


def describe(func: Any) -> Op:
    """Look up a torch function.

    >>> import torch
    >>> describe(torch.Tensor.item).role, describe(torch.Tensor.__getitem__).name
    (<Role.VALUE: 6>, 'getitem')
    """
    if (op := KNOWN.get(func)) is None:
        op = KNOWN[func] = _describe(func)
    return op


def _describe(func: Any) -> Op:
    name, setter = _name(func)
    module, signatures = getattr(func, "__module__", None) or "", signatures_of(func, name)
    if module == "torch.distributed.distributed_c10d":
        return Op(name, Role.COLLECTIVE, _received(name), signatures=signatures)
    if "c10d" in (compat.namespace(func) or ""):
        return Op(name, Role.COLLECTIVE, _writes(name, signatures, name.endswith("_")), _not_said, signatures)
    draws = _draws(name, func, signatures)
    if not (compat.is_own_op(func) or module in _TORCH_MODULES or module.startswith("nbkit.")):
        return Op(
            name, Role.FOREIGN, _writes(name, signatures, in_place=False), draws or _not_said, signatures
        )
    if role := next((role for role, names in _ROLES.items() if name in names), None):
        return Op(name.removesuffix("_"), role, signatures=signatures)
    in_place = setter or name in _IN_PLACE_OPERATORS or name.endswith("_")
    return Op(name, Role.COMPUTE, _writes(name, signatures, in_place), draws, signatures)


def _not_said(args: Args, kwargs: Kwargs) -> bool:
    """Unlike None, this does not tell the recorder's shortcut that there is nothing to watch."""
    return False


def _received(name: str) -> Callable[[Args, Kwargs], Any] | None:
    """What a function of `torch.distributed` writes."""
    if name == "gather":
        return lambda args, kwargs: kwargs.get("gather_list")
    return None if name in ("send", "isend") else first_argument


@functools.lru_cache(maxsize=1024)
def named(name: str) -> Op:
    """What a name alone tells: the family and the symbol."""
    return Op(name)


def _bind(signatures: tuple[Signature, ...], args: Args, kwargs: Kwargs) -> dict[str, Any]:
    if not signatures:
        return dict(kwargs)
    signature = nearest(signatures, args, kwargs)
    return signature.defaults | signature.given(args, kwargs)


def _takes(signatures: tuple[Signature, ...], name: str) -> bool:
    return any(name in signature.parameters for signature in signatures)


def _writes(
    name: str, signatures: tuple[Signature, ...], in_place: bool
) -> Callable[[Args, Kwargs], Any] | None:
    parameters = [parameter for signature in signatures for parameter in signature.parameters.values()]
    declared = list(dict.fromkeys(p.name for p in parameters if p.written and p.name != "out"))
    statistics = _takes(signatures, "running_mean") and name not in _READS_STATISTICS
    renormalises = _takes(signatures, "max_norm") and _takes(signatures, "weight")
    if not (statistics or renormalises) and declared in ([], ["input"]):
        return first_argument if in_place or declared else None

    def written(args: Args, kwargs: Kwargs) -> list[Any] | None:
        given, names = _bind(signatures, args, kwargs), declared
        if statistics:
            names = [*names, "running_mean", "running_var"] if given.get("training", True) else []
        if renormalises and given["max_norm"] is not None:
            names = ["weight"]
        return [given[name] for name in names if given.get(name) is not None] or None

    return written


def _draws(name: str, func: Any, signatures: tuple[Signature, ...]) -> Callable[[Args, Kwargs], bool] | None:
    is_dropout = Family.DROPOUT in named(name).family or Family.ATTENTION in named(name).family
    if not (is_dropout or name in _RANDOM or compat.is_seeded_op(func, name)):
        return None
    if not (_takes(signatures, "training") or _takes(signatures, "dropout_p")):
        return lambda args, kwargs: True

    def draws(args: Args, kwargs: Kwargs) -> bool:
        given = _bind(signatures, args, kwargs)
        rate = next((given[key] for key in ("p", "dropout", "dropout_p") if key in given), None)
        return given.get("training") not in (False, 0) and not (isinstance(rate, (int, float)) and rate == 0)

    return draws


def _name(func: Any) -> tuple[str, bool]:
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "fget", func.__self__).__name__
        attribute = "grad" if attribute == "_grad" else attribute
        return (attribute, False) if name == "__get__" else (f"set_{attribute}", True)
    if name in ("__bool__", "__int__", "__float__", "__complex__", "__index__") or isinstance(func, type):
        # Not the casts `t.bool()` and `t.float()`, the op `aten.index` or the attribute `t.device`.
        return f"{name.strip('_')}_", False
    if name == "grad":
        return "autograd.grad", False
    if name.startswith("__"):
        return name.strip("_"), False
    # An overload of `torch.ops` is called "add.Tensor".
    return name.partition(".")[0], False
