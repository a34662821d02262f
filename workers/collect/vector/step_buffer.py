"""Preallocated arrays for one column, which a collector writes to at each tick: one step of a vector env."""

import numpy as np
from numpy import ndarray

from headrace.core import nest
from headrace.core.nest import Array, Nest
from headrace.workers.collect.column_form import Form


class StepBuffer:
    """A nest of `[ticks, envs, ...]` arrays. `buffer.rows[tick] = value` writes, and never cuts or broadcasts a value.

    `fixed` says that all values are known to have the first one's shape and, unless they are strings, its dtype.
    """

    def __init__(self, name: str, example: Nest, ticks: int, num_envs: int, fixed: bool = False) -> None:
        self._form = form = Form(name, example, num_envs)
        self._width = num_envs
        self._is_plain = fixed and form.spec.structure is None and form.spec.dtypes[0].kind != "U"
        # Zeros, since widening converts the cells that were never written too.
        self._hold(form.spec.zeros(ticks, num_envs))

    def _hold(self, arrays: list[Array]) -> None:
        self._arrays = arrays
        self._cells = [array.reshape(len(array) * self._width, *array.shape[2:]) for array in arrays]
        self._usual = (arrays[0].dtype, arrays[0].shape[1:]) if self._form.spec.structure is None else None
        # For a plain array the write then costs no Python call.
        self.rows: Nest = arrays[0] if self._is_plain else self

    def __setitem__(self, tick: int, value: Nest) -> None:
        if type(value) is ndarray and (value.dtype, value.shape) == self._usual:
            self._arrays[0][tick] = value
        else:
            self.write(tick, value, self._width)

    def write(self, index: int | tuple[int, Array], value: Nest, rows: int) -> None:
        if self._is_plain:
            self._arrays[0][index] = value
            return
        leaves = self._form.admit(value, rows)
        dtypes = self._form.spec.dtypes
        if tuple([array.dtype for array in self._arrays]) != dtypes:
            self._hold([a.astype(dtype, copy=False) for a, dtype in zip(self._arrays, dtypes, strict=True)])
        for array, leaf in zip(self._arrays, leaves, strict=True):
            array[index] = leaf

    def take(self, cells: Array) -> Nest:
        """The rows at `tick * num_envs + env`."""
        if self._form.spec.structure is None:
            return self._cells[0].take(cells, 0)
        return nest.unflatten(self._form.spec.structure, [array.take(cells, 0) for array in self._cells])

    def rewind(self, start: int, stop: int, ticks: int) -> None:
        """Moves the ticks from `start` to `stop` to the front of a buffer of `ticks`."""
        olds = self._arrays
        if olds and len(olds[0]) != ticks:
            self._hold([np.zeros((ticks, *old.shape[1:]), old.dtype) for old in olds])
        for old, new in zip(olds, self._arrays, strict=True):
            new[: stop - start] = old[start:stop]
