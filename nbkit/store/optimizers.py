"""Optimizers and schedulers: the name of a class on the allow-list, and its state as data."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from nbkit import compat
from nbkit.graph import primitives
from nbkit.graph.errors import Refusal
from nbkit.graph.live import Live
from nbkit.graph.wrappers import unwrapped
from nbkit.replay.restart import restart_optimizer, restart_scheduler
from nbkit.store import allowed, portable
from nbkit.store.tables import Damaged, Entry, Table, brief, typed

Convert = Callable[[Any], Any]
_WITH_FUNCTIONS = {"LambdaLR": lr_scheduler.LambdaLR, "MultiplicativeLR": lr_scheduler.MultiplicativeLR}
_STEPS_AHEAD = 100_000
_CHECKED = 8


class OptimizerWriter:
    def __init__(self, tensors: Table, encode: Convert, lives: Iterable[Live]) -> None:
        self._tensors, self._encode = tensors, encode
        self._restarts = {key: restart for live in lives for key, restart in live.restarts.items()}
        self.optimizers = Table(self._optimizer)
        self.schedulers = Table(self._scheduler)

    def _optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        portable.check_object(optimizer)
        groups = [
            {"parameters": [self._tensors(p) for p in group["params"]], "options": self._encode(options)}
            for group, options in zip(optimizer.param_groups, _options(optimizer))
        ]
        trained = [p for group in optimizer.param_groups for p in group["params"] if p in optimizer.state]
        state = [{"parameter": self._tensors(p), "state": self._encode(optimizer.state[p])} for p in trained]
        defaults = self._encode(optimizer.defaults)
        return {"class": type(optimizer).__name__, "defaults": defaults, "groups": groups, "state": state}

    def _scheduler(self, scheduler: LRScheduler) -> dict[str, Any]:
        if type(scheduler) not in _WITH_FUNCTIONS.values():
            portable.check_object(scheduler)
        entry = {
            "class": type(scheduler).__name__,
            "optimizer": self.optimizers(unwrapped(scheduler.optimizer)),
            "members": [self.schedulers(member) for member in _members(scheduler)],
            "state": self._encode(scheduler.state_dict()),
            "factors": self._factors(scheduler),
        }
        if restart := self._restarts.get(id(scheduler)):
            state, options = _after(restart, scheduler)
            entry |= {"first_state": self._encode(state), "first_options": self._encode(options)}
        return brief(entry)

    def _factors(self, scheduler: LRScheduler) -> list[dict[str, Any]]:
        """A file holds no code, so a function of the step's number is saved as a table of its results."""
        functions = getattr(scheduler, "lr_lambdas", ())
        tables = {id(function): function for function in functions}
        for key, function in tables.items():
            factors = _tabulated(function, scheduler.last_epoch + _STEPS_AHEAD)
            # Many schedules end in a constant.
            end = next((i for i in range(len(factors) - 1, 0, -1) if factors[i - 1] != factors[-1]), 0)
            table = torch.tensor(factors[: end + 1], dtype=torch.float64, device="cpu")
            tables[key] = {"table": self._tensors(table), "steps": len(factors)}
        return [tables[id(function)] for function in functions]


def _tabulated(function: Callable[[int], float], steps: int) -> list[float]:
    function, factors = copy.deepcopy(function), []
    # A schedule may be defined only as far as its training goes.
    with contextlib.suppress(LookupError, ArithmeticError, ValueError, TypeError, AssertionError, Refusal):
        for number in range(steps):
            factors.append(float(function(number)))
    if not factors or any(function(number) != factor for number, factor in enumerate(factors[:_CHECKED])):
        raise portable.NotPortable("the scheduler's function does not depend on the step's number alone")
    return factors


def _looking_up(table: torch.Tensor, steps: int) -> Callable[[int], float]:
    def factor(number: int) -> float:
        if number >= steps:
            raise Refusal(
                f"The file has this schedule for {steps:,} steps. Save the graph again from its notebook."
            )
        return table[min(number, len(table) - 1)].item()

    return factor


def _options(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{key: item for key, item in group.items() if key != "params"} for group in optimizer.param_groups]


def _members(scheduler: LRScheduler) -> Sequence[LRScheduler]:
    return getattr(scheduler, compat.INNER_SCHEDULERS, ())


def _after(restart: Callable[[], None], scheduler: LRScheduler) -> Any:
    """Where `graph.startup.run()` would put a scheduler. Only the restart knows, so try it and go back."""
    state, options = scheduler.state_dict(), _options(scheduler.optimizer)
    try:
        restart()
        return copy.deepcopy((scheduler.state_dict(), _options(scheduler.optimizer)))
    finally:
        scheduler.load_state_dict(state)
        primitives.set_options(scheduler.optimizer, options)


class OptimizerReader:
    def __init__(self, document: Entry, tensors: Sequence[torch.Tensor], decode: Convert) -> None:
        self._tensors, self._decode = tensors, decode
        # For each optimizer: what starts it and its schedulers afresh, as in `Live.restarts`.
        self._restarts: dict[Optimizer, dict[int, Callable[[], None]]] = {}
        self.optimizers = [self._optimizer(entry) for entry in document.entries("optimizers")]
        self.schedulers: list[LRScheduler] = []
        for entry in document.entries("schedulers"):
            self.schedulers.append(self._scheduler(entry))

    def attach_restarts(self, lives: Iterable[Live]) -> None:
        by_tensor = {id(live.get()): live for live in lives}
        for optimizer, restarts in self._restarts.items():
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if live := by_tensor.get(id(parameter)):
                    live.restarts.update(restarts)

    def _dict(self, entry: Entry, key: str) -> dict[str, Any]:
        return typed(self._decode(entry.get(key, dict)), dict)

    def _optimizer(self, entry: Entry) -> Optimizer:
        kind = getattr(torch.optim, entry.choice("class", allowed.OPTIMIZERS))
        # Built around a dummy, so that the constructor does nothing with what the file says.
        optimizer = kind([torch.zeros(1, 1, device="cpu")])
        # This one changes nothing, but prepares the optimizer as every scheduler expects.
        lr_scheduler.ConstantLR(optimizer, factor=1.0, total_iters=0)
        optimizer.defaults.update(self._dict(entry, "defaults"))
        optimizer.param_groups = [
            # The defaults fill in any option that torch has gained since.
            optimizer.defaults
            | self._dict(group, "options")
            | {"params": list(group.several("parameters", self._tensors))}
            for group in entry.entries("groups")
        ]
        optimizer.state.clear()
        for state in entry.entries("state"):
            optimizer.state[state.one("parameter", self._tensors)] = self._dict(state, "state")
        if not optimizer.state.keys() <= {p for group in optimizer.param_groups for p in group["params"]}:
            raise Damaged("an optimizer has state for a tensor that it does not train")
        self._restarts[optimizer] = {id(optimizer): partial(restart_optimizer, optimizer)}
        return optimizer

    def _scheduler(self, entry: Entry) -> LRScheduler:
        kind = getattr(lr_scheduler, entry.choice("class", [*allowed.SCHEDULERS, *_WITH_FUNCTIONS]))
        # The constructor would start the schedule again.
        scheduler = kind.__new__(kind)
        scheduler.optimizer = entry.one("optimizer", self.optimizers)
        if members := entry.several("members", self.schedulers):
            setattr(scheduler, compat.INNER_SCHEDULERS, list(members))
        if kind in _WITH_FUNCTIONS.values():
            tables = entry.entries("factors")
            scheduler.lr_lambdas = [
                _looking_up(t.one("table", self._tensors), t.get("steps", int)) for t in tables
            ]
        state = _checked(scheduler, self._dict(entry, "state"))
        # `load_state_dict` may look at an attribute before it has set it.
        vars(scheduler).update(dict.fromkeys(state.keys() - vars(scheduler).keys()))
        scheduler.load_state_dict(state)
        if "first_state" in entry.fields:
            state = _checked(scheduler, self._dict(entry, "first_state"))
            options = [typed(self._decode(group), dict) for group in entry.get("first_options", list)]
            restart = partial(restart_scheduler, state, options, scheduler)
            self._restarts[scheduler.optimizer][id(scheduler)] = restart
        return scheduler


def _checked(scheduler: LRScheduler, state: Any) -> dict[str, Any]:
    """`load_state_dict` writes straight into `__dict__`, where a key could hide a method."""
    for key in typed(state, dict):
        if typed(key, str).startswith("__") or key == "optimizer" or callable(getattr(scheduler, key, None)):
            raise Damaged(f"{key!r:.40} is not allowed in a scheduler's state")
    for member, inner in zip(_members(scheduler), state.get(compat.INNER_SCHEDULERS, ()), strict=True):
        _checked(member, inner)
    return state
