import functools
import itertools


class Endlessly:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return itertools.chain.from_iterable(itertools.repeat(self.sampler))


@functools.cache
def infinite_on(kind):
    class Infinite(kind):
        """Keeps its workers for all epochs, in the manner of Ultralytics' InfiniteDataLoader."""

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            object.__setattr__(self, "batch_sampler", Endlessly(self.batch_sampler))
            self.iterator = super().__iter__()

        def __len__(self):
            return len(self.batch_sampler.sampler)

        def __iter__(self):
            return (next(self.iterator) for _ in range(len(self)))

        def reset(self):
            self.iterator = self._get_iterator()

        def __del__(self):
            if hasattr(self.iterator, "_workers"):
                self.iterator._shutdown_workers()  # noqa: SLF001

    return Infinite
