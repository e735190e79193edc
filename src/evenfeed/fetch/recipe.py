"""What the caller wants done to samples on their way into a batch, with failures named."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

from evenfeed.errors import ConfigError, EvenfeedError, SampleError, WorkerError
from evenfeed.fetch.collate import Allocate
from evenfeed.fetch.collating import Collating, collating
from evenfeed.fetch.context import Context
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.mismatch import find_mismatch
from evenfeed.fetch.reader import failure, is_sample_list
from evenfeed.fetch.seeding import Reseed
from evenfeed.fetch.staging import Staging
from evenfeed.fetch.tracker import Tracker
from evenfeed.plan.hashing import Ids, derive_key
from evenfeed.plan.step import Step


@dataclass(frozen=True)
class Recipe:
    transform: Callable[[Any, Context], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None
    batch_transform: Callable[[Any, Step], Any] | None
    mask_key: str | None

    def transform_samples(
        self,
        samples: Any,
        ids: Ids,
        draws: Ids,
        seed: int,
        epoch: int,
        spec: Any,
        tracker: Tracker,
        reseed: Reseed | None = None,
        staging: Staging | None = None,
    ) -> Any:
        if self.transform is None:
            return samples
        _require_samples(samples, ids)
        key, transformed = derive_key(seed, epoch, "context.rng"), []
        pairs = zip(ids.tolist(), draws.tolist(), strict=True)
        for row, (id, draw) in zip(tracker.follow(ids), pairs, strict=True):
            if reseed is not None:
                reseed(row)
            try:
                sample = self.transform(samples[row], Context(id, epoch, spec, key << 64 | draw))
                transformed.append(sample if staging is None else staging.take(sample))
            except WorkerError:  # staging found no memory, which is not the sample's fault
                raise
            except Exception as error:
                raise failure("Transforming", [id], error) from error
        return transformed

    def collate(
        self,
        samples: Any,
        ids: Ids,
        framework: Framework,
        allocate: Allocate,
        step: Step | None = None,
    ) -> Any:
        """A stream has no `step` yet when it collates."""
        if self.collate_fn is not None:
            known = Collating(step, framework, allocate)
            return _call("collate_fn", self.collate_fn, ids, known, samples)
        _require_samples(samples, ids)
        try:
            return framework.collate(samples, allocate)
        except WorkerError:
            raise
        except Exception as error:
            id_list = ids.tolist()
            raise find_mismatch(samples, id_list) or failure("Collating", id_list, error) from error

    def transform_batch(
        self, batch: Any, ids: Ids, framework: Framework, allocate: Allocate, step: Step
    ) -> Any:
        if self.batch_transform is None:
            return batch
        known = Collating(step, framework, allocate)
        return _call("batch_transform", self.batch_transform, ids, known, batch, step)

    def add_mask(self, batch: Any, step: Step) -> None:
        if self.mask_key is None:
            return
        if not isinstance(batch, MutableMapping):
            raise ConfigError(
                f"mask_key needs batches that are dicts, and this one is a {type(batch).__name__}. "
                "Return dicts from the dataset, or read step.mask from loader.steps()."
            )
        if self.mask_key in batch:
            raise ConfigError(f"Batches already have a {self.mask_key!r}. Choose another mask_key.")
        batch[self.mask_key] = step.mask


def _call(name: str, function: Callable[..., Any], ids: Ids, known: Collating, *given: Any) -> Any:
    outer = collating.set(known)
    try:
        return function(*given)
    except EvenfeedError:  # from evenfeed's own functions, which name the cause
        raise
    except Exception as error:
        raise failure(f"{name} on", ids.tolist(), error) from error
    finally:
        collating.reset(outer)


def _require_samples(samples: Any, ids: Ids) -> None:
    if not is_sample_list(samples, len(ids)):
        raise SampleError(
            f"The dataset's __getitems__ got {len(ids)} ids, starting with {ids[0]}, but did not "
            "return a list of as many samples. Return one, or, if it builds the batch itself, "
            "pass collate_fn=lambda batch: batch and no transform.",
            tuple(ids.tolist()),
        )
