"""The magics that draw."""

from __future__ import annotations

from argparse import Namespace

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import nbkit
from nbkit.api import workspaces
from nbkit.graph.backward import with_backward
from nbkit.notebook.commands import NAMES, argument, command
from nbkit.record import modes

_OPTIONS = ("depth", "module", "direction", "parameters", "backward")


def _marked(graph: nbkit.Graph) -> nbkit.Graph:
    """The graph, which now shows where the last replay failed."""
    last = workspaces.current()._incidents.replay
    graph._drawing.failed = last.report.node if last and last.report else None
    return graph


def _with_backward(names: list[str], updates: bool = False) -> nbkit.Graph:
    graph = nbkit.get_graph(*names)
    if not names:
        return graph
    with modes.paused():
        return nbkit.Graph(with_backward(nbkit.get_graph()._program, graph._program, updates), graph._trace)


@command(
    NAMES,
    argument("-o", "--output", metavar="FILE", help="also write an .svg, .png, .pdf, .dot or .html file"),
    argument("--depth", type=int, metavar="N", help="open N levels of modules and functions"),
    argument("--module", metavar="PATH", help="draw only this module, such as model.blocks.0"),
    argument("--direction", choices=("down", "right"), help="the way that the arrows run"),
    argument("--parameters", action="store_true", help="give parameters and buffers their own boxes"),
    argument("--backward", action="store_true", help="show the gradient's path and what updates write"),
    argument("--startup", action="store_true", help="draw the graph that initialises the state"),
)
def graph(shell: InteractiveShell, args: Namespace) -> object:
    """Draw the recording, or what the names depend on."""
    from nbkit.draw.options import Options

    options = {name: getattr(args, name) for name in _OPTIONS}
    graph = _with_backward(args.names, updates=True) if args.backward else nbkit.get_graph(*args.names)
    drawn = _marked(graph.startup if args.startup else graph)
    try:
        drawn._drawing.options = Options(**options)
        if args.output is not None:
            drawn.draw(args.output, **options)
        elif args.depth is not None or args.module is not None:
            # A bad option should fail the cell, which an error while displaying does not.
            drawn.to_dot(**options)
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from None
    return drawn


@command(NAMES, feeds=True)
def explore(shell: InteractiveShell, args: Namespace) -> object:
    """Explore the recording, or what the names depend on: fold, search, inspect and step.

    Add `input=EXPR` to step through a trial on another input, as in `%explore loss x=other`.
    """
    graph = _with_backward(args.names)
    return _marked(graph).explore(args.feed)
