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
    """An env that counts, so that a step out of place shows as a wrong integer.

    It observes `[name, episode, t, last action]` as int64, and pays t + 1 for step t. The name is a random number,
    drawn at the first reset and at each seeded one. Even episodes terminate, and odd ones are truncated.

    Args:
        episode_lengths: The steps of every episode, or of each in turn, over and over.
        step_seconds: How long each step sleeps.
    """

    def __init__(self, episode_lengths: int | Sequence[int] = (5, 1, 12), step_seconds: float = 0.0) -> None:
        self.observation_space = gymnasium.spaces.Box(0, _LARGEST, (4,), np.int64)
        self.action_space = gymnasium.spaces.Discrete(_LARGEST)
        self._lengths = [episode_lengths] if isinstance(episode_lengths, int) else list(episode_lengths)
        self._step_seconds = step_seconds
        self._name: int | None = None
        self._episode = 0
        self._t = 0

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Array, dict[str, object]]:
        """Begins the next episode. With a seed, it draws a name and begins again at episode 0."""
        super().reset(seed=seed)
        if seed is not None or self._name is None:
            self._name = int(self.np_random.integers(_LARGEST))
            self._episode = -1
        self._episode += 1
        self._t = 0
        return np.array([self._name, self._episode, 0, 0], np.int64), {}

    def step(self, action: np.int64 | int) -> tuple[Array, float, bool, bool, dict[str, object]]:
        """Counts one step. Any whole number from 0 will do as the action, which the next observation shows."""
        if self._step_seconds:
            time.sleep(self._step_seconds)
        self._t += 1
        over = self._t >= self._lengths[self._episode % len(self._lengths)]
        odd = self._episode % 2 == 1
        obs = np.array([self._name, self._episode, self._t, action], np.int64)
        return obs, float(self._t), over and not odd, over and odd, {}


class CountingPolicy:
    """A recurrent policy that counts, to go with `CountingEnv`.

    Its state counts the episode's steps, so the extra `state_in` must equal a batch's `t`. Its action is its one
    weight, so the actions show which weights a worker had.

    Args:
        observation_space: Is ignored.
        action_space: Is ignored.
        config: May hold the first `action`, which is otherwise 0.
    """

    def __init__(
        self, observation_space: object = None, action_space: object = None, config: Mapping[str, Any] | None = None
    ) -> None:
        self.action = int((config or {}).get("action", 0))

    def get_initial_state(self, batch_size: int) -> Array:
        """A count of zero for each row, as int64."""
        return np.zeros(batch_size, np.int64)

    def compute_actions(
        self, obs: Nest, state: Array, *, explore: bool = True, action_mask: Array | None = None
    ) -> PolicyOutput:
        """Gives each row the one action and `state + 1`, with the extras `state_in` and an `action_logp` of zero."""
        extras = {"action_logp": np.zeros(len(state), np.float32), "state_in": state}
        return PolicyOutput(np.full(len(state), self.action, np.int64), state + 1, extras)

    def get_weights(self) -> dict[str, Array]:
        """`{"action": ...}`, with an array of no axes."""
        return {"action": np.array(self.action)}

    def set_weights(self, weights: Mapping[str, Nest]) -> None:
        """Acts with `weights["action"]` from now on."""
        self.action = int(weights["action"])
