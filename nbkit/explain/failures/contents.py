"""Rules for operands of the right shape but the wrong kind: device, dtype, range, or gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from nbkit.explain.clues import constructor_clues, made_here
from nbkit.explain.explanation import Clue
from nbkit.explain.failures.diagnosis import Case, Diagnosis, Rule
from nbkit.explain.failures.size_origins import rank_clues, size_clues
from nbkit.graph.node import Value, dtype_text
from nbkit.graph.ops import Family, facts, is_a
from nbkit.graph.structure import leaves

# The arguments that hold positions or class numbers.
_INDICES = ("index", "indices")


def not_a_tensor(case: Case) -> Diagnosis | None:
    """Several results, such as an LSTM's, handed on whole to what takes one tensor."""
    given = case.arg("input") if case.node.func else next(iter(case.node.args), None)
    if not isinstance(given, (tuple, list)) or not isinstance(
        case.failure.error, (TypeError, AttributeError)
    ):
        return None
    if not (parts := leaves(given, Value)):
        return None
    maker, kind = case.maker(parts[0]), "list" if isinstance(given, list) else "tuple"
    while (
        maker is not None
        and maker.scope
        and len(maker.outputs) < 2
        and is_a(maker, Family.RESHAPE | Family.MOVE)
    ):
        maker = case.maker(maker.inputs[0])
    if maker is None or len(maker.outputs) < 2:
        advice = "Pick one of them, or join them with `torch.stack` or `torch.cat`."
        clues = made_here(case, parts[0], "is the first of them")
    else:
        advice = "Take the part that you need: `[0]` is the first."
        if is_a(maker, Family.RECURRENT | Family.ATTENTION):
            advice = f"Unpack it, as in `output, _ = ...`. The output, of shape {case.text(parts[0])}, comes first."
        clues = [Clue(maker.site, f"{maker.op} returns a tuple, not one tensor")]
    return Diagnosis(f"takes one tensor, but got a {kind}", advice, clues, ())


def broken_device(case: Case) -> Diagnosis | None:
    """A GPU runs behind Python, so the op that reports a failed kernel is seldom the one that started it."""
    remote = [t for v in case.operands if (t := case.real(v)) is not None and not (t.is_cpu or t.is_meta)]
    if not remote or isinstance(case.failure.error, torch.OutOfMemoryError) or _answers(remote[0]):
        return None
    return Diagnosis(
        f"found that an earlier op has failed on {remote[0].device}",
        "The usual cause is an index or a class number out of range. Restart the kernel, since the device "
        "stays unusable. Then run on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to fail at the op itself.",
    )


def _answers(tensor: torch.Tensor) -> bool:
    try:
        torch.zeros_like(tensor.new_empty(()), dtype=torch.float32).item()
    except RuntimeError:
        return False
    return True


def device(case: Case) -> Diagnosis | None:
    # A single number on the CPU goes with any device, and so do indices.
    placed = [v for v in case.operands if case.shape(v) or case.device(v).type != "cpu"]
    other = next((v for v in placed if case.device(v) != case.device(placed[0])), None)
    if other is None or case.is_a(Family.CAST) or case.op == "copy":
        return None
    if case.is_a(Family.INDEX) and case.device(other).type == "cpu":
        return None
    pair = sorted((placed[0], other), key=lambda value: case.device(value).type != "cpu")
    clues = [
        clue
        for value in pair
        for clue in case.entered(value, _same(value, "device"), f"is on {value.device} from here on")
    ]
    places = [f"{case.code(value)} on {case.device(value)}" for value in pair]
    return Diagnosis(
        f"got {' and '.join(places)}",
        "Move one to the other's device. `.to(device)` moves a module in place, but returns a new tensor.",
        clues,
        pair,
    )


def dtype(case: Case) -> Diagnosis | None:
    if not case.operands:
        return None
    first = case.operands[0]
    if (index := _index_of(case)) is not None and not _can_index(case, index):
        what = "class numbers" if case.is_a(Family.CLASS_LOSS) or case.op == "one_hot" else "indices"
        return _wrong_dtype(case, index, f"needs {what} as int64", ".long()")
    mask = case.tensor_arg("mask") or case.tensor_arg("condition")
    if mask and case.dtype(mask) is not torch.bool:
        return _wrong_dtype(case, mask, "needs a mask of bools", ".bool()")
    whole = [value for value in case.operands if not _is_float(case.dtype(value))]
    if case.is_a(Family.FLOATS_ONLY) and first in whole:
        return _wrong_dtype(case, first, "needs floats", ".float()")
    if case.is_a(Family.CLASS_LOSS) and first in whole:
        return _wrong_dtype(case, first, "needs scores as floats", None)
    if case.op.startswith("binary_cross_entropy") and whole:
        return _wrong_dtype(case, whole[0], "needs floats", ".float()")
    fractions = case.op == "div" or len(whole) < len(case.operands) or isinstance(case.arg("other"), float)
    if case.node.writes and facts(case.node).symbol and first in whole and fractions:
        return _wrong_dtype(case, first, "cannot store floats in place", ".float()")
    if case.is_a(Family.ONE_DTYPE) and not case.node.ambient.autocast:
        # Masks and lengths are allowed to differ.
        counted = case.operands[:1] + [
            v for v in case.operands[1:] if v not in whole or case.is_a(Family.PRODUCT)
        ]
        if other := next((v for v in counted if case.dtype(v) != case.dtype(first)), None):
            return mixed(case, first, other)
    return None


def mixed(case: Case, first: Value, second: Value) -> Diagnosis:
    odd, usual = (second, first) if case.dtype(first) is torch.float32 else (first, second)
    wanted = dtype_text(case.dtype(usual))
    cast = ".float()" if wanted == "float32" else f".to(torch.{wanted})"
    advice = f"Both must have the same dtype: convert {case.code(odd)} with `{cast}`."
    if odd.is_weight:
        advice = "Both must have the same dtype: convert either the input or the model."
    elif case.dtype(odd) is torch.float64:
        advice += " NumPy makes float64 by default, and torch float32."
    problem = f"got {dtype_text(case.dtype(first))} and {dtype_text(case.dtype(second))}"
    return Diagnosis(problem, advice, _dtype_clues(case, odd), (first, second))


def _wrong_dtype(case: Case, value: Value, needs: str, cast: str | None) -> Diagnosis:
    problem = f"{needs}, but {case.code(value)} is {dtype_text(case.dtype(value))}"
    advice = f"Convert it with `{cast}`." if cast else "Pass the model's raw outputs first, then the targets."
    return Diagnosis(problem, advice, _dtype_clues(case, value))


def _dtype_clues(case: Case, value: Value) -> list[Clue]:
    return case.entered(value, _same(value, "dtype"), f"is where the {dtype_text(value.dtype)} comes in")


def _same(value: Value, attribute: str) -> Any:
    return lambda other: getattr(other, attribute) == getattr(value, attribute)


def _is_float(kind: torch.dtype) -> bool:
    return kind.is_floating_point or kind.is_complex


def _index_of(case: Case) -> Value | None:
    if case.is_a(Family.INDEX):
        return next((item for item in _subscripts(case) if isinstance(item, Value) and item.dtype), None)
    if case.is_a(Family.CLASS_LOSS):
        return case.tensor_arg("target")
    named = next(filter(None, map(case.tensor_arg, _INDICES)), None)
    return named or (case.tensor_arg("input") if case.op in ("embedding", "one_hot") else None)


def _can_index(case: Case, index: Value) -> bool:
    kind = case.dtype(index)
    if case.is_a(Family.CLASS_LOSS):
        probabilities = case.op == "cross_entropy" and case.shape(index) == case.shape(case.operands[0])
        return probabilities or kind in (torch.int64, torch.uint8)
    if case.is_a(Family.INDEX):
        return not _is_float(kind)
    return kind is torch.int64 or (kind is torch.int32 and case.op != "one_hot")


def _subscripts(case: Case) -> tuple[Any, ...]:
    subscript = case.arg("index")
    return subscript if isinstance(subscript, tuple) else (subscript,)


def _indexed(case: Case) -> Iterator[tuple[Any, Value, int]]:
    """(index, table, dimension) for each index of the op."""
    index, table = _index_of(case), case.operands[0]
    if case.is_a(Family.INDEX):
        dim = 0
        for item in _subscripts(case):
            if item is Ellipsis:
                return
            if item is not None:
                yield item, table, dim
                is_mask = isinstance(item, Value) and item.dtype is torch.bool
                dim += len(item.shape) if is_mask else 1
    elif index is not None and case.op == "embedding":
        yield index, next(value for value in case.operands if value is not index), 0
    elif index is not None and case.is_a(Family.CLASS_LOSS):
        if not _is_float(case.dtype(index)):
            yield index, table, min(1, len(case.shape(table)) - 1)
    elif index is not None and case.op != "one_hot":
        yield index, table, case.arg("dim")


def index_range(case: Case) -> Diagnosis | None:
    classes = case.arg("num_classes", -1)
    if classes > 0 and (found := _outside(case, case.operands[0], 0, classes)):
        advice = f"With {classes} classes, the numbers run from 0 to {classes - 1}."
        return Diagnosis(f"got class {found}", advice, _numbers_from(case, case.operands[0]))
    for index, table, dim in _indexed(case) if case.operands else ():
        shape = case.shape(table)
        if dim >= len(shape):
            problem = f"has too many indices for {case.code(table)}, whose shape is {case.text(table)}"
            advice = "" if shape else "It is a single number: `.item()` gives it to Python."
            return Diagnosis(problem, advice, rank_clues(case, table))
        size = shape[dim]
        if isinstance(index, Value) and index.dtype is torch.bool:
            if (covered := shape[dim : dim + len(index.shape)]) != case.shape(index):
                problem = f"got a mask of shape {case.text(index)} for a tensor of shape {case.text(table)}"
                at = next((d for d, n in enumerate(covered) if n != case.shape(index)[d]), 0)
                clues = size_clues(case, (index, at), (table, dim + at))
                return Diagnosis(problem, "A mask must have the sizes that it selects from.", clues)
        elif isinstance(size, int):
            lowest = -size if case.is_a(Family.INDEX) else 0
            if found := _outside(case, index, lowest, size):
                return _out_of_range(case, index, table, dim, found)
    return None


def _out_of_range(case: Case, index: Any, table: Value, dim: int, found: str) -> Diagnosis:
    size: Any = case.shape(table)[dim]
    sized, numbers = size_clues(case, (table, dim)), _numbers_from(case, index)
    clues = [*sized[:1], *numbers, *sized[1:]]
    if case.is_a(Family.CLASS_LOSS):
        advice = (
            f"Classes run from 0 to {size - 1}. Renumber the labels, or give the last layer more outputs."
        )
        return Diagnosis(f"got class {found}, but there are only {size} classes", advice, clues)
    if case.op == "embedding":
        advice = (
            f"The rows are numbered from 0 to {size - 1}. A table needs one row more than the largest index."
        )
        return Diagnosis(f"got index {found}, but the table has only {size} rows", advice, clues)
    problem = f"got index {found}, but dimension {dim} of {case.code(table)} has size {size}"
    return Diagnosis(problem, f"The last valid index is {size - 1}." if size else "It is empty.", clues)


def _outside(case: Case, index: Any, lowest: int, size: int) -> str | None:
    """The first index that is out of range, with its position."""
    if type(index) is int:
        return None if lowest <= index < size else str(index)
    if isinstance(index, list) and all(type(item) is int for item in index):
        return next((str(item) for item in index if not lowest <= item < size), None)
    if not isinstance(index, Value) or (tensor := case.real(index)) is None or tensor.is_meta:
        return None
    bad = (tensor < lowest) | (tensor >= size)
    if case.is_a(Family.CLASS_LOSS):
        bad &= tensor != case.arg("ignore_index")
    return _first(case, index, bad)


def _first(case: Case, value: Value, bad: torch.Tensor) -> str | None:
    if not bad.any():
        return None
    position = bad.nonzero()[0].tolist()
    number = case.failure.operands[value][tuple(position)].item()
    text = f"{number:.4g}" if isinstance(number, float) else str(number)
    return f"{text} at `{case.name(value)}{position or ''}`"


def _numbers_from(case: Case, index: Any) -> list[Clue]:
    """The last arithmetic on some indices, and where they began."""
    if not isinstance(index, Value) or index in case.failure.fed:
        return []

    def is_whole(value: Value) -> bool:
        return not _is_float(case.dtype(value))

    whole = list(filter(is_whole, case.upstream([index], is_whole)))
    sums = [v for v in whole if (node := case.maker(v)) and (facts(node).symbol or node.writes)]
    start = case.entry(index, lambda value: value in whole)
    return [
        *(Clue(value.site, "the numbers are changed here", obvious=True) for value in sums[:1]),
        *made_here(case, start, "is where the numbers come from"),
    ]


def probabilities(case: Case) -> Diagnosis | None:
    for value in case.operands[:2] if case.op == "binary_cross_entropy" else ():
        tensor = case.real(value)
        if tensor is not None and (found := _first(case, value, ~((tensor >= 0) & (tensor <= 1)))):
            advice = "For raw scores use `binary_cross_entropy_with_logits`, or `nn.BCEWithLogitsLoss`."
            clues = made_here(case, value, "is made here")
            if value is not case.operands[0]:
                advice = "Targets must be 0 or 1, or in between."
            elif tensor.isnan().any():
                advice = f"`%why {value.name or 'NAME'}` finds where the NaN was born."
            else:
                clues = [*constructor_clues(case.node, "this loss takes probabilities"), *clues]
            return Diagnosis(f"needs numbers from 0 to 1, but got {found}", advice, clues)
    return None


def leaf_in_place(case: Case) -> Diagnosis | None:
    if (
        not case.node.writes
        or not case.node.ambient.grad
        or case.is_a(Family.NORM)
        or case.op.endswith("requires_grad")
    ):
        return None
    leaf = case.entry(case.operands[0], _same(case.operands[0], "memory"))
    if not (leaf.requires_grad and leaf.is_weight):
        return None
    return Diagnosis(
        f"changes {case.code(leaf)} in place, but autograd is tracking it",
        "Make updates inside `with torch.no_grad():`.",
        made_here(case, leaf, "is made to require a gradient here"),
    )


def python_read(case: Case) -> Diagnosis | None:
    if case.op not in ("numpy", "array", "item", "bool") or not case.operands:
        return None
    value = case.operands[0]
    if case.op in ("item", "bool"):
        if all(size == 1 for size in case.shape(value)):
            return None
        advice = "Reduce it first, with `.any()` or `.all()`."
        if case.op == "item":
            advice = "Reduce it first, as with `.mean()`, or use `.tolist()` to get all the numbers."
        problem = f"needs one element, but {case.code(value)} has shape {case.text(value)}"
        return Diagnosis(problem, advice, rank_clues(case, value))
    if value.requires_grad:
        start = case.entry(value, lambda other: other.requires_grad)
        return Diagnosis(
            f"cannot hand {case.code(value)} to NumPy while autograd is tracking it",
            "Use `.detach().numpy()`, or compute it inside `with torch.no_grad():`.",
            made_here(case, start, "requires a gradient, and so does all that is computed from it"),
        )
    if case.device(value).type != "cpu":
        problem = f"cannot hand {case.code(value)} to NumPy while it is on {case.device(value)}"
        return Diagnosis(
            problem, "Use `.cpu().numpy()`.", case.entered(value, _same(value, "device"), "goes there")
        )
    return None


RULES: tuple[Rule, ...] = (leaf_in_place, python_read, dtype, index_range, probabilities)
