"""What the source around a call says: which variable gets the result, and what a read is for."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from nbkit.graph.ops import TRAINING_FLAG
from nbkit.graph.prune import ANYTHING, EFFECTS
from nbkit.source.files import FUNCTIONS, LOOPS, Span, Spot, span_of

# The result goes to the caller, who knows more.
RETURNED = "<returned>"

_LOOKING_CALLS = frozenset(
    """print display pprint append extend format write log info debug warning warn error set_postfix
    set_postfix_str set_description add_scalar add_scalars add_histogram add_image plot imshow scatter
    hist bar matshow semilogy title set_title show""".split()
)
_LOOKING_OBJECTS = frozenset("plt pyplot ax axs axes fig sns".split())
# What is in their test, or their index, chooses what runs.
_CHOICES = (ast.IfExp, ast.BoolOp, ast.ListComp, ast.GeneratorExp, ast.Subscript)


def target(spot: Spot) -> Any:
    """The variable that takes the result: a name, a list of targets, `RETURNED` or None."""
    *around, node = spot.path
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


def statement(spot: Spot) -> list[Any]:
    """The syntax from the innermost statement down to the instruction."""
    starts = [i for i, node in enumerate(spot.path) if isinstance(node, ast.stmt)]
    return spot.path[starts[-1] :] if starts else []


def statement_span(spot: Spot) -> Span:
    return span_of(path[0]) if (path := statement(spot)) else spot.span


def looks(spot: Spot) -> bool | None:
    """Whether the statement only prints, formats, plots, appends or adds up. None if it returns."""
    path = statement(spot)
    if not path:
        return False
    first, inner = path[0], path[1:]
    printed = any(isinstance(node, ast.Call) and callee(node) in ("print", "display") for node in inner[:1])
    if not printed and any(_chooses(outer, child) for outer, child in pairwise(inner)):
        return False
    if any(isinstance(node, ast.Lambda) for node in inner):
        return None
    if isinstance(first, (ast.Expr, ast.Assign, ast.AugAssign, ast.Return)) and any(map(_formats, inner)):
        return True
    if isinstance(first, ast.Return):
        return None
    if isinstance(first, ast.Expr):
        # With no call around it, it is a cell's last line, on display.
        calls = [node for node in inner[:-1] if isinstance(node, ast.Call)]
        return not calls or _is_looking_call(calls[0]) or callee(calls[0]) in ("round", "float", "int", "len")
    if isinstance(first, ast.AugAssign):
        return isinstance(first.op, ast.Add)
    if isinstance(first, ast.Assign):
        value = first.value
        if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add):
            return ast.unparse(first.targets[0]) in (ast.unparse(value.left), ast.unparse(value.right))
        return isinstance(value, ast.Call) and _root(value.func) in _LOOKING_OBJECTS
    return False


def _chooses(outer: ast.AST, child: ast.AST) -> bool:
    picked = getattr(outer, "elt", None) or getattr(outer, "value", None)
    branches = (outer.body, outer.orelse) if isinstance(outer, ast.IfExp) else ()
    return isinstance(outer, _CHOICES) and child is not picked and child not in branches


def _formats(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.Mod) and isinstance(getattr(node.left, "value", None), str)
    return isinstance(node, ast.JoinedStr) or (
        isinstance(node, ast.Call) and callee(node) in ("format", "str")
    )


def _is_looking_call(call: ast.Call) -> bool:
    return callee(call) in _LOOKING_CALLS or _root(call.func) in _LOOKING_OBJECTS


def callee(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _root(node: Any) -> str | None:
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)


def dims_used(spot: Spot) -> tuple[int, ...] | None:
    """The dimensions that `x.shape[1]` or `_, t, c = x.shape` takes; None if it may be any."""
    if len(spot.path) < 3:
        return None
    parent, node = spot.path[-2:]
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


@functools.lru_cache(maxsize=1024)
def at_stake(spot: Spot) -> frozenset[str]:
    """The variables that the branches from here on could assign or change."""
    found: set[str] = set()
    scope = next((node for node in reversed(spot.path) if isinstance(node, FUNCTIONS)), spot.path[0])
    line = statement_span(spot).start[0]
    for start, changes, leaves_loop in _branches(scope):
        if start >= line:
            found |= changes
            for loop in spot.path if leaves_loop else ():
                found.update(_changes(loop) if isinstance(loop, LOOPS) else ())
    return frozenset(found)


@functools.lru_cache(maxsize=64)
def _branches(scope: ast.AST) -> list[tuple[int, set[str], bool]]:
    """For each branch of a function or cell: its line, what it changes, and whether it can leave a loop."""
    return [
        (
            node.lineno,
            set(_changes(node)),
            any(isinstance(n, (ast.Break, ast.Continue)) for n in _same_scope(node)),
        )
        for node in _same_scope(scope)
        if isinstance(node, (ast.If, ast.Match, *LOOPS))
        or (isinstance(node, (ast.Assign, ast.Return)) and any(map(_picks, ast.walk(node))))
    ]


def _picks(node: ast.AST) -> bool:
    """`a if test else b`, `options[i]` and `max(a, b)` choose a tensor without computing anything."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, (ast.Name, ast.Call))
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in ("max", "min", "sorted")
    return isinstance(node, (ast.IfExp, ast.BoolOp))


def _changes(block: ast.AST) -> Iterator[str]:
    for node in (block, *_same_scope(block)):
        if isinstance(node, ast.Return):
            yield ANYTHING
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield _root(node) or EFFECTS
        elif (
            isinstance(node, ast.Expr)
            and isinstance(node.value, ast.Call)
            and not _is_looking_call(node.value)
        ):
            yield from (EFFECTS, _root(node.value) or EFFECTS)


def _same_scope(node: ast.AST) -> Iterator[Any]:
    todo = list(ast.iter_child_nodes(node))
    while todo:
        yield (child := todo.pop())
        if not isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            todo.extend(ast.iter_child_nodes(child))


def text_so_far(spot: Spot) -> str:
    """The source of the function or cell, up to the end of the running statement."""
    first = 0 if spot.function == "<module>" else spot.code.co_firstlineno - 1
    return "".join(spot.source.lines[first : statement_span(spot).end[0]])


def seeds_a_generator(spots: Sequence[Spot]) -> bool:
    """`Generator.manual_seed` is out of a recorder's sight, so the source has to tell."""
    pattern = re.compile(r"(?<!torch)(?<!cuda)(?<!random)\.(manual_seed|set_state)\(")
    return any(pattern.search(text_so_far(spot)) for spot in spots)


def names_default_generator(spots: Sequence[Spot]) -> bool:
    return any("default_generator." in text_so_far(spot) for spot in spots)


def built_unseen(spots: Sequence[Spot], name: str | None) -> bool:
    """Whether the running code made this tensor with `torch.Tensor([...])`, which no mode sees."""
    constructor = r"\b[A-Za-z]*Tensor\("
    if name is None:
        return any(re.search(constructor, spot.frame.text) for spot in spots[-1:])
    return any(re.search(rf"\b{re.escape(name)}\s*=.*{constructor}", text_so_far(spot)) for spot in spots)


def clears_gradient(spot: Spot) -> str | None:
    """ "zero" or "none" if this is the test of `if w.grad is not None: <clear w.grad>`."""
    path = statement(spot)
    if len(path) != 3 or not isinstance(path[0], ast.If) or path[0].orelse:
        return None
    gradient = ast.unparse(path[2])
    if ast.unparse(path[0].test) != f"{gradient} is not None" or len(path[0].body) != 1:
        return None
    idioms = {".zero_()": "zero", ".data.zero_()": "zero", " = None": "none"}
    return idioms.get(ast.unparse(path[0].body[0]).removeprefix(gradient))


def switches_dropout(spot: Spot) -> bool:
    """Whether this read of `training` only switches an op that `for_eval` knows."""
    path = [node for node in statement(spot)[:-1] if not isinstance(node, (ast.keyword, ast.UnaryOp))]
    if path and isinstance(path[-1], ast.Call):
        return callee(path[-1]) in TRAINING_FLAG
    if path and isinstance(path[-1], ast.IfExp):
        zero = any(getattr(branch, "value", None) == 0 for branch in (path[-1].body, path[-1].orelse))
        return zero and "drop" in ast.unparse(path[-1])
    return False


def is_asserted(spot: Spot) -> bool:
    """Whether this is the whole test of an `assert`."""
    path = statement(spot)
    return (
        bool(path)
        and isinstance(path[0], ast.Assert)
        and path[1:] in ([], [path[0].test])
        and (isinstance(path[0].test, (ast.Call, ast.Compare)))
    )
