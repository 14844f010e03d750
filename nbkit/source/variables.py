"""Which variables take the result of a call, in library code too. Worked out when an address needs it."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from nbkit.graph.origin import Frame, Variable
from nbkit.source.files import FUNCTIONS, CodeFrame


def frames_of(code_frames: Sequence[CodeFrame]) -> tuple[Frame, ...]:
    """A layer written by hand runs in `__call__`, which says nothing, so that frame takes its class's name."""
    frames = [frame.frozen for frame in code_frames]
    for depth, frame in enumerate(code_frames):
        if frame.function == "__call__" and not frame.source.library:
            # A base class may hand every call on to the `forward` of the class that matters.
            inner = code_frames[min(depth + 1, len(code_frames) - 1)]
            *owner, _ = (inner if inner.function == "forward" else frame).code.co_qualname.split(".")
            if owner and owner[-1].isidentifier():
                frames[depth] = dataclasses.replace(frames[depth], function=owner[-1])
    return tuple(frames)


def variables_of(code_frames: Sequence[CodeFrame], depth: int) -> tuple[Variable, ...]:
    """For the call that `code_frames` end in, whose frame is at `depth` of its stack."""
    return tuple(_follow(code_frames, depth, None, None, False))


@functools.lru_cache(maxsize=1024)
def gives_up_argument(frame: CodeFrame) -> bool:
    """Whether the function can reach the call's argument afterwards only through the call's result."""
    *around, call = frame.path
    if not isinstance(call, ast.Call) or not call.args:
        return False
    given = call.args[0]
    if not isinstance(given, ast.Name):
        return isinstance(given, ast.BinOp) or (
            isinstance(given, ast.Call) and ast.unparse(given).startswith("self.")
        )
    function = next((node for node in reversed(around) if isinstance(node, FUNCTIONS)), None)
    if function is None or not _replaces(around[-1], given.id):
        return False
    return not any(_reads(statement, given.id, call.lineno) for statement in ast.iter_child_nodes(function))


def _replaces(statement: ast.AST, name: str) -> bool:
    return isinstance(statement, ast.Assign) and [ast.unparse(target) for target in statement.targets] == [
        name
    ]


def _reads(node: ast.AST, name: str, before: int) -> bool:
    """Whether code above that line uses the variable, other than for its type or to make its next value."""
    if getattr(node, "lineno", 0) > before or _replaces(node, name):
        return False
    if isinstance(node, ast.Attribute) and node.attr in ("shape", "size", "dtype", "device"):
        return False
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Load)
    return any(_reads(child, name, before) for child in ast.iter_child_nodes(node))


def _follow(
    code_frames: Sequence[CodeFrame], depth: int, part: int | None, slot: int | None, handed: bool
) -> Iterator[Variable]:
    """Follow `part` of the result outwards. `slot` is its place in the tuple that it travels in, if any."""
    if not code_frames or depth < 0:
        return
    *around, node = code_frames[-1].path
    while around:
        parent = around[-1]
        if isinstance(parent, ast.Tuple) and slot is None and node in _items(parent):
            slot = parent.elts.index(node)
        elif isinstance(parent, ast.Subscript) and parent.value is node:
            index = getattr(parent.slice, "value", None)
            if type(index) is not int or (slot != index and (slot, part) != (None, None)):
                return
            part, slot = index if slot is None else part, None
        elif not isinstance(parent, ast.IfExp) or parent.test is node:
            break
        node = around.pop()
    statement = node if isinstance(node, ast.AugAssign) or not around else around[-1]
    if isinstance(statement, (ast.Return, ast.Lambda)):
        yield from _returned(code_frames, depth, part, slot, handed)
    for target in _targets(statement, node):
        takers = [(target, part, slot)]
        if items := _items(target):
            whole = [(item, index, None) for index, item in enumerate(items) if part is None]
            takers = whole if slot is None else [(item, part, None) for item in items[slot : slot + 1]]  # type: ignore[assignment]
        for taker, its_part, its_slot in takers:
            unpacked = enumerate(_items(taker)) if its_part is not None and slot is None else ()
            for inner, item in [(None, taker), *unpacked]:
                name = item.attr if isinstance(item, ast.Attribute) else getattr(item, "id", "_")
                if name != "_" and not its_slot:
                    yield Variable(depth, name, its_part, handed, inner)
            for place in _places_in_result(code_frames[-1], taker):
                if place is None or its_slot is None:
                    yield from _returned(
                        code_frames, depth, its_part, its_slot if place is None else place, True
                    )


def _returned(
    code_frames: Sequence[CodeFrame], depth: int, part: int | None, slot: int | None, handed: bool
) -> Iterator[Variable]:
    if not slot:
        yield Variable(depth, "", part, handed)
    yield from _follow(code_frames[:-1], depth - 1, part, slot, handed)


def _targets(statement: ast.AST, value: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.Assign) and statement.value is value:
        return statement.targets
    if isinstance(statement, (ast.AnnAssign, ast.NamedExpr)) and statement.value is value:
        return [statement.target]
    return [statement.target] if isinstance(statement, ast.AugAssign) and statement is value else []


def _items(node: ast.AST | None) -> list[ast.expr]:
    """The items of a tuple, as far as their positions are known."""
    items = node.elts if isinstance(node, ast.Tuple) else []
    return items[: next((i for i, item in enumerate(items) if isinstance(item, ast.Starred)), len(items))]


def _places_in_result(frame: CodeFrame, variable: ast.expr) -> set[int | None]:
    """Where every later `return` has this variable: None for the whole result, or an index."""
    function = next((node for node in reversed(frame.path) if isinstance(node, FUNCTIONS)), None)
    text, places = ast.unparse(variable), []
    for statement in _returns(function) if function else ():
        if statement.value is not None and statement.lineno >= frame.line:
            parts = [(None, statement.value), *enumerate(_items(statement.value))]
            places.append({place for place, item in parts if ast.unparse(item) == text})
    return set.intersection(*places) if places else set()


def _returns(block: ast.AST) -> Iterator[ast.Return]:
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.Return):
            yield node
        elif not isinstance(node, (ast.expr, ast.ClassDef, *FUNCTIONS)):
            yield from _returns(node)
