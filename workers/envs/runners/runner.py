"""What running envs on threads and in processes have in common: who is busy, time-outs, requests and closing."""

import itertools
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from headrace.core.errors import EnvFaultError, OptionError
from headrace.core.nest import Nest
from headrace.core.process.context import WorkerContext
from headrace.core.spaces.values import same_space
from headrace.workers.envs.access import EnvRequest, Setting, explaining_resumed
from headrace.workers.envs.adapted import AdaptedEnvs
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.envs.interfaces import AsyncEnvs, News
from headrace.workers.envs.position import Position, add_position
from headrace.workers.envs.runners.gathering import Gathering
from headrace.workers.envs.runners.host import STEP_OR_RESET, Answer, Command, Description, Reply
from headrace.workers.envs.wrapper_statistics import Moments, Statistics

logger = logging.getLogger("headrace")

POLL_S = 0.05
"""How often a wait for the answers to a request looks at the clock."""
_LONG_TASK_S = 300.0
"""The least time that making an env, or a `call`, is given. `env_timeout_s` may be tuned to far shorter steps."""
_PATIENCE_S = 30.0
"""A request waits for a step until the step is this old, and is then served beside it."""
_PATIENCE_WITHOUT_TIMEOUT_S = 1.0
"""Takes the place of `_PATIENCE_S` where steps may wait for ever."""
_LAST_STEP_S = 2.0
"""How long closing waits for the steps under way."""
_CLOSE_S = 20.0


class ConcurrentRunner(ABC):
    """An `EnvRunner`, and the `WorkerEnvs` of a worker whose envs each run at their own pace.

    An env gets one command at a time where it lives. A command *aside* runs on another thread of the same process.
    """

    info: EnvInfo
    normalises: bool

    def __init__(self, num_envs: int, context: WorkerContext, timeout_s: float | None) -> None:
        self._envs = range(num_envs)
        self._context = context
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._long_timeout_s = max(self._timeout_s, _LONG_TASK_S)
        self._patience_s = _PATIENCE_WITHOUT_TIMEOUT_S if timeout_s is None else min(timeout_s, _PATIENCE_S)
        self._playing: dict[int, float] = {}
        """When each step or reset under way began, the oldest first."""
        self._gathering = Gathering(num_envs, time.monotonic())
        self._positions = list(map(Position, self._envs))
        self._actions: list[Sequence[Nest] | None] = [None] * num_envs
        """By env, the actions of its latest step, or None if its latest command was a reset."""
        self._news: list[tuple[int, News]] = []
        self._errors: deque[Exception] = deque()
        """The errors that `ready` has yet to raise."""
        self._request_ids = itertools.count(STEP_OR_RESET + 1)
        self._awaited: dict[int, int] = {}
        """For each env that owes an answer to the present request, the id of that request."""
        self._answers: dict[int, Answer] = {}
        self._is_closed = False

    @abstractmethod
    def _send(self, env: int, command: Command) -> None: ...

    @abstractmethod
    def _send_aside(self, env: int, command: Command) -> None: ...

    @abstractmethod
    def _receive(self, timeout_s: float) -> bool:
        """Waits up to `timeout_s` for replies, and gives them to `_take`. Returns whether anything came."""

    @abstractmethod
    def _on_fault(self, env: int, error: Exception) -> None:
        """A step or reset has raised."""

    @abstractmethod
    def _on_hang(self, env: int, error: Exception) -> None:
        """A step or reset has passed `env_timeout_s`."""

    @abstractmethod
    def _may_close_in_step(self) -> bool:
        """Whether an env whose step does not end is closed aside."""

    @abstractmethod
    def _release(self) -> None:
        """Ends the threads or processes, or lets go of them."""

    def _name(self, env: int) -> str:
        return f"env {env} of worker {self._context.worker_index}"

    def _add_position(self, env: int, error: Exception) -> None:
        """For an error that ends the env's present step or reset."""
        position = self._positions[env]
        actions = self._actions[env]
        add_position(error, position.in_reset() if actions is None else position.in_step(actions))

    def _make_envs(self) -> None:
        """Makes all envs at the same time, since a simulator may take long to start."""
        made: list[Description] = self._ask_each("make", [(env,) for env in self._envs])
        self.info = replace(made[0].info, num_envs=len(made), steps_as_ready=True)
        self.normalises = any(description.normalises for description in made)
        for env, description in enumerate(made):
            self._check_spaces(env, description.info)

    def _check_spaces(self, env: int, info: EnvInfo) -> None:
        if self.info.multi_agent:
            return
        if info.multi_agent or not all(map(same_space, info.spaces[None], self.info.spaces[None])):
            raise OptionError(
                f"All of a worker's envs must have the same spaces, but its first has {self.info.spaces[None]}, and "
                f"{self._name(env)} has {info.spaces.get(None)}."
            )

    def for_collector(self, info: EnvInfo, use_masks: bool) -> AsyncEnvs:
        return AdaptedEnvs(self, info, use_masks)

    def reset(self, env: int, seed: int | None) -> None:
        self._positions[env].note_reset(seed)
        self._actions[env] = None
        self._play(env, ("reset", (seed,), STEP_OR_RESET))

    def step(self, env: int, actions: Sequence[Nest]) -> None:
        self._actions[env] = actions
        self._play(env, ("step", (actions,), STEP_OR_RESET))

    def _play(self, env: int, command: Command) -> None:
        self._playing[env] = time.monotonic()
        try:
            self._send(env, command)
        except Exception:
            self._playing.pop(env, None)
            raise

    def ready(self, timeout_s: float) -> list[tuple[int, News]]:
        now = time.monotonic()
        ends_at = now + timeout_s
        self._receive(0)
        self._gathering.begin(now)
        while True:
            now = time.monotonic()
            self._look_for_hangs(now)
            if self._errors:
                raise self._errors.popleft()
            returns_at = min(ends_at, self._gathering.deadline(self._playing)) if self._news else ends_at
            if now >= returns_at:
                break
            self._receive(max(min(returns_at, self._next_look()) - now, 0))
        self._gathering.end(now)
        news = self._news
        self._news = []
        return news

    def busy(self) -> Collection[int]:
        return [*self._playing, *(env for env, _ in self._news)]

    def _next_timeout(self) -> float:
        for began in self._playing.values():
            return began + self._timeout_s
        return math.inf

    def _next_look(self) -> float:
        """When `_look_for_hangs` may next find one."""
        return self._next_timeout()

    def _look_for_hangs(self, now: float) -> None:
        while now >= self._next_timeout():
            # The answer may have lain unread while the worker had nothing to do.
            if not self._receive(0):
                env = next(iter(self._playing))
                error = EnvFaultError(
                    f"A step or reset of {self._name(env)} took more than env_timeout_s={self._timeout_s:g}. "
                    "For an env that may wait as long as it likes, pass None."
                )
                self._add_position(env, error)
                self._on_hang(env, error)
                return

    def _take(self, env: int, reply: Reply) -> None:
        if isinstance(reply, News):
            began_at = self._playing.pop(env)
            self._gathering.note_step(env, began_at, time.monotonic())
            self._news.append((env, reply))
            self._positions[env].news = reply
            actions = self._actions[env]
            if actions is not None and len(actions):
                self._positions[env].steps += 1
        elif reply.request_id == STEP_OR_RESET:
            assert reply.error
            self._add_position(env, reply.error)
            self._on_fault(env, reply.error)
        elif self._awaited.get(env) == reply.request_id:  # An answer to an abandoned request is ignored.
            del self._awaited[env]
            self._answers[env] = reply

    def _wait_until(self, is_done: Callable[[], bool], timeout_s: float) -> bool:
        ends_at = time.monotonic() + timeout_s
        while not is_done():
            if time.monotonic() >= ends_at:
                return False
            self._receive(POLL_S)
        return True

    def _request(self, env: int, method: str, arguments: tuple[object, ...], aside: bool) -> None:
        request_id = next(self._request_ids)
        self._awaited[env] = request_id
        send = self._send_aside if aside else self._send
        send(env, (method, arguments, request_id))

    def _can_be_asked(self, env: int, patience_s: float) -> bool:
        return env not in self._playing or time.monotonic() - self._playing[env] >= patience_s

    def _ask_each(self, method: str, arguments: Sequence[tuple[object, ...]], patience_s: float = 0) -> list[Any]:
        """Each env's result. An env whose step or reset has lasted `patience_s` is asked aside."""
        self._awaited = {}
        self._answers = {}
        while self._receive(0):
            pass

        def ask_the_rest() -> bool:
            self._look_for_hangs(time.monotonic())
            for env in self._envs:
                if env not in self._awaited and env not in self._answers and self._can_be_asked(env, patience_s):
                    self._request(env, method, arguments[env], aside=env in self._playing)
            return len(self._answers) == len(self._envs)

        timeout_s = patience_s + self._long_timeout_s
        if not self._wait_until(ask_the_rest, timeout_s):
            late = next(env for env in self._envs if env not in self._answers)
            raise EnvFaultError(f"The {method} of {self._name(late)} took more than {timeout_s:g} s.")
        for env in self._envs:
            if error := self._answers[env].error:
                error.add_note(f"It was raised by {self._name(env)}.")
                raise error
        return [self._answers[env].value for env in self._envs]

    def _settings_by_env(self, setting: Setting, worker_index: int) -> list[Setting]:
        with explaining_resumed(setting):
            values = setting.share(worker_index, len(self._envs))
        return [setting._replace(value=[value], num_workers=1) for value in values]

    def serve(self, request: EnvRequest, worker_index: int) -> list[object]:
        requests: Sequence[EnvRequest] = [request] * len(self._envs)
        if isinstance(request, Setting):
            requests = self._settings_by_env(request, worker_index)
        answers = self._ask_each("serve", [(own,) for own in requests], self._patience_s)
        return [value for answer in answers for value in answer]

    def read_statistics(self) -> Statistics:
        """Does not wait for a step to end, since any thread may read the wrappers' statistics."""
        joined: dict[str, list[Moments]] = {}
        if self.normalises:
            for statistics in self._ask_each("read_statistics", [()] * len(self._envs)):
                for kind, moments in statistics.items():
                    joined.setdefault(kind, []).extend(moments)
        return joined

    def _statistics_by_env(self, statistics: Statistics) -> list[Statistics]:
        """If there are more envs than moments, the envs take the moments in turn."""
        given = {kind: moments for kind, moments in statistics.items() if moments}
        return [{kind: [moments[env % len(moments)]] for kind, moments in given.items()} for env in self._envs]

    def load_statistics(self, statistics: Statistics, frozen: bool) -> None:
        if self.normalises:
            self._ask_each("load_statistics", [(own, frozen) for own in self._statistics_by_env(statistics)])

    def set_context(self, context: WorkerContext) -> None:
        if context != self._context:
            self._context = context
            self._ask_each("set_context", [(context,)] * len(self._envs))

    def close(self) -> None:
        """It closes every env that it can, and then raises the first error of an env's `close`."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self._close_envs()
        finally:
            self._release()
        for env, answer in sorted(self._answers.items()):
            if answer.error:
                answer.error.add_note(f"It was raised by {self._name(env)}.")
                raise answer.error

    def _unfinished(self) -> Collection[int]:
        """The envs that are being made, or are serving a request that was given up."""
        return self._awaited.keys()

    def _close_envs(self) -> None:
        def are_all_still() -> bool:
            return not self._unfinished() and all(self._can_be_asked(env, self._patience_s) for env in self._playing)

        self._wait_until(are_all_still, _LAST_STEP_S)
        stuck = set(self._unfinished())
        if not self._may_close_in_step():
            stuck.update(self._playing)
        self._awaited = {}
        self._answers = {}
        for env in self._envs:
            # A stuck env closes by itself if it ever returns.
            self._request(env, "close", (), aside=env in self._playing and env not in stuck)
        in_step = set(self._playing)
        # `close()` may itself wait for the step.
        self._wait_until(lambda: self._awaited.keys() <= stuck | in_step, _CLOSE_S)
        self._wait_until(lambda: self._awaited.keys() <= stuck, _LAST_STEP_S)
        for env in self._awaited:
            logger.warning("Left %s behind, since it did not close in time.", self._name(env))
