"""What the source around a call says: which variable gets the result, and which sizes are used."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Sequence
from typing import Any

from nbkit.graph.ops import named
from nbkit.source.files import CodeFrame, Span, span_of

# The result goes to the caller, who knows more.
RETURNED = "<returned>"


def target(frame: CodeFrame) -> Any:
    """The variable that takes the result: a name, a list of targets, `RETURNED` or None."""
    *around, node = frame.path
    if isinstance(node, ast.AugAssign):
        return _names(node.target)
    parent = around[-1] if around else None
    if (
        isinstance(parent, ast.Tuple)
        and isinstance(assign := around[-2], ast.Assign)
        and assign.value is parent
    ):
        names = _names(assign.targets[0])
        return (
            names[parent.elts.index(node)]
            if isinstance(names, list) and len(names) == len(parent.elts)
            else None
        )
    if isinstance(parent, (ast.Lambda, ast.Return)):
        return RETURNED
    if isinstance(parent, ast.Assign) and parent.value is node:
        return _names(parent.targets[0])
    if isinstance(parent, (ast.AnnAssign, ast.NamedExpr)) and parent.value is node:
        return _names(parent.target)
    return None


def _names(node: ast.expr) -> Any:
    if isinstance(node, (ast.Tuple, ast.List)) and not any(isinstance(e, ast.Starred) for e in node.elts):
        return [_names(element) for element in node.elts]
    return node.id if isinstance(node, ast.Name) and node.id != "_" else None


def statement(frame: CodeFrame) -> list[Any]:
    """The syntax from the innermost statement down to the instruction."""
    starts = [i for i, node in enumerate(frame.path) if isinstance(node, ast.stmt)]
    return frame.path[starts[-1] :] if starts else []


def statement_span(frame: CodeFrame) -> Span:
    return span_of(path[0]) if (path := statement(frame)) else frame.span


def is_shown(frame: CodeFrame) -> bool:
    """Whether this is only turned into text or printed, by a statement that keeps nothing."""
    path = statement(frame)
    if len(path) < 2 or not isinstance(path[0], ast.Expr):
        return False
    printed = isinstance(path[1], ast.Call) and ast.unparse(path[1].func) == "print" and len(path) == 3
    return printed or len(path) == 2 or isinstance(path[-2], ast.FormattedValue)


def callee(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def dims_used(frame: CodeFrame) -> tuple[int, ...] | None:
    """The dimensions that `x.shape[1]` or `_, t, c = x.shape` takes; None if it may be any."""
    if len(frame.path) < 3:
        return None
    parent, node = frame.path[-2:]
    read = node.func if isinstance(node, ast.Call) else node
    if getattr(read, "attr", None) not in ("shape", "size"):
        return None
    if isinstance(parent, ast.Subscript) and parent.value is node:
        try:
            index = ast.literal_eval(parent.slice)
        except ValueError:
            return None
        return (index,) if isinstance(index, int) else None
    if isinstance(parent, ast.Assign) and len(parent.targets) == 1:
        elements = getattr(parent.targets[0], "elts", [])
        if elements and not any(isinstance(element, ast.Starred) for element in elements):
            return tuple(i for i, element in enumerate(elements) if getattr(element, "id", None) != "_")
    return None


def text_so_far(frame: CodeFrame) -> str:
    """The source of the function or cell, up to the end of the running statement."""
    first = 0 if frame.function == "<module>" else frame.code.co_firstlineno - 1
    return "".join(frame.source.lines[first : statement_span(frame).end[0]])


def seeds_a_generator(code_frames: Sequence[CodeFrame]) -> bool:
    """`Generator.manual_seed` is out of a recorder's sight, so the source has to tell."""
    pattern = re.compile(r"(?<!torch)(?<!cuda)(?<!random)\.(manual_seed|set_state)\(")
    return any(pattern.search(text_so_far(frame)) for frame in code_frames)


def names_default_generator(code_frames: Sequence[CodeFrame]) -> bool:
    return any("default_generator." in text_so_far(frame) for frame in code_frames)


def built_unseen(code_frames: Sequence[CodeFrame], name: str | None) -> bool:
    """Whether the running code made this tensor with `torch.Tensor([...])`, which no mode sees."""
    constructor = r"\b[A-Za-z]*Tensor\("
    if name is None:
        return any(re.search(constructor, frame.frozen.text) for frame in code_frames[-1:])
    return any(
        re.search(rf"\b{re.escape(name)}\s*=.*{constructor}", text_so_far(frame)) for frame in code_frames
    )


def clears_gradient(frame: CodeFrame) -> str | None:
    """ "zero" or "none" if this is the test of `if w.grad is not None: <clear w.grad>`."""
    path = statement(frame)
    if len(path) != 3 or not isinstance(path[0], ast.If) or path[0].orelse:
        return None
    gradient = ast.unparse(path[2])
    if ast.unparse(path[0].test) != f"{gradient} is not None" or len(path[0].body) != 1:
        return None
    idioms = {".zero_()": "zero", ".data.zero_()": "zero", " = None": "none"}
    return idioms.get(ast.unparse(path[0].body[0]).removeprefix(gradient))


def switches_dropout(frame: CodeFrame) -> bool:
    """Whether this read of `training` only switches an op that `for_eval` knows."""
    path = [node for node in statement(frame)[:-1] if not isinstance(node, (ast.keyword, ast.UnaryOp))]
    if path and isinstance(path[-1], ast.Call):
        return bool(named(callee(path[-1]) or "").evaluation) and not _is_hand_written(frame, path[-1].func)
    if path and isinstance(path[-1], ast.IfExp):
        zero = any(getattr(branch, "value", None) == 0 for branch in (path[-1].body, path[-1].orelse))
        return zero and "drop" in ast.unparse(path[-1])
    return False


def _is_hand_written(frame: CodeFrame, func: ast.expr) -> bool:
    """People write a `dropout` of their own, as a function or as a method."""
    if isinstance(func, ast.Attribute):
        return ast.unparse(func.value) in frame.code.co_varnames[: frame.code.co_argcount]
    function = getattr(sys.modules.get(frame.package), ast.unparse(func), None)
    return not str(getattr(function, "__module__", "torch")).startswith("torch")


def is_asserted(frame: CodeFrame) -> bool:
    """Whether this is the whole test of an `assert`."""
    path = statement(frame)
    return (
        bool(path)
        and isinstance(path[0], ast.Assert)
        and path[1:] in ([], [path[0].test])
        and (isinstance(path[0].test, (ast.Call, ast.Compare)))
    )
