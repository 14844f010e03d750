"""Letting go of the models that the user has dropped, with the nodes that serve nothing else."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from nbkit.graph.depend import dependencies
from nbkit.graph.live import Live, has_no_value
from nbkit.graph.node import HOOKS, Kind, Node, Streams, Value, input_node
from nbkit.graph.origin import Scope, Site
from nbkit.graph.trails import Needs, is_unfollowed
from nbkit.record import naming
from nbkit.record.holders import only_ours, size_of
from nbkit.replay import streams

# With its gradient and Adam's two averages, a weight takes up to this many times its size.
TRAINED = 4
_OWNERS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


class Discarded(NamedTuple):
    memories: set[int]
    # The ids of the modules, optimizers and so on that went with them.
    objects: set[int]
    size: int


def out_of_sight(weights: Iterable[Value], spaces: list[Mapping[str, Any]]) -> int:
    """The bytes of the weights that no variable plainly holds. Only those can have been dropped."""
    seen: set[int] = set()
    for space in spaces:
        for _, item in naming.variables(space):
            if issubclass(type(item), torch.nn.Module):
                seen.update(map(id, (*item.parameters(), *item.buffers())))
            seen.add(id(item))
    lives = {value.live: value for value in weights if value.live is not None}
    return sum(_size(value) for live, value in lives.items() if id(live.get()) not in seen)


def find(nodes: Sequence[Node], known: Sequence[Value], others: Iterable[object]) -> Discarded:
    """`others` are the recording's other ways to the user's objects."""
    weights = [value for value in known if value.is_weight]
    scopes = {outer for scope in {node.scope for node in nodes} if scope for outer in scope.outward()}
    starts: list[object] = [*weights, *others, *(scope.module for scope in scopes)]
    starts += [node for node in nodes if node.opaque or node.kind in (Kind.UPDATE, Kind.SETTING)]
    starts += filter(None, map(_module, scopes))
    ours = only_ours(starts)
    held = {value.memory for value in weights if _is_held(value.live, ours)}
    tensors = [item for item in ours.values() if isinstance(item, torch.Tensor)]
    gradients = [tensor.grad for tensor in tensors if tensor.is_leaf and not has_no_value(tensor)]
    memories = {value.memory for value in weights} - held
    # What is counted against the budget already is not counted twice.
    counted = {id(v.live.tensor) for v in weights if v.live and v.live.role == "leaf"}
    sizes = {id(tensor): size_of(tensor) for tensor in (*tensors, *gradients) if id(tensor) not in counted}
    released = sum(_size(value) for value in weights if value.live and value.live.get() is None)
    return Discarded(memories, set(ours), sum(sizes.values()) + released if memories else 0)


def _module(scope: Scope) -> object:
    return scope.module.get()


def _is_held(live: Live | None, ours: Collection[int]) -> bool:
    return live is not None and (tensor := live.get()) is not None and id(tensor) not in ours


def _size(value: Value) -> int:
    sizes = [size for size in value.shape if isinstance(size, int)]
    return torch.Size(sizes).numel() * value.dtype.itemsize if value.dtype else 0


def without(
    nodes: Sequence[Node],
    discarded: Discarded,
    known: Collection[Value],
    followed: Sequence[Node],
    names: Mapping[str, Value],
) -> list[Node]:
    """The nodes but for those that serve only discarded state.

    State stays if other state was computed from it, or a `known` tensor that the user still has,
    or a number that Python carried to a node which stays. `followed` is `nodes` with the guards' trails.
    """
    weights = [value for value in known if value.is_weight]
    gone = set(discarded.memories)
    while gone:
        doomed, values, memories = _computed_from(nodes, gone)
        held = {value.memory for value in weights} - gone
        touched = [
            v for v in known if not v.is_weight and v.memory > 0 and (v in values or v.memory in memories)
        ]
        used = _in_use(touched, discarded)
        going = doomed | _settings_of(nodes, weights, gone, discarded)
        going |= _feeding_only(nodes, going, discarded)
        roots = _carried_out(nodes, followed, going, [n for n, v in names.items() if v not in values]) | {
            node
            for node in doomed
            if not held.isdisjoint(map(abs, node.writes))
            or any(value.is_weight and value.memory in held for value in node.outputs)
        }
        if not (used or roots):
            return _keeping_streams(nodes, going)
        needed = {abs(value.memory) for node in dependencies(nodes, used, roots) for value in node.inputs}
        needed.update(value.memory for value in used)
        if gone.isdisjoint(needed):
            break
        gone -= needed
    return list(nodes)


def _carried_out(
    nodes: Sequence[Node], followed: Sequence[Node], doomed: set[Node], names: Iterable[str]
) -> set[Node]:
    """The doomed reads whose number can have reached one of `names`, or a node that is not doomed."""
    needs, found = Needs(followed), set()
    needs.keep_names(names)
    for node, with_trail in zip(reversed(nodes), reversed(followed)):
        wanted = needs.wants(with_trail) or is_unfollowed(with_trail)
        if node not in doomed and (wanted or node.guard is None):
            needs.keep(node)
        elif wanted and node.guard is not None and node.guard.what == "value":
            found.add(node)
    return found


def _computed_from(nodes: Sequence[Node], state: set[int]) -> tuple[set[Node], set[Value], set[int]]:
    """The nodes that use this state or what came of it, their results, and the memories that they filled."""
    doomed: set[Node] = set()
    values: set[Value] = set()
    memories = set(state)
    for node in nodes:
        if any(value in values or abs(value.memory) in memories for value in (*node.inputs, *node.outputs)):
            doomed.add(node)
            values.update(node.outputs)
            memories.update(abs(memory) for memory in node.writes if memory != HOOKS)
    return doomed, values, memories


def _in_use(values: Sequence[Value], discarded: Discarded) -> list[Value]:
    # With an alias in place of each kept tensor, those that only we held die, and the rest are the user's.
    for value in values:
        if value.tracked.kept is not None:
            value.tracked.keep(value.tracked.kept.detach())
    return [
        v for v in values if (tensor := v.tracked.ref()) is not None and id(tensor) not in discarded.objects
    ]


def _settings_of(
    nodes: Sequence[Node], weights: Sequence[Value], gone: set[int], discarded: Discarded
) -> set[Node]:
    """The calls such as `eval()` and `scheduler.step()`, which have a model without having its weights."""
    memory_of = {id(value.live.get()): value.memory for value in weights if value.live is not None}

    @functools.cache
    def is_gone(owner: Any) -> bool:
        if isinstance(owner, torch.nn.Module):
            tensors = [*owner.parameters(), *owner.buffers()]
        else:
            groups = getattr(owner, "optimizer", owner).param_groups
            tensors = [tensor for group in groups for tensor in group["params"]]
        memories = {memory_of[id(tensor)] for tensor in tensors if id(tensor) in memory_of}
        return bool(memories) and memories <= gone

    calls = [node for node in nodes if node.kind in (Kind.UPDATE, Kind.SETTING) and node.args]
    owners = {node: node.args[0] for node in calls if isinstance(node.args[0], _OWNERS)}
    return {node for node, owner in owners.items() if id(owner) in discarded.objects and is_gone(owner)}


def _feeding_only(nodes: Sequence[Node], doomed: set[Node], discarded: Discarded) -> set[Node]:
    """The nodes that did nothing but make operands for the doomed ones."""
    found: set[Node] = set()
    for_doomed: set[Value] = set()
    for_others: set[Value] = set()
    for node in reversed(nodes):
        outputs = node.outputs
        feeds = not for_doomed.isdisjoint(outputs) and for_others.isdisjoint(outputs)
        only_computes = node.kind is Kind.OP and not (node.writes or node.random or node in doomed)
        if feeds and only_computes and not (any(v.is_weight for v in outputs) or _in_use(outputs, discarded)):
            found.add(node)
        (for_doomed if node in doomed or node in found else for_others).update(node.inputs)
    return found


def _keeping_streams(nodes: Sequence[Node], doomed: set[Node]) -> list[Node]:
    """After a seed, the draws that stay must not come out differently for the lack of those that go."""
    kept: list[Node] = []
    seeded, skipped, position = False, None, 0
    for node in nodes:
        if node in doomed:
            if node.random:
                skipped, position = node, len(kept)
            continue
        if node.random:
            if seeded and skipped is not None:
                kept[position:position] = _restoring(node.draws or [], skipped.site)
            seeded, skipped = seeded or node.kind is Kind.SETTING, None
        kept.append(node)
    if seeded and skipped is not None and not skipped.deferred:
        kept[position:position] = _restoring(streams.save(streams.sources(skipped)), skipped.site)
    return kept


def _restoring(saved: Streams, site: Site) -> list[Node]:
    return [node for source, state in saved for node in _setting(source, state, site)]


def _setting(source: torch.Generator | torch.device, state: torch.Tensor, site: Site) -> list[Node]:
    value = Value(state.shape, state.dtype, state.device, False, site)
    value.live = Live("input", state)
    if isinstance(source, torch.Generator):
        setting = Node("set_state", torch.Generator.set_state, (source, value), {}, None, site)
    elif source.type == "cpu":
        setting = Node("set_rng_state", inspect.unwrap(torch.set_rng_state), (value,), {}, None, site)
    else:
        setter = torch.get_device_module(source).set_rng_state
        setting = Node("set_rng_state", setter, (value, source), {}, None, site)
    setting.kind, setting.random = Kind.SETTING, True
    return [input_node(value, value.live).copy(quiet=True), setting.copy(quiet=True)]
