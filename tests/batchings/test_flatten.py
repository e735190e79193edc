import numpy as np
import pytest

from evenfeed import ConfigError, Flatten, Loader, Packed, Stream
from tests.files.test_packed import documents
from tests.support import Calls, on_ranks


def test_rows_are_joined_with_their_bounds_and_their_own_segments():
    def transform(row, context):
        return {**row, "weights": np.full(4, context.id / 2), "id": context.id, "name": "abcd"}

    rows = Packed(documents([3, 2, 2]), 4, strategy="concat")
    [batch] = Loader(rows, 2, collate_fn=Flatten(), transform=transform)
    assert {key: np.asarray(value).tolist() for key, value in batch.items()} == {
        "input_ids": [[1, 2, 3, 4, 5, 6, 7, 0]],
        "labels": [[-100, 2, 3, -100, -100, -100, 7, -100]],
        "position_ids": [[0, 1, 2, 0, 0, 0, 1, 0]],
        "segment_ids": [[1, 1, 1, 2, 3, 4, 4, 0]],
        "weights": [[0] * 4 + [0.5] * 4],
        "id": [0, 1],
        "name": ["abcd", "abcd"],
        "cu_seq_lens_q": [0, 3, 4, 5, 7, 8],
        "cu_seq_lens_k": [0, 3, 4, 5, 7, 8],
        "max_length_q": 3,
        "max_length_k": 3,
    }
    assert batch["cu_seq_lens_q"].dtype == np.int32
    assert type(batch["max_length_q"]) is int
    assert Flatten()(list(rows))["cu_seq_lens_k"].tolist() == [0, 3, 4, 5, 7, 8]


@pytest.mark.parametrize("workers", [0, 1])
def test_filler_has_no_labels_and_brings_no_warning(workers):
    rows = Packed(documents([3, 5, 2] * 5), 8)
    options = {"micro_batches": 2, "last_batch": "pad", "num_workers": workers}
    labels = tokens = 0
    for loader in on_ranks(rows, 2, global_batch_size=12, collate_fn=Flatten(), **options):
        with loader:
            for batch, step in loader.steps():
                assert batch["labels"].shape == (1, 24)
                assert (step.global_labels, step.global_tokens) == (35, 50)
                labels += (batch["labels"] != -100).sum()
                tokens += (batch["segment_ids"] > 0).sum()
    assert (labels, tokens) == (35, 50)


def test_the_row_that_replaces_a_skipped_one_has_no_labels():
    rows = Packed(documents([4] * 4), 4)
    failing = Calls(4, lambda id: 1 / 0 if id == 1 else rows[id])
    [batch] = Loader(failing, 4, collate_fn=Flatten(), on_error="skip", last_batch="pad")
    assert batch["labels"][batch["labels"] != -100].tolist() == [2, 3, 4, 10, 11, 12, 14, 15, 16]


def test_what_would_be_joined_wrongly_is_refused():
    rows = Packed(documents([4] * 3), 4)
    shifted = [row | {"position_ids": row["position_ids"] + 2} for row in rows]
    for dataset in (documents([4]), shifted, range(3)):
        with pytest.raises(ConfigError, match="position_ids that restart at 0"):
            list(Loader(dataset, 2, collate_fn=Flatten()))
    with pytest.raises(ConfigError, match="before its filler is known"):
        list(Loader(Stream(list(rows)), 2, collate_fn=Flatten()))
    with pytest.raises(ConfigError, match="cannot tell which are filler"):
        list(Loader(rows, 4, last_batch="pad", collate_fn=lambda some: Flatten()(some[1:])))
