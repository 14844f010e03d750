"""The magics that draw."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import nbkit
from nbkit.api import workspaces
from nbkit.graph.backward import with_backward
from nbkit.graph.program import Program
from nbkit.notebook.commands import NAMES, STEP, argument, command
from nbkit.record import modes

_OPTIONS = ("depth", "module", "direction", "parameters", "backward", "plumbing", "page", "color")


@command(
    NAMES,
    STEP,
    argument("-o", "--output", metavar="FILE", help="also write an .svg, .png, .pdf, .dot or .html file"),
    argument("--depth", type=int, metavar="N", help="open N levels of modules and functions"),
    argument("--module", metavar="PATH", help="draw every call of this module, such as model.blocks.0"),
    argument("--direction", choices=("down", "right"), help="the way that the arrows run"),
    argument("--parameters", action="store_true", help="give parameters and buffers their own boxes"),
    argument("--backward", action="store_true", help="show the gradient's path and what updates write"),
    argument("--color", choices=("time", "memory"), help="shade each box by what it costs"),
    argument("--no-plumbing", dest="plumbing", action="store_false", help="leave out views, casts and + 0"),
    argument("--page", metavar="SIZE", help="fit a page: slide, a4, letter, or pixels such as 1280x720"),
    argument("--startup", action="store_true", help="draw the graph that initialises the state"),
)
def graph(shell: InteractiveShell, args: Namespace) -> object:
    """Draw the recording, a module, or what the names depend on."""
    options = {name: getattr(args, name) for name in _OPTIONS}
    try:
        drawn = _chosen(args, options, backward=args.backward, updates=True, startup=args.startup)
        drawing = drawn._drawing
        if args.output is not None:
            drawing.to_file(args.output, **vars(drawing.options))
        elif drawing.options.module or drawing.options.color:
            # A bad option should fail the cell, which an error while displaying does not.
            with modes.paused():
                drawing.outline(drawing.options)
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from None
    return drawn


@command(NAMES, STEP, feeds=True)
def explore(shell: InteractiveShell, args: Namespace) -> object:
    """Explore the recording, or what the names depend on: fold, search, inspect, and step forward and back.

    Add `input=EXPR` to step through a trial on another input, as in `%explore loss x=other`.
    """
    return _chosen(args, {}, backward=True).explore(args.feed)


def _chosen(
    args: Namespace, options: dict[str, Any], backward: bool, updates: bool = False, startup: bool = False
) -> nbkit.Graph:
    """The graph that a line asks for, set to display with these options."""
    from nbkit.draw.options import Options

    names, module = args.names, None
    with modes.paused():
        workspaces.read_variables()
        variables = workspaces.recording_of().tracker.names
        if not (backward or options.get("module")) and all(name in variables for name in names):
            # After a long loop the whole graph takes seconds, and a plain picture does without it.
            whole = chosen = nbkit.get_graph(*names, step=args.step)
        else:
            whole = nbkit.get_graph()
            module = _module_named(whole._program, names)
            if module is not None and module not in whole._program.addresses.index.calls:
                # A ModuleList is never called, so it has no result to prune to.
                names = []
            chosen = nbkit.get_graph(*names, step=args.step) if names or args.step is not None else whole
            if backward and names:
                chosen = nbkit.Graph(with_backward(whole._program, chosen._program, updates), whole._trace)
    if startup:
        chosen, module = chosen.startup, None
    last = workspaces.current()._incidents.replay
    drawing = chosen._drawing
    drawing.options = Options(**{**options, "module": options.get("module") or module})
    drawing.failed = last.report.node if last and last.report else None
    drawing.whole = whole._program
    drawing.one_call = bool(module and names) and not options.get("module")
    return chosen


def _module_named(program: Program, names: list[str]) -> str | None:
    """The path of the module that is asked for, if one is."""
    if len(names) != 1 or names[0] in program.names:
        return None
    paths = program.addresses.index.calls
    if names[0] not in paths and any(path.startswith(f"{names[0]}.") for path in paths):
        return names[0]
    try:
        located = program.locate(names[0])
    except nbkit.Refusal:
        return None
    return located.call.scope.module.path if located.call and not located.gradient else None
