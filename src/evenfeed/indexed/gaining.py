"""Turns the state of one source into that of a `Mix` that holds it, by which a run gains data."""

from typing import Any

from evenfeed.errors import StateError
from evenfeed.plan.batching import FIXED
from evenfeed.plan.mixture import MixOrder, Part
from evenfeed.plan.mixture_state import Saved
from evenfeed.plan.plan import Plan
from evenfeed.sources.base import LayoutRequest
from evenfeed.sources.mix import Mix
from evenfeed.state import POSITION_FIELDS, identity, read_notes, seal, unseal


def as_state_of_mixture(state: Any, mix: Mix, request: LayoutRequest, plan: Plan) -> Any:
    """The source keeps its seed and its lanes, and the mixture has drawn all its samples so far."""
    mine = identity(plan)
    fields = unseal(state, mine, POSITION_FIELDS, free=mine)
    if fields["source"] == MixOrder.name:
        return state
    notes = read_notes(state)
    settled = {**notes.get("settled", {}), "seed": fields["seed"]}

    matches = []
    for name in mix.sources:
        layout = mix.layout_of(name, request._replace(settled={"sources": {str(name): settled}}))
        if (layout.order.name, layout.order.length) == (fields["source"], fields["length"]):
            matches.append((Part(name, layout.order, layout.samples, 0, layout.contents), layout))
    if not matches:
        return state
    if len(matches) > 1:
        raise StateError(
            f"This state is of one source, and {[part.name for part, _ in matches]} all fit it. "
            "Load it into a Mix that has only the right one of them, and save that one's state."
        )
    [(part, layout)] = matches
    if fields["offset"] and (fields["batching"] != FIXED or layout.sharding.fixes_step_size):
        raise StateError(
            f"The order of {part.name!r} in this state follows from its batches, so a Mix can take "
            "it up only between two epochs. Finish the epoch first."
        )

    drawn = fields["epoch"] * part.samples + fields["offset"]
    record = part.record._replace(weight=1.0, drawn=drawn, contents=notes.pop("contents", ""))
    notes["order"] = Saved(drawn, 0, [record]).as_fields()
    notes["settled"] = {"sources": {str(part.name): settled}}
    epoch, offset = divmod(drawn, len(mix))
    changes = {"source": MixOrder.name, "length": len(mix), "epoch": epoch, "offset": offset}
    return seal(fields | changes, notes)
