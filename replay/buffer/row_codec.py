"""How the arrays of a nest are stored row by row: small ones as they are, images and text as shared chunks."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from headrace.core import nest
from headrace.core.batch.dtypes import holds
from headrace.core.codec.chunks import DistinctFrames, as_bytes, compression_pays, decode_into, encoded
from headrace.core.errors import BatchError
from headrace.core.nest import STORABLE_KINDS, Array, DType, Key, Nest, RowSpec
from headrace.replay.buffer.table import INDEX, Fields

# Under these sizes a chunk's own cost outweighs what it saves. A long vector is seldom worth compressing.
_SMALLEST_IMAGE = 1024
_SMALLEST_FRAME = 256
_SMALLEST_VECTOR = 8192
_MOST_FRAMES = 16
RAW, TEXT, WHOLE, FRAMES_FIRST, FRAMES_LAST = "raw", "text", "whole", "frames_first", "frames_last"


class LeafCodec(NamedTuple):
    """How one array of the nest is stored. Unless its `storage` is raw, a row holds the numbers of chunks."""

    dtype: DType
    shape: tuple[int, ...]
    storage: str

    @classmethod
    def of(cls, dtype: DType, shape: tuple[int, ...]) -> Self:
        """Saved buffers depend on this choice of storage."""
        size = math.prod(shape) * dtype.itemsize
        if dtype.kind in "SU":
            return cls(dtype, shape, TEXT)
        if size < (_SMALLEST_IMAGE if len(shape) > 1 else _SMALLEST_VECTOR):
            return cls(dtype, shape, RAW)
        most_frames = min(_MOST_FRAMES, size // _SMALLEST_FRAME)
        if len(shape) >= 2 and 1 < shape[0] <= most_frames:
            return cls(dtype, shape, FRAMES_FIRST)
        if len(shape) >= 3 and 1 < shape[-1] <= most_frames:
            return cls(dtype, shape, FRAMES_LAST)
        return cls(dtype, shape, WHOLE)

    @property
    def stored(self) -> tuple[DType, tuple[int, ...]]:
        """The dtype and shape of the table's field."""
        if self.storage in (RAW, TEXT):
            return self.dtype if self.storage == RAW else INDEX, self.shape
        return INDEX, {WHOLE: (1,), FRAMES_FIRST: self.shape[:1], FRAMES_LAST: self.shape[-1:]}[self.storage]

    def encode(self, array: Array, chunks: dict[bytes, int]) -> Array:
        """The values of the table's field. New chunks are added to `chunks`, which maps each to its index."""
        if self.storage == RAW:
            return array
        if self.storage == TEXT:
            texts, which = np.unique(array, return_inverse=True)
            pieces = [x if isinstance(x, bytes) else x.encode("utf-8", "surrogatepass") for x in texts.tolist()]
        else:
            frames = np.moveaxis(array, -1, 1) if self.storage == FRAMES_LAST else array
            pieces, which = _compress(as_bytes(frames).reshape(len(array) * self.stored[1][0], -1))
        places = np.array([chunks.setdefault(piece, len(chunks)) for piece in pieces], INDEX)
        return places[which].reshape(len(array), *self.stored[1])

    def decode(self, stored: Array, chunks: Sequence[bytes]) -> Array:
        if self.storage == RAW:
            return stored.copy()
        if not stored.size:
            return np.empty((len(stored), *self.shape), self.dtype)
        numbers, which = np.unique(stored, return_inverse=True)
        which = which.reshape(stored.shape)
        pieces = [chunks[number] for number in numbers.tolist()]
        if self.storage == TEXT:
            texts = np.array(pieces if self.dtype.kind == "S" else [x.decode("utf-8", "surrogatepass") for x in pieces])
            return texts.astype(np.promote_types(texts.dtype, self.dtype)).take(which)
        frames = np.empty((len(pieces), math.prod(self.shape) // stored.shape[1]), self.dtype)
        edges = np.cumsum([0, *map(len, pieces)])
        spans = np.stack([edges[:-1], edges[1:]], axis=1)
        decode_into(b"".join(pieces), spans, [frames[0].nbytes] * len(frames), as_bytes(frames).data)
        if self.storage == FRAMES_LAST:
            return np.stack([frames.take(one, axis=0) for one in which.T], axis=-1).reshape(len(stored), *self.shape)
        return frames.take(which, axis=0).reshape(len(stored), *self.shape)


def _compress(frames: Array) -> tuple[list[bytes], Array]:
    """Takes `[frames, bytes]`. Returns a chunk for each distinct frame, and each frame's index among the chunks."""
    distinct = DistinctFrames()
    indices = np.array(distinct.numbers(frames), INDEX)
    if not compression_pays(frames.reshape(-1)):
        return distinct.frames, indices
    return [bytes(encoded(np.frombuffer(frame, np.uint8))) for frame in distinct.frames], indices


class RowCodec:
    """Encodes and decodes rows of one `RowSpec`. In the table, its leaves are the fields "0", "1", ..."""

    def __init__(self, spec: RowSpec) -> None:
        for path, dtype, _ in spec.leaves():
            if dtype.kind not in STORABLE_KINDS:
                raise BatchError(f"Column {_name(path)} has dtype {dtype}. A buffer holds numbers and strings.")
        self.spec = spec
        self._paths = nest.paths(spec.structure)
        self.leaves = {str(index): leaf for index, leaf in enumerate(map(LeafCodec.of, spec.dtypes, spec.shapes))}
        self.pooled = [name for name, leaf in self.leaves.items() if leaf.storage != RAW]
        self.row_bytes = spec.row_bytes
        """Decoded. It is kept here since every draw asks for it."""

    @classmethod
    def like(cls, columns: dict[str, Nest]) -> Self:
        spec = RowSpec.of(*nest.flatten(columns, sorted_levels=0))
        return cls(spec._replace(dtypes=tuple(dtype.newbyteorder("=") for dtype in spec.dtypes)))

    @property
    def fields(self) -> Fields:
        return {name: leaf.stored for name, leaf in self.leaves.items()}

    def has(self, *keys: Key) -> bool:
        """Whether the keys lead to anything."""
        return any(path[: len(keys)] == keys for path in self._paths)

    def conform(self, columns: dict[str, Nest]) -> list[Array]:
        """The arrays in the spec's order and dtypes. Raises if the columns differ, or a cast would lose values."""
        arrays, structure = nest.flatten(columns)
        given = dict(zip(nest.paths(structure), arrays, strict=True))
        if missing := [path for path in self._paths if path not in given]:
            raise BatchError(
                f"The batch lacks the column {_name(missing[0])}, which the buffer holds. Fill it in, or delete it "
                "from every batch before add()."
            )
        if new := [path for path in given if path not in self._paths]:
            raise BatchError(
                f"The batch has a column {_name(new[0])}, which the buffer's first batch lacked. Delete it before "
                "add(), or give it to every batch."
            )
        return [_cast(path, given[path], leaf) for path, leaf in zip(self._paths, self.leaves.values(), strict=True)]

    def encode(self, arrays: Sequence[Array], chunks: dict[bytes, int]) -> dict[str, Array]:
        return {name: leaf.encode(x, chunks) for (name, leaf), x in zip(self.leaves.items(), arrays, strict=True)}

    def decode(self, records: Array, chunks: Sequence[bytes]) -> dict[str, Nest]:
        """New arrays, from records with this codec's fields."""
        arrays = [leaf.decode(records[name], chunks) for name, leaf in self.leaves.items()]
        columns: dict[str, Nest] = nest.unflatten(self.spec.structure, arrays)
        return columns


def _name(path: tuple[Key, ...]) -> str:
    return repr("/".join(map(str, path)))


def _cast(path: tuple[Key, ...], array: Array, leaf: LeafCodec) -> Array:
    if array.shape[1:] == leaf.shape:
        if array.dtype == leaf.dtype or (leaf.storage == TEXT and array.dtype.kind == leaf.dtype.kind):
            return array
        if holds(leaf.dtype, array):
            return array.astype(leaf.dtype)
    raise BatchError(
        f"Column {_name(path)} has rows of {array.dtype}{list(array.shape[1:])}, whose values do not fit the "
        f"buffer's {leaf.dtype}{list(leaf.shape)}."
    )
