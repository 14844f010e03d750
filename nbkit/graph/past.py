"""What a pruned graph takes from the past. It leaves updates out, so it cannot recompute what came before one."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch

from nbkit.graph import primitives
from nbkit.graph.depend import dependencies, is_view
from nbkit.graph.live import Live
from nbkit.graph.node import Kind, Node, Value, input_node, lost_node
from nbkit.graph.origin import Site
from nbkit.graph.program import Program

NEVER = math.inf


class Past:
    """For each node of a program, the position from which its result stems from earlier weights."""

    def __init__(self, program: Program, targets: Sequence[Value]) -> None:
        self.program, nodes = program, program.nodes
        self.core = core = set(dependencies(nodes, targets, state=program.state))
        # A view or a gradient that is taken after the last update computes nothing with the new weights.
        working = [i for i, node in enumerate(nodes) if node in core and not _only_hands_over(node)]
        self.end = max(working, default=0)
        self.expires: list[float] = []
        # The values that are used after they expired, each with the positions from which it is.
        self.cut: defaultdict[Value, list[int]] = defaultdict(list)
        self._writes: defaultdict[int, list[int]] = defaultdict(list)
        self._updates = self._left_out_updates()
        if self._updates:
            self._follow(targets)
        else:
            self.expires = [NEVER] * len(nodes)

    def _left_out_updates(self) -> dict[int, list[int]]:
        """By memory, the positions at which state changes without the pruned graph doing it."""
        program = self.program
        calls = {scope.outermost for scope in {node.scope for node in self.core} if scope}
        updates: dict[int, list[int]] = {}
        for position, node in enumerate(program.nodes):
            for memory in changed_by(node):
                self._writes[memory].append(position)
                # Running statistics that a call updates as it goes are read as they are now.
                own = node in self.core or (node.scope is not None and node.scope.outermost in calls)
                if memory in program.state and not own:
                    updates.setdefault(memory, []).append(position)
        return updates

    def _follow(self, targets: Sequence[Value]) -> None:
        state, last_pass = self.program.state, self._last_pass()
        expiry: dict[int, float] = {}

        def use(value: Value, position: int, needed: bool) -> float:
            at = expiry.get(value.memory, NEVER)
            if at >= position or value.memory in state:
                return at
            if value.memory < 0 or position > self.end:
                return NEVER if needed else at
            if not needed:
                return at
            since = self.cut[value][-1] if self.cut.get(value) else -1
            if since < 0 or self._written(value.memory, since, position):
                self.cut[value].append(position)
            return NEVER

        for position, node in enumerate(self.program.nodes):
            at = NEVER
            for value in node.inputs:
                at = min(at, use(value, position, node in self.core))
                if value.memory in self._updates and value.memory not in node.writes:
                    update = self._next_update(value.memory, position)
                    at = min(at, max(update, self.end) if node in last_pass else update)
            self.expires.append(at)
            for memory in (*node.writes, *(value.memory for value in node.outputs)):
                if memory not in state and (memory in node.writes or not is_view(node)):
                    expiry[memory] = at
        for value in targets:
            use(value, self.end, needed=True)

    def _last_pass(self) -> set[Node]:
        """The forward pass behind the last update, if all that follows the update only sums that pass up.

        An accuracy worked out after `step()` is the model's on that batch, and no mix of old and new.
        """
        nodes = self.program.nodes[: self.end + 1]
        at = max((i for i, node in enumerate(nodes) if node.kind is Kind.BACKWARD), default=None)
        if at is None or nodes[at].site.run is not nodes[-1].site.run:
            return set()
        for position in range(at, len(nodes)):
            for value in nodes[position].inputs if nodes[position] in self.core else ():
                if self._next_update(value.memory, at) < position:
                    return set()
        start = max((i for i in range(at) if nodes[i].kind is Kind.BACKWARD), default=0)
        return set(dependencies(nodes[start : at + 1], roots={nodes[at]}, state=self.program.state))

    def _next_update(self, memory: int, position: int) -> float:
        updates = self._updates.get(memory, ())
        index = bisect.bisect_right(updates, position)
        return updates[index] if index < len(updates) else NEVER

    def _written(self, memory: int, start: int, stop: float) -> bool:
        writes = self._writes.get(memory, ())
        return bisect.bisect_left(writes, start) < bisect.bisect_left(writes, stop)

    def without_it(self, targets: Sequence[Value]) -> tuple[list[Node], dict[Value, Node]]:
        """The nodes that are left for `targets`, and for each value from the past, the node that hands it over."""
        nodes, state = self.program.nodes, self.program.state
        marks: defaultdict[int, list[Node]] = defaultdict(list)
        for value, positions in self.cut.items():
            # Nothing that was written to it earlier has to run again.
            mark = Node("past", None, (), {}, value, value.site)
            mark.writes, mark.resets = (value.memory,), True
            marks[positions[-1]].append(mark)
        left: list[Node] = []
        for position, node in enumerate(nodes):
            left += [*marks.get(position, ()), *([node] if self.cut.keys().isdisjoint(node.outputs) else [])]
        core = dependencies(left, targets, state=state)
        made_at = {value: position for position, node in enumerate(nodes) for value in node.outputs}
        place = {node: position for position, node in enumerate(nodes)}
        first_use: dict[Value, int] = {}
        for node in core:
            first_use.update((value, place[node]) for value in node.inputs if value not in first_use)
        wanted = [value for value in self.cut if value in first_use or value in targets]
        learns = any(node.kind is Kind.BACKWARD for node in core)
        sources = {}
        for value in wanted:
            at = self.cut[value][-1]
            shared = sum(other.memory == value.memory for other in wanted) > 1
            tangled = self._written(value.memory, first_use.get(value, at), at) or (
                shared and self._written(value.memory, at, NEVER)
            )
            usable = not tangled and not (learns and value.requires_grad)
            sources[value] = self._source(
                value, self._contents(value, made_at[value], at) if usable else None, at
            )
        return left, sources

    def _contents(self, value: Value, made: int, used: int) -> torch.Tensor | None:
        if not self._written(value.memory, made + 1, used):
            return value.tracked.unchanged()
        return None if self._written(value.memory, used, NEVER) else value.tracked.ref()

    def _source(self, value: Value, tensor: torch.Tensor | None, used: int) -> Node:
        if tensor is not None:
            return holding(value, tensor)
        updates = (at for positions in self._updates.values() for at in positions if at < used)
        update = self.program.nodes[max(updates)]
        where = f"the update at {update.source}" if update.stack else "an update that was not recorded"
        return lost_node(
            value,
            value.site,
            f"it was computed before {where}, which a pruned "
            "graph leaves out, and what it held then is gone. Feed it, or replay the whole graph",
        )


def changed_by(node: Node) -> Sequence[int]:
    """The memories that a node writes, or that it puts other tensors in the place of."""
    rebinds = node.func is primitives.set_attribute or node.op == "changed"
    return [value.memory for value in node.touches] if rebinds else node.writes


def with_marks(nodes: Sequence[Node], kept: Iterable[Node], state: Collection[int]) -> list[Node]:
    """The `kept` nodes, and a mark wherever another changes a weight that they have used by then.

    That other one may be of the startup, or of a cell that has run again. To a pruned graph it is an update.
    """
    stays, found = set(kept), []
    used: dict[int, Value] = {}
    for node in nodes:
        if node in stays:
            found.append(node)
            if not (node.guard or node.op == "changed" or is_view(node)):
                used.update((value.memory, value) for value in node.inputs if value.memory in state)
        elif used and (touched := tuple(used.pop(memory) for memory in changed_by(node) if memory in used)):
            found.append(change_mark(touched, node.site))
    return found


def change_mark(state: tuple[Value, ...], site: Site) -> Node:
    """A node that does nothing, and says that something outside the program changed this state here."""
    node = Node("changed", primitives.nothing, (), {}, None, site)
    node.kind, node.touches, node.quiet = Kind.SETTING, state, True
    return node


def holding(value: Value, tensor: torch.Tensor) -> Node:
    """An input that holds what was recorded, and that a replay's writes leave alone."""
    live = Live("input", tensor.detach())
    live.constant = True
    return input_node(value, live)


def _only_hands_over(node: Node) -> bool:
    return node.kind is Kind.INPUT or node.op == "grad" or is_view(node)
