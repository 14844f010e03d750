"""Three buttons that show and switch the mode."""

from __future__ import annotations

from typing import Any

import ipywidgets

from nbkit.record import modes

_TOOLTIPS = ("Plain torch", "Each op runs now, and is recorded", "Ops are recorded, nothing is computed")


class Toolbar(ipywidgets.ToggleButtons):
    def __init__(self) -> None:
        super().__init__(options=modes.MODES, value=modes.get_mode(), tooltips=_TOOLTIPS, description="Mode")
        self.style.button_width, self.style.description_width = "7.5em", "initial"
        self.observe(self._clicked, "value")
        modes.listeners.append(self._follow)

    def _clicked(self, change: Any) -> None:
        if change["new"] != modes.get_mode():
            modes.set_mode(change["new"])

    def _follow(self, mode: str) -> None:
        self.value = mode

    def close(self) -> None:
        if self._follow in modes.listeners:
            modes.listeners.remove(self._follow)
        super().close()

    def __repr__(self) -> str:
        """What a terminal shows."""
        return modes.get_mode()


_toolbar: Toolbar | None = None


def toolbar() -> Toolbar:
    """The one toolbar. It can be displayed any number of times, and all its views agree."""
    global _toolbar
    if _toolbar is None or _toolbar.comm is None:
        _toolbar = Toolbar()
    return _toolbar
