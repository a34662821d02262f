"""What null in a file means: a column that is left out, a gap in `info`, or an error."""

import warnings

import numpy as np

from headrace.core.batch.columns import INFO
from headrace.core.errors import StorageError
from headrace.core.nest import Array
from headrace.replay.recordings.rows import NULL_ADVICE, NULLABLE

NEVER_NULL = frozenset(("obs", "actions", "rewards"))


def warn_of_info_gaps() -> None:
    """Only in `info` is null read as NaN, since `info_keys` gives NaN to a step that lacks a key."""
    warnings.warn(f"Column {INFO!r} holds null among floats, which is read as NaN: pandas saves it so.", stacklevel=1)


def with_info_gaps(cells: Array) -> Array:
    """Takes the JSON values of one leaf of `info`, as objects. If they are floats and None, it gives floats and NaN."""
    kinds = set(map(type, cells.flat))
    if type(None) not in kinds or not kinds <= {type(None), float}:
        return cells
    warn_of_info_gaps()
    return cells.astype(np.float64)


class NullColumns:
    """Remembers which columns of a file were all null. One that is so in only some batches must not be left out."""

    def __init__(self) -> None:
        self._is_null: dict[str, bool] = {}

    def leaves_out(self, name: str, is_null: bool) -> bool:
        """`is_null` says that this batch has no value in the column. It raises if another batch had."""
        if name not in NULLABLE and self._is_null.setdefault(name, is_null) != is_null:
            raise StorageError(f"column {name!r} holds null. {NULL_ADVICE}")
        return is_null and name not in NEVER_NULL
