"""The life of one env's process. It imports neither Ray nor torch, unless the env does."""

import math
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from headrace.core.errors import OptionError
from headrace.core.process import pickling
from headrace.core.process.context import WorkerContext, set_for_process
from headrace.core.process.seeds import seed_global_generators
from headrace.workers.envs import registry
from headrace.workers.envs.info_keys import DEEPEST_INFO
from headrace.workers.envs.interfaces import News
from headrace.workers.envs.runners.channel import EnvChannel
from headrace.workers.envs.runners.host import STEP_OR_RESET, Answer, Description, EnvHost, EnvRecipe, Reply
from headrace.workers.envs.runners.launcher import LAST_WORDS_S, kept_from_forks

STATISTICS = -1
"""The id of the answers that a normalising env gives unasked, so that its statistics outlive it."""
_STATISTICS_EVERY_S = 1.0
_links: list[socket.socket] = []
"""Keeps the sockets open while the `atexit` functions run, since the worker kills the process once they close."""


class Start(NamedTuple):
    """The first message to a process."""

    recipe: bytes
    specs: Mapping[str, bytes]
    """The envs that are registered in the worker."""
    context: WorkerContext
    entropy: Sequence[int] | None
    """Seeds the global generators."""


class _Host(EnvHost):
    def __init__(self, start: Start) -> None:
        super().__init__(self._load_recipe, start.context)
        self._start = start
        set_for_process(start.context)

    def _load_recipe(self) -> EnvRecipe:
        registry.install_lazily(self._start.specs)
        try:
            recipe: EnvRecipe = pickle.loads(self._start.recipe)
        except Exception as error:
            raise OptionError(
                f"With env_stepping='processes', a new process must be able to load env: {error!r}"
            ) from error
        registry.load_spec_of(recipe.env)
        seed_global_generators(self._start.entropy, 0)  # After the imports, which may have seeded all processes alike.
        return recipe

    def make(self, env_index: int) -> Description:
        description = super().make(env_index)
        seed_global_generators(self._start.entropy, 1)  # The constructor may have seeded them, or imported torch.
        return description

    def set_context(self, context: WorkerContext) -> None:
        super().set_context(context)
        set_for_process(context)


def _messages(channel: EnvChannel) -> Iterator[Any]:
    """Yields the worker's messages, until the worker closes its end or dies."""
    with suppress(EOFError):
        while True:
            for load in channel.read():
                yield load()


def _answer(host: EnvHost, command: tuple[str, Any, int]) -> Reply:
    """The arguments of a request come as a pickle of their own, so that a failure to load them has an answer."""
    name, arguments, request_id = command
    if isinstance(arguments, bytes):
        try:
            arguments = pickle.loads(arguments)
        except Exception as error:
            return Answer(request_id, error=error)
    return host.run((name, arguments, request_id))


def _packed(channel: EnvChannel, reply: Reply) -> bytes:
    if isinstance(reply, Answer):
        return channel.pack_anything(_portable_answer(reply))
    try:
        return channel.pack(tuple(reply))
    except Exception:
        pass  # Most likely an info holds something odd, which no column could hold either.
    try:
        return channel.pack_anything(tuple(reply._replace(infos=[_portable_info(info) for info in reply.infos])))
    except Exception as error:
        refusal = OptionError(f"With env_stepping='processes', what an env returns must be picklable: {error!r}")
        return _packed(channel, Answer(STEP_OR_RESET, error=refusal))


def _portable_info(info: object, depth: int = 0) -> object:
    """The info with None for each value that cannot be pickled."""
    if isinstance(info, Mapping):
        items = info.items() if depth <= DEEPEST_INFO else ()
        return {key: _portable_info(value, depth + 1) for key, value in items if value is not info}
    try:
        pickling.dumps(info)
    except Exception:
        return None
    return info


def _portable_answer(answer: Answer) -> Answer:
    """An answer that is sure to load: the value becomes a pickle of its own, and an error gets its traceback."""
    error = answer.error
    if error is None:
        try:
            return answer._replace(value=pickling.dumps(answer.value))
        except Exception as failure:
            error = failure
    return Answer(answer.request_id, error=pickling.PickledError.of(error).load("the env's process"))


def _serve_aside(host: EnvHost, channel: EnvChannel) -> None:
    with suppress(ConnectionError):
        for command in _messages(channel):
            channel.write(_packed(channel, _answer(host, command)))
    # The worker is gone. The launcher ends this process's group then, unless it was killed too.
    time.sleep(2 * LAST_WORDS_S)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(link_fd: int, aside_fd: int, memory_fd: int) -> None:
    for fd in (link_fd, aside_fd, memory_fd):
        os.set_inheritable(fd, False)
    memory = open(memory_fd, "r+b", buffering=0)  # noqa: SIM115
    channel = EnvChannel(_link(link_fd), memory, writes_memory=True)
    messages = _messages(channel)
    start = next(messages, None)
    if start is None:
        return
    host = _Host(start)
    aside = EnvChannel(_link(aside_fd))
    threading.Thread(target=_serve_aside, args=(host, aside), name="headrace-env-aside", daemon=True).start()
    told_at = -math.inf
    with suppress(ConnectionError):
        for command in messages:
            reply = _answer(host, command)
            if host.normalises and isinstance(reply, News) and time.monotonic() - told_at > _STATISTICS_EVERY_S:
                told_at = time.monotonic()
                channel.write(_packed(channel, host.run(("read_statistics", (), STATISTICS))))
            channel.write(_packed(channel, reply))
            if command[0] == "close":
                return
    host.close()


def _link(fd: int) -> socket.socket:
    link = kept_from_forks(socket.socket(fileno=fd))
    link.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
    _links.append(link)
    return link
