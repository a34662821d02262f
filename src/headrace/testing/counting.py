"""An env and a policy that count, so that any step out of place shows as a wrong integer."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Nest

_LARGEST = 2**31 - 1


class CountingEnv(gymnasium.Env[Array, np.int64]):
    """Observes `[name, episode, t, last action]`, and pays t + 1 for step t.

    The name is a random number drawn at each seeded reset. Episode k lasts `episode_lengths[k % len]` steps; even
    episodes terminate, and odd ones are truncated.
    """

    def __init__(self, episode_lengths: int | Sequence[int] = (5, 1, 12), step_seconds: float = 0.0) -> None:
        self.observation_space = gymnasium.spaces.Box(0, _LARGEST, (4,), np.int64)
        self.action_space = gymnasium.spaces.Discrete(_LARGEST)
        self._lengths = [episode_lengths] if isinstance(episode_lengths, int) else list(episode_lengths)
        self._step_seconds = step_seconds
        self._name: int | None = None
        self._episode = self._t = 0

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Array, dict[str, object]]:
        super().reset(seed=seed)
        if seed is not None or self._name is None:
            self._name, self._episode = int(self.np_random.integers(_LARGEST)), -1
        self._episode, self._t = self._episode + 1, 0
        return np.array([self._name, self._episode, 0, 0], np.int64), {}

    def step(self, action: np.int64 | int) -> tuple[Array, float, bool, bool, dict[str, object]]:
        if self._step_seconds:
            time.sleep(self._step_seconds)
        self._t += 1
        over, odd = self._t >= self._lengths[self._episode % len(self._lengths)], self._episode % 2 == 1
        obs = np.array([self._name, self._episode, self._t, action], np.int64)
        return obs, float(self._t), over and not odd, over and odd, {}


class CountingPolicy:
    """Its state counts the episode's steps, and comes out as the extra `state_in`. Its action is its one weight."""

    def __init__(
        self, observation_space: object = None, action_space: object = None, config: Mapping[str, Any] | None = None
    ) -> None:
        self.action = int((config or {}).get("action", 0))

    def get_initial_state(self, batch_size: int) -> Array:
        return np.zeros(batch_size, np.int64)

    def compute_actions(
        self, obs: Nest, state: Array, *, explore: bool = True, action_mask: Array | None = None
    ) -> PolicyOutput:
        extras = {"action_logp": np.zeros(len(state), np.float32), "state_in": state}
        return PolicyOutput(np.full(len(state), self.action, np.int64), state + 1, extras)

    def get_weights(self) -> dict[str, Array]:
        return {"action": np.array(self.action)}

    def set_weights(self, weights: Mapping[str, Nest]) -> None:
        self.action = int(weights["action"])
