"""Refuses a library that is older than its extra declares, before that fails in some odd way."""

import re
from functools import cache

# A test compares these with pyproject.toml.
OLDEST = {
    "torch": {"torch": "2.5"},
    "accelerate": {"accelerate": "1.10"},
    "transformers": {"torch": "2.6", "transformers": "4.57.1"},
    "lightning": {"lightning": "2.5"},
    "files": {"pyarrow": "16"},
    "lerobot": {"av": "14", "pillow": "10.1", "pyarrow": "16"},
    "jax": {"jax": "0.8.1"},
    "vision": {
        "numba": "0.60",
        "opencv-python-headless": "4.11.0.86",
        "pillow": "10.1",
        "simplejpeg": "1.8",
    },
    "naflex": {"timm": "1.0.32"},
    # Before 0.17, TorchCodec let an H100's decoders overwrite memory that was still in use.
    "gpu-decode": {"torch": "2.11", "torchcodec": "0.17", "triton": "3.6"},
    "ray": {"ray": "2.61"},
}


@cache
def require(extra: str) -> None:
    """Call this where the extra's libraries are first imported. A missing one is left to that."""
    # This takes a while to import, which `import evenfeed` should not pay for.
    from importlib import metadata

    for library, oldest in OLDEST[extra].items():
        try:
            installed = metadata.version(library)
        except metadata.PackageNotFoundError:
            continue
        if _release(installed) < _release(oldest):
            raise ImportError(
                f"evenfeed needs {library} {oldest} or later, and {installed} is installed. "
                f'Upgrade it: pip install "{library}>={oldest}"'
            )


def _release(version: str) -> list[int]:
    """A build such as 2.5.0a0+b465a58 counts as the release that it leads up to."""
    numbers = re.split(r"[^\d.]", version)[0]
    return [int(number) for number in numbers.split(".") if number]
