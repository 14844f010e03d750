"""Finding the line to point at. It may have made no node: `nn.ReLU(inplace=True)`, or `classes = 2`."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Callable, Iterator
from typing import Any

from nbkit.explain.explanation import Clue
from nbkit.explain.history import History, is_from_outside
from nbkit.graph.node import Node, Value, dtype_text
from nbkit.graph.ops import Family, is_a
from nbkit.graph.origin import Frame, Run, Site
from nbkit.source.constructors import made_at
from nbkit.source.files import notebook, parsed

_CELLS_SEARCHED = 200


def made_here(history: History, value: Value, what: str) -> list[Clue]:
    """A clue for the line that made `value`. `what` is said of it, as in "is float64"."""
    note = f"{history.code(value)} {what}"
    if not is_from_outside(value):
        return [Clue(value.site, note, obvious=True)]
    variable = value.name and value.name.partition(".")[0]
    clues = assignment_clues(variable, value.site, note)
    if not value.is_weight and (whole := _dataset_of(history, value)) is not None:
        clues.append(Clue(whole.site, f"{history.code(value)} looks like a batch of {history.code(whole)}"))
    return clues


def _dataset_of(history: History, batch: Value) -> Value | None:
    """A loader hides where its batches come from, but often only one variable has such rows."""
    alike = {
        value
        for value in history.program.names.values()
        if not (is_from_outside(value) or value.is_weight)
        and (value.dtype, value.shape[1:]) == (batch.dtype, batch.shape[1:])
        and _rows(value) > _rows(batch) > 0
    }
    return alike.pop() if len(alike) == 1 else None


def _rows(value: Value) -> int:
    return value.shape[0] if value.shape and isinstance(value.shape[0], int) else 0


def cast_clue(history: History, weight: Value) -> Clue:
    """The line that gave a weight its dtype."""
    casts = [node for node in history.writers(weight.memory) if is_a(node, Family.CAST)]
    return Clue((casts[-1] if casts else weight).site, f"this makes the weights {dtype_text(weight.dtype)}")


def op_clues(node: Node, note: str) -> list[Clue]:
    """A clue for an op. If one of torch's layers ran it, the line to change is that layer's constructor."""
    in_layer = node.scope is not None and node.stack and node.stack[-1].library
    layer = node.scope.module.get() if node.scope and in_layer else None
    if layer is None or not type(layer).__module__.startswith("torch.nn") or layer not in made_at:
        return [Clue(node.site, note)]
    return [Clue(made_at[layer], note), Clue(node.site, f"`{node.module}` is called here", obvious=True)]


def constructor_clues(node: Node, note: str) -> list[Clue]:
    """The line that built the layer of an op. In a stack of copies, the one that built their original."""
    layer = node.scope.module.get() if node.scope else None
    alike = [site for made, site in made_at.items() if type(made) is type(layer)]
    site = made_at.get(layer) if layer is not None else None
    return [Clue(site, note)] if site else [Clue(site, note) for site in alike[-1:]]


def block_clues(site: Site, note: str) -> list[Clue]:
    """The innermost `with` around a line of a notebook."""
    for frame in reversed(site.frames):
        lines = _lines_of(frame)
        blocks = [n for n in ast.walk(_parsed(lines)) if isinstance(n, ast.With)]
        if around := [
            block.lineno for block in blocks if block.lineno <= frame.line <= (block.end_lineno or 0)
        ]:
            return [Clue(_site_at(frame, max(around), lines), note)]
    return []


def call_at(frame: Frame) -> ast.Call | None:
    """The call that a frame was making, however many lines it takes."""
    calls = (node for node in ast.walk(_parsed(_lines_of(frame))) if isinstance(node, ast.Call))
    here = [
        call
        for call in calls
        if frame.columns and (call.lineno, call.col_offset) == (frame.line, frame.columns[0])
    ]
    # In `f(x).g()` both calls begin at the same place.
    ending = [call for call in here if frame.columns and call.end_col_offset == frame.columns[1]]
    return next(iter(ending or here[-1:]), None)


def number_line(number: float, site: Site, note: str) -> list[Clue]:
    """The line that spells out a number, in the code around a site."""
    return _line_near(
        site, note, lambda n: isinstance(n, ast.Assign) and getattr(n.value, "value", None) == number
    )


def key_clues(key: str, site: Site, note: str) -> list[Clue]:
    """The line that assigns to `something[key]`, in the code around a site."""

    def assigns(node: ast.AST) -> bool:
        if not isinstance(node, ast.Subscript) or not isinstance(node.ctx, ast.Store):
            return False
        return isinstance(node.slice, ast.Constant) and node.slice.value == key

    return _line_near(site, note, assigns)


def _line_near(site: Site, note: str, matches: Callable[[ast.AST], bool]) -> list[Clue]:
    for frame in reversed(site.frames):
        lines = _lines_of(frame)
        for node in ast.walk(_parsed(lines)):
            if isinstance(node, (ast.stmt, ast.expr)) and matches(node):
                return [Clue(_site_at(frame, node.lineno, lines), note)]
    return []


def _lines_of(frame: Frame) -> list[str]:
    """The cell or the file of a frame, if it is the user's and is still as it was."""
    if frame.library or (frame.cell is not None and frame.cell >= len(notebook.typed)):
        return []
    text = "".join(linecache.getlines(frame.file)) if frame.cell is None else notebook.typed[frame.cell]
    lines = text.splitlines()
    return lines if lines[frame.line - 1 : frame.line] == [frame.text] else []


def _site_at(frame: Frame, line: int, lines: list[str]) -> Site:
    return Site((Frame(frame.file, line, lines[line - 1], frame.cell, frame.function),), Run(frame.cell))


def _parsed(lines: list[str]) -> ast.Module:
    return parsed("\n".join("" if line.startswith(("%", "!")) else line for line in lines))


def assignment_clues(name: str | None, site: Site, note: str) -> list[Clue]:
    """The notebook line that last assigned a variable before `site`, and for a loop, what it runs over."""
    if name is None or (found := _assignment(name, site)) is None:
        return []
    where, statement = found
    if isinstance(statement, ast.For):
        names = (node.id for node in ast.walk(_items_of(statement, name)) if isinstance(node, ast.Name))
        source = next(filter(None, (_assignment(other, where) for other in names)), None)
        return [Clue(source[0] if source else where, f"`{name}` is one of the items from here")]
    return [Clue(where, note)]


def _items_of(loop: ast.For, name: str) -> ast.expr:
    """In `for x, y in zip(xs, ys)`, each variable has its own."""
    parts = getattr(loop.target, "elts", [])
    if isinstance(loop.iter, ast.Call) and len(loop.iter.args) == len(parts) > 1:
        return next(
            (arg for arg, part in zip(loop.iter.args, parts) if getattr(part, "id", None) == name), loop.iter
        )
    return loop.iter


def number_clues(number: Any, site: Site) -> list[Clue]:
    """The line `hidden = 64`, if the code at `site` mentions `hidden` and the number in question is 64."""
    texts = [frame.text for frame in reversed(site.frames) if not frame.library]
    for name in dict.fromkeys(re.findall(r"(?<![\w.])[A-Za-z_]\w*\b(?![(.=])", " ".join(texts))):
        if found := _assignment(name, site):
            value = getattr(found[1], "value", None)
            if isinstance(value, ast.Constant) and value.value == number:
                return [Clue(found[0], f"the {number!r} is chosen here")]
    return []


def _assignment(name: str, site: Site) -> tuple[Site, ast.Assign | ast.For] | None:
    use = next((frame for frame in site.frames if frame.cell is not None), None)
    if use is None or use.cell is None or use.cell >= len(notebook.typed):
        return None
    for number in range(use.cell, max(use.cell - _CELLS_SEARCHED, 0), -1):
        if name not in notebook.typed[number]:
            continue
        lines = notebook.typed[number].splitlines()
        for statement in reversed(list(_statements(lines))):
            frame = Frame("", statement.lineno, lines[statement.lineno - 1], number)
            earlier = number < use.cell or frame.line < use.line
            if earlier and name in _targets(statement):
                return Site((frame,), Run(number)), statement
    return None


def _statements(lines: list[str]) -> Iterator[ast.Assign | ast.For]:
    """The assignments and loops of a cell, outside its functions and classes."""
    todo: list[Any] = _parsed(lines).body[::-1]
    while todo:
        statement = todo.pop()
        if isinstance(statement, (ast.Assign, ast.For)):
            yield statement
        if isinstance(statement, (ast.For, ast.While, ast.If, ast.With)):
            todo += [*statement.body, *getattr(statement, "orelse", ())][::-1]


def _targets(statement: ast.Assign | ast.For) -> set[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}
