"""`%load_ext nbkit` and `%unload_ext nbkit`."""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell

from nbkit.notebook import magics, measure_magics, picture_magics
from nbkit.notebook.cells import Cells
from nbkit.notebook.commands import Command
from nbkit.notebook.completion import Completer

# Every `Command` in these files is a magic.
_FILES = [
    magics,
    measure_magics,
    picture_magics,
]
COMMANDS = [item for file in _FILES for item in vars(file).values() if isinstance(item, Command)]

_loaded: dict[int, tuple[Cells, Completer]] = {}


def load(shell: InteractiveShell) -> None:
    unload(shell)
    cells, completer = _loaded[id(shell)] = Cells(shell), Completer(COMMANDS)
    for command in COMMANDS:
        command.register(shell)
    completer.connect(shell)
    cells.connect()


def unload(shell: InteractiveShell) -> None:
    if id(shell) not in _loaded:
        return
    cells, completer = _loaded.pop(id(shell))
    cells.disconnect()
    completer.disconnect(shell)
    for table in shell.magics_manager.magics.values():
        for command in COMMANDS:
            table.pop(command.name, None)
