"""`call`, `get_attr` and `set_attr`."""

import os
import signal
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from pettingzoo.classic import rps_v2

import headrace
from headrace import HeadraceError, SampleTimeoutError, WorkerError, WorkerSet, sample_stream
from headrace.testing import CountingEnv
from tests.support import assert_no_counted_step_repeats, eventually, fresh, kill, read_until, run_script

SMALL = {"rollout_fragment_length": 10, "train_batch_size": 40, "num_envs_per_worker": 2, "info_keys": {"level": 0}}


class UnreadableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Course(CountingEnv):
    """Each episode is played at the level that was set before its reset."""

    def __init__(self, jitter=0.0, width=0):
        super().__init__()
        self._level, self.jitter, self.width, self.tasks = 0, jitter, width, []

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, level):
        if level < 0:
            raise ValueError("no such level")
        self._level = level

    def reset(self, **options):
        self.playing = self.level
        return super().reset(**options)

    def step(self, action):
        time.sleep(self.jitter * np.random.default_rng().random())
        noise = self.np_random.integers(256, size=self.width, dtype=np.uint8)
        return *super().step(action)[:4], {"level": self.playing, "noise": noise}

    def add(self, task, *, times=1):
        self.tasks += [task] * times
        return self.tasks

    def nap(self, seconds):
        time.sleep(seconds)

    def fail(self):
        raise UnreadableError("out of", "fuel")


def wrapped():
    return gymnasium.wrappers.TimeLimit(gymnasium.wrappers.OrderEnforcing(Course()), 100)


@pytest.fixture(params=[0, 2], ids=["inline", "actors"])
def num_workers(request):
    if request.param:
        request.getfixturevalue("ray_cluster")
    return request.param


def test_calls_reach_every_env_through_its_wrappers_in_order_and_share_nothing(num_workers, caplog):
    with sample_stream(wrapped, num_workers=num_workers, **SMALL) as stream:
        workers, count = stream.workers, 2 * max(num_workers, 1)
        workers.set_attr("level", list(range(count)))
        assert workers.get_attr("level") == list(range(count))
        workers.set_attr("tasks", [tasks := ["a"]] * count)
        tasks.append("not sent")
        answers = workers.call("add", "b", times=2)
        assert answers == [["a", "b", "b"]] * count
        answers[0].clear()
        assert workers.get_attr("tasks") == [["a", "b", "b"]] * count
        workers.set_attr("_max_episode_steps", 3)
        read_until(stream, lambda batches: batches[-1]["t"].max() == 2)
        assert not caplog.records
        with pytest.raises(headrace.OptionError, match=r"no attribute 'levle'. Did you mean 'level'.*create=True"):
            workers.set_attr("levle", 1)
        with pytest.raises(AttributeError):
            workers.get_attr("levle")
        workers.set_attr("levle", np.zeros(2), create=True)
        workers.get_attr("levle")[0][0] = 1
    with pytest.raises(headrace.ClosedError):
        workers.get_attr("level")


def test_an_envs_exception_comes_back_and_the_stream_goes_on(num_workers):
    with sample_stream(Course, num_workers=num_workers, **SMALL) as stream:
        workers, batches = stream.workers, [stream.next_batch()]
        workers.set_attr("level", 1)
        with pytest.raises(ValueError, match="no such level"):
            workers.set_attr("level", -1)
        with pytest.raises(AttributeError, match="nothing"):
            workers.get_attr("nothing")
        with pytest.raises((UnreadableError, WorkerError), match="out of fuel"):
            workers.call("fail")
        with pytest.raises(HeadraceError, match=r"got 3 for \d envs"):
            workers.set_attr("level", (1, 2, 3))
        with pytest.raises(HeadraceError, match="reset"):
            workers.call("reset")
        batches += [stream.next_batch() for _ in range(10)]
        assert set(workers.local_worker().sample()["info"]["level"]) == {1}
        workers.set_attr("level", 2)
        assert set(workers.local_worker().sample(force_reset=True)["info"]["level"]) == {2}
        assert stream.stats()["num_worker_restarts"] == 0
    assert_no_counted_step_repeats(batches)


class Sloped(Course):
    """Its setter writes into the array that its getter gives."""

    def __init__(self):
        super().__init__()
        self._slope = np.zeros(2)

    @property
    def slope(self):
        return self._slope

    @slope.setter
    def slope(self, slope):
        if np.min(slope) < 0:
            raise ValueError("too steep")
        self._slope[:] = slope


def test_a_setting_that_one_env_refuses_is_taken_back_from_all(num_workers):
    with sample_stream(Sloped, num_workers=num_workers, **SMALL) as stream:
        workers, count = stream.workers, 2 * max(num_workers, 1)
        workers.set_attr("level", 1)
        for refusing in (0, count - 1):
            values = [-1 if env == refusing else 7 for env in range(count)]
            for name in ("level", "slope"):
                with pytest.raises(ValueError, match=r"no such level|too steep"):
                    workers.set_attr(name, values)
            assert workers.get_attr("level") == [1] * count
            assert not np.any(workers.get_attr("slope"))
        with pytest.raises(HeadraceError, match="got 9"):
            workers.set_attr("level", [3] * 9)
        assert workers.get_attr("level") == [1] * count


def test_a_setting_that_the_local_workers_env_refuses_is_taken_back_and_not_remembered():
    class Strict(Course):
        def __setattr__(self, name, value):
            if name == "novelty" and not headrace.worker_context().worker_index:
                raise ValueError("not here")
            super().__setattr__(name, value)

    with WorkerSet(Strict, num_workers=0) as workers:
        workers.local_worker().sample()
        with pytest.raises(ValueError, match="not here"):
            workers.set_attr("novelty", 1, create=True)
        with pytest.raises(AttributeError, match="novelty"):
            workers.get_attr("novelty")
        assert not workers.local_worker().worker_info.settings


def test_a_setting_that_cannot_be_taken_back_says_so_beside_the_refusal():
    class Ratchet(Course):
        @Course.level.setter
        def level(self, level):
            if level < self._level:
                raise ValueError(f"{level} is a step back")
            self._level = level

    with WorkerSet(Ratchet, num_workers=0, num_envs_per_worker=3) as workers:
        with pytest.raises(ValueError, match="-1 is a step back") as refusal:
            workers.set_attr("level", [0, 5, -1])
        assert "may have kept" in refusal.value.__notes__[-1]
        assert workers.get_attr("level") == [0, 5, 0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_other_kinds_of_env_answer_too():
    with WorkerSet("CartPole-v1", num_workers=0, num_envs_per_worker=4) as workers:
        workers.set_attr("gravity", 1.6)
        assert workers.get_attr("gravity") == [1.6]
    with WorkerSet(lambda: gymnasium.wrappers.vector.ClipReward(gymnasium.make_vec("CartPole-v1", 4), 0), None, 0) as w:
        w.set_attr("gravity", 1.6)
        assert w.get_attr("unwrapped")[0].gravity == 1.6
    with WorkerSet(partial(AsyncVectorEnv, [wrapped] * 2, context="fork"), num_workers=0) as workers:
        workers.set_attr("level", [3, 4])
        with pytest.raises(AttributeError, match="nothing"):
            workers.get_attr("nothing")
        with pytest.raises(headrace.OptionError, match="no attribute 'nothing'"):
            workers.set_attr("nothing", 1)
        assert (workers.get_attr("level"), workers.call("add", "a")) == ([3, 4], [["a"], ["a"]])
    for env in (rps_v2.env, rps_v2.parallel_env):
        with sample_stream(env, num_workers=0, num_envs_per_worker=2) as stream:
            stream.workers.set_attr("max_cycles", [2, 3])
            stream.next_batch()
            assert {episode.length for episode in stream.pop_episodes()} == {4, 6}


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("tree", [0, 1], ids=["simple", "tree"])
@pytest.mark.slow
def test_a_curriculum_survives_a_killed_worker_and_reaches_new_ones(tree, transport):
    with sample_stream(partial(Course, 0.001), num_aggregation_workers=tree, transport=transport, **SMALL) as stream:
        workers = stream.workers
        workers.set_attr("level", 1)
        workers.set_attr("level", [5, 6, 7, 8])
        known = set(fresh(read_until(stream, lambda got: len(set(fresh(got, "obs")[:, 0])) == 4), "obs")[:, 0])
        # Once the queue is full, no request is in flight to show the death.
        if tree:  # A tree's `num_requests_in_flight` is its actors' last report, and so stays above 0.
            eventually(lambda: stream.stats()["num_steps_buffered"] >= 2 * SMALL["train_batch_size"])
        else:
            eventually(lambda: not stream.stats()["num_requests_in_flight"])
        kill(workers.remote_workers()[1])
        assert workers.get_attr("level") == [5, 6, 7, 8]
        batches = read_until(stream, lambda got: len(set(fresh(got, "obs")[:, 0]) - known) == 2)
        new = ~np.isin(fresh(batches, "obs")[:, 0], list(known))
        assert set(np.concatenate([batch["info"]["level"] for batch in batches])[new]) == {7, 8}
        workers.resize(3)
        assert workers.get_attr("level") == [5, 6, 7, 8, 5, 6]
        assert {episode.info["level"] for episode in stream.evaluate(2).result(60)} == {5, 6}
        assert stream.stats()["num_worker_restarts"] == 1


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_a_call_has_a_deadline_and_a_dead_worker_that_nobody_will_replace_is_named():
    with sample_stream(Course, sample_timeout_s=1, deterministic=True, seed=0, **SMALL) as stream:
        stream.workers.get_attr("level")
        frozen = kill(stream.workers.remote_workers()[1], signal.SIGSTOP)
        with pytest.raises(SampleTimeoutError, match=r"workers \[2\] gave no answer for 'level' in 1 s"):
            stream.workers.get_attr("level")
        os.kill(frozen, signal.SIGKILL)
        with pytest.raises((WorkerError, SampleTimeoutError)):
            stream.workers.get_attr("level")
    with WorkerSet(Course, num_workers=1) as workers:
        kill(workers.remote_workers()[0])
        with pytest.raises(WorkerError, match="worker 1 could not be asked"):
            workers.get_attr("level")


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("tree", [0, 1], ids=["simple", "tree"])
@pytest.mark.slow
def test_a_deterministic_run_with_a_curriculum_repeats_on_either_transport(tree):
    def run(transport, jitter):
        options = SMALL | {"info_keys": {"level": 0, "noise": np.zeros(300_000, np.uint8)}, "transport": transport}
        env, batches = partial(Course, jitter, 300_000), []
        with sample_stream(env, deterministic=True, seed=0, num_aggregation_workers=tree, **options) as stream:
            for level in range(1, 13):
                batches.append(stream.next_batch())
                time.sleep(jitter * 20 * (level % 3))
                stream.workers.set_attr("level", level)
            assert stream.stats()["num_steps_buffered"] < 200
        return np.concatenate([batch["info"]["level"] for batch in batches]).tolist()

    levels = run("auto", 0)
    assert len(set(levels)) > 4
    assert levels == run("auto", 0.004) == run("ray", 0.002)


@pytest.mark.slow
def test_a_scripts_own_classes_come_back_as_themselves_and_unchanged(tmp_path):
    printed = run_script(
        tmp_path,
        """
        import enum
        import headrace
        from headrace.testing import CountingEnv

        SCALE = 1

        class Task(enum.Enum):
            EASY, HARD = 1, 2

        class Report:
            def scale(self):
                return SCALE

        class Refusal(Exception):
            pass

        class Env(CountingEnv):
            task = Task.EASY

            def report(self):
                if self.task is Task.EASY:
                    raise Refusal
                return Report()

        with headrace.WorkerSet(Env, num_workers=1) as workers:
            try:
                workers.call("report")
            except Refusal as error:
                print(error.__notes__[0].splitlines()[0])
            workers.set_attr("task", Task.HARD)
            (report,) = workers.call("report")
        SCALE = 2
        print(type(report) is Report, report.scale())
        """,
    )
    assert printed.splitlines()[-2:] == ["In worker 1:", "True 2"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("vector", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")], ids=["sync", "async"])
def test_a_vector_wrappers_own_attributes_are_reached_too(vector):
    def make():
        return gymnasium.wrappers.vector.NormalizeObservation(vector([partial(gymnasium.make, "CartPole-v1")] * 2))

    with sample_stream(make, num_workers=0) as stream:
        stream.next_batch()
        stream.workers.set_attr("update_running_mean", False)
        (before,) = stream.workers.get_attr("obs_rms")
        stream.next_batch()
        (after,) = stream.workers.get_attr("obs_rms")
        assert after.count == before.count > 500
        assert [spec.id for spec in stream.workers.get_attr("spec")] == ["CartPole-v1"] * 2
