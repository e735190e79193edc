"""Refuses, from its header, an image that would take gigabytes to decode."""

import math

from PIL import Image

# The limit follows Pillow's, which programs with very large images have raised already. By
# default it comes to 0.9 GB.
_BYTES_FOR_EACH_OF_PILLOWS_PIXELS = 10
# Pillow keeps up to four bytes a pixel, and our copy three. These decoders have buffers too.
_BYTES_A_PIXEL = {"AVIF": 13, "JPEG2000": 24, "TIFF": 8, "WEBP": 16}
_USUAL_BYTES_A_PIXEL = 7
# Resizing can make a thin image this thick.
_SHORTEST_SIDE = 256


def require_room(image: Image.Image, bytes_a_pixel: float | None = None) -> None:
    if bytes_a_pixel is None:
        bytes_a_pixel = _BYTES_A_PIXEL.get(image.format or "", _USUAL_BYTES_A_PIXEL)
    needed = math.prod(max(side, _SHORTEST_SIDE) for side in image.size) * bytes_a_pixel
    setting = math.ceil(needed / _BYTES_FOR_EACH_OF_PILLOWS_PIXELS)
    if Image.MAX_IMAGE_PIXELS is not None and setting > Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError(
            f"Its {image.width:,} by {image.height:,} pixels could take {needed / 1e9:.2g} GB to "
            f"decode, which needs a limit of {setting:_} or more."
        )
