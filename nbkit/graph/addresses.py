"""Addresses: from what a user types to a value, and back. docs/addresses.md lists their forms."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from nbkit.graph.errors import NOTHING_RECORDED, Refusal
from nbkit.graph.index import Call, Entry, Index
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.origin import Scope

Address = str | Node
# The op that copies a value before something overwrites it. An address sees through it.
SNAPSHOT = "snapshot"
_LISTED = 12
_Item = TypeVar("_Item")
_PRUNED = (
    "It takes the weights as they are now, so data that only trained them is not in it. "
    "To train on other data, feed that to the step: `%replay --step --update`."
)


class Located(NamedTuple):
    value: Value
    # The position of the node after which it is meant; None for what it holds at the end.
    moment: int | None = None
    # The module call, if it was asked for as what that returned.
    call: Call | None = None
    gradient: bool = False


class Unknown(Refusal):
    """Nothing has this address."""


class Addresses:
    def __init__(
        self,
        nodes: Sequence[Node],
        silent: Container[Node],
        names: Mapping[str, Value],
        startup: Container[str],
        pruned: bool = False,
    ) -> None:
        """`pruned` is for a graph that reads state, and may have left out the training of it."""
        self._pruned = pruned
        self.index, self._names, self._startup = Index(nodes, silent), names, startup

    def locate(self, address: Address, gradients: bool = True) -> Located:
        if isinstance(address, Node):
            return self._of_node(address)
        if gradients and address.endswith(".grad") and address not in self._names:
            try:
                return self.locate(address.removesuffix(".grad"), False)._replace(gradient=True)
            except Unknown:
                # A function's variable can be called `grad`.
                if found := self._find(address):
                    return found
                raise
        return self._find(address) or self._find(self._from_start(_dotted(address))) or self._refuse(address)

    def _from_start(self, address: str) -> str:
        """`layers.-1` as `layers.3`. Only the live container knows its length: its last layer may not have run."""
        if found := re.match(r"(.+?)\.(-\d+)(?=$|[.#])", address):
            for module in (scope.module for scope in self.index.call_of):
                _, siblings, key = module.seat or (None, None, None)
                if isinstance(siblings, dict) and module.path == f"{found[1]}.{key}":
                    position = len(siblings) + int(found[2])
                    rest = address[found.end() :]
                    return self._from_start(f"{found[1]}.{position}{rest}") if position >= 0 else address
        return address

    def of(self, value: Value, word: str = "") -> str:
        """The most telling address that leads to this value; if possible, one that ends in `word`."""
        value = self.index.by_identity.get(value.tracked, value)
        for address in sorted(self._spellings(value), key=lambda text: not f"{text}#".count(f".{word}#")):
            with contextlib.suppress(Refusal):
                if (found := self._find(address, explain=False)) and found.value is value:
                    return address
        return self.labels.get(value, value.name or "?")

    def all(self) -> dict[str, Located]:
        """Each module output and variable at its latest, in the order that they were made."""
        found = {}
        for address in (*self._names, *self.index.calls, *self.index.variables):
            with contextlib.suppress(Refusal):
                if located := self._find(address, explain=False):
                    found[address] = located
        return dict(sorted(found.items(), key=lambda pair: self.index.position[pair[1].value]))

    def starting_with(self, text: str) -> list[str]:
        index = self.index
        known = dict.fromkeys([*self._names, *index.calls, *index.variables, *index.ops])
        known.update(dict.fromkeys(name for name in index.named if name))
        if (stem := text.rpartition(".")[0]) in known:
            known[f"{stem}.grad"] = None
        if "#" in text or text.startswith("%"):
            stem = text.partition("#")[0]
            count = len(index.calls.get(stem) or index.variables.get(stem) or index.ops.get(stem, ()))
            known = dict.fromkeys([*self.labels.values(), *(f"{stem}#{k + 1}" for k in range(count))])
        return [address for address in known if address.startswith(text)]

    @cached_property
    def labels(self) -> dict[Value, str]:
        """A different label for each value of a listing: its variable's name, numbered if that was reused."""
        return {
            value: f"%{number}" if name is None else name if len(values) == 1 else f"{name}#{number}"
            for name, values in self.index.named.items()
            for number, value in enumerate(values, 1)
        }

    def _find(self, address: str, explain: bool = True) -> Located | None:
        """Without `explain`, an ambiguous address is not worth the search for its candidates."""
        index = self.index
        if address in self._names:
            value = self._names[address]
            node = index.nodes[position := index.position[value]]
            return Located(node.inputs[0], position - 1) if node.op == SNAPSHOT else Located(value)
        label = re.fullmatch(r"%(\d+)|(.+)#(-?\d+)", address)
        if label and (values := index.named.get(label[2])):
            return self._as_made(_numbered(address, values, int(label[1] or label[3])))
        latest = self._by_plain_name(address)
        if len(latest) == 1 and (latest[0].name == address or address not in index.variables):
            return self._of_variable(latest[0])
        found = self._inside(address, prefer_variable=bool(latest)) if "." in address or not latest else None
        if isinstance(found, Located):
            return found
        if (found or latest) and explain:
            word = address.rpartition(".")[2]
            candidates = some(f"`{self.of(value, word)}`" for value in found or latest)
            raise Refusal(f"The name `{address}` is ambiguous. It could be {candidates}.")
        return None

    def _by_plain_name(self, address: str) -> list[Value]:
        """The latest value so named in each function. The module that made it may stand before the name."""
        module, _, name = address.rpartition(".")
        qualified = [value for (made_in, _), value in self._latest[name].items() if made_in == module]
        return [*self._latest[address].values(), *qualified]

    @cached_property
    def _latest(self) -> defaultdict[str, dict[tuple[str | None, str], Value]]:
        found: defaultdict[str, dict[tuple[str | None, str], Value]] = defaultdict(dict)
        for name, values in self.index.named.items():
            for value in values if name else ():
                node = self.index.nodes[self.index.position[value]]
                found[name or ""][node.module, node.source.function] = value
        return found

    def _inside(self, address: str, prefer_variable: bool = False) -> Located | list[Value] | None:
        """A module's output, or a variable or op in a call. A list holds the candidates, if there are several."""
        index = self.index
        within: Call | None = None
        while step := re.match(r"([^#]+)#(-?\d+)(\..+)", address):
            calls = [call for call in index.calls.get(step[1], ()) if _is_within(call.scope, within)]
            if not calls:
                return None
            within, address = _numbered(f"{step[1]}#{step[2]}", calls, int(step[2])), step[1] + step[3]
        key, mark, digits = address.partition("#")
        if mark and not re.fullmatch(r"-?\d+", digits):
            return None
        number = int(digits) if mark else None
        calls = [call for call in index.calls.get(key, ()) if _is_within(call.scope, within)]
        if calls and not (prefer_variable and key in index.variables):
            return self._of_call(address, _numbered(address, calls, -1 if number is None else number))
        for table in (index.variables, index.ops):
            if entries := [entry for entry in table.get(key, ()) if _is_within(entry.scope, within)]:
                if number is None:
                    return self._last(key, entries, within)
                return self._of_entry(_numbered(address, entries, number))
        options = [self._inside(f"{full}{mark}{digits}") for full in self._longer(key)] if not within else []
        if len(options) == 1:
            return options[0]
        return [v for o in options if o for v in ([o.value] if isinstance(o, Located) else o)] or None

    def _longer(self, key: str) -> list[str]:
        """What a key may be short for. Pictures leave out the start of a path, and an op may be in a child."""
        index = self.index
        if paths := [path for path in index.calls if path.endswith(f".{key}")]:
            return paths
        owner, _, name = key.rpartition(".")
        # A bare word is likelier a mistake than one of a library's variables.
        for table in (index.variables, index.ops) if owner else ():
            ends = [full for full in table if full.endswith(f".{name}")]
            if found := [full for full in ends if full.endswith(f".{key}") or full.startswith(f"{owner}.")]:
                return found
        return []

    def _last(self, key: str, entries: list[Entry], within: Call | None) -> Located | list[Value]:
        calls = [c for c in self.index.calls.get(key.rpartition(".")[0], ()) if _is_within(c.scope, within)]
        if calls:
            if not (inside := [entry for entry in entries if entry.scope is calls[-1].scope]):
                return [entry.value for entry in entries[::-1][:_LISTED]]
            entries = inside
        # A variable is one thing however often it is assigned. Two ops are two, unless a loop repeats one.
        latest = {e.site.frames[-1:] if e.is_op else e.scope and e.scope.module.path: e for e in entries}
        if len(latest) > 1 and "." in key:
            return [entry.value for entry in latest.values()]
        return self._of_entry(entries[-1])

    def _of_entry(self, entry: Entry) -> Located:
        return self._as_made(entry.value) if entry.is_op else self._of_variable(entry.value)

    def _of_call(self, address: str, call: Call) -> Located:
        if call.value is None:
            inside = [v for node in self.index.nodes[call.start : call.end + 1] for v in node.outputs[:1]]
            raise Refusal(
                f"This graph does not hold what `{address}` returned at {call.scope.site.quote()}\n"
                f"The last values inside that call are {some(f'`{self.of(v)}`' for v in inside[::-1][:3])}."
            )
        return Located(call.value, max(call.end, self.index.position[call.value]), call)

    def _of_variable(self, value: Value) -> Located:
        """It follows writes to its parts, until an op in place makes another value of the whole tensor."""
        index = self.index
        for position in index.writes.get(value.memory, ()) if value.live is None else ():
            node = index.nodes[position]
            if value in node.inputs and any(made.memory == value.memory for made in node.outputs):
                return Located(value, position - 1)
        return Located(value)

    def _as_made(self, value: Value) -> Located:
        return Located(value, self.index.position[value])

    def _of_node(self, node: Node) -> Located:
        if not node.outputs:
            raise Refusal(f"`{node.op}` at {node.source} made no value.")
        if (value := self.index.by_identity.get(node.outputs[0].tracked)) is None:
            raise Refusal(f"`{node.name or node.op}` at {node.source} is a node of another graph.")
        return self._as_made(value)

    def _spellings(self, value: Value) -> Iterator[str]:
        if value.name and (value.live is not None or self._names.get(value.name) is value):
            yield value.name
        yield from self._other_spellings.get(value, ())

    @cached_property
    def _other_spellings(self) -> dict[Value, list[str]]:
        index, found = self.index, defaultdict(list)
        for name, value in self._names.items():
            found[value].append(name)
        # Of the modules that return one tensor, the outermost is the best known.
        tables: list[Mapping[str, Sequence[Call | Entry]]] = [
            dict(sorted(index.calls.items(), key=lambda pair: pair[0].count("."))),
            index.variables,
            index.ops,
        ]
        for table in tables:
            for key, items in table.items():
                for number, item in enumerate(items, 1):
                    if item.value is not None:
                        found[item.value] += [key] * (item is items[-1]) + [f"{key}#{number}"]
        return found

    def _refuse(self, address: str) -> Located:
        index = self.index
        if address in self._startup:
            raise Unknown(
                f"`{address}` only initialises state, so it is in `graph.startup` and not in this graph."
            )
        if not index.nodes:
            raise Unknown(f"There is no value named `{address}`. {NOTHING_RECORDED}")
        # Inputs and results come before state.
        known = sorted(self._names, key=lambda name: self._rank(self._names[name]))
        inner = [*index.calls, *index.variables, *index.ops]
        close = [key for key in inner if key.endswith(f".{address}")]
        stem = _dotted(address)
        while stem and not (nearby := [key for key in inner if key.rpartition(".")[0] == stem]):
            stem = stem.rpartition(".")[0]
        known = nearby if stem else known + [key for key in inner if "." not in key]
        close += difflib.get_close_matches(address, known) or difflib.get_close_matches(address, inner)
        listed = some(f"`{other}`" for other in close + known) or "no names; its listing has the labels"
        hint = f"\n{_PRUNED}" if self._pruned and not close else ""
        raise Unknown(f"There is no value named `{address}` in this graph. It has {listed}.{hint}")

    def _rank(self, value: Value) -> int:
        return (
            2 if value.is_weight else int(self.index.nodes[self.index.position[value]].kind is not Kind.INPUT)
        )


def some(items: Iterable[str]) -> str:
    listed = list(dict.fromkeys(items))
    more = f" and {len(listed) - _LISTED} more" if len(listed) > _LISTED else ""
    return ", ".join(listed[:_LISTED]) + more


def _dotted(address: str) -> str:
    """
    >>> _dotted("model.h[2].mlp"), _dotted("heads['age']")
    ('model.h.2.mlp', 'heads.age')
    """
    return re.sub(r"""\[['"]?(-?\w+)['"]?\]""", r".\1", address.strip()).lstrip(".")


def _numbered(address: str, items: Sequence[_Item], number: int) -> _Item:
    """From 1, as listings count, or from the end if it is negative."""
    if not 0 < abs(number) <= len(items):
        stem = "%" if address.startswith("%") else f"{address.rpartition('#')[0]}#"
        raise Unknown(f"There is no `{address}` in this graph. It has `{stem}1` to `{stem}{len(items)}`.")
    return items[number - (number > 0)]


def _is_within(scope: Scope | None, call: Call | None) -> bool:
    return call is None or (scope is not None and call.scope in scope.outward())
