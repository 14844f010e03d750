"""A graph's pictures: this gathers what they show beside the program, and `nbkit.draw` does the rest."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import graphviz

from nbkit import draw
from nbkit.api import workspaces
from nbkit.api.measure import node_costs
from nbkit.draw.options import Options
from nbkit.draw.outline import Notes, Outline
from nbkit.explain.findings.checks import marks
from nbkit.explain.history import History
from nbkit.graph.node import Node
from nbkit.observe.costs import Cost
from nbkit.observe.trace import Trace
from nbkit.record import modes
from nbkit.record.outdated import outdated_nodes
from nbkit.record.recording import Recording
from nbkit.replay.replayer import Replayer


class Drawing:
    def __init__(self, replayer: Replayer, trace: Trace) -> None:
        self.replayer, self.program, self.trace = replayer, replayer.program, trace
        # What a magic adds: the options to display with, and where the last replay failed.
        self.options = Options()
        self.failed: Node | None = None
        # The program that addresses are given for: what is typed in a notebook goes to the whole recording.
        self.whole = self.program
        self.one_call = False
        self._costs: dict[bool, Mapping[Node, Cost]] = {}

    @cached_property
    def mistakes(self) -> Mapping[Node, str]:
        return marks(History(self.program, self.trace))

    def outline(self, options: Options) -> Outline:
        if options.color and (timed := options.color == "time") not in self._costs:
            self._costs[timed] = node_costs(self.replayer, timed=timed)
        costs = self._costs[options.color == "time"] if options.color else {}
        notes = Notes(self.mistakes, self.failed, costs=costs, whole=self.whole, one_call=self.one_call)
        if self.trace is (recording := workspaces.recording_of()).trace:
            notes = replace(notes, outdated=self._outdated(recording), written=recording.tracker.written)
        return Outline(self.program, self.trace, notes, options)

    def _outdated(self, recording: Recording) -> Mapping[Node, str]:
        workspaces.read_variables()
        found = outdated_nodes(recording, self.program.nodes)
        return {node: str(mark) if mark.is_cause else "" for node, mark in found.items()}

    def to_dot(self, **options: Any) -> graphviz.Digraph:
        with modes.paused():
            return draw.to_dot(self.outline(Options.of(options)))

    def to_file(self, path: str | os.PathLike[str], **options: Any) -> None:
        with modes.paused():
            draw.to_file(self.outline(Options.of(options)), path)

    def mimebundle(self) -> dict[str, str]:
        with modes.paused():
            return draw.mimebundle(self.program, lambda: draw.view_of(self.outline(self.options)))
