"""A loader's ranks and seed, which may become known only after it is built."""

from evenfeed.errors import ConfigError
from evenfeed.plan.split import Split, ceil_div
from evenfeed.ranks import ALONE, Ranks, environment_ranks, group_ranks, process_group
from evenfeed.settings import Intent


class World:
    def __init__(self, intent: Intent) -> None:
        self.intent = intent
        self._fixed = intent.ranks
        self._chooses_seed = callable(intent.seed)
        # Until the split is asked for, the loader cannot be used and its ranks do not matter.
        found = self._detect()
        self.ranks = found if intent.may_split else ALONE
        self.seed = self._seed_for(self.ranks) if found == self.ranks else self._seed_for(None)

    @property
    def split(self) -> Split:
        intent = self.intent
        shares = intent.sizes.micro_batches, intent.trims_filler
        return Split(*self.ranks, *shares, intent.shards, intent.held, intent.host)

    @property
    def rows(self) -> int:
        """In each full batch of a fixed size."""
        return ceil_div(self.intent.sizes.global_size(self.split), self.split.blocks)

    @property
    def adopts_seed(self) -> bool:
        return callable(self.intent.seed)

    @property
    def group_appeared(self) -> bool:
        return self._fixed is None and process_group() is not None

    def refresh(self) -> None:
        ranks = self._detect()
        if ranks.world_size > 1 and not self.intent.may_split:
            raise ConfigError(
                f"This is rank {ranks.rank} of {ranks.world_size}, and batch_size alone does not "
                "say whether to split the dataset among them. Pass distributed=True (or "
                "global_batch_size) to split it, or distributed=False if this rank is to read all "
                "of it. If it is this rank's share already, wrap it in evenfeed.Presplit."
            )
        if self.ranks.world_size == 1 < ranks.world_size and self._chooses_seed:
            self.seed = self._seed_for(ranks)  # what one process chose, the others may not have
        self.ranks = ranks

    def amend(self, intent: Intent) -> None:
        self.intent, self._fixed = intent, intent.ranks or self._fixed

    def adopt(self, seed: int) -> None:
        self.seed, self._chooses_seed = seed, False

    def _detect(self) -> Ranks:
        # Once seen, a group's ranks hold, even after the group is destroyed.
        self._fixed = self._fixed or group_ranks()
        return self._fixed or environment_ranks()

    def _seed_for(self, ranks: Ranks | None) -> int:
        seed = self.intent.seed
        if not callable(seed):
            return seed
        return 0 if ranks is None else seed(ranks)
