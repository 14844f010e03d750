"""`cost`: measuring a graph by its trials or, if it has no values, from its shapes."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from nbkit.api.workspaces import own_work
from nbkit.explain.cost_table import GROUPINGS, CostTable
from nbkit.graph.node import Node
from nbkit.observe.costs import Cost
from nbkit.replay import costing, feeds
from nbkit.replay.binding import Binding, Feed
from nbkit.replay.rehearsal import has_values
from nbkit.replay.replayer import Replayer


def cost(replayer: Replayer, feed: Feed | None, by: str) -> CostTable:
    __tracebackhide__ = True
    if not isinstance(by, str) or by not in GROUPINGS:
        raise ValueError(f'`by` is "line", "module" or "op"; got {by!r}.')
    return CostTable(_measured(replayer, feed, timed=True), by)


def node_costs(replayer: Replayer, feed: Feed | None = None, timed: bool = True) -> Mapping[Node, Cost]:
    """The cost of each op, backward pass and update, for pictures."""
    return _measured(replayer, feed, timed).costs


def _measured(replayer: Replayer, feed: Feed | None, timed: bool) -> costing.Measurement:
    __tracebackhide__ = True
    feed = {} if feed is None else feed
    if not isinstance(feed, Mapping):
        raise TypeError(f'`feed` maps names to tensors, like {{"x": batch}}; got a {type(feed).__name__}.')
    # What is saved for the backward pass should not depend on where the question is asked.
    with own_work(), torch.inference_mode(False), torch.enable_grad():
        binding = Binding(replayer.program, feed, None)
        fed = {value: feeds.as_tensor(str(name), feed[name], value) for name, value in binding.fed}
        if has_values(binding.program, fed):
            return costing.measure(*replayer.bound(feed), timed)
        return costing.predict(binding.program, fed, binding.fetched)
