"""Workers refuse to work once they are closed, and at sizes that no real use has."""

import gymnasium
import numpy as np
import pytest
from pettingzoo.classic import rps_v2

from headrace import ClosedError, OptionError, RolloutWorker, SimpleAggregator, WorkerSet, sample_stream
from headrace.testing import CountingEnv, CountingPolicy


@pytest.mark.parametrize("env", [CountingEnv, rps_v2.parallel_env])
def test_a_closed_worker_refuses_every_call(env):
    with RolloutWorker(env, CountingPolicy) as alone, WorkerSet(env, CountingPolicy, num_workers=0) as workers:
        weights = alone.get_weights()
    for worker in (alone, workers.local_worker()):
        for call in (worker.sample, worker.get_weights, worker.get_policy):
            with pytest.raises(ClosedError):
                call()
        with pytest.raises(ClosedError):
            worker.set_weights(weights)


def test_an_aggregator_that_outlives_its_workers_starts_no_evaluation():
    workers = WorkerSet(CountingEnv, num_workers=0)
    with SimpleAggregator(workers) as stream:
        workers.close()
        with pytest.raises(ClosedError):
            stream.evaluate(1)
        with pytest.raises(ClosedError):
            stream.broadcast_new_weights()


class Camera(CountingEnv):
    def __init__(self):
        super().__init__()
        self.observation_space = gymnasium.spaces.Dict(image=gymnasium.spaces.Box(0, 255, (1000, 1000), np.uint8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_workers": 10**6}, "num_workers must be at most"),
        ({"num_envs_per_worker": 10**6}, "num_envs_per_worker must be at most"),
        ({"num_workers": 1000, "num_envs_per_worker": 10**5}, "100,000,000 envs"),
        ({"rollout_fragment_length": 10**9}, "rollout_fragment_length"),
        ({"rollout_fragment_length": 10**5, "num_envs_per_worker": 10**4}, "1,000,000,000 steps"),
        ({"env": Camera, "rollout_fragment_length": 10**5}, "GiB"),
        ({"inference": "central", "num_inference_servers": 10**6}, "num_inference_servers must be at most"),
        ({"num_aggregation_workers": 10**6}, "num_aggregation_workers must be at most"),
    ],
)
def test_absurd_sizes_are_refused_before_anything_starts(options, message):
    with pytest.raises(OptionError, match=message):
        sample_stream(**{"env": CountingEnv} | options)


def test_absurd_calls_are_refused_and_the_stream_goes_on():
    with sample_stream(CountingEnv, num_workers=0) as stream:
        sample = stream.workers.local_worker().sample
        for call in (
            lambda: stream.evaluate(10**12),
            lambda: stream.workers.resize(10**6),
            lambda: sample(num_timesteps=10**12),
            lambda: sample(num_episodes=10**12),
            lambda: RolloutWorker(CountingEnv, num_envs=10**9),
        ):
            with pytest.raises(OptionError, match=r"at most|the limit is"):
                call()
        assert stream.next_batch().count == 500
