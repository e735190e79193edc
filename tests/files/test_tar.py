"""No member of a tar file is lost or misnamed without a word."""

import gc
import io
import subprocess
import tarfile

import pytest

from evenfeed import FileError, Loader, SampleError, Tar
from evenfeed.errors import DamagedError
from evenfeed.sources.files.store import OpenFile
from tests.files.writing import write_tar
from tests.support import real_rows


def archive(keys, blocking=20, size=1500):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for key in keys:
            info = tarfile.TarInfo(f"{key}.txt")
            info.size = size
            tar.addfile(info, io.BytesIO(b"x" * size))
        end = tar.offset + 1024
    return sink.getvalue()[:end] + bytes(-end % (512 * blocking))


def saved(tmp_path, data):
    (tmp_path / "a.tar").write_bytes(data)
    return Tar(tmp_path / "a.tar")


@pytest.mark.parametrize("blocking", [1, 2, 10, 20, 64, 128, 512, 2048])
def test_an_archive_of_any_usual_blocking_is_read(tmp_path, blocking):
    for count in (1, 9, 10, 70):
        assert len(saved(tmp_path, archive(range(count), blocking))) == count


@pytest.mark.parametrize("blocking", [1, 20])
def test_archives_can_be_joined(tmp_path, blocking):
    for counts in ([3, 9], [10, 1, 70]):
        parts = [archive(range(100 * n, 100 * n + k), blocking) for n, k in enumerate(counts)]
        assert len(saved(tmp_path, b"".join(parts))) == sum(counts)


def test_padding_that_may_hide_members_is_refused_with_both_causes(tmp_path):
    with pytest.raises(FileError, match=r"unfinished download.*`tar -b`") as error:
        len(saved(tmp_path, archive([1], 100)))
    assert "damaged" not in str(error.value)


def test_archives_of_different_writers_can_be_joined(tmp_path):
    parts = [archive([1, 2], 1), archive([]), archive([3], 20), archive([4, 5], 1)]
    assert len(saved(tmp_path, parts[0] + parts[2] + parts[3])) == 5
    assert len(saved(tmp_path, parts[2] + parts[3] + archive([6], 128))) == 4
    assert len(saved(tmp_path, parts[1] + parts[2])) == 1


@pytest.mark.parametrize("blocking", [1, 20])
@pytest.mark.parametrize(
    ("start", "stop"),
    [(0, 2048), (4096, 8192), (6144, 8192), (9000, 65536), (2048, 2560), (50_000, None), (0, None)],
)
def test_zeros_in_place_of_members_are_damage(tmp_path, blocking, start, stop):
    data = bytearray(archive(range(101), blocking))
    data[start:stop] = bytes(len(data[start:stop]))
    with pytest.raises(DamagedError, match=r"a.tar (has zeros from byte|is damaged)"):
        len(saved(tmp_path, data))


def test_zeros_that_begin_within_a_member_are_not_the_padding_of_a_large_record(tmp_path):
    data = archive(range(3), 128, size=15_000)
    with pytest.raises(DamagedError, match="has zeros from byte"):
        len(saved(tmp_path, data[:20_000].ljust(len(data), b"\0")))


def test_a_long_name_that_zeros_follow_is_damage(tmp_path):
    write_tar(tmp_path / "a.tar", [("a.txt", b"a"), ("b" * 200 + ".txt", b"b")])
    with pytest.raises(DamagedError, match="header at byte 1,024"):
        len(saved(tmp_path, (tmp_path / "a.tar").read_bytes()[:2048].ljust(10240, b"\0")))


def test_a_global_header_as_git_writes_is_no_sample(tmp_path):
    write_tar(tmp_path / "a.tar", [("a.txt", b"a")], pax_headers={"comment": "abc"})
    assert list(Tar(tmp_path)) == [{"__key__": "a", "txt": b"a"}]


def test_huge_headers_are_refused_unread_and_are_not_called_damaged(tmp_path):
    info = tarfile.TarInfo("a")
    info.type = tarfile.XHDTYPE
    info.size = 3 << 30
    with pytest.raises(FileError, match="more than 16 MiB of headers") as error:
        len(saved(tmp_path, info.tobuf()))
    assert not isinstance(error.value, DamagedError)


@pytest.mark.parametrize(
    "flags", [["--format=gnu"], ["--format=pax"], ["--format=pax", "--sparse-version=0.1"]]
)
def test_a_sparse_member_fails_as_one_sample(tmp_path, flags):
    names = ["a.n", "a.npy", "a.txt", "b.n", "b.npy", "b.txt"]
    for name in names:
        (tmp_path / name).write_text(name)
    with (tmp_path / "a.npy").open("wb") as file:
        for part in range(30):
            file.seek(part << 18)
            file.write(b"x" * 600)
    subprocess.run(["tar", "--sparse", *flags, "-cf", "a.tar", *names], cwd=tmp_path, check=True)
    source = Tar(tmp_path / "a.tar")
    assert len(source) == 2
    assert source[1] == {"__key__": "b", "n": b"b.n", "npy": b"b.npy", "txt": b"b.txt"}
    with pytest.raises(ValueError, match=r"^a.npy in .* sparse"):
        source[0]


@pytest.mark.parametrize("title", ["Song 2.0 (Radio Edit)", "Mr. Sandman"])
def test_a_dot_in_a_key_fails_that_sample_by_name(tmp_path, title):
    titles = ["first", title, "last"]
    members = [(f"{key}.{end}", b"%d" % n) for n, key in enumerate(titles) for end in ("n", "mp3")]
    write_tar(tmp_path / "a.tar", members)
    with pytest.raises(SampleError, match=r"\.n in .* has a dot before its suffix") as error:
        Loader(Tar(tmp_path), 3).peek()
    assert title in str(error.value)
    loader = Loader(Tar(tmp_path), 3, on_error="skip", transform=lambda s, _: {"n": int(s["n"])})
    assert real_rows(loader, "n") == [0, 2]


def test_a_field_that_a_dot_in_its_key_has_renamed_is_explained(tmp_path):
    write_tar(tmp_path / "a.tar", [(f"{key}.n", b"1") for key in ("first", "song_2.0", "last")])
    options = {"transform": lambda sample, _: {"n": int(sample["n"])}}
    with pytest.raises(SampleError, match=r"fields of song_2 are .*0\.n.*ends at the first dot"):
        Loader(Tar(tmp_path), 3, **options).peek()
    assert real_rows(Loader(Tar(tmp_path), 3, on_error="skip", **options), "n") == [1, 1]


def test_fields_may_have_dots(tmp_path):
    names = ["a.jpg", "a.txt", "b.jpg", "b.seg.jpg", "c.0.jpg", "c.1.jpg", "c.txt"]
    names += ["e.left.jpg", "e.right.jpg", "f.jpg"]
    notes = [(f"{folder}/README", b"Notes") for folder in range(20)]
    write_tar(tmp_path / "a.tar", [(name, b"") for name in names] + notes)
    write_tar(tmp_path / "b.tar", [(name, b"") for name in ("d.left.png", "d.right.png")])
    keys = [f"{each['__key__']}.{field}" for each in Tar(tmp_path) for field in list(each)[1:]]
    assert keys == [*names, "d.left.png", "d.right.png"]


@pytest.mark.parametrize(
    "names", [["1", "2"], ["1", "1.json"], ["a.jpg", *"123456789"]], ids=["all", "a field", "many"]
)
def test_data_without_suffixes_is_not_passed_over(tmp_path, names):
    write_tar(tmp_path / "a.tar", [(name, b"data") for name in names])
    with pytest.raises(FileError, match="have no suffix"):
        len(Tar(tmp_path))


def test_indexing_leaves_the_garbage_collector_no_object_for_each_sample(tmp_path, monkeypatch):
    def tell(stream):
        counts.append(gc.get_count()[0])
        return 0

    counts = []
    # The pass asks for its position every now and then.
    monkeypatch.setattr(OpenFile, "tell", tell)
    gc.disable()
    try:
        assert len(saved(tmp_path, archive(range(4096), size=1))) == 4096
    finally:
        gc.enable()
    assert counts[-1] - counts[0] < 300
