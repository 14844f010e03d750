"""The last things that went wrong, kept for `why()`."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nbkit.graph.node import Node
from nbkit.graph.program import Program

if TYPE_CHECKING:
    from nbkit.explain.report import Report

# Orders failures and NaNs, across recordings and replays.
now = itertools.count().__next__


@dataclass
class Incident:
    """A failure with its report, or a replay that made NaNs with the nodes where they were born."""

    program: Program
    report: Report | None = None
    births: list[Node] = field(default_factory=list)
    time: int = field(default_factory=now)


@dataclass
class Replays:
    """A graph can belong to no workspace, so what happens in replays is kept here."""

    # Cleared by the next replay that goes well.
    last: Incident | None = None


replays = Replays()
