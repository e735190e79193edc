"""A table of global batch sizes by spec, as `Schedule` and `Buckets` take it."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from evenfeed import options
from evenfeed.errors import ConfigError
from evenfeed.plan.sizes import require_divisible
from evenfeed.plan.split import Split


def check_table(sizes: Any) -> dict[Any, int]:
    if not isinstance(sizes, Mapping) or not sizes:
        raise ConfigError(
            "global_batch_sizes must map each spec to its rows per update, such as "
            f"{{128: 256, 512: 64}}, not {sizes!r:.100}."
        )
    return {
        spec: options.integer(f"global_batch_sizes[{spec!r}]", size, 1)
        for spec, size in sizes.items()
    }


def require_all_divisible(sizes: Mapping[Any, int], split: Split) -> None:
    for spec, size in sizes.items():
        require_divisible(f"global_batch_sizes[{spec!r}]", size, split)


def spell(spec: Any) -> str:
    """A spec as text that is the same in every process and with every version of NumPy."""
    if isinstance(spec, np.generic):
        return repr(spec.item())
    if isinstance(spec, tuple):
        return f"({', '.join(map(spell, spec))})"
    if isinstance(spec, frozenset):
        return f"{{{', '.join(sorted(map(spell, spec)))}}}"
    return re.sub(r" at 0x\w+", "", repr(spec)).replace("__mp_main__", "__main__")
