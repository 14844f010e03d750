"""Telling the recorder when cells begin and end, and which cell a frame belongs to."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence
from types import FrameType
from typing import Any

from nbkit.api import workspaces
from nbkit.notebook import compat
from nbkit.record import modes, naming
from nbkit.record.recording import Cell
from nbkit.source import files


class Cells:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.number: int | None = None
        # While code runs that has neither an id nor a place in the history: the variables before it.
        self._variables: dict[str, int] | None = None
        # False while a program drives the shell, with no cell that has either.
        self._has_user = False
        self._timed: dict[Any, tuple[int | None, list[str]]] = {}

    def connect(self) -> None:
        self.shell.events.register("pre_run_cell", self.before)
        self.shell.events.register("post_run_cell", self.after)
        files.notebook.cell_of = self.cell_of
        files.notebook.runner = compat.cell_runner(self.shell)
        files.notebook.history = self.shell.history_manager.input_hist_parsed
        files.notebook.variables = self.shell.user_ns
        # `%load_ext` is itself in a cell, whose next line may turn recording on.
        history = files.notebook.typed = self.shell.history_manager.input_hist_raw
        self.number = len(history) - 1 or None
        info = compat.running_cell(self.shell)
        self._has_user = self.number is not None
        modes.begin_cell(Cell(history[-1] if info is None else self._key(info), self.number))

    def disconnect(self) -> None:
        self.shell.events.unregister("pre_run_cell", self.before)
        self.shell.events.unregister("post_run_cell", self.after)
        modes.leave_notebook()
        vars(files.notebook).update(vars(files.Notebook()))

    def before(self, info: Any) -> None:
        if compat.inside_a_cell(self.shell):
            return
        # The history holds the earlier cells, and an empty entry for In[0].
        self.number = len(self.shell.history_manager.input_hist_raw) if info.store_history else None
        for deleted in compat.deleted_cells(self.shell):
            for recording in workspaces.all_recordings():
                recording.replace_cell(deleted)
        typed = info.store_history or compat.cell_id(self.shell, info) is not None
        self._variables = None if typed or not self._has_user else self._identities()
        self._has_user = self._has_user or typed
        modes.begin_cell(Cell(self._key(info), self.number))

    def after(self, result: Any) -> None:
        recording, incidents = workspaces.recording_of(), workspaces.current()._incidents
        error = getattr(result, "error_in_exec", None)
        if error is not None:
            with modes.paused():
                incidents.raised(error, recording)
        if compat.inside_a_cell(self.shell):
            return
        if modes.state.cell is not None:
            incidents.cell_ended(modes.state.cell.key)
        # A front end's variable view runs code like this, and what it reads must guard nothing.
        if error is None and self._variables is not None and self._variables == self._identities():
            recording.drop_if_it_only_read()
        modes.end_cell()
        # In mode off too: that is where `del model` and `%reset` are often run.
        for each in workspaces.all_recordings() if modes.state.cell is None else ():
            each.drop_discarded()

    def _key(self, info: Any) -> str:
        """What two runs of one cell have in common. Where a front end gives no id, only the text can tell."""
        return compat.cell_id(self.shell, info) or info.raw_cell

    def _identities(self) -> dict[str, int]:
        return {name: id(item) for name, item in naming.variables(self.shell.user_ns)}

    def cell_of(self, frame: FrameType) -> tuple[int | None, Sequence[str]] | None:
        filename = frame.f_code.co_filename
        if filename.startswith("<timed"):
            return self._timed_cell(frame)
        lines = linecache.getlines(filename)
        is_statement = files.function_name(frame.f_code) == "<module>"
        if is_statement and frame.f_back and frame.f_back.f_code is files.notebook.runner:
            return self.number, lines
        if not re.search(r"<ipython-input-|ipykernel_\d+|ipython-input-\d+", filename):
            return None
        number = compat.cell_number(self.shell, filename) or self._number_of("".join(lines))
        return number, lines

    def _number_of(self, source: str) -> int | None:
        history = self.shell.history_manager.input_hist_parsed
        return next((n for n in range(len(history) - 1, 0, -1) if history[n].strip() == source.strip()), None)

    def _timed_cell(self, frame: FrameType) -> tuple[int | None, list[str]]:
        if frame.f_code not in self._timed:
            text = compat.timed_source(frame) or ""
            todo = [frame.f_code]
            while todo:
                self._timed[code := todo.pop()] = (self.number, text.splitlines(keepends=True))
                todo += [const for const in code.co_consts if isinstance(const, type(code))]
        return self._timed[frame.f_code]
