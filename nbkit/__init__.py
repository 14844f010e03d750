"""nbkit records torch code as a graph: draw it, replay it, and ask why it failed."""

from typing import Any

from nbkit.api.compare import compare
from nbkit.api.graph import Graph
from nbkit.api.recorded import fetch, get_graph, load, trace
from nbkit.api.why import health, why
from nbkit.api.workspaces import workspace
from nbkit.data import CachedReader
from nbkit.explain.report import NodeError, Report
from nbkit.graph.errors import Refusal
from nbkit.record.inputs import feed, placeholder
from nbkit.record.modes import get_mode, mode, set_mode

__all__ = [
    "CachedReader",
    "Graph",
    "NodeError",
    "Refusal",
    "Report",
    "compare",
    "feed",
    "fetch",
    "get_graph",
    "get_mode",
    "health",
    "load",
    "mode",
    "placeholder",
    "set_mode",
    "trace",
    "why",
    "workspace",
]


def load_ipython_extension(shell: Any) -> None:
    from nbkit.notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from nbkit.notebook import extension

    extension.unload(shell)
