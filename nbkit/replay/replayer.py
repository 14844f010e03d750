"""Running a program by the user's names, with one executable kept for each way of calling it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from nbkit.graph.addresses import Address
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Node, Value, values_in
from nbkit.graph.program import Program
from nbkit.graph.startup import made_by
from nbkit.graph.structure import replace_deep
from nbkit.observe.observer import Observer
from nbkit.replay import feeds, guards
from nbkit.replay.binding import Binding, Feed, Fetch
from nbkit.replay.executable import Executable
from nbkit.replay.initialise import prepared, run_startup
from nbkit.replay.sentinel import Sentinel, Spoiled


class Replayer:
    def __init__(self, program: Program, kind: type[Executable] = Executable) -> None:
        self.program, self._kind = program, kind
        # Where the last run made NaNs, if it did.
        self.spoiled: Spoiled | None = None
        # The recording lets go of old inputs; a graph keeps those that it was made with.
        self._held = [node.live.get() for node in program.nodes if node.live is not None]
        self._prepared: dict[Hashable, tuple[Binding, Sentinel]] = {}
        self._traced: Sentinel | None = None

    def run(
        self, feed: Feed | None, fetch: Address | Sequence[Address] | None, trial: bool, *observers: Observer
    ) -> Any:
        __tracebackhide__ = True
        feed = {} if feed is None else feed
        if type(feed) is not dict:
            _check_feed(feed)
        if not (fetch is None or isinstance(fetch, (str, Node))):
            if not isinstance(fetch, (list, tuple)) or not all(isinstance(a, (str, Node)) for a in fetch):
                raise TypeError(f"`fetch` is a name, a list of names or None; got a {type(fetch).__name__}.")
            fetch = tuple(fetch)
        if self.program.startup is None and not trial and made_by(self.program):
            return self._initialise(feed, fetch)
        key = (tuple(feed), fetch, *map(callable, feed.values()))
        if (ready := self._prepared.get(key)) is None:
            binding = Binding(self.program, feed, fetch)
            ready = self._prepared[key] = binding, Sentinel(binding.executable(self._kind))
        binding, sentinel = ready
        tensors = binding.load(sentinel.executable, feed)
        results = sentinel.trial(tensors, *observers) if trial else sentinel.run(tensors, *observers)
        self.spoiled = sentinel.spoiled
        return binding.shaped(results)

    def bound(self, feed: Feed, fetch: Fetch = None) -> tuple[Executable, list[torch.Tensor]]:
        """An executable for `fetch`, or the named results, and the tensors to give it: for observed runs."""
        _check_feed(feed)
        binding = Binding(self.program, feed, fetch)
        executable = binding.executable(Executable)
        return executable, binding.load(executable, feed)

    def _initialise(self, feed: Feed, fetch: Fetch) -> Any:
        program = self.program
        state = tuple(name for name, value in program.names.items() if program.is_state(value))
        binding = Binding(program, feed, state if fetch is None else fetch)
        for name, value in zip(binding.names, binding.fetched):
            if not program.is_state(value):
                raise Refusal(f"A startup graph gives only state, and `{name}` is not state.")
        fed = [*binding.fed, *binding.edited]
        run_startup(binding.program, {value: feeds.as_tensor(str(a), feed[a], value) for a, value in fed})
        results = [value.live and value.live.get() for value in binding.fetched]
        return dict(zip(state, results)) if fetch is None else binding.shaped(results)

    def call(self, inputs: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        if self.program.signature is None:
            raise TypeError(
                "Only a graph from `nbkit.trace` can be called, and not once it is pruned. "
                "Use `graph.run({name: value})`."
            )
        arguments, template = self.program.signature
        if len(inputs) != len(arguments):
            raise TypeError(
                f"The traced call had {len(arguments)} argument(s), and this one has {len(inputs)}."
            )
        fed: dict[Value, torch.Tensor] = {}
        for position, (recorded, given) in enumerate(zip(arguments, inputs)):
            _match(recorded, given, fed, position)
        if self._traced is None:
            self._traced = Sentinel(
                prepared(self.program, list(fed), list(dict.fromkeys(values_in(template))), self._kind)
            )
        results = self._traced.run(list(fed.values()))
        self.spoiled = self._traced.spoiled
        if type(template) is Value:
            return results[0]
        return replace_deep(template, Value, dict(zip(self._traced.executable.fetched, results)).__getitem__)


def _check_feed(feed: object) -> None:
    if not isinstance(feed, Mapping):
        raise TypeError(f'`feed` maps names to tensors, like {{"x": batch}}; got a {type(feed).__name__}.')


def _match(recorded: Any, given: Any, fed: dict[Value, torch.Tensor], position: int) -> None:
    """Pair the tensors of an argument with the recorded ones. All else in it was frozen."""
    if type(recorded) is Value:
        fed[recorded] = feeds.as_tensor(recorded.name or "input", given, recorded)
    elif (
        isinstance(recorded, (tuple, list))
        and isinstance(given, (tuple, list))
        and len(recorded) == len(given)
    ):
        for inner, item in zip(recorded, given):
            _match(inner, item, fed, position)
    elif isinstance(recorded, dict) and isinstance(given, Mapping) and recorded.keys() == given.keys():
        for key, inner in recorded.items():
            _match(inner, given[key], fed, position)
    elif type(recorded) is type(given) and hasattr(given, "__dict__") and values_in(recorded):
        _match(vars(recorded), vars(given), fed, position)
    elif recorded is not given and (
        values_in(recorded) or type(recorded) is not type(given) or not guards.same(given, recorded)
    ):
        raise Refusal(
            f"Argument {position + 1} has {given!r:.60} where the traced call had {recorded!r:.60}.\n"
            "Only tensors can change between replays. Trace the function again with this argument."
        )
