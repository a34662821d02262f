"""A policy that ignores what it sees."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.random import Generator

from headrace.core.errors import OptionError
from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Key, Nest
from headrace.core.spaces.masks import MASKABLE, read_mask
from headrace.core.spaces.values import Space, count_rows, parts_of
from headrace.policies.connectors.skip_check import refuse_skipping
from headrace.policies.numpy.distributions import CHOICE_SPACES, HALF_LOG_TWO_PI, Choices, refuse_mask
from headrace.policies.spec import Config, connectors_for, own_spec

# From a generator, a number of rows and a mask, to actions and their log-probabilities.
_Draw: TypeAlias = Callable[[Generator, int, Nest], tuple[Nest, Array]]


class RandomPolicy:
    """Draws as `action_space.sample()` does, a batch at a time, and says how likely each draw was.

    Args:
        observation_space: Any. Only the number of rows of an observation is read.
        action_space: Any Gymnasium space, nested too.
        config: May hold `seed` and `connectors`. Other keys are ignored.
    """

    def __init__(self, observation_space: Space, action_space: Space, config: Config | None = None) -> None:
        self.policy_spec = own_spec(self, observation_space, action_space, config)
        self.config: dict[str, Any] = dict(config or {})
        self.connectors, self.observation_space, self.action_space = connectors_for(self.policy_spec)
        self._draw = _sampler_for(self.action_space)
        self.seed(self.config.get("seed"))

    def seed(self, seed: int | None) -> None:
        """Seeds the choice of actions, with None from fresh entropy."""
        self._rng = np.random.default_rng(seed)

    def compute_actions(
        self, obs: Nest, state: Nest = (), *, explore: bool = True, action_mask: Nest = None, preprocessed: bool = False
    ) -> PolicyOutput:
        """Returns `(actions, (), {"action_logp": ...})`, with a row for each of `obs`, within any `action_mask`.

        It is random with `explore=False` too, since no action is the best. A space that states no probability, such as
        Text, adds 0 to `action_logp`. With connectors, use `compute_batch_actions`, or pass `preprocessed=True`.
        """
        if self.connectors is not None and not preprocessed:
            refuse_skipping(self, self.connectors, obs)
        actions, logp = self._draw(self._rng, count_rows(obs), action_mask)
        return PolicyOutput(actions, (), {"action_logp": logp.astype(np.float32, copy=False)})

    def get_weights(self) -> Nest:
        """An empty dict."""
        return {}

    def set_weights(self, weights: Nest) -> None:
        """Takes None or an empty dict. Real weights are an `OptionError`, since they were meant for another policy."""
        if weights is not None and len(weights):
            raise OptionError("RandomPolicy has no weights, but was given some. Pass the policy that they belong to.")


def _sampler_for(space: Space) -> _Draw:
    if isinstance(space, CHOICE_SPACES):
        choices = Choices(space)
        return partial(_draw_choices, choices, -np.log(choices.counts).sum())
    if isinstance(space, spaces.Box):
        return _BoxSampler(space).draw
    if isinstance(space, spaces.Text):
        return partial(_draw_text, space)
    if (parts := parts_of(space)) is None:
        return partial(_draw_rows, copy.deepcopy(space))
    return partial(_draw_parts, space, {key: _sampler_for(part) for key, part in parts})


def _draw_choices(choices: Choices, logp: float, rng: Generator, rows: int, mask: Nest) -> tuple[Nest, Array]:
    if mask is not None:
        return choices.choose(np.zeros((rows, choices.width), np.float32), mask, rng)
    actions = rng.integers(choices.counts, size=(rows, *choices.counts.shape)) + choices.start
    return actions.astype(choices.dtype, copy=False), np.full(rows, logp, np.float32)


class _BoxSampler:
    """Uniform between two bounds, exponential away from one, and normal with none."""

    def __init__(self, space: spaces.Box) -> None:
        self._space: Any = space  # NumPy's stubs cannot tell that a Box of whole numbers has whole bounds.
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        below, above = np.isfinite(low), np.isfinite(high)
        self._whole = space.low.dtype.kind != "f"
        self._one_sided = below ^ above
        self._free = ~(below | above)
        self._all_bounded = bool((below & above).all())
        self._origin = np.where(below, low, np.where(above, high, 0))
        self._direction = np.where(below, 1, -1)
        # Halved first, since the width of a Box with float64's own limits overflows.
        self._half_width = np.where(below & above, high / 2 - low / 2 + self._whole / 2, 0)
        self._logp = -(np.log(self._half_width[self._half_width > 0]) + np.log(2)).sum()

    def draw(self, rng: Generator, rows: int, mask: Nest) -> tuple[Nest, Array]:
        space = self._space
        refuse_mask(mask, space)
        shape = (rows, *space.shape)
        logp = np.full(rows, self._logp)
        if self._whole:
            return rng.integers(space.low, space.high, shape, space.low.dtype, endpoint=True), logp
        half_offset = rng.random(shape) * self._half_width
        actions = self._origin + half_offset + half_offset
        if not self._all_bounded:
            tail = rng.exponential(size=shape) * self._one_sided
            bell = rng.normal(size=shape) * self._free
            actions += tail * self._direction + bell
            logp -= (tail + bell**2 / 2 + HALF_LOG_TWO_PI * self._free).sum(axis=tuple(range(1, len(shape))))
        return actions.astype(space.dtype), logp


def _draw_parts(space: Space, parts: Mapping[Key, _Draw], rng: Generator, rows: int, mask: Nest) -> tuple[Nest, Array]:
    mask = None if mask is None else read_mask(space, mask, (rows,))
    if isinstance(mask, np.ndarray):
        raise OptionError(f"action_mask must be nested like the actions, {space}, not one array.")
    masks = mask if isinstance(mask, dict) else dict(enumerate(mask or ()))
    for key, part in parts_of(space) or ():
        if masks and not isinstance(part, MASKABLE) and masks[key].all():
            masks[key] = None
    drawn = {key: draw(rng, rows, masks.get(key)) for key, draw in parts.items()}
    actions = {key: action for key, (action, _) in drawn.items()}
    logp = sum((logp for _, logp in drawn.values()), np.zeros(rows))
    return actions if isinstance(space, spaces.Dict) else tuple(actions.values()), logp


def _draw_text(space: spaces.Text, rng: Generator, rows: int, mask: Nest) -> tuple[Nest, Array]:
    """The space states no probabilities, so the log-probability is 0."""
    lengths = np.arange(space.max_length + 1)
    characters = np.array(space.character_list)
    words = []
    for fits, allowed in zip(*read_mask(space, mask, (rows,)), strict=True):
        # As in Gymnasium, where no character is allowed only the empty text is, if the space holds it.
        length = rng.choice(lengths[fits & (lengths >= space.min_length)]) if allowed.any() or space.min_length else 0
        words.append("".join(rng.choice(characters[allowed | ~allowed.any()], length)))
    return np.array(words, f"U{space.max_length}"), np.zeros(rows)


def _draw_rows(space: Space, rng: Generator, rows: int, mask: Nest) -> tuple[Nest, Array]:
    """For spaces that only their own `sample()` understands. It states no probability, so the log is 0."""
    refuse_mask(mask, space)
    space.seed(int(rng.integers(2**32)))
    samples = [space.sample() for _ in range(rows)]
    return np.fromiter(samples, object, rows) if space.shape is None else np.array(samples), np.zeros(rows)
