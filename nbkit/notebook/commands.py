"""What all magics share: how one is declared, and how its line is read."""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic_arguments import MagicArgumentParser

from nbkit.api import workspaces
from nbkit.explain.report import Report
from nbkit.graph.errors import NOTHING_RECORDED
from nbkit.record import modes

Action = Callable[[InteractiveShell, argparse.Namespace], object]


class Argument(NamedTuple):
    flags: tuple[str, ...]
    options: dict[str, Any]


def argument(*flags: str, **options: Any) -> Argument:
    """As for argparse. Tab offers its `choices`, or addresses if it has no flag."""
    return Argument(flags, options)


NAMES = argument("names", nargs="*", metavar="NAME", help="variables, or addresses such as model.layer4")
STEP = argument(
    "--step", nargs="?", type=int, const=-1, metavar="N", help="one training step: the last, or the Nth"
)


class Command:
    """A magic. Its action gets the parsed line, with `.feed` and `.cell` if it takes those."""

    def __init__(self, action: Action, arguments: Sequence[Argument], feeds: bool, cell: bool) -> None:
        self.action, self.arguments, self.feeds, self.cell = action, arguments, feeds, cell
        self.name = action.__name__
        description = re.sub(r"\n +", "\n", action.__doc__ or "")
        self.parser = MagicArgumentParser(self.name, description=description)
        for flags, options in (*arguments, argument("-h", "--help", action="store_true", help="show this")):
            self.parser.add_argument(*flags, **options)

    def register(self, shell: InteractiveShell) -> None:
        def magic(line: str, cell: str | None = None) -> object:
            __tracebackhide__ = True
            return self.run(shell, line, cell)

        magic.__doc__ = self.parser.format_help()
        shell.register_magic_function(magic, "line_cell" if self.cell else "line", self.name)

    def run(self, shell: InteractiveShell, line: str, cell: str | None) -> object:
        __tracebackhide__ = True
        head, expressions = split_feeds(line) if self.feeds else (line, {})
        words = split_words(head)
        if "--help" in words or "-h" in words:
            print(self.parser.format_help().removeprefix("::\n\n"), end="")
            return None
        args = self.parser.parse_args(self._with_numbers(words))
        if NAMES in self.arguments and not args.names and not workspaces.recording_of().nodes:
            return Report(NOTHING_RECORDED)
        args.cell, args.feed = cell, evaluate(shell, expressions)
        return self.action(shell, args)

    def _with_numbers(self, words: list[str]) -> list[str]:
        """In `--step loss`, argparse would take the name for the number that can be left out."""
        defaults = {
            flag: options["const"]
            for flags, options in self.arguments
            for flag in flags
            if options.get("nargs") == "?" and options.get("type") is int and "const" in options
        }
        return [
            f"{word}={defaults[word]}" if word in defaults and not re.fullmatch(r"-?\d+", after) else word
            for word, after in zip(words, [*words[1:], ""])
        ]


def command(*arguments: Argument, feeds: bool = False, cell: bool = False) -> Callable[[Action], Command]:
    """Make a function a magic of the same name. With `feeds` it takes `address=EXPR`; with `cell`, a cell."""
    return lambda action: Command(action, arguments, feeds, cell)


def evaluate(shell: InteractiveShell, expressions: dict[str, str]) -> dict[str, Any]:
    """The expressions are no part of the recording."""
    feed = {}
    with modes.paused():
        for name, expression in expressions.items():
            try:
                feed[name] = shell.ev(expression)
            except Exception as error:
                said = str(error).strip().partition("\n")[0]
                raise UsageError(f"`{name}={expression}` raised {type(error).__name__}: {said}") from None
    return feed


# The `#` of `loss#3` starts no comment.
_COMMENT = re.compile(r"(?<![\w\]])#|#(?!-?\d)")


def split_words(line: str) -> list[str]:
    """IPython's own splitter leaves the quotes on a file name.

    >>> split_words("loss#3 -o 'my graph.svg'  # the third")
    ['loss#3', '-o', 'my graph.svg']
    """
    lexer = shlex.shlex(line[: len(_top_level(line))], posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        return list(lexer)
    except ValueError as error:
        raise UsageError(str(error)) from None


def split_feeds(line: str) -> tuple[str, dict[str, str]]:
    """Take `address=EXPR` pairs off a line. An expression may hold spaces, and keywords in its calls.

    >>> split_feeds("loss x=a + f(b, dim=1) net.h[1]#2=lambda v, k=2: v * k --update")
    ('loss --update', {'x': 'a + f(b, dim=1)', 'net.h[1]#2': 'lambda v, k=2: v * k'})
    """
    flat = _top_level(line)
    marks = list(re.finditer(r"(?<!\S)(?:(%?\w(?:[\w.]|#-?)*)\s*=(?!=)|(?=--[a-z]|-[a-z]\s+[\w'\"]))", flat))
    head = [line[: marks[0].start() if marks else len(flat)]]
    feeds: dict[str, str] = {}
    for mark, end in zip(marks, [*(mark.start() for mark in marks[1:]), len(flat)]):
        text = line[mark.end() : end].strip().removesuffix(";")
        if mark[1] is None:
            head.append(text)
            continue
        name = line[mark.start(1) : mark.end(1)]
        try:
            compile(text, "<feed>", "eval")
        except SyntaxError:
            raise UsageError(
                f"`{name}=` needs a Python expression; got {text!r}. Put names before feeds."
            ) from None
        if name in feeds:
            raise UsageError(f"`{name}` is fed twice.")
        feeds[name] = text
    return " ".join(part.strip() for part in head).strip(), feeds


def _top_level(line: str) -> str:
    """The line up to its comment, with strings, brackets and the parameters of lambdas blanked out."""

    def blank(found: re.Match[str]) -> str:
        return "_" * len(found[0])

    flat = re.sub(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", blank, line)
    flat = _COMMENT.split(flat)[0]
    while (inner := re.sub(r"[(\[{][^()\[\]{}]*[)\]}]", blank, flat)) != flat:
        flat = inner
    return re.sub(r"(?<=\blambda )[^:]*(?=:)", blank, flat)
