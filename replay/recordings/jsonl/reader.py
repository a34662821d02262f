"""Reads JSON Lines: ours, and RLlib's with a batch or a step on each line."""

import base64
import json
from collections.abc import Generator, Iterator
from functools import partial

import numpy as np

from headrace.core.errors import StorageError
from headrace.replay.recordings.choice import STAMP, Choice, is_stamped
from headrace.replay.recordings.episodes.cells import unpack_episode
from headrace.replay.recordings.header import REQUIRED, Header, restore
from headrace.replay.recordings.jsonl.builder import HEADER_KEY
from headrace.replay.recordings.jsonl.lines import FIRST_HAND, FORMATS, Opener, checked_lines
from headrace.replay.recordings.rllib.json_records import AS_LINES, Record, RecordReader
from headrace.replay.recordings.rows import RUN_ID, Rows

_BATCH_CHARACTERS = 1 << 20
_MOST_BATCH_LINES = 256


class JsonReader:
    """`open_file` gives the file's bytes from the start, each time that it is called."""

    num_groups = 1

    def __init__(self, open_file: Opener, choice: Choice, packed: bool) -> None:
        records = partial(_records, open_file, packed)
        self._records, self._choice = records, choice
        self._undescribed = RecordReader(choice, lambda: (record for record, _ in records()))
        self.header: Header | None = None
        """That of the rows that came last."""

    def read_group(self, index: int) -> Generator[Rows, None, None]:
        """All the steps: a text file can only be read from its start."""
        first_hand, lines = False, 0
        for records, spelled_by_us in self._groups():
            if (found := records[0].pop(HEADER_KEY, None)) is not None:
                _check_whole(self.header if first_hand else None, lines)
                self.header, first_hand, lines = Header.checked(found), spelled_by_us, 0
            elif not self.header and any(isinstance(x, dict) and x.keys() >= {*REQUIRED} for x in records[0].values()):
                raise StorageError(f"it is damaged: its header is not under the key {HEADER_KEY!r}")
            lines += len(records)
            header = self.header
            if header.layout == "episodes" if header else "item" in records[0] and "obs" not in records[0]:
                cells = (base64.b64decode(record["item"], validate=True) for record in records)
                yield from (unpack_episode(cell, header.columns if header else None) for cell in cells)
            elif header:
                yield self._our_steps(records, header, first_hand)
            else:
                yield from self._undescribed.rows(records)
        _check_whole(self.header if first_hand else None, lines)
        if not lines:
            raise StorageError("it is empty")

    def _our_steps(self, records: list[Record], header: Header, first_hand: bool) -> Rows:
        # Other programs keep the header when they drop or add columns.
        available = [name for name in header.columns if first_hand or name in records[0]]
        stamped = is_stamped(available, header)
        added = [name for name in records[0] if name not in header.columns and not (stamped and name == RUN_ID)]
        names = self._choice.among([*available, *added], header)
        rows = {
            name: restore(name, header.columns[name], [record[name] for record in records], may_widen=not first_hand)
            for name in names
            if name in header.columns
        }
        rows |= self._undescribed.columns(records, [name for name in names if name in added])
        if self._choice.needs_run and stamped:
            rows[STAMP] = np.array([str(record.get(RUN_ID, header.origin[RUN_ID]) or "") for record in records])
        return rows

    def _groups(self) -> Iterator[tuple[list[Record], bool]]:
        """Successive lines with the same keys, and whether the first has a header that no other program rewrote."""
        group: list[Record] = []
        size, first_hand = 0, False
        for number, (record, line) in enumerate(self._records()):
            if record.get(HEADER_KEY, True) is None:  # To a table, the header is a column, null in the other rows.
                del record[HEADER_KEY]
                if not number and (moved := self._moved_header()) is not None:
                    record[HEADER_KEY] = moved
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

    def _moved_header(self) -> object:
        """Sorting a table moves the header along with its row."""
        return next(filter(None, (record.get(HEADER_KEY) for record, _ in self._records())), None)


def _records(open_file: Opener, packed: bool) -> Iterator[tuple[Record, str]]:
    for number, line in checked_lines(open_file, packed):
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            advice = f". {FORMATS}" if number == 1 else ""
            raise StorageError(
                f"line {number} is cut short, or is not one JSON object ({error.msg}){advice}"
            ) from error
        if not isinstance(record, dict):
            raise StorageError(f"line {number} holds a {type(record).__name__}, not one JSON object. {AS_LINES}")
        yield record, line


def _check_whole(header: Header | None, lines: int) -> None:
    if header and lines < header.rows:
        raise StorageError(f"it is cut short, with {lines} of its {header.rows} rows")
