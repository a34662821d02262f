"""The statistics of Gymnasium's normalising wrappers go wherever the policy plays."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import headrace
from headrace import OptionError, sample_stream
from headrace.workers.envs.wrapper_statistics import Moments, pooled
from tests.support import kill

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Level(gymnasium.Env):
    """A worker's env shows 10 and 30 in turn: mean 20, deviation 10. Any other shows 50, which is then 3."""

    action_space = gymnasium.spaces.Discrete(1000)

    def __init__(self, size=1):
        self.observation_space = gymnasium.spaces.Box(0, 100, (size,))
        self.in_worker, self.shown = bool(headrace.worker_context().worker_index), 0

    def _obs(self):
        self.shown += 1
        value = 10 + 20 * (self.shown % 2) if self.in_worker else 50
        return np.full(self.observation_space.shape, value, np.float32)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._obs(), {}

    def step(self, action):
        self.t += 1
        return self._obs(), 1.0, self.t == 9, False, {"seen": action}


class Echo(headrace.RandomPolicy):
    def compute_actions(self, obs, state, **options):
        return np.round(np.abs(obs[:, 0]).clip(0, 99) * 10).astype(np.int64), state, {}


def single(size=1):
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Level(size)))


def vector():
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(SyncVectorEnv([Level] * 2)))


ENVS = {"single": single, "vector": vector, "async": partial(AsyncVectorEnv, [single] * 2, context="fork")}
OPTIONS = {"num_workers": 0, "num_envs_per_worker": 2}


def moments(stream):
    found = [*stream.workers.get_attr("obs_rms"), *stream.workers.get_attr("return_rms")]
    return [(one.mean.tolist(), one.var.tolist(), one.count) for one in found]


@pytest.mark.parametrize("env", ENVS)
def test_the_local_worker_plays_with_the_workers_statistics_frozen(env):
    with sample_stream(ENVS[env], Echo, **OPTIONS) as stream:
        stream.next_batch()
        before = moments(stream)
        batch = stream.workers.local_worker().sample(num_episodes=4)
        assert set(batch["actions"]) == {30}
        assert len(set(batch["rewards"])) <= 2 and batch["rewards"].max() < 1
        assert moments(stream) == before


@pytest.mark.parametrize("env", ENVS)
def test_a_resumed_stream_goes_on_from_the_saved_statistics(tmp_path, env):
    with sample_stream(ENVS[env], Echo, **OPTIONS) as stream:
        stream.next_batch()
        stream.save(tmp_path / "state")
        before = moments(stream)
    with sample_stream(ENVS[env], Echo, resume_from=tmp_path / "state", **OPTIONS) as stream:
        assert moments(stream) == before
        assert set(stream.next_batch()["actions"]) == {10}
        assert moments(stream)[0][2] > before[0][2]


def test_saved_statistics_of_another_shape_are_refused_until_they_are_given_up(tmp_path):
    with sample_stream(single, **OPTIONS) as stream:
        stream.save(tmp_path / "state")
    options = OPTIONS | {"env": partial(single, 2), "resume_from": tmp_path / "state"}
    with pytest.raises(OptionError, match=r"resume_without=\['wrapper statistics'\]"):
        sample_stream(**options)
    with sample_stream(**options, resume_without=["wrapper statistics"]) as stream:
        assert stream.next_batch()["obs"].shape == (500, 2)


def test_pooled_moments_are_those_of_all_the_samples():
    parts = [np.random.default_rng(size).normal(size, size, (size, 2)) for size in (3, 40)]
    (found,) = pooled([{"kind": [Moments(part.mean(0), part.var(0), len(part))]} for part in parts])["kind"]
    samples = np.concatenate(parts)
    assert np.allclose([found.mean, found.var], [samples.mean(0), samples.var(0)]) and found.num_samples == 43


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(("env", "num_workers"), [(vector, 0), (single, 1)])
@pytest.mark.slow
def test_evaluation_plays_with_the_workers_statistics_frozen(env, num_workers):
    with sample_stream(env, Echo, **OPTIONS | {"num_workers": num_workers}) as stream:
        stream.next_batch()
        assert [episode.info["seen"] for episode in stream.evaluate(4).result(120)] == [30] * 4


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_a_remote_workers_statistics_are_saved_and_reach_its_replacement(tmp_path):
    with sample_stream(single, Echo, **OPTIONS | {"num_workers": 1}) as stream:
        for _ in range(40):
            stream.next_batch()
        stream.save(tmp_path / "state")
        kill(stream.workers.remote_workers()[0])
        assert min(one.count for one in stream.workers.get_attr("obs_rms")) > 10_000
    with sample_stream(single, Echo, resume_from=tmp_path / "state", **OPTIONS | {"num_workers": 1}) as stream:
        assert set(stream.next_batch()["actions"]) == {10}
