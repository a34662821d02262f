"""Opens a stored file as the bytes that it had before it was zipped or compressed."""

import io
import lzma
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from typing import BinaryIO

from headrace.core.errors import StorageError
from headrace.replay.recordings.extras import pa
from headrace.replay.recordings.parquet.footer import MAGIC
from headrace.replay.recordings.reading.files import CODECS, StoredFile

_MOST_FETCHED_BYTES = 96 << 20
_ALWAYS_UNPACKED_BYTES = 256 << 20
_MOST_GROWTH = 100


def _suffixes(file: StoredFile) -> list[str]:
    return PurePosixPath(file.name.lower()).suffixes or [""]


def _codec(file: StoredFile) -> str | None:
    return CODECS.get(_suffixes(file)[-1])


def is_parquet(file: StoredFile) -> bool:
    """A file that was named directly may have any name, so its first bytes decide unless the name does."""
    if _suffixes(file)[-1] in (".parquet", ".pq"):
        return True
    if not {".tar", ".tgz", ".zip"}.isdisjoint(_suffixes(file)[-2:]):
        raise StorageError("it is a tar archive, or a zip archive that was packed again. Untar or unzip it")
    with as_stream(file) as stream:
        return stream.read(len(MAGIC)) == MAGIC


@contextmanager
def as_stream(file: StoredFile) -> Iterator[BinaryIO]:
    filesystem, path = file.place
    codec = _codec(file)
    with ExitStack() as stack:
        if file.member is None:
            source = stack.enter_context(filesystem.open_input_stream(path, compression=None))
        else:
            archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(filesystem.open_input_file(path))))
            source = stack.enter_context(archive.open(file.member))
        if codec == "xz":  # pyarrow lacks this one.
            source = stack.enter_context(lzma.open(source))
        elif codec:
            source = stack.enter_context(pa.input_stream(source, compression=codec))
        yield io.BufferedReader(source)


@contextmanager
def as_seekable(file: StoredFile, may_use_memory: bool) -> Iterator["pa.NativeFile"]:
    """Opens a Parquet file, which is read out of order, and twice: once for its checksum and once for its rows.

    A compressed or zipped file is unpacked into a temporary file. A small file in a bucket is downloaded once: into
    memory if `may_use_memory`, and otherwise into a temporary file.
    """
    filesystem, path = file.place
    is_packed = file.member is not None or _codec(file) is not None
    fetch = filesystem.type_name != "local" and file.size <= _MOST_FETCHED_BYTES
    if not is_packed and (may_use_memory or not fetch):
        with filesystem.open_input_file(path) as source:
            yield pa.BufferReader(source.read_buffer()) if fetch else source
        return
    limit = max(_ALWAYS_UNPACKED_BYTES, _MOST_GROWTH * file.size)
    with tempfile.TemporaryFile() as copy:
        with as_stream(file) as stream:
            while data := stream.read(1 << 20):
                if copy.tell() + len(data) > limit:
                    raise StorageError(f"its {file.size:,} bytes unpack to over {limit:,}. Unzip it yourself first")
                copy.write(data)
        copy.flush()
        with pa.PythonFile(copy, "r") as source:
            yield source
