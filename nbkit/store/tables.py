"""The document is a set of tables, whose entries refer to each other by position."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
_REQUIRED: Any = object()


class Damaged(Exception):
    """Says what is wrong with a file; `saving.load` adds its name."""


class Table:
    """Gives each object an entry the first time that it is asked for."""

    def __init__(self, describe: Callable[[Any], dict[str, Any]], key: Callable[[Any], Any] = id) -> None:
        self._describe, self._key = describe, key
        self._positions: dict[Any, int] = {}
        # Also keeps them alive, so that no id is used twice.
        self.objects: list[Any] = []
        self.entries: list[dict[str, Any]] = []

    def __call__(self, item: Any) -> int | None:
        if item is None:
            return None
        if item not in self:
            # Described first, so that whatever it refers to comes before it.
            entry = self._describe(item)
            self._positions[self._key(item)] = len(self.entries)
            self.objects.append(item)
            self.entries.append(entry)
        return self._positions[self._key(item)]

    def __contains__(self, item: Any) -> bool:
        return self._key(item) in self._positions


def brief(entry: dict[str, Any]) -> dict[str, Any]:
    """Null, false and an empty list are what a missing field means.

    >>> brief({"name": None, "quiet": False, "writes": [], "site": 0})
    {'site': 0}
    """
    return {key: item for key, item in entry.items() if item is not None and item is not False and item != []}


def typed(item: Any, *kinds: type) -> Any:
    if type(item) not in kinds:
        raise Damaged(f"{item!r:.40} stands where a {kinds[0].__name__} belongs")
    return item


def pick(table: Sequence[T], position: Any) -> T:
    if not 0 <= typed(position, int) < len(table):
        raise Damaged(f"it refers to entry {position} of a table that has {len(table)}")
    return table[position]


class Entry:
    """An object from a file. Nothing comes out of it without its type being checked."""

    def __init__(self, fields: Any) -> None:
        self.fields: dict[str, Any] = typed(fields, dict)

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if self.fields.get(key) is not None:
            return typed(self.fields[key], kind)
        if default is _REQUIRED:
            raise Damaged(f"an entry has no `{key}`")
        return default

    def flag(self, key: str) -> bool:
        return self.get(key, bool, False)

    def choice(self, key: str, options: Sequence[str]) -> str:
        if (found := self.get(key, str)) not in options:
            raise Damaged(f"{found!r:.40} is not allowed as a `{key}`")
        return found

    def items(self, key: str, *kinds: type) -> list[Any]:
        return [typed(item, *kinds) for item in self.get(key, list, [])]

    def entries(self, key: str) -> list[Entry]:
        return [Entry(fields) for fields in self.get(key, list, [])]

    def one(self, key: str, table: Sequence[T]) -> T:
        return pick(table, self.get(key, int))

    def maybe(self, key: str, table: Sequence[T]) -> T | None:
        return None if self.fields.get(key) is None else self.one(key, table)

    def several(self, key: str, table: Sequence[T]) -> tuple[T, ...]:
        return tuple(pick(table, position) for position in self.get(key, list, []))
