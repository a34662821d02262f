"""One env, on its own thread or in its own process, and the commands that it answers there."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeAlias

from headrace.core.nest import Nest
from headrace.core.process.context import WorkerContext
from headrace.workers.envs import making
from headrace.workers.envs.access import EnvAccess, EnvRequest
from headrace.workers.envs.adapters import adapter_for, describe_env
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.envs.interfaces import News
from headrace.workers.envs.wrapper_statistics import Statistics

Command: TypeAlias = tuple[str, tuple[Any, ...], int]
"""A method of `EnvHost`, its arguments, and an id for the answer. It is a plain tuple, which pickles fastest."""
STEP_OR_RESET = 0
"""The id of every step and reset."""


class Answer(NamedTuple):
    """The answer to a command, except that a step or reset that went well is answered with its bare `News`."""

    request_id: int
    value: Any = None
    error: Exception | None = None


Reply: TypeAlias = News | Answer


class EnvRecipe(NamedTuple):
    """All that it takes to make one of a worker's envs."""

    env: making.EnvLike
    env_stepping: str
    include_state: bool


class Description(NamedTuple):
    info: EnvInfo
    normalises: bool


class EnvHost:
    """`make` comes first. While a step or reset waits, another thread may run the other commands."""

    def __init__(self, recipe: Callable[[], EnvRecipe], context: WorkerContext) -> None:
        self._recipe = recipe
        self.context = context
        self.normalises = False
        self._cleanup = ExitStack()
        self._cleanup_lock = threading.Lock()

    def run(self, command: Command) -> Reply:
        """The caller sees to it that `worker_context()` gives `context`."""
        name, arguments, request_id = command
        try:
            value = getattr(self, name)(*arguments)
        except Exception as error:
            return Answer(request_id, error=error)
        except BaseException as error:  # Such as `sys.exit()`. It must not end the worker, nor go unanswered.
            stopped = RuntimeError(f"The env raised {error!r}.")
            stopped.__cause__ = error
            return Answer(request_id, error=stopped)
        reply: Reply = value if request_id == STEP_OR_RESET else Answer(request_id, value)
        return reply

    def make(self, env_index: int) -> Description:
        recipe = self._recipe()
        env = making.make_single(recipe.env, env_index, recipe.env_stepping)
        # Ownership comes first, so that an env which another host has stays open.
        self._cleanup.enter_context(closing(making.Ownership([env])))
        self._cleanup.callback(env.close)
        self._adapter = adapter_for(env, recipe.include_state)
        self._access = EnvAccess([env])
        self.normalises = bool(self._access.normalisers)
        return Description(describe_env(env, 1), self.normalises)

    def reset(self, seed: int | None) -> News:
        return self._adapter.reset(seed)

    def step(self, actions: Nest) -> News:
        return self._adapter.step(actions)

    def serve(self, request: EnvRequest) -> list[object]:
        return self._access.serve(request, 0)

    def read_statistics(self) -> Statistics:
        return self._access.normalisers.read()

    def load_statistics(self, statistics: Statistics, frozen: bool) -> None:
        self._access.normalisers.load(statistics, frozen=frozen)

    def set_context(self, context: WorkerContext) -> None:
        self.context = context

    def close(self) -> None:
        with self._cleanup_lock:
            cleanup = self._cleanup.pop_all()
        cleanup.close()
