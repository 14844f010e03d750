"""Reads any kind of source as rows, once and in order."""

import os
import traceback
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nbkit.data.samples import Row, split
from nbkit.data.unbatch import loader_length, unbatch

# Iterators that a failed build has read from. A second try would cache only their tail, and look
# fine. The references are strong because `map` and `zip` objects allow no weak ones.
_partly_read: list[Iterator] = []


def check_source(source: Any) -> None:
    # Iterating over a string or a dict works, but gives letters or keys.
    misleading = isinstance(source, str | bytes | os.PathLike | Mapping)
    if not misleading and (isinstance(source, Iterable) or _is_indexed(source)):
        return
    message = f"source must be a Dataset, an iterable of samples or None, not {type(source).__name__}."
    if isinstance(source, Dataset):
        message += " Give the Dataset a __len__."
    elif isinstance(source, Mapping):
        message += " For a dict of columns, zip them into samples."
    elif callable(source):
        message += " If it makes the samples, call it first."
    raise TypeError(message)


def _is_indexed(source: Any) -> bool:
    indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return indexed and not isinstance(source, IterableDataset)


def known_length(source: Any) -> int | None:
    """The number of samples, if the source tells without being read."""
    try:
        return loader_length(source) if isinstance(source, DataLoader) else len(source)
    except (TypeError, NotImplementedError):
        return None


@contextmanager
def reading(source: Any, workers: int, seed: int | None) -> Iterator[Iterator[Row]]:
    """Gives the rows of a source, and notes a one-shot source that was left half read."""
    if any(source is iterator for iterator in _partly_read):
        raise ValueError(
            "A build that failed has already read from this iterator, so its first samples are gone. "
            "Make a new one, and a new CachedReader on it."
        )
    rows = _rows(source, workers, seed)
    try:
        yield rows
    except BaseException:
        if isinstance(source, Iterator):
            _partly_read.append(source)
        raise
    finally:
        rows.close()  # ends the workers now, although a notebook keeps the traceback


def _rows(source: Any, workers: int, seed: int | None) -> Generator[Row, None, None]:
    if not _is_indexed(source):
        if workers:
            # Each worker would repeat the whole source or, if that shares itself out, reorder it.
            warnings.warn(
                f"workers={workers} is ignored: only a source with __getitem__ and __len__ can be "
                "shared out in order. A DataLoader uses its own num_workers.",
                stacklevel=1,
            )
        samples = unbatch(source) if isinstance(source, DataLoader) else source
        for index, sample in enumerate(samples):
            yield split(sample, index)
    elif workers:
        yield from _rows_from_workers(source, workers, seed)
    else:
        dataset = _Rows(source)
        for index in range(len(dataset)):
            yield dataset[index]


def _rows_from_workers(source: Any, workers: int, seed: int | None) -> Iterator[Row]:
    # Without a generator, a DataLoader seeds its workers from the global random stream.
    generator = None if seed is None else torch.Generator().manual_seed(seed % 2**64)
    try:
        for rows in DataLoader(_Rows(source), 32, num_workers=workers, collate_fn=list, generator=generator):
            yield from rows
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # torch's frames would keep the workers alive
        raise


class _Rows(Dataset):
    """A dataset's samples as rows, so that workers do the encoding too."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Row:
        try:
            sample = self.source[index]
        except StopIteration as error:
            # A DataLoader would take it for the end of the data, and the cache would be short.
            raise RuntimeError(f"The source raised StopIteration at sample {index}.") from error
        except Exception as error:
            error.add_note(f"CachedReader was reading sample {index} of its source.")
            raise
        return split(sample, index)
