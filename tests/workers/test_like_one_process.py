"""What works with num_workers=0 works with workers."""

import signal
import threading
import time

import pytest

from headrace.core.process.deadline import run_within
from tests.support import run_script

pytestmark = pytest.mark.slow

SCRIPT = """
    import signal, sys, threading
    import ale_py, gymnasium as gym, numpy as np
    import headrace
    from headrace.testing import CountingEnv

    sys.path.append("elsewhere")
    import by_import

    class InScript(CountingEnv):
        pass

    class Locked(CountingEnv):
        lock = threading.Lock()

    gym.register("ByName-v0", "__main__:InScript")
    gym.register("ByClass-v0", InScript)
    gym.register("Locked-v0", Locked)

    def maker(scratch):
        def make():
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            scratch[0] += 1
            for name in ("ALE/Pong-v5", "ByName-v0", "ByClass-v0"):
                gym.make(name).close()
            try:
                gym.make("Locked-v0")
            except ValueError as error:
                assert "could not be sent to a worker" in str(error)
            return gym.make("ByImport-v0")
        return make

    class InPlace(by_import.Base):
        def __init__(self):
            self.w = np.zeros(1000)

        def set_weights(self, weights):
            self.w[:] = weights

        def compute_actions(self, obs, state, **options):
            return np.zeros(len(obs), int), (), {"w": self.w[: len(obs)]}

    options = dict(train_batch_size=50, max_worker_restarts=0)
    for more in (dict(num_workers=0), dict(num_workers=1), dict(num_workers=1, inference="central")):
        with headrace.sample_stream(maker(np.zeros(1000)), InPlace(), **options, **more) as stream:
            print("weights", set(stream.next_batch(timeout=100)["w"].tolist()))
"""
MODULE = """
import gymnasium, numpy
from headrace.testing import CountingEnv

gymnasium.register("ByImport-v0", "by_import:CountingEnv")

class Base:
    def get_weights(self):
        return numpy.full(1000, 7.0)
"""


def test_workers_find_the_envs_paths_and_writable_arrays_of_the_script(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "by_import.py").write_text(MODULE)
    assert run_script(tmp_path, SCRIPT).count("weights {7.0}") == 3


@pytest.mark.parametrize("on_main", [True, False])
def test_a_call_that_never_returns_is_given_up_on_any_thread(on_main):
    release, threads = threading.Event(), []

    def stubborn():
        threads.append(threading.current_thread())
        while not release.is_set():
            try:
                time.sleep(0.01)
            except Exception:
                continue

    if on_main:
        run_within(stubborn, 0.1)
    else:
        (thread := threading.Thread(target=run_within, args=(stubborn, 0.1))).start()
        thread.join()
    release.set()
    assert (threads == [threading.main_thread()]) is on_main
    assert signal.getsignal(signal.SIGURG) is signal.SIG_DFL
