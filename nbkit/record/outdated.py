"""Where the recording is no longer what the notebook says or holds."""

from __future__ import annotations

import warnings

from nbkit.record.recording import Recording


def warn_if_hidden(recording: Recording, name: object) -> None:
    """A notebook's variable wins over a function's, which surprises when the function ran later."""
    if not isinstance(name, str) or not (
        older := recording.tracker.names.get(name := name.removesuffix(".grad"))
    ):
        return
    for node in reversed(recording.nodes) if older.live is None else ():
        if node.result is older or node.site is older.site:
            return
        if node.name == name:
            site = node.scope.outermost.site if node.scope else node.site
            owners = [site.frames[variable.depth] for variable in site.variables if variable.name == name]
            if owners and not any(frame.library or frame.function == "<module>" for frame in owners):
                warnings.warn(
                    f"`{name}` is the variable from {older.site.frames[0]}. "
                    f"The newer one, from {owners[-1]}, is `{owners[-1].function}.{name}`.",
                    stacklevel=3,
                )
                return
