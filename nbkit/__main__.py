"""`python -m nbkit fit GRAPH CACHE -o OUT`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from nbkit.graph.errors import Refusal
from nbkit.parallel.shell import Options, Training


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number, at least {least}; got {text!r}")
        return int(text)

    return number


def main() -> None:
    parser = argparse.ArgumentParser("python -m nbkit")
    summary = (
        "Train a saved step on a cache, alone or under torchrun. Started again, it goes on where it was."
    )
    fit = parser.add_subparsers(required=True, metavar="fit").add_parser(
        "fit", help=summary, description=summary
    )
    fit.add_argument("graph", type=Path, help="a file that Graph.save wrote")
    fit.add_argument("cache", type=Path, help="the folder of a CachedReader")
    fit.add_argument("-o", "--output", type=Path, required=True, help="where to save the trained graph")
    fit.add_argument("--epochs", type=_at_least(1), default=1, metavar="N")
    fit.add_argument(
        "--batch-size", type=_at_least(1), metavar="N", help="for each worker (default: as recorded)"
    )
    fit.add_argument("--shuffle", action="store_true", help="give each epoch a new order")
    fit.add_argument("--seed", type=_at_least(0), default=0, metavar="N", help="for the order and the draws")
    fit.add_argument(
        "--checkpoint-every", type=_at_least(1), default=100, metavar="STEPS", help="(default: 100)"
    )
    fit.add_argument("--assume", action="store_true", help="go past guards that fail")
    try:
        Training(Options(**vars(parser.parse_args()))).run()
    except (Refusal, OSError, ValueError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from the last checkpoint.")


if __name__ == "__main__":
    main()
