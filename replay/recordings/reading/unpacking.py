"""Opens a stored file as the bytes that it had before it was zipped or compressed."""

import io
import lzma
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from headrace.core.errors import StorageError
from headrace.replay.recordings.extras import pa
from headrace.replay.recordings.parquet.seal import MAGIC
from headrace.replay.recordings.reading.files import StoredFile

_CODECS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"\xfd7zXZ": "xz",
}
_TAR_MAGIC = slice(257, 262), b"ustar"
_MOST_FETCHED_BYTES = 96 << 20
_ALWAYS_UNPACKED_BYTES, _MOST_GROWTH = 256 << 20, 100


class FileFormat(NamedTuple):
    is_parquet: bool
    is_packed: bool


def format_of(file: StoredFile) -> FileFormat:
    if file.member is None and file.name.lower().endswith((".parquet", ".pq")):
        return FileFormat(is_parquet=True, is_packed=False)
    with ExitStack() as stack:
        stream, packed = _open(file, stack)
        start = stream.read(_TAR_MAGIC[0].stop)
    if not start.startswith((MAGIC, b"{")) and (start[_TAR_MAGIC[0]] == _TAR_MAGIC[1] or start.startswith(b"PK")):
        raise StorageError("it is a tar archive, or a zip archive that was packed again or renamed. Untar or unzip it")
    return FileFormat(start.startswith(MAGIC), packed)


def _open(file: StoredFile, stack: ExitStack) -> tuple[BinaryIO, bool]:
    """The bytes, and whether they were packed."""
    filesystem, path = file.place
    source: Any
    if file.member is None:
        source = stack.enter_context(filesystem.open_input_stream(path, compression=None))
    else:
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(filesystem.open_input_file(path))))
        source = stack.enter_context(archive.open(file.member))
    buffered = io.BufferedReader(source)
    codec = next((name for magic, name in _CODECS.items() if buffered.peek(len(magic)).startswith(magic)), None)
    if codec is None:
        return buffered, file.member is not None
    unpack: Any = lzma.open if codec == "xz" else partial(pa.input_stream, compression=codec)
    return stack.enter_context(unpack(buffered)), True


@contextmanager
def as_stream(file: StoredFile) -> Iterator[BinaryIO]:
    with ExitStack() as stack:
        yield _open(file, stack)[0]


@contextmanager
def as_seekable(file: StoredFile, packed: bool, may_hold: bool) -> Iterator["pa.NativeFile"]:
    """Parquet is read out of order, and twice, first to check it. From a bucket that should not cost two downloads.

    So it may be copied: into memory if `may_hold`, and otherwise, or if it is packed, into a temporary file.
    """
    filesystem, path = file.place
    fetch = filesystem.type_name != "local" and file.size <= _MOST_FETCHED_BYTES
    if not packed and (may_hold or not fetch):
        with filesystem.open_input_file(path) as source:
            yield pa.BufferReader(source.read_buffer()) if fetch else source
        return
    limit = max(_ALWAYS_UNPACKED_BYTES, _MOST_GROWTH * file.size)
    with tempfile.TemporaryFile() as copy:
        with as_stream(file) as stream:
            while piece := stream.read(1 << 20):
                if copy.tell() + len(piece) > limit:
                    raise StorageError(f"its {file.size:,} bytes unpack to over {limit:,}. Unzip it yourself first")
                copy.write(piece)
        copy.flush()
        with pa.PythonFile(copy, "r") as source:
            yield source
