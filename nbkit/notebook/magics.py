"""The magics. Each parses its arguments and calls the Python API."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import nbkit
from nbkit.api import workspaces
from nbkit.graph.node import Kind, Node
from nbkit.notebook import overview
from nbkit.notebook.commands import NAMES, STEP, argument, command
from nbkit.record import modes

_CAVEATS = """\
Immediate mode: every torch op runs now, and is recorded for %graph, %replay and %why.
  - A replay repeats the tensor ops, not the Python around them; it refuses where a branch would differ.
  - Recording takes a few microseconds an op, and keeps small values alive.
  - `%mode off` gives plain torch. `--i-know` hides this notice."""
_GRAPH_MODE = "Graph mode: ops are recorded and nothing is computed. `%mode off` gives plain torch."


@command(
    argument("--i-know", action="store_true", help="do not print the notice"),
    argument("--fresh", action="store_true", help="empty the recording first"),
)
def immediate_on(shell: InteractiveShell, args: Namespace) -> None:
    """Immediate mode: run each torch op at once, and record it."""
    if args.fresh:
        nbkit.workspace().reset()
    nbkit.set_mode("immediate")
    # IPython keeps `meta` for what extensions have to remember.
    if not (args.i_know or shell.meta.get("nbkit_noticed")):
        print(_CAVEATS)
        shell.meta["nbkit_noticed"] = True


@command()
def immediate_off(shell: InteractiveShell, args: Namespace) -> None:
    """Graph mode: record each torch op, and compute nothing. `%mode off` gives plain torch."""
    nbkit.set_mode("graph")
    print(_GRAPH_MODE)


@command(
    argument("mode", nargs="?", choices=modes.MODES),
    argument("--toolbar", action="store_true", help="show buttons that switch the mode"),
    cell=True,
)
def mode(shell: InteractiveShell, args: Namespace) -> object:
    """Show or set the mode, keeping the recording. `%%mode M` runs one cell in M."""
    if args.cell is not None:
        if args.mode is None:
            raise UsageError("%%mode needs a mode: off, immediate or graph")
        _run_in(shell, args.mode, args.cell)
    elif args.mode is not None:
        nbkit.set_mode(args.mode)
    elif not args.toolbar:
        print(nbkit.get_mode())
    if args.toolbar:
        from nbkit.notebook.toolbar import toolbar

        return toolbar()
    return None


def _run_in(shell: Any, mode: str, cell: str) -> None:
    before = nbkit.get_mode()
    nbkit.set_mode(mode)
    # The comment stands for the magic's line, so that line numbers are the cell's.
    source = f"# %%mode {mode}\n{cell}"
    shown, shell.showtraceback = shell.showtraceback, lambda *args, **kwargs: None
    try:
        result = shell.run_cell(source)
    finally:
        shell.showtraceback = shown
        nbkit.set_mode(before)
    # Passed on, or the cell would count as a success.
    result.raise_error()


@command(
    argument("name", nargs="?", metavar="WORKSPACE", help="switch to this workspace, making it if it is new"),
    argument("--all", action="store_true", help="list inner values too, by address"),
    argument("--reset", action="store_true", help="empty the workspace"),
)
def workspace(shell: InteractiveShell, args: Namespace) -> object:
    """List the recorded values, switch to a named workspace, or empty one."""
    if args.name is not None:
        workspaces.switch(nbkit.workspace(args.name))
    if args.reset:
        nbkit.workspace().reset()
    return None if args.reset else overview.of_workspace(args.all)


@command(
    NAMES,
    STEP,
    argument("--update", action="store_true", help="run for real: draw afresh and keep the updates"),
    argument("--assume", action="store_true", help="go past the guards that fail, with a warning"),
    feeds=True,
)
def replay(shell: InteractiveShell, args: Namespace) -> object:
    """Replay the recording, or what the names depend on, as a trial. Rebinds no variable.

    Add `address=EXPR` to feed a tensor, or a function that edits the value:
    `%replay loss x=torch.randn(8, 4) model.fc=lambda out: out * mask`.
    """
    __tracebackhide__ = True
    graph = nbkit.get_graph(*args.names, step=args.step)
    fetch = args.names[0] if len(args.names) == 1 else args.names or None
    results = graph.run(args.feed, fetch, trial=not args.update, assume=args.assume)
    recorded = reversed(workspaces.recording_of().nodes)
    # A pruned graph has no update, even where it has a backward pass.
    if args.update and args.step is None and args.names and _trains(recorded):
        names = " ".join(args.names)
        print(
            f"Nothing was trained: the graph of `{names}` leaves the updates out. "
            f"`%replay {names} --step --update` runs one training step."
        )
    return results


def _trains(nodes: Iterable[Node]) -> bool:
    return any(node.kind is Kind.BACKWARD for node in nodes)


@command(
    argument("name", nargs="?", metavar="NAME", help="a variable, or an address such as model.fc.grad"),
    argument("--full", action="store_true", help="show the whole call stack, library frames too"),
)
def why(shell: InteractiveShell, args: Namespace) -> object:
    """Explain a value, or else the last failure, the first NaN or a likely mistake."""
    report = nbkit.why(args.name)
    return report.full if args.full else report


@command(argument("--full", action="store_true", help="list every layer, and every finding in full"))
def health(shell: InteractiveShell, args: Namespace) -> object:
    """Show the latest training: its curves, each layer's vital signs, and the likely mistakes."""
    report = nbkit.health()
    return report.full if args.full else report
