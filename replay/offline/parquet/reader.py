"""Reads a Parquet file, ours or RLlib's, a few megabytes at a time."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator

from headrace.core import nest
from headrace.core.errors import StorageError
from headrace.replay.offline.parquet import seal
from headrace.replay.offline.rllib import columns as rllib_columns
from headrace.replay.offline.parquet.arrow import to_numpy
from headrace.replay.offline.episodes.cells import unpack_episode
from headrace.replay.offline.extras import pa, pq
from headrace.replay.offline.parquet.checks import GroupSize, checked_groups
from headrace.replay.offline.parquet.builder import HEADER_KEY
from headrace.replay.offline.rllib.pickled_cells import is_pickled, unpickle
from headrace.replay.offline.rows import Description, Header, Rows, restore

_BATCH_BYTES = 8 << 20
_BYTES_TO_DECODE_A_VALUE = 8
_MOST_PICKLED_ROWS = 256


def read_parquet(source: "pa.NativeFile") -> Iterator[Rows]:
    """Yields nothing before the file has passed its checksum, or else all checks that can be made without one."""
    footer, footer_start = seal.read_footer(source)
    proven = seal.is_proven(source, footer, footer_start)
    groups = None if proven else checked_groups(source, footer, footer_start)
    file = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    header = _header(file)
    described, schema = header.columns if header else None, file.schema_arrow
    episodes = header.layout == "episodes" if header else schema.names == ["item"]
    # A file's sizes do not tell what its pickles unfold to.
    pickled = not header and "obs" in schema.names and "string" in str(schema.field("obs").type)
    for index, group in enumerate(_groups(file.metadata) if groups is None else groups):
        size, rows = _rows_a_batch(group), 0
        size = min(size, _MOST_PICKLED_ROWS) if pickled else size
        for batch in file.iter_batches(size, row_groups=[index], use_threads=False):
            batch.validate(full=True)
            rows += batch.num_rows
            if episodes:
                yield from (unpack_episode(cell.as_py(), described) for cell in batch.column("item"))
            elif described is None:
                yield rllib_columns.normalised(_columns(batch, rllib_columns.is_column))
            else:
                yield _our_steps(batch, described)
        if rows != group.rows:
            raise StorageError(f"it is damaged: a row group holds {rows} rows, and claims {group.rows}")


def _header(file: "pq.ParquetFile") -> Header | None:
    """The header stands twice: in Parquet's metadata, and in that of the stored Arrow schema."""
    metadata = file.metadata.metadata or {}
    copies = {metadata.get(HEADER_KEY)}
    if b"ARROW:schema" in metadata:
        stored = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
        copies.add((stored.metadata or {}).get(HEADER_KEY))
        if any(copies) and list(_integers(stored)) != list(_integers(file.schema_arrow)):
            raise StorageError("it is damaged: its Parquet and Arrow schemas differ")
    found = [Header.checked(json.loads(copy)) for copy in copies if copy]
    if len(found) > 1:
        raise StorageError("it is damaged: the two copies of its header differ")
    return found[0] if found else None


def _integers(fields: Iterable["pa.Field"]) -> Iterator["pa.DataType"]:
    """The types of the leaves that hold integers."""
    for field in fields:
        kind = getattr(field.type, "storage_type", field.type)
        yield from [kind] if pa.types.is_integer(kind) else _integers(map(kind.field, range(kind.num_fields)))


def _groups(metadata: "pq.FileMetaData") -> Iterator[GroupSize]:
    """Only for a footer that is proven whole: on others, `column()` can end the process."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        values = sum(group.column(index).num_values for index in range(group.num_columns))
        yield GroupSize(group.num_rows, values, group.total_byte_size)


def _rows_a_batch(group: GroupSize) -> int:
    return max(1, _BATCH_BYTES * group.rows // max(group.raw_bytes, _BYTES_TO_DECODE_A_VALUE * group.values, 1))


def _our_steps(batch: "pa.RecordBatch", described: Description) -> Rows:
    """Other tools keep the header when they drop or add columns, so it speaks only for those that it matches."""
    rows = {}
    for name, column in described.items():
        if name in batch.schema.names:
            rows[name] = restore(name, column, to_numpy(batch.column(name), batch.schema.field(name)))
        elif not column["dtypes"]:
            rows[name] = restore(name, column, None)
    return rows | _columns(batch, lambda name: name not in described)


def _columns(batch: "pa.RecordBatch", wanted: Callable[[str], bool]) -> Rows:
    rows = {}
    for field, array in zip(batch.schema, batch.columns, strict=True):
        if wanted(field.name) and array.null_count < len(array):
            pickled = "string" in str(array.type) and is_pickled(array[0].as_py())
            rows[field.name] = nest.stack(list(map(unpickle, array.to_pylist()))) if pickled else to_numpy(array, field)
    return rows
