"""What to type when a replay refuses over the size of a batch."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch

from nbkit.graph.depend import descendants
from nbkit.graph.node import Node, Value, type_text
from nbkit.graph.origin import Frame
from nbkit.graph.step import in_case, size_case

_NAMES = ("batch", "length")
_ASSUME = (
    "Python used that size, and the loop had no batch like this one. In those that it had, every number\n"
    "followed the sizes by a simple rule. To go on by those rules, add `assume=True`, or `--assume` in a magic."
)
_LEAVE_OUT = (
    "Python used that size, and the recorded ops hold for no batch like this one.\n"
    "Record again at this size, or leave such batches out, as `drop_last=True` does with a loader's last."
)


def way_to_free(nodes: Sequence[Node], guard: Node, fed: Mapping[Value, torch.Tensor]) -> str | None:
    """The line that frees the sizes which differ from the recorded ones. None if no fed size does."""
    if guard.guard is None or guard.guard.what != "size":
        return None
    reads = [node for node in nodes if node.guard is not None and node.guard.what == "size"]
    read = {value for node in (guard, *reads) for value in node.inputs}
    by_rule = _follows_rules(nodes, fed)
    # A library's code may fix a free size again, and cannot be changed.
    if by_rule and guard.stack and guard.stack[-1].library:
        return _ASSUME
    names: dict[tuple[int, int], str] = {}
    places, calls, frames = [], [], []
    for value, tensor in fed.items():
        sizes = enumerate(zip(value.shape, tensor.shape))
        changed = {dim: (then, now) for dim, (then, now) in sizes if isinstance(then, int) and then != now}
        if not changed or read.isdisjoint([value, *descendants(nodes, [value])]):
            continue
        if tensor.dim() != len(value.shape):
            return f"`{value.name}` was recorded as {type_text(value)}. Feed it with as many dimensions."
        if (found := _as_written(value, nodes)) is None or _is_fixed_again(guard):
            return _ASSUME if by_rule and found is None else _LEAVE_OUT
        for dim, change in changed.items():
            usual = (name for name in _NAMES[min(dim, 1) :] if name not in names.values())
            names.setdefault(change, next(usual, f"size{len(names)}"))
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


def _follows_rules(nodes: Sequence[Node], fed: Mapping[Value, torch.Tensor]) -> bool:
    """Whether a step has a rule for each number, and the batch is new only in sizes that its loop varied too."""
    which = next((node for node in nodes if node.func is size_case), None)
    if which is None or any(node.func is in_case and node.args[2] is None for node in nodes):
        return False
    values, dims, cases = which.args
    if not all(value in fed for value in values):
        return False
    sizes = size_case([fed[value] for value in values], dims, cases)
    if isinstance(sizes, int) or any(tensor.dim() != len(value.shape) for value, tensor in fed.items()):
        return False
    changes = {pair for value, tensor in fed.items() for pair in zip(value.shape, tensor.shape)}
    return all(then == now for then, now in changes.difference(zip(cases[0], sizes)))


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


def _is_fixed_again(guard: Node) -> bool:
    """Whether the size is compared or counted through, which a free size does not survive."""
    source = guard.source
    start, end = source.columns or (0, 0)
    before, after = source.text[:start], source.text[end:]
    return bool(
        re.search(r"(range\(|[<>]=?|[=!]=)\s*$", before) or re.match(r"(\[-?\d+\])?\s*([<>]|[=!]=)", after)
    )


def _length_read(guard: Node) -> str | None:
    source = guard.source
    found = re.fullmatch(r"len\((.+)\)", source.text[slice(*source.columns or (0, 0))])
    return found and found[1]
