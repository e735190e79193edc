"""A plan as text and as a picture."""

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.plan.hashing import Ids
from evenfeed.plan.plan import Plan
from evenfeed.plan.summary import Tally, count_tokens, tally

_STEPS_DRAWN = 300


def describe_epoch(plan: Plan, lengths: Ids | None) -> str:
    tallies, split, order = tally(plan), plan.split, plan.order
    samples, filler = sum(t.samples for t in tallies), sum(t.filler for t in tallies)
    facts = {
        "Samples": f"{order.length:,}, "
        + (f"shuffled with seed {order.seed}" if order.shuffle else "not shuffled"),
        "Steps": f"{plan.steps:,} an epoch, in {plan.batches:,} batches on each of "
        f"{split.world_size:,} rank(s)",
        "Shapes": f"{sum(len(t.steps) for t in tallies):,}",
        "Filler": f"{filler:,} rows ({filler / (samples + filler):.2%})",
    }
    if samples < order.length:
        facts["Dropped"] = f"{order.length - samples:,} samples an epoch"
    if lengths is not None:
        real, padded = count_tokens(plan, lengths)
        facts["Padding"] = f"{1 - real / max(padded, 1):.2%} of {padded:,} tokens, filler included"
        if plan.batching.lengths is None:
            facts["Padding"] += ", with each batch padded to its longest row"
    return "\n".join([*(f"{name:8} {fact}" for name, fact in facts.items()), "", *_table(tallies)])


def _table(tallies: list[Tally]) -> list[str]:
    rows: list[tuple[str, ...]] = [
        ("spec", "samples", "global batch", "steps", "rows a batch", "filler")
    ]
    for t in tallies:
        counts = (f"{n:,}" for n in (t.samples, t.global_size, t.steps.total()))
        spec, shapes = "-" if t.spec is None else str(t.spec), " or ".join(map(str, t.steps))
        rows.append((spec, *counts, shapes or "-", f"{t.filler:,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def describe_update(plan: Plan, update: int) -> str:
    epoch, step = plan.find(update)
    ids, spec = plan.step_ids(epoch, step).tolist(), plan.spec(epoch, step)
    split = plan.split
    share = plan.rows(epoch, step * split.micro_batches)[0] * split.micro_batches
    title = f"Update {update:,} is step {step:,} of epoch {epoch:,}, with {len(ids):,} samples"
    lines = [title if spec is None else f"{title} and spec {spec}"]
    for rank in range(split.world_size):
        own = ids[rank * share : (rank + 1) * share]
        filler = [f"(+{share - len(own)} filler)"] if len(own) < share else []
        lines.append(" ".join([f"rank {rank}:", *map(str, own), *filler]))
    return "\n".join(lines)


def draw(plan: Plan, lengths: Ids | None, path: str) -> None:
    try:
        from matplotlib import colormaps
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ConfigError("--plot needs matplotlib. Install it, or the plot extra.") from error

    specs = [t.spec for t in tally(plan)]
    colours = dict(zip(specs, colormaps["viridis"](np.linspace(0, 0.9, len(specs))), strict=True))
    steps, split = range(min(plan.steps, _STEPS_DRAWN)), plan.split
    real = np.array([plan.size(0, step) for step in steps])
    rows = np.array([plan.rows(0, step * split.micro_batches)[0] for step in steps]) * split.blocks

    panels = 1 if lengths is None else 2
    figure = Figure(figsize=(10, 3.5 * panels), layout="constrained")
    axes = figure.add_subplot(panels, 1, 1, xlabel="step", ylabel="rows over all ranks")
    axes.set_title(f"Steps 0 to {steps[-1]} of {plan.steps:,}: coloured by spec, filler in red")
    axes.set_ylim(0, rows.max() * 1.05)
    axes.bar(steps, real, color=[colours[plan.spec(0, step)] for step in steps])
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
