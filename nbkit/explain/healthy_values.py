"""The report on a healthy value: where it came from."""

from __future__ import annotations

import torch

from nbkit.explain.explanation import Clue, Explanation, line_of, row_of
from nbkit.explain.history import History, is_from_outside
from nbkit.explain.missing_gradients import flat_op
from nbkit.explain.numbers import summary
from nbkit.graph.node import Kind, Value, type_text
from nbkit.observe.evidence import readable

_LISTED = 8


def of_value(history: History, value: Value) -> Explanation:
    node, tensor = history.program.producer.get(value), history.trace.tensor(value)
    headline = f"{history.code(value)} is {type_text(value)}"
    if tensor is not None and readable(tensor):
        headline += f", {summary(tensor)}"
    elif node is not None and (node.deferred or node.op == "placeholder"):
        headline += ", not computed"
    remarks = [
        "Its infinities come from a mask that the code spells out." if history.trace.trouble(value) else ""
    ]
    if is_from_outside(value):
        remarks.append("No recorded line made it. This is where it was first used.")
    behind = list(history.upstream([value]))[1:]
    names = (v.name for v in behind if not _is_computed(history, v))
    if starts := [name for name in dict.fromkeys(names) if name and name != value.name]:
        more = f" and {len(starts) - _LISTED} more" if len(starts) > _LISTED else ""
        remarks.append(f"It is computed from {', '.join(f'`{name}`' for name in starts[:_LISTED])}{more}.")
    writers = [n for n in history.after(node) if value.memory in n.writes and not n.error] if node else []
    clues = [
        Clue(n.site, f"the last change in place: {n.op}") for n in writers[-1:] if n.site is not value.site
    ]
    clues += [
        Clue(v.site, f"{history.code(v)} is {type_text(v)}", obvious=True)
        for v in behind
        if v.name and not is_from_outside(v) and line_of(v.site.source) != line_of(value.site.source)
    ]
    if value.is_weight:
        clues = [clue for clue in clues if line_of(clue.site.source) != line_of(value.site.source)]
    rows = [row_of(history, operand) for operand in node.tensors] if node and not value.is_weight else []
    return Explanation(headline, node, rows, clues[:4], remarks)


def _is_computed(history: History, value: Value) -> bool:
    node = history.maker(value)
    return node is not None and bool(node.tensors)


def of_inner_gradient(history: History, value: Value, address: str, gradient: torch.Tensor) -> Explanation:
    """A gradient that passed through a value, which torch itself did not keep."""
    headline = f"`{address}` is {type_text(value)}, {summary(gradient)}"
    return Explanation(headline, history.program.producer.get(value))


def of_gradient(history: History, value: Value, gradient: torch.Tensor | None) -> tuple[Explanation, bool]:
    """The explanation of a gradient that exists, and whether something is wrong with it."""
    touched = history.writers(-value.memory)
    cleared = max((i for i, node in enumerate(touched) if node.resets), default=-1)
    passes = [node for node in touched[cleared + 1 :] if node.kind is Kind.BACKWARD]
    known = gradient is not None and readable(gradient)
    contents = summary(gradient) if gradient is not None and known else "not computed"
    headline = f"`{history.name(value)}.grad` is {type_text(value)}, {contents}"
    rows = [row_of(history, value)]
    if not passes:
        remark = "It was cleared here." if touched else "No recorded backward pass made it."
        return Explanation(headline, touched[-1] if touched else None, rows, (), [remark]), False
    if (
        known
        and gradient is not None
        and not gradient.any()
        and (flat := flat_op(history, value, passes[-1]))
    ):
        advice = f"`{flat.op}` is flat almost everywhere, so its gradient is zero. Use a smooth function."
        return Explanation(headline, flat, rows, [Clue(passes[-1].site, "the backward pass")], [advice]), True
    remark = f"It is the sum over {len(passes)} backward passes, since nothing cleared it in between."
    return Explanation(headline, passes[-1], rows, (), [remark if len(passes) > 1 else ""]), False
