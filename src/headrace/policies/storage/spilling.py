"""The folder that a PolicyMap's states go to when their policies leave memory."""

import os
import shutil
import tempfile
import weakref
from itertools import count
from pathlib import Path

from headrace.core.errors import OptionTypeError, StorageError
from headrace.core.interfaces import Policy
from headrace.policies.state import live_state
from headrace.policies.storage.state_file import write_state


def _remove(folder: Path, owner_pid: int) -> None:
    """A forked child leaves it to its parent."""
    if os.getpid() == owner_pid:
        shutil.rmtree(folder, ignore_errors=True)


class SpillFolder:
    """A private folder. It is removed by `close()`, or else when it is collected or the process exits."""

    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        if not isinstance(parent, str | os.PathLike | None):
            raise OptionTypeError(f"path must be the path of a folder, not {parent!r}.")
        try:
            if parent is not None:
                Path(parent).mkdir(parents=True, exist_ok=True)
            self._path = Path(tempfile.mkdtemp(prefix="headrace-policies-", dir=parent)).absolute()
        except OSError as error:
            raise StorageError(f"The PolicyMap cannot make its folder under path={parent!r}: {error}") from error
        self._numbers = count()
        self.close = weakref.finalize(self, _remove, self._path, os.getpid())

    @property
    def closed(self) -> bool:
        return not self.close.alive

    def write(self, policy_id: str, policy: Policy) -> Path:
        """No fsync: the file is of no use after a crash."""
        file = self._path / f"{next(self._numbers)}.state"
        try:
            write_state(file, live_state(policy), f"The state of policy {policy_id!r}", summed=True)
        except BaseException:
            file.unlink(missing_ok=True)
            raise
        return file
