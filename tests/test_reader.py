"""CachedReader: what goes in comes out, in batches. Faults are in test_reader_faults.py."""

import pickle
import re
import shutil
import subprocess
import sys
from collections import UserDict, namedtuple
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

from nbkit.data import CachedReader

Pair = namedtuple("Pair", "left right")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.cache"


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


def raises(kind, text):
    return pytest.raises(kind, match=re.escape(text))


class Untouchable(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        raise AssertionError("the source was read")


class WhoRead(Dataset):
    def __len__(self):
        return 300

    def __getitem__(self, index):
        return torch.tensor(index), get_worker_info().id


class Stops(Untouchable):
    def __getitem__(self, index):
        raise StopIteration


class Stream(IterableDataset):
    def __init__(self, samples=range(7)):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


# The life of a cache


def test_cache_is_kept_until_overwritten(path, capsys):
    first = CachedReader(range(100), path)
    assert not first.has_cache() and not path.exists()
    assert flat(first) == list(range(100)) and first.has_cache()
    assert capsys.readouterr().out == f"Cached 100 samples at {path}.\n"

    with pytest.warns(UserWarning, match="The source has 200 samples, but the cache at .* has 100") as seen:
        assert flat(CachedReader(Untouchable(), path)) == list(range(100))
    assert seen[0].filename == __file__
    assert capsys.readouterr().out == f"Using the 100 samples cached at {path}; the source was not read.\n"

    CachedReader(range(200), path).build_cache(overwrite=True)
    assert flat(CachedReader(None, path)) == flat(first) == list(range(200))
    assert len(list(path.glob("columns-*"))) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete mapped files")
def test_deleted_cache_is_built_again(path):
    source = [1]
    reader = CachedReader(source, path)
    reader.build_cache()
    source.append(2)
    shutil.rmtree(path)
    assert flat(reader) == [1, 2]


def test_use_of_a_cache_is_said_once(path, capsys):
    CachedReader(range(3), path).build_cache()
    reader = CachedReader(None, path)
    list(reader), list(reader)
    assert capsys.readouterr().out.count("Using") == 1


def test_building_shows_progress(path, capsys):
    CachedReader(range(3), path).build_cache()
    assert "0/3" in capsys.readouterr().err


def test_no_source_and_no_cache(path):
    with raises(FileNotFoundError, f"There is no cache at {path}, and source is None"):
        iter(CachedReader(None, path))
    with raises(ValueError, "nothing to build from"):
        CachedReader(None, path).build_cache(overwrite=True)
    assert not path.exists()


def test_version_1_fixture_opens():
    (batch,) = CachedReader(None, Path(__file__).parent / "fixtures" / "cache-v1")
    assert list(batch) == ["image", "label", "tokens", "text", 7]
    assert_close(batch["image"], torch.arange(12, dtype=torch.uint8).view(3, 2, 2))
    assert type(batch["label"]).__name__ == "Pair"
    assert_close(batch["label"].left, torch.tensor([0, 1, 2]))
    assert_close(batch["label"].right, torch.tensor([0.5, 1.5, 2.5], dtype=torch.bfloat16))
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[], [0], [0, 1]]
    assert batch["text"] == (["a", "naïve", ""], [["x"], [], ["y", "z"]], [b"", b"\0", b"\0\0"])
    assert_close(batch[7], [torch.tensor([True, False, True]), torch.tensor([0j, 1j, 2j]).cdouble()])


def test_import_loads_no_lock_library():
    check = "import sys, nbkit.data; assert not {'filelock', 'tqdm.auto'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


# Reading


def test_batches_equal_those_of_a_dataloader(path):
    samples = [
        {"x": torch.randn(2, 3), "a": np.full(2, i, "f4"), "i": i, "f": i / 3, "b": i > 2} for i in range(7)
    ]
    reader, loader = CachedReader(samples, path, 3), DataLoader(samples, 3)
    assert len(reader) == len(loader) == 3
    assert_close(list(reader), list(loader), rtol=0, atol=0)


def test_seed_repeats_every_epoch_and_spares_the_global_stream(path):
    state = torch.get_rng_state()
    a, b, c = (CachedReader(range(50), path, 8, shuffle=True, seed=s, workers=1) for s in (0, 0, 1))
    epochs = [flat(a), flat(a)]
    assert epochs == [flat(b), flat(b)] and epochs[0] != epochs[1] and epochs[0] != flat(c)
    assert sorted(epochs[0]) == list(range(50))
    assert torch.equal(state, torch.get_rng_state())


def test_manual_seed_repeats_the_shuffle_even_across_a_build(path):
    reader = CachedReader(DataLoader(range(50), 7), path, shuffle=True)
    torch.manual_seed(0)
    first, second = flat(reader), flat(reader)
    torch.manual_seed(0)
    assert flat(reader) == first != second


def test_loop_reshuffles_whole_epochs(path):
    reader = CachedReader(range(20), path, 8, shuffle=True, loop=True, seed=0)
    batches = list(islice(reader, 6))
    assert len(reader) == 3 and [len(batch) for batch in batches] == [8, 8, 4] * 2
    assert sorted(flat(batches[:3])) == sorted(flat(batches[3:])) == list(range(20))
    assert flat(batches[:3]) != flat(batches[3:])


def test_shuffle_keeps_fields_together(path):
    samples = [(i, str(i), [i] * i) for i in range(30)]
    seen = [row for batch in CachedReader(samples, path, 7, shuffle=True) for row in zip(*batch)]
    assert sorted((int(i), text, tokens.tolist()) for i, text, tokens in seen) == samples


def test_changing_a_batch_leaves_the_cache(path):
    reader = CachedReader([(1, [1]), (2, [2, 2])], path)
    for fixed, ragged in reader:
        fixed.zero_(), ragged[1].zero_()
    ((fixed, ragged),) = reader
    assert fixed.tolist() == [1, 2] and ragged[1].tolist() == [2, 2]


def test_open_reader_can_be_pickled(path):
    reader = CachedReader(range(3), path)
    reader.build_cache()
    assert flat(pickle.loads(pickle.dumps(reader))) == [0, 1, 2]


# Samples


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "uint64", "float16", "bfloat16", "float8_e4m3fn", "complex32", "complex128"]
)
def test_dtypes_come_back_bit_for_bit(path, dtype):
    data = (torch.rand(4, 2, 3) * 3).floor().to(getattr(torch, dtype))
    samples = [(row.T, row[0, 0], row[: i % 3]) for i, row in enumerate(data)]
    ((fixed, scalar, ragged),) = CachedReader(samples, path)
    for got, expected in [(fixed, data.mT), (scalar, data[:, 0, 0]), (ragged[2], data[2])]:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert torch.equal(got.view(torch.uint8), expected.contiguous().view(torch.uint8))


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (torch.tensor([1j]).conj(), torch.tensor([-1j])),
        (torch.ones(2, requires_grad=True) * 2, torch.tensor([2.0, 2.0])),
        (np.array([1, 2], ">i4")[::-1], torch.tensor([2, 1], dtype=torch.int32)),
        (np.asfortranarray([[1, 2], [3, 4]]), torch.tensor([[1, 2], [3, 4]])),
        (np.float32(0.5), torch.tensor(0.5)),
        ([[1, 0.1]], torch.tensor([[1, 0.1]], dtype=torch.float64)),
        (2**63 - 1, torch.tensor(2**63 - 1)),
        (torch.zeros(2, 0), torch.zeros(2, 0)),
    ],
)
def test_bare_samples(path, sample, expected):
    assert_close(list(CachedReader([sample], path)), [expected[None]], rtol=0, atol=0)


def test_structure_is_kept(path):
    one = {"a": Pair(1, (2,)), 0: [torch.tensor(3), "s"], "../b": {}}
    (batch,) = CachedReader([one, UserDict(reversed(one.items()))], path)
    assert repr(batch) == (
        "{'a': Pair(left=tensor([1, 1]), right=(tensor([2, 2]),)), "
        "0: [tensor([3, 3]), ['s', 's']], '../b': {}}"
    )


@pytest.mark.parametrize(
    "texts",
    [["", ""], ["a\0", "é😀\n", "\udcff"], [b"\xff\0", b""], [[], [], ["a", ""], []], [np.str_("a")]],
)
def test_text_comes_back_as_lists(path, texts):
    assert list(CachedReader(texts, path)) == [texts]


def test_field_that_varies_anywhere_is_a_list_everywhere(path, capsys):
    samples = [[], torch.tensor([]), [1, 2], [3, 4], [5]]
    batches = list(CachedReader(samples, path, 2))
    assert [[t.tolist() for t in batch] for batch in batches] == [[[], []], [[1, 2], [3, 4]], [[5]]]
    assert {t.dtype for batch in batches for t in batch} == {torch.int64}
    assert "sample varies in length" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("good", "bad", "kind", "message"),
    [
        (1, 0.5, ValueError, "Sample 2: sample['x'] is float64 (), but in sample 0 it is int64 ()."),
        (torch.ones(2, 3), torch.ones(2, 4), ValueError, "Sample 2: sample['x'] is float32 (2, 4), but"),
        (1, [1], ValueError, "Sample 2: sample['x'] is int64 (1,), but"),
        (1, [], ValueError, "Sample 2: sample['x'] is float64 (0,), but"),
        ("a", [], ValueError, "but in sample 0 it is str."),
        ((1, 2), (1,), ValueError, "Sample 2 lacks sample['x'][1], unlike sample 0."),
        ({"a": 1}, {"a": 1, "b": 2}, ValueError, "Sample 2 has sample['x']['b'], unlike sample 0."),
        (1, None, TypeError, "Sample 2: sample['x'] is None, which a cache cannot hold."),
        (1, {1}, TypeError, "Sample 2: sample['x'] is of type set"),
        (1, {(0, 1): 1}, TypeError, "Sample 2: sample['x'] has the key (0, 1)"),
        ([1], [2**63, -1], ValueError, "Sample 2: sample['x'] has an integer too large"),
        ([[1]], [[1], [2, 3]], ValueError, "Sample 2: sample['x'] holds lists of unequal length"),
        (1, np.array([None]), TypeError, "Sample 2: sample['x'] has numpy dtype object"),
        (1, np.ma.array([1], mask=True), TypeError, "Sample 2: sample['x'] is a masked array"),
        (1, torch.eye(2).to_sparse(), TypeError, "Sample 2: sample['x'] is a sparse"),
    ],
)
def test_misfit_is_named_by_index_and_field(path, good, bad, kind, message):
    reader = CachedReader([{"x": good}, {"x": good}, {"x": bad}], path)
    with raises(kind, message):
        reader.build_cache()
    assert not reader.has_cache() and not list(path.glob("columns-*"))


# Sources


def test_workers_share_the_reading_and_keep_the_order(path):
    ((index, worker),) = CachedReader(WhoRead(), path, 300, workers=2)
    assert index.tolist() == list(range(300)) and set(worker.tolist()) == {0, 1}


def test_misfit_in_a_worker_is_named(path):
    with raises(TypeError, "Sample 70: sample[0] is None"):
        CachedReader([(1,)] * 70 + [(None,)], path, workers=1).build_cache()


def test_workers_do_not_repeat_a_stream(path):
    with pytest.warns(UserWarning, match="workers=2 is ignored"):
        assert flat(CachedReader(Stream(), path, workers=2)) == list(range(7))


def test_source_may_reuse_its_buffer(path):
    buffer = torch.zeros(())
    assert flat(CachedReader((buffer.add_(1) for _ in range(3)), path)) == [1, 2, 3]


def test_spent_generator_does_not_empty_the_cache(path):
    reader = CachedReader((i for i in range(3)), path)
    assert flat(reader) == flat(reader) == [0, 1, 2]
    with raises(ValueError, "The source gave no samples"):
        reader.build_cache(overwrite=True)
    assert flat(reader) == [0, 1, 2]


def test_half_read_iterator_is_refused(path):
    source = iter([1, None, 3])
    with pytest.raises(TypeError):
        CachedReader(source, path).build_cache()
    with raises(ValueError, "its first samples are gone"):
        CachedReader(source, path).build_cache()


@pytest.mark.parametrize("batch_size", [None, 1, 2, 3, 4])
def test_dataloader_is_taken_apart(path, batch_size):
    samples = [(torch.full((3,), i), str(i), {"y": i}) for i in range(8)]
    ((x, text, extra),) = CachedReader(DataLoader(samples, batch_size), path)
    assert x.tolist() == [[i] * 3 for i in range(8)] and extra["y"].tolist() == list(range(8))
    assert text == list("01234567")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        (DataLoader(Stream(), 3), list(range(7))),
        (DataLoader(range(7), 3, drop_last=True), list(range(6))),
        (DataLoader(range(7), 2, sampler=[5, 1, 1]), [5, 1, 1]),
        (DataLoader(range(7), batch_sampler=[[6], [0, 2]]), [6, 0, 2]),
        (DataLoader(range(7), 3, collate_fn=list), list(range(7))),
    ],
)
def test_dataloader_settings_are_followed(path, loader, expected):
    for _ in ("build", "reuse, with no warning about the length"):
        assert flat(CachedReader(loader, path)) == expected


@pytest.mark.parametrize("batch_size", [2, 3])
@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: ([x for x, _ in samples], torch.tensor([y for _, y in samples])),
        lambda samples: tuple(zip(*samples)),
    ],
)
def test_custom_collate_with_lists(path, collate, batch_size):
    samples = [(torch.ones(i + 1), i) for i in range(5)]
    ((x, y),) = CachedReader(DataLoader(samples, batch_size, collate_fn=collate), path)
    assert [len(t) for t in x] == [1, 2, 3, 4, 5] and y.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (pad_sequence, "into 3 samples: batch has shape (5, 3)."),
        (lambda samples: {"x": torch.stack(samples), "longest": 5}, "batch['longest'] is a single int."),
        (lambda samples: [x[:3] for x in samples], "could be samples or fields"),
    ],
)
def test_batch_without_clear_rows_is_refused(path, collate, message):
    with raises(ValueError, message):
        CachedReader(DataLoader([torch.ones(5)] * 6, 3, collate_fn=collate), path).build_cache()


def test_list_of_samples_from_a_stream_is_not_transposed(path):
    data = torch.arange(24).view(8, 3)
    loader = DataLoader(Stream(data), 4, collate_fn=list, num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert_close(list(CachedReader(loader, path)), [data])
    assert loader.collate_fn is list


def test_source_that_stops_early_in_a_worker_is_not_cached(path):
    with raises(RuntimeError, "The source raised StopIteration at sample 0."):
        CachedReader(Stops(), path, workers=1).build_cache()


def test_tensor_dataset_gives_tuples(path):
    x, y = torch.randn(5, 2), torch.arange(5)
    (batch,) = CachedReader(TensorDataset(x, y), path)
    assert type(batch) is tuple
    assert_close(batch, (x, y))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"source": "data.csv"}, TypeError, "not str."),
        ({"source": {"x": [1]}}, TypeError, "zip them into samples"),
        ({"source": flat}, TypeError, "call it first"),
        ({"source": Dataset()}, TypeError, "Give the Dataset a __len__"),
        ({"source": []}, ValueError, "The source gave no samples"),
        ({"source": [{}]}, ValueError, "Sample 0 has no fields"),
        ({"path": None}, TypeError, "path must be a str or a Path"),
        ({"path": ""}, ValueError, "path is empty"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1, not 0."),
        ({"batch_size": 2.0}, TypeError, "batch_size must be an integer, not 2.0."),
        ({"workers": -1}, ValueError, "workers must be at least 0"),
        ({"seed": "a"}, TypeError, "seed must be an integer"),
    ],
)
def test_bad_arguments(path, arguments, kind, message):
    with raises(kind, message):
        CachedReader(**{"source": [1], "path": path, **arguments}).build_cache()
