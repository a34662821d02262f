"""Ends the embedded Ray's agents once their raylet has died, as it does with a learner that is killed.

Left alone, they stay to report that death to a GCS that is gone too.
"""

import importlib
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

# Its arguments are pidfds, which unlike process ids can never come to mean another process.
_PROGRAM = """
import select, signal, sys
raylet, *agents = map(int, sys.argv[1:])
waiting = select.poll()
waiting.register(raylet, select.POLLIN)
waiting.poll()
for agent in agents:
    try:
        signal.pidfd_send_signal(agent, signal.SIGKILL)
    except ProcessLookupError:
        pass
"""
_END_S = 2.0

_no_fork = threading.RLock()
"""`Popen` waits until a pipe has closed. A child that another thread forks meanwhile would keep it open for life."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_no_fork.release)


class AgentReaper:
    """A small process that waits for the raylet's end. It needs Linux 5.3, and elsewhere does nothing."""

    def __init__(self, raylet_pid: int) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if not hasattr(os, "pidfd_open"):
            return
        pids = [raylet_pid, *_agents_of(raylet_pid)]
        with _no_fork, ExitStack() as cleanup:
            handles = []
            for pid in pids:
                try:
                    handles.append(os.pidfd_open(pid))
                except OSError:  # The kernel or a sandbox lacks the call, or Ray has failed already.
                    return
                cleanup.callback(os.close, handles[-1])
            command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *map(str, handles)]
            # A session of its own spares it the signals for the learner's process group.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=handles, start_new_session=True
            )

    def close(self) -> None:
        """Call it once Ray has been shut down."""
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_END_S)
            self._process.kill()
            self._process.wait(_END_S)


def _agents_of(raylet_pid: int) -> list[int]:
    psutil = importlib.import_module("psutil")  # Ray brings its own.
    agents = []
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(raylet_pid).children():
            with suppress(psutil.NoSuchProcess):
                if _is_agent(child.cmdline()):
                    agents.append(child.pid)
    return agents


def _is_agent(command: list[str]) -> bool:
    """An agent is known by its script, until it gives its process a title such as `ray::DashboardAgent`."""
    return any(word.strip().endswith(("Agent", "dashboard/agent.py", "agent/main.py")) for word in command)
