"""Steps single envs one by one, and batches what they return without changing a value.

These loops also run the envs of Gymnasium's SyncVectorEnv and AsyncVectorEnv. Those classes would cut a value to the
first env's dtype, fail on infos that differ between envs, and keep an env's own array as `final_obs` across its reset.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from numpy import ndarray

from headrace.core import nest
from headrace.core.errors import BatchError
from headrace.core.nest import Nest
from headrace.core.process.stages import ENV_RESET, running_clock
from headrace.core.spaces.conform import conformer
from headrace.core.spaces.rewards import one_reward
from headrace.workers.envs.position import Position, add_position
from headrace.workers.envs.step_results import as_info, checked_result
from headrace.workers.envs.vector.layers import Vector, attribute
from headrace.workers.envs.vector.raw_infos import RawInfos

_NUMBERS = (float, int, np.number)
_ERROR_ARRIVES_WITHIN_S = 60


class Loop:
    """Has the `reset` and `step` of a vector env. Without wrappers, each call overwrites the last observations."""

    def __init__(self, vector: Vector, mode: AutoresetMode, infos: RawInfos) -> None:
        self.mode = mode
        self.infos = infos
        self.ended: list[int] = []
        """The envs whose episodes the last step ended."""
        self.final_obs: list[Nest] = []
        """In same-step mode, their last observations."""
        self._width: int = vector.num_envs
        space = vector.single_observation_space
        self._space = space
        self._conform = conformer(space, "obs")
        self._action_space = batch_space(vector.single_action_space, self._width)
        self._rows: Nest = [None] * self._width
        """Each env's latest observation. For a space of one array, they are the rows of one array."""
        if space.shape is not None and space.dtype is not None and space.dtype.kind in "biuf":
            self._rows = np.zeros((self._width, *space.shape), space.dtype)
        self._positions = list(map(Position, range(self._width)))
        self._num_steps = 0
        self._first_steps = [0] * self._width
        """By env, the value of `_num_steps` at its episode's first step. That spares a count for each env."""

    def _note_reset(self, env: int, seed: int | None, steps_ahead: int = 1) -> None:
        self._positions[env].note_reset(seed)
        self._first_steps[env] = self._num_steps + steps_ahead

    def _add_position(self, error: Exception, env: int, action: Nest = None) -> None:
        position = self._positions[env]
        position.steps = self._num_steps - self._first_steps[env]
        add_position(error, position.in_reset() if position.steps < 0 else position.in_step(action))

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Nest = None) -> Nest:
        raise NotImplementedError

    def step(self, actions: Nest) -> Nest:
        raise NotImplementedError

    def _resets(self, seed: int | Sequence[int | None] | None, options: Nest) -> dict[int, dict[str, Nest]]:
        """For each env that a call of `reset` is for, the keywords of its own reset."""
        seeds = range(seed, seed + self._width) if isinstance(seed, int) else seed or [None] * self._width
        envs: Iterable[int] = range(self._width)
        if options and "reset_mask" in options:
            options = dict(options)  # A vector wrapper reads the mask afterwards.
            envs = np.flatnonzero(options.pop("reset_mask")).tolist()
        return {env: {"seed": seeds[env], "options": options or None} for env in envs}

    def _each(self, actions: Nest) -> Iterable[Nest]:
        return actions if type(actions) is ndarray else iterate(self._action_space, actions)

    def _keep(self, env: int, obs: Nest, info: object) -> Nest:
        """Copies an observation into its row. Returns the info, as a mapping."""
        self._rows[env] = self._conform(obs, ())
        return as_info(self._space, obs, info)

    def _obs(self) -> Nest:
        if type(self._rows) is ndarray:
            return self._rows if self.infos.is_all else self._rows.copy()
        empty: Nest = create_empty_array(self._space, self._width)
        return concatenate(self._space, self._rows, empty)


class PlainLoop(Loop):
    """For envs in this process.

    With `waits`, an env is stepped only from a reset of its own to that episode's end. Meanwhile it repeats its last
    observation, with no reward, end or info.
    """

    def __init__(self, vector: Vector, envs: list[Any], mode: AutoresetMode, infos: RawInfos, waits: bool) -> None:
        super().__init__(vector, AutoresetMode.DISABLED if waits else mode, infos)
        self.envs: list[gymnasium.Env[Nest, Nest]] = envs
        self.at_end: Callable[[int], None] | None = None
        """Is called with an env whose episode has ended, before anything resets it."""
        self._waits = waits
        self._no_ends = np.zeros(self._width, bool)
        self._resets_at_once = self.mode is AutoresetMode.SAME_STEP
        self._steps: list[Callable[[Nest], Nest] | None] = [None] * self._width
        """Each env's `step`, or None between its episodes."""
        self._unplayed: dict[int, Nest] = {}
        """With `waits`: the info of each env that has not played since all were reset. It needs no second reset."""
        self._usual: tuple[object, object, type | None] = (None, None, None)
        """The dtype and shape of an array, and the type of a number, that fit a row as they are."""
        if type(self._rows) is ndarray:
            is_integer = self._rows.dtype == np.int64 and self._rows.ndim == 1
            self._usual = (self._rows.dtype, self._rows.shape[1:], int if is_integer else None)

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Nest = None) -> Nest:
        resets = self._resets(seed, options)
        # With `waits` the info is that of all envs, as the observations are.
        latest = list(self.infos.latest) if self._waits else [{}] * self._width
        for env, keywords in resets.items():
            unplayed = self._unplayed.pop(env, None)
            if unplayed is None or keywords["seed"] is not None:
                latest[env] = dict(self._reset_one(env, keywords))  # The envs may share one dict.
            else:
                latest[env] = unplayed
                self._first_steps[env] = self._num_steps + 1
            self._steps[env] = self.envs[env].step
        if self._waits and not options:
            self._unplayed = dict(enumerate(latest))
            self._steps = [None] * self._width
        infos = self.infos.begin()
        for env, info in enumerate(latest):
            if info:
                self.infos.add(env, info)
        return self._obs(), infos

    def _reset_one(self, env: int, keywords: Mapping[str, Nest]) -> Nest:
        self._note_reset(env, keywords.get("seed"))
        stage_log = running_clock().log
        outer_stage = stage_log[-2]
        stage_log.extend((ENV_RESET, perf_counter()))
        try:
            obs, info = checked_result(2, "reset", self.envs[env].reset(**keywords))
            stage_log.extend((outer_stage, perf_counter()))
            return self._keep_first(env, obs, info)
        except Exception as error:
            self._add_position(error, env)
            raise

    def _keep_first(self, env: int, obs: Nest, info: Nest) -> Nest:
        """As `_keep`, for what a reset returned."""
        dtype, shape, _ = self._usual
        if type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape and type(info) is dict and not info:
            self._rows[env] = obs
            return info
        try:
            info = self._keep(env, obs, info)
        except BatchError as error:
            if attribute(self.envs[env], "num_envs") in (None, 1):
                raise
            raise BatchError(
                f"{error} The env has num_envs: if it is a batch of envs, give it single_observation_space and "
                "single_action_space too, and it is stepped as a vector env."
            ) from None
        if self._resets_at_once and "final_obs" in info:  # The env's own "final_obs" would replace the true one.
            return {key: value for key, value in info.items() if key != "final_obs"}
        return info

    def step(self, actions: Nest) -> Nest:
        """The usual case calls no helper, since it runs for every step of every env."""
        rows = self._rows
        steps = self._steps
        dtype, shape, scalar = self._usual
        infos = self.infos.begin()
        rewards: list[Nest] = []
        terminateds = self._no_ends.copy()
        truncateds = self._no_ends.copy()
        self._num_steps += 1
        if self.ended:
            self.ended = []
            self.final_obs = []
        # Indexing is quicker than iterating over an array.
        each = actions if type(actions) is ndarray else list(self._each(actions))
        for env, step in enumerate(steps):
            if step is None:
                self._pass(env)
                rewards.append(0.0)
                continue
            try:
                result = step(each[env])
                try:
                    obs, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    checked_result(5, "step", result)
                    raise
                if (obs.dtype is dtype and obs.shape == shape) if type(obs) is ndarray else type(obs) is scalar:
                    rows[env] = obs
                else:
                    info = self._keep(env, obs, info)
                rewards.append(reward if type(reward) is float or isinstance(reward, _NUMBERS) else one_reward(reward))
            except Exception as error:
                self._add_position(error, env, each[env])
                raise
            if terminated or truncated:
                terminateds[env] = bool(terminated)
                truncateds[env] = bool(truncated)
                info = self._end(env, info)
            if type(info) is not dict or info:
                self.infos.add(env, info)
        return self._obs(), np.array(rewards, np.float64), terminateds, truncateds, infos

    def _pass(self, env: int) -> None:
        """The step of an env that is between two episodes."""
        if self.mode is AutoresetMode.NEXT_STEP:
            self.infos.add(env, self._reset_one(env, {}))
            self._steps[env] = self.envs[env].step
        elif not self._waits:
            raise BatchError(f"Env {env} of a vector env in disabled mode was stepped after its end, without a reset.")

    def _end(self, env: int, info: Nest) -> Nest:
        """Returns the info that goes with the env's observation."""
        self.ended.append(env)
        if self.at_end:
            self.at_end(env)
        if not self._resets_at_once:
            self._steps[env] = None
            return info
        final = self._rows[env].copy() if type(self._rows) is ndarray else self._rows[env]
        self.final_obs.append(final)
        self.infos.add_end(env, final, info)
        return self._reset_one(env, {})


class ProcessLoop(Loop):
    """For the envs of an AsyncVectorEnv. It sends them the commands that any `worker=` of that class must serve."""

    def __init__(self, vector: "AsyncVectorEnv[Any, Any]", infos: RawInfos) -> None:
        super().__init__(vector, vector.autoreset_mode, infos)
        self._vector = vector

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Nest = None) -> Nest:
        resets = self._resets(seed, options)
        for env, keywords in resets.items():
            self._note_reset(env, keywords["seed"])
        infos = self.infos.begin()
        for env, result in zip(resets, self._ask("reset", resets), strict=True):
            self.infos.add(env, self._keep(env, *result))
        return self._obs(), infos

    def step(self, actions: Nest) -> Nest:
        self._num_steps += 1
        results = self._ask("step", dict(enumerate(self._each(actions))))
        infos = self.infos.begin()
        self.ended = []
        self.final_obs = []
        rewards = []
        for env, (obs, reward, terminated, truncated, info) in enumerate(results):
            rewards.append(reward if isinstance(reward, _NUMBERS) else one_reward(reward))
            if terminated or truncated:
                self.ended.append(env)
                if self.mode is AutoresetMode.SAME_STEP:
                    self._take_end(env, info)
                    self._note_reset(env, None)
                elif self.mode is AutoresetMode.NEXT_STEP:
                    self._note_reset(env, None, steps_ahead=2)
            self.infos.add(env, self._keep(env, obs, info))
        terminateds = np.array([bool(result[2]) for result in results])
        truncateds = np.array([bool(result[3]) for result in results])
        return self._obs(), np.array(rewards, np.float64), terminateds, truncateds, infos

    def _take_end(self, env: int, info: dict[str, Nest]) -> None:
        """Takes the last observation and info out of `info`, which leaves the reset's info."""
        obs = info.pop("final_obs")
        final = self._conform(obs, ())
        self.final_obs.append(final)
        self.infos.add_end(env, final, as_info(self._space, obs, info.pop("final_info")))

    def _keep(self, env: int, obs: Nest, info: object) -> Nest:
        return info if self._vector.shared_memory else super()._keep(env, obs, info)

    def _obs(self) -> Nest:
        if not self._vector.shared_memory:
            return super()._obs()
        return self._vector.observations if self.infos.is_all else nest.copy(self._vector.observations)

    def _ask(self, command: str, arguments: Mapping[int, Nest]) -> list[Nest]:
        pipes = self._vector.parent_pipes
        if self._vector.closed or any(pipe is None or pipe.closed for pipe in pipes):
            raise BatchError("The AsyncVectorEnv has lost an env's process to an earlier error. Make a new worker.")
        answers = []
        try:
            for env, argument in arguments.items():
                pipes[env].send((command, argument))
            for env in arguments:
                answers.append(pipes[env].recv())
        except BaseException as error:
            self._vector.close(terminate=True)  # The answers still in the pipes would be taken for later ones.
            if isinstance(error, Exception):  # That env's process has died, or its answer cannot be read.
                self._add_position(error, env, arguments[env])
            raise
        failed = [env for env, (_, succeeded) in zip(arguments, answers, strict=True) if not succeeded]
        if failed:
            self._raise_error(failed, arguments)
        return [result for result, _ in answers]

    def _raise_error(self, failed: list[int], arguments: Mapping[int, Nest]) -> NoReturn:
        for env in failed:
            self._vector.parent_pipes[env].close()  # Its process has ended, so `close` must not wait for an answer.
        errors = [self._vector.error_queue.get(timeout=_ERROR_ARRIVES_WITHIN_S) for _ in failed]
        env, _, error, traceback = errors[0]
        error.add_note(f"In env {env} of the AsyncVectorEnv:\n{traceback}")
        self._add_position(error, env, arguments[env])
        raise error
