"""From the nodes of a recording to a program."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from nbkit.graph import primitives
from nbkit.graph.depend import dependencies
from nbkit.graph.errors import Refusal
from nbkit.graph.live import Live
from nbkit.graph.node import HOOKS, Guard, Kind, Node, Value, input_node, lost_node
from nbkit.graph.origin import Run, Site
from nbkit.graph.program import Program, source_of, with_inputs
from nbkit.graph.prune import ANYTHING, EFFECTS
from nbkit.graph.startup import find_state, made_by, split
from nbkit.graph.training import required_flags


def assemble(
    recorded: Sequence[Node],
    names: Mapping[str, Value],
    forgotten: Mapping[Run, Site],
    cells: Collection[int] | None = None,
    also: Collection[Value] = (),
) -> Program:
    """The main program of a recording, or of some of its cells, with the values in `also`."""
    nodes = without_replaced(recorded, also)
    nodes = _without_unused(nodes, {*names.values(), *also})
    state = find_state(nodes)
    first, main, silent = split(nodes, state, also)
    startup = _named(Program(with_inputs(first), state=state, silent=frozenset(silent)), names)
    if cells is not None:
        if missing := set(cells) - {run.cell for run in (*forgotten, *{node.site.run for node in nodes})}:
            known = dict.fromkeys(f"In[{n.site.run.cell}]" for n in nodes if n.site.run.cell is not None)
            raise Refusal(
                f"Nothing is recorded from In[{min(missing)}]. "
                f"The recording has nodes from {', '.join(known) or 'no cell'}."
            )
        main = [node for node in main if node.site.run.cell in cells]
    main = _with_caught_failures(main if also else _without_last_guards(main))
    made = {value for node in main for value in node.outputs}
    used = dict.fromkeys([*(value for node in main for value in node.inputs), *also])
    elsewhere = {value for node in nodes for value in node.outputs}
    lives = {value.memory: live for live, value in made_by(startup).items()}
    known_sources = {v: _outside(v, v in elsewhere, lives.get(v.memory)) for v in used if v not in made}
    complete = with_inputs(main, known_sources)
    made = {value for node in complete for value in node.outputs}
    unused = [*also, *(made_by(startup).values() if cells is None else ())]
    rest = [known_sources.get(v) or source_of(v) for v in dict.fromkeys(unused) if v not in made]
    gaps = [at for run, at in forgotten.items() if not run.replaced and (cells is None or run.cell in cells)]
    program = Program(
        (*rest, *complete),
        state=state,
        startup=startup,
        flags=required_flags(complete),
        incomplete=_forgotten(gaps) if gaps else None,
    )
    return _named(program, names)


def recent(recorded: Sequence[Node], names: Mapping[str, Value], count: int = 5000) -> Program:
    """The last nodes just as they were recorded, for a report that cannot wait."""
    nodes = with_inputs(recorded[-count:])
    return _named(Program(nodes, state=find_state(nodes)), names)


def without_replaced(nodes: Sequence[Node], also: Collection[Value] = ()) -> list[Node]:
    """Drop the nodes of re-run cells, but for those that a later value depends on other than through state."""
    roots = {node for node in nodes if not node.site.run.replaced}
    if len(roots) == len(nodes):
        return list(nodes)
    state = find_state(nodes)
    gradients = {memory for node in nodes for memory in node.writes if memory < 0}
    kept = dependencies(nodes, also, roots, {*state, *gradients, HOOKS})
    # An old node that stays and reads a gradient still needs the old backward pass.
    if readers := {n for n in kept if n not in roots and any(value.memory < 0 for value in n.inputs)}:
        kept += dependencies([node for node in nodes if node not in roots], (), readers, state)
    used = [*also, *(value for node in kept for value in node.inputs)]
    # State made in graph mode does not exist until its old nodes have run.
    if waiting := [value for value in used if value.live is not None and value.live.pending]:
        kept += dependencies(split(nodes, state)[0], waiting)
    survivors = set(kept)
    return [node for node in nodes if node in survivors]


def _without_unused(nodes: list[Node], wanted: set[Value]) -> list[Node]:
    kept = []
    for node in reversed(nodes):
        if not node.optional or not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]


def _without_last_guards(nodes: list[Node]) -> list[Node]:
    """A read with nothing recorded after it guards nothing, unless it kept code from running."""
    end = max((i for i, node in enumerate(nodes) if node.guard is None), default=-1)
    if end == len(nodes) - 1:
        return nodes
    names = {value.name for node in nodes for value in node.outputs} | {ANYTHING, EFFECTS}
    return [
        n for i, n in enumerate(nodes) if i <= end or (n.guard and not names.isdisjoint(n.guard.at_stake))
    ]


def _with_caught_failures(nodes: list[Node]) -> list[Node]:
    """Code that went on after a failure caught it, and would go another way without it."""
    last = {node.site.run: node for node in nodes}
    checked = []
    for node in nodes:
        checked.append(node)
        if node.error and node.func is not None and last[node.site.run] is not node:
            guard = Node("guard", primitives.fails, (node.func, node.args, node.kwargs), {}, None, node.site)
            guard.kind, guard.guard, guard.quiet = Kind.GUARD, Guard("failure", True), True
            guard.ambient = node.ambient
            checked.append(guard)
    return checked


def _outside(value: Value, recorded: bool, state: Live | None) -> Node:
    """The node for a value that another cell, the startup or a replaced cell made."""
    if value.live is not None or not (recorded or value.site.run.replaced):
        return source_of(value)
    tensor = value.tracked.ref()
    tensor = value.tracked.kept if tensor is None else tensor
    if state is not None or tensor is not None:
        return input_node(value, state if tensor is None and state else Live("input", tensor))
    return lost_node(value, value.site, "its value was made outside this graph and no longer exists. Feed it")


def _named(program: Program, names: Mapping[str, Value]) -> Program:
    state = {v.name: v for v in program.producer if v.name and program.is_state(v)}
    return program.but(names=state | {name: v for name, v in names.items() if v in program.producer})


def _forgotten(sites: Iterable[Site]) -> str:
    sites = list(sites)
    loop = next(filter(None, (site.loop() for site in sites)), None)
    what = f"the first passes of the loop at {loop}" if loop else f"those up to {sites[-1].source}"
    return (
        f"the recording went past its limit.\nIts oldest nodes were forgotten: {what}.\n"
        "Prune to a result, as in `get_graph('loss')`, record one step on its own,\n"
        "or raise `nbkit.workspace().limit`"
    )
