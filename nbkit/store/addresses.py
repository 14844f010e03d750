"""The facts behind addresses, in a file: what each module call returned, and which variables took a result."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from nbkit.graph.index import Call, Index
from nbkit.graph.live import Tracked
from nbkit.graph.node import Kind, Value, values_in
from nbkit.graph.origin import Scope, Site, Variable
from nbkit.graph.program import Program
from nbkit.store.tables import Damaged, Entry, Table, brief, pick


def returns_of(program: Program, scopes: Table, values: Table) -> Iterator[dict[str, Any]]:
    index = program.addresses.index
    for scope in index.call_of:
        result = scope.result
        items = result if isinstance(result, tuple) else ((result,),) if result else ()
        # A tensor that was pruned away keeps its place, as null.
        found = [
            {"values": [values(index.by_identity[t]) if t in index.by_identity else None for t in item]}
            for item in items
        ]
        yield brief(
            {
                "scope": scopes(scope),
                "items": found,
                "several": isinstance(result, tuple),
                "passed_on": scope.passed_on,
                "taken_over": scope.taken_over,
            }
        )


def read_addresses(
    document: Entry, main: Program, sites: Sequence[Site], scopes: Sequence[Scope], values: Sequence[Value]
) -> None:
    if "returns" not in document.fields:
        return _infer(main, sites)
    for site, entry in zip(sites, document.entries("sites")):
        site.variables = tuple(_variable(inner, site) for inner in entry.entries("variables"))
    for entry in document.entries("returns"):
        scope = entry.one("scope", scopes)
        places = (item.items("values", int, type(None)) for item in entry.entries("items"))
        items = tuple(
            tuple(Tracked() if at is None else pick(values, at).tracked for at in p) for p in places
        )
        scope.result = items if entry.flag("several") else next(chain(*items), None)
        scope.passed_on, scope.taken_over = entry.flag("passed_on"), entry.flag("taken_over")
        if scope.passed_on and scope.parent is not None:
            scope.parent.passing += (scope,)


def _variable(entry: Entry, site: Site) -> Variable:
    depth, part, inner = entry.get("depth", int), entry.get("part", int, None), entry.get("inner", int, None)
    if not 0 <= depth < len(site.frames) or min(part or 0, inner or 0) < 0:
        raise Damaged("a variable is in no frame of its call stack")
    return Variable(depth, entry.get("name", str), part, entry.flag("handed"), inner)


def _infer(program: Program, sites: Sequence[Site]) -> None:
    """A file of version 1 has neither. It has the text of each line, and shows which values left each call."""
    for site in sites:
        site.variables = tuple(_from_text(site))
    # Not the program's own index, which would remember that no call has a result.
    index = Index(program.nodes, program.silent)
    last_use: dict[Value, int] = defaultdict(lambda: -1)
    for position, node in enumerate(program.nodes):
        last_use.update(dict.fromkeys(node.inputs if node.guard is None else (), position))
    returned = set(values_in(program.signature and program.signature[1]))
    for call in index.call_of.values():
        made = [
            v
            for node in program.nodes[call.start : call.end + 1]
            if node.kind is Kind.OP
            for v in node.outputs
        ]
        left = [v for v in made if last_use[v] > call.end or v in returned or _is_taken(program, v, call)]
        if len(left) == 1 and left[0] is made[-1] and len(program.producer[left[0]].outputs) == 1:
            call.scope.result = left[0].tracked
            operands = program.producer[left[0]].inputs[:1]
            call.scope.passed_on = len(made) == 1 and any(
                (v.memory, v.shape) == (left[0].memory, left[0].shape) for v in operands
            )


def _is_taken(program: Program, value: Value, call: Call) -> bool:
    """Whether the line that called the model assigns this value to one of the notebook's variables."""
    line = call.scope.outermost.site.source.text
    return any(
        named is value and re.match(rf"\s*{re.escape(name)}\s*=", line)
        for name, named in program.names.items()
    )


def _from_text(site: Site) -> Iterator[Variable]:
    for depth, frame in reversed(list(enumerate(site.frames))):
        if frame.columns is None or frame.text[frame.columns[1] :].partition("#")[0].strip():
            return
        before, call = frame.text[: frame.columns[0]].strip(), frame.text[frame.columns[0] :]
        if found := re.fullmatch(r"(\w+) ?=", before) or (not before and re.match(r"(\w+) ?[-+*/@]=", call)):
            yield Variable(depth, found[1])
        if before != "return" or frame.function == "forward":
            return
