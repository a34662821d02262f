"""Workers of the user's own: made by `worker=`, or given as Ray actors."""

import asyncio
import os
import time
from functools import partial
from itertools import islice

import numpy as np
import pytest
import ray

import headrace
from headrace import OptionError, OptionTypeError, SampleBatch, SimpleAggregator, WorkerError, sample_stream
from tests.support import Numbering, Workers, balanced, fresh, kill, read_until

PLACES = [
    pytest.param({"num_workers": 0}, id="inline"),
    pytest.param({"num_workers": 2}, id="actors"),
    pytest.param({"num_workers": 2, "transport": "ray"}, id="ray calls", marks=pytest.mark.slow),
    pytest.param({"num_workers": 2, "num_aggregation_workers": 1}, id="tree", marks=pytest.mark.slow),
]


class Learner:
    def __init__(self):
        self.updates = 0

    def weights(self):
        return {"updates": np.array(self.updates)}


class Games:
    """Each fragment is a group of two games. Every third call has nothing yet."""

    def __init__(self, folder=None):
        self.folder, self.calls, self.context = folder, 0, headrace.worker_context()

    def set_weights(self, weights, version):
        assert weights["updates"] == version
        self.updates = int(weights["updates"])

    def sample(self):
        self.calls += 1
        assert headrace.worker_context() == self.context
        if self.calls % 3 == 0:
            return None
        lengths = [1 + self.calls % 7, 50]
        name = 10**6 * (self.context.worker_index + 10 * self.context.num_restarts) + self.calls
        columns = {"group": name, "rows": sum(lengths), "acted_on": self.updates}
        return SampleBatch({key: np.full(sum(lengths), value) for key, value in columns.items()}, lengths=lengths)

    def close(self):
        if self.folder:
            (self.folder / f"closed-{self.context.worker_index}-{self.context.num_restarts}").touch()


def assert_groups_are_whole(batches):
    for batch in batches:
        _, first_rows, counts = np.unique(batch["group"], return_index=True, return_counts=True)
        assert not (counts % batch["rows"][first_rows]).any()


@pytest.mark.parametrize("place", PLACES)
def test_groups_come_whole_with_true_versions_and_the_workers_are_closed(ray_cluster, tmp_path, place):
    learner, batches = Learner(), []
    options = {"train_batch_size": 120, "broadcast_interval": 1, "replay_proportion": 1, "replay_buffer_num_slots": 9}
    with sample_stream(worker=partial(Games, tmp_path), weights_fn=learner.weights, **options | place) as stream:
        while (
            len({name // 10**6 for batch in batches for name in batch["group"]}) < max(place["num_workers"], 1)
            or len(batches) < 30
        ):
            batches.append(stream.next_batch(timeout=90))
            learner.updates = balanced(stream)["weights_version"] + 1
    assert_groups_are_whole(batches)
    assert all(np.array_equal(batch["acted_on"], batch["weights_version"]) for batch in batches)
    assert batches[-1]["weights_version"].max() > 5
    assert any(batch["replayed"].any() for batch in batches)
    assert len(list(tmp_path.glob("closed-*"))) == max(place["num_workers"], 1)


class Failing(Games):
    def sample(self):
        if self.calls == 4 and not self.context.num_restarts:
            raise ZeroDivisionError("once")
        return super().sample()


@pytest.mark.slow
def test_a_worker_that_raises_or_is_killed_is_made_again_and_more_can_be_added(ray_cluster, tmp_path):
    def comes(name):
        return lambda batches: name in batches[-1]["group"] // 10**6

    options = {"num_workers": 1, "train_batch_size": 50, "broadcast_interval": 10**6}
    with sample_stream(worker=partial(Failing, tmp_path), weights_fn=Learner().weights, **options) as stream:
        read_until(stream, comes(11))
        kill(stream.workers.remote_workers()[0])
        read_until(stream, comes(21))
        stream.workers.resize(2)
        read_until(stream, comes(2))
        assert balanced(stream)["num_workers"] == 2
    assert {"closed-1-0", "closed-1-2"} <= {path.name for path in tmp_path.iterdir()}


class Rollouts:
    """One rollout in five is ten times as long, in rows and in time. Each says how many ran beside it."""

    def __init__(self):
        self.loop, self.limit = asyncio.get_running_loop(), asyncio.Semaphore(6)
        self.begun = self.running = 0

    async def set_weights(self, weights):
        self.updates = int(weights["updates"])

    async def sample(self):
        assert asyncio.get_running_loop() is self.loop
        self.begun += 1
        self.running += 1
        columns = {"acted_on": self.updates, "beside": self.running}
        rows = 50 if self.begun % 5 == 0 else 5
        async with self.limit:
            await asyncio.sleep(rows / 2000)
        self.running -= 1
        return SampleBatch({key: np.full(rows, value) for key, value in columns.items()}, lengths=[rows])


@pytest.mark.parametrize("bound", [0, 2])
@pytest.mark.parametrize("place", PLACES)
def test_async_rollouts_run_at_once_and_a_lag_bound_drops_none(ray_cluster, place, bound):
    learner, batches = Learner(), []
    options = {"train_batch_size": 100, "broadcast_interval": 1, "max_sample_requests_in_flight_per_worker": 8}
    with sample_stream(worker=Rollouts, weights_fn=learner.weights, max_policy_lag=bound, **options | place) as stream:
        for version in range(25):
            batches.append(stream.next_batch(timeout=90))
            assert batches[-1]["acted_on"].min() >= version - bound
            learner.updates += 1
        assert balanced(stream)["num_steps_dropped"] == 0
    lengths = np.concatenate([np.diff(batch.offsets) for batch in batches])
    assert np.mean(lengths == 50) == pytest.approx(0.2, abs=0.03)
    assert 4 <= fresh(batches, "beside").max() <= 8


class Hanging:
    async def sample(self):
        await asyncio.sleep(0 if getattr(self, "has_hung", False) else setattr(self, "has_hung", True) or 3600)
        return {"x": np.zeros(50)}


def test_one_call_that_hangs_among_others_meets_the_time_limit():
    stream = sample_stream(worker=Hanging, num_workers=0, sample_timeout_s=0.2)
    with stream, pytest.raises(WorkerError, match="sample_timeout_s"):
        read_until(stream, lambda _: False)


class Weighted:
    def sample(self):
        return {"x": np.zeros(50)}

    def set_weights(self, weights):
        self.weights = weights


class Waiting:
    def sample(self):
        return None


def test_a_worker_with_nothing_yet_is_alive_however_long_that_lasts(ray_cluster):
    with sample_stream(worker=Waiting, num_workers=1, sample_timeout_s=1, max_worker_restarts=0) as stream:
        ray.get(stream.workers.remote_workers()[0].__ray_ready__.remote(), timeout=90)
        with pytest.raises(headrace.SampleTimeoutError, match="Waiting for worker 1"):
            stream.next_batch(timeout=2.5)


class Backlog:
    def set_weights(self, weights):
        pass

    def sample(self):
        return {"weights_version": np.repeat([0, -1], 25)}


def test_a_workers_own_versions_are_believed_and_negative_ones_do_not_count():
    options = {"num_workers": 0, "train_batch_size": 50, "broadcast_interval": 1}
    with sample_stream(worker=Backlog, weights_fn=dict, **options) as stream:
        batches = list(islice(stream, 11))
        stats = stream.stats()
    assert batches[-1]["weights_version"].tolist() == [0] * 25 + [-1] * 25
    assert (stats["policy_lag_max"], stats["policy_lag_mean"]) == (10, 5)


class Agent(Numbering):
    """An async actor whose `sample` can finish only if `release` gets its turn."""

    async def sample(self):
        self.released = getattr(self, "released", None) or asyncio.Queue()
        await self.released.get()
        return Numbering.sample(self)

    async def release(self):
        while not hasattr(self, "released"):
            await asyncio.sleep(0.01)
        self.released.put_nowait(None)


def test_an_async_actor_samples_on_its_own_loop_while_its_other_methods_run(ray_cluster):
    actor = ray.remote(num_cpus=0)(Agent).remote()
    with SimpleAggregator(Workers([actor]), train_batch_size=50) as stream:
        for first in range(0, 200, 50):
            ray.get(actor.release.remote(), timeout=60)
            assert stream.next_batch(timeout=60)["n"][0] == first
    ray.kill(actor)


class Random:
    def sample(self):
        time.sleep(os.urandom(1)[0] / 10**5)
        return {"x": np.random.random(50), "seed": np.full(50, headrace.worker_context().seed)}


@pytest.mark.slow
def test_a_seed_makes_own_workers_repeat_and_differ_from_each_other(ray_cluster):
    def run():
        with sample_stream(worker=Random, deterministic=True, seed=1, train_batch_size=100) as stream:
            return SampleBatch.concat_samples(islice(stream, 5))

    first = run()
    assert np.array_equal(first["x"], run()["x"])
    assert (len(set(first["x"])), len(set(first["seed"]))) == (500, 2)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"worker": Waiting, "env": "CartPole-v1"}, OptionError, "env is for Headrace's own workers"),
        ({"worker": Waiting, "output": "somewhere"}, OptionError, "output is for"),
        ({"worker": Waiting()}, OptionTypeError, "class or callable"),
        ({"worker": Weighted}, OptionError, "without weights_fn it would never get any"),
        ({"worker": object}, WorkerError, r"needs a sample\(\) method"),
        ({"worker": lambda: 1 / 0}, WorkerError, "ZeroDivisionError"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(options, error, cause):
    with pytest.raises(error, match=cause):
        sample_stream(num_workers=0, **options)


def test_check_worker_takes_async_methods_versions_and_none():
    class Patient(Games):
        async def sample(self):
            self.loop = getattr(self, "loop", asyncio.get_running_loop())
            assert asyncio.get_running_loop() is self.loop
            return super().sample()

    worker = Patient()
    headrace.testing.check_worker(worker, {"updates": 0})
    assert worker.calls == 4


class FailingAmongOthers:
    calls = 0

    async def sample(self):
        self.calls += 1
        return {"x": np.zeros(50) / (1 // (self.calls != 20))}


def test_an_async_calls_error_is_raised_though_the_others_keep_succeeding():
    options = {"num_workers": 0, "train_batch_size": 50, "max_sample_requests_in_flight_per_worker": 4}
    with (
        sample_stream(worker=FailingAmongOthers, **options) as stream,
        pytest.raises(WorkerError, match="ZeroDivision"),
    ):
        for _ in range(40):
            stream.next_batch()


async def make_rollouts():
    return Rollouts()


@pytest.mark.parametrize("factory", [partial(Rollouts), make_rollouts])
def test_an_async_worker_is_made_on_its_loop(factory):
    with sample_stream(worker=factory, weights_fn=Learner().weights, num_workers=0, train_batch_size=5) as stream:
        assert stream.next_batch().count == 5


class Scripted:
    """It returns, or raises, what it was given in turn."""

    def __init__(self, *answers):
        self.answers = iter(answers)

    def sample(self):
        if isinstance(answer := next(self.answers), BaseException):
            raise answer
        return answer


def test_an_interrupt_loses_no_fragment_that_its_request_had_finished():
    first, *later = ({"n": np.full(50, n)} for n in range(3))
    worker = partial(Scripted, first, KeyboardInterrupt(), *later)
    with sample_stream(worker=worker, num_workers=0, train_batch_size=50, fragments_per_request=2) as stream:
        with pytest.raises(KeyboardInterrupt):
            stream.next_batch()
        assert [batch["n"][0] for batch in islice(stream, 3)] == [0, 1, 2]


def test_an_episode_is_reported_with_the_batch_that_holds_its_group():
    columns = {"group": np.arange(8) // 4, "rewards": np.arange(8.0), "terminateds": np.arange(8) % 2 == 1}
    worker = partial(Scripted, SampleBatch(columns, lengths=[2] * 4))
    with sample_stream(worker=worker, num_workers=0, train_batch_size=4) as stream:
        stream.next_batch()
        assert [episode.episode_return for episode in stream.pop_episodes()] == [1, 5]


def test_once_unrolls_differ_in_length_no_batch_has_an_unroll_length():
    worker = partial(Scripted, *(SampleBatch({"x": np.zeros(20)}, unroll_length=length) for length in (10, 20, 10)))
    with sample_stream(worker=worker, num_workers=0, train_batch_size=20) as stream:
        assert [batch.unroll_length for batch in islice(stream, 3)] == [10, None, None]
