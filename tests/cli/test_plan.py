import re

import numpy as np
import pytest
from PIL import Image

from evenfeed import Buckets, ConfigError, Schedule, TokenBudget
from evenfeed.tools import main
from evenfeed.tools.lengths import read_lengths
from tests.support import flat, on_ranks, with_masks

LENGTHS = np.random.default_rng(0).integers(1, 4, 203) * 37
SIZES = {37: 12, 74: 6, 111: 6}


@pytest.fixture
def plan(tmp_path, capsys):
    np.save(tmp_path / "lengths.npy", LENGTHS)

    def run(arguments, samples=tmp_path / "lengths.npy"):
        assert main(["plan", str(samples), *arguments.split()]) == 0
        return capsys.readouterr().out

    return run


def number(output, name):
    return float(re.search(rf"^{name} +([\d,.]+)", output, re.MULTILINE)[1].replace(",", ""))


@pytest.mark.parametrize("last_batch", ["short", "pad"])
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--batch-size 4", {"batch_size": 4}),
        ("--global-batch-size 20 --uneven", {"global_batch_size": 20, "uneven": True}),
        ("--schedule 37:12,74:6,111:6 --probs 1,2,3", {"batching": Schedule(SIZES, [1, 2, 3])}),
        ("--buckets 37:12,74:6,111:6", {"batching": Buckets(LENGTHS, SIZES)}),
        (
            "--global-max-tokens 999 --rows-multiple-of 6 --num-buckets 2",
            {"batching": TokenBudget(LENGTHS, 999, rows_multiple_of=6, num_buckets=2)},
        ),
    ],
)
def test_it_says_what_real_loaders_do(plan, arguments, options, last_batch):
    common = f"--ranks 3 --micro-batches 2 --shuffle --seed 4 --last-batch {last_batch}"
    output = plan(f"{arguments} {common} --update 57")
    more = {"micro_batches": 2, "shuffle": True, "seed": 4, "last_batch": last_batch}
    loaders = on_ranks(LENGTHS, 3, **options, **more)
    steps = flat(map(with_masks, loaders))
    assert number(output, "Steps") == len(steps) / 6
    assert number(output, "Shapes") == len({(len(batch), step.spec) for batch, step in steps})
    assert number(output, "Filler") == sum((~step.mask).sum() for _, step in steps)
    if not arguments.startswith(("--schedule", "--buckets")):
        padded = sum(len(batch) * (step.spec or batch.max()) for batch, step in steps)
        assert number(output, "Padding") == round(100 * (1 - LENGTHS.sum() / padded), 2)
    for rank, loader in enumerate(loaders):
        loader.seek(57)
        parts = zip(range(2), loader.steps(), strict=False)
        listed = re.search(rf"^rank {rank}:([\d ]*)", output, re.MULTILINE)[1]
        assert list(map(int, listed.split())) == flat(s.ids[s.mask] for _, (_, s) in parts)


def test_a_size_of_any_scale_and_a_dropped_tail(plan):
    output = plan("--global-batch-size 4096 --ranks 8 --last-batch drop", "1_000_000_000_123")
    assert (number(output, "Steps"), number(output, "Dropped")) == divmod(10**12 + 123, 4096)


def test_it_draws(plan, tmp_path):
    plan(f"--global-max-tokens 999 --plot {tmp_path}/plan.png")
    with Image.open(tmp_path / "plan.png") as image:
        assert len(image.getcolors(1 << 20)) > 20


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ("100 --global-max-tokens 64", "Name a file"),
        ("100 --batch-size 4 --num-buckets 3", "--num-buckets needs --global-max-tokens"),
        ("100 --schedule 128", "128:256,512:64"),
        ("100 --global-batch-size 10 --ranks 4", "Use 8 or 12"),
        ("missing.txt --batch-size 4", "missing.txt: No such file"),
        ("100 --batch-size 4 --plot missing/plan.png", "Could not draw"),
    ],
)
def test_wrong_use_exits_with_a_remedy(capsys, arguments, match):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments.split()])
    assert match in capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [
        b"12\n1024\n7",
        b"length\r\n12\r\n\r\n 1024 \r\n7\r\n\r\n",
        b'\xef\xbb\xbf"Token count"\r"12"\r"1024"\r"7"\r',
        "My corpus\n\nlength\n12\n1024\n7\n".encode("utf-16"),
        b"# lengths\n1.2e+01\n1.024e+03\n7.0\n",
        b",0\n0,12\n1,1024\n2,7\n",
        b"id;num_tokens;text\n0;12;a, b\n;;\n1;1024;\n2;7;c\n",
        b'text,length\n"# Title\n\nbody",12\n#tag x,1024\none; two,7\n',
        b"# made by me, today\nToken lengths of my corpus\n12\n  \n# more\n1024\n7\n",
        b"[12, 1024,\n 7]\n",
        b"12 1024  7\n",
        b"12,\n1024,\n7,\n",
    ],
)
def test_lengths_as_people_save_them(tmp_path, data):
    (tmp_path / "lengths").write_bytes(data)
    assert read_lengths(tmp_path / "lengths").tolist() == [12, 1024, 7]


def test_a_column_by_name_or_number_and_an_array_of_floats(tmp_path):
    path = tmp_path / "lengths.npy"
    path.write_text("source\ttarget\n1\t2\n3\t4\n")
    assert [read_lengths(path, column).tolist() for column in ("target", "1")] == [[2, 4], [1, 3]]
    np.save(path, np.array([[3.0], [5.0]]))
    assert read_lengths(path).tolist() == [3, 5]


@pytest.mark.parametrize(
    ("data", "match"),
    [
        (b"length\n12\n1,024\n7\n", "line 3 has 2 column"),
        (b"length\n1,024\n", "--column"),
        (b"12\n1.024\n", "line 2 has '1.024'"),
        (b"12\n-3\n", "line 2 has '-3'"),
        (b"12x\n3\n", "line 1 has '12x'"),
        (b"12\nn/a\n3\n", "line 2 has 'n/a'"),
        (b"length\nabout 9\n3\n4\n", "line 2 has 'about 9'"),
        (b"12\n#N/A\n3\n", "line 2 has '#N/A'"),
        (b'12\n""\n3\n', "line 2 has 0 column"),
        (b"0\n12\n3\n", "pandas"),
        (b"name,length\na,12\nb,340\nc,8\nTotal,360\n", "line 5 is the sum of all others"),
        (b"12\n340\n7\n359\n", "line 4 is the sum of all others"),
        (b"a,b\n1,2\n3,4\n", "--column"),
        (b"id,length\n0,5\n1,\n", "line 3 has 1 column"),
        (b"length\n\n", "no lengths"),
        (b"PK\x03\x04\xff\xfe", "neither .npy nor UTF-8"),
        (b"\x93NUMPY\x01\x00", "lengths: "),
    ],
)
def test_a_doubtful_file_is_never_guessed_at(tmp_path, data, match):
    (tmp_path / "lengths").write_bytes(data)
    with pytest.raises(ConfigError, match=match):
        read_lengths(tmp_path / "lengths")
