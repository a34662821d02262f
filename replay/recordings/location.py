"""A path on a disk or in a bucket."""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias
from urllib.parse import urlsplit

from headrace.core.checks import one_of
from headrace.core.errors import HeadraceError, OptionError, OptionTypeError
from headrace.core.files import is_collapsed_url, replacing
from headrace.core.redaction import note_secrets, redacted
from headrace.replay.recordings.extras import fsspec, pa, pafs

Location: TypeAlias = str | os.PathLike[str]
Filesystem: TypeAlias = "str | pafs.FileSystem | fsspec.AbstractFileSystem"

_BACKENDS = {"s3": "S3FileSystem", "gcs": "GcsFileSystem", "abs": "AzureFileSystem"}
_SCHEMES = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "abs": "abs", "az": "abs", "abfs": "abs", "abfss": "abs"}
_OBJECT_STORES = ("s3", "gcs", "abfs")


class StoragePath(NamedTuple):
    filesystem: "pafs.FileSystem"
    path: str

    def __repr__(self) -> str:
        return f"StoragePath({self.filesystem.type_name}, {redacted(self.path)!r})"

    def child(self, name: str) -> "StoragePath":
        return StoragePath(self.filesystem, f"{self.path.rstrip('/')}/{name}")

    def files(self) -> "list[pafs.FileInfo]":
        """The files below this folder, which need not exist."""
        found = self.filesystem.get_file_info(pafs.FileSelector(self.path, recursive=True, allow_not_found=True))
        return [info for info in found if info.is_file]

    def put(self, *parts: bytes | memoryview) -> None:
        """Makes this a file that holds the parts, end to end. Until that is whole, it has a hidden name."""
        if self.filesystem.type_name == "local":
            with replacing(Path(self.path)) as partial, partial.open("wb") as file:
                file.writelines(parts)
            return
        folder = self.path.rpartition("/")[0]
        hidden = f"{folder}/.{uuid.uuid4().hex}.partial"
        if self.filesystem.type_name not in _OBJECT_STORES:
            self.filesystem.create_dir(folder, recursive=True)
        try:
            with self.filesystem.open_output_stream(hidden, compression=None) as stream:
                for part in parts:
                    stream.write(part)
            self._rename(hidden)
        except Exception:
            # The first error is the one to report, and readers pass over what this leaves.
            with suppress(Exception):
                self.filesystem.delete_file(hidden)
            raise

    def _rename(self, source: str) -> None:
        try:
            self.filesystem.move(source, self.path)
        except pa.ArrowNotImplementedError:  # Azure, without a hierarchical namespace.
            self.filesystem.copy_file(source, self.path)
            self.filesystem.delete_file(source)

    def check_writable(self) -> None:
        probe = self.child(f".{uuid.uuid4().hex}.probe")
        probe.put(b"probe")
        self.filesystem.delete_file(probe.path)


def locate(name: str, location: object, filesystem: object, kwargs: object) -> StoragePath:
    """Resolves the argument called `name` and the options `filesystem` and `filesystem_kwargs`."""
    if not isinstance(location, str | os.PathLike):
        raise OptionTypeError(f"{name} must be a path or a URI, not {location!r}.")
    if not isinstance(kwargs, Mapping | None):
        raise OptionTypeError(f"filesystem_kwargs must be a mapping, not a {type(kwargs).__name__}.")
    text = os.fspath(location)
    if not text:
        raise OptionError(f"{name} is empty. It must be a path or a URI.")
    note_secrets(text, kwargs)
    if is_collapsed_url(text):
        raise OptionError(f"{name} is {text}, a URI that has lost a slash. Pass it as a string, not as a Path.")
    try:
        return _locate(text, filesystem, dict(kwargs or {}))
    except HeadraceError:
        raise
    except Exception as error:  # Each of fsspec's filesystems has errors of its own.
        raise OptionError(f"{name}, filesystem and filesystem_kwargs name no usable filesystem: {error}") from error


def _locate(text: str, filesystem: object, kwargs: dict[str, object]) -> StoragePath:
    scheme, _, path = text.partition("://") if "://" in text else ("", "", text)
    scheme = scheme.lower()
    if filesystem is not None and not isinstance(filesystem, str):
        if kwargs:
            raise OptionError("filesystem_kwargs has no effect on a filesystem object. Pass one or the other.")
        wrapped = _as_arrow(filesystem)
        if isinstance(wrapped, pafs.SubTreeFileSystem) and wrapped.base_fs.type_name == "local":
            return StoragePath(wrapped.base_fs, os.path.abspath(f"{wrapped.base_path}/{path}"))
        return StoragePath(wrapped, os.path.abspath(path) if wrapped.type_name == "local" else path.rstrip("/"))
    backend = _SCHEMES.get(scheme) if filesystem is None else one_of("filesystem", filesystem, _BACKENDS)
    if backend and scheme and _SCHEMES.get(scheme) != backend:
        raise OptionError(f"filesystem={filesystem!r} disagrees with the scheme {scheme}://.")
    if backend:
        return _in_the_cloud(backend, scheme, path, kwargs)
    if scheme in ("", "file", "local"):
        if kwargs:
            raise OptionError("filesystem_kwargs needs a URI or a filesystem, but the path is a local one.")
        path = pafs.FileSystem.from_uri(text)[1] if scheme == "file" and path.startswith("/") else path
        return StoragePath(pafs.LocalFileSystem(), os.path.abspath(os.path.expanduser(path)))
    if scheme not in {*fsspec.available_protocols(), *fsspec.registry}:
        raise OptionError(f"The scheme {scheme}:// is unknown. Use s3://, gs://, abfs://, file:// or one of fsspec's.")
    found, path = fsspec.core.url_to_fs(text, **kwargs)
    return StoragePath(_as_arrow(found), path)


def _in_the_cloud(backend: str, scheme: str, path: str, kwargs: dict[str, object]) -> StoragePath:
    if scheme and not kwargs:
        scheme = {"abs": "abfs", "az": "abfs"}.get(scheme, scheme)
        return StoragePath(*pafs.FileSystem.from_uri(f"{scheme}://{path}"))
    parts = urlsplit(f"//{path}")
    if backend == "abs" and parts.username:  # container@account.dfs.core.windows.net/folder
        kwargs.setdefault("account_name", (parts.hostname or "").partition(".")[0])
        path = parts.username + parts.path
    elif scheme and (parts.query or parts.username):
        raise OptionError("Give the settings either in the URI or in filesystem_kwargs, not in both.")
    return StoragePath(getattr(pafs, _BACKENDS[backend])(**kwargs), path.strip("/"))


def _as_arrow(filesystem: object) -> "pafs.FileSystem":
    if isinstance(filesystem, pafs.FileSystem):
        return filesystem
    if type(filesystem) is fsspec.get_filesystem_class("file"):
        return pafs.LocalFileSystem()  # Links and permissions are looked after only there.
    if isinstance(filesystem, fsspec.AbstractFileSystem):
        return pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
    raise OptionTypeError(f"filesystem must be 's3', 'gcs', 'abs' or a pyarrow or fsspec one, not {filesystem!r}.")
