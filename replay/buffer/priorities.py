"""Checks priorities and keys, and turns priorities into the selector's masses."""

import math

import numpy as np
from numpy.typing import ArrayLike

from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.nest import Array

# Between these, a sum of masses cannot overflow, and a fraction of one is never rounded up to all of it.
_LEAST_MASS, _GREATEST_MASS = 1e-280, 1e280


def numbers(name: str, values: ArrayLike, whole: bool = False) -> Array:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OptionTypeError(f"{name} cannot be read as an array: {error}") from error
    if array.size and array.dtype.kind not in ("iu" if whole else "iuf"):
        raise OptionTypeError(f"{name} must be {'whole ' if whole else ''}numbers, not {array.dtype}.")
    return array.astype(np.int64 if whole else np.float64, copy=False)


def masses_of(priorities: ArrayLike, shape: tuple[int, ...], alpha: float, one_for: str) -> Array:
    """Each priority to the power `alpha`, as a flat array. Raises unless they are of that shape and all usable."""
    values = numbers("priorities", priorities)
    if values.shape != shape:
        raise OptionError(f"priorities has shape {values.shape}, but needs one number for each {one_for}: {shape}.")
    if not (values := values.ravel()).size:
        return values
    # `argmin` takes a third of the time of `min`, and finds NaN too.
    least, greatest = values.item(values.argmin()), values.item(values.argmax())
    if not (least >= 0 and greatest < math.inf):
        place = np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[0]
        raise OptionError(f"priorities must be finite and zero or more, but number {place} is {values[place]}.")
    if greatest > 1 and alpha * math.log(greatest) > math.log(_GREATEST_MASS):
        raise OptionError(f"priorities holds {greatest}, which to the power alpha={alpha} is above {_GREATEST_MASS}.")
    masses = values**alpha
    return masses if least**alpha >= _LEAST_MASS else np.where(values > 0, np.maximum(masses, _LEAST_MASS), 0.0)
