"""Starting and ending the workers of one machine, with torch's launcher."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, Std, start_processes

from nbkit.parallel.mail import LOOPBACK

_ON_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0"
)
_LAUNCHERS_SIGNALS = [getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]


@contextlib.contextmanager
def launched(module: str, count: int, port: int, folder: Path) -> Iterator[PContext]:
    """Run `python -m module` once for each rank. They are new interpreters, which import no code of the user's."""
    shared = {
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        "MKL_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        # A notebook may have found nbkit through a folder that it added itself.
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        **_ON_LOOPBACK,
    }
    environments = {rank: {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)}
    logs = DefaultLogsSpecs(str(folder / "logs"), redirects=Std.ALL)
    processes = None
    with _launcher_silenced():
        try:
            with _own_signal_handlers():
                # With -P, a `random.py` beside the notebook does not stand in for Python's.
                arguments = dict.fromkeys(range(count), ("-P", "-m", module))
                processes = start_processes("nbkit", sys.executable, arguments, environments, logs)
            yield processes
        finally:
            if processes is not None:
                processes.close(timeout=2)


def join_torchrun(backend: str) -> None:
    """Start torch.distributed in a worker of torchrun's."""
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        os.environ.update(_ON_LOOPBACK | dict(os.environ))
    store, rank, count = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(_name_of_attempt(store, rank, count), store)
    dist.init_process_group(backend, store=attempt, rank=rank, world_size=count)


def _name_of_attempt(store: dist.Store, rank: int, count: int) -> str:
    """A new name that all workers agree on. After a restart, torchrun's store still has the old addresses.

    Its count of restarts will not do: the agent whose worker did not fail leaves that restart out.
    """
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"nbkit/asks/{rank}", own)
        name = store.get(f"nbkit/answer/{own}").decode()
        store.add(f"nbkit/joined/{name}", 1)
        return name
    while store.add(f"nbkit/joined/{own}", 0) < count - 1:
        for other in range(1, count):
            store.set(f"nbkit/answer/{store.get(f'nbkit/asks/{other}').decode()}", own)
        time.sleep(0.05)
    return own


def use_own_gpu() -> None:
    """A graph names the GPU that it was recorded on, so each worker counts the GPUs from its own."""
    if count := torch.cuda.device_count():
        names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        first = int(os.environ.get("LOCAL_RANK", "0"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[first:] + names[:first])


@contextlib.contextmanager
def _launcher_silenced() -> Iterator[None]:
    """It would log each worker that it ends, and the report says that better."""
    logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was


@contextlib.contextmanager
def _own_signal_handlers() -> Iterator[None]:
    """The launcher takes over the signals for good, and a notebook needs its interrupt."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in _LAUNCHERS_SIGNALS if number and is_main}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
