"""Keeps a stream's inference servers running, within a budget of restarts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.core.errors import WorkerError

MOST_RESTARTS_IN_A_ROW = 5
HEALTHY_AFTER_S = 60.0


class Instance(NamedTuple):
    """One life of a server."""

    number: int
    actor: Any


@dataclass
class _Server:
    instance: Instance
    restarts_in_a_row: int = 0
    ready_at: float | None = None
    given_up: str = ""


class Supervisor:
    """Callers name the life that failed them, so a fault that many report costs one restart.

    `launch(name, number)` returns an actor without waiting for it. A minute of service clears the count.
    """

    def __init__(self, names: Iterable[str], launch: Callable[[str, int], Any], kill: Callable[[Any], None]) -> None:
        self.news: list[str] = []
        self._launch, self._kill = launch, kill
        self._servers = {name: _Server(Instance(0, launch(name, 0))) for name in names}

    def actors(self) -> list[Any]:
        return [server.instance.actor for server in self._servers.values()]

    def current(self, name: str) -> Instance:
        if self._servers[name].given_up:
            raise WorkerError(self._servers[name].given_up)
        return self._servers[name].instance

    def ready(self, name: str, number: int, now: float) -> None:
        if number == self._servers[name].instance.number:
            self._servers[name].ready_at = now

    def died(self, name: str, number: int, cause: str, now: float) -> Instance:
        """Returns the life to turn to."""
        return self._replace(name, number, f"died ({cause})", now)

    def silent(self, name: str, number: int, waited_s: float, now: float) -> Instance:
        """A call went unanswered. That is no fault of a server that was still starting when it came."""
        ready_at = self._servers[name].ready_at
        if ready_at is None or now - waited_s < ready_at:
            return self.current(name)
        return self._replace(name, number, f"gave no answer in {waited_s:g} s (inference_timeout_s)", now - waited_s)

    def _replace(self, name: str, number: int, what: str, failed_at: float) -> Instance:
        server = self._servers[name]
        if number == self.current(name).number:
            self._kill(server.instance.actor)
            healthy = server.ready_at is not None and failed_at - server.ready_at >= HEALTHY_AFTER_S
            used = 1 if healthy else server.restarts_in_a_row + 1
            if used > MOST_RESTARTS_IN_A_ROW:
                server.given_up = f"Inference {name} has used up its {used - 1} restarts in a row. It {what}."
            else:
                self.news.append(f"Restart {used} of {MOST_RESTARTS_IN_A_ROW}: inference {name} {what}.")
                self._servers[name] = _Server(Instance(number + 1, self._launch(name, number + 1)), used)
        return self.current(name)
