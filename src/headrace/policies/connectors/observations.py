"""The shipped connectors that stand before a policy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from headrace.core.checks import flag, real_number, whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.nest import Array, Key, Nest
from headrace.core.spaces.values import Space, count_rows, flat_space, flatten_rows, parts_of
from headrace.policies.connectors.chain import Connector, ObservationConnector, Observed, Rewards

Path: TypeAlias = tuple[Key, ...]
"""The keys and positions that lead to a part of an observation."""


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
        rows = self.rows + other.rows
        gap = other.mean - self.mean
        share = other.rows / rows
        return _Moments(rows, self.mean + gap * share, self.squares + other.squares + gap * gap * (self.rows * share))

    def as_nest(self) -> Nest:
        return {"count": np.array(self.rows, np.int64), "mean": np.array(self.mean), "m2": np.array(self.squares)}


def _float_boxes(space: Space, path: Path) -> dict[Path, spaces.Box]:
    """By path, the Boxes of floats in a Dict or Tuple. An action mask is none of them."""
    parts = parts_of(space)
    if parts is None:
        return {path: space} if isinstance(space, spaces.Box) and space.low.dtype.kind == "f" else {}
    boxes: dict[Path, spaces.Box] = {}
    for key, part in parts:
        if key != "action_mask":
            boxes |= _float_boxes(part, (*path, key))
    return boxes


def _part_at(value: Nest, path: Path) -> Nest:
    for key in path:
        value = value[key]
    return value


def _replaced(value: Nest, path: Path, part: Nest) -> Nest:
    """A new observation, or a new space, with `part` at `path`."""
    if not path:
        return part
    key = path[0]
    parts: dict[Nest, Nest] = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    parts[key] = _replaced(parts[key], path[1:], part)
    if isinstance(value, spaces.Space):
        return spaces.Dict(list(parts.items())) if isinstance(value, spaces.Dict) else spaces.Tuple(parts.values())
    return parts if isinstance(value, Mapping) else tuple(parts.values())


@dataclass
class NormalizeObservations(ObservationConnector):
    """Standardises observations: it gives `(obs - mean) / sqrt(variance + epsilon)` for each entry, as float32.

    It takes a Box, or a Dict or Tuple, whose other parts pass as they are. The statistics are those of all
    observations so far, merged exactly over the workers, and evaluation leaves them alone. Until there are two
    observations it only clips. Learning from NaN or infinity is an `OptionError`.

    Args:
        clip: The result stays within this distance of zero. None clips nothing.
        epsilon: Is added to the variance. It must be above zero.
        keys: The parts of a Dict, or positions of a Tuple, to standardise. By default, every Box of floats at any
            depth, but for an `action_mask`. A Box of whole numbers, such as an image, is taken only if it is named.
        frozen: True keeps the statistics that `set_state` gives it. To freeze them during a run, call
            `policy.connectors.freeze()`.
    """

    clip: float | None = 10.0
    epsilon: float = 1e-8
    _: KW_ONLY
    keys: Sequence[Key] | None = None
    frozen: bool = False

    def __post_init__(self) -> None:
        self.clip = None if self.clip is None else real_number("clip", self.clip)
        self.epsilon = real_number("epsilon", self.epsilon)
        self.frozen = flag("frozen", self.frozen)
        if not isinstance(self.keys, list | tuple | None):
            raise OptionTypeError(f"keys must be a list of the observation's keys, not {self.keys!r}.")
        self._undrained: _Moments | None = None
        self._freeze_setting: bool | None = None
        """What `freeze` last set. It is part of the state, so that it reaches the workers and a checkpoint."""

    def __getstate__(self) -> dict[str, object]:
        # If copies took the undrained rows along, each would report them again.
        return self.__dict__ | {"_undrained": None}

    @property
    def is_frozen(self) -> bool:
        """Whether the statistics stand still: what `freeze` last set, or else `frozen`."""
        return self.frozen if self._freeze_setting is None else self._freeze_setting

    def freeze(self, frozen: bool) -> None:
        self._freeze_setting = frozen

    def build(self, observation_space: Space, action_space: Space) -> Space:
        self._shapes = {path: box.shape for path, box in self._chosen_boxes(observation_space).items()}
        # The statistics of several parts lie side by side in one vector.
        self._shape = self._shapes.get((), (sum(map(math.prod, self._shapes.values())),))
        self._total = _Moments(0, np.zeros(self._shape), np.zeros(self._shape))
        bound = self.clip or np.inf
        for path, shape in self._shapes.items():
            observation_space = _replaced(observation_space, path, spaces.Box(-bound, bound, shape, np.float32))
        return observation_space

    def _chosen_boxes(self, space: Space) -> dict[Path, spaces.Box]:
        parts = dict(parts_of(space) or ())
        boxes: dict[Path, spaces.Box] = {}
        if self.keys is None:
            boxes = _float_boxes(space, ()) if parts else {(): _box(self, space)}
        else:
            for key in self.keys:
                if key not in parts:
                    raise OptionError(f"NormalizeObservations has the key {key!r}, but observations are {space}.")
                part = parts[key]
                path: Path = (key,)
                found = {path: part} if isinstance(part, spaces.Box) else _float_boxes(part, path)
                if not found:
                    raise OptionError(f"NormalizeObservations needs a Box, but the part {key!r} is {part}.")
                boxes |= found
        if not boxes:
            raise OptionError(
                f"NormalizeObservations finds no Box of floats to standardise in {space}. Name its parts with keys=, "
                "or put FlattenObservations() before it."
            )
        return boxes

    def observe(self, obs: Nest, state: Nest, prev_actions: Nest, prev_rewards: Rewards, *, learn: bool) -> Observed:
        rows = self._joined(obs)
        if learn and len(rows) and not self.is_frozen:
            if not np.isfinite(rows).all():
                raise OptionError("An observation holds NaN or infinity, which would spoil the statistics for good.")
            mean = rows.mean(axis=0)
            seen = _Moments(len(rows), mean, np.square(rows - mean).sum(axis=0))
            self._total = self._total.merged(seen)
            self._undrained = seen.merged(self._undrained)
        mean, deviation = self._mean_and_deviation()
        scaled = (rows - mean) / deviation
        if self.clip is not None:
            scaled = scaled.clip(-self.clip, self.clip)
        for path, part in self._split(scaled).items():
            obs = _replaced(obs, path, part.astype(np.float32))
        return obs, state

    def means_and_deviations(self) -> dict[Path, tuple[Array, Array]]:
        """What it now subtracts and divides by, for each part by its path of keys. A Box's path is `()`."""
        both = self._split(np.stack(self._mean_and_deviation()))
        return {path: (mean, deviation) for path, (mean, deviation) in both.items()}

    def _mean_and_deviation(self) -> tuple[Array, Array]:
        total = self._total
        if total.rows < 2:
            return np.zeros(self._shape), np.ones(self._shape)
        return total.mean, np.sqrt(total.squares / total.rows + self.epsilon)

    def _joined(self, obs: Nest) -> Array:
        parts = []
        for path, shape in self._shapes.items():
            rows = np.asarray(_part_at(obs, path), np.float64)
            if rows.shape[1:] != shape:
                raise OptionError(f"NormalizeObservations was built for rows of shape {shape}, not {rows.shape[1:]}.")
            if not path:
                return rows
            parts.append(rows.reshape(len(rows), math.prod(shape)))
        return np.concatenate(parts, axis=1)

    def _split(self, rows: Array) -> dict[Path, Array]:
        if () in self._shapes:
            return {(): rows}
        parts = {}
        start = 0
        for path, shape in self._shapes.items():
            stop = start + math.prod(shape)
            parts[path] = rows[:, start:stop].reshape(len(rows), *shape)
            start = stop
        return parts

    def _moments(self, given: Nest) -> _Moments:
        moments = _Moments(int(given["count"]), np.array(given["mean"], np.float64), np.array(given["m2"], np.float64))
        if not moments.mean.shape == moments.squares.shape == self._shape:
            raise OptionError(f"These statistics have shape {moments.mean.shape}, but observations {self._shape}.")
        return moments

    def get_state(self) -> Nest:
        switch = {} if self._freeze_setting is None else {"frozen": np.array(self._freeze_setting)}
        return self._total.as_nest() | switch

    def set_state(self, state: Nest) -> None:
        self._total = self._moments(state)
        self._freeze_setting = bool(state["frozen"]) if "frozen" in state else None

    def drain_updates(self) -> Nest | None:
        drained = self._undrained
        self._undrained = None
        return None if drained is None else drained.as_nest()

    def merge_updates(self, updates: Nest) -> None:
        if not self.is_frozen:  # A worker goes on learning until the broadcast tells it of the freeze.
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
        self._frame = _box(self, observation_space)
        low = np.stack([self._frame.low] * self.num_frames)
        high = np.stack([self._frame.high] * self.num_frames)
        return spaces.Box(low, high, dtype=low.dtype.type)

    def initial_state(self, n: int) -> Nest:
        earlier = np.zeros((n, self.num_frames - 1, *self._frame.shape), self._frame.dtype)
        return {"earlier": earlier, "begun": np.zeros(n, bool)}

    def observe(self, obs: Nest, state: Nest, prev_actions: Nest, prev_rewards: Rewards, *, learn: bool) -> Observed:
        newest = np.asarray(obs, self._frame.dtype)[:, None]
        first = ~state["begun"]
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
