"""What stops a program from running at all, whatever the tensors hold."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.graph.depend import descendants
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program


def check_runnable(program: Program, nodes: Sequence[Node], given: set[Value]) -> None:
    """Refuse unless `nodes` of the program can run with these values fed."""
    unfed = [n for n in nodes if n.op == "placeholder" and n.result not in given]
    if unfed:
        names = ", ".join(dict.fromkeys(f"`{node.name}`" for node in unfed))
        raise Refusal(
            f"This graph needs a value for {names}. Feed it, as in `run({{{unfed[0].name!r}: ...}})`.\n"
            f"Declared at {unfed[0].site.quote()}"
        )
    for node in nodes:
        if node.result is not None and given.issuperset(node.outputs):
            continue
        if node.kind is Kind.LOST:
            raise Refusal(f"The replay cannot follow {node.site.quote()}\nThe reason: {node.reason}.")
        if node.live is not None and node.live.get() is None:
            raise Refusal(
                f"The input {f'`{node.name}` ' if node.name else ''}of {node.site.quote()}\nno longer exists, "
                "and the recording let go of it to stay within `nbkit.workspace().budget`. "
                "Feed it, or prune the graph to a later result."
            )
        if node.opaque and (hidden := given.intersection(node.touches)):
            raise Refusal(
                f"`{hidden.pop().name}` cannot be fed: the function called at {node.site.quote()}\n"
                "reaches it on its own. Pass it to that function as an argument."
            )
    _check_not_behind_state(program, given)
    _check_not_behind_input(program, nodes, given)


def _check_not_behind_input(program: Program, nodes: Sequence[Node], given: set[Value]) -> None:
    """A batch is an input of its own, and would not follow a feed of the data that it came from."""
    handed_out = [n for n in nodes if n.live and n.live.behind and n.result not in given]
    if not (handed_out and given):
        return
    origins = {value: value for value in given} | descendants(program.nodes, given)
    behind = {value.tracked: source for value, source in origins.items()}
    for node in handed_out:
        assert node.live is not None
        if source := next((behind[value] for value in behind if value in node.live.behind), None):
            raise Refusal(
                f"The input of {node.site.quote()}\nmay have been made from `{source.name}` by a loader, "
                "a copy, a file or another replay, which this replay cannot follow. "
                f"Feed {f'`{node.name}`' if node.name else 'it'} too."
            )


def _check_not_behind_state(program: Program, given: set[Value]) -> None:
    """A trained leaf that was copied from a fed value is state, and would not follow it."""
    startup = program.startup
    if startup is None or given.isdisjoint(startup.producer):
        return
    fed = [value for value in given if not program.is_state(value)]
    for value, source in descendants(startup.nodes, fed).items():
        if value.live and value.live.role == "leaf" and value in program.producer:
            raise Refusal(
                f"`{value.name}` was made from `{source.name}` at {startup.producer[value].site.quote()}\n"
                f"It is trained, so it is state, and would not follow a fed `{source.name}`. "
                "Record again with this input."
            )
