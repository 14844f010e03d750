"""The explorer widget: it carries actions to a `Browsing`, and scenes back."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.display import display

from nbkit.api.drawing import Drawing
from nbkit.draw.page import asset
from nbkit.draw.pictures import mimebundle
from nbkit.draw.render import RenderError
from nbkit.graph.errors import Refusal
from nbkit.notebook.explorer.browsing import Browsing
from nbkit.notebook.explorer.scene import scene
from nbkit.record import modes

_ACTIONS = ("activate", "go_to", "measure", "search", "step_to", "step_by", "run_to_nan", "turn", "reset")
# What the still pictures may add to a notebook, leaving room for the widget's own saved state.
_STILL_BYTES = 85_000
# Where the widget has no kernel behind it, JupyterLab writes an error in its place, just above the still.
_STILL = """\
<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child .{name}):not(:has(.nbkit-viewer)) {{ display: none; }}</style>
<div class="{name}"><p>Run this cell to explore. {notice}</p>{picture}</div>"""


def _own(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


class Explorer(anywidget.AnyWidget):
    _esm = asset("viewer.js") + _own("explorer.js")
    _css = asset("viewer.css") + _own("explorer.css")

    # The SVG is apart from the rest of the scene, so that a step does not send it again.
    picture = traitlets.Unicode().tag(sync=True)
    scene = traitlets.Dict().tag(sync=True)
    still = traitlets.Unicode().tag(sync=True)

    def __init__(self, drawing: Drawing, feed: Mapping[str, Any]) -> None:
        self._browsing = Browsing(drawing, feed)
        super().__init__(still=f"nbkit-still-{uuid.uuid4().hex}")
        self._show()
        # Outside a kernel there is no loop, and no front to send anything.
        with contextlib.suppress(RuntimeError):
            loop = asyncio.get_running_loop()
            # A message can come on another thread while a cell trains. A trial then would undo that work.
            self.on_msg(
                lambda _, sent, __: loop.call_soon_threadsafe(self._act, sent["action"], sent["argument"])
            )

    def _act(self, action: str, argument: Any = None) -> None:
        if action not in _ACTIONS:
            raise ValueError(f"The explorer has no action {action!r}.")
        with modes.paused():
            self._browsing.status = ""
            try:
                getattr(self._browsing, action)(*([] if argument is None else [argument]))
            except Exception as error:
                # Raised from a widget's callback, it would go only to a log that nobody reads.
                kind = "" if isinstance(error, Refusal) else f"{type(error).__name__}: "
                self._browsing.problem = f"{kind}{error}"
            self._show()

    def _show(self) -> None:
        with self.hold_sync():
            try:
                self.picture = self._browsing.picture()
            except RenderError as error:
                self._browsing.problem = str(error)
            # The count makes each scene differ from the last, so that the front always hears back.
            self.scene = {**scene(self._browsing), "count": self.scene.get("count", 0) + 1}

    def _ipython_display_(self, **ignored: Any) -> None:
        """The widget, and then a still picture that the widget hides for as long as it is alive."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        display({"text/plain": repr(self), "application/vnd.jupyter.widget-view+json": view}, raw=True)
        browsing = self._browsing
        with modes.paused():
            still = mimebundle(browsing.outline.program, lambda: browsing.view)
        if "text/html" in still:
            fed = ", ".join(f"`{name}`" for name in browsing.feed)
            notice = (
                f"This is a trial with another {fed}. {browsing.notice}" if browsing.timeline and fed else ""
            )
            still["text/html"] = _STILL.format(
                name=self.still, notice=escape(notice.replace("`", "")), picture=still["text/html"]
            )
            still["text/plain"] = "\n".join(still["text/plain"].splitlines()[:20])
        for kind in ("image/png", "text/html"):
            if sum(map(len, still.values())) > _STILL_BYTES:
                still.pop(kind, None)
        if "text/html" not in still:
            still["text/html"] = _STILL.format(name=self.still, notice="", picture="")
        display(still, raw=True)

    def __repr__(self) -> str:
        return (
            f"<Explorer of {len(self._browsing.outline.program.shown):,} nodes; it needs a running notebook>"
        )
