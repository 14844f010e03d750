"""Putting the arithmetic behind a NaN or an infinity into words."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from nbkit.explain.numbers import number_text
from nbkit.graph.node import Node, Value, dtype_text
from nbkit.graph.ops import Family, arguments, facts, is_a, named, plain
from nbkit.observe.trace import Sample, Trouble

_EPSILON = "Keep the divisor away from zero, as with `.clamp(min=1e-8)`."


@dataclass(frozen=True)
class Sum:
    """What the op computed, what to do about it, and the operand to look into."""

    text: str = ""
    advice: str = ""
    culprit: Value | None = None
    overflow: bool = False


class _Operands:
    def __init__(self, node: Node, trouble: Trouble) -> None:
        self.node, self.op = node, plain(node)
        self.sign = named(self.op).symbol if self.op != "matmul" else None
        self.samples: dict[Value, Sample] = {v: s for v, s in zip(node.tensors, trouble.samples) if s}
        self.first = next(iter(node.tensors), None)
        self.sample = self.samples.get(self.first) if self.first else None
        # The arguments in the order that they are written: `1 - x` arrives as rsub(x, 1).
        self.terms = list(node.args[:2])[:: -1 if facts(node).reflected else 1]

    def number(self, term: object) -> float | None:
        if isinstance(term, Value):
            sample = self.samples.get(term)
            return sample.number if sample and sample.aligned else None
        return float(term) if isinstance(term, (int, float)) else None

    def written(self) -> str:
        """Such as "0 / 0" or "sqrt(-0.4)"; empty unless the op works element by element."""
        numbers = [self.number(term) for term in self.terms[: 2 if self.sign else 1]]
        texts = [number_text(number) for number in numbers if number is not None]
        if self.sign and len(texts) == 2:
            return f" {self.sign} ".join(texts)
        one_by_one = len(self.node.inputs) == 1 and self.first and self.first.shape == self.node.shape
        return (
            f"{self.op}({texts[0]})" if texts and one_by_one and not is_a(self.node, Family.SOFTMAX) else ""
        )

    def value(self, index: int) -> Value | None:
        term = self.terms[index] if index < len(self.terms) else None
        return term if isinstance(term, Value) else None


def forward_sum(node: Node, trouble: Trouble) -> Sum:
    given = _Operands(node, trouble)
    op, text, sample = given.op, given.written(), given.sample
    if sample and sample.masked_row:
        advice = "A row with every entry masked has no softmax. Leave one entry unmasked, or drop that row."
        return Sum("every entry of that row is -inf", advice, given.first)
    if given.first and 0 in given.first.shape:
        return Sum(f"it is the {op} of no elements", "Check that the selection is not empty.", given.first)
    if found := _of_class_loss(given, trouble):
        return found
    if infinite := next((value for value, held in given.samples.items() if math.isinf(held.number)), None):
        advice = "Multiplying by zero does not remove an infinity." if op == "mul" else ""
        return Sum(text or "an operand holds an infinity", advice, infinite)
    if is_a(node, Family.SPREAD) and sample and sample.largest < 1e15:
        advice = "The spread of one number divides 0 by 0. Use more numbers, or pass `correction=0`."
        return Sum(f"it is the {op} of a single element", advice, given.first)
    if (given.sign in ("/", "%") or op in ("remainder", "fmod")) and given.number(given.terms[-1]) in (
        0,
        None,
    ):
        return Sum(text, _EPSILON, given.value(1))
    if advice := _outside_domain(op, given.number(given.first)):
        return Sum(text, advice, given.first)
    return _overflow(given, trouble) or Sum(text, "", given.first)


def _of_class_loss(given: _Operands, trouble: Trouble) -> Sum | None:
    target = arguments(given.node).get("target")
    if not is_a(given.node, Family.CLASS_LOSS) or target not in given.samples:
        return None
    labels = given.samples[target]
    if labels.low == labels.high == arguments(given.node).get("ignore_index"):
        return Sum("every target is ignored, so the mean is 0 / 0", "Skip such batches.", target)
    if not trouble.nans and given.sample and given.sample.low == -math.inf:
        return Sum("a target's class has a score of -inf", "The right class must not be masked.", given.first)
    return None


def _outside_domain(op: str, number: float | None) -> str:
    if Family.LOG in named(op).family and (number is None or number <= 0):
        return (
            "A logarithm needs a positive number. Use `.clamp(min=1e-8)` first, or a function that works in "
            "logs throughout: `log_softmax`, `logsigmoid`, `binary_cross_entropy_with_logits`."
        )
    if op in ("sqrt", "rsqrt") and (number is None or number < 0):
        return (
            "A negative number has no square root. Make it positive first, with `softplus`, `exp` or `clamp`."
        )
    if op in ("rsqrt", "reciprocal", "pow") and number == 0:
        return _EPSILON
    if op == "pow" and number is not None and -1e6 < number < 0:
        return "A negative number has no fractional power. Take `.abs()` or `.clamp(min=0)` first."
    if op in ("acos", "asin", "atanh"):
        return f"`{op}` takes numbers from -1 to 1, and rounding can overshoot. Use `.clamp` first."
    return ""


def _overflow(given: _Operands, trouble: Trouble) -> Sum | None:
    dtype = given.node.dtype
    if not given.samples or dtype is None or not dtype.is_floating_point:
        return None
    largest = max(given.samples, key=lambda value: given.samples[value].largest)
    limit = torch.finfo(dtype).max
    grows_fast = not trouble.nans and is_a(given.node, Family.GROWS_FAST)
    if not grows_fast and given.samples[largest].largest < limit**0.25:
        return None
    what = given.written() or "the result"
    text = f"{what} is too large for {dtype_text(dtype)}, which ends at {limit:.2g}"
    advice = "Scale the numbers down before they get here."
    if given.op == "exp":
        advice = "Subtract the maximum before `exp`, or use `softmax`, `logsumexp` or `softplus`, which do."
    return Sum(text, advice, largest, overflow=True)


def backward_sum(node: Node, trouble: Trouble, was_finite: bool) -> Sum:
    given = _Operands(node, trouble)
    op, text, number = given.op, given.written(), given.number(given.first)
    slope = f"{text} has no finite slope" if text else ""
    culprit = given.value(1) if given.sign == "/" else given.first
    if not was_finite and trouble.zero_came_in:
        return Sum(
            f"{text or 'its result'} is not finite, and masking the result does not mask its gradient",
            "A mask sends a zero back, and 0 * inf is NaN. Make the input safe before this op.",
            culprit,
        )
    if op in ("sqrt", "pow", "rsqrt", "log") and number in (0, None):
        advice = "The slope is infinite at 0. Add a small number first, as in `(x + 1e-8).sqrt()`."
        return Sum(
            slope, advice if op == "sqrt" else "Keep it away from 0, as with `.clamp(min=1e-8)`.", culprit
        )
    if op in ("acos", "asin"):
        return Sum(
            slope, "The slope is infinite at -1 and 1. Use `.clamp(-1 + 1e-6, 1 - 1e-6)` first.", culprit
        )
    if op in ("std", "norm", "hypot", "atan2", "cdist", "dist"):
        return Sum(
            slope,
            f"`{op}` has no slope where its operand is all zero or all equal. Add a small number.",
            culprit,
        )
    return _overflow(given, trouble) or Sum(slope, _EPSILON if given.sign == "/" else "", culprit)
