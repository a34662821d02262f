"""A table whose rows hold a nest of arrays."""

from typing import NamedTuple

import numpy as np

from headrace.core.nest import Array, Nest
from headrace.replay.buffer.chunk_pool import ChunkPool
from headrace.replay.buffer.row_form import RowForm
from headrace.replay.buffer.table import Fields, Table


class EncodedRows(NamedTuple):
    """Ready for a `RowStore`. Its pooled fields name places in `chunks`."""

    num_rows: int
    fields: dict[str, Array]
    chunks: list[bytes]

    @classmethod
    def of(cls, form: RowForm, groups: list[list[Array]], own: dict[str, Array]) -> "EncodedRows":
        """The rows of one group after another. Each group has an array for each leaf of the form."""
        chunks: dict[bytes, int] = {}
        encoded = [form.encode(arrays, chunks) for arrays in groups]
        fields = {name: np.concatenate([group[name] for group in encoded]) for name in form.leaves} | own
        return cls(len(next(iter(fields.values()))), fields, list(chunks))


class RowStore(Table):
    """Each row has the leaves of `form`, and the owner's `own` fields."""

    def __init__(self, form: RowForm, own: Fields, max_rows: int, max_bytes: int | None) -> None:
        super().__init__({**form.fields, **own}, max_rows, max_bytes)
        self.form = form
        self.pool = ChunkPool()

    def put(self, encoded: EncodedRows) -> Array:
        """Returns the rows that they got."""
        rows = self.allocate(encoded.num_rows)
        for name, values in encoded.fields.items():
            self[name][rows] = values
        self.hold_chunks(rows, encoded.chunks)
        return rows

    def hold_chunks(self, rows: Array, chunks: list[bytes]) -> None:
        """Turns the places in `chunks` that the rows name into the pool's numbers."""
        if self.form.pooled:
            numbers = self.pool.hold(chunks, self.chunks_of(rows))
            for name in self.form.pooled:
                shape = (len(rows), *self[name].shape[1:])
                own, numbers = np.split(numbers, [np.prod(shape)])
                self[name][rows] = own.reshape(shape)

    def chunks_of(self, rows: Array) -> Array:
        return np.concatenate([np.zeros(0, int), *(self[name][rows].ravel() for name in self.form.pooled)])

    def take(self, rows: Array) -> dict[str, Nest]:
        return self.decode(self.records.take(rows))

    def decode(self, records: Array) -> dict[str, Nest]:
        return self.form.decode(records, self.pool.chunks)

    def release(self, rows: Array) -> None:
        if self.form.pooled:
            self.pool.release(self.chunks_of(rows))
        self.free.push(rows)
