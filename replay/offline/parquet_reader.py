"""Reads a Parquet file, ours or RLlib's, a few megabytes at a time."""

import json
from collections.abc import Callable, Iterator

from headrace.core import nest
from headrace.replay.offline import rllib_columns
from headrace.replay.offline.arrow import to_numpy
from headrace.replay.offline.episode_cells import unpack_episode
from headrace.replay.offline.extras import pa, pq
from headrace.replay.offline.parquet_file import HEADER_KEY
from headrace.replay.offline.pickled_cells import is_pickled, unpickle
from headrace.replay.offline.rows import Description, Header, Rows, restore

_BATCH_BYTES = 8 << 20
_BYTES_TO_DECODE_A_VALUE = 8
_MOST_PICKLED_ROWS = 256


def read_parquet(source: "pa.NativeFile") -> Iterator[Rows]:
    file = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    found = (file.metadata.metadata or {}).get(HEADER_KEY)
    header = Header.checked(json.loads(found)) if found else None
    described, schema = header.columns if header else None, file.schema_arrow
    episodes = header.layout == "episodes" if header else schema.names == ["item"]
    # A file's sizes do not tell what its pickles unfold to.
    pickled = not header and "obs" in schema.names and "string" in str(schema.field("obs").type)
    for index in range(file.num_row_groups):
        size = _rows_a_batch(file.metadata.row_group(index))
        size = min(size, _MOST_PICKLED_ROWS) if pickled else size
        for batch in file.iter_batches(size, row_groups=[index], use_threads=False):
            if episodes:
                yield from (unpack_episode(cell.as_py(), described) for cell in batch.column("item"))
            elif described is None:
                yield rllib_columns.normalised(_columns(batch, rllib_columns.is_column))
            else:
                yield _our_steps(batch, described)


def _rows_a_batch(group: "pq.RowGroupMetaData") -> int:
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    size: int = max(group.total_byte_size, _BYTES_TO_DECODE_A_VALUE * values, 1)
    return max(1, _BATCH_BYTES * int(group.num_rows) // size)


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
