"""Everything that a loader was asked to do, in one flat record."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from evenfeed.batchings.base import Keyed, VariableBatching
from evenfeed.distributed.ranks import ALONE, Ranks
from evenfeed.engine.base import WorkerOptions, WorkerType
from evenfeed.engine.resources import cores_of_rank
from evenfeed.errors import ConfigError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.context import Context
from evenfeed.plan.balance import Balance, Dealer
from evenfeed.plan.batching import LastBatch, Ramp
from evenfeed.plan.sharding import Split
from evenfeed.step import Step
from evenfeed.util import checks

_OWN_ACTOR_OPTIONS = {
    *("name", "get_if_exists", "lifetime", "max_restarts", "max_task_retries"),
    *("max_concurrency", "max_pending_calls", "allow_out_of_order_execution"),
}


class SamplerRules(NamedTuple):
    strided: bool  # `SamplerSharding` explains this.
    equal_shares: bool  # Each epoch leaves out `length % world_size` samples.


@dataclass(frozen=True, kw_only=True)
class Config:
    """Each loader class builds one. It is never edited: another `Config` gives another feed."""

    # These are the arguments of `Loader`, which documents them.
    batch_size: int | None = None
    global_batch_size: int | Ramp | None = None
    batching: VariableBatching | None = None
    micro_batches: int = 1
    shuffle: bool = False
    seed: int = 0
    augmentation_seed: int | None = None
    last_batch: LastBatch = "short"
    uneven: bool = False
    balance: Any = None  # Once it is checked, this is a `Dealer` or None.
    transform: Callable[[Any, Context], Any] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    batch_transform: Callable[[Any, Step], Any] | None = None
    mask_key: str | None = None
    num_workers: int | Literal["auto"] = 0
    worker_type: WorkerType = "process"
    worker_options: Mapping[str, Any] | None = None
    persistent_workers: bool = True
    calls_set_epoch: bool | None = None
    on_error: Literal["raise", "skip", "replace"] = "raise"
    max_skipped: float = 0.5
    prefetch_bytes: int | None = None
    timeout: float | None = None
    distributed: bool | None = None
    rank: int | None = None
    world_size: int | None = None

    # The rest comes from a framework's loader class or from an adapter.
    backend: Backend = field(default_factory=Backend)
    prefetch_factor: int | None = None
    multiprocessing_context: Any = None
    # A state may replace a seed that is not the caller's. That of a "process" may differ from the
    # other processes', so they cannot split the data by it.
    seed_from: Literal["caller", "run", "process"] = "caller"
    # This process's draw from the run's generator. It seeds augmentation if the seed is not it.
    drawn_seed: int | None = None
    # These are a loaded state's seeds, of the order and of augmentation. They override all others.
    saved_seeds: tuple[int, int] | None = None
    # This is what a loaded state has chosen for its source, such as a count of lanes.
    settled: dict[str, Any] | None = None
    # The state of this object, the caller's dataset, is saved with the loader's.
    stateful: Any = None
    # These two accept what PyTorch does: `batch_size` alone on several ranks, and no batches.
    may_read_all: bool = False
    may_be_empty: bool = False
    # A batch is one sample, which `collate_fn` is given by itself.
    unbatched: bool = False
    # A DistributedSampler asks for its own way of dealing rows to the ranks.
    sampler_rules: SamplerRules | None = None
    # Ranks whose own samplers give fewer batches than the others' get filler.
    evens_ranks: bool = False
    # `Split` explains these four.
    trims_filler: bool = False
    slices: int = 1
    held: tuple[int, ...] = (0,)
    host: int | None = None
    # Whether the framework averages gradients over the ranks, and what else it divides a loss by.
    averages_ranks: bool = True
    loss_divisor: int = 1
    # Model-parallel processes of one rank hold the same rows, not data of their own.
    peers_share_batches: bool = False
    # Each step holds this many copies of each of its samples, for repeated augmentation.
    repeats: int = 1
    # Filler takes a skipped sample's own row, for callers who match rows with samples by position.
    keeps_rows: bool = False
    # This runs in the trainer, on the batch's device. It may run early, and more than once.
    device_transform: Callable[[Any, Step], Any] | None = None

    def checked(self) -> "Config":
        """A copy with plain Python values. It raises ConfigError for the first wrong one."""
        return replace(
            self,
            **_check_sizes(self),
            **_check_ranks(self),
            **_check_workers(self),
            shuffle=checks.flag("shuffle", self.shuffle),
            seed=checks.integer("seed", self.seed),
            augmentation_seed=_optional(
                checks.integer, "augmentation_seed", self.augmentation_seed
            ),
            balance=_check_balance(self.balance),
            transform=checks.function("transform", self.transform),
            collate_fn=checks.function("collate_fn", self.collate_fn),
            batch_transform=checks.function("batch_transform", self.batch_transform),
            mask_key=_check_mask_key(self.mask_key),
            calls_set_epoch=_optional(checks.flag, "calls_set_epoch", self.calls_set_epoch),
            on_error=checks.one_of("on_error", self.on_error, ("raise", "skip", "replace")),
            max_skipped=_check_max_skipped(self.max_skipped),
        )

    @property
    def ranks(self) -> Ranks | None:
        """The ranks that are given, or None if they are to be detected."""
        return None if self.world_size is None else Ranks(self.rank or 0, self.world_size)

    @property
    def may_split(self) -> bool:
        """`batch_size` alone does not say whether the dataset is to be split among the ranks."""
        is_global = self.batch_size is None or self.ramp is not None
        return self.world_size is not None or bool(self.distributed) or is_global

    @property
    def reads_all(self) -> bool:
        """Whether no split was asked for, and this process reads everything as PyTorch would."""
        return self.may_read_all and not self.may_split

    @property
    def ramp(self) -> Ramp | None:
        """The stages of `global_batch_size`, if it changes."""
        size = self.global_batch_size
        return None if isinstance(size, int) else size

    @property
    def ramps_accumulation(self) -> bool:
        """Whether the batches keep their size under a ramp, so that their number changes."""
        return self.ramp is not None and self.batch_size is not None

    @property
    def keyed(self) -> Keyed | None:
        """The batching, if it has a length or a key for each id."""
        return self.batching if isinstance(self.batching, Keyed) else None

    @property
    def description(self) -> tuple[object, ...]:
        """What tells this loader from a program's others, and is equal on all ranks."""
        return self.batch_size, self.global_batch_size, self.shuffle, self.last_batch

    @property
    def dealing(self) -> dict[str, str | None]:
        """The ranks must agree on this, though it is no part of a state."""
        agreed = {"the costs in balance": self.balance and self.balance.name}
        if self.ramp:
            # A state has only the stages that have begun.
            agreed |= {"global_batch_size": str(self.ramp), "batch_size": str(self.batch_size)}
        return agreed

    @property
    def skips(self) -> bool:
        """Whether a sample that fails is left out, for filler or for another sample."""
        return self.on_error != "raise"

    @property
    def replaces(self) -> bool:
        return self.on_error == "replace"

    @property
    def has_functions(self) -> bool:
        return (self.transform, self.collate_fn, self.batch_transform) != (None, None, None)

    @property
    def uses_threads(self) -> bool:
        return self.num_workers != 0 and self.worker_type == "thread"

    @property
    def has_torch_workers(self) -> bool:
        return self.num_workers != 0 and not self.uses_threads and self.backend.sets_worker_info

    @property
    def most_workers(self) -> int:
        return cores_of_rank() if self.num_workers == "auto" else self.num_workers

    def split_among(self, ranks: Ranks | None) -> "Config":
        """Asks for the split. Ranks that are given already take precedence over `ranks`."""
        if self.ranks is not None:
            return self
        if ranks is None:
            return replace(self, distributed=True)
        return replace(self, rank=ranks.rank, world_size=ranks.world_size)

    @property
    def unstrided_rules(self) -> SamplerRules | None:
        """For frameworks that put the ranks' rows end to end when they gather them."""
        return self.sampler_rules and self.sampler_rules._replace(strided=False)

    def split(self, ranks: Ranks) -> Split:
        return Split(
            *ranks, self.micro_batches, self.trims_filler, self.slices, self.held, self.host
        )

    def step_sizes(self, split: Split) -> tuple[int, ...]:
        """The rows of a full step over all ranks: one number, except for a batching or a ramp."""
        if self.batching is not None:
            return self.batching.step_sizes
        if self.ramp:
            return tuple(size for _, size in self.ramp)
        if self.batch_size is not None:
            return (self.batch_size * split.divisor // len(split.held),)
        assert isinstance(self.global_batch_size, int)
        return (self.global_batch_size,)

    def micro_batches_by_stage(self, split: Split) -> list[int]:
        """Return how many batches a rank takes of an update, for each stage of the ramp."""
        sizes = self.step_sizes(split)
        if self.batch_size is None:
            return [self.micro_batches] * len(sizes)
        rows = self.batch_size * split.divisor // len(split.held)
        if misfits := [size for size in sizes if size % rows]:
            raise ConfigError(
                f"The ramp in global_batch_size has {misfits}, but with batch_size="
                f"{self.batch_size} on {split.describe()}, each size must be a multiple of {rows}. "
                "Change batch_size, or remove it."
            )
        return [size // rows for size in sizes]

    def check_split(self, split: Split, even_source: str | None = None) -> None:
        """Raise unless the ranks can share the steps. An `even_source` ignores `uneven`."""
        if self.batching is not None:
            self.batching.check_split(split, uneven=self.uneven)
        elif self.uneven and even_source is None:
            return
        elif self.batch_size is not None:
            Split(slices=len(split.held)).require_divisible(
                "batch_size", self.batch_size, even_source
            )
        elif self.ramp:
            for update, size in self.ramp:
                split.require_divisible(f"From update {update}, global_batch_size", size)
        else:
            split.require_divisible("global_batch_size", self.step_sizes(split)[0], even_source)

    def refuse_balance(self, cause: str) -> None:
        if self.balance is not None:
            raise ConfigError(
                f"balance moves samples between batches and ranks, but {cause}. Remove balance, or "
                "give every rank the whole dataset, to be read by id."
            )

    def refuse_ramp(self, cause: str, remedy: str = "Pass one number") -> None:
        if self.ramp:
            raise ConfigError(
                f"A ramp in global_batch_size changes the size of the steps, but {cause}. {remedy}."
            )

    def refuse_ramped_accumulation(self, framework: str) -> None:
        if self.ramps_accumulation:
            cause = f"{framework} accumulates a fixed number of batches"
            self.refuse_ramp(cause, "Remove batch_size and pass micro_batches, so the batches grow")

    def refuse_repeats(self, cause: str) -> None:
        if self.repeats > 1:
            raise ConfigError(
                f"repeats={self.repeats} copies some samples of each step in place of the others, "
                f"but {cause}. Remove repeats, or shuffle a dataset that every rank reads by id."
            )

    def refuse_replacing(self, cause: str, remedy: str) -> None:
        if self.replaces:
            raise ConfigError(
                f'on_error="replace" takes a sample that no rank has in the step, but {cause}. '
                f'Pass on_error="skip" and leave out the rows that step.mask hides, or {remedy}.'
            )

    def loss_scale(self, split: Split) -> int:
        return split.world_size * self.loss_divisor if self.averages_ranks else 1

    def engine_options(self, ids: range, pools: int = 1) -> WorkerOptions:
        return WorkerOptions(
            ids,
            pools,
            self.worker_type,
            self.timeout,
            self.prefetch_bytes,
            self.prefetch_factor,
            self.multiprocessing_context,
            self.backend.memory_hook(),
            self.worker_options or {},
            lender=self.backend.lender(),
        )

    def for_workers(self) -> "Config":
        """Without what only the trainer needs, which may be impossible to pickle."""
        backend = self.backend.on_host()
        return replace(
            self,
            backend=backend,
            device_transform=None,
            multiprocessing_context=None,
            stateful=None,
        )


def _check_sizes(config: Config) -> dict[str, Any]:
    names = ("batch_size", "global_batch_size", "batching")
    given = [name for name in names if getattr(config, name) is not None]
    sizes: dict[str, Any] = {}
    if _is_list(config.global_batch_size) and config.batch_size is not None:
        if config.micro_batches != 1:
            raise ConfigError("A ramp and batch_size decide micro_batches. Remove one of them.")
        given.remove("batch_size")
        sizes["batch_size"] = checks.integer("batch_size", config.batch_size, 1)
    if len(given) != 1:
        raise ConfigError(
            "Pass exactly one of batch_size (rows per rank and batch), global_batch_size (rows per "
            f"update over all ranks) and batching; got {' and '.join(given) or 'none'}."
        )
    [name] = given
    size = getattr(config, name)
    if name == "global_batch_size" and _is_list(size):
        size = _check_ramp(size)
        if len(size) == 1 and config.batch_size is None:
            [(_, size)] = size
    elif name != "batching":
        size = checks.integer(name, size, 1)
    elif not isinstance(size, VariableBatching):
        raise ConfigError(
            f"batching={size!r:.100} is not an evenfeed.Schedule, TokenBudget or Buckets. Pass "
            "one of those, or global_batch_size."
        )
    return sizes | {
        name: size,
        "micro_batches": checks.integer("micro_batches", config.micro_batches, 1),
        "last_batch": checks.one_of("last_batch", config.last_batch, ("short", "pad", "drop")),
        "uneven": checks.flag("uneven", config.uneven),
    }


def _is_list(value: object) -> bool:
    """OmegaConf and the like have classes of their own for the lists in a file."""
    return isinstance(value, Sequence) and not isinstance(value, str)


def _check_ramp(stages: Ramp) -> Ramp:
    """Ramps that give the same updates come out equal."""
    if not stages or not all(_is_list(each) and len(each) == 2 for each in stages):
        raise ConfigError(
            "A ramp in global_batch_size must list (first_update, size) stages, such as "
            f"[(0, 256), (1000, 512)], not {stages!r:.100}."
        )
    firsts = [checks.integer("A first update in global_batch_size", n, 0) for n, _ in stages]
    sizes = [checks.integer("A size in global_batch_size", n, 1) for _, n in stages]
    if firsts[0] != 0 or firsts != sorted(set(firsts)):
        raise ConfigError(
            f"The stages of global_batch_size begin at the updates {firsts}. Begin the first at 0, "
            "and then ascend."
        )
    ramp = [(0, sizes[0])]
    for first, size in zip(firsts, sizes, strict=True):
        if size != ramp[-1][1]:
            ramp.append((first, size))
    return ramp


def _check_ranks(config: Config) -> dict[str, Any]:
    distributed = checks.one_of("distributed", config.distributed, (None, False, True))
    is_alone = distributed is not None and not distributed
    if config.rank is None and config.world_size is None:
        return ALONE._asdict() if is_alone else {}
    if config.world_size is None or (config.rank is None and config.world_size != 1):
        raise ConfigError("Pass rank and world_size together, or neither to have them detected.")
    rank = checks.integer("rank", config.rank or 0)
    world_size = checks.integer("world_size", config.world_size, 1)
    if not 0 <= rank < world_size:
        raise ConfigError(
            f"rank={rank} is outside world_size={world_size}. Pass this process's place in the "
            f"data-parallel group, from 0 to {world_size - 1}."
        )
    if is_alone and world_size != 1:
        raise ConfigError(f"distributed=False contradicts world_size={world_size}. Remove one.")
    return {"rank": rank, "world_size": world_size}


def _check_workers(config: Config) -> dict[str, Any]:
    count = config.num_workers
    if not (isinstance(count, str) and count == "auto"):
        count = checks.integer('num_workers, if not "auto",', count, 0)
    kind = checks.one_of("worker_type", config.worker_type, ("process", "thread", "ray"))
    if count and kind == "process" and os.name != "posix":
        raise ConfigError(
            'Worker processes need Linux or macOS. Use worker_type="thread" or num_workers=0.'
        )
    if count == "auto" and kind == "ray":
        raise ConfigError(
            'num_workers="auto" shares out the cores of this machine, not those of a cluster. '
            'With worker_type="ray", pass a number.'
        )
    return {
        "num_workers": count,
        "worker_options": _check_worker_options(config.worker_options, kind),
        "persistent_workers": checks.flag("persistent_workers", config.persistent_workers),
        "timeout": _optional(checks.seconds, "timeout", config.timeout),
        "prefetch_bytes": _optional(checks.integer, "prefetch_bytes", config.prefetch_bytes, 1),
        "prefetch_factor": _optional(checks.integer, "prefetch_factor", config.prefetch_factor, 1),
    }


def _check_worker_options(options: Any, kind: WorkerType) -> dict[str, Any] | None:
    if options is None:
        return None
    if not isinstance(options, Mapping):
        raise ConfigError(f'worker_options must be a dict, as {{"num_cpus": 2}}, not {options!r}.')
    if options and kind != "ray":
        raise ConfigError('worker_options are for Ray actors. Pass worker_type="ray", or none.')
    if taken := sorted(_OWN_ACTOR_OPTIONS.intersection(options)):
        raise ConfigError(
            f"worker_options has {', '.join(taken)}, but the loader itself names, restarts and "
            "ends its actors, and gives each one task at a time. Remove that."
        )
    return dict(options)


def _optional(check: Callable[..., Any], name: str, value: Any, *limits: int) -> Any:
    return None if value is None else check(name, value, *limits)


def _check_balance(costs: Any) -> Dealer | None:
    if costs is None or isinstance(costs, Dealer):
        return costs
    return Balance(checks.costs("balance", costs))


def _check_mask_key(key: Any) -> Any:
    if key is not None and not isinstance(key, str):
        raise ConfigError(f"mask_key must be a string or None, not {key!r}.")
    return key


def _check_max_skipped(most: Any) -> float:
    """A float is a share and an integer is a count. A share of 0 becomes a count of 0."""
    if isinstance(most, float) and 0 <= most <= 1:
        return most or 0
    return checks.integer("max_skipped, if not a share from 0 to 1,", most, 0)
