"""Choosing the nodes of a pass that are its step. The rest is logging, evaluation and bookkeeping."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

from nbkit.graph import primitives
from nbkit.graph.depend import dependencies, descendants, is_view
from nbkit.graph.node import HOOKS, Kind, Node, Value
from nbkit.graph.ops import Family, is_a, plain
from nbkit.graph.origin import Scope
from nbkit.graph.trails import guards_for, sets_number
from nbkit.record.loops.compare import Comparison
from nbkit.record.loops.passes import differentiates

# What a running mean does to its old value. A total that is only added to is logging.
_DECAYS = ("mul", "lerp", "sub", "div")


def changed_by_hand(comparison: Comparison) -> list[Node]:
    """In a loop with no autograd: the nodes that update what may be weights, in place or by reassigning."""
    body = comparison.step.body
    made = {value for node in body for value in node.outputs}
    outside = {v for node in body for v in node.inputs if v not in made and not comparison.varies(v)}
    handed_on = comparison.handed_on
    weights = [v for v in (*outside, *handed_on) if v.shape and v.dtype and v.dtype.is_floating_point]
    memories = {value.memory for value in weights}
    new = {handed_on[old] for old in weights if handed_on.get(old) in descendants(body, [old])}
    return [
        node
        for node in body
        if (not memories.isdisjoint(node.writes) or not new.isdisjoint(node.outputs))
        and node.scope is None
        and not (is_a(node, Family.INDEX) and comparison.has_varying_numbers(node))
        and not is_a(node, Family.JOIN)
    ]


def _decays(node: Node, memory: int) -> bool:
    """In `mean += 0.1 * (x - mean)` the old value is what is taken away. In `total -= x` it is not."""
    operands = node.inputs[1:] if plain(node) == "sub" and memory in node.writes else node.inputs
    return plain(node) in _DECAYS and any(value.memory == memory for value in operands)


class Selection:
    """Begins with the gradients and the updates, and grows until it has all that they need in later runs."""

    def __init__(self, comparison: Comparison, nodes: Sequence[Node], batch: Collection[Value]) -> None:
        """`nodes` are those that may be chosen, and `batch` the values that are known to be given."""
        self.comparison, self.nodes, self.batch = comparison, nodes, batch
        self.training = comparison.step.training
        self.state = self.training.program.state
        self._body = set(comparison.step.body)
        self._made = {value: node for node in nodes for value in node.outputs}
        # The memories that outlive a pass.
        self._lasting = {v.memory for node in nodes for v in node.inputs if v not in self._made}
        self._lasting -= {value.memory for value in batch}
        self._handed_on = {
            old: new
            for old, new in comparison.handed_on.items()
            if old not in batch and old not in self._made and old.memory != new.memory
        }
        self.kept: list[Node] = []
        # The calls of models that training needs, unlike that of a metric.
        self._calls: set[Scope] = set()
        # For each value that the kept nodes have from the pass before, what they hand to the next.
        self.carried: dict[Value, Value] = {}

    def grow(self, targets: Sequence[Value], is_left: Callable[[Value], bool]) -> None:
        body = [node for node in self.nodes if node in self._body and not node.error]
        roots = {node for node in body if self._trains(node)}
        regular = [node for node in body if self.comparison.is_regular(node)]
        if not self.training.gradients:
            roots.update(changed_by_hand(self.comparison))
        self._close(roots, targets)
        self._calls = {node.scope.outermost for node in self.kept if node.scope}
        self._settle(roots, targets, partial(self._effects_on, regular))
        core = set(self.kept)
        averages = [
            new
            for old, new in self._handed_on.items()
            if self._is_average(new, old.memory, core) and is_left(new)
        ]
        for node in regular:
            written = self._lasting.intersection(node.writes)
            if written and node not in core and self._is_average(node, min(written), core):
                roots.add(node)
        self._settle(roots, [*targets, *averages], lambda: self._effects_on(regular) | self._guards())

    def _settle(self, roots: set[Node], wanted: Sequence[Value], needed: Callable[[], set[Node]]) -> None:
        self._close(roots, wanted)
        while not (more := needed()).issubset(self.kept):
            roots |= more
            self._close(roots, wanted)

    def with_draws(self) -> list[Node]:
        """The kept nodes, and those that move the random stream in every pass."""
        if not any(node.random for node in self.kept):
            return self.kept
        draws = {n for n in self.nodes if n.random and n in self._body and self.comparison.is_regular(n)}
        if not self._made.keys().isdisjoint(self.batch):
            # What Python drew to choose the batch is now drawn by whoever gives it.
            reads = {node for node in self.nodes if node.guard is not None and node.guard.what == "value"}
            draws.difference_update(dependencies(self.nodes, roots=reads, state=self.state, given=self.batch))
        return dependencies(self.nodes, roots=draws.union(self.kept), state=self.state, given=self.batch)

    def _trains(self, node: Node) -> bool:
        if differentiates(node):
            return bool(node.writes) or not any(map(self.training.updates, self.nodes))
        if node.kind is Kind.UPDATE or self.training.updates(node) or min(node.writes, default=HOOKS) < HOOKS:
            return True
        always = node.kind is Kind.LOST or node.func is primitives.set_options
        return (always or (node.kind is Kind.SETTING and node.random)) and self.comparison.is_regular(node)

    def _close(self, roots: set[Node], wanted: Sequence[Value]) -> None:
        while True:
            values = [*wanted, *self.carried.values()]
            self.kept = dependencies(self.nodes, values, roots, self.state, self.batch)
            used = [*values, *(value for node in self.kept for value in node.inputs)]
            carried = {value: self._handed_on[value] for value in used if value in self._handed_on}
            if carried.keys() <= self.carried.keys():
                return
            self.carried |= carried

    def _effects_on(self, nodes: Sequence[Node]) -> set[Node]:
        """The writes that the kept nodes see when they run again, and those of the modules that they call."""
        readers = (
            node for node in self.kept if node.guard is None or node.guard.what not in ("size", "layout")
        )
        used = {value for node in readers for value in (*node.inputs, *node.outputs)}
        read = {value.memory for value in used} & self._lasting
        slots = {(id(v.live.slot[0]), v.live.slot[1]) for v in used if v.live and v.live.slot}
        found = set()
        for node in nodes:
            in_model = node.scope is not None and node.scope.outermost in self._calls
            if node.func is primitives.set_attribute and not sets_number(node):
                needed = (id(node.args[0]), node.args[1]) in slots or (in_model and bool(node.inputs))
            elif node.writes == (HOOKS,):
                needed = used.issuperset(node.inputs[:1])
            else:
                needed = not (self._lasting if in_model else read).isdisjoint(node.writes)
            if needed:
                found.add(node)
        return found

    def _guards(self) -> set[Node]:
        kept = set(self.kept)
        return {node for node in guards_for(self.nodes, kept, repeated=True) if self._is_ours(node, kept)}

    def _is_ours(self, guard: Node, kept: set[Node]) -> bool:
        """What a metric reads, or an evaluation now and then, is left out with it."""
        if guard.scope is not None:
            return guard.scope.outermost in self._calls
        if guard in kept or self.comparison.is_regular(guard):
            return True
        behind = dependencies(self.nodes, roots={guard}, state=self.state)
        return not kept.isdisjoint(behind) or any(
            value in self.batch for node in behind for value in node.inputs
        )

    def _is_average(self, result: Node | Value, memory: int, core: set[Node]) -> bool:
        """Whether this keeps an average in `memory`: of weights, or a running mean of anything."""
        last = self._made.get(result) if isinstance(result, Value) else result
        if last is None or not self.comparison.is_regular(last):
            return False
        own = dependencies([node for node in self.nodes if node not in core], roots={last}, state=self.state)
        # `history[i] = weight` has another `i` in each pass.
        if any(self.comparison.has_varying_numbers(node, (int,)) for node in own):
            return False
        if any(_decays(node, memory) for node in own):
            return True
        made = {value for node in own for value in node.outputs}
        sources = {value for node in own for value in node.inputs if value not in made}
        weights = {value.memory for node in core for value in node.inputs if value.is_weight}
        computed = any(v in self.batch or (v in self._made and not is_view(self._made[v])) for v in sources)
        from_gradients = any(value.memory < 0 for value in made)
        return any(value.memory in weights for value in sources) and not computed and not from_gradients
