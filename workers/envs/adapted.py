"""Joins the news of single envs into columns, and shares a column of actions out among them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy import ndarray

from headrace.core import nest
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest
from headrace.core.rewards import NAN_REWARD, one_reward
from headrace.policies.masks import mask_of_one
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.envs.interfaces import EnvAdapter, EnvRunner, News, Steps
from headrace.workers.envs.slot_table import SlotTable


class InlineRunner:
    """Steps each env at once, in the caller's thread. So all are always ready together, in lockstep."""

    def __init__(self, adapters: Sequence[EnvAdapter]) -> None:
        self._adapters = adapters
        self._answers: dict[int, News] = {}

    def reset(self, env: int, seed: int | None) -> None:
        self._answers[env] = self._adapters[env].reset(seed)

    def step(self, env: int, actions: Sequence[Nest]) -> None:
        self._answers[env] = self._adapters[env].step(actions)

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
        self._owed_resets: dict[int, int | None] = {}
        """The seed of each env that was busy when it was asked to reset."""
        self._without_actors: set[int] = set()
        """The envs whose last news asked nobody to act, although their episode goes on."""

    def reset(self, env: int, seed: int | None) -> None:
        self._without_actors.discard(env)
        if env in self._runner.busy():
            self._owed_resets[env] = seed
        else:
            self._owed_resets.pop(env, None)
            self._runner.reset(env, seed)

    def send(self, slots: Array, actions: Sequence[Nest] | Nest) -> None:
        rows: Nest = actions if isinstance(actions, ndarray | list) else rows_of(actions, len(slots))
        step = self._runner.step
        start = 0
        for env, count in Counter(self.slots.envs[slots].tolist()).items():
            step(env, rows[start : start + count])
            start += count

    def recv(self, timeout_s: float) -> Steps | None:
        while self._without_actors:
            self._runner.step(self._without_actors.pop(), ())
        answers = self._runner.ready(timeout_s)
        if self._owed_resets and answers:
            answers = self._without_overtaken(answers) + self._without_overtaken(self._runner.ready(0))
        return self._joined(answers) if answers else None

    def _without_overtaken(self, answers: list[tuple[int, News]]) -> list[tuple[int, News]]:
        """An env that is owed a reset gets it now, and its news is void."""
        wanted = [answer for answer in answers if answer[0] not in self._owed_resets]
        for env, _ in answers:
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
        slots_by_env = self.slots.by_env
        for env, news in answers:
            if news.new_spaces:
                for agent, spaces in news.new_spaces.items():
                    self.slots.add(env, agent, spaces)
            slots += map(slots_by_env[env].__getitem__, news.agents)
            obs.append(news.obs)
            rewards += news.rewards
            terminateds += news.terminateds
            truncateds += news.truncateds
            infos += news.infos
            states += news.states
            if news.event is not None:
                events.append((env, news.event))
        if True in terminateds or True in truncateds:
            self._without_actors = {env for env, news in answers if _nobody_acts(news)}
            flags = np.array(terminateds, bool), np.array(truncateds, bool)
        else:
            flags = np.zeros(len(slots), bool), np.zeros(len(slots), bool)
        joined = _concatenated(obs)
        masks = self._masks(slots, joined, infos) if self._use_masks else None
        return Steps(np.array(slots, np.int64), joined, _as_rewards(rewards), *flags, infos, states, events, masks)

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


def _nobody_acts(news: News) -> bool:
    return news.event is None and all(map(any, zip(news.terminateds, news.truncateds, strict=True)))


def _concatenated(blocks: list[Any]) -> Any:
    """One array if all are arrays with the same kind of row, and else a list."""
    first = blocks[0]
    if type(first) is ndarray:
        dtype, row_shape = first.dtype, first.shape[1:]
        for block in blocks:
            if type(block) is not ndarray or block.dtype is not dtype or block.shape[1:] != row_shape:
                break
        else:
            return np.concatenate(blocks)
    return list(chain.from_iterable(blocks))


def _as_rewards(values: list[Nest]) -> Array:
    try:
        rewards = np.array(values, np.float64)
    except (TypeError, ValueError):
        rewards = None  # Each is read by itself below, which names the one at fault.
    if rewards is None or rewards.ndim != 1:
        return np.array([np.nan if value is None else one_reward(value) for value in values])
    if np.count_nonzero(np.isnan(rewards)) and np.count_nonzero(np.isnan(rewards)) > values.count(None):
        raise BatchError(NAN_REWARD)
    return rewards
