"""Keeps the weights in an actor, through that actor's deaths and freezes, without holding up the learner."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import ray

from headrace.cluster.actors import helper_launcher, kill
from headrace.cluster.health import check_ray
from headrace.cluster.ray_session import current_session
from headrace.core.errors import HeadraceError, ResourceError
from headrace.core.interfaces import Snapshot
from headrace.core.redaction import redact_error
from headrace.weights.remote import for_ray
from headrace.weights.snapshot import MemoryChannel

logger = logging.getLogger("headrace")

T = TypeVar("T")

_PATIENCE_S = 2.0
"""After so long, whoever is waiting for the actor goes on without it."""
_CHECK_EVERY_S = 1.0
_TICK_S = 0.1


class RelayEnd(MemoryChannel):
    """The actor."""

    def update(self, base: int, snapshot: Snapshot | None, set_up: Callable[[Any], None] | None) -> list[str] | None:
        """Returns its warnings; or None if it lacks version `base`, as it does once Ray has restarted it."""
        if self.version < base:
            return None
        if snapshot:
            self.publish(snapshot)
        if set_up:
            set_up(self)
        return self.pop_warnings()

    def pop_warnings(self) -> list[str]:
        return []


class Relay:
    """The learner's end. Ray restarts the actor under the same handle, so its readers need no word of that.

    `set_up(life)` gives what each life of the actor runs once it has the weights.
    """

    def __init__(
        self,
        role: str,
        kind: type[RelayEnd],
        timeout_s: float,
        start_timeout_s: float,
        set_up: Callable[[int], Callable[[Any], None] | None] = lambda life: None,
        **options: object,
    ) -> None:
        self.session = current_session()
        with self.session:
            self.actor = helper_launcher(kind, max_restarts=-1, **options)()
        self._role, self._timeout_s, self._start_timeout_s, self._set_up = role, timeout_s, start_timeout_s, set_up
        self._changed = threading.Condition()
        self._unsent, self._sent = MemoryChannel(), MemoryChannel()
        self._published = self._confirmed = -1
        self._life = 0
        self._unanswered_since = math.inf
        self._error: Exception | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="headrace-relay", daemon=True)
        self._thread.start()

    def publish(self, snapshot: Snapshot) -> None:
        with self._changed:
            self._raise_error()
            if snapshot.version > self._published:
                self._unsent.publish(snapshot)
                self._published = snapshot.version
                self._changed.notify_all()

    def wait(self, timeout_s: float | None) -> None:
        """Until the actor has all that was published. With a timeout, it gives up early on an actor that is late."""
        deadline = time.monotonic() + (self._timeout_s + self._start_timeout_s if timeout_s is None else timeout_s)
        with self._changed:
            while self._confirmed < self._published:
                self._raise_error()
                check_ray()
                late_at = math.inf if timeout_s is None else self._unanswered_since + _PATIENCE_S
                if (left := min(deadline, late_at) - time.monotonic()) <= 0:
                    if timeout_s is None:
                        raise ResourceError(f"The {self._role} does not answer.")
                    return
                self._changed.wait(min(left, _TICK_S))

    def _raise_error(self) -> None:
        if self._error:
            redact_error(self._error)
            raise ResourceError(f"The {self._role} failed for good: {self._error}") from self._error

    def _run(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed or self._confirmed < self._published, _CHECK_EVERY_S)
                    if self._closed:
                        return
                    self._unanswered_since = min(self._unanswered_since, time.monotonic())
                    unsent, self._unsent = self._unsent.newer_than(-1), MemoryChannel()
                with self.session:
                    if unsent:
                        self._sent.publish(for_ray(unsent))
                        del unsent  # Its memory is the learner's to use again.
                    if self._sent.version >= 0:
                        self._update()
        except (HeadraceError, OSError, ray.exceptions.RayError) as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _update(self) -> None:
        check_ray()
        starting, began = self._confirmed < 0, time.monotonic()
        set_up = self._set_up(self._life) if starting else None
        lacking = self._sent.newer_than(self._confirmed)
        ref: ray.ObjectRef[list[str] | None] = self.actor.update.remote(self._confirmed, lacking, set_up)
        timeout_s = self._start_timeout_s if starting else self._timeout_s
        while not (self._closed or ray.wait([ref], timeout=_TICK_S)[0]):
            check_ray()
            if time.monotonic() - began > timeout_s:
                kill([self.actor], restart=True)
                return self._start_over(f"gave no answer in {timeout_s:g} s")
        try:
            warnings = [] if self._closed else ray.get(ref)
        except ray.exceptions.RayActorError:
            if time.monotonic() - self._unanswered_since > self._timeout_s + self._start_timeout_s:
                raise
            time.sleep(_TICK_S)
            return None if starting else self._start_over("died")
        if warnings is None:
            return self._start_over("died")
        for warning in warnings:
            logger.warning("%s", warning)
        with self._changed:
            self._confirmed, self._unanswered_since = self._sent.version, math.inf
            self._changed.notify_all()
        return None

    def _start_over(self, why: str) -> None:
        logger.warning("The %s %s, and is replaced.", self._role, why)
        self._confirmed, self._life = -1, self._life + 1

    def stop(self) -> None:
        """The actor lives on, until `close`."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(_PATIENCE_S)

    def close(self) -> None:
        self.stop()
        kill([self.actor])
        self._unsent, self._sent = MemoryChannel(), MemoryChannel()


class Inquiry(Generic[T]):
    """A reader's calls to the actor, one at a time. While one is late, the reader goes on with what it has."""

    def __init__(self) -> None:
        self._unanswered: ray.ObjectRef[T] | None = None

    def answer(self, call: "Callable[[], ray.ObjectRef[T]]") -> T | None:
        """None if there is none yet. A later call gives the answer to this one."""
        timeout_s = 0 if self._unanswered else _PATIENCE_S
        ref, self._unanswered = self._unanswered or call(), None
        try:
            return ray.get(ref, timeout=timeout_s)
        except ray.exceptions.GetTimeoutError:
            self._unanswered = ref
        except ray.exceptions.RayActorError:
            pass  # The relay sees that too, warns, and gives the next life the weights.
        return None
