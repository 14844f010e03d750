"""CachedReader when things go wrong: odd paths, dying builders, full disks and damaged files."""

import json
import os
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from nbkit.data import CachedReader

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits, links or deletion")

# Builds 2,000 copies of a number, and stops half way until it is sent a line.
BUILDER = """
import sys
from nbkit.data import CachedReader

def samples():
    for index in range(2000):
        if index == 1500:
            print("half way", flush=True)
            input()
        yield int(sys.argv[2])

sys.stdout.reconfigure(line_buffering=True)
CachedReader(samples(), sys.argv[1]).build_cache(overwrite="overwrite" in sys.argv)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.cache"


@pytest.fixture
def start_builder(path):
    builders = []

    def start(*arguments):
        command = [sys.executable, "-c", BUILDER, path, *arguments]
        builders.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return builders[-1]

    yield start
    for builder in builders:
        with builder:
            builder.kill()


def build(path, source):
    CachedReader(source, path).build_cache(overwrite=True)


def read(path):
    return [value for batch in CachedReader(None, path) for value in batch.tolist()]


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def folders(path):
    return list(path.glob("columns-*"))


# Paths


@pytest.mark.parametrize(
    "file", ["data.cache", "data.cache/notes.txt", "data.cache/manifest.json", "data.cache/columns-1/0.npy"]
)
@pytest.mark.parametrize("overwrite", [False, True])
def test_foreign_path_is_left_alone(tmp_path, path, file, overwrite):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text('{"version": 1}')
    before = contents(tmp_path)
    reader = CachedReader([1], path)
    assert not reader.has_cache()
    with pytest.raises(FileExistsError, match=re.escape(str(path))):
        reader.build_cache(overwrite)
    assert contents(tmp_path) == before


def test_users_file_inside_a_cache_survives_a_rebuild(path):
    build(path, [1])
    (path / "README").write_text("mine")
    build(path, [2])
    assert read(path) == [2] and (path / "README").read_text() == "mine"


def test_home_and_missing_parents(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    build("~/a/é [b]/c", [1])
    assert read(tmp_path / "a" / "é [b]" / "c") == [1]


def test_changing_directory_does_not_move_the_cache(tmp_path, path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = CachedReader([1], path.name)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    reader.build_cache()
    assert read(path) == [1]


@posix_only
def test_symlink_is_followed_and_kept(tmp_path, path):
    path.symlink_to(tmp_path / "big-disk")
    build(path, [1])
    build(path, [2])
    assert path.is_symlink() and read(tmp_path / "big-disk") == [2]


def test_reading_writes_nothing_and_a_cache_can_move(tmp_path, path):
    build(path, [1])
    moved = path.rename(tmp_path / "moved")
    (moved / "nbkit-build.lock").unlink(missing_ok=True)
    before = contents(moved)
    assert read(moved) == [1] and contents(moved) == before


# Builds that fail or overlap


@pytest.mark.parametrize("error", [KeyboardInterrupt, FileNotFoundError])
def test_interrupted_build_leaves_the_old_cache(path, error):
    def samples():
        yield 2
        raise error

    build(path, [1])
    with pytest.raises(error):
        build(path, samples())
    assert read(path) == [1] and len(folders(path)) == 1


def test_interrupt_just_after_the_swap_leaves_the_new_cache(path, monkeypatch):
    def replace_then_interrupt(old, new, replace=os.replace):
        replace(old, new)
        raise KeyboardInterrupt

    build(path, [1])
    monkeypatch.setattr(os, "replace", replace_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        build(path, [2])
    assert read(path) == [2]


@pytest.mark.parametrize("old", [None, [1]])
def test_killed_builder_leaves_no_half_cache(path, start_builder, old):
    if old:
        build(path, old)
    builder = start_builder("2", "overwrite")
    assert builder.stdout.readline() == "half way\n"
    builder.kill()
    builder.wait()
    assert len(folders(path)) == (2 if old else 1)
    assert read(path) == old if old else not CachedReader(None, path).has_cache()
    build(path, [3])
    assert read(path) == [3] and len(folders(path)) == 1


def test_second_builder_waits_and_uses_the_first_ones_cache(path, start_builder):
    first = start_builder("1")
    assert first.stdout.readline() == "half way\n"
    second = start_builder("2")
    assert second.stdout.readline().startswith("Waiting for another build")
    first.communicate("\n")
    assert second.communicate()[0].startswith("Using the 2,000 samples")
    assert first.returncode == second.returncode == 0
    assert read(path) == [1] * 2000 and len(folders(path)) == 1


def test_epoch_under_way_outlives_a_rebuild(path):
    batches = iter(CachedReader([1, 2, 3], path, 1))
    next(batches)
    build(path, [9])
    assert [int(batch) for batch in batches] == [2, 3]


def test_cache_can_be_rebuilt_from_itself(path):
    build(path, [1, 2])
    build(path, (value * 2 for batch in CachedReader(None, path) for value in batch))
    assert read(path) == [2, 4]


@posix_only
@pytest.mark.parametrize("rows", [600, 50_000])  # fails at the last flush, or in mid-stream
def test_full_disk_leaves_the_old_cache(path, capsys, rows):
    import resource

    build(path, [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # The limit is on all files of the process; capsys keeps the test's own output in memory.
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match=re.escape(f"No room to build the cache at {path}")):
            build(path, range(rows))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read(path) == [1] and len(folders(path)) == 1


def test_build_does_not_hold_the_data_in_memory(path):
    build(path, [1])  # loads the lazy imports
    tracemalloc.start()
    try:
        build(path, (np.zeros(100_000, np.uint8) for _ in range(200)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000 < (folders(path)[0] / "0.npy").stat().st_size


# Damage


def assert_refused_until_overwritten(path, message):
    before = contents(path)
    reader = CachedReader([5], path)
    assert not reader.has_cache()
    with pytest.raises(ValueError, match=f"The cache at {re.escape(str(path))} .*{re.escape(message)}"):
        iter(reader)
    with pytest.raises(TypeError):
        build(path, [1, None])
    assert contents(path) == before
    reader.build_cache(overwrite=True)
    assert read(path) == [5] and len(folders(path)) == 1


@pytest.mark.parametrize("name", ["0.npy", "1.npy", "1.offsets.npy", "manifest.json"])
@pytest.mark.parametrize("keep", [0, 20, -3])
def test_truncated_file_is_refused_by_name(path, name, keep):
    build(path, [(1, "a"), (2, "bcd")])
    (file,) = path.rglob(name)
    file.write_bytes(file.read_bytes()[:keep])
    assert_refused_until_overwritten(path, f"is damaged: {name} is ")


@pytest.mark.filterwarnings("ignore")
def test_no_flipped_bit_in_a_header_gives_a_raw_error_or_other_samples(path):
    build(path, [[1, 2], [3, 4]])
    (file,) = path.rglob("0.npy")
    whole, samples = file.read_bytes(), read(path)
    for position in range(whole.index(b"}") + 2):
        for bit in range(8):
            flipped = bytearray(whole)
            flipped[position] ^= 1 << bit
            file.write_bytes(flipped)
            assert not CachedReader(None, path).has_cache() or read(path) == samples
    file.write_bytes(whole.replace(b"}", b"|", 1))
    assert_refused_until_overwritten(path, "0.npy is truncated or not an .npy file")


def test_damaged_text_is_refused_by_sample(path):
    build(path, ["one", "two"])
    (file,) = path.rglob("0.npy")
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    with pytest.raises(ValueError, match=r"damaged: sample 1 of 0\.npy is not valid text\. build_cache"):
        read(path)


@posix_only
def test_truncation_between_epochs_is_noticed(path):
    reader = CachedReader(torch.arange(10_000), path)
    list(reader)
    os.truncate(folders(path)[0] / "0.npy", 600)
    with pytest.raises(ValueError, match=r"0\.npy is truncated"):
        list(reader)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("0.npy", None, "0.npy is missing"),
        ("0.npy", np.zeros(2), "0.npy holds float64 (2,), not int64 (2,)"),
        ("0.npy", np.array([{}, {}]), "0.npy is truncated or not an .npy file"),  # a pickle
        ("1.offsets.npy", np.array([0, 9, 4]), "the offsets of 1.npy do not fit"),
    ],
)
def test_wrong_column_is_refused(path, name, array, message):
    build(path, [(1, "a"), (2, "bcd")])
    (file,) = path.rglob(name)
    file.unlink() if array is None else np.save(file, array)
    assert_refused_until_overwritten(path, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has format version 2, and this nbkit reads version 1. Upgrade nbkit"),
        ({"version": "1"}, "does not state its format and version"),
        ({"rows": 3}, "0.npy does not hold 3 samples"),
        ({"folder": ".."}, "invalid folder"),
        ({"columns": []}, "manifest.json is malformed"),
        ({"structure": {"set": []}}, "is not a structure"),
    ],
)
def test_wrong_manifest_is_refused(path, change, message):
    build(path, [1, 2])
    manifest = path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert_refused_until_overwritten(path, message)
