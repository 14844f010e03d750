"""Where a step may train otherwise than its loop did. Each way is said once, when the step is taken."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from nbkit.graph import primitives
from nbkit.graph.node import Kind, Node, Value
from nbkit.record.loops.compare import Comparison, same_numbers
from nbkit.record.loops.numbers import Numbers
from nbkit.record.loops.passes import Stretch, differentiates, place_of, steps_optimizer
from nbkit.source.loops import loops_around

_QUOTED = 3


def remarks(
    comparison: Comparison, numbers: Numbers, kept: Sequence[Node], carried: Mapping[Value, Value]
) -> Iterator[str]:
    frozen = {node.source: (node, pair) for node, pair in numbers.frozen.items()}
    found = {
        "A Python number varied between the recorded passes, and the step keeps it as it was in this one": [
            f"{_quote(node)}  ({a!s:.20} and {b!s:.20})" for node, (a, b) in frozen.values()
        ],
        "The step leaves out what the loop did in only some of its passes, or between epochs": _lines(
            _left_out(comparison, kept)
        ),
        "The recorded passes did not all do the same here, and the step always does what this one did": _lines(
            _branches(comparison, kept)
        ),
        "The loop started this value afresh now and then, and the step always carries it on": _lines(
            _restarted(comparison, carried)
        ),
        "The loop stopped in the middle of a step, and the next one starts from the beginning, with any "
        "gradients that were left": _lines(_unfinished(comparison)),
    }
    for remark, lines in found.items():
        if lines:
            yield "\n  ".join([f"{remark}:", *lines[:_QUOTED]])


def flushes(comparison: Comparison) -> bool:
    """Whether the loop also updated when an epoch ended with too few batches for a whole step."""
    steps, size = comparison.steps, len(comparison.step.backward)
    shorter = any(len(other.backward) < size for other in steps.held[1:])
    return shorter or (size > 1 and any(map(_flush_after_loop, [*steps.held, steps.rest])))


def _flush_after_loop(step: Stretch) -> list[Node]:
    later = step.nodes[step.nodes.index(step.backward[0]) :] if step.backward else []
    body = set(step.body)
    return [node for node in later if steps_optimizer(node) and node not in body]


def _lines(found: Iterable[Node | Value]) -> list[str]:
    return list(dict.fromkeys(map(_quote, found)))


def _quote(item: Node | Value) -> str:
    """An option that is set by hand is only noticed at the optimizer's next step."""
    by_hand = isinstance(item, Node) and item.func is primitives.set_options
    return (
        f"a change of the learning rate or another option, before {item.site.quote()}"
        if by_hand
        else item.site.quote()
    )


def _left_out(comparison: Comparison, kept: Sequence[Node]) -> list[Node]:
    step, steps, training = comparison.step, comparison.steps, comparison.step.training
    own = {(training.line(node), node.op) for node in kept if node in step.part}
    own.update((training.line(node), node.op) for other in steps.held for node in _flush_after_loop(other))
    outer = loops_around(place_of(step.body[-1]))[1:2]
    every = {training.line(node) for node in step.body if comparison.is_regular(node)}
    # A model that is evaluated in training mode changes its running statistics.
    buffers = {memory for node in kept if node.scope for memory in node.writes} & training.program.state

    def matters(node: Node) -> bool:
        if node.func is primitives.set_options:
            return True
        changes = training.has_effect(node) or not buffers.isdisjoint(node.writes)
        if not changes or node.resets or differentiates(node):
            return False
        inside = steps.loop.holds(place_of(node))
        return node.kind is Kind.UPDATE or (inside and training.line(node) not in every)

    # What happens in the first step alone is a way of starting.
    later = training.nodes[training.nodes.index(steps.held[0].body[-1]) + 1 :]
    return [
        node
        for node in later
        if matters(node)
        and (training.line(node), node.op) not in own
        and any(o.holds(place_of(node)) for o in outer)
    ]


def _branches(comparison: Comparison, kept: Sequence[Node]) -> Iterator[Node]:
    """Where other steps trained with other ops. A branch on a size or a tensor's value has its guard instead."""
    step, steps = comparison.step, comparison.steps
    reads = [node for node in kept if node.guard is not None and node in step.part]
    # Comparing takes time, and steps that differ nearly always differ in length.
    by_length = {len(other.body): other for other in comparison.alike}
    for other in dict.fromkeys([*comparison.others, *by_length.values()]):
        if other is steps.held[0] or other.course.keys() == step.course.keys():
            continue
        if not all(_reads_alike(node, other.twin(node, step)) for node in reads):
            continue
        ours = [node for key, node in step.course.items() if key not in other.course]
        theirs = [node for key, node in other.course.items() if key not in step.course]
        # An op that only one of them has is nearer to the branch than one whose operands differ.
        alone = [n for n in ours if not other.twin(n, step)] + [n for n in theirs if not step.twin(n, other)]
        yield [*alone, *ours, *theirs][0]


def _reads_alike(node: Node, twin: Node | None) -> bool:
    if twin is None or twin.guard is None or node.guard is None:
        return True
    return same_numbers(node.guard.expected, twin.guard.expected)


def _restarted(comparison: Comparison, carried: Mapping[Value, Value]) -> Iterator[Value]:
    """The carried values that some step did not take from the one before, as when each epoch begins with zeros."""
    usual = {comparison.step, *comparison.alike}
    for earlier, later in pairwise(comparison.steps.held) if carried else ():
        if usual.issuperset((earlier, later)):
            made, used = comparison.counterparts(earlier), comparison.counterparts(later)
            yield from (new for old, new in carried.items() if new in made and used.get(old) is not made[new])


def _unfinished(comparison: Comparison) -> list[Node]:
    step, rest = comparison.step, comparison.steps.rest
    if not rest.backward or _flush_after_loop(rest):
        return []
    clears = any(node.resets for node in step.body[: step.body.index(step.backward[0])])
    return [] if clears and len(step.backward) == 1 else rest.backward[-1:]
