"""Reads a Parquet file, ours or RLlib's, a few megabytes at a time."""

import json
from collections.abc import Iterator
from typing import Any

from headrace.core import nest
from headrace.core.nest import Nest
from headrace.replay.offline import foreign
from headrace.replay.offline.arrow import to_numpy
from headrace.replay.offline.episode_cells import unpack_episode
from headrace.replay.offline.extras import pq
from headrace.replay.offline.parquet_file import HEADER_KEY
from headrace.replay.offline.pickled_cells import is_pickled, unpickle
from headrace.replay.offline.rows import Description, Rows, checked_header, restore

_BATCH_BYTES = 8 << 20
_BYTES_TO_DECODE_A_VALUE = 8
_MOST_PICKLED_ROWS = 256


def read_parquet(source: Any) -> Iterator[Rows]:
    file = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    found = (file.metadata.metadata or {}).get(HEADER_KEY)
    header = checked_header(json.loads(found)) if found else {}
    described, schema = header.get("columns"), file.schema_arrow
    episodes = header["layout"] == "episodes" if header else schema.names == ["item"]
    # A file's sizes do not tell what its pickles unfold to.
    pickled = not header and "obs" in schema.names and "string" in str(schema.field("obs").type)
    for index in range(file.num_row_groups):
        size = _rows_a_batch(file.metadata.row_group(index))
        size = min(size, _MOST_PICKLED_ROWS) if pickled else size
        for batch in file.iter_batches(size, row_groups=[index], use_threads=False):
            if episodes:
                yield from (unpack_episode(cell.as_py(), described) for cell in batch.column("item"))
            else:
                yield _foreign_steps(batch) if described is None else _our_steps(batch, described)


def _rows_a_batch(group: Any) -> int:
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return int(
        max(1, _BATCH_BYTES * group.num_rows // max(group.total_byte_size, _BYTES_TO_DECODE_A_VALUE * values, 1))
    )


def _our_steps(batch: Any, described: Description) -> Rows:
    """Other tools keep the header when they drop or add columns, so it speaks only for those that it matches."""
    rows = {}
    for name, column in described.items():
        if name in batch.schema.names:
            rows[name] = restore(name, column, to_numpy(batch.column(name), batch.schema.field(name)))
        elif not column["dtypes"]:
            rows[name] = restore(name, column, None)
    return rows | _columns(batch.select([name for name in batch.schema.names if name not in described]))


def _foreign_steps(batch: Any) -> Rows:
    return foreign.normalised(_columns(batch.select([x for x in batch.schema.names if foreign.is_column(x)])))


def _columns(batch: Any) -> Rows:
    present = [(f, x) for f, x in zip(batch.schema, batch.columns, strict=True) if x.null_count < len(x)]
    return {field.name: _column(array, field) for field, array in present}


def _column(array: Any, field: Any) -> Nest:
    if "string" in str(array.type) and is_pickled(array[0].as_py()):
        return nest.stack([unpickle(cell) for cell in array.to_pylist()])
    return to_numpy(array, field)
