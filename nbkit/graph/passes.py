"""Passes that make a program do less work for the same results. Pruning is in `prune.py`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbkit.graph import primitives, step
from nbkit.graph.live import Live
from nbkit.graph.node import HOOKS, Kind, Node, Value, input_node, values_in
from nbkit.graph.ops import Family, Role, arguments, facts, is_a
from nbkit.graph.program import Program
from nbkit.graph.structure import replace, replace_deep


def fold_constants(program: Program, compute: Callable[[Program, Sequence[Value]], Sequence[Any]]) -> Program:
    """Compute once, now, whatever depends on no input, state or random draw."""
    is_pure = _purity(program)
    constant: set[Value] = set()
    folded = []
    for node in program.nodes:
        tracked = any(value.requires_grad for value in node.outputs)
        foldable = (is_pure(node) and not tracked) or (node.guard and node.inputs)
        if foldable and constant.issuperset(node.inputs):
            constant.update(node.outputs)
            folded.append(node)
    gone = set(folded)
    used_inside = {value for node in folded if node.guard is None for value in node.inputs}
    needed = {value for node in program.nodes if node not in gone for value in node.inputs}
    needed.update(program.targets, constant - used_inside, values_in(program.signature))
    kept = [value for node in folded for value in node.outputs if value in needed]
    sources = {}
    for value, tensor in zip(kept, compute(Program(tuple(folded)), kept)):
        live = Live("input", tensor)
        live.constant = True
        sources[value] = input_node(value, live).copy(op="constant", scope=program.producer[value].scope)
    nodes = []
    for node in program.nodes:
        nodes += [sources[value] for value in node.outputs if value in sources] if node in gone else [node]
    return program.keeping(nodes)


def at_recorded_size(program: Program) -> Program:
    """A step that takes each size of batch that its loop had, as one that takes only the size of its own."""
    numbers = {node.result: node.args[0][0] for node in program.nodes if node.func is step.in_case}

    def fixed(node: Node) -> Node:
        if node.func is step.sizes_in_case:
            return node.copy(func=primitives.sizes, args=node.args[:2])
        if numbers.keys().isdisjoint(node.inputs):
            return node
        args, kwargs = replace((node.args, node.kwargs), Value, lambda value: numbers.get(value, value))
        return node.copy(args=args, kwargs=kwargs)

    nodes = [fixed(node) for node in program.nodes if node.func not in (step.size_case, step.in_case)]
    return program if len(nodes) == len(program.nodes) else program.keeping(nodes)


def merge_repeats(program: Program) -> Program:
    """Compute only once what two nodes compute alike."""
    is_pure = _purity(program)
    first: dict[Any, Node] = {}
    same: dict[Value, Value] = {}
    writes: Counter[int] = Counter()
    nodes, silent = [], set()

    def merged(tree: Any) -> Any:
        return replace(tree, Value, lambda value: same.get(value, value))

    for original in program.nodes:
        node = original
        if not same.keys().isdisjoint(node.inputs):
            node = node.copy(args=merged(node.args), kwargs=merged(node.kwargs), touches=merged(node.touches))
        if node.kind in (Kind.BACKWARD, Kind.UPDATE) or node.opaque:
            # A backward pass frees what the earlier node saved.
            first.clear()
        writes.update(node.writes)
        if is_pure(node) and original not in program.silent:
            call = replace(
                (node.args, node.kwargs), (Value, np.ndarray), lambda item: _identity(item, writes)
            )
            earlier = first.setdefault((node.func, repr(call), node.ambient), node)
            if earlier is not node:
                same.update(zip(node.outputs, earlier.outputs))
                continue
        nodes.append(node)
        if original in program.silent:
            silent.add(node)
    return program.keeping(
        nodes,
        names=merged(dict(program.names)),
        targets=merged(program.targets),
        silent=frozenset(silent),
        merged=program.merged.union(same.values()),
        signature=replace_deep(program.signature, Value, merged),
    )


def _identity(item: Any, writes: Counter[int]) -> Any:
    """An operand is the same only while nothing has written to it."""
    return ("value", id(item), writes[item.memory]) if isinstance(item, Value) else ("array", id(item))


def _purity(program: Program) -> Callable[[Node], bool]:
    """A test for nodes whose result is all that they do, and stays as they made it."""
    written = {memory for node in program.nodes for memory in node.writes}
    singled_out = {value for node in program.nodes if takes_gradient_of(node) for value in node.inputs}

    def is_pure(node: Node) -> bool:
        if node.kind is not Kind.OP or node.writes or node.random or node.opaque or node.error:
            return False
        # A gradient and a stream's state change without a write to any operand.
        if facts(node).role is not Role.COMPUTE or is_a(node, Family.READS_STREAM) or not node.outputs:
            return False
        return not any(v.memory in written or v.live or v in singled_out for v in node.outputs)

    return is_pure


def takes_gradient_of(node: Node) -> bool:
    """Whether a node cares about the gradient of one of its operands in particular."""
    role = facts(node).role
    return (
        HOOKS in node.writes
        or role is Role.GRADIENT
        or (role is Role.BACKWARD and bool(arguments(node).get("inputs")))
    )
