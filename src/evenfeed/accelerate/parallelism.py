"""The data-parallel ranks of an accelerator, and DeepSpeed's batch size."""

from typing import Any

from accelerate import Accelerator, DistributedType

from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError

# Peers along these mesh axes work on the same batch.
_MODEL_AXES = ("tp", "cp")
_MICRO_BATCH = "train_micro_batch_size_per_gpu"


def refuse_regrouping(accelerator: Accelerator) -> None:
    """These make other batches than the loader's, which its steps and state would not describe."""
    if accelerator.distributed_type == DistributedType.MEGATRON_LM:
        raise ConfigError(
            "Under Megatron-LM, Accelerate builds a loader of its own, with another batch size and "
            "split, which evenfeed cannot follow. Give it a torch.utils.data.DataLoader."
        )
    # The configuration may be None, and older versions lack this setting.
    if getattr(accelerator.parallelism_config, "sp_size", 1) > 1:
        raise ConfigError(
            "DeepSpeed's sequence parallelism regroups batches in a way that evenfeed cannot "
            "follow. Use context parallelism, or torch.utils.data.DataLoader and "
            "transformers.Trainer."
        )


def data_parallel_ranks(accelerator: Accelerator, tensor_parallel: int = 1) -> Ranks:
    """`tensor_parallel` is for a model that is split without the accelerator's knowledge."""
    mesh = accelerator.torch_device_mesh
    if mesh is not None:
        rank = 0
        world_size = 1
        axes = zip(mesh.mesh_dim_names, mesh.shape, mesh.get_coordinate(), strict=True)
        for name, size, place in axes:
            if name not in _MODEL_AXES:
                rank = rank * size + place
                world_size *= size
        return Ranks(rank, world_size)

    # Without a mesh, model-parallel peers are neighbours.
    config = _deepspeed_config(accelerator)
    peers = max(config.get("tensor_parallel", {}).get("autotp_size", 0), tensor_parallel)
    return Ranks(accelerator.process_index // peers, accelerator.num_processes // peers)


def tell_deepspeed(accelerator: Accelerator, rows: int) -> None:
    """Accelerate fills this in only from PyTorch's own loader. The first loader decides."""
    config = _deepspeed_config(accelerator)
    if config.get(_MICRO_BATCH) == "auto":
        config[_MICRO_BATCH] = rows


def accumulation_steps(accelerator: Accelerator, micro_batches: int) -> int:
    """What the accelerator divides a loss by that the loader's weights have divided already."""
    if micro_batches == 1:
        # Each batch is a step, and the accelerator rightly averages them.
        return 1
    steps = _deepspeed_config(accelerator).get("gradient_accumulation_steps")
    if not isinstance(steps, int):
        steps = int(accelerator.gradient_accumulation_steps)
    if steps not in (1, micro_batches):
        raise ConfigError(
            f"The loader has micro_batches={micro_batches}, but the accelerator has "
            f"gradient_accumulation_steps={steps}. Make them equal."
        )
    return steps


def _deepspeed_config(accelerator: Accelerator) -> dict[str, Any]:
    plugin = accelerator.state.deepspeed_plugin
    config: dict[str, Any] = {} if plugin is None else plugin.deepspeed_config
    return config
