"""What each box and frame says."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from nbkit.draw import text
from nbkit.draw.folding import Folds, is_loop
from nbkit.draw.groups import Group, owner
from nbkit.draw.outline import Outline, averages_gradients
from nbkit.draw.rolling import is_optimizer_step
from nbkit.draw.view import Box
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.spelling import UNNAMED, short_text
from nbkit.graph.step import resume

# A folded box or a parameter gives its shape in place of numbers that take more letters than this.
_BRIEF = 20


@dataclass
class Label:
    """Drawn as `name = title`, and then the rows. `look` and the rows' tones are keys in `draw.style`."""

    name: str
    title: str
    look: str
    rows: list[tuple[str, str]] = field(default_factory=list)
    computed: bool = True
    joint: str = " = "
    # In place of the look's own colour.
    fill: str | None = None

    @property
    def headline(self) -> str:
        return self.joint.join(filter(None, (self.name, self.title)))


def label(outline: Outline, box: Box) -> Label:
    node = outline.seen(box.nodes[-1])
    if box.group is not None:
        made = _folded(outline, box.group, box.nodes)
    elif box.elsewhere:
        first = box.nodes[0]
        line = next((frame for frame in first.stack[::-1] if frame.loops), first.source)
        made = Label("", "only in other passes", "group")
        made.rows = [("detail", f"{text.count(len(box.nodes), 'op')}, from {line.unit}, line {line.line}")]
    elif (
        outline.options.module
        and node.outputs
        and node.kind is Kind.OP
        and box.nodes[-1] not in outline.position
    ):
        # What the module that was asked for is given.
        name = outline.address(box.nodes[-1].outputs[0])
        made = Label(name, "", "input", _result_rows(outline, node))
    elif len(box.nodes) > 1:
        names = {other.name for other in box.nodes}
        name = (node.name or "") if len(names) == 1 else ""
        made = Label(
            name,
            text.count(len(box.nodes), "trained tensor" if node.op == "leaf" else node.op),
            _source_look(outline, node),
            joint="  ",
        )
    else:
        made = single(outline, node)
    made.computed = not (node.deferred or (node.op == "placeholder" and not outline.replayed))
    if outline.notes.outdated:
        _add_outdated(made, outline, box.nodes)
    _add_trouble(made, outline, box.nodes)
    return made


def single(outline: Outline, node: Node) -> Label:
    if node.kind is Kind.OP and node.outputs and outline.fed.issuperset(v.tracked for v in node.outputs):
        made = Label(node.name or node.op, "fed", "input", joint="  ")
    elif node.func is resume:
        made = Label(node.name or "", "from the step before", "state", joint="  ")
    elif averages_gradients(node):
        made = Label("", f"{node.op}: {text.count(len(node.inputs), 'gradient')}", "effect")
    elif node.kind is Kind.INPUT:
        role = "" if node.op == "leaf" and node.name else node.op
        made = Label(node.name or "", role, _source_look(outline, node), joint="  ")
    else:
        names: dict[Value, str] = {}
        for value in dict.fromkeys(node.inputs):
            # In `x + mlp(x)` the layer may have called its result `x` too, which would read as `x + x`.
            name = short_name(node, value)
            names[value] = UNNAMED if name in names.values() else name
        results = ", ".join(value.name for value in node.outputs[:3] if value.name) or node.failed_name
        call = short_text(node, names)
        if node.kind in (Kind.UPDATE, Kind.SETTING) and "." in call:
            # A long class name must not push the method out.
            kind, _, method = call.partition(".")
            call = f"{text.clip(kind, 32)}.{method}"
        call = text.clip(call)
        # `w = w -= step` would say it twice.
        name = "" if not results or call == results or (node.writes and results in call) else results
        made = Label(name, call, "op" if node.kind is Kind.OP else "effect")
    is_a_layers = node.live is not None and node.live.role in ("parameter", "buffer")
    made.rows = _result_rows(outline, node, _BRIEF if is_a_layers else math.inf)
    if node.kind is Kind.UPDATE and node.opaque:
        made.rows.insert(0, ("detail", "calls your code, which is not drawn"))
    if is_optimizer_step(node) and outline.has_two_optimizers:
        weights = [value for value in node.inputs if value.is_weight]
        named = owner(weights) or ", ".join(value.name or UNNAMED for value in weights)
        made.rows.append(("detail", text.clip(f"updates {named}", 32)))
    return made


def short_name(node: Node, value: Value) -> str:
    """Inside `model.fc`, `model.fc.weight` is `weight`."""
    return (value.name or UNNAMED).removeprefix(f"{node.module}.")


def _source_look(outline: Outline, node: Node) -> str:
    return "state" if any(map(outline.program.is_state, node.outputs)) else "input"


def _result_rows(outline: Outline, node: Node, letters: float = math.inf) -> list[tuple[str, str]]:
    values = [value for value in node.outputs if value.dtype is not None]
    if len(values) != 1:
        shapes = [text.shape(value) for value in values]
        if len(set(shapes)) == 1:
            return [("detail", f"{len(shapes)} of {shapes[0]}")]
        return (
            [("detail", "; ".join(shapes) if len(shapes) < 4 else text.count(len(shapes), "tensor"))]
            if shapes
            else []
        )
    (value,) = values
    tensor = outline.trace.tensor(value)
    contents = text.numbers(tensor)
    if contents is None or tensor is None or len(contents) > letters or tensor.ndim > 2:
        return [("detail", text.shape(value))]
    if outline.is_read_now(value):
        contents = f"now {contents}"
    elif outline.replayed and value.is_weight and value.memory in outline.written:
        contents = f"at first {contents}"
    rows = [("value", contents)]
    gradient, held = outline.trace.gradient(value), outline.held.get(value)
    if gradient is not None and text.numbers(gradient):
        rows.append(("gradient", f"grad {text.numbers(gradient)}"))
        if held is not None:
            rows.append(("gradient", f"+ {text.numbers(held)} from before = {text.numbers(held + gradient)}"))
    return rows


def heading(group: Group) -> tuple[str, str]:
    """A group's own name and what it is, such as ("h.0–11", "GPT2Block ×12")."""
    if group.kind == "roll":
        members, times = group.groups, f"×{len(group.children):,}"
        if group.chore:
            return "", f"{text.clip(group.chore)}  {times}"
        if members[0].kind == "pass":
            return f"loop {times}", group.title
        return _from_to(_attribute(members[0]), _attribute(members[-1])), f"{heading(members[0])[1]} {times}"
    if group.kind == "run" and group.groups:
        names = _from_to(_attribute(group.groups[0]), _attribute(group.groups[-1]))
        return names.partition(" to ")[0], group.title
    if group.kind == "function":
        return "", f"{group.title}()"
    if group.kind == "pass" and group.parent is not None and group.parent.kind == "loop":
        earlier = [other for other in group.parent.groups if other.start < group.start]
        if all(other.kind == "pass" or other.is_rolled_loop for other in earlier):
            return (
                "",
                f"pass {sum(len(other.children) if other.kind == 'roll' else 1 for other in earlier) + 1:,}",
            )
    if group.kind == "pass" and group.parent is not None:
        first = next(other for other in group.parent.groups if other.title == group.title)
        return "first pass" if group is first else "pass", group.title
    if group.kind in ("loop", "pass"):
        return group.kind, group.title
    return _attribute(group), group.title


def panel_title(folds: Folds, group: Group) -> tuple[str, str]:
    """The heading, and for a roll which of its members is drawn."""
    name, title = heading(group)
    if group.kind != "roll":
        return name, title
    member = folds.member(group)
    number = group.children.index(member) + 1
    if is_loop(group):
        return name, f"{title}  ·  pass {number:,}"
    return name, title if number == 1 else f"{title}  ·  {_attribute(member) or number}"


def _from_to(first: str, last: str) -> str:
    """
    >>> _from_to("h.0", "h.11"), _from_to("[1]", "[4]"), _from_to("down", "up")
    ('h.0–11', '[1–4]', 'down to up')
    """
    if first == last:
        return first
    stem = first.rstrip("0123456789]")
    if stem != first and stem == last.rstrip("0123456789]"):
        return f"{first.removesuffix(']')}–{last.removeprefix(stem)}"
    return f"{first} to {last}"


def _attribute(group: Group) -> str:
    """A module's path, from the module around it."""
    outer = next((g.path for g in group.outward() if g is not group and g.path), "")
    path = "" if group.path == outer else group.path.removeprefix(f"{outer}.")
    if path.isdigit():
        return f"[{path}]"
    return "" if path == group.title else path


def _folded(outline: Outline, group: Group, nodes: list[Node]) -> Label:
    name, title = heading(group)
    made = Label(name, title, "roll" if group.kind == "roll" else "group", joint="  ")
    made.rows = _summary(outline, group, nodes)
    tone, summary = made.rows[0] if made.rows else ("detail", "")
    parts = [summary]
    if (group.kind == "module" or any(node.scope for node in nodes)) and (size := _parameter_count(nodes)):
        parts.append(text.count(size, "parameter"))
    elif group.kind != "module":
        parts.append(text.count(len(nodes), "op"))
    made.rows[:1] = [(tone, "  ·  ".join(filter(None, parts)))]
    return made


def _summary(outline: Outline, group: Group, nodes: list[Node]) -> list[tuple[str, str]]:
    """A group's result; or if it is not run for a result, what it does."""
    if group.kind == "module" and group.scope is None and group.path:
        # A constructor: what it writes its parameters with.
        return [("detail", ", ".join(list(dict.fromkeys(node.op for node in nodes if node.writes))[:2]))]
    if group.kind == "function" and (step := next(filter(is_optimizer_step, nodes), None)):
        return [("detail", f"steps {type(step.args[0]).__name__}")]
    last = outline.result_of(nodes)
    # These return nothing, and what they compute last is a matter of chance.
    is_stretch = (
        group.kind in ("loop", "pass") or group.is_rolled_loop or (group.kind == "part" and group.library)
    )
    tends_weights = group.chore or any(value.memory < 0 or value.is_weight for value in last.outputs)
    if tends_weights or (is_stretch and last.name is None):
        return []
    rows = _result_rows(outline, outline.seen(last), _BRIEF)
    if rows and last.name and len(last.outputs) == 1:
        rows[0] = rows[0][0], f"{last.name}: {rows[0][1]}"
    return rows


def _parameter_count(nodes: list[Node]) -> int:
    shapes = {
        value.live: value.shape
        for node in nodes
        for value in (*node.inputs, *node.outputs)
        if value.live is not None and value.live.role in ("parameter", "leaf")
    }
    return sum(math.prod(size for size in shape if isinstance(size, int)) for shape in shapes.values())


def _add_outdated(made: Label, outline: Outline, nodes: list[Node]) -> None:
    outdated = outline.notes.outdated
    cause = next(filter(None, map(outdated.get, nodes)), "")
    if cause or outline.result_of(nodes) in outdated:
        made.look = "outdated"
        reason, _, remedy = cause.replace("`", "").partition("; ")
        made.rows += [("outdated", f"outdated: {reason}" if reason else "outdated"), ("outdated", remedy)]


def _add_trouble(made: Label, outline: Outline, nodes: list[Node]) -> None:
    if failed := next(filter(outline.error, nodes), None):
        made.look, made.computed = "failed", True
        # A failure that is only a mark happened with other operands than the recorded ones.
        operands = outline.seen(failed).inputs[:3] if outline.seen(failed).error else ()
        made.rows = [
            ("detail", " and ".join(filter(None, map(text.shape, operands)))),
            ("failed", f"failed: {str(outline.error(failed)).partition(':')[0]}"),
        ]
        return
    trace = outline.trace
    if trouble := trace.trouble(outline.result_of(nodes)):
        made.look = "nan" if trouble.nans else made.look
        counts = [f"{n:,} {what}" for n, what in ((trouble.nans, "NaN"), (trouble.infinities, "inf")) if n]
        made.rows.append(("nan", f"▲ {', '.join(counts)}"))
    elif any(trouble.nans for trouble in map(trace.trouble, nodes) if trouble):
        made.rows.append(("nan", "▲ NaN inside"))
    if passed := next(filter(None, map(trace.gradient_trouble, nodes)), None):
        made.look = "nan"
        made.rows.append(("nan", f"▲ passes back {'NaN' if passed.nans else 'inf'} gradients"))
    if mark := next((outline.notes.marks[node] for node in nodes if node in outline.notes.marks), None):
        made.look = made.look if made.look == "nan" else "marked"
        made.rows.append(("marked", f"? {mark}"))
