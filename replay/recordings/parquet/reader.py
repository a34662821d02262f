"""Reads a Parquet file, ours or RLlib's, a few megabytes at a time."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.errors import StorageError
from headrace.core.nest import Key, Nest
from headrace.replay.recordings.choice import STAMP, Choice, is_stamped
from headrace.replay.recordings.episodes.cells import unpack_episode
from headrace.replay.recordings.extras import pa, pq
from headrace.replay.recordings.header import Header, leaves_of, restore
from headrace.replay.recordings.null_columns import NullColumns
from headrace.replay.recordings.parquet import seal
from headrace.replay.recordings.parquet.arrow import to_numpy
from headrace.replay.recordings.parquet.builder import HEADER_KEY
from headrace.replay.recordings.parquet.checks import checked_groups
from headrace.replay.recordings.parquet.footer import SplitFooter
from headrace.replay.recordings.parquet.pages import RowGroup, StoredChunk
from headrace.replay.recordings.parquet.pixel_reader import ImageReader, PageBuffer, image_reader
from headrace.replay.recordings.parquet.pixels import SMALLEST_IMAGE
from headrace.replay.recordings.parquet.stored_schema import stored_schema
from headrace.replay.recordings.rllib import columns as rllib_columns
from headrace.replay.recordings.rllib.pickled_cells import is_pickled, unpickle
from headrace.replay.recordings.rows import RUN_ID, Rows, take
from headrace.replay.recordings.shapes_column import SHAPES

_BATCH_BYTES = 8 << 20
_BYTES_TO_DECODE_A_VALUE = 8
_MOST_PICKLED_ROWS = 256
# A column of repeated strings takes next to nothing in a file, and much in an array.
_MOST_ROWS = 1 << 16


class _Image(NamedTuple):
    name: str
    keys: tuple[Key, ...]
    size: int


class ParquetReader:
    """Reads one file. The constructor checks its seal, or if it has none, its footer against its pages."""

    def __init__(self, source: "pa.NativeFile", choice: Choice) -> None:
        footer, footer_start = seal.read_footer(source)
        self._source, self._proven = source, seal.is_proven(source, footer, footer_start)
        self._checked = None if self._proven else checked_groups(source, footer, footer_start)
        self._footer = SplitFooter(footer)
        self.num_groups = self._footer.num_groups
        file = self._footer.open(source, None)
        arrow_schema = stored_schema(file.metadata)
        self._stored_fields = {field.name: field for field in arrow_schema or ()}
        self.header = header = _header(file, arrow_schema)
        schema = file.schema_arrow
        self._has_run_id = RUN_ID in schema.names
        stored = [name for name in schema.names if not rllib_columns.is_index(name)]
        self._episodes = header.layout == "episodes" if header else "item" in stored and "obs" not in stored
        self._stamped = is_stamped(stored, header)
        self._run: str | None = None
        self._nulls = NullColumns()
        if self._episodes:
            self._names = ["item"]
            choice.check_end_flags(header.columns if header else (), header)
        elif header:
            # Other tools keep the header when they drop or add columns, so it speaks only for those that it matches.
            described = [name for name, column in header.columns.items() if name in stored or not column["dtypes"]]
            added = [name for name in stored if name not in header.columns and name != SHAPES]
            self._names = choice.among([*described, *added], header)
            if self._stamped and choice.needs_run and (self._proven or RUN_ID not in stored):
                self._run, self._names = header.origin[RUN_ID], [name for name in self._names if name != RUN_ID]
        else:
            self._names = rllib_columns.to_read(stored, choice)
        # A file's sizes do not tell what its pickles unfold to.
        self._pickled = not header and "obs" in stored and "string" in str(schema.field("obs").type)
        # `ParquetFile.schema` is in a cycle with the footer, so footers would pile up until a full collection.
        self._schema = pq.ParquetSchema(file.metadata)
        self._paths = [leaf.path for leaf in self._schema]
        fields = [field.name for field in schema for _ in _leaf_types([field])]
        self._leaves = [index for index, name in enumerate(fields) if name in self._names]
        self._images = self._find_images()
        self._spare_buffers: list[dict[int, PageBuffer]] = []
        """Those of the row groups that have been read, for the next ones."""

    def _find_images(self) -> dict[int, _Image]:
        """By their places among the schema's leaves."""
        if self.header is None or self._episodes or max(Counter(self._paths).values(), default=0) > 1:
            return {}
        images = {
            ".".join([name, *map(str, keys), "list.element"]): _Image(name, keys, math.prod(shape))
            for name, column in self.header.columns.items()
            for keys, code, shape in leaves_of(column)
            if code == "|u1" and math.prod(shape) >= SMALLEST_IMAGE
        }
        return {index: images[self._paths[index]] for index in self._leaves if self._paths[index] in images}

    def read_group(self, index: int) -> Generator[Rows, None, None]:
        """The steps of one row group. Several may be read by turns."""
        file = self._footer.open(self._source, index)
        group = self._checked[index] if self._checked else _proven_group(file.metadata.row_group(0))
        buffers = self._spare_buffers.pop() if self._spare_buffers else {leaf: PageBuffer() for leaf in self._images}
        readers = self._image_readers(group, buffers)
        others = [leaf for leaf in self._leaves if leaf not in readers]
        size = _rows_a_batch(group, self._leaves)
        for found, rows in self._through_pyarrow(file, group, others):
            if self._episodes:
                described = self.header.columns if self.header else None
                yield from (unpack_episode(cell.as_py(), described) for cell in found["item"])
                continue
            if self.header is None:
                self._warn_of_flat_images(found)
                yield rllib_columns.normalised(found, self._stamped)
                continue
            for start in range(0, rows, size) if readers else [0]:
                count = min(size, rows - start) if readers else rows
                part = take(found, slice(start, start + count))
                for leaf, reader in readers.items():
                    _put(part, self._images[leaf], reader.read(count))
                yield self._as_described(part, self.header, count)
        self._spare_buffers.append(buffers)
        pa.default_memory_pool().release_unused()  # Or else what Arrow keeps creeps up over a long pass.

    def _warn_of_flat_images(self, found: Rows) -> None:
        """A file that still has the stamp would have the shapes too, if there were any to lose."""
        if SHAPES in found or (self._stamped and self._has_run_id):
            return
        leaves = nest.leaves(found.get("obs", ()))
        if flat := [x.shape[1] for x in leaves if x.dtype == np.uint8 and x.ndim == 2 and x.shape[1] >= SMALLEST_IMAGE]:
            warnings.warn(
                f"obs has flat rows of {flat[0]} bytes. If those were images, the tool that saved the file dropped "
                f"their shape, and it has no column {SHAPES!r} to restore that from: reshape them.",
                stacklevel=2,
            )

    def _image_readers(self, group: RowGroup, buffers: dict[int, PageBuffer]) -> dict[int, ImageReader]:
        readers = {}
        for leaf, image in self._images.items():
            chunk, level = group.chunks[leaf], self._schema.column(leaf).max_definition_level
            fits = chunk.values == group.rows * image.size
            if fits and (reader := image_reader(self._source, chunk, image.size, level, self._proven, buffers[leaf])):
                readers[leaf] = reader
        return readers

    def _through_pyarrow(
        self, file: "pq.ParquetFile", group: RowGroup, leaves: list[int]
    ) -> Iterator[tuple[Rows, int]]:
        """Those leaves as they are stored, and the number of rows."""
        if not leaves:
            yield {}, group.rows
            return
        size, rows = _rows_a_batch(group, leaves), 0
        size = min(size, _MOST_PICKLED_ROWS) if self._pickled else size
        paths = None if len(leaves) == len(self._paths) else [self._paths[leaf] for leaf in leaves]
        batches = map(self._converted, file.iter_batches(size, columns=paths, use_threads=False))
        for found, count in batches:
            if (rows := rows + count) >= group.rows:
                # Asking for more also frees the decoder, which would otherwise wait with these rows for their turn.
                rows += sum(more for _, more in islice(batches, 1))
            if rows > group.rows:
                break
            yield found, count
        if rows != group.rows:
            raise StorageError(f"it is damaged: a row group holds {rows} rows, and claims {group.rows}")

    def _converted(self, batch: "pa.RecordBatch") -> tuple[Rows, int]:
        batch.validate(full=True)
        return {"item": batch.column("item")} if self._episodes else self._columns(batch), batch.num_rows

    def _columns(self, batch: "pa.RecordBatch") -> Rows:
        rows = {}
        for field, array in zip(batch.schema, batch.columns, strict=True):
            stored = self._stored_fields.get(field.name)
            if self.header and field.name in self.header.columns:
                rows[field.name] = to_numpy(array, field.name, stored)
            elif field.name == RUN_ID and self._stamped:  # It is null in rows that were joined from an older file.
                rows[RUN_ID] = to_numpy(array.cast(pa.string()).fill_null(""), RUN_ID, stored)
            elif field.name == rllib_columns.INFOS and not self.header:
                rows[field.name] = _time_limits(array)
            elif not self._nulls.leaves_out(field.name, array.null_count == len(array)):
                pickled = "string" in str(array.type) and not array.null_count and is_pickled(array[0].as_py())
                rows[field.name] = _unpickled(array) if pickled else to_numpy(array, field.name, stored)
        return rows

    def _as_described(self, found: Rows, header: Header, count: int) -> Rows:
        rows = {}
        for name in self._names:
            if name in header.columns:
                rows[name] = restore(name, header.columns[name], found.get(name), may_widen=True)
            elif name in found:
                rows[STAMP if name == RUN_ID and self._stamped else name] = found[name]
        return rows if self._run is None else rows | {STAMP: np.broadcast_to(self._run, count)}


def _put(rows: Rows, image: _Image, value: Nest) -> None:
    *parents, last = image.name, *map(str, image.keys)
    for key in parents:
        rows = rows.setdefault(key, {})
    rows[last] = value


def _unpickled(array: "pa.Array") -> Nest:
    return nest.stack(list(map(unpickle, array.to_pylist())))


def _time_limits(infos: "pa.Array") -> Nest:
    """Only the one key is looked at, since the others may hold anything."""
    if pa.types.is_struct(infos.type):
        if (place := infos.type.get_field_index(rllib_columns.TIME_LIMIT)) < 0:
            return np.zeros(len(infos), bool)
        return rllib_columns.time_limits([{rllib_columns.TIME_LIMIT: x} for x in infos.flatten()[place].to_pylist()])
    cells = infos.to_pylist()
    return rllib_columns.time_limits([dict(x or ()) for x in cells] if pa.types.is_map(infos.type) else cells)


def _header(file: "pq.ParquetFile", stored: "pa.Schema | None") -> Header | None:
    """The header stands twice: in Parquet's metadata, and in that of the stored Arrow schema."""
    metadata = file.metadata.metadata or {}
    copies = {metadata.get(HEADER_KEY)}
    if stored is not None:
        copies.add((stored.metadata or {}).get(HEADER_KEY))
        if any(copies) and _integers_differ(stored, file.schema_arrow):
            raise StorageError("it is damaged: its Parquet and Arrow schemas differ")
    found = [Header.checked(json.loads(copy)) for copy in copies if copy]
    if len(found) > 1:
        raise StorageError("it is damaged: the two copies of its header differ")
    return found[0] if found else None


def _leaf_types(fields: Iterable["pa.Field"]) -> Iterator["pa.DataType"]:
    for field in fields:
        kind = field.type
        yield from _leaf_types(map(kind.field, range(kind.num_fields))) if kind.num_fields else [kind]


def _integers_differ(stored: "pa.Schema", found: "pa.Schema") -> bool:
    """Parquet holds durations and categories as integers too, which the Arrow schema does not call so."""
    for ours, theirs in zip_longest(_leaf_types(stored), _leaf_types(found)):
        if ours is None or theirs is None:
            return True
        is_plain = not (pa.types.is_duration(ours) or pa.types.is_dictionary(ours))
        if is_plain and ours != theirs and (pa.types.is_integer(ours) or pa.types.is_integer(theirs)):
            return True
    return False


def _proven_group(group: "pq.RowGroupMetaData") -> RowGroup:
    """Only for a footer that is proven whole: on others, `column()` can end the process."""
    chunks = []
    for x in map(group.column, range(group.num_columns)):
        start = x.dictionary_page_offset or x.data_page_offset
        stop, codec = start + x.total_compressed_size, x.compression.lower().removesuffix("_raw")
        chunks.append(StoredChunk(x.num_values, x.total_uncompressed_size, start, stop, codec))
    return RowGroup(group.num_rows, chunks)


def _rows_a_batch(group: RowGroup, leaves: list[int]) -> int:
    chunks = [group.chunks[leaf] for leaf in leaves]
    raw_bytes, values = sum(chunk.raw_size for chunk in chunks), sum(chunk.values for chunk in chunks)
    return max(1, min(_BATCH_BYTES * group.rows // max(raw_bytes, _BYTES_TO_DECODE_A_VALUE * values, 1), _MOST_ROWS))
