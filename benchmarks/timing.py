"""Ratios from interleaved runs, so that a machine that speeds up or slows down affects both sides."""

import contextlib
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

ROUNDS = 15
ROUND_SECONDS = 0.1


def seconds(call: Callable[[], Any], times: int = 1) -> float:
    start = time.process_time()
    for _ in range(times):
        call()
    return (time.process_time() - start) / times


def ratio(
    call: Callable[[], Any],
    baseline: Callable[[], Any],
    within: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    rounds: int = ROUNDS,
) -> float:
    """The median of time(call) / time(baseline). `within` is entered for each round of `call`, and is timed."""
    baseline()
    with within():
        call()
        slower = max(seconds(call), 1e-6)
    times = max(1, round(ROUND_SECONDS / slower))

    def one_round() -> None:
        with within():
            for _ in range(times):
                call()

    return statistics.median(seconds(one_round) / times / seconds(baseline, times) for _ in range(rounds))
