"""Finds out when no worker plays a removed policy any more, so that the inference servers can let go of it."""

from collections.abc import Collection, Sequence

import ray

from headrace.core.interfaces import Actor


class Departures:
    """It names a policy by the serial at which that was added. One question is out at a time, and it never waits."""

    def __init__(self) -> None:
        self.leaving: set[int] = set()
        self._asked_of: set[int] = set()
        self._answers: list[ray.ObjectRef[Collection[int]]] = []

    def pop_unused(self, workers: Sequence[Actor]) -> set[int]:
        """A worker that starts after a removal never has that policy, so those that were asked are all that count."""
        if not self._asked_of:
            self._asked_of, self._answers = set(self.leaving), [worker.policies_in_use.remote() for worker in workers]
        if self._answers and ray.wait(self._answers, num_returns=len(self._answers), timeout=0)[1]:
            return set()
        asked_of, self._asked_of = self._asked_of, set()
        try:
            unused = asked_of.difference(*ray.get(self._answers, timeout=0))
        except ray.exceptions.RayError:  # The aggregator reports that worker. Its replacement is asked next time.
            return set()
        self.leaving -= unused
        return unused
