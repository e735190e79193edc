"""The data-parallel ranks of a `DeviceMesh`."""

import re
from collections.abc import Sequence
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError

_DATA = re.compile(r"((dp|ddp|fsdp|hsdp|data|batch)_?)?(replicate|replica|shard)?(_?parallel)?")
_MODEL = re.compile(
    r"(tp|cp|pp|sp|mp|model|tensor|context|pipe|pipeline|seq|sequence)(_?parallel)?"
)
# Peers along these axes each read their own data, and send its tokens to each other's experts.
_EXPERTS = re.compile(r"(ep|experts?)(_?parallel)?|dp_shard_(in|mod)_ep")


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
    _refuse_mesh_of_experts(names)
    rank = 0
    world_size = 1
    for name, size, place in zip(names, mesh.shape, coordinate, strict=True):
        if size == 1 or _MODEL.fullmatch(name.lower()):
            continue
        # The name of a flattened axis may tell that it takes in one of the model's.
        mixed = any(map(_MODEL.fullmatch, name.lower().split("_")))
        if not _is_known(name) and (mesh.ndim > 1 or mixed):
            raise ConfigError(
                f"It is not clear whether the mesh's {name!r} splits the data or the model. Pass "
                'only the data-parallel axis, as in mesh["dp"], or name the axes "dp", '
                '"dp_replicate", "dp_shard", "ep", "tp", "cp" and "pp".'
            )
        rank = rank * size + place
        world_size *= size
    return Ranks(rank, world_size)


def _is_known(name: str) -> bool:
    return any(kind.fullmatch(name.lower()) for kind in (_DATA, _EXPERTS, _MODEL))


def _refuse_mesh_of_experts(names: Sequence[str]) -> None:
    """torchtitan and transformers give experts a second mesh, whose axes take in `cp` and `tp`.

    Only its other axis, such as `efsdp`, tells it from a plain mesh, so a size of 1 counts too.
    """
    unknown = [name for name in names if not _is_known(name)]
    if unknown and any(_EXPERTS.fullmatch(name.lower()) for name in names):
        raise ConfigError(
            f"With {unknown[0]!r} beside an axis of experts, this mesh may hide tensor- or "
            "context-parallel peers, which need the same batches. Pass the mesh of the dense "
            'layers, or only its data-parallel axis, such as torchtitan\'s "batch".'
        )
