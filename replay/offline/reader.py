"""Streams a recording back as batches."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

from headrace.core.batch import SampleBatch
from headrace.core.errors import MissingExtraError, StorageError
from headrace.replay.offline.extras import pa, pafs
from headrace.replay.offline.jsonl.reader import read_json
from headrace.replay.offline.location import Filesystem, Location, Place, locate
from headrace.replay.offline.parquet.reader import read_parquet
from headrace.replay.offline.rows import Rows

_MOST_FETCHED_BYTES = 96 << 20
_RECORDING = re.compile(r".*\.(parquet|pq|(json|jsonl|ndjson)(\.gz|\.bz2|\.zst)?)", re.IGNORECASE)
_PARQUET = (".parquet", ".pq")
_STRAY = re.compile(r"(^|/)([._]|thumbs\.db$|desktop\.ini$)", re.IGNORECASE)


def read_recording(
    path: Location, *, filesystem: "Filesystem | None" = None, filesystem_kwargs: Mapping[str, object] | None = None
) -> Iterator[SampleBatch]:
    """Yields the steps in a file, a folder or a URI as flat batches with a `new_obs` column.

    Files are read in the order of their paths, a few megabytes or one episode at a time. They may be RLlib's.
    """
    files = find_files(locate("path", path, filesystem, filesystem_kwargs))
    return (batch for place, _ in files for batch in read_file(place))


def find_files(root: Place) -> list[tuple[Place, int]]:
    """The recordings at or below `root` in the order to read them, each with its size in bytes."""
    try:
        info = root.filesystem.get_file_info(root.path)
        below = [] if info.is_file else root.files()
    except Exception as error:
        raise StorageError(f"Cannot list {root.path}: {error}") from error
    if info.is_file:
        return [(root, info.size)]
    if info.type == pafs.FileType.NotFound and not below:
        raise StorageError(f"There is no recording at {root.path}: it does not exist.")
    # Only what is below the folder can be stray: the folder itself may well be hidden.
    visible = [x for x in below if not _STRAY.search(x.path.lstrip("/").removeprefix(root.path.strip("/")))]
    found = sorted((x for x in visible if _RECORDING.fullmatch(x.base_name)), key=lambda x: _natural(x.path))
    if visible and not found:
        raise StorageError(f"{root.path} holds no .parquet, .jsonl or .json files, only such as {visible[0].path}.")
    return [(Place(root.filesystem, x.path), x.size) for x in found]


def _natural(path: str) -> list[int | str]:
    """Puts RLlib's `_2.json` before its `_10.json`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path))]


def read_file(place: Place) -> Iterator[SampleBatch]:
    filesystem, path = place
    try:
        parquet = path.lower().endswith(_PARQUET) or (not _RECORDING.fullmatch(path) and _starts_as_parquet(place))
        for rows in _parquet_rows(place) if parquet else read_json(partial(filesystem.open_input_stream, path)):
            if (batch := SampleBatch(rows)).count:
                yield batch
    except MissingExtraError:
        raise
    except KeyError as error:
        raise StorageError(f"Cannot read {path}: a record lacks {error}.") from error
    except Exception as error:  # Damaged bytes can make a decoder raise nearly anything.
        raise StorageError(f"Cannot read {path}: {str(error).rstrip('.') or type(error).__name__}.") from error


def _parquet_rows(place: Place) -> Iterator[Rows]:
    with place.filesystem.open_input_file(place.path) as source:
        # It is read twice, first to check it. From a bucket, that should not cost two downloads.
        fetch = place.filesystem.type_name != "local" and source.size() <= _MOST_FETCHED_BYTES
        yield from read_parquet(pa.BufferReader(source.read_buffer()) if fetch else source)


def _starts_as_parquet(place: Place) -> bool:
    with place.filesystem.open_input_stream(place.path) as source:
        return bool(source.read(4) == b"PAR1")
