"""Checks the arguments that only PyTorch's loader has, and finds a seed where none is given."""

import multiprocessing
from multiprocessing.context import BaseContext
from typing import Any

import torch

from evenfeed import options
from evenfeed.errors import ConfigError, warn
from evenfeed.ranks import Ranks


def drawn_seed(seed: int, ranks: Ranks) -> int:
    return seed


def draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    # 53 bits survive JSON readers that keep numbers as doubles.
    return int(torch.randint(2**53, (), generator=generator, device=device))


def default_seed(ranks: Ranks, *, warns: bool, has_peers: bool) -> int:
    if ranks.world_size == 1 and not has_peers:
        return draw_seed(None)
    if warns:
        warn(
            "This loader shuffles with seed 0, whatever torch.manual_seed says, since the ranks "
            "must share a seed and their global generators may differ. Pass seed= to choose it."
        )
    return 0


def agree(name: str, given: int | None, found: int, source: str = "sampler") -> int:
    if given is not None and given != found:
        raise ConfigError(f"{name}={given} contradicts the {source}'s {found}. Remove one.")
    return found


def check_generator(generator: Any) -> torch.Generator | None:
    if generator is None or isinstance(generator, torch.Generator):
        return generator
    raise ConfigError(f"generator must be a torch.Generator or None, not {generator!r}.")


def check_context(context: Any) -> BaseContext | None:
    if context is None or isinstance(context, BaseContext):
        return context
    methods = multiprocessing.get_all_start_methods()
    method: str = options.one_of("multiprocessing_context", context, methods)
    return multiprocessing.get_context(method)


def check_device(name: Any) -> torch.device | None:
    if name is None:
        return None
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f'device={name!r} is not a device, such as "cuda:0": {error}') from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"device={name!r} does not exist: this process sees {torch.cuda.device_count()} CUDA "
            'device(s). Check CUDA_VISIBLE_DEVICES, or pass device="cpu".'
        )
    return device
