"""What a module's logits mean in each action space.

Each distribution exists twice: in NumPy for acting, where torch's cost for each operation would dominate, and in
torch for learning, which needs gradients.
"""

import math
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from headrace.core.checks import require
from headrace.core.errors import OptionError
from headrace.core.nest import Array

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

# Finite, because the entropy multiplies it by a probability of zero.
_FORBIDDEN = -1e9
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


def _check_mask(mask: Any, logits: Any) -> None:
    if tuple(mask.shape) != tuple(logits.shape):
        raise OptionError(
            f"action_mask has shape {list(mask.shape)}, but needs {list(logits.shape)}: one flag for each logit."
        )


def _choose_one(scores: Array, mask: Array | None, rng: np.random.Generator | None) -> tuple[Array, Array]:
    if mask is not None:
        scores = np.where(mask | ~mask.any(1, keepdims=True), scores, -np.inf)
    chosen = (scores if rng is None else scores + rng.gumbel(size=scores.shape)).argmax(1)
    return chosen, scores[np.arange(len(scores)), chosen] - np.logaddexp.reduce(scores, 1)


class Categoricals:
    """One choice for `Discrete`, or independent ones for `MultiDiscrete` with their logits side by side.

    A mask that allows nothing is ignored: a finished game's last observation may have one.
    """

    meaning = "one for each choice"

    def __init__(self, space: "spaces.Discrete[Any] | spaces.MultiDiscrete") -> None:
        sizes = [int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.reshape(-1).tolist()
        self.width: int = sum(sizes)
        self._parts = [slice(low, high) for low, high in pairwise(accumulate(sizes, initial=0))]
        self._starts: list[int] = np.reshape(space.start, -1).tolist()
        self._shape, self._dtype = space.shape or (), space.dtype
        self._is_index = not self._shape and self._starts == [0] and space.dtype == np.intp

    def choose(self, logits: Array, mask: Array | None, rng: np.random.Generator | None) -> tuple[Array, Array]:
        """Returns actions and their log-probabilities. Without `rng`, the likeliest actions."""
        if mask is not None:
            mask = np.asarray(mask, bool)
            _check_mask(mask, logits)
        if self._is_index:
            return _choose_one(logits, mask, rng)
        drawn = [_choose_one(logits[:, part], None if mask is None else mask[:, part], rng) for part in self._parts]
        chosen, logps = zip(*drawn, strict=True)
        actions = np.stack(chosen, axis=1) + self._starts
        return actions.astype(self._dtype).reshape(len(logits), *self._shape), np.add.reduce(logps)

    def score(
        self, logits: torch.Tensor, mask: torch.Tensor | None, actions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the actions' log-probabilities, and the entropy."""
        if mask is not None:
            _check_mask(mask, logits)
        actions = actions.reshape(len(logits), len(self._parts)).long()
        logp = entropy = logits.new_zeros(len(logits))
        for column, (part, start) in enumerate(zip(self._parts, self._starts, strict=True)):
            scores = logits[:, part].clamp(min=_FORBIDDEN)
            if mask is not None:
                allowed = mask[:, part].bool()
                scores = scores.masked_fill(~allowed & allowed.any(1, keepdim=True), _FORBIDDEN)
            all_logp = scores.log_softmax(1)
            logp = logp + all_logp.gather(1, actions[:, column, None] - start)[:, 0]
            entropy = entropy - (all_logp.exp() * all_logp).sum(1)
        return logp, entropy


class Gaussian:
    """Independent normal variables for a `Box`. Actions are not clipped here, so their density stays exact."""

    meaning = "the means, then the logs of the standard deviations"

    def __init__(self, space: spaces.Box) -> None:
        self._shape, self._dtype, self._size = space.shape, space.dtype, math.prod(space.shape)
        self.width = 2 * self._size

    def _split(self, logits: Any, mask: Any) -> tuple[Any, Any]:
        if mask is not None:
            raise OptionError("action_mask needs a Discrete or MultiDiscrete action space, and this one is a Box.")
        return logits[:, : self._size], logits[:, self._size :]

    def choose(self, logits: Array, mask: Array | None, rng: np.random.Generator | None) -> tuple[Array, Array]:
        mean, log_std = self._split(logits, mask)
        std = np.exp(log_std)
        actions = np.array(mean if rng is None else mean + std * rng.standard_normal(mean.shape), self._dtype)
        logp = (-0.5 * np.square((actions - mean) / std) - log_std - _HALF_LOG_TAU).sum(1, dtype=np.float32)
        return actions.reshape(len(logits), *self._shape), logp

    def score(
        self, logits: torch.Tensor, mask: torch.Tensor | None, actions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        mean, log_std = self._split(logits, mask)
        noise = (actions.reshape(mean.shape).to(mean.dtype) - mean) / log_std.exp()
        return (-0.5 * noise.square() - log_std - _HALF_LOG_TAU).sum(1), (log_std + 0.5 + _HALF_LOG_TAU).sum(1)


def distribution_for(space: Any) -> Categoricals | Gaussian:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Categoricals(space)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Gaussian(space)
    raise OptionError(f"TorchPolicy's action_space must be Discrete, MultiDiscrete or a Box of floats, not {space!r}.")
