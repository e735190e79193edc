from timm.data import loader as timm

from evenfeed.torch import DataLoader
from tests.support import take


class MultiEpochs(DataLoader):
    """Keeps one iterator for all epochs, as timm's MultiEpochsDataLoader does."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._DataLoader__initialized = False
        self.batch_sampler = timm._RepeatSampler(self.batch_sampler)  # noqa: SLF001
        self._DataLoader__initialized = True
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return iter(take(self.iterator, len(self)))
