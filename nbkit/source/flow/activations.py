"""Calls of functions and runs of cells: a piece of code, where it was called from, and what its names mean."""

from __future__ import annotations

import ast
import builtins
import functools
import linecache
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from nbkit.graph.origin import Run, Site
from nbkit.source.files import FUNCTIONS, CodeFrame, is_ours, notebook, parsed
from nbkit.source.flow import callees
from nbkit.source.flow.expressions import key_of
from nbkit.source.flow.limits import counts_as_library
from nbkit.source.flow.objects import IMMUTABLE, NUMBER, TENSOR, Known, Sightings, agreed, known
from nbkit.source.flow.piece import Body, Function, Piece, locals_of, piece_of
from nbkit.source.flow.points import Key

_DISPLAYS: dict[type, type] = {
    ast.List: list, ast.ListComp: list, ast.Dict: dict, ast.DictComp: dict, ast.Set: set, ast.SetComp: set,
    ast.Tuple: tuple, ast.JoinedStr: str, ast.Lambda: FunctionType,
}  # fmt: skip


class Definition(NamedTuple):
    """A piece of code in its file, with the functions around it, innermost first."""

    body: Body
    file: str
    enclosing: tuple[Function, ...] = ()
    in_class: bool = False

    @property
    def name(self) -> str:
        return getattr(self.body, "name", "<lambda>")

    @property
    def packed(self) -> dict[str, type]:
        """Its `*args` and `**kwargs`."""
        args = getattr(self.body, "args", None)
        return (
            {arg.arg: kind for arg, kind in ((args.vararg, tuple), (args.kwarg, dict)) if arg} if args else {}
        )

    def is_decorated(self, *decorators: Callable[..., object]) -> bool:
        written = (getattr(node, "func", node) for node in getattr(self.body, "decorator_list", ()))
        names = {ast.unparse(node).rpartition(".")[2] for node in written}
        return any(decorator.__name__ in names for decorator in decorators)


@functools.lru_cache(maxsize=4096)
def definitions_in(tree: ast.Module, file: str) -> dict[ast.AST, Definition]:
    found: dict[ast.AST, Definition] = {}
    todo: list[tuple[ast.AST, tuple[Function, ...]]] = [(tree, ())]
    while todo:
        parent, enclosing = todo.pop()
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, FUNCTIONS):
                found[node] = Definition(node, file, enclosing, isinstance(parent, ast.ClassDef))
            todo.append((node, (node, *enclosing) if isinstance(node, FUNCTIONS) else enclosing))
    return found


@functools.lru_cache(maxsize=4096)
def definitions_of(code: CodeType, file: str) -> list[Definition]:
    """There can be several lambdas on one line. Equal code objects can be in different files."""
    tree = parsed("".join(linecache.getlines(file)).rstrip())
    return [
        found
        for node, found in definitions_in(tree, file).items()
        if found.name == code.co_name
        and code.co_firstlineno == min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))  # type: ignore[union-attr]
    ]


def is_users(code: CodeType | None) -> bool:
    return code is not None and not counts_as_library(code.co_filename) and not is_ours(code.co_filename)


@dataclass(eq=False)
class Activation:
    """One that was recorded has a `code_frame`. One that ran no op, or may have run, has only its text."""

    run: Run | None
    sightings: Sightings
    code_frame: CodeFrame | None = None
    given: Definition | None = None
    # Each caller, with the frame or the syntax of the call.
    callers: list[tuple[Activation, CodeFrame | ast.AST]] = field(default_factory=list)
    children: defaultdict[CodeFrame | ast.AST, list[Activation]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # The sites that end here, and the frames at which an op was recorded.
    sites: defaultdict[CodeFrame, list[Site]] = field(default_factory=lambda: defaultdict(list))
    computes: set[CodeFrame] = field(default_factory=set)
    # What the caller is known to have passed, and the globals that it sees.
    arguments: dict[str, Known | None] = field(default_factory=dict)
    namespace: Mapping[str, Any] | None = None
    # The position of its cell among those that ran.
    position: int = 0
    is_cell = False
    is_module_call = False
    in_module = False
    # Its variables are the graph's names; or it is the function that `trace` was given.
    is_top = False
    is_traced = False

    @cached_property
    def library(self) -> bool:
        source = self.code_frame.source if self.code_frame else None
        return source is not None and (source.library or counts_as_library(source.file))

    @cached_property
    def definition(self) -> Definition | None:
        """None if its source is not to be had."""
        if (frame := self.code_frame) is None or not frame.source.tree.body:
            return self.given
        if frame.function == "<module>":
            return Definition(frame.source.tree, frame.source.file)
        found = definitions_in(frame.source.tree, frame.source.file)
        return next(
            (found[n] for n in frame.path[::-1] if n in found and found[n].name == frame.function), None
        )

    @cached_property
    def piece(self) -> Piece | None:
        return self.definition and piece_of(self.definition.body)

    @cached_property
    def mentions(self) -> frozenset[str]:
        """The variables and attributes in it. For a library, they are found without parsing its file."""
        if self.library and self.code_frame is not None:
            return frozenset(_names_in(self.code_frame.code))
        return self.piece.names.union(self.piece.attributes) if self.piece else frozenset()

    def syntax(self, where: CodeFrame | ast.AST) -> ast.AST | None:
        """The innermost syntax at a frame that the piece knows of."""
        if not isinstance(where, CodeFrame) or self.piece is None:
            return None if isinstance(where, CodeFrame) else where
        return next((node for node in where.path[::-1] if node in self.piece.read_at), None)

    @cached_property
    def called_at(self) -> dict[ast.AST | None, list[Activation]]:
        found: dict[ast.AST | None, list[Activation]] = {}
        for where, children in self.children.items():
            found.setdefault(self.syntax(where), []).extend(children)
        return found

    @cached_property
    def sites_at(self) -> dict[ast.AST | None, list[Site]]:
        found: dict[ast.AST | None, list[Site]] = {}
        for frame, sites in self.sites.items():
            found.setdefault(self.syntax(frame), []).extend(sites)
        return found

    @cached_property
    def ops(self) -> set[ast.AST | None]:
        return {self.syntax(frame) for frame in self.computes}

    def owner_of(self, name: str) -> Body | None:
        """The function whose variable this is; None for a global."""
        assert self.definition is not None
        around = (self.definition.body, *self.definition.enclosing)
        return next((f for f in around if not isinstance(f, ast.Module) and name in locals_of(f)), None)

    # What an expression stands for. None means that it could be anything.

    @cached_property
    def _meanings(self) -> dict[ast.AST | str, Known | None]:
        return {}

    def meaning(self, node: ast.AST | None) -> Known | None:
        if node is None:
            return None
        key = node.id if isinstance(node, ast.Name) else node
        if key not in self._meanings:
            # In `n = n + 1` the inner one adds nothing to what the other assignments say.
            self._meanings[key] = NUMBER if isinstance(key, str) and self._starts_plain(key) else None
            self._meanings[key] = self._variable(key) if isinstance(key, str) else self._expression(node)
        return self._meanings[key]

    def _starts_plain(self, name: str) -> bool:
        return self.piece is not None and isinstance(
            next(iter(self.piece.bindings.get(name, ())), 0), ast.Constant
        )

    def _variable(self, name: str) -> Known | None:
        assert self.piece is not None
        sources = [node for node in self.piece.bindings.get(name, ()) if not isinstance(node, ast.AugAssign)]
        seen = self._seen(name)
        if not sources:
            return seen
        if all(isinstance(node, (ast.Import, ast.ImportFrom, ast.ClassDef)) for node in sources):
            return seen
        options = [self.meaning(source) for source in sources]
        if (inferred := agreed([*options, seen] if name in self.piece.parameters else options)) is None:
            # What it held at one moment says what sort of data it is, but not which function it was later.
            once = len(sources) == 1 and not isinstance(sources[0], ast.Starred)
            return (
                seen if seen and (once or not (seen.code or seen.name or seen.kind is type(print))) else None
            )
        return seen if seen and seen.kind is inferred.kind and inferred.get() is None else inferred

    def _seen(self, name: str) -> Known | None:
        assert self.definition is not None and self.piece is not None
        code = self.code_frame.code if self.code_frame else None
        sighted = self.sightings.of(None if self.library else self.run, code) if code else {}
        if name in sighted or name in self.arguments:
            return sighted[name] if name in sighted else self.arguments[name]
        module = sys.modules.get(self.code_frame.package) if self.code_frame else None
        in_file = module is not None and getattr(module, "__file__", None) == self.definition.file
        space = self.namespace or (vars(module) if in_file else notebook.variables)
        if (owner := self.owner_of(name)) is None:
            return next((known(at[name]) for at in (space, vars(builtins)) if name in at), None)
        if owner is not self.definition.body:
            outer = next((a for a in self.outward() if a.definition and a.definition.body is owner), None)
            return outer.meaning(ast.Name(name)) if outer else None
        is_self = code and self.definition.in_class and self.piece.parameters[:1] == [name]
        kind = space.get(code.co_qualname.partition(".")[0]) if code and is_self else None
        plain = not self.definition.is_decorated(staticmethod, classmethod)
        return Known(kind) if isinstance(kind, type) and plain else None

    def outward(self) -> Iterator[Activation]:
        activation, seen = self, set()
        while activation not in seen:
            seen.add(activation)
            yield activation
            activation = activation.callers[0][0] if activation.callers else activation

    def _expression(self, node: ast.AST) -> Known | None:
        match node:
            case ast.Constant():
                return Known(type(node.value))
            case ast.List() | ast.Tuple():
                element = agreed([self.meaning(e) for e in node.elts] or [None])
                return Known(_DISPLAYS[type(node)], parts={Key.ANY: element.kind} if element else {})
            case ast.Attribute() | ast.Subscript() | ast.Starred():
                if (whole := self.meaning(node.value)) is None or whole.kind is callees.Shown:
                    return whole
                if isinstance(node, ast.Attribute):
                    return whole.attribute(node.attr)
                return whole.element(key_of(node.slice) if isinstance(node, ast.Subscript) else Key.ANY)
            case ast.Call():
                return self._result(node)
            case ast.IfExp():
                return agreed([self.meaning(node.body), self.meaning(node.orelse)])
            case ast.BinOp() | ast.UnaryOp() | ast.Compare():
                operands = [self.meaning(n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
                if node in self.ops or any(item and item.is_a(torch.Tensor) for item in operands):
                    return TENSOR
                plain = all(item and item.is_a(*IMMUTABLE) for item in operands)
                return operands[0] if plain or (operands[0] and operands[0].is_a(list, str)) else None
        return Known(_DISPLAYS[type(node)]) if type(node) in _DISPLAYS else None

    def _result(self, call: ast.Call) -> Known | None:
        if call in self.ops:
            return TENSOR
        callee = self.meaning(call.func)
        if callee is not None and callee.is_a(type) and callee.get() not in (None, type, super):
            return Known(callee.get())
        if callee is not None and callees.shows(callee) and callees.package_of(callee)[:5] != "nbkit":
            return Known(callees.Shown)
        gives_number = callee is not None and callee.get() in (len, round)
        return (
            NUMBER if gives_number or getattr(call.func, "attr", None) == torch.Tensor.item.__name__ else None
        )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars, *code.co_cellvars)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
