"""Capturing call stacks.

The stack of every op is walked, but only as far as the last module call, and only to form a key of
(code, offset) pairs. Source text and syntax are looked up the first time that a key is seen.
"""

from __future__ import annotations

from functools import cached_property
from types import FrameType
from typing import Any

from nbkit.graph.origin import ModuleInfo, Run, Scope, Site
from nbkit.record import syntax
from nbkit.record.sources import Source, Spot, is_ours, notebook

# Tensors are handled here too, but that is no part of the user's computation.
_HIDDEN = (
    "importlib.",
    "_frozen_importlib",
    "torch.utils.data.dataloader",
    "torch.utils.data.sampler",
    "torch.utils.data._utils.worker",
    "torch.serialization",
    "torch.nn.modules.lazy",
    "torch._tensor_str",
    "safetensors",
    "matplotlib",
    "nbkit.data",
    "IPython.core.formatters",
)
# Python wrappers that an op passes through on its way to the recorder.
_DISPATCH = (
    "torch.overrides",
    "torch._tensor",
    "torch.nn.functional",
    "torch.functional",
    "torch._jit_internal",
)


class Place(Site):
    """A site, with what the recorder needs to know about the code there."""

    def __init__(self, spots: tuple[Spot, ...], inside: int, run: Run, top: int) -> None:
        """The first `inside` spots were there before recording began; the first `top` are its top level."""
        self.count = 0
        self.every_spot, self.inside, self.top = spots, inside, top
        self.hidden = any(_hides(spot) for spot in spots[inside:])
        self.spots = [spot for spot in spots if not is_ours(spot.source.file)]
        self.own = [spot for spot in self.spots if not spot.source.library]
        start = self.spots.index(self.own[0]) if self.own else 0
        shown = self.spots[start:]
        while len(shown) > 1 and shown[-1].package in _DISPATCH:
            shown.pop()
        super().__init__(tuple(spot.frame for spot in shown), run)
        # The code that made the call.
        self.caller = shown[-1] if shown else None
        self.by_user = self.caller is not None and not self.caller.source.library
        self.target, self.target_is_top = self._target(shown)
        self.optional = self.within("torch.nn.modules.module", "state_dict")
        self.unseen_step = self.within("torch.optim", "step")
        self.checkpointed = self.within("torch.utils.checkpoint", "checkpoint")
        self.unusual = self.optional or self.unseen_step or self.checkpointed

    def within(self, package: str, function: str | None = None) -> bool:
        return any(
            spot.package.startswith(package) and function in (None, spot.code.co_name)
            for spot in self.every_spot[self.inside :]
        )

    def _target(self, shown: list[Spot]) -> tuple[Any, bool]:
        for spot in reversed(shown):
            if spot.source.library:
                break
            if (found := syntax.target(spot)) != syntax.RETURNED:
                top = spot.code.co_name == "<module>" or spot in self.every_spot[: self.top]
                return found, top
        return None, False

    @cached_property
    def looker(self) -> Spot | None:
        """The user's statement that only looks at what is read here, if that is all it does."""
        for spot in reversed(self.spots):
            if spot.source.library:
                if spot.package.startswith("torch.nn"):
                    return None
            elif (verdict := syntax.looks(spot)) is not None:
                return spot if verdict else None
        return None

    @cached_property
    def dims(self) -> tuple[int, ...] | None:
        return syntax.dims_used(self.caller) if self.caller else None

    @cached_property
    def clears_gradient(self) -> str | None:
        return syntax.clears_gradient(self.caller) if self.caller else None

    @cached_property
    def branches_on_training(self) -> bool:
        """For a read of `training`. Torch's own layers use it only in ways that `for_eval` knows."""
        if self.caller is None or self.caller.package.startswith("torch.nn.modules"):
            return False
        return not (self.looker or syntax.switches_dropout(self.caller))

    @cached_property
    def at_stake(self) -> frozenset[str]:
        return syntax.at_stake(self.own)


def _hides(spot: Spot) -> bool:
    package, function = spot.package, spot.code.co_qualname
    if package.startswith("torch.optim") and not package.endswith("swa_utils"):
        return function.endswith(("__init__", "add_param_group", "state_dict"))
    if package == "torch.utils.data.dataset":
        return not function.endswith("__getitem__")
    if package == "torch.nn.parameter":
        return function.startswith("Uninitialized")
    return package.startswith(_HIDDEN) or (spot.source.library and function.endswith("from_pretrained"))


class Stack:
    """Finds the place of each call in one run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # The walk ends at the frame `stop`, whose stack is `base`.
        self.stop: FrameType | None = None
        self.base: Place | None = None
        self.scope: Scope | None = None
        self._places: dict[tuple[Any, ...], Place] = {}
        self._by_position: dict[tuple[Any, ...], Place] = {}
        self._sources: dict[str, Source] = {}
        self._positions: dict[int, tuple[Any, list[Any]]] = {}
        self._spots: dict[tuple[Any, ...], Spot] = {}

    def place(self, frame: Any, module: ModuleInfo | None = None) -> Place:
        """The layers of a `Sequential` are called from one line, so `module` tells them apart."""
        first, stop, runner = frame, self.stop, notebook.runner
        key: list[Any] = [self.base, module]
        while frame is not stop and frame is not None and (code := frame.f_code) is not runner:
            key += (id(code), frame.f_lasti)
            frame = frame.f_back
        return self._places.get(tuple(key)) or self._first_visit(tuple(key), first, frame)

    def start_at(self, frame: FrameType) -> None:
        """Treat `frame` as the top level, and what is above it as fixed, for as long as it runs."""
        self.stop = self.base = None
        if frame.f_back is not None and frame.f_back.f_code is not notebook.runner:
            spots = self.place(frame.f_back).every_spot
            self.stop, self.base = frame.f_back, Place(spots, len(spots), self.run, len(spots) + 1)

    def _first_visit(self, key: tuple[Any, ...], frame: Any, end: FrameType | None) -> Place:
        spots = []
        while frame is not end:
            spots.append(self._spot(frame))
            frame = frame.f_back
        base = self.base if end is self.stop else None
        # Python moves a call to another offset once it has run a few times; its position stays.
        same = (base, key[1], *spots)
        if same not in self._by_position:
            above, inside, top = (base.every_spot, base.inside, base.top) if base else ((), 0, 0)
            self._by_position[same] = Place((*above, *reversed(spots)), inside, self.run, top)
        self._places[key] = self._by_position[same]
        return self._places[key]

    def _spot(self, frame: FrameType) -> Spot:
        code = frame.f_code
        if id(code) not in self._positions:
            # Holding the code object keeps its id from being reused.
            self._positions[id(code)] = (code, list(code.co_positions()))
        position = self._positions[id(code)][1][max(frame.f_lasti, 0) // 2]
        if (id(code), position) not in self._spots:
            # `<timed exec>` names a different text each time.
            source = None if code.co_filename.startswith("<timed") else self._sources.get(code.co_filename)
            source = self._sources[code.co_filename] = source or Source(frame)
            self._spots[id(code), position] = Spot(frame, source, position)
        return self._spots[id(code), position]
