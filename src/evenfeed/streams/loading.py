"""Finds a rank's place in a stream from the states that the old ranks saved."""

from evenfeed.config import Config
from evenfeed.distributed.ranks import Ranks, process_ranks
from evenfeed.errors import StateError
from evenfeed.state import Notes, State, read_notes
from evenfeed.streams import dealing, hugging_face, saving
from evenfeed.streams.opener import StreamOpener
from evenfeed.streams.parts import Origin, Part
from evenfeed.streams.saving import HARDWARE, SIZES, Saved, StreamPosition
from evenfeed.util.arrays import ceil_div


def load(
    state: object, owner: State, source: StreamOpener, config: Config, *, resize: bool
) -> Saved:
    """`state` is one rank's or a list of all. The result is as if `owner` had saved it."""
    states = saving.states_in(state)
    free = set() if config.seed_from == "caller" else {"seed"}
    if source.is_bare:
        own = states[process_ranks().rank % len(states)]
        saved = saving.read(own, owner, free, resize=resize)
        if saved.position.step:
            source.require_same_data(saved.notes)
        return saved

    free |= {"rank", *HARDWARE, *(SIZES if resize else ())}
    if "splits" in read_notes(states[0]):
        # One process may have read the stream whole, and in the same way.
        free |= {"source"}
    # Model-parallel processes have saved the same state several times.
    every = [saving.read(each, owner, free, resize=resize) for each in states]
    by_rank = {saved.fields["rank"]: saved for saved in every}
    rank = int(owner["rank"])
    saved = by_rank.get(rank, every[0])
    _require_same_moment(every)
    if saved.position.step == 0:
        return saved

    source.require_same_data(saved.notes)
    is_unchanged = all(saved.fields[name] == owner[name] for name in (*HARDWARE, SIZES[0]))
    is_unchanged &= saved.fields["source"] == owner["source"]
    if "splits" in saved.notes:
        is_unchanged &= ("lone_worker" in saved.notes) == _has_lone_worker(config, source)
    if is_unchanged and rank in by_rank:
        return saved
    stays = source.stays_with_rank(Ranks(rank, int(owner["world_size"])))
    return saved._replace(position=_deal_anew(by_rank, owner, stays_with_rank=stays))


def notes_of(config: Config, source: StreamOpener) -> Notes:
    """What a state must say of the stream, for other readers to go on from it."""
    return source.notes() | ({"lone_worker": True} if _has_lone_worker(config, source) else {})


def _has_lone_worker(config: Config, source: StreamOpener) -> bool:
    """Hugging Face's streams draw other numbers in one of PyTorch's workers than outside it."""
    is_lone = config.has_torch_workers and config.num_workers == 1
    return is_lone and hugging_face.is_hugging_face(source.dataset)


def _require_same_moment(every: list[Saved]) -> None:
    moments = {(*saved.position[:3], saved.fields["world_size"]) for saved in every}
    if len(moments) > 1:
        updates = sorted({saved.position.update for saved in every})
        raise StateError(
            f"These states are not from one moment of one run: they were saved at updates "
            f"{updates}. Pass those that all ranks saved after the same update."
        )


def _deal_anew(by_rank: dict[int, Saved], owner: State, *, stays_with_rank: bool) -> StreamPosition:
    rank, world_size, workers = (int(owner[n]) for n in ("rank", "world_size", "num_workers"))
    first = next(iter(by_rank.values()))
    old_size = first.fields["world_size"]
    if stays_with_rank and old_size != world_size:
        raise StateError(
            f"This stream was split by hand among {old_size} ranks, and there are now "
            f"{world_size}. Finish the epoch on {old_size}, or go on with set_epoch. A stream "
            "that evenfeed splits resumes on any number."
        )
    has_all = len(by_rank) == old_size
    if has_all and not stays_with_rank:
        parts = [part for old in sorted(by_rank) for part in _parts_left(by_rank[old])]
        cursors = dealing.deal(parts, world_size * workers)[rank::world_size]
    elif old_size == world_size and rank in by_rank:
        cursors = dealing.deal(_parts_left(by_rank[rank]), workers)
    else:
        raise StateError(
            f"This is rank {rank} of {world_size}, and it was given the state of rank(s) "
            f"{sorted(by_rank)} of {old_size}. Within an epoch, each rank needs its own state, or "
            "on another world size a list of the states of all old ranks. If the nodes saved to "
            "their own disks, copy all the files to each."
        )
    return first.position._replace(turn=0, cursors=tuple(cursors))


def _parts_left(saved: Saved) -> list[Part]:
    fields = saved.fields
    rows = fields["global_batch_size"] // (fields["world_size"] * fields["micro_batches"])
    block_batches = ceil_div(fields["shuffle_buffer"], rows) or 1
    parts: list[Part] = []
    for worker, cursor in enumerate(saved.position.cursors):
        place = fields["rank"], fields["world_size"], worker, fields["num_workers"]
        origin = Origin(*place, rows, "lone_worker" in saved.notes)
        parts += dealing.parts_left(origin, cursor, block_batches)
    return parts
