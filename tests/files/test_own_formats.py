"""`Files`, with formats that users write. The suite of the promises has the manual's too."""

import inspect
import json
import pickle
import threading

import pytest

import evenfeed
from evenfeed import ConfigError, FileError, Files, Format, Loader, Packed, Scan
from tests.docs.blocks import blocks_of
from tests.files.writing import counting_filesystem, write_tar
from tests.sources.outside import Text
from tests.support import ROOT, flat, take

LINES = [f"line {n}" for n in range(200)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(LINES[:120]))
    (tmp_path / "b.txt").write_text("\n".join(LINES[120:]) + "\n")
    return tmp_path


def texts(samples):
    return [sample["text"] for sample in samples]


def edited(old, new, **members):
    """The manual's format after an edit of its code, under the same name."""
    code = inspect.getsource(Text)
    assert old in code
    names = {"evenfeed": evenfeed, "__name__": "__main__"}
    exec(code.replace(old, new), names)
    return type("Text", (names["Text"],), {"__module__": "__main__", **members})


def test_the_manual_shows_the_format_that_is_tested():
    code = blocks_of(ROOT / "docs/formats.md")[0].code
    assert code == f"import evenfeed\n\n\n{inspect.getsource(Text)}"
    assert len(code.splitlines()) < 25


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n \n"])
@pytest.mark.parametrize("block_bytes", [1, 7, 100])
def test_text_as_it_is_saved(tmp_path, end, block_bytes):
    lines = ["é", "a\x0cb\u2028c", " x "]
    (tmp_path / "a.txt").write_bytes(end.join(lines).encode("utf-8-sig"))
    assert texts(Files(tmp_path, Text(block_bytes))) == lines


def test_a_remote_block_is_fetched_once_and_the_index_is_kept(folder):
    filesystem = counting_filesystem()
    data = Files(folder, Text(100), filesystem=filesystem)
    assert len(data) == 200
    filesystem.ranges.clear()
    assert sorted(
        flat(texts(batch) for batch in Loader(data, 8, shuffle=True, collate_fn=list))
    ) == sorted(LINES)
    assert filesystem.bytes_read == sum(path.stat().st_size for path in folder.iterdir())
    filesystem.ranges.clear()
    assert texts(Files(folder, Text(100), filesystem=filesystem)) == LINES
    assert not filesystem.ranges


@pytest.mark.slow
def test_spawned_workers(folder):
    from evenfeed.torch import DataLoader

    data = Files(folder, Text(100))
    with DataLoader(data, 50, num_workers=1, multiprocessing_context="spawn") as loader:
        assert flat(batch["text"] for batch in loader) == LINES


def test_a_transform_may_change_a_sample(folder):
    def shout(sample, context):
        sample["text"] += "!"
        return sample["text"]

    loader = Loader(Files(folder, Text()), 200, transform=shout)
    assert list(loader) == list(loader) == [[f"{line}!" for line in LINES]]


class Table(Format):
    """Its header names the columns, and each row is decoded by itself."""

    def index(self, file):
        names = file.readline().decode().split()
        start = file.tell()
        return {"names": names}, [(0, 0, 0), (len(file.readlines()), start, file.size)]

    def decode(self, block):
        return Rows(block)


class Rows:
    def __init__(self, block):
        self.block = block

    def __len__(self):
        return self.block.rows

    def __getitem__(self, row):
        values = self.block.read(4 * row, 4 * row + 4).split()
        return dict(zip(self.block.facts["names"], map(int, values), strict=True))


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_header_and_a_column_of_lengths(tmp_path, is_remote):
    (tmp_path / "table").write_text("id length\n1 3\n2 5\n3 8\n")
    data = Files(tmp_path, Table(), filesystem=counting_filesystem() if is_remote else None)
    assert data.column("length").tolist() == [3, 5, 8]
    rows = Packed(data, 8, tokens=lambda row: [row["id"]] * row["length"], lengths="length")
    assert sorted(sorted(row["input_ids"].tolist()) for row in rows) == [[1] * 3 + [2] * 5, [3] * 8]


@pytest.mark.parametrize("is_remote", [False, True])
def test_reads_keep_to_their_block_and_take_few_requests(tmp_path, is_remote):
    class Halves(Format):
        def index(self, file):
            half = len(file.read()) // 2
            return [(1, 0, half), (1, half, file.size)]

        def decode(self, block):
            return [block.read(-2, 10**9)]

    (tmp_path / "a").write_bytes(b"a" * 200_000 + b"b" * 200_000)
    filesystem = counting_filesystem()
    data = Files(tmp_path, Halves(), filesystem=filesystem if is_remote else None)
    assert list(data) == [b"aa", b"bb"]
    assert len(filesystem.ranges) < 10


ENDING = "7"


class Ending(Text):
    def lines_in(self, data):
        return [line for line in super().lines_in(data) if line.endswith(ENDING)]


class TestEdits:
    @staticmethod
    def first_tokens(data):
        def tokens(row):
            return list(row["text"].encode())

        indexed = Packed(data, 16, tokens=tokens, strategy="concat")
        scanned = Packed(Scan(data, lanes=1), 16, tokens=tokens, strategy="concat")
        firsts = [Loader(rows, 1).peek()["input_ids"][0] for rows in (indexed, scanned)]
        return [bytes(first.tolist()) for first in firsts]

    @pytest.mark.parametrize("is_remote", [False, True])
    def test_of_the_code(self, folder, is_remote):
        options = {"filesystem": counting_filesystem() if is_remote else None}
        before = Files(folder, edited("line", "line")(), **options)
        assert self.first_tokens(before) == [b"line 0line 1line"] * 2
        after = Files(folder, edited('"text": line', '"text": line[3:]')(), **options)
        assert self.first_tokens(after) == [b"e 0e 1e 2e 3e 4e"] * 2
        fewer = Files(folder, edited("line.strip()", 'line.endswith("7")')(), **options)
        assert texts(fewer) == LINES[7::10]

    def test_of_a_setting(self, folder):
        format = Text(10_000)
        large = Files(folder, format)
        format.block_bytes = 100
        assert len(large.blocks.sizes) == 2
        assert len(Files(folder, format).blocks.sizes) > 10

    def test_a_state_outlasts_one_that_keeps_the_blocks(self, folder):
        def loader_of(format):
            return Loader(Files(folder, format), 10, shuffle=True, collate_fn=texts)

        first = loader_of(Text(100))
        take(first, 3)
        mended = loader_of(edited('"text": line', '"text": line.upper()')(100))
        mended.load_state_dict(first.state_dict())
        assert mended.peek() == [text.upper() for text in first.peek()]
        with pytest.raises(evenfeed.StateError):
            loader_of(Text(200)).load_state_dict(first.state_dict())

    def test_code_that_cannot_be_followed_is_cached_only_by_its_version(self, folder, caplog):
        def length(ending, **members):
            path = folder / ".ending"
            path.write_text(ending)
            kind = edited("line.strip()", f"line.endswith(open({str(path)!r}).read())", **members)
            return len(Files(folder, kind()))

        assert [length("7"), length("17")] == [20, 2]
        assert 'version = "1"' in caplog.text
        assert [length("7", version="1"), length("17", version="1")] == [20, 20]
        assert length("17", version="2") == 2

    def test_a_version_does_not_hide_a_setting(self, folder):
        def count_blocks(block_bytes):
            format = edited("line", "line", version="1")(block_bytes)
            format.lock = threading.Lock()
            return len(Files(folder, format).blocks.sizes)

        assert count_blocks(10_000) == 2
        assert count_blocks(100) > 10

    def test_of_a_global_that_a_spawned_worker_lacks(self, folder, monkeypatch):
        data = Files(folder, Ending())
        assert data.listing_name
        with monkeypatch.context() as worker:
            worker.setitem(globals(), "ENDING", "17")
            assert len(pickle.loads(pickle.dumps(data))) == 2
        assert len(data) == 20

    def test_of_a_global_before_the_first_use(self, folder):
        kind = edited("line.strip()", "line.endswith(ENDING)")
        names = kind.lines_in.__globals__
        names["ENDING"] = "7"
        early = Files(folder, kind())
        names["ENDING"] = "17"
        assert len(early) == 2
        names["ENDING"] = "7"
        assert len(Files(folder, kind())) == 20


class TestFaults:
    @pytest.mark.parametrize("wrap", [lambda data: data, Scan])
    @pytest.mark.parametrize(
        ("new", "fault"),
        [
            ("self.lines_in(block.read())[1:]]", r"Text.decode gave \d+ sample.*\.txt, rows 0:"),
            ("self.lines_in(block.read()) * 2]", "Make the two count alike"),
            ("[0]][0]", "gave a dict"),
        ],
    )
    def test_a_wrong_count_is_never_skipped(self, folder, wrap, new, fault):
        data = wrap(Files(folder, edited("self.lines_in(block.read())]", new)()))
        with pytest.raises(evenfeed.EvenfeedError, match=fault):
            Loader(data, 4, on_error="skip", max_skipped=1.0).peek()

    @pytest.mark.parametrize("new", ["start", "start, 10**9", "start, 1.0", "5, 4", "-1, 4"])
    def test_a_block_that_is_none(self, folder, new):
        with pytest.raises(FileError, match=r"Text.index gave .*three integers"):
            len(Files(folder, edited("start, file.tell()", new)()))

    def test_a_block_that_fails_is_skipped_alone(self, folder):
        data = Files(
            folder, edited('"text": line', '"text": line, "n": 1 / (line != "line 0")')(50)
        )
        with pytest.raises(FileError, match=r"a.txt, rows 0:8: ZeroDivisionError") as error:
            data[1]
        assert isinstance(error.value.__cause__, ZeroDivisionError)
        _, step = next(Loader(data, 200, on_error="skip", max_skipped=1.0).steps())
        assert step.ids[step.mask].tolist() == list(range(8, 200))

    def test_a_file_that_fails_is_named(self, folder):
        (folder / "c.txt").write_text("line", "utf-16")
        with pytest.raises(FileError, match=r"Text.index failed on .*c.txt: UnicodeDecodeError"):
            len(Files(folder, Text()))

    def test_a_header_that_is_kept_on_the_format(self, folder):
        kind = edited("start = 0", "start = 0; self.header = file.readline()")
        with pytest.raises(ConfigError, match=r"Text.index sets self.header.*block.facts"):
            len(Files(folder, kind()))

    def test_facts_that_are_not_json(self, folder):
        class Headed(Text):
            def index(self, file):
                return {"header": file.readline()}, []

        with pytest.raises(ConfigError, match=r"Headed.index gave facts.*bytes"):
            len(Files(folder, Headed()))

    def test_facts_that_a_generator_returns(self, folder):
        class Both(Text):
            def index(self, file):
                yield from super().index(file)
                return {"columns": 1}

        with pytest.raises(ConfigError, match=r"Both.index both yields and returns"):
            len(Files(folder, Both()))

    def test_a_table_whose_indexes_are_columns(self, folder):
        import pyarrow

        class Tabled(Text):
            def decode(self, block):
                return pyarrow.Table.from_pylist(super().decode(block))

        with pytest.raises(FileError, match="gave a Table"):
            Files(folder, Tabled())[0]

    def test_the_class_in_place_of_an_instance(self, folder):
        with pytest.raises(ConfigError, match=r"MyFormat\(\)"):
            Files(folder, Text)


class TestNumbersWithinSamples:
    @pytest.fixture
    def speech(self, tmp_path):
        members = []
        for n in range(3):
            notes = json.dumps({"duration": n + 0.5, "text": "hi", "audio": {"frames": 10 * n}})
            members += [(f"{n}.flac", b"fLaC\xff"), (f"{n}.json", notes.encode())]
            members += [(f"{n}.meta.json", b'{"a.b": %d}' % n), (f"{n}.cls", b"%d\n" % (n + 1))]
        write_tar(tmp_path / "a.tar", members)
        return evenfeed.Tar(tmp_path, lanes=None)

    def test_a_dot_leads_into_a_member(self, speech):
        assert speech.column("json.duration").tolist() == [0.5, 1.5, 2.5]
        assert speech.column("json.audio.frames").tolist() == [0, 10, 20]
        assert speech.column("meta.json.a.b").tolist() == [0, 1, 2]
        assert speech.column("cls").tolist() == [1, 2, 3]

    def test_a_batching_takes_such_a_name(self, speech):
        batching = evenfeed.TokenBudget("json.audio.frames", global_max_tokens=192)
        batches = Loader(speech, batching=batching, collate_fn=list)
        assert sorted(sample["__key__"] for sample in flat(batches)) == ["0", "1", "2"]

    @pytest.mark.parametrize(
        ("name", "fault"),
        [
            ("duration", r"the keys are .*'json'.*\"json.duration\""),
            ("json.seconds", r"the keys are \['duration'"),
            ("json.text", "holds 'hi'"),
            ("flac.duration", "has no keys"),
        ],
    )
    def test_a_wrong_name_shows_what_is_there(self, speech, name, fault):
        with pytest.raises(FileError, match=fault):
            speech.column(name)
