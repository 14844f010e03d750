"""Where objects were made that make no node, for a report to point at."""

from __future__ import annotations

import weakref

from nbkit.graph.origin import Site

# Each optimizer and each of torch's own layers that was constructed while recording.
made_at: weakref.WeakKeyDictionary[object, Site] = weakref.WeakKeyDictionary()
