"""Files in a bucket give what the same files on a disk give, also through an outage."""

import json
import threading

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.corpus import finish_reading_ahead
from evenfeed import FileError, JsonLines, Loader, Mix, Packed, Parquet, Scan
from evenfeed.sources.files import store
from evenfeed.tools import main
from evenfeed.torch import DataLoader
from tests.files.writing import FORMATS, open_corpus, stored_ids, write_corpus, write_json_lines
from tests.services.meter import Meter
from tests.support import flat, take, through_json


@pytest.fixture(scope="module")
def local(server, tmp_path_factory):
    """Each format has a folder of its name, here and in the bucket."""
    root = tmp_path_factory.mktemp("local")
    for suffix in FORMATS:
        server.upload(write_corpus(root / suffix, suffix), f"bucket/{suffix}")
    return root


def ids_of(batches):
    return [stored_ids(batch) for batch in batches]


@pytest.mark.parametrize("suffix", FORMATS)
def test_forked_workers_read_a_bucket_as_they_do_a_disk(server, local, suffix):
    expected = ids_of(Loader(open_corpus(local / suffix, suffix), 100, shuffle=True))
    assert sorted(flat(expected)) == list(range(4000))
    source = open_corpus(server.url(f"bucket/{suffix}/*.{suffix}"), suffix)
    # This opens connections, which the workers inherit and must not use.
    source[0]
    with Loader(source, 100, shuffle=True, num_workers=4) as loader:
        assert ids_of(loader) == expected


def test_spawned_workers_keep_the_endpoint_and_keys(server, local):
    source = Parquet("bucket/parquet", filesystem=server.filesystem())
    with DataLoader(source, 100, num_workers=1, multiprocessing_context="spawn") as loader:
        assert flat(ids_of(loader)) == list(range(4000))


def test_folders_patterns_braces_and_lists_name_the_same_files(server, local):
    expected = [f"s3://bucket/jsonl/part-{number:03}.jsonl" for number in range(8)]
    for path in ("jsonl", "jsonl/", "**/part-00?.jsonl", "jsonl/part-{000..007}.jsonl"):
        assert JsonLines(server.url(f"bucket/{path}")).files == expected
    assert JsonLines(expected, filesystem=server.filesystem()).files == expected


def test_a_state_from_the_disk_resumes_a_packed_mixture_from_the_bucket(server, local):
    def loader(place, **options):
        files = {"a": Parquet(place("parquet")), "b": JsonLines(place("jsonl.zst"))}
        rows = {
            name: Packed(data, 16, tokens=lambda sample: [sample["id"]] * (1 + sample["id"] % 9))
            for name, data in files.items()
        }
        return Loader(Mix(rows, [3, 1], 640), global_batch_size=32, shuffle=True, **options)

    first = loader(local.joinpath)
    batches = iter(first)
    take(batches, 7)
    second = loader(lambda path: server.url(f"bucket/{path}"), rank=1, world_size=2, num_workers=2)
    second.load_state_dict(through_json(first.state_dict()))
    expected = [batch["input_ids"][16:].tolist() for batch in batches]
    with second:
        assert [batch["input_ids"].tolist() for batch in second] == expected


def test_plan_names_the_object_of_each_sample(server, local, capsys):
    assert main(["plan", server.url("bucket/parquet"), "--batch-size=2", "--update=250"]) == 0
    assert "501: s3://bucket/parquet/part-001.parquet, row 1\n" in capsys.readouterr().out


def test_a_wrong_path_or_key_is_reported_without_retries(server, local):
    for path in ("bucket/nothing", "bucket/jsonl/*.txt", "no-such-bucket/jsonl"):
        with pytest.raises(FileError, match=f"no file at s3://{path[:12]}"):
            JsonLines(server.url(path))
    with pytest.raises(FileError, match=r"(?s)could not be read: .*permissions") as error:
        JsonLines("bucket/jsonl", filesystem=server.filesystem(secret_key="not-the-secret"))
    assert "not-the-secret" not in str(error.value)


def test_a_replaced_object_is_an_error_in_mid_epoch_and_is_indexed_again(server, tmp_path):
    def upload(text):
        write_json_lines(tmp_path / "a.jsonl", [{"text": text}] * 1000)
        server.upload(tmp_path, "bucket/replaced")

    upload("old")
    old = JsonLines(server.url("bucket/replaced"))
    upload("longer")
    with pytest.raises(FileError, match=r"s3://bucket/replaced/a\.jsonl has been changed"):
        Loader(old, 10, on_error="skip").peek()
    assert JsonLines(server.url("bucket/replaced"))[999] == {"text": "longer"}


def test_an_epoch_outlasts_a_restart_of_the_server(server, local, monkeypatch):
    expected = ids_of(Loader(Parquet(local / "parquet", lanes=4), 40, shuffle=True))
    # Without a cache nothing is fetched ahead, so the rest of the epoch needs the server.
    source = Parquet(server.url("bucket/parquet"), lanes=4, cache_bytes=0)
    with (
        Loader(source, 40, shuffle=True, num_workers=2) as patient,
        Loader(source, 40, shuffle=True) as impatient,
    ):
        batches, other_batches = iter(patient), iter(impatient)
        seen, other_seen = ids_of(take(batches, 20)), ids_of(take(other_batches, 20))
        server.kill()
        restart = threading.Timer(1, server.start)
        try:
            # The workers have been forked, so this shortens only the wait of this process.
            with monkeypatch.context() as patch:
                patch.setattr(store, "SECONDS_TO_RETRY_READS", 0)
                with pytest.raises(FileError, match=r"s3://bucket/parquet/.* could not be read"):
                    other_seen.extend(map(stored_ids, other_batches))
        finally:
            restart.start()
        assert seen + ids_of(batches) == expected
        restart.join()
        assert other_seen + ids_of(impatient) == expected


def test_a_pattern_takes_a_folder_of_spark_and_refuses_a_delta_table(server, local, tmp_path):
    server.upload(local / "parquet", "bucket/lake/spark.parquet")
    server.upload(local / "parquet", "bucket/lake")
    assert len(Parquet(server.url("bucket/lake/*.parquet"))) == 8000

    (tmp_path / "0.json").write_text("{}")
    server.upload(tmp_path, "bucket/lake/_delta_log")
    for path in ("lake", "lake/*.parquet", "lake/spark.parquet"):
        with pytest.raises(FileError, match="Delta table at s3://bucket/lake,"):
            Parquet(server.url(f"bucket/{path}"))


def test_keys_in_a_url_reach_spawned_workers_and_no_name(server, local, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    # Any character may be escaped, as a slash must be.
    source = Parquet(server.url("dummy:dummy%73ecret@bucket/parquet"))
    assert source.files[0] == "s3://bucket/parquet/part-000.parquet"
    with DataLoader(source, 100, num_workers=1, multiprocessing_context="spawn") as loader:
        assert flat(ids_of(loader)) == list(range(4000))


def test_a_scans_first_batch_reads_only_the_start_of_a_file_for_each_lane(server, tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "data").mkdir()
    for number in range(12):
        lines = (json.dumps({"id": number, "text": rng.bytes(1000).hex()}) for _ in range(6000))
        with pa.output_stream(tmp_path / f"data/{number:02}.jsonl.zst") as file:
            file.write("\n".join(lines).encode())
    server.upload(tmp_path / "data", "bucket/scanned")

    def first_batch(files):
        rows = Packed(Scan(files, lanes=4), 16, tokens=lambda sample: [sample["id"]] * 5)
        return next(iter(Loader(rows, 8, shuffle=True)))["input_ids"].tolist()

    with Meter(server.ports["s3"]) as meter:
        files = JsonLines(meter.url("bucket/scanned/*.zst"), cache_dir=tmp_path / "cache")
        assert not [path for _, path in meter.requests if path.endswith(".zst")]
        batch = first_batch(files)
        finish_reading_ahead()
    assert batch == first_batch(JsonLines(tmp_path / "data"))
    assert len({path for _, path in meter.requests if path.endswith(".zst")}) == 4
    # Each file has over 6 MB, and its first block of 2 MiB ends in its second MiB.
    assert sum(meter.sizes) < 4 * 2.5 * 2**20
    assert len(meter.requests) < 4 * 12
