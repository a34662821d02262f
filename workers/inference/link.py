"""A worker's connection to its inference server, through that server's restarts."""

import pickle
import threading
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import ray

from headrace.cluster.actors import this_node
from headrace.core.errors import ResourceError, WorkerError
from headrace.core.nest import Nest
from headrace.workers.inference.local import LocalCaller, Refusal
from headrace.workers.inference.manager import MANAGER, Server, ask_manager
from headrace.workers.inference.parameters import ask


class ServerNames(NamedTuple):
    """The names of a stream's actors, and how long to wait for them."""

    namespace: str
    servers: tuple[str, ...]
    timeout_s: float
    start_timeout_s: float


class Link:
    """Ray carries the first request to each life of the server, and so sees it start, or fail to.

    Later ones take the local channel if there is one. When that breaks, Ray carries the request again, and so tells
    whether the server is dead, and why.
    """

    def __init__(self, names: ServerNames, name: str) -> None:
        self._names, self._name = names, name
        try:
            self._manager = ray.get_actor(MANAGER, names.namespace)
        except ValueError as error:
            raise WorkerError("The stream's parameter server is gone, and its inference servers with it.") from error
        self._server = self._ask_manager("current")
        longest_wait_s = ask_manager(self._manager, "longest_wait_s", timeout_s=names.start_timeout_s)
        self._names = names._replace(timeout_s=min(names.timeout_s, longest_wait_s))
        self._calling = threading.Lock()
        self._local: LocalCaller | None = None
        self._life_tried = self._life_heard = -1

    def _ask_manager(self, method: str, *args: object) -> Server:
        """Waits out the pause before a restart, which is bounded."""
        timeout_s = self._names.start_timeout_s + self._names.timeout_s
        server: Server = ask_manager(self._manager, method, self._name, *args, timeout_s=timeout_s)
        return server

    def _report(self, fault: str, life: int, detail: float | str) -> None:
        self._server = self._ask_manager(fault, life, detail, life == self._life_heard)

    def send(self, request: bytes) -> Nest:
        """A request holds all that there is to know, so a new server can answer it."""
        if not self._calling.acquire(blocking=False):  # The channel is another thread's for now.
            return pickle.loads(self._through_ray("answer", request))
        try:
            message: bytes | memoryview | None = self._through_channel(self._local, request) if self._local else None
            if message is None:
                message = self._through_ray("answer", request)
                self._connect()
        finally:
            self._calling.release()
        if isinstance(answer := pickle.loads(message), Refusal):
            raise WorkerError(f"Inference {self._name} failed: {answer.traceback}")
        return answer

    def initial_states(self, policy_id: str, count: int) -> list[Nest]:
        """Each has one row, and is on the newest weights."""
        states: list[Nest] = pickle.loads(self._through_ray("initial_states", policy_id, count))
        return states

    def _connect(self) -> None:
        if self._life_tried != (life := self._server.life):
            self._life_tried, timeout_s = life, self._names.start_timeout_s
            # Out of reach, as from another container or while the manager is replaced, Ray goes on carrying requests.
            with suppress(OSError, ResourceError):
                if address := ask(self._manager, "channel", self._name, life, this_node(), timeout_s=timeout_s):
                    self._local = LocalCaller(address)

    def _through_channel(self, local: LocalCaller, request: bytes) -> memoryview | None:
        """None if Ray must take over."""
        life = self._life_tried
        try:
            return local.call(request, self._names.timeout_s)
        except BaseException as error:
            # Or a late answer would be taken for that of the next request.
            self._local, self._life_tried = None, -1
            local.close()
            if isinstance(error, TimeoutError):
                self._report("silent", life, self._names.timeout_s)
            elif not isinstance(error, EOFError):
                raise
            return None

    def _through_ray(self, method: str, *request: object) -> bytes:
        """The restarts' budget ends this."""
        names, life = self._names, -1
        while True:
            if self._server.life != life:  # This server has not been sent the request.
                life, actor = self._server
                deadline = time.monotonic() + names.start_timeout_s + 2 * names.timeout_s
                ref: ray.ObjectRef[bytes] = getattr(actor, method).remote(*request)
            try:
                answer: bytes = ray.get(ref, timeout=names.timeout_s)
                if method == "answer":
                    self._life_heard = life
                return answer
            except ray.exceptions.GetTimeoutError:
                self._report("silent", life, names.timeout_s)
                if self._server.life == life and time.monotonic() > deadline:
                    raise WorkerError(
                        f"Inference {self._name} did not start in {names.start_timeout_s:g} s (worker_start_timeout_s)."
                    ) from None
            except ray.exceptions.RayError as error:
                # A new server would raise just the same.
                if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
                    raise WorkerError(f"Inference {self._name} failed: {error}") from error
                self._report("died", life, str(error).strip().splitlines()[-1].rstrip("."))


@lru_cache(maxsize=16)
def link_to(names: ServerNames, name: str) -> Link:
    """All clients of a process share one: a league builds a client each time that a policy comes back into memory."""
    return Link(names, name)
