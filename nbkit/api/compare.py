"""`compare`: from two graphs, names or tensors to the report on where they part."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from nbkit.api.graph import Graph
from nbkit.api.recorded import get_graph
from nbkit.api.targets import Target
from nbkit.api.workspaces import own_work
from nbkit.explain.report import Report
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Node
from nbkit.replay.binding import Binding, Feed


def compare(a: Graph | Target, b: Graph | Target, feed: Feed | None = None) -> Report:
    """Find where `b` first departs from `a`. Each is a graph, or a name or a tensor of the recording.

    >>> import nbkit
    >>> x = torch.tensor([1.0, 2.0])
    >>> report = compare(nbkit.trace(lambda x: (x * 2).exp(), x), nbkit.trace(lambda x: (x * 3).exp(), x))
    >>> str(report).splitlines()[0], report.node.op
    ('`b` departs from `a` at `mul`: another argument', 'mul')
    """
    __tracebackhide__ = True
    return compare_as(a if isinstance(a, str) else "a", a, b if isinstance(b, str) else "b", b, feed)


def compare_as(a_label: str, a: Graph | Target, b_label: str, b: Graph | Target, feed: Feed | None) -> Report:
    __tracebackhide__ = True
    from nbkit.explain.comparison import report
    from nbkit.explain.comparison.trials import Side
    from nbkit.explain.history import History

    feed = {} if feed is None else feed
    if not isinstance(feed, Mapping):
        raise TypeError(f'`feed` maps names to tensors, like {{"x": batch}}; got a {type(feed).__name__}.')
    graphs = _graph(a), _graph(b)
    with own_work(), torch.inference_mode(False), torch.enable_grad():
        sides = [
            Side(label, History(graph._program, graph._trace), graph._program, its_feed)
            for label, graph, its_feed in zip((a_label, b_label), graphs, _shared_out(feed, graphs))
        ]
        return report.compare(*sides)


def _graph(item: Graph | Target) -> Graph:
    if isinstance(item, Graph):
        return item
    if isinstance(item, (str, Node, torch.Tensor)):
        return get_graph(item)
    advice = " Record a call of it first, with `nbkit.trace(model, x)`." if callable(item) else ""
    raise TypeError(f"`compare` takes graphs, names or tensors; got a {type(item).__name__}.{advice}")


def _shared_out(feed: Feed, graphs: tuple[Graph, Graph]) -> list[dict[Any, Any]]:
    """Each graph gets the names that it has. A name that neither has is a mistake."""
    feeds: list[dict[Any, Any]] = [{}, {}]
    for name, item in feed.items():
        refusals = []
        for graph, its_feed in zip(graphs, feeds):
            try:
                Binding(graph._program, {name: item}, None)
                its_feed[name] = item
            except Refusal as refusal:
                refusals.append(refusal)
        if len(refusals) == len(graphs):
            raise refusals[0]
    return feeds
