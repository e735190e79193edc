"""What a local worker inherits from its trainer, and an actor has to be told."""

import contextlib
import importlib
import os
import re
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

from evenfeed.engine.processes.startup import jax_variables

# A dataset that splits itself may find its rank in these.
_RANK_VARIABLES = re.compile(r"\w*(RANK|WORLD_SIZE)|(SLURM|OMPI|PMI)_\w+")
_USUAL_DTYPE = "float32"


class Environment(NamedTuple):
    folder: str
    module_path: list[str]
    variables: dict[str, str]
    torch_dtype: str
    torch_ranks: tuple[int, int] | None

    @classmethod
    def of_trainer(cls) -> "Environment":
        ranks = {name: os.environ[name] for name in os.environ if _RANK_VARIABLES.fullmatch(name)}
        dtype = _USUAL_DTYPE
        group = None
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
        # The dataset may import torch at any moment, but nodes for decoding need not have it.
        if (self.torch_ranks or self.torch_dtype != _USUAL_DTYPE) and find_spec("torch"):
            self._set_up_torch(importlib.import_module("torch"))

    def _set_up_torch(self, torch: Any) -> None:
        torch.set_default_dtype(getattr(torch, self.torch_dtype))
        if self.torch_ranks is not None:
            # A dataset that found no group would read every rank's samples. This one knows its
            # ranks, and connects to nobody.
            store = importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore
            rank, size = self.torch_ranks
            torch.distributed.init_process_group("fake", store=store(), rank=rank, world_size=size)
