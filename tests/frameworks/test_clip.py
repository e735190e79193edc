"""The recipe for CLIP on shards with broken samples, and `on_error="replace"` under the Trainer."""

import re

import pytest
import torch
from transformers import TrainingArguments

from evenfeed.transformers import Trainer
from examples import clip_on_shards as recipe
from tests.distributed.launch import launch_forked
from tests.frameworks.clip_scenarios import gradient, model
from tests.support import Calls


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    recipe.write_shards(folder / "shards")
    return launch_forked("tests.frameworks.clip_scenarios", 2, folder)


@pytest.mark.parametrize("size", [12, 20])
def test_two_ranks_with_filler_have_clips_own_loss_on_the_real_rows(ranks, size):
    first, second = (rank[str(size)] for rank in ranks["takes_an_epoch"])
    assert not all(second["mask"])
    alone = list(recipe.open_loader(ranks.folder / "shards", size).steps())
    steps = [left + right for left, right in zip(first["steps"], second["steps"], strict=True)]
    assert steps == [step.ids.tolist() for _, step in alone]
    assert sum(len(set(step)) for step in steps) == 201
    assert not any(id % 67 % 13 == 5 for step in steps for id in step)

    towers = model()
    batch, _ = alone[-1]
    pixels = batch["pixels"].permute(0, 3, 1, 2) / 127.5 - 1
    loss = towers.clip(batch["input_ids"], pixels, batch["attention_mask"], return_loss=True).loss
    loss.backward()
    assert first["loss"] + second["loss"] == pytest.approx(loss.item())
    for rank in range(2):
        torch.testing.assert_close(torch.load(ranks.folder / f"{size}-{rank}.pt"), gradient(towers))


def test_the_recipe_learns(tmp_path, capsys):
    recipe.main([str(tmp_path / "shards"), "--epochs=2"])
    output = capsys.readouterr().out
    first, second = map(float, re.findall(r"loss (\S+)", output))
    assert second < 0.8 * first
    assert "15 broken samples" in output


def test_the_trainer_trains_on_replacements(tmp_path):
    seen = []

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            seen.append(labels.tolist())
            return {"loss": super().forward(x).square().mean()}

    data = Calls(64, lambda id: {"x": torch.ones(1) * (1 // (id % 9)), "labels": id})
    arguments = TrainingArguments(tmp_path, num_train_epochs=1, use_cpu=True, report_to=[])
    options = {"on_error": "replace"}
    Trainer(Model(1, 1), arguments, train_dataset=data, loader_options=options).train()
    assert [len({id for id in ids if id % 9}) for ids in seen] == [8] * 8
