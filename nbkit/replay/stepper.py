"""Binding batches to a program's inputs, and running one step on them. `fit.py` has the loop around it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nbkit.graph.depend import descendants
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value, dtype_text, shape_text, type_text
from nbkit.graph.program import Program
from nbkit.graph.step import Field, LoopStep, Path, uncounted
from nbkit.observe.observer import Observer
from nbkit.replay import feeds
from nbkit.replay.executable import Executable, Results
from nbkit.replay.guards import Assumed
from nbkit.replay.initialise import prepared
from nbkit.replay.sentinel import Sentinel, Spoiled

_LISTED = 6


class _Place(NamedTuple):
    """Where the tensor for a value is: in which of a step's batches, and where in that."""

    value: Value
    batch: int
    path: Path


class _Bound(NamedTuple):
    sentinel: Sentinel
    places: list[_Place]
    # Pairs of places at which the recorded batch had one and the same tensor.
    shared: list[tuple[_Place, _Place]]


class Stepper:
    """Runs any program on batches: a step of a loop, a graph with placeholders, or either one loaded.

    >>> import nbkit
    >>> program = nbkit.trace(lambda x, y: x - y, torch.ones(1), torch.ones(1))._program
    >>> Stepper(program, [program.names["output"]]).run([{"y": torch.ones(1), "x": torch.zeros(1)}])
    (tensor([-1.]),)
    """

    def __init__(
        self,
        program: Program,
        fetched: Sequence[Value] = (),
        kind: type[Executable] = Executable,
        assume: bool = False,
    ) -> None:
        self.program, self.fetched, self._kind = program, fetched, kind
        # With `assume` it goes past the guards that fail, and this collects them for one warning.
        self.assumed = Assumed()
        self._always = (self.assumed,) if assume else ()
        self.step = program.step or _as_step(program)
        # How many batches one step takes. It is more than one with accumulation.
        self.size = self.step.size
        # Where the last step made NaNs, if it did.
        self.spoiled: Spoiled | None = None
        self._every = [Field(program.own(f.value), f.path, f.batch, f.drawn) for f in self.step.fields]
        # A pruned step may not use them all.
        self._fields = [field for field in self._every if field.value in program.producer]
        self._bound: dict[Hashable, _Bound] = {}

    def run(self, batches: Sequence[object], *observers: Observer) -> Results:
        """One step. With fewer than `size` batches it does what `can_finish` says, and fetches nothing."""
        batches = [uncounted(batch) for batch in batches]
        key = tuple(map(_layout, batches))
        sentinel, places, shared = self._bound.get(key) or self._bind(key, batches)
        for first, second in shared:
            _check_same(first, second, batches[first.batch])
        results = sentinel.run(
            [_tensor(place, batches[place.batch]) for place in places], *self._always, *observers
        )
        self.spoiled = sentinel.spoiled
        return results

    def can_finish(self, count: int) -> bool:
        """Whether the passes of so few batches can run: followed by the update, if the step `flushes`."""
        return self._shortened(count) is not None

    def _bind(self, key: Hashable, batches: Sequence[object]) -> _Bound:
        places = [place for number, batch in enumerate(batches) for place in self._places(number, batch)]
        program, fetched = self.program, self.fetched
        if len(batches) < self.size:
            program, fetched = self._shortened(len(batches)) or program, ()
        first: dict[Value, _Place] = {}
        places = [place for place in places if place.value in program.producer]
        shared = [(first[p.value], p) for p in places if first.setdefault(p.value, p) is not p]
        fed = list(first)
        executable = prepared(program, fed, fetched, self._kind)
        used = {value for node in executable.nodes for value in node.inputs}
        missing = [f for f in self._fields if not f.drawn and f.value in used and f.value not in fed]
        if missing:
            raise Refusal(self._lacks(missing, batches[min(missing[0].batch, len(batches) - 1)]))
        self._bound[key] = _Bound(Sentinel(executable), list(first.values()), shared)
        return self._bound[key]

    def _places(self, number: int, batch: object) -> list[_Place]:
        fields = [field for field in self._fields if field.batch == number]
        if batch is None or type(batch) is int:
            return []
        if isinstance(batch, Mapping):
            return self._by_name(number, batch, fields)
        parts = [(i,) for i in range(len(batch))] if isinstance(batch, (tuple, list)) else [()]
        if not self.step.by_order:
            paths = {field: _adapted(field.path, batch) for field in fields if field.path is not None}
            return [_Place(f.value, number, path) for f, path in paths.items() if _has(batch, path)]
        # With no loader to go by, only a batch of just these fields is sure to mean them.
        every = [field for field in self._every if field.batch == number]
        if len(parts) != len(every) or any(field.path is None for field in every):
            raise Refusal(self._lacks(every, batch))
        places = [_Place(field.value, number, parts[int(field.path[0])]) for field in fields if field.path]
        for place in places:
            tensor, value = _tensor(place, batch), place.value
            if (tensor.dtype, tensor.dim()) != (value.dtype, len(value.shape)):
                raise Refusal(
                    f"A batch has {dtype_text(tensor.dtype)} {shape_text(tuple(tensor.shape))} in the place of "
                    f"`{value.name}`, which is {type_text(value)}.\n{_advice(every)}"
                )
        return places

    def _by_name(self, number: int, batch: Mapping[object, object], fields: Sequence[Field]) -> list[_Place]:
        found: dict[Value, Path] = {}
        again = []
        for field in fields:
            if field.path and isinstance(field.path[0], str) and _has(batch, field.path):
                if found.setdefault(field.value, field.path) != field.path:
                    again.append((field.value, field.path))
            elif field.value.name is not None and field.value.name in batch:
                found.setdefault(field.value, (field.value.name,))
        taken = {path[0] for path in found.values()}
        for name, value in self._other_names.items() if self.size == 1 else ():
            if name in batch and name not in taken:
                found.setdefault(value, (name,))
        # With a key to spare, samples that the step would take on its own are likely misspelt.
        rows = {value.shape[:1] for value in found}
        spare = len({path[0] for path in found.values()}) < len(batch)
        if spare and (
            not found or any(f.value not in found and f.value.shape[:1] in rows for f in fields if f.drawn)
        ):
            raise Refusal(self._lacks(fields, batch))
        return [_Place(value, number, path) for value, path in (*found.items(), *again)]

    @property
    def _other_names(self) -> dict[str, Value]:
        """What else a batch can stand for: data that no weight has a part in."""
        program = self.program
        state = [value for value in program.producer if abs(value.memory) in program.state]
        modelled = {*state, *descendants(program.nodes, state)}
        given = {field.value for field in self._fields if not field.drawn}
        # A loader's own field of that name is not the one that the step computes from its other fields.
        modelled.update(descendants(program.nodes, given) if not self.step.by_order else ())
        inputs = {node.name: node.result for node in program.inputs if node.name}
        return {name: v for name, v in {**program.names, **inputs}.items() if v not in modelled}

    def _lacks(self, fields: Sequence[Field], batch: object) -> str:
        if isinstance(batch, Mapping):
            got = f"has the keys {', '.join(map(repr, batch)) or 'none'}"
        else:
            got = ("is a number" if type(batch) is int else f"is a {type(batch).__name__}") + (
                f" of {len(batch)}" if isinstance(batch, (tuple, list)) else ""
            )
        if not fields:
            return f"This graph takes no batch, and one {got}.\nTo run it n times, pass `range(n)`."
        lines = [
            f"  `{f.value.name or '(no name)'}`  {type_text(f.value)}  {f.value.site.quote()}" for f in fields
        ]
        advice = _advice(fields if self.step.by_order else self._fields)
        if not self.step.by_order and any(field.path is None for field in fields):
            cause = "Python made or chose that in each pass, which a replay cannot. Draw it with torch, or give it."
            advice = f"{cause}\n{advice}"
        elif isinstance(batch, (torch.Tensor, np.ndarray)) and len(self._fields) > self.size:
            advice = "`fit` takes many batches, such as a `DataLoader`. For one, write `fit([(x, y)])`."
        elif type(batch) is int:
            advice = f"Python chose that in each pass, and a step can only draw what torch draws.\n{advice}"
        return "\n".join(
            [f"A batch {got}, and the step needs", *list(dict.fromkeys(lines))[:_LISTED], advice]
        )

    def _shortened(self, count: int) -> Program | None:
        """The passes of the first `count` batches."""
        program = self.program
        absent = [field.value for field in self._fields if field.batch >= count]
        lacking = {*absent, *descendants(program.nodes, absent)}
        backward = [node for node in program.nodes if node.kind is Kind.BACKWARD]
        whole = [node for node in backward if lacking.isdisjoint(node.inputs)]
        if not whole or len(whole) * self.size != len(backward) * count:
            return None
        nodes: list[Node] = list(program.nodes[: program.nodes.index(whole[-1]) + 1])
        nodes += program.nodes[program.nodes.index(backward[-1]) + 1 :] if self.step.flushes else ()
        made = {value for node in nodes for value in node.outputs}
        outside = (program.producer[v] for node in nodes for v in node.inputs if v not in made)
        if any(node.kind is not Kind.INPUT or node.result in lacking for node in outside):
            return None
        return program.keeping(node for node in nodes if lacking.isdisjoint((*node.inputs, *node.outputs)))


def _as_step(program: Program) -> LoopStep:
    """Any other graph takes its declared inputs, in the order that they were declared."""
    named = [node for node in program.inputs if node.name]
    declared = [node for node in named if node.op == "placeholder" or node.result.declared]
    # A placeholder is its name, however often the cell that declares it ran.
    names = list(dict.fromkeys(node.name for node in declared or named))
    if not declared and len(names) < len(named):
        raise Refusal(
            "This graph has several passes of a loop, and `fit` would run them all on each batch.\n"
            "Take one step of the loop: `nbkit.get_graph(step=-1).fit(...)`."
        )
    fields = (
        Field(n.result, (names.index(n.name),) if declared else None, drawn=not declared)
        for n in declared or named
    )
    return LoopStep(tuple(fields), by_order=True)


def _advice(fields: Sequence[Field]) -> str:
    if not all(field.value.name for field in fields):
        return "To give it, assign it to a variable in the loop, and record again."
    keys = dict.fromkeys(f"{field.value.name!r}: ..." for field in fields)
    return f"Give each batch as a dict: `{{{', '.join(keys)}}}`."


def _check_same(first: _Place, second: _Place, batch: object) -> None:
    if not torch.equal(_tensor(first, batch), _tensor(second, batch)):
        a, b = ("batch" + "".join(f"[{key!r}]" for key in place.path) for place in (first, second))
        raise Refusal(
            f"`{a}` and `{b}` differ, but the recorded batches had one tensor in both places, so the step "
            "cannot tell their uses apart.\nRecord the loop again with two tensors: `.clone()` one of them."
        )


def _layout(batch: object) -> Hashable:
    if isinstance(batch, (tuple, list)):
        return len(batch)
    return tuple(batch) if isinstance(batch, Mapping) else type(batch).__qualname__


def _adapted(path: Path, batch: object) -> Path:
    """A lone tensor and a tuple of one mean the same."""
    if isinstance(batch, (tuple, list)):
        return (0,) if path == () and len(batch) == 1 else path
    return () if path == (0,) and isinstance(batch, (torch.Tensor, np.ndarray)) else path


def _at(batch: object, path: Path) -> object:
    for key in path:
        parts: Any = batch if isinstance(batch, (tuple, list, Mapping)) else vars(batch)
        batch = parts[key]
    return batch


def _has(batch: object, path: Path) -> bool:
    try:
        found = _at(batch, path)
    except (LookupError, TypeError):
        return False
    return not (isinstance(found, (tuple, list)) and any(isinstance(item, torch.Tensor) for item in found))


def _tensor(place: _Place, batch: object) -> torch.Tensor:
    found, value = _at(batch, place.path), place.value
    if not isinstance(found, torch.Tensor):
        # The loop made its tensor from an array, and chose the dtype then.
        tensor = feeds.as_tensor(value.name or "batch", found, value)
        return tensor.to(value.dtype) if value.dtype and torch.can_cast(tensor.dtype, value.dtype) else tensor
    # A framework moves a batch to the device before the recorder sees it.
    return found if found.device == value.device or value.device is None else found.to(value.device)
