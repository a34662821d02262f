"""Recorder: writes each step that it is given exactly once."""

import hashlib
import os
import re
import secrets
import warnings
from collections.abc import Collection, Hashable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np

from headrace.cluster.sigterm import FlushOnSigterm
from headrace.core.batch.columns import check_end_flag_names
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import checks_keywords, flag, one_of, real_number, require, whole_number
from headrace.core.closing import Closing
from headrace.core.conversion import ENV_OBS
from headrace.core.errors import BatchError, ClosedError, HeadraceError, OptionError, OptionTypeError, StorageError
from headrace.core.nest import Nest
from headrace.core.process.interrupts import deferred_signals
from headrace.core.process.lifetime import Lifetime
from headrace.replay.recordings.episodes.cells import check_packable
from headrace.replay.recordings.header import Provenance
from headrace.replay.recordings.jsonl.writer import JsonFile
from headrace.replay.recordings.location import Filesystem, Location, locate
from headrace.replay.recordings.parquet.writer import ParquetFile
from headrace.replay.recordings.rows import RUN_ID, RowMapping, Rows, count, nbytes, rows_of, signature, take
from headrace.replay.recordings.writing.background import BackgroundWriter
from headrace.replay.recordings.writing.file_splitter import BULK_BYTES, FileSettings, FileSplitter, WholeFile


def new_run_id() -> str:
    """A unique name that sorts by time."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-{secrets.token_hex(4)}"


def run_number(name: str) -> str:
    """The digits that stand for a run in its rows.

    RLlib makes a tensor of every column, and fails on text. With 48 bits the number stays exact as a float.
    """
    return str(int.from_bytes(hashlib.blake2b(os.fsencode(name), digest_size=6).digest()))


def run_folder(env_name: object, run_id: object) -> str:
    """Where a run's files lie below `output`."""
    return f"{_folder_name('env_name', env_name)}/{_folder_name('run_id', run_id)}"


def _folder_name(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise OptionTypeError(f"{option} must be a string, not {value!r}.")
    # Readers pass over names that start with a dot or an underscore.
    name = re.sub(r"[^\w.-]+", "-", value).strip("._-")
    if not name:
        raise OptionError(f"{option} needs a letter or a digit to name a folder, but it is {value!r}.")
    return name


def _column_names(value: object) -> frozenset[str] | None:
    if value is None:
        return None
    if isinstance(value, str) or not isinstance(value, Collection) or not all(isinstance(x, str) for x in value):
        raise OptionTypeError(f"compress_columns must be a list of column names, not {value!r}.")
    return frozenset(value)


class _Part(NamedTuple):
    """One policy's rows of a batch, as `FileSplitter.add` takes them."""

    module_id: str
    signature: Hashable
    provenance: Provenance
    rows: Rows


class Recorder(Closing):
    """Writes the steps of batches to files, on a thread of its own. `read_recording` reads them back.

    Use it from one thread at a time, and end with `close()` or a `with` block. A file holds one policy's rows, lies in
    `output/env_name/run_id/worker-00000/`, and has a hidden name until it is whole. It needs the extra `offline`.
    If the first `write()` is on the main thread, SIGTERM calls `flush()` before it has its usual effect.

    Args:
        output: A folder or a URI.
        env_name: Names the first folder below `output`.
        run_id: Names the second, and a number made from it stands in every row. By default it is new and unique.
        worker_index: Names the third.
        write_method: "parquet", or "json" for JSON Lines.
        write_method_kwargs: For pyarrow's `ParquetWriter`, with `row_group_size`, or for `json.JSONEncoder`.
        write_episodes: Whether a row is a whole episode in msgpack, instead of a step.
        write_tensors: Whether Parquet holds an array of 1,024 numbers or more as a tensor, which RLlib's reader
            needs, instead of a binary cell, which is many times faster.
        max_rows_per_file: By default a file ends at 100,000 steps. In any case it ends at about 64 MiB.
        max_seconds_per_file: A file also ends once its oldest row is this old. None sets no limit.
        compress_columns: The columns that get Parquet's codec; by default all. `obs` implies `new_obs`.
        write_remaining_data: If false, `close()` drops unfinished episodes and the rows that fill no file.
        filesystem: "s3", "gcs", "abs", or a pyarrow or fsspec filesystem. By default the URI's scheme decides.
        filesystem_kwargs: For the constructor of a filesystem that is given by a name or a scheme.
        to_rows: Is given one policy's columns, `new_obs` included, and returns those to record. It may drop rows.
        write_timeout_s: The longest that `write()`, `flush()` or `close()` waits for storage.

    Raises:
        OptionError: If an option cannot be used.
        StorageError: If `output` cannot be written to.
    """

    _patient = False
    _flushes_on_sigterm = True

    @checks_keywords
    def __init__(
        self,
        output: Location,
        *,
        env_name: str = "env",
        run_id: str | None = None,
        worker_index: int = 0,
        write_method: str = "parquet",
        write_method_kwargs: Mapping[str, object] | None = None,
        write_episodes: bool = False,
        write_tensors: bool = False,
        max_rows_per_file: int | None = None,
        max_seconds_per_file: float | None = 30.0,
        compress_columns: Collection[str] | None = None,
        write_remaining_data: bool = True,
        filesystem: "Filesystem | None" = None,
        filesystem_kwargs: Mapping[str, object] | None = None,
        to_rows: RowMapping | None = None,
        write_timeout_s: float = 120.0,
    ) -> None:
        if to_rows is not None and not callable(to_rows):
            raise OptionTypeError(f"to_rows must be a function, not {to_rows!r}.")
        if not isinstance(write_method_kwargs, Mapping | None):
            raise OptionTypeError(f"write_method_kwargs must be a mapping, not {write_method_kwargs!r}.")
        self._to_rows = to_rows
        self._write_remaining_data = flag("write_remaining_data", write_remaining_data)
        self._compress_columns = _column_names(compress_columns)
        compressed = self._compress_columns
        if flag("write_episodes", write_episodes):
            require("msgpack", "offline")
            compressed = compressed if compressed == frozenset() else None  # An episode is a single column.
        elif compressed and "obs" in compressed:
            compressed |= {"new_obs", *ENV_OBS}
        write_tensors = flag("write_tensors", write_tensors)
        kwargs = dict(write_method_kwargs or {})
        in_json = one_of("write_method", write_method, ("parquet", "json")) == "json"
        if max_seconds_per_file is not None:
            max_seconds_per_file = real_number("max_seconds_per_file", max_seconds_per_file)
        self._settings = FileSettings(
            partial(JsonFile, kwargs) if in_json else partial(ParquetFile, compressed, write_tensors, kwargs),
            write_episodes,
            None if max_rows_per_file is None else whole_number("max_rows_per_file", max_rows_per_file),
            null_ids=to_rows is None and not write_episodes,
            max_seconds_per_file=max_seconds_per_file,
        )
        self._suffix = ".jsonl" if in_json else ".parquet"
        run_id = new_run_id() if run_id is None else run_id
        run = run_folder(env_name, run_id)
        self._run_id = run_number(run_id)
        example = dict.fromkeys(["obs", "new_obs", "actions", "rewards", *(compressed or ())], np.zeros(1))
        self._try_encoding(example, OptionError, "write_method_kwargs cannot be used")
        worker = f"worker-{whole_number('worker_index', worker_index, 0):05d}"
        timeout_s = real_number("write_timeout_s", write_timeout_s)

        self._root = locate("output", output, filesystem, filesystem_kwargs)
        self._folder = self._root.child(f"{run}/{worker}")
        self._counter: int | None = None
        self._check_place()
        # Keeps two recorders apart even if they are given the same run and worker.
        self._token = secrets.token_hex(4)
        self._splitter = FileSplitter(self._settings)
        self._writer = BackgroundWriter(self._splitter, self._store, self._folder.path, timeout_s, self._patient)
        self._signatures: set[Hashable] = set()
        self._steps_taken = 0
        self._closing = False
        self._closed = False
        self._lifetime: Lifetime | None = None
        self._on_sigterm: FlushOnSigterm | None = None

    def _check_place(self) -> None:
        try:
            self._root.check_writable()
            self._counter = self._first_free_number()
        except Exception as error:
            raise StorageError(f"output cannot be written to {self._root.path}: {error}") from error

    def _first_free_number(self) -> int:
        numbers = [re.match(r"\d+", info.base_name) for info in self._folder.files()]
        return max((int(number[0]) + 1 for number in numbers if number), default=0)

    @property
    def buffer_size(self) -> int:
        """The steps that were taken and are not yet in a visible file."""
        return self._steps_taken - self._writer.steps_stored

    def stats(self) -> dict[str, int]:
        """A dict for a logger, with `buffer_size` under the key `recording_buffer_size`."""
        return {"recording_buffer_size": self.buffer_size}

    def write(self, batch: Mapping[str, Nest]) -> None:
        """Takes the batch's steps, without padding and replayed rows. The batch may be changed afterwards.

        It waits for storage only if its queue is full. While encoding is quick, it waits for that of a large
        `SampleBatch`, which spares a copy.

        Args:
            batch: A `SampleBatch`, a `MultiAgentBatch` or a mapping of columns. One with `obs` needs a `new_obs`
                column, or what `next_obs()` needs. Recurrent state is not recorded.

        Raises:
            StorageError: If an earlier file could not be written. This batch is kept, with all the others.
            BatchError: If a column cannot be stored. Nothing of this batch was taken.
            ResourceError: If the queue stayed full. Nothing of this batch was taken.
            ClosedError: After `close()`.
        """
        self._refuse_if_closing()
        if self._lifetime:
            self._lifetime.check_process()
        was_lent = self._is_worth_lending(batch) and self._lend(batch)
        if not was_lent:
            self._queue_copy(batch)
        self._writer.raise_failure()

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise ClosedError("This Recorder is closed.")

    def _is_worth_lending(self, batch: Mapping[str, Nest]) -> bool:
        """Copying a large batch of simple images costs a third as much as encoding it."""
        is_large = isinstance(batch, SampleBatch) and not batch.is_compressed and batch.nbytes >= BULK_BYTES
        return is_large and self._to_rows is None and self._writer.is_quick_and_idle()

    def _lend(self, batch: Mapping[str, Nest]) -> bool:
        """Waits while the thread encodes the batch's own arrays. False if nothing was taken."""
        parts = self._checked_parts(batch, copy=False)
        if not parts:
            return False
        (part,) = parts
        self._start()
        with deferred_signals:  # After Ctrl-C too, the caller may change the batch.
            if not self._writer.submit_if_idle(partial(self._splitter.add_borrowed, *part), nbytes(part.rows)):
                return False
            self._steps_taken += count(part.rows)
            self._writer.wait_until_encoded()
        return True

    def _queue_copy(self, batch: Mapping[str, Nest]) -> None:
        parts = self._checked_parts(batch, copy=True)
        self._writer.wait_for_room()
        for part in parts:
            self._start()
            self._steps_taken += count(part.rows)
            self._writer.submit(partial(self._splitter.add, *part), nbytes(part.rows))

    def _checked_parts(self, batch: Mapping[str, Nest], copy: bool) -> list[_Part]:
        parts = [
            _Part(module_id, signature(rows), self._provenance(module_id), rows)
            for module_id, rows in rows_of(batch, self._to_rows, copy)
        ]
        if any(part.signature not in self._signatures for part in parts):
            self._check_new_signature([part.rows for part in parts])
        return parts

    def _start(self) -> None:
        self._refuse_if_closing()  # A signal's handler may have closed it since `write` began.
        if self._lifetime is None:
            self._lifetime = Lifetime("Recorder", self._close)
            self._on_sigterm = FlushOnSigterm(self.flush) if self._flushes_on_sigterm else None

    def _provenance(self, module_id: str) -> Provenance:
        return {RUN_ID: self._run_id}

    def flush(self) -> None:
        """Returns once every step taken so far is in a finished file. The recorder goes on afterwards.

        With `write_episodes`, an unfinished episode is written as far as it has come, and its rest later.
        `read_recording(by_episode=True)` joins the pieces.

        Raises:
            StorageError: If a file cannot be written within `write_timeout_s`. The rows are kept.
        """
        if self._lifetime:
            self._lifetime.check_process()
        if self.buffer_size and not self._closing:
            self._writer.submit(self._splitter.flush)
        self._writer.drain()

    def close(self) -> None:
        """Writes what remains, as `write_remaining_data` says, and ends the thread.

        If that raises a `StorageError`, the rows are kept and it can be called again.
        """
        (self._lifetime.close if self._lifetime else self._close)()

    def _close(self) -> None:
        if self._closed:
            return
        if self._steps_taken and not self._closing:
            self._writer.submit(self._splitter.flush if self._write_remaining_data else self._splitter.drop_remainders)
        self._closing = True
        self._writer.drain()
        self._writer.stop()
        if self._on_sigterm:
            self._on_sigterm.close()
        self._steps_taken = self._writer.steps_stored
        self._closed = True

    def _check_new_signature(self, parts: list[Rows]) -> None:
        """Tries to encode rows with a new signature now. On the writer's thread, an error would lose other batches."""
        for rows in parts:
            check_end_flag_names(dict.fromkeys(rows))
            if self._settings.write_episodes:
                check_packable(rows)
            self._try_encoding(take(rows, slice(1)), BatchError, "The batch cannot be recorded")
        absent = set(self._compress_columns or ()).difference(*parts)
        if absent and not self._signatures:
            warnings.warn(f"compress_columns names {sorted(absent)}, which the first batch lacks.", stacklevel=5)
        self._signatures.update(map(signature, parts))

    def _try_encoding(self, rows: Rows, kind: type[HeadraceError], problem: str) -> None:
        splitter = FileSplitter(self._settings)
        try:
            splitter.add("", None, {RUN_ID: self._run_id}, rows)
            splitter.flush()
        except HeadraceError:
            raise
        except Exception as error:
            raise kind(f"{problem}: {error}") from error

    def _store(self, file: WholeFile) -> None:
        if self._counter is None:
            self._counter = self._first_free_number()
        # A retry uses the same name, so a write that only seemed to fail leaves no duplicate.
        self._folder.child(f"{self._counter:08d}-{self._token}{self._suffix}").put(*file.parts)
        self._counter += 1
