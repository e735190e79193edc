"""What a local worker inherits from its trainer, and an actor has to be told."""

import contextlib
import importlib
import os
import re
import sys
from typing import NamedTuple

from evenfeed.engine.processes.startup import jax_variables

# A dataset that splits itself may find its rank in these.
_RANK_VARIABLES = re.compile(r"\w*(RANK|WORLD_SIZE)|(SLURM|OMPI|PMI)_\w+")


class Environment(NamedTuple):
    folder: str
    module_path: list[str]
    variables: dict[str, str]
    torch_dtype: str | None
    torch_ranks: tuple[int, int] | None

    @classmethod
    def of_trainer(cls) -> "Environment":
        ranks = {name: os.environ[name] for name in os.environ if _RANK_VARIABLES.fullmatch(name)}
        dtype = group = None
        if torch := sys.modules.get("torch"):
            dtype = str(torch.get_default_dtype()).removeprefix("torch.")
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                group = torch.distributed.get_rank(), torch.distributed.get_world_size()
        module_path = list(map(os.path.abspath, sys.path))
        return cls(os.getcwd(), module_path, ranks | jax_variables(), dtype, group)

    def set_up_process(self) -> None:
        """Call this before the dataset is unpickled."""
        os.environ.update(self.variables)
        # The modules that Ray has installed for the actor come first, wherever it moves.
        own = list(map(os.path.abspath, sys.path))
        sys.path[:] = dict.fromkeys(own + self.module_path)
        # A node that lacks the folder may still have the data, by an absolute path or a URL.
        with contextlib.suppress(OSError):
            os.chdir(self.folder)

    def set_up_torch(self) -> None:
        """Call this after the dataset is unpickled, which imports torch if the dataset uses it."""
        torch = sys.modules.get("torch")
        if torch is None:
            return
        if self.torch_dtype is not None:
            torch.set_default_dtype(getattr(torch, self.torch_dtype))
        if self.torch_ranks is not None:
            # A dataset that found no group would read every rank's samples. This one knows its
            # ranks, and connects to nobody.
            store = importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore
            rank, size = self.torch_ranks
            torch.distributed.init_process_group("fake", store=store(), rank=rank, world_size=size)
