"""The magics. Each parses its arguments and calls the Python API."""

from __future__ import annotations

import re
import shlex
from typing import Any

from IPython.core import magic
from IPython.core.error import UsageError
from IPython.core.magic_arguments import argument, magic_arguments

import nbkit
from nbkit.api import workspaces
from nbkit.notebook import overview
from nbkit.record import modes

_CAVEATS = """\
Immediate mode: every torch op runs now, and is recorded for %graph, %replay and %why.
  - A replay repeats the tensor ops, not the Python around them; it refuses where a branch would differ.
  - Recording takes a few microseconds an op, and keeps small values alive.
  - `%mode off` gives plain torch. `--i-know` hides this notice."""
_GRAPH_MODE = "Graph mode: ops are recorded and nothing is computed. `%mode off` gives plain torch."
NAMES = argument("names", nargs="*", metavar="NAME", help="variables, or paths such as model.fc.weight")


@magic.magics_class
class Magics(magic.Magics):
    _warned = False

    @magic_arguments()
    @argument("--i-know", action="store_true", help="do not print the notice")
    @argument("--fresh", action="store_true", help="empty the recording first")
    @magic.line_magic
    def immediate_on(self, line: str) -> None:
        """Immediate mode: run each torch op at once, and record it."""
        args = parse(self.immediate_on, line)
        if args.fresh:
            nbkit.workspace().reset()
        nbkit.set_mode("immediate")
        if not (args.i_know or self._warned):
            print(_CAVEATS)
            self._warned = True

    @magic_arguments()
    @magic.line_magic
    def immediate_off(self, line: str) -> None:
        """Graph mode: record each torch op, and compute nothing. `%mode off` gives plain torch."""
        parse(self.immediate_off, line)
        nbkit.set_mode("graph")
        print(_GRAPH_MODE)

    @magic_arguments()
    @argument("mode", nargs="?", choices=modes.MODES)
    @argument("--toolbar", action="store_true", help="show buttons that switch the mode")
    @magic.line_cell_magic
    def mode(self, line: str, cell: str | None = None) -> Any:
        """Show or set the mode, keeping the recording. `%%mode M` runs one cell in M."""
        args = parse(self.mode, line)
        wanted = args.mode
        if cell is not None:
            if wanted is None:
                raise UsageError("%%mode needs a mode: off, immediate or graph")
            self._run_in(wanted, cell)
        elif wanted is not None:
            nbkit.set_mode(wanted)
        elif not args.toolbar:
            print(nbkit.get_mode())
        if args.toolbar:
            from nbkit.notebook.toolbar import toolbar

            return toolbar()
        return None

    def _run_in(self, mode: str, cell: str) -> None:
        shell: Any = self.shell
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

    @magic_arguments()
    @argument("name", nargs="?", metavar="NAME", help="switch to this workspace, making it if it is new")
    @argument("--reset", action="store_true", help="empty the workspace")
    @magic.line_magic
    def workspace(self, line: str) -> Any:
        """List the recorded values, switch to a named workspace, or empty one."""
        args = parse(self.workspace, line)
        if args.name is not None:
            workspaces.switch(nbkit.workspace(args.name))
        if args.reset:
            nbkit.workspace().reset()
        return None if args.reset else overview.of_workspace()

    @magic_arguments()
    @NAMES
    @argument("--update", action="store_true", help="run for real: draw afresh and keep the updates")
    @magic.line_magic
    def replay(self, line: str) -> Any:
        """Replay the recording, or what the names depend on, as a trial. Rebinds no variable.

        Add `input=EXPR` to feed an input, as in `%replay loss x=torch.randn(8, 4)`.
        """
        __tracebackhide__ = True
        head, feeds = split_feeds(line)
        args = parse(self.replay, head)
        graph = nbkit.get_graph(*args.names)
        fetch = args.names[0] if len(args.names) == 1 else args.names or None
        return graph.run(evaluate(self.shell, feeds), fetch, trial=not args.update)

    @magic_arguments()
    @argument("name", nargs="?", metavar="NAME", help="a variable, or a gradient such as w.grad")
    @argument("--full", action="store_true", help="show the whole call stack, library frames too")
    @magic.line_magic
    def why(self, line: str) -> Any:
        """Explain a value, or else the last failure, the first NaN or a likely mistake."""
        args = parse(self.why, line)
        report = nbkit.why(args.name)
        return report.full if args.full else report


def evaluate(shell: Any, feeds: dict[str, str]) -> dict[str, Any]:
    """The expressions are no part of the recording."""
    with modes.paused():
        return {name: shell.ev(expression) for name, expression in feeds.items()}


def parse(command: Any, line: str) -> Any:
    """IPython's own splitter leaves the quotes on a file name."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.escape = True, ""
    try:
        return command.parser.parse_args(list(lexer))
    except ValueError as error:
        raise UsageError(str(error)) from None


def split_feeds(line: str) -> tuple[str, dict[str, str]]:
    """Take `name=EXPR` pairs off a line. An expression may hold spaces, and keywords in its calls.

    >>> split_feeds("loss x=a + f(b, dim=1) y=c --update")
    ('loss --update', {'x': 'a + f(b, dim=1)', 'y': 'c'})
    """
    # Blank out strings and brackets, so that only the top level is searched.
    flat = re.sub(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')""", lambda m: "_" * len(m[0]), line)
    flat = flat.partition("#")[0]
    while (inner := re.sub(r"[(\[{][^()\[\]{}]*[)\]}]", lambda m: "_" * len(m[0]), flat)) != flat:
        flat = inner
    marks = list(re.finditer(r"(?<!\S)(?:([^\W\d][\w.]*)\s*=(?!=)|(?=--[a-z]))", flat))
    head = [line[: marks[0].start() if marks else len(flat)]]
    feeds: dict[str, str] = {}
    for mark, end in zip(marks, [*(mark.start() for mark in marks[1:]), len(flat)]):
        text = line[mark.end() : end].strip()
        if mark[1] is None:
            head.append(text)
            continue
        try:
            compile(text, "<feed>", "eval")
        except SyntaxError:
            raise UsageError(
                f"`{mark[1]}=` needs a Python expression; got {text!r}. Put names before feeds."
            ) from None
        if feeds.setdefault(mark[1], text) is not text:
            raise UsageError(f"`{mark[1]}` is fed twice.")
    return " ".join(part.strip() for part in head).strip(), feeds
