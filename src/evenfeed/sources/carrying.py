"""What a document brings into its row beside its tokens: images, sound, and types of tokens."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.joining import Carried, Joined, JoinError, PerToken, as_items, is_lacking
from evenfeed.fetch.reader import Refusal
from evenfeed.util import checks

# Processors mark an image's tokens in these, and models attend or count positions by them.
TOKEN_TYPES = (PerToken("token_type_ids"), PerToken("mm_token_type_ids"))
_ROWS_OWN = ("input_ids", "labels", "position_ids", "segment_ids", "attention_mask")


def keys_to_carry(carry: Iterable[str] | None) -> tuple[Carried, ...]:
    """Check the argument `carry`. The types of tokens come along with whatever it names."""
    names = checks.keys("carry", carry)
    for name in names:
        if not isinstance(name, str) or name in _ROWS_OWN:
            raise ConfigError(
                f"carry cannot name {name!r}. Give it the keys of values such as images, and none "
                f"of {', '.join(_ROWS_OWN)}."
            )
    if not names:
        return ()
    return (*(Joined(name) for name in names if name not in TOKEN_TYPES), *TOKEN_TYPES)


def find_carried(
    name: object, keys: tuple[Carried, ...], columns: Mapping[Any, Any], length: int
) -> dict[Carried, Any]:
    """Return those values that a document of `length` tokens has."""
    carried = {}
    for key in keys:
        if is_lacking(columns.get(key)):
            continue
        try:
            values = as_items(columns[key])
        except JoinError as error:
            raise Refusal(
                f"Document {name} has {key!r}, which cannot be carried: {error}. Make tokens= a "
                "function that returns it as an array, whose first axis counts its items."
            ) from error
        if isinstance(key, PerToken):
            if np.size(values) != length:
                raise ValueError(f"It has {length} tokens, and {values.size} values in {key!r}.")
            values = values.reshape(-1)
        if len(values):
            carried[key] = values
    return carried
