"""What nbkit knows about single ops: which write, draw random numbers or hand something to Python.

An op that is not named here is still recorded. Views are found by looking at the result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from nbkit import compat
from nbkit.graph.node import Node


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


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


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
        """item tolist numpy array bool_ int_ float_ complex_ index contains equal allclose is_nonzero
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

# Op -> position and name of the argument that switches training behaviour on.
TRAINING_FLAG = {
    **dict.fromkeys(
        words("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout"),
        (2, "training"),
    ),
    "rrelu": (3, "training"),
    "batch_norm": (5, "training"),
    "instance_norm": (5, "use_input_stats"),
    "multi_head_attention_forward": (13, "training"),
}
RECURRENT = words("lstm gru rnn_tanh rnn_relu")
# Written in Python, so ATen's tags say nothing about them.
_RANDOM = words(
    """gumbel_softmax fractional_max_pool2d fractional_max_pool3d fractional_max_pool2d_with_indices
    fractional_max_pool3d_with_indices kaiming_uniform_ trunc_normal_ svd_lowrank pca_lowrank lobpcg"""
)
# The size of the result depends on the contents of an operand.
SIZED_BY_DATA = words(
    "getitem nonzero argwhere where unique unique_consecutive masked_select bincount repeat_interleave"
)
# Shape inference gets these wrong; their sizes follow from the values of their integer operands.
PACKING = words("_pack_padded_sequence _pad_packed_sequence")
# Shape inference lets these mix dtypes, although the real kernels do not.
PRODUCTS = words("linear matmul rmatmul mm bmm addmm baddbmm mv dot einsum")
# These return their operand itself when it already has the dtype or device.
CASTS = words("to type type_as float double half bfloat16 long int bool cpu cuda as_tensor asarray")
FROM_DATA = words("tensor as_tensor asarray")


def argument(args: Any, kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def training_flag(op: str, args: Any) -> tuple[int, str] | None:
    if op in RECURRENT:
        # (input, hx, weights, bias, layers, dropout, train, ...), or one later for packed input.
        return (7 if isinstance(args[3], (list, tuple)) else 6, "train")
    return TRAINING_FLAG.get(op)


def _in_training(op: str, args: Any, kwargs: Any) -> bool:
    position, name = training_flag(op, args) or (0, "")
    return bool(argument(args, kwargs, position, name, kwargs.get("train", False)))


def _draws(op: str) -> Callable[[Any, Any], bool] | None:
    if op in RECURRENT:
        return lambda a, k: _in_training(op, a, k) and a[7 if isinstance(a[3], (list, tuple)) else 5] > 0
    if op == "multi_head_attention_forward":
        return lambda a, k: _in_training(op, a, k) and argument(a, k, 10, "dropout_p") > 0
    if op == "scaled_dot_product_attention":
        return lambda a, k: argument(a, k, 4, "dropout_p", 0) > 0
    if op in TRAINING_FLAG and not op.endswith("_norm"):
        return lambda a, k: _in_training(op, a, k) and argument(a, k, 1, "p") != 0
    return (lambda a, k: True) if op in _RANDOM or compat.is_seeded_op(op) else None


def _writes(op: str, func: Any, setter: bool) -> Callable[[Any, Any], Any] | None:
    if (written := compat.written_arguments(func)) is not None:
        return (lambda a, k: [argument(a, k, *where) for where in written]) if written else None
    if op in ("batch_norm", "instance_norm"):
        # torch.batch_norm takes the statistics after the weight and bias, F.batch_norm before them.
        at = 1 if func.__module__ == "torch.nn.functional" else 3
        return lambda a, k: (
            _in_training(op, a, k)
            and [argument(a, k, at, "running_mean"), argument(a, k, at + 1, "running_var")]
        )
    if op in ("embedding", "embedding_bag"):
        return lambda a, k: k.get("max_norm") is not None and a[1]
    if setter or op in _IN_PLACE_OPERATORS or op.endswith("_"):
        return lambda a, k: a[0] if a else next(iter(k.values()))
    return None


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    role: Role = Role.COMPUTE
    # Given args and kwargs: the arguments that it writes, and whether it draws. None means never.
    writes: Callable[[Any, Any], Any] | None = None
    draws: Callable[[Any, Any], bool] | None = None

    def written(self, args: Any, kwargs: Any) -> Any:
        """The arguments, possibly nested, that this call writes."""
        if kwargs:
            if kwargs.get("out") is not None:
                return kwargs["out"]
            if kwargs.get("inplace"):
                return args[0]
        found = self.writes(args, kwargs) if self.writes else None
        return None if found is False else found


KNOWN: dict[Any, Op] = {}


def describe(func: Any) -> Op:
    """Look up a torch function.

    >>> import torch
    >>> describe(torch.Tensor.item).role, describe(torch.Tensor.__getitem__).name
    (<Role.VALUE: 6>, 'getitem')
    """
    if (op := KNOWN.get(func)) is None:
        name, setter = _name(func)
        role = next((role for role, names in _ROLES.items() if name in names), Role.COMPUTE)
        if role is Role.COMPUTE:
            op = Op(name, role, _writes(name, func, setter), _draws(name))
        else:
            op = Op(name.removesuffix("_"), role)
        KNOWN[func] = op
    return op


def _name(func: Any) -> tuple[str, bool]:
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "fget", func.__self__).__name__
        attribute = "grad" if attribute == "_grad" else attribute
        return (attribute, False) if name == "__get__" else (f"set_{attribute}", True)
    if name in ("__bool__", "__int__", "__float__", "__complex__") or isinstance(func, type):
        # Not the casts `t.bool()` and `t.float()`, nor the attribute `t.device`.
        return f"{name.strip('_')}_", False
    if name == "grad":
        return "autograd.grad", False
    if name.startswith("__"):
        return name.strip("_"), False
    # An overload of `torch.ops` is called "add.Tensor".
    return name.partition(".")[0], False


_SPELLINGS = {
    "iadd": "add", "radd": "add", "isub": "sub", "subtract": "sub", "imul": "mul", "rmul": "mul",
    "multiply": "mul", "truediv": "div", "itruediv": "div", "idiv": "div", "divide": "div",
    "true_divide": "div", "rtruediv": "rdiv", "ipow": "pow", "concat": "cat", "concatenate": "cat",
    "arccos": "acos", "arcsin": "asin", "clip": "clamp", "linalg_norm": "norm", "linalg_vector_norm": "norm",
}  # fmt: skip


def plain(node: Node) -> str:
    """One name for all the spellings of an op: `a += b`, `a.add_(b)` and `a + b` are all "add"."""
    op = node.op.rstrip("_")
    return _SPELLINGS.get(op, op)
