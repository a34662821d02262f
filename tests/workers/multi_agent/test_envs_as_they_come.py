"""PettingZoo envs that are real, or that use the freedom which its API leaves them."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mpe2.simple_speaker_listener import simple_speaker_listener
from mpe2.simple_spread import simple_spread
from pettingzoo import ParallelEnv
from pettingzoo.classic import connect_four_v3, rps_v2
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

import headrace
from headrace import BatchError, RolloutWorker
from headrace.core import nest
from tests.workers.multi_agent.support import Turns, Varied, rows_of


def plain_loop(env, seed, actions):
    """By agent, `(obs, reward, successor, terminated, truncated)` for each of its `actions` in one episode."""
    actions = {agent: iter(own) for agent, own in actions.items()}
    steps, last = defaultdict(list), {}
    if isinstance(env, ParallelEnv):
        obs, _ = env.reset(seed=seed)
        while env.agents:
            last = nest.copy({agent: obs[agent] for agent in env.agents})
            obs, *outcome, _ = env.step({agent: next(actions[agent]) for agent in env.agents})
            for agent, before in last.items():
                reward, terminated, truncated = (part[agent] for part in outcome)
                steps[agent].append((before, np.float32(reward), nest.copy(obs[agent]), terminated, truncated))
        return steps
    env.reset(seed=seed)
    for agent in env.agent_iter():
        obs, reward, terminated, truncated, _ = nest.copy(env.last())
        if agent in last:
            steps[agent].append((last[agent], np.float32(reward), obs, terminated, truncated))
        last[agent] = obs
        env.step(None if terminated or truncated else next(actions[agent]))
    return steps


@pytest.mark.parametrize(
    "make",
    [
        simple_spread.parallel_env,
        simple_speaker_listener.parallel_env,
        simple_spread.env,
        connect_four_v3.env,
        rps_v2.env,
    ],
)
def test_rows_equal_a_plain_loops(make):
    env, seeds = make(), []

    class Noting(BaseParallelWrapper if isinstance(env, ParallelEnv) else BaseWrapper):
        def reset(self, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    with RolloutWorker(lambda: Noting(make()), None, 2, 7, 0, policies=env.possible_agents) as worker:
        batch = worker.sample(num_episodes=2)
    ids = sorted({eps_id for own in batch.values() for eps_id in own["eps_id"]})
    assert len(ids) == 2
    for eps_id, seed in zip(ids, seeds, strict=False):
        rows = {agent: np.flatnonzero(own["eps_id"] == eps_id) for agent, own in batch.items()}
        wanted = plain_loop(env, seed, {agent: batch[agent]["actions"][own] for agent, own in rows.items()})
        for agent, own in batch.items():
            columns = own["obs"], own["rewards"], own.next_obs(), own["terminateds"], own["truncateds"]
            np.testing.assert_equal([nest.take(columns, row) for row in rows[agent]], wanted[agent])


class Traffic(ParallelEnv):
    """A car with a name that was never used enters at each step, and drives for three. It sees its number and age."""

    metadata = {}  # noqa: RUF012
    render_mode = None
    number = 0

    def observation_space(self, agent):
        return Box(0, 10**6, (2,), np.int64)

    def action_space(self, agent):
        return Discrete(1000)

    def _enter(self):
        self.number += 1
        self.ages[f"car {self.number}"] = 0

    def _obs(self):
        return {car: np.array([int(car[4:]), age]) for car, age in self.ages.items()}

    def reset(self, seed=None, options=None):
        self.ages, self.t = {}, 0
        self._enter()
        self.agents = list(self.ages)
        return self._obs(), {}

    def step(self, actions):
        self.t += 1
        self.ages = {car: self.ages[car] + 1 for car in actions}
        if self.t < 20:
            self._enter()
        self.agents = [car for car, age in self.ages.items() if age < 3]
        ended = {car: age == 3 for car, age in self.ages.items()}
        return self._obs(), dict.fromkeys(actions, 1.0), ended, dict.fromkeys(ended, False), {}


@pytest.mark.parametrize("options", [{}, {"keep_agents_together": True}, {"batch_mode": "episodes"}])
def test_agents_that_no_list_names_are_played_under_their_own_names(options):
    with headrace.sample_stream(Traffic, Varied, num_workers=0, rollout_fragment_length=5, **options) as stream:
        rows = [row for _ in range(2) for row in rows_of(stream.next_batch())]
        episode = stream.pop_episodes()[0]
    assert all(row["agent_id"] == f"car {row['obs'][0]}" for row in rows)
    assert all(row["obs"][1] == row["t"] == row["state_in"] == row["next_obs"][1] - 1 for row in rows)
    assert len({(row["agent_id"], row["t"]) for row in rows}) == len(rows) >= 1000
    assert [(agent.length, agent.episode_return) for agent in episode.agents.values()] == [(3, 3)] * 20


def test_ever_new_names_take_no_more_room():
    with RolloutWorker(Traffic, Varied, 1, 5) as worker:
        for _ in range(200):
            worker.sample()
        loop = worker._collector._loop
        assert len(loop.table.agents) < 50
        assert loop.rows.capacity < 100


class Scored(ParallelEnv):
    """Each step pays 1, and is worth 25 points. "b" dies in step 2, and is back after step 3. `tells` get a score."""

    metadata, render_mode = {}, None
    possible_agents = ("a", "b")

    def __init__(self, tells=possible_agents, last_obs=True, ending="terminated"):
        self.tells, self.last_obs, self.ending = tells, last_obs, ending

    def observation_space(self, agent):
        return Discrete(9)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.points = 0, ["a", "b"], {"a": 0, "b": 0}
        return dict.fromkeys(self.agents, 0), {"a": {}, "b": {}}

    def step(self, actions):
        self.t += 1
        self.agents = [] if self.t == 5 else ["a"] if self.t == 2 else ["a", "b"]
        told = list({**actions, **dict.fromkeys(self.agents)})
        infos = {agent: {} for agent in told}
        for agent in actions:
            self.points[agent] += 25
            if agent not in self.agents and agent in self.tells:
                infos[agent]["episode"] = {"r": self.points[agent]}
                self.points[agent] = 0
        obs = dict.fromkeys(told if self.last_obs else self.agents, self.t)
        flags = [{agent: agent not in self.agents and self.ending == name for agent in told} for name in ENDINGS]
        return obs, {agent: float(agent in actions) for agent in told}, *flags, infos


ENDINGS = ("terminated", "truncated")


@pytest.mark.parametrize(("tells", "scores"), [("ab", [125, 100]), ("b", [5, 100]), ("", [5, 4])])
def test_an_agents_score_is_what_the_env_reports_for_each_life_or_else_its_rewards(tells, scores):
    with headrace.sample_stream(partial(Scored, tells), num_workers=0) as stream:
        stream.next_batch()
        episode = stream.pop_episodes()[0]
    assert [episode.agents[agent].episode_return for agent in "ab"] == scores
    assert episode.episode_return == sum(scores)


def test_scores_that_come_only_sometimes_are_refused_as_for_a_single_env():
    class Sometimes(Scored):
        def reset(self, seed=None, options=None):
            self.tells = "" if self.tells else "a"
            return super().reset()

    with RolloutWorker(Sometimes) as worker, pytest.raises(BatchError, match="cannot be compared"):
        worker.sample()


@pytest.mark.parametrize("ending", ["truncated", "without a flag"])
def test_an_agent_that_is_cut_short_without_a_last_observation_is_refused(ending):
    make = partial(Scored, last_obs=False, ending=ending)
    with RolloutWorker(make) as worker, pytest.raises(BatchError, match="no observation for agent 'b'"):
        worker.sample()


def test_a_terminated_agent_needs_no_last_observation():
    with RolloutWorker(partial(Scored, last_obs=False)) as worker:
        rows = list(rows_of(worker.sample()))
    assert all(row["next_obs"] == row["obs"] + (not row["terminateds"]) for row in rows)


def test_a_turn_based_agent_may_end_and_be_back_at_once():
    class Phoenix(Turns):
        def step(self, action):
            if action is None and self.tick == 2:
                self.terminations["a"] = False
                self._cumulative_rewards["a"] = 0.0
                return
            super().step(action)
            self.terminations["a"] |= self.tick == 2

    with RolloutWorker(partial(Phoenix, "aaaa"), Varied, 2, 8) as worker:
        steps = worker.sample()["default_policy"]
    assert steps["obs"][:, 2].tolist() == [0, 1, 2, 3] * 4
    assert steps["t"].tolist() == steps["state_in"].tolist() == [0, 1] * 8


def test_envs_that_write_to_one_shared_array_each_get_their_own_observations():
    shared = np.zeros(2, np.int64)

    class Sharing(Scored):
        def observation_space(self, agent):
            return Box(0, 2**31, (2,), np.int64)

        def reset(self, seed=None, options=None):
            shared[:] = self.seed, _ = seed, 0
            return dict.fromkeys(super().reset()[0], shared), {}

        def step(self, actions):
            obs, *rest = super().step(actions)
            shared[:] = self.seed, self.t
            return dict.fromkeys(obs, shared), *rest

    with RolloutWorker(Sharing, num_envs=3) as worker:
        rows = list(rows_of(worker.sample()))
    assert len({row["obs"][0] for row in rows}) == len({row["eps_id"] for row in rows})


@pytest.mark.parametrize("length", [1, 2, 3])
def test_no_episode_of_a_team_is_reported_before_its_last_round(length):
    options = {"rollout_fragment_length": length, "train_batch_size": 1, "keep_agents_together": True}
    delivered = defaultdict(int)
    with headrace.sample_stream(partial(Turns, "aababb"), Varied, num_workers=0, **options) as stream:
        episodes = []
        while len(episodes) < 6:
            for row in rows_of(stream.next_batch()):
                delivered[row["eps_id"]] += 1
            episodes += stream.pop_episodes()
            assert all(delivered[episode.eps_id] == 6 for episode in episodes)
