"""`env_stepping="processes"`: each env lives in a process of its own, and one that fails is replaced."""

import errno
import logging
import math
import os
import pickle
import select
import signal
import socket
import time
import traceback
import weakref
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace.core.errors import BatchError, EnvFaultError, OptionError, OptionTypeError
from headrace.core.process import pickling
from headrace.core.process.context import WorkerContext
from headrace.workers.envs import registry
from headrace.workers.envs.access import EnvRequest, Setting, Undo
from headrace.workers.envs.interfaces import Ended, Lost, News
from headrace.workers.envs.runners.channel import EnvChannel, nameless_file
from headrace.workers.envs.runners.env_process import STATISTICS, Start
from headrace.workers.envs.runners.host import STEP_OR_RESET, Answer, Command, EnvRecipe
from headrace.workers.envs.runners.launcher import Launcher, kept_from_forks
from headrace.workers.envs.runners.runner import ConcurrentRunner
from headrace.workers.envs.wrapper_statistics import Statistics

logger = logging.getLogger("headrace")

MOST_LOSSES = 10
"""How many envs in a row may be lost at one index without progress. At the next loss the first error is raised."""
_REPEATED = (BatchError, OptionError, OptionTypeError)
"""The errors that a new env would raise again, so that replacing is of no use."""
_TOO_MANY_FILES = (
    "A worker keeps 4 files open for each of its {} envs' processes, and the system allows fewer. Raise `ulimit -n`, "
    "or use more workers with fewer envs."
)
_WRITE_S = 60.0
_LONGEST_POLL_S = 3600.0
_EXIT_S = 2.0


class _Process(NamedTuple):
    pid: int
    channel: EnvChannel
    aside: EnvChannel


@dataclass
class _History:
    """What is kept about one env index, across the envs that replace each other there."""

    num_started: int = 0
    num_losses: int = 0
    """The envs lost since one last ended an episode, or took `steps_of_progress`."""
    first_error: Exception | None = None
    """The error of the first of those losses."""
    num_steps: int = 0
    """The steps and resets of the present env."""
    statistics: Statistics = field(default_factory=dict)
    is_frozen: bool = False


@dataclass
class _Replacement:
    """Lasts from an env's loss until its successor has answered a step or reset with `Lost`."""

    reason: str
    commands: list[tuple[str, tuple[object, ...]]]
    """The commands still to be answered: close the old env if it lives, make a new one, and give it the old state."""
    request_id: int = STEP_OR_RESET
    """The id under which the first of `commands` was sent."""
    deadline: float = math.inf
    """When the first of `commands` must be answered."""

    @property
    def is_closing(self) -> bool:
        return bool(self.commands) and self.commands[0][0] == "close"


class _Settings(NamedTuple):
    """What `set_attr` has given the envs for one name."""

    by_env: list[Setting]
    earlier: "_Settings | None"
    """What an Undo goes back to."""


class ProcessRunner(ConcurrentRunner):
    """An env that crashes, raises or hangs answers with `Lost`, once a new one has been made and given the settings.

    An env has made progress once it has ended an episode, or taken `steps_of_progress`. That clears its index's losses.
    """

    def __init__(
        self,
        recipe: EnvRecipe,
        num_envs: int,
        context: WorkerContext,
        timeout_s: float | None,
        steps_of_progress: float = math.inf,
    ) -> None:
        super().__init__(num_envs, context, timeout_s)
        if not hasattr(os, "fork"):
            raise OptionError("env_stepping='processes' needs Linux or macOS. Use 'threads'.")
        self._recipe = _pickled(recipe, "env")
        self._steps_of_progress = steps_of_progress
        self._processes: dict[int, _Process] = {}
        self._histories = [_History() for _ in self._envs]
        self._replacements: dict[int, _Replacement] = {}
        self._to_report_lost: set[int] = set()
        """The envs whose step or reset is to be answered with `Lost`."""
        self._hung: set[int] = set()
        self._lost_in_request: set[int] = set()
        self._settings: dict[str, _Settings] = {}
        self._poll = select.poll()
        self._channels: dict[int, tuple[int, EnvChannel]] = {}
        """By file descriptor, each channel with its env."""
        self._is_made = False
        self._launcher = Launcher()
        self._let_go = weakref.finalize(self, _let_go, self._processes, self._launcher, os.getpid())
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._specs = registry.pickled_specs(pickling.dumps)
            self._start_all()
            self._make_envs()
            self._is_made = True
            on_failure.pop_all()

    def _start_all(self) -> None:
        try:
            for env in self._envs:
                self._start(env)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise OptionError(_TOO_MANY_FILES.format(len(self._envs))) from error

    def _start(self, env: int) -> None:
        history = self._histories[env]
        history.num_started += 1
        history.num_steps = 0
        with ExitStack() as theirs, ExitStack() as on_failure:
            memory = on_failure.enter_context(nameless_file())
            links = []
            files = []
            for _ in ("main", "aside"):
                ours, other = map(kept_from_forks, socket.socketpair())
                ours.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
                links.append(on_failure.enter_context(ours))
                files.append(theirs.enter_context(other).fileno())
            pid = self._launcher.start([*files, memory.fileno()])
            on_failure.pop_all()
        process = _Process(pid, EnvChannel(links[0], memory), EnvChannel(links[1]))
        self._processes[env] = process
        for channel in (process.channel, process.aside):
            self._channels[channel.fd] = env, channel
            self._poll.register(channel.fd, select.POLLIN)
        seed = self._context.seed
        entropy = None if seed is None else (seed, env, history.num_started)
        start = Start(self._recipe, self._specs, self._context, entropy)
        self._write(env, process.channel, EnvChannel.pack_anything(start))

    def _end(self, env: int) -> str:
        """Ends the env's process, and says how it ended."""
        process = self._processes.pop(env)
        self._hung.discard(env)
        with closing(process.channel), closing(process.aside):
            for channel in (process.channel, process.aside):
                del self._channels[channel.fd]
                self._poll.unregister(channel.fd)
            return self._launcher.end(process.pid)

    def _write(self, env: int, channel: EnvChannel, packed: bytes) -> None:
        try:
            channel.write(packed, _WRITE_S)
        except ConnectionError:
            pass  # The process has died, and `_receive` will find that.
        except TimeoutError:
            # The process has been stopped and has read half a message, so its channel cannot be used again.
            os.kill(self._processes[env].pid, signal.SIGKILL)

    def _play(self, env: int, command: Command) -> None:
        if env in self._processes and env not in self._replacements:
            super()._play(env, command)
            return
        self._to_report_lost.add(env)
        self._fill(env)
        self._report_if_replaced(env)

    def _send(self, env: int, command: Command) -> None:
        if process := self._processes.get(env):
            self._send_on(env, process.channel, command)
        else:
            self._take(env, Answer(command[2]))  # Only `close` comes here, and there is nothing to close.

    def _send_aside(self, env: int, command: Command) -> None:
        self._send_on(env, self._processes[env].aside, command)

    def _send_on(self, env: int, channel: EnvChannel, command: Command) -> None:
        name, arguments, request_id = command
        if request_id != STEP_OR_RESET:
            command = name, _pickled(arguments, "what call and set_attr are given"), request_id  # type: ignore[assignment]
        self._write(env, channel, channel.pack(command))

    def _receive(self, timeout_s: float) -> bool:
        events = self._poll.poll(1000 * min(timeout_s, _LONGEST_POLL_S))
        for fd, _ in events:
            env, channel = self._channels[fd]
            if not self._read(env, channel):
                break  # The other events may be about files that are closed by now, or are a new process's.
        return bool(events)

    def _read(self, env: int, channel: EnvChannel) -> bool:
        """Returns whether the process is still the env's."""
        process = self._processes[env]
        try:
            loaders = channel.read()
        except EOFError:
            self._lose(env, None)
            return False
        for load in loaders:
            try:
                message = load()
            except Exception as error:
                message = Answer(
                    STEP_OR_RESET, error=OptionError(f"What the env returned cannot be unpickled: {error!r}")
                )
            if type(message) is not tuple:
                self._take_answer(env, message)
            elif env in self._playing:  # News that comes after its time-out is ignored.
                self._take_news(env, News(*message))
            if self._processes.get(env) is not process:
                return False
        return True

    def _take_news(self, env: int, news: News) -> None:
        history = self._histories[env]
        history.num_steps += 1
        if history.num_losses and (history.num_steps > self._steps_of_progress or isinstance(news.event, Ended)):
            history.num_losses = 0
            history.first_error = None
        self._take(env, news)

    def _take_answer(self, env: int, answer: Answer) -> None:
        if not answer.error:
            try:
                answer = answer._replace(value=pickle.loads(answer.value))
            except Exception as error:
                answer = Answer(answer.request_id, error=error)
        replacement = self._replacements.get(env)
        if answer.request_id == STATISTICS and answer.error:
            self._errors.append(answer.error)
        elif answer.request_id == STATISTICS:
            self._histories[env].statistics = answer.value
        elif replacement and answer.request_id == replacement.request_id:
            self._go_on_replacing(env, answer)
        elif answer.request_id != STEP_OR_RESET or env in self._playing:
            self._take(env, answer)

    def _on_fault(self, env: int, error: Exception) -> None:
        if isinstance(error, _REPEATED) or self._is_closed:
            del self._playing[env]
            self._errors.append(error)
        else:
            self._lose(env, error)

    def _on_hang(self, env: int, error: Exception) -> None:
        self._hung.add(env)
        self._lose(env, error)

    def _look_for_hangs(self, now: float) -> None:
        super()._look_for_hangs(now)
        if self._replacements and any(now >= one.deadline for one in self._replacements.values()):
            while self._receive(0):
                pass
            for env, replacement in list(self._replacements.items()):
                if now >= replacement.deadline:
                    self._lose(
                        env, EnvFaultError(f"A new {self._name(env)} was not made in {self._long_timeout_s:g} s.")
                    )

    def _next_look(self) -> float:
        return min([super()._next_look(), *(replacement.deadline for replacement in self._replacements.values())])

    def _lose(self, env: int, error: Exception | None) -> None:
        """Gives up the env. `error` is None if its process has died."""
        replacement = self._replacements.get(env)
        if replacement and replacement.is_closing and not self._is_closed:
            self._go_on_replacing(env, Answer(replacement.request_id))
            return
        if error is None:
            how = self._end(env)
            error = EnvFaultError(f"The process of {self._name(env)} {how}.")
        self._replacements.pop(env, None)
        if self._playing.pop(env, None) is not None:
            self._add_position(env, error)
            self._to_report_lost.add(env)
        self._fail_request(env, error)
        if self._is_made and not self._is_closed:
            self._replace_or_give_up(env, error)

    def _fail_request(self, env: int, error: Exception) -> None:
        """A lost env's successor is asked in its place, but only once: the request may be what kills them."""
        request_id = self._awaited.get(env)
        if request_id is None:
            return
        if self._is_closed:
            self._take(env, Answer(request_id))
        elif env in self._lost_in_request or not self._is_made:
            self._take(env, Answer(request_id, error=error))
        else:
            self._lost_in_request.add(env)
            del self._awaited[env]

    def _replace_or_give_up(self, env: int, error: Exception) -> None:
        history = self._histories[env]
        history.num_losses += 1
        history.first_error = history.first_error or error
        reason = "".join(traceback.format_exception_only(error)).rstrip()
        if history.num_losses <= MOST_LOSSES and not isinstance(error, _REPEATED):
            logger.warning("Replacing %s, whose episode is lost. %s", self._name(env), reason)
            self._replace(env, reason, self._commands_for_new(env))
            return
        if not isinstance(error, _REPEATED):
            history.first_error.add_note(
                f"The {MOST_LOSSES} envs that replaced it failed too, the last with {error!r}."
            )
            error = history.first_error
        history.num_losses = 0
        history.first_error = None
        self._to_report_lost.discard(env)
        self._errors.append(error)
        self._answers.setdefault(env, Answer(STEP_OR_RESET, error=error))  # For a request that waits for the new env.
        self._replace(env, reason, [])

    def _fill(self, env: int) -> None:
        """Makes an env for an index that was given up. Such an index stays empty until it is next needed."""
        if env not in self._processes:
            self._replace(env, "The env before it failed.", self._commands_for_new(env))

    def _commands_for_new(self, env: int) -> list[tuple[str, tuple[object, ...]]]:
        history = self._histories[env]
        settings = [("serve", (settings.by_env[env],)) for settings in self._settings.values()]
        return [("make", (env,)), *settings, ("load_statistics", (history.statistics, history.is_frozen))]

    def _replace(self, env: int, reason: str, commands: list[tuple[str, tuple[object, ...]]]) -> None:
        """An old env that still lives may first close, to stop what it has started and to free its ports."""
        if env in self._processes:
            commands = [("close", ()), *commands]
        self._replacements[env] = _Replacement(reason, commands)
        self._send_next(env)

    def _send_next(self, env: int) -> None:
        replacement = self._replacements[env]
        replacement.deadline = math.inf
        if not replacement.commands:
            if env not in self._processes:
                del self._replacements[env]
            if env in self._to_report_lost:
                self._fill(env)
                self._report_if_replaced(env)
            return
        if env not in self._processes:
            self._start(env)
        replacement.request_id = next(self._request_ids)
        replacement.deadline = time.monotonic() + (_EXIT_S if replacement.is_closing else self._long_timeout_s)
        is_hung = replacement.is_closing and env in self._hung
        send = self._send_aside if is_hung else self._send
        send(env, (*replacement.commands[0], replacement.request_id))

    def _go_on_replacing(self, env: int, answer: Answer) -> None:
        replacement = self._replacements[env]
        error = answer.error
        if replacement.is_closing:
            self._end(env)
            if error:
                logger.warning("The close() of the lost %s raised %r.", self._name(env), error)
            error = None
        elif not error and replacement.commands[0][0] == "make":
            try:
                self._check_spaces(env, answer.value.info)
            except OptionError as refusal:
                error = refusal
        if self._is_closed:
            replacement.commands.clear()
        elif error:
            self._lose(env, error)
        else:
            del replacement.commands[0]
            self._send_next(env)

    def _report_if_replaced(self, env: int) -> None:
        replacement = self._replacements.get(env)
        if replacement and not replacement.commands and env in self._to_report_lost:
            del self._replacements[env]
            self._to_report_lost.remove(env)
            self._news.append((env, News((), [], (), (), (), (), event=Lost(replacement.reason))))

    def busy(self) -> Collection[int]:
        return [*super().busy(), *self._to_report_lost]

    def _unfinished(self) -> Collection[int]:
        return {*super()._unfinished(), *(env for env, new in self._replacements.items() if new.commands)}

    def _can_be_asked(self, env: int, patience_s: float) -> bool:
        self._fill(env)
        is_being_made = env in self._replacements and self._replacements[env].commands
        return not is_being_made and super()._can_be_asked(env, patience_s)

    def _ask_each(self, method: str, arguments: Sequence[tuple[object, ...]], patience_s: float = 0) -> list[Any]:
        self._lost_in_request.clear()
        return super()._ask_each(method, arguments, patience_s)

    def serve(self, request: EnvRequest, worker_index: int) -> list[object]:
        if isinstance(request, Undo):
            self._forget(request)
        answers = super().serve(request, worker_index)
        if isinstance(request, Setting):
            self._remember(request, worker_index)
        return answers

    def _remember(self, setting: Setting, worker_index: int) -> None:
        by_env = [own._replace(create=True) for own in self._settings_by_env(setting, worker_index)]
        earlier = self._settings.pop(setting.name, None)
        self._settings[setting.name] = _Settings(by_env, earlier and earlier._replace(earlier=None))

    def _forget(self, undo: Undo) -> None:
        settings = self._settings.get(undo.name)
        if settings and settings.by_env[0].setting_id == undo.setting_id:
            del self._settings[undo.name]
            if settings.earlier:
                self._settings[undo.name] = settings.earlier

    def read_statistics(self) -> Statistics:
        statistics = super().read_statistics()
        for history, own in zip(self._histories, self._statistics_by_env(statistics), strict=True):
            history.statistics = own
        return statistics

    def load_statistics(self, statistics: Statistics, frozen: bool) -> None:
        super().load_statistics(statistics, frozen)
        for history, own in zip(self._histories, self._statistics_by_env(statistics), strict=True):
            history.statistics = {**history.statistics, **own}
            history.is_frozen = frozen

    def _may_close_in_step(self) -> bool:
        """Its process is about to be killed, so this is its only chance to stop what it has started."""
        return True

    def _release(self) -> None:
        try:
            # A process that has closed its env exits by itself, after its `atexit` functions.
            self._wait_until(lambda: self._processes.keys() <= {*self._playing, *self._awaited}, _EXIT_S)
            for env in list(self._processes):
                self._end(env)
        finally:
            self._let_go()


def _let_go(processes: dict[int, _Process], launcher: Launcher, owner_pid: int) -> None:
    """Also runs for a runner that is dropped without `close()`. Its envs then close as if their worker had died."""
    for process in processes.values():
        process.channel.close()
        process.aside.close()
    if os.getpid() == owner_pid:
        launcher.close()


def _pickled(value: object, what: str) -> bytes:
    try:
        return pickling.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise OptionTypeError(f"With env_stepping='processes', {what} must be picklable: {error}") from error
