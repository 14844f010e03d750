"""From a program to the tables of a document."""

from __future__ import annotations

from typing import Any

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.live import Live
from nbkit.graph.node import Ambient, Kind, Node, Value, input_node, values_in
from nbkit.graph.origin import Frame, ModuleInfo, Scope, Site
from nbkit.graph.program import Program
from nbkit.graph.startup import made_by, startup_for
from nbkit.store import calls, data, portable
from nbkit.store.addresses import returns_of
from nbkit.store.modules import ModuleWriter, is_free_attribute
from nbkit.store.optimizers import OptimizerWriter
from nbkit.store.portable import NotPortable
from nbkit.store.results import without_classes
from nbkit.store.steps import write_step
from nbkit.store.tables import Table, brief
from nbkit.store.tensors import TensorWriter

DEEPEST_SCOPE = 200
NODE_FLAGS = ("resets", "returns_first", "random", "deferred", "quiet", "optional")


def write(program: Program) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The tables, and the storages of their tensors."""
    startup = None
    if program.startup is not None:
        # The recording's startup also makes state that this graph never uses.
        startup = startup_for(program, [value for value in program.producer if program.is_state(value)])
    return _Writer(program, startup).result()


class _Writer:
    def __init__(self, main: Program, startup: Program | None) -> None:
        self.main, self.startup = main, startup
        nodes = [*(startup.nodes if startup else ()), *main.nodes]
        for node in nodes:
            with portable.at(node, "save"):
                if not node.error:
                    portable.check_node(node)
        portable.make_state(main)
        self.tensors = TensorWriter()
        self.contents = self._contents(nodes)
        self.modules = ModuleWriter()
        self.optimizers = OptimizerWriter(self.tensors.table, self.encode, self.contents)
        self.generators = Table(self._generator)
        self.frames = Table(_frame, key=lambda frame: frame)
        self.runs = Table(lambda run: brief({"cell": run.cell, "replaced": run.replaced}))
        self.sites = Table(self._site)
        self.paths = Table(self._path)
        self.scopes = Table(self._scope)
        self.sources = Table(self._source)
        self.values = Table(self._value)
        self.nodes = Table(self._node)
        self.memories = {0: 0}
        self.tables: dict[str, Any] = {
            "tensor": self.tensors.table,
            "value": self.values,
            "generator": self.generators,
            "module": self.modules.with_members,
            "optimizer": self.optimizers.optimizers,
            "scheduler": self.optimizers.schedulers,
        }

    def result(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        programs = {"startup": self.startup and self._program(self.startup), "main": self._program(self.main)}
        returns = [
            entry for p in (self.startup, self.main) if p for entry in returns_of(p, self.scopes, self.values)
        ]
        document = {
            "frames": self.frames.entries,
            "runs": self.runs.entries,
            "sites": self.sites.entries,
            "tensors": self.tensors.table.entries,
            "generators": self.generators.entries,
            "modules": self.modules.entries(self.tensors.table),
            "optimizers": self.optimizers.optimizers.entries,
            "schedulers": self.optimizers.schedulers.entries,
            "paths": self.paths.entries,
            "scopes": self.scopes.entries,
            "sources": self.sources.entries,
            "values": self.values.entries,
            "nodes": self.nodes.entries,
            "returns": returns,
        }
        return document | programs, self.tensors.storages()

    def encode(self, item: Any) -> Any:
        return data.encode(item, self.tables)

    def _contents(self, nodes: list[Node]) -> dict[Live, int | None]:
        """The tensors that the graph reads or that its startup fills. No others are saved."""
        filled = [input_node(value, live) for live, value in made_by(self.startup or self.main).items()]
        differentiated = portable.differentiates(self.main)
        found = {}
        for node in (*nodes, *filled):
            if node.kind is Kind.INPUT and node.live is not None:
                with portable.at(node, "save"):
                    found[node.live] = self.tensors.table(portable.contents(node, differentiated))
        return found

    def _program(self, program: Program) -> dict[str, Any]:
        nodes = [self.nodes(node) for node in program.nodes]
        entry = {
            "nodes": nodes,
            "names": {name: self.values(value) for name, value in program.names.items()},
            "state": sorted(self.memories[memory] for memory in program.state if memory in self.memories),
            "silent": [self.nodes(node) for node in program.nodes if node in program.silent],
            "targets": [self.values(value) for value in program.targets if value in program.producer],
            "merged": [self.values(value) for value in program.producer if value in program.merged],
            "behind": [self._behind(n.live, program) for n in program.nodes if n.live and n.live.behind],
            "flags": [self.scopes(scope) for scope in program.flags],
            "incomplete": program.incomplete,
            "step": write_step(program, self.values),
        }
        entry = brief(entry)
        if program.signature and all(value in program.producer for value in values_in(program.signature)):
            try:
                entry["arguments"], entry["returns"] = map(self.encode, without_classes(program.signature))
            except NotPortable as reason:
                raise Refusal(
                    f"`save` cannot express what the traced call takes or returns: {reason}."
                ) from None
        return entry

    def _behind(self, live: Live, program: Program) -> dict[str, Any]:
        values = [self.values(value) for value in program.producer if value.tracked in live.behind]
        return {"source": self.sources(live), "values": values}

    def _node(self, node: Node) -> dict[str, Any]:
        with portable.at(node, "save"):
            entry = {
                "kind": str(node.kind),
                "op": node.op,
                "site": self.sites(node.site),
                "scope": self.scopes(node.scope),
                "repeat": node.repeat or None,
                **self._call(node),
                "result": self.encode(node.result),
                "source": self.sources(node.live),
                "writes": [self._memory(memory) for memory in node.writes],
                "touches": [self.values(value) for value in node.touches],
                "ambient": _ambient(node.ambient),
                "draws": [self._draw(*draw) for draw in node.draws or ()],
                "error": node.error,
                "failed_name": node.failed_name,
                **{flag: bool(getattr(node, flag)) for flag in NODE_FLAGS},
            }
            if guard := node.guard:
                expected, at_stake = self.encode(guard.expected), sorted(guard.at_stake)
                entry["guard"] = {"what": guard.what, "expected": expected, "at_stake": at_stake}
        return brief(entry)

    def _call(self, node: Node) -> dict[str, Any]:
        if node.kind is Kind.INPUT:
            return {}
        try:
            if node.func is not None and not node.opaque:
                return calls.write_call(node, (node.func, node.args, node.kwargs), self.tables, self.encode)
        except NotPortable:
            if not node.error:
                raise
        # A failed node is only ever shown, and its operands are enough for that.
        return {"args": self.encode([value for value in node.inputs if value not in node.touches])}

    def _draw(self, stream: Any, state: torch.Tensor) -> dict[str, Any]:
        return {"stream": self.encode(stream), "state": self.tensors.table(state)}

    def _generator(self, generator: torch.Generator) -> dict[str, Any]:
        return {
            "device": data.device_name(generator.device),
            "state": self.tensors.table(generator.get_state()),
        }

    def _memory(self, memory: int) -> int:
        number = self.memories.setdefault(abs(memory), len(self.memories))
        return -number if memory < 0 else number

    def _value(self, value: Value) -> dict[str, Any]:
        entry = {
            "name": value.name,
            "shape": list(value.shape),
            "dtype": data.constant_name(value.dtype),
            "device": value.device and data.device_name(value.device),
            "requires_grad": value.requires_grad,
            "site": self.sites(value.site),
            "memory": self._memory(value.memory),
            "source": self.sources(value.live),
            "order": {True: "contiguous", False: "scattered", None: None}[value.contiguous],
            "placeholder": value.placeholder,
            "label": value.label,
        }
        return brief(entry)

    def _source(self, live: Live) -> dict[str, Any]:
        entry: dict[str, Any] = {"role": live.role, "created": live.created, "constant": live.constant}
        entry["tensor"] = self.contents.get(live)
        if live.slot and entry["tensor"] is not None:
            module, name = live.slot
            if not is_free_attribute(name):
                raise NotPortable(f"`{name}` is also the name of a part of `nn.Module`")
            entry |= {"module": self.modules.table(module), "attribute": name}
        return brief(entry)

    def _site(self, site: Site) -> dict[str, Any]:
        entry = {"frames": [self.frames(frame) for frame in site.frames], "run": self.runs(site.run)}
        return entry | brief({"variables": [brief(variable._asdict()) for variable in site.variables]})

    def _path(self, info: ModuleInfo) -> dict[str, Any]:
        return brief({"path": info.path, "class": info.kind, "module": self.modules.table(info.get())})

    def _scope(self, scope: Scope) -> dict[str, Any]:
        if sum(1 for _ in scope.outward()) > DEEPEST_SCOPE:
            raise NotPortable(f"the module calls there are nested more than {DEEPEST_SCOPE} deep")
        entry = {
            "path": self.paths(scope.module),
            "parent": self.scopes(scope.parent),
            "site": self.sites(scope.site),
            "training": scope.training,
            "branch": self.sites(scope.branch),
        }
        return brief(entry)


def _frame(frame: Frame) -> dict[str, Any]:
    entry = {
        "file": frame.file,
        "cell": frame.cell,
        "line": frame.line,
        "text": frame.text,
        "function": frame.function,
        "columns": list(frame.columns or ()),
        "library": frame.library,
        "loops": list(frame.loops),
    }
    return brief(entry)


def _ambient(ambient: Ambient) -> dict[str, Any] | None:
    if ambient == Ambient():
        return None
    entry = {
        "grad": ambient.grad,
        "inference": ambient.inference,
        "autocast": {device: data.constant_name(dtype) for device, dtype in ambient.autocast} or None,
        "default_dtype": data.constant_name(ambient.default_dtype),
    }
    return brief(entry)
