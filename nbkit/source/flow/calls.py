"""Who calls whom: the recorded stacks, and the user's functions that may have run without an op."""

from __future__ import annotations

import ast
import functools
import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch

from nbkit.graph.node import HOOKS, Kind, Node
from nbkit.graph.origin import Run, Site
from nbkit.source.files import CodeFrame, notebook, parsed
from nbkit.source.flow import disk, limits
from nbkit.source.flow.activations import Activation, Definition, definitions_in, definitions_of, is_users
from nbkit.source.flow.objects import Known, Sightings
from nbkit.source.flow.piece import parameters_of
from nbkit.source.flow.points import ANY_NAME, Call, Point
from nbkit.source.stack import CodeSite

Load = tuple[ast.Attribute, Point]
Position = tuple[Activation, CodeFrame]
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
# Nodes after which the expression's value is a tensor that the graph follows, or nothing.
_COMPUTING = (Kind.OP, Kind.BACKWARD, Kind.UPDATE)


class CallTree:
    def __init__(self, nodes: Sequence[Node], sightings: Sightings) -> None:
        self.sightings = sightings
        self.activations: list[Activation] = []
        self.positions: dict[CodeSite, Position | None] = {}
        self._by_key: dict[Hashable, Activation] = {}
        # The user's functions by name, for calls on objects of unknown type.
        self._named: defaultdict[str, list[Definition]] = defaultdict(list)
        # The calls at which a function is handed over to be called, rather than called.
        self.handed: set[tuple[Activation, ast.AST]] = set()
        # The calls of `eval` and its like, which see variables that the text does not name.
        self.peeking: list[tuple[Activation, Call]] = []
        # The calls whose callee is not known, so that those found for them are only candidates.
        self.guessed: set[tuple[Activation, ast.AST]] = set()
        # The calls that load an attribute, such as `getattr`, by that attribute's name.
        self._reflecting: defaultdict[str, list[tuple[Activation, list[Load]]]] = defaultdict(list)
        # By generator function, its calls that only make the generator.
        self.generators: dict[ast.AST, list[Activation]] = {}
        self.file_reads: list[tuple[Activation, Call, disk.Access]] = []
        # An input's site is where it was first used or, in a trace, the caller's line.
        sites = {
            (n.site, n.kind in _COMPUTING and not n.error): None for n in nodes if n.kind is not Kind.INPUT
        }
        for site in dict.fromkeys(site for site, _ in sites):
            if isinstance(site, CodeSite) and (position := self._position(site)) is not None:
                position[0].sites[position[1]].append(site)
                position[0].computes.update([position[1]] if (site, True) in sites else [])
        self.updating, self.writing = _writers(nodes)
        # Where numpy was seen to have written into a tensor.
        self.array_writes = {
            node.site for node in nodes if node.func is torch.Tensor.copy_ and _is_numpys(node)
        }
        self.cells = self._in_order(list(dict.fromkeys(site.run for site, _ in sites)))
        self._learn_definitions()
        # The list grows as calls are found.
        self.ran = len(self.activations)
        for activation in self.activations:
            if len(self.activations) > limits.CALLS + limits.CALLS_PER_CALL * self.ran:
                raise limits.TooMuchCode
            if not activation.library and activation.piece is not None:
                self._expand(activation)
        self.mentioning: defaultdict[str, list[Activation]] = defaultdict(list)
        # By attribute, the user's code that assigns a variable to it.
        self.keeping: defaultdict[str, list[Activation]] = defaultdict(list)
        for activation in self.activations:
            for name in activation.piece.kept_in if not activation.library and activation.piece else ():
                self.keeping[name].append(activation)
            for name in activation.mentions:
                self.mentioning[name].append(activation)

    def loads_of(self, name: str) -> Iterator[tuple[Activation, list[Load]]]:
        """Where an attribute may be loaded. Libraries look up names all the time, so only their plain loads count."""
        for key in dict.fromkeys(
            (*self.mentioning, *self._reflecting) if name == ANY_NAME else (name, ANY_NAME)
        ):
            yield from self._reflecting.get(key, ())
            for activation in self.mentioning.get(key, ()):
                is_plain = ANY_NAME not in (name, key) or not activation.library
                if (is_plain or (activation.in_module and key != ANY_NAME)) and activation.piece:
                    yield activation, activation.piece.attributes.get(key, [])

    # The recorded stacks.

    def _position(self, site: CodeSite) -> Position | None:
        if site not in self.positions:
            base, code_frames = site.base, site.tail.code_frames
            traced = (base is None or base.is_root) and site.tail.from_trace
            # The code that called `trace` is no part of the recording.
            position = None if base is None or traced else self._position(base)
            for index, frame in enumerate(code_frames):
                first = index == 0
                activation = self._enter(None if traced and first else position, frame, site.run)
                if first and base is not None and not base.is_root:
                    activation.is_module_call = activation.in_module = True
                    activation.is_traced |= position is None or (
                        base.tail.from_trace and not base.tail.code_frames
                    )
                activation.is_traced |= traced and first
                activation.is_top |= site.is_root or (first and not traced and (base is None or base.is_root))
                position = (activation, frame)
            self.positions[site] = position
        return self.positions[site]

    def _enter(self, position: Position | None, frame: CodeFrame, run: Run) -> Activation:
        caller = position[0] if position else None
        if caller is not None and frame.function in _COMPREHENSIONS:
            # It is part of the function that it is written in.
            for outer in caller.outward():
                if outer.code_frame is not None and _is_within(frame, outer.code_frame):
                    return outer
        # A generator is one activation, wherever its items are taken.
        shared = frame.code.co_flags & inspect.CO_GENERATOR and not limits.counts_as_library(
            frame.source.file
        )
        code = frame.source if frame.function == "<module>" else id(frame.code)
        key = (run, None if shared else position, code)
        if key not in self._by_key:
            self._by_key[key] = activation = Activation(run, self.sightings, frame)
            activation.in_module = caller is not None and caller.in_module
            self.activations.append(activation)
        activation = self._by_key[key]
        if position is not None and position not in activation.callers:
            activation.callers.append(position)
            position[0].children[position[1]].append(activation)
        return activation

    def _in_order(self, runs: list[Run]) -> list[Activation]:
        """Every cell from the first recorded one on. One that ran no op can still pass a number along."""
        roots: defaultdict[Run | None, list[Activation]] = defaultdict(list)
        for activation in self.activations:
            if (
                not activation.callers
                and activation.code_frame
                and activation.code_frame.function == "<module>"
            ):
                roots[activation.run].append(activation)
        cells: list[Activation] = []
        first: dict[Run | None, int] = {}
        done = None
        for run in sorted(runs, key=lambda run: run.cell or 0) if all(run.cell for run in runs) else runs:
            if run.cell is not None:
                cells += self._unrecorded(run.cell if done is None else done, run.cell)
                done = run.cell + 1
            first[run] = len(cells)
            cells += [root for root in roots[run] if root.piece and not root.library] or [self._cell("")]
        cells += [] if done is None else self._unrecorded(done, len(notebook.history))
        for activation in self.activations:
            activation.position = first.get(activation.run, 0)
        for position, cell in enumerate(cells):
            cell.is_cell, cell.position = True, position
        for activation in self.activations:
            *_, root = activation.outward()
            activation.position = root.position
        return cells

    def _unrecorded(self, start: int, stop: int) -> list[Activation]:
        return [self._cell(text) for text in notebook.history[start:stop]]

    def _cell(self, text: str) -> Activation:
        self.activations.append(Activation(None, self.sightings, given=Definition(parsed(text.rstrip()), "")))
        return self.activations[-1]

    # Calls that left no node.

    def _learn_definitions(self) -> None:
        texts = (text for text in notebook.history if "def " in text or "lambda" in text)
        files = {parsed(text.rstrip()): "" for text in texts}
        files.update(
            {
                a.code_frame.source.tree: a.code_frame.source.file
                for a in self.activations
                if a.code_frame and not a.library
            }
        )
        for tree, file in files.items():
            for definition in definitions_in(tree, file).values():
                self._named[definition.name].append(definition)
        used = {name for tree in files for name in _uncalled_names(tree)}
        self._passed_around = [
            name
            for name, found in self._named.items()
            if name == "<lambda>" or (name in used and not found[-1].in_class)
        ]

    def _expand(self, caller: Activation) -> None:
        assert caller.piece is not None
        recorded = {syntax for syntax, children in caller.called_at.items() if children} | caller.ops
        for syntax, call in caller.piece.calls.items():
            if sees_all(caller.meaning(call.syntax.func), call):
                self.peeking.append((caller, call))
            elif load := attribute_of(caller, call, getattr, vars):
                self._reflecting[load.attr].append((caller, [(load, call.result)]))
            elif access := disk.read_by(caller, call.syntax):
                self.file_reads.append((caller, call, access))
            if syntax not in recorded:
                for definition, function in self._callees(caller, call):
                    self._add(caller, syntax, definition, function, call)
            for argument in (
                call.arguments if syntax in caller.ops or not caller.called_at.get(syntax) else ()
            ):
                for definition, function in self._functions(caller, argument):
                    self.handed.add((self._add(caller, syntax, definition, function), syntax))
        for name in caller.piece.attributes.keys() & self._named.keys():
            for definition in self._named[name]:
                for syntax, _ in caller.piece.attributes[name] if _is_property(definition) else ():
                    if syntax in caller.piece.read_at and syntax not in recorded:
                        self._add(caller, syntax, definition, None)
        for syntax in caller.piece.read_at.keys() - recorded if self._named else ():
            for definition, function in self._behind(caller, syntax):
                self._add(caller, syntax, definition, function)

    def _behind(self, caller: Activation, syntax: ast.AST) -> Iterator[tuple[Definition, Known | None]]:
        """The user's methods that an assignment to an attribute or to an element calls."""
        if not isinstance(syntax, (ast.Attribute, ast.Subscript)) or not isinstance(syntax.ctx, ast.Store):
            return
        if owner := caller.meaning(syntax.value):
            yield from _defined(
                owner.attribute("__setitem__" if isinstance(syntax, ast.Subscript) else "__setattr__")
            )
        for definition in self._named.get(getattr(syntax, "attr", ""), ()):
            if definition.is_decorated(property.setter):
                yield definition, None

    def _callees(self, caller: Activation, call: Call) -> Iterator[tuple[Definition, Known | None]]:
        func = call.syntax.func
        callee = caller.meaning(func)
        if is_magic(call) and not caller.called_at.get(call.syntax):
            text = getattr(call.arguments[-1], "value", None)
            yield from [(Definition(parsed(text.rstrip()), ""), None)] if isinstance(text, str) else []
        elif functions := list(self._functions(caller, func)):
            yield from functions
        elif callee is None:
            # Any of the user's methods with that name, or any function that is passed around.
            self.guessed.add((caller, call.syntax))
            for name in [func.attr] if isinstance(func, ast.Attribute) else self._passed_around:
                yield from ((definition, None) for definition in self._named.get(name, ()))
        elif callee.code is None and callee.owner is None:
            for name in ("__init__",) if callee.is_a(type) else ("__call__", "forward"):
                yield from _defined(callee.attribute(name))

    def _functions(self, caller: Activation, node: ast.expr) -> Iterator[tuple[Definition, Known | None]]:
        """The user's functions that this expression can stand for."""
        assert caller.definition is not None and caller.piece is not None
        here = caller.definition
        sources = caller.piece.bindings.get(node.id, []) if isinstance(node, ast.Name) else [node]
        written = [s for s in sources if isinstance(s, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda))]
        around = here.enclosing if isinstance(here.body, ast.Module) else (here.body, *here.enclosing)
        yield from ((Definition(function, here.file, around), None) for function in written)
        if not written and isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            yield from _defined(caller.meaning(node))

    def _add(
        self,
        caller: Activation,
        syntax: ast.AST,
        what: Definition,
        function: Known | None,
        call: Call | None = None,
    ) -> Activation:
        key = (caller.position, syntax, what.body)
        if key not in self._by_key:
            self._by_key[key] = callee = Activation(caller.run, self.sightings, given=what)
            callee.position, callee.in_module = caller.position, caller.in_module
            callee.namespace = getattr(function and function.get(), "__globals__", None) or caller.namespace
            self.activations.append(callee)
            if call and callee.piece and callee.piece.yields and (caller, syntax) not in self.guessed:
                self.generators.setdefault(what.body, []).append(callee)
            for operand in (call.receiver, *call.arguments) if call else ():
                if call and len(names := bound_to(caller, call, operand, callee)) == 1:
                    item = caller.meaning(operand)
                    made = operand is call.receiver and item and item.is_a(type) and what.name == "__init__"
                    callee.arguments[names[0]] = caller.meaning(call.syntax) if made else item
            callee.arguments.update({name: Known(kind) for name, kind in what.packed.items()})
        callee = self._by_key[key]
        callee.callers.append((caller, syntax))
        caller.called_at.setdefault(syntax, []).append(callee)
        return callee


def bound_to(caller: Activation, call: Call, operand: ast.expr, callee: Activation) -> list[str]:
    """The parameters that may receive an operand."""
    definition = callee.definition
    if definition is None or isinstance(definition.body, ast.Module):
        return []
    every, args = parameters_of(definition.body), definition.body.args
    positional = [arg.arg for arg in (*args.posonlyargs, *args.args)]
    has_self = definition.in_class and not definition.is_decorated(staticmethod)
    if operand is call.receiver:
        return positional[:1] if has_self else []
    receiver = caller.meaning(call.receiver) if isinstance(call.syntax.func, ast.Attribute) else None
    if has_self and receiver and receiver.is_a(type) and not definition.is_decorated(classmethod):
        has_self = False
    if operand in call.syntax.args:
        index = call.syntax.args.index(operand)
        if any(isinstance(earlier, ast.Starred) for earlier in call.syntax.args[: index + 1]):
            return every[has_self:]
        return positional[has_self:][index : index + 1] or ([args.vararg.arg] if args.vararg else [])
    if operand is call.syntax.func:
        return []
    name = next(keyword.arg for keyword in call.syntax.keywords if keyword.value is operand)
    if name is None:
        return every[has_self:]
    return [name] if name in every else [args.kwarg.arg] if args.kwarg else []


def sees_all(callee: Known | None, call: Call) -> bool:
    function = callee and callee.get()
    return any(function is peek for peek in (eval, exec, globals, locals)) or (
        function is vars and not call.arguments
    )


def attribute_of(caller: Activation, call: Call, *functions: object) -> ast.Attribute | None:
    """For `getattr(a, "b")` and its like, `a.b`."""
    callee, args = caller.meaning(call.syntax.func), call.syntax.args
    if not (callee and args and any(callee.get() is function for function in functions)):
        return None
    name = args[1].value if args[1:] and isinstance(args[1], ast.Constant) else ANY_NAME
    return ast.copy_location(ast.Attribute(args[0], str(name), ast.Load()), call.syntax)


@functools.lru_cache(maxsize=4096)
def _uncalled_names(tree: ast.Module) -> set[str]:
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in called}


def is_magic(call: Call) -> bool:
    """IPython turns `%%time` and its like into a call, with the code in a string."""
    return getattr(call.syntax.func, "attr", None) in ("run_cell_magic", "run_line_magic")


def _writers(nodes: Sequence[Node]) -> tuple[set[Site], set[Site]]:
    """The sites that were seen to write only gradients or the tensors that have them, and those that wrote others."""
    writers = {(node.site, node.writes) for node in nodes if node.writes}
    trained = {-memory for _, writes in writers for memory in writes if memory < 0}
    others = {site for site, writes in writers if not all(m <= HOOKS or m in trained for m in writes)}
    return {site for site, _ in writers} - others, others


def _is_numpys(copy: Node) -> bool:
    source = copy.inputs[-1]
    return source.live is not None and source.name is None and source.site is copy.site


def _defined(function: Known | None) -> Iterator[tuple[Definition, Known | None]]:
    if function is not None and function.code is not None and is_users(function.code):
        yield from ((found, function) for found in definitions_of(function.code, function.code.co_filename))


def _is_property(definition: Definition) -> bool:
    return definition.in_class and definition.is_decorated(property, functools.cached_property)


def _is_within(inner: CodeFrame, outer: CodeFrame) -> bool:
    if inner.source is not outer.source:
        return False
    name = inner.code.co_qualname
    return (
        name.startswith("<")
        if outer.function == "<module>"
        else name.startswith(f"{outer.code.co_qualname}.")
    )
