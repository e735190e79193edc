"""Makes the pixels of `Crops` on a device, with TorchCodec's decoder and the kernel.

All memory is allocated and used on the current stream, so PyTorch gives none of it to other work
before the kernel has run. The caller must keep the `Crops` until that stream has finished.
"""

import torch
from torchcodec.decoders import decode_jpeg

from evenfeed.errors import warn
from evenfeed.vision.boxes import Box, Size, Span
from evenfeed.vision.gpu.crops import Crop, Crops
from evenfeed.vision.gpu.kernel import Resize, View, launch
from evenfeed.vision.mixing import Blend
from evenfeed.vision.resizing import RADIUS, pixels_read


def make_pixels(batch: Crops, channels: int, device: torch.device) -> torch.Tensor:
    """Return uint8 `[rows, bytes]`. Each row begins with an image whose channels come last."""
    crops = batch.crops
    images = _decode(crops, channels, device)
    pixels, targets = _allocate([crop.size for crop in crops], channels, device)
    _crop(crops, images, targets, channels, device)
    if batch.blends:
        _mix(batch.blends, pixels, targets, channels)
    return pixels if batch.rows == list(range(len(crops))) else pixels[batch.rows]


def _decode(crops: list[Crop], channels: int, device: torch.device) -> list[torch.Tensor]:
    """Return each crop's whole image, with its channels first."""
    files = [torch.from_numpy(crop.data) for crop in crops if crop.is_file]
    decoded = iter(_decode_files(files, channels, device) if files else [])
    # The copy blocks, because its source is a worker's memory, which is soon filled again.
    return [
        next(decoded) if crop.is_file else torch.from_numpy(crop.data).to(device).permute(2, 0, 1)
        for crop in crops
    ]


def _decode_files(
    files: list[torch.Tensor], channels: int, device: torch.device
) -> list[torch.Tensor]:
    """One file that the GPU refuses fails the whole call, so halves are tried until it is found."""
    mode = "RGB" if channels == 3 else "GRAY"
    try:
        return list(decode_jpeg(files, mode=mode, device=device))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error)
    if half := len(files) // 2:
        first = _decode_files(files[:half], channels, device)
        return first + _decode_files(files[half:], channels, device)
    # A worker has found the file sound, so the fault is not the sample's.
    image = decode_jpeg(files[0], mode=mode).to(device)
    warn(
        f"The GPU could not decode a sound JPEG, so the training process did ({reason}). That is "
        'slow: if it happens to many files, pass decode="cpu".'
    )
    return [image]


def _allocate(
    sizes: list[Size], channels: int, device: torch.device
) -> tuple[torch.Tensor, list[View]]:
    """Return a tensor with a row for each image, and the images in it."""
    pitch = channels * max(height * width for height, width in sizes)
    memory = torch.empty((len(sizes), pitch), dtype=torch.uint8, device=device)
    address = memory.data_ptr()
    views = [
        View(address + row * pitch, height, width, width * channels, channels, 1)
        for row, (height, width) in enumerate(sizes)
    ]
    return memory, views


def _crop(
    crops: list[Crop],
    images: list[torch.Tensor],
    targets: list[View],
    channels: int,
    device: torch.device,
) -> None:
    """As Pillow does, resize across the rows that will be needed, and then down."""
    bands = [_band(crop, image) for crop, image in zip(crops, images, strict=True)]
    sizes = [(band.height, crop.size[1]) for crop, (band, _) in zip(crops, bands, strict=True)]
    _memory, narrowed = _allocate(sizes, channels, device)
    across = []
    down = []
    for crop, (band, rows), narrow, target in zip(crops, bands, narrowed, targets, strict=True):
        across.append(Resize(band, narrow, crop.columns, RADIUS[crop.filter]))
        down.append(Resize(narrow, target, rows, RADIUS[crop.filter]))
    launch(across, channels, device, across=True)
    launch(down, channels, device, across=False)


def _band(crop: Crop, image: torch.Tensor) -> tuple[View, Span]:
    """Return the rows of the image that the crop reads, and the crop's own among those."""
    channel_step, row_step, column_step = image.stride()
    _, height, width = image.shape
    view = View(image.data_ptr(), height, width, row_step, column_step, channel_step)
    if crop.is_transposed:
        view = view.transposed()
    read = pixels_read(crop.rows, crop.size[0], crop.filter)
    band = Box(read.start, 0, min(read.stop, view.height) - read.start, view.width)
    return view.part(band), crop.rows._replace(start=crop.rows.start - read.start)


def _mix(blends: list[Blend], pixels: torch.Tensor, images: list[View], channels: int) -> None:
    # Each image takes from the other as it was before either was mixed.
    unmixed = pixels.clone()
    offset = unmixed.data_ptr() - pixels.data_ptr()
    resizes = []
    for blend in blends:
        other = images[blend.other]
        source = other._replace(address=other.address + offset).part(blend.other_box)
        target = images[blend.row].part(blend.box)
        # The bilinear filter copies a span that keeps its size.
        span = Span(0, target.width)
        resizes.append(Resize(source, target, span, RADIUS["bilinear"], blend.kept))
    launch(resizes, channels, pixels.device, across=True)
