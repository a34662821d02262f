"""What checkpoints, saved streams and saved replay buffers share: a JSON manifest that names a format and its version.

A checkpoint is a folder. The other two are zip files.
"""

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

from headrace.core.errors import StorageError
from headrace.core.files import local_path, replacing

MANIFEST = "manifest.json"
_LOCAL_CRC_OFFSET = 14
"""Where the CRC-32 stands in the header before a zip member's data."""
_CRC_FOLLOWS_DATA = 0x08
"""The flag of a zip member whose header has no CRC-32."""


class Format(NamedTuple):
    """A stored format, with the checks and the error messages that all formats have in common."""

    name: str
    version: int
    """The version that is written. Every version from 1 up to it is read."""
    description: str
    """For messages, such as "a replay buffer"."""

    def manifest(self, **members: object) -> dict[str, object]:
        return {"format": self.name, "format_version": self.version, **members}

    def check(self, manifest: Mapping[str, Any]) -> None:
        """Raises unless this release reads the manifest's format and version. Call it within `reading`."""
        if manifest["format"] != self.name:
            raise ValueError(f"its format is {manifest['format']!r}")
        version = manifest["format_version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its format_version is {version!r:.40}")
        if version > self.version:
            raise ValueError(
                f"it has format version {version}, which needs a newer Headrace: this one reads up to {self.version}. "
                "Upgrade Headrace"
            )

    @contextmanager
    def reading(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Turns an error in the block into a StorageError that names the path."""
        try:
            yield
        except MemoryError:  # The file may be intact, and a caller who took it for damaged might overwrite it.
            raise
        except Exception as error:  # Damaged bytes can make zipfile and NumPy raise nearly anything.
            reason = str(error).rstrip(".") or type(error).__name__
            if type(error) is KeyError:
                reason = f"a part is missing: {reason}"
            raise StorageError(f"{path} cannot be read as {self.description}: {reason}.") from error

    @contextmanager
    def reading_zip(self, path: str | os.PathLike[str]) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
        """Yields the archive and its checked manifest, within `reading`. zipfile checks each member's CRC-32."""
        source = local_path(path, self.description)
        with self.reading(path), source.open("rb") as file, zipfile.ZipFile(file) as archive:
            _check_directory(file, archive)
            manifest = json.loads(archive.read(MANIFEST))
            self.check(manifest)
            yield archive, manifest

    @contextmanager
    def writing_zip(self, path: str | os.PathLike[str]) -> Iterator[zipfile.ZipFile]:
        """Yields an archive that appears at the path whole or not at all. The block writes `MANIFEST` too."""
        target = local_path(path, self.description)
        try:
            with replacing(target) as partial, zipfile.ZipFile(partial, "w") as archive:
                yield archive
        except (OSError, TypeError, ValueError) as error:  # The last two are how json refuses a value.
            raise StorageError(f"{self.description.capitalize()} could not be written to {path}: {error}") from error


def _check_directory(file: BinaryIO, archive: zipfile.ZipFile) -> None:
    """zipfile trusts the directory, which has no checksum, so an entry of zeros would pass for an empty member."""
    for entry in archive.infolist():
        file.seek(entry.header_offset + _LOCAL_CRC_OFFSET)
        crc_agrees = file.read(4) == entry.CRC.to_bytes(4, "little") or bool(entry.flag_bits & _CRC_FOLLOWS_DATA)
        fits_in_file = entry.compress_size <= archive.start_dir
        # A zip program that packs the file again uses deflate. Other methods can expand without bound.
        method_is_safe = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not (crc_agrees and fits_in_file and method_is_safe):
            raise ValueError(f"its entry for {entry.filename} is damaged")
