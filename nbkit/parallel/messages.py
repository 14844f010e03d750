"""What the notebook and its workers say to each other."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbkit.observe import vitals
from nbkit.parallel.state import Snapshot
from nbkit.replay.fit import Fetched

# The files in the folder of one `fit`, and the key that asks worker 0 to stop after its step.
GRAPH, CHECKPOINT, STOP = "step.nbkit", "checkpoint.pt", "stop"


@dataclass
class Job:
    folder: str
    # Positions in `Program.producer`.
    fetched: list[int]
    seed: int
    assume: bool
    # If set, a batch is sent as the numbers of its rows in this cache.
    cache: str | None


@dataclass
class Turns:
    """One worker's batches and share for each of the next rounds. After the last round comes an empty one."""

    turns: list[tuple[list[Any], float]]


@dataclass
class Progress:
    steps: int
    # For each fetched value, its rows since the last message.
    columns: list[Fetched]


@dataclass
class Told:
    """A report, with the position of its node."""

    step: int
    text: str
    full: str
    node: int | None


@dataclass
class Failed:
    told: Told


@dataclass
class Spoiled:
    """The first NaN. Training goes on, as it would in one process."""

    told: Told


@dataclass
class Refused:
    step: int
    text: str


@dataclass
class Done:
    # The lines of the guards that it went past.
    assumed: list[str]


@dataclass
class Checkpoint:
    """Worker 0's state between two steps."""

    steps: int
    state: Snapshot
    history: list[vitals.Vitals]


# All that may be built from a message, besides tensors and plain data.
CLASSES: list[Any] = [
    *(Job, Turns, Progress, Told, Failed, Spoiled, Refused, Done, Checkpoint),
    *(
        item
        for item in vars(vitals).values()
        if isinstance(item, type) and item.__module__ == vitals.__name__
    ),
    *(
        np.ndarray,
        np.dtype,
        np.empty(0).__reduce__()[0],
        *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"),
    ),
]


def plain_batch(batch: object) -> object:
    """Without classes, which a worker could not import, or the rest of a tensor that it is a slice of."""
    if isinstance(batch, torch.Tensor):
        return batch.detach().to("cpu", copy=True)
    if isinstance(batch, (np.ndarray, np.generic)):
        return np.array(batch) if batch.dtype.kind in "?iufc" else None
    if isinstance(batch, Mapping):
        return {key: plain_batch(item) for key, item in batch.items() if type(key) in (str, int)}
    if isinstance(batch, (tuple, list)):
        return (list if isinstance(batch, list) else tuple)(map(plain_batch, batch))
    if type(batch) in (bool, int, float):
        return batch
    has_fields = dataclasses.is_dataclass(batch) or any(
        map(torch.is_tensor, getattr(batch, "__dict__", {}).values())
    )
    return plain_batch(vars(batch)) if has_fields else None
