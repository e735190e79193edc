"""Lengths and keys that are named as a column of the files."""

import pickle
import shutil

import numpy as np
import pytest

from evenfeed import (
    Buckets,
    ConfigError,
    FileError,
    JsonLines,
    Loader,
    Packed,
    Parquet,
    Ranges,
    SampleError,
    TokenBudget,
)
from evenfeed.sources.tokenizing import Tokenizing
from tests.files.test_packed import documents, rows_of, segments
from tests.files.writing import write_json_lines, write_parquet
from tests.support import take

LENGTHS = np.random.default_rng(0).integers(1, 30, 120)
SAMPLES = [{**each, "n": len(each["input_ids"])} for each in documents(LENGTHS)]


@pytest.fixture(params=["parquet", "jsonl"])
def files(request, tmp_path):
    kinds = {"parquet": (write_parquet, Parquet), "jsonl": (write_json_lines, JsonLines)}
    write, kind = kinds[request.param]
    (tmp_path / "data").mkdir()
    for number in range(3):
        write(tmp_path / f"data/{number}.{request.param}", SAMPLES[number * 40 : number * 40 + 40])
    return kind(tmp_path / "data", lanes=None, cache_dir=tmp_path / "cache")


def selections(files):
    from torch.utils.data import Subset

    ids = np.random.default_rng(0).permutation(120)[:50]
    return [
        (files, LENGTHS),
        (Ranges(files, [70, 3], [110, 50]), np.hstack([LENGTHS[70:110], LENGTHS[3:50]])),
        (Subset(files, ids.tolist()), LENGTHS[ids]),
    ]


@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_packed_measures_nothing_and_has_the_rows_and_states_of_measured_lengths(files, strategy):
    calls = []

    def tokens(sample):
        calls.append(0)
        return sample["input_ids"]

    for dataset, _ in selections(files):
        calls.clear()
        options = {"strategy": strategy, "eos_id": 0}
        named = Loader(Packed(dataset, 32, tokens=tokens, lengths="n", **options), 4, shuffle=True)
        assert not calls
        measured = Loader(Packed(dataset, 32, **options), 4, shuffle=True)
        take(measured, 1)
        state = measured.state_dict()
        for loader in (named, measured):
            loader.load_state_dict(state)
        assert list(map(segments, rows_of(named))) == list(map(segments, rows_of(measured)))


def test_a_copy_of_packed_reads_the_column_again_if_the_cache_is_gone(files, tmp_path):
    rows = Packed(files, 32, lengths="n")
    expected = list(map(segments, rows))
    pickled = pickle.dumps(rows)
    shutil.rmtree(tmp_path / "cache")
    assert list(map(segments, pickle.loads(pickled))) == expected


@pytest.mark.parametrize("build", [lambda n: TokenBudget(n, 256), lambda n: Buckets(n, 4)])
def test_one_batching_by_a_column_serves_each_loader_as_its_values_would(files, build):
    def steps(loader):
        return [(step.ids.tolist(), step.spec, step.global_tokens) for _, step in loader.steps()]

    named = build("n")
    assert "column 'n'" in repr(named)
    for dataset, lengths in selections(files):
        loaders = [
            Loader(dataset, batching=batching, shuffle=True, collate_fn=len)
            for batching in (named, build(lengths))
        ]
        assert loaders[0].state_dict() == loaders[1].state_dict()
        assert steps(loaders[0]) == steps(loaders[1])


def test_a_column_that_cannot_serve_is_named(files, tmp_path):
    with pytest.raises(FileError, match="'length'"):
        Packed(files, 32, lengths="length")
    for dataset in (SAMPLES, Packed(files, 32)):
        with pytest.raises(ConfigError, match=r"'n' is taken for the name of a column.* Pass the"):
            Packed(dataset, 32, lengths="n")
        with pytest.raises(ConfigError, match="'n' is taken for the name of a column"):
            Loader(dataset, batching=TokenBudget("n", 256))

    write_json_lines(tmp_path / "a.jsonl", [{"input_ids": [1, 2], "n": 1, "score": 0.5}])
    with pytest.raises(ConfigError, match="score must be a list of integers"):
        Packed(JsonLines(tmp_path / "a.jsonl"), 8, lengths="score")
    with pytest.raises(SampleError, match=r"has 2 tokens, not 1\. Correct lengths="):
        list(Loader(Packed(JsonLines(tmp_path / "a.jsonl"), 8, lengths="n"), 1))


def test_a_column_of_tokens_is_read_as_arrays_unless_the_callers_code_sees_it(
    tmp_path, monkeypatch
):
    class Ended(Parquet):
        def read(self, ids, epochs=0):
            return ({"input_ids": each["input_ids"] + [0]} for each in super().read(ids, epochs))

    def types_read(dataset, **options):
        seen.clear()
        list(Packed(dataset, 32, **options))
        return set(seen)

    def noting(self, samples, names):
        seen.extend(type(sample["input_ids"]) for sample in samples)
        return try_each(self, samples, names)

    seen = []
    try_each = Tokenizing.try_each
    monkeypatch.setattr(Tokenizing, "try_each", noting)
    write_parquet(tmp_path / "a.parquet", SAMPLES)
    files = Parquet(tmp_path)
    assert types_read(files) == types_read(Ranges(files, [5], [9])) == {np.ndarray}
    assert types_read(files, tokens=dict) == types_read(Ended(tmp_path)) == {list}
    assert type(files[0]["input_ids"]) is list
