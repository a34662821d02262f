"""Reads JSON Lines: ours, and RLlib's with a batch or a step on each line."""

import base64
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.core import nest
from headrace.core.errors import StorageError
from headrace.core.nest import Nest
from headrace.replay.offline.rllib import columns as rllib_columns
from headrace.replay.offline.episodes.cells import unpack_episode
from headrace.replay.offline.jsonl.builder import HEADER_KEY
from headrace.replay.offline.jsonl.lines import FIRST_HAND, Opener, checked_lines
from headrace.replay.offline.rllib.pickled_cells import is_pickled, unpickle
from headrace.replay.offline.rows import Header, Rows, count, restore

_BATCH_CHARACTERS = 1 << 20
_MOST_BATCH_LINES = 256
_ONE_VALUE_A_STEP = ("rewards", "terminateds", "dones", "eps_id", "t", "actions")

Record = dict[str, Any]


def read_json(open_file: Opener) -> Iterator[Rows]:
    """`open_file` gives the file's bytes from the start, each time that it is called."""
    header: Header | None = None
    first_hand, lines = False, 0
    for records, spelled_by_us in _groups(open_file):
        if (found := records[0].pop(HEADER_KEY, None)) is not None:
            _check_whole(header if first_hand else None, lines)
            header, first_hand, lines = Header.checked(found), spelled_by_us, 0
        elif not header and any(isinstance(x, dict) and x.keys() >= {*Header._fields} for x in records[0].values()):
            raise StorageError(f"it is damaged: its header is not under the key {HEADER_KEY!r}")
        lines += len(records)
        if not header:
            yield from _rllib_rows(records)
        elif header.layout == "episodes":
            cells = (base64.b64decode(record["item"], validate=True) for record in records)
            yield from (unpack_episode(cell, header.columns) for cell in cells)
        else:
            # Other programs keep the header when they drop columns.
            columns = {name: x for name, x in header.columns.items() if first_hand or name in records[0]}
            yield {name: restore(name, x, [record[name] for record in records]) for name, x in columns.items()}
    _check_whole(header if first_hand else None, lines)
    if not lines:
        raise StorageError("it is empty")


def _check_whole(header: Header | None, lines: int) -> None:
    if header and lines < header.rows:
        raise StorageError(f"it is cut short, with {lines} of its {header.rows} rows")


def _groups(open_file: Opener) -> Iterator[tuple[list[Record], bool]]:
    """Successive lines that have the same keys, and whether the first has a header that no other program rewrote."""
    group: list[Record] = []
    size, first_hand = 0, False
    for number, line in checked_lines(open_file):
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise StorageError(f"line {number} is cut short, or is not one JSON object ({error.msg})") from error
        if not isinstance(record, dict):
            raise StorageError(f"line {number} holds a {type(record).__name__}, not one JSON object")
        if record.get(HEADER_KEY, True) is None:  # To a table, the header is a column that is null in the other rows.
            del record[HEADER_KEY]
        full = size > _BATCH_CHARACTERS or len(group) >= _MOST_BATCH_LINES
        if group and (full or HEADER_KEY in record or record.keys() != group[0].keys() - {HEADER_KEY}):
            yield group, first_hand
            group, size = [], 0
        if not group:
            first_hand = FIRST_HAND in line
        group.append(record)
        size += len(line)
    if group:
        yield group, first_hand


def _rllib_rows(records: list[Record]) -> Iterator[Rows]:
    first = records[0]
    if "policy_batches" in first:
        for record in records:
            for module_id, batch in record["policy_batches"].items():
                rows = _batch(batch)
                yield rows | {"module_id": np.full(count(rows), module_id)}
    elif _is_batch(first):
        yield from map(_batch, records)
    else:
        yield _batch({name: [record[name] for record in records] for name in first})


def _is_batch(record: Record) -> bool:
    cell = next((record[name] for name in _ONE_VALUE_A_STEP if record.get(name) is not None), None)
    return isinstance(cell, list) or (is_pickled(cell) and np.ndim(unpickle(cell)) > 0)


def _batch(record: Record) -> Rows:
    present = {name: x for name, x in record.items() if rllib_columns.is_column(name) and not _is_null(x)}
    return rllib_columns.normalised({name: _column(name, cells) for name, cells in present.items()})


def _is_null(cells: object) -> bool:
    return cells is None or (isinstance(cells, list) and len(cells) > 0 and all(cell is None for cell in cells))


def _column(name: str, cells: object) -> Nest:
    if is_pickled(cells):
        return unpickle(cells)
    if isinstance(cells, dict):
        return {key: _column(name, item) for key, item in cells.items()}
    if isinstance(cells, list) and cells and is_pickled(cells[0]):
        return nest.stack([unpickle(cell) for cell in cells])
    if isinstance(cells, list) and cells and isinstance(cells[0], dict):
        return {key: _column(name, [cell[key] for cell in cells]) for key in cells[0]}
    try:
        column = np.array(cells)
    except ValueError as error:
        raise StorageError(f"the rows of column {name!r} differ in shape") from error
    if column.dtype.kind == "U":
        texts = [value for value in np.array(cells, object).flat if isinstance(value, str)]
        if len(texts) < column.size or name in ("rewards", "terminateds", "truncateds", "dones", "t"):
            raise StorageError(f"column {name!r} holds the text {texts[0]!r} where a number belongs")
    return column
