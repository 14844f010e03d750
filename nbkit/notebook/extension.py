"""`%load_ext nbkit` and `%unload_ext nbkit`."""

from __future__ import annotations

from typing import Any

from nbkit.notebook.cells import Cells
from nbkit.notebook.magics import Magics
from nbkit.notebook.picture_magics import PictureMagics

_loaded: dict[int, tuple[Cells, list[Any]]] = {}


def load(shell: Any) -> None:
    unload(shell)
    cells, magics = _loaded[id(shell)] = Cells(shell), [Magics(shell), PictureMagics(shell)]
    shell.register_magics(*magics)
    cells.connect()


def unload(shell: Any) -> None:
    if id(shell) not in _loaded:
        return
    cells, magics = _loaded.pop(id(shell))
    cells.disconnect()
    for group in magics:
        for kind, names in group.magics.items():
            for name in names:
                shell.magics_manager.magics[kind].pop(name, None)
        shell.magics_manager.registry.pop(type(group).__name__, None)
