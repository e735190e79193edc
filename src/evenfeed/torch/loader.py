"""`Loader` as a subclass of PyTorch's `DataLoader`, with its arguments and attributes."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils import data

from evenfeed.batchings.base import VariableBatching
from evenfeed.config import Config
from evenfeed.distributed.group import TorchGroup
from evenfeed.distributed.ranks import Ranks
from evenfeed.engine.base import WorkerType
from evenfeed.errors import ConfigError
from evenfeed.fetch.context import Context
from evenfeed.handle import Handle
from evenfeed.indexed.samplers import Sampled
from evenfeed.iterator import Request
from evenfeed.loader import Loader
from evenfeed.plan.batching import LastBatch, Ramp
from evenfeed.sources.base import has_own_order, is_endless
from evenfeed.sources.stream import Stream
from evenfeed.state import SavedState
from evenfeed.step import Step
from evenfeed.streams.saving import is_of_split_stream
from evenfeed.torch import arguments, frameworks, reseeding, samplers
from evenfeed.torch.arguments import WORKER_ATTRIBUTES, Indexing, is_iterable
from evenfeed.torch.backend import Torch
from evenfeed.torch.device import check_device
from evenfeed.torch.hooks import FrameworkHooks
from evenfeed.torch.mesh import data_parallel_ranks
from evenfeed.torch.transforming import SeededTransform
from evenfeed.torch.views import BatchView, SamplerView, real_sampler
from evenfeed.util import checks
from evenfeed.util.encoding import has_state

T_co = TypeVar("T_co", covariant=True)

# PyTorch gives batch_size=None a meaning of its own.
_UNSET: Any = ...
_CONTEXT = "_DataLoader__multiprocessing_context"


class Assignable:
    """A property that gives way to an attribute of the same name."""

    def __init__(self, computed: Any) -> None:
        self._computed = computed

    def __get__(self, instance: Any, owner: type) -> Any:
        return self._computed.__get__(instance, owner)


class DataLoader(FrameworkHooks, data.DataLoader[T_co]):
    """A subclass of PyTorch's `DataLoader` that has all members of `evenfeed.Loader`.

    It takes the arguments of both classes. These are new, or differ from `evenfeed.Loader`'s.

    Args:
        persistent_workers: False, as in PyTorch, so that edits to the dataset reach the workers.
        seed: If None, it comes from the sampler, `generator` or, in one process, torch's global
            generator, and a loaded state replaces it.
        augmentation_seed: If None, it is `seed` if that is given, and else a draw from `generator`
            or from torch's global generator.
        prefetch_factor: Batches ahead for each worker. If None, the loader chooses.
        device: Deliver batches and the step's tensors there, one batch ahead.
        device_transform: `device_transform(batch, step)`, applied on the batch's device. On a GPU
            it runs ahead, on a side stream. It may be called more than once for a batch.
        mesh: A `DeviceMesh`. Data is split along its data-parallel axes, and the same along others.
        snapshot_every_n_steps: torchdata's. It is not needed, since every state is exact.

    Examples:
        >>> from evenfeed.torch import DataLoader
        >>> list(DataLoader(range(5), batch_size=2))
        [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    # PyTorch's constructor sets the attributes that programs read and assign. Each use of the
    # loader begins by looking whether they have changed.

    # PyTorch has no such members, so programs and subclasses may use these names for their own.
    epoch: Any = Assignable(Loader.epoch)
    index: Any = Assignable(Loader.index)
    step: Any = Assignable(Loader.step)
    # These are attributes, unless evenfeed's own arguments make them vary.
    dataset: Any = None
    # This is the kind of pass that `_get_iterator` makes.
    _request = Request()
    batch_size: Any = Assignable(property(lambda loader: loader._varying_batch_size()))  # noqa: SLF001
    num_workers: Any = Assignable(property(lambda loader: Loader.stats(loader).workers))

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = _UNSET,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
        device: torch.device | str | int | None = None,
        device_transform: Callable[[Any, Step], Any] | None = None,
        mesh: Any = None,
        global_batch_size: int | Ramp | None = None,
        batching: VariableBatching | None = None,
        micro_batches: int = 1,
        seed: int | None = None,
        augmentation_seed: int | None = None,
        last_batch: LastBatch | None = None,
        uneven: bool = False,
        balance: Iterable[float] | None = None,
        transform: Callable[[Any, Context], Any] | None = None,
        batch_transform: Callable[[Any, Step], Any] | None = None,
        mask_key: str | None = None,
        worker_type: WorkerType = "process",
        worker_options: Mapping[str, Any] | None = None,
        calls_set_epoch: bool | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_skipped: float = 0.5,
        prefetch_bytes: int | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        sized_otherwise = global_batch_size is not None or batching is not None
        splitting = (distributed, rank, world_size, mesh)
        self._has_own_split = sized_otherwise or any(each is not None for each in splitting)
        self._has_seed = seed is not None
        self._may_call_sampler = calls_set_epoch is None or bool(calls_set_epoch)
        if (original := frameworks.loader_being_copied(batch_sampler)) is not None:
            sampler, batch_sampler, batch_size, shuffle, drop_last = original._given_indexing  # noqa: SLF001
        self._given_indexing = (sampler, batch_sampler, batch_size, shuffle, drop_last)
        if drop_last and last_batch not in (None, "drop"):
            raise ConfigError(f"drop_last=True contradicts last_batch={last_batch!r}. Remove one.")
        if batch_sampler is not None and sized_otherwise:
            raise ConfigError("batch_sampler excludes global_batch_size and batching. Remove one.")
        has_batch_size = batch_size is not _UNSET and batch_size is not None
        if batch_size is _UNSET or (batch_size is None and sized_otherwise):
            batch_size = 1

        is_alone = world_size == 1 or (distributed is not None and not distributed)
        self._is_split = self._has_own_split and not is_alone
        self._shuffle = checks.flag("shuffle", bool(shuffle))
        shuffles_itself = has_own_order(dataset) or (self._is_split and is_iterable(dataset))
        has_sampler = sampler is not None or batch_sampler is not None
        if has_sampler and (isinstance(dataset, Stream) or is_endless(dataset)):
            raise ConfigError("A Stream or a Scan takes no sampler. Use shuffle=.")
        self._init_as_pytorch(
            dataset,
            batch_size=None if batch_size is None else checks.integer("batch_size", batch_size, 1),
            shuffle=None if shuffles_itself and not has_sampler else shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            collate_fn=collate_fn,
            drop_last=drop_last or last_batch == "drop",
            generator=generator,
        )
        workers = {
            "num_workers": num_workers,
            "collate_fn": self.collate_fn,
            "pin_memory": pin_memory,
            "timeout": timeout or 0,
            "worker_init_fn": worker_init_fn,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
            "multiprocessing_context": arguments.check_context(multiprocessing_context),
        }
        vars(self).update(workers, pin_memory_device=pin_memory_device, in_order=in_order)

        self._indexing = Indexing.of(vars(self), None)
        self._sampling = sampling = self._read_sampling()
        if rank is None and mesh is None:
            samplers.warn_if_ranks_read_alike(self._indexing.sampler, asks_for_split=self._is_split)
        asked = dict(sampling.config)
        for name, given in {"seed": seed, "rank": rank, "world_size": world_size}.items():
            asked[name] = arguments.agree(name, given, asked.get(name, given), "sampler")
        if mesh is not None:
            for name, found in data_parallel_ranks(mesh)._asdict().items():
                asked[name] = arguments.agree(name, asked[name], found, "mesh")
        if device_transform is not None:
            checks.function("device_transform", device_transform)
            device_transform = SeededTransform(device_transform)
        config = Config(
            batch_size=batch_size if has_batch_size else None,
            global_batch_size=global_batch_size,
            batching=batching,
            micro_batches=micro_batches,
            augmentation_seed=augmentation_seed,
            uneven=uneven,
            balance=balance,
            transform=transform,
            batch_transform=batch_transform,
            device_transform=device_transform,
            mask_key=mask_key,
            worker_type=worker_type,
            worker_options=worker_options,
            calls_set_epoch=calls_set_epoch,
            on_error=on_error,
            max_skipped=max_skipped,
            prefetch_bytes=prefetch_bytes,
            distributed=distributed,
            backend=Torch(
                device=check_device(device),
                group=TorchGroup(compares_all_processes=mesh is not None),
            ),
            stateful=dataset if has_state(dataset) and not is_iterable(dataset) else None,
            evens_ranks=self._is_split or mask_key is not None or last_batch == "pad",
            may_read_all=not has_own_order(dataset),
            may_be_empty=not (self._has_own_split or has_own_order(dataset)),
            peers_share_batches=mesh is not None,
            last_batch=last_batch or "short",
        )
        config = replace(config, **self._size_config(config))
        config = replace(config, **arguments.worker_config(config, workers))
        asked["prefetch_factor"] = prefetch_factor or asked.get("prefetch_factor", prefetch_factor)
        is_for_order = asked["seed"] is None
        asked["seed"] = 0 if is_for_order else asked["seed"]
        config = replace(config, **asked).checked()
        if seed is None:
            config = self._with_drawn_seed(config, is_for_order)

        self._set_up(dataset, config, sampling.data)
        self._position.use_sampler(sampling.epochs)
        self._show_as_pytorch(sized_otherwise=sized_otherwise)

    def _init_as_pytorch(self, dataset: Any, **options: Any) -> None:
        stand_in = arguments.stand_in_for(dataset)
        if options["shuffle"] and not is_iterable(dataset) and arguments.length_of(dataset) == 0:
            raise ConfigError("The dataset is empty. Check its path, split or filter.")
        try:
            data.DataLoader.__init__(self, stand_in, **options)
        except ValueError as error:
            raise ConfigError(f"These arguments do not go together: {error}") from None
        if stand_in is not dataset or is_iterable(dataset):
            vars(self)["dataset"] = dataset

    def _with_drawn_seed(self, config: Config, is_for_order: bool) -> Config:
        generator = self._sampling.generator or self.generator
        drawn = arguments.draw_seed(generator)
        if generator is None:
            reseeding.note_new_loader()
        if not is_for_order:
            return replace(config, drawn_seed=drawn)
        seed_from: Any = "process" if generator is None else "run"
        return replace(config, seed=drawn, drawn_seed=drawn, seed_from=seed_from)

    def _show_as_pytorch(self, *, sized_otherwise: bool) -> None:
        attributes = vars(self)
        config = Handle(self).config
        if config.num_workers and config.num_workers != "auto":
            attributes["prefetch_factor"] = config.prefetch_factor or 2
        if config.num_workers == "auto":
            del attributes["num_workers"]
        if sized_otherwise:
            del attributes["batch_size"]
        # PyTorch's property keeps this one under another name.
        attributes[_CONTEXT] = attributes.pop("multiprocessing_context")
        self._workers_seen = self._workers_at_first = self._worker_attributes()
        self._show_views()
        if config.num_workers != "auto" and config.worker_type == "process":
            self.check_worker_number_rationality()

    def _show_views(self) -> None:
        """Views stand in for the samplers wherever the loader does not simply iterate those."""
        attributes = vars(self)
        is_split_here = self._has_own_split or self._attached is not None
        is_split_here |= has_own_order(self.dataset) or self._is_split
        if self._sampling.kind is None and not is_split_here:
            return
        batches = attributes["batch_sampler"]
        has_own_batches = batches is not None and attributes.get("batch_size", 1) is None
        is_known = has_own_batches and self._sampling.kind is not None
        view = SamplerView(self._indexing.sampler if is_known else real_sampler(self.sampler))
        view.bind(self)
        attributes["sampler"] = view
        if batches is None or (has_own_batches and not is_split_here):
            return
        if is_split_here:
            attributes["batch_sampler"] = BatchView(view)
        else:
            # Lightning would repeat a plain assignment on its copy, over the sampler that it adds.
            vars(batches)["sampler"] = view

    def _varying_batch_size(self) -> int | None:
        """Rows in each full batch of this rank; None if that varies."""
        handle = Handle(self)
        return None if handle.config.batching is not None else handle.current.feed.rows()

    # Passes

    def __iter__(self) -> Any:
        return self._get_iterator()

    def _get_iterator(self) -> Any:
        """PyTorch's subclasses override this, or call it to begin again."""
        request = self._request
        config = Handle(self).config
        has_drawn_order = config.shuffle and config.reads_all and config.drawn_seed == config.seed
        if has_drawn_order and self._sampling.generator is None and self.generator is None:
            request = request._replace(around_pass=reseeding.watch)
        return super()._iterate(request)

    def _iterate(self, request: Request) -> Iterator[Any]:
        """A subclass's `_get_iterator` finishes the batches of `steps` and `forever` too."""
        # The masks of steps can tell filler from samples.
        sampled = self._sampling.data
        may_even = isinstance(sampled, Sampled) and not sampled.is_uneven_on_purpose
        handle = Handle(self)
        if request.with_steps and may_even and sampled.own_ranks and not handle.config.evens_ranks:
            handle.configure(evens_ranks=True)
        if type(self)._get_iterator is DataLoader._get_iterator:  # noqa: SLF001
            return super()._iterate(request)

        self._request = request._replace(with_steps=False)
        try:
            batches: Iterator[Any] = self._get_iterator()
        finally:
            del self._request
        if request.with_steps:
            return ((batch, self._position.steps[-1]) for batch in batches)
        return batches

    def _as_asked(self, request: Request) -> Request:
        """As in PyTorch, a pass of one epoch leaves the dataset and the next epoch alone."""
        if request.epochs != 1:
            return request
        return request._replace(sets_epoch=False, reads_next_epoch=request.with_steps)

    def _prepare_pass(self) -> None:
        super()._prepare_pass()
        position = self._position
        # The script may have kept an unfinished iterator, and its changes are for this pass.
        self._follow_indexing()
        position.follow_sampler(ends_look=True)
        own = position.current
        # Only the script's calls move a DistributedSampler then, so its epoch may come again.
        is_up_to_sampler = self._sampling.kind == "distributed" and not self._may_call_sampler
        if is_up_to_sampler and not (own.is_running or own.place.is_restored):
            position.set_epoch(position.sampler.scripts_epoch)

    # What the caller has changed

    def _follow_caller(self) -> None:
        position = self._position
        supply = position.supply
        workers = self._worker_attributes()
        if changed := {n: v for n, v in workers.items() if v is not self._workers_seen[n]}:
            fields = arguments.worker_config(supply.config, changed)
            supply.configure(replace(supply.config, **fields).checked())
            self._workers_seen = workers
        # As in PyTorch, a sampler's changes are for the next pass, not for one that is running.
        if not position.current.is_running:
            position.follow_sampler()
            self._follow_indexing()

    def _follow_indexing(self, *, anyway: bool = False) -> None:
        indexing = Indexing.of(vars(self), self._indexing)
        is_same = indexing.is_same_as(self._indexing)
        if is_same and not anyway and not samplers.has_changed(indexing.sampler, self._sampling):
            return
        position = self._position
        config = position.supply.config
        before = self._sampling.config | self._size_config(config)
        self._indexing = indexing
        self._sampling = self._read_sampling()
        now = self._sampling.config | self._size_config(config)
        # What has not changed may have been set otherwise by an adapter.
        gone = {name: getattr(Config, name) for name in before.keys() - now.keys()}
        changes = gone | {name: value for name, value in now.items() if value != before.get(name)}
        if "seed" in changes:
            changes |= {"seed_from": "caller", "saved_seeds": None}
        position.supply.replace_data(self._sampling.data, replace(config, **changes).checked())
        position.use_sampler(self._sampling.epochs)
        position.follow_sampler()

    def _read_sampling(self) -> samplers.Sampling:
        return arguments.read_sampling(
            self._indexing,
            shuffle=self._shuffle,
            is_split=self._is_split,
            has_seed=self._has_seed,
            may_call=self._may_call_sampler,
        )

    def _size_config(self, config: Config) -> dict[str, Any]:
        indexing = self._indexing
        kept = "short" if config.last_batch == "drop" else config.last_batch
        fields: dict[str, Any] = {"last_batch": "drop" if indexing.drop_last else kept}
        if config.global_batch_size is None and config.batching is None:
            fields["batch_size"] = indexing.batch_size or 1
            fields["unbatched"] = indexing.batch_size is None and not indexing.yields_batches
        return fields

    def _worker_attributes(self) -> dict[str, Any]:
        attributes = vars(self)
        found = {name: attributes.get(name) for name in WORKER_ATTRIBUTES}
        return found | {"multiprocessing_context": attributes[_CONTEXT]}

    def _assigned_attributes(self) -> dict[str, Any]:
        now = self._worker_attributes()
        return {name: now[name] for name in now if now[name] is not self._workers_at_first[name]}

    def _split_among(self, ranks: Ranks | None) -> None:
        super()._split_among(ranks)
        was_split = self._is_split
        self._is_split |= ranks is None or ranks.world_size > 1
        if self._is_split and not was_split and is_iterable(self.dataset):
            self._follow_indexing(anyway=True)
        self._show_views()

    def _prepare_for(self, state: SavedState) -> None:
        """On one rank an iterable dataset is read whole, but several have made it a stream."""
        is_read_whole = is_iterable(self.dataset) and not self._is_split
        if is_read_whole and Handle(self).config.may_split and is_of_split_stream(state):
            self._is_split = True
            self._follow_indexing(anyway=True)

    def __bool__(self) -> bool:
        """As in PyTorch, an empty loader is false."""
        return not Handle(self).config.may_be_empty or operator.length_hint(self, 1) > 0

    def __copy__(self) -> Self:
        loader = super().__copy__()
        if self._attached is not None:
            # The accelerator knows only this loader, and makes the passes of both.
            vars(loader).update(_position=self._position, _attached=self._attached)
        return loader

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The views' weak references were not copied.
        for view in (state["sampler"], getattr(state["batch_sampler"], "sampler", None)):
            if type(view) is SamplerView and view.loader is None:
                view.bind(self)
