"""`Scan`, and the source by which a loader reads it, with or without `Packed`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Reader
from evenfeed.plan.blocks import LaneSharding
from evenfeed.plan.plan import Layout
from evenfeed.sources.base import LayoutRequest, Source
from evenfeed.sources.files.base import Files
from evenfeed.sources.rows import RowForm
from evenfeed.sources.scan.cutters import Rows, Samples
from evenfeed.sources.scan.dealing import choose_lanes
from evenfeed.sources.scan.order import Scanning, ScanOrder
from evenfeed.sources.scan.reader import ScanReader
from evenfeed.sources.tokenizing import Tokenizing
from evenfeed.util import checks

# A plan counts positions, and no run gets to this one. Saved states rely on it.
_ENDLESS = 1 << 40


class _NoLength(ConfigError, TypeError):
    """Python and the frameworks take a TypeError from `len` to mean that there is none."""


class Scanned(Source):
    """The rows that some `Scanning` gives. They never end."""

    is_endless = True
    wrapping_advice = "Select its samples with where=, or give it other files."

    def __init__(self, scanning: Scanning, lanes: int | None, row_tokens: int = 0) -> None:
        """None chooses the lanes. `row_tokens` are the real tokens of every row, if known."""
        self._scanning = scanning
        self._lanes = lanes
        self._row_tokens = row_tokens

    def __len__(self) -> NoReturn:
        raise _NoLength(
            "A Scan has no length, and its samples have no index. Bound it with a Mix, max_steps "
            "or the loop, and select its samples with where=."
        )

    def __bool__(self) -> bool:
        return True

    def data_length(self) -> int:
        return _ENDLESS

    def layout(self, request: LayoutRequest) -> Layout:
        lanes = self._lanes or (request.settled or {}).get("lanes")
        if lanes is None:
            sizes = self._scanning.files.listed.sizes
            lanes = choose_lanes(sizes, request.global_size, request.share)
        order = ScanOrder(_ENDLESS, request.seed, request.shuffle, self._scanning, lanes)
        tokens_of = partial(np.full_like, fill_value=self._row_tokens) if self._row_tokens else None
        return Layout(order, LaneSharding(order), _ENDLESS, tokens_of)

    def open(self, order: ScanOrder, backend: Backend) -> Reader:
        return ScanReader(self, order, backend)


class Scan(Scanned):
    """Reads a file source with no index and no pass in advance, and begins again when it has.

    It has no length: a `Mix`, `max_steps` or the loop bounds it. It goes alone, inside `Packed`
    and inside a `Mix`. The files are dealt to lanes, and no sample comes again before the rest of
    its lane. The steps are the same on any ranks and workers, and one rank's state serves all.

    Args:
        files: A file source, such as `Parquet` or `JsonLines`.
        where: A function that says whether to keep a sample.
        lanes: How many files are read side by side. `"auto"` chooses from the data and the global
            batch, and keeps the count of a loaded state.

    Examples:
        >>> import evenfeed, pathlib
        >>> _ = pathlib.Path("scores.jsonl").write_text('{"n": 1}\\n{"n": 2}\\n{"n": 3}\\n')
        >>> scan = evenfeed.Scan(evenfeed.JsonLines("scores.jsonl"), where=lambda row: row["n"] > 1)
        >>> evenfeed.Loader(scan, batch_size=5).peek()["n"].tolist()
        [2, 3, 2, 3, 2]
    """

    def __init__(
        self,
        files: Files,
        *,
        where: Callable[[Any], object] | None = None,
        lanes: int | Literal["auto"] = "auto",
    ) -> None:
        if not isinstance(files, Files):
            raise ConfigError(
                "Scan takes a file source, as in Scan(evenfeed.Parquet(paths)), not a "
                f"{type(files).__name__}. Put Packed and Mix around the Scan, and select samples "
                "with where=."
            )
        if type(files).__getitem__ is not Files.__getitem__:
            raise ConfigError(
                f"A Scan's samples have no index, so it cannot call {type(files).__name__}."
                "__getitem__. Do that work in where=, tokens= or the loader's transform=."
            )
        self.files = files
        is_auto = isinstance(lanes, str) and lanes == "auto"
        count = None if is_auto else checks.integer('lanes, if not "auto",', lanes, 1)
        super().__init__(Scanning(files, checks.function("where", where), Samples()), count)

    def __repr__(self) -> str:
        return f"<Scan of {self.files!r}>"


def packed(scan: Scan, tokenizing: Tokenizing, form: RowForm, version: str | None) -> Scanned:
    """Return the source of a `Packed` over this scan."""
    files, where, _, _ = scan._scanning  # noqa: SLF001
    # The caller's functions may expect lists.
    if where is None and not callable(tokenizing.tokens):
        files = files.with_arrays()
    scanning = Scanning(files, where, Rows(tokenizing, form), version)
    row_tokens = form.length if form.strategy == "concat" else 0
    return Scanned(scanning, scan._lanes, row_tokens)  # noqa: SLF001
