"""Making optimizers and schedulers start afresh, when their parameters are initialised again."""

from __future__ import annotations

import copy
from typing import Any

import torch

from nbkit.graph.primitives import set_options


def restart_optimizer(optimizer: torch.optim.Optimizer) -> None:
    optimizer.state.clear()
    if isinstance(optimizer, torch.optim.Adagrad):
        # The one optimizer that makes its state in its constructor.
        groups = [dict(group) for group in optimizer.param_groups]
        start = optimizer.defaults["initial_accumulator_value"]
        optimizer.state.update(torch.optim.Adagrad(groups, initial_accumulator_value=start).state)


def restart_scheduler(state: dict[str, Any], options: list[dict[str, Any]], scheduler: Any) -> None:
    scheduler.load_state_dict(copy.deepcopy(state))
    set_options(scheduler.optimizer, copy.deepcopy(options))
