"""`image_loader` gives torchvision's pixels, from any store, and the same on any hardware."""

import io
import os
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
from collections import Counter
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
import torchvision
from accelerate import Accelerator
from lightning.fabric.utilities.data import _update_dataloader
from PIL import Image, ImageOps
from timm.data import rand_augment_transform
from torch.utils.data import DistributedSampler, Subset, WeightedRandomSampler
from torchvision import transforms

import evenfeed
from evenfeed import ConfigError, SampleError, StateError
from evenfeed.vision import ImageFolder, image_loader, naflex_loader
from tests.support import ROOT, on_ranks, take, through_json
from tests.vision.images import PHOTOGRAPHS, RAW, cat, cats, distance, encoded

SMALL = {"size": 24, "global_batch_size": 12, "seed": 3}
WHOLE = {"size": (64, 96), "scale": (1, 1), "ratio": (1.5, 1.5), "hflip": 0, "seed": 0}
ERASED = {"re_prob": 0.7, "re_mode": "pixel", "re_count": 2}
MIXED = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "label_smoothing": 0.1, "num_classes": 61}


def rows(*loaders):
    """Each real row's update, id, pixels and target."""
    return sorted(
        (step.update, id, images[row].numpy().tobytes(), targets[row].tolist())
        for loader in loaders
        for (images, targets), step in loader.steps()
        for row, id in enumerate(step.ids[step.mask].tolist())
    )


def with_torchvision(sources, *steps):
    pipeline = transforms.Compose(steps)
    return torch.stack([pipeline(Image.open(source).convert("RGB")) for source in sources])


# Validation


@pytest.mark.parametrize(
    ("size", "resized", "interpolation"), [(224, 256, "bilinear"), (224, 232, "bicubic")]
)
def test_validation_pixels_are_torchvisions(size, resized, interpolation):
    # Tiled grass is large enough to be decoded at a reduced scale, and has detail at every pixel.
    grass = np.tile(np.asarray(Image.open(PHOTOGRAPHS[4])), (4, 5))
    files = [path.read_bytes() for path in PHOTOGRAPHS] + [encoded(Image.fromarray(grass))]
    resize = transforms.Resize(resized, transforms.InterpolationMode(interpolation))
    crop = transforms.CenterCrop(size), transforms.PILToTensor()
    expected = with_torchvision(map(io.BytesIO, files), resize, *crop)
    options = {"size": size, "crop_pct": size / resized, "interpolation": interpolation, **RAW}
    loader = image_loader([(file, 0) for file in files], batch_size=99, training=False, **options)
    assert (loader.peek()[0] - expected).abs().mean((1, 2, 3)).max() < 0.5


@pytest.mark.slow
def test_a_pretrained_model_sees_the_same_classes():
    download = "from huggingface_hub import hf_hub_download as get; print(get(*sys.argv[1:]))"
    command = [sys.executable, "-c", f"import sys; {download}"]
    command += ["timm/resnet18.a1_in1k", "model.safetensors"]
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    weights = subprocess.check_output(command, env=online, text=True).strip()
    model = timm.create_model("resnet18", checkpoint_path=weights).eval()

    steps = transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = with_torchvision(PHOTOGRAPHS, *steps, normalize)
    loader = image_loader([(path, 0) for path in PHOTOGRAPHS], batch_size=99, training=False)
    with torch.no_grad():
        classes = model(loader.peek()[0]).argmax(1).tolist()
        assert classes == model(expected).argmax(1).tolist()
    assert 281 <= classes[2] <= 285  # These are ImageNet's domestic cats.


# Stores


def stores(folder, samples):
    """The same samples, as people have them."""
    with tarfile.open(folder / "0.tar", "w") as tar:
        for id, (data, target) in enumerate(samples):
            (folder / f"images/{target}").mkdir(parents=True)
            (folder / f"images/{target}/{id}.jpg").write_bytes(data)
            for name, content in {"JPEG" if id else "jpg": data, "cls": b"%d\n" % target}.items():
                member = tarfile.TarInfo(f"{id}.{name}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    images = [{"bytes": data, "path": None} for data, _ in samples]
    columns = {"image": images, "label": [target for _, target in samples]}
    pq.write_table(pa.table(columns), folder / "0.parquet")
    embedded = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    paths = {"img": [path for path, _ in ImageFolder(folder / "images")], "label": columns["label"]}
    shutil.make_archive(folder / "0", "zip", folder / "images")
    urls = {**paths, "img": [f"zip://{id}/{id}.jpg::{folder}/0.zip" for id in range(len(samples))]}
    return {
        "a folder": ImageFolder(folder / "images"),
        "torchvision's folder": torchvision.datasets.ImageFolder(folder / "images"),
        "a tar": evenfeed.Tar(folder / "0.tar", cache_dir=folder / "cache"),
        "Parquet": evenfeed.Parquet(folder / "0.parquet", cache_dir=folder / "cache"),
        "Hugging Face": embedded,
        "Hugging Face paths": datasets.Dataset.from_dict(paths).cast_column(
            "img", datasets.Image()
        ),
        "Hugging Face URLs": datasets.Dataset.from_dict(urls).cast_column("img", datasets.Image()),
        "Hugging Face tensors": embedded.with_format("torch"),
    }


def test_every_store_gives_the_same_rows(tmp_path):
    options = {**SMALL, "shuffle": False, "interpolation": "bicubic", "scale": (0.1, 0.3)}
    expected = rows(image_loader(cats(9), **options))
    found = stores(tmp_path, cats(9))
    for name, dataset in found.items():
        assert rows(image_loader(dataset, **options)) == expected, name
        loader = naflex_loader(dataset, seq_lens=[4], batch_size=9, training=False)
        assert loader.peek()[1].tolist() == list(range(9)), name
    for name, key in {"Hugging Face": "image", "torchvision's folder": 0}.items():
        assert isinstance(image_loader(found[name], **SMALL).dataset[0][key], dict | str)
        assert isinstance(found[name][0][key], Image.Image)


@pytest.mark.parametrize("sizes", [{"batch_size": 4}, {"global_batch_size": 4, "num_workers": 1}])
def test_a_stream_is_mixed_and_erased_and_a_peek_changes_nothing(sizes, tmp_path):
    stream = stores(tmp_path, cats(9))["Hugging Face"].to_iterable_dataset()
    first, second = (
        image_loader(stream, size=24, seed=0, **sizes, **MIXED, **ERASED) for _ in "12"
    )
    second.peek()
    batches = list(first)
    torch.testing.assert_close(list(second), batches, rtol=0, atol=0)
    assert torch.cat([targets for _, targets in batches]).sum(0)[:9] == pytest.approx(0.915, 0.01)


def test_keys_are_named_when_they_are_unusual_or_ambiguous():
    samples = [{"image": encoded(cat()), "png": encoded(cat()), "fine": 5}]
    with pytest.raises(SampleError, match=r"image_key=None, 2 of .*'png', 'fine'"):
        image_loader(samples, **SMALL).peek()
    with pytest.raises(SampleError, match="target_key=None, 0 of"):
        image_loader(samples, **SMALL, image_key="png").peek()
    assert image_loader(samples, **SMALL, image_key="png", target_key="fine").peek()[1] == 5


def test_bytes_are_a_number_only_under_a_key_for_numbers():
    def targets(key, values, **options):
        samples = [{"jpg": encoded(cat()), key: value} for value in values]
        loader = image_loader(samples, batch_size=9, training=False, target_key=key, **options)
        return list(loader.peek()[1])

    for captions in ([b"2019", b"a cat"], [b"007", b"-1"]):
        assert targets("txt", captions) == targets("caption", captions) == captions
        assert targets("txt", captions, transform=lambda row, _: tuple(row.values())) == captions
    for key in ("cls", "label", "fine.cls", "class"):
        assert targets(key, [b"007\n", b"-1"]) == [7, -1]
        assert targets(key, [b"12", b"3"], transform=lambda row, _: tuple(row.values())) == [12, 3]
    with pytest.raises(SampleError, match=r"sample 1 .*not a class number"):
        targets("cls", [b"3", b""])


# Augmentation


def test_rows_are_the_same_on_any_ranks_and_workers():
    augment = rand_augment_transform("rand-m9-n2", {})
    options = {**SMALL, **ERASED, "augment": augment, "interpolation": "random", "repeats": 3}
    loader = image_loader(cats(61), **options)
    alone = rows(loader)
    assert not {row[2] for row in alone} & {row[2] for row in rows(loader)}
    assert rows(*on_ranks(cats(61), 2, image_loader, **options, micro_batches=2)) == alone
    assert rows(*on_ranks(cats(61), 7, image_loader, **options, uneven=True)) == alone
    assert rows(image_loader(cats(61), **options, num_workers=2)) == alone


def test_a_resume_and_threads_repeat_mixing_and_erasing():
    options = {**SMALL, **ERASED, **MIXED, "repeats": 2}
    whole = rows(image_loader(cats(61), **options, num_workers=2, worker_type="thread"))
    first, second = image_loader(cats(61), **options), image_loader(cats(61), **options)
    take(first.steps(), 2)
    second.load_state_dict(through_json(first.state_dict()))
    assert rows(pickle.loads(pickle.dumps(second))) == [row for row in whole if row[0] >= 2]
    with pytest.raises(StateError, match="2 copies"):
        image_loader(cats(61), **SMALL).load_state_dict(first.state_dict())


def test_crops_are_distributed_as_torchvisions():
    across = np.linspace(0, 255, 400) * np.ones((200, 1))
    down = np.linspace(0, 255, 200)[:, None] * np.ones(400)
    image = Image.fromarray(np.dstack([across, down, down]).round().astype(np.uint8))
    options = {"size": 32, "batch_size": 1500, "hflip": 0.25, "vflip": 0.75, "seed": 0, **RAW}
    images, _ = image_loader([(np.asarray(image), 0)] * 1500, **options).peek()
    widths, heights = ((images[..., -1, -1] - images[..., 0, 0])[:, :2] * 32 / 31 / 255).T
    assert (widths < 0).float().mean() == pytest.approx(0.25, abs=0.04)
    assert (heights < 0).float().mean() == pytest.approx(0.75, abs=0.04)

    torch.manual_seed(0)
    draw = transforms.RandomResizedCrop.get_params
    boxes = torch.tensor([draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    shares = torch.tensor([0.01, 0.25, 0.5, 0.75, 0.99])
    for found, expected in ((widths, boxes[:, 3] / 400), (heights, boxes[:, 2] / 200)):
        assert (found.abs().quantile(shares) - expected.quantile(shares)).abs().max() < 0.03


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (5000, 2)])
@pytest.mark.parametrize("training", [True, False])
def test_extreme_shapes(size, training):
    dataset = [(encoded(Image.new("RGB", size, (200, 100, 50))), 0)] * 8
    images, _ = image_loader(dataset, **SMALL, training=training, **RAW).peek()
    assert (images.permute(0, 2, 3, 1) - torch.tensor([200, 100, 50])).abs().max() < 3


@pytest.mark.parametrize("image", [cat(), encoded(cat())], ids=["PIL", "JPEG"])
def test_grey_images_the_hook_and_the_layout(image):
    options = {**WHOLE, "batch_size": 1, "augment": ImageOps.invert}
    grey, _ = image_loader([(image, 0)], **options, **RAW, channels=1).peek()
    assert distance(grey[0], 255 - np.asarray(cat().convert("L"))[None]) < 1.5

    plain, _ = image_loader([(image, 0)], **options).peek()
    layout = {"img_dtype": torch.bfloat16, "channels_last": True}
    images, _ = image_loader([(image, 0)], **options, **layout).peek()
    assert plain.is_contiguous()
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert images.equal(plain.bfloat16())


@pytest.mark.parametrize("mode", ["const", "rand", "pixel"])
def test_erasing_fills_one_rectangle(mode):
    options = {**WHOLE, "batch_size": 56}
    plain, _ = image_loader([(cat(), 0)] * 56, **options).peek()
    erased, _ = image_loader([(cat(), 0)] * 56, **options, re_prob=0.5, re_mode=mode).peek()
    changed = (plain != erased).any(1)
    assert 18 <= changed.any((1, 2)).sum() <= 38
    for row in changed.any((1, 2)).nonzero()[:, 0]:
        places = changed[row].nonzero()
        assert len(places) == (places.amax(0) - places.amin(0) + 1).prod()
        assert 0.018 < len(places) / (64 * 96) < 0.35
        fill = erased[row][:, changed[row]]
        assert min(len(fill.unique()), 4) == {"const": 1, "rand": 3, "pixel": 4}[mode]


@pytest.mark.parametrize("switch_prob", [0, 1])
def test_targets_say_what_was_mixed_and_filler_is_left_out(switch_prob):
    # Class c is all of channel c, so an image's mean colour is its true target.
    colours = 255 * np.eye(3, dtype=np.uint8)
    dataset = [(np.tile(colours[id % 3], (40, 60, 1)), id % 3) for id in range(9)]
    options = {"mixup_alpha": 50, "cutmix_alpha": 50, "num_classes": 3, "mixup_off_epoch": 4}
    options |= {**SMALL, **RAW, "switch_prob": switch_prob, "last_batch": "pad"}
    for (images, targets), step in image_loader(dataset, **options).steps(5):
        assert (images.mean((2, 3)) / 255 - targets).abs().max() < 0.003
        pure = targets.amax(1) > 0.999
        assert pure[~step.mask].all()
        assert pure.all() == (step.epoch == 4)
        assert (len(images.round().unique()) == 2) == (switch_prob or step.epoch == 4)


def test_smoothing_alone_and_targets_that_are_no_class():
    loader = image_loader(cats(2), **SMALL, label_smoothing=0.2, num_classes=2, shuffle=False)
    assert loader.peek()[1].numpy() == pytest.approx(np.array([[0.9, 0.1], [0.1, 0.9]]))
    with pytest.raises(SampleError, match=r"sample 2 .*below num_classes=2"):
        image_loader(cats(3), **SMALL, mixup_alpha=1, num_classes=2).peek()


def test_workers_send_bytes_and_validation_ignores_augmentation():
    def note_type(batch, step):
        return *batch, str(batch[0].dtype)

    loader = image_loader(cats(9), **SMALL, **MIXED, num_workers=1, batch_transform=note_type)
    images, _, sent = loader.peek()
    assert loader.mixup_enabled
    assert (sent, images.dtype) == ("torch.uint8", torch.float32)
    with pytest.raises(ConfigError, match="begins with the images"):
        image_loader(cats(9), **SMALL, batch_transform=lambda batch, _: {"x": batch[0]}).peek()

    augmented = image_loader(cats(9), **SMALL, **MIXED, **ERASED, repeats=3, training=False)
    assert rows(augmented) == rows(image_loader(cats(9), **SMALL, training=False))


# Repeats


@pytest.mark.parametrize("size", [12, 16])
@pytest.mark.parametrize("store", ["a list", "Parquet"])
def test_copies_share_a_step_and_the_epoch_keeps_its_length(size, store, tmp_path):
    dataset = cats(61)
    if store == "Parquet":
        table = pa.table(list(zip(*dataset, strict=True)), ["image", "label"])
        pq.write_table(table, tmp_path / "0.parquet", row_group_size=4)
        dataset = evenfeed.Parquet(tmp_path / "0.parquet", lanes=4, cache_dir=tmp_path)
    loader = image_loader(dataset, size=8, global_batch_size=size, repeats=3, seed=0)
    assert len(loader) == -(-61 // size)
    found = rows(loader)
    assert len({pixels for _, _, pixels, _ in found}) == 61
    assert all(id == target for _, id, _, target in found)
    copies = Counter((update, id) for update, id, _, _ in found)
    assert len({id for _, id in copies}) == len(copies)
    first_step = sorted(count for (update, _), count in copies.items() if update == 0)
    assert first_step == {12: [3] * 4, 16: [2, 2, 3, 3, 3, 3]}[size]
    later = [loader.ids_at(update) for update in range(30 * len(loader))]
    assert set(np.concatenate(later).tolist()) == set(range(61))


def test_repeats_follow_a_known_sampler_and_spread_over_the_ranks():
    def ids(sampler):
        loader = image_loader(cats(61), size=8, batch_size=4, sampler=sampler, repeats=3)
        return loader.peek()[1].tolist()

    on_each = [ids(DistributedSampler(cats(61), 3, rank)) for rank in range(3)]
    assert on_each == [on_each[0]] * 3
    assert len(set(on_each[0])) == 4
    weighted = ids(WeightedRandomSampler([1] * 30 + [0] * 31, 30))
    assert weighted[:2] == weighted[2:]
    assert max(weighted) < 30


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (cats(9), {"repeats": 3, "shuffle": False}, "without shuffle"),
        (cats(9), {"repeats": 3, "sampler": [1, 2]}, "this sampler decides"),
        (evenfeed.Stream(cats(9)), {"repeats": 3}, "a Stream does not know"),
        (evenfeed.Mix({"a": cats(9)}, {"a": 1}, 9), {"repeats": 3}, "a Mix counts"),
        (cats(9), {"repeats": 0}, "repeats must be"),
        (cats(9), {"size": (3, 8, 8)}, r"size must be an integer or \(height"),
        (cats(9), {"crop_pct": 87.5}, "crop_pct must be"),
        (cats(9), {"channels": 4}, "channels must be 1 or 3"),
        (cats(9), {"img_dtype": torch.uint8}, "img_dtype must be"),
        (cats(9), {"interpolation": "lanczos"}, "interpolation must be"),
        (cats(9), {"collate_fn": list}, "batch_transform can change them"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(dataset, options, message):
    with pytest.raises(ConfigError, match=message):
        image_loader(dataset, **SMALL | options)


# Frameworks


def test_accelerate_keeps_the_loaders_work():
    options = {"size": 8, "batch_size": 6, "seed": 0, "repeats": 3, **ERASED}
    prepared = Accelerator(cpu=True).prepare(image_loader(cats(20), **options))
    torch.testing.assert_close(list(prepared), list(image_loader(cats(20), **options)))


def test_lightning_rebuilds_the_loader_with_its_own_sampler():
    options = {"size": 8, "batch_size": 6, "repeats": 3, "augmentation_seed": 0, **MIXED}
    # A loader leaves its sampler in the next epoch, so each needs its own.
    lightnings, sampler = (DistributedSampler(cats(20), 2, 1) for _ in range(2))
    rebuilt = _update_dataloader(image_loader(cats(20), **options), lightnings)
    assert rows(rebuilt) == rows(image_loader(cats(20), **options, sampler=sampler))


def test_the_manuals_port_of_the_imagenet_example_reads_each_image_once(tmp_path):
    page = (ROOT / "docs/images.md").read_text()
    port = re.search(r"ImageNet example\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    *loaders, leftovers = filter(None, port.splitlines())
    folder = stores(tmp_path, cats(10))["torchvision's folder"]
    trained, validated = [], []
    for rank in range(2):
        args = SimpleNamespace(batch_size=2, workers=0)
        script = {"args": args, "device": "cpu", "train_dataset": folder}
        script["val_dataset"] = Subset(folder, range(9))
        script["train_sampler"] = DistributedSampler(script["train_dataset"], 2, rank)
        script["val_sampler"] = DistributedSampler(script["val_dataset"], 2, rank, False, 0, True)
        exec("\n".join(loaders), script)
        script["train_loader"].set_epoch(3)
        trained += [targets for _, targets in script["train_loader"]]
        validated += [targets for _, targets in script["val_loader"]]
    # The example validates by itself what its sampler has dropped.
    loader = script["val_loader"]
    dropped = range(len(loader.sampler) * 2, len(loader.dataset))
    script["aux_val_dataset"] = Subset(loader.dataset, dropped)
    exec(leftovers, script)
    validated += [targets for _, targets in script["aux_val_loader"]]
    assert sorted(torch.cat(trained).tolist()) == list(range(10))
    assert sorted(torch.cat(validated).tolist()) == list(range(9))
