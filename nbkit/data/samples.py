"""Takes a sample apart into named fields, and puts a batch together in the same structure."""

from collections import namedtuple
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from nbkit.data.values import Value, encode, is_sequence


class Row(NamedTuple):
    structure: Any  # as it is written in the manifest
    fields: dict[str, Value]  # named the way that Python reaches them: "sample['x'][0]"


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def split(sample: Any, index: int) -> Row:
    """Encodes the fields of a sample; `index` is for error messages.

    >>> split({"x": [1.0, 2.0], "y": (3, "cat")}, 0).structure
    {'dict': [['x', "sample['x']"], ['y', {'tuple': ["sample['y'][0]", "sample['y'][1]"]}]]}
    """
    fields: dict[str, Value] = {}
    structure = _walk(sample, "sample", index, fields)
    if not fields:
        raise ValueError(f"Sample {index} has no fields: it is {sample!r}. Leave it out of the source.")
    return Row(structure, fields)


# Not a closure in `split`: a recursive one is a reference cycle, which would keep large samples alive.
def _walk(value: Any, name: str, index: int, fields: dict[str, Value]) -> Any:
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str | int):
                raise TypeError(f"Sample {index}: {name} has the key {key!r}. Use str or int keys.")
        return {"dict": [[key, _walk(value[key], f"{name}[{key!r}]", index, fields)] for key in value]}
    if is_namedtuple(value):
        pairs = [[key, _walk(getattr(value, key), f"{name}.{key}", index, fields)] for key in value._fields]
        return {"namedtuple": pairs, "name": type(value).__name__}
    if isinstance(value, tuple) or (isinstance(value, list) and not is_sequence(value)):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [_walk(item, f"{name}[{i}]", index, fields) for i, item in enumerate(value)]}
    fields[name] = encode(value, f"Sample {index}: {name}")
    return name


def check_same_fields(row: Row, first: Row, index: int) -> None:
    if row.fields.keys() == first.fields.keys():
        return
    missing = [f"lacks {name}" for name in first.fields if name not in row.fields]
    extra = [f"has {name}" for name in row.fields if name not in first.fields]
    raise ValueError(
        f"Sample {index} {' and '.join(missing[:2] + extra[:2])}, unlike sample 0. Give every sample "
        "the same fields; a sequence of varying length must be one tensor, array or list of numbers."
    )


def joiner(structure: Any) -> Callable[[Mapping[str, Any]], Any]:
    """A function that arranges fields in a structure: the reverse of `split`.

    >>> joiner({"dict": [["x", "a"], ["y", {"tuple": ["b"]}]]})({"a": 1, "b": 2})
    {'x': 1, 'y': (2,)}
    """
    kind: Callable[[list], Any]
    match structure:
        case str():
            return itemgetter(structure)
        case {"dict": pairs}:
            named = {key: joiner(part) for key, part in pairs}
            return lambda fields: {key: join(fields) for key, join in named.items()}
        case {"namedtuple": pairs, "name": name}:
            # A look-alike, because importing the user's class would run code that a file names.
            keys, parts = zip(*pairs) if pairs else ((), ())
            kind = namedtuple(name, keys, rename=True)._make  # type: ignore[attr-defined]
        case {"tuple": parts}:
            kind = tuple
        case {"list": parts}:
            kind = list
        case _:
            raise ValueError(f"{structure!r} is not a structure")
    joins = [joiner(part) for part in parts]
    return lambda fields: kind([join(fields) for join in joins])
