"""Shows a plan as text or as a chart."""

from collections.abc import Callable

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.plan.plan import Plan
from evenfeed.plan.summary import SpecSummary, count_tokens, summarise
from evenfeed.util.arrays import Ids

_STEPS_DRAWN = 300


def describe_epoch(plan: Plan, lengths: Ids | None) -> str:
    summaries = summarise(plan)
    order = plan.order
    samples = sum(entry.samples for entry in summaries)
    filler = sum(entry.filler for entry in summaries)
    shuffling = f"shuffled with seed {order.seed}" if order.shuffle else "not shuffled"
    facts = {
        "Samples": f"{order.length:,}, {shuffling}",
        "Steps": f"{plan.steps:,} an epoch, in {plan.batches:,} batches on each of "
        f"{plan.split.world_size:,} rank(s)",
        "Shapes": f"{sum(len(entry.steps) for entry in summaries):,}",
        "Filler": f"{filler:,} rows ({filler / (samples + filler):.2%})",
    }
    if samples < order.length:
        facts["Dropped"] = f"{order.length - samples:,} samples an epoch"
    if lengths is not None:
        real, padded = count_tokens(plan, lengths)
        facts["Padding"] = f"{1 - real / max(padded, 1):.2%} of {padded:,} tokens, filler included"
        if plan.batching.lengths is None:
            facts["Padding"] += ", with each batch padded to its longest row"
    lines = [f"{name:8} {fact}" for name, fact in facts.items()]
    return "\n".join([*lines, "", *format_table(_spec_table(summaries))])


def _spec_table(summaries: list[SpecSummary]) -> list[list[str]]:
    rows = [["spec", "samples", "global batch", "steps", "rows a batch", "filler"]]
    for entry in summaries:
        counts = (f"{count:,}" for count in (entry.samples, entry.global_size, entry.steps.total()))
        spec = "-" if entry.spec is None else str(entry.spec)
        shapes = " or ".join(map(str, entry.steps))
        rows.append([spec, *counts, shapes or "-", f"{entry.filler:,}"])
    return rows


def format_table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def describe_update(plan: Plan, update: int, name: Callable[[int], str] | None = None) -> str:
    """With `name`, each sample has a line of its own, which says where it is stored."""
    epoch, step = plan.find(update)
    ids = plan.step_ids(epoch, step).tolist()
    split = plan.split
    record = plan.record(epoch, step * split.micro_batches)
    spec = record.spec
    share = record.rows * split.micro_batches
    title = f"Update {update:,} is step {step:,} of epoch {epoch:,}, with {len(ids):,} samples"
    lines = [title if spec is None else f"{title} and spec {spec}"]
    for rank in range(split.world_size):
        rank_ids = ids[rank * share : (rank + 1) * share]
        filler = [f"(+{share - len(rank_ids)} filler)"] if len(rank_ids) < share else []
        lines.append(" ".join([f"rank {rank}:", *map(str, rank_ids), *filler]))
        lines += [f"  {id}: {name(id)}" for id in rank_ids] if name else []
    return "\n".join(lines)


def draw(plan: Plan, lengths: Ids | None, path: str) -> None:
    try:
        from matplotlib import colormaps
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ConfigError("--plot needs matplotlib. Install it, or the plot extra.") from error

    specs = [entry.spec for entry in summarise(plan)]
    colours = dict(zip(specs, colormaps["viridis"](np.linspace(0, 0.9, len(specs))), strict=True))
    steps = range(min(plan.steps, _STEPS_DRAWN))
    records = [plan.record(0, step * plan.split.micro_batches) for step in steps]
    real = np.array([record.global_size for record in records])
    rows = np.array([record.rows for record in records]) * plan.split.batches

    panels = 1 if lengths is None else 2
    figure = Figure(figsize=(10, 3.5 * panels), layout="constrained")
    axes = figure.add_subplot(panels, 1, 1, xlabel="step", ylabel="rows over all ranks")
    axes.set_title(f"Steps 0 to {steps[-1]} of {plan.steps:,}: coloured by spec, filler in red")
    axes.set_ylim(0, rows.max() * 1.05)
    axes.bar(steps, real, color=[colours[record.spec] for record in records])
    axes.bar(steps, rows - real, bottom=real, color="red")
    if lengths is not None:
        axes = figure.add_subplot(2, 1, 2, xlabel="length", ylabel="samples")
        axes.set_title("Lengths" if specs == [None] else "Lengths, and those they are padded to")
        axes.hist(lengths, bins=200, color="silver")
        for spec in filter(None, specs):
            axes.axvline(spec, color=colours[spec], linewidth=1)
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Could not draw {path}: {error}. Give --plot another name.") from error
