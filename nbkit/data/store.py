"""The cache's directory: whose it is, and how it changes from one whole state to the next.

Each build writes a new folder of columns, then swaps in a manifest that names it. That one rename
is the only step that readers can see, and no file that they have mapped is ever replaced.
"""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.data.columns import Column, ColumnWriter, flush_to_disk
from nbkit.data.samples import Row, check_same_fields, joiner

FORMAT, VERSION = "nbkit-cache", 1
MANIFEST, LOCK = "manifest.json", "nbkit-build.lock"
_FOLDER = re.compile(r"columns-[0-9a-f]{32}")
_LITTER = {".DS_Store", ".ipynb_checkpoints", "Thumbs.db"}  # left by merely browsing a directory
_REBUILD = "build_cache(overwrite=True) builds it again from a source"


class Cache:
    """An open cache. It keeps its samples even if the path is rebuilt meanwhile."""

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.rows = manifest["rows"]
        if type(self.rows) is not int or self.rows < 1 or not _FOLDER.fullmatch(manifest["folder"]):
            raise ValueError(f"{MANIFEST} has invalid rows or an invalid folder")
        self.manifest, self.folder = manifest, path / manifest["folder"]
        self.stamps = _stamps(self.folder)
        self.columns = {
            entry["field"]: Column(self.folder / f"{number}.npy", entry, self.rows)
            for number, entry in enumerate(manifest["columns"])
        }
        self._join = joiner(manifest["structure"])
        self._join(self.columns)  # so that a field without a column is found now

    def batch(self, indices: np.ndarray) -> Any:
        try:
            return self._join({field: column.take(indices) for field, column in self.columns.items()})
        except ValueError as error:
            raise _damaged(self.folder.parent, error) from error


def _stamps(folder: Path) -> set[tuple[str, int, int]]:
    try:
        return {(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in folder.iterdir()}
    except FileNotFoundError:
        return set()


def open_cache(path: Path, known: Cache | None = None) -> Cache | None:
    """The cache at `path`, or None if none was completed. Takes no lock and writes nothing.

    Gives `known` back if its files are unchanged: mapping them anew would slow each epoch by half.
    """
    check_ours(path)
    while (manifest := _read_manifest(path)) is not None:
        if known is not None and (known.manifest, known.stamps) == (manifest, _stamps(known.folder)):
            return known
        try:
            return Cache(path, manifest)
        except (ValueError, LookupError, TypeError) as error:
            # If the manifest has changed, a rebuild took the columns away: open the new ones.
            if _read_manifest(path) == manifest:
                cause = error if isinstance(error, ValueError) else f"{MANIFEST} is malformed ({error!r})"
                raise _damaged(path, cause) from error
    return None


def _damaged(path: Path, cause: object) -> ValueError:
    return ValueError(f"The cache at {path} is damaged: {cause}. {_REBUILD}.")


def _read_manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"{MANIFEST} is not valid JSON") from error
    match manifest:
        case {"format": name, "version": int(version)} if name == FORMAT and version >= 1:
            if version > VERSION:
                raise ValueError(
                    f"The cache at {path} has format version {version}, and this nbkit reads version "
                    f"{VERSION}. Upgrade nbkit; or {_REBUILD}."
                )
            return manifest
    raise _damaged(path, f"{MANIFEST} does not state its format and version")


def check_ours(path: Path) -> None:
    """Refuses a path unless it is free, an empty directory, or a cache in any condition."""
    advice = "It was left as it is. Choose a new path or an empty directory."
    if not path.exists():
        return
    if not path.is_dir():
        raise FileExistsError(f"{path} is a file, but a cache is a directory. {advice}")
    names = set(os.listdir(path))
    folders = set(filter(_FOLDER.fullmatch, names))
    others = names - folders - _LITTER - {LOCK}
    # Many programs write a manifest.json, so its name alone proves nothing.
    if MANIFEST in others and (folders or _says_ours(path / MANIFEST)):
        return
    if others:
        raise FileExistsError(f"{path} is not an nbkit cache: it holds {min(others)!r}. {advice}")


def _says_ours(manifest: Path) -> bool:
    try:
        return json.loads(manifest.read_bytes())["format"] == FORMAT
    except (ValueError, LookupError, TypeError, IsADirectoryError):
        return False


@contextmanager
def build_lock(path: Path) -> Iterator[None]:
    """Admits one builder at a time. The system frees the lock when its holder is killed."""
    from filelock import FileLock, Timeout

    check_ours(path)
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another build of {path} to finish.", flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def write_cache(path: Path, rows: Iterable[Row]) -> None:
    """Replaces the cache with these rows, or changes nothing. Needs the `build_lock`."""
    folder = path / f"columns-{uuid.uuid4().hex}"
    _sweep(path, folder)  # a killed build may have left the disk full
    try:
        folder.mkdir()
        manifest = {"format": FORMAT, "version": VERSION, "folder": folder.name, **_write(folder, rows)}
        with (folder / MANIFEST).open("wb") as file:
            file.write(json.dumps(manifest, indent=1).encode() + b"\n")
            flush_to_disk(file)
        os.replace(folder / MANIFEST, path / MANIFEST)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            error.errno,
            f"No room to build the cache at {path} ({error.strerror}). Any earlier cache there is "
            "intact. Free some space, or choose a path on another disk.",
        ) from error
    finally:
        _sweep(path, folder)


def _write(folder: Path, rows: Iterable[Row]) -> dict[str, Any]:
    first = None
    writers = []
    with ExitStack() as files:
        for index, row in enumerate(rows):
            if first is None:
                first = row
                for number, (field, value) in enumerate(row.fields.items()):
                    file = files.enter_context((folder / f"{number}.npy").open("wb"))
                    writers.append(ColumnWriter(field, file, value))
            check_same_fields(row, first, index)
            for writer in writers:
                writer.append(row.fields[writer.field])
        if first is None:
            raise ValueError(
                "The source gave no samples, so nothing was cached. "
                "If it is a generator that was read before, make a new one."
            )
        return {"rows": index + 1, "structure": first.structure, "columns": [w.finish() for w in writers]}


def _sweep(path: Path, own: Path) -> None:
    """Deletes the folders that the manifest does not name.

    Asking the manifest, not our own progress, is right wherever an interrupt fell.
    """
    try:
        current = (cache := open_cache(path)) and cache.folder
        stale = [old for old in path.iterdir() if _FOLDER.fullmatch(old.name) and old != current]
    except ValueError:
        stale = [own]  # a damaged or newer cache stays until it has been replaced
    except OSError:
        return  # we cannot tell which folder is in use
    for folder in stale:
        # Windows cannot delete a file that a reader has mapped; a later build tries again.
        shutil.rmtree(folder, ignore_errors=True)
