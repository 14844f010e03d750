"""Patches for seeding, saving and restoring the random stream of every kind of device."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.node import Kind
from nbkit.graph.ops import Op
from nbkit.record.patches.patching import Patches
from nbkit.record.recorder import Recorder
from nbkit.source.stack import CodeSite

_DEVICES = ("cuda", "mps", "xpu", "mtia")
_SETTERS = ("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all")


def install(patches: Patches) -> None:
    for owner, name in compat.seed_entries():
        patches.wrap(owner, name, partial(_seed, "manual_seed"))
    for owner in (torch, torch.random):
        patches.wrap(owner, "seed", partial(_seed, "seed"))
        patches.wrap(owner, "set_rng_state", partial(_seed, "set_rng_state"))
        patches.wrap(owner, "get_rng_state", partial(_get_state, "get_rng_state"))
    for device in _DEVICES:
        module = getattr(torch, device)
        for owner in filter(None, (module, getattr(module, "random", None))):
            for name in filter(vars(owner).__contains__, _SETTERS):
                patches.wrap(owner, name, partial(_seed, f"{device}.{name}"))
            patches.wrap(owner, "get_rng_state", partial(_get_state, f"{device}.get_rng_state"))


def _seed(name: str, recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any) -> Any:
    with compat.set_aside(recorder):
        result = original(*args, **kwargs) if recorder.runs else None
        func = torch.random.manual_seed if name == "manual_seed" else original
        recorder.effect(
            Kind.SETTING, name, getattr(func, "__wrapped__", func), args, kwargs, site
        ).random = True
    if recorder.runs:
        return result
    return {"manual_seed": torch.default_generator, "seed": torch.initial_seed()}.get(name)


def _get_state(
    name: str, recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any
) -> Any:
    with compat.set_aside(recorder):
        # A checkpoint saves the state for its own use.
        if site.tail.caller is not None and site.tail.caller.package == "torch.utils.checkpoint":
            return original(*args, **kwargs)
        size = len(original(*args, **kwargs))
        return recorder.compute(
            Op(name), original, args, kwargs, site, like=lambda *a, **k: torch.empty(size, dtype=torch.uint8)
        )
