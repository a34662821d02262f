"""The PettingZoo envs that Headrace and the peers share, and two lean ways to step them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv

from comparison.workloads import AGENTS_AN_ENV, CHEAP_AGENTS, SPREAD

_EPISODE_STEPS = 100


class CheapAgents(ParallelEnv):
    """A step only builds the five dicts that PettingZoo asks for. Observations change at resets alone."""

    metadata = {"name": "cheap_agents"}  # noqa: RUF012
    render_mode = None
    _OBSERVATIONS = gymnasium.spaces.Box(-1, 1, (4,))
    _ACTIONS = gymnasium.spaces.Discrete(2)

    def __init__(self, num_agents: int) -> None:
        self.possible_agents = [f"agent_{index}" for index in range(num_agents)]
        self._random = np.random.default_rng()

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._OBSERVATIONS

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._ACTIONS

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._t = 0
        self._obs = dict(zip(self.agents, self._random.random((len(self.agents), 4), np.float32), strict=True))
        return dict(self._obs), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        self._t += 1
        agents = self.agents
        obs = dict(self._obs)
        ended = self._t == _EPISODE_STEPS
        if ended:
            self.agents = []
        infos = {agent: {} for agent in agents}
        return obs, dict.fromkeys(agents, 1.0), dict.fromkeys(agents, ended), dict.fromkeys(agents, False), infos


def simple_spread() -> ParallelEnv:
    """MPE's, with its defaults: 3 agents, and episodes of 25 steps."""
    from mpe2.simple_spread.simple_spread import parallel_env

    return parallel_env()


PARALLEL_ENVS = {SPREAD: simple_spread, CHEAP_AGENTS: partial(CheapAgents, AGENTS_AN_ENV[CHEAP_AGENTS])}


class AgentRows(VectorEnv):
    """Parallel envs as a vector env with a row for each agent, which spares the peers their multi-agent paths.

    It relies on what holds for these envs alone: all agents have the same spaces, and all episodes the same length.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int, env: str) -> None:
        self.num_envs = num_envs
        self._envs = [PARALLEL_ENVS[env]() for _ in range(num_envs // AGENTS_AN_ENV[env])]
        self._agents = self._envs[0].possible_agents
        self.single_observation_space = self._envs[0].observation_space(self._agents[0])
        self.single_action_space = self._envs[0].action_space(self._agents[0])
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def _column(self, results: list[tuple[dict[str, Any], ...]], index: int) -> np.ndarray:
        return np.array([result[index][agent] for result in results for agent in self._agents])

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return self._column([env.reset() for env in self._envs], 0), {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        if not self._envs[0].agents:
            unended = np.zeros(self.num_envs, bool)
            return self.reset()[0], np.zeros(self.num_envs), unended, unended, {}
        left = iter(actions.tolist())
        results = [env.step(dict(zip(self._agents, left, strict=False))) for env in self._envs]
        obs, rewards, terminateds, truncateds = (self._column(results, index) for index in range(4))
        return obs, rewards, terminateds, truncateds, {}


class PlainParallelLoop:
    """One pass of the policy for all agents of all envs. It stores and checks nothing, and never reads a reward."""

    def __init__(self, make_env: Callable[[], ParallelEnv], num_envs: int, policy: Any) -> None:
        self._envs = [make_env() for _ in range(num_envs)]
        self._obs = [env.reset(seed=index)[0] for index, env in enumerate(self._envs)]
        self._policy = policy

    def step(self) -> int:
        """Steps each env once, and returns the number of agent steps."""
        rows = np.array([obs[agent] for env, obs in zip(self._envs, self._obs, strict=True) for agent in env.agents])
        actions = iter(self._policy.compute_actions(rows, ())[0].tolist())
        for index, env in enumerate(self._envs):
            obs = env.step(dict(zip(env.agents, actions, strict=False)))[0]
            self._obs[index] = obs if env.agents else env.reset()[0]
        return len(rows)
