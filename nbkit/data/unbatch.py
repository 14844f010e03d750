"""Takes the batches of a `DataLoader` apart into samples."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from nbkit.data.samples import is_namedtuple

_ADVICE = "Pass loader.dataset, or a generator of single samples, as the source."


def loader_length(loader: DataLoader) -> int | None:
    """How many samples a loader will give, if its settings tell."""
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.sampler, Sized):
        return None
    length = len(loader.sampler)
    if loader.batch_size is None:
        return length if loader.batch_sampler is None else None
    return length - length % loader.batch_size if loader.drop_last else length


def unbatch(loader: DataLoader) -> Iterator[Any]:
    """The samples of a loader, in its order.

    >>> next(unbatch(DataLoader([(1, "a"), (2, "b")], batch_size=2)))
    (tensor(1), 'a')
    """
    if loader.batch_sampler is None:
        yield from map(_restore_tuple, loader)
        return
    splitter = _Splitter(standard=loader.collate_fn is default_collate)
    for number, (size, batch) in enumerate(_sized_batches(loader)):
        try:
            samples = splitter.split(_restore_tuple(batch), size, "batch", isinstance(batch, tuple))
        except ValueError as error:
            raise ValueError(
                f"Batch {number} of the DataLoader cannot be taken apart into {size} samples: "
                f"{error}. {_ADVICE}"
            ) from None
        yield from samples


def _restore_tuple(value: Any) -> Any:
    return tuple(value) if type(value) is list else value  # a DataLoader turns tuples into lists


def _sized_batches(loader: DataLoader) -> Iterator[tuple[int, Any]]:
    """Each batch with the number of samples that went into it. Its shapes cannot be trusted to tell."""
    length = loader_length(loader)
    if length is not None and loader.batch_size is not None:
        for number, batch in enumerate(loader):
            yield min(loader.batch_size, length - number * loader.batch_size), batch
    elif type(loader).__iter__ is DataLoader.__iter__:
        counting = copy.copy(loader)
        # Persistent workers would go on with the old collate_fn, and DataLoader guards the attribute.
        vars(counting).update(collate_fn=partial(_count, loader.collate_fn), persistent_workers=False)
        yield from counting
    else:
        raise TypeError(f"A {type(loader).__name__} does not tell the size of its batches. {_ADVICE}")


def _count(collate: Callable[[list], Any], samples: list) -> tuple[int, Any]:
    return len(samples), collate(samples)


class _Splitter:
    """A list in a batch holds either fields or one item per sample; the first batch settles which."""

    def __init__(self, standard: bool) -> None:
        self.standard = standard
        self.per_sample: dict[str, bool] = {}

    def split(self, value: Any, size: int, name: str, prefer_fields: bool = False) -> list:
        if isinstance(value, torch.Tensor | np.ndarray):
            if value.shape[:1] != (size,):
                raise ValueError(f"{name} has shape {tuple(value.shape)}")
            return list(value)
        if isinstance(value, Mapping):
            columns = {key: self.split(item, size, f"{name}[{key!r}]") for key, item in value.items()}
            return [{key: column[row] for key, column in columns.items()} for row in range(size)]
        if not isinstance(value, tuple | list):
            raise ValueError(f"{name} is a single {type(value).__name__}")
        if name not in self.per_sample:
            self.per_sample[name] = self._is_per_sample(value, size, name, prefer_fields)
        if not self.per_sample[name]:
            return self._split_fields(value, size, name)
        if len(value) != size:
            raise ValueError(f"{name} has {len(value)} items")
        return list(value)

    def _split_fields(self, value: Any, size: int, name: str) -> list:
        columns = [self.split(item, size, f"{name}[{i}]") for i, item in enumerate(value)]
        make = type(value)._make if is_namedtuple(value) else type(value)
        return [make([column[row] for column in columns]) for row in range(size)]

    def _is_per_sample(self, value: Any, size: int, name: str, prefer_fields: bool) -> bool:
        if len(value) != size or is_namedtuple(value):
            return False
        if self.standard:
            return all(isinstance(item, str | bytes) for item in value)
        if not all(_could_be_field(item, size) for item in value):
            return True
        if prefer_fields:  # `return x, y` from a collate_fn, in a batch of two
            return False
        raise ValueError(
            f"the {size} items of {name} could be samples or fields (another batch_size would tell)"
        )


def _could_be_field(value: Any, size: int) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.shape[:1] == (size,)
    if isinstance(value, Mapping):
        return all(_could_be_field(item, size) for item in value.values())
    if isinstance(value, tuple | list):
        return len(value) == size or all(_could_be_field(item, size) for item in value)
    return False
