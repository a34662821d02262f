"""Finds the files of a recording, in folders and in zip archives."""

import os
import re
import zipfile
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, TypeAlias, TypeGuard

from headrace.core.errors import OptionError, OptionTypeError, StorageError
from headrace.core.files import file_checksum
from headrace.core.manifest import MANIFEST
from headrace.replay.recordings.extras import pafs
from headrace.replay.recordings.location import Filesystem, Location, StoragePath, locate
from headrace.replay.recordings.reading.partitions import Partition, partition_texts, typed_partitions

Locations: TypeAlias = Location | Iterable[Location]

CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}
"""By the suffix of a compressed file."""
_PLAIN = r".*\.(parquet|pq|json|jsonl|ndjson)"
_RECORDING = re.compile(f"{_PLAIN}({'|'.join(map(re.escape, [*CODECS, '.zip']))})?", re.IGNORECASE)
_NAMED_PLAIN = re.compile(_PLAIN, re.IGNORECASE)
_STRAY = re.compile(r"(^|/)([._]|thumbs\.db$|desktop\.ini$)", re.IGNORECASE)
# With any other method, zipfile may decompress an unbounded amount in one call.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class StoredFile(NamedTuple):
    place: StoragePath
    size: int
    """In bytes, as it is stored."""
    below: str = ""
    """Its path from the folder or the archive that was named."""
    member: str | None = None
    """Its name in the zip archive at `place`."""
    partitions: Mapping[str, Partition] = MappingProxyType({})
    """The columns that its folders give."""

    @property
    def name(self) -> str:
        return self.place.path if self.member is None else f"{self.place.path}/{self.member}"


def is_location(value: object) -> TypeGuard[Location]:
    return isinstance(value, str | os.PathLike)


def find_files(
    path: Locations, filesystem: "Filesystem | None" = None, filesystem_kwargs: Mapping[str, object] | None = None
) -> list[StoredFile]:
    """The recordings at or below each path, in the order to read them. Each comes once, under whatever names."""
    paths = [path] if is_location(path) else path
    if isinstance(paths, bytes) or not isinstance(paths, Iterable):
        raise OptionTypeError(f"path must be a path, a URI or a list of them, not {path!r}.")
    roots = [locate("path", one, filesystem, filesystem_kwargs) for one in paths]
    if not roots:
        raise OptionError("path is an empty list. It needs at least one path or URI.")
    filesystems: list[pafs.FileSystem] = []
    found: dict[Hashable, StoredFile] = {}
    for root in roots:
        if root.filesystem not in filesystems:
            filesystems.append(root.filesystem)
        for file in _files_at(root):
            found.setdefault((filesystems.index(root.filesystem), _identity(file)), file)
    partitions = typed_partitions([partition_texts(file.name, file.below) for file in found.values()])
    return [file._replace(partitions=own) for file, own in zip(found.values(), partitions, strict=True)]


def _identity(file: StoredFile) -> Hashable:
    filesystem, path = file.place
    try:
        return _inode(path) if filesystem.type_name == "local" else path.strip("/"), file.member
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error}") from error


def _listed(root: StoragePath) -> list[StoredFile]:
    """The files below a folder. A local file with several names comes once, if possible not as a link."""
    if root.filesystem.type_name == "local":
        sizes = _local_sizes(root.path)
    else:
        sizes = {info.path: info.size for info in root.files()}
    # Only what is below the folder can be stray: the folder itself may well be hidden.
    prefix = root.path.strip("/")
    return [
        StoredFile(StoragePath(root.filesystem, x), size, x.lstrip("/").removeprefix(prefix))
        for x, size in sizes.items()
    ]


def _local_sizes(folder: str) -> dict[str, int]:
    sizes = {}
    recordings = set()
    for path in _local_files(folder) if os.path.isdir(folder) else ():
        if not _RECORDING.fullmatch(path):
            if os.path.isfile(path):
                sizes[path] = os.path.getsize(path)
        elif _inode(path) not in recordings:  # This raises for a broken link, which means that steps are missing.
            recordings.add(_inode(path))
            sizes[path] = os.path.getsize(path)
    return sizes


def _inode(path: str) -> Hashable:
    """The same for all the names of one file or folder, hard links included."""
    status = os.stat(path)
    # Some filesystems have no inode numbers.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def _local_files(root: str) -> Iterator[str]:
    """The paths below `root`, with those that lead through no symbolic link first. Each folder is entered once.

    A link that leads nowhere is listed as a file. pyarrow would follow each link, and go round a loop until it fails.
    """
    # A link to a folder above would bring in all that lies beside the root.
    entered = {_inode(str(parent)) for parent in Path(root).resolve().parents}
    waiting = deque([root])
    while waiting:
        path = waiting.popleft()
        if not os.path.isdir(path):
            yield path
        elif _inode(path) not in entered:
            entered.add(_inode(path))
            with os.scandir(path) as entries:
                kept = sorted(
                    (entry for entry in entries if not _STRAY.search(entry.name)), key=lambda entry: entry.name
                )
            waiting.extendleft(reversed([entry.path for entry in kept if not entry.is_symlink()]))
            waiting.extend(entry.path for entry in kept if entry.is_symlink())


def _files_at(root: StoragePath) -> list[StoredFile]:
    try:
        info = root.filesystem.get_file_info(root.path)
        below = [] if info.is_file else _listed(root)
    except Exception as error:
        raise StorageError(f"Cannot list {root.path}: {error}") from error
    if info.is_file:
        file = StoredFile(root, info.size)
        return _members(file) if _is_zip(file) else [file]
    if info.type == pafs.FileType.NotFound and not below:
        raise StorageError(f"There is no recording at {root.path}: it does not exist.")
    visible = _visible(below)
    found = _recordings(visible)
    archives = [x for x in visible if _is_zip(x) and not _RECORDING.fullmatch(x.name)]
    if visible and not found and not archives:
        raise StorageError(f"{root.path} holds no .parquet, .jsonl or .json files, only such as {visible[0].name}.")
    files = []
    for file in found:
        files += _members(file) if _is_zip(file) else [file]
    for archive in archives:
        files += _other_recordings(archive, found) if found else _members(archive)
    return files


def _other_recordings(archive: StoredFile, unpacked: list[StoredFile]) -> list[StoredFile]:
    """The recordings in an archive, less the copies of the `unpacked` files beside it. A saved stream has none."""
    entries = {entry.filename: entry for entry in _entries(archive)}
    if MANIFEST in entries or not any(_RECORDING.fullmatch(x) and not _STRAY.search(x) for x in entries):
        return []
    sizes = {entry.file_size for entry in entries.values()}
    copies = {(file.size, _crc32(file.place)) for file in unpacked if file.size in sizes}
    new_names = {name for name, entry in entries.items() if (entry.file_size, entry.CRC) not in copies}
    return [member for member in _members(archive) if member.member in new_names]


def _crc32(place: StoragePath) -> int:
    try:
        with place.filesystem.open_input_stream(place.path, compression=None) as source:
            return file_checksum(source.read)
    except Exception as error:
        raise StorageError(f"Cannot read {place.path}: {error}") from error


def _visible(files: Iterable[StoredFile]) -> list[StoredFile]:
    return sorted((file for file in files if not _STRAY.search(file.below)), key=lambda file: _natural(file.name))


def _natural(path: str) -> list[int | str]:
    """Puts RLlib's `_2.json` before its `_10.json`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path))]


def _recordings(files: list[StoredFile]) -> list[StoredFile]:
    """`a.parquet.gz` beside `a.parquet` is the same steps again."""
    plain = {file.name for file in files if _NAMED_PLAIN.fullmatch(file.name)}
    return [
        file
        for file in files
        if file.name in plain or (_RECORDING.fullmatch(file.name) and file.name.rpartition(".")[0] not in plain)
    ]


def _is_zip(file: StoredFile) -> bool:
    return file.name.lower().endswith(".zip")


def _entries(file: StoredFile) -> list[zipfile.ZipInfo]:
    try:
        with file.place.filesystem.open_input_file(file.place.path) as source, zipfile.ZipFile(source) as archive:
            return [entry for entry in archive.infolist() if not entry.is_dir()]
    except Exception as error:  # Damaged bytes can make zipfile raise nearly anything.
        raise StorageError(f"Cannot read {file.name}: it is no whole zip archive ({error}).") from error


def _members(file: StoredFile) -> list[StoredFile]:
    entries = _entries(file)
    if any(entry.filename == MANIFEST for entry in entries):
        raise StorageError(f"{file.name} is no recording, but a saved stream, ReplayBuffer or checkpoint.")
    if any(entry.compress_type not in _ZIP_METHODS or entry.flag_bits & 1 for entry in entries):
        raise StorageError(f"{file.name} is encrypted, or packed by another method than deflate. Unzip it first.")
    if len({entry.filename for entry in entries}) < len(entries):
        raise StorageError(f"{file.name} holds two files of one name. Unzip it first, and keep the right one.")
    members = [StoredFile(file.place, x.compress_size, x.filename.removeprefix("./"), x.filename) for x in entries]
    # A lone file may have any name.
    found = members if len(members) == 1 else _recordings(_visible(members))
    if not found:
        raise StorageError(f"{file.name} holds no .parquet, .jsonl or .json files.")
    return [member._replace(below=f"{file.below}/{member.below}") for member in found]
