"""`decode="gpu"` with a CPU device: TorchCodec decodes, and Triton interprets the kernel."""

import io
import sys
import threading
from dataclasses import replace
from unittest import mock

import pytest
import timm.data
import torch
import triton
from lightning.pytorch.utilities.data import _update_dataloader
from PIL import Image, ImageOps
from triton.backends.compiler import GPUTarget

import evenfeed
from evenfeed import ConfigError, EvenfeedWarning, SampleError
from evenfeed.engine.transfer import Transfer
from evenfeed.util import versions
from evenfeed.vision import create_loader, create_naflex_loader, image_loader, naflex_loader
from evenfeed.vision.boxes import Span
from evenfeed.vision.cropping import Cropper
from evenfeed.vision.decoding import Picture
from evenfeed.vision.gpu import decoder, kernel, transfer
from evenfeed.vision.gpu.crops import Crops
from tests.vision import test_damage, test_reading
from tests.vision.images import PHOTOGRAPHS, RAW, cat, cats, distance, encoded

GPU = {"decode": "gpu", "device": "cpu"}
CPU = {"device": "cpu"}
# At this size, the CPU's path decodes `cats` at full scale too.
SMALL = {"size": (40, 48), "seed": 0, **RAW}
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
MIXING = {"mixup_alpha": 1, "cutmix_alpha": 1, "label_smoothing": 0.1, "num_classes": 24}


def assert_close(found, expected, levels=0.5):
    """Each row is compared alone, so that one wrong image cannot hide in the mean."""
    assert found.stride() == expected.stride()
    for row, pair in enumerate(zip(found, expected, strict=True)):
        assert distance(*pair) < levels, row


def assert_paths_agree(make, levels=0.5):
    steps = zip(make(**GPU).steps(), make(**CPU).steps(), strict=True)
    for ((images, targets), step), ((expected, expected_targets), expected_step) in steps:
        assert step.ids.equal(expected_step.ids)
        assert step.mask.equal(expected_step.mask)
        torch.testing.assert_close(targets, expected_targets)
        if isinstance(images, dict):
            assert list(images) == list(expected)
            assert_close(images.pop("patches"), expected.pop("patches"), levels)
            torch.testing.assert_close(images, expected)
        else:
            assert_close(images, expected, levels)


def turned(orientation, **options):
    exif = Image.Exif()
    exif[274] = orientation
    return encoded(cat(), exif=exif, **options)


@pytest.fixture
def decoded(monkeypatch):
    """The files that reach the device's decoder."""
    files = []
    decode = decoder.decode_jpeg

    def noting(sources, **options):
        files.extend(source.numpy().tobytes() for source in sources)
        return decode(sources, **options)

    monkeypatch.setattr(decoder, "decode_jpeg", noting)
    return files


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("filter", FILTERS)
def test_photographs_are_within_half_a_level_of_pillow(filter, training, monkeypatch, decoded):
    cuts = []
    for name in ("plain", "augmented"):
        choose = getattr(Cropper, name)
        monkeypatch.setattr(Cropper, name, lambda *a, f=choose: cuts.append(f(*a)) or cuts[-1])
    files = [
        path.read_bytes() if path.name.endswith("jpg") else encoded(Image.open(path))
        for path in PHOTOGRAPHS
        if max(Image.open(path).size) <= 640  # The interpreter takes seconds for a larger one.
    ]
    files = files[:4] if filter == "bilinear" else files[4:]
    options = {"size": (56, 72), "training": training, "interpolation": filter, "vflip": 0.5}
    dataset = [(file, id) for id, file in enumerate(files)]
    loader = image_loader(dataset, batch_size=len(files), seed=0, **options, **RAW, **GPU)
    images, ids = loader.peek()
    assert len(decoded) == len(files)
    for image, id, (rows, columns, size, *_) in zip(images, ids, cuts, strict=True):
        box = (columns.start, rows.start, columns.start + columns.length, rows.start + rows.length)
        expected = Image.open(io.BytesIO(files[id])).convert("RGB")
        expected = expected.resize(size[::-1], FILTERS[filter], box)
        expected = ImageOps.flip(expected) if rows.is_reversed else expected
        expected = ImageOps.mirror(expected) if columns.is_reversed else expected
        assert distance(image.permute(1, 2, 0), expected) < 0.02


@pytest.mark.parametrize("channels", [1, 3])
def test_every_odd_image_is_in_its_row(channels):
    forms = [*test_reading.IN_COLOUR.values(), *test_reading.IN_GREY.values()]
    kinds = [kind for kind in test_damage.KINDS if "subsampled" not in kind]
    files = [test_damage.sound(kind) for kind in kinds]
    files += [odd(encoded(cat())) for odd in test_damage.ODDITIES.values()]
    files += [turned(number) for number in range(1, 9)]
    files += [turned(6, progressive=True), encoded(cat(), keep_rgb=True)]
    files += [encoded(cat(*size)) for size in [(1, 1), (3, 90), (17, 16), (700, 16)]]

    def make(**path):
        images = [form() for form in forms] + files
        dataset = [(image, id) for id, image in enumerate(images)]
        options = {**SMALL, "size": (64, 56), "scale": (0.08, 0.15), "vflip": 0.5}
        return image_loader(dataset, batch_size=32, channels=channels, **options, **path)

    assert_paths_agree(make)


def test_the_file_alone_decides_where_it_is_decoded(record):
    taken = [encoded(cat(), subsampling=number) for number in range(3)]
    taken += [turned(6), encoded(cat().convert("L")), encoded(cat(), restart_marker_rows=1)]
    left = [encoded(cat(), progressive=True), encoded(cat(), keep_rgb=True), encoded(cat(), "PNG")]
    left += [encoded(cat().convert("CMYK")), encoded(cat(15, 90)), encoded(cat(2049, 2048))]
    left += [taken[0] + taken[1], test_damage.ODDITIES["zeros before the end"](taken[0])]
    # The workers' own decoding notes that an odd file is sound, which must not make it plain.
    for remembers in (False, True, True):
        for data in taken + left:
            picture = Picture(data, partial_decode=remembers)
            assert (picture.plain_jpeg() is not None) == (data in taken)
            span = Span(0, 8)
            picture.resized(span, span, (8, 8), "bilinear", 1)


@pytest.mark.parametrize("damage", [test_damage.cut, lambda data: data[:-2], lambda _: b"text"])
def test_a_damaged_file_names_its_sample_and_can_be_skipped(damage):
    dataset = cats(4)
    dataset[2] = (damage(test_damage.sound()), 2)
    options = {"batch_size": 4, "shuffle": False, **SMALL}
    with pytest.raises(SampleError, match=r"sample 2\b.*truncated"):
        image_loader(dataset, **options, **GPU).peek()
    options |= {"on_error": "skip", **MIXING}
    assert_paths_agree(lambda **path: image_loader(dataset, **options, **path))


def test_a_sound_file_that_the_gpu_refuses_is_decoded_on_the_host(monkeypatch):
    dataset = cats(5)
    expected = image_loader(dataset, batch_size=5, **SMALL, **GPU).peek()[0]
    refused = len(Picture(dataset[3][0]).plain_jpeg())
    decode = decoder.decode_jpeg

    def refusing(sources, **options):
        if "device" in options and refused in map(len, sources):
            raise RuntimeError("Failed to decode batch: 3")
        return decode(sources, **options)

    monkeypatch.setattr(decoder, "decode_jpeg", refusing)
    with pytest.warns(EvenfeedWarning, match="Failed to decode batch") as warnings:
        assert image_loader(dataset, batch_size=5, **SMALL, **GPU).peek()[0].equal(expected)
    assert len(warnings) == 1


@pytest.mark.parametrize("kind", [list, evenfeed.Stream])
def test_mixing_and_erasing_match(kind):
    options = {"batch_size": 5, "last_batch": "pad", "re_prob": 0.5, "re_mode": "pixel"}
    options |= {"channels_last": True, "interpolation": "random", **MIXING, **SMALL}
    assert_paths_agree(lambda **path: image_loader(kind(cats(23)), **options, **path))


@pytest.mark.parametrize(
    "options",
    [
        {"training": False, "mask_key": "real", "channels": 1},
        {"re_prob": 0.5, "patch_size_choices": [(8, 12), 10], "patchify_channels_last": False},
        {"last_batch": "pad", **MIXING},
    ],
)
def test_naflex_matches(options):
    options = {"seq_lens": (20, 30), "batch_size": 4, "patch_size": 12, "seed": 0, **options}
    # timm's Mixup rounds bytes down, which the kernel rounds to the nearest.
    levels = 0.8 if "mixup_alpha" in options else 0.5
    assert_paths_agree(lambda **path: naflex_loader(cats(23), **options, **RAW, **path), levels)


@pytest.mark.parametrize("mode", ["batch", "pair", "elem", "half"])
def test_timms_loader_mixes_as_timm_does(mode):
    dataset = cats(16)
    dataset[5] = (b"text", 5)

    def make(**path):
        mixup = timm.data.FastCollateMixup(1, 1, prob=0.8, mode=mode, num_classes=16)
        options = {"is_training": True, "color_jitter": 0, "num_workers": 0, "seed": 1}
        options |= {"persistent_workers": False, "collate_fn": mixup}
        return create_loader(dataset, (3, 40, 48), 4, **options, **RAW, **path)

    assert_paths_agree(make)


def test_timms_naflex_loader_takes_it():
    def make(**path):
        options = {"max_seq_len": 16, "batch_size": 4, "num_workers": 0}
        return create_naflex_loader(cats(4), persistent_workers=False, **options, **RAW, **path)

    assert_paths_agree(make)


def test_any_ranks_and_workers_give_the_same_images():
    def by_id(world_size, **engine):
        found = {}
        for rank in range(world_size):
            options = {"rank": rank, "world_size": world_size, "re_prob": 0.5, **engine}
            with image_loader(dataset, global_batch_size=6, **options, **SMALL, **GPU) as loader:
                for images, ids in loader:
                    found.update(zip(ids.tolist(), images, strict=True))
        return torch.stack([found[id] for id in range(len(dataset))])

    dataset = [*cats(10), (encoded(cat(), "PNG"), 10), (turned(6), 11)]
    expected = by_id(1)
    assert by_id(3).equal(expected)
    assert by_id(2, num_workers=2).equal(expected)
    assert by_id(1, num_workers=2, worker_type="thread").equal(expected)


@pytest.mark.parametrize(("before", "after"), [(CPU, GPU), (GPU, CPU)])
def test_a_state_moves_between_the_paths(before, after):
    first, second = (
        image_loader(cats(12), batch_size=4, **MIXING, **SMALL, **path) for path in (before, after)
    )
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    for (images, targets), (expected, expected_targets) in zip(second, batches, strict=True):
        assert targets.equal(expected_targets)
        assert_close(images, expected)


def test_a_loader_that_lightning_rebuilds_still_decodes_on_its_device(decoded):
    loader = image_loader(cats(2), batch_size=2, **SMALL, **GPU)
    _update_dataloader(loader, torch.utils.data.DistributedSampler(cats(2), 1, 0)).peek()
    assert len(decoded) == 2


def test_a_device_transform_sees_the_finished_images():
    options = {"batch_size": 2, **SMALL, **GPU}
    negated = image_loader(cats(2), device_transform=lambda batch, _: -batch[0], **options)
    assert negated.peek().equal(-image_loader(cats(2), **options).peek()[0])


def test_the_next_batch_is_decoded_while_the_trainer_works(monkeypatch):
    entered = threading.Semaphore(0)
    may_finish = threading.Semaphore(1)
    make_pixels = decoder.make_pixels

    def held_up(*arguments):
        entered.release()
        assert may_finish.acquire(timeout=60)
        return make_pixels(*arguments)

    monkeypatch.setattr(decoder, "make_pixels", held_up)
    monkeypatch.setattr("evenfeed.engine.prefetch.Prefetcher.ready", lambda *_: True)
    with image_loader(cats(4), batch_size=2, num_workers=1, **SMALL, **GPU) as loader:
        batches = iter(loader)
        next(batches)
        assert all(entered.acquire(timeout=60) for _ in range(2))
        may_finish.release()
        assert len(list(batches)) == 1


def test_the_thread_waits_for_the_pixels_and_the_trainers_stream_keeps_their_memory(monkeypatch):
    cuda = mock.MagicMock()
    device = torch.device("cuda:3")
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(transfer, "_decoding_stream", cuda.own_stream)
    monkeypatch.setattr(decoder, "make_pixels", cuda.make_pixels)
    moving = transfer.DecodingTransfer(Transfer(), 3, device)
    pixels, _ = moving.finish(moving.start([Crops([]), None]))
    moving.close()
    assert [name for name, _, _ in cuda.mock_calls][:9] == [
        "set_device",
        "own_stream",
        "stream",
        "stream().__enter__",
        "make_pixels",
        "stream().__exit__",
        "Event",
        "Event().record",
        "Event().synchronize",
    ]
    cuda.Event.assert_called_once_with(blocking=True)
    cuda.Event().record.assert_called_once_with(cuda.own_stream())
    pixels.record_stream.assert_called_once_with(cuda.current_stream())


def test_what_needs_pixels_in_a_worker_is_refused_by_name():
    class Own(timm.data.NaFlexMixup):
        pass

    naflex = {"seq_lens": [16], "batch_size": 2}
    for name in ("augment", "batch_transform"):
        with pytest.raises(ConfigError, match=f"takes no {name}"):
            image_loader(cats(2), **{name: print}, **GPU)
        with pytest.raises(ConfigError, match=f"takes no {name}"):
            naflex_loader(cats(2), **{name: print}, **naflex, **GPU)
    with pytest.raises(ConfigError, match="mixup_fn"):
        naflex_loader(cats(2), mixup_fn=Own(num_classes=2), **naflex, **GPU)
    with pytest.raises(ConfigError, match="color_jitter"):
        create_loader(cats(2), 32, 2, is_training=True, **GPU)
    with pytest.raises(ConfigError, match="takes no collate_fn"):
        create_loader(cats(2), 32, 2, collate_fn=list, **GPU)
    with pytest.raises(ConfigError, match="decode"):
        image_loader(cats(2), decode="cuda")
    with pytest.raises(ConfigError, match="needs a CUDA device"):
        image_loader(cats(2), decode="gpu").peek()


def test_a_missing_or_old_decoder_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, decoder.__name__)
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    with pytest.raises(ImportError, match="gpu-decode extra"):
        image_loader(cats(2), **GPU)
    image_loader(cats(2)).peek()
    versions.require.cache_clear()
    monkeypatch.setitem(versions.OLDEST["gpu-decode"], "torchcodec", "999")
    with pytest.raises(ImportError, match="needs torchcodec 999 or later"):
        image_loader(cats(2), **GPU)


def test_stats_suggest_it_where_it_can_help():
    def advice(loader, **times):
        times = {"batches": 9, "seconds": 9, "waited": 8, "transform": 8, **times}
        return replace(loader.stats(), **times).advice

    loader = image_loader([(encoded(cat(900, 600)), 0)] * 48, batch_size=8)
    list(loader)
    assert 'decode="gpu"' in loader.stats().advice
    assert 'decode="gpu"' in advice(naflex_loader(cats(2), seq_lens=[16], batch_size=2))
    assert "gpu" not in advice(loader, waited=0)
    assert "gpu" not in advice(loader, read=20)
    assert "gpu" not in advice(image_loader(cats(2), augment=ImageOps.invert))
    assert "gpu" not in advice(image_loader(cats(2), **GPU))


@pytest.mark.parametrize(("capability", "channels", "across"), [(90, 3, True), (75, 1, False)])
def test_the_kernel_compiles_for_a_gpu(capability, channels, across, tmp_path, monkeypatch):
    """The interpreter accepts code that the compiler does not. Compiling needs no GPU."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"channels": channels, "across": across, "block": 512}
    types = {"integers": "*i64", "floats": "*fp32", "count": "i32"}
    types |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel._compiled, types, constants)  # noqa: SLF001
    assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]
