"""From the nodes of a recording to a program."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from nbkit.graph import primitives
from nbkit.graph.depend import dependencies
from nbkit.graph.errors import Refusal
from nbkit.graph.live import Live
from nbkit.graph.node import HOOKS, Guard, Kind, Node, Value, input_node, lost_node
from nbkit.graph.origin import Run, Site
from nbkit.graph.past import holding, with_marks
from nbkit.graph.program import Program, source_of, with_inputs
from nbkit.graph.startup import find_state, made_by, split
from nbkit.graph.trails import Needs, guards_for, sets_number, with_contents
from nbkit.graph.training import required_flags


def assemble(
    recorded: Sequence[Node],
    names: Mapping[str, Value],
    forgotten: Mapping[Run, Site],
    cells: Collection[int] | None = None,
    also: Collection[Value] = (),
    repeated: bool = False,
    passing: Collection[int] = (),
    traced: bool = False,
) -> Program:
    """The main program of a recording, or of some of its cells, with the values in `also`.

    If a pass of it is to be `repeated`, every leaf that its loop trains is state.
    The memories in `passing` are no state, because each pass makes them anew.
    A `traced` recording is one call, which each replay makes again.
    """
    nodes = without_replaced(recorded, also, names)
    nodes = _without_idle_guards(_without_unused(nodes, {*names.values(), *also}), names)
    nodes = _without_unused(nodes, {*names.values(), *also})
    state = find_state(nodes, traced, repeated).difference(passing)
    first, main, silent = split(nodes, state, also)
    startup = _named(Program(with_inputs(first), state=state, silent=frozenset(silent)), names)
    if cells is not None:
        if missing := set(cells) - {run.cell for run in (*forgotten, *{node.site.run for node in nodes})}:
            known = dict.fromkeys(f"In[{n.site.run.cell}]" for n in nodes if n.site.run.cell is not None)
            raise Refusal(
                f"Nothing is recorded from In[{min(missing)}]. "
                f"The recording has nodes from {', '.join(known) or 'no cell'}."
            )
        main = _without_idle_guards([node for node in main if node.site.run.cell in cells], names)
    main = _with_caught_failures(_with_new_gradients(with_marks(nodes, main, state), first))
    made = {value for node in main for value in node.outputs}
    used = dict.fromkeys([*(value for node in main for value in node.inputs), *also])
    elsewhere = {value for node in nodes for value in node.outputs}
    lives = {value.memory: live for live, value in made_by(startup).items()}
    known_sources = {v: _outside(v, v in elsewhere, lives.get(v.memory)) for v in used if v not in made}
    known_sources |= _still_held(known_sources, elsewhere, nodes, names, state)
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
    return _named(program, _before_no_ops(names, program))


def recent(recorded: Sequence[Node], names: Mapping[str, Value], count: int = 5000) -> Program:
    """The last nodes just as they were recorded, for a report that cannot wait."""
    nodes = with_inputs(with_contents(n) for n in recorded[-count:] if not sets_number(n))
    return _named(Program(nodes, state=find_state(nodes)), names)


def without_replaced(
    nodes: Sequence[Node], also: Collection[Value] = (), names: Iterable[str] = ()
) -> list[Node]:
    """Drop the nodes of re-run cells, but for those that a later value depends on other than through state."""
    roots = {node for node in nodes if not node.site.run.replaced}
    if len(roots) == len(nodes):
        return list(nodes)
    state = find_state(nodes)
    gradients = {memory for node in nodes for memory in node.writes if memory < 0}
    # Like state, an input is read as it is now, with all that was written to it.
    lives = {value.memory: value.live for node in nodes for value in node.inputs if value.live}
    inputs = {memory for memory, live in lives.items() if live.role == "input" and not live.constant}
    # An old read stays if later code used its number.
    kept = dependencies(
        nodes, also, roots, {*state, *inputs, *gradients, HOOKS}, guards=_SinceUpdate(nodes, names)
    )
    # An old node that stays and reads a gradient still needs the old backward pass.
    if readers := {n for n in kept if n not in roots and any(value.memory < 0 for value in n.inputs)}:
        kept += dependencies([node for node in nodes if node not in roots], (), readers, state)
    used = [*also, *(value for node in kept for value in node.inputs)]
    # State made in graph mode does not exist until its old nodes have run.
    if waiting := [value for value in used if value.live is not None and value.live.pending]:
        kept += dependencies(split(nodes, state)[0], waiting)
    return with_marks(nodes, kept, state)


def _without_unused(nodes: list[Node], wanted: set[Value]) -> list[Node]:
    kept = []
    for node in reversed(nodes):
        if not node.optional or not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]


def _without_idle_guards(nodes: list[Node], names: Iterable[str]) -> list[Node]:
    core = {node for node in nodes if node.guard is None and not sets_number(node)}
    if len(core) == len(nodes):
        return nodes
    guards = guards_for(nodes, core, names)
    return [with_contents(node) for node in nodes if node in core or node in guards]


class _SinceUpdate(Needs):
    """Of a re-run cell's reads, one from before an update is history: it would bring its whole loop back."""

    def __init__(self, nodes: Sequence[Node], names: Iterable[str]) -> None:
        super().__init__(nodes)
        self.keep_names(names)
        self._updated: set[Run] = set()

    def wants(self, node: Node) -> bool:
        if node.kind is Kind.BACKWARD or (node.scope is None and node.op == "step"):
            self._updated.add(node.site.run)
        return super().wants(node) and node.site.run not in self._updated


def _with_new_gradients(main: list[Node], startup: Sequence[Node]) -> list[Node]:
    """A leaf that the code makes is made once. Running that code again would still give it no gradient."""
    cleared: set[int] = set()
    new = {
        v.memory: v for n in startup for v in n.outputs if v.live and v.live.role == "leaf" and v.live.created
    }
    runs = {node.site.run for node in main}
    found = []
    for node in main:
        if node.resets:
            cleared.update(-memory for memory in node.writes)
        for memory in (-memory for memory in node.writes if node.kind is Kind.BACKWARD):
            if (leaf := new.pop(memory, None)) and memory not in cleared and leaf.site.run in runs:
                clear = Node("zero_grad", primitives.clear_gradient, (leaf, True), {}, None, leaf.site)
                clear.kind, clear.writes, clear.resets, clear.quiet = Kind.UPDATE, (-memory,), True, True
                found.append(clear)
        found.append(node)
    return found


def _before_no_ops(names: Mapping[str, Value], program: Program) -> dict[str, Value]:
    """`h.contiguous()` may return `h` itself. The name stays with the first, so that a feed reaches all users."""
    found = dict(names)
    for name, value in names.items():
        while (
            value.tracked.passed
            and value.live is None
            and (node := program.producer.get(value))
            and node.inputs
        ):
            operand = next((v for v in node.inputs if v.memory == value.memory), None)
            if (
                node.writes
                or operand is None
                or operand.name != name
                or getattr(node.site, "target", None) == name
            ):
                break
            found[name] = value = operand
    return found


def _still_held(
    sources: Mapping[Value, Node],
    made: Collection[Value],
    nodes: Sequence[Node],
    names: Mapping[str, Value],
    state: Collection[int],
) -> dict[Value, Node]:
    """Inputs for the values whose nodes were forgotten, if the user still has the tensor."""
    variables, found = set(names.values()), {}
    for value, source in sources.items():
        held = value in variables or (value.tracked.weak is not None and value.tracked.weak() is not None)
        if (
            source.kind is Kind.LOST
            and value not in made
            and held
            and (tensor := value.tracked.unchanged()) is not None
        ):
            learns = value.requires_grad and any(node.kind is Kind.BACKWARD for node in nodes)
            older = {
                v.tracked for v in (*sources, *made) if 0 < v.memory < value.memory and v.memory not in state
            }
            if not learns:
                found[value] = holding(value, tensor)
                # Which of the older values it was made from is forgotten too.
                found[value].live.behind = tuple(older)  # type: ignore[union-attr]
    return found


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
    tensor = value.tracked.kept_tensor() if tensor is None else tensor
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
