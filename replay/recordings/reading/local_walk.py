"""Lists a local folder that may hold links. pyarrow would follow each one, and go round a loop until it fails."""

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path


def identity(path: str) -> Hashable:
    """The same for all the names of one file or folder, hard links included."""
    status = os.stat(path)
    # Some filesystems number no files.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def local_files(root: str, is_stray: Callable[[str], object]) -> Iterator[str]:
    """The paths below `root`, with those that lead through no symbolic link first. Each folder is entered once.

    `is_stray` is asked about each name. A link that leads nowhere is listed as a file.
    """
    # A link to a folder above would bring in all that lies beside the root.
    entered = {identity(str(parent)) for parent in Path(root).resolve().parents}
    waiting = deque([root])
    while waiting:
        path = waiting.popleft()
        if not os.path.isdir(path):
            yield path
        elif identity(path) not in entered:
            entered.add(identity(path))
            with os.scandir(path) as entries:
                kept = sorted((entry for entry in entries if not is_stray(entry.name)), key=lambda entry: entry.name)
            waiting.extendleft(reversed([entry.path for entry in kept if not entry.is_symlink()]))
            waiting.extend(entry.path for entry in kept if entry.is_symlink())
