"""The one form in which a policy gets `info`: that of Gymnasium's vector envs.

`info[key]` has a row for each observation, and `info["_" + key]` marks the rows that have the key. Dicts nest alike.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.core.nest import Array, DType, Nest

logger = logging.getLogger("headrace")

# How long to wait for an info key before warning. Many keys come only with an episode's last step.
_ENOUGH_EPISODES = 10
_ENOUGH_STEPS = 100_000


def batch_infos(infos: Sequence[Mapping[str, Any] | None]) -> dict[str, Nest]:
    rows = [info or {} for info in infos]
    batch: dict[str, Nest] = {}
    for key in {key: None for row in rows for key in row}:
        present = np.array([key in row for row in rows])
        values = [row[key] for row in rows if key in row]
        nested = all(isinstance(value, Mapping) for value in values)
        batch[key] = batch_infos([row.get(key) for row in rows]) if nested else _column(values, present)
        batch[f"_{key}"] = present
    return batch


def _column(values: list[Any], present: Array) -> Array:
    numeric = all(isinstance(value, int | float | np.number | np.bool_ | np.ndarray) for value in values)
    if numeric and len({np.shape(value) for value in values}) == 1 and join_exactly(values):
        given = np.array(values)
    else:
        given = np.fromiter(values, object, len(values))
    column = np.full((len(present), *given.shape[1:]), None if given.dtype == object else 0, given.dtype)
    column[present] = given
    return column


def join_exactly(values: Sequence[Any]) -> bool:
    """Whether one array of these numbers, or arrays of numbers, would round no whole number among them."""
    arrays = [np.asarray(value) for value in values]
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) < 2 or any(dtype.kind not in "biuf" for dtype in dtypes):
        return True
    joined = np.result_type(*dtypes)
    return all(stays_whole(joined, array) for array in arrays)


def stays_whole(dtype: DType, values: Array) -> bool:
    """False if `values` are whole numbers, and the float `dtype` would round one. NumPy calls that safe for float64."""
    if dtype.kind != "f" or values.dtype.kind not in "iu":
        return True
    with np.errstate(over="ignore"):
        return bool(values.astype(dtype).tolist() == values.tolist())  # Python compares floats and ints exactly.


def split_infos(batch: Mapping[str, Nest], count: int) -> list[dict[str, object]]:
    """Undoes `batch_infos`."""
    rows: list[dict[str, object]] = [{} for _ in range(count)]
    for key in keys_without_marks(batch):
        values = split_infos(batch[key], count) if isinstance(batch[key], Mapping) else batch[key]
        for row, value, present in zip(rows, values, batch.get(f"_{key}", [True] * count), strict=True):
            if present:
                row[key] = value
    return rows


def keys_without_marks(batch: Mapping[Nest, Nest]) -> list[Nest]:
    marks = {f"_{key}" for key in batch}
    return [key for key in batch if key not in marks]


class MissingKeys:
    """Warns, once, of each of `info_keys` that no worker's env has given."""

    def __init__(self) -> None:
        self._missing: set[str] | None = None
        self._episodes = 0
        self._steps = 0

    def note(self, unseen: Collection[str], episodes: int, steps: int) -> None:
        """Takes the keys that one worker has not yet seen, and what it has sampled since its last report."""
        if self._missing is None:
            self._missing = set(unseen)
        self._missing.intersection_update(unseen)
        self._episodes += episodes
        self._steps += steps
        if self._episodes >= _ENOUGH_EPISODES or self._steps >= _ENOUGH_STEPS:
            self.close()

    def close(self) -> None:
        for key in sorted(self._missing or ()):
            logger.warning(
                "info_keys names %s, but no step() has given it in %d steps and %d episodes, so its column holds only "
                "the value that fills gaps.",
                *(key, self._steps, self._episodes),
            )
        self._missing = set()
