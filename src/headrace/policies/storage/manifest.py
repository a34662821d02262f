"""The JSON file that makes a folder a checkpoint. docs/checkpoint-format.md describes it."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.core.errors import StorageError
from headrace.core.files import file_checksum, local_path, replacing
from headrace.core.manifest import MANIFEST, Format
from headrace.policies.storage.encoding import reading

FORMAT = Format("headrace-checkpoint", 1, "a checkpoint")
_CHECKSUM = "crc32"
_STATE_FILE = re.compile(r"policy-[0-9a-f]{32}\.safetensors")

_LARGEST = 32 << 20
_PICKLE_SIGNS = ("rllib_checkpoint.json", "*.pkl", "*.pickle", "*.tune_metadata", "policies/*/policy_state.pkl")


def as_folder(path: str | os.PathLike[str]) -> Path:
    return local_path(path, "a checkpoint's folder")


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether the folder claims to be a checkpoint, of any version. It may still be damaged."""
    folder = Path(path)
    if not (folder / MANIFEST).is_file():
        return False
    try:
        return bool(_parsed(folder / MANIFEST)["format"] == FORMAT.name)
    except StorageError:
        return bool(_state_files_in(folder))


def _parsed(file: Path) -> dict[str, Any]:
    size = file.stat().st_size
    if size > _LARGEST:
        raise StorageError(f"The manifest {file} is too large: {size} bytes, where the limit is {_LARGEST}.")
    with reading(f"The manifest {file}"):
        manifest: dict[str, Any] = json.loads(file.read_text("utf-8-sig"))
        if not manifest.keys() >= {"format", "format_version"}:
            raise ValueError("it names no format")
    return manifest


def _state_files_in(folder: Path) -> set[str]:
    return set(filter(_STATE_FILE.fullmatch, os.listdir(folder)))


def _checksum_text(manifest: Mapping[str, object]) -> str:
    """The CRC-32 of the manifest's values, which does not depend on how the file is laid out."""
    values = {key: value for key, value in manifest.items() if key != _CHECKSUM}
    return f"{zlib.crc32(json.dumps(values).encode()):08x}"


def write(folder: Path, config: object, policies: Mapping[str, object]) -> None:
    manifest = FORMAT.manifest(config=config, policies=policies)
    text = json.dumps(manifest | {_CHECKSUM: _checksum_text(manifest)}, allow_nan=False).encode() + b"\n"
    if len(text) > _LARGEST:
        raise StorageError(
            f"The specs take {len(text)} bytes, above the limit of {_LARGEST}. "
            "Keep large arrays in a policy's state, not in its config."
        )
    with replacing(folder / MANIFEST) as partial:
        partial.write_bytes(text)
    if os.name == "posix":  # The new manifest must outlast a power cut before the files of the old one go.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def files_named(folder: Path) -> set[str]:
    """The state files in use. If the manifest is damaged, any in the folder may be."""
    if not (folder / MANIFEST).is_file():
        return set()
    try:
        return {entry["file"] for entry in read(folder)["policies"].values()}
    except StorageError:
        return _state_files_in(folder)


def read(folder: Path) -> dict[str, Any]:
    """The manifest. The added key `verified` says whether it has a checksum, which has then passed."""
    file = folder / MANIFEST
    if not file.is_file():
        raise StorageError(_why_no_checkpoint(folder))
    manifest = _parsed(file)
    with FORMAT.reading(folder):
        FORMAT.check(manifest)
    with reading(f"The manifest {file}"):
        for entry in manifest["policies"].values():
            if not _STATE_FILE.fullmatch(entry["file"]):
                raise ValueError(f"{entry['file']!r} is not the name of a state file")
        # Any unknown key counts as a checksum. Otherwise damage to the key "crc32" would switch the check off.
        verified = not manifest.keys() <= {"format", "format_version", "config", "policies"}
        if verified and manifest.get(_CHECKSUM) != _checksum_text(manifest):
            raise StorageError(
                f'The manifest {file} is damaged: its checksum fails. If you edited it, take out its last "crc32".'
            )
    return manifest | {"verified": verified}


def _why_no_checkpoint(path: Path) -> str:
    if not path.exists():
        return f"There is no checkpoint at {path}: it does not exist."
    if path.is_file():
        with path.open("rb") as opened:
            pickled = opened.read(1) == b"\x80"
    else:
        pickled = any(next(path.glob(sign), None) for sign in _PICKLE_SIGNS)
    if pickled:
        return (
            f"{path} looks like a pickled checkpoint, such as RLlib's. Headrace loads no pickle, since one can run any "
            "code. Load it with what wrote it, copy the weights into a policy, and call save_policies()."
        )
    return f"{path} is not a checkpoint: that is a folder with a {MANIFEST}."


def checksum(file: Path) -> int:
    with file.open("rb") as opened:
        return file_checksum(opened.read)


def checked_file(folder: Path, entry: dict[str, Any], *, contents: bool = True) -> Path:
    """The state file of a manifest's entry, if it is as it was written."""
    file: Path = folder / entry["file"]
    if not file.is_file():
        raise StorageError(f"The checkpoint is incomplete: {file} is missing.")
    size = file.stat().st_size
    if size != entry["bytes"]:
        raise StorageError(f"{file} is truncated or damaged: it has {size} bytes, not {entry['bytes']}.")
    if contents and checksum(file) != entry["crc32"]:
        raise StorageError(f"{file} is damaged: its checksum fails.")
    return file
