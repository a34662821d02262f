"""Reads what a module returns for its actions, and scores actions under it.

A module may return logits, a `torch.distributions.Distribution`, or a dict or tuple of them that is nested as the
action space is. `read_policy` turns Categorical, Bernoulli and Normal into logits, so that those take masks, draw as
the NumPy policies do, and can be compiled. Any other distribution becomes an `OwnDistribution`.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch import distributions as td

from headrace.core import nest
from headrace.core.errors import BatchError, OptionError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.conform import conformer
from headrace.core.spaces.values import Lead
from headrace.policies.numpy.distributions import (
    FORBIDDEN,
    HALF_LOG_TWO_PI,
    LEAST_ALLOWED,
    ActionDistribution,
    Choices,
    Composite,
    Gaussian,
    refuse_mask,
)
from headrace.policies.torch.tensors import describe, map_tensors, to_numpy

# Reading a module's output


def read_policy(form: ActionDistribution, output: Nest, lead: Lead, like: Tensor, name: str) -> Nest:
    """Returns logits `[rows, width]`, an `OwnDistribution`, or a dict of those by the keys of `form.parts`.

    `lead` is `(rows,)` or `(T, B)`. `like` has the module's device and precision. `name` begins an error message.
    """
    if isinstance(output, td.Distribution):
        logits = _logits_of(form, output, lead)
        if logits is None:
            return OwnDistribution(form, output, lead, like)
        output = logits
    elif isinstance(form, Composite) and isinstance(output, Mapping | tuple | list):
        return _read_parts(form, output, lead, like, name)
    elif isinstance(form, Choices) and isinstance(output, tuple | list):
        entries = [_unwrapped(entry) for entry in output]
        if all(_is_plain(entry, td.Categorical) for entry in entries):
            each = [_categorical_logits(entry) for entry in entries]
            if [logits.shape[-1] for logits in each] == form.counts.ravel().tolist():
                output = torch.cat(each, -1)
    if isinstance(output, Tensor):
        if output.shape == (*lead, form.width):
            return output.flatten(0, len(lead) - 1)
        if isinstance(form.space, spaces.MultiBinary) and output.shape == (*lead, form.width // 2):
            return _in_pairs(output).flatten(0, len(lead) - 1)
    raise OptionError(
        f"{name} must be a tensor of shape {[*lead, form.width]} (in each row, {form.meaning}), or a distribution "
        f"over {form.space}, not {describe(output)}."
    )


def _read_parts(form: Composite, output: Nest, lead: Lead, like: Tensor, name: str) -> Nest:
    given = output if isinstance(output, Mapping) else dict(enumerate(output))
    if given.keys() != form.parts.keys():
        raise OptionError(f"{name} have the parts {list(given)}, but the actions have {list(form.parts)}.")
    parts = {key: read_policy(part, given[key], lead, like, f"{name}[{key!r}]") for key, part in form.parts.items()}
    if all(isinstance(part, Tensor) for part in parts.values()):
        return torch.cat(list(parts.values()), -1)
    return parts


def _logits_of(form: ActionDistribution, distribution: td.Distribution, lead: Lead) -> Tensor | None:
    """None unless logits say the same. The caller checks the shape."""
    plain = _unwrapped(distribution)
    last = len(lead)
    if isinstance(form, Choices) and _is_plain(plain, td.Categorical):
        logits = _categorical_logits(plain)
        if (form.counts != logits.shape[-1]).any():
            raise OptionError(f"A Categorical of {logits.shape[-1]} choices does not fit the actions, {form.space}.")
        return logits.flatten(last) if logits.ndim > last else logits
    if isinstance(form, Choices) and _is_plain(plain, td.Bernoulli) and (form.counts == 2).all():
        return _bernoulli_logits(plain, last)
    if isinstance(form, Gaussian) and _is_plain(plain, td.Normal):
        return torch.cat([_as_rows(plain.loc, last), _as_rows(plain.scale, last).log()], -1)
    return None


def _unwrapped(distribution: Any) -> Any:
    """Without `Independent`, which only says which axes to sum over. All but the batch's are summed anyway."""
    while type(distribution) is td.Independent:
        distribution = distribution.base_dist
    return distribution


def _is_plain(distribution: object, kind: Any) -> bool:
    """Whether it is of that kind, and draws and scores as that kind does."""
    own: Any = type(distribution)
    return issubclass(own, kind) and own.sample is kind.sample and own.log_prob is kind.log_prob


def _was_given_probs(distribution: Any) -> bool:
    """torch caches either parameter once it has computed it from the other, so the given one is the earlier."""
    return [name for name in vars(distribution) if name in ("probs", "logits")][:1] == ["probs"]


def _categorical_logits(distribution: Any) -> Tensor:
    logits: Tensor = distribution.logits
    # torch turns a probability of zero into a finite logit, which could then be drawn.
    return logits.masked_fill(distribution.probs == 0, -math.inf) if _was_given_probs(distribution) else logits


def _bernoulli_logits(distribution: Any, lead_axes: int) -> Tensor:
    """As `_categorical_logits`, for the two choices of each entry."""
    logits = _in_pairs(_as_rows(distribution.logits, lead_axes))
    if not _was_given_probs(distribution):
        return logits
    probs = _as_rows(distribution.probs, lead_axes)
    return logits.masked_fill(torch.stack([1 - probs, probs], -1).flatten(-2) == 0, -math.inf)


def _as_rows(tensor: Tensor, lead_axes: int) -> Tensor:
    return tensor.flatten(lead_axes) if tensor.ndim > lead_axes else tensor.unsqueeze(-1)


def _in_pairs(log_odds: Tensor) -> Tensor:
    """From one logit for each binary entry to the logits of its two choices."""
    return torch.stack([torch.zeros_like(log_odds), log_odds], -1).flatten(-2)


# A distribution of the module's own


class _ClampedTanh(td.TanhTransform):
    """A large sample rounds to exactly 1, whose inverse is infinite. This scores the nearest number below instead."""

    def _inverse(self, y: Tensor) -> Tensor:
        largest = 1 - torch.finfo(y.dtype).eps
        return y.clamp(-largest, largest).atanh()


def _safe_transforms(transforms: list[td.Transform]) -> list[td.Transform]:
    """They also remember their last input, so that a sample drawn for the entropy is scored without rounding."""
    safe: list[td.Transform] = []
    for transform in transforms:
        if type(transform) is td.ComposeTransform:
            safe += _safe_transforms(transform.parts)
        elif type(transform) is td.TanhTransform:
            safe.append(_ClampedTanh(cache_size=1))
        elif type(transform) is td.AffineTransform:
            safe.append(td.AffineTransform(transform.loc, transform.scale, transform.event_dim, cache_size=1))
        else:
            safe.append(transform)
    return safe


def _mode(distribution: Any) -> Nest:
    """For a transformed distribution without one, the transformed mode of its base, such as `tanh(mean)`."""
    distribution = _unwrapped(distribution)
    if type(distribution).mode is not td.Distribution.mode:
        return distribution.mode
    if isinstance(distribution, td.TransformedDistribution):
        value = _mode(distribution.base_dist)
        for transform in distribution.transforms:
            value = transform(value)
        return value
    if isinstance(distribution, td.MixtureSameFamily):
        modes = _mode(distribution.component_distribution)
        weights = distribution.mixture_distribution.probs
        heaviest = weights.argmax(-1, keepdim=True)
        heaviest = heaviest.reshape(*heaviest.shape, *[1] * len(distribution.event_shape))
        axis = weights.ndim - 1
        return modes.take_along_dim(heaviest, axis).squeeze(axis)
    raise OptionError(f"{type(distribution).__name__} needs a property `mode`, to act with explore=False.")


class OwnDistribution:
    """A distribution that logits cannot express, over the actions of `form.space`."""

    def __init__(self, form: ActionDistribution, distribution: td.Distribution, lead: Lead, like: Tensor) -> None:
        self._form = form
        self._lead = lead
        self.rows = math.prod(lead)
        self._device = like.device
        self._float = torch.promote_types(like.dtype, torch.float32)
        self._distribution: Any = _unwrapped(distribution)
        self.name = type(self._distribution).__name__
        if isinstance(self._distribution, td.TransformedDistribution):
            self._distribution = copy.copy(self._distribution)
            self._distribution.transforms = _safe_transforms(self._distribution.transforms)

    def likeliest(self, flags: Nest) -> Nest:
        """`flags` are a mask's, as tensors."""
        return _mode(self._masked(flags))

    def choose(self, mask: Nest, seed: int | None) -> tuple[Nest, Array]:
        """Returns actions and their log-probabilities. Without a seed, the likeliest actions."""
        distribution = self._masked(self._flags(mask))
        if seed is None:
            drawn = _mode(distribution)
        else:
            with seeded(self._device, seed):
                drawn = distribution.sample()
        try:
            actions = conformer(self._form.space, f"A sample of {self.name}")(map_tensors(to_numpy, drawn), self._lead)
        except BatchError as error:
            raise OptionError(str(error)) from error
        # Scored as the batch will hold them, which is what `evaluate` is given.
        logp = self._log_prob(distribution, self._as_values(self._form, actions))
        return actions, to_numpy(logp.float())

    def log_prob(self, actions: Nest) -> Tensor:
        """Without a mask. `actions` have one leading axis."""
        return self._log_prob(self._distribution, self._as_values(self._form, actions))

    def score(self, mask: Nest, actions: Nest) -> tuple[Tensor, Tensor]:
        """Each row's log-probability and entropy."""
        distribution = self._masked(self._flags(mask))
        logp = self._log_prob(distribution, self._as_values(self._form, actions))
        try:
            return logp, self._per_row("entropy", distribution.entropy())
        except NotImplementedError:
            return logp, self._estimate_entropy(distribution)

    def _estimate_entropy(self, distribution: Any) -> Tensor:
        """From one new sample. The value and its gradient are both unbiased, which `-logp` of old actions is not."""
        if distribution.has_rsample:
            return -self._per_row("log_prob", distribution.log_prob(distribution.rsample()))
        with torch.no_grad():
            sample = distribution.sample()
        logp = self._per_row("log_prob", distribution.log_prob(sample))
        fixed = logp.detach()
        return -fixed - fixed * (logp - fixed)  # The last term is zero, and has the score function's gradient.

    def _flags(self, mask: Nest) -> Nest:
        if mask is None:
            return None
        flags = self._form.flags(_as_arrays(mask), self.rows)
        return nest.map_leaves(self._flags_as_tensor, flags)

    def _flags_as_tensor(self, flags: Array | None) -> Tensor | None:
        return None if flags is None else torch.tensor(flags, device=self._device).reshape(*self._lead, -1)

    def _masked(self, flags: Nest) -> Any:
        if all(leaf is None for leaf in nest.leaves(flags)):
            return self._distribution
        if not callable(getattr(self._distribution, "masked", None)):
            raise OptionError(
                f"An action_mask was given, but {self.name} cannot take one. Give it a method masked(mask) that "
                "returns the masked distribution, or pass use_action_mask=False if the module applies the mask itself."
            )
        return self._distribution.masked(flags)

    def _as_values(self, form: ActionDistribution, actions: Nest) -> Nest:
        """Actions as `log_prob` gets them: choices in int64, and the rest in floats."""
        if isinstance(form, Composite):
            return form.nested({key: self._as_values(part, actions[key]) for key, part in form.parts.items()})
        dtype = torch.int64 if isinstance(form.space, spaces.Discrete | spaces.MultiDiscrete) else self._float
        values = torch.as_tensor(actions).to(self._device, dtype)
        return values.reshape(*self._lead, *(form.space.shape or ()))

    def _log_prob(self, distribution: Any, values: Nest) -> Tensor:
        # A subclass need not call the base class's constructor, which sets the shapes.
        shape = (*getattr(distribution, "batch_shape", ()), *getattr(distribution, "event_shape", ()))
        if isinstance(values, Tensor) and math.prod(shape) == values.numel() and shape[: len(self._lead)] == self._lead:
            values = values.reshape(shape)  # Otherwise `[N, 1]` would broadcast against `[N]`.
        return self._per_row("log_prob", distribution.log_prob(values))

    def _per_row(self, method: str, result: object) -> Tensor:
        """Sums over all but the leading axes, and merges those."""
        if not isinstance(result, Tensor) or result.shape[: len(self._lead)] != self._lead:
            raise OptionError(
                f"{self.name}.{method}() must give a tensor whose shape begins with {list(self._lead)}, not "
                f"{describe(result)}."
            )
        return result.to(self._float).reshape(self.rows, -1).sum(1)


def global_generator(device: torch.device) -> torch.Generator:
    """The one that layers and distributions on this device draw from."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Noise inside the block comes from `seed`. Afterwards the global generator, which is the user's, is as before."""
    generator = global_generator(device)
    saved = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(saved)


# Acting and scoring, on what `read_policy` returned


def choose(form: ActionDistribution, policy: Nest, mask: Nest, rng: np.random.Generator | None) -> tuple[Nest, Array]:
    """Returns actions and their log-probabilities. Without `rng`, the likeliest actions."""
    if isinstance(policy, OwnDistribution):
        return policy.choose(mask, None if rng is None else int(rng.integers(2**63)))
    if isinstance(policy, Tensor):
        return form.choose(to_numpy(policy.float()), mask, rng)
    assert isinstance(form, Composite)
    masks = form.masks_by_key(mask, _rows(policy))
    return form.joined({key: choose(part, policy[key], masks[key], rng) for key, part in form.parts.items()})


def score(form: ActionDistribution, policy: Nest, mask: Nest, actions: Nest) -> tuple[Tensor, Tensor]:
    """Each row's log-probability, as `choose` gives it, and its entropy."""
    if isinstance(policy, OwnDistribution):
        return policy.score(mask, actions)
    if isinstance(form, Choices):
        return _score_choices(form, full_precision(policy), mask, actions)
    if isinstance(form, Gaussian):
        refuse_mask(mask, form.space)
        return _score_normal(full_precision(policy), actions)
    masks = form.masks_by_key(_as_arrays(mask), _rows(policy))
    policies = form.split(policy) if isinstance(policy, Tensor) else policy
    scores = [score(part, policies[key], masks[key], actions[key]) for key, part in form.parts.items()]
    logps, entropies = zip(*scores, strict=True)
    return torch.stack(logps).sum(0), torch.stack(entropies).sum(0)


def comparable(policy: Nest, actions: Nest) -> list[Tensor]:
    """What tells two passes of a module apart: its logits, and its own distributions' log-probabilities."""
    if isinstance(policy, dict):
        return [tensor for key, part in policy.items() for tensor in comparable(part, actions[key])]
    return [policy.log_prob(actions) if isinstance(policy, OwnDistribution) else policy]


def own_names(policy: Nest) -> list[str]:
    """The classes of the module's own distributions."""
    return [part.name for part in nest.leaves(policy) if isinstance(part, OwnDistribution)]


def full_precision(logits: Tensor) -> Tensor:
    return logits if logits.dtype is torch.float64 else logits.float()


def masked_logits(logits: Tensor, flags: Tensor) -> Tensor:
    """As `Choices.choose` masks them."""
    return logits.clamp(min=float(LEAST_ALLOWED)).masked_fill(~flags, float(FORBIDDEN))


def _rows(policy: Nest) -> int:
    first = nest.leaves(policy)[0]
    return first.rows if isinstance(first, OwnDistribution) else len(first)


def _as_arrays(mask: Nest) -> Nest:
    if isinstance(mask, Tensor):
        return to_numpy(mask)
    return nest.map_leaves(_as_arrays, mask) if isinstance(mask, Mapping | tuple) else mask


def _score_choices(choices: Choices, logits: Tensor, mask: Nest, actions: Tensor) -> tuple[Tensor, Tensor]:
    if mask is None:
        logits = logits.clamp(min=torch.finfo(logits.dtype).min)  # Padding rows may be -inf throughout.
    else:
        if not (isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.shape == logits.shape):
            mask = torch.from_numpy(choices.flags(_as_arrays(mask), len(logits))).to(logits.device)
        logits = masked_logits(logits, mask)
    actions = actions.reshape(len(logits), len(choices.spans)).long()
    starts = np.broadcast_to(choices.start, choices.counts.shape).ravel().tolist()
    logp = entropy = logits.new_zeros(len(logits))
    for column, (span, start) in enumerate(zip(choices.spans, starts, strict=True)):
        all_logp = logits[:, span].log_softmax(1).clamp(min=float(FORBIDDEN))
        logp = logp + all_logp.gather(1, actions[:, column, None] - start)[:, 0]
        entropy = entropy - (all_logp.exp() * all_logp).sum(1)
    return logp, entropy


def _score_normal(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = logits.chunk(2, dim=1)
    noise = (actions.reshape(mean.shape).to(mean.dtype) - mean) / log_std.exp()
    logp = (-0.5 * noise.square() - log_std - HALF_LOG_TWO_PI).sum(1)
    entropy = (log_std + 0.5 + HALF_LOG_TWO_PI).sum(1)
    return logp, entropy
