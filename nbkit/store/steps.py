"""What makes a program a training step, as data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbkit.graph.node import Value
from nbkit.graph.program import Program
from nbkit.graph.step import Field, LoopStep
from nbkit.store.tables import Damaged, Entry, Table, brief


def write_step(program: Program, values: Table) -> dict[str, Any] | None:
    if (step := program.step) is None:
        return None
    fields = [
        {
            "value": values(program.own(field.value)),
            "placed": field.path is not None,
            "path": list(field.path or ()),
            "batch": field.batch,
            "drawn": field.drawn,
        }
        for field in step.fields
    ]
    return brief({"fields": list(map(brief, fields)), "by_order": step.by_order, "flushes": step.flushes})


def read_step(program: Entry, values: Sequence[Value]) -> LoopStep | None:
    if "step" not in program.fields:
        return None
    entry = Entry(program.fields["step"])
    fields = tuple(
        Field(
            field.one("value", values),
            tuple(field.items("path", int, str)) if field.flag("placed") else None,
            field.get("batch", int),
            field.flag("drawn"),
        )
        for field in entry.entries("fields")
    )
    step = LoopStep(fields, entry.flag("by_order"), entry.flag("flushes"))
    places = range(len(fields))
    misplaced = step.by_order and any(field.path and field.path[0] not in places for field in fields)
    if misplaced or any(field.batch not in places for field in fields):
        raise Damaged("the fields of a step's batch do not fit together")
    return step
