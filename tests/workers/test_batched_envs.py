"""The batched envs of GPU simulators and of SuperSuit give the right rows as they come, or advice."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import supersuit
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from mpe2.simple_spread import simple_spread

import headrace
from headrace import HeadraceError, OptionError, ReplayBuffer, RolloutWorker, WithoutFinalObs, sample_stream
from headrace.testing import check_env
from tests.workers.test_env_habits import Duo, Native, Steps

LENGTHS = np.array([3, 4, 5])


class Simulator:
    """Env i observes [i, t], and resets in its last step. Env 0 terminates, and the others are truncated."""

    num_envs = 3
    single_observation_space = spaces.Dict(policy=spaces.Box(0, 9, (2,)))
    single_action_space = spaces.Box(-1, 1, (1,))
    observation_space = batch_space(single_observation_space, 3)
    action_space = batch_space(single_action_space, 3)

    def __init__(self, library="numpy", key="final_observation"):
        self.key = key
        self.convert = np.array
        if library == "torch":
            import torch

            # NumPy cannot read a tensor that requires a gradient, just as it cannot read one on a GPU.
            self.convert = lambda array: torch.tensor(array, requires_grad=array.dtype.kind == "f")
        elif library == "jax":
            import jax.numpy

            self.convert = jax.numpy.array
        self.extras = {}

    def observe(self):
        return {"policy": self.convert(np.float32([range(3), self.t]).T)}

    def reset(self, *, seed=None, options=None):
        self.t = np.zeros(3, int)
        return self.observe(), {}

    def step(self, actions):
        assert type(actions) is type(self.convert(np.zeros(1))) and actions.shape == (3, 1)
        self.t += 1
        ended = self.t == LENGTHS
        rewards = self.convert(np.float32(self.t))
        if ended.any() and self.key:  # It stays in the info until the next end.
            self.extras = {self.key: self.observe(), "final_info": {"t": rewards}}
        self.t[ended] = 0
        flags = [self.convert(ended & kind) for kind in (LENGTHS == 3, LENGTHS != 3)]
        return self.observe(), rewards, *flags, self.extras | {"t": self.convert(np.float32(self.t))}


class AsEnv(Simulator, gymnasium.Env):
    pass


class AsVector(Simulator, VectorEnv):
    pass


class OnlyBatchedSpaces(AsEnv):
    single_observation_space = single_action_space = None


class Holding(VectorEnv):
    """As ManiSkill's: it is no wrapper, yet `unwrapped` is the env that it holds, and it marks the envs that ended."""

    def __init__(self):
        self.held = AsEnv("torch")
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        for name in ("num_envs", "single_observation_space", "single_action_space", "reset"):
            setattr(self, name, getattr(self.held, name))

    @property
    def unwrapped(self):
        return self.held

    def step(self, actions):
        obs, rewards, terminateds, truncateds, info = self.held.step(actions)
        marks = dict.fromkeys(["_final_observation", "_final_info"], terminateds | truncateds)
        return obs, rewards, terminateds, truncateds, info | marks


def as_made(*args):
    return gymnasium.wrappers.OrderEnforcing(AsEnv(*args))


@pytest.mark.parametrize("batch_mode", ["unrolls", "episodes"])
@pytest.mark.parametrize(
    "env",
    [
        AsEnv,
        OnlyBatchedSpaces,
        Holding,
        partial(as_made, "torch", "final_obs"),
        partial(AsVector, "torch"),
        pytest.param(partial(AsVector, "jax"), marks=pytest.mark.slow),
    ],
)
def test_a_batched_env_gives_true_successors_infos_and_episodes(env, batch_mode):
    with sample_stream(env, num_workers=0, batch_mode=batch_mode, info_keys=["t"], train_batch_size=150) as stream:
        batch = stream.next_batch()
        episodes = stream.pop_episodes()
    index, t = batch["obs"]["policy"].T
    assert np.array_equal(t, batch["t"])
    assert np.array_equal(batch.next_obs()["policy"], np.stack([index, t + 1], axis=1))
    assert batch["rewards"].tolist() == batch["info"]["t"].tolist() == (t + 1).tolist()
    assert np.array_equal(batch["truncateds"], (index > 0) & (t == index + 2))
    assert {(one.length, one.episode_return, one.info["t"]) for one in episodes} == {(3, 6, 3), (4, 10, 4), (5, 15, 5)}
    check_env(env)


def test_a_batched_env_counts_as_one_for_calls():
    with sample_stream(as_made, num_workers=0) as stream:
        stream.workers.set_attr("key", "final_obs")
        assert stream.workers.get_attr("key") == ["final_obs"]
        assert stream.next_batch().count >= 500


def test_a_wrapper_that_skips_a_batched_envs_final_observations_is_refused():
    def make():
        return gymnasium.wrappers.TransformObservation(AsEnv("torch"), lambda obs: {"policy": obs["policy"] / 2}, None)

    with pytest.raises(HeadraceError, match="changed its observations but not the final ones"):
        RolloutWorker(make).sample()


def test_a_plain_env_stays_plain_though_it_has_num_envs():
    class Counted(Steps):
        num_envs = 4

    class Rows(Counted):
        def __init__(self):
            super().__init__(lambda t: np.zeros((4, 1)))

    assert RolloutWorker(Counted, num_envs=2).sample().count == 100
    with pytest.raises(HeadraceError, match=r"has num_envs.*single_observation_space"):
        RolloutWorker(Rows).sample()


@pytest.mark.parametrize("env", [partial(as_made, "torch", None), partial(AsEnv, "numpy", None)])
def test_without_final_observations_the_error_names_a_wrapper_under_which_nothing_bootstraps_wrongly(env, tmp_path):
    with pytest.raises(HeadraceError, match=r"headrace\.WithoutFinalObs"):
        RolloutWorker(env).sample()
    check_env(lambda: WithoutFinalObs(env()))
    options = {"num_workers": 0, "output": tmp_path, "info_keys": {"truncated": False}}
    with sample_stream(lambda: WithoutFinalObs(env()), **options) as stream:
        batch = stream.next_batch()
    index, t = batch["obs"]["policy"].T
    assert np.array_equal(batch["info"]["truncated"], (index > 0) & (t == index + 2))
    buffer = ReplayBuffer(10_000, seed=0)
    for recorded in headrace.read_recording(tmp_path):
        buffer.add(recorded)
    drawn = buffer.sample(200)
    for rows, successors in [(batch, batch.next_obs()), (drawn, drawn["new_obs"])]:
        index, t = rows["obs"]["policy"].T
        assert np.array_equal(rows["terminateds"], t == index + 2) and not rows["truncateds"].any()
        assert np.array_equal(successors["policy"][:, 1], np.where(rows["terminateds"], t, t + 1))


def test_that_wrapper_refuses_an_env_in_another_mode():
    with pytest.raises(OptionError, match="NEXT_STEP"):
        WithoutFinalObs(Native(AutoresetMode.NEXT_STEP, AutoresetMode.NEXT_STEP))


def spread():
    return simple_spread.parallel_env(max_cycles=4)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("games", "processes"), [(1, 0), (2, 0), (2, 2)])
def test_supersuits_rows_are_those_of_a_plain_loop_over_the_game(games, processes):
    seeds = []

    def make():
        env = supersuit.pettingzoo_env_to_vec_env_v1(spread())
        env = env if games == 1 else supersuit.concat_vec_envs_v1(env, games, processes)
        reset = env.reset
        env.reset = lambda seed=None, options=None: seeds.append(seed) or reset(seed, options)
        return env

    with RolloutWorker(make, rollout_fragment_length=10, seed=0) as worker:
        rows = worker.sample().unrolls()
        batch_seed = seeds[0]
    assert rows["obs"].shape[:2] == (3 * games, 10)
    for index in range(games):
        game, own = spread(), slice(3 * index, 3 * index + 3)
        obs, _ = game.reset(seed=batch_seed + index)
        finals = []
        for t in range(10):
            assert np.array_equal(rows["obs"][own, t], list(obs.values()))
            obs, rewards, _, truncateds, _ = game.step(dict(zip(game.agents, rows["actions"][own, t], strict=True)))
            assert np.array_equal(rows["rewards"][own, t], np.float32(list(rewards.values())))
            assert rows["truncateds"][own, t].tolist() == list(truncateds.values())
            if not game.agents:
                finals.append(list(obs.values()))
                obs, _ = game.reset()
        assert np.array_equal(rows["final_obs"].reshape(-1, 2, 18)[own], np.swapaxes(finals, 0, 1))


class Game(Duo):
    metadata, render_mode, possible_agents = {}, None, ["a", "b"]


def test_supersuit_keeps_the_last_steps_info():
    def make():
        return supersuit.pettingzoo_env_to_vec_env_v1(
            Game(see=lambda t: np.float32([t]), tell=lambda t: {"t": t} if t else {})
        )

    batch = RolloutWorker(make, info_keys={"t": -1}).sample()
    assert batch["info"]["t"].tolist() == (batch["t"] + 1).tolist()


def test_a_game_whose_reset_overwrites_supersuits_last_observations_is_refused():
    held = np.zeros(1, np.float32)

    def see(t):
        held[:] = t
        return held

    with pytest.raises(OptionError, match="PettingZoo env itself"):
        RolloutWorker(lambda: supersuit.pettingzoo_env_to_vec_env_v1(Game(see=see)))
