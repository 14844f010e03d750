"""Finding the latest training loop in a program, and parting its nodes into steps.

Nothing marks the start of a pass while recording. But every node has its call stack, so a new pass
shows as a step backwards in the source: from an update to a line above it.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise

from nbkit.graph.depend import dependencies
from nbkit.graph.node import HOOKS, Kind, Node, Value
from nbkit.graph.ops import plain
from nbkit.graph.program import Program
from nbkit.record.loops.handed import Batch, Handed
from nbkit.source.files import CodeFrame
from nbkit.source.loops import Loop, comes_before, loops_around
from nbkit.source.stack import CodeSite

# What a node does in its pass: where it is called, its op, and how often the pass had been there before.
Part = tuple[int, str, int]
# The last so many steps decide what a usual step is.
_RECENT = 8
# An inner loop that updates more often than this on one batch is the training loop itself.
_MOST_UPDATES = 32
_TRANSFORMS = ("func.grad", "func.grad_and_value", "pullback")
_FILLS = ("fill", "zero")
_SWITCHES = ("requires_grad_", "set_requires_grad")


def place_of(node: Node) -> CodeSite:
    assert isinstance(node.site, CodeSite)
    return node.site


def ran(node: Node) -> bool:
    """A node that only stands for a value is wherever that is first used, and tells nothing about passes."""
    stands_in = node.kind is Kind.INPUT or (node.kind is Kind.LOST and bool(node.outputs))
    return isinstance(node.site, CodeSite) and not stands_in


def differentiates(node: Node) -> bool:
    closure = node.kind is Kind.UPDATE and node.opaque
    return node.kind is Kind.BACKWARD or closure or (node.opaque and node.op in _TRANSFORMS)


def steps_optimizer(node: Node) -> bool:
    return node.kind is Kind.UPDATE and node.op == "step"


def overwrites(node: Node, value: Value) -> bool:
    """`torch.Tensor(8, 1).fill_(1)` begins with whatever was in memory, of which only the shape counts."""
    return value.memory in node.writes and (node.random or plain(node) in _FILLS)


class Training:
    """The nodes of a program that ran, and which of them train."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.nodes = [node for node in program.nodes if ran(node)]
        self.gradients = [node for node in self.nodes if differentiates(node) and not node.error]
        self.trained = {-memory for node in self.gradients for memory in node.writes if memory < 0}
        self.trained.update(v.memory for node in self.gradients for v in node.inputs if v.live)
        self._lines: dict[CodeSite, int] = {}
        self._stacks: dict[tuple[CodeFrame, ...], int] = {}

    def line(self, node: Node) -> int:
        """A number for the node's call stack. A module made anew in each pass has new places, and one stack."""
        site = place_of(node)
        if site not in self._lines:
            self._lines[site] = self._stacks.setdefault(site.code_frames, len(self._stacks))
        return self._lines[site]

    def updates(self, node: Node) -> bool:
        """Whether it changes weights: an optimizer's step, or a write by hand."""
        if not node.writes or node.error:
            return False
        by_hand = node.kind is Kind.OP and node.scope is None and node.op not in _SWITCHES
        return steps_optimizer(node) or (by_hand and not self.trained.isdisjoint(node.writes))

    @cached_property
    def followed_by(self) -> dict[CodeSite, CodeSite]:
        """For each backward pass, the update that usually comes next in its own cell."""
        counts: dict[CodeSite, Counter[CodeSite]] = defaultdict(Counter)
        waiting: list[Node] = []
        for node in self.nodes:
            if self.updates(node):
                for gradient in (other for other in waiting if other.site.run is node.site.run):
                    counts[place_of(gradient)][place_of(node)] += 1
                waiting.clear()
            elif differentiates(node):
                waiting.append(node)
            if steps_optimizer(node) and differentiates(node):
                counts[place_of(node)][place_of(node)] += 1
        return {site: updates.most_common(1)[0][0] for site, updates in counts.items()}

    def has_effect(self, node: Node) -> bool:
        if node.kind in (Kind.BACKWARD, Kind.UPDATE):
            return not node.error
        return bool(node.writes) and node.scope is None and not self.program.state.isdisjoint(node.writes)

    def mark(self, node: Node) -> Hashable:
        """What tells one effect from another: its line, and its optimizer."""
        return self.line(node), node.op, id(node.args[0]) if steps_optimizer(node) else None


@dataclass(eq=False)
class Stretch:
    """The nodes from the end of one step to the end of the next."""

    training: Training
    nodes: list[Node] = field(default_factory=list)
    # Those that ran in the loop's body. The others made its batch, or ran between two epochs.
    body: list[Node] = field(default_factory=list)

    @cached_property
    def effects(self) -> tuple[Hashable, ...]:
        return tuple(self.training.mark(node) for node in self.body if self.training.has_effect(node))

    @cached_property
    def learning(self) -> tuple[Hashable, ...]:
        """Those of its effects that train."""
        training = self.training
        return tuple(
            training.mark(node) for node in self.body if differentiates(node) or training.updates(node)
        )

    @cached_property
    def backward(self) -> list[Node]:
        return [node for node in self.body if differentiates(node) and not node.error]

    @cached_property
    def course(self) -> dict[Hashable, Node]:
        """The ops behind its gradients and updates, each under a key that says where its operands come from.

        Two steps that took the same branches have the same keys.
        """
        training = self.training
        state = training.program.state
        roots = {
            node
            for node in self.body
            if differentiates(node) or training.updates(node) or min(node.writes, default=HOOKS) < HOOKS
        }
        counts: Counter[Hashable] = Counter()
        origins: dict[Value, Hashable] = {}

        def origin(value: Value, user: Node) -> Hashable:
            if value.live is None or value in origins:
                return origins.get(value)
            if overwrites(user, value):
                return tuple(value.shape)
            return value.memory if value.requires_grad and value.memory in state else None

        found: dict[Hashable, Node] = {}
        for node in dependencies(self.body, roots=roots, state=state):
            call = (training.line(node), node.op)
            counts[call] += 1
            if node.kind is Kind.OP and node.guard is None:
                found[call, counts[call], *(origin(value, node) for value in node.inputs)] = node
                origins.update((value, (call, counts[call], i)) for i, value in enumerate(node.outputs))
        return found

    @cached_property
    def by_part(self) -> dict[Part, Node]:
        counts: dict[tuple[int, str], int] = {}
        found = {}
        for node in self.nodes:
            call = (self.training.line(node), node.op)
            count = counts[call] = counts.get(call, -1) + 1
            found[*call, count] = node
        return found

    @cached_property
    def part(self) -> dict[Node, Part]:
        return {node: part for part, node in self.by_part.items()}

    def twin(self, node: Node, of: Stretch) -> Node | None:
        """The node that does here what `node` does in another step."""
        return self.by_part.get(of.part[node]) if node in of.part else None

    def counterparts(self, of: Stretch) -> dict[Value, Value]:
        """For each value of another step, the value in its place here."""
        found: dict[Value, Value] = {}
        for part, node in of.by_part.items():
            if node.guard is None and (twin := self.by_part.get(part)) is not None:
                found.update(zip(node.outputs, twin.outputs))
                for theirs, ours in zip(node.inputs, twin.inputs):
                    found.setdefault(theirs, ours)
        return found


@dataclass
class Steps:
    """The whole steps of one loop that are still held, oldest first."""

    loop: Loop
    held: list[Stretch]
    # The number of the first of them.
    first: int
    # What ran after the last of them: the beginning of another, and the rest of the cell.
    rest: Stretch

    @cached_property
    def last(self) -> int:
        """The position of the last usual one: an epoch's end can cut an accumulation short, or add to it."""
        recent = self.held[-_RECENT:]
        optimizers = [{id(n.args[0]) for n in step.body if steps_optimizer(n)} for step in recent]
        recent = [step for step, own in zip(recent, optimizers) if own == optimizers[-1]]
        size = Counter(len(step.backward) for step in recent).most_common(1)[0][0]
        usual = Counter(s.effects for s in reversed(recent) if len(s.backward) == size).most_common(1)[0][0]
        alike = [
            i for i, step in enumerate(self.held) if step.effects == usual and len(step.backward) == size
        ]
        # A shorter last batch may have taken a branch of its own, and must not stand for the others.
        courses = [self.held[i].course.keys() for i in alike[-3:]]
        odd = len(courses) == 3 and courses[0] == courses[1] != courses[2]
        return alike[-2 if odd else -1]


def latest_loops(training: Training, handed: Handed) -> Iterator[Steps]:
    """The loops that compute gradients, the latest first; failing those, any loop, which may update by hand."""
    anchors = training.gradients or [n for n in training.nodes if n.kind is Kind.OP and n.scope is None]
    tried: list[Loop] = []
    sites = set()
    for anchor in reversed(anchors):
        if anchor.site in sites:
            continue
        sites.add(anchor.site)
        around = _loops_that_train(training, anchor)
        if around[-1] in tried or (around[-1].syntax is None and not training.gradients):
            continue
        tried.append(around[-1])
        steps = _steps(training, around[-1], anchor)
        if steps.held:
            yield _on_whole_batches(training, handed, steps, around, anchor)


def _loops_that_train(training: Training, anchor: Node) -> list[Loop]:
    """The loops around a backward pass, as far in as the one whose pass is a step."""
    pairs = training.followed_by

    def shared(site: CodeSite) -> list[Loop]:
        return [
            loop
            for loop in loops_around(site)
            if loop.holds(pairs.get(site, site)) and not loop.fetches(site)
        ]

    own = shared(place_of(anchor))
    # A critic may be trained in a loop of its own, inside the one that trains the generator.
    wider = (loops for loops in map(shared, pairs) if len(loops) > 1 and loops[-1] in own)
    return min(wider, key=len, default=own)


def _on_whole_batches(
    training: Training, handed: Handed, steps: Steps, around: list[Loop], anchor: Node
) -> Steps:
    """An inner loop may update several times on the batch that an outer one handed out."""
    sources = {batch.source for batch in handed.of(anchor)}
    giving = [loop for loop in around if loop.syntax in sources]
    if not giving or giving[-1] == steps.loop:
        return steps

    def batch_of(step: Stretch) -> list[Batch]:
        return [
            batch
            for node in step.backward[:1]
            for batch in handed.of(node)
            if batch.source is giving[-1].syntax
        ]

    starts = {step.body[0] for earlier, step in pairwise(steps.held) if batch_of(step) != batch_of(earlier)}
    wide = _steps(training, giving[-1], anchor, starts)
    alike = len(wide.held) > 1 and wide.held[-1].effects == wide.held[-2].effects
    return wide if alike and len(steps.held) <= _MOST_UPDATES * len(wide.held) else steps


def _steps(training: Training, loop: Loop, anchor: Node, starts: Container[Node] = ()) -> Steps:
    holds = cache(loop.holds)
    inside = [node for node in training.nodes if holds(place_of(node))]
    in_place = any(map(training.updates, inside))
    # A loop that rebinds its weights writes nothing, and so each pass with a gradient is a step.
    lines = {training.line(node) for node in inside if differentiates(node)} or {training.line(anchor)}
    ends = {n for n in inside if (training.updates(n) if in_place else training.line(n) in lines)}
    rounds = list(
        _rounds(training, loop, {node for node in ends if node.guard is None and not node.error}, starts)
    )
    if len(rounds) > 1 and _is_cut_short(rounds):
        rounds.pop()
    forgotten = _forgotten_rounds(rounds, ends)
    if forgotten:
        # The oldest may have lost its beginning.
        rounds, forgotten = rounds[1:], forgotten + 1
    period = _period(training, rounds)
    firsts = range(-forgotten % period, len(rounds) - period + 1, period)
    held = [_joined(rounds[first : first + period]) for first in firsts]
    later = training.nodes[training.nodes.index(held[-1].nodes[-1]) + 1 :] if held else []
    rest = [node for node in later if node.site.run is loop.run]
    body = [node for node in rest if holds(place_of(node)) and not loop.fetches(place_of(node))]
    return Steps(loop, held, math.ceil(forgotten / period), Stretch(training, rest, body))


def _rounds(training: Training, loop: Loop, ends: set[Node], starts: Container[Node]) -> Iterator[Stretch]:
    """The stretches of the program that each end with a pass that has one of `ends`.

    A pass that is all one inner loop shows no step backwards, so `starts` has to tell where it begins.
    """
    holds, fetches = cache(loop.holds), cache(loop.fetches)

    @cache
    def inner_loops(update: CodeSite) -> list[Loop]:
        around = loops_around(update)
        return around[around.index(loop) + 1 :] if loop in around else []

    @cache
    def starts_anew(site: CodeSite, update: CodeSite, again: bool) -> bool:
        if not holds(site) or fetches(site):
            return True
        back = (again and site.code_frames == update.code_frames) or comes_before(site, update)
        return back and not any(inner.holds(site) for inner in inner_loops(update))

    current, update = Stretch(training), None
    for node in training.nodes:
        site = place_of(node)
        again = node in ends and update is not None and node.op == update.op
        if update and (node in starts or starts_anew(site, place_of(update), again)):
            yield current
            current, update = Stretch(training), None
        if site.run is loop.run:
            current.nodes.append(node)
            if holds(site) and not fetches(site):
                current.body.append(node)
        update = node if node in ends else update
    if update:
        yield current


def _is_cut_short(rounds: Sequence[Stretch]) -> bool:
    """Whether the loop was interrupted, or failed, before its last pass had done all that the others did."""
    last, others = rounds[-1].effects, {other.effects for other in rounds[:-1]}
    return last not in others and any(other[: len(last)] == last for other in others)


def _forgotten_rounds(rounds: Sequence[Stretch], ends: set[Node]) -> int:
    """A node knows how often its line had run before."""
    if not rounds:
        return 0
    first, last = ([node for node in stretch.body if node in ends] for stretch in (rounds[0], rounds[-1]))
    each = sum(node.site is first[-1].site for node in last) or 1
    return max((first[-1].repeat + 1) // each - 1, 0)


def _period(training: Training, rounds: Sequence[Stretch]) -> int:
    """After how many rounds the updates repeat: a generator may be trained in every fifth."""
    seen: dict[Hashable, list[int]] = defaultdict(list)
    for position, stretch in enumerate(rounds):
        for mark in {training.mark(node) for node in stretch.body if training.updates(node)}:
            seen[mark].append(position)
    period = 1
    for positions in seen.values():
        gaps = Counter(later - earlier for earlier, later in pairwise(positions))
        if gaps and positions[-1] + (gap := gaps.most_common(1)[0][0]) >= len(rounds):
            period = math.lcm(period, gap)
    return period if period <= len(rounds) else 1


def _joined(rounds: Sequence[Stretch]) -> Stretch:
    if len(rounds) == 1:
        return rounds[0]
    nodes, body = [n for r in rounds for n in r.nodes], [n for r in rounds for n in r.body]
    return Stretch(rounds[0].training, nodes, body)
