"""Parquet, tar and token files."""

import datetime
import io
import subprocess
import tarfile

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from evenfeed import ConfigError, FileError, Loader, Parquet, SampleError, Tar, Tokens
from evenfeed.sources.files import row_groups
from tests.files.writing import write_parquet, write_tar
from tests.support import flat, real_rows


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type = kind
    info.linkname = "x" * 150 if kind != tarfile.DIRTYPE else ""
    return info


class TestParquet:
    @pytest.mark.filterwarnings("ignore:.* are empty")
    def test_nested_and_reordered_columns_give_the_rows_that_were_written(self, tmp_path):
        day = datetime.date(2020, 1, 2)
        rows = [{"n": n, "meta": {"tags": ["a"] * n, "day": day}, "raw": b"\xff"} for n in range(6)]
        rows[1]["meta"] = None
        write_parquet(tmp_path / "a.parquet", rows[:3], row_group_size=2)
        write_parquet(tmp_path / "b.parquet", [dict(reversed(row.items())) for row in rows[3:]])
        write_parquet(tmp_path / "c.parquet", [])
        (tmp_path / "d.parquet").touch()
        source = Parquet(tmp_path)
        assert list(source) == rows
        assert list(source[5]) == ["n", "meta", "raw"]
        assert list(Parquet(tmp_path, columns=["raw", "n"])[5].items()) == [
            ("raw", b"\xff"),
            ("n", 5),
        ]
        assert Parquet(tmp_path, columns="meta.tags")[2] == {"meta": {"tags": ["a", "a"]}}

    def test_one_huge_row_group_is_decoded_in_parts_and_shuffled_whole(self, tmp_path, monkeypatch):
        monkeypatch.setattr(row_groups, "_PART_BYTES", 4000)
        kinds = pyarrow.array([f"kind {n // 100}" for n in range(5000)]).dictionary_encode()
        parquet.write_table(
            pyarrow.table({"n": range(5000), "kind": kinds}), tmp_path / "a.parquet"
        )
        batches = list(Loader(Parquet(tmp_path), 100, shuffle=True))
        rows = flat(zip(batch["n"].tolist(), batch["kind"], strict=True) for batch in batches)
        assert sorted(rows) == [(n, f"kind {n // 100}") for n in range(5000)]
        assert len(set(batches[0]["kind"])) > 35

    def test_a_column_that_one_file_lacks_is_refused(self, tmp_path):
        write_parquet(tmp_path / "a.parquet", [{"text": "a"}])
        write_parquet(tmp_path / "b.parquet", [{"texts": "b"}])
        with pytest.raises(FileError, match=r"b.parquet has no column 'text'.*\['texts'\]"):
            len(Parquet(tmp_path, columns=["text"]))

    def test_damage_names_the_file_and_place_and_costs_only_its_row_group(self, tmp_path):
        path = tmp_path / "a.parquet"
        write_parquet(path, [{"n": n} for n in range(400)], row_group_size=200)
        data = bytearray(path.read_bytes())
        start = parquet.read_metadata(path).row_group(1).column(0).dictionary_page_offset
        data[start : start + 30] = b"\xff" * 30
        path.write_bytes(data)
        with pytest.raises(FileError, match=r"a.parquet .* damaged in row group 1"):
            list(Loader(Parquet(path), 10))
        assert real_rows(Loader(Parquet(path), 10, on_error="skip"), "n") == list(range(200))
        path.write_bytes(data[:-20])
        with pytest.raises(FileError, match=r"a.parquet .* cut short or damaged in its footer"):
            len(Parquet(path))


class TestTar:
    @pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
    @pytest.mark.parametrize("mode", ["w", "w:gz"])
    @pytest.mark.filterwarnings("ignore:.* are empty")
    def test_members_make_samples_as_in_webdataset(self, tmp_path, form, mode):
        long = "d" * 90 + "/" + "é" * 30
        members = [
            special("v1.2", tarfile.DIRTYPE),
            ("README", b"no sample"),
            ("v1.2/._a.jpg", b"resource fork"),
            ("v1.2/a.JPG", b"image"),
            ("v1.2/._a.seg.png", b"resource fork"),
            ("v1.2/a.seg.png", bytes(1024)),
            ("v1.2/.DS_Store", b"x"),
            ("__MACOSX/v1.2/b.jpg", b"x"),
            (f"{long}.jpg", b""),
            (f"{long}.cls", b"7"),
        ]
        write_tar(tmp_path / "a.tar", members, mode, format=form)
        write_tar(tmp_path / "empty.tar", [])
        (tmp_path / "nothing.tar").touch()
        assert list(Tar(tmp_path)) == [
            {"__key__": "v1.2/a", "jpg": b"image", "seg.png": bytes(1024)},
            {"__key__": long, "jpg": b"", "cls": b"7"},
        ]

    @pytest.mark.parametrize("flags", ["--format=gnu", "--format=posix", "--format=v7", "--zstd"])
    def test_what_the_tar_command_writes_is_read_also_when_joined(self, tmp_path, flags):
        (tmp_path / "in").mkdir()
        for name in ("b.txt", "a.txt", "a.cls"):
            (tmp_path / "in" / name).write_text(name)
        command = ["tar", "--sort=name", flags.replace("--zstd", "--format=gnu"), "-c", "in"]
        data = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout * 2
        if flags == "--zstd":
            data = pyarrow.compress(data, "zstd", asbytes=True)
        (tmp_path / "a.tar").write_bytes(data)
        first = {"__key__": "in/a", "cls": b"a.cls", "txt": b"a.txt"}
        assert list(Tar(tmp_path / "a.tar")) == [first, {"__key__": "in/b", "txt": b"b.txt"}] * 2

    def test_a_sample_whose_members_are_apart_is_refused(self, tmp_path):
        write_tar(tmp_path / "a.tar", [(name, b"") for name in ("a.jpg", "b.jpg", "a.cls")])
        with pytest.raises(FileError, match=r"a.cls in .* --sort=name"):
            len(Tar(tmp_path))

    def test_a_link_is_a_bad_sample_and_is_not_followed(self, tmp_path):
        write_tar(tmp_path / "a.tar", [("a.txt", b"a"), special("b.txt", tarfile.SYMTYPE)])
        with pytest.raises(SampleError, match=r"b.txt in .* is a link"):
            Loader(Tar(tmp_path), 2).peek()

    @pytest.mark.parametrize(
        ("size", "place"),
        [(600, "within a.txt, which begins at byte 512"), (1536, "at byte 1,536"), (1600, "1,536")],
    )
    def test_a_file_that_is_cut_short_is_refused(self, tmp_path, size, place):
        path = tmp_path / "a.tar"
        write_tar(path, [("a.txt", bytes(1000)), ("b.txt", b"b")])
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(FileError, match=f"a.tar is .*cut short.*{place}"):
            len(Tar(path))

    def test_another_format_and_a_huge_member_are_refused(self, tmp_path):
        (tmp_path / "a.tar").write_bytes(b"text " * 400)
        with pytest.raises(FileError, match="is not a tar file"):
            len(Tar(tmp_path))
        info = tarfile.TarInfo("a.mp4")
        info.size = 9 << 30
        for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
            (tmp_path / "a.tar").write_bytes(info.tobuf(form))
            with pytest.raises(FileError, match=r"a.mp4 .* 9,663,676,416 bytes, more than"):
                len(Tar(tmp_path))

    def test_samples_feed_the_image_loader_with_a_one_line_transform(self, tmp_path):
        from PIL import Image

        from evenfeed.vision import naflex_loader

        members = []
        for n in range(40):
            image = io.BytesIO()
            Image.new("RGB", (40 + n, 60), (n, 0, 0)).save(image, "JPEG")
            members += [(f"{n}.jpg", image.getvalue()), (f"{n}.cls", b"%d" % n)]
        write_tar(tmp_path / "a.tar", members)
        loader = naflex_loader(
            Tar(tmp_path),
            seq_lens=[4, 8],
            global_max_tokens=64,
            seed=0,
            transform=lambda sample, context: (sample["jpg"], int(sample["cls"])),
        )
        seen = flat(targets[step.mask].tolist() for (_, targets), step in loader.steps())
        assert sorted(seen) == list(range(40))


class TestTokens:
    @pytest.mark.parametrize("stride", [None, 3, 7])
    def test_windows_stay_within_their_file_whatever_its_type(self, tmp_path, stride):
        parts = [np.arange(23), np.arange(3), np.arange(70_000, 70_012)]
        for number, (part, dtype) in enumerate(zip(parts, ["<u2", "u1", ">i4"], strict=True)):
            np.save(tmp_path / f"{number}.npy", part.astype(dtype))
        expected = [p[i : i + 4].tolist() for p in parts for i in range(0, len(p) - 3, stride or 4)]
        source = Tokens(tmp_path, 4, stride=stride)
        assert [sample["input_ids"].tolist() for sample in source] == expected
        [(batch, step)] = Loader(source, 100, shuffle=True).steps()
        assert batch["input_ids"].dtype == source[0]["input_ids"].dtype == np.int64
        assert batch["input_ids"].tolist() == [expected[id] for id in step.ids]
        assert step.global_tokens == 4 * len(expected)

    def test_a_file_without_a_header_needs_its_type(self, tmp_path):
        import torch

        np.arange(9, dtype=np.uint16).tofile(tmp_path / "a.bin")
        assert Tokens(tmp_path, 4, dtype=torch.uint16)[1]["input_ids"].tolist() == [4, 5, 6, 7]
        with pytest.raises(FileError, match="Pass the dtype"):
            len(Tokens(tmp_path, 4))
        with pytest.raises(FileError, match=r"ends at byte 18, .* cut short"):
            len(Tokens(tmp_path, 4, dtype="int32"))
        with pytest.raises(ConfigError, match="type of integers"):
            len(Tokens(tmp_path, 4, dtype="float16"))

    def test_the_header_of_llm_c_is_not_taken_for_tokens(self, tmp_path):
        header = np.pad(np.array([20240520, 1, 4], np.int32), (0, 253))
        (tmp_path / "a.bin").write_bytes(header.tobytes() + np.arange(4, dtype="u2").tobytes())
        [sample] = Tokens(tmp_path, 4, dtype="uint16")
        assert sample["input_ids"].tolist() == [0, 1, 2, 3]

    def test_a_table_is_read_only_by_its_rows(self, tmp_path):
        np.save(tmp_path / "a.npy", np.arange(6).reshape(2, 3))
        assert Tokens(tmp_path, 3)[1]["input_ids"].tolist() == [3, 4, 5]
        with pytest.raises(FileError, match="pass length=3"):
            len(Tokens(tmp_path, 2))

    def test_objects_another_type_and_a_short_file_are_refused(self, tmp_path):
        path = tmp_path / "a.npy"
        np.save(path, np.array([[1], [2, 3]], object))
        with pytest.raises(FileError, match="holds object, not integers"):
            len(Tokens(path, 1))
        np.save(path, np.arange(9, dtype=np.int32))
        with pytest.raises(FileError, match="holds int32, and dtype is uint16"):
            len(Tokens(path, 1, dtype=np.uint16))
        path.write_bytes(path.read_bytes()[:-4])
        with pytest.raises(FileError, match="does not make 9 tokens"):
            len(Tokens(path, 1))
