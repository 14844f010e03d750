"""How much code is followed. Calls on objects of unknown type multiply, so a large code base would take minutes."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path

from nbkit.source.files import is_library

# A package with more source than this is followed as a library is, even if it is the user's own clone.
_LARGE_PACKAGE = 300_000
# For calls that left no node, and for the steps of the walk: so many, and so many more for each call that ran.
CALLS, CALLS_PER_CALL = 2_000, 20
STEPS, STEPS_PER_CALL = 100_000, 1_000


class TooMuchCode(Exception):
    """The analysis gives up, and every guard stays."""


@functools.lru_cache(maxsize=4096)
def counts_as_library(filename: str) -> bool:
    if is_library(filename):
        return True
    folders = Path(filename).parents if Path(filename).is_absolute() else ()
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), folders))
    return bool(packages) and _is_large(packages[-1])


@functools.lru_cache(maxsize=64)
def _is_large(package: Path) -> bool:
    sizes = (file.stat().st_size for file in package.rglob("*.py") if file.is_file())
    return any(total > _LARGE_PACKAGE for total in itertools.accumulate(sizes))
