"""The embedded Ray's private folder, which holds its token and its session: sockets, logs and spilled objects."""

import logging
import os
import secrets
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from headrace.core.errors import ResourceError

logger = logging.getLogger("headrace")

_PREFIX = "headrace-"
# The longest path of a Unix socket is 103 bytes on macOS, and 107 on Linux.
_LONGEST_ROOT = 103 - len("/session_2000-01-01_00-00-00_000000_1234567/sockets/plasma_store")
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


class SessionFolder:
    """Only this user can enter it. Ray makes its own root folder writable by all users, so that is a folder inside.

    Attributes:
        token_file: Holds a new random token.
        ray_root: The path by which Ray knows its root. It is short enough for Ray's sockets.
    """

    def __init__(self) -> None:
        parent = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute()
        parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:
            self._path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            undo.callback(_remove, self._path)
            self.token_file = self._path / "token"
            self.token_file.touch(0o600)
            self.token_file.write_text(secrets.token_hex(32))
            self._root = self._path / "ray"
            self._root.mkdir()
            fits = len(os.fsencode(self._root)) <= _LONGEST_ROOT
            self.ray_root = self._root if fits else _short_link(self._root)
            undo.pop_all()

    def close(self, keep_logs: bool) -> None:
        if self.ray_root != self._root:
            _remove(self.ray_root.parent)
        # A session's folder is named by its date. The pattern leaves out the link `session_latest`.
        logs = next(self._root.glob("session_2*/logs"), None) if keep_logs else None
        if logs is None:
            _remove(self._path)
            return
        self.token_file.unlink(missing_ok=True)
        kept = logs.rename(self._path / "logs")
        _remove(self._root)
        logger.warning("The embedded Ray failed, so its logs are kept in %s.", kept)


def _short_link(target: Path) -> Path:
    """A link to `target`, in a private folder of its own."""
    for parent in _SHORT_FOLDERS:
        if os.access(parent, os.W_OK | os.X_OK):
            link = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent), "ray")
            link.symlink_to(target)
            return link
    raise ResourceError(
        f"{target} is too long a path for Ray's sockets, and none of {', '.join(_SHORT_FOLDERS)} is writable. "
        "Set RAY_TMPDIR to a folder with a short path."
    )


def _remove(folder: Path) -> None:
    """Warns instead of raising, since it runs in the middle of Ray's shutdown."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        logger.warning("The embedded Ray's folder %s could not be removed.", folder)
