"""Shape inference: what an op would return, found by running it on tensors that have no data."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbkit import compat
from nbkit.graph.node import Ambient, Value, fill
from nbkit.graph.ops import Family, named
from nbkit.graph.structure import leaves, replace
from nbkit.record.sizes.examples import UNKNOWN, UNSUPPORTED, WORLDS, Meta
from nbkit.replay import streams

# Up to this many elements an op can be tried on real zeros, where fake tensors fall short.
_TRIABLE = 1 << 22
_CACHED = 10_000


class CannotInfer(Exception):
    """The op may be fine, but its result cannot be known without values."""


@dataclass(frozen=True)
class Output:
    """One tensor of a result, in one world."""

    meta: Meta
    # The position of the operand whose memory it shares, and whether it is that very tensor.
    alias: int | None = None
    same: bool = False
    vague: bool = False


@dataclass(frozen=True)
class Question:
    op: str
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Each distinct operand with its examples: one, or one for each world.
    operands: Mapping[Value, Sequence[Any]]
    ambient: Ambient
    # Gives the real contents of an operand, or None if it has none yet.
    contents: Callable[[Value], torch.Tensor | None] = lambda value: None


class Inference:
    def __init__(self) -> None:
        self._cache: dict[Any, Any] = {}
        self._mode: Any = None

    @property
    def mode(self) -> Any:
        self._mode = self._mode or compat.fake_mode()
        return self._mode

    def answers(self, question: Question, first_is_real: bool, cached: bool = True) -> list[Any]:
        """The result in each world, with `Output`s for tensors; an exception where it failed."""
        worlds = max((len(examples) for examples in question.operands.values()), default=1)
        found = [self._answer(question, world, cached) for world in range(worlds)]
        if worlds == 1 and any(output.vague for output in leaves(found, Output)):
            found += [self._answer(question, world, cached) for world in range(1, WORLDS)]
        errors = [answer for answer in found if isinstance(answer, Exception)]
        # An op that works for one example size alone works by chance.
        failed = (
            isinstance(found[0], Exception)
            if first_is_real
            else len(found) - len(errors) < min(len(found), 2)
        )
        if failed:
            raise next((error for error in errors if not isinstance(error, _NoSuchWorld)), errors[0])
        return found

    def _answer(self, question: Question, world: int, cached: bool) -> Any:
        metas = {value: examples[world % len(examples)] for value, examples in question.operands.items()}
        if any(meta is None for meta in metas.values()):
            return _NoSuchWorld("no example size suits all of its operands")
        key = None
        if cached:
            position = {value: (index, meta) for index, (value, meta) in enumerate(metas.items())}
            parts = replace(
                (question.args, question.kwargs), (Value, np.ndarray), lambda x: _key(x, position)
            )
            key = (
                question.func,
                repr(parts),
                question.ambient,
                None if metas else torch.get_default_device(),
            )
            if key in self._cache:
                return self._cache[key]
        try:
            with compat.inferring():
                answer, final = self._run(question, metas, world)
        except Exception as error:
            return error.with_traceback(None)
        if key is not None and final:
            if len(self._cache) > _CACHED:
                self._cache.clear()
            self._cache[key] = answer
        return answer

    def _run(self, question: Question, metas: dict[Value, Any], world: int) -> tuple[Any, bool]:
        """The answer, and whether it holds for all operands with these shapes."""
        if question.op.startswith(("_nested", "to_sparse", "sparse_")):
            raise CannotInfer(UNSUPPORTED)
        tensors = [meta for meta in metas.values() if isinstance(meta, Meta)]
        triable = sum(math.prod(meta.shape) for meta in tensors) <= _TRIABLE and question.op != "call"
        family = named(question.op).family
        try:
            if Family.PACKING in family or (Family.RECURRENT in family and any(map(_is_index, tensors))):
                raise NotImplementedError("it needs the lengths")
            answer = _call(question, metas, self.mode, world)
        except compat.SizeDependsOnData:
            try:
                return _call(question, metas, compat.fake_mode(unknown_sizes=True), world), False
            except compat.NO_RULE as error:
                return _by_trying(question, metas, world, triable, error), False
        except compat.NO_RULE as error:
            return _by_trying(question, metas, world, triable, error), False
        except Exception:
            if not triable:
                raise
            # Real tensors word the error as eager code does, and now and then do not fail at all.
            return _call(question, metas, None, world), False
        if len({meta.dtype for meta in tensors}) > 1:
            _check_dtypes(question, metas, world, triable)
        return answer, True


class _NoSuchWorld(CannotInfer):
    pass


def _by_trying(
    question: Question, metas: dict[Value, Any], world: int, triable: bool, error: Exception
) -> Any:
    """Torch has no rule for the op. It runs on its real integer operands, and on zeros for the rest."""
    known = {v: question.contents(v) for v, m in metas.items() if _is_index(m)} if triable else {}
    if not triable or any(contents is None for contents in known.values()):
        raise CannotInfer(f"torch has no rule for it that does without values ({error})") from None
    answers, errors = [], []
    for number in (0, 1):
        try:
            answers.append(_call(question, metas, None, world, known, number))
        except Exception as failure:
            errors.append(failure)
    if (
        not answers
        and str(errors[0]) == str(errors[1])
        and not isinstance(errors[0], torch.linalg.LinAlgError)
    ):
        raise errors[0]
    if not answers or leaves(answers[0], Output) != leaves(answers[-1], Output):
        raise CannotInfer(f"its result depends on the values of its operands ({error})") from None
    if isinstance(error, compat.SizeDependsOnData) and Family.LOSS not in named(question.op).family:
        # Torch says so itself, and two tries that agree prove nothing.
        return replace(answers[0], Output, lambda output: _unless_empty(output, world))
    return answers[0]


def _unless_empty(output: Output, world: int) -> Output:
    """A result that zeros and ones leave empty, such as the residuals of `lstsq`, may have any size."""
    shape = [size or UNKNOWN[world] for size in output.meta.shape]
    return Output(output.meta.resized(shape), vague=True) if 0 in output.meta.shape else output


def _is_index(meta: Any) -> bool:
    return isinstance(meta, Meta) and not (meta.dtype.is_floating_point or meta.dtype.is_complex)


def _key(item: Any, position: Mapping[Value, Any]) -> Any:
    return position[item] if isinstance(item, Value) else (item.shape, item.dtype, hash(item.tobytes()))


def _check_dtypes(question: Question, metas: dict[Value, Any], world: int, triable: bool) -> None:
    """Fake tensors accept mixtures of dtypes that the real kernels do not."""
    if Family.PRODUCT in named(question.op).family:
        small = {v: m.resized([1] * len(m.shape)) if isinstance(m, Meta) else m for v, m in metas.items()}
        _call(question, small, None, world)
    elif triable and question.op != "call":
        errors = []
        # An op can object to zeros, or to ones; it objects to a dtype whatever the values.
        for number in (0, 1):
            try:
                _call(question, metas, None, world, number=number)
                return
            except RuntimeError as error:
                errors.append(error)
        if str(errors[0]) == str(errors[1]):
            # Lengths and offsets are right as neither, so the real ones have the last word.
            known = {v: question.contents(v) for v, m in metas.items() if _is_index(m)}
            _call(question, metas, None, world, {v: real for v, real in known.items() if real is not None})


def _call(
    question: Question,
    metas: dict[Value, Any],
    mode: Any,
    world: int,
    known: Mapping[Value, Any] | None = None,
    number: int = 0,
) -> Any:
    """Run the op on fake tensors or, with no mode, on real ones full of `number`."""
    devices = {torch.device("cpu"), *(m.device for m in metas.values() if isinstance(m, Meta))}
    with contextlib.ExitStack() as stack:
        if mode is None:
            stack.enter_context(streams.untouched(device for device in devices if device.type != "meta"))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        else:
            stack.enter_context(mode)
        built = {
            value: meta.build(None if mode else number) if isinstance(meta, Meta) else meta
            for value, meta in metas.items()
        }
        built.update({value: tensor.clone() for value, tensor in (known or {}).items()})
        args, kwargs = replace((question.args, question.kwargs), torch.Generator, lambda generator: None)
        result = question.func(*fill(args, built.__getitem__), **fill(kwargs, built.__getitem__))
        operands = list(built.values())
        return replace(result, torch.Tensor, lambda tensor: _output(tensor, operands, world))


def _output(tensor: torch.Tensor, operands: list[Any], world: int) -> Output:
    if any(isinstance(size, torch.SymInt) for size in tensor.shape):
        shape = [UNKNOWN[world] if isinstance(size, torch.SymInt) else size for size in tensor.shape]
        meta = Meta((-1,), (), tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf)
        return Output(meta.resized(shape), vague=True)
    meta = Meta.of(tensor)
    tensors = [(i, operand) for i, operand in enumerate(operands) if isinstance(operand, torch.Tensor)]
    same = next((i for i, operand in tensors if operand is tensor), None)
    alias = next((i for i, operand in tensors if compat.is_alias(operand, tensor)), None)
    return Output(meta, alias if same is None else same, same is not None)
