"""Notices changes to the objects behind frozen policies, at a bounded cost."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from headrace.core.interfaces import Policy
from headrace.policies.cloning import reference
from headrace.policies.state import fingerprint

_BYTES_A_LOOK = 1 << 18
_LEAST_BYTES = 1 << 13


class _Watched(NamedTuple):
    policy_id: str
    find: Callable[[], Policy | None]
    checksum: int
    comes_back: bool
    """Whether `find` may give a policy again after it has given None."""


class ChangeWatch:
    """Each look reads a few hundred kilobytes of state on average, so large or many policies take their turns."""

    def __init__(self) -> None:
        self._watched: deque[_Watched] = deque()
        self._allowance = 0

    def add(self, policy_id: str, policy: Policy, find: Callable[[], Policy | None] | None = None) -> None:
        """Watches that object while it lives, or else whichever one `find` gives."""
        entry = _Watched(policy_id, find or reference(policy), fingerprint(policy).checksum, find is not None)
        self._watched.append(entry)

    def pop(self, policy_id: str, policy: Policy) -> int | None:
        """Stops watching that object, and returns the checksum that it had."""
        for entry in self._watched:
            if entry.policy_id == policy_id and entry.find() is policy:
                self._watched = deque(other for other in self._watched if other is not entry)
                return entry.checksum
        return None

    def forget(self, policy_id: str) -> None:
        self._watched = deque(entry for entry in self._watched if entry.policy_id != policy_id)

    def look(self) -> list[tuple[str, Policy]]:
        """Those that were found to have changed since they were last looked at."""
        changed = []
        self._allowance = min(self._allowance + _BYTES_A_LOOK, _BYTES_A_LOOK)
        for _ in range(len(self._watched)):
            if self._allowance <= 0:
                break
            entry = self._watched.popleft()
            if (policy := entry.find()) is not None:
                checksum, nbytes = fingerprint(policy)
                self._allowance -= max(nbytes, _LEAST_BYTES)
                if checksum != entry.checksum:
                    changed.append((entry.policy_id, policy))
                self._watched.append(entry._replace(checksum=checksum))
            elif entry.comes_back:
                self._watched.append(entry)
        return changed
