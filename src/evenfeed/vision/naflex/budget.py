"""How many images a step takes at each sequence length."""

import math
from typing import NamedTuple

from evenfeed.batchings.schedule import Schedule
from evenfeed.errors import ConfigError
from evenfeed.plan.sharding import Split
from evenfeed.vision.boxes import Size

PatchSize = int | Size


class Shape(NamedTuple):
    """A NaFlex step's `spec`. The size of a square patch is its side, and else a pair."""

    seq_len: int
    patch_size: PatchSize

    @property
    def sides(self) -> Size:
        """A patch's height and width."""
        size = self.patch_size
        return (size, size) if isinstance(size, int) else size


class Budget(Schedule):
    """A `Schedule` that fills a token budget. Its errors name the arguments of `naflex_loader`."""

    def __init__(
        self,
        seq_lens: list[int],
        tokens: int,
        divisor: int,
        patch_probs: dict[PatchSize, float],
        batches: int | None = None,
    ) -> None:
        """If the budget came from a `batch_size`, `batches` is how many of those make a step."""
        self._batches = batches
        if batches is not None:
            self.resuming_advice = (
                " Here batch_size and batch_divisor are those of one batch, so on half the ranks, "
                "keep both and double micro_batches. Doubling both works too, unless batch_size "
                "is the smaller."
            )
        self._tokens = tokens
        self._divisor = divisor
        self._longest = max(seq_lens)
        if tokens < divisor * self._longest:
            fit = tokens // self._longest
            alternative = f", or batch_divisor={fit}" if fit else ""
            raise ConfigError(
                f"global_max_tokens={tokens} holds {fit} image(s) of {self._longest} tokens, fewer "
                f"than batch_divisor={divisor}. Use global_max_tokens={divisor * self._longest} or "
                f"more{alternative}."
            )
        self.rows = {length: tokens // length // divisor * divisor for length in seq_lens}
        shapes = [Shape(length, side) for length in self.rows for side in patch_probs]
        super().__init__(
            {shape: self.rows[shape.seq_len] for shape in shapes},
            [patch_probs[shape.patch_size] for shape in shapes],
        )

    def check_split(self, split: Split, *, uneven: bool) -> None:
        if self._batches not in (None, split.batches):
            raise ConfigError(
                f"When the loader was built, batch_size was for {self._batches} batch(es) a step, "
                f"and there are now {split.describe()}. Build it after init_process_group and "
                "with its micro_batches, or pass global_max_tokens."
            )
        indivisible = [length for length, rows in self.rows.items() if rows % split.divisor]
        if uneven or not indivisible:
            return
        length = indivisible[0]
        rows = self.rows[length]
        divisor = math.lcm(self._divisor, split.divisor)
        if divisor * self._longest > self._tokens:
            divisor = split.divisor
        least = divisor * self._longest
        more = f" with global_max_tokens={least} or more" if least > self._tokens else ""
        raise ConfigError(
            f"With batch_divisor={self._divisor}, a step of length {length} has {rows} "
            f"images, which do not divide among {split.world_size} rank(s) with micro_batches="
            f"{split.micro_batches}. Use batch_divisor={divisor}{more}. To keep the steps as they "
            "are, as a resume must, pass uneven=True and weight the loss with step.weights."
        )
