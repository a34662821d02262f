"""PettingZoo's parallel and turn-based envs behind one interface."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from headrace.core import nest
from headrace.core.nest import Nest
from headrace.workers.envs.env_info import Agent, MultiAgentEnv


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
    state: Nest = None
    """The env's, at the same moment, if it is asked for."""


ReadState = Callable[[MultiAgentEnv], Nest]


def _info_of(agent: Agent, infos: object) -> Nest:
    return infos.get(agent, {}) if isinstance(infos, (dict, Mapping)) else {}


class ParallelGame:
    def __init__(self, env: Any, read_state: ReadState) -> None:
        self.env, self._read_state = env, read_state
        self._obs: dict[Agent, Nest] = {}

    def reset(self, seed: int) -> list[Turn]:
        obs, infos = self.env.reset(seed=seed)
        self._obs, state = nest.copy(dict(obs)), self._read_state(self.env)
        return [Turn(a, self._obs[a], 0.0, False, False, _info_of(a, infos), state) for a in self.env.agents]

    def step(self, actions: dict[Agent, Nest]) -> list[Turn]:
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        self._obs |= nest.copy(dict(obs))
        live, state = dict.fromkeys(self.env.agents), self._read_state(self.env)
        turns = []
        for agent in actions | live:
            terminated = bool(terminations.get(agent))
            # An agent that leaves without a word was cut short.
            truncated = bool(truncations.get(agent)) or (agent not in live and not terminated)
            reward, info = rewards.get(agent, 0.0), _info_of(agent, infos)
            turns.append(Turn(agent, self._obs[agent], reward, terminated, truncated, info, state))
        # One that has left may still be paid, which counts toward its return.
        absent = [agent for agent in rewards if agent not in actions and agent not in live and rewards[agent]]
        return turns + [Turn(agent, None, rewards[agent], True, False, {}) for agent in absent]


class TurnBasedGame:
    def __init__(self, env: Any, read_state: ReadState) -> None:
        self.env, self._read_state = env, read_state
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
            obs, reward, terminated, truncated, info = self.env.last()
            agent, obs, reward = self.env.agent_selection, nest.copy(obs), nest.copy(reward)
            turns.append(turn := Turn(agent, obs, reward, terminated, truncated, info, self._read_state(self.env)))
            if not (turn.terminated or turn.truncated):
                self._playing[turn.agent] = turn
                break
            self._playing.pop(turn.agent, None)
            self.env.step(None)
        live = self.env.agents
        gone = [self._playing.pop(agent) for agent in list(self._playing) if agent not in live]
        return [turn._replace(reward=0.0, truncated=True) for turn in gone] + turns


def as_game(env: MultiAgentEnv, read_state: ReadState | None) -> ParallelGame | TurnBasedGame:
    return (TurnBasedGame if hasattr(env, "agent_iter") else ParallelGame)(env, read_state or (lambda env: None))
