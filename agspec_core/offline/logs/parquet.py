"""Reads the rows of a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agspec_proto.files.text import MAX_UNPACKED_BYTES, TOO_LARGE, FileError


def is_parquet(path: Path) -> bool:
    if not path.is_file():  # A pipe can be read only once.
        return False
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError as error:
        raise FileError(path, error.strerror) from error


def rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each row's number and the row. A column that a row lacks is left out, as it would be in JSON."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise FileError(path, "reading Parquet needs an extra: pip install 'agspec[parquet]'") from None
    try:
        file = pyarrow.parquet.ParquetFile(path)
        if sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)) > MAX_UNPACKED_BYTES:
            raise FileError(path, TOO_LARGE)
        size = 0
        number = 0
        for batch in file.iter_batches(batch_size=16):
            size += batch.nbytes
            if size > MAX_UNPACKED_BYTES:  # The metadata counts a repeated value only once.
                raise FileError(path, TOO_LARGE)
            for row in batch.to_pylist():
                number += 1
                yield number, _as_json(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise FileError(path, f"damaged Parquet data: {error}") from error


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value if isinstance(value, str | int | float | None) else str(value)
