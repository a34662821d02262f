"""The shipped connectors that stand after a policy."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from gymnasium import spaces

from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.core.spaces.values import Space, clipper
from headrace.policies.connectors.chain import ActionConnector


@dataclass
class ClipActions(ActionConnector):
    """Clips every Box in an action to its bounds, inside Dicts and Tuples too. Other parts pass as they are."""

    def build(self, action_space: Space) -> Space:
        self._clip = clipper(action_space)
        return action_space

    def act(self, actions: Nest) -> Nest:
        return self._clip(actions) if self._clip else actions


@dataclass
class RescaleActions(ActionConnector):
    """Lets the policy act between `low` and `high`, and maps that linearly onto the env's Box.

    The Box needs finite bounds. For one of whole numbers, the result is rounded and clipped.

    Args:
        low: The policy's action that becomes the Box's lower bound.
        high: The one that becomes its upper bound. It must be above `low`.
    """

    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        if not all(isinstance(end, Real) and math.isfinite(end) for end in (self.low, self.high)):
            raise OptionError(f"low and high must be finite numbers, not {self.low!r} and {self.high!r}.")
        if self.low >= self.high:
            raise OptionError(f"low must be below high, but they are {self.low} and {self.high}.")

    def build(self, action_space: Space) -> Space:
        if not (isinstance(action_space, spaces.Box) and action_space.is_bounded()):
            raise OptionError(f"RescaleActions needs a Box with finite bounds, not {action_space}.")
        self._space = action_space
        self._scale = (action_space.high.astype(np.float64) - action_space.low) / (self.high - self.low)
        return spaces.Box(self.low, self.high, action_space.shape, np.float32)

    def act(self, actions: Nest) -> Nest:
        scaled = self._space.low + (np.asarray(actions, np.float64) - self.low) * self._scale
        if self._space.low.dtype.kind != "f":
            scaled = np.rint(scaled).clip(self._space.low, self._space.high)
        return scaled.astype(self._space.dtype)
