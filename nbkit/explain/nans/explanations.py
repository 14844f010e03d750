"""The report on a NaN or an infinity."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice

import torch

from nbkit.explain.clues import made_here
from nbkit.explain.explanation import Clue, Explanation, Row, line_of, row_of
from nbkit.explain.findings.input_scale import unscaled_input
from nbkit.explain.history import History, is_from_outside, title
from nbkit.explain.nans import births as finding
from nbkit.explain.nans.arithmetic import Sum, backward_sum, forward_sum
from nbkit.explain.nans.divergence import SPOILED, divergence, of_update
from nbkit.explain.numbers import number_text, summary
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, is_a
from nbkit.observe.evidence import first_bad, readable, writes_infinity
from nbkit.observe.trace import Position, Sample, Trouble

_PATH = 6
_SEARCHED = 60


def of_first(history: History, births: Sequence[Node]) -> tuple[Explanation, int] | None:
    """The first NaN or infinity that did harm, and when it was born."""
    if (found := finding.first_harmful(history, births)) is None:
        return None
    birth, end = found
    time = (
        history.trace.gradient_trouble(birth)
        if end is None and history.trace.gradient_trouble(birth)
        else history.trace.trouble(birth)
    ).time
    return _of_birth(history, birth, end), time


def of_value(history: History, value: Value) -> Explanation | None:
    """Where the trouble in `value` began. None if it only holds the infinities of a mask."""
    path = [] if value.is_weight else finding.path_back(history, value)
    state = finding.spoiled_operand(history, path[0]) if path else value
    if state and finding.is_state(history, state) and (found := finding.behind_state(history, state)):
        further = "" if state is value else f", and through it {history.code(value)}"
        return _adding(_of_birth(history, *found), f"That spoiled {history.code(state)}{further}.")
    if state and state is not value and finding.is_state(history, state):
        # Its training has been replaced or forgotten, so the first line to meet the weight tells the rest.
        meeting = [
            birth
            for birth in history.births
            if finding.is_state(history, finding.spoiled_operand(history, birth))
        ]
        if found := finding.first_harmful(history, [b for b in meeting if b.site.run is path[0].site.run]):
            return _of_birth(history, *found)
    if not path or path[0].kind is not Kind.OP:
        return _of_outsider(history, path[0].outputs[0] if path and path[0].outputs else value, path)
    if not history.trace.trouble(path[0]).born:
        return None if _only_masks(history, path[0], value) else _of_outsider(history, value, path)
    return None if finding.is_deliberate(history, path[0]) else _forward(history, path)


def of_gradient(history: History, value: Value) -> Explanation:
    name = f"`{history.name(value)}.grad`"
    if found := finding.behind_state(history, value):
        return _adding(_of_birth(history, *found), f"The backward pass took it to {name}.")
    writer = next((n for n in reversed(history.program.nodes) if -value.memory in n.writes), None)
    headline = f"{name} is not finite, but no recorded op was seen to make it so"
    return Explanation(headline, writer or history.program.producer.get(value), [row_of(history, value)])


def _adding(explanation: Explanation, fact: str) -> Explanation:
    facts, advice = explanation.closing
    explanation.closing = [f"{facts} {fact}".strip(), advice]
    return explanation


def _only_masks(history: History, start: Node, value: Value) -> bool:
    trouble = finding.trouble_of(history, value)
    return bool(history.trace.trouble(start)) and bool(trouble) and not trouble.nans


def _of_birth(history: History, birth: Node, end: Value | None) -> Explanation:
    if end is not None:
        path = finding.path_back(history, end)
        if path and history.trace.trouble(path[0]).born:
            return _forward(history, path)
    if (
        end is None
        and history.trace.gradient_trouble(birth)
        and (birth in history.order or not history.trace.trouble(birth))
    ):
        return _backward(history, birth)
    return _forward(history, [birth])


def _of_outsider(history: History, value: Value, path: Sequence[Node]) -> Explanation:
    """No watched op made it: it is in an input, or its node has been forgotten."""
    kept = next(
        (
            birth
            for birth in history.births
            if birth not in history.order and birth.site.run is value.site.run
        ),
        None,
    )
    if kept is not None and value.live is None:
        return _forward(history, [kept])
    node = path[0] if path else history.program.producer.get(value)
    what = "NaN" if not (trouble := finding.trouble_of(history, value)) or trouble.nans else "an infinity"
    tensor = history.trace.tensor(value)
    remark = "" if tensor is None or not trouble else f"{what} at {list(first_bad(tensor))}"
    headline = f"{history.code(value)} holds {what} that no recorded op was seen to make"
    clues, advice = _brought_in(history, value)
    return Explanation(
        headline, node, [row_of(history, value, remark)], clues, [advice], mark=f"holds {what}"
    )


def _forward(history: History, path: Sequence[Node]) -> Explanation:
    birth, trouble = path[0], history.trace.trouble(path[0])
    what = number_text(trouble.number)
    carrier = finding.carrier_of(history, birth) or _unseen_carrier(history, birth)
    weight = finding.spoiled_operand(history, birth)
    carrier = carrier or (weight if finding.is_state(history, weight) else None)
    clues: list[Clue]
    if weight and (explanation := of_update(history, birth, weight)):
        return explanation
    if birth.kind is Kind.INPUT:
        headline = f"{what} came in with the input {history.code(birth.result)}"
        clues, advice = [], "It was in what was fed, before any op ran. Check the data."
    elif carrier is not None:
        headline = f"{what} came in with {history.code(carrier)}, and reached {title(birth)}"
        clues, advice = _brought_in(history, carrier, birth)
    elif finding.spells_nan(birth) or not birth.tensors:
        headline = f"{what} came in with the numbers given to {title(birth)}"
        clues, advice = [], "Drop or fill in the missing entries before computing; `.isnan()` finds them."
    else:
        found = forward_sum(birth, trouble)
        headline = f"{what} was born in {title(birth)}{': ' if found.text else ''}{found.text}"
        clues, advice = _causes(history, birth, trouble, found)
    facts = f"{_count(history, birth, trouble)} {_route(history, path)}".strip()
    return Explanation(
        headline, birth, _rows(history, birth, trouble), clues, [facts, advice], mark=f"{what} starts here"
    )


def _backward(history: History, birth: Node) -> Explanation:
    trouble = history.trace.gradient_trouble(birth)
    what, found = (
        number_text(trouble.number),
        backward_sum(birth, trouble, not history.trace.trouble(birth)),
    )
    headline = f"{what} was born in the gradient of {title(birth)}{': ' if found.text else ''}{found.text}"
    clues, advice = _causes(history, birth, trouble, found)
    facts = (
        ""
        if history.trace.trouble(birth)
        else "Its result was finite; the trouble is only in the backward pass."
    )
    if trouble.position:
        bad = trouble.nans + trouble.infinities
        facts += f" {_elements(bad)} of the gradient {_are(bad)} not finite, {_at(bad, trouble.position)}."
    if trouble.backward is not None:
        clues.insert(0, Clue(trouble.backward, "this backward pass asked for that gradient"))
    rows = _rows(history, birth, trouble)
    return Explanation(
        headline, birth, rows, clues, [facts.strip(), advice], mark=f"{what} gradient starts here"
    )


def _rows(history: History, birth: Node, trouble: Trouble) -> list[Row]:
    samples = trouble.samples or [None] * len(birth.inputs)
    return [row_of(history, value, _held(sample)) for value, sample in zip(birth.tensors, samples)]


def _held(sample: Sample | None) -> str:
    if sample is None:
        return ""
    if sample.aligned or not math.isfinite(sample.number):
        return f"{number_text(sample.number)}{f' at {list(sample.position)}' if sample.position else ''}"
    if sample.low == sample.high:
        return f"all {number_text(sample.low)}"
    return f"{number_text(sample.low)} to {number_text(sample.high)}"


def _count(history: History, birth: Node, trouble: Trouble) -> str:
    shape = next(
        (history.trace.typed(value).shape for value in birth.outputs if history.trace.trouble(value)), ()
    )
    if not trouble.position or set(shape) == {1} or not all(isinstance(size, int) for size in shape):
        return ""
    bad, kind = (trouble.nans, "NaN") if trouble.nans else (trouble.infinities, "infinite")
    total = _elements(math.prod(shape))  # type: ignore[arg-type]
    return f"{bad} of {total} {_are(bad)} {kind}, {_at(bad, trouble.position)}."


def _at(count: int, position: Position) -> str:
    return f"{'at' if count == 1 else 'the first at'} {list(position)}"


def _elements(count: int) -> str:
    return f"{count} element{'' if count == 1 else 's'}"


def _are(count: int) -> str:
    return "is" if count == 1 else "are"


def _route(history: History, path: Sequence[Node]) -> str:
    names = [name for node in path if (name := node.name or (node is path[0] and node.op))]
    names = [name for name, before in zip(names, [None, *names]) if name != before]
    if len(names) > _PATH:
        names[_PATH // 2 : -(_PATH // 2) + 1] = ["..."]
    return f"It spread along {' -> '.join(names)}." if len(names) > 1 else ""


def _unseen_carrier(history: History, birth: Node) -> Value | None:
    """A slice of an input can be gone before it is looked at, but the input is still there."""
    for value, sample in zip(birth.tensors, history.trace.trouble(birth).samples):
        base = history.base(value)
        found = (
            sample is None
            and base.live is not None
            and not base.is_weight
            and finding.trouble_of(history, base)
        )
        if found and found.nans:
            return base
    return None


def _brought_in(history: History, value: Value, birth: Node | None = None) -> tuple[list[Clue], str]:
    base = history.base(value)
    writers = history.writers(base.memory)
    start = next(
        (node for node in history.program.nodes if any(v.memory == base.memory for v in node.outputs)), None
    )
    if start is not None and is_a(start, Family.UNINITIALISED) and not writers:
        clue = Clue(start.site, "this reserves memory, and leaves in it whatever was there")
        return [clue], "Fill it in before using it, or start from `torch.zeros` or `torch.randn`."
    if finding.is_state(history, base):
        earlier = [
            node for node in writers if birth is None or history.order[node] < history.order.get(birth, 0)
        ]
        clues = [Clue(node.site, f"the last change to {history.code(base)}") for node in earlier[-1:]]
        if (
            birth is not None
            and all(node.site.run is not birth.site.run for node in earlier)
            and base.site.run is not birth.site.run
        ):
            return [], f"It was already so when this cell began: an earlier run has spoiled it. {SPOILED}"
        return clues, SPOILED
    tensor = history.trace.tensor(base)
    where = (
        f" at {list(first_bad(tensor))}" if tensor is not None and finding.trouble_of(history, base) else ""
    )
    clues = [Clue(clue.site, clue.note) for clue in made_here(history, base, f"already has it{where}")]
    return (
        clues,
        "It was in the data before any op ran. Drop or fill in those entries; `.isfinite()` finds them.",
    )


def _causes(history: History, birth: Node, trouble: Trouble, found: Sum) -> tuple[list[Clue], str]:
    """The lines behind the operand at fault. An infinity in it has an explanation of its own, which comes first."""
    if (value := found.culprit) is None:
        return [], found.advice
    at, advice, overflow = _position(birth, trouble, value), found.advice, found.overflow
    clues: list[Clue] = []
    start = next(iter(finding.path_back(history, value)), None) if history.trace.trouble(value) else None
    if start is not None and start.kind is Kind.OP and history.trace.trouble(start).born:
        first = forward_sum(start, history.trace.trouble(start))
        what = number_text(history.trace.trouble(start).number)
        clues.append(Clue(start.site, f"the {what} is born here: {first.text or start.op}"))
        advice, overflow = f"{advice} {first.advice}".strip(), first.overflow
        if first.culprit is not None:
            value, at = first.culprit, _position(start, history.trace.trouble(start), first.culprit)
    elif start is not None and writes_infinity(start):
        clues.append(Clue(start.site, "the mask puts the infinities in, on purpose"))
        if mask := next((operand for operand in start.tensors if operand.dtype is torch.bool), None):
            value, at = mask, None
    if overflow and (updates := divergence(history, birth, value)):
        if unscaled := unscaled_input(history, [*birth.tensors, *_later_pass(history, birth)]):
            advice = f"The training diverged: each step overshot by more. {unscaled.advice}"
            return [*clues, *unscaled.clues, *updates], advice
        advice = "The training diverged: each step overshot by more. Lower the learning rate, and make the model again."
        return [*clues, *updates], advice
    return [*clues, *_behind(history, birth, value, at)], advice


def _later_pass(history: History, birth: Node) -> list[Value]:
    """The operands of the same line's last pass, for a birth whose own pass has been forgotten."""
    last = next((node for node in reversed(history.program.nodes) if node.site is birth.site), None)
    return last.tensors if last else []


def _position(node: Node, trouble: Trouble, operand: Value) -> Position | None:
    sample = dict(zip(node.tensors, trouble.samples)).get(operand)
    return sample.position if sample and sample.aligned else None


def _behind(history: History, birth: Node, value: Value, at: Position | None) -> list[Clue]:
    """What each earlier line had made of that element, back to the last layer or the data."""

    def is_plain(result: Value) -> bool:
        node = history.maker(result)
        return node is not None and not any(operand.is_weight for operand in node.inputs)

    clues: dict[tuple[str, int], Clue] = {}
    positions = {value: at}
    for earlier in islice(history.upstream([value], is_plain), _SEARCHED):
        position, node = positions.get(earlier), history.maker(earlier)
        if node is not None and is_a(node, Family.BY_ELEMENT):
            positions.update({v: position for v in node.tensors if v.shape == earlier.shape})
        line = line_of(earlier.site.source)
        if line not in clues and line != line_of(birth.source) and not is_from_outside(earlier):
            note = _contents(history, earlier, position)
            clues[line] = Clue(earlier.site, note, obvious=earlier in birth.inputs)
    found = list(clues.values())
    # The nearest lines made the number, and the farthest is where the data came from.
    return found if len(found) < 4 else [*found[:2], found[-1], *found[2:-1]]


def _contents(history: History, value: Value, at: Position | None) -> str:
    if (node := history.maker(value)) is not None and node.writes:
        return f"{history.code(value)} is changed in place"
    tensor = None if value.is_weight else history.trace.tensor(value)
    if tensor is None or not readable(tensor):
        return f"{history.code(value)} is made here"
    if at and not tensor.is_complex():
        return f"{history.code(value)} is {number_text(tensor[at].item())} at {list(at)}"
    return f"{history.code(value)} is {summary(tensor)}"
