"""Envs that raise, crash and hang, and processes that must not be left behind."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import tracemalloc
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest

from headrace import (
    BatchError,
    OptionError,
    OptionTypeError,
    RolloutWorker,
    SampleTimeoutError,
    WorkerError,
    sample_stream,
    worker_context,
)
from headrace.testing import CountingEnv, CountingPolicy
from headrace.workers.envs.runners.processes import MOST_LOSSES
from tests.support import assert_no_counted_step_repeats, eventually, is_gone, read_until, run_script
from tests.workers.stepping.envs import LENGTHS, AlwaysFails, Odd, OldGym, Uneven, Waiting, assert_rows_are_right

ROOT = Path(__file__).parents[3]


def in_processes(env, policy=CountingPolicy, **options):
    defaults = {"num_workers": 0, "num_envs_per_worker": 2, "rollout_fragment_length": 7, "train_batch_size": 28}
    return sample_stream(env, policy, env_stepping="processes", **defaults | options)


def pids_of(stream):
    return [pid for pid, _ in stream.workers.call("place")]


def env_processes():
    """With their launchers."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "env_process" in "".join(process.cmdline()):
                found.add(process)
    return found


def sample_for_ever(worker):
    while True:
        worker.sample()


def test_on_threads_an_envs_exception_names_it_and_the_worker_goes_on(tmp_path):
    with RolloutWorker(partial(Uneven, tmp_path), CountingPolicy, 2, 7, env_stepping="threads") as worker:
        (tmp_path / "raise").touch()
        with pytest.raises(RuntimeError, match=r"(?s)on fire.*env [01] of worker 0"):
            sample_for_ever(worker)
        assert_rows_are_right(worker.sample())


@pytest.mark.slow
def test_a_thread_that_hangs_raises_and_blocks_neither_close_nor_exit(tmp_path):
    program = """
        import threading, headrace, headrace.testing
        class Hanging(headrace.testing.CountingEnv):
            def reset(self, **options):
                threading.Event().wait()
        try:
            with headrace.RolloutWorker(Hanging, env_stepping="threads", env_timeout_s=0.2) as worker:
                worker.sample()
        except headrace.WorkerError as error:
            print(error)
    """
    assert "env 0 of worker 0 took more than env_timeout_s=0.2" in run_script(tmp_path, program)


def test_on_threads_one_env_object_cannot_serve_twice():
    env = Uneven()
    with pytest.raises(OptionError, match="same environment object twice"):
        RolloutWorker(lambda: env, num_envs=2, env_stepping="threads")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raise", "on fire"),
        ("exit", "exited with status 7"),
        pytest.param("hang", "env_timeout_s=3", marks=pytest.mark.slow),
    ],
)
def test_an_env_that_fails_costs_only_its_episode(fault, reason, tmp_path, caplog):
    options = {"info_keys": ["pid", "level"], "env_timeout_s": 3 if fault == "hang" else 180}
    with in_processes(partial(Uneven, tmp_path), **options) as stream:
        stream.workers.set_attr("level", [4, 5])
        before = pids_of(stream)
        (tmp_path / "closed").unlink()
        (tmp_path / fault).touch()
        batches = read_until(stream, lambda batches: set(batches[-1]["info"]["pid"]) - set(before))
        after = pids_of(stream)
        assert stream.workers.get_attr("level") == [4, 5]
        assert (tmp_path / "closed").exists() == (fault != "exit")
        episodes = stream.pop_episodes()
    assert sum(old == new for old, new in zip(before, after, strict=True)) == 1
    assert all(map(is_gone, before + after))
    assert reason in caplog.text and caplog.text.count("Replacing env") == 1
    assert {one.length for one in episodes} <= set(LENGTHS)
    assert_no_counted_step_repeats(batches)
    for batch in batches:
        assert_rows_are_right(batch, may_be_cut=True)
        assert set(batch["info"]["level"]) <= {4, 5}


@pytest.mark.parametrize("options", [{}, {"max_policy_lag": 0}, {"batch_mode": "episodes", "group_size": 2}], ids=str)
def test_rows_stay_right_when_envs_are_killed_at_any_moment(options):
    batches = []
    with in_processes(Uneven, info_keys=["pid"], broadcast_interval=1, **options) as stream:
        for turn in range(4):
            before = pids_of(stream)
            os.kill(before[turn % 2], signal.SIGKILL)
            for batch in stream:
                batches.append(batch)
                if set(batch["info"]["pid"]) - set(
                    before + [pid for old in batches[:-1] for pid in old["info"]["pid"]]
                ):
                    break
    for batch in batches:
        assert_rows_are_right(batch, may_be_cut=not options.get("group_size"))


@pytest.mark.parametrize("batch_mode", ["unrolls", "episodes"])
def test_an_episode_that_was_lost_is_not_among_those_that_were_asked_for(batch_mode, tmp_path):
    env = partial(Uneven, tmp_path)
    with RolloutWorker(env, CountingPolicy, 3, 2, env_stepping="processes", batch_mode=batch_mode) as worker:
        worker.sample()
        (tmp_path / "exit").touch()
        batch = worker.sample(num_episodes=2)
    assert not (tmp_path / "exit").exists()
    assert batch["t"].tolist() == [0, 1, 2, 3, 4] * 2 and batch["terminateds"].sum() == 2


def test_a_quick_envs_rows_do_not_pile_up_while_a_slow_envs_episode_is_awaited():
    has_played_long = threading.Event()

    class Large(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1, (100_000,), np.uint8)
        action_space = gymnasium.spaces.Discrete(2)

        def __init__(self):
            self.is_slow = worker_context().env_index == 0
            self.num_steps = 0

        def reset(self, **options):
            assert not self.is_slow or has_played_long.wait(120)
            return np.zeros(100_000, np.uint8), {}

        def step(self, action):
            self.num_steps += 1
            if self.num_steps == 500:
                has_played_long.set()
            return np.zeros(100_000, np.uint8), 0.0, self.num_steps % 2 == 0, False, {}

    with RolloutWorker(Large, None, 2, 2, env_stepping="threads") as worker:
        tracemalloc.start()
        try:
            batch = worker.sample(num_episodes=2)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert batch["t"].tolist() == [0, 1, 0, 1]
    assert peak < 250 * 100_000


def test_a_call_reaches_the_successor_of_an_env_that_was_killed_with_its_settings_and_statistics():
    with in_processes(lambda: gymnasium.wrappers.NormalizeReward(Uneven()), num_envs_per_worker=1) as stream:
        stream.workers.set_attr("level", 3)
        stream.next_batch()
        stream.workers.as_fleet().saved_settings()
        count = stream.workers.get_attr("return_rms")[0].count
        os.kill(pids_of(stream)[0], signal.SIGKILL)
        assert stream.workers.get_attr("level") == [3]
        assert count - 1.5 < stream.workers.get_attr("return_rms")[0].count <= count


def test_the_first_error_is_raised_once_the_replacements_have_failed_too(caplog):
    with RolloutWorker(AlwaysFails, env_stepping="processes") as worker, pytest.raises(KeyError) as raised:
        worker.sample()
    assert caplog.text.count("Replacing env") == MOST_LOSSES
    assert str(raised.value) in caplog.records[0].message and "in step" in "".join(raised.value.__notes__)


@pytest.mark.slow
def test_envs_that_fail_now_and_then_are_replaced_without_end(tmp_path, caplog):
    with in_processes(partial(Uneven, tmp_path, 0), num_envs_per_worker=1, train_batch_size=7) as stream:
        while caplog.text.count("Replacing env") <= MOST_LOSSES + 1:
            read_until(stream, lambda batches: len(batches) == 3)
            (tmp_path / "exit").touch()
            read_until(stream, lambda batches: not (tmp_path / "exit").exists())
        assert_rows_are_right(stream.next_batch(), may_be_cut=True)


def test_an_error_that_a_new_env_would_repeat_is_raised_at_once(caplog):
    with RolloutWorker(OldGym, env_stepping="processes") as worker, pytest.raises(BatchError, match="Shimmy"):
        worker.sample()
    assert "Replacing" not in caplog.text


def test_a_constructor_that_fails_leaves_no_process():
    before = env_processes()
    with pytest.raises(ZeroDivisionError):
        RolloutWorker(lambda: 1 / 0, num_envs=2, env_stepping="processes")
    with pytest.raises(WorkerError, match="exited with status 3"):
        RolloutWorker(lambda: os._exit(3), num_envs=2, env_stepping="processes")
    lock = threading.Lock()
    with pytest.raises(OptionTypeError, match="env must be picklable"):
        RolloutWorker(lambda: lock and Uneven(), env_stepping="processes")
    eventually(lambda: env_processes() <= before)


@pytest.mark.parametrize("has_lock", [False, True])
def test_large_and_odd_values_arrive_whole(has_lock):
    with RolloutWorker(partial(Odd, has_lock), None, 2, 3, env_stepping="processes", info_keys=["t"]) as worker:
        batch = worker.sample()
    assert (batch["t"] == batch["obs"]["frame"].T).all() and list(batch["obs"]["name"]) == list(map(str, batch["t"]))
    assert (batch["rewards"] == batch["actions"][:, -1]).all() and (batch["info"]["t"] == batch["t"] + 1).all()


@pytest.mark.parametrize(
    "num_workers", [pytest.param(0, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.hosts)]
)
def test_a_script_without_a_guard_runs_its_own_ids_in_light_processes(num_workers, tmp_path):
    program = f"""
        import multiprocessing, os, sys
        import gymnasium, headrace, headrace.testing
        vars(os).pop("memfd_create", None)  # As in conda's Pythons.
        print("began")

        class Mine(headrace.testing.CountingEnv):
            def imported(self):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    return pool.apply(abs, [-1]), sorted(sys.modules.keys() & {{"ray", "torch", "sqlite3"}})

        import sqlite3
        gymnasium.register("Unused-v0", sqlite3.connect)
        gymnasium.register("Mine-v0", "__main__:Mine")
        for env in ("Mine-v0", lambda: gymnasium.make("Mine-v0")):
            with headrace.sample_stream(env, num_workers={num_workers}, env_stepping="processes") as stream:
                print(stream.next_batch().count, stream.workers.call("imported"))
    """
    assert run_script(tmp_path, program).splitlines() == ["began", "500 [(1, [])]", "500 [(1, [])]"]


STUCK = """
    import ctypes, os, subprocess, sys, time
    import headrace, headrace.testing

    class Stuck(headrace.testing.CountingEnv):
        def step(self, action):
            simulator = subprocess.Popen(["sleep", "300"])
            print(os.getpid(), simulator.pid, flush=True)
            ctypes.PyDLL(None).sleep(300)  # It holds the GIL.

    worker = headrace.RolloutWorker(Stuck, env_stepping="processes")
    if (bystander := os.fork()) == 0:  # As a DataLoader's process, it has a copy of the worker's files.
        time.sleep(300)
    print(bystander, flush=True)
    worker.sample()
"""


@pytest.mark.parametrize("with_children", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_process_or_shared_memory_outlives_a_worker_that_is_killed(with_children):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(STUCK)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        bystander = psutil.Process(int(worker.stdout.readline()))
        try:
            env, simulator = map(int, worker.stdout.readline().split())
            family = psutil.Process(worker.pid).children(recursive=True)
            assert {env, simulator} <= {process.pid for process in family}
            shared = [one.path for one in psutil.Process(env).memory_maps() if one.path.startswith("/dev/shm")]
            for child in psutil.Process(worker.pid).children() if with_children else ():
                child.kill()  # As Ray does when it ends an actor.
            worker.kill()
            eventually(lambda: all(is_gone(process.pid) for process in family if process != bystander))
        finally:
            worker.kill()
            if not with_children:
                bystander.kill()
    assert not any(map(os.path.exists, shared))


@pytest.mark.slow
def test_clients_that_call_in_leave_and_come_back():
    script = ROOT / "scripts" / "examples" / "simulators_call_in.py"
    flags = ["--num-workers", "0", "--clients", "3", "--visit-steps", "200", "--max-steps", "6400", "--json"]
    done = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    *_, visits, result = done.stdout.splitlines()
    assert int(visits.split()[-2]) > 6 and '"env_steps": 6400' in result
    assert "Replacing env" in done.stderr and "Traceback" not in done.stdout


@pytest.mark.slow
def test_on_threads_an_env_that_hangs_costs_its_worker_and_not_the_stream(ray_cluster):
    class HangsInTheFirstWorker(CountingEnv):
        def step(self, action):
            if not worker_context().num_restarts:
                threading.Event().wait()
            return super().step(action)

    options = {"num_workers": 1, "env_stepping": "threads", "env_timeout_s": 3, "train_batch_size": 50}
    with sample_stream(HangsInTheFirstWorker, CountingPolicy, **options) as stream:
        assert stream.next_batch(timeout=120).count == 50
        assert stream.stats()["num_worker_restarts"] >= 1


@pytest.mark.slow
def test_a_worker_whose_envs_all_wait_is_not_taken_for_dead(ray_cluster, tmp_path):
    options = {"num_workers": 1, "num_envs_per_worker": 1, "env_timeout_s": None, "sample_timeout_s": 8}
    with in_processes(partial(Waiting, tmp_path), **options) as stream:
        with pytest.raises(SampleTimeoutError):
            stream.next_batch(timeout=0.1)
        eventually((tmp_path / "waiting").exists)
        with pytest.raises(SampleTimeoutError):
            stream.next_batch(timeout=9)
        (tmp_path / "go").touch()
        assert_rows_are_right(stream.next_batch(timeout=60))
        assert stream.stats()["num_worker_restarts"] == 0
