"""The actor that outlives a stream's inference servers: it holds their weights, and starts and replaces them."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from headrace.cluster.channel import ChannelAddress, Listener
from headrace.cluster.supervisor import Supervisor
from headrace.core.interfaces import Actor, Snapshot
from headrace.core.report import Failure
from headrace.weights.snapshot import MemoryChannel

MANAGER = "inference manager"


class Server(NamedTuple):
    life: int
    """How many actors had its name before."""
    actor: Actor


class ServerManager(MemoryChannel):
    """Callers name the life that failed them, so a fault that many report costs one restart."""

    def __init__(self, kill: Callable[[Actor], None], clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._kill, self._clock = kill, clock
        self._supervisors: dict[str, Supervisor[Actor]] = {}
        self._warnings: list[str] = []
        self._channels: dict[str, tuple[int, str, ChannelAddress | None]] = {}
        self._until_publish: Listener | None = None

    def start_servers(self, names: Sequence[str], launch: Callable[[str, int], Actor], max_restarts: int) -> None:
        """`launch(name, life)` returns an actor without waiting for it."""

        def replace(name: str, old: Actor) -> Actor:
            return launch(name, self._supervisors[name].life + 1)

        for name in names:
            self._supervisors[name] = Supervisor(
                launch(name, 0),
                lambda actor, alive: self._kill(actor),
                partial(replace, name),
                max_restarts,
                clock=self._clock,
                warn=self._warnings.append,
            )

    def limit_restarts(self, max_restarts: int) -> None:
        for supervisor in self._supervisors.values():
            supervisor.max_restarts = max_restarts

    def publish_and_report(self, snapshot: Snapshot) -> list[str]:
        self.publish(snapshot)
        self._hang_up()
        return self.pop_warnings()

    def _hang_up(self) -> None:
        if self._until_publish:
            self._until_publish.close()
            self._until_publish = None

    def close(self) -> None:
        self._hang_up()
        super().close()

    def watch(self, version: int) -> tuple[Snapshot | None, ChannelAddress | None]:
        """What is newer than `version`, and an address that hangs up on its callers as soon as there is more."""
        with suppress(OSError):  # Then the servers must keep asking.
            self._until_publish = self._until_publish or Listener()
        return self.newer_than(version), self._until_publish.address if self._until_publish else None

    def pop_warnings(self) -> list[str]:
        warnings, self._warnings[:] = list(self._warnings), []
        return warnings

    def servers(self) -> list[Actor]:
        return [supervisor.actor for supervisor in self._supervisors.values()]

    def current(self, name: str) -> Server | None:
        """None during the pause before a restart."""
        supervisor = self._supervisors[name]
        if supervisor.given_up:
            raise supervisor.given_up
        supervisor.restart_if_due()
        return None if supervisor.stopped else Server(supervisor.life, supervisor.actor)

    def ready(self, name: str, life: int, node: str = "", address: ChannelAddress | None = None) -> None:
        if (supervisor := self._supervisors[name]).life == life:
            supervisor.note_ready()
            supervisor.note_work()
            self._channels[name] = life, node, address

    def channel(self, name: str, life: int, node: str) -> ChannelAddress | None:
        """Where a caller on `node` finds that life of the server, other than through Ray."""
        its_life, its_node, address = self._channels.get(name, (-1, "", None))
        return address if (its_life, its_node) == (life, node) else None

    def died(self, name: str, life: int, cause: str) -> Server | None:
        return self._fail(name, life, f"died ({cause}).", 0)

    def silent(self, name: str, life: int, waited_s: float) -> Server | None:
        """A call went unanswered. That is no fault of a server that was still starting when it came."""
        ready_at = self._supervisors[name].ready_at
        if ready_at is None or self._clock() - waited_s < ready_at:
            return self.current(name)
        return self._fail(name, life, f"gave no answer in {waited_s:g} s (inference_timeout_s).", waited_s)

    def _fail(self, name: str, life: int, reason: str, seconds_ago: float) -> Server | None:
        supervisor = self._supervisors[name]
        if life == supervisor.life and not supervisor.stopped:
            supervisor.note_work(seconds_ago)
            supervisor.fail(Failure(f"inference {name}", reason))
        return self.current(name)
