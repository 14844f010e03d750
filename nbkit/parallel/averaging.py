"""The pass that makes a step data-parallel, by the rules of `DistributedDataParallel`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from nbkit.graph import primitives
from nbkit.graph.node import Ambient, Kind, Node, Value
from nbkit.graph.ops import arguments
from nbkit.graph.origin import Scope
from nbkit.graph.program import Program
from nbkit.graph.structure import leaves, replace
from nbkit.parallel.collectives import Workers

# One message carries gradients up to this many bytes, as in DDP.
BUCKET = 25 << 20


def averaged(program: Program, workers: Workers, bucket: int = BUCKET) -> Program:
    """Gradients are averaged after each backward pass, and worker 0's buffers sent before each model call."""
    weights = {v.memory: v for v in program.producer if program.is_state(v) and v.requires_grad}
    buffers = _changing_buffers(program)
    nodes: list[Node] = []
    for position, node in enumerate(program.nodes):
        if node.kind is not Kind.INPUT and (sent := buffers.pop(_model_call(node), None)):
            # Those that the call only comes to later are read now.
            nodes += [program.producer[value] for value in sent if value.live is not None]
            nodes += [_collective("broadcast", workers.broadcast, b, node, 1) for b in _buckets(sent, bucket)]
        if node.kind is not Kind.BACKWARD:
            nodes.append(node)
        elif node.outputs:
            nodes += _with_averaged_results(node, set(weights.values()), workers, bucket)
        else:
            later = program.nodes[position + 1 :]
            reached = [weights[-memory] for memory in node.writes if -memory in weights]
            read = [weight for weight in reached if _is_read(weight, later)]
            nodes += [node, *(program.producer[weight] for weight in read)]
            nodes += [
                _collective("all_reduce", workers.average_gradients, part, node, -1)
                for part in _buckets(read, bucket)
            ]
    return program.but(nodes=tuple(dict.fromkeys(nodes)))


def _is_read(weight: Value, later: Iterable[Node]) -> bool:
    """Whether its gradient is used before it is cleared, or added to by the next pass of an accumulation."""
    for node in later:
        if -weight.memory in node.writes and (node.resets or node.kind is Kind.BACKWARD):
            return False
        if any(value.memory == -weight.memory for value in (*node.inputs, *node.outputs)):
            return True
        if (node.kind is Kind.UPDATE or node.opaque) and any(v.memory == weight.memory for v in node.inputs):
            return True
    return True


def _with_averaged_results(node: Node, weights: set[Value], workers: Workers, bucket: int) -> list[Node]:
    """`torch.autograd.grad` returns the gradients. Those that are differentiated again belong to one loss."""
    asked = leaves(arguments(node)["inputs"], Value)
    shared = [
        gradient
        for of, gradient in zip(asked, node.result)
        if of in weights and gradient is not None and not gradient.requires_grad
    ]
    own = {value: Value(value.shape, value.dtype, value.device, False, value.site) for value in shared}
    nodes = [node.copy(result=replace(node.result, Value, lambda value: own.get(value, value)))]
    for part in _buckets(shared, bucket):
        average = _collective("all_reduce", workers.average, [own[value] for value in part], node, 0)
        nodes.append(average.copy(result=tuple(part)))
    return nodes


def _changing_buffers(program: Program) -> dict[Scope | None, list[Value]]:
    """For each call of a model: the buffers that it uses and the step changes. The others are equal anyway."""
    written = {memory for node in program.nodes for memory in node.writes}
    assigned = {node.args[:2] for node in program.nodes if node.func is primitives.set_attribute}
    found: dict[Scope | None, dict[Value, None]] = defaultdict(dict)
    for node in program.nodes:
        for value in node.inputs if node.scope else ():
            live = value.live
            if live and live.role == "buffer" and (value.memory in written or live.slot in assigned):
                found[_model_call(node)][value] = None
    return {call: list(values) for call, values in found.items()}


def _model_call(node: Node) -> Scope | None:
    return [*node.scope.outward()][-1] if node.scope else None


def _buckets(values: Iterable[Value], most: int) -> Iterator[list[Value]]:
    """A bucket has one dtype and one device."""
    open_buckets: dict[object, tuple[list[Value], int]] = {}
    for value in values:
        assert value.dtype is not None
        bucket, size = open_buckets.pop((value.dtype, value.device), ([], 0))
        bucket.append(value)
        size += math.prod(n for n in value.shape if isinstance(n, int)) * value.dtype.itemsize
        if size >= most:
            yield bucket
        else:
            open_buckets[value.dtype, value.device] = bucket, size
    yield from (bucket for bucket, _ in open_buckets.values())


def _collective(op: str, func: Callable[..., object], values: Sequence[Value], at: Node, sign: int) -> Node:
    """It writes the values themselves if `sign` is 1, their gradients if it is -1, and nothing if 0."""
    node = Node(op, func, tuple(values), {}, None, at.site)
    node.ambient, node.sends = Ambient(grad=False), True
    node.writes = tuple(sign * value.memory for value in values if sign)
    return node
