"""The data-parallel ranks of a `DeviceMesh`."""

import re
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError

_DATA = re.compile(r"((dp|ddp|fsdp|hsdp|data|batch)_?)?(replicate|replica|shard)?(_?parallel)?")
_MODEL = re.compile(
    r"(tp|cp|pp|sp|mp|model|tensor|context|pipe|pipeline|seq|sequence)(_?parallel)?"
)


def data_parallel_ranks(mesh: Any) -> Ranks:
    """Processes that differ only along axes of the model are one rank, and get the same batches."""
    if not isinstance(mesh, DeviceMesh):
        raise ConfigError(f"mesh must be a torch DeviceMesh, not {mesh!r:.100}.")
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ConfigError(
            "This process is not in the mesh. Build the loader only on those that are."
        )
    names = mesh.mesh_dim_names or [f"axis {axis}" for axis in range(mesh.ndim)]
    rank = 0
    world_size = 1
    for name, size, place in zip(names, mesh.shape, coordinate, strict=True):
        if size == 1 or _MODEL.fullmatch(name.lower()):
            continue
        # The name of a flattened axis may tell that it takes in one of the model's.
        mixed = any(map(_MODEL.fullmatch, name.lower().split("_")))
        if not _DATA.fullmatch(name.lower()) and (mesh.ndim > 1 or mixed):
            raise ConfigError(
                f"It is not clear whether the mesh's {name!r} splits the data or the model. Pass "
                'only the data-parallel axis, as in mesh["dp"], or name the axes "dp", '
                '"dp_replicate", "dp_shard", "tp", "cp" and "pp".'
            )
        rank = rank * size + place
        world_size *= size
    return Ranks(rank, world_size)
