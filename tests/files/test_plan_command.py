import re

import pytest

from evenfeed import Loader
from evenfeed.tools import main
from tests.files.test_reading import read_by_ranks
from tests.files.writing import FORMATS, WINDOW, open_corpus


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert main(["plan", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("suffix", FORMATS)
def test_it_names_the_file_and_row_of_each_sample_of_an_update(plan, corpus, suffix):
    options = [
        "--global-batch-size=12",
        "--ranks=3",
        "--shuffle",
        "--seed=5",
        "--lanes=6",
        "--update=700",
    ]
    output = plan(corpus(suffix), *options, *([f"--length={WINDOW}"] * (suffix == "npy")))
    source = open_corpus(corpus(suffix), suffix, lanes=6)
    rows = len(source) // len(source.files)
    ids = Loader(source, 12, shuffle=True, seed=5).ids_at(700).tolist()
    found = re.findall(r"^  (\d+): .*/part-(\d+)\.\S+, row (\d+)", output, re.MULTILINE)
    assert [tuple(map(int, line)) for line in found] == [(id, *divmod(id, rows)) for id in ids]
    assert f"Samples  {len(source):,}," in output
    assert re.findall(r"^ +\d +(\d-\d) ", output, re.MULTILINE) == ["0-1", "2-3", "4-5"]


@pytest.mark.parametrize("rows", [24, 256])
def test_it_says_how_much_the_ranks_really_read(plan, corpus, tmp_path, rows):
    output = plan(corpus("jsonl"), f"--global-batch-size={rows}", "--ranks=8", "--shuffle")
    planned = float(re.search(r"Reads +([\d.]+) times", output)[1])
    read = read_by_ranks(corpus("jsonl"), "jsonl", tmp_path, global_batch_size=rows)
    assert planned == pytest.approx(read, rel=0.1)


def test_it_takes_a_pattern_or_the_files_that_a_shell_puts_in_its_place(plan, corpus):
    listed = plan(*sorted(corpus("tar").glob("part-00[12].tar")), "--batch-size=8")
    assert "2 tar file(s)" in listed
    assert plan(corpus("tar") / "part-00[12].tar", "--batch-size=8") == listed


def test_token_files_need_their_length(corpus, capsys):
    with pytest.raises(SystemExit):
        main(["plan", str(corpus("npy")), "--batch-size=8"])
    assert "Pass their --length" in capsys.readouterr().err
