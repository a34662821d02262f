"""The shipped connectors that stand before a policy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from headrace.core.checks import flag, real_number, whole_number
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Space, count_rows, flat_space, flatten_rows
from headrace.policies.connectors.chain import Connector, ObservationConnector, Observed, Rewards


def _box(connector: Connector, space: Space) -> spaces.Box:
    if not isinstance(space, spaces.Box):
        raise OptionError(f"{type(connector).__name__} needs a Box, not {space}. Put FlattenObservations() before it.")
    return space


@dataclass
class FlattenObservations(ObservationConnector):
    """Makes each observation one float32 vector, in the order of `gymnasium.spaces.flatten`. Choices become one-hot.

    It takes Box, Discrete, MultiDiscrete, MultiBinary, and Dicts and Tuples of them. Their text parts are left out,
    with a warning.
    """

    def build(self, observation_space: Space, action_space: Space) -> Space:
        self._space = observation_space
        return flat_space(observation_space)

    def observe(self, obs: Nest, state: Nest, prev_actions: Nest, prev_rewards: Rewards, *, learn: bool) -> Observed:
        return flatten_rows(self._space, obs), state


class _Moments(NamedTuple):
    rows: int
    mean: Array
    squares: Array
    """The sum of squared distances from the mean."""

    def merged(self, other: "_Moments | None") -> "_Moments":
        """The moments of both sets of rows together, by the pairwise formula of Chan, Golub and LeVeque."""
        if other is None or not other.rows:
            return self
        rows, gap = self.rows + other.rows, other.mean - self.mean
        share = other.rows / rows
        return _Moments(rows, self.mean + gap * share, self.squares + other.squares + gap * gap * (self.rows * share))

    def as_nest(self) -> Nest:
        return {"count": np.array(self.rows, np.int64), "mean": np.array(self.mean), "m2": np.array(self.squares)}


@dataclass
class NormalizeObservations(ObservationConnector):
    """Standardises a Box: it gives `(obs - mean) / sqrt(variance + epsilon)` for each entry, as float32.

    The statistics are those of all observations so far, merged exactly over the workers, and evaluation leaves them
    alone. Until there are two observations it only clips. Learning from NaN or infinity is an `OptionError`.

    Args:
        clip: The result stays within this distance of zero. None clips nothing.
        epsilon: Is added to the variance. It must be above zero.
    """

    clip: float | None = 10.0
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        self.clip = None if self.clip is None else real_number("clip", self.clip)
        self.epsilon = real_number("epsilon", self.epsilon)
        self._undrained: _Moments | None = None

    def __getstate__(self) -> dict[str, object]:
        # If copies took the undrained rows along, each would report them again.
        return self.__dict__ | {"_undrained": None}

    def build(self, observation_space: Space, action_space: Space) -> Space:
        self._shape = _box(self, observation_space).shape
        self._total = _Moments(0, np.zeros(self._shape), np.zeros(self._shape))
        return spaces.Box(-(self.clip or np.inf), self.clip or np.inf, self._shape, np.float32)

    def observe(self, obs: Nest, state: Nest, prev_actions: Nest, prev_rewards: Rewards, *, learn: bool) -> Observed:
        rows = np.asarray(obs, np.float64)
        if rows.shape[1:] != self._shape:
            raise OptionError(f"NormalizeObservations was built for rows of shape {self._shape}, not {rows.shape[1:]}.")
        if learn and len(rows):
            if not np.isfinite(rows).all():
                raise OptionError("An observation holds NaN or infinity, which would spoil the statistics for good.")
            mean = rows.mean(axis=0)
            seen = _Moments(len(rows), mean, np.square(rows - mean).sum(axis=0))
            self._total, self._undrained = self._total.merged(seen), seen.merged(self._undrained)
        total = self._total
        scaled = (rows - total.mean) / np.sqrt(total.squares / total.rows + self.epsilon) if total.rows > 1 else rows
        return (scaled if self.clip is None else scaled.clip(-self.clip, self.clip)).astype(np.float32), state

    def _moments(self, given: Nest) -> _Moments:
        moments = _Moments(int(given["count"]), np.array(given["mean"], np.float64), np.array(given["m2"], np.float64))
        if not moments.mean.shape == moments.squares.shape == self._shape:
            raise OptionError(f"These statistics have shape {moments.mean.shape}, but observations {self._shape}.")
        return moments

    def get_state(self) -> Nest:
        return self._total.as_nest()

    def set_state(self, state: Nest) -> None:
        self._total = self._moments(state)

    def drain_updates(self) -> Nest | None:
        drained, self._undrained = self._undrained, None
        return None if drained is None else drained.as_nest()

    def merge_updates(self, updates: Nest) -> None:
        self._total = self._total.merged(self._moments(updates))

    def combine_updates(self, earlier: Nest, later: Nest) -> Nest | None:
        if type(self).merge_updates is not NormalizeObservations.merge_updates:
            return None  # A subclass's updates may hold more than moments, or be weighted by their age.
        return self._moments(earlier).merged(self._moments(later)).as_nest()


@dataclass
class StackFrames(ObservationConnector):
    """Stacks the last observations of a Box on a new first axis, oldest first. An episode's first one is repeated.

    Args:
        num_frames: How many. Observations of shape `S` become `(num_frames, *S)`, in the same dtype.
    """

    num_frames: int = 4

    def __post_init__(self) -> None:
        self.num_frames = whole_number("num_frames", self.num_frames)

    def build(self, observation_space: Space, action_space: Space) -> Space:
        self._frame = frame = _box(self, observation_space)
        low, high = (np.stack([bound] * self.num_frames) for bound in (frame.low, frame.high))
        return spaces.Box(low, high, dtype=low.dtype.type)

    def initial_state(self, n: int) -> Nest:
        earlier = np.zeros((n, self.num_frames - 1, *self._frame.shape), self._frame.dtype)
        return {"earlier": earlier, "begun": np.zeros(n, bool)}

    def observe(self, obs: Nest, state: Nest, prev_actions: Nest, prev_rewards: Rewards, *, learn: bool) -> Observed:
        newest, first = np.asarray(obs, self._frame.dtype)[:, None], ~state["begun"]
        stacked = np.concatenate([state["earlier"], newest], axis=1)
        stacked[first] = newest[first]
        return stacked, {"earlier": stacked[:, 1:].copy(), "begun": np.ones(len(stacked), bool)}


@dataclass
class PreviousActionAndReward(ObservationConnector):
    """Adds the policy's last action and the last reward, as float32. Both are all zeros as an episode starts.

    They are appended to a Box of one axis. Any other observation becomes `{"obs": ..., "previous": ...}`.

    Args:
        action: Whether to add the action, flattened, with choices one-hot.
        reward: Whether to add the reward, which comes last. One of the two must be True.
    """

    action: bool = True
    reward: bool = True

    def __post_init__(self) -> None:
        if not flag("action", self.action) | flag("reward", self.reward):
            raise OptionError("PreviousActionAndReward needs action=True or reward=True.")

    @property
    def uses_rewards(self) -> bool:
        return self.reward

    def build(self, observation_space: Space, action_space: Space) -> Space:
        self._action_space = action_space
        # Unbounded, since a policy's own actions are not clipped.
        self._size = (flat_space(action_space).shape[0] if self.action else 0) + self.reward
        previous = spaces.Box(-np.inf, np.inf, (self._size,), np.float32)
        self._append = isinstance(observation_space, spaces.Box) and len(observation_space.shape) == 1
        both = spaces.Dict({"obs": observation_space, "previous": previous})
        return flat_space(both) if self._append else both

    def initial_state(self, n: int) -> Nest:
        return np.zeros(n, bool)

    def observe(self, obs: Nest, state: Nest, prev_actions: Nest, prev_rewards: Rewards, *, learn: bool) -> Observed:
        previous = np.zeros((count_rows(obs), self._size), np.float32)
        if self.action and prev_actions is not None:
            previous[:, : self._size - self.reward] = flatten_rows(self._action_space, prev_actions)
        if self.reward and prev_rewards is not None:
            previous[:, -1] = prev_rewards
        previous[~state] = 0
        begun = np.ones(len(previous), bool)
        if self._append:
            return np.concatenate([obs, previous], axis=1, dtype=np.float32), begun
        return {"obs": obs, "previous": previous}, begun
