"""V-trace (Espeholt et al. 2018) and GAE (Schulman et al. 2016), for NumPy, torch and JAX alike."""

import math
from typing import Generic, NamedTuple, SupportsFloat, TypeVar

import numpy as np
from array_api_compat import is_jax_array

from headrace.core.checks import real_number
from headrace.core.errors import BatchError, OptionError
from headrace.learn.arrays import Arrays, Native, Numbers, Shaped, is_traced

Values = TypeVar("Values", bound=Shaped)


class VTraceReturns(NamedTuple, Generic[Values]):
    vs: Values
    """The targets for the values, `[T, B]`."""
    pg_advantages: Values
    """The weights of the log-probabilities in the policy gradient, `[T, B]`. They include the importance ratio."""


class GAEReturns(NamedTuple, Generic[Values]):
    returns: Values
    """The targets for the values, `[T, B]`: the values plus the advantages."""
    advantages: Values
    """`[T, B]`, not normalised."""


def _option(arrays: Arrays, name: str, value: Native, at_most: float = math.inf) -> Native:
    """A number from 0 to `at_most`. A traced number has no value yet, so only its shape is checked."""
    if is_traced(value):
        return arrays.shaped(name, value, (), "one number")
    if is_jax_array(value) and not value.ndim:
        value = value.item()
    if at_most == math.inf and value == math.inf:
        return math.inf
    if real_number(name, value, allow_zero=True) > at_most:
        raise OptionError(f"{name} must be between 0 and {at_most}, not {value}.")
    return float(value)


class _Steps:
    """What both estimators make of a batch: temporal differences, and their sum up to the end of each episode."""

    def __init__(
        self,
        arrays: Arrays,
        *,
        rewards: Numbers,
        next_values: Numbers,
        terminateds: Numbers,
        truncateds: Numbers,
        gamma: SupportsFloat | Numbers,
        lambda_: SupportsFloat,
        valid: Numbers | None,
    ) -> None:
        self._arrays = arrays
        self._xp = arrays.xp
        self._valid = None if valid is None else arrays.rows("valid", valid) != 0
        self._gamma = self._discounts(gamma)
        self._lambda = _option(arrays, "lambda_", lambda_, 1)
        self._values = self._unpadded(arrays.values)
        self._rewards = self.rows("rewards", rewards)
        terminated = arrays.rows("terminateds", terminateds) != 0
        self.successors = self._xp.where(terminated, 0.0, self.rows("next_values", next_values))
        self.is_last = terminated | (arrays.rows("truncateds", truncateds) != 0)
        """Marks the rows at which the sum stops: the next row is another episode's, or one of the two is padding."""
        if self._valid is not None:
            next_valid = self._xp.concat([self._valid[1:], self._valid[-1:]])
            self.is_last = self.is_last | ~(self._valid & next_valid)

    def _discounts(self, gamma: Native) -> Native:
        """One number, or one for each row."""
        if not isinstance(gamma, list | tuple) and not getattr(gamma, "ndim", 0):
            return _option(self._arrays, "gamma", gamma, 1)
        discounts = self.rows("gamma", gamma)
        is_in_range = self._xp.all((discounts >= 0) & (discounts <= 1))
        if not is_traced(is_in_range) and not is_in_range:
            extremes = float(self._xp.min(discounts)), float(self._xp.max(discounts))
            raise OptionError(f"gamma must be between 0 and 1 in every row, but its extremes are {extremes}.")
        return discounts

    def rows(self, name: str, value: Numbers) -> Native:
        """An input with zeros in place of its padding, which may hold anything."""
        return self._unpadded(self._arrays.rows(name, value))

    def _unpadded(self, array: Native) -> Native:
        return array if self._valid is None else self._xp.where(self._valid, array, 0.0)

    def differences(self, weights: Native, successors: Native) -> Native:
        return weights * (self._rewards + self._gamma * successors - self._values)

    def discounted_sum(self, weights: Native, trace_weights: Native) -> Native:
        decays = self._xp.where(self.is_last, 0.0, self._gamma * self._lambda * trace_weights)
        return self._arrays.sum_backwards(self.differences(weights, self.successors), decays)


def vtrace(
    *,
    behaviour_logp: Numbers,
    target_logp: Numbers,
    rewards: Numbers,
    values: Values,
    next_values: Numbers,
    terminateds: Numbers,
    truncateds: Numbers,
    gamma: SupportsFloat | Numbers = 0.99,
    rho_bar: SupportsFloat = 1.0,
    c_bar: SupportsFloat = 1.0,
    pg_rho_bar: SupportsFloat = 1.0,
    lambda_: SupportsFloat = 1.0,
    valid: Numbers | None = None,
) -> VTraceReturns[Values]:
    """V-trace's value targets and policy-gradient advantages (Espeholt et al. 2018).

    Every array is `[T, B]`, of NumPy, torch or JAX. Under `jax.jit` any argument may be traced, and the range of a
    traced number is not checked. A NaN reaches only its own row and the earlier rows of its episode.

    Args:
        behaviour_logp: The log-probabilities of the actions when they were taken: a batch's `action_logp`.
        target_logp: Theirs under the policy that is being trained.
        rewards: Each row's reward.
        values: The value of each row's observation.
        next_values: The value of each row's true successor, as the function `next_values` gives it.
        terminateds: Marks the rows that bootstrap from zero, and cut the trace.
        truncateds: Marks those that cut the trace, but bootstrap from `next_values`.
        gamma: The discount, from 0 to 1. As `[T, B]`, each row has its own, which discounts what follows that row.
        rho_bar: Clips the importance ratio in the temporal differences. `math.inf` clips nothing.
        c_bar: Clips it in the trace.
        pg_rho_bar: Clips it in the advantages.
        lambda_: A further decay of the trace, from 0 to 1.
        valid: That of `padded()`, or a multi-agent batch's column. Whatever padding holds, it reaches no other row, and
            has no advantage and no value error of its own. The row before it bootstraps from `next_values`.

    Returns:
        `(vs, pg_advantages)`, each `[T, B]` and without a gradient, in at least single precision. They are of the
            library of `values`, unless only another input is a tensor or is traced. The advantages include the
            clipped importance ratio.

    Raises:
        BatchError: If an array has another shape than `values`.
        OptionError: If a number is out of its range.
    """
    bars = {"rho_bar": rho_bar, "c_bar": c_bar, "pg_rho_bar": pg_rho_bar}
    others = target_logp, behaviour_logp, rewards, next_values, terminateds, truncateds, valid, gamma, lambda_
    arrays = Arrays(values, *others, *bars.values())
    steps = _Steps(
        arrays,
        rewards=rewards,
        next_values=next_values,
        terminateds=terminateds,
        truncateds=truncateds,
        gamma=gamma,
        lambda_=lambda_,
        valid=valid,
    )
    xp = arrays.xp
    with np.errstate(over="ignore"):
        ratios = xp.exp(steps.rows("target_logp", target_logp) - steps.rows("behaviour_logp", behaviour_logp))
    rhos, cs, pg_rhos = (xp.clip(ratios, max=_option(arrays, name, bar)) for name, bar in bars.items())
    vs = arrays.values + steps.discounted_sum(rhos, cs)
    following = xp.where(steps.is_last, steps.successors, xp.concat([vs[1:], steps.successors[-1:]]))
    return VTraceReturns(vs, steps.differences(pg_rhos, following))


def gae(
    *,
    rewards: Numbers,
    values: Values,
    next_values: Numbers,
    terminateds: Numbers,
    truncateds: Numbers,
    gamma: SupportsFloat | Numbers = 0.99,
    lambda_: SupportsFloat = 0.95,
    valid: Numbers | None = None,
) -> GAEReturns[Values]:
    """Generalised advantage estimation (Schulman et al. 2016).

    A row's advantage is the sum of the temporal differences from it to the end of its episode or unroll, each
    discounted by `gamma * lambda_` a step. Every array is `[T, B]`, of NumPy, torch or JAX. The arguments, the errors
    and `jax.jit` are as for `vtrace`.

    Returns:
        `(returns, advantages)`, each `[T, B]` and without a gradient. The advantages are not normalised, and the
            returns are the values plus the advantages.
    """
    arrays = Arrays(values, rewards, next_values, terminateds, truncateds, valid, gamma, lambda_)
    steps = _Steps(
        arrays,
        rewards=rewards,
        next_values=next_values,
        terminateds=terminateds,
        truncateds=truncateds,
        gamma=gamma,
        lambda_=lambda_,
        valid=valid,
    )
    ones = arrays.xp.ones_like(arrays.values)
    advantages = steps.discounted_sum(ones, ones)
    return GAEReturns(arrays.values + advantages, advantages)


def next_values(
    values: Values,
    bootstrap_values: Numbers,
    final_values: Numbers,
    final_index: tuple[Shaped, ...],
    *,
    valid: Numbers | None = None,
) -> Values:
    """The value of each row's true successor, `[T, B]`, without a gradient.

    Most successors are the next row, so the network needs to see only `bootstrap_obs` and `final_obs` in addition:

        view = batch.time_major()
        next_values(values, value_fn(view["bootstrap_obs"]), value_fn(view["final_obs"]), view["final_index"])

    Args:
        values: Those of `obs`, `[T, B]`, of NumPy, torch or JAX. For several values, all three kinds and the result
            have one more axis.
        bootstrap_values: Those of `bootstrap_obs`, `[B]`.
        final_values: Those of `final_obs`, `[K]`.
        final_index: The pair of `[K]` arrays from `time_major()` or `padded()`. Where `jax.jit` traces it, entries
            beyond the end are skipped, so `final_obs` can be padded to a fixed size.
        valid: With it, a sequence's last row before padding gets its `bootstrap_values`. Padding shows that successor,
            so this is needed only for `values` that were not computed from the view's `obs`, such as `vf_preds`.

    Raises:
        BatchError: If a shape does not fit, or a `final_index` that is not traced points outside `values`.
    """
    if not isinstance(final_index, tuple) or len(final_index) != 2:
        raise BatchError('final_index must be the pair of arrays in batch.time_major()["final_index"].')
    index: tuple[Native, ...] = final_index
    arrays = Arrays(values, bootstrap_values, final_values, valid, *filter(is_traced, index), several=True)
    width, *heads = arrays.values.shape[1:]
    last = arrays.shaped("bootstrap_values", bootstrap_values, (width, *heads), "one value a sequence")
    finals = arrays.shaped("final_values", final_values, (len(index[0]), *heads), "one value an ended episode")
    successors: Values = arrays.xp.concat([arrays.values[1:], last[None]])
    if valid is not None:
        is_real = arrays.shaped("valid", valid, tuple(arrays.values.shape[:2]), "the shape of values") != 0
        if heads:
            is_real = is_real[..., None]
        next_is_real = arrays.xp.concat([is_real[1:], is_real[-1:]])
        successors = arrays.xp.where(is_real & ~next_is_real, last[None], successors)
    if len(finals):
        try:
            successors = arrays.put(successors, index, finals)
        except IndexError as error:
            raise BatchError(f"final_index does not fit values, which must be [T, B]: {error}") from error
    return successors
