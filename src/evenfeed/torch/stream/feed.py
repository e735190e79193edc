"""The loader's feed for a `Stream`: assembles updates, and remembers the places around one."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from evenfeed.agreement import Agreement
from evenfeed.engine.delivering import Transfer
from evenfeed.errors import ConfigError, EvenfeedError, StateError, warn
from evenfeed.fetch.seeding import Seeding
from evenfeed.plan.hashing import Ids
from evenfeed.plan.split import Split
from evenfeed.plan.step import MaskWatch, Step
from evenfeed.position import Position
from evenfeed.settings import Settings
from evenfeed.sources.stream import Stream
from evenfeed.stats import Meter
from evenfeed.torch.stream import hugging_face
from evenfeed.torch.stream.likeness import Likeness
from evenfeed.torch.stream.saving import identity, read_place, write_place
from evenfeed.torch.stream.source import Source
from evenfeed.torch.stream.tally import require_group, tally
from evenfeed.torch.stream.track import Made, Tracks
from evenfeed.torch.stream.turns import Place, Turns
from evenfeed.world import World


@dataclass(frozen=True)
class Update:
    """The plan of one update, which a stream knows only once it has read it."""

    seed: int
    split: Split
    full_rows: int
    global_size: int
    parts: list[tuple[Ids, int]]  # each micro-batch's ids and real rows
    before: Place
    after: Place

    def update(self, epoch: int, step: int) -> int:
        return self.before.update

    def size(self, epoch: int, step: int) -> int:
        return self.global_size

    def spec(self, epoch: int, step: int) -> None:
        return None

    tokens = spec

    def ids(self, epoch: int, index: int) -> Ids:
        return self.parts[index % len(self.parts)][0]

    draws = ids

    def rows(self, epoch: int, index: int) -> tuple[int, int]:
        ids, real = self.parts[index % len(self.parts)]
        return len(ids), real

    def is_last(self, epoch: int, index: int) -> bool:
        return self.after.epoch > epoch and (index + 1) % len(self.parts) == 0


class StreamFeed:
    def __init__(
        self, stream: Stream, settings: Settings, position: Position, watch: MaskWatch
    ) -> None:
        if settings.workers.count and settings.workers.type == "thread":
            raise ConfigError('Threads cannot share a Stream. Use worker_type="process".')
        workers = settings.workers
        if settings.max_skipped is not None or workers.auto or workers.prefetch_bytes:
            raise ConfigError(
                'A Stream takes neither on_error="skip", num_workers="auto" nor prefetch_bytes. '
                "Catch errors in the dataset, and give a number of workers and a prefetch_factor."
            )
        self.meter = Meter()
        self.meter.costs.workers = settings.workers.count
        settings.intent.sizes.require_fixed("Stream", "does not know its samples ahead")
        if hugging_face.has_shuffle_buffer(stream.dataset):
            warn(
                "This dataset has a shuffle buffer of its own, which its state forgets: a resume "
                "would lose and repeat samples. Remove its .shuffle() and give the loader "
                "shuffle=True, which resumes exactly."
            )
        self._source, self._position, self._watch = Source(stream), position, watch
        intent = settings.intent
        intent = replace(intent, may_split=intent.may_split or self._source.is_presplit)
        self.settings, self.world = replace(settings, intent=intent), World(intent)
        self._agreement, self._likeness = Agreement(), Likeness()
        self._announce()

        self._places = [Place(0, 0, 0)]  # that the position can be at, the latest last
        self._began = self._places[0]  # the current pass, which set_epoch can have repeated
        self._turns: Turns | None = None
        self._transfer: Transfer | None = None
        self._spare: list[Any] = []
        self._current: tuple[Update, list[Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_turns": None, "_transfer": None}

    def batches(self) -> int:
        raise TypeError("A loader over a Stream has no length.")

    def rows(self) -> int:
        return self.world.rows

    def begin(self) -> None:
        tracks = self._tracks()
        require_group(tracks.ranks)
        split = hugging_face.split_by_node(self._source.stream.dataset)
        if split is not None and split != tracks.ranks and tracks.split.world_size > 1:
            raise ConfigError(
                f"The dataset was split for rank {split.rank} of {split.world_size}, but this is "
                f"rank {tracks.split.rank} of {tracks.split.world_size}. Let evenfeed split it."
            )
        self._began = self._place()
        self._announce()
        self._agreement.check(tracks.ranks)
        self._agreement.compare_position(tracks.ranks, self._position.epoch, self._position.index)

    def get(self) -> tuple[Any, Step]:
        if self._current is None or self._position.index % len(self._current[0].parts) == 0:
            self._current = update, _ = self._assemble(together=True)
            self._places = [self._began, update.before, update.after]
            assert self._turns is not None
            self._turns.advance(len(update.parts), update.after)
        return self._deliver(*self._current)

    def peek(self) -> Any:
        within = self._position.index % self.settings.intent.sizes.micro_batches
        update, batches = (
            self._current if within and self._current else self._assemble(together=False)
        )
        return self._deliver(update, copy.deepcopy(batches))[0]

    def state(self, after: Step | None) -> dict[str, Any]:
        if after is None:
            return write_place(self._tracks(), self._place())
        if not isinstance(update := after._plan, Update):
            raise ConfigError("after must be a Step of this loader.")
        return write_place(self._tracks(), update.after if after.ends_update else update.before)

    def load(self, state: object, *, resize: bool) -> tuple[int, int]:
        tracks = self._tracks()
        place, seed = read_place(state, tracks, resize=resize, any_seed=self.world.adopts_seed)
        self.world.adopt(seed)
        self._places = [place]
        return place.epoch, place.step * tracks.split.micro_batches

    def find(self, update: int) -> NoReturn:
        raise ConfigError(
            "A Stream has no plan to look an update up in. Use set_epoch, or load a saved state."
        )

    ids_at = find

    def enter(self, epoch: int) -> None:
        self._places = [Place(epoch, 0, self._places[-1].update)]

    def rest(self) -> None:
        self.close()

    def close(self) -> None:
        self._turns = None  # PyTorch stops the workers of an iterator that is dropped
        transfer, self._transfer = self._transfer, None
        if transfer is not None:
            transfer.close()

    def describe(self) -> str:
        return "a stream"

    def _announce(self) -> None:
        shared = identity(self._tracks())
        if not self._source.stream.presplit:
            seeds = hugging_face.shuffle_seeds(self._source.stream.dataset)
            shared["the seed of the dataset's own .shuffle()"] = seeds
        self._agreement.announce(self.world.ranks, shared)

    def _tracks(self) -> Tracks:
        settings, intent = self.settings, self.world.intent
        split = self.world.split
        rows = intent.sizes.global_size(split, evenly_for="Stream") // split.blocks
        return Tracks(
            self._source,
            settings.recipe,
            settings.framework,
            split,
            max(settings.workers.count, 1),
            rows,
            self.world.seed,
            intent.shuffle,
            intent.sizes.last_batch,
        )

    def _place(self) -> Place:
        epoch = self._position.epoch
        step = self._position.index // self.settings.intent.sizes.micro_batches
        known = (place for place in reversed(self._places) if place[:2] == (epoch, step))
        # Otherwise the last pass was abandoned, and this is the start of the next epoch.
        return next(known, Place(epoch, 0, self._places[-1].update))

    def _assemble(self, *, together: bool) -> tuple[Update, list[Any]]:
        """The update at the position. Without `together`, as far as this rank alone can tell."""
        if self.world.group_appeared:
            self._take_up_group()
        tracks, place = self._tracks(), self._place()
        parts, drops = tracks.split.micro_batches, tracks.last_batch == "drop"
        needed = parts if drops else 1  # batches for a rank to take part in an update
        turns, taken, found = self._look(tracks, place, parts, parts + needed)

        counts = [sum(made.real for made in taken), found >= needed, found >= parts + needed]
        counts.append(taken[0].first if taken and not self._source.splits_ranks else 0)
        table = tally(tracks.ranks, counts) if together else [counts]
        sizes, has_this, has_next, firsts = zip(*table, strict=True)
        self._likeness.compare(place.epoch, [*firsts, *(made.first for made in taken)])
        enough = all if drops else any
        if not enough(has_this) and (together or tracks.split.world_size == 1):
            raise _ran_dry(place, drops)
        after = turns.following(taken, ends_epoch=not enough(has_next))
        if not taken:
            self._spare = self._spare or [tracks.first_sample()]
            taken.append(tracks.filler(self._spare[0], place.epoch))
        while len(taken) < parts:
            taken.append(taken[0]._replace(batch=copy.deepcopy(taken[0].batch), real=0))
        shapes = [(made.ids, made.real) for made in taken]
        update = Update(tracks.seed, tracks.split, tracks.rows, sum(sizes), shapes, place, after)
        return update, [made.batch for made in taken]

    def _look(
        self, tracks: Tracks, place: Place, wanted: int, ahead: int
    ) -> tuple[Turns, list[Made], int]:
        """Up to `wanted` batches, and how many of the next `ahead` there are."""
        try:
            if self._turns is None or self._turns.place is not place:
                self._turns = None
                if any(cursor.needs_replay for cursor in place.cursors):
                    warn(
                        f"The stream has no state, so this epoch's first {place.step:,} steps are "
                        "replayed. Give it state_dict and load_state_dict to resume at once."
                    )
                self._turns = Turns(tracks, self.settings.workers, place)
            found = self._turns.look(ahead)
            for item in found[:wanted]:
                if isinstance(item, EvenfeedError):
                    raise item
        except BaseException:
            self._turns = None
            raise
        taken = [item for item in found[:wanted] if isinstance(item, Made)]
        fails_later = bool(found) and not isinstance(found[-1], Made)
        return self._turns, taken, ahead if fails_later else len(found)

    def _take_up_group(self) -> None:
        before = self.world.ranks
        self.world.refresh()
        if self.world.ranks != before and self._place().step:
            raise ConfigError(
                "This stream was started before the process group, so its epoch is not split. "
                "Build the loader after init_process_group."
            )

    def _deliver(self, update: Update, batches: list[Any]) -> tuple[Any, Step]:
        epoch, index, recipe = self._position.epoch, self._position.index, self.settings.recipe
        made, delivered = self.settings.styles(update.split.world_size, self._watch)
        step, batch = Step(epoch, index, update, made), batches[index % len(batches)]
        if recipe.batch_transform is not None:
            # Not in the worker, which cannot know the step before the ranks have counted.
            ids, framework = update.ids(epoch, index), self.settings.framework
            work = partial(recipe.transform_batch, batch, ids, framework, np.empty, step)
            stage = f"batch_transform {update.split.rank} {index}"
            batch = Seeding(update.seed, borrowed=True).run_seeded(work, stage, epoch)
        recipe.add_mask(batch, step)
        self._transfer = self._transfer or self.settings.destination.open()
        if self._transfer is not None:
            batch = self._transfer.finish(self._transfer.start(batch))
        return batch, Step(epoch, index, update, delivered)


def _ran_dry(place: Place, drops: bool) -> EvenfeedError:
    if place.step:
        return StateError(
            "The stream ended at a place where more samples followed when the state was saved. "
            "Resume with the same data, or go on with set_epoch."
        )
    if drops:
        return ConfigError(
            "Dropping the last batch leaves nothing: some rank's stream does not fill one update. "
            "Keep the last batch, or use a smaller one."
        )
    return ConfigError(
        f"The stream is empty in epoch {place.epoch}. Check its path and filters, and that its "
        "__iter__ starts from the beginning each time."
    )
