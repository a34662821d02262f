"""A small neural policy that needs NumPy alone."""

import math
import secrets
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.core.checks import flag, whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Space, flat_size, flatten_rows
from headrace.policies.calling import check_weights
from headrace.policies.connectors.skip_check import refuse_skipping
from headrace.policies.numpy.distributions import (
    FORBIDDEN,
    Choices,
    distribution_for,
    draw_normal,
    normal_logp,
    refuse_mask,
)
from headrace.policies.spec import Config, connectors_for, own_spec

# Small first outputs make the first policy nearly uniform.
_OUTPUT_GAIN = 0.01


class MLPPolicy:
    """A policy in NumPy alone: layers of `tanh(x @ w + b)`, then a linear one that gives logits or a Gaussian's means.

    | Key of `config` | Default | Meaning |
    |---|---|---|
    | `hidden_sizes` | `(64, 64)` | The width of each hidden layer. |
    | `value_head` | False | Adds the extra `vf_preds`, a linear function of the last hidden layer. |
    | `emit_logits` | False | Adds the extra `logits`. Masked ones are -1e9, and for a Box they are the means. |
    | `explore` | True | The default of `local_policy_inference` and `compute_batch_actions`. |
    | `seed` | None | Seeds the first weights and the choice of actions. |
    | `connectors` | None | A list of connectors. The network sees the spaces behind them. |

    Args:
        observation_space: Box, Discrete, MultiDiscrete, MultiBinary, or Dicts and Tuples of them. Observations are
            flattened, and choices become one-hot.
        action_space: Discrete, MultiDiscrete, MultiBinary, or a Box of floats.
        config: The keys above. Others are ignored.
    """

    def __init__(self, observation_space: Space, action_space: Space, config: Config | None = None) -> None:
        self.policy_spec = own_spec(self, observation_space, action_space, config)
        self.config: dict[str, Any] = dict(config or {})
        self.connectors, self.observation_space, self.action_space = connectors_for(self.policy_spec)
        self._value_head = flag("value_head", self.config.get("value_head", False))
        self._emit_logits = flag("emit_logits", self.config.get("emit_logits", False))
        distribution = distribution_for(self.action_space, "MLPPolicy")
        self._choices = distribution if isinstance(distribution, Choices) else None
        outputs = distribution.width if isinstance(distribution, Choices) else distribution.size
        sizes = [flat_size(self.observation_space), *_hidden_sizes(self.config), outputs]
        self._layers = [(f"w{index}", f"b{index}") for index in range(len(sizes) - 1)]
        self._shapes: dict[str, tuple[int, ...]] = {}
        for (w, b), shape in zip(self._layers, pairwise(sizes), strict=True):
            self._shapes |= {w: shape, b: shape[1:]}
        if not self._choices:
            self._shapes["log_std"] = (outputs,)
        if self._value_head:
            self._shapes |= {"value_w": (sizes[-2],), "value_b": (1,)}
        self.seed(self.config.get("seed"))
        # Weights and generator are made on first use. They would be most of the cost of restoring a policy.
        self._weights_seed = self._seed
        self._weights: dict[str, Array] = {}
        self._checked = True

    def _first_weights(self) -> dict[str, Array]:
        rng = np.random.default_rng([self._weights_seed, 1])
        weights = {name: np.zeros(shape, np.float32) for name, shape in self._shapes.items()}
        for name, array in weights.items():
            if name.startswith("w") or name == "value_w":
                rng.standard_normal(dtype=np.float32, out=array)
                array *= (_OUTPUT_GAIN if name == self._layers[-1][0] else 1) / math.sqrt(max(len(array), 1))
        self._weights = self._weights or weights
        return self._weights

    def seed(self, seed: int | None) -> None:
        """Seeds the choice of actions, with None from fresh entropy. The weights stay as they are."""
        self._seed: int = secrets.randbits(128) if seed is None else whole_number("seed", seed, 0)
        self._rng: np.random.Generator | None = None

    def compute_actions(
        self, obs: Nest, state: Nest = (), *, explore: bool = True, action_mask: Nest = None, preprocessed: bool = False
    ) -> PolicyOutput:
        """Chooses an action for each of N rows.

        Args:
            obs: The observations. Connectors do not run here: with any, use `compute_batch_actions`.
            state: Is ignored.
            explore: True samples, and False takes the likeliest action.
            action_mask: Booleans shaped as the logits, true where a choice is allowed.
            preprocessed: True says that `obs` has been through the policy's connectors, as a batch's has. A call that
                might skip them is refused without it.

        Returns:
            `(actions, (), extras)`. A Box's actions are not clipped. The extras are `action_logp`, `[N]`, and those
                that the config asks for.

        Raises:
            OptionError: If `obs` cannot be flattened as its space says or holds NaN, or the weights are not finite.
        """
        if self.connectors is not None and not preprocessed:
            refuse_skipping(self, self.connectors, obs)
        weights = self._weights or self._first_weights()
        if not self._checked:
            self._check_finite()
        try:
            hidden = flatten_rows(self.observation_space, obs)
        except (ValueError, TypeError, LookupError) as error:
            raise OptionError(f"obs must be a batch of rows from {self.observation_space}: {error}") from error
        *inner, (last_w, last_b) = self._layers
        for w, b in inner:
            hidden = hidden.dot(weights[w])
            hidden += weights[b]
            np.tanh(hidden, hidden)
        logits = hidden.dot(weights[last_w])
        logits += weights[last_b]
        if math.isnan(np.vdot(logits, logits)):
            raise OptionError("MLPPolicy's outputs are NaN. Does obs hold NaN or infinity?")
        if self._rng is None:
            self._rng = np.random.default_rng(self._seed)
        rng = self._rng if explore else None
        if self._choices:
            action_mask = None if action_mask is None else self._choices.flags(action_mask, len(logits))
            actions, logp = self._choices.choose(logits, action_mask, rng)
        else:
            refuse_mask(action_mask, self.action_space)
            actions, noise = draw_normal(logits, weights["log_std"], rng)
            actions = actions.reshape(len(actions), *self.action_space.shape or ())
            logp = normal_logp(noise, weights["log_std"])
        extras = {"action_logp": logp}
        if self._value_head:
            extras["vf_preds"] = hidden.dot(weights["value_w"]) + weights["value_b"]
        if self._emit_logits:
            extras["logits"] = logits if action_mask is None else np.where(action_mask, logits, FORBIDDEN)
        return PolicyOutput(actions, (), extras)

    def _check_finite(self) -> None:
        """Runs once for each set of weights, when they first act. Until then a learner may store them to debug."""
        for name, array in self._weights.items():
            # A last bias of -inf rules a choice out.
            values = array[array != -np.inf] if self._choices and name == self._layers[-1][1] else array
            if not math.isfinite(np.vdot(values, values)) and not np.isfinite(values).all():
                raise OptionError(f"MLPPolicy's weight {name!r} holds NaN or infinity. Has training diverged?")
        self._checked = True

    def get_weights(self, *, copy: bool = True) -> dict[str, Array]:
        """Float32 copies of the weights, or with `copy=False` the policy's own arrays.

        Layer 0 has `w0`, `[inputs, outputs]`, and `b0`, and so on. A Box of actions adds `log_std`, and a value head
        `value_w` and `value_b`.
        """
        weights = self._weights or self._first_weights()
        return {name: array.copy() if copy else array for name, array in weights.items()}

    def set_weights(self, weights: Nest, *, copy: bool = True) -> None:
        """Takes a dict as from `get_weights`. Other names or shapes are an `OptionError`, and change nothing.

        With `copy=False`, contiguous float32 arrays become the policy's own.
        """
        check_weights("MLPPolicy", weights, self._shapes)
        convert = np.array if copy else np.asarray
        self._weights = {name: convert(weights[name], np.float32, order="C") for name in self._shapes}
        self._checked = False


def _hidden_sizes(config: Config) -> list[int]:
    sizes = config.get("hidden_sizes", (64, 64))
    if not isinstance(sizes, list | tuple):
        raise OptionTypeError(f"hidden_sizes must be a list of whole numbers, such as (64, 64), not {sizes!r}.")
    return [whole_number("Each of hidden_sizes", size) for size in sizes]
