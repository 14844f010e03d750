"""A report: plain text everywhere, and rich in a notebook."""

from __future__ import annotations

from dataclasses import dataclass

from nbkit.graph.node import Node


@dataclass(frozen=True)
class Report:
    text: str
    node: Node | None = None

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


class NodeError(Exception):
    """A node failed in a replay. Torch's own exception is `__cause__`."""

    __module__ = "nbkit"

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report
        self.node = report.node

    def _render_traceback_(self) -> list[str]:
        return str(self.report).splitlines()
