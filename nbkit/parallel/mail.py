"""Passing messages, through the queues of one of torch's stores or through a file."""

from __future__ import annotations

import io
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbkit.parallel.messages import CLASSES
from nbkit.store.archive import written_whole

LOOPBACK = "127.0.0.1"
# The store takes up to 8 MB at once.
_PART = 4 << 20
# A worker may wait long for a slow loader. It notices at once if the notebook has gone.
_PATIENCE = timedelta(days=7)


def open_store() -> dist.TCPStore:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_store(port: int) -> dist.TCPStore:
    return dist.TCPStore(LOOPBACK, port, timeout=_PATIENCE)


def write(item: object, path: Path) -> None:
    with written_whole(path) as file:
        torch.save(item, file)


def read(source: Path | io.BytesIO) -> Any:
    with torch.serialization.safe_globals(CLASSES):
        return torch.load(source, map_location="cpu", weights_only=True)


class Mailbox:
    """Carries tensors and plain data one way. Reading a message runs no code."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self._store, self._name = store, name
        self._parts: list[bytes] = []

    def send(self, message: object) -> None:
        torch.save(message, file := io.BytesIO())
        data = file.getbuffer()
        for start in range(0, len(data), _PART):
            is_last = start + _PART >= len(data)
            self._store.queue_push(self._name, bytes([is_last]) + data[start : start + _PART])  # type: ignore[arg-type]

    def __len__(self) -> int:
        """How many parts of messages are waiting."""
        return self._store.queue_len(self._name)

    def receive(self, wait: bool = True) -> Any:
        """The next message. Without `wait`, None if it has not all arrived."""
        while wait or len(self):
            part = self._store.queue_pop(self._name)
            self._parts.append(part[1:])
            if part[0]:
                data, self._parts = b"".join(self._parts), []
                return read(io.BytesIO(data))
        return None
