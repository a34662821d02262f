"""PettingZoo's parallel and turn-based envs behind one interface."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from headrace.core import nest
from headrace.core.nest import Nest
from headrace.workers.envs import Agent, MultiAgentEnv


class Turn(NamedTuple):
    """News for one agent. Unless it is done, it must act on it now."""

    agent: Agent
    obs: Nest
    """The env cannot write to it before it is read."""
    reward: float
    """Since its last action."""
    terminated: bool
    truncated: bool
    info: Nest


def _info_of(agent: Agent, infos: object) -> Nest:
    return infos.get(agent, {}) if isinstance(infos, (dict, Mapping)) else {}


class ParallelGame:
    def __init__(self, env: Any) -> None:
        self.env = env
        self._obs: dict[Agent, Nest] = {}

    def reset(self, seed: int) -> list[Turn]:
        obs, infos = self.env.reset(seed=seed)
        self._obs = nest.copy(dict(obs))
        return [Turn(agent, obs[agent], 0.0, False, False, _info_of(agent, infos)) for agent in self.env.agents]

    def step(self, actions: dict[Agent, Nest]) -> list[Turn]:
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        self._obs |= nest.copy(dict(obs))
        live = dict.fromkeys(self.env.agents)
        turns = []
        for agent in actions | live:
            terminated = bool(terminations.get(agent))
            # An agent that leaves without a word was cut short.
            truncated = bool(truncations.get(agent)) or (agent not in live and not terminated)
            reward, info = rewards.get(agent, 0.0), _info_of(agent, infos)
            turns.append(Turn(agent, self._obs[agent], reward, terminated, truncated, info))
        # One that has left may still be paid, which counts toward its return.
        absent = [agent for agent in rewards if agent not in actions and agent not in live and rewards[agent]]
        return turns + [Turn(agent, None, rewards[agent], True, False, {}) for agent in absent]


class TurnBasedGame:
    def __init__(self, env: Any) -> None:
        self.env = env
        self._playing: dict[Agent, Turn] = {}

    def reset(self, seed: int) -> list[Turn]:
        self.env.reset(seed=seed)
        self._playing = {}
        return self._until_someone_must_act()

    def step(self, actions: dict[Agent, Nest]) -> list[Turn]:
        self.env.step(actions[self.env.agent_selection])
        return self._until_someone_must_act()

    def _until_someone_must_act(self) -> list[Turn]:
        turns = []
        while self.env.agents:
            obs, reward, *rest = self.env.last()
            turns.append(turn := Turn(self.env.agent_selection, nest.copy(obs), nest.copy(reward), *rest))
            if not (turn.terminated or turn.truncated):
                self._playing[turn.agent] = turn
                break
            self._playing.pop(turn.agent, None)
            self.env.step(None)
        live = self.env.agents
        gone = [self._playing.pop(agent) for agent in list(self._playing) if agent not in live]
        return [turn._replace(reward=0.0, truncated=True) for turn in gone] + turns


def as_game(env: MultiAgentEnv) -> ParallelGame | TurnBasedGame:
    return TurnBasedGame(env) if hasattr(env, "agent_iter") else ParallelGame(env)
