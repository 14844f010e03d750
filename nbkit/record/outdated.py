"""Where the recording is no longer what the notebook says or holds."""

from __future__ import annotations

import ast
import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from nbkit import compat
from nbkit.graph.live import Tracked, has_no_value
from nbkit.graph.node import Kind, Node, Value
from nbkit.record.recording import Recording
from nbkit.record.tracker import name_of
from nbkit.source.files import notebook, parsed


class Outdated(NamedTuple):
    """Why a value is not what the notebook would give now, and the cell that would put that right."""

    reason: str
    cell: int | None
    # False where it only follows from an outdated value.
    is_cause: bool = True

    def __str__(self) -> str:
        return self.reason if self.cell is None else f"{self.reason}; run In[{self.cell}] again"


def outdated_nodes(recording: Recording, nodes: Sequence[Node]) -> dict[Node, Outdated]:
    """For the nodes of a graph of this recording. Call `read_variables` first."""
    values = outdated_values(recording, nodes)
    return {node: values[v.tracked] for node in nodes for v in node.outputs if v.tracked in values}


def outdated_values(recording: Recording, nodes: Sequence[Node]) -> dict[Tracked, Outdated]:
    """The same by `Value.tracked`, with the notebook's variables whether or not `nodes` make them."""
    found: dict[Tracked, Outdated] = {}
    # For the values that make all that follows them outdated: what to call them.
    spreading: dict[Tracked, str] = {}
    for name, value in recording.tracker.names.items():
        if (
            name in notebook.variables
            and not value.declared
            and (mark := _of_variable(recording, name, value))
        ):
            found[value.tracked] = mark
            if isinstance(notebook.variables[name], torch.Tensor) and not value.site.run.replaced:
                spreading[value.tracked] = name
    newest = {**dict(_created(recording.nodes)), **recording.tracker.names}
    edited = _edited_definitions(recording)
    for node in nodes:
        cell = node.site.run.cell
        if edited and not node.site.run.replaced and (edit := _edit_behind(node, edited)):
            found.update({value.tracked: edit[1] for value in node.outputs})
            spreading.update({value.tracked: edit[0] for value in node.outputs})
        for value in node.inputs if cell is not None and not node.site.run.replaced else ():
            if old := _superseded(value, cell or 0, newest):
                found[value.tracked] = Outdated(
                    f"`{old}` was made anew in In[{newest[old].site.run.cell}]", cell
                )
                spreading[value.tracked] = old
        source = next((spreading[v.tracked] for v in node.inputs if v.tracked in spreading), None)
        for value in node.outputs if source and not node.site.run.replaced else ():
            found.setdefault(value.tracked, Outdated(f"it comes from the old `{source}`", cell, False))
        spreading.update({value.tracked: source for value in node.outputs if source})
    return found


def _edited_definitions(recording: Recording) -> dict[tuple[int, int], tuple[str, int]]:
    """By cell and line: the function or class that it is in, if a later run of that cell has changed it."""

    def definitions(cell: int) -> dict[str, ast.FunctionDef | ast.ClassDef]:
        body = parsed(notebook.history[cell]).body if cell < len(notebook.history) else []
        return {part.name: part for part in body if isinstance(part, (ast.FunctionDef, ast.ClassDef))}

    found: dict[tuple[int, int], tuple[str, int]] = {}
    for *earlier, last in recording.cell_numbers.values():
        now = {name: ast.dump(part) for name, part in definitions(last).items()} if earlier else {}
        for cell in earlier if now else ():
            for name, part in definitions(cell).items():
                if name in now and now[name] != ast.dump(part):
                    found |= {
                        (cell, line): (name, last) for line in range(part.lineno, (part.end_lineno or 0) + 1)
                    }
    return found


def _edit_behind(node: Node, edited: dict[tuple[int, int], tuple[str, int]]) -> tuple[str, Outdated] | None:
    for frame in node.stack:
        if edit := edited.get((frame.cell or 0, frame.line)):
            name, cell = edit
            # A model keeps its old class until it is made again, however often it is called.
            if (node.site.run.cell or 0) > cell:
                return name, Outdated(
                    f"it still runs the `{name}` from before In[{cell}]; make the model again", None
                )
            return name, Outdated(f"`{name}` was edited in In[{cell}]", node.site.run.cell)
    return None


def _of_variable(recording: Recording, name: str, value: Value) -> Outdated | None:
    held, made_in = notebook.variables[name], value.site.run.cell
    if not isinstance(held, torch.Tensor):
        return Outdated(f"`{name}` is no longer a tensor", made_in)
    if held is not value.tracked.ref():
        return Outdated(f"`{name}` was assigned again, unrecorded", _last_to_assign(name) or made_in)
    if value.live is not None:
        return None
    unwritten = value.memory > 0 and value.memory not in recording.tracker.written and not has_no_value(held)
    if unwritten and compat.version(held) != value.tracked.version:
        return Outdated(f"`{name}` was changed in place, unrecorded", made_in)
    if value.site.run.replaced:
        return Outdated(f"the cell that made `{name}` has run again without making it", None)
    return None


def _superseded(value: Value, used_in: int, newest: dict[str, Value]) -> str | None:
    """The name of a value whose cell has made another since this use. `h = h + 1` can be run twice."""
    name = name_of(value) if value.site.run.replaced else None
    if name is None or name not in newest or newest[name].tracked is value.tracked:
        return None
    return name if (value.site.run.cell or 0) < used_in < (newest[name].site.run.cell or 0) else None


def _created(nodes: Iterable[Node]) -> Iterator[tuple[str, Value]]:
    for node in nodes:
        value = node.result
        if type(value) is Value and value.live and value.live.created and node.kind is not Kind.INPUT:
            yield name_of(value) or "", value


def _last_to_assign(name: str) -> int | None:
    for number, source in reversed(list(enumerate(notebook.history))):
        # A cell that does not parse did not run.
        with contextlib.suppress(SyntaxError):
            parts = ast.walk(ast.parse(source)) if name in source else ()
            if any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in parts):
                return number
    return None


def warn_if_hidden(recording: Recording, name: object) -> None:
    """A notebook's variable wins over a function's, which surprises when the function ran later."""
    if not isinstance(name, str) or not (
        older := recording.tracker.names.get(name := name.removesuffix(".grad"))
    ):
        return
    for node in reversed(recording.nodes) if older.live is None else ():
        if node.result is older or node.site is older.site:
            return
        if node.name == name:
            site = node.scope.outermost.site if node.scope else node.site
            owners = [site.frames[variable.depth] for variable in site.variables if variable.name == name]
            if owners and not any(frame.library or frame.function == "<module>" for frame in owners):
                warnings.warn(
                    f"`{name}` is the variable from {older.site.frames[0]}. "
                    f"The newer one, from {owners[-1]}, is `{owners[-1].function}.{name}`.",
                    stacklevel=3,
                )
                return
