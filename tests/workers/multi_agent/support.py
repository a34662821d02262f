"""Envs that log what really happened, and small leagues."""

from collections import defaultdict

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic import rps_v2

import headrace
from headrace import MLPPolicy
from headrace.testing import CountingPolicy

OBS, ACTIONS = Box(0, 2**31, (4,), np.int64), Discrete(1000)


class Logged:
    """An agent sees `[env's name, episode, tick, its own number]`. `log` maps each such sight to what followed."""

    def __init__(self, agents, log):
        self.possible_agents, self.log = list(agents), {} if log is None else log
        self.episode, self.name = -1, None

    def observation_space(self, agent):
        return OBS

    def action_space(self, agent):
        return ACTIONS

    def begin(self, seed):
        self.name, self.episode, self.tick = self.name or seed, self.episode + 1, 0

    def observe(self, agent):
        return np.array([self.name, self.episode, self.tick, self.possible_agents.index(agent)])

    def state(self):
        return np.array([self.name, self.episode, self.tick])


class Comers(Logged, ParallelEnv):
    """Each agent acts in the ticks that `stays` gives it. "quiet" leaves without a flag."""

    def __init__(self, stays, log=None):
        super().__init__(stays, log)
        self.stays = stays

    def present(self):
        return [agent for agent, ticks in self.stays.items() if self.tick in ticks]

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.agents = self.present()
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents or set(actions) == set(self.agents)
        seen = {agent: tuple(self.observe(agent)) for agent in actions}
        self.tick += 1
        self.agents = self.present()
        obs = {agent: self.observe(agent) for agent in [*actions, *self.agents]}
        rewards = {agent: 10.0 * self.tick + self.possible_agents.index(agent) for agent in obs}
        ended = {agent: agent not in self.agents and agent != "quiet" for agent in obs}
        for agent, action in actions.items():
            self.log[seen[agent]] = (action, rewards[agent], tuple(obs[agent]), agent not in self.agents)
        return obs, rewards, ended, dict.fromkeys(obs, False), {agent: {"tick": self.tick} for agent in obs}


class Turns(Logged, AECEnv):
    """Agents move in `order`. Each move pays every agent the tick, so a reward is a sum over others' moves too."""

    def __init__(self, order, log=None):
        super().__init__(sorted(set(order)), log)
        self.order = order

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.agents, self.open = list(self.possible_agents), {}
        self._cumulative_rewards, self.infos = dict.fromkeys(self.agents, 0.0), {agent: {} for agent in self.agents}
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.select(self.order[0])

    def select(self, agent):
        self.agent_selection = agent
        if agent in self.open:
            tick, seen, action = self.open.pop(agent)
            reward = sum(range(tick + 1, self.tick + 1))
            self.log[seen] = (action, reward, tuple(self.observe(agent)), self.terminations[agent])

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self.agents.remove(agent)
        else:
            self.open[agent] = (self.tick, tuple(self.observe(agent)), action)
            self._cumulative_rewards[agent] = 0.0
            self.tick += 1
            for other in self.agents:
                self._cumulative_rewards[other] += self.tick
                self.terminations[other] = other not in self.order[self.tick :]
        leaving = [other for other in self.agents if self.terminations[other]]
        if self.agents:
            self.select(leaving[0] if leaving else self.order[self.tick])


class Varied(CountingPolicy):
    def compute_actions(self, obs, state, **options):
        actions, state, extras = super().compute_actions(obs, state, **options)
        return actions + obs[:, 1:].sum(axis=1) % 100, state, extras


STAYS = {"host": range(7), "guest": range(2, 5), "quiet": range(3), "ghost": [0, 1, 4, 5]}


def rows_of(batch):
    """The valid rows of all policies, as dicts."""
    for policy_id, part in batch.items():
        columns = {**part, "next_obs": part.next_obs()}
        for row in np.flatnonzero(part["valid"]):
            yield {"policy": policy_id} | {name: column[row] for name, column in columns.items()}


def check_against_log(batches, log):
    rows = [row for batch in batches for row in rows_of(batch)]
    told = {
        tuple(r["obs"]): (r["actions"], r["rewards"], tuple(r["next_obs"]), r["terminateds"] or r["truncateds"])
        for r in rows
    }
    assert len(told) == len(rows) == sum(batch.count for batch in batches)
    assert told == log
    assert all(row["state_in"] == row["t"] for row in rows)
    episodes = {(row["eps_id"], tuple(row["obs"][:2])) for row in rows}
    assert len(episodes) == len(dict(episodes)) == len({played for _, played in episodes})
    for part in [part for batch in batches for part in batch.values()]:
        view = part.unrolls()
        assert (view["initial_state"] == view["state_in"][:, 0]).all()
        assert (view["agent_id"] == view["agent_id"][:, :1]).all()
        assert view["valid"][:, 0].all() and (np.diff(view["valid"].astype(int)) <= 0).all()


def constant(action):
    return CountingPolicy(config={"action": action})


def duel(**options):
    return headrace.sample_stream(lambda: rps_v2.parallel_env(max_cycles=5), **{"num_workers": 0, "seed": 0} | options)


def against(opponent):
    return lambda agent: "main" if agent == "player_0" else opponent


def actions_by_policy(stream, batches=4):
    found = defaultdict(set)
    for _ in range(batches):
        for row in rows_of(stream.next_batch()):
            found[row["policy"]].add(int(row["actions"]))
    return found


SMALL = {"rollout_fragment_length": 5, "train_batch_size": 10}


def mlp(action):
    policy = MLPPolicy(Discrete(4), Discrete(3), {"hidden_sizes": ()})
    policy.set_weights({"w0": np.zeros((4, 3)), "b0": 100.0 * (np.arange(3) == action)})
    return policy
