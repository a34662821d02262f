"""What a collector writes down at each step of a vector env."""

import numpy as np

from headrace.core import nest
from headrace.core.nest import Array, Nest
from headrace.workers.acting import check_rows


class Tape:
    """A nest of `[ticks, envs, ...]` arrays, shaped like its first value. `tape.rows[tick] = value` writes."""

    def __init__(self, name: str, example: Nest, ticks: int, num_envs: int) -> None:
        self._structure = nest.flatten(example)[1]
        self._hold([np.empty((ticks, *leaf.shape), leaf.dtype) for leaf in check_rows(name, example, num_envs)])

    def _hold(self, arrays: list[Array]) -> None:
        self._arrays = arrays
        # For a single array the write then costs no Python call.
        self.rows: Nest = arrays[0] if self._structure is None else self

    def __setitem__(self, index: int | tuple[int, Array], value: Nest) -> None:
        for array, leaf in zip(self._arrays, nest.leaves(value), strict=True):
            array[index] = leaf

    def take(self, cells: Array) -> Nest:
        """The rows at `tick * num_envs + env`."""
        flat = [array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]) for array in self._arrays]
        return nest.unflatten(self._structure, [array.take(cells, axis=0) for array in flat])

    def rewind(self, start: int, stop: int, ticks: int) -> None:
        """Moves the ticks from `start` to `stop` to the front of a tape of `ticks`."""
        arrays = [a if len(a) == ticks else np.empty((ticks, *a.shape[1:]), a.dtype) for a in self._arrays]
        for old, new in zip(self._arrays, arrays, strict=True):
            new[: stop - start] = old[start:stop]
        self._hold(arrays)
