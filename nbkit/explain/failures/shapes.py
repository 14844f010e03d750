"""Rules for ops on plain tensors whose shapes do not fit."""

from __future__ import annotations

import math
from itertools import combinations

from nbkit.explain.explanation import Clue
from nbkit.explain.failures.diagnosis import Case, Diagnosis, Rule
from nbkit.explain.failures.size_origins import rank_clues, size_clues
from nbkit.graph.node import Shape, Value, shape_text
from nbkit.graph.ops import Family, facts, is_a
from nbkit.graph.structure import leaves

# The products that take only these numbers of dimensions.
_RANKS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}


def clash(first: Shape, second: Shape) -> int | None:
    """The last dimension, counted from the right, in which two shapes cannot broadcast.

    >>> clash((8, 3), (8,)), clash((8, 3), (8, 1))
    (-1, None)
    """
    for back, (a, b) in enumerate(zip(first[::-1], second[::-1]), 1):
        if a != b and not {a, b} & {1, None}:
            return -back
    return None


def product(case: Case) -> Diagnosis | None:
    if (facts(case.node).symbol != "@" and case.op not in _RANKS) or len(case.node.inputs) < 2:
        return None
    left, right = case.node.inputs[:2][:: -1 if facts(case.node).reflected else 1]
    a, b = case.shape(left), case.shape(right)
    problem = f"cannot multiply {shape_text(a)} by {shape_text(b)}"
    ranks = _RANKS.get(case.op)
    if not a or not b or ranks not in (None, (len(a), len(b))):
        advice = (
            f"`{case.op}` takes tensors of {ranks[0]} and {ranks[1]} dimensions; `@` takes others too."
            if ranks
            else ""
        )
        return Diagnosis(
            problem, advice or "Use `*` to multiply by one number.", rank_clues(case, left, right)
        )
    inner = -2 if len(b) > 1 else -1
    if a[-1] != b[inner]:
        which = "first" if len(b) <= 2 else "second to last"
        advice = f"The last size of {case.code(left)} must equal the {which} of {case.code(right)}."
        if a[-1] == b[-1]:
            advice += f" Did you mean to transpose {case.code(right)}, with `.mT`?"
        return Diagnosis(problem, advice, size_clues(case, (left, -1), (right, inner)))
    dim = clash(a[:-2], b[:-2]) or (-1 if case.op == "bmm" and a[0] != b[0] else None)
    if dim is not None:
        advice = f"The sizes before the last two must agree: {a[dim - 2]} is not {b[dim - 2]}."
        return Diagnosis(problem, advice, size_clues(case, (left, dim - 2), (right, dim - 2)))
    return None


def einsum(case: Case) -> Diagnosis | None:
    equation = case.arg("equation", next(iter(case.node.args), None))
    if case.op != "einsum" or not isinstance(equation, str) or "." in equation:
        return None
    seen: dict[str, tuple[Value, int]] = {}
    for letters, value in zip(equation.replace(" ", "").partition("->")[0].split(","), case.node.inputs):
        shape = case.shape(value)
        if len(letters) != len(shape):
            problem = (
                f"names {len(letters)} dimensions, `{letters}`, for a tensor of shape {case.text(value)}"
            )
            return Diagnosis(problem, "Write one letter for each dimension.", rank_clues(case, value))
        for dim, letter in enumerate(letters):
            other, other_dim = seen.setdefault(letter, (value, dim))
            size = case.shape(other)[other_dim]
            if clash((size,), (shape[dim],)):
                first, second = f"{size} in {case.code(other)}", f"{shape[dim]} in {case.code(value)}"
                return Diagnosis(
                    f"has two sizes for `{letter}`: {first} and {second}",
                    "A letter must stand for the same size wherever it appears.",
                    size_clues(case, (other, other_dim), (value, dim)),
                )
    return None


def broadcast(case: Case) -> Diagnosis | None:
    if not case.is_a(Family.BROADCAST):
        return None
    for first, second in combinations(case.operands, 2):
        a, b = case.shape(first), case.shape(second)
        if (dim := clash(a, b)) is None:
            continue
        advice = "Shapes are lined up from the right, and two sizes that meet must be equal unless one is 1."
        advice += f" Here {a[dim]} meets {b[dim]}."
        short, long = sorted((first, second), key=lambda value: len(case.shape(value)))
        missing = len(case.shape(long)) - len(case.shape(short))
        clues = size_clues(case, (first, dim), (second, dim))
        if missing and not clash(case.shape(long), (*case.shape(short), *[1] * missing)):
            advice += f" To line {case.code(short)} up from the left, use `keepdim=True` or `.unsqueeze(-1)`."
            clues = [*rank_clues(case, short), *clues]
        return Diagnosis(f"cannot broadcast {shape_text(a)} with {shape_text(b)}", advice, clues)
    if case.node.writes and len(case.operands) == 2:
        target, other = case.operands
        a, b = case.shape(target), case.shape(other)
        if len(b) > len(a) or any(x == 1 and y != 1 for x, y in zip(a[::-1], b[::-1])):
            return Diagnosis(
                f"cannot write {shape_text(b)} into {shape_text(a)} in place",
                f"An in-place op cannot make {case.code(target)} larger. Write `a = a + b`, not `a += b`.",
                size_clues(case, (target, -1), (other, -1)),
            )
    return None


def join(case: Case) -> Diagnosis | None:
    if not case.is_a(Family.JOIN) or not case.operands:
        return None
    first, *others = case.operands
    a, along = case.shape(first), case.arg("dim", 0)
    if case.op == "cat" and not a:
        advice = "`cat` needs a dimension to join along. Use `torch.stack` for single numbers."
        return Diagnosis("cannot join tensors that have no dimensions", advice, rank_clues(case, first))
    for other in others:
        b = case.shape(other)
        problem = f"cannot join {shape_text(a)} and {shape_text(b)}"
        if len(a) != len(b):
            advice = "They must have the same number of dimensions; `.unsqueeze(dim)` adds one."
            return Diagnosis(problem, advice, rank_clues(case, other, first), (first, other))
        for dim in range(len(a)):
            if a[dim] != b[dim] and (case.op == "stack" or dim != along % len(a)):
                rule = "All sizes" if case.op == "stack" else f"All sizes but dimension {along}"
                advice = (
                    f"{rule} must be equal, and dimension {dim} is {a[dim]} in one and {b[dim]} in the other."
                )
                return Diagnosis(
                    problem, advice, size_clues(case, (first, dim), (other, dim)), (first, other)
                )
    return None


def reshape(case: Case) -> Diagnosis | None:
    if case.op not in ("view", "reshape") or not case.operands:
        return None
    value = case.operands[0]
    wanted = [
        case.failure.operands.get(size, size.label) if isinstance(size, Value) else size
        for size in leaves(case.arg("size", case.arg("shape")), (int, Value))
    ]
    shape = case.shape(value)
    problem = f"cannot turn {case.text(value)} into {shape_text(tuple(wanted))}"
    if all(isinstance(size, int) for size in (*shape, *wanted)) and wanted.count(-1) < 2:
        have, need = math.prod(shape), math.prod(size for size in wanted if size != -1)
        if (need and have % need) if -1 in wanted else have != need:
            needs = f"a multiple of {need}" if -1 in wanted else need
            advice = f"{case.code(value)} has {have} elements, and that shape needs {needs}."
            dims = [dim for dim, size in enumerate(shape) if size not in wanted] or [-1]
            clues = size_clues(case, *((value, dim) for dim in dims))
            return Diagnosis(problem, advice, sorted(clues, key=lambda clue: clue.obvious))
    tensor = case.real(value)
    out_of_order = bool(_reordered(case, value)) if tensor is None else not tensor.is_contiguous()
    if case.op != "view" or not out_of_order or not wanted or wanted.count(-1) > 1:
        return None
    return Diagnosis(
        f"{problem}: its elements are not in order in memory",
        "`view` never copies. Use `.reshape(...)`, which copies when it has to, or `.contiguous()` first.",
        _reordered(case, value),
    )


def _reordered(case: Case, value: Value) -> list[Clue]:
    """Elementwise ops keep the layout of their operand, so the transpose can be some way back."""
    count = sorted(map(str, value.shape))
    found = []
    for earlier in case.upstream([value], lambda v: sorted(map(str, v.shape)) == count):
        node = case.maker(earlier)
        if node is not None and earlier.contiguous is False and not node.writes:
            found.append(
                Clue(node.site, f"{node.op} changes how the elements are read, and does not move them")
            )
            if is_a(node, Family.MOVE):
                return found[-1:]
    return found[-1:]


def dimension(case: Case) -> Diagnosis | None:
    if not case.operands:
        return None
    value = case.operands[0]
    rank = len(case.shape(value))
    if case.op == "permute" and (count := len(leaves(case.arg("dims"), int))) != rank:
        problem = f"got {count} dimensions to order, but {case.code(value)} has {rank}"
        return Diagnosis(problem, "Name each dimension once.", rank_clues(case, value))
    asked = [case.arg(name) for name in ("dim", "dim0", "dim1", "start_dim", "end_dim")]
    limit = rank + 1 if case.op in ("stack", "unsqueeze") else max(rank, 1)
    for dim in leaves(asked, int):
        if not -limit <= dim < limit:
            problem = f"asks for dimension {dim} of {case.code(value)}, whose shape is {case.text(value)}"
            return Diagnosis(problem, "Dimensions are counted from 0.", rank_clues(case, value))
    return None


RULES: tuple[Rule, ...] = (dimension, product, einsum, broadcast, join, reshape)
