"""The steps in stored files, whatever their format."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from typing import Protocol

import numpy as np

from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import MissingExtraError, StorageError
from headrace.core.nest import Nest
from headrace.replay.recordings.choice import STAMP, Choice
from headrace.replay.recordings.header import Header, restore
from headrace.replay.recordings.jsonl.reader import FORMATS, JsonReader
from headrace.replay.recordings.parquet.reader import ParquetReader
from headrace.replay.recordings.reading.files import StoredFile
from headrace.replay.recordings.reading.mixing import Mixing, RowStream, interleaved
from headrace.replay.recordings.reading.partitions import Partition
from headrace.replay.recordings.reading.unpacking import as_seekable, as_stream, is_parquet
from headrace.replay.recordings.rows import RUN_ID, Rows

_RUN_FOLDER = re.compile(r"([^/]+)/worker-\d+/[^/]+$")


class _FileReader(Protocol):
    header: Header | None
    num_groups: int

    def read_group(self, index: int) -> RowStream: ...


def read_files(files: Sequence[StoredFile], choice: Choice) -> RowStream:
    """File after file."""
    for file in files:
        yield from read_file(file, choice)


def read_files_mixed(files: Sequence[StoredFile], choice: Choice, mixing: Mixing, within_files: bool) -> RowStream:
    """The files in a random order, and several by turns. `within_files` does the same with each one's row groups."""
    # However many files there are, about as many row groups are being decoded.
    inner = mixing._replace(width=max(mixing.width // max(len(files), 1), 1)) if within_files else None
    order = mixing.random.permutation(len(files))
    return interleaved((read_file(files[index], choice, inner, may_hold=False) for index in order), mixing)


def read_file(
    file: StoredFile,
    choice: Choice,
    mixing: Mixing | None = None,
    may_hold: bool = True,
    note_header: Callable[[Header | None, Rows], None] | None = None,
) -> RowStream:
    """The chosen columns that it has, and perhaps others. Any failure is a StorageError that names the file."""
    choice = choice._replace(in_path=frozenset(file.partitions))
    try:
        with ExitStack() as stack:
            reader: _FileReader
            if is_parquet(file):
                reader = ParquetReader(stack.enter_context(as_seekable(file, may_hold)), choice)
            else:
                reader = JsonReader(partial(as_stream, file), choice)
            order = mixing.random.permutation(reader.num_groups).tolist() if mixing else range(reader.num_groups)
            groups = (stack.enter_context(closing(reader.read_group(index))) for index in order)
            from_path = _named_by_path(file, choice)
            for rows in interleaved(groups, mixing) if mixing else chain.from_iterable(groups):
                if choice.required:
                    _check_columns(file, choice, [*rows, *from_path])
                if size := (batch := SampleBatch(rows)).count:
                    rows = dict(batch)
                    rows |= {x: _column(x, from_path[x], reader.header, size) for x in from_path if x not in rows}
                    if note_header:
                        note_header(reader.header, rows)
                    yield rows
    except (MissingExtraError, Warning):
        raise
    except UnicodeDecodeError as error:
        raise StorageError(f"Cannot read {file.name}: {error}. {FORMATS}.") from error
    except KeyError as error:
        raise StorageError(f"Cannot read {file.name}: a record lacks {error}.") from error
    except Exception as error:  # Damaged bytes can make a decoder raise nearly anything.
        raise StorageError(f"Cannot read {file.name}: {str(error).rstrip('.') or type(error).__name__}.") from error


def _check_columns(file: StoredFile, choice: Choice, found: Collection[str]) -> None:
    if lacking := sorted((choice.names or set()) - {RUN_ID if name == STAMP else name for name in found}):
        with closing(read_file(file, Choice())) as steps:
            known = sorted(next(steps, {}))
        raise StorageError(f"columns names {lacking}, which it lacks or holds as null. It has {known}")


def _column(name: str, partition: Partition, header: Header | None, size: int) -> Nest:
    if name == STAMP:
        return np.broadcast_to(np.array(partition.text), size)
    if header and name in header.columns:  # It knows the type that the column had.
        described = header.columns[name]
        is_text = np.dtype(described["dtypes"][0]).kind in "SU"
        return restore(name, described, np.full(size, partition.text if is_text else partition.value))
    return np.full(size, partition.text if name == "module_id" else partition.value)


def _named_by_path(file: StoredFile, choice: Choice) -> dict[str, Partition]:
    """A file of the first release has its run only there. Tools that partition by a column move it there too."""
    found = {}
    if run := _RUN_FOLDER.search(file.name):
        found[STAMP] = Partition(run[1], run[1])
    found |= {STAMP if name == RUN_ID else name: partition for name, partition in file.partitions.items()}
    return {name: partition for name, partition in found.items() if name != STAMP or choice.needs_run}
