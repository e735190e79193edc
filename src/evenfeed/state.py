"""The saved form of a position: a flat dict of JSON scalars with fixed keys.

Version 2 adds **notes**, such as the augmentation seed. They follow the text of "source", because
`torch.distributed.checkpoint` cannot load a checkpoint that lacks a key of the current state.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeGuard

from evenfeed.errors import StateError
from evenfeed.plan.batching import LastBatch, Ramp
from evenfeed.plan.order import contents_differ
from evenfeed.plan.plan import Plan, PlanPosition
from evenfeed.plan.seeds import derive_key

State = dict[str, bool | int | str]
Notes = dict[str, Any]
SavedState = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_FORMAT = "evenfeed"
_NEWEST_VERSION = 2
_BEFORE_NOTES = " | "
POSITION_FIELDS: dict[str, type] = dict.fromkeys(PlanPosition._fields, int)
_RESIZABLE = ("batching", "global_batch_size", "last_batch")
_OF_THE_DATA = ("source", "length")
_NO_REASON_IF_FREE = ("seed", "rank", "world_size", "micro_batches", "num_workers")


def identity(plan: Plan) -> State:
    """What decides the samples of each step. The ranks and the workers do not."""
    return {
        "source": plan.order.name,
        "length": plan.order.length,
        "seed": plan.order.seed,
        "shuffle": plan.order.shuffle,
        "batching": plan.batching.name,
        "global_batch_size": plan.batching.global_size,
        "last_batch": kept_or_dropped(plan.batching.last_batch),
    }


def kept_or_dropped(last_batch: LastBatch) -> str:
    """A state does not tell "short" from "pad", which differ only in filler."""
    return "drop" if last_batch == "drop" else "keep"


def write_state(plan: Plan, position: PlanPosition, notes: Notes) -> State:
    if plan.layout.contents:
        notes = {**notes, "contents": plan.layout.contents}
    stages = _stages_before(position.update, plan)
    if len(stages) > 1:
        notes = {**notes, "ramp": stages}
    _, size = stages[-1]
    return seal({**identity(plan), "global_batch_size": size, **position._asdict()}, notes)


def _stages_before(update: int, plan: Plan) -> Ramp:
    """A state holds only these, so that a run may add or change the later ones."""
    first, *later = plan.ramp
    return [first, *(stage for stage in later if stage[0] < update)]


def _as_argument(ramp: Ramp) -> int | Ramp:
    return ramp if len(ramp) > 1 else ramp[0][1]


def read_state(
    state: object, plan: Plan, *, resize: bool, any_seed: bool, advice: str = ""
) -> tuple[PlanPosition, int]:
    """The position and seed in `state`, if it is whole and `plan` can go on from it.

    `advice` says how the batching can have the steps of a state, if that is not plain.
    """
    mine: dict[str, Any] = identity(plan)
    free: tuple[str, ...] = (*_RESIZABLE, "seed") if any_seed else _RESIZABLE
    if plan.order.is_resizable:
        free += ("length",)
    elif _may_be_of_other_data(state, plan) and _scalar(state.get("offset")) == 0:
        # Between epochs the data may have changed. Some sources have their sizes in their name.
        free += _OF_THE_DATA
    fields = unseal(state, mine, POSITION_FIELDS, free)
    position = PlanPosition(*(fields[name] for name in POSITION_FIELDS))
    stages = read_notes(state).get("ramp", [(0, fields["global_batch_size"])])
    stages = [(first, size) for first, size in stages]
    has_same_updates = stages == _stages_before(position.update, plan)
    fields["global_batch_size"] = _as_argument(stages)
    mine["global_batch_size"] = _as_argument(stages if has_same_updates else plan.ramp)
    changed = [name for name in (*_OF_THE_DATA, *_RESIZABLE) if fields[name] != mine[name]]
    if "batching" in changed and "global_batch_size" in changed:
        # The size follows from the batching.
        changed.remove("global_batch_size")
    if position.offset and "batching" in changed:
        raise StateError(
            f"This state belongs to another loader: batching was {fields['batching']!r} and is now "
            f"{mine['batching']!r}. That cannot change in the middle of an epoch. Build the "
            "batching from the same data and arguments, in the same order; that works on other "
            "numbers of ranks too. Between epochs, load_state_dict(resize=True) takes any batching."
            f"{advice}"
        )
    if position.offset and "global_batch_size" in changed and plan.sharding.fixes_step_size:
        raise StateError(
            "A Partitioned cannot change its global_batch_size in the middle of an epoch. Pass "
            f"global_batch_size={fields['global_batch_size']}, which works on any number of ranks."
        )
    if "length" in changed and "filled" in read_notes(state):
        raise StateError(
            f"This state is from an epoch of {fields['length']:,} samples, some of which wait in "
            "its buckets. Finish the epoch with that many, and change their number afterwards."
        )
    if changed and not resize:
        raise _does_not_fit(changed, fields, mine)
    saved_contents = read_notes(state).get("contents", "")
    if position.offset and contents_differ(saved_contents, plan.layout.contents):
        raise StateError(
            "The data has other contents than when this state was saved, so the rest of the "
            "epoch would repeat some samples and leave out others. Put the old data back, or "
            "leave this state out and begin an epoch with set_epoch."
        )
    return position, fields["seed"]


def _may_be_of_other_data(state: object, plan: Plan) -> TypeGuard[Mapping[str, Any]]:
    if not isinstance(state, Mapping):
        return False
    length = plan.order.length
    return plan.order.names_its_data or _scalar(state.get("length", length)) != length


def require_whole(state: object, plan: Plan) -> None:
    """Raise unless `state` is undamaged and of this kind of source, whatever else it says."""
    mine = identity(plan)
    unseal(state, mine, POSITION_FIELDS, mine.keys() - {"source"})


def seal(fields: State, notes: Notes, version: int = 1) -> State:
    if "anchors" in notes:
        notes = {**notes, "anchors_checksum": _checksum_of_json(notes["anchors"])}
    if notes:
        fields = _with_notes(fields, notes)
        version = _NEWEST_VERSION
    return {"format": _FORMAT, "version": version, **fields, "checksum": _checksum(fields)}


def _with_notes(fields: Mapping[str, Any], notes: Notes) -> State:
    name = fields["source"].partition(_BEFORE_NOTES)[0]
    return {**fields, "source": f"{name}{_BEFORE_NOTES}{json.dumps(notes)}"}


def read_notes(state: object) -> Notes:
    """The notes of a state. Only `unseal` tells whether it is whole and fits."""
    source = _scalar(state.get("source")) if isinstance(state, Mapping) else None
    text = source.partition(_BEFORE_NOTES)[2] if isinstance(source, str) else ""
    try:
        return dict(json.loads(text or "{}"))
    except (ValueError, TypeError) as error:
        raise _damaged("its source cannot be read") from error


def unseal(
    state: object, mine: State, position: Mapping[str, type], free: Collection[str]
) -> dict[str, Any]:
    """The fields of `state`. Those of `mine` must be equal to it, unless they are `free`."""
    if not isinstance(state, Mapping) or _scalar(state.get("format")) != _FORMAT:
        found = f"keys {list(state)[:8]}" if isinstance(state, Mapping) else type(state).__name__
        raise StateError(
            f"This is not an evenfeed state: it has no format={_FORMAT!r} (found {found}). Pass "
            "what loader.state_dict() returned. For another loader's checkpoint, use "
            "loader.set_epoch(epoch) or, unless the data is a stream, loader.seek(update)."
        )
    version = _field(state, "version", int)
    if version > _NEWEST_VERSION:
        raise StateError(
            f"This state has version {version}, from a newer evenfeed; this one reads up to "
            f"version {_NEWEST_VERSION}. Upgrade evenfeed."
        )
    if version < 1:
        raise _damaged(f"its version is {version}")

    # The source decides which fields there are, so another one is named first.
    source = _field(state, "source", str).partition(_BEFORE_NOTES)[0]
    if source != mine["source"] and "source" not in free:
        raise _does_not_fit(["source"], {**state, "source": source}, mine)

    kinds = {**{name: type(value) for name, value in mine.items()}, **position}
    fields = {name: _field(state, name, kind) for name, kind in kinds.items()}
    checksum = _checksum(fields)
    fields["source"] = source
    differing = [name for name in mine if fields[name] != mine[name]]
    if not set(differing) <= set(free):
        harmless = set(_NO_REASON_IF_FREE) & set(free)
        raise _does_not_fit([name for name in differing if name not in harmless], fields, mine)
    if _field(state, "checksum", str) != checksum:
        how = "its checksum does not match, so a value has changed since it was saved"
        if "rank" in mine:
            how += " (torch.distributed.checkpoint does that if it is given a stream's state_dict()"
            how += " in place of the loader)"
        raise _damaged(how)
    return fields


def _checksum(fields: Mapping[str, Any]) -> str:
    """Anchors that match their own checksum are left out, since each rank may know other ones.

    `torch.distributed.checkpoint` takes "source" from one rank, and "checksum" from another.
    """
    notes = read_notes(fields)
    anchors = notes.pop("anchors", None)
    if anchors is not None and notes.pop("anchors_checksum", None) == _checksum_of_json(anchors):
        fields = _with_notes(fields, notes)
    return f"{derive_key(*fields.values()):016x}"


def _checksum_of_json(value: Any) -> str:
    return f"{derive_key(json.dumps(value)):016x}"


def _scalar(value: Any) -> Any:
    """Checkpoint libraries may hand scalars back as arrays or tensors of no dimensions."""
    if not hasattr(value, "shape"):
        return value
    return value.item() if value.shape == () else list(value)


def _field(state: Mapping[str, Any], name: str, kind: type) -> Any:
    if name not in state:
        raise _damaged(f"{name!r} is missing")
    value = _scalar(state[name])
    if type(value) is not kind:
        raise _damaged(f"{name!r} is {value!r}, not of type {kind.__name__}")
    return value


def _damaged(how: str) -> StateError:
    return StateError(
        f"This state is damaged: {how}. Load an earlier checkpoint, or move the loader with "
        "loader.set_epoch(epoch) or, unless the data is a stream, loader.seek(update)."
    )


def _does_not_fit(names: list[str], saved: State, mine: State) -> StateError:
    listed = "; ".join(f"{name} was {saved[name]!r} and is now {mine[name]!r}" for name in names)
    remedy = "Build the loader with the dataset and arguments that it was saved with"
    if mine["source"] == saved["source"] == "mixture" and names == ["length"]:
        remedy += ", or pass resize=True to go on with the new num_samples"
    elif (
        ("length" in names or "lanes" in f"{mine['source']}")
        and _scalar(saved.get("offset")) == 0
        and not set(names) & {"seed", "shuffle"}
    ):
        remedy += ", or pass resize=True to begin the next epoch on the changed dataset"
    elif "presplit" in f"{mine['source']}" and "source" in names:
        remedy += ". A Presplit needs the same number of ranks, with the same shares"
    elif "sampler of" in f"{saved['source']}" and "source" in names:
        remedy += (
            ". A sampler that names its rank needs the same number of ranks. To change that "
            "number or the sampler, leave this state out and call set_epoch"
        )
    elif set(names) <= set(_RESIZABLE):
        if "global_batch_size" in names:
            size = saved["global_batch_size"]
            remedy += f" (global_batch_size={size} keeps the steps on any number of ranks)"
        remedy += ", or pass resize=True to go on with the new size"
    return StateError(f"This state belongs to another loader: {listed}. {remedy}.")
