"""V-trace (Espeholt et al. 2018), for NumPy arrays and torch tensors alike."""

import math
import sys
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from headrace.core.checks import real_number
from headrace.core.errors import BatchError, OptionError
from headrace.core.nest import Array

if TYPE_CHECKING:
    from torch import Tensor

Numbers: TypeAlias = "ArrayLike | Tensor"
Index: TypeAlias = "tuple[Array | Tensor, ...]"
Values = TypeVar("Values", Array, "Tensor")


class VTraceReturns(NamedTuple, Generic[Values]):
    vs: Values
    """The targets for the values, `[T, B]`."""
    pg_advantages: Values
    """The weights of the log-probabilities in the policy gradient, `[T, B]`. They include the importance ratio."""


class _Arrays:
    """Brings inputs to one library, device and precision: that of `values`, or of any tensor among the others."""

    def __init__(self, values: Numbers, *others: Numbers) -> None:
        # Whoever holds a tensor has imported torch, and nobody else should have to.
        torch: Any = sys.modules.get("torch")
        tensor = next((x for x in (values, *others) if torch and isinstance(x, torch.Tensor)), None)
        self.xp: Any = np if tensor is None else torch
        self._device = None if tensor is None else tensor.device
        # Sums over time lose too much in half precision.
        self._float = self.xp.float64 if "64" in str(getattr(values, "dtype", "float64")) else self.xp.float32
        self.values = self._floats("values", values)
        if self.values.ndim != 2 or not len(self.values):
            raise BatchError(f"values must have shape [T, B] with T of 1 or more, not {list(self.values.shape)}.")

    def _floats(self, name: str, value: Numbers) -> Any:
        try:
            if self.xp is np:
                return np.asarray(value, self._float)
            if isinstance(value, self.xp.Tensor):
                return value.detach().to(self._device, self._float)
            return self.xp.from_numpy(np.array(value, np.float64)).to(self._device, self._float)
        except (TypeError, ValueError) as error:
            raise BatchError(f"{name} must be an array of numbers: {error}") from error

    def shaped(self, name: str, value: Numbers, shape: tuple[int, ...], reason: str) -> Any:
        array = self._floats(name, value)
        if tuple(array.shape) != shape:
            raise BatchError(f"{name} has shape {list(array.shape)}, but needs {list(shape)}: {reason}.")
        return array


def _fraction(name: str, value: float) -> float:
    if real_number(name, value, allow_zero=True) > 1:
        raise OptionError(f"{name} must be between 0 and 1, not {value}.")
    return float(value)


def _bar(name: str, value: float) -> float:
    return math.inf if value == math.inf else real_number(name, value, allow_zero=True)


def vtrace(
    *,
    behaviour_logp: Numbers,
    target_logp: Numbers,
    rewards: Numbers,
    values: Values,
    next_values: Numbers,
    terminateds: Numbers,
    truncateds: Numbers,
    gamma: float = 0.99,
    rho_bar: float = 1.0,
    c_bar: float = 1.0,
    pg_rho_bar: float = 1.0,
    lambda_: float = 1.0,
    valid: "Numbers | None" = None,
) -> VTraceReturns[Values]:
    """Returns `(vs, pg_advantages)`, which carry no gradient. Every array is `[T, B]`.

    `next_values[t]` is the value of row t's true successor. A termination bootstraps from zero, a truncation from
    `next_values`, and both cut the trace. The importance ratio is clipped at `rho_bar` in the temporal differences,
    at `c_bar` in the trace and at `pg_rho_bar` in the advantages; `math.inf` clips nothing.

    For a multi-agent batch pass its `valid` column: padding then adds nothing to the rows before it, and has no
    advantage and no value error of its own.
    """
    gamma, lambda_ = _fraction("gamma", gamma), _fraction("lambda_", lambda_)
    rho_bar, c_bar, pg_rho_bar = _bar("rho_bar", rho_bar), _bar("c_bar", c_bar), _bar("pg_rho_bar", pg_rho_bar)
    arrays = _Arrays(values, target_logp, behaviour_logp, rewards, next_values, terminateds, truncateds)
    xp, values = arrays.xp, arrays.values
    checked = partial(arrays.shaped, shape=tuple(values.shape), reason="the shape of values")
    rewards, next_values = checked("rewards", rewards), checked("next_values", next_values)
    terminated = checked("terminateds", terminateds) != 0
    ended = terminated | (checked("truncateds", truncateds) != 0)
    with np.errstate(over="ignore"):
        ratios = xp.exp(checked("target_logp", target_logp) - checked("behaviour_logp", behaviour_logp))
    if valid is not None:
        ratios = xp.where(checked("valid", valid) != 0, ratios, 0.0)

    successors = xp.where(terminated, 0.0, next_values)
    corrections = ratios.clip(max=rho_bar) * (rewards + gamma * successors - values)
    traces = xp.where(ended, 0.0, gamma * lambda_ * ratios.clip(max=c_bar))
    for t in reversed(range(len(values) - 1)):
        corrections[t] += traces[t] * corrections[t + 1]
    vs = values + corrections

    successors[:-1] = xp.where(ended[:-1], successors[:-1], vs[1:])
    return VTraceReturns(vs, ratios.clip(max=pg_rho_bar) * (rewards + gamma * successors - values))


def next_values(values: Values, bootstrap_values: Numbers, final_values: Numbers, final_index: Index) -> Values:
    """The value of each row's true successor, `[T, B]`, without a gradient.

    Most successors are the next row, so the network needs to see only `bootstrap_obs` and `final_obs` in addition:

        view = batch.time_major()
        next_values(values, value_fn(view["bootstrap_obs"]), value_fn(view["final_obs"]), view["final_index"])
    """
    arrays = _Arrays(values, bootstrap_values, final_values)
    values = arrays.values
    if not isinstance(final_index, tuple) or len(final_index) != 2:
        raise BatchError('final_index must be the pair of arrays in batch.time_major()["final_index"].')
    last = arrays.shaped("bootstrap_values", bootstrap_values, (values.shape[1],), "one value an unroll")
    finals = arrays.shaped("final_values", final_values, (len(final_index[0]),), "one value an ended episode")
    successors: Values = arrays.xp.concatenate([values[1:], last[None]])
    if len(finals):
        try:
            successors[final_index] = finals
        except IndexError as error:
            raise BatchError(f"final_index does not fit values, which must be [T, B]: {error}") from error
    return successors
