"""The actor that outlives a stream's inference servers: it holds their weights, and starts and replaces them."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import ray

from headrace.cluster.actors import stop
from headrace.cluster.channel import ChannelAddress, Listener
from headrace.cluster.health import check_ray
from headrace.cluster.supervisor import DEFAULT_MAX_RESTARTS, Supervisor
from headrace.core.errors import ResourceError
from headrace.core.interfaces import Actor, PartKey, Snapshot
from headrace.core.report import Failure
from headrace.weights.relay import RelayEnd
from headrace.workers.inference.parameters import ask

MANAGER = "inference manager"
LIMITS: PartKey = ("limits", "")
"""The restarts allowed and the longest wait for a server. They go with the weights, and so reach each new manager."""
_ASK_AGAIN_S = 0.05


class Server(NamedTuple):
    life: int
    """No other actor of its name has had it."""
    actor: Actor


class ServerManager(RelayEnd):
    """Callers name the life that failed them, so a fault that many report costs one restart.

    The servers die with it. When Ray has restarted it, it knows of none until the learner has it start new ones.
    """

    def __init__(self, kill: Callable[[Actor], None] = ray.kill, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._kill, self._clock = kill, clock
        self._max_restarts, self._longest_wait_s = DEFAULT_MAX_RESTARTS, math.inf
        self._supervisors: dict[str, Supervisor[Actor]] = {}
        self._warnings: list[str] = []
        self._channels: dict[str, tuple[int, str, ChannelAddress | None]] = {}
        self._until_publish: Listener | None = None

    def start_servers(self, names: Sequence[str], launch: Callable[[str, int], Actor], first_life: int = 0) -> None:
        """`launch(name, life)` returns an actor without waiting for it."""

        def replace(name: str, old: Actor) -> Actor:
            return launch(name, self._supervisors[name].life + 1)

        for name in names:
            if name not in self._supervisors:
                self._supervisors[name] = Supervisor(
                    launch(name, first_life),
                    lambda actor, alive: self._kill(actor),
                    partial(replace, name),
                    self._max_restarts,
                    clock=self._clock,
                    warn=self._warnings.append,
                )
                self._supervisors[name].life = first_life

    def set_limits(self, max_restarts: int, longest_wait_s: float) -> None:
        self._max_restarts, self._longest_wait_s = max_restarts, longest_wait_s
        for supervisor in self._supervisors.values():
            supervisor.max_restarts = max_restarts

    def longest_wait_s(self) -> float:
        return self._longest_wait_s

    def publish(self, snapshot: Snapshot) -> None:
        super().publish(snapshot)
        if LIMITS in snapshot.parts:
            self.set_limits(*snapshot.parts[LIMITS].content.load())
        self._hang_up()

    def _hang_up(self) -> None:
        if self._until_publish:
            self._until_publish.close()
            self._until_publish = None

    def close(self) -> None:
        self._hang_up()
        super().close()

    def watch(self, version: int, use_channel: bool) -> tuple[Snapshot | None, ChannelAddress | None]:
        """What is newer than `version`, and an address that hangs up on its callers as soon as there is more."""
        if use_channel and not self._until_publish:
            with suppress(OSError):  # Then the servers must keep asking.
                self._until_publish = Listener()
        return self.newer_than(version), self._until_publish.address if self._until_publish else None

    def pop_warnings(self) -> list[str]:
        warnings, self._warnings[:] = list(self._warnings), []
        return warnings

    def servers(self) -> list[Actor] | None:
        return [supervisor.actor for supervisor in self._supervisors.values()] or None

    def close_servers(self, grace_s: float) -> None:
        """The learner could do so only after unpacking their handles, which waits for ever for a GCS that is lost."""
        servers, self._supervisors = self.servers() or [], {}
        stop(servers, grace_s)

    def current(self, name: str) -> Server | None:
        """None during the pause before a restart."""
        if (supervisor := self._supervisors.get(name)) is None:
            return None
        if supervisor.given_up:
            raise supervisor.given_up
        supervisor.restart_if_due()
        return None if supervisor.stopped else Server(supervisor.life, supervisor.actor)

    def ready(self, name: str, life: int, node: str = "", address: ChannelAddress | None = None) -> None:
        if (supervisor := self._supervisors.get(name)) and supervisor.life == life:
            supervisor.note_ready()
            self._channels[name] = life, node, address

    def channel(self, name: str, life: int, node: str) -> ChannelAddress | None:
        """Where a caller on `node` finds that life of the server, other than through Ray."""
        its_life, its_node, address = self._channels.get(name, (-1, "", None))
        return address if (its_life, its_node) == (life, node) else None

    def died(self, name: str, life: int, cause: str, has_answered: bool) -> Server | None:
        """`has_answered` says whether that life ever answered this caller."""
        return self._fail(name, life, f"died ({cause}).", has_answered)

    def silent(self, name: str, life: int, waited_s: float, has_answered: bool) -> Server | None:
        """A call went unanswered. That is no fault of a server that was still starting when it came."""
        ready_at = self._supervisors[name].ready_at if name in self._supervisors else None
        if ready_at is None or self._clock() - waited_s < ready_at:
            return self.current(name)
        return self._fail(name, life, f"gave no answer in {waited_s:g} s (inference_timeout_s).", has_answered)

    def _fail(self, name: str, life: int, reason: str, has_answered: bool) -> Server | None:
        supervisor = self._supervisors.get(name)
        if supervisor and life == supervisor.life and not supervisor.stopped:
            if has_answered:
                supervisor.note_delivery()
            supervisor.fail(Failure(f"inference {name}", reason))
        return self.current(name)


def ask_manager(manager: Actor, method: str, *args: object, timeout_s: float) -> Any:
    """Asks again while the manager is being replaced, or has nothing but None to say."""
    deadline = time.monotonic() + timeout_s
    while True:
        check_ray()
        try:
            if (answer := ask(manager, method, *args, timeout_s=timeout_s)) is not None:
                return answer
        except ResourceError:
            if time.monotonic() > deadline:
                raise
        if time.monotonic() > deadline:
            raise ResourceError(f"The parameter server started no inference server in {timeout_s:g} s.")
        time.sleep(_ASK_AGAIN_S)
