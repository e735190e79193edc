"""Refuses a library that is older than its extra declares, before that fails in some odd way."""

import re
from functools import cache
from importlib import import_module

# A test compares these with pyproject.toml.
OLDEST = {
    "torch": {"torch": "2.5"},
    "accelerate": {"accelerate": "1.10"},
    "transformers": {"torch": "2.6", "transformers": "4.57.1"},
    "lightning": {"lightning": "2.5"},
    "files": {"msgspec": "0.19", "pyarrow": "16"},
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
_MODULES = {"opencv-python-headless": "cv2", "pillow": "PIL"}
# A build from a checkout without tags gets one of these in place of a version.
_PLACEHOLDER = re.compile(r"0(\.0)*($|[^\d.])|0\.[01](\.0)?\.(dev|post)")


@cache
def require(extra: str) -> None:
    """Call this where the extra's libraries are first imported. A missing one is left to that."""
    # This takes a while to import, which `import evenfeed` should not pay for.
    from importlib import metadata

    for library, oldest in OLDEST[extra].items():
        try:
            installed = metadata.version(library)
        except (metadata.PackageNotFoundError, KeyError):
            continue
        # The metadata may be left from another copy than the one that Python imports.
        if _is_older(installed, oldest) and _is_older(_own_version(library) or installed, oldest):
            raise ImportError(
                f"evenfeed needs {library} {oldest} or later, and {installed} is installed. "
                f'Upgrade it: pip install "{library}>={oldest}"'
            )


def _own_version(library: str) -> str | None:
    try:
        return str(import_module(_MODULES.get(library, library)).__version__)
    except Exception:
        return None


def _is_older(version: str | None, oldest: str) -> bool:
    """A version that is missing, or that tells nothing, gets the benefit of the doubt."""
    if not version or _PLACEHOLDER.match(version):
        return False
    release = _release(version)
    # conda-forge's OpenCV lacks the fourth number of PyPI's.
    return release < _release(oldest)[: len(release)]


def _release(version: str) -> list[int]:
    """A build such as 2.5.0a0+b465a58 counts as the release that it leads up to."""
    numbers = re.split(r"[^\d.]", version)[0]
    return [int(number) for number in numbers.split(".") if number]
