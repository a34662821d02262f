"""A worker's connection to its inference server, through that server's restarts."""

import time
from functools import lru_cache
from typing import Any, NamedTuple

import ray

from headrace.core.errors import WorkerError
from headrace.workers.inference.keeper import KEEPER
from headrace.workers.inference.parameters import ask
from headrace.workers.inference.supervisor import Instance


class Route(NamedTuple):
    """The names of a stream's actors, and how long to wait for them."""

    namespace: str
    servers: tuple[str, ...]
    timeout_s: float
    start_timeout_s: float


class Link:
    def __init__(self, route: Route, name: str) -> None:
        self._route, self._name = route, name
        try:
            self._keeper = ray.get_actor(KEEPER, route.namespace)
        except ValueError as error:
            raise WorkerError("The stream's parameter server is dead, and its inference servers with it.") from error
        self._server = self._ask_keeper("current")

    def _ask_keeper(self, method: str, *args: Any) -> Instance:
        server: Instance = ask(self._keeper, method, self._name, *args, timeout_s=self._route.start_timeout_s)
        return server

    def send(self, request: bytes) -> bytes:
        """A request holds all that there is to know, so a new server can answer it. The restarts' budget ends this."""
        while (answer := self._try(request)) is None:
            pass
        return answer

    def _try(self, request: bytes) -> bytes | None:
        """None if the server has been replaced."""
        route, (number, actor) = self._route, self._server
        deadline = time.monotonic() + route.start_timeout_s + 2 * route.timeout_s
        ref = actor._answer.remote(request)
        while self._server.number == number:
            try:
                answer: bytes = ray.get(ref, timeout=route.timeout_s)
                return answer
            except ray.exceptions.GetTimeoutError:
                self._server = self._ask_keeper("silent", number, route.timeout_s)
                if self._server.number == number and time.monotonic() > deadline:
                    raise WorkerError(
                        f"Inference {self._name} did not start in {route.start_timeout_s:g} s (worker_start_timeout_s)."
                    ) from None
            except ray.exceptions.RayError as error:
                # A new server would raise just the same.
                if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
                    raise WorkerError(f"Inference {self._name} failed: {error}") from error
                self._server = self._ask_keeper("died", number, str(error).strip().splitlines()[-1].rstrip("."))
        return None


@lru_cache(maxsize=16)
def link_to(route: Route, name: str) -> Link:
    """All clients of a process share one: a league builds a client each time that a policy comes back into memory."""
    return Link(route, name)
