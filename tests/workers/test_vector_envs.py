"""What a vector env declares, seeds and reports reaches the batch rightly, or is refused."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

import headrace
from headrace import HeadraceError, RandomPolicy, RolloutWorker, sample_stream
from headrace.testing import CountingEnv
from tests.workers.test_env_habits import Duo, Native, Steps

SAME_STEP = AutoresetMode.SAME_STEP


class Undeclared(VectorEnv):
    num_envs, single_observation_space, single_action_space = 1, spaces.Discrete(2), spaces.Discrete(2)


def test_a_mode_that_another_env_left_in_the_shared_metadata_is_no_declaration(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    with pytest.raises(headrace.OptionError, match="Undeclared names no autoreset mode"):
        RolloutWorker(Undeclared)
    assert VectorEnv.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP


def test_a_mode_that_an_env_writes_to_the_shared_metadata_counts_for_it_alone():
    class Writing(Native):
        def __init__(self):
            super().__init__(None, SAME_STEP, "final_obs")
            del self.metadata
            self.metadata["autoreset_mode"] = SAME_STEP

    before = dict(VectorEnv.metadata)
    assert set(RolloutWorker(Writing).sample().final_obs[:, 0]) == {3, 4}
    assert VectorEnv.metadata == before


@pytest.mark.parametrize("env", ["Pendulum-v1", "ALE/Pong-v5", Steps])
def test_making_an_env_changes_no_classs_metadata(env, monkeypatch):
    classes = [gymnasium.Env, VectorEnv, type(gymnasium.make("Pendulum-v1").unwrapped)]
    for kind in classes:
        monkeypatch.setattr(kind, "metadata", {"render_modes": []})
    RolloutWorker(env, num_envs=2).close()
    assert [kind.metadata for kind in classes] == [{"render_modes": []}] * 3


class Halved(VectorWrapper):
    def __init__(self, env, finals_too):
        super().__init__(env)
        self.finals_too = finals_too

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return obs / 2, info

    def step(self, actions):
        obs, *results, info = self.env.step(actions)
        for env in np.flatnonzero(np.logical_or(*results[1:])) if self.finals_too else ():
            info["final_obs"][env] = info["final_obs"][env] / 2
        return obs / 2, *results, info


def test_a_wrapper_that_skips_the_final_observations_is_refused_though_they_are_in_the_space():
    def make(finals_too):
        return Halved(SyncVectorEnv([partial(Steps, lambda t: [t + 2])], autoreset_mode=SAME_STEP), finals_too)

    assert set(RolloutWorker(partial(make, True)).sample().final_obs[:, 0]) == {3}
    with pytest.raises(HeadraceError, match="changed its observations but not the final ones"):
        RolloutWorker(partial(make, False)).sample()


class OwnFinals(Native):
    def __init__(self, high, factor):
        super().__init__(SAME_STEP, SAME_STEP, "final_obs")
        self.single_observation_space, self.factor = spaces.Box(0, high, (1,)), factor

    def step(self, actions):
        *results, info = super().step(actions)
        return *results, {"final_obs": info["final_obs"] * self.factor}


def test_a_final_observation_far_outside_the_space_is_refused():
    with pytest.raises(HeadraceError, match=r"holds 765\.0, which is far outside"):
        RolloutWorker(partial(OwnFinals, 4, 255)).sample()


@pytest.mark.parametrize("high", [3, 0.1], ids=["only at its end", "at every step"])
def test_an_env_may_step_out_of_its_bounds(high):
    assert set(RolloutWorker(partial(OwnFinals, high, 1)).sample().final_obs[:, 0]) == {3, 4}


def pool(**options):
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=1, **options)


class Adapter(VectorEnv):
    """Holds a pool without being a wrapper, and passes no seed on."""

    def __init__(self):
        self.pool, self.num_envs, self.metadata = pool(), 2, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = self.pool.observation_space, self.pool.action_space

    def reset(self, **options):
        return self.pool.reset()

    def step(self, actions):
        return self.pool.step(actions)


def starts(batch):
    return {obs.tobytes() for obs in batch["obs"][batch["t"] == 0]}


@pytest.mark.filterwarnings("error:EnvPool seeds")
@pytest.mark.parametrize("env", [pool, partial(pool, seed=[7, 7]), lambda: VectorWrapper(pool(seed=7)), Adapter])
def test_envpools_episodes_follow_the_workers_seed_and_not_the_factorys(env):
    def first_starts(seed, index):
        with RolloutWorker(env, seed=seed, worker_index=index) as worker:
            batch = worker.sample()
        assert len(starts(batch)) == np.count_nonzero(batch["t"] == 0)
        return starts(batch)

    assert first_starts(0, 1) == first_starts(0, 1)
    apart = [first_starts(*place) for place in [(0, 1), (0, 2), (1, 1), (None, 1), (None, 1)]]
    assert len(set().union(*apart)) == sum(map(len, apart))


@pytest.mark.slow
def test_envpool_plays_new_episodes_after_a_resume_and_in_the_learners_copy(tmp_path):
    path = tmp_path / "state.zip"
    with sample_stream(pool, num_workers=0, seed=0) as stream:
        seen = [starts(stream.next_batch()), starts(stream.workers.local_worker().sample())]
        stream.save(path)
    with sample_stream(pool, num_workers=0, seed=0, resume_from=path) as stream:
        seen.append(starts(stream.next_batch()))
    assert len(set().union(*seen)) == sum(map(len, seen))


class Skills(RandomPolicy):
    """Its state is a number that it never gave before, and its row's place."""

    calls = 0

    def get_initial_state(self, batch_size):
        self.calls += 1
        return np.array([[self.calls, row] for row in range(batch_size)])

    def compute_actions(self, obs, state, **options):
        return np.zeros(len(obs), np.int64), state, {"skill": state}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_episode_gets_an_initial_state_of_its_own_from_its_envs_row(mode):
    env = partial(SyncVectorEnv, [CountingEnv] * 3, autoreset_mode=mode)
    with RolloutWorker(env, Skills, seed=0) as worker:
        batch = headrace.SampleBatch.concat_samples([worker.sample(), worker.sample()])
    pairs = set(zip(batch["eps_id"].tolist(), map(tuple, batch["skill"].tolist()), strict=True))
    assert len(pairs) == len({eps_id for eps_id, _ in pairs}) == len({skill for _, skill in pairs}) > 30
    assert np.array_equal(batch["skill"][:, 1], (batch["eps_id"] - batch["eps_id"].min()) % 3)


@pytest.mark.slow
def test_a_state_of_tensors_that_numpy_cannot_read_is_converted():
    import torch

    class Counting(RandomPolicy):
        def get_initial_state(self, batch_size):
            return (torch.zeros(batch_size, dtype=torch.bfloat16),)

        def compute_actions(self, obs, state, **options):
            following = torch.tensor(state[0] + 1, requires_grad=True).bfloat16()
            return np.zeros(len(obs), np.int64), (following,), {"count": state[0]}

    batch = RolloutWorker(CountingEnv, Counting, num_envs=2).sample()
    assert batch["count"].tolist() == batch["t"].tolist()


VALUES = [2**53 + 1, 0.5, True, -1, 2**63 + 1, 2**70 + 1]


def telling(values):
    return SyncVectorEnv([partial(Steps, tell=lambda t, value=value: {"n": value}) for value in values])


@pytest.mark.parametrize("wrap", [lambda env: env, VectorWrapper], ids=["bare", "wrapped"])
@pytest.mark.parametrize("values", [VALUES[:2], VALUES[3:5], VALUES])
def test_an_episodes_whole_numbers_stay_exact_beside_others(wrap, values):
    with sample_stream(lambda: wrap(telling(values)), num_workers=0) as stream:
        stream.next_batch()
        assert {episode.info["n"] for episode in stream.pop_episodes()} == set(values)


@pytest.mark.parametrize(
    "env",
    [
        partial(telling, [2**24 + 1]),
        partial(telling, [0.5, np.int32(2**24 + 1)]),
        lambda: VectorWrapper(telling([2**24 + 1])),
        partial(Duo, tell=lambda t: {"n": 2**24 + 1}),
    ],
)
def test_a_whole_number_that_its_column_would_round_is_refused(env):
    with pytest.raises(HeadraceError, match=r"16777217.*would round.*\{'n': -1\}"):
        RolloutWorker(env, info_keys=["n"]).sample()


def test_whole_numbers_reach_a_column_that_holds_them():
    def column(values, info_keys):
        return set(RolloutWorker(partial(telling, values), info_keys=info_keys).sample()["info"]["n"].tolist())

    assert column([2**24, 3, 0.5], ["n"]) == {2**24, 3, 0.5}
    assert column([2**53 + 1, 2.0], {"n": -1}) == {2**53 + 1, 2}
    with pytest.raises(HeadraceError, match="would round"):
        column([2**53 + 1], {"n": 0.0})
