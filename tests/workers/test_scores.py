"""An episode's return is the game's own score, whatever clips its rewards or ends it further out."""

import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward

import headrace
from headrace import HeadraceError, RolloutWorker, sample_stream
from headrace.testing import CountingEnv
from tests.workers.test_episodes import until_episodes


def played(env, count=12, **options):
    with sample_stream(env, num_workers=0, seed=0, **options) as stream:
        batches, episodes = until_episodes(stream, count)
    return headrace.SampleBatch.concat_samples(batches), episodes


def results(env):
    return {(episode.length, episode.episode_return) for episode in played(env)[1]}


class WithoutInfo(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {}


def scaled(env):
    return TransformReward(env, lambda reward: reward / 100)


@pytest.mark.parametrize(
    "make",
    [
        lambda: scaled(RecordEpisodeStatistics(CountingEnv(), stats_key="game")),
        lambda: scaled(WithoutInfo(RecordEpisodeStatistics(CountingEnv()))),
        lambda: RecordEpisodeStatistics(scaled(RecordEpisodeStatistics(CountingEnv(), stats_key="game"))),
    ],
    ids=["other key", "no info", "two wrappers"],
)
def test_the_innermost_statistics_wrapper_gives_the_score_without_any_info(make):
    assert results(make) == {(5, 15), (1, 1), (12, 78)}


class Trial(gymnasium.Wrapper):
    """As in meta-learning: a new game begins within the episode."""

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs, _ = self.env.reset()
        return obs, reward, False, False, info


@pytest.mark.parametrize(("steps", "score"), [(8, 6 + 6 + 3), (9, 6 + 6 + 6), (2, 3)])
def test_an_episode_of_several_games_scores_them_all(steps, score):
    assert results(lambda: TimeLimit(scaled(Trial(RecordEpisodeStatistics(CountingEnv(3)))), steps)) == {(steps, score)}


@pytest.mark.parametrize(("steps", "mode"), [(4, "NextStep"), (6, "NextStep"), (6, "SameStep"), (8, "Disabled")])
def test_an_episode_of_several_games_is_refused_where_they_cannot_be_added_up(steps, mode):
    def one():
        return TimeLimit(Trial(RecordEpisodeStatistics(CountingEnv(3))), steps)

    with pytest.raises(HeadraceError, match="Put the statistics wrapper outside"):
        played(lambda: AsyncVectorEnv([one], autoreset_mode=mode))


@pytest.mark.parametrize("wrap", [scaled, WithoutInfo, partial(TimeLimit, max_episode_steps=12)])
def test_episodes_of_one_game_are_scored_in_other_processes_too(wrap):
    def make():
        return AsyncVectorEnv([lambda: wrap(RecordEpisodeStatistics(CountingEnv()))] * 2)

    assert results(make) == {(5, 15), (1, 1), (12, 78)}


def test_more_games_in_an_episode_than_the_wrapper_keeps_are_refused():
    with pytest.raises(HeadraceError, match="Raise its buffer_length"):
        played(lambda: TimeLimit(Trial(RecordEpisodeStatistics(CountingEnv(1), buffer_length=2)), 5))


class VectorLimit(gymnasium.vector.VectorWrapper):
    """Cuts each episode at its seventh step, and leaves the reset to its caller."""

    def step(self, actions):
        obs, rewards, terminateds, truncateds, info = self.env.step(actions)
        return obs, rewards / 100, terminateds, truncateds | (obs[:, 2] == 7), info


@pytest.mark.parametrize("statistics", ["single", "vector"])
def test_an_episode_that_a_vector_wrapper_cuts_has_the_score_so_far(statistics):
    def make():
        one = CountingEnv if statistics == "vector" else lambda: RecordEpisodeStatistics(CountingEnv())
        envs = SyncVectorEnv([one] * 2, autoreset_mode=AutoresetMode.DISABLED)
        return VectorLimit(gymnasium.wrappers.vector.RecordEpisodeStatistics(envs) if statistics == "vector" else envs)

    assert results(make) == {(5, 15), (1, 1), (7, 28)}


class OwnScore(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, {"episode": {"r": 1000 + obs[2]}} if terminated or truncated else {}


def test_an_envs_own_score_counts_unless_only_some_episodes_have_one():
    assert results(lambda: OwnScore(CountingEnv())) == {(5, 1005), (1, 1001), (12, 1012)}
    with pytest.raises(HeadraceError, match="Give a score at every end"):
        played(lambda: TimeLimit(OwnScore(CountingEnv()), 7))


def space_invaders(**options):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("space_invaders", 1, num_threads=1, max_num_frames_per_episode=1200, **options)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_vector_env_from_a_callable_scores_its_points_and_still_clips_its_rewards(mode):
    def counted():
        return gymnasium.wrappers.vector.TransformReward(space_invaders(autoreset_mode=mode), lambda pay: pay / 2)

    batch, episodes = played(counted, 1)
    unclipped, _ = played(partial(space_invaders, autoreset_mode=mode, reward_clipping=False), 1)
    assert batch["rewards"].tolist() == (np.sign(unclipped["rewards"]) / 2).tolist()
    assert episodes[0].episode_return == unclipped["rewards"][: episodes[0].length].sum() > 10


def test_an_ale_env_that_was_made_beforehand_is_refused():
    env = space_invaders()
    with pytest.raises(headrace.OptionError, match="Make it inside the callable"):
        RolloutWorker(lambda: env)


def test_ale_may_be_imported_by_the_callable_and_is_left_as_it_was():
    script = """
import sys, gymnasium, headrace
assert "ale_py" not in sys.modules
hooks = list(sys.meta_path)
headrace.RolloutWorker(lambda: gymnasium.make_vec("ale_py:ALE/Pong-v5", 1)).sample(num_timesteps=2)
assert isinstance(sys.modules["ale_py"].ALEVectorInterface, type)
assert not [hook for hook in sys.meta_path if "headrace" in type(hook).__module__ and hook not in hooks]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.vector.VectorWrapper], ids=["bare", "wrapped"])
def test_a_last_step_whose_info_the_env_withholds_is_a_gap(wrap):
    batch, episodes = played(lambda: wrap(space_invaders(autoreset_mode="SameStep")), 1, info_keys={"lives": -1})
    assert np.array_equal(batch["info"]["lives"] == -1, batch.episode_ends())
    assert episodes[0].info == {}
