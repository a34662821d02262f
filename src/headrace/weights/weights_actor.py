"""The actor from which workers on other nodes read the weights, and a worker's reader of it."""

import asyncio
import time
import uuid
from concurrent.futures import Future, wait
from contextlib import suppress

import ray

from headrace.cluster.actors import helper_launcher
from headrace.cluster.health import in_background
from headrace.cluster.waiting import call_result
from headrace.core.interfaces import Actor, Snapshot
from headrace.weights.relay import ActorName, Health, Recipient
from headrace.weights.remote import by_value
from headrace.weights.snapshot import MemoryChannel

_MOST_READERS = 1 << 16
_LONG_POLL_S = 60.0
_ANSWER_S = 30.0
_DOWNLOAD_S = 3600.0
_RETRY_S = 0.2
_PATIENCE_S = 0.5
"""How long a worker waits for new weights before it samples on those that it has."""


class RelayedWeights:
    """The weights actor."""

    def __init__(self) -> None:
        self._weights = MemoryChannel()
        self._changed = asyncio.Condition()

    async def update(self, snapshot: Snapshot | None) -> Health:
        if snapshot:
            self._weights.publish(snapshot)
            async with self._changed:
                self._changed.notify_all()
        return Health()

    async def newer_than(self, version: int) -> Snapshot | None:
        return self._weights.newer_than(version)

    async def wait_for_newer(self, version: int) -> None:
        """A long poll. It also ends after a while, so that the calls of dead workers do not pile up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONG_POLL_S), self._changed:
                await self._changed.wait_for(lambda: self._weights.version > version)


def weights_actor() -> Recipient:
    """What a Relay needs to run a new one."""
    name = ActorName(f"headrace-{uuid.uuid4().hex}", "weights actor")
    return Recipient(
        name,
        lambda life: helper_launcher(RelayedWeights, max_concurrency=_MOST_READERS, **name.options(life))(),
        lambda actor, snapshot, _: actor.update.remote(snapshot),
    )


class ActorReader:
    """A WeightsReader for a worker on another node. It makes all its Ray calls on a thread, one at a time.

    While each look finds new weights, it asks at each look. Once it finds none, it leaves a long poll with the actor,
    and makes no call until that returns. It waits up to `longest_wait_s` for weights that the worker cannot do without.
    """

    def __init__(self, name: ActorName, longest_wait_s: float) -> None:
        self._name = name
        self._longest_wait_s = longest_wait_s
        self._actor: Actor | None = None
        self._long_poll: Future[None] | None = None
        self._download: Future[Snapshot | None] | None = None
        self._is_link_slow = False
        """Whether the last download took so long that waiting for the next would be in vain."""

    def newer_than(self, version: int, needed: int = 0) -> Snapshot | None:
        if version >= needed and self._long_poll and not self._long_poll.done():
            return None
        arrived = MemoryChannel()
        self._look(arrived, version, 0 if self._download or self._is_link_slow else _PATIENCE_S)
        # Without any weights a worker cannot sample at all, so it waits for the first as long as they take.
        deadline = time.monotonic() + (_DOWNLOAD_S if version < 0 else self._longest_wait_s)
        while max(version, arrived.version) < needed and time.monotonic() < deadline:
            self._look(arrived, max(version, arrived.version), _RETRY_S)
        if max(version, arrived.version) < 0:
            raise TimeoutError(f"No weights came from the learner in {_DOWNLOAD_S:g} s.")
        return arrived.newer_than(version)

    def _look(self, arrived: MemoryChannel, version: int, timeout_s: float) -> None:
        """Waits for the call that is under way, starts the next one, and adds any weights to `arrived`."""
        if self._long_poll:
            if not wait([self._long_poll], timeout_s).done:
                return
            long_poll = self._long_poll
            self._long_poll = None
            long_poll.result()
        download = self._download or in_background(lambda: self._fetch(version))
        self._download = download
        if not wait([download], timeout_s).done:
            return
        self._download = None
        if newer := download.result():
            arrived.publish(newer)
        else:
            self._long_poll = in_background(lambda: self._wait_for_newer(version))

    def _fetch(self, version: int) -> Snapshot | None:
        newer = self._call("newer_than", version, _ANSWER_S)
        if newer is None:
            return None
        began_at = time.monotonic()
        newer = by_value(newer, _DOWNLOAD_S)
        self._is_link_slow = time.monotonic() - began_at > _PATIENCE_S
        return newer

    def _wait_for_newer(self, version: int) -> None:
        self._call("wait_for_newer", version, _LONG_POLL_S + _ANSWER_S)
        if self._actor is None:
            time.sleep(_RETRY_S)

    def _call(self, method: str, version: int, timeout_s: float) -> Snapshot | None:
        """None if the actor is out of reach. The relay warns of that, and replaces the actor."""
        if self._actor is None:
            self._actor = self._name.find()
        if self._actor is None:
            return None
        try:
            answer: Snapshot | None = call_result(getattr(self._actor, method).remote(version), timeout_s)
        except (ray.exceptions.RayActorError, ray.exceptions.GetTimeoutError):
            self._actor = None
            return None
        return answer

    def close(self) -> None:
        """A call that is under way ends when the learner stops the actor."""
