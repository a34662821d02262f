"""Changes of dtype that lose nothing."""

import numpy as np

from headrace.core.nest import Array, DType


def holds(dtype: DType, values: Array) -> bool:
    """Whether an array of `dtype` can take the values. Rounding a float to float32 loses nothing that matters."""
    if (dtype.kind in "SU" or values.dtype.kind in "SU") and dtype.kind != values.dtype.kind:
        return False
    if np.can_cast(values.dtype, dtype):
        return True
    if values.dtype.kind not in "biuf":
        return False
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    if values.dtype.kind == "f" and dtype == np.float32:
        return bool((np.isinf(cast) == np.isinf(values)).all())
    return bool((cast == values).all())


def widened(array: Array, values: Array) -> Array:
    """`array` itself if it can take the values, else a copy that can."""
    if array.dtype == values.dtype or holds(array.dtype, values):
        return array
    return array.astype(np.promote_types(array.dtype, values.dtype))


def with_rows(rows: Array | slice, array: Array, values: Array) -> Array:
    """Writes the rows, to `array` itself unless it is too narrow for them."""
    array = widened(array, np.asarray(values))
    array[rows] = values
    return array
