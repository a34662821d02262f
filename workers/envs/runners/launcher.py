"""Starts and ends the processes of one worker's envs, and ends them all once the worker is gone.

    worker ── keeper ── launcher ── an env's process ── any that the env starts

A worker has Ray's threads, so it must not fork. The launcher is a new Python, which imports NumPy and Gymnasium once
and forks a process for each env. Each of those leads a process group, which is ended as a whole. The keeper only waits:
Ray kills the children of an actor that it ends, and the launcher has to outlive that.
"""

import gc
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress

from headrace.core.errors import EnvFaultError

_PROGRAM = """
import json, os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
link, sys.path[:] = json.loads(sys.argv.pop())
if os.fork():
    os.close(link)
    os.wait()
    os._exit(0)
os.setsid()
from headrace.workers.envs.runners import env_process, launcher
env_process.main(*launcher.serve(link))
"""
_NUMBER = struct.Struct("<q")
"""A request is `_START` with the new process's files, or the id of a process to end. The answer is an id or status."""
_START = 0
_UNKNOWN_STATUS = 1 << 16
_MOST_FILES = 8
_ANSWER_S = 300.0
_EXIT_S = 2.0
LAST_WORDS_S = 1.0
"""How long an env has to close once its worker is gone."""

_links: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def kept_from_forks(link: socket.socket) -> socket.socket:
    """The end of a socket tells that a process is gone, but only if no fork of that process holds it open."""
    _links.add(link)
    return link


def _close_links() -> None:
    for link in list(_links):
        link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_links)


class Launcher:
    """The worker's handle on its launcher process."""

    def __init__(self) -> None:
        self._link, theirs = map(kept_from_forks, socket.socketpair())
        self._link.settimeout(_ANSWER_S)
        self._num_unanswered = 0
        with theirs:
            arguments = json.dumps([theirs.fileno(), list(map(str, sys.path))])
            # A session of its own spares it the terminal's Ctrl-C, which is the learner's to act on.
            # It is unbuffered, since what an env prints just before it crashes is what one wants to read.
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _PROGRAM, arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _ask(self, request: int, files: Sequence[int] = ()) -> int:
        try:
            socket.send_fds(self._link, [_NUMBER.pack(request)], files)
            self._num_unanswered += 1  # More than one only after an interrupt.
            while self._num_unanswered:
                answer: int = _NUMBER.unpack(self._link.recv(_NUMBER.size))[0]
                self._num_unanswered -= 1
        except (OSError, struct.error) as error:
            raise EnvFaultError("The process that starts this worker's envs is gone, or does not answer.") from error
        return answer

    def start(self, files: Sequence[int]) -> int:
        """The id of a new process, which runs `env_process.main` on these files."""
        return self._ask(_START, files)

    def end(self, pid: int) -> str:
        """Kills the process with its group, and says how it ended. Call it once, also for a process that has died."""
        status = self._ask(pid)
        if status == _UNKNOWN_STATUS:
            return "stopped answering"
        if status >= 0:
            return f"exited with status {status}"
        return f"died of signal {-status} ({signal.strsignal(-status)})"

    def close(self) -> None:
        """Returns once the processes that are left have exited, or have been killed."""
        self._link.close()
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(LAST_WORDS_S + 2 * _EXIT_S)


def serve(link_fd: int) -> list[int]:
    """Runs the launcher. It returns only in each newly forked process, with that process's files."""
    link = socket.socket(fileno=link_fd)
    link.setblocking(True)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The actors of the embedded Ray block some signals.
    gc.freeze()  # Else each fork's first collection would copy the pages that all could share.
    children: set[int] = set()
    """No child is reaped before `_end`, so that its id cannot come to mean another process."""
    is_launcher = True
    try:
        while True:
            request, files, _, _ = socket.recv_fds(link, _NUMBER.size, _MOST_FILES)
            if not request:
                break
            (pid,) = _NUMBER.unpack(request)
            if pid != _START:
                children.remove(pid)
                link.sendall(_NUMBER.pack(_end(pid)))
            elif pid := os.fork():
                children.add(pid)
                for file in files:
                    os.close(file)
                link.sendall(_NUMBER.pack(pid))
            else:
                is_launcher = False
                link.close()
                os.setpgid(0, 0)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                return files
    except ConnectionError:
        pass  # The worker has died in the middle of a request.
    finally:
        if is_launcher:
            _end_all(children)
    os._exit(0)


def _kill(pid: int) -> None:
    for kill in (os.kill, os.killpg):  # A process that has only just been forked has no group yet.
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
            kill(pid, signal.SIGKILL)


def _end(pid: int) -> int:
    _kill(pid)
    ends_at = time.monotonic() + _EXIT_S
    while time.monotonic() < ends_at:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.001)
    return _UNKNOWN_STATUS


def _end_all(children: set[int]) -> None:
    if children:
        time.sleep(LAST_WORDS_S)
    for pid in children:
        _kill(pid)
    for pid in children:
        _end(pid)
