"""One adapter for each kind of env that is stepped by itself: Gymnasium's, and PettingZoo's two."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

import gymnasium
import numpy as np

from headrace.core import nest
from headrace.core.errors import BatchError, OptionTypeError
from headrace.core.nest import Nest
from headrace.policies.policy_spaces import Spaces
from headrace.workers.envs.env_info import Agent, EnvInfo
from headrace.workers.envs.game_score import GameScore
from headrace.workers.envs.global_state import StateReader
from headrace.workers.envs.interfaces import Began, Ended, EnvAdapter, Event, News
from headrace.workers.envs.step_results import checked_result

_ONLY_AGENT = (None,)
_NO_INFO: Mapping[str, Nest] = {}
_NOBODY_ACTS = "The env has no agent that can act after reset()."


def adapter_class(env: object) -> type[EnvAdapter]:
    """Tells the kinds of env apart, and refuses any other object."""
    if isinstance(env, gymnasium.Env):
        return SingleAdapter
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
        return TurnBasedAdapter if hasattr(env, "agent_iter") else ParallelAdapter
    raise OptionTypeError(f"env must return a Gymnasium Env or VectorEnv, or a PettingZoo env, not {env!r}.")


def adapter_for(env: object, include_state: bool = False) -> EnvAdapter:
    return adapter_class(env)(env, StateReader(env) if include_state else None)


def describe_env(env: object, num_envs: int) -> EnvInfo:
    return adapter_class(env).describe(env, num_envs)


class SingleAdapter:
    def __init__(self, env: gymnasium.Env[Nest, Nest], read_state: StateReader | None) -> None:
        self._env = env
        self._score = GameScore.of(env)

    @staticmethod
    def describe(env: gymnasium.Env[Nest, Nest], num_envs: int) -> EnvInfo:
        return EnvInfo(num_envs, {None: (env.observation_space, env.action_space)})

    def reset(self, seed: int | None) -> News:
        obs, info = checked_result(2, "reset", self._env.reset(seed=seed))
        event = Began(self._score.restarted() if self._score else False)
        return News(_ONLY_AGENT, [nest.copy(obs)], [0.0], [False], [False], [_own_info(info)], (), event)

    def step(self, actions: Sequence[Nest]) -> News:
        obs, reward, terminated, truncated, info = checked_result(5, "step", self._env.step(actions[0]))
        event = None
        if terminated or truncated:
            event = Ended(self._score.end() if self._score else None)
        rewards = [nest.copy(reward)]
        infos = [_own_info(info)]
        return News(_ONLY_AGENT, [nest.copy(obs)], rewards, [bool(terminated)], [bool(truncated)], infos, (), event)


class _Newcomers:
    """Tells the spaces of the agents of an env without `possible_agents`, once an episode for each."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._seen: set[Agent] = set()

    def begin_episode(self) -> None:
        self._seen = set()

    def among(self, agents: Sequence[Agent]) -> dict[Agent, Spaces] | None:
        new = {agent: _spaces_of(self._env, agent) for agent in agents if agent not in self._seen}
        self._seen.update(new)
        return new or None


class ParallelAdapter:
    def __init__(self, env: Any, read_state: StateReader | None) -> None:
        self._env = env
        self._read_state = read_state
        self._newcomers = None if _possible_agents(env) else _Newcomers(env)
        self._row_shape = _common_row_shape(env)
        self._last: News | None = None
        self._set_acting([])

    @staticmethod
    def describe(env: Any, num_envs: int) -> EnvInfo:
        return _describe_agents(env, num_envs, takes_turns=False)

    def _set_acting(self, agents: list[Agent]) -> None:
        """What a step needs for as long as no agent comes or goes is made here, once."""
        self._acting = agents
        self._no_flags = [False] * len(agents)
        self._no_infos = [_NO_INFO] * len(agents)
        self._pick: Callable[[Mapping[Agent, Nest]], Sequence[Nest]]
        self._pick = itemgetter(*agents) if len(agents) > 1 else lambda values: [values[agent] for agent in agents]

    def reset(self, seed: int | None) -> News:
        obs, infos = checked_result(2, "reset", self._env.reset(seed=seed))
        agents = list(self._env.agents)
        if not agents:
            raise BatchError(_NOBODY_ACTS)
        if self._newcomers:
            self._newcomers.begin_episode()
        self._set_acting(agents)
        seen = [_observation_of(agent, obs) for agent in agents]
        return self._news(agents, seen, [0.0] * len(agents), self._no_flags, self._no_flags, infos, Began())

    def step(self, actions: Sequence[Nest]) -> News:
        agents, env = self._acting, self._env
        result = env.step(dict(zip(agents, actions)))  # noqa: B905 (The keyword alone takes a tenth of this method.)
        obs, rewards, terminations, truncations, infos = result if len(result) == 5 else checked_result(5, "step", ())
        is_usual = env.agents == agents and len(rewards) == len(agents)
        if is_usual and not (any(terminations.values()) or any(truncations.values())):
            try:
                seen = self._pick(obs)
                paid = self._pick(rewards)
            except KeyError:
                pass  # The general case below copes, or names what is missing.
            else:
                return self._news(agents, seen, paid, self._no_flags, self._no_flags, infos, None)
        return self._with_comings_and_goings(obs, rewards, terminations, truncations, infos)

    def _with_comings_and_goings(
        self, obs: Nest, rewards: Nest, terminations: Nest, truncations: Nest, infos: Nest
    ) -> News:
        acted = dict.fromkeys(self._acting)
        live = dict.fromkeys(self._env.agents)
        # An agent that has left may still be paid, which counts toward its return.
        absent = dict.fromkeys(agent for agent in rewards if agent not in acted and agent not in live)
        agents = [*(acted | live), *(agent for agent in absent if rewards[agent])]
        seen: list[Nest] = []
        paid = []
        terminateds = []
        truncateds = []
        acting = []
        for agent in agents:
            terminated = agent in absent or bool(terminations.get(agent))
            # An agent that leaves without a flag was cut short.
            truncated = bool(truncations.get(agent)) or (agent not in live and not terminated)
            terminateds.append(terminated)
            truncateds.append(truncated)
            paid.append(_reward_of(rewards.get(agent, 0.0), agent in acted))
            if not (terminated or truncated):
                acting.append(agent)
            elif agent not in acted:
                seen.append(None)
                continue
            seen.append(self._last_obs_of(agent) if terminated and agent not in obs else _observation_of(agent, obs))
        self._set_acting(acting)
        return self._news(agents, seen, paid, terminateds, truncateds, infos, None if acting else Ended())

    def _last_obs_of(self, agent: Agent) -> Nest:
        """It stands in for the final observation of a terminated agent, from which nothing bootstraps."""
        assert self._last
        return self._last.obs[self._last.agents.index(agent)]

    def _news(
        self,
        agents: list[Agent],
        obs: Sequence[Nest],
        rewards: Sequence[Nest],
        terminateds: list[bool],
        truncateds: list[bool],
        infos: Nest,
        event: Event | None,
    ) -> News:
        if (type(infos) is dict or isinstance(infos, Mapping)) and any(infos.values()):
            own_infos = [_own_info(infos.get(agent)) for agent in agents]
        else:
            own_infos = self._no_infos if agents is self._acting else [_NO_INFO] * len(agents)
        states = [self._read_state(self._env)] * len(agents) if self._read_state else ()
        spaces = self._newcomers.among(agents) if self._newcomers else None
        copies = _copies(obs, self._row_shape)
        self._last = News(agents, copies, rewards, terminateds, truncateds, own_infos, states, event, spaces)
        return self._last


class TurnBasedAdapter:
    def __init__(self, env: Any, read_state: StateReader | None) -> None:
        self._env = env
        self._read_state = read_state
        self._newcomers = None if _possible_agents(env) else _Newcomers(env)
        self._moved: dict[Agent, None] = {}
        """The agents whose last action has had no news yet, in order."""

    @staticmethod
    def describe(env: Any, num_envs: int) -> EnvInfo:
        return _describe_agents(env, num_envs, takes_turns=True)

    def reset(self, seed: int | None) -> News:
        self._env.reset(seed=seed)
        self._moved = {}
        if self._newcomers:
            self._newcomers.begin_episode()
        news = self._until_someone_must_act()
        if news.event:
            raise BatchError(_NOBODY_ACTS)
        return news._replace(event=Began())

    def step(self, actions: Sequence[Nest]) -> News:
        if len(actions):
            self._moved[self._env.agent_selection] = None
            self._env.step(actions[0])
        return self._until_someone_must_act()

    def _until_someone_must_act(self) -> News:
        """An agent that ends and is back at once waits for the next news, since none may name an agent twice."""
        env = self._env
        told: dict[Agent, tuple[Nest, ...]] = {}
        while env.agents and env.agent_selection not in told:
            agent = env.agent_selection
            obs, reward, terminated, truncated, info = env.last()
            told[agent] = self._entry(obs, _reward_of(reward, agent in self._moved), terminated, truncated, info)
            self._moved.pop(agent, None)
            if not (terminated or truncated):
                break
            env.step(None)
        # An agent that leaves without a last turn was cut short.
        for agent in [agent for agent in self._moved if agent not in env.agents]:
            del self._moved[agent]
            told = {agent: self._entry(self._final_obs_of(agent), 0.0, False, True, None)} | told
        agents = list(told)
        obs, rewards, terminateds, truncateds, infos, states = zip(*told.values(), strict=True) if told else [()] * 6
        spaces = self._newcomers.among(agents) if self._newcomers else None
        event = None if env.agents else Ended()
        states = states if self._read_state else ()
        return News(agents, list(obs), rewards, terminateds, truncateds, infos, states, event, spaces)

    def _entry(self, obs: Nest, reward: Nest, terminated: Nest, truncated: Nest, info: Nest) -> tuple[Nest, ...]:
        state = self._read_state(self._env) if self._read_state else None
        return nest.copy(obs), nest.copy(reward), bool(terminated), bool(truncated), _own_info(info), state

    def _final_obs_of(self, agent: Agent) -> Nest:
        try:
            return self._env.observe(agent)
        except (LookupError, ValueError) as error:
            raise BatchError(
                f"Agent {agent!r} left env.agents without a last turn, and observe() can no longer tell what it saw, "
                "so its last step has no successor. Set its termination or truncation, and remove it in its next step."
            ) from error


def _describe_agents(env: Any, num_envs: int, takes_turns: bool) -> EnvInfo:
    """A PettingZoo env without `possible_agents` is reset, to see its first agents."""
    agents = _possible_agents(env)
    lists_all = bool(agents)
    if not lists_all:
        env.reset(seed=0)
        agents = env.agents
    if not agents:
        raise BatchError(_NOBODY_ACTS)
    return EnvInfo(num_envs, {agent: _spaces_of(env, agent) for agent in agents}, takes_turns, lists_all)


def _possible_agents(env: object) -> Collection[Agent]:
    return getattr(env, "possible_agents", None) or ()  # PettingZoo makes it optional.


def _spaces_of(env: Any, agent: Agent) -> Spaces:
    return env.observation_space(agent), env.action_space(agent)


def _observation_of(agent: Agent, obs: Mapping[Agent, Nest]) -> Nest:
    try:
        return obs[agent]
    except KeyError:
        raise BatchError(
            f"The env gave no observation for agent {agent!r}, only for {list(obs)!r:.200}. Give one for each agent "
            "that is to act, and a last one for each that is truncated or leaves, since values bootstrap from it. "
            "Only a terminated agent may go without."
        ) from None


def _own_info(info: object) -> Mapping[str, Nest]:
    """A copy, since several envs may share one dict."""
    return dict(info) if (type(info) is dict or isinstance(info, Mapping)) and info else _NO_INFO


def _reward_of(reward: Nest, has_acted: bool) -> Nest:
    """Before an agent's first move, some envs give it None."""
    return 0.0 if reward is None and not has_acted else reward


def _common_row_shape(env: Any) -> tuple[int, ...] | None:
    """The shape of an observation, if all agents see numbers of one shape and dtype."""
    spaces = [env.observation_space(agent) for agent in _possible_agents(env)]
    forms = {(space.shape, space.dtype) for space in spaces}
    shape, dtype = forms.pop() if len(forms) == 1 else (None, None)
    return shape if dtype is not None and dtype.kind in "biuf" else None


def _copies(values: Sequence[Nest], row_shape: tuple[int, ...] | None) -> Nest:
    """Copies the values, into one array if they are numbers of `row_shape`. That is far quicker than a list."""
    if row_shape is not None:
        try:
            block = np.array(values)
        except (TypeError, ValueError):
            pass  # The collector reads them one by one, and names the one at fault.
        else:
            if block.shape[1:] == row_shape and block.dtype.kind in "biuf":
                return block
    return list(map(nest.copy, values))
