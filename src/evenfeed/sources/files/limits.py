"""How much a small file may hold. Real data stays far below these, and a bomb is refused early."""

from typing import NamedTuple

from evenfeed.errors import UnreadableError


class Limit(NamedTuple):
    """Any file may give `allowed` of the unit, and a larger one `per_byte` for each of its own."""

    allowed: int
    per_byte: int
    unit: str

    def most(self, stored: int) -> int:
        return max(self.allowed, self.per_byte * stored)

    def require(self, name: object, amount: int, stored: int, remedy: str) -> None:
        if amount > self.most(stored):
            raise UnreadableError(
                f"{name} expands from {stored:,} bytes to more than {self.allowed:,} {self.unit}, "
                f"and more than {self.per_byte:,} for each byte. If that is your data, {remedy}."
            )


# Text shrinks to a fifth or so, and logs to a hundredth.
DECOMPRESSED = Limit(256 << 20, 500, "bytes")
# A row in an index, or a value in a sample, takes many bytes however little it takes in its file.
ROWS = Limit(10_000_000, 16, "rows or values")
# Parquet stores padding, or a prompt that every row has, in next to nothing.
PARQUET_VALUES = Limit(32_000_000, 1000, "values")
PARQUET_DECODED = Limit(1 << 30, 8000, "bytes")
