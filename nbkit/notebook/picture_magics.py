"""The magics that draw."""

from __future__ import annotations

from typing import Any

from IPython.core import magic
from IPython.core.magic_arguments import magic_arguments

import nbkit
from nbkit.notebook.magics import NAMES, parse


@magic.magics_class
class PictureMagics(magic.Magics):
    @magic_arguments()
    @NAMES
    @magic.line_magic
    def graph(self, line: str) -> Any:
        """Draw the recording, or what the names depend on."""
        return nbkit.get_graph(*parse(self.graph, line).names)
