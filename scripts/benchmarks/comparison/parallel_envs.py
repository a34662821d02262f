"""The PettingZoo envs that Headrace and the peers share, and a plain loop over them."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from pettingzoo import ParallelEnv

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
