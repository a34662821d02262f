"""Reads a Parquet file, ours or another program's, a megabyte or two at a time."""

import json
import warnings
from collections.abc import Generator, Iterable, Iterator
from itertools import zip_longest

import numpy as np

from headrace.core import nest
from headrace.core.conversion import ENV_OBS, OBS
from headrace.core.errors import StorageError
from headrace.core.nest import Array, Nest
from headrace.replay.recordings.episodes.cells import unpack_episode
from headrace.replay.recordings.extras import pa, pq
from headrace.replay.recordings.header import FEWEST_CELL_VALUES, SHAPES, Header, holds_episodes, restore
from headrace.replay.recordings.null_columns import NullColumns
from headrace.replay.recordings.parquet.arrow import to_numpy
from headrace.replay.recordings.parquet.extension_types import open_without_types, stored_schema
from headrace.replay.recordings.parquet.footer import read_footer, verify_checksums
from headrace.replay.recordings.parquet.writer import HEADER_KEY
from headrace.replay.recordings.projection import ADDED_RUN_ID, Projection, has_added_run_id
from headrace.replay.recordings.rllib import columns as rllib_columns
from headrace.replay.recordings.rllib.pickled_cells import is_pickled, unpickle
from headrace.replay.recordings.rows import RUN_ID, Rows, nbytes, rows_within, slices_of

_BATCH_BYTES = 2_000_000
_INTERLEAVED_BATCH_BYTES = 1_000_000
"""Smaller, since a shuffled pass holds one decoded batch for each open row group."""
_MOST_BATCH_VALUES = 1 << 20
"""pyarrow needs about 8 bytes to decode each value in a list, however small its type is."""
_MOST_BATCH_ROWS = 1 << 16
_SMALLEST_IMAGE = 64


class ParquetReader:
    """Reads one file. The constructor verifies its checksums, if it has them.

    It never asks for the metadata of a column chunk: if that is damaged, pyarrow may end the process.
    """

    def __init__(self, source: "pa.NativeFile", projection: Projection, is_interleaved: bool) -> None:
        footer = read_footer(source)
        is_verified = verify_checksums(source, footer)
        self._file = open_without_types(source, footer)
        metadata = self._file.metadata
        self._groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        _check_rows("its row groups have", sum(group.num_rows for group in self._groups), metadata.num_rows)
        self.num_groups = len(self._groups)

        arrow_schema = stored_schema(metadata, footer)
        self._stored_fields = {field.name: field for field in arrow_schema or ()}
        header = _header(self._file, arrow_schema)
        self.header = header
        stored = [name for name in self._file.schema_arrow.names if not rllib_columns.is_index(name)]
        self._episodes = holds_episodes(header, stored)
        self._run_id_is_added = has_added_run_id(stored, header)
        # A Recorder that adds `run_id` also adds the shapes, if there are any to lose.
        self._may_have_lost_shapes = SHAPES not in stored and not (self._run_id_is_added and RUN_ID in stored)
        self._nulls = NullColumns()
        self._batch_bytes = _INTERLEAVED_BATCH_BYTES if is_interleaved else _BATCH_BYTES
        self._steps_a_batch = 0
        self._run: str | None = None
        """The `run_id` of all the rows, where the header can be trusted for it."""
        if self._episodes:
            self._names = ["item"]
            projection.check_end_flags(header.columns if header else (), header)
        elif header:
            # Other tools keep the header when they drop or add columns, so it counts only for those that remain.
            described = [name for name, spec in header.columns.items() if name in stored or not spec.dtypes]
            added = [name for name in stored if name not in header.columns and name != SHAPES]
            self._names = projection.among([*described, *added], header)
            if self._run_id_is_added and projection.needs_run and (is_verified or RUN_ID not in stored):
                self._run = header.provenance[RUN_ID]
                self._names = [name for name in self._names if name != RUN_ID]
        else:
            self._names = rllib_columns.to_read(stored, projection)

    def read_group(self, index: int) -> Generator[Rows, None, None]:
        """The steps of one row group. Several may be read by turns."""
        claimed = self._groups[index].num_rows
        rows = 0
        decoded = map(self._decoded, self._batches(index, self._batch_size(index)))
        for count, parts in decoded:
            rows += count
            if rows >= claimed:
                # Read to the end now, which frees pyarrow's decoder. In a shuffled pass these rows may wait long.
                rows += sum(more for more, _ in decoded)
                _check_rows("a row group has", rows, claimed)
            yield from parts
        _check_rows("a row group has", rows, claimed)
        pa.default_memory_pool().release_unused()  # Otherwise Arrow's pool grows throughout a long pass.

    def _decoded(self, batch: "pa.RecordBatch") -> tuple[int, Iterable[Rows]]:
        """The number of the file's rows, and their steps."""
        if self._episodes:
            described = self.header.columns if self.header else None
            return batch.num_rows, (unpack_episode(cell.as_py(), described) for cell in batch.column("item"))
        if self.header:
            rows = self._as_described(self._columns(batch), self.header, batch.num_rows)
        else:
            rows = rllib_columns.normalised(self._with_flat_images(self._columns(batch)), self._run_id_is_added)
        return batch.num_rows, slices_of(rows, rows_within(_BATCH_BYTES, rows))

    def _batches(self, index: int, size: int) -> "Iterator[pa.RecordBatch]":
        for batch in self._file.iter_batches(size, [index], self._names, use_threads=False):
            batch.validate(full=True)
            # pyarrow takes "a.b" also for the field b of a column a.
            yield batch.select([name for name in batch.schema.names if name in self._names])

    def _batch_size(self, index: int) -> int:
        group = self._groups[index]
        if self._episodes:
            size = self._batch_bytes * group.num_rows // max(group.total_byte_size, 1)
        else:
            self._steps_a_batch = self._steps_a_batch or self._size_by_first_row(index)
            size = self._steps_a_batch
        return min(max(size, 1), _MOST_BATCH_ROWS)

    def _size_by_first_row(self, index: int) -> int:
        """The rows that make a batch. A footer has only the sizes of encoded values, which may be tiny."""
        first = next(self._batches(index, 1), None)
        if first is None:
            return 0
        rows = self._columns(first)
        row_bytes = max(int(first.nbytes), nbytes(rows), 1)
        values = max(sum(leaf.size for leaf in nest.leaves(rows)), 1)
        return max(min(self._batch_bytes // row_bytes, _MOST_BATCH_VALUES // values), 1)

    def _columns(self, batch: "pa.RecordBatch") -> Rows:
        rows = {}
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            stored = self._stored_fields.get(name)
            if self.header and name in self.header.columns:
                rows[name] = to_numpy(array, name, stored)
            elif name == RUN_ID and self._run_id_is_added:
                # The column is null in rows that were joined from an older file.
                rows[name] = to_numpy(array.cast(pa.string()).fill_null(""), name, stored)
            elif name == rllib_columns.INFOS and not self.header:
                rows[name] = _time_limits(array)
            elif not self._nulls.leaves_out(name, array.null_count == len(array)):
                rows[name] = _unpickled(array) if _holds_pickled_cells(array) else to_numpy(array, name, stored)
        return rows

    def _as_described(self, found: Rows, header: Header, count: int) -> Rows:
        rows = {}
        for name in self._names:
            if name in header.columns:
                rows[name] = restore(name, header.columns[name], found.get(name))
            elif name in found:
                rows[ADDED_RUN_ID if name == RUN_ID and self._run_id_is_added else name] = found[name]
        if self._run is not None:
            rows[ADDED_RUN_ID] = np.broadcast_to(self._run, count)
        return rows

    def _with_flat_images(self, rows: Rows) -> Rows:
        """Observations whose shape was lost come as rows of bytes, with a warning."""
        if SHAPES in rows:
            return rows
        return rows | {name: nest.map_leaves(self._flat_image, rows[name]) for name in (*OBS, *ENV_OBS) if name in rows}

    def _flat_image(self, leaf: Array) -> Array:
        is_cell = leaf.dtype.kind == "S" and leaf.ndim == 1 and leaf.itemsize >= FEWEST_CELL_VALUES
        is_list = leaf.dtype == np.uint8 and leaf.ndim == 2 and leaf.shape[1] >= _SMALLEST_IMAGE
        if is_cell:
            leaf = leaf.view(np.uint8).reshape(len(leaf), -1)
        if is_cell or (is_list and self._may_have_lost_shapes):
            warnings.warn(
                f"obs has flat rows of {leaf.shape[1]} bytes. If those were images or other arrays, the tool that "
                f"saved the file dropped their shape and dtype, and it has no column {SHAPES!r} to restore them from.",
                stacklevel=2,
            )
        return leaf


def _check_rows(what: str, found: int, claimed: int) -> None:
    if found != claimed:
        raise StorageError(f"it is damaged: {what} {found} rows, where its footer says {claimed}")


def _holds_pickled_cells(array: "pa.Array") -> bool:
    return bool(pa.types.is_string(array.type)) and not array.null_count and is_pickled(array[0].as_py())


def _unpickled(array: "pa.Array") -> Nest:
    return nest.stack(list(map(unpickle, array.to_pylist())))


def _time_limits(infos: "pa.Array") -> Nest:
    """Only the one key is looked at, since the others may hold anything."""
    if pa.types.is_struct(infos.type):
        place = infos.type.get_field_index(rllib_columns.TIME_LIMIT)
        if place < 0:
            return np.zeros(len(infos), bool)
        return rllib_columns.time_limits([{rllib_columns.TIME_LIMIT: x} for x in infos.flatten()[place].to_pylist()])
    cells = infos.to_pylist()
    return rllib_columns.time_limits([dict(x or ()) for x in cells] if pa.types.is_map(infos.type) else cells)


def _header(file: "pq.ParquetFile", stored: "pa.Schema | None") -> Header | None:
    """The header and the columns stand twice, in Parquet's own terms and in the Arrow schema, and must agree."""
    copies = {(file.metadata.metadata or {}).get(HEADER_KEY.encode())}
    if stored is not None:
        copies.add((stored.metadata or {}).get(HEADER_KEY.encode()))
    headers = [Header.checked(json.loads(copy)) for copy in copies if copy]
    if len(headers) > 1:
        raise StorageError("it is damaged: the two copies of its header differ")
    if headers and stored is not None and _fields_differ(stored, file.schema_arrow):
        raise StorageError("it is damaged: its Parquet and Arrow schemas differ")
    return headers[0] if headers else None


def _fields_differ(stored: "Iterable[pa.Field]", found: "Iterable[pa.Field]", named: bool = True) -> bool:
    """Whether a name or a type of numbers differs. Parquet has fewer kinds of lists, strings and times than Arrow."""
    for ours, theirs in zip_longest(stored, found):
        if ours is None or theirs is None or ours.nullable != theirs.nullable or (named and ours.name != theirs.name):
            return True
        is_number = pa.types.is_integer(ours.type) or pa.types.is_floating(ours.type) or pa.types.is_boolean(ours.type)
        if is_number and ours.type != theirs.type:
            return True
        if _fields_differ(_children(ours), _children(theirs), named=pa.types.is_struct(ours.type)):
            return True
    return False


def _children(field: "pa.Field") -> "list[pa.Field]":
    return [field.type.field(index) for index in range(field.type.num_fields)]
