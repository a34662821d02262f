"""Ctrl-C, a stream that is dropped unclosed, and polling."""

import gc
import random
import signal
import threading
import time

import numpy as np
import pytest

import headrace
from headrace import SampleTimeoutError, SimpleAggregator, WorkerError, WorkerSet, sample_stream
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import assert_no_counted_step_repeats, balanced, eventually, fresh, is_gone, pid_of

SMALL = {"rollout_fragment_length": 5, "train_batch_size": 20, "seed": 0}


@pytest.fixture
def ctrl_c(interruptible):
    """Presses it after so many seconds. It is not the test's timeout, which has SIGALRM."""
    main = threading.get_ident()
    return lambda seconds: threading.Timer(seconds, signal.pthread_kill, (main, signal.SIGINT)).start()


def read_through_interrupts(stream, ctrl_c, times):
    got, episodes, dice = [stream.next_batch()], [], random.Random(0)
    for _ in range(times):
        try:
            ctrl_c(0.001 + dice.random() / 200)
            while True:
                got += [stream.next_batch()]  # No call comes between the batch and the list, so no handler does.
                episodes += stream.pop_episodes()
                stream.stats()
        except KeyboardInterrupt:
            stats = balanced(stream)
            assert (stats["num_batches"], stats["num_steps_dropped"]) == (len(got), 0)
    assert stream.stats()["num_steps_delivered"] == len(fresh(got, "t"))
    assert len(episodes + stream.pop_episodes()) == stream.stats()["episodes"]
    return got


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 0}, {"num_workers": 2, "deterministic": True}, {"num_workers": 2}],
    ids=["inline", "deterministic", "prefetching"],
)
@pytest.mark.slow
def test_ctrl_c_however_often_loses_no_step(ray_cluster, ctrl_c, options):
    options = SMALL | options | {"replay_proportion": 1, "replay_buffer_num_slots": 50}
    with sample_stream(CountingEnv, CountingPolicy(), **options) as stream:
        got = read_through_interrupts(stream, ctrl_c, 300)
    assert_no_counted_step_repeats(got)
    ids, steps = fresh(got, "eps_id"), fresh(got, "t")
    assert all(np.array_equal(steps[ids == one], np.arange((ids == one).sum())) for one in set(ids.tolist()))
    if options["num_workers"] == 0 or "deterministic" in options:
        with sample_stream(CountingEnv, CountingPolicy(), **options) as calm:
            for batch in got:
                other = calm.next_batch()
                assert all(np.array_equal(batch[name], other[name]) for name in ("obs", "weights_version", "replayed"))


class InterruptingConnector(headrace.connectors.ObservationConnector):
    """The learner's copy presses Ctrl-C once a batch has been counted."""

    armed = False

    def observe(self, obs, state, prev_actions, prev_rewards, *, learn):
        return obs, state

    def drain_updates(self):
        return 1

    def merge_updates(self, updates):
        if InterruptingConnector.armed:
            InterruptingConnector.armed = False
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("then", ["next_batch", "broadcast", "close"])
def test_a_batch_that_ctrl_c_kept_from_the_caller_is_not_counted_as_delivered(ctrl_c, then):
    config = {"connectors": [InterruptingConnector()]}
    options = SMALL | {"num_workers": 0, "max_policy_lag": 0, "policy_config": config, "broadcast_interval": 1}
    with sample_stream("CartPole-v1", headrace.MLPPolicy, **options) as stream:
        InterruptingConnector.armed = True
        with pytest.raises(KeyboardInterrupt):
            stream.next_batch()
        assert (balanced(stream)["num_steps_delivered"], stream.stats()["num_steps_buffered"]) == (0, 20)
        if then == "broadcast":
            stream.broadcast_new_weights()
        if then == "close":
            stream.close()
        else:
            assert set(stream.next_batch()["weights_version"].tolist()) == {int(then == "broadcast")}
        stats = balanced(stream)
        assert (stats["num_steps_delivered"], stats["num_steps_dropped"]) == (
            20 * (then != "close"),
            20 * (then != "next_batch"),
        )


def test_ctrl_c_breaks_into_an_env_that_is_stuck_and_the_stream_goes_on(ctrl_c):
    stuck = [True]

    class Sticking(CountingEnv):
        def step(self, action):
            if stuck and stuck.pop():
                ctrl_c(0)
                time.sleep(100)
            return super().step(action)

    with sample_stream(Sticking, num_workers=0, **SMALL) as stream:
        with pytest.raises(KeyboardInterrupt):
            stream.next_batch()
        assert stream.next_batch()["t"][0] == 0
        assert balanced(stream)["num_steps_delivered"] == 20


@pytest.mark.parametrize("parts", [False, True], ids=["stream", "own parts"])
def test_a_stream_that_is_dropped_unclosed_stops_its_workers_and_warns(ray_cluster, parts):
    workers = WorkerSet(CountingEnv, num_workers=1) if parts else None
    stream = SimpleAggregator(workers) if parts else sample_stream(CountingEnv, num_workers=1)
    stream.next_batch()
    pid = pid_of(stream.workers.as_fleet().members()[0].actor)
    with pytest.warns(ResourceWarning, match="dropped without close"):
        del stream, workers
        gc.collect()
    eventually(lambda: is_gone(pid))


def test_workers_whose_actors_were_handed_out_outlive_their_set(ray_cluster, recwarn):
    workers = WorkerSet(CountingEnv, num_workers=1)
    (actor,), close = workers.remote_workers(), workers._lifetime.close
    del workers
    gc.collect()
    assert not is_gone(pid_of(actor))
    assert not [warning for warning in recwarn if "dropped" in str(warning.message)]
    close()


class Broken(CountingEnv):
    def step(self, action):
        raise ZeroDivisionError("broken")


@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"num_workers": 0}], ids=str)
def test_polling_reports_a_dead_stream(ray_cluster, options):
    with sample_stream(Broken, **{"num_workers": 1, "max_worker_restarts": 0} | SMALL | options) as stream:
        deadline = time.monotonic() + 90
        for _ in range(3):
            with pytest.raises(WorkerError, match="broken"):
                while time.monotonic() < deadline:
                    try:
                        stream.next_batch(timeout=0)
                    except SampleTimeoutError:
                        time.sleep(0.01)
