"""Adding to a pruned program the backward pass that followed it, for those who want to watch that."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.graph.depend import dependencies, descendants
from nbkit.graph.node import HOOKS, Kind, Node
from nbkit.graph.program import Program, with_inputs
from nbkit.graph.prune import prune


def with_backward(whole: Program, part: Program, updates: bool = False) -> Program:
    """`part` of `whole`, then the first backward pass from its targets and perhaps the update after that.

    A backward pass counts if it starts at a target, or at something computed from a target of one number.
    """
    if any(node.kind is Kind.BACKWARD for node in part.nodes):
        return part
    targets = [whole.own(value) for value in part.targets]
    losses = [value for value in targets if all(size == 1 for size in value.shape)]
    starts = {*targets, *descendants(whole.nodes, losses)}
    passes = [at for at, node in enumerate(whole.nodes) if node.kind is Kind.BACKWARD and not node.error]
    at = next((at for at in passes if not starts.isdisjoint(whole.nodes[at].inputs)), None)
    if at is None:
        return part
    backward = whole.nodes[at]
    if not all(value in part.producer for value in backward.inputs):
        part = prune(whole, [*targets, *backward.inputs]).but(targets=tuple(targets))

    gradients = {memory for memory in backward.writes if memory < HOOKS}
    previous = max(
        (p for p in passes if p < at and gradients.intersection(whole.nodes[p].writes)), default=-1
    )
    before = whole.nodes[previous + 1 : at]
    after = _until_next_pass(whole.nodes[at + 1 :]) if updates else []
    roots = {backward, *(node for node in after if any(-abs(m) in gradients for m in node.writes))}
    roots.update(node for node in before if node.resets and gradients.intersection(node.writes))
    hooked = set(part.producer)
    for node in before:
        if HOOKS in node.writes and hooked.issuperset(node.inputs):
            roots.add(node)
            hooked.update(node.outputs)
    # Of what came before, only the roots and what they use: the previous update is history.
    earlier = dependencies(before, roots=roots, state={*whole.state, *gradients}, given=part.producer)
    later = dependencies(after, roots=roots, state=whole.state)
    had = set(part.nodes)
    added = [node for node in (*earlier, backward, *later) if node not in had and node.kind is not Kind.INPUT]
    return part.but(nodes=with_inputs([*part.nodes, *added], whole.producer))


def _until_next_pass(nodes: Sequence[Node]) -> Sequence[Node]:
    """Up to the next call of a model that autograd follows, or the next backward pass."""
    for at, node in enumerate(nodes):
        is_forward = node.kind is Kind.OP and node.ambient.grad and not node.writes
        if node.kind is Kind.BACKWARD or (is_forward and node.scope is not None):
            return nodes[:at]
    return nodes
