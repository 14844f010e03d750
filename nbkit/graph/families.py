"""The part of the op table that torch cannot tell: what each op is like, and how people write it.

Nothing here decides what an op writes or draws. Other code reaches it through `ops.facts`.
"""

from __future__ import annotations

from enum import Flag, auto


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Family(Flag):
    """An op can be in several families, or in none."""

    # What it does.
    MOVE = auto()  # reorders dimensions
    RESHAPE = auto()
    INDEX = auto()  # `t[i]` and `t[i] = v`
    JOIN = auto()
    COPIES = auto()  # its results hold its operand's numbers, whole, repeated or in parts
    PICKS = auto()  # takes elements by their positions
    OVERWRITES = auto()  # puts other numbers in place of what a tensor held
    LOADS = auto()  # and takes those from another tensor
    RUNS_ALONG = auto()  # shifts or adds up along one dimension, as for the steps of a sequence
    MAGNITUDE = auto()  # turns a difference into the size of an error
    TOTAL = auto()
    CAST = auto()  # returns its operand itself when that already has the dtype or device
    DETACH = auto()
    FROM_DATA = auto()  # makes a tensor of Python data
    UNINITIALISED = auto()
    READS_STREAM = auto()  # gives the state of a random stream
    MASK = auto()  # makes zeros on purpose
    BY_ELEMENT = auto()  # each element of the result comes from those at the same position
    BROADCAST = auto()
    COMMUTATIVE = auto()
    MIXING = auto()  # the result can have an operand's shape, although each element comes from many
    PRODUCT = auto()
    CONVOLUTION = auto()
    RECURRENT = auto()
    ATTENTION = auto()
    NORM = auto()
    DROPOUT = auto()
    ACTIVATION = auto()
    DIES = auto()  # an activation that is 0 for every negative input
    SATURATES = auto()  # an activation that flattens out toward both of its limits
    SOFTMAX = auto()
    LOG = auto()
    SPREAD = auto()
    GROWS_FAST = auto()
    LOSS = auto()
    CLASS_LOSS = auto()  # its target holds class numbers
    PAIRED_LOSS = auto()  # its target has the shape of its input
    # What it takes.
    ONE_DTYPE = auto()
    FLOATS_ONLY = auto()
    FEATURES_LAST = auto()
    # What its gradient needs.
    KEEPS_RESULT = auto()
    KEEPS_NOTHING = auto()
    FLAT = auto()  # its gradient is zero almost everywhere
    # What shape inference must know.
    SIZED_BY_DATA = auto()  # the size of the result depends on the contents of an operand
    PACKING = auto()  # its sizes follow from the values of its integer operands


_MOVES = "transpose permute t T mT swapaxes swapdims movedim moveaxis"
_RESHAPES = "view reshape flatten unflatten squeeze unsqueeze view_as reshape_as"
_PRODUCTS = "linear matmul rmatmul mm bmm addmm baddbmm mv dot einsum"
_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_RECURRENT = "lstm gru rnn_tanh rnn_relu"
_PAIRED_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss"

# Under the plain names.
_MEMBERS = {
    Family.MOVE: _MOVES,
    Family.RESHAPE: _RESHAPES,
    Family.INDEX: "getitem setitem",
    Family.JOIN: "cat stack",
    Family.COPIES: "clone contiguous expand split chunk unbind",
    Family.PICKS: "getitem gather take_along_dim",
    Family.OVERWRITES: "zero fill copy set_data setitem _foreach_zero",
    Family.LOADS: "copy set_data",
    Family.RUNS_ALONG: "cumsum cumprod roll flip",
    Family.MAGNITUDE: "square pow abs mul norm",
    Family.TOTAL: "mean sum norm",
    Family.DIES: "relu relu6",
    Family.SATURATES: "sigmoid tanh",
    Family.CAST: """to type type_as float double half bfloat16 long int short char byte bool cfloat cdouble
        chalf cpu cuda xpu as_tensor asarray""",
    Family.DETACH: "detach data",
    Family.FROM_DATA: "tensor as_tensor asarray",
    Family.UNINITIALISED: "empty empty_like new_empty empty_strided Tensor resize",
    Family.READS_STREAM: "get_rng_state cuda.get_rng_state mps.get_rng_state xpu.get_rng_state mtia.get_rng_state",
    Family.MASK: "tril triu eye one_hot",
    Family.BY_ELEMENT: """add sub rsub mul div rdiv neg square pow abs sqrt log exp sigmoid tanh relu clamp
        round float to double long int detach clone contiguous gt lt ge le eq ne where minimum maximum
        softplus""",
    Family.BROADCAST: f"""add sub rsub mul div rdiv pow remainder fmod floor_divide floordiv mod maximum
        minimum eq ne lt le gt ge and or xor iand ior logical_and logical_or where masked_fill lerp addcmul
        addcdiv atan2 hypot isclose copy kl_div cosine_similarity broadcast_tensors {_PAIRED_LOSSES}""",
    Family.COMMUTATIVE: "add mul eq ne and or maximum minimum",
    Family.MIXING: "linear matmul mm bmm addmm einsum conv1d conv2d batch_norm layer_norm cumsum cumprod getitem",
    Family.PRODUCT: _PRODUCTS,
    Family.CONVOLUTION: _CONVOLUTIONS,
    Family.RECURRENT: _RECURRENT,
    Family.ATTENTION: "scaled_dot_product_attention multi_head_attention_forward",
    Family.NORM: "batch_norm instance_norm layer_norm group_norm rms_norm",
    Family.DROPOUT: """dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
        feature_dropout native_dropout""",
    Family.ACTIVATION: """relu relu6 leaky_relu prelu rrelu elu selu celu gelu silu mish sigmoid tanh
        hardtanh hardsigmoid hardswish softplus softsign""",
    Family.SOFTMAX: "softmax log_softmax",
    Family.LOG: "log log2 log10 log1p",
    Family.SPREAD: "std var std_mean var_mean",
    Family.GROWS_FAST: "exp expm1 pow rpow prod cumprod sinh cosh",
    Family.LOSS: f"""cross_entropy nll_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
        ctc_loss poisson_nll_loss gaussian_nll_loss cosine_embedding_loss hinge_embedding_loss
        margin_ranking_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss
        soft_margin_loss triplet_margin_loss triplet_margin_with_distance_loss {_PAIRED_LOSSES}""",
    Family.CLASS_LOSS: "cross_entropy nll_loss",
    Family.PAIRED_LOSS: _PAIRED_LOSSES,
    Family.ONE_DTYPE: f"""{_PRODUCTS} {_CONVOLUTIONS} {_RECURRENT} batch_norm layer_norm group_norm
        binary_cross_entropy multi_head_attention_forward LSTM GRU RNN lstm_cell gru_cell rnn_tanh_cell
        cdist lerp""",
    Family.FLOATS_ONLY: "mean std var softmax log_softmax norm requires_grad set_requires_grad normal uniform",
    Family.FEATURES_LAST: f"linear embedding matmul mm bmm {_RECURRENT}",
    Family.KEEPS_RESULT: "sigmoid tanh exp relu softmax log_softmax sqrt rsqrt reciprocal",
    Family.KEEPS_NOTHING: f"""{_MOVES} {_RESHAPES} add sub rsub neg sum mean cat stack clone getitem setitem
        to expand""",
    Family.FLAT: "round floor ceil trunc sign",
    Family.SIZED_BY_DATA: """getitem nonzero argwhere where unique unique_consecutive masked_select bincount
        repeat_interleave""",
    Family.PACKING: "_pack_padded_sequence _pad_packed_sequence",
}
FAMILIES: dict[str, Family] = {}
for _family, _names in _MEMBERS.items():
    for _name in _names.split():
        FAMILIES[_name] = FAMILIES.get(_name, _family) | _family

# Another spelling -> the plain name.
SPELLINGS = {
    "iadd": "add", "radd": "add", "isub": "sub", "subtract": "sub", "imul": "mul", "rmul": "mul",
    "multiply": "mul", "truediv": "div", "itruediv": "div", "idiv": "div", "divide": "div",
    "true_divide": "div", "rtruediv": "rdiv", "ipow": "pow", "concat": "cat", "concatenate": "cat",
    "arccos": "acos", "arcsin": "asin", "clip": "clamp", "linalg_norm": "norm", "linalg_vector_norm": "norm",
}  # fmt: skip

# The operators that take their operands in the other order: `2 - t` calls `t.__rsub__(2)`.
REFLECTED = {"rsub": "-", "rdiv": "/", "rtruediv": "/", "rpow": "**", "rmatmul": "@"}
SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "matmul": "@", "pow": "**",
    "floordiv": "//", "mod": "%", "gt": ">", "lt": "<", "ge": ">=", "le": "<=", "eq": "==", "ne": "!=",
    "and": "&", "or": "|", "add_": "+=", "sub_": "-=", "mul_": "*=", "div_": "/=", **REFLECTED,
}  # fmt: skip
