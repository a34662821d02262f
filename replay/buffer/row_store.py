"""A table whose rows hold a nest of arrays, with each distinct frame or text held once."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from headrace.core.nest import Array, Nest
from headrace.replay.buffer.row_codec import RowCodec
from headrace.replay.buffer.table import INDEX, Fields, Table

# A bytes object's header and rounding, an int, a place in the list and the table, and a dict entry at its sparsest.
_OVERHEAD_BYTES = 240
_NUM_SHARDS = 251


def bytes_to_hold(chunks: Collection[bytes]) -> int:
    return sum(map(len, chunks)) + _OVERHEAD_BYTES * len(chunks)


class ChunkPool:
    """Numbers chunks of bytes, and counts their uses. Equal chunks get one number."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        """By number. A free number has an empty chunk."""
        self._numbers: dict[int, dict[bytes, int]] = defaultdict(dict)
        """In shards, by hash. One dict of millions of chunks would stall an `add` each time that it is rebuilt."""
        self._table = Table({"uses": (INDEX, ())}, huge_pages=False)
        self.nbytes = 0

    def _shard(self, chunk: bytes) -> dict[bytes, int]:
        # The remainder by a prime leaves the hash's low bits, which a dict uses, as varied as they were.
        return self._numbers[hash(chunk) % _NUM_SHARDS]

    def hold(self, chunks: Sequence[bytes], indices: Array) -> Array:
        """Adds one use of `chunks[index]` for each index, and returns the chunks' numbers in the indices' order."""
        distinct, inverse = np.unique(indices, return_inverse=True)
        used = [chunks[index] for index in distinct.tolist()]
        shards = {chunk: self._shard(chunk) for chunk in used}
        new = [chunk for chunk, shard in shards.items() if chunk not in shard]
        new_numbers = self._table.allocate(len(new)).tolist()
        self.chunks += [b""] * (self._table.size - len(self.chunks))
        for number, chunk in zip(new_numbers, new, strict=True):
            self.chunks[number] = chunk
            shards[chunk][chunk] = number
        self.nbytes += bytes_to_hold(new)
        numbers = np.array([shards[chunk][chunk] for chunk in used], INDEX).take(inverse)
        np.add.at(self._table["uses"], numbers, 1)
        return numbers

    def release(self, numbers: Array) -> None:
        """Ends one use for each entry of `numbers`."""
        uses = self._table["uses"]
        np.subtract.at(uses, numbers, 1)
        unused = np.unique(numbers[uses[numbers] == 0])
        self.nbytes -= bytes_to_hold([self.chunks[number] for number in unused.tolist()])
        for number in unused.tolist():
            chunk = self.chunks[number]
            del self._shard(chunk)[chunk]
            self.chunks[number] = b""
        self._table.free.push(unused)


class EncodedRows(NamedTuple):
    """Ready for a `RowStore`. Its pooled fields hold indices into `chunks`."""

    num_rows: int
    fields: dict[str, Array]
    chunks: list[bytes]

    @classmethod
    def of(cls, codec: RowCodec, groups: list[list[Array]], own: dict[str, Array]) -> "EncodedRows":
        """The rows of one group after another. Each group has an array for each leaf of the codec."""
        chunks: dict[bytes, int] = {}
        encoded = [codec.encode(arrays, chunks) for arrays in groups]
        fields = {name: np.concatenate([group[name] for group in encoded]) for name in codec.leaves} | own
        return cls(len(next(iter(fields.values()))), fields, list(chunks))


class RowStore(Table):
    """Each row has the leaves of `codec`, and the owner's `own` fields."""

    def __init__(self, codec: RowCodec, own: Fields, huge_pages: bool) -> None:
        super().__init__({**codec.fields, **own}, huge_pages)
        self.codec = codec
        self.pool = ChunkPool()

    def put(self, encoded: EncodedRows) -> Array:
        """Stores the rows, and returns their indices in the table."""
        rows = self.allocate(encoded.num_rows)
        for name, values in encoded.fields.items():
            self[name][rows] = values
        self.hold_chunks(rows, encoded.chunks)
        return rows

    def hold_chunks(self, rows: Array, chunks: list[bytes]) -> None:
        """Replaces the rows' indices into `chunks` by the pool's numbers for those chunks."""
        if self.codec.pooled:
            numbers = self.pool.hold(chunks, self.chunks_of(rows))
            for name in self.codec.pooled:
                shape = (len(rows), *self[name].shape[1:])
                own, numbers = np.split(numbers, [np.prod(shape)])
                self[name][rows] = own.reshape(shape)

    def chunks_of(self, rows: Array) -> Array:
        return np.concatenate([np.zeros(0, int), *(self[name][rows].ravel() for name in self.codec.pooled)])

    def take(self, rows: Array) -> dict[str, Nest]:
        return self.decode(self.records.take(rows))

    def decode(self, records: Array) -> dict[str, Nest]:
        return self.codec.decode(records, self.pool.chunks)

    def release(self, rows: Array) -> None:
        if self.codec.pooled:
            self.pool.release(self.chunks_of(rows))
        self.free.push(rows)
