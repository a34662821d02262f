"""Joins the news of single envs into columns, and shares a column of actions out among them."""

import operator
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy import ndarray

from headrace.core import nest
from headrace.core.nest import Array, Nest
from headrace.core.spaces.masks import mask_of_one
from headrace.core.spaces.rewards import one_reward
from headrace.policies.policy_spaces import Spaces
from headrace.workers.envs.env_info import Agent, EnvInfo
from headrace.workers.envs.interfaces import EnvAdapter, EnvRunner, News, Steps
from headrace.workers.envs.position import Position, add_position
from headrace.workers.envs.slot_table import SlotTable


class InlineRunner:
    """Steps each env at once, in the caller's thread. So all are always ready together, in lockstep."""

    def __init__(self, adapters: Sequence[EnvAdapter]) -> None:
        self._adapters = adapters
        self._answers: dict[int, News] = {}
        self._positions = list(map(Position, range(len(adapters))))

    def reset(self, env: int, seed: int | None) -> None:
        position = self._positions[env]
        position.note_reset(seed)
        try:
            position.news = self._answers[env] = self._adapters[env].reset(seed)
        except Exception as error:
            add_position(error, position.in_reset())
            raise

    def step(self, env: int, actions: Sequence[Nest]) -> None:
        position = self._positions[env]
        try:
            position.news = self._answers[env] = self._adapters[env].step(actions)
        except Exception as error:
            add_position(error, position.in_step(actions))
            raise
        if len(actions):
            position.steps += 1

    def ready(self, timeout_s: float) -> list[tuple[int, News]]:
        answers = list(self._answers.items())
        self._answers = {}
        return answers

    def busy(self) -> Collection[int]:
        return self._answers


class AdaptedEnvs:
    """The `AsyncEnvs` of a runner."""

    def __init__(self, runner: EnvRunner, info: EnvInfo, use_masks: bool = True) -> None:
        self.slots = SlotTable(info)
        self._runner = runner
        self._use_masks = use_masks
        # By env: the agents of its last news, their slots, and how many of them are to act.
        self._last_agents: list[Sequence[Agent]] = [()] * info.num_envs
        self._last_slots: list[list[int]] = [[] for _ in range(info.num_envs)]
        self._num_to_act = [0] * info.num_envs
        # The slots of the last `Steps`. In lockstep they are mostly the next one's too.
        self._slot_list: list[int] = []
        self._slot_array = np.zeros(0, np.int64)
        self._abandoned: set[int] = set()
        """The envs that are busy with a command whose answer nobody wants."""
        self._owed_resets: dict[int, int | None] = {}
        """By abandoned env, the seed of a reset that must wait for the unwanted answer."""
        self._without_actors: set[int] = set()
        """The envs whose last news asked nobody to act, although their episode goes on."""

    def abandon(self) -> None:
        self._abandoned = set(self._runner.busy())
        self._owed_resets = {}
        self._without_actors = set()

    def reset(self, env: int, seed: int | None) -> None:
        if env in self._abandoned:
            self._owed_resets[env] = seed
        else:
            self._runner.reset(env, seed)

    def send(self, slots: Array, actions: Sequence[Nest] | Nest) -> None:
        if isinstance(actions, list):
            rows = actions
        else:
            rows = list(actions) if type(actions) is ndarray else rows_of(actions, len(slots))
        envs = self.slots.envs[slots].tolist()
        start = 0
        while start < len(envs):
            env = envs[start]
            stop = start + self._num_to_act[env]
            self._runner.step(env, rows[start:stop])
            start = stop

    def recv(self, timeout_s: float) -> Steps | None:
        while self._without_actors:
            self._runner.step(self._without_actors.pop(), ())
        answers = self._runner.ready(timeout_s)
        if self._abandoned and answers:
            answers = self._wanted(answers) + self._wanted(self._runner.ready(0))
        return self._joined(answers) if answers else None

    def _wanted(self, answers: list[tuple[int, News]]) -> list[tuple[int, News]]:
        """Leaves out the answers of abandoned envs, and gives those envs the resets that they are owed."""
        wanted = []
        for env, news in answers:
            if env not in self._abandoned:
                wanted.append((env, news))
                continue
            self._abandoned.remove(env)
            if env in self._owed_resets:
                self._runner.reset(env, self._owed_resets.pop(env))
        return wanted

    def _joined(self, answers: list[tuple[int, News]]) -> Steps:
        slots: list[int] = []
        obs = []
        rewards: list[Nest] = []
        terminateds: list[Nest] = []
        truncateds: list[Nest] = []
        infos: list[Nest] = []
        states: list[Nest] = []
        events = []
        for env, (agents, own_obs, own_rewards, ended, cut, own_infos, own_states, event, new_spaces) in answers:
            if new_spaces or agents != self._last_agents[env]:
                self._note_agents(env, agents, new_spaces or {})
            slots += self._last_slots[env]
            self._num_to_act[env] = len(agents)
            obs.append(own_obs)
            rewards += own_rewards
            terminateds += ended
            truncateds += cut
            infos += own_infos
            states += own_states
            if event is not None:
                events.append((env, event))
        if any(terminateds) or any(truncateds):
            self._note_exits(answers)
            flags = np.array(terminateds, bool), np.array(truncateds, bool)
        else:
            flags = np.zeros(len(slots), bool), np.zeros(len(slots), bool)
        joined: Nest = list(chain.from_iterable(obs)) if set(map(type, obs)) != {ndarray} else np.concatenate(obs)
        masks = self._masks(slots, joined, infos) if self._use_masks else None
        if slots != self._slot_list:
            self._slot_list = slots
            self._slot_array = np.array(slots, np.int64)
        return Steps(self._slot_array, joined, _as_rewards(rewards), *flags, infos, states, events, masks)

    def _note_agents(self, env: int, agents: Sequence[Agent], new_spaces: Mapping[Agent, Spaces]) -> None:
        for agent, spaces in new_spaces.items():
            self.slots.add(env, agent, spaces)
        self._last_agents[env] = agents
        self._last_slots[env] = list(map(self.slots.by_env[env].__getitem__, agents))

    def _note_exits(self, answers: list[tuple[int, News]]) -> None:
        for env, news in answers:
            self._num_to_act[env] -= sum(map(operator.or_, news.terminateds, news.truncateds))
            if news.event is None and not self._num_to_act[env]:
                self._without_actors.add(env)

    def _masks(self, slots: list[int], obs: Nest, infos: list[Nest]) -> list[Nest] | None:
        in_obs = type(obs) is not ndarray and any(isinstance(one, Mapping) and "action_mask" in one for one in obs)
        if not (in_obs or (any(infos) and any("action_mask" in info for info in infos))):
            return None
        spaces = self.slots.spaces
        return [mask_of_one(spaces[slot][1], *holders) for slot, *holders in zip(slots, obs, infos, strict=True)]


def rows_of(batch: Nest, count: int) -> list[Nest]:
    """Each row of a batch as a value of its own."""
    leaves, structure = nest.flatten(batch, sorted_levels=0)
    return [nest.unflatten(structure, [leaf[row] for leaf in leaves]) for row in range(count)]


def _as_rewards(values: list[Nest]) -> Array:
    try:
        rewards = np.array(values, np.float64)
    except (TypeError, ValueError):
        rewards = None  # Each is read by itself below, which names the one at fault.
    if rewards is None or rewards.ndim != 1:
        return np.array([np.nan if value is None else one_reward(value) for value in values])
    return rewards
