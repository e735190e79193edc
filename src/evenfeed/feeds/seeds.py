"""A loader's two seeds, which may be known only once the ranks are, or come from a state."""

from evenfeed.config import Config
from evenfeed.distributed.exchange import Exchange
from evenfeed.errors import StateError
from evenfeed.state import Notes

# Ranks that augment with seeds of their own lose no sample, so this is not worth a long wait.
_SECONDS_TO_WAIT = 30


class Seeds:
    """`order` decides which samples each step holds, and `augmentation` how they are changed."""

    def __init__(self, config: Config) -> None:
        self.order = config.seed
        self._given = config.augmentation_seed
        self._augmentation = config.augmentation_seed
        self._choose = config.choose_seed
        self._drawn = config.drawn_seed
        self._draws = Exchange("augmentation", config.description)
        self._is_shared: bool | None = None

    def settle(self, *, is_shared: bool) -> None:
        """`is_shared` says whether other processes must have the same seeds."""
        # A seed that one process chose alone may differ from the others', so it is chosen anew.
        if self._is_shared is None or is_shared > self._is_shared:
            self._is_shared = is_shared
            if self._choose is not None:
                self.order = self._choose(is_shared)
        # The first process's draw may be the order's seed too, and the others still wait for it.
        if is_shared and self._augmentation is None and self._drawn is not None:
            self._draws.offer("seed", self._drawn)

    def augmentation(self) -> int:
        if self._augmentation is not None:
            return self._augmentation
        if self._drawn is None or self._drawn == self.order:
            return self.order
        first = self._draws.take("seed", [0], _SECONDS_TO_WAIT) if self._is_shared else None
        self._augmentation = self._drawn if first is None else int(first[0])
        return self._augmentation

    def notes(self) -> Notes:
        seed = self.augmentation()
        return {} if seed == self.order and self._given is None else {"augmentation_seed": seed}

    def check(self, notes: Notes) -> None:
        saved = notes.get("augmentation_seed", self._given)
        if self._given is not None and saved != self._given:
            raise StateError(
                f"This state belongs to another loader: augmentation_seed was {saved} and is now "
                f"{self._given}. Pass the one that it was saved with, or none."
            )

    def adopt(self, seed: int, notes: Notes) -> None:
        self.order = seed
        self._augmentation = notes.get("augmentation_seed", seed)
        self._choose = None
