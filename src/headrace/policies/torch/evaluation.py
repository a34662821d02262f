"""The learner's pass over a time-major view, or over a batch's rows."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.core import nest
from headrace.core.errors import BatchError, OptionError
from headrace.core.nest import Array, Nest
from headrace.policies.numpy import distributions
from headrace.policies.numpy.distributions import FORBIDDEN, HALF_LOG_TWO_PI, LEAST_ALLOWED, Choices, Gaussian
from headrace.policies.torch.agreement import AgreementCheck
from headrace.policies.torch.network import Network, Step, map_tensors, to_numpy

# What a mode does to a recurrent state shows only in the steps that follow.
_TRIAL_STEPS = 3


class Evaluation(NamedTuple):
    """What the module makes of a batch now. The three kinds of values are None if it gives no value.

    Of a batch without unrolls, `[N]` stands for `[T, B]`, and there are no `bootstrap_values` or `final_values`.
    """

    logp: Tensor
    """Of the batch's actions, `[T, B]`."""
    entropy: Tensor
    logits: Tensor
    """`[T, B, width]`, before any mask."""
    values: Tensor | Any
    bootstrap_values: Tensor | Any
    """Of `bootstrap_obs`, `[B]`, without a gradient."""
    final_values: Tensor | Any
    """Of `final_obs`, `[K]`, without a gradient."""


def evaluate(
    network: Network,
    distribution: Choices | Gaussian,
    view: Mapping[str, Nest],
    burn_in: int,
    agreement: AgreementCheck | None,
) -> Evaluation:
    """`view` is time-major if it has a `final_index`, and else flat."""
    if "final_index" in view:
        return _evaluate_sequences(network, distribution, view, burn_in, agreement, with_successors=True)
    if network.recurrent or burn_in:
        raise BatchError(
            f"{'The module is recurrent' if network.recurrent else f'burn_in={burn_in}'}, so evaluate() needs unrolls "
            "or other sequences, but this batch is flat. Pass a SampleBatch with an unroll_length or lengths, or the "
            "whole dict from its time_major() or padded()."
        )
    actions, obs = _read(view, "actions", network.exact_tensor), _read(view, "obs", network.tensor)
    if not actions.ndim or actions.shape[1:].numel() != math.prod(distribution.space.shape or ()):
        raise BatchError(
            f"actions has shape {list(actions.shape)}, which is not one action of {distribution.space} a row. Pass a "
            "flat batch, or the whole dict from time_major() or padded()."
        )
    mask = _read(view, "action_mask", network.tensor) if "action_mask" in view else None
    if (valid := _real_rows(network, view)) is not None:
        obs, actions, mask = (_filled(column, valid) for column in (obs, actions, mask))
    logits, values, _ = _step_once(network, obs, len(actions), agreement)
    scores = _score(distribution, logits, mask, actions)
    return Evaluation(*scores, None if values is None else values.reshape(-1), None, None)


def evaluate_in_order(
    network: Network,
    distribution: Choices | Gaussian,
    view: Mapping[str, Nest],
    offsets: Array,
    burn_in: int,
    agreement: AgreementCheck | None,
) -> Evaluation:
    """Takes the padded view of a batch with these `offsets`, and gives the results in the order of its rows."""
    padded = _evaluate_sequences(network, distribution, view, burn_in, agreement, with_successors=False)
    sequences = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    places = np.arange(offsets[-1]) - offsets[sequences], sequences
    values = None if padded.values is None else padded.values[places]
    return Evaluation(padded.logp[places], padded.entropy[places], padded.logits[places], values, None, None)


def _evaluate_sequences(
    network: Network,
    distribution: Choices | Gaussian,
    view: Mapping[str, Nest],
    burn_in: int,
    agreement: AgreementCheck | None,
    with_successors: bool,
) -> Evaluation:
    read = partial(_read, view, convert=network.tensor)
    # In a half-precision module's dtype they would no longer be the actions that were taken.
    actions = read("actions", convert=network.exact_tensor)
    steps, unrolls = actions.shape[:2]
    if burn_in >= steps:
        raise OptionError(f"burn_in={burn_in} leaves nothing to learn from in unrolls of {steps} rows.")
    actions, obs, ends = _merge(actions), map_tensors(_merge, read("obs")), tuple(read("final_index"))
    mask = map_tensors(_merge, read("action_mask")) if "action_mask" in view else None
    unknown = None
    if (valid := _real_rows(network, view)) is not None:
        successors = _successors(valid, ends).flatten()
        unknown = successors & ~_finite_rows(obs, valid.flatten())
        obs = _filled(obs, valid.flatten() | (successors & ~unknown))
        actions, mask = _filled(actions, valid.flatten()), _filled(mask, valid.flatten())

    if network.recurrent:
        starts = read("t") == 0
        if view.get("initial_state") is None and starts[0].all():  # Whole episodes need none, and a recording has none.
            state = network.initial_state(unrolls)
        elif not nest.leaves(state := read("initial_state")):
            raise BatchError("The module is recurrent, but this batch's initial_state is empty.")
        by_step = [nest.take(obs, slice(t * unrolls, (t + 1) * unrolls)) for t in range(steps)]
        logits, values, states = _unroll(network, by_step, state, starts, valid, burn_in, agreement)
    else:
        logits, values, states = _step_once(network, obs, steps * unrolls, agreement)
        if burn_in_rows := burn_in * unrolls:
            logits = _detached(logits, burn_in_rows)
            values = None if values is None else _detached(values, burn_in_rows)
    logp, entropy, logits = _score(distribution, logits, mask, actions)
    scores = logp.reshape(steps, unrolls), entropy.reshape(steps, unrolls), logits.reshape(steps, unrolls, -1)
    if values is None:
        return Evaluation(*scores, None, None, None)
    if unknown is not None:  # A stand-in's value must not pass for the successor's.
        values = values.reshape(-1).masked_fill(unknown, math.nan)
    if not with_successors:
        return Evaluation(*scores, values.reshape(steps, unrolls), None, None)

    with torch.no_grad():
        later_obs = read("bootstrap_obs")
        if len(ends[0]):
            later_obs = map_tensors(_join, later_obs, read("final_obs"))
        # A successor is seen with the state that its row left, before any reset.
        left = map_tensors(lambda state: network.tensor(torch.cat([state[-1], state[ends]])), states)
        _, later, _ = network.infer(later_obs, left, unrolls + len(ends[0]))
    assert later is not None
    later = later.reshape(-1)
    return Evaluation(*scores, values.reshape(steps, unrolls), later[:unrolls], later[unrolls:])


def _step_once(network: Network, obs: Nest, rows: int, agreement: AgreementCheck | None) -> Step:
    with agreement.around(network, [obs], (), rows) if agreement else nullcontext():
        return network.step(obs, (), rows)


def _real_rows(network: Network, view: Mapping[str, Nest]) -> Tensor | None:
    """The column `valid`, or None if there is no padding."""
    if view.get("valid") is None:
        return None
    valid = network.exact_tensor(view["valid"]).bool()
    return None if valid.all() else valid


def _successors(valid: Tensor, ends: tuple[Tensor, ...]) -> Tensor:
    """Flags the padding rows that show the successor of the real row before them, whose episode goes on."""
    goes_on = valid.clone()
    goes_on[ends] = False
    successors = torch.zeros_like(valid)
    successors[1:] = goes_on[:-1] & ~valid[1:]
    return successors


def _finite_rows(obs: Nest, like: Tensor) -> Tensor:
    finite = torch.ones_like(like)
    for leaf in nest.leaves(obs):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            finite &= leaf.isfinite().reshape(len(leaf), -1).all(1)
    return finite


def _filled(column: Nest, kept: Tensor) -> Nest:
    """Puts copies of the `kept` rows in the place of the others.

    A module may make NaN of padding, even of zeros. A mask in the loss would not keep that out of the gradients.
    """
    flags = kept.numpy(force=True)
    if not flags.any():
        return column
    rows = np.arange(len(flags))
    rows[~flags] = np.resize(rows[flags], np.count_nonzero(~flags))
    return nest.take(column, rows)


def _read(view: Mapping[str, Nest], name: str, convert: Callable[[Nest], Tensor]) -> Nest:
    if view.get(name) is None:
        raise BatchError(f"evaluate() needs {name!r}, which this batch lacks.")
    return map_tensors(convert, view[name])


def _detached(tensor: Tensor, rows: int) -> Tensor:
    return torch.cat([tensor[:rows].detach(), tensor[rows:]])


def _score(
    distribution: Choices | Gaussian, logits: Tensor, mask: Nest, actions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's log-probability and entropy, and the logits in at least single precision."""
    logits = logits if logits.dtype is torch.float64 else logits.float()
    if isinstance(distribution, Choices):
        return *_score_choices(distribution, logits, mask, actions), logits
    distributions.refuse_mask(mask, distribution.space)
    return *_score_normal(logits, actions), logits


def _score_choices(choices: Choices, logits: Tensor, mask: Nest, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The actions' log-probabilities as `Choices.choose` gives them, and the entropy."""
    if mask is None:
        logits = logits.clamp(min=torch.finfo(logits.dtype).min)  # Padding rows may be -inf throughout.
    else:
        if not (isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.shape == logits.shape):
            mask = torch.from_numpy(choices.flags(map_tensors(to_numpy, mask), len(logits))).to(logits.device)
        logits = logits.clamp(min=float(LEAST_ALLOWED)).masked_fill(~mask, float(FORBIDDEN))
    actions = actions.reshape(len(logits), len(choices.spans)).long()
    logp = entropy = logits.new_zeros(len(logits))
    for column, (span, start) in enumerate(zip(choices.spans, choices.start.ravel().tolist(), strict=True)):
        all_logp = logits[:, span].log_softmax(1).clamp(min=float(FORBIDDEN))
        logp = logp + all_logp.gather(1, actions[:, column, None] - start)[:, 0]
        entropy = entropy - (all_logp.exp() * all_logp).sum(1)
    return logp, entropy


def _score_normal(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = logits.chunk(2, dim=1)
    noise = (actions.reshape(mean.shape).to(mean.dtype) - mean) / log_std.exp()
    return (-0.5 * noise.square() - log_std - HALF_LOG_TWO_PI).sum(1), (log_std + 0.5 + HALF_LOG_TWO_PI).sum(1)


def _merge(leaf: Nest) -> Nest:
    """From `[T, B, ...]` to `[T * B, ...]`. A leaf that is no tensor is text."""
    return leaf.flatten(0, 1) if isinstance(leaf, Tensor) else leaf.reshape(-1)


def _join(*leaves: Nest) -> Nest:
    return torch.cat(leaves) if isinstance(leaves[0], Tensor) else np.concatenate(leaves)


def _unroll(
    network: Network,
    by_step: list[Nest],
    state: Nest,
    starts: Tensor,
    valid: Tensor | None,
    burn_in: int,
    agreement: AgreementCheck | None,
) -> Step:
    """Returns logits and values with time and batch merged, and the state after each row, `[T, B, ...]`.

    The state passes a padding row unchanged, so a successor there is valued with the state that its real row left.
    """
    unrolls = starts.shape[1]
    fresh = network.initial_state(unrolls)
    state = map_tensors(lambda _, leaf: leaf, fresh, state)  # A batch holds a named tuple as a plain one.
    padded = [False] * len(by_step)
    if valid is not None:
        starts = starts & valid
        padded = (~valid).any(1).tolist()
        # The stored state counts only where the first real row goes on from it.
        first_real = valid & (valid.cumsum(0) == 1)
        starts[0] |= ~(first_real & ~starts).any(0)
    outputs: list[Step] = []
    with agreement.around(network, by_step[:_TRIAL_STEPS], state, unrolls) if agreement else nullcontext():
        for t, any_start in enumerate(starts.any(1).tolist()):
            with torch.no_grad() if t < burn_in else nullcontext():
                if any_start:
                    state = _where(starts[t], fresh, state)
                given = map_tensors(torch.clone, state) if padded[t] else state  # A module may work in place.
                logits, value, after = network.step(by_step[t], given, unrolls)
                after = map_tensors(network.tensor, after)  # In the precision in which a worker passes it on.
                state = _where(valid[t], after, state) if valid is not None and padded[t] else after
                outputs.append((logits, value, state))
            if t + 1 == burn_in:
                torch.clear_autocast_cache()  # Older torch would reuse the weights that it cast without a gradient.
    all_logits, values, states = zip(*outputs, strict=True)
    stacked = map_tensors(lambda *parts: torch.stack(parts), *states)
    return torch.cat(all_logits), None if values[0] is None else torch.cat(values), stacked


def _where(rows: Tensor, chosen: Nest, otherwise: Nest) -> Nest:
    return map_tensors(lambda a, b: torch.where(rows.reshape(-1, *[1] * (b.ndim - 1)), a, b), chosen, otherwise)
