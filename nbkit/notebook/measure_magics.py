"""`%cost` and `%compare`."""

from __future__ import annotations

from argparse import Namespace

from IPython.core.interactiveshell import InteractiveShell

import nbkit
from nbkit.api.compare import compare_as
from nbkit.notebook.commands import NAMES, STEP, argument, command


@command(
    NAMES,
    argument("--by", choices=("line", "module", "op"), default="line", help="what a row is"),
    STEP,
    feeds=True,
)
def cost(shell: InteractiveShell, args: Namespace) -> object:
    """Time, FLOPs and memory of the recording, of what the names depend on, or of a graph in a variable.

    Add `input=EXPR` for the cost of another input, as in `%cost loss x=torch.randn(512, 64)`.
    In graph mode nothing is run or allocated.
    """
    __tracebackhide__ = True
    graph = _graph_or_name(shell, args.names[0]) if len(args.names) == 1 and args.step is None else None
    if not isinstance(graph, nbkit.Graph):
        graph = nbkit.get_graph(*args.names, step=args.step)
    return graph.cost(args.feed, args.by)


@command(
    argument(
        "a", metavar="A", help="the reference: a variable or an address, or a variable that holds a graph"
    ),
    argument("b", metavar="B", help="what should agree with it"),
    feeds=True,
)
def compare(shell: InteractiveShell, args: Namespace) -> object:
    """Show where B first departs from A, and why.

    Add `input=EXPR` to compare them on another input, as in `%compare want got x=other`.
    """
    __tracebackhide__ = True
    return compare_as(args.a, _graph_or_name(shell, args.a), args.b, _graph_or_name(shell, args.b), args.feed)


def _graph_or_name(shell: InteractiveShell, name: str) -> nbkit.Graph | str:
    held = shell.user_ns.get(name)
    return held if isinstance(held, nbkit.Graph) else name
