"""What Python reads from tensors. Each read is a guard node, unless it follows a free size.

Which of them matter is worked out when a graph is made; see `source.flow`.
"""

from __future__ import annotations

import inspect
import operator
import pickle
import sys
import weakref
from functools import reduce
from types import FrameType
from typing import Any

import numpy as np
import torch

from nbkit.graph import primitives
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Guard, Kind, Node, Value, fill
from nbkit.graph.ops import Op, describe
from nbkit.graph.origin import Run
from nbkit.graph.structure import leaves
from nbkit.graph.trails import Contents
from nbkit.record import naming
from nbkit.record.builder import NodeBuilder
from nbkit.record.deferred import tensors as deferred
from nbkit.record.sizes.symbols import FreeFloat, FreeSize, Symbol, with_numbers
from nbkit.source import syntax
from nbkit.source.files import notebook
from nbkit.source.stack import CodeSite
from nbkit.source.tail import Tail

# An array up to this many bytes is watched for writes that reach a tensor through shared memory.
_WATCHED_ARRAY = 1 << 20
_RANK = ("dim", "ndim", "ndimension")


class Reads:
    def __init__(self, recorder: NodeBuilder) -> None:
        self.recorder = recorder
        # Whether `before_op` has anything to do.
        self.waiting = False
        self._run: Run | None = None
        self._sighted: set[Tail] = set()
        self._alive = 0
        self._arrays: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor, CodeSite]] = {}

    def guard(
        self, what: str, op: str, func: Any, args: Any, expected: Any, site: CodeSite, **kwargs: Any
    ) -> None:
        """`args` is a template, with values in place of tensors."""
        node = Node(op, func, args, kwargs, None, site)
        node.kind, node.scope = Kind.GUARD, self.recorder.recording.stack.scope
        node.guard = Guard(
            what, self._copy(expected) if isinstance(expected, (np.ndarray, list)) else expected
        )
        node.quiet = what != "value" and not (what == "size" and site.tail.by_user)
        self._sight(site)
        self.recorder.append(node)

    def _copy(self, contents: Any) -> Contents:
        """The user may change what was read. Most such reads are only logged, so the copy counts against the budget."""
        kept = Contents(contents.copy() if isinstance(contents, np.ndarray) else pickle.dumps(contents))
        self.recorder.recording.budget.hold(kept.size, kept.release)
        return kept

    def number(self, module: torch.nn.Module, name: str, old: object, new: object, site: CodeSite) -> None:
        """A module's `forward` changes a number on it. Another call would start from another number."""
        self.guard("attribute", name, primitives.get_attribute, (module, name), old, site)
        setting = (module, name, new)
        self.recorder.effect(
            Kind.SETTING, "set_number", primitives.set_attribute, setting, {}, site
        ).quiet = True

    def _sight(self, site: CodeSite) -> None:
        """Note what the variables around a read stand for, once in a run. By analysis time many are gone."""
        if site.run is not self._run:
            self._run, self._sighted = site.run, set()
        if site.tail in self._sighted:
            return
        self._sighted.add(site.tail)
        sightings = self.recorder.recording.sightings
        frame: FrameType | None = sys._getframe()
        while frame is not None and (code := frame.f_code) is not notebook.runner:
            if sightings.wants(code):
                used = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
                own = naming.locals_of(frame) if code.co_flags & inspect.CO_OPTIMIZED else {}
                sightings.note(site.run, code, {**used, **own})
            frame = frame.f_back

    def watches(self, template: object) -> bool:
        """Whether `before_op` has anything to do for a call with these arguments."""
        return any(value.memory in self._arrays for value in leaves(template, Value))

    def before_op(self, site: CodeSite, arguments: Any) -> None:
        known = filter(None, map(self.recorder.tracker.known, leaves(arguments, torch.Tensor)))
        self.check_arrays({value.memory for value in known})
        self.waiting = bool(self._arrays)

    # Values.

    def value(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
        recorder = self.recorder
        node, operands = recorder.begin(op, func, args, kwargs, site)
        if not recorder.runs and op.name == "bool" and self._is_check(operands, site):
            result = True
        else:
            real = recorder.contents(operands, site)
            try:
                result = func(*fill(node.args, real.__getitem__), **fill(node.kwargs, real.__getitem__))
            except RuntimeError as error:
                # NumPy and Python try the other conversions just to see whether they work.
                if op.name in ("item", "numpy", "array", "bool"):
                    recorder.fail(node, error, operands)
                raise
        self.guard("value", op.name, func, node.args, result, site, **node.kwargs)
        if isinstance(result, np.ndarray) and not recorder.runs:
            # A write to it could not reach the recorded tensor, and must not reach a real one.
            result.flags.writeable = False
        elif isinstance(result, np.ndarray):
            self.watch_array(args[0], site)
        return result

    def text(self, op: Op, func: Any, args: Any, text: str, site: CodeSite) -> None:
        """Text can be parsed again. Printing a tensor that no op has used does not make it an input."""
        is_number = op.name == "format" and bool(args[1]) and not args[0].shape
        known = self.recorder.tracker.known(args[0]) is not None
        if not site.hidden and (is_number or (known and self.recorder.runs)):
            self.guard("value", op.name, func, (self.recorder.value_of(args[0], site), *args[1:]), text, site)

    def _is_check(self, operands: Any, site: CodeSite) -> bool:
        """A check that graph mode cannot make is taken to pass; the replay makes it."""
        if "distributions" in site.tags and site.tail.caller and "valid" in site.tail.caller.frozen.text:
            return True
        return (
            any(v.placeholder for v in operands)
            and site.tail.caller is not None
            and syntax.is_asserted(site.tail.caller)
        )

    def watch_array(self, tensor: torch.Tensor, site: CodeSite) -> None:
        value = self.recorder.tracker.known(tensor)
        if value is not None and tensor.nbytes <= _WATCHED_ARRAY:
            self._arrays[value.memory] = (weakref.ref(tensor), tensor.detach().clone(), site)
            # A loop may log an array in each pass, so the dead ones are cleared out only now and then.
            if len(self._arrays) > 2 * self._alive:
                self._arrays = {key: entry for key, entry in self._arrays.items() if entry[0]() is not None}
                self._alive = len(self._arrays)
            self.waiting = True

    def written(self, memories: Any) -> None:
        """Torch wrote these, so what their arrays hold now is no news."""
        for memory in memories:
            if memory in self._arrays and (tensor := self._arrays[memory][0]()) is not None:
                self.watch_array(tensor, self._arrays[memory][2])

    def check_arrays(self, memories: Any = None) -> None:
        """Record what numpy wrote into a tensor's memory, as a copy of the new contents."""
        tracker = self.recorder.tracker
        for memory in [m for m in self._arrays if memories is None or m in memories]:
            ref, before, site = self._arrays[memory]
            if (tensor := ref()) is None or (value := tracker.known(tensor)) is None:
                del self._arrays[memory]
            elif tensor.shape == before.shape and not _identical(tensor, before):
                tracker.preserve(memory, before)
                now = tensor.detach().clone()
                source = tracker.add_input(now, site, "input", None)
                node = Node("copy_", torch.Tensor.copy_, (value, source), {}, None, site)
                node.writes, node.ambient = (memory,), node.ambient._replace(grad=False)
                self.recorder.append(node)
                self._arrays[memory] = (ref, now, site)

    # Types and sizes.

    def layout(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
        if not args or not isinstance(args[0], torch.Tensor):
            return func(*args, **kwargs)
        value = self.recorder.value_of(args[0], site)
        if not self.recorder.runs and value.tracked.examples:
            result = deferred.about(value, func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if not (_is_fixed(value) and op.name in _RANK):
            self.guard("layout", op.name, func, (value, *args[1:]), result, site, **kwargs)
        return result

    def rows(self, tensor: torch.Tensor, site: CodeSite) -> None:
        """A loop over a tensor runs once for each row, even if it uses none of them."""
        value = self.recorder.value_of(tensor, site)
        if value.shape and not _is_fixed(value) and value.placeholder is None:
            self.guard("layout", "length", primitives.sizes, (value, (0,)), (tensor.size(0),), site)

    def size(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
        tensor = args[0]
        value = self.recorder.value_of(tensor, site)
        dim = 0 if op.name == "len" else next(iter((*args[1:], *kwargs.values())), None)
        if value.tracked.examples is None or (self.recorder.runs and len(value.tracked.examples) == 1):
            result = func(*args, **kwargs)
            if tensor.is_nested:
                return result
            shape = tensor.shape
        else:
            # For a dimension that does not exist, this raises what torch would.
            deferred.about(value, func, args, kwargs)
            used = range(len(value.shape)) if dim is None else [dim % len(value.shape)]
            shape = [self._free(value, tensor, d, site) if d in used else 1 for d in range(len(value.shape))]
            if dim is not None:
                result = shape[dim]
            elif op.name in ("shape", "size"):
                result = torch.Size(shape)
            else:
                result = reduce(lambda a, b: self.arithmetic(operator.mul, (a, b), False, site), shape, 1)
        if not _is_fixed(value):
            dims = (dim,) if dim is not None else site.tail.dims if op.name in ("shape", "size") else None
            if any(isinstance(size, Symbol) for size in shape):
                candidates = range(len(shape)) if dims is None else dims
                dims = tuple(d for d in candidates if d < len(shape) and not isinstance(shape[d], Symbol))
            if dims != ():
                expected = tuple(shape) if dims is None else tuple(_at(shape, d) for d in dims)
                self.guard("size", "size", primitives.sizes, (value, dims), expected, site)
        return result

    def _free(self, value: Value, tensor: torch.Tensor, dim: int, site: CodeSite) -> Any:
        if isinstance(size := value.shape[dim], int):
            return size
        assert value.tracked.examples is not None
        numbers = tuple(
            meta.shape[dim] if meta and dim < len(meta.shape) else None for meta in value.tracked.examples
        )
        vague = size is None or (size == "?" and value.tracked.vague)
        node = Node("size", torch.Tensor.size, (value, dim), {}, None, site)
        return self._symbol(
            node, numbers, value.placeholder, vague, tensor.size(dim) if self.recorder.runs else None
        )

    def _symbol(self, node: Node, numbers: Any, placeholder: str | None, vague: bool, real: Any) -> Symbol:
        recording = self.recorder.recording
        value = Value((), None, None, False, node.site)
        first = next(number for number in numbers if number is not None)
        value.tracked.examples, value.placeholder, value.tracked.vague = numbers, placeholder, vague
        value.label = str(recording.free_sizes.label(numbers, False)) if type(first) is int else "?"
        node.kind, node.result, node.optional, node.scope = Kind.SIZE, value, True, recording.stack.scope
        self.recorder.append(node)
        if real is None and not (placeholder or vague):
            real = numbers[0]
        return (FreeSize if isinstance(first, int) else FreeFloat)(value, real, recording)

    def arithmetic(self, func: Any, args: tuple[Any, ...], fixes: bool, site: CodeSite) -> Any:
        """Python computes with a free size. If that `fixes` it, the outcome becomes a guard."""
        name = describe(func).name.rstrip("_")
        node, operands = self.recorder.begin(Op(name), func, args, {}, site)
        worlds = max((len(value.tracked.examples or ()) for value in operands), default=0)
        numbers = tuple(_in_world(node, world) for world in range(worlds))
        known = all(symbol.number is not None for symbol in operands.values())
        placeholder = next((value.placeholder for value in operands if value.placeholder), None)
        real = func(*with_numbers(args)) if known else None
        if not operands or (not fixes and any(number is not None for number in numbers)):
            return (
                self._symbol(node, numbers, placeholder, any(v.tracked.vague for v in operands), real)
                if operands
                else real
            )
        if real is None and placeholder:
            real = next((number for number in numbers if number is not None), None)
            # An example can stand in for a comparison, since the guard checks it. Not for the size itself.
            if not isinstance(real, bool):
                raise Refusal(
                    f"Python needs a number at {site.quote()}\nbut the size `{next(iter(operands)).label}` of the "
                    f"placeholder `{placeholder}` is free. Read it with `.size(0)` or `.shape[0]` and pass it "
                    "straight to torch (`len`, `int` and `range` need a number), fix the size, or use `%mode off`."
                )
        elif real is None:
            real = func(*fill(node.args, self.recorder.contents(operands, site).__getitem__))
        self.guard("size", name, func, node.args, real, site)
        return real


def _in_world(node: Node, world: int) -> Any:
    try:
        return node.func(*fill(node.args, lambda value: operator.pos(value.tracked.examples[world])))  # type: ignore[index]
    except (TypeError, ArithmeticError):
        return None


def _is_fixed(value: Value) -> bool:
    """The shape of a parameter is checked once, when one is fed. A buffer can be replaced by a longer one."""
    return value.live is not None and value.live.role == "parameter"


def _at(shape: Any, dim: int) -> Any:
    return shape[dim] if -len(shape) <= dim < len(shape) else None


def _identical(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(tensor, other) or torch.allclose(tensor, other, rtol=0, atol=0, equal_nan=True)
