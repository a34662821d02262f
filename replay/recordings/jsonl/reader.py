"""Reads JSON Lines: ours, and RLlib's with a batch or a step on each line."""

import base64
import io
import json
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import BinaryIO, TextIO, TypeAlias

import numpy as np

from headrace.core.errors import StorageError
from headrace.replay.recordings.episodes.cells import unpack_episode
from headrace.replay.recordings.header import CHECKSUM, REQUIRED, Header, holds_episodes, restore
from headrace.replay.recordings.jsonl.writer import HEADER_KEY, checksum_text, record_checksum
from headrace.replay.recordings.projection import ADDED_RUN_ID, Projection, has_added_run_id
from headrace.replay.recordings.rllib.json_records import AS_LINES, Record, RecordReader
from headrace.replay.recordings.rows import RUN_ID, Rows

Opener: TypeAlias = Callable[[], AbstractContextManager[BinaryIO]]
"""Gives a file's bytes from the start, each time that it is called."""

FORMATS = "A recording is Parquet, or JSON Lines in UTF-8 with one object on each line, not CSV, Feather or the like"
_BATCH_CHARACTERS = 1 << 20
_MOST_BATCH_LINES = 256
_MOST_LINE_CHARACTERS = 512 << 20
_MOST_BLANK_CHARACTERS = 1 << 20


class JsonReader:
    """Reads one file. The constructor reads it through, to find its header and check the lines against it."""

    num_groups = 1

    def __init__(self, open_file: Opener, projection: Projection) -> None:
        self._open_file = open_file
        self._projection = projection
        self._undescribed = RecordReader(projection, partial(_records, open_file))
        self.header = _verified_header(open_file)
        """The header of the rows that were read last. Files that were joined end to end have several."""

    def read_group(self, index: int) -> Generator[Rows, None, None]:
        """All the steps: a text file can only be read from its start."""
        for records in self._batches():
            if HEADER_KEY in records[0]:
                self.header = Header.checked(records[0].pop(HEADER_KEY))
            header = self.header
            if holds_episodes(header, records[0]):
                cells = (base64.b64decode(record["item"], validate=True) for record in records)
                yield from (unpack_episode(cell, header.columns if header else None) for cell in cells)
            elif header:
                yield self._as_described(records, header)
            else:
                yield from self._undescribed.rows(records)

    def _as_described(self, records: list[Record], header: Header) -> Rows:
        # Other programs keep the header when they drop or add columns.
        described = [name for name in header.columns if name in records[0]]
        run_id_is_added = has_added_run_id(described, header)
        added = [name for name in records[0] if name not in header.columns and not (run_id_is_added and name == RUN_ID)]
        names = self._projection.among([*described, *added], header)
        rows = {
            name: restore(name, header.columns[name], [record[name] for record in records])
            for name in names
            if name in header.columns
        }
        rows |= self._undescribed.columns(records, [name for name in names if name in added])
        if self._projection.needs_run and run_id_is_added:
            rows[ADDED_RUN_ID] = np.array(
                [str(record.get(RUN_ID, header.provenance[RUN_ID]) or "") for record in records]
            )
        return rows

    def _batches(self) -> Iterator[list[Record]]:
        """Successive lines with the same keys. Only the first of them may have a header."""
        batch: list[Record] = []
        size = 0
        for record, length in _parsed_lines(self._open_file):
            if record.get(HEADER_KEY) is None:
                record.pop(HEADER_KEY, None)
            is_full = size > _BATCH_CHARACTERS or len(batch) >= _MOST_BATCH_LINES
            if batch and (is_full or record.keys() != batch[0].keys() - {HEADER_KEY}):
                yield batch
                batch = []
                size = 0
            batch.append(record)
            size += length
        if not batch:
            raise StorageError("it is empty")
        yield batch


def _verified_header(open_file: Opener) -> Header | None:
    """The first header, wherever sorting has moved it. Raises if the lines are not those that the headers describe."""
    if not any(map(_has_header, _records(open_file))):
        return None
    headers: list[Header] = []
    stated: list[int] = []
    lines = 0
    checksum = 0
    is_table = False
    for record in _records(open_file):
        found = record.get(HEADER_KEY)
        if found is not None:
            headers.append(Header.checked(found))
            text = found.pop(CHECKSUM, None)
            if text is not None and found["version"] > 1:  # Version 1's checksum depends on the spelling.
                stated.append(int(text, 16))
        # To pandas, polars and DuckDB the header is a column, which is null in the other rows. They may have changed
        # any value, if only by rounding it.
        is_table |= found is None and HEADER_KEY in record
        if is_table and headers:
            return headers[0]
        lines += 1
        checksum += record_checksum(record)
    cure = f'If you edited it, take "{CHECKSUM}" out of its header, and see that "rows" there is right'
    rows = sum(header.rows for header in headers)
    if lines < rows:
        raise StorageError(f"it is cut short, with {lines} of its {rows} rows. {cure}")
    if len(stated) == len(headers) and checksum_text(sum(stated)) != checksum_text(checksum):
        raise StorageError(f"it is damaged: its checksum fails. {cure}")
    return headers[0]


def _has_header(record: Record) -> bool:
    if record.get(HEADER_KEY) is not None:
        return True
    if any(isinstance(value, dict) and value.keys() >= REQUIRED.keys() for value in record.values()):
        raise StorageError(f"it is damaged: its header is not under the key {HEADER_KEY!r}")
    return False


def _records(open_file: Opener) -> Iterator[Record]:
    return (record for record, _ in _parsed_lines(open_file))


def _parsed_lines(open_file: Opener) -> Iterator[tuple[Record, int]]:
    """Each line's object, and the line's length."""
    with open_file() as source:
        for number, line in _lines(io.TextIOWrapper(source, "utf-8-sig")):
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                problem = f"line {number} is cut short, or is not one JSON object ({error.msg})"
                raise StorageError(f"{problem}. {FORMATS}" if number == 1 else problem) from error
            if not isinstance(record, dict):
                raise StorageError(f"line {number} holds a {type(record).__name__}, not one JSON object. {AS_LINES}")
            yield record, len(line)


def _lines(text: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. The limits stop a small file that expands without end."""
    number = 0
    blanks = 0
    while line := text.readline(_MOST_LINE_CHARACTERS):
        number += 1
        if len(line) == _MOST_LINE_CHARACTERS:
            raise StorageError(f"line {number} has {_MOST_LINE_CHARACTERS:,} characters or more")
        blanks = blanks + len(line) if line.isspace() else 0
        if blanks > _MOST_BLANK_CHARACTERS:
            raise StorageError(f"it has over {_MOST_BLANK_CHARACTERS:,} blank characters in a row")
        if not blanks:
            yield number, line
