"""Making the user's names and source lines safe to put in code."""

from __future__ import annotations

import keyword
import unicodedata
from collections import Counter
from collections.abc import Iterable


class Names:
    """Hands out identifiers that are all different.

    >>> names = Names(["torch"])
    >>> [names.new(wish) for wish in ("model.0.weight", "torch", "h", "h", "1); boom(")]
    ['model_0_weight', 'torch_1', 'h', 'h_1', 'v1___boom']
    """

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*reserved, *keyword.kwlist}
        self._counts: Counter[str] = Counter()

    def new(self, wish: str) -> str:
        # Python compares identifiers in this normal form, and mangles those that start with two underscores.
        letters = (c if f"a{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", wish))
        base = "".join(letters).strip("_")
        name = base = base if base.isidentifier() else f"v{base}"
        while name in self._taken:
            self._counts[base] += 1
            name = f"{base}_{self._counts[base]}"
        self._taken.add(name)
        return name


def one_line(text: str) -> str:
    r"""Text that cannot end a comment.

    >>> one_line("a\rb")
    'a b'
    """
    return "".join(c if c.isprintable() else " " for c in text).strip()
