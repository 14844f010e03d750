"""The report on a node that raised. Each rule looks at the op and its operands, never at torch's message."""

from __future__ import annotations

import contextlib

import torch

from nbkit import compat
from nbkit.explain import tracebacks
from nbkit.explain.explanation import Clue, Explanation, Row, row_of
from nbkit.explain.failures import backward, contents, layers, shapes
from nbkit.explain.failures.diagnosis import Case, Diagnosis, Rule
from nbkit.explain.history import title
from nbkit.explain.report import Report, report_of
from nbkit.graph.node import Value, dtype_text, shape_text, type_text
from nbkit.graph.ops import Family
from nbkit.observe.trace import Failure

# A rule answers only if it sees something that the op cannot accept. The first answer is used.
RULES: tuple[Rule, ...] = (
    contents.broken_device,
    backward.backward_failure,
    contents.not_a_tensor,
    contents.device,
    *layers.RULES,
    *shapes.RULES,
    *contents.RULES,
    layers.any_layer,
)


def explain_failure(failure: Failure) -> Report:
    """Never raises: a bug in a report must not hide the user's own exception."""
    kind = "NodeError" if failure.mode == "graph replay" else type(failure.error).__name__
    start = f"{kind} in {failure.mode}:"
    try:
        with compat.without_overrides(), torch.no_grad():
            case = Case(failure)
            return report_of(_explanation(case, start), case, stopped=True)
    except Exception as bug:
        node = failure.node
        lines = [f"{start} `{node.op}` failed at {node.site.quote()}", f"torch said: {failure.error}"]
        return Report("\n".join([*lines, f"(nbkit could not explain more: {bug!r})"]), node)


def _explanation(case: Case, start: str) -> Explanation:
    found = _diagnose(case)
    operands = case.operands if found.operands is None else found.operands
    by_user = any(map(tracebacks.is_users, tracebacks.frames_of(case.failure.error)[-1:]))
    return Explanation(
        f"{start} {title(case.node)} {found.problem}",
        case.node,
        [_row(case, value) for value in dict.fromkeys(operands)],
        found.clues,
        [*_changed_feeds(case), _feed_too(case) or found.advice],
        said=_said(case.failure),
        speaker="It said" if by_user else "torch said",
        shapes={v: case.text(v) for v in (*case.operands, *case.failure.fed) if case.shape(v) != v.shape},
    )


def _diagnose(case: Case) -> Diagnosis:
    for rule in RULES:
        # Torch accepts arguments in more forms than a rule foresees; the general report suits them all.
        with contextlib.suppress(Exception):
            if found := rule(case):
                return found
    return _general(case)


def _general(case: Case) -> Diagnosis:
    clues = [clue for value in case.operands[:3] for clue in _type_clues(case, value)]
    types = [_type(case, value) for value in case.operands]
    return Diagnosis(f"failed on {' and '.join(types)}" if 0 < len(types) < 3 else "failed", "", clues)


def _type_clues(case: Case, value: Value) -> list[Clue]:
    kind = type_text(value)
    return case.entered(value, lambda other: type_text(other) == kind, f"is {kind} from here on")


def _type(case: Case, value: Value) -> str:
    return type_text(Value(case.shape(value), case.dtype(value), case.device(value), False, value.site))


def _as_recorded(case: Case, value: Value) -> str:
    parts = [
        dtype_text(value.dtype) if case.dtype(value) != value.dtype else "",
        shape_text(value.shape) if case.reshaped(value) else "",
        f"on {value.device}" if case.device(value) != value.device else "",
    ]
    return f"it was {' '.join(filter(None, parts))} when recorded" if any(parts) else ""


def _row(case: Case, value: Value) -> Row:
    then = _as_recorded(case, value)
    if value in case.failure.fed:
        return Row(case.name(value), _type(case, value), None, f"fed; {then}" if then else "fed")
    row = row_of(case, value, then)
    return Row(row.name, _type(case, value), row.site, row.remark)


def _changed_feeds(case: Case) -> list[str]:
    """The feeds further back that are not as they were recorded: in a replay, the likeliest cause."""
    fed = case.failure.fed
    if not fed:
        return []
    behind = [v for v in case.upstream(case.operands, lambda v: v not in fed) if v in fed]
    changed = [value for value in behind if value not in case.operands and case.changed(value)]
    return [f"{case.code(v)} was fed as {_type(case, v)}; {_as_recorded(case, v)}." for v in changed[:2]]


def _feed_too(case: Case) -> str:
    """A replay with another number of samples, in which the targets were left as they were."""
    rows = {
        (value.shape[0], case.shape(value)[0])
        for value in case.failure.fed
        if value.shape and case.shape(value)
    }
    for then, now in rows if case.is_a(Family.LOSS) else ():
        left = [
            v for v in case.operands if v.name and v not in case.failure.fed and case.shape(v)[:1] == (then,)
        ]
        if then != now and left:
            return f"{case.code(left[0])} still has its {then} rows. Feed it too, with {now}."
    return ""


def _said(failure: Failure) -> str:
    free = any(isinstance(size, str) for value in failure.node.inputs for size in value.shape)
    example = free and failure.mode == "graph mode" and any(map(str.isdigit, str(failure.error)))
    return f"{failure.error} (with an example number for each free size)" if example else str(failure.error)
