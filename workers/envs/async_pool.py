"""Steps an EnvPool whose `batch_size` is below its `num_envs`: each `recv` gives the envs that were ready first.

A pool's `recv` waits for exactly `batch_size` answers, but the collector may have fewer envs at work, as under a lag
bound. So the pool is made with `batch_size - 1` spare envs, which are stepped only to fill such a batch.
"""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from gymnasium.vector.utils import batch_space

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.masks import mask_of_batch
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.envs.interfaces import Began, Ended, Event, GameEnd, Steps
from headrace.workers.envs.position import Positions, action_in_row, add_position
from headrace.workers.envs.slot_table import SlotTable
from headrace.workers.envs.vector.layers import Vector
from headrace.workers.envs.vector.pools import SeededPool, is_pool
from headrace.workers.envs.vector.step_infos import info_of_row

_WAITING, _STEPPING, _RESETTING = range(3)


def is_async_pool(vector: Vector) -> bool:
    """Whether it is an asynchronous EnvPool. It raises for such a pool that Headrace cannot step."""
    pool: Any = vector.unwrapped
    if not (is_pool(pool) and pool.is_async):
        return False
    if vector is not vector.unwrapped:
        raise OptionError(
            f"The vector wrapper {type(vector).__name__} takes each step for one of all envs, but an EnvPool whose "
            "batch_size is below its num_envs gives other envs each time. Leave out batch_size, or use connectors in "
            "place of the wrapper."
        )
    if pool.config["max_num_players"] > 1:
        raise OptionError("An EnvPool whose batch_size is below its num_envs must have max_num_players=1.")
    return True


class _PoolWithSpares(SeededPool):
    def __init__(self, pool: Any, num_spares: int) -> None:
        super().__init__(pool)
        config = self._spec.config
        # `env_seed` has an entry for each env, and so would be too short.
        seeds: dict[str, list[int]] = {"env_seed": []} if "env_seed" in config._fields else {}
        self._spec = type(self._spec)(config._replace(num_envs=config.num_envs + num_spares, **seeds))

    def begin_resets(self, envs: Array) -> None:
        """EnvPool's public `reset` would wait for a batch, and throw away the rewards of the other envs in it."""
        self._pool()._reset(envs.astype(np.int32))  # noqa: SLF001


class AsyncPool:
    """An `AsyncEnvs`. A pool is seeded when it is made, so only a first reset, or one of all envs, uses a seed."""

    def __init__(self, pool: Any, info: EnvInfo, use_masks: bool) -> None:
        self._use_masks = use_masks
        self.slots = SlotTable(info)
        self._pool = pool
        self._num_envs = info.num_envs
        self._batch_size: int = pool.config["batch_size"]
        self._maker = _PoolWithSpares(pool, self._batch_size - 1)
        self._width = self._num_envs + self._batch_size - 1
        self._action_space = info.spaces[None][1]
        some_actions = batch_space(self._action_space, self._width)
        some_actions.seed(0)
        self._idle_actions = some_actions.sample()
        """The actions for the spare envs, and for the step with which a pool resets an env after its end."""
        self._sent: dict[int, tuple[Array, Nest]] = {}
        """By env, the slots and actions of its latest `send`, for an error's note."""
        self._keeps_score = is_pool(pool, "envpool.atari")
        self._is_seeded = False
        self._seeds: dict[int, int | None] = {}
        """By env, the seed of a reset that was asked for and has not begun."""
        self._forget_games(None)

    def _forget_games(self, seed: int | None) -> None:
        self._positions = Positions(self._width, seed)
        self._states = np.full(self._width, _WAITING, np.int8)
        self._is_unwanted = np.zeros(self._width, bool)
        """The envs whose answer under way has been given up."""
        self._has_ended = np.zeros(self._width, bool)
        self._game_goes_on = np.zeros(self._width, bool)
        self._scores = np.zeros(self._width)

    def reset(self, env: int, seed: int | None) -> None:
        self._seeds[env] = seed
        self._is_unwanted[env] = self._states[env] != _WAITING

    def abandon(self) -> None:
        self._seeds.clear()
        self._is_unwanted |= self._states != _WAITING

    def send(self, slots: Array, actions: Nest) -> None:
        if isinstance(actions, list):
            actions = nest.stack(actions)
        self._sent.update(dict.fromkeys(slots.tolist(), (slots, actions)))
        self._send(actions, slots, _STEPPING)

    def _send(self, actions: Nest, envs: Array, state: int) -> None:
        try:
            self._pool.send(actions, envs.astype(np.int32))
        except Exception as error:
            self._add_position(error, "a send", envs)
            raise
        self._states[envs] = state

    def _add_position(self, error: Exception, call: str, envs: Array) -> None:
        add_position(error, self._positions.in_call(call, envs[envs < self._num_envs], self._action_of))

    def _action_of(self, env: int) -> Nest:
        slots, actions = self._sent[env]
        return action_in_row(actions, slots.tolist().index(env))

    def recv(self, timeout_s: float) -> Steps | None:
        """A pool cannot be asked whether a batch is ready. So it waits for one, unless `timeout_s` is 0."""
        while True:
            if self._seeds:
                self._begin_resets()
            if not timeout_s:
                return None
            at_work = np.count_nonzero(self._states)
            if at_work < self._batch_size or self._states[self._num_envs :].any():
                if not self._states[: self._num_envs].any():
                    return None
                spares = self._num_envs + np.flatnonzero(self._states[self._num_envs :] == _WAITING)
                self._step_idly(spares[: max(self._batch_size - at_work, 0)], _STEPPING)
            if steps := self._receive():
                return steps

    def _step_idly(self, envs: Array, state: int) -> None:
        if len(envs):
            self._send(nest.take(self._idle_actions, envs), envs, state)

    def _begin_resets(self) -> None:
        """An env that is at work begins its reset once its answer has come."""
        seed = next(iter(self._seeds.values()))
        resets_all = len(self._seeds) == self._num_envs
        if seed is not None and (resets_all or not self._is_seeded):
            self._is_seeded = True
            self._maker.seed(seed)
            self._forget_games(seed)
        envs = np.array([env for env in self._seeds if self._states[env] == _WAITING], np.int64)
        self._positions.note_resets(envs, {})
        unfinished = envs[~self._has_ended[envs]]
        self._step_idly(envs[self._has_ended[envs]], _RESETTING)
        if len(unfinished):
            try:
                self._maker.begin_resets(unfinished)
            except Exception as error:
                self._add_position(error, "a reset", unfinished)
                raise
            self._states[unfinished] = _RESETTING
            self._game_goes_on[unfinished] = False
        for env in envs.tolist():
            del self._seeds[env]

    def _receive(self) -> Steps | None:
        """One batch, without the spare envs and the answers that were given up. None if that leaves nothing."""
        try:
            obs, rewards, terminateds, truncateds, info = self._pool.recv()
        except Exception as error:
            self._add_position(error, "a recv", self._states.nonzero()[0])
            raise
        envs = info["env_id"].astype(np.int64)
        self._positions.steps[envs] += 1
        began = self._states[envs] == _RESETTING
        self._states[envs] = _WAITING
        ended = terminateds | truncateds
        self._has_ended[envs] = ended
        if self._keeps_score:
            self._scores[envs[began & ~self._game_goes_on[envs]]] = 0
            self._scores[envs] += np.where(began, 0, info["reward"])
        is_wanted = (envs < self._num_envs) & ~self._is_unwanted[envs]
        self._is_unwanted[envs] = False
        self._game_goes_on[envs[~is_wanted]] = False
        rows = np.flatnonzero(is_wanted)
        if not len(rows):
            return None
        events = [
            (envs.item(row), self._event(envs.item(row), began[row], truncateds[row], info, row))
            for row in np.flatnonzero((began | ended) & is_wanted).tolist()
        ]
        infos = _Infos(info, rows, len(envs))
        rewards = np.where(began, 0.0, rewards.astype(np.float64))
        columns = envs, obs, rewards, terminateds & ~began, truncateds & ~began
        masks = mask_of_batch(self._action_space, obs, info, len(envs)) if self._use_masks else None
        if len(rows) < len(envs):
            columns = nest.take(columns, rows)
            masks = nest.take(masks, rows)
        return Steps(*columns, infos, (), events, masks)

    def _event(self, env: int, began: bool, is_truncated: bool, info: Nest, row: int) -> Event:
        if began:
            return Began(self._game_goes_on.item(env))
        if not self._keeps_score:
            return Ended()
        # With `episodic_life`, an end that has neither flag is only a lost life.
        is_over = bool(info["terminated"][row] or is_truncated)
        self._game_goes_on[env] = not is_over
        return Ended(GameEnd(self._scores.item(env), is_over))


class _Infos(Sequence[Nest]):
    """Some rows of a pool's info, each made into a dict only if it is asked for."""

    def __init__(self, info: Nest, rows: Array, width: int) -> None:
        self._info = info
        self._rows = rows
        self._width = width

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Nest: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Nest]: ...

    def __getitem__(self, index: int | slice) -> Nest:
        if isinstance(index, slice):
            return _Infos(self._info, self._rows[index], self._width)
        return info_of_row(self._info, self._rows.item(index), self._width)
