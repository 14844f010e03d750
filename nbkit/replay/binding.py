"""One way of calling a program: which values the addresses of a feed and a fetch stand for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbkit.graph.addresses import Address
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Value
from nbkit.graph.program import Program
from nbkit.graph.prune import skip_producers
from nbkit.graph.reach import reach
from nbkit.replay import feeds
from nbkit.replay.editing import Editing, Edits, following
from nbkit.replay.executable import Executable
from nbkit.replay.initialise import prepared
from nbkit.replay.runnable import check_runnable

# By address: a tensor, an array, a list of numbers, or a function that edits the value.
Feed = Mapping[Any, Any]
Fetch = Address | tuple[Address, ...] | None


class Binding:
    """It depends on a feed's addresses, and on which of them get a function, but on no tensor."""

    def __init__(self, program: Program, feed: Feed, fetch: Fetch) -> None:
        self._fetch = fetch
        self.names = [] if fetch is None else list(fetch) if isinstance(fetch, tuple) else [fetch]
        self.program, self.fetched, pairs = reach(program, self.names, list(feed))
        if len({value for _, value in pairs}) < len(pairs):
            names = ", ".join(f"`{name}`" for name in feed)
            raise Refusal(f"Two of the names {names} are the same tensor. Feed one.")
        self.fed = [(address, value) for address, value in pairs if not callable(feed[address])]
        self.edited = [(address, value) for address, value in pairs if callable(feed[address])]
        if fetch is None:
            results = self._results()
            self.names, self.fetched = list(results), list(results.values())
        # A variable takes the writes that follow, as it would in Python. An inner value's stand-in does not.
        inner = [value for address, value in self.fed if not (value.live or str(address).isidentifier())]
        self._copied = {value for value in inner if value.memory in self.program.addresses.index.writes}

    def executable(self, kind: type[Executable]) -> Executable:
        fed = [value for _, value in self.fed]
        if not self.edited:
            return prepared(self.program, fed, self.fetched, kind)
        # A compiled block has no place for an edit, so this one run is not compiled.
        executable = prepared(self.program, fed, self.fetched, Editing)
        check_runnable(self.program, executable.nodes, {*fed, *(value for _, value in self.edited)})
        for address, value in self.edited:
            read = (v for node in executable.nodes if node.kind is Kind.OP for v in node.outputs)
            if value.live and any(v.memory == -value.memory for v in read):
                raise Refusal(
                    f"This graph reads `{address}.grad`, so feed `{address}` a tensor, not a function."
                )
        return executable

    def load(self, executable: Executable, feed: Feed) -> list[torch.Tensor]:
        """Hand the feed's functions to the executable, and return the tensors to run it with."""
        if isinstance(executable, Editing):
            executable.edits = Edits({value: (str(a), feed[a]) for a, value in self.edited})
        tensors = [feeds.as_tensor(address, feed[address], value) for address, value in self.fed]  # type: ignore[arg-type]
        if self._copied:
            return [following(t, v) if v in self._copied else t for t, (_, v) in zip(tensors, self.fed)]
        return tensors

    def shaped(self, results: Sequence[Any]) -> Any:
        """A dict of the named results, a list for a list of addresses, or else the one result."""
        if self._fetch is None:
            return dict(zip(self.names, results))
        return list(results) if isinstance(self._fetch, tuple) else results[0]

    def _results(self) -> dict[str, Value]:
        program = self.program
        if all(value.live is not None for _, value in self.fed):
            return program.results()
        running = set(skip_producers(program, {value for _, value in self.fed}, ()))
        return {
            name: value for name, value in program.results().items() if program.producer[value] in running
        }
