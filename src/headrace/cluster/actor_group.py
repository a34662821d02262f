"""The worker actors that Headrace has started: who they are, and how each is started, replaced and stopped."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

import ray

from headrace.cluster.actors import Actors, Needs, kill, stop
from headrace.cluster.health import in_background, without_rays_errors
from headrace.cluster.ray_session import RayShutDownError
from headrace.cluster.waiting import wait_for_calls
from headrace.core.errors import WorkerError
from headrace.core.interfaces import Actor, OwnMember
from headrace.core.process.interrupts import deferred_signals

logger = logging.getLogger("headrace")


class GroupMember(OwnMember):
    """The worker with one index. Its `actor` is a new one after each restart."""

    def __init__(self, group: "ActorGroup", index: int) -> None:
        self._group = group
        super().__init__(index, group.launch(index))
        self._note_launch()

    def _note_launch(self) -> None:
        self.started: ray.ObjectRef[bool] = self.actor.__ray_ready__.remote()
        """A call that ends once the actor's constructor has."""
        self.is_stopped: bool = False
        """Whether it has failed, and is not yet replaced."""
        self._lacked_room: bool = False

    @property
    def has_started(self) -> bool:
        return bool(self._group.started_among([self]))

    @property
    def can_answer(self) -> bool:
        """False if it has failed, or still waits for room in the cluster."""
        if self.is_stopped:
            return False
        return not self._lacked_room or self.has_started

    def stop(self, alive: bool) -> None:
        """A worker that reported its own failure is still alive, and first closes its envs and its recording."""
        self.is_stopped = True
        if alive:
            self._group.close_in_background(self.actor)
        else:
            kill([self.actor])

    def restart(self) -> bool:
        with self._group.lock:
            if self not in self._group.members:
                return False
            self.actor = self._group.launch(self.index)
            self._note_launch()
            return True

    def shortage(self, late: bool) -> str | None:
        if self.has_started:
            return None
        shortage = self._group.shortage(late)
        if shortage:
            self._lacked_room = True
        return shortage


class ActorGroup:
    """A resizable set of actors that each have the methods `close` and `note_num_workers`.

    Args:
        actors: The Ray that they run on.
        needs: What each asks Ray for.
        start: Starts one, from its index (from 1) and the number of actors that had that index before.
        lock: Is held while the members change, and so while `start` runs.
        grace_s: How long an actor's `close` may take.
        loss: What is lost if an actor does not close, for the warning.
    """

    def __init__(
        self,
        actors: Actors,
        needs: Needs,
        start: Callable[[int, int], Actor],
        lock: "threading.RLock",
        grace_s: float,
        loss: str,
    ) -> None:
        self.members: tuple[GroupMember, ...] = ()
        self.leaving: list[Actor] = []
        """Former members that are closing now."""
        self.lock = lock
        self.session = actors.session
        self._actors = actors
        self._needs = needs
        self._start = start
        self._grace_s = grace_s
        self._loss = loss
        self._num_launches = Counter[int]()
        """By index."""
        self._closing: list[Future[None]] = []
        """One for each failed actor that is being closed in the background."""

    def launch(self, index: int) -> Actor:
        num_restarts = self._num_launches[index]
        self._num_launches[index] += 1
        return self._start(index, num_restarts)

    def shortage(self, late: bool) -> str | None:
        """What the cluster lacks for a member that has not started. If that is `late`, a full cluster counts too."""
        return self._actors.shortage(len(self.members), self._needs, free=late)

    def running(self) -> dict[int, Actor]:
        """By index, the actors that have started and have not failed. Once Ray has been shut down, there are none."""
        started = self.started_among([member for member in self.members if not member.is_stopped])
        return {member.index: member.actor for member in started}

    def started_among(self, members: Sequence[GroupMember]) -> list[GroupMember]:
        """Those whose constructor has ended. Once their Ray has been shut down, there are none."""
        by_ref = {member.started: member for member in members}
        with suppress(RayShutDownError), self.session:
            started = wait_for_calls(by_ref, 0, self.session.check)
            return [member for ref, member in by_ref.items() if ref in started]
        return []

    def resize(self, count: int, note_count: Callable[[int], None]) -> None:
        """Starts more actors, or closes those with the highest indices. Those that stay are told the new count.

        `note_count` is called under `lock`, once the cluster is known to have room and before any actor starts.
        """
        num_new = max(count - len(self.members), 0)
        with self.session:
            self._actors.check(num_new, self._needs)
        with deferred_signals, self.session, without_rays_errors():
            with self.lock:
                note_count(count)
                for member in self.members[:count]:
                    member.actor.note_num_workers.remote(count)
                removed = self._set_count(count)
            self._retire(removed)

    def _set_count(self, count: int) -> Sequence[GroupMember]:
        """Returns the members that were removed. Pass them to `_retire` once `lock` is released."""
        with self.lock:
            added = [GroupMember(self, index + 1) for index in range(len(self.members), count)]
            removed = self.members[count:]
            self.members = (*self.members[:count], *added)
            return removed

    def _retire(self, members: Sequence[GroupMember]) -> None:
        """Closes the members that can answer, and kills those that still wait for room in the cluster."""
        answering = [member for member in members if member.can_answer]
        unplaced = [member for member in members if not member.is_stopped and member not in answering]
        kill([member.actor for member in unplaced])
        self.leaving = [member.actor for member in answering]
        try:
            self._close_and_kill(self.leaving)
        finally:
            self.leaving = []

    def close_in_background(self, actor: Actor) -> None:
        closing = in_background(partial(self._close_failed, actor))
        unfinished = [future for future in self._closing if not future.done()]
        self._closing = [*unfinished, closing]

    def _close_failed(self, actor: Actor) -> None:
        try:
            self._close_and_kill([actor])
        except (WorkerError, OSError, ray.exceptions.RayError) as error:  # An env that is broken may not close either.
            logger.warning("%s", error)

    def _close_and_kill(self, actors: Sequence[Actor]) -> None:
        silent = stop(actors, self._grace_s)
        if silent:
            names = ", ".join(map(str, silent))
            logger.warning("%s died, or did not close in %g s, so %s.", names, self._grace_s, self._loss)

    def wait_for_failed(self) -> bool:
        """Waits for the failed workers that are still closing. Returns whether all have closed."""
        return not wait(self._closing, self._grace_s).not_done

    def close(self) -> None:
        try:
            removed = self._set_count(0)
            self._retire(removed)
        finally:
            self.wait_for_failed()
