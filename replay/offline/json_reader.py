"""Reads JSON Lines: ours, and RLlib's with a batch or a step on each line."""

import base64
import codecs
import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.core import nest
from headrace.core.errors import StorageError
from headrace.core.nest import Nest
from headrace.replay.offline import rllib_columns
from headrace.replay.offline.episode_cells import unpack_episode
from headrace.replay.offline.extras import pa
from headrace.replay.offline.json_file import HEADER_KEY
from headrace.replay.offline.pickled_cells import is_pickled, unpickle
from headrace.replay.offline.rows import Header, Rows, count, restore

_BATCH_CHARACTERS = 1 << 20
_MOST_BATCH_LINES = 256
_ONE_VALUE_A_STEP = ("rewards", "terminateds", "dones", "eps_id", "t", "actions")

Record = dict[str, Any]


def read_json(source: "pa.NativeFile") -> Iterator[Rows]:
    header: Header | None = None
    lines = 0
    for records in _groups(source):
        if HEADER_KEY in records[0]:
            _check_whole(header, lines)
            header, lines = Header.checked(records[0][HEADER_KEY]), 0
        lines += len(records)
        if not header:
            yield from _rllib_rows(records)
        elif header.layout == "episodes":
            yield from (unpack_episode(base64.b64decode(record["item"]), header.columns) for record in records)
        else:
            yield {name: restore(name, x, [record[name] for record in records]) for name, x in header.columns.items()}
    _check_whole(header, lines)
    if not lines:
        raise StorageError("it is empty")


def _check_whole(header: Header | None, lines: int) -> None:
    if header and lines < header.rows:
        raise StorageError(f"it is cut short, with {lines} of its {header.rows} rows")


def _groups(source: "pa.NativeFile") -> Iterator[list[Record]]:
    """Successive lines that have the same keys."""
    buffered = io.BufferedReader(source)
    wide = buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    group: list[Record] = []
    size = 0
    for number, line in enumerate(io.TextIOWrapper(buffered, "utf-16" if wide else "utf-8"), 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise StorageError(f"line {number} is cut short, or is not one JSON object ({error.msg})") from error
        if not isinstance(record, dict):
            raise StorageError(f"line {number} holds a {type(record).__name__}, not one JSON object")
        full = size > _BATCH_CHARACTERS or len(group) >= _MOST_BATCH_LINES
        if group and (full or HEADER_KEY in record or record.keys() != group[0].keys() - {HEADER_KEY}):
            yield group
            group, size = [], 0
        group.append(record)
        size += len(line)
    if group:
        yield group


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
