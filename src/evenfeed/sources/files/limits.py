"""How much a small file may hold. Real data stays far below these, and a bomb is refused early."""

from evenfeed.errors import FileError

# Text shrinks to a fifth or so, and tables of repeated values to a hundredth.
_MOST_EXPANSION = 500
_BYTES_ALWAYS_ALLOWED = 256 << 20
# A row in an index, or a value in a sample, takes many bytes however little it takes in its file.
_MOST_ROWS_PER_BYTE = 16
_ROWS_ALWAYS_ALLOWED = 10_000_000


def require_modest_size(
    name: str, size: int, stored: int, remedy: str, allowed: int = _BYTES_ALWAYS_ALLOWED
) -> None:
    """`size` bytes come of `stored` bytes in a file."""
    if size > allowed and size > _MOST_EXPANSION * stored:
        raise FileError(
            f"{name} expands from {stored:,} bytes to more than {allowed >> 20:,} MiB, and to more "
            f"than {_MOST_EXPANSION} times its size. If that is really your data, {remedy}."
        )


def require_modest_count(name: str, count: int, stored: int, remedy: str) -> None:
    if count > _ROWS_ALWAYS_ALLOWED and count > _MOST_ROWS_PER_BYTE * stored:
        raise FileError(
            f"{name} has more than {_ROWS_ALWAYS_ALLOWED:,} rows or values in only {stored:,} "
            f"bytes, over {_MOST_ROWS_PER_BYTE} a byte. If that is really your data, {remedy}."
        )
