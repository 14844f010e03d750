"""From a view to DOT."""

from __future__ import annotations

import html

import graphviz

from nbkit.draw import labels, style, text
from nbkit.draw.labels import Label
from nbkit.draw.shading import Shading
from nbkit.draw.view import Box, Panel, View
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, arguments, is_a
from nbkit.graph.structure import leaves

# Up to this many boxes in a row, a graph of plain ops is laid out like a lecture's: to the right.
_SHORT = 7
_POINTS_PER_INCH = 72


def new_graph(direction: str) -> graphviz.Digraph:
    graph = graphviz.Digraph("nbkit")
    graph.attr(rankdir="LR" if direction == "right" else "TB", bgcolor="transparent", pad="0.08")
    graph.attr(ranksep="0.36" if direction == "right" else "0.24", nodesep="0.22", newrank="true")
    graph.attr(fontname=style.FONT, fontsize="12", fontcolor=style.ON_PAGE, labeljust="l")
    graph.attr("node", fontname=style.FONT, fontsize="13", fontcolor=style.INK)
    graph.attr("node", margin="0.11,0.04", height="0.3", width="0.5")
    graph.attr("edge", color=style.ON_PAGE, arrowsize="0.65", penwidth="1.2")
    graph.attr("edge", fontname=style.FONT, fontsize="11", fontcolor=style.ON_PAGE)
    return graph


def to_dot(view: View, note: str = "") -> graphviz.Digraph:
    is_short = view.length() <= _SHORT and all(
        group.kind in ("root", "run") for group in view.groups.values()
    )
    graph = new_graph(view.outline.direction or ("right" if is_short else "down"))
    if view.outline.options.backward:
        # Room for a head at both ends of an arrow; and an update's arrow may end at a frame.
        graph.attr(ranksep="0.36", compound="true")
    if page := view.outline.options.page_size:
        graph.attr(size=f"{page[0] / _POINTS_PER_INCH:.3f},{page[1] / _POINTS_PER_INCH:.3f}")
    shading = Shading(view) if view.outline.options.color else None
    _add_items(graph, view, view.top, shading)
    flows = _gradient_flows(view) if view.outline.options.backward else set()
    for arrow, values in view.arrows.items():
        attributes = dict(style.ARROWS[arrow.kind])
        if arrow.head.group is None:
            attributes.update(operand_number(arrow.head.nodes[0], values))
        if arrow.kind == "value" and any((arrow.head, value) in flows for value in values):
            attributes.update(style.BACKWARD_ARROW)
        if arrow in view.ends_at:
            attributes["ltail"] = f"cluster_{view.ends_at[arrow].id}"
        # Graphviz untangles only the arrows that run its way, so an update's is laid out in reverse.
        tail, head = (arrow.head, arrow.tail) if arrow.kind == "update" else (arrow.tail, arrow.head)
        graph.edge(tail.id, head.id, id=arrow.id, **attributes)
    if not view.boxes:
        note = "An empty graph: nothing is recorded."
    elif view.outline.program.incomplete:
        note = f"The oldest nodes were forgotten. {note}"
    if shading is not None:
        below = f'<tr><td align="left">{escape(note, 200)}</td></tr>' if note else ""
        graph.attr(label=_table(shading.legend() + below, 'cellpadding="2"'))
    elif note:
        graph.attr(label=f"<{escape(note, 200)}>")
    return graph


def _add_items(graph: graphviz.Digraph, view: View, panel: Panel, shading: Shading | None) -> None:
    # Where no arrows decide, Graphviz fills a frame's column from the bottom up.
    for item in panel.items[:: -1 if view.outline.constructs and panel is not view.top else 1]:
        if isinstance(item, Box):
            label = labels.label(view.outline, item)
            if shading is not None:
                shading.shade(item, label)
            add_box(graph, item.id, label)
            continue
        if item.group.kind == "run":
            _add_items(graph, view, item, shading)
            continue
        name, title = labels.panel_title(view.folds, item.group)
        inner = graphviz.Digraph(f"cluster_{item.id}")
        inner.attr(id=item.id, label=_table(f"<tr><td>{_headline(name, '  ', title)}</td></tr>", style.TITLE))
        inner.attr(**{"penwidth": "1", **(style.ROLLED_PANEL if item.group.kind == "roll" else style.PANEL)})
        _add_items(inner, view, item, shading)
        graph.subgraph(inner)


def add_box(graph: graphviz.Digraph, id: str, label: Label) -> None:
    rows = [_headline(label.name, label.joint, label.title)]
    for tone, row in label.rows:
        if row:
            words = escape(row, 72 if tone == "outdated" else 56)
            rows.append(f'<font point-size="11" color="{style.TONES[tone]}">{words}</font>')
    cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
    look = dict(style.LOOKS[label.look])
    look["fillcolor"] = label.fill or look["fillcolor"]
    if not label.computed:
        look["style"] += ",dashed"
    graph.node(id, _table(cells, 'cellpadding="1"'), id=id, **look)


def _table(rows: str, attributes: str) -> str:
    return f'<<table border="0" cellspacing="0" {attributes}>{rows}</table>>'


def _headline(name: str, joint: str, title: str) -> str:
    if not name:
        return escape(title, 64) or " "
    return f"<b>{escape(name)}</b>{joint + escape(title, 64) if title else ''}"


def escape(words: str, width: int = 44) -> str:
    """Graphviz reads `\\N` as the node's name, even in HTML labels."""
    return html.escape(text.clip(words, width)).replace("\\", "\\\\")


def operand_number(node: Node, values: list[Value]) -> dict[str, str]:
    """Where names cannot tell `a - b` from `b - a`, the arrows are numbered."""
    unnamed = [value for value in node.inputs if value.name is None and value.dtype is not None]
    if is_a(node, Family.COMMUTATIVE) or not 1 < len(set(unnamed)) <= 3:
        return {}
    numbers = [str(number) for number, value in enumerate(unnamed, 1) if value in values]
    return {"headlabel": ",".join(numbers), "labeldistance": "1.5", "labelangle": "-45"} if numbers else {}


def _gradient_flows(view: View) -> set[tuple[Box, Value]]:
    """The operands that a box passes a gradient back to: from each backward pass, or else the result."""
    program, ops = view.outline.program, view.outline.ops
    reached: set[Value] = set()
    if ops and not any(node.kind is Kind.BACKWARD for node in program.nodes):
        reached.update(program.targets or ops[-1].outputs)
    flows: set[tuple[Box, Value]] = set()
    for node in reversed(program.nodes):
        if node.kind is Kind.BACKWARD:
            operands = leaves(arguments(node)["outputs"], Value)
        elif node.ambient.grad and not reached.isdisjoint(node.outputs):
            operands = list(node.inputs)
        else:
            continue
        operands = [value for value in operands if value.requires_grad]
        reached.update(operands)
        if node in view.box_of:
            flows.update((view.box_of[node], value) for value in operands)
    return flows
