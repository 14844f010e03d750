"""Noting which tensors a loop was handed as its batch, and where in the batch each one was.

A recorder sees tensors, never the tuple that they came in. So at each backward pass this looks at the
variables of the loops around it, and at what a `DataLoader` has returned since the last one.
"""

from __future__ import annotations

import ast
import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import NamedTuple

import numpy as np
import torch

from nbkit.graph.live import Tracked
from nbkit.graph.node import Node, Value
from nbkit.graph.step import Path, uncounted
from nbkit.record import naming
from nbkit.source import loops
from nbkit.source.files import CodeFrame
from nbkit.source.stack import CodeSite

# A batch with more fields than this is rather a data set.
_WIDEST = 64
_DEEPEST = 4
# A framework fetches the batches of one update ahead of time.
_AHEAD = 256


class Item(NamedTuple):
    path: Path
    # None for an array, and for a tensor that no op has used.
    tracked: Tracked | None
    # The variable that holds it or its container, and whether it is the former.
    variable: str | None = None
    direct: bool = False


class Batch(NamedTuple):
    # A loop, the target of an unpacking in one, or else the number of a data set.
    source: ast.AST | int
    items: tuple[Item, ...]
    # The variables that may by now hold something computed from what they were given.
    reassigned: frozenset[str] = frozenset()


class _Held(NamedTuple):
    variable: str
    item: object


class Handed:
    def __init__(self) -> None:
        # By the loss of each backward pass, so that an entry goes when its node is forgotten.
        self._batches: weakref.WeakKeyDictionary[Tracked, list[Batch]] = weakref.WeakKeyDictionary()
        self._loaded: deque[tuple[int, list[tuple[Path, weakref.ref[torch.Tensor]]]]] = deque(maxlen=_AHEAD)

    def loaded(self, dataset: object, batch: object) -> None:
        """A `DataLoader` has returned this."""
        tensors = [(path, weakref.ref(t)) for path, t, _, _ in _walk(batch) if isinstance(t, torch.Tensor)]
        self._loaded.append((id(dataset), tensors))

    def note(self, node: Node, site: CodeSite, known: Callable[[object], Value | None]) -> None:
        """`node` computes gradients, and is being recorded."""
        batches = list(self._from_loaders(known)) if self._loaded else []
        frame: FrameType | None = sys._getframe()
        for code_frame in reversed(site.own):
            while frame is not None and frame.f_code is not code_frame.code:
                frame = frame.f_back
            if frame is None:
                break
            if targets := _targets(code_frame):
                variables = naming.locals_of(frame)
                for source, target, reassigned, replaced in targets:
                    filled = _filled(target, variables, frame.f_globals)
                    if (
                        filled is not None
                        and type(filled) is not int
                        and (items := _items(filled, replaced, known))
                    ):
                        batches.append(Batch(source, items, reassigned))
            frame = frame.f_back
        if batches and (key := _key(node)) is not None:
            self._batches[key] = batches

    def of(self, node: Node) -> list[Batch]:
        return self._batches.get(key, []) if (key := _key(node)) is not None else []

    def _from_loaders(self, known: Callable[[object], Value | None]) -> Iterator[Batch]:
        """A batch that no op has used yet waits for a later backward pass, if it is still alive."""
        for _ in range(len(self._loaded)):
            dataset, tensors = entry = self._loaded.popleft()
            alive = [(path, tensor) for path, ref in tensors if (tensor := ref()) is not None]
            items = tuple(Item(path, value.tracked) for path, tensor in alive if (value := known(tensor)))
            if items:
                yield Batch(dataset, items)
            if len(items) < len(alive):
                self._loaded.append(entry)


def _key(node: Node) -> Tracked | None:
    return next((value.tracked for value in (*node.outputs, *node.inputs)), None)


@functools.lru_cache(maxsize=256)
def _targets(frame: CodeFrame) -> list[tuple[ast.AST, ast.expr, frozenset[str], frozenset[str]]]:
    """Each source of a batch with its variables, those that are assigned again, and those that lose their item."""
    around = loops.loops_of(frame)
    found = [(loop, loop, target) for loop in around if (target := loops.target_of(loop)) is not None]
    found += [(loop, target, target) for loop in around[-1:] for target in loops.unpackings(loop)]
    return [
        (source, target, loops.reassigned(loop, target), loops.replaced(loop, target))
        for loop, source, target in found
    ]


def _filled(target: ast.expr, variables: Mapping[str, object], outer: Mapping[str, object]) -> object:
    """The item that was unpacked into a target, put together again."""
    if isinstance(target, (ast.Tuple, ast.List)):
        parts: list[object] = []
        for element in target.elts:
            rest = _filled(element.value, variables, outer) if isinstance(element, ast.Starred) else None
            if isinstance(rest, _Held) and isinstance(rest.item, list):
                parts += rest.item
            else:
                parts.append(_filled(element, variables, outer))
        return tuple(parts)
    if not isinstance(target, ast.Name):
        return None
    item = variables[target.id] if target.id in variables else outer.get(target.id)
    if type(item) in (str, float):
        return None
    return item if type(item) is int else _Held(target.id, uncounted(item))


def _items(
    batch: object, replaced: frozenset[str], known: Callable[[object], Value | None]
) -> tuple[Item, ...]:
    return tuple(
        Item(path, value.tracked if (value := known(item)) else None, variable, direct)
        for path, item, variable, direct in _walk(uncounted(batch))
        if variable not in replaced
    )


def _walk(
    item: object, path: Path = (), variable: str | None = None, direct: bool = False
) -> Iterator[tuple[Path, object, str | None, bool]]:
    if isinstance(item, _Held):
        yield from _walk(item.item, path, item.variable, True)
    elif isinstance(item, (torch.Tensor, np.ndarray)):
        yield path, item, variable, direct
    elif len(path) < _DEEPEST:
        for key, part in _parts(item):
            if isinstance(key, (int, str)):
                yield from _walk(part, (*path, key), variable)


def _parts(item: object) -> list[tuple[Hashable, object]]:
    if isinstance(item, (tuple, list)):
        return list(enumerate(item)) if len(item) <= _WIDEST else []
    if isinstance(item, Mapping):
        return list(item.items()) if len(item) <= _WIDEST else []
    if callable(item) or isinstance(item, (ModuleType, torch.optim.Optimizer, torch.utils.data.DataLoader)):
        return []
    return list(getattr(item, "__dict__", {}).items())[:_WIDEST]
