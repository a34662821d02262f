"""Sorts rows into files. It starts no thread, and touches no filesystem."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from headrace.replay.recordings.episodes.cells import EpisodePacker
from headrace.replay.recordings.episodes.joiner import EpisodeJoiner
from headrace.replay.recordings.header import SHAPES, Description, Header, Provenance, describe, shapes_text
from headrace.replay.recordings.jsonl.writer import JsonFile
from headrace.replay.recordings.parquet.writer import ParquetFile
from headrace.replay.recordings.rows import NULLABLE, RUN_ID, Constants, Rows, concatenate, count, nbytes, take
from headrace.replay.recordings.writing.lives import LifeCounter

# Rows are converted in bulk, since each conversion has a fixed cost.
BULK_BYTES = 4 << 20
_BULK_PARTS = 1024
_DEFAULT_STEPS_PER_FILE = 100_000
_MOST_FILE_BYTES = 64 << 20
_MOST_OPEN_FILES = 64


class WholeFile(NamedTuple):
    parts: Sequence[bytes | memoryview]
    steps: int


class FileSettings(NamedTuple):
    new_file: Callable[[], JsonFile | ParquetFile]
    write_episodes: bool
    max_rows_per_file: int | None
    null_ids: bool
    max_seconds_per_file: float | None = None


class _FileSeries:
    """Fills one file after another with one policy's rows, which all have the same signature and provenance."""

    def __init__(
        self,
        settings: FileSettings,
        signature: Hashable,
        provenance: Provenance,
        ready: deque[WholeFile],
        packer: EpisodePacker,
    ) -> None:
        self.signature = signature
        self.provenance = provenance
        self._settings = settings
        self._ready = ready
        self._packer = packer
        self._joiner = EpisodeJoiner()
        self._described: Description = {}
        self._waiting: list[Rows] = []
        self._waiting_steps = 0
        self._waiting_bytes = 0
        self._file: JsonFile | ParquetFile | None = None
        self._file_rows = 0
        self._file_steps = 0
        self._waiting_since = 0.0
        self._file_since = 0.0

    def oldest_row_time(self) -> float | None:
        """When the oldest row that the next file will hold was added, by `time.monotonic`. None if there is none."""
        if self._file:
            return self._file_since
        return self._waiting_since if self._waiting else None

    def _room(self, rows: int = 0, steps: int = 0) -> int:
        """What the open file could still take, after that many more rows and steps."""
        if self._settings.max_rows_per_file:
            return self._settings.max_rows_per_file - self._file_rows - rows
        return _DEFAULT_STEPS_PER_FILE - self._file_steps - steps

    def add(self, rows: Rows) -> None:
        if not self._waiting:
            self._waiting_since = time.monotonic()
        self._waiting.append(rows)
        self._waiting_steps += count(rows)
        self._waiting_bytes += nbytes(rows)
        bulk = self._waiting_bytes >= BULK_BYTES or len(self._waiting) >= _BULK_PARTS
        if bulk or self._waiting_steps >= self._room():
            self.convert()

    def convert(self) -> None:
        if not self._waiting:
            return
        rows = concatenate(self._waiting)
        self._waiting = []
        self._waiting_steps = 0
        self._waiting_bytes = 0
        self._described = describe(rows, self._described)
        if self._settings.write_episodes:
            self._add_episodes(self._joiner.add(rows))
            return
        start = 0
        total = count(rows)
        while start < total:
            size = min(total - start, self._room())
            self._add_to_file(rows if size == total else take(rows, slice(start, start + size)), size)
            start += size

    def _add_episodes(self, episodes: Iterable[Rows]) -> None:
        cells: list[bytes] = []
        steps = 0
        size = 0
        for episode in episodes:
            cells.append(self._packer.pack(episode, self.provenance[RUN_ID]))
            steps += len(episode["rewards"])
            size += len(cells[-1])
            if size >= BULK_BYTES or self._room(len(cells), steps) <= 0:
                self._add_to_file({"item": np.array(cells, object)}, steps)
                cells = []
                steps = 0
                size = 0
        if cells:
            self._add_to_file({"item": np.array(cells, object)}, steps)

    def _open_file(self) -> JsonFile | ParquetFile:
        if not self._file:
            self._file = self._settings.new_file()
            self._file_since = self._waiting_since
        return self._file

    def _add_to_file(self, rows: Rows, steps: int) -> None:
        self._open_file().add(rows, self._constants(rows))
        self._file_rows += count(rows)
        self._file_steps += steps
        if self._room() <= 0 or self._open_file().nbytes >= _MOST_FILE_BYTES:
            self._end_file()

    def _constants(self, rows: Rows) -> Constants:
        """The columns that the file adds. Rows from `to_rows` get them only with `eps_id`, which needs its run."""
        if self._settings.write_episodes or not (self._settings.null_ids or "eps_id" in rows):
            return {}
        added: dict[str, str | int | None] = dict.fromkeys(NULLABLE if self._settings.null_ids else ())
        added[RUN_ID] = int(self.provenance[RUN_ID])
        shapes = shapes_text(self._described)
        if shapes and isinstance(self._file, ParquetFile):  # JSON has the shapes in its nested lists.
            added[SHAPES] = shapes
        return {name: value for name, value in added.items() if name not in rows}

    def _end_file(self) -> None:
        if self._file:
            layout = "episodes" if self._settings.write_episodes else "steps"
            header = Header(layout, self._described, self._file_rows, self.provenance)
            self._ready.append(WholeFile(self._file.finish(header), self._file_steps))
            self._file = None
            self._file_rows = 0
            self._file_steps = 0

    def flush(self, unfinished_too: bool) -> None:
        self.convert()
        if unfinished_too:
            self._add_episodes(self._joiner.remaining())
        self._end_file()


class FileSplitter:
    """Takes rows, and puts each file into `ready` once it is full or old enough."""

    def __init__(self, settings: FileSettings) -> None:
        self.ready: deque[WholeFile] = deque()
        self._settings = settings
        self._series: dict[str, _FileSeries] = {}
        self._lives = LifeCounter()
        self._packer = EpisodePacker()

    def add(self, module_id: str, signature: Hashable, provenance: Provenance, rows: Rows) -> None:
        series = self._series.pop(module_id, None)
        if series and (series.signature, series.provenance) != (signature, provenance):
            series.flush(unfinished_too=True)
            series = None
        if len(self._series) >= _MOST_OPEN_FILES:
            self._series.pop(next(iter(self._series))).flush(unfinished_too=True)
        self._series[module_id] = series or _FileSeries(self._settings, signature, provenance, self.ready, self._packer)
        self._series[module_id].add(self._lives.numbered(rows))

    def add_borrowed(self, module_id: str, signature: Hashable, provenance: Provenance, rows: Rows) -> None:
        """As `add`, but it no longer needs the rows' memory once it returns."""
        self.add(module_id, signature, provenance, rows)
        self._series[module_id].convert()

    def flush(self) -> None:
        """Ends the open files, however few rows they have, with the steps of unfinished episodes in them."""
        for series in self._series.values():
            series.flush(unfinished_too=True)

    def seconds_until_due(self) -> float | None:
        """How long until a file is old enough to end. None if none will be."""
        return min((seconds for _, seconds in self._seconds_left()), default=None)

    def end_due_files(self) -> None:
        """Unfinished episodes stay behind, so that a row is still a whole episode."""
        for series, seconds in self._seconds_left():
            if seconds <= 0:
                series.flush(unfinished_too=False)

    def _seconds_left(self) -> Iterator[tuple[_FileSeries, float]]:
        limit = self._settings.max_seconds_per_file
        for series in self._series.values():
            since = series.oldest_row_time()
            if limit is not None and since is not None:
                yield series, since + limit - time.monotonic()

    def drop_remainders(self) -> None:
        """Keeps only what fills a file."""
        while self._series:
            self._series.popitem()[1].convert()
