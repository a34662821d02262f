"""The reaper starts on Ray's thread, while the main thread runs the user's code."""

import os
import subprocess
import threading

import pytest

from headrace.cluster.reaper import AgentReaper


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="The reaper needs Linux.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_an_env_forks_meanwhile_does_not_hold_up_the_reapers_start(monkeypatch):
    has_pipe = threading.Event()
    has_forked = threading.Event()
    reapers = []
    pipe = os.pipe

    def slow_pipe():
        ends = pipe()
        has_pipe.set()
        has_forked.wait(0.2)
        return ends

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as raylet:
        monkeypatch.setattr(os, "pipe", slow_pipe)
        start = threading.Thread(target=lambda: reapers.append(AgentReaper(raylet.pid)))
        start.start()
        assert has_pipe.wait(20)
        child = os.fork()
        if not child:
            threading.Event().wait()
        has_forked.set()
        start.join(10)
        has_started = bool(reapers)
        os.kill(child, 9)
        os.waitpid(child, 0)
    start.join()
    reapers[0].close()
    assert has_started
