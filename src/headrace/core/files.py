"""Files that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.core.errors import OptionTypeError, StorageError


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """`Path` would take a URL for a folder named `s3:`."""
    if not isinstance(path, str | os.PathLike):
        raise OptionTypeError(f"path must be a string or a path, not {path!r}.")
    if "://" in os.fspath(path):
        raise StorageError(f"The path of {what} must be local, not a URL such as {path}.")
    return Path(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden name beside `path`. What the block writes there becomes `path` once it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
