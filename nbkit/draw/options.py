"""What a picture can be asked to show."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields
from typing import Any

# In pixels, at 96 to the inch; paper is without its margins.
_PAGES = {"slide": (1280, 720), "a4": (680, 1010), "letter": (700, 940)}
_SMALLEST_PAGE = 100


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
    # Whether to draw views, casts and `+ 0`.
    plumbing: bool = True
    # What the picture must fit: (width, height) in pixels, "1280x720", or a name such as "slide".
    page: tuple[int, int] | str | None = None
    # "time" or "memory", to shade the boxes by.
    color: str | None = None

    def __post_init__(self) -> None:
        if self.depth is not None and (type(self.depth) is not int or self.depth < 0):
            raise ValueError(f"`depth` is a number of levels, 0 or more; got {self.depth!r}.")
        if self.direction not in (None, "down", "right"):
            raise ValueError(f'`direction` is "down" or "right"; got {self.direction!r}.')
        if self.color not in (None, "time", "memory"):
            raise ValueError(f'`color` is "time" or "memory"; got {self.color!r}.')
        if not isinstance(self.module, str | None):
            kind = type(self.module).__name__
            raise TypeError(f'`module` is a path, such as "model.encoder"; got a {kind}.')
        if self.page is not None and self.page_size is None:
            raise ValueError(
                f"`page` is {', '.join(_PAGES)}, or a width and a height of at least {_SMALLEST_PAGE} "
                f"pixels, such as 1280x720; got {self.page!r}."
            )

    @property
    def page_size(self) -> tuple[int, int] | None:
        """
        >>> Options(page="slide").page_size, Options(page="800x600").page_size
        ((1280, 720), (800, 600))
        """
        size: object = self.page
        if isinstance(size, str):
            given = re.fullmatch(r"(\d+)[x×](\d+)", size)
            size = (int(given[1]), int(given[2])) if given else _PAGES.get(size.lower())
        match size:
            case (int(width), int(height)) if min(width, height) >= _SMALLEST_PAGE:
                return width, height
        return None

    @classmethod
    def of(cls, given: dict[str, Any]) -> Options:
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise TypeError(f"A picture has no option `{name}`. It has {', '.join(known)}.")
        return cls(**given)
