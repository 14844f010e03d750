"""What a picture can be asked to show."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Options:
    # How many levels of modules and functions are open. None opens as many as fit.
    depth: int | None = None
    # Draw only the calls of this module, such as "model.blocks.0".
    module: str | None = None
    # "down" or "right". None lays a short expression out to the right, and the rest downward.
    direction: str | None = None
    # Give parameters and buffers boxes of their own.
    parameters: bool = False
    # Show the path of the gradient, and what each update writes.
    backward: bool = False

    def __post_init__(self) -> None:
        if self.depth is not None and (type(self.depth) is not int or self.depth < 0):
            raise ValueError(f"`depth` is a number of levels, 0 or more; got {self.depth!r}.")
        if self.direction not in (None, "down", "right"):
            raise ValueError(f'`direction` is "down" or "right"; got {self.direction!r}.')
        if not isinstance(self.module, str | None):
            kind = type(self.module).__name__
            raise TypeError(f'`module` is a path, such as "model.encoder"; got a {kind}.')

    @classmethod
    def of(cls, given: dict[str, Any]) -> Options:
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise TypeError(f"A picture has no option `{name}`. It has {', '.join(known)}.")
        return cls(**given)
