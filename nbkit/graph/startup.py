"""Splitting a recording into the startup that makes state, and the main program that uses it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nbkit.graph.depend import dependencies, is_view
from nbkit.graph.live import Live
from nbkit.graph.node import HOOKS, Kind, Node, Value
from nbkit.graph.origin import Run, Site
from nbkit.graph.program import Program, source_of, with_inputs


def find_state(nodes: Sequence[Node], traced: bool = False, repeated: bool = False) -> frozenset[int]:
    """The memories of parameters, buffers and leaves that require grad.

    A leaf made from other data, as in `x.detach().requires_grad_()`, is part of a computation and
    has to follow that data. It is state only if it is trained, and not made anew by each pass.
    """
    trained = _trained(nodes)
    state: set[int] = set()
    seen: set[Live] = set()
    # The variable that a value was computed from; "" for an input or state.
    source: dict[Value, str] = {}
    for node in nodes:
        for made, values in ((False, node.inputs), (True, node.outputs)):
            origins = {source[v] for v in node.inputs if v in source} if made else set()
            for value in values:
                live = value.live
                if live is None:
                    if made and (origins or value.name):
                        source[value] = min(origins, default=value.name or "")
                    continue
                if not live.constant:
                    source[value] = ""
                if live in seen:
                    continue
                seen.add(live)
                follows_data = live.role == "leaf" and bool(origins - {value.name})
                if value.placeholder is None and (
                    value.memory in trained or not (live.role == "input" or follows_data)
                ):
                    state.add(value.memory)
    held = {value.memory for node in nodes if node.kind is Kind.UPDATE for value in node.touches}
    anew = _made_anew(nodes, trained, traced) | (set() if repeated else _against_a_model(nodes, trained))
    # An optimizer cannot be given a new tensor.
    return frozenset(state - (anew - held))


def _against_a_model(nodes: Sequence[Node], trained: set[int]) -> set[int]:
    """The leaves that one cell makes and tunes while the model stays as it is. That is an attack, and no training."""
    if not trained:
        return set()
    leaves: dict[int, Run] = {}
    attacking: set[Run] = set()
    training: set[Run] = set()
    parameters: set[int] = set()
    for node in nodes:
        run = node.site.run
        for value in node.inputs:
            if value.live is not None and value.live.role == "parameter" and node.scope is not None:
                parameters.add(value.memory)
                attacking.add(run)
        if not parameters.isdisjoint(node.writes):
            training.add(run)
        for memory in node.writes:
            if leaves.get(memory, run) is not run:
                del leaves[memory]
        for value in node.outputs if node.kind is Kind.OP else ():
            if value.live is not None and value.live.created and value.live.role == "leaf":
                leaves[value.memory] = run
    return {memory for memory, run in leaves.items() if memory in trained and run in attacking - training}


def _made_anew(nodes: Sequence[Node], trained: Collection[int], traced: bool) -> set[int]:
    """The leaves that belong to one pass, like the perturbation of an attack.

    A loop makes one again after a backward pass, or a traced call starts one from fixed numbers and
    updates it.
    """
    anew: set[int] = set()
    drawn: set[int] = set()
    latest: dict[Site, tuple[int, int]] = {}
    passes = 0
    for node in nodes:
        passes += node.kind is Kind.BACKWARD
        if traced and not passes and (node.random or any(value.memory in drawn for value in node.inputs)):
            drawn.update(value.memory for value in node.outputs)
        for value in node.outputs if node.kind is Kind.OP else ():
            if value.live is not None and value.live.created and value.live.role == "leaf":
                earlier, then = latest.get(node.site, (0, passes))
                latest[node.site] = value.memory, passes
                if then < passes:
                    anew.update((earlier, value.memory))
                elif traced and value.memory in trained and value.memory not in drawn:
                    anew.add(value.memory)
    return anew


def _trained(nodes: Sequence[Node]) -> set[int]:
    """The memories that an optimizer holds, or that are written once they have a gradient."""
    trained: set[int] = set()
    with_gradient: set[int] = set()
    for node in nodes:
        if node.kind is Kind.BACKWARD:
            with_gradient.update(-memory for memory in node.writes)
        elif node.op == "step":
            trained.update(node.writes)
        elif node.writes:
            trained.update(with_gradient.intersection(node.writes))
    return trained


def split(
    nodes: Sequence[Node], state: frozenset[int], also: Collection[Value] = ()
) -> tuple[list[Node], list[Node], set[Node]]:
    """The startup nodes, the main nodes, and the startup nodes that only move the random stream."""
    own = _initialisation(nodes, state)
    # State that startup reads without making it is read as it is then.
    created = {value.memory for node in own for value in node.outputs if value.live} & state
    rest = {node for node in nodes if node not in own and not created.isdisjoint(node.writes)}
    creation = {v.memory: i for i, node in enumerate(nodes) if node in own for v in node.outputs if v.live}
    candidates = [
        node
        for i, node in enumerate(nodes)
        if node not in rest or all(i < creation.get(memory, i + 1) for memory in node.writes)
    ]
    startup = set(dependencies(candidates, roots=own, state=state - created))
    last_draw = max((i for i, node in enumerate(nodes) if node in startup and node.random), default=-1)
    last_made = max((i for i, node in enumerate(nodes) if node in startup), default=-1)
    seeds = {node for node in nodes[: last_draw + 1] if node.kind is Kind.SETTING and node.random}
    made = {value for node in startup for value in node.outputs}
    checks = {
        node
        for node in nodes[: last_made + 1]
        if node.guard and node.guard.what != "value" and node.inputs and made.issuperset(node.inputs)
    }
    # Other draws between the seed and the weights decide what the weights are.
    draws = _plain_draws(nodes[: last_draw + 1]) - startup
    startup |= seeds
    # Views of state are taken again in main. The rest that main uses is computed in both.
    roots = set(nodes) - startup - checks
    shared = [
        node
        for node in nodes
        if node in roots or is_view(node) or not any(m in created for m in _memories(node))
    ]
    main = set(dependencies(shared, also, roots, state))
    used = {value for node in main for value in node.outputs}
    main.update(node for node in checks if used.issuperset(node.inputs))
    return (
        [node for node in nodes if node in startup or node in draws or node in checks],
        [node for node in nodes if node in main],
        draws,
    )


def _memories(node: Node) -> list[int]:
    return [*node.writes, *(value.memory for value in node.outputs)]


def _initialisation(nodes: Sequence[Node], state: Collection[int]) -> set[Node]:
    """The nodes that create state, and those that write to it before the next forward pass.

    After a forward pass, state that it did not use can still be initialised or loaded by torch's own means.
    """
    own: set[Node] = set()
    fresh: set[int] = set()
    unused: set[int] = set()
    seen: set[Live] = set()
    for node in nodes:
        made = [v for v in node.outputs if v.live and v.live.created and v.memory in state]
        first = [v for v in made if v.live not in seen and node.kind is not Kind.INPUT]
        known = not any(value.placeholder for value in node.inputs) and not node.error
        if first and not any(value.live is first[0].live for value in node.inputs):
            own.add(node)
            fresh.update(value.memory for value in first)
            unused.update(value.memory for value in first)
        elif fresh and known and node.kind is Kind.OP and _in_constructor(node):
            own.add(node)
        elif is_forward(node):
            fresh.clear()
            unused.difference_update(value.memory for value in node.inputs)
        elif node.writes and node.kind is Kind.OP and known:
            targets = [node.inputs[0].memory] if node.writes == (HOOKS,) else node.writes
            if fresh.issuperset(targets) or (unused.issuperset(targets) and _initialises(node)):
                own.add(node)
        seen.update(value.live for value in (*node.inputs, *made) if value.live)
    return own


def is_forward(node: Node) -> bool:
    if node.kind is Kind.BACKWARD or node.op == "step":
        return True
    if node.kind is not Kind.OP:
        return False
    tracked = node.ambient.grad and any(value.requires_grad for value in node.outputs)
    return node.scope is not None or (tracked and len(set(node.inputs)) > 1 and not node.writes)


def _in_constructor(node: Node) -> bool:
    """A constructor may call a layer, to learn a shape or to set up a parametrization."""
    if node.scope is None:
        return False
    outermost = node.scope.outermost
    return any(frame.function in ("__init__", "register_parametrization") for frame in outermost.site.frames)


def _initialises(node: Node) -> bool:
    return any(
        frame.library and (frame.unit == "init.py" or frame.function == "load_state_dict")
        for frame in node.stack
    )


def _plain_draws(nodes: Sequence[Node]) -> set[Node]:
    """The draws that need nothing but Python numbers, such as `torch.randn(4, 3)`."""
    return {node for node in nodes if node.random and node.kind is Kind.OP and not node.inputs}


def made_by(startup: Program) -> dict[Live, Value]:
    """The state that a startup makes, with the last value of each piece."""
    return {
        value.live: value
        for node in startup.nodes
        if node.kind is not Kind.INPUT and node not in startup.silent
        for value in node.outputs
        if value.live is not None and value.live.created and value.memory in startup.state
    }


def startup_for(program: Program, wanted: Collection[Value], in_step: bool = True) -> Program:
    """The part of a program's startup that makes the `wanted` state.

    With `in_step` it makes all earlier draws too, so that a seed gives the weights it gives eagerly.
    """
    whole = program.startup or program
    final = made_by(whole)
    targets = {final[v.live]: None for v in wanted if v.live in final}
    core = dependencies(whole.nodes, targets)
    drawn = {node for node in core if node.random}
    last_draw = max((i for i, node in enumerate(whole.nodes) if node in drawn), default=-1)
    earlier = [node for node in whole.nodes[: last_draw + 1] if node.random]
    shown = {*core, *(node for node in earlier if node.kind is Kind.SETTING)}
    nodes = set(dependencies(whole.nodes, roots=shown.union(earlier if in_step else ())))
    made = {value for node in nodes for value in node.outputs}
    checks = {node for node in whole.nodes if node.guard and made.issuperset(node.inputs)}
    # State from before the recording has no startup, but is described all the same.
    older = [source_of(v) for v in wanted if v.live not in final and v not in made]
    ordered = with_inputs([*older, *(node for node in whole.nodes if node in nodes or node in checks)])
    gone = [v for v in wanted if v.live and v.live.created and v.live not in final]
    reasons = (
        f"the nodes that made `{value.name}` at {value.site.source} have been forgotten"
        for value in gone
        if not value.site.run.replaced
    )
    return whole.keeping(ordered, silent=frozenset(nodes - shown), incomplete=next(reasons, None))
