"""`CachedReader`: decides when to build the cache, and deals its samples out in batches."""

import os
import warnings
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from nbkit.data.sources import check_source, known_length, reading
from nbkit.data.store import Cache, build_lock, open_cache, write_cache
from nbkit.data.values import TEXT


class CachedReader:
    """Batches from a cache on disk, which is built from `source` the first time only.

    `source` is a `Dataset`, a `DataLoader` or an iterable of samples, or None to open an existing
    cache. `path` is the cache's directory. `shuffle` gives each epoch a new order, which follows
    `seed` or else `torch.manual_seed`. `loop` repeats epochs for ever. `workers` processes share
    the reading of an indexed source during a build.

    >>> import tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> samples = ({"x": torch.ones(2) * i, "y": i} for i in range(5))
    >>> [batch["y"] for batch in CachedReader(samples, folder.name, 3)]  # doctest: +ELLIPSIS
    Cached 5 samples at ...
    [tensor([0, 1, 2]), tensor([3, 4])]
    >>> len(CachedReader(None, folder.name, batch_size=2))  # doctest: +ELLIPSIS
    Using the 5 samples cached at ...
    3
    >>> folder.cleanup()
    """

    def __init__(
        self,
        source: Dataset | Iterable[Any] | None,
        path: str | os.PathLike[str],
        batch_size: int = 100,
        shuffle: bool = False,
        loop: bool = False,
        *,
        seed: int | None = None,
        workers: int = 0,
    ) -> None:
        if source is not None:
            check_source(source)
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a str or a Path, not {type(path).__name__}.")
        if path == "":
            raise ValueError("path is empty. Name a directory for the cache, such as 'digits.cache'.")
        self._source = source
        # Resolved now, so that a later %cd does not move the cache.
        self._path = Path(path).expanduser().resolve()
        self._shown_path = os.fspath(path)
        self._batch_size = _integer("batch_size", batch_size, least=1)
        self._shuffle, self._loop = shuffle, loop
        self._workers = _integer("workers", workers, least=0)
        self._seed = None if seed is None else _integer("seed", seed, least=0)
        self._seeds = None if seed is None else np.random.default_rng(self._seed)
        self._cache: Cache | None = None
        self._announced = False

    def has_cache(self) -> bool:
        """Whether `path` holds a whole cache that this nbkit can read."""
        try:
            return open_cache(self._path) is not None
        except (ValueError, FileExistsError, NotADirectoryError):
            return False

    def build_cache(self, overwrite: bool = False) -> None:
        """Reads the source into the cache, unless there is one and `overwrite` is false."""
        self._open(overwrite)

    def __len__(self) -> int:
        """The number of batches in one epoch. Builds a missing cache."""
        return len(range(0, self._open().rows, self._batch_size))

    def __iter__(self) -> Iterator[Any]:
        cache, rows = self._epoch()
        return (cache.batch(numbers) for numbers in rows)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": None}  # a copy maps the files for itself

    def __repr__(self) -> str:
        return (
            f"<CachedReader {self._shown_path!r}, batch_size={self._batch_size}, "
            f"shuffle={self._shuffle}, loop={self._loop}>"
        )

    def _new_shuffler(self) -> np.random.Generator:
        if self._seeds is not None:
            return self._seeds.spawn(1)[0]
        return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))

    def _epoch(self) -> tuple[Cache, Iterator[np.ndarray]]:
        """The cache, and the numbers of the rows in each batch. Data-parallel workers get only those."""
        # Drawn first, so that the order is the same whether or not a build draws numbers too.
        shuffler = self._new_shuffler() if self._shuffle else None
        cache = self._open(stacklevel=5)
        return cache, self._rows(cache, shuffler)

    def _rows(self, cache: Cache, shuffler: np.random.Generator | None) -> Iterator[np.ndarray]:
        while True:
            order = np.arange(cache.rows) if shuffler is None else shuffler.permutation(cache.rows)
            for start in range(0, cache.rows, self._batch_size):
                yield order[start : start + self._batch_size]
            if not self._loop:
                return

    def _open(self, overwrite: bool = False, stacklevel: int = 4) -> Cache:
        """Looks at the path each time, so that a rebuilt or deleted cache is noticed."""
        self._cache = None if overwrite else open_cache(self._path, self._cache)
        if self._cache is None:
            if self._source is None and overwrite:
                raise ValueError("source is None, so there is nothing to build from. Pass a source.")
            if self._source is None:
                raise FileNotFoundError(
                    f"There is no cache at {self._path}, and source is None. "
                    "Check the path, or pass a source to build the cache from."
                )
            with build_lock(self._path):
                # Another process may have built it while we waited for the lock.
                self._cache = (None if overwrite else open_cache(self._path)) or self._build()
        if not self._announced:
            self._announce(self._cache, stacklevel)
        return self._cache

    def _build(self) -> Cache:
        from tqdm.auto import tqdm

        with (
            reading(self._source, self._workers, self._seed) as rows,
            tqdm(rows, "Caching", known_length(self._source), leave=False, unit=" samples") as progress,
        ):
            write_cache(self._path, progress)
        cache = open_cache(self._path)
        assert cache is not None
        print(f"Cached {cache.rows:,} samples at {self._shown_path}.")
        for field, column in cache.columns.items():
            if column.offsets is not None and column.dtype not in TEXT:
                print(f"{field} varies in length, so batches hold it as a list of tensors.")
        self._announced = True
        return cache

    def _announce(self, cache: Cache, stacklevel: int) -> None:
        unread = "" if self._source is None else "; the source was not read"
        print(f"Using the {cache.rows:,} samples cached at {self._shown_path}{unread}.")
        length = known_length(self._source)
        if length is not None and length != cache.rows:
            warnings.warn(
                f"The source has {length:,} samples, but the cache at {self._shown_path} has "
                f"{cache.rows:,}. Call build_cache(overwrite=True) to read the source again.",
                stacklevel=stacklevel,
            )
        self._announced = True


def _integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)
