"""Local paths, checksums of files, and writes that are atomic and keep the permissions of the file they replace."""

import errno
import os
import re
import stat
import sys
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.core.errors import OptionTypeError, StorageError
from headrace.core.redaction import note_secrets

_ACCESS_LIST = "system.posix_acl_access"
_BLOCK_BYTES = 1 << 20


def is_collapsed_url(path: str) -> bool:
    """`Path("s3://bucket")` keeps only one of the slashes, and so names a local folder `s3:`."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+]+:/(?!/)", path))


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """`Path` would take a URL for a folder named `s3:`."""
    if not isinstance(path, str | os.PathLike):
        raise OptionTypeError(f"path must be a string or a path, not {path!r}.")
    text = os.fspath(path)
    if "://" in text or is_collapsed_url(text):
        note_secrets(text)
        raise StorageError(f"The path of {what} must be local, not a URL such as {text}.")
    return Path(path)


def file_checksum(read: Callable[[int], bytes], size: int = sys.maxsize) -> int:
    """The CRC-32 of the next `size` bytes that a file's `read` gives, or of all that remain."""
    crc = 0
    while block := read(min(size, _BLOCK_BYTES)):
        crc = zlib.crc32(block, crc)
        size -= len(block)
    return crc


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden name beside `path`. What the block writes there becomes `path` once it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with as_private_as(partial, [path]):
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def as_private_as(new: Path, earlier: Iterable[Path]) -> Iterator[None]:
    """Around the writing of the file `new`, which takes the place of those among `earlier` that exist.

    Meanwhile only its owner can open it. Then it gets the permissions that they all give. The block must write into
    the file, and not put another there.
    """
    models: dict[Path, os.stat_result] = {}
    for path in earlier:
        with suppress(FileNotFoundError):
            models[path] = path.stat()
    if not models:
        yield
        return
    model, status = min(models.items(), key=lambda item: stat.S_IMODE(item[1].st_mode))
    access_list = _access_list(model)
    new.touch(0o600, exist_ok=False)
    yield
    mode = 0o777
    for other in models.values():
        mode &= other.st_mode
    if not _take_owners(new, status):
        mode &= ~stat.S_IRWXG  # Those rights were meant for another group.
    elif sys.platform == "linux" and access_list:
        os.setxattr(new, _ACCESS_LIST, access_list)
    elif sys.platform == "linux" and _access_list(new):  # It is the folder's default, which the earlier file lacked.
        os.removexattr(new, _ACCESS_LIST)
    if stat.S_IMODE(new.stat().st_mode) != mode:  # Some filesystems have one mode for all files, and refuse chmod.
        new.chmod(mode)


def _take_owners(path: Path, model: os.stat_result) -> bool:
    """Gives the file the model's user and group, as far as this process may. Returns whether it has the group."""
    status = path.stat()
    if status.st_gid != model.st_gid:
        with suppress(OSError):
            os.chown(path, -1, model.st_gid)
    if status.st_uid != model.st_uid and os.geteuid() == 0:
        with suppress(OSError):
            os.chown(path, model.st_uid, -1)
    return path.stat().st_gid == model.st_gid


def _access_list(path: Path) -> bytes | None:
    if sys.platform != "linux":
        return None
    try:
        return os.getxattr(path, _ACCESS_LIST)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP, errno.ENOENT):
            raise
        return None
