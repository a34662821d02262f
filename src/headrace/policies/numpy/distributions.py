"""Turns a network's outputs into actions and their log-probabilities, for every shipped policy."""

import math
from itertools import accumulate, pairwise

import numpy as np
from gymnasium import spaces

from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.masks import read_mask
from headrace.core.spaces.values import Space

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
        self.space, self.dtype = space, space.dtype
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
        self.space, self.size = space, math.prod(space.shape)
        self.width = 2 * self.size

    def choose(self, logits: Array, mask: Nest, rng: np.random.Generator | None) -> tuple[Array, Array]:
        """As `Choices.choose`. It scores the action as rounded to the space's dtype, which is what a learner sees."""
        refuse_mask(mask, self.space)
        mean, log_std = logits[:, : self.size], logits[:, self.size :]
        actions = draw_normal(mean, log_std, rng)[0].astype(self.space.dtype, copy=False)
        logp = normal_logp((actions - mean) / np.exp(log_std), log_std)
        return actions.reshape(len(logits), *self.space.shape), logp


def distribution_for(space: Space, owner: str) -> Choices | Gaussian:
    if isinstance(space, CHOICE_SPACES):
        return Choices(space)
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        return Gaussian(space)
    raise OptionError(f"{owner} acts in a space of choices or a Box of floats, but action_space is {space}.")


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
