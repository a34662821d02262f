"""`env_stepping="threads"`: each env lives on a thread of its own."""

import math
import threading
import weakref
from contextlib import ExitStack
from queue import Empty, SimpleQueue

from headrace.core.process.context import WorkerContext, entered
from headrace.workers.envs.runners.host import Command, EnvHost, EnvRecipe, Reply
from headrace.workers.envs.runners.runner import ConcurrentRunner


def _live(
    env: int, host: EnvHost, commands: SimpleQueue[Command | None], replies: SimpleQueue[tuple[int, Reply]]
) -> None:
    context = None
    with ExitStack() as in_context:
        while command := commands.get():
            if host.context is not context:  # Not at every step, where it would cost as much as all else here.
                context = host.context
                in_context.close()
                in_context.enter_context(entered(context))
            replies.put((env, host.run(command)))


def _run_aside(env: int, host: EnvHost, command: Command, replies: SimpleQueue[tuple[int, Reply]]) -> None:
    with entered(host.context):
        replies.put((env, host.run(command)))


def _stop(queues: list[SimpleQueue[Command | None]]) -> None:
    for commands in queues:
        commands.put(None)


class ThreadRunner(ConcurrentRunner):
    """Nothing can end a thread, so an env that raises or hangs costs its worker."""

    def __init__(self, recipe: EnvRecipe, num_envs: int, context: WorkerContext, timeout_s: float | None) -> None:
        super().__init__(num_envs, context, timeout_s)
        self._hosts = [EnvHost(lambda: recipe, context) for _ in self._envs]
        # One command at a time bounds both kinds of queue.
        self._commands: list[SimpleQueue[Command | None]] = [SimpleQueue() for _ in self._envs]
        self._replies: SimpleQueue[tuple[int, Reply]] = SimpleQueue()
        self._stop_threads = weakref.finalize(self, _stop, self._commands)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for env in self._envs:
                arguments = (env, self._hosts[env], self._commands[env], self._replies)
                threading.Thread(target=_live, args=arguments, name=f"headrace-env-{env}", daemon=True).start()
            self._make_envs()
            on_failure.pop_all()

    def _send(self, env: int, command: Command) -> None:
        self._commands[env].put(command)

    def _send_aside(self, env: int, command: Command) -> None:
        """On a new thread, since the command may wait for the step too."""
        arguments = (env, self._hosts[env], command, self._replies)
        threading.Thread(target=_run_aside, args=arguments, name=f"headrace-env-{env}-aside", daemon=True).start()

    def _receive(self, timeout_s: float) -> bool:
        replies = self._replies
        try:
            self._take(*replies.get(timeout=timeout_s))
        except Empty:
            return False
        while not replies.empty():
            self._take(*replies.get())
        return True

    def _on_fault(self, env: int, error: Exception) -> None:
        del self._playing[env]
        self._errors.append(error)

    def _on_hang(self, env: int, error: Exception) -> None:
        """The env stays busy, so each `ready` raises until it returns."""
        if not self._errors:
            self._errors.append(error)

    def _may_close_in_step(self) -> bool:
        """An env that waits for a client must give up its socket. Any other may be bound to its thread."""
        return self._timeout_s == math.inf

    def _release(self) -> None:
        self._stop_threads()
