"""Turns a network's outputs into actions and their log-probabilities."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.core.errors import OptionError
from headrace.core.nest import Array

CHOICE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

# Finite, so that a learner's entropy term (p * log p) stays free of NaN.
FORBIDDEN = np.float32(-1e9)


class Choices:
    """One categorical distribution for each entry of a Discrete, MultiDiscrete or MultiBinary action."""

    def __init__(self, space: Any) -> None:
        counts = np.full(space.shape, 2) if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        self.counts: Array = np.asarray(space.n if counts is None else counts, np.int64)
        self.start: Array = np.asarray(getattr(space, "start", 0), np.int64)
        self.dtype = space.dtype
        self.size = int(self.counts.sum())
        self._spans = list(pairwise(accumulate(self.counts.ravel().tolist(), initial=0)))
        self._is_index = space.shape == () and not self.start and space.dtype == np.intp

    def masked(self, logits: Array, mask: Any) -> Array:
        """Where the mask allows nothing, as often after an episode's end, every choice is equally likely."""
        if np.shape(mask) != logits.shape:
            raise OptionError(f"action_mask has shape {np.shape(mask)}, but these actions need {logits.shape}.")
        return np.where(mask, logits, FORBIDDEN)

    def choose(self, logits: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
        """Samples, or without `rng` takes the likeliest."""
        if self._is_index:
            return _categorical(logits, rng)
        drawn, logps = zip(*[_categorical(logits[:, a:b], rng) for a, b in self._spans], strict=True)
        actions = np.stack(drawn, axis=1).reshape(len(logits), *self.counts.shape) + self.start
        return actions.astype(self.dtype), np.sum(logps, axis=0)


def _categorical(logits: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
    # Choices go on the first axis: NumPy reduces a short last axis slowly, row by row.
    shifted = logits.T.copy()
    shifted -= np.maximum.reduce(shifted)
    actions = (shifted if rng is None else shifted + rng.gumbel(size=shifted.shape)).argmax(0)
    return actions, shifted[actions, np.arange(len(actions))] - np.log(np.add.reduce(np.exp(shifted)))


def gaussian(mean: Array, log_std: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
    """Samples a diagonal Gaussian, or without `rng` takes its mean."""
    peak = -float(np.add.reduce(log_std)) - len(log_std) * HALF_LOG_TWO_PI
    if rng is None:
        return mean.copy(), np.full(len(mean), peak, np.float32)
    noise = rng.standard_normal(mean.shape, np.float32)
    return mean + noise * np.exp(log_std), peak - 0.5 * np.add.reduce(noise * noise, axis=1)


def refuse_mask(space: Any) -> OptionError:
    return OptionError(f"An action_mask was given, but only choices can be masked, not actions from {space}.")
