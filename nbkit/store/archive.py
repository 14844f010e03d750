"""The container: a zip with one JSON document and one safetensors file, written whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch

from nbkit.store.tables import Damaged

DOCUMENT, STORAGES = "graph.json", "tensors.safetensors"
LARGEST_DOCUMENT = 128 << 20


def write(path: Path, document: bytes, storages: dict[str, torch.Tensor]) -> None:
    members = {DOCUMENT: document, STORAGES: safetensors.torch.save(storages)}
    with written_whole(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, contents in members.items():
            # A bare `ZipInfo` has no date, so the same graph gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), contents)


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[IO[bytes]]:
    # Next to the target, because a rename is atomic only within one file system.
    path = path.resolve()
    unfinished = path.with_name(f".nbkit-{uuid.uuid4().hex}.tmp")
    try:
        with open(unfinished, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        unfinished.unlink(missing_ok=True)


def read_document(file: IO[bytes]) -> Any:
    return json.loads(_member(file, DOCUMENT, LARGEST_DOCUMENT).decode("utf-8"))


def read_storages(file: IO[bytes]) -> dict[str, torch.Tensor]:
    return safetensors.torch.load(_member(file, STORAGES, os.fstat(file.fileno()).st_size))


def _member(file: IO[bytes], name: str, limit: int) -> bytes:
    with zipfile.ZipFile(file) as archive:
        if name not in archive.namelist():
            raise Damaged(f"it has no {name}")
        member = archive.getinfo(name)
        # With nothing to inflate, a small file cannot fill the memory.
        if member.compress_type != zipfile.ZIP_STORED:
            raise Damaged(f"its {name} is compressed")
        if max(member.file_size, member.compress_size) > limit:
            raise Damaged(f"its {name} is larger than {limit:,} bytes")
        return archive.read(member)
