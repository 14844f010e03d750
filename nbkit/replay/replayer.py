"""Running a program by the user's names, with one executable kept for each way of calling it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Value, values_in
from nbkit.graph.program import Program
from nbkit.graph.prune import skip_producers
from nbkit.graph.startup import made_by
from nbkit.graph.structure import replace_deep
from nbkit.replay import feeds, guards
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
        self._prepared: dict[Any, tuple[Sentinel, list[tuple[str, Value]], list[str]]] = {}
        self._traced: Sentinel | None = None

    def run(self, feed: Mapping[str, Any] | None, fetch: str | Sequence[str] | None, trial: bool) -> Any:
        __tracebackhide__ = True
        feed = {} if feed is None else feed
        if type(feed) is not dict:
            _check_feed(feed)
        if not (fetch is None or isinstance(fetch, str)):
            if not isinstance(fetch, (list, tuple)) or not all(isinstance(name, str) for name in fetch):
                raise TypeError(f"`fetch` is a name, a list of names or None; got a {type(fetch).__name__}.")
            fetch = tuple(fetch)
        if self.program.startup is None and not trial and made_by(self.program):
            return self._initialise(feed, fetch)
        key = (tuple(feed), fetch)
        sentinel, fed, names = self._prepared.get(key) or self._prepare(key)
        tensors = [feeds.as_tensor(name, feed[name], value) for name, value in fed]
        results = sentinel.trial(tensors) if trial else sentinel.run(tensors)
        self.spoiled = sentinel.spoiled
        return _shaped(fetch, names, results)

    def bound(self, feed: Mapping[str, Any]) -> tuple[Executable, list[torch.Tensor]]:
        """An executable for the named results and the tensors to give it, for making observed trials."""
        _check_feed(feed)
        program, fed, fetched = self.resolve(tuple(feed), None)
        executable = prepared(program, [value for _, value in fed], list(fetched.values()))
        return executable, [feeds.as_tensor(name, feed[name], value) for name, value in fed]

    def resolve(
        self, feed: Sequence[str], fetch: Any
    ) -> tuple[Program, list[tuple[str, Value]], dict[str, Value]]:
        """The program with any gradients that are asked for, what the names feed, and what they fetch."""
        names = [] if fetch is None else [fetch] if isinstance(fetch, str) else list(fetch)
        program = self.program.with_gradients(names)
        fed = [(name, value) for name in feed for value in program.find_fed(name)]
        if len({value for _, value in fed}) < len(fed):
            raise Refusal(
                f"Two of the names {', '.join(f'`{name}`' for name in feed)} are the same tensor. Feed one."
            )
        if fetch is not None:
            return program, fed, {name: program.find(name) for name in names}
        results = program.results()
        if any(value.live is None for _, value in fed):
            running = set(skip_producers(program, {value for _, value in fed}, ()))
            results = {name: value for name, value in results.items() if program.producer[value] in running}
        return program, fed, results

    def _prepare(self, key: Any) -> Any:
        program, fed, fetched = self.resolve(*key)
        names = list(key[1]) if isinstance(key[1], tuple) else list(fetched)
        executable = prepared(
            program, [value for _, value in fed], [fetched[name] for name in names], self._kind
        )
        self._prepared[key] = (Sentinel(executable), fed, names)
        return self._prepared[key]

    def _initialise(self, feed: Mapping[str, Any], fetch: Any) -> Any:
        program, fed, fetched = self.resolve(tuple(feed), fetch)
        if fetch is None:
            fetched = {name: value for name, value in program.names.items() if program.is_state(value)}
        if other := next((name for name, value in fetched.items() if not program.is_state(value)), None):
            raise Refusal(f"A startup graph gives only state, and `{other}` is not state.")
        run_startup(program, {value: feeds.as_tensor(name, feed[name], value) for name, value in fed})
        names = list(fetch) if isinstance(fetch, tuple) else list(fetched)
        return _shaped(fetch, names, [fetched[name].live.get() for name in names])  # type: ignore[union-attr]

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


def _shaped(fetch: Any, names: list[str], results: Sequence[Any]) -> Any:
    if isinstance(fetch, str):
        return results[0]
    return dict(zip(names, results)) if fetch is None else list(results)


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
