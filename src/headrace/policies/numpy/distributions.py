"""Turns a network's outputs into actions and their log-probabilities, for every shipped policy."""

import math
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np
from gymnasium import spaces

from headrace.core.errors import OptionError
from headrace.core.nest import Array, Key, Nest
from headrace.core.spaces.masks import read_mask
from headrace.core.spaces.values import Space, parts_of

CHOICE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

# Finite, so that a learner's entropy term (p * log p) stays free of NaN.
FORBIDDEN = np.float32(-1e9)
# Beside a mask, lower logits are raised to this, so that an allowed choice always beats a forbidden one.
LEAST_ALLOWED = FORBIDDEN / 2


class Choices:
    """One categorical distribution for each entry of a Discrete, MultiDiscrete or MultiBinary action."""

    meaning = "one for each choice"
    """What a row of logits holds, for error messages."""

    def __init__(self, space: "spaces.Discrete[np.int64] | spaces.MultiDiscrete | spaces.MultiBinary") -> None:
        if isinstance(space, spaces.MultiBinary):
            self.counts: Array = np.full(space.shape, 2, np.int64)
        else:
            self.counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
        self.start: Array = np.asarray(getattr(space, "start", 0), np.int64)
        self.space = space
        self.dtype = space.dtype
        self.width = int(self.counts.sum())
        self.spans = [slice(a, b) for a, b in pairwise(accumulate(self.counts.ravel().tolist(), initial=0))]
        self._is_index = space.shape == () and not self.start and space.dtype == np.intp

    def flags(self, mask: Nest, rows: int) -> Array:
        """A batch's mask, in any form, as one flag for each logit."""
        needed = (rows, self.width)
        if type(mask) is np.ndarray and mask.dtype.kind == "b" and mask.shape == needed:
            return mask
        flags = np.asarray(read_mask(self.space, mask, (rows,)))
        if flags.shape[1:-1] == self.counts.shape and (self.counts == flags.shape[-1]).all():  # A row for each entry.
            return flags.reshape(needed)
        if flags.shape != needed:
            raise OptionError(
                f"action_mask has shape {list(flags.shape)}, but needs {list(needed)}: one flag for each logit."
            )
        return flags

    def choose(self, logits: Array, mask: Nest, rng: np.random.Generator | None) -> tuple[Array, Array]:
        """Returns actions and their log-probabilities. Without `rng`, the likeliest actions.

        Where the mask allows nothing, as often after an episode's end, every choice is equally likely.
        """
        if mask is not None:
            logits = np.where(self.flags(mask, len(logits)), np.maximum(logits, LEAST_ALLOWED), FORBIDDEN)
        if self._is_index:
            return _categorical(logits, rng)
        drawn, logps = zip(*[_categorical(logits[:, span], rng) for span in self.spans], strict=True)
        actions = np.stack(drawn, axis=1).reshape(len(logits), *self.counts.shape) + self.start
        return actions.astype(self.dtype), np.sum(logps, axis=0)


def _categorical(logits: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
    # Choices go on the first axis: NumPy reduces a short last axis slowly, row by row.
    shifted = logits.T.copy()
    shifted -= np.maximum.reduce(shifted)
    actions = (shifted if rng is None else shifted + rng.gumbel(size=shifted.shape)).argmax(0)
    return actions, shifted[actions, np.arange(len(actions))] - np.log(np.add.reduce(np.exp(shifted)))


class Gaussian:
    """Independent normal variables for a Box. Actions are not clipped here, so their density stays exact."""

    meaning = "the means, then the logs of the standard deviations"

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.size = math.prod(space.shape)
        self.width = 2 * self.size

    def flags(self, mask: Nest, rows: int) -> None:
        refuse_mask(mask, self.space)

    def choose(self, logits: Array, mask: Nest, rng: np.random.Generator | None) -> tuple[Array, Array]:
        """As `Choices.choose`. It scores the action as rounded to the space's dtype, which is what a learner sees."""
        refuse_mask(mask, self.space)
        mean = logits[:, : self.size]
        log_std = logits[:, self.size :]
        actions = draw_normal(mean, log_std, rng)[0].astype(self.space.dtype, copy=False)
        logp = normal_logp((actions - mean) / np.exp(log_std), log_std)
        return actions.reshape(len(logits), *self.space.shape), logp


def distribution_for(space: Space, owner: str) -> Choices | Gaussian:
    if isinstance(space, CHOICE_SPACES):
        return Choices(space)
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        return Gaussian(space)
    raise OptionError(f"{owner} acts in a space of choices or a Box of floats, but action_space is {space}.")


class Composite:
    """Independent distributions for the parts of a Dict or Tuple action."""

    meaning = "those of each part of the action, side by side in the order of the space"

    def __init__(self, space: Space, parts: "Mapping[Key, ActionDistribution]") -> None:
        self.space = space
        self.parts = parts
        self.width: int = sum(part.width for part in parts.values())

    def split(self, logits: Nest) -> dict[Key, Nest]:
        """Each part's columns of an array or tensor."""
        bounds = pairwise(accumulate((part.width for part in self.parts.values()), initial=0))
        return {key: logits[:, start:stop] for key, (start, stop) in zip(self.parts, bounds, strict=True)}

    def nested(self, by_key: Mapping[Key, Nest]) -> Nest:
        """A dict or a tuple, as the space's values are."""
        return dict(by_key) if isinstance(self.space, spaces.Dict) else tuple(by_key.values())

    def masks_by_key(self, mask: Nest, rows: int) -> dict[Key, Nest]:
        """A batch's mask for each part. It is None for a Box, whose one flag in a nested mask is always true."""
        if mask is None:
            return dict.fromkeys(self.parts)
        flags = read_mask(self.space, mask, (rows,))
        if isinstance(flags, np.ndarray):
            raise OptionError(f"action_mask must be nested like the actions, {self.space}, not one array.")
        return {
            key: None if isinstance(part, Gaussian) and flags[key].all() else flags[key]
            for key, part in self.parts.items()
        }

    def flags(self, mask: Nest, rows: int) -> Nest:
        masks = self.masks_by_key(mask, rows)
        return self.nested({key: part.flags(masks[key], rows) for key, part in self.parts.items()})

    def choose(self, logits: Array, mask: Nest, rng: np.random.Generator | None) -> tuple[Nest, Array]:
        """As `Choices.choose`."""
        masks = self.masks_by_key(mask, len(logits))
        own_logits = self.split(logits)
        return self.joined({key: part.choose(own_logits[key], masks[key], rng) for key, part in self.parts.items()})

    def joined(self, chosen: Mapping[Key, tuple[Nest, Array]]) -> tuple[Nest, Array]:
        """The whole action and its log-probability, from those of each part."""
        actions = self.nested({key: action for key, (action, _) in chosen.items()})
        logps = np.array([logp for _, logp in chosen.values()], np.float32)
        return actions, logps.sum(axis=0)


ActionDistribution: TypeAlias = Choices | Gaussian | Composite


def nested_distribution_for(space: Space, owner: str) -> ActionDistribution:
    """As `distribution_for`, and for Dicts and Tuples of those spaces too."""
    parts = parts_of(space)
    if not parts:
        return distribution_for(space, owner)
    return Composite(space, {key: nested_distribution_for(part, owner) for key, part in parts})


def draw_normal(mean: Array, log_std: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
    """Returns a sample, or without `rng` the mean, and its distance from the mean in standard deviations."""
    noise = np.zeros_like(mean) if rng is None else rng.standard_normal(mean.shape, np.float32)
    return mean + noise * np.exp(log_std), noise


def normal_logp(noise: Array, log_std: Array) -> Array:
    peak = np.float64(-noise.shape[1] * HALF_LOG_TWO_PI) - np.add.reduce(log_std, -1)
    logp: Array = np.subtract(peak, 0.5 * np.add.reduce(noise * noise, 1), dtype=np.float32)
    return logp


def refuse_mask(mask: object, space: Space) -> None:
    if mask is not None:
        raise OptionError(f"An action_mask was given, but only choices can be masked, and the space is a {space}.")
