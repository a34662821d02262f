"""A WorkerSet's workers, and aggregation actors, under real faults, on either transport."""

import os
import signal
import threading
import time
from functools import partial

import pytest
import ray

from headrace import HeadraceError, WorkerError, WorkerSet, sample_stream
from headrace.testing import CountingEnv, CountingPolicy
from headrace.workers.fleet import actor_fleet
from tests.support import (
    aggregation_actors,
    assert_no_counted_step_repeats,
    balanced,
    eventually,
    fresh,
    is_gone,
    kill,
    pid_of,
    read_until,
)

pytestmark = pytest.mark.usefixtures("ray_cluster")
SLOW = partial(CountingEnv, step_seconds=0.0005)


@pytest.fixture
def counting(transport):
    def open_on(env=SLOW, policy=None, **options):
        defaults = {"num_workers": 1, "rollout_fragment_length": 10, "train_batch_size": 40, "seed": 0}
        return sample_stream(env, policy or CountingPolicy(), transport=transport, **defaults | options)

    return open_on


def aggregation_actor(stream):
    return aggregation_actors(stream)[0]


def names(batches):
    return set(fresh(batches, "obs")[:, 0].tolist())


def until_new_envs(stream, count, known=()):
    seen = set()
    return read_until(stream, lambda batches: seen.update(names(batches[-1:]) - set(known)) or len(seen) >= count)


@pytest.mark.parametrize("tree", [0, 1], ids=["simple", "tree"])
def test_a_killed_worker_is_replaced_on_the_current_weights_with_new_seeds_and_ids(counting, tree, caplog):
    policy = CountingPolicy()
    with counting(policy=policy, num_workers=3, num_aggregation_workers=tree, broadcast_interval=10**6) as stream:
        before = until_new_envs(stream, 3)
        policy.action = 7
        stream.broadcast_new_weights()
        policy.action = 8  # Not broadcast, so nobody may act on it.
        victim = stream.workers.remote_workers()[1]
        kill(victim)
        after = until_new_envs(stream, 1, names(before))
        newcomer = [name not in names(before) for name in fresh(after[-1:], "obs")[:, 0].tolist()]
        assert set(fresh(after[-1:], "actions")[newcomer].tolist()) == {7}
        assert_no_counted_step_repeats(before + after)
        stats = balanced(stream)
        assert (stats["num_worker_restarts"], stats["num_workers"]) == (1, 3)
        assert stats["num_requests_lost"] >= 1
        assert victim not in stream.workers.remote_workers()
        assert "Restart 1 of 5" in caplog.text


@pytest.mark.slow
def test_a_frozen_worker_is_killed_and_replaced_while_the_other_goes_on(counting):
    with counting(num_workers=2, sample_timeout_s=2) as stream:
        before = until_new_envs(stream, 2)
        pid = kill(stream.workers.remote_workers()[0], signal.SIGSTOP)
        meanwhile = read_until(stream, lambda _: stream.stats()["num_worker_restarts"])
        assert len(meanwhile) > 10
        assert_no_counted_step_repeats(before + meanwhile + until_new_envs(stream, 1, names(before)))
        eventually(lambda: is_gone(pid))


def test_a_frozen_worker_is_noticed_while_the_queue_is_full(counting, tmp_path):
    class Freezing(CountingEnv):
        def step(self, action):
            self.steps = getattr(self, "steps", 0) + 1
            if self.steps > 10 and not (tmp_path / "frozen").exists():
                (tmp_path / "frozen").touch()
                while not (tmp_path / "full").exists():  # Ray sends the first answer from another thread.
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGSTOP)
            return super().step(action)

    # The first fragment fills the queue, and nobody reads from it.
    with counting(Freezing, train_batch_size=10, max_queued_batches=1, sample_timeout_s=2) as stream:
        eventually(lambda: stream.stats()["num_steps_buffered"], seconds=30)
        (tmp_path / "full").touch()
        eventually(lambda: stream.stats()["num_worker_restarts"], seconds=30)
        assert balanced(stream)["num_steps_buffered"] == 10


@pytest.mark.parametrize("victim", ["worker", "aggregation actor"])
@pytest.mark.slow
def test_good_work_clears_the_count_of_restarts(counting, victim):
    with counting(max_worker_restarts=1, num_aggregation_workers=int(victim != "worker")) as stream:
        for _ in range(2):
            read_until(stream, lambda got: len(got) > 20)
            kill(stream.workers.remote_workers()[0] if victim == "worker" else aggregation_actor(stream))
        read_until(stream, lambda got: len(got) > 20)
        stats = balanced(stream)
        assert stats["num_worker_restarts"] + stats["num_aggregation_worker_restarts"] == 2


class Raising(CountingEnv):
    def step(self, action):
        raise ZeroDivisionError("the env is broken")


def test_an_env_that_always_raises_ends_in_its_traceback(counting):
    with counting(Raising, max_worker_restarts=1) as stream:
        for _ in range(2):
            with pytest.raises(WorkerError, match=r"(?s)worker 1 .*in step.*ZeroDivisionError.*max_worker_restarts=1"):
                stream.next_batch(timeout=90)
        assert balanced(stream)["num_worker_restarts"] == 1


def stuck_except_in(pid):
    if os.getpid() != pid:
        time.sleep(3600)
    return CountingEnv()


def test_a_constructor_that_never_returns_ends_in_an_error(counting):
    stream = counting(partial(stuck_except_in, os.getpid()), worker_start_timeout_s=1, max_worker_restarts=1)
    with stream, pytest.raises(WorkerError, match="worker_start_timeout_s"):
        stream.next_batch(timeout=90)


def test_in_deterministic_mode_a_lost_worker_raises(counting):
    with counting(deterministic=True) as stream:
        stream.next_batch()
        kill(stream.workers.remote_workers()[0])
        with pytest.raises(WorkerError, match="deterministic"):
            read_until(stream, lambda _: False)


@pytest.mark.slow
def test_a_killed_aggregation_actor_is_replaced_and_costs_no_counted_step_and_no_replay(counting):
    options = {"num_aggregation_workers": 1, "replay_proportion": 1, "replay_buffer_num_slots": 10**6}
    with counting(CountingEnv, **options) as stream:
        batches = read_until(stream, lambda got: len(got) > 20)
        first = set(zip(fresh(batches, "eps_id").tolist(), fresh(batches, "t").tolist(), strict=True))
        kill(aggregation_actor(stream))
        batches += read_until(stream, lambda _: stream.stats()["num_aggregation_worker_restarts"])
        later = read_until(stream, lambda got: len(got) > 20)
        stats = balanced(stream)
    assert (stats["num_aggregation_worker_restarts"], stats["num_worker_restarts"]) == (1, 0)
    assert stats["num_steps_dropped"] == 0
    assert first & {
        step for batch in later[-10:] for step in zip(batch["eps_id"].tolist(), batch["t"].tolist(), strict=True)
    }
    assert_no_counted_step_repeats(batches + later)


@pytest.mark.slow
def test_resizing_the_worker_set_adds_and_removes_workers_mid_run(counting):
    with counting() as stream:
        batches = until_new_envs(stream, 1)
        stream.workers.resize(2)
        batches += until_new_envs(stream, 2)
        pid = pid_of(stream.workers.remote_workers()[1])
        stream.workers.resize(1)
        batches += read_until(stream, lambda got: len(got) > 20)
        assert names(batches[-5:]) == names(batches[:1])
        assert (stream.stats()["num_workers"], stream.stats()["num_worker_restarts"]) == (1, 0)
        assert_no_counted_step_repeats(batches)
        eventually(lambda: is_gone(pid))


@pytest.mark.slow
def test_close_ends_with_a_hung_worker_and_leaves_nothing_behind(counting, monkeypatch, caplog):
    monkeypatch.setattr(actor_fleet, "_CLOSE_S", 1.0)
    threads = set(threading.enumerate())
    stream = counting(num_aggregation_workers=1)
    stream.next_batch()
    pids = [pid_of(aggregation_actor(stream)), kill(stream.workers.remote_workers()[0], signal.SIGSTOP)]
    stream.close()
    stream.close()
    eventually(lambda: all(map(is_gone, pids)))
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("headrace")]
    assert ray.is_initialized()
    assert "env.close() may not have run" in caplog.text
    balanced(stream)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_workers": 9, "num_cpus": 2}, r"need 18 CPU .* has [\d.]+ CPU available"),
        ({"num_gpus": 64}, r"128 GPU"),
        ({"resources": {"licence": 1}}, r"2 licence .* 0 licence available"),
    ],
)
def test_asking_for_more_than_the_cluster_has_says_what_is_needed_and_available(options, message):
    with pytest.raises(HeadraceError, match=message):
        WorkerSet(CountingEnv, **options)


@pytest.mark.slow
def test_waiting_for_an_autoscaler_is_an_option_and_says_who_is_awaited(counting):
    stream = counting(resources={"licence": 1}, wait_for_resources=True)
    with stream, pytest.raises(TimeoutError, match=r"worker 1 .* is starting"):
        stream.next_batch(timeout=0.2)
