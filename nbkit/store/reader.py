"""From the tables of a document to a program. The document is not trusted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.live import Live, LiveRole
from nbkit.graph.node import HOOKS, Ambient, Guard, Kind, Node, Value, new_memory, values_in
from nbkit.graph.origin import Frame, ModuleInfo, Run, Scope, Site
from nbkit.graph.program import Program
from nbkit.store import calls, data
from nbkit.store.addresses import read_addresses
from nbkit.store.modules import attribute_name, read_modules
from nbkit.store.optimizers import OptimizerReader
from nbkit.store.steps import read_step
from nbkit.store.tables import Damaged, Entry, pick, typed
from nbkit.store.tensors import TensorReader, is_available
from nbkit.store.writer import DEEPEST_SCOPE, NODE_FLAGS

_KINDS = ("input", "op", "size", "guard", "backward", "update", "setting")
_ROLES = ("input", "placeholder", "parameter", "buffer", "leaf")
_READS = ("value", "size", "layout", "gradient", "failure")


def read(document: Entry, storages: Mapping[str, torch.Tensor]) -> Program:
    reader = _Reader(document, storages)
    startup = document.get("startup", dict, None)
    main = reader.program(Entry(document.get("main", dict)), startup and reader.program(Entry(startup), None))
    read_addresses(document, main, reader.sites, reader.scopes, reader.values)
    # Nobody can call `train()` on a stand-in, so each starts as the graph needs it.
    for scope in main.flags:
        if (module := scope.module.get()) is not None:
            module.training = scope.training
    if missing := ", ".join(sorted(reader.missing_devices)):
        return main.but(incomplete=f"it was saved with tensors on {missing}, which this machine lacks")
    return main


class _Reader:
    """Each table refers only to those before it, or to its own earlier entries."""

    def __init__(self, document: Entry, storages: Mapping[str, torch.Tensor]) -> None:
        entries = document.entries
        # Memory numbers are unique within a process, so the file's are replaced.
        self.memories: dict[int, int] = defaultdict(new_memory, {HOOKS: HOOKS})
        frames = [_frame(entry) for entry in entries("frames")]
        runs = [Run(entry.get("cell", int, None), entry.flag("replaced")) for entry in entries("runs")]
        self.sites = [
            Site(entry.several("frames", frames), entry.one("run", runs)) for entry in entries("sites")
        ]
        tensors = TensorReader(entries("tensors"), storages)
        self.tensors, self.missing_devices = tensors.table, tensors.missing
        self.tables: dict[str, list[Any]] = {"tensor": self.tensors}
        self.tables["generator"] = [self._generator(entry) for entry in entries("generators")]
        self.tables["module"] = self.modules = read_modules(entries("modules"), self.tensors)
        optimizers = OptimizerReader(document, self.tensors, self.decode)
        self.tables |= {"optimizer": optimizers.optimizers, "scheduler": optimizers.schedulers}
        self.paths = [self._path(entry) for entry in entries("paths")]
        self.scopes: list[Scope] = []
        for entry in entries("scopes"):
            self.scopes.append(self._scope(entry))
        self.sources = [self._source(entry) for entry in entries("sources")]
        optimizers.attach_restarts(self.sources)
        self.tables["value"] = self.values = [self._value(entry) for entry in entries("values")]
        self.nodes = [self._node(entry) for entry in entries("nodes")]

    def decode(self, item: Any) -> Any:
        return data.decode(item, self.tables)

    def program(self, entry: Entry, startup: Program | None) -> Program:
        signature = None
        if "arguments" in entry.fields:
            arguments = typed(self.decode(entry.fields["arguments"]), tuple)
            signature = arguments, self.decode(entry.fields.get("returns"))
        program = Program(
            entry.several("nodes", self.nodes),
            names={name: pick(self.values, at) for name, at in entry.get("names", dict, {}).items()},
            state=frozenset(map(self._memory, entry.items("state", int))),
            startup=startup,
            silent=frozenset(entry.several("silent", self.nodes)),
            targets=entry.several("targets", self.values),
            flags=entry.several("flags", self.scopes),
            incomplete=entry.get("incomplete", str, None) or None,
            signature=signature,
            merged=frozenset(entry.several("merged", self.values)),
            step=read_step(entry, self.values),
        )
        for behind in entry.entries("behind"):
            behind.one("source", self.sources).behind = tuple(
                v.tracked for v in behind.several("values", self.values)
            )
        _check_order(program)
        return program

    def _node(self, entry: Entry) -> Node:
        error = entry.get("error", str, None)
        call: calls.Call = (None, tuple(self.decode(entry.get("args", list, []))), {})
        if "function" in entry.fields:
            call = calls.read_call(entry, self.tables, self.decode)
        result = self.decode(entry.fields.get("result"))
        node = Node(entry.get("op", str), *call, result, entry.one("site", self.sites))
        node.kind = Kind(entry.choice("kind", _KINDS))
        node.scope = entry.maybe("scope", self.scopes)
        node.live = entry.maybe("source", self.sources)
        node.repeat = entry.get("repeat", int, 0)
        node.writes = tuple(map(self._memory, entry.items("writes", int)))
        node.touches = entry.several("touches", self.values)
        node.draws = [self._draw(draw) for draw in entry.entries("draws")]
        node.error, node.failed_name = error, entry.get("failed_name", str, None)
        for flag in NODE_FLAGS:
            setattr(node, flag, entry.flag(flag))
        if "ambient" in entry.fields:
            node.ambient = _ambient(Entry(entry.fields["ambient"]))
        if "guard" in entry.fields:
            guard = Entry(entry.fields["guard"])
            expected = self.decode(guard.fields.get("expected"))
            node.guard = Guard(
                guard.choice("what", _READS), expected, frozenset(guard.items("at_stake", str))
            )
        if not _is_whole(node):
            raise Damaged(f"the fields of a {node.op!r:.40} node do not fit together")
        return node

    def _draw(self, entry: Entry) -> tuple[Any, torch.Tensor]:
        stream = typed(self.decode(entry.get("stream", dict)), torch.device, torch.Generator)
        return stream, entry.one("state", self.tensors)

    def _generator(self, entry: Entry) -> torch.Generator:
        if not is_available(device := data.device(entry.get("device", str))):
            raise Refusal(f"This graph has a generator on {device}, which this machine lacks.")
        return torch.Generator(device).set_state(entry.one("state", self.tensors))

    def _memory(self, number: int) -> int:
        return -self.memories[-number] if number < 0 else self.memories[number]

    def _value(self, entry: Entry) -> Value:
        dtype, device = entry.get("dtype", str, None), entry.get("device", str, None)
        value = Value(
            tuple(entry.items("shape", int, str, type(None))),
            None if dtype is None else data.constant(dtype, torch.dtype),
            None if device is None else data.device(device),
            entry.flag("requires_grad"),
            entry.one("site", self.sites),
        )
        value.name = entry.get("name", str, None)
        value.memory = self._memory(entry.get("memory", int))
        value.live = entry.maybe("source", self.sources)
        value.placeholder = entry.get("placeholder", str, None)
        value.label = entry.get("label", str, None)
        if "order" in entry.fields:
            value.contiguous = entry.choice("order", ("contiguous", "scattered")) == "contiguous"
        return value

    def _source(self, entry: Entry) -> Live:
        live = Live(cast(LiveRole, entry.choice("role", _ROLES)), entry.maybe("tensor", self.tensors))
        live.created, live.constant = entry.flag("created"), entry.flag("constant")
        if (module := entry.maybe("module", self.modules)) is not None:
            live.slot = module, attribute_name(entry.get("attribute", str))
            if live.get() is not live.tensor:
                raise Damaged("a module does not hold the tensor that is read from it")
        return live

    def _path(self, entry: Entry) -> ModuleInfo:
        module = entry.maybe("module", self.modules)
        return ModuleInfo(entry.get("path", str), entry.get("class", str), lambda: module)

    def _scope(self, entry: Entry) -> Scope:
        scope = Scope(
            entry.one("path", self.paths),
            entry.maybe("parent", self.scopes),
            entry.one("site", self.sites),
            entry.flag("training"),
            entry.maybe("branch", self.sites),
        )
        if sum(1 for _ in scope.outward()) > DEEPEST_SCOPE:
            raise Damaged(f"its module calls are nested more than {DEEPEST_SCOPE} deep")
        return scope


def _is_whole(node: Node) -> bool:
    if node.kind is Kind.INPUT:
        return node.live is not None and node.func is None and type(node.result) is Value
    if node.returns_first and not (node.args and type(node.args[0]) is Value):
        return False
    if node.kind is Kind.GUARD and node.guard is None:
        return False
    return node.live is None and (node.func is not None or bool(node.error))


def _check_order(program: Program) -> None:
    if len(set(program.nodes)) < len(program.nodes):
        raise Damaged("a node is listed twice")
    made: set[Value] = set()
    for node in program.nodes:
        if not made.issuperset(node.inputs) or not made.isdisjoint(node.outputs):
            raise Damaged("a value is used before it is made, or is made twice")
        made.update(node.outputs)
    if not made.issuperset([*program.names.values(), *program.targets, *values_in(program.signature)]):
        raise Damaged("a name or a result has no node")


def _frame(entry: Entry) -> Frame:
    columns = entry.items("columns", int)
    text = entry.get("text", str)
    if len(columns) not in (0, 2) or any(abs(column) > len(text) + 10_000 for column in columns):
        raise Damaged("the columns of a frame are not within its line")
    return Frame(
        entry.get("file", str),
        entry.get("line", int),
        text,
        cell=entry.get("cell", int, None),
        function=entry.get("function", str),
        columns=(columns[0], columns[1]) if columns else None,
        library=entry.flag("library"),
        loops=tuple(entry.items("loops", int)),
    )


def _ambient(entry: Entry) -> Ambient:
    casts = entry.get("autocast", dict, {}).items()
    return Ambient(
        entry.flag("grad"),
        entry.flag("inference"),
        tuple((data.device(device).type, data.constant(dtype, torch.dtype)) for device, dtype in casts),
        data.constant(entry.get("default_dtype", str), torch.dtype),
    )
