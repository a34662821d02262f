"""Keeps the rendered frames of an episode, for `evaluate(render=True)`."""

import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from headrace.core import limits
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.core.process.context import worker_context
from headrace.workers.envs.game_score import GameScore
from headrace.workers.envs.making import EnvLike, check_single, make_single_native, resolve
from headrace.workers.envs.single_from_vector import needs_vector
from headrace.workers.envs.vector.layers import close_all
from headrace.workers.envs.vector.making import is_from_ale, is_vector

_CURE = "Give evaluate an env= that makes one plain or PettingZoo env with render_mode='rgb_array'."
_ALE_SCREEN = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1, "maxpool": False}
"""The options with which ALE's vector env observes the screen as it is."""


def make_filmed(given: EnvLike) -> Any:
    """Makes one env, inside a wrapper with the methods `begin_film` and `take_film`."""
    found = resolve(given)
    env = _make_rendering(found) if isinstance(found, str | EnvSpec) else found()
    if is_vector(env):
        env.close()
        raise OptionError(f"render=True cannot film the vector env {type(env).__name__}. {_CURE}")
    check_single(env)
    return type("Filmed", (_Filming, _wrapper_class(env)), {})(env)


def _make_rendering(spec: str | EnvSpec) -> Any:
    if isinstance(spec, str) or not needs_vector(spec):
        return gymnasium.make(spec, render_mode="rgb_array")
    if is_from_ale(spec):
        return _RenderedAtari(spec)
    raise OptionError(f"render=True cannot film {spec.id!r}, which is stepped as a native vector env. {_CURE}")


class _RenderedAtari(gymnasium.Wrapper[Nest, Nest, Nest, Nest]):
    """An Atari id as the workers play it, with a `render` for the games that begin with a seed.

    ALE's vector env shows only its preprocessed frames. So a second emulator, which observes the whole screen, replays
    the game from its seed and its actions. Envs that are not filmed never make that emulator.
    """

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(make_single_native(spec))
        self._screen_spec = replace(spec, kwargs=spec.kwargs | _ALE_SCREEN)
        self._screen: gymnasium.Env[Nest, Nest] | None = None
        self._seed: int | None = None
        self._frame: Array | None = None
        """None until the second emulator has begun the present game."""
        self._unshown_actions: list[Nest] = []

    def reset(self, *, seed: int | None = None, options: Nest = None) -> Nest:
        self._seed = seed
        self._frame = None
        self._unshown_actions = []
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Nest) -> Nest:
        self._unshown_actions.append(action)
        return self.env.step(action)

    def render(self) -> Any:
        assert self._seed is not None, "Every filmed game begins with a seeded reset."
        if self._screen is None:
            self._screen = make_single_native(self._screen_spec)
        if self._frame is None:
            self._frame = self._screen.reset(seed=self._seed)[0][0]
        for action in self._unshown_actions:
            self._frame = self._screen.step(action)[0][0]
        self._unshown_actions = []
        return self._frame

    def close(self) -> None:
        close_all([self.env] if self._screen is None else [self.env, self._screen])


def _wrapper_class(env: object) -> Any:
    if isinstance(env, gymnasium.Env):
        return gymnasium.Wrapper
    from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

    return BaseWrapper if isinstance(env, sys.modules["pettingzoo"].AECEnv) else BaseParallelWrapper


class _Filming:
    """Films one game on request: a frame after its reset, and one after each step of all its lives."""

    env: Any

    def __init__(self, env: Any) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._env_index = worker_context().env_index
        self._score = GameScore.of(env)
        self._films_next_game = False
        self._is_filming = False
        self._num_filmed_envs = 0
        self._frames: list[Array] = []

    def begin_film(self, env_indices: Collection[int]) -> None:
        """Films the next game, if this env is among `env_indices`."""
        self._films_next_game = self._env_index in env_indices
        self._num_filmed_envs = len(env_indices)
        self._is_filming = False
        self._frames = []

    def take_film(self, env_index: int) -> Array | None:
        """None for another env's index, or if this env has replaced the one that was filming."""
        if env_index != self._env_index or not self._frames:
            return None
        film = np.stack(self._frames)
        self.begin_film(())
        return film

    def reset(self, seed: int | None = None, options: Nest = None) -> Nest:
        result = self.env.reset(seed=seed) if options is None else self.env.reset(seed=seed, options=options)
        game_goes_on = self._score is not None and self._score.restarted()
        if not game_goes_on:
            self._is_filming = self._films_next_game
            self._films_next_game = False
            self._add_frame()
        return result

    def step(self, action: Nest) -> Nest:
        result = self.env.step(action)
        if action is not None:  # A turn-based env takes None only to remove an agent.
            self._add_frame()
        return result

    def _add_frame(self) -> None:
        if not self._is_filming:
            return
        try:
            frame = self.env.render()
        except NotImplementedError:
            _refuse_frame("is not implemented")
        if not isinstance(frame, np.ndarray):
            _refuse_frame(f"gave {type(frame).__name__}")
        self._frames.append(frame.copy())
        check_film_bytes(len(self._frames) * frame.nbytes * self._num_filmed_envs)


def _refuse_frame(problem: str) -> NoReturn:
    raise OptionError(f"render=True needs an array from the env's render(), but that {problem}. {_CURE}")


def check_film_bytes(nbytes: int) -> None:
    if nbytes > limits.HELD_BYTES:
        raise OptionError(
            f"The frames of render=True would take more than the limit of {limits.HELD_BYTES / 2**30:g} GiB. Render "
            "fewer or shorter episodes, or smaller frames."
        )
