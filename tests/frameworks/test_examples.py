import re

import datasets
import pytest

from examples import with_accelerate, with_lightning, with_trainer
from tests.frameworks.accelerate_scenarios import trains_a_robot_policy
from tests.frameworks.trainer_scenarios import language_model, tokenizer


def test_the_accelerate_example_resumes_to_the_same_score(tmp_path, capsys):
    with_accelerate.main([str(tmp_path)])
    whole = capsys.readouterr().out
    assert re.fullmatch(r"3[4-9]\d of 397 test samples correct\n", whole)
    with_accelerate.main([str(tmp_path), "--stop-after=50"])
    with_accelerate.main([str(tmp_path)])
    assert capsys.readouterr().out.endswith(f"Resumed at epoch 1, batch 40\n{whole}")


@pytest.mark.skipif(datasets.__version__ < "5.1", reason="it replays a stream after .map")
def test_the_trainer_example_resumes_without_replay(tmp_path, capsys):
    for part in (language_model(dropout=0.1), tokenizer()):
        part.save_pretrained(tmp_path / "model")
    with_trainer.main([str(tmp_path / "run"), f"--model={tmp_path / 'model'}"])
    assert capsys.readouterr().out.endswith(
        "112 rows; the last 4 read 32\nIdentical weights: True\n"
    )


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_lightning_example_resumes_to_the_same_weights(tmp_path, capsys):
    with_lightning.main([str(tmp_path)])
    assert "Identical weights: True" in capsys.readouterr().out


def test_the_robot_example_resumes_on_more_ranks_that_each_open_their_share(two, three, tmp_path):
    def losses(output):
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    first, second = (launch["trains_a_robot_policy"][0] for launch in (two, three))
    alone = losses(trains_a_robot_policy(tmp_path))
    assert losses(first + second) == pytest.approx(alone, abs=2e-4)
    assert alone[-1] < alone[0] / 5
    for output, ranks in ((first, 2), (second, 3)):
        shares = [int(share) for share in re.findall(r"(\d+)% of the frames", output)]
        assert shares == pytest.approx([100 / ranks] * ranks, abs=12)
