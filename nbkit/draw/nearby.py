"""A small picture of the nodes around one node, for reports."""

from __future__ import annotations

from collections.abc import Mapping

from nbkit.draw import dot, labels, text
from nbkit.draw.options import Options
from nbkit.draw.outline import Notes, Outline
from nbkit.draw.render import RenderError, image_tag, render
from nbkit.draw.view import Box
from nbkit.graph.depend import edges
from nbkit.graph.node import Node, Value
from nbkit.graph.program import Program, source_of
from nbkit.observe.trace import Trace

_MOST_OPERANDS = 5
_MOST_OTHERS = 2


def neighbourhood(
    program: Program,
    trace: Trace,
    node: Node,
    marks: Mapping[Node, str] | None = None,
    shapes: Mapping[Value, str] | None = None,
) -> str:
    """An `<img>` of a node, two steps before it and one after; "" if it cannot be rendered.

    `shapes` gives other texts for the shapes of values: those that a replay saw, say.
    """
    links = edges(program.shown)
    if node not in links:
        links[node] = [(source_of(v, program.producer.get(v)), v) for v in node.inputs]
    operands = dict(links[node][:_MOST_OPERANDS])
    arrows = [(source, node) for source in operands]
    for operand in operands:
        arrows += [(source, operand) for source, _ in links.get(operand, [])[:_MOST_OTHERS]]
    users = [user for user, sources in links.items() if any(source is node for source, _ in sources)]
    arrows += [(node, user) for user in users[:_MOST_OTHERS]]

    nodes = list(dict.fromkeys([*(end for arrow in arrows for end in arrow), node]))
    outline = Outline(program.but(nodes=tuple(nodes)), trace, Notes(marks or {}), Options(parameters=True))
    graph = dot.new_graph("right")
    for number, near in enumerate(nodes):
        label = labels.label(outline, Box("", [near]))
        alerts = [row for row in label.rows if row[0] in ("nan", "marked", "failed")]
        if near in operands:
            value = operands[near]
            contents = [row for row in label.rows if row[0] == "value" and not shapes]
            label.rows = [("detail", (shapes or {}).get(value, text.shape(value))), *contents, *alerts]
        elif shapes or outline.error(near):
            # What was recorded for these may not be what the replay saw.
            label.rows = [("detail", shapes[v]) for v in near.outputs[:1] if shapes and v in shapes] + alerts
        dot.add_box(graph, f"n{number}", label)
    for tail, head in dict.fromkeys(arrows):
        order = dot.operand_number(node, [operands[tail]]) if head is node else {}
        graph.edge(f"n{nodes.index(tail)}", f"n{nodes.index(head)}", **order)
    try:
        (svg,) = render(graph.source, "svg")
    except RenderError:
        return ""
    return image_tag(svg, f"The nodes around {node.name or node.op}")
