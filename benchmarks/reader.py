"""Times a shuffled epoch of CachedReader against a DataLoader over a TensorDataset.

Run with `python benchmarks/reader.py`.
"""

import platform
import statistics
import tempfile
import time
from collections.abc import Iterable

import torch
from torch.utils.data import DataLoader, TensorDataset

from nbkit.data import CachedReader

IMAGES, BATCH_SIZE, PAIRS = 60_000, 100, 9


def epoch_seconds(batches: Iterable) -> float:
    start = time.perf_counter()
    seen = sum(len(labels) for _, labels in batches)
    seconds = time.perf_counter() - start
    assert seen == IMAGES
    return seconds


def compare(dtype: torch.dtype) -> None:
    dataset = TensorDataset(torch.randint(256, (IMAGES, 28, 28), dtype=dtype), torch.randint(10, (IMAGES,)))
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True)
    with tempfile.TemporaryDirectory() as path:
        reader = CachedReader(dataset, path, BATCH_SIZE, shuffle=True)
        start = time.perf_counter()
        reader.build_cache()
        build = time.perf_counter() - start
        # In pairs, so that a change in the machine's load hits both sides. The first pair warms up.
        pairs = [(epoch_seconds(loader), epoch_seconds(reader)) for _ in range(PAIRS + 1)][1:]
    ratios = [slow / fast for slow, fast in pairs]
    slow, fast = (statistics.median(times) * 1000 for times in zip(*pairs))
    print(
        f"{dtype}: build {build:.1f} s, DataLoader {slow:.0f} ms, CachedReader {fast:.0f} ms, "
        f"median ratio {statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
    )


if __name__ == "__main__":
    # With more threads the DataLoader's small stacks get slower on a busy machine, which flatters us.
    torch.set_num_threads(1)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {platform.machine()}")
    compare(torch.uint8)
    compare(torch.float32)
