"""The manual's recipe for context parallelism on 4 ranks, where each has a part of the loss."""

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from evenfeed import Packed
from evenfeed.torch import DataLoader
from tests.docs.blocks import blocks_of
from tests.frameworks.mesh_scenarios import HAS_FSDP_ON_CPU, mesh_of
from tests.support import ROOT

VOCABULARY = 11
ROW_LENGTH = 12
GLOBAL_BATCH = 8


class JoinParts(torch.autograd.Function):
    """Gives each peer the whole rows, and sends the gradients back to the peer that owns them."""

    @staticmethod
    def forward(context, part, cp):
        context.cp = cp
        parts = [torch.empty_like(part) for _ in range(cp.size())]
        dist.all_gather(parts, part.contiguous(), group=cp.get_group())
        return torch.cat(parts, 1)

    @staticmethod
    def backward(context, gradient):
        cp = context.cp
        total = gradient.contiguous().clone()
        dist.all_reduce(total, group=cp.get_group())
        return total.chunk(cp.size(), 1)[cp.get_local_rank()], None


class Model(torch.nn.Module):
    """One layer of causal attention, in which a peer's queries see the keys of the others."""

    def __init__(self, cp=None):
        super().__init__()
        torch.manual_seed(0)
        self.cp = cp
        self.tokens = torch.nn.Embedding(VOCABULARY, 4, dtype=torch.float64)
        self.positions = torch.nn.Embedding(ROW_LENGTH, 4, dtype=torch.float64)
        self.head = torch.nn.Linear(4, VOCABULARY, dtype=torch.float64)

    def forward(self, input_ids, position_ids):
        queries = keys = self.tokens(input_ids) + self.positions(position_ids)
        visible = torch.ones(ROW_LENGTH, ROW_LENGTH, dtype=torch.bool).tril()
        if self.cp is not None:
            keys = JoinParts.apply(queries, self.cp)
            visible = visible.chunk(self.cp.size())[self.cp.get_local_rank()]
        return self.head(F.scaled_dot_product_attention(queries, keys, keys, visible))


def packed_rows():
    """They have unequal counts of labels, and their last step needs filler."""
    rng = np.random.default_rng(0)
    documents = [{"input_ids": rng.integers(VOCABULARY, size=n)} for n in rng.integers(2, 12, 32)]
    rows = Packed(documents, ROW_LENGTH)
    assert len(rows) > 2 * GLOBAL_BATCH
    assert len(rows) % 2
    return rows


def take_gradients(model):
    gradients = [parameter.grad for parameter in model.parameters()]
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in gradients]
    model.zero_grad()
    return torch.cat([each.flatten() for each in whole]).tolist()


def gradients_of_one_process():
    """Those of each update in turn, from a plain mean that uses nothing of a step."""
    model = Model()
    found = []
    for batch in DataLoader(packed_rows(), GLOBAL_BATCH):
        logits = model(batch["input_ids"], batch["position_ids"])
        F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:]).backward()
        found += take_gradients(model)
    return found


def backward_of_the_manual():
    blocks = blocks_of(ROOT / "docs/pytorch.md")
    [code] = [block.code for block in blocks if "cp.size()" in block.code]
    names = {}
    exec(code, names)
    return names["backward"]


def gradients_on(mesh, wrap, micro_batches=1):
    backward = backward_of_the_manual()
    model = wrap(Model(mesh["cp"]))
    sizes = {"global_batch_size": GLOBAL_BATCH, "micro_batches": micro_batches}
    found = []
    for batch, step in DataLoader(packed_rows(), mesh=mesh, last_batch="pad", **sizes).steps():
        backward(model, batch, step, mesh["cp"])
        if step.ends_update:
            found += take_gradients(model)
    return found


def shard_over_all(model):
    return fsdp.fully_shard(model, mesh=mesh_of("dp_cp", shape=(4,)))


def splits_the_context():
    mesh = mesh_of("dp", "cp")
    found = {
        "DDP": gradients_on(mesh, DistributedDataParallel),
        "accumulating": gradients_on(mesh, DistributedDataParallel, micro_batches=2),
        "cp alone": gradients_on(mesh_of("cp", shape=(4,)), DistributedDataParallel),
    }
    if HAS_FSDP_ON_CPU:
        found["FSDP2"] = gradients_on(mesh, shard_over_all, micro_batches=2)
    return found
