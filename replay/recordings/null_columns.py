"""What null in a file means: a column that is left out, a gap in `info`, or an error."""

import warnings

import numpy as np

from headrace.core.batch.columns import INFO
from headrace.core.errors import StorageError
from headrace.core.nest import Array
from headrace.replay.recordings.rows import NULL_ADVICE, NULLABLE

NEVER_NULL = frozenset(("obs", "actions", "rewards"))


def warn_of_info_gaps() -> None:
    """`info_keys` marks a step that lacks a key with NaN, so only there do null and NaN mean the same."""
    warnings.warn(f"Column {INFO!r} holds null among floats, which is read as NaN: pandas saves it so.", stacklevel=1)


def with_info_gaps(cells: Array) -> Array:
    """Takes the JSON values of one leaf of `info`, as objects. If they are floats and None, it gives floats and NaN."""
    kinds = set(map(type, cells.flat))
    if type(None) not in kinds or not kinds <= {type(None), float}:
        return cells
    warn_of_info_gaps()
    return cells.astype(np.float64)


class NullColumns:
    """Sees one file a batch at a time, so that where a batch happens to end does not decide what null means."""

    def __init__(self) -> None:
        self._is_null: dict[str, bool] = {}

    def leaves_out(self, name: str, is_null: bool) -> bool:
        """`is_null` says that this batch has no value in the column. It raises if another batch had."""
        if name not in NULLABLE and self._is_null.setdefault(name, is_null) != is_null:
            raise StorageError(f"column {name!r} holds null. {NULL_ADVICE}")
        return is_null and name not in NEVER_NULL
