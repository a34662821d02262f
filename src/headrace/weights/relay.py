"""Pushes the weights from a thread of the learner to actors that keep a copy, and replaces those that fail.

The actors are the inference servers, and the weights actor from which workers on other nodes read. Only the relay
decides that one has failed. A worker that cannot reach an actor may itself be the one that is cut off.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ray

from headrace.cluster.actors import kill
from headrace.cluster.health import check_ray, confirm_ray
from headrace.cluster.ray_session import current_session
from headrace.cluster.supervisor import DEFAULT_MAX_RESTARTS, Supervisor
from headrace.cluster.waiting import wait_for_calls
from headrace.core.errors import ResourceError, WorkerError
from headrace.core.interfaces import Actor, Snapshot
from headrace.core.redaction import redact_error
from headrace.core.report import Failure
from headrace.weights.remote import for_ray
from headrace.weights.snapshot import MemoryChannel

logger = logging.getLogger("headrace")

_PATIENCE_S = 2.0
"""How long a broadcast waits for an actor that does not answer."""
_HEARTBEAT_S = 0.5
_TICK_S = 0.05
_FETCH_S = 5.0
_LONGEST_TICK_S = 2.0
_LOOK_FOR_ROOM_S = 3.0
_SLOW_START_S = 30.0


class ActorName(NamedTuple):
    """How other processes find an actor through its restarts. Each of its lives is a named actor in Ray."""

    namespace: str
    role: str

    def options(self, life: int) -> dict[str, object]:
        """Ray's options that give one life its name."""
        return {"name": f"{self.role}/{life}", "namespace": self.namespace}

    def find(self) -> Actor | None:
        """The newest life, or None between two lives."""
        lives = []
        for entry in ray.util.list_named_actors(all_namespaces=True):
            role, _, life = entry["name"].rpartition("/")
            if entry["namespace"] == self.namespace and role == self.role:
                lives.append(int(life))
        if not lives:
            return None
        try:
            actor: Actor = ray.get_actor(f"{self.role}/{max(lives)}", self.namespace)
        except ValueError:  # It has just died.
            return None
        return actor


class Health(NamedTuple):
    """An actor's reply to each update."""

    is_ready: bool = True
    has_served: bool = True
    """Whether this life has done useful work, which clears its count of restarts."""
    busy_since: float | None = None
    """When the work that it is doing now began, by its own clock. A value that never changes means that it hangs."""


class Recipient(NamedTuple):
    """One actor that the relay keeps running and up to date."""

    name: ActorName
    launch: Callable[[int], Actor]
    """Starts the life with that number, under its name."""
    update: "Callable[[Actor, Snapshot | None, int], ray.ObjectRef[Health]]"
    """Sends the parts that the actor lacks, or None as a heartbeat. It is also told the version that the actor has."""
    find_room: Callable[[bool], str | None] = lambda is_slow: None
    """Is called while the actor does not start. It returns the resources that are missing, if any."""
    give_up: Callable[[int, WorkerError], None] = lambda life, error: None
    """Tells the actor's callers that there will be no further life."""


@dataclass
class Limits:
    """They may be changed while the relay runs."""

    silence_s: float
    start_s: float
    max_restarts: int = DEFAULT_MAX_RESTARTS
    shortage_s: float = math.inf
    """How long an actor may lack resources. With infinity it waits for them, and is started again after `start_s`."""
    silence_option: str = ""
    """The option that sets `silence_s`, for messages."""


class Keeper:
    """Updates and supervises one recipient. It never waits, and its owner gives it the clock and the replies."""

    def __init__(
        self, recipient: Recipient, limits: Limits, clock: Callable[[], float], stop: Callable[[Actor], None]
    ) -> None:
        self._recipient = recipient
        self._role = recipient.name.role
        self._limits = limits
        self._clock = clock
        self.supervisor: Supervisor[Actor] = Supervisor(
            recipient.launch(0),
            lambda actor, alive: stop(actor),
            lambda _: recipient.launch(self.supervisor.life + 1),
            limits.max_restarts,
            limits.start_s,
            clock,
        )
        self._begin_life()

    def _begin_life(self) -> None:
        now = self._clock()
        self.call: ray.ObjectRef[Health] | None = None
        """The update that has no reply yet."""
        self.version = -1
        """The version that the actor has confirmed."""
        self._version_sent = -1
        self._health: Health | None = None
        self._shortage: str | None = None
        self._launched_at = now
        self._sent_at = -math.inf
        self._progress_at = now
        self._looked_for_room_at = now

    @property
    def is_responsive(self) -> bool:
        """Whether a broadcast should wait for its confirmation."""
        if self._health is None or self.supervisor.stopped:
            return False
        return self.call is None or self._clock() - self._sent_at < _PATIENCE_S

    def send(self, weights: MemoryChannel) -> None:
        """Restarts the actor if that is due, and sends it an update if it needs one."""
        if self.supervisor.restart_if_due():
            self._begin_life()
        if self.supervisor.stopped or self.call is not None:
            return
        # The first call carries no weights, since they would be out of date by the time that the process has started.
        lacking = None if self._health is None else weights.newer_than(self.version)
        heartbeat_s = _TICK_S if self.supervisor.ready_at is None else _HEARTBEAT_S
        if lacking or self._clock() - self._sent_at >= heartbeat_s:
            self.call = self._recipient.update(self.supervisor.actor, lacking, self.version)
            self._version_sent = lacking.version if lacking else self.version
            self._sent_at = self._clock()

    def note_reply(self, health: Health) -> None:
        last_busy_since = self._health.busy_since if self._health else None
        if health.busy_since is None or health.busy_since != last_busy_since:
            self._progress_at = self._clock()
        if health.is_ready and self.supervisor.ready_at is None:
            self.supervisor.note_ready()
        if health.has_served:
            self.supervisor.note_delivery()
        self._health = health
        self._shortage = None
        self.version = self._version_sent
        self.call = None

    def note_error(self, error: ray.exceptions.RayError) -> None:
        # A new life would raise the same error.
        if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
            self._fail(Failure(self._role, f"failed: {error}", fatal=True))
        else:
            cause = str(error).strip().rpartition("\n")[2].rstrip(".")
            self._fail(Failure(self._role, f"died ({cause})."))

    def check_deadlines(self) -> None:
        if self.supervisor.stopped:
            return
        limits = self._limits
        if self.supervisor.ready_at is None:
            self._check_start()
        elif self._clock() - self._progress_at > limits.silence_s + _HEARTBEAT_S:
            option = f" ({limits.silence_option})" if limits.silence_option else ""
            self._fail(Failure(self._role, f"gave no answer in {limits.silence_s:g} s{option}."))

    def _check_start(self) -> None:
        now = self._clock()
        waited_s = now - self._launched_at
        if self._health is None and now - self._looked_for_room_at >= _LOOK_FOR_ROOM_S:
            self._looked_for_room_at = now
            shortage = self._recipient.find_room(waited_s > _SLOW_START_S)
            if shortage and not self._shortage:
                logger.warning("%s cannot start: %s.", self._role, shortage)
            self._shortage = shortage
        if self._shortage and waited_s > self._limits.shortage_s:
            advice = "Add a node, or pass wait_for_resources=True to wait for an autoscaler."
            self._fail(Failure(self._role, f"cannot start: {self._shortage}. {advice}", fatal=True))
        elif late := self.supervisor.late_start(self._role):
            reason = f"{late.reason} Resources are short: {self._shortage}." if self._shortage else late.reason
            self._fail(Failure(self._role, reason, fatal=not self._shortage))

    def _fail(self, failure: Failure) -> None:
        """Raises WorkerError if the actor is not to be replaced."""
        self.call = None
        self.supervisor.max_restarts = self._limits.max_restarts
        try:
            self.supervisor.fail(failure)
        except WorkerError as error:
            redact_error(error)
            self._recipient.give_up(self.supervisor.life + 1, error)
            raise


class Relay:
    """The thread that runs a Keeper for each recipient."""

    def __init__(self, recipients: Sequence[Recipient], limits: Limits) -> None:
        self.limits = limits
        self._session = current_session()
        self._changed = threading.Condition()
        self._unstored = MemoryChannel()
        """What has been published, but is not yet in the form in which Ray carries it."""
        self._stored = MemoryChannel()
        self._published = -1
        self._seconds_run = 0.0
        """The keepers' clock. It leaves out time in which this process did not run, as after Ctrl-Z."""
        self._error: Exception | None = None
        self._closed = False
        with self._session:
            self._keepers = [Keeper(one, limits, lambda: self._seconds_run, _stop) for one in recipients]
        self._thread = threading.Thread(target=self._run, name="headrace-relay", daemon=True)
        self._thread.start()

    def actors(self) -> list[Actor]:
        return [keeper.supervisor.actor for keeper in self._keepers]

    def started_actors(self) -> list[Actor]:
        return [keeper.supervisor.actor for keeper in self._keepers if keeper.is_responsive]

    def publish(self, snapshot: Snapshot) -> None:
        with self._changed:
            self._raise_error()
            if snapshot.version > self._published:
                self._unstored.publish(snapshot)
                self._published = snapshot.version
                self._changed.notify_all()

    def wait(self, timeout_s: float | None) -> None:
        """Waits until the actors have all that was published, except those that are starting or do not answer."""
        deadline = time.monotonic() + (self.limits.start_s if timeout_s is None else timeout_s)
        with self._changed:
            while self._is_behind() and time.monotonic() < deadline:
                self._raise_error()
                check_ray()
                self._changed.wait(_TICK_S)

    def _is_behind(self) -> bool:
        versions = [keeper.version for keeper in self._keepers if keeper.is_responsive]
        return min([self._stored.version, *versions]) < self._published

    def _raise_error(self) -> None:
        if isinstance(self._error, WorkerError):
            raise WorkerError(str(self._error))
        if self._error:
            raise ResourceError(f"The weights can no longer be sent to other processes: {self._error}") from self._error

    def _run(self) -> None:
        ticked_at = time.monotonic()
        try:
            while not self._closed:
                now = time.monotonic()
                self._seconds_run += min(now - ticked_at, _LONGEST_TICK_S)
                ticked_at = now
                with self._session:
                    self._store()
                    self._update_actors()
                with self._changed:
                    self._changed.notify_all()
                    if not (self._closed or self._is_behind() or any(keeper.call for keeper in self._keepers)):
                        self._changed.wait(_TICK_S)
        except Exception as error:  # The next broadcast raises it.
            redact_error(error)
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _store(self) -> None:
        """Afterwards the learner may use the snapshots' memory again."""
        with self._changed:
            unstored = self._unstored.newer_than(-1)
            self._unstored.close()
        if unstored:
            self._stored.publish(for_ray(unstored))

    def _update_actors(self) -> None:
        check_ray()
        for keeper in self._keepers:
            keeper.send(self._stored)
        ended = wait_for_calls([keeper.call for keeper in self._keepers if keeper.call], _TICK_S)
        for keeper in self._keepers:
            if keeper.call and keeper.call in ended:
                try:
                    keeper.note_reply(ray.get(keeper.call, timeout=_FETCH_S))
                except ray.exceptions.RayError as error:
                    keeper.note_error(error)
            keeper.check_deadlines()

    def stop(self) -> None:
        """Ends the thread. The actors live on until `close`."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(_PATIENCE_S)

    def close(self) -> None:
        self.stop()
        kill(self.actors())
        self._unstored.close()
        self._stored.close()


def _stop(actor: Actor) -> None:
    confirm_ray()  # Actors die with Ray, and are then not to blame.
    kill([actor])
