"""What to type when a replay refuses over the size of a batch."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch

from nbkit.graph.depend import descendants
from nbkit.graph.node import Node, Value
from nbkit.graph.origin import Frame

_NAMES = ("batch", "length")


def way_to_free(nodes: Sequence[Node], guard: Node, fed: Mapping[Value, torch.Tensor]) -> str | None:
    """The line that frees the sizes which differ from the recorded ones. None if no fed size does."""
    if guard.guard is None or guard.guard.what != "size":
        return None
    reads = [node for node in nodes if node.guard is not None and node.guard.what == "size"]
    read = {value for node in (guard, *reads) for value in node.inputs}
    names: dict[tuple[int, int], str] = {}
    places, calls, frames = [], [], []
    for value, tensor in fed.items():
        sizes = enumerate(zip(value.shape, tensor.shape))
        changed = {dim: (then, now) for dim, (then, now) in sizes if isinstance(then, int) and then != now}
        if not changed or read.isdisjoint([value, *descendants(nodes, [value])]):
            continue
        if (found := _as_written(value, nodes)) is None:
            return "Python used that size. Record again, with a batch of this size among those of the loop."
        for change in changed.values():
            names.setdefault(change, dict(enumerate(_NAMES)).get(len(names), f"size{len(names)}"))
        dynamic = ", ".join(f'{dim}: "{names[change]}"' for dim, change in changed.items())
        places.append(found[0])
        frames.append(found[1])
        calls.append(f'nbkit.feed("{value.name}", {found[0]}, dynamic={{{dynamic}}})')
    if not calls:
        return None
    line = f"{', '.join(dict.fromkeys(places))} = {', '.join(dict.fromkeys(calls))}"
    first = min((frame for frame in frames if frame.file == frames[0].file), key=lambda frame: frame.line)
    advice = f"Python used that size. To free it, put this before {first}, and record again:\n  {line}"
    if lengths := dict.fromkeys(filter(None, map(_length_read, reads))):
        instead = ", ".join(f"`{operand}.size(0)` for `len({operand})`" for operand in lengths)
        advice += f"\nAlso write {instead}: `len` fixes a size again."
    return advice


def _as_written(value: Value, nodes: Sequence[Node]) -> tuple[str, Frame] | None:
    """How the user's code says an input, and the first line that does."""
    name = re.escape(value.name or "")
    for node in (node for node in nodes if value.name and value in node.inputs):
        for frame in (frame for frame in node.stack if not frame.library):
            if re.search(rf"""(?<![\w."']){name}\b(?!\s*=[^=])""", frame.text):
                return f"{value.name}", frame
            if found := re.search(rf"""\w+\[["']{name}["']\]""", frame.text):
                return found[0], frame
            if found := re.search(r"[(,]\s*\*\*(\w+)", frame.text):
                return f'{found[1]}["{value.name}"]', frame
    return None


def _length_read(guard: Node) -> str | None:
    source = guard.source
    found = re.fullmatch(r"len\((.+)\)", source.text[slice(*source.columns or (0, 0))])
    return found and found[1]
