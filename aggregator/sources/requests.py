"""Keeps requests in flight to a set of actors, reads the answers in order, and notices who is lost."""

import pickle
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray

from headrace.aggregator.serving import calls
from headrace.aggregator.serving.session import Failure, Report
from headrace.aggregator.task_pool import TaskPool
from headrace.weights.snapshot import Snapshot

_CHECK_DEADLINES_EVERY_S = 0.05


@dataclass(eq=False)
class Member:
    """An actor that is ready for requests."""

    name: str
    handle: Any
    max_in_flight: int
    timeout_s: float
    fetches_weights: bool = False
    token: str = ""
    """Names its session."""
    version_sent: int = -1
    refs: deque[Any] = field(default_factory=deque)
    deadline: float = 0.0


def submit_sample(member: Member, snapshot: Snapshot) -> Any:
    """Asks a worker for fragments. One that does not fetch its weights gets those that it lacks in the same call."""
    if member.fetches_weights:
        return member.handle._serve.remote()
    parts = {key: part.for_ray() for key, part in snapshot.since(member.version_sent).items()}
    member.version_sent = snapshot.version
    inline = {key: part for key, part in parts.items() if isinstance(part, bytes)}
    stored = {key: part for key, part in parts.items() if key not in inline}
    request = calls.Request(member.name, member.token, snapshot.version, inline, list(stored))
    return member.handle.__ray_call__.remote(request, *stored.values())


class Requests:
    """With `in_turn`, answers are read one at a time, member after member, whichever is ready first."""

    def __init__(self, submit: Callable[[Member, Snapshot], Any], in_turn: bool) -> None:
        self.members: dict[str, Member] = {}
        self._submit = submit
        self._in_turn = in_turn
        self._pool = TaskPool()
        self._turns: deque[Member] = deque()
        self._has_room: dict[Member, None] = {}
        self._finished: set[Any] = set()
        self._checked = 0.0

    @property
    def in_flight(self) -> int:
        return self._pool.count + len(self._finished)

    def add(self, member: Member) -> None:
        self.members[member.name] = member
        self._turns.append(member)
        self._has_room[member] = None

    def remove(self, name: str) -> int:
        """Returns how many requests are given up."""
        member = self.members.pop(name, None)
        if member is None:
            return 0
        self._turns.remove(member)
        self._has_room.pop(member, None)
        self._finished.difference_update(member.refs)
        self._pool.reset_workers(self._turns)
        return len(member.refs)

    def issue(self, snapshot: Snapshot) -> None:
        for member in list(self._has_room):
            if not member.refs:
                member.deadline = time.monotonic() + member.timeout_s
            while len(member.refs) < member.max_in_flight:
                member.refs.append(self._submit(member, snapshot))
                self._pool.add(member, member.refs[-1])
            del self._has_room[member]

    def poll(self, timeout: float) -> Report:
        """Waits up to `timeout` for an answer. A member that fails is removed."""
        report = Report()
        for member in self._await_turn(timeout) if self._in_turn else self._await_any(timeout):
            while member.name in self.members and member.refs and member.refs[0] in self._finished:
                self._read(member, report)
        now = time.monotonic()
        if now - self._checked > _CHECK_DEADLINES_EVERY_S:
            self._checked = now
            for member in [member for member in self._turns if member.refs and now > member.deadline]:
                # The answer may be there unread, because it was not its turn or nobody asked.
                if not ray.wait([member.refs[0]], timeout=0)[0] and (not self._in_turn or member is self._turns[0]):
                    reason = f"gave no answer in {member.timeout_s:g} s (sample_timeout_s)."
                    self._fail(member, Failure(member.name, reason, False), report)
        return report

    def _await_any(self, timeout: float) -> list[Any]:
        if not self._pool.count:
            time.sleep(timeout)
        ready = self._pool._ready(timeout)
        self._finished.update(ready)
        return [self._pool._pop(ref) for ref in ready]

    def _await_turn(self, timeout: float) -> list[Any]:
        if not self._turns or not self._turns[0].refs:
            time.sleep(timeout)
            return []
        ref = self._turns[0].refs[0]
        if not ray.wait([ref], timeout=timeout)[0]:
            return []
        self._turns.rotate(-1)
        self._finished.add(ref)
        return [self._pool._pop(ref)]

    def _read(self, member: Member, report: Report) -> None:
        try:
            answer: Report = pickle.loads(ray.get(member.refs[0], timeout=member.timeout_s))
        except ray.exceptions.RayError as error:
            fatal = isinstance(error, ray.exceptions.RayTaskError)
            self._fail(member, Failure(member.name, f"{'failed' if fatal else 'died'}: {error}", fatal), report)
            return
        self._finished.remove(member.refs.popleft())
        member.deadline = time.monotonic() + member.timeout_s
        self._has_room[member] = None
        report.extend(answer)
        if any(failure.name == member.name for failure in answer.failures):
            report.count("num_requests_lost", self.remove(member.name) + 1)

    def _fail(self, member: Member, failure: Failure, report: Report) -> None:
        report.failures.append(failure)
        report.count("num_requests_lost", self.remove(member.name))

    def waiting_for(self) -> list[str]:
        return [name for name, member in list(self.members.items()) if member.refs]
