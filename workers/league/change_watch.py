"""Notices changes to policy objects that the user has in hand. Any code may change them, and none reports it."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.core.interfaces import Policy
from headrace.policies.cloning import reference
from headrace.policies.state import fingerprint

_BYTES_PER_ROUND = 1 << 18
_LEAST_BYTES_PER_POLICY = 1 << 13


@dataclass(order=True)
class _Watched:
    due: int
    """The round in which it is compared next."""
    policy_id: str = field(compare=False)
    find: Callable[[], Policy | None] = field(compare=False)
    may_return: bool = field(compare=False)
    """Whether `find` may give a policy again after it has given None."""
    checksum: int = field(compare=False)
    interval: int = field(default=1, compare=False)


class ChangeWatch:
    """Compares checksums of states, for one object per policy id.

    A round reads a few hundred kilobytes on average, so large or many policies take turns. The number of rounds between
    two comparisons of an object doubles each time, up to `longest_interval`.
    """

    def __init__(self, longest_interval: int) -> None:
        self._longest_interval = longest_interval
        self._watched: dict[str, _Watched] = {}
        self._schedule: list[_Watched] = []
        """A heap. Entries that have left `_watched` are skipped when they come due."""
        self._round = 0
        self._bytes_left = 0

    def __contains__(self, policy_id: str) -> bool:
        return policy_id in self._watched

    def add(self, policy_id: str, policy: Policy, find: Callable[[], Policy | None] | None = None) -> None:
        """Watches the object while it lives, or else whichever object `find` gives."""
        checksum = fingerprint(policy).checksum
        # The next round is left out, since the caller has only just seen the object.
        entry = _Watched(self._round + 2, policy_id, find or reference(policy), find is not None, checksum)
        self._watched[policy_id] = entry
        heapq.heappush(self._schedule, entry)

    def forget(self, policy_id: str) -> None:
        self._watched.pop(policy_id, None)

    def has_changed(self, policy_id: str) -> bool:
        """Compares one object now, outside its turn. False for an id that is not watched."""
        entry = self._watched.get(policy_id)
        policy = entry.find() if entry else None
        if entry is None or policy is None:
            return False
        before = entry.checksum
        self.add(policy_id, policy, entry.find if entry.may_return else None)
        return self._watched[policy_id].checksum != before

    def next_round(self) -> list[tuple[str, Policy]]:
        """Compares the objects that are due, and returns those that have changed."""
        self._round += 1
        self._bytes_left = min(self._bytes_left + _BYTES_PER_ROUND, _BYTES_PER_ROUND)
        changed = []
        while self._bytes_left > 0 and self._schedule and self._schedule[0].due <= self._round:
            entry = self._schedule[0]
            policy = entry.find()
            is_watched = self._watched.get(entry.policy_id) is entry
            if not is_watched or (policy is None and not entry.may_return):
                heapq.heappop(self._schedule)
                if is_watched:
                    self.forget(entry.policy_id)
                continue
            checksum, nbytes = (entry.checksum, 0) if policy is None else fingerprint(policy)
            self._bytes_left -= max(nbytes, _LEAST_BYTES_PER_POLICY)
            if policy is not None and checksum != entry.checksum:
                changed.append((entry.policy_id, policy))
            entry.checksum = checksum
            entry.due = self._round + entry.interval
            entry.interval = min(2 * entry.interval, self._longest_interval)
            heapq.heapreplace(self._schedule, entry)
        return changed
