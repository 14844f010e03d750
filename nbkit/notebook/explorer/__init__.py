"""The explorer.

`widget` carries the user's actions to `browsing`, which holds what is open and selected and, during a trial,
a `timeline`. After each action `scene` tells `explorer.js` what to show, with the side panel from `details`.
"""

from nbkit.notebook.explorer.widget import Explorer

__all__ = ["Explorer"]
