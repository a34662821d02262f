"""Arrays whose rows are handed out and taken back by number, and that grow on demand."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from headrace.core import nest
from headrace.core.nest import Array, Nest
from headrace.workers.collect.column_type import ColumnType

NO_ROW = 0
"""Stands for "no row" in an array of row numbers. A `RowPool` never hands out row 0."""
EVERY = slice(None)
Places = Array | slice
"""Some positions in a column. `EVERY` selects all of them without a copy."""


class RowPool:
    def __init__(self) -> None:
        self.capacity = 1
        self._free = np.zeros(1, np.int64)
        self._num_free = 0

    @property
    def num_used(self) -> int:
        return self.capacity - 1 - self._num_free

    def allocate(self, count: int) -> Array:
        if count > self._num_free:
            added = np.arange(self.capacity, self.capacity + max(count, self.capacity // 2))
            self.capacity += len(added)
            self._free = grown(self._free, self.capacity)
            self.free(added)
        self._num_free -= count
        return self._free[self._num_free : self._num_free + count].copy()

    def free(self, rows: Array) -> None:
        self._free[self._num_free : self._num_free + len(rows)] = rows
        self._num_free += len(rows)


class Column:
    """A nest of arrays. It never cuts or broadcasts a value: its `ColumnType` widens for one, or refuses it."""

    def __init__(self, column_type: ColumnType) -> None:
        self._column_type = column_type
        self._spec = column_type.spec
        """What the arrays were made for."""
        self._hold(column_type.spec.zeros(0))

    def _hold(self, arrays: list[Array]) -> None:
        self._arrays = arrays
        self._capacity = len(arrays[0]) if arrays else 0
        is_plain = self._column_type.spec.structure is None
        self._usual = (arrays[0].dtype, arrays[0].shape[1:]) if is_plain else None

    @property
    def row_bytes(self) -> int:
        return sum(array[:1].nbytes for array in self._arrays)

    def put(self, rows: Array, value: Nest, capacity: int) -> None:
        """`capacity` is above every row's number."""
        if capacity > self._capacity:
            self._hold([grown(array, capacity) for array in self._arrays])
        if type(value) is ndarray and (value.dtype, value.shape[1:]) == self._usual and value.shape[:1] == rows.shape:
            self._arrays[0][rows] = value
            return
        leaves = self._column_type.admit(value, len(rows))
        self._follow_form()
        for array, leaf in zip(self._arrays, leaves, strict=True):
            array[rows] = leaf

    def take(self, rows: Array) -> Nest:
        """A copy."""
        if self._usual and self._usual[0] is self._column_type.spec.dtypes[0]:
            return self._arrays[0].take(rows, 0)
        self._follow_form()
        return nest.unflatten(self._column_type.spec.structure, [array.take(rows, 0) for array in self._arrays])

    def _follow_form(self) -> None:
        """Converts the arrays if their dtypes have widened, perhaps through another column of the same type."""
        spec = self._column_type.spec
        if spec is not self._spec:
            self._spec = spec
            pairs = zip(self._arrays, spec.dtypes, strict=True)
            self._hold([array.astype(dtype, copy=False) for array, dtype in pairs])


class Columns(dict[str, Column]):
    """Columns by name, each made when it is first written. Their types may outlive them, so that the dtypes stay."""

    def __init__(self, column_types: dict[str, ColumnType]) -> None:
        super().__init__()
        self._column_types = column_types

    def put(self, name: str, rows: Array, value: Nest, capacity: int) -> None:
        column = self.get(name)
        if column is None:
            if name not in self._column_types:
                self._column_types[name] = ColumnType(name, value, len(rows))
            column = self[name] = Column(self._column_types[name])
        column.put(rows, value, capacity)

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self.values())


def grown(array: Array, capacity: int) -> Array:
    """A copy with zeros added."""
    longer = np.zeros((capacity, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


def by_value(values: Array) -> list[tuple[int, Places]]:
    """Where each distinct value stands, in order of first appearance."""
    distinct = list(dict.fromkeys(values.tolist()))
    if len(distinct) == 1:
        return [(distinct[0], EVERY)]
    return [(value, (values == value).nonzero()[0]) for value in distinct]


def select(values: Sequence[Nest] | Nest, places: Places) -> Nest:
    """Some rows of a list or a batch, as `Steps.obs` is laid out. None stays None."""
    if isinstance(places, slice):
        return values
    if isinstance(values, list):
        return [values[row] for row in places.tolist()]
    return nest.take(values, places)
