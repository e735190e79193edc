"""Beside timm's loader, into timm's model, and under Accelerate and the Trainer."""

import re

import pytest
import torch
from accelerate import Accelerator
from PIL import Image
from timm.data import create_naflex_loader
from timm.models.naflexvit import NaFlexVit, NaFlexVitCfg
from torch.nn.functional import cross_entropy
from transformers import TrainingArguments

from evenfeed.accelerate import prepare
from evenfeed.transformers import Trainer
from evenfeed.vision import naflex_loader
from examples import naflex_vit
from tests.vision.images import PHOTOGRAPHS, cats

SMALL = {"seq_lens": (9, 16), "global_max_tokens": 200, "batch_divisor": 4, "seed": 0}


class ForTimm:
    transform = None  # timm sets it

    def __len__(self):
        return len(PHOTOGRAPHS)

    def __getitem__(self, id):
        return self.transform(Image.open(PHOTOGRAPHS[id]).convert("RGB")), id


def tiny_vit():
    torch.manual_seed(0)
    config = NaFlexVitCfg(embed_dim=16, depth=1, num_heads=2, enable_patch_interpolator=True)
    return NaFlexVit(config, num_classes=61)


@pytest.mark.parametrize(
    ("seq_len", "patch_size", "interpolation"),
    [(64, 16, "bicubic"), (256, 16, "bilinear"), (576, 14, "bicubic"), (1024, 16, "bicubic")],
)
def test_validation_equals_timms_on_real_photographs(seq_len, patch_size, interpolation):
    both = {"patch_size": patch_size, "interpolation": interpolation, "num_workers": 0}
    cpu = {"device": torch.device("cpu"), "pin_memory": False}
    ((theirs, their_targets),) = create_naflex_loader(ForTimm(), max_seq_len=seq_len, **both, **cpu)
    dataset = [(path, id) for id, path in enumerate(PHOTOGRAPHS)]
    ((ours, targets),) = naflex_loader(
        dataset, seq_lens=[seq_len], global_max_tokens=16 * seq_len, training=False, **both
    )
    patches = ours.pop("patches"), theirs.pop("patches")
    torch.testing.assert_close((ours, targets), (theirs, their_targets), rtol=0, atol=0)
    valid = ours["patch_valid"]
    torch.testing.assert_close(patches[0][~valid], patches[1][~valid])
    errors = ((patches[0] - patches[1]).abs().mean(2) * valid).sum(1) / valid.sum(1)
    print(f"{errors.mean():.4f} standard deviations on average, {errors.max():.4f} at worst")
    assert errors.max() < 0.05


def test_the_model_takes_every_patch_size_and_soft_targets():
    options = {"patch_size_choices": (8, 12, 16), "cutmix_alpha": 1, "num_classes": 61}
    model, sides = tiny_vit(), set()
    for inputs, targets in naflex_loader(cats(61) * 2, **SMALL, **options, re_prob=0.5):
        assert cross_entropy(model(inputs), targets).isfinite()
        sides.add(inputs["patches"].shape[2])
    assert sides == {8, 12, 16}


def test_a_prepared_loader_still_normalises_and_scales():
    plain = naflex_loader(cats(61), **SMALL, re_prob=1)
    loader = prepare(Accelerator(cpu=True), naflex_loader(cats(61), **SMALL, re_prob=1))
    for (batch, step), expected in zip(loader.steps(), plain, strict=True):
        torch.testing.assert_close(batch, expected)
        assert loader.loss_factor(step) == len(batch[1]) / 12


class NaFlexTrainer(Trainer):
    def get_train_dataloader(self):
        parts = self.args.gradient_accumulation_steps
        loader = naflex_loader(self.train_dataset, **SMALL, micro_batches=parts, mask_key="real")
        return prepare(self.accelerator, loader, checkpoint=False)

    def compute_loss(self, model, batch, **_):
        inputs, targets = batch
        losses = cross_entropy(model(inputs), targets, reduction="none")
        return (losses * inputs["real"]).sum() / inputs["real"].sum().clamp(min=1)


def test_the_trainer_makes_the_updates_of_a_plain_loop_and_resumes(tmp_path):
    expected = tiny_vit()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for inputs, targets in naflex_loader(cats(61), **SMALL):
        optimizer.zero_grad()
        cross_entropy(expected(inputs), targets).backward()
        optimizer.step()

    args = TrainingArguments(
        tmp_path,
        num_train_epochs=1,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        model = tiny_vit()
        NaFlexTrainer(model, args, train_dataset=cats(61)).train(checkpoint)
        torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.slow
def test_the_example_resumes_on_one_rank_in_mid_epoch(tmp_path, capsys):
    naflex_vit.main([str(tmp_path), "--epochs=2"])
    output = capsys.readouterr().out
    assert re.match(r"Resumed at epoch 1, batch [1-9]", output)
    assert "Trained on 2 times: 1497 of 1497 images" in output
    assert int(re.search(r"(\d+) of 300 test images", output)[1]) > 120  # chance gives 30
