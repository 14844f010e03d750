"""The magics that draw."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from IPython.core import magic
from IPython.core.error import UsageError
from IPython.core.magic_arguments import argument, magic_arguments

import nbkit
from nbkit.api import workspaces
from nbkit.graph.node import Node
from nbkit.notebook.magics import NAMES, evaluate, parse, split_feeds
from nbkit.record import modes

_OPTIONS = ("depth", "module", "direction", "parameters", "backward")


class _Drawn(nbkit.Graph):
    """A graph that displays with these options, and shows where the last replay failed."""

    def __init__(self, graph: nbkit.Graph, **options: Any) -> None:
        from nbkit.draw import Failed

        super().__init__(graph._program, graph._trace)
        self._options = options
        with modes.paused():
            marks: dict[Node, str] = dict(graph._marks)
        last = workspaces.current()._incidents.replay
        report = last and last.report
        if report and report.node in graph.nodes:
            marks[report.node] = Failed("in the last replay")
        self._marks: Mapping[Node, str] = marks

    def _repr_mimebundle_(self, **ignored: Any) -> Any:
        from nbkit import draw

        with modes.paused():
            return draw.mimebundle(self._program, self._trace, self._marks, **self._options)


@magic.magics_class
class PictureMagics(magic.Magics):
    @magic_arguments()
    @NAMES
    @argument("-o", "--output", metavar="FILE", help="also write an .svg, .png, .pdf, .dot or .html file")
    @argument("--depth", type=int, metavar="N", help="open N levels of modules and functions")
    @argument("--module", metavar="PATH", help="draw only this module, such as model.blocks.0")
    @argument("--direction", choices=("down", "right"), help="the way that the arrows run")
    @argument("--parameters", action="store_true", help="give parameters and buffers their own boxes")
    @argument("--backward", action="store_true", help="show the gradient's path and what updates write")
    @argument("--startup", action="store_true", help="draw the graph that initialises the state")
    @magic.line_magic
    def graph(self, line: str) -> Any:
        """Draw the recording, or what the names depend on."""
        args = parse(self.graph, line)
        options = {name: getattr(args, name) for name in _OPTIONS}
        graph = nbkit.get_graph(*args.names)
        drawn = _Drawn(graph.startup if args.startup else graph, **options)
        try:
            if args.output is not None:
                drawn.draw(args.output, **options)
            elif args.depth is not None or args.module is not None:
                # A bad option should fail the cell, which an error while displaying does not.
                drawn.to_dot(**options)
        except (ValueError, OSError) as error:
            raise UsageError(str(error)) from None
        return drawn

    @magic_arguments()
    @NAMES
    @magic.line_magic
    def explore(self, line: str) -> Any:
        """Explore the recording, or what the names depend on: fold, search, inspect and step.

        Add `input=EXPR` to step through a trial on another input, as in `%explore loss x=other`.
        """
        head, feeds = split_feeds(line)
        graph = nbkit.get_graph(*parse(self.explore, head).names)
        return _Drawn(graph).explore(evaluate(self.shell, feeds))
