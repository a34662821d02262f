"""`pop_episodes()` and the scores that it gives, held against plain loops and against the games themselves."""

from collections import Counter
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import NormalizeReward, RecordEpisodeStatistics, TimeLimit, TransformReward
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo.classic import leduc_holdem_v4

import headrace
from headrace import AgentResult, MLPPolicy, RandomPolicy, RolloutWorker, SampleBatch, SimpleAggregator, sample_stream
from headrace.aggregator import episode_history
from headrace.core.batch.episodes import RECORD, Episodes
from headrace.testing import CountingEnv
from headrace.workers.collect.counters import WorkerCounters
from tests.support import Numbering, Workers, kill, read_until
from tests.workers.multi_agent.support import Comers, Turns


def until_episodes(stream, count):
    batches = read_until(stream, lambda _: stream.stats()["episodes"] >= count)
    return batches, stream.pop_episodes()


def ends_in(batches):
    """The id, length and flag of each episode whose last row came fresh."""
    batch = SampleBatch.concat_samples(batches)
    last = batch.episode_ends() & ~batch["replayed"]
    return list(zip(*(x[last].tolist() for x in (batch["eps_id"], batch["t"] + 1, batch["terminateds"])), strict=True))


def assert_counted_whole(episodes):
    assert len({episode.eps_id for episode in episodes}) == len(episodes)
    assert {(episode.length, episode.episode_return) for episode in episodes} == {(5, 15), (1, 1), (12, 78)}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_episode_comes_once_with_its_last_fresh_row_and_never_from_replay(mode):
    options = {"rollout_fragment_length": 4, "train_batch_size": 20, "replay_proportion": 1}
    env = partial(SyncVectorEnv, [CountingEnv] * 3, autoreset_mode=mode)
    with sample_stream(env, num_workers=0, replay_buffer_num_slots=5, **options) as stream:
        popped = []
        for _ in range(30):
            batch, episodes = stream.next_batch(), stream.pop_episodes()
            assert [(one.eps_id, one.length, one.terminated) for one in episodes] == ends_in([batch])
            popped += episodes
        assert stream.pop_episodes() == []
        assert stream.stats()["episodes"] == len(popped)
        assert stream.stats()["episode_return_mean"] == np.mean([one.episode_return for one in popped[-100:]])
    assert_counted_whole(popped)
    assert {(episode.worker_index, len(episode.info), len(episode.agents)) for episode in popped} == {(1, 0, 0)}


def test_an_episode_is_whole_though_unrolls_of_it_were_dropped_and_is_there_after_close():
    options = {"num_envs_per_worker": 8, "rollout_fragment_length": 3, "train_batch_size": 9, "broadcast_interval": 1}
    with sample_stream(CountingEnv, num_workers=0, max_policy_lag=0, **options) as stream:
        batches = [stream.next_batch() for _ in range(40)]
    episodes = stream.pop_episodes()
    assert len(ends_in(batches)) < len(episodes) == stream.stats()["episodes"]
    assert_counted_whole(episodes)


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("tree", [0, 1], ids=["simple", "tree"])
def test_episodes_keep_their_info_and_their_worker_across_a_restart(tree, transport):
    class Signed(CountingEnv):
        def step(self, action):
            context = headrace.worker_context()
            *results, _ = super().step(action)
            return *results, {"by": context.worker_index, "t": self._t} | (
                {"late": True} if context.num_restarts else {}
            )

    options = {"rollout_fragment_length": 4, "train_batch_size": 28, "num_envs_per_worker": 3, "transport": transport}
    options |= {"replay_proportion": 1, "replay_buffer_num_slots": 8, "num_aggregation_workers": tree}
    with sample_stream(partial(Signed, step_seconds=0.0005), **options) as stream:
        episodes = []

        def until(wanted):
            return read_until(stream, lambda _: episodes.extend(stream.pop_episodes()) or any(map(wanted, episodes)))

        batches = until(lambda episode: episode.worker_index == 2)
        kill(stream.workers.remote_workers()[1])
        batches += until(lambda episode: "late" in episode.info)
        assert stream.stats()["episodes"] == len(episodes)
    assert [(episode.eps_id, episode.length, episode.terminated) for episode in episodes] == ends_in(batches)
    assert all((one.info["by"], one.info["t"]) == (one.worker_index, one.length) for one in episodes)
    assert {episode.worker_index for episode in episodes if "late" in episode.info} == {2}
    assert_counted_whole(episodes)


@pytest.mark.usefixtures("ray_cluster")
def test_a_users_own_workers_are_numbered_from_one_and_their_episodes_added_up():
    import ray

    def spoil(columns):
        return columns | {"rewards": columns["name"], "truncateds": columns["n"] % 20 == 19}

    workers = Workers(ray.remote(Numbering).remote(name, spoil=spoil) for name in (1, 2))
    with SimpleAggregator(workers, deterministic=True, seed=0) as stream:
        _, episodes = until_episodes(stream, 20)
        with pytest.raises(headrace.OptionError, match="needs a WorkerSet"):
            stream.evaluate(1)
    found = {(one.worker_index, one.episode_return, one.length, one.eps_id, one.terminated) for one in episodes}
    assert found == {(1, 20, 20, -1, False), (2, 40, 20, -1, False)}


@given(st.lists(st.integers(1, 150) | st.just("pop") | st.just("mean"), max_size=60))
def test_the_history_keeps_the_newest_within_its_bound_and_the_last_hundred_for_the_means(moves):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(episode_history, "KEPT", 400)
        patch.setattr(episode_history, "_PIECES_TO_JOIN", 3)
        history, count, popped = episode_history.EpisodeHistory(), 0, 0
        for move in [*moves, "mean", "pop"]:
            if move == "mean":
                assert history.recent()[0].tolist() == list(range(count))[-100:]
            elif move == "pop":
                found = history.pop().as_objects()
                assert min(count - popped, 400) <= len(found) <= min(count - popped, 800)
                assert [one.episode_return for one in found] == list(range(count - len(found), count))
                assert all(one.info == ({} if one.episode_return % 2 else {"n": one.episode_return}) for one in found)
                popped = count
            else:
                table = np.zeros(move, RECORD)
                table["return"] = numbers = count + np.arange(move)
                even = np.flatnonzero(numbers % 2 == 0)
                history.add(Episodes(table, {(("info", "n"), "i"): (even, numbers[even])}))
                count += move


def test_a_hundred_thousand_episodes_wait_to_be_popped():
    options = {"num_workers": 0, "num_envs_per_worker": 2000, "train_batch_size": 100_000}
    with sample_stream("CartPole-v1", **options) as stream:
        _, episodes = until_episodes(stream, 130_000)
        assert 100_000 <= len(episodes) < stream.stats()["episodes"]


@pytest.mark.parametrize("native", [False, True])
def test_the_score_is_that_of_the_statistics_wrapper_and_the_rewards_stay_as_given(native):
    def make():
        if not native:
            return NormalizeReward(RecordEpisodeStatistics(gymnasium.make("CartPole-v1")))
        wrappers = gymnasium.wrappers.vector
        return wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", 4)))

    with sample_stream(make, num_workers=0, num_envs_per_worker=4, seed=0) as stream:
        batches, episodes = until_episodes(stream, 100)
        assert stream.stats()["episode_return_mean"] == stream.stats()["episode_len_mean"]
    assert batches[-1]["rewards"].max() < 0.5
    assert [episode.episode_return for episode in episodes] == [length for _, length, _ in ends_in(batches)]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_one_envs_reset_leaves_the_others_scores_in_a_vector_wrapper(mode):
    def make():
        envs = SyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 3, autoreset_mode=mode)
        return gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)

    with sample_stream(make, num_workers=0, seed=0) as stream:
        _, episodes = until_episodes(stream, 20)
    assert [episode.episode_return for episode in episodes] == [episode.length for episode in episodes]


def test_rewards_of_shape_one_give_a_score_too():
    def make():
        boxed = TransformReward(CountingEnv(), np.atleast_1d)
        return TransformReward(RecordEpisodeStatistics(boxed), np.sign)

    with sample_stream(make, num_workers=0) as stream:
        assert_counted_whole(until_episodes(stream, 3)[1])


class Lives(gymnasium.Wrapper):
    """A life ends every third step. Only the end of the game resets what is inside."""

    over, obs = True, None

    def reset(self, **options):
        return self.env.reset(**options) if self.over or options.get("seed") is not None else (self.obs, {})

    def step(self, action):
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        return self.obs, reward, terminated or (not self.over and self.obs[2] % 3 == 0), truncated, info


class GivingUp(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or obs[2] == 7, truncated, info


def clipped(wrapper):
    return TransformReward(wrapper(RecordEpisodeStatistics(CountingEnv())), np.sign)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("vector", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")], ids=["sync", "async"])
@pytest.mark.parametrize("length", [1, 4, 50])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("wrapper", "longest"), [(Lives, (12, 78)), (GivingUp, (7, 28)), (partial(TimeLimit, max_episode_steps=7), (7, 28))]
)
def test_a_lost_life_is_no_episode_but_any_other_end_without_a_score_is(wrapper, longest, mode, length, vector):
    env = partial(vector, [partial(clipped, wrapper)] * 2, autoreset_mode=mode)
    with sample_stream(env, num_workers=0, rollout_fragment_length=length, train_batch_size=50) as stream:
        if vector is not SyncVectorEnv and mode is AutoresetMode.SAME_STEP and wrapper is not Lives:
            with pytest.raises(headrace.HeadraceError, match="before its score could be read"):
                until_episodes(stream, 30)
            return
        _, episodes = until_episodes(stream, 30)
    for parity in (0, 1):
        played = [(episode.length, episode.episode_return) for episode in episodes if episode.eps_id % 2 == parity]
        assert played == ([(5, 15), (1, 1), longest] * 30)[: len(played)]
        assert len(played) > 8


class Monitor(gymnasium.Wrapper):
    """What Headrace reads of Stable-Baselines3's."""

    total_steps, rewards, get_episode_rewards = 0, (), None

    def reset(self, **options):
        self.rewards = []
        return self.env.reset(**options)

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.total_steps += 1
        self.rewards.append(reward)
        score = {"episode": {"r": sum(self.rewards)}} if terminated or truncated else {}
        return obs, reward, terminated, truncated, info | score


class StubbornLives(gymnasium.Wrapper):
    """As EpisodicLifeEnv: until the game is over, no reset reaches it."""

    over, obs = True, None

    def reset(self, **options):
        return self.env.reset(**options) if self.over else (self.obs, {})

    def step(self, action):
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        return self.obs, reward, terminated or self.obs[1] > 0, truncated, info


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("statistics", [RecordEpisodeStatistics, Monitor])
def test_an_evaluation_counts_no_game_that_the_one_before_it_began(statistics):
    def make():
        return StubbornLives(statistics(gymnasium.make("CartPole-v1")))

    with sample_stream(make, num_workers=0, num_envs_per_worker=4, seed=0) as stream:
        episodes = [episode for _ in range(3) for episode in stream.evaluate(4, explore=True).result(60)]
    assert len(episodes) == 12
    assert [episode.episode_return for episode in episodes] == [episode.length for episode in episodes]


class OneLife(gymnasium.Wrapper):
    """As AtariPreprocessing with `terminal_on_life_loss`: a new game after each life, which opens with a no-op."""

    def reset(self, **options):
        self.env.reset(**options)
        obs, _, _, _, info = self.env.step(0)
        self.steps = 0
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        return obs, reward, terminated or self.steps == 3, truncated, info


@pytest.mark.parametrize("statistics", [RecordEpisodeStatistics, Monitor])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_new_game_that_opens_with_no_ops_is_not_taken_for_the_next_life(statistics, mode):
    env = partial(SyncVectorEnv, [lambda: OneLife(statistics(gymnasium.make("CartPole-v1")))] * 2, autoreset_mode=mode)
    with sample_stream(env, num_workers=0, seed=0) as stream:
        stream.next_batch()
        episodes = stream.pop_episodes()
    assert len(episodes) > 150
    assert {(episode.episode_return, episode.length) for episode in episodes} == {(4, 3)}  # The no-op scores too.


def test_an_atari_games_score_is_the_emulators_while_its_rewards_stay_clipped():
    name = "ALE/SpaceInvaders-v5"
    policy = RandomPolicy(*headrace.env_spaces(name))
    with sample_stream(name, policy, num_workers=0, seed=0, info_keys={"lives": 0}) as stream:
        batches, episodes = until_episodes(stream, 2)
        seed = WorkerCounters(0, 1)
    batch = SampleBatch.concat_samples(batches)
    seed.next_seed()  # The policy's.
    game, scores, score = gymnasium.make_vec(name, 1, reward_clipping=False), [], 0
    game.reset(seed=seed.next_seed())
    for action, reward in zip(batch["actions"], batch["rewards"], strict=True):
        _, (points,), (over,), _, _ = game.step(action[None])
        assert reward == np.sign(points)
        score += points
        if over:
            scores, score = [*scores, score], 0
            game.step(action[None])
    assert [episode.episode_return for episode in episodes] == scores
    assert min(scores) > batch["rewards"][batch["eps_id"] == episodes[0].eps_id].sum() > 0
    assert set(batch["info"]["lives"]) == {0, 1, 2, 3}


@pytest.mark.parametrize("episodic_life", [False, True])
@pytest.mark.slow
def test_the_score_of_envpools_atari_is_unclipped_and_over_all_lives(episodic_life):
    def make():
        import envpool

        options = {"episodic_life": episodic_life, "reward_clip": True, "num_threads": 1}
        return envpool.make_gymnasium("SpaceInvaders-v5", num_envs=2, seed=0, **options)

    info_keys = {"reward": 0.0, "terminated": False, "env_id": 0}
    with sample_stream(make, num_workers=0, seed=0, info_keys=info_keys) as stream:
        batches, episodes = until_episodes(stream, 4)
    batch = SampleBatch.concat_samples(batches)
    info, games = batch["info"], {}
    for env in (0, 1):
        rows = np.flatnonzero(info["env_id"] == env)
        for game in np.split(rows, np.flatnonzero(info["terminated"][rows]) + 1)[:-1]:
            games[batch["eps_id"][game[-1]]] = info["reward"][game].sum(), len(game)
    assert {episode.eps_id: (episode.episode_return, episode.length) for episode in episodes} == games
    assert batch["rewards"].max() == 1 < info["reward"].max()


def test_envpools_atari_is_scored_over_all_lives_though_a_wrapper_withholds_its_info():
    class Silent(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    def make():
        import envpool

        return Silent(envpool.make_gymnasium("Breakout-v5", num_envs=1, num_threads=1, episodic_life=True))

    with sample_stream(make, num_workers=0, seed=0) as stream:
        batches, episodes = until_episodes(stream, 2)
    lives = [length for _, length, _ in ends_in(batches)]
    assert [episode.length for episode in episodes[:2]] == [sum(lives[:5]), sum(lives[5:10])]


def test_a_policy_made_for_gymnasiums_atari_env_is_told_where_to_get_the_spaces():
    spaces = headrace.env_spaces("ALE/Pong-v5")
    with gymnasium.make("ALE/Pong-v5") as raw, pytest.raises(headrace.OptionError, match=r"headrace\.env_spaces"):
        sample_stream("ALE/Pong-v5", RandomPolicy(raw.observation_space, raw.action_space), num_workers=0)
    assert spaces[0].shape == (4, 84, 84)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("option", ["episodic_life", "life_loss_info"])
def test_ales_ends_at_a_lost_life_are_refused(option, mode):
    with pytest.raises(headrace.OptionError, match=f"With {option}=True.*Leave it out"):
        RolloutWorker(partial(gymnasium.make_vec, "ale_py:ALE/Breakout-v5", 1, autoreset_mode=mode, **{option: True}))


class Pushing(MLPPolicy):
    """Heads for the goal too slowly to reach every one."""

    def compute_actions(self, obs, state, **options):
        return (obs["desired_goal"] - obs["achieved_goal"]).clip(-1, 1).astype(np.float32), (), {}


def test_a_goal_envs_success_rate_is_that_of_a_plain_loop():
    def make():
        return gymnasium.make("gymnasium_robotics:PointMaze_UMaze-v3", continuing_task=False, max_episode_steps=60)

    with sample_stream(make, Pushing, num_workers=0, seed=0, info_keys={"success": False}) as stream:
        batches, episodes = until_episodes(stream, 40)
    seed, successes = WorkerCounters(0, 1), []
    seed.next_seed()  # The policy's.
    with make() as env:
        obs, _ = env.reset(seed=seed.next_seed())
        while len(successes) < len(episodes):
            obs, _, terminated, truncated, info = env.step(Pushing.compute_actions(None, obs, ())[0])
            if terminated or truncated:
                successes.append(info["success"])
                obs, _ = env.reset()
    batch = SampleBatch.concat_samples(batches)
    assert 0 < np.mean(successes) < 1
    assert [episode.info["success"] for episode in episodes] == successes
    assert batch["info"]["success"][batch.episode_ends()].tolist() == successes


def test_poker_sums_to_zero_with_what_a_player_wins_before_its_first_move():
    players = {"policies": ["first", "second"], "policy_mapping_fn": {"player_0": "first", "player_1": "second"}.get}
    with sample_stream(leduc_holdem_v4.env, num_workers=0, seed=0, **players) as stream:
        _, episodes = until_episodes(stream, 200)
        assert stream.stats()["episode_return_mean"] == 0
    results = [result for episode in episodes for result in episode.agents.values()]
    assert all(sum(result.episode_return for result in episode.agents.values()) == 0 for episode in episodes)
    assert Counter(result.policy_id for result in results) == {"first": len(episodes), "second": len(episodes)}
    assert any(result.episode_return > 0 and not result.length for result in results)


def test_each_agents_return_is_all_that_the_env_paid_it():
    class PayingTheDead(Comers):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, {"early": 1000.0} | rewards, *rest

    with sample_stream(partial(Turns, "abab"), num_workers=0) as stream:
        episode = until_episodes(stream, 1)[1][0]
    assert episode.agents == {"a": AgentResult("default_policy", 6, 2), "b": AgentResult("default_policy", 10, 2)}
    assert (episode.episode_return, episode.length, episode.terminated) == (16, 4, True)

    stays = {"early": range(1), "late": range(1, 3), "quiet": range(3)}
    with sample_stream(partial(PayingTheDead, stays), num_workers=0) as stream:
        episode = until_episodes(stream, 1)[1][0]
    paid = {agent: (result.episode_return, result.length) for agent, result in episode.agents.items()}
    assert paid == {"early": (2010, 1), "late": (63, 2), "quiet": (66, 3)}
    assert episode.info == {"early": {"tick": 1}, "late": {"tick": 3}, "quiet": {"tick": 3}}
    assert not episode.terminated
