"""The learner's pass over a time-major view, or over a batch's rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from headrace.core import nest
from headrace.core.errors import BatchError, OptionError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import leaf_spaces
from headrace.policies.torch.agreement import AgreementCheck, Trial
from headrace.policies.torch.distributions import full_precision, score
from headrace.policies.torch.network import Network, Step
from headrace.policies.torch.sequence_layout import SequenceLayout
from headrace.policies.torch.tensors import map_tensors, where_rows

# What a mode does to a recurrent state shows only in the steps that follow.
_TRIAL_STEPS = 3


class _Fields(NamedTuple):
    logp: Tensor
    """Of the batch's actions, `[T, B]`."""
    entropy: Tensor
    logits: Tensor | Any
    """`[T, B, width]`, before any mask. None if the module returns a distribution that has none."""
    values: Tensor | Any
    bootstrap_values: Tensor | Any
    """Of `bootstrap_obs`, `[B]`, without a gradient."""
    final_values: Tensor | Any
    """Of `final_obs`, `[K]`, without a gradient."""


class Evaluation(_Fields):
    """What the module makes of a batch now. The three kinds of values are None if it gives no value.

    Of a batch without unrolls, `[N]` stands for `[T, B]`, and there are no `bootstrap_values` or `final_values`.
    """

    extras: Mapping[str, Nest] = MappingProxyType({})
    """The module's own, `[T, B, ...]`. It is read by name, and is not one of the six values that unpacking gives."""


class _Scores(NamedTuple):
    """The results for some rows, with time and batch merged. A field that the module does not give is None."""

    logp: Tensor
    entropy: Tensor
    logits: Tensor | None
    values: Tensor | None
    extras: Mapping[str, Nest]

    def map(self, function: Callable[..., Tensor], *others: Self) -> "_Scores":
        fields = zip(self, *others, strict=True)
        mapped: list[Nest] = [None if field[0] is None else map_tensors(function, *field) for field in fields]
        return _Scores(*mapped)

    def as_evaluation(self, bootstrap_values: Tensor | None = None, final_values: Tensor | None = None) -> Evaluation:
        evaluation = Evaluation(self.logp, self.entropy, self.logits, self.values, bootstrap_values, final_values)
        evaluation.extras = self.extras
        return evaluation


class _Rows(NamedTuple):
    """The module's inputs, with time and batch merged."""

    obs: Nest
    actions: Nest
    mask: Nest

    def take(self, index: slice | Array) -> "_Rows":
        return _Rows(*(nest.take(column, index) for column in self))


class _TimeMajor(NamedTuple):
    """A time-major view, as tensors."""

    rows: _Rows
    """Copies of real rows stand in for padding."""
    steps: int
    width: int
    valid: Tensor | None
    """`[T, B]`, or None without padding."""
    ends: tuple[Tensor, ...]
    """The `final_index`."""
    successor_obs: Nest
    """`bootstrap_obs` and then `final_obs`. None if their values are not wanted, or the batch lacks them."""

    def at(self, step: int) -> _Rows:
        return self.rows.take(slice(step * self.width, (step + 1) * self.width))


class BatchEvaluator:
    """Runs a module over batches, with gradients."""

    def __init__(self, network: Network, agreement: AgreementCheck | None) -> None:
        self._network = network
        self._agreement = agreement

    def evaluate(self, view: Mapping[str, Nest], burn_in: int) -> Evaluation:
        """`view` is time-major if it has a `final_index`, and else flat."""
        if "final_index" in view:
            scores, successors = self._sequences(view, burn_in, with_successors=True)
            width = scores.logp.shape[1]
            if successors is None:
                return scores.as_evaluation()
            return scores.as_evaluation(successors[:width], successors[width:])
        recurrent = self._network.recurrent
        if recurrent or burn_in:
            raise BatchError(
                f"{'The module is recurrent' if recurrent else f'burn_in={burn_in}'}, so evaluate() needs unrolls "
                "or other sequences, but this batch is flat. Pass a SampleBatch with an unroll_length or lengths, or "
                "the whole dict from its time_major() or padded()."
            )
        rows = self._read_rows(view)
        self._check_flat(rows.actions)
        valid = self._real_rows(view)
        if valid is not None:
            rows = _Rows(*(_filled(column, valid) for column in rows))
        return self._feed_forward(rows).as_evaluation()

    def evaluate_in_order(self, view: Mapping[str, Nest], offsets: Array, burn_in: int) -> Evaluation:
        """Takes the padded view of a batch with these `offsets`, and gives the results in the order of its rows."""
        scores, _ = self._sequences(view, burn_in, with_successors=False)
        sequences = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
        steps = np.arange(offsets[-1]) - offsets[sequences]
        return scores.map(lambda tensor: tensor[steps, sequences]).as_evaluation()

    # Reading a view

    def _read_rows(self, view: Mapping[str, Nest]) -> _Rows:
        network = self._network
        # In a half-precision module's dtype, actions would no longer be those that were taken.
        actions = _read(view, "actions", network.exact_tensor)
        mask = _read(view, "action_mask", network.tensor) if "action_mask" in view else None
        return _Rows(_read(view, "obs", network.tensor), actions, mask)

    def _check_flat(self, actions: Nest) -> None:
        space = self._network.distribution.space
        leaves = nest.leaves(actions)
        wanted = sum(math.prod(part.shape or ()) for part in leaf_spaces(space, "actions").values())
        if not all(leaf.ndim for leaf in leaves) or sum(leaf.shape[1:].numel() for leaf in leaves) != wanted:
            raise BatchError(
                f"actions has shape {list(leaves[0].shape)}, which is not one action of {space} a row. Pass a "
                "flat batch, or the whole dict from time_major() or padded()."
            )

    def _real_rows(self, view: Mapping[str, Nest]) -> Tensor | None:
        """The column `valid`, or None if there is no padding."""
        if view.get("valid") is None:
            return None
        valid = self._network.exact_tensor(view["valid"]).bool()
        return None if valid.all() else valid

    def _successor_obs(self, view: Mapping[str, Nest]) -> Nest:
        obs = _read(view, "bootstrap_obs", self._network.tensor)
        if len(view["final_index"][0]):
            obs = map_tensors(_join, obs, _read(view, "final_obs", self._network.tensor))
        return obs

    def _first_state(self, view: Mapping[str, Nest], starts: Tensor) -> Nest:
        # Whole episodes need no initial state, and a recording has none.
        if view.get("initial_state") is None and starts[0].all():
            return self._network.initial_state(starts.shape[1])
        state = _read(view, "initial_state", self._network.tensor)
        if not nest.leaves(state):
            raise BatchError("The module is recurrent, but this batch's initial_state is empty.")
        return state

    # Sequences

    def _sequences(
        self, view: Mapping[str, Nest], burn_in: int, with_successors: bool
    ) -> tuple[_Scores, Tensor | None]:
        """Returns `[T, B, ...]` results, and the values of `bootstrap_obs` and then `final_obs`."""
        network = self._network
        rows = self._read_rows(view)
        steps, width = nest.leaves(rows.actions)[0].shape[:2]
        if burn_in >= steps:
            raise OptionError(f"burn_in={burn_in} leaves nothing to learn from in unrolls of {steps} rows.")
        rows = _Rows(*(None if column is None else map_tensors(_merge, column) for column in rows))
        ends = tuple(_read(view, "final_index", network.tensor))
        valid = self._real_rows(view)
        unknown = None
        if valid is not None:
            rows, unknown = _without_padding(rows, valid, ends)
        needed = ("bootstrap_obs", "final_obs") if len(ends[0]) else ("bootstrap_obs",)
        # A missing column is an error only if the module gives values.
        missing = [name for name in needed if view.get(name) is None]
        has_successors = with_successors and not missing
        sequences = _TimeMajor(rows, steps, width, valid, ends, self._successor_obs(view) if has_successors else None)

        if network.recurrent:
            starts = _read(view, "t", network.tensor) == 0
            run = self._in_one_pass if network.has_forward_sequence else self._step_by_step
            scores, successors = run(sequences, self._first_state(view, starts), starts, burn_in)
        else:
            scores = self._feed_forward(rows)
            successors = None if scores.values is None else self._values(sequences.successor_obs, ())
        if scores.values is not None and with_successors and missing:
            raise BatchError(f"evaluate() needs {missing[0]!r}, which this batch lacks.")

        if burn_in:
            cut = burn_in * width
            scores = scores.map(lambda tensor: torch.cat([tensor[:cut].detach(), tensor[cut:]]))
        if unknown is not None and scores.values is not None:  # A stand-in's value must not pass for the successor's.
            scores = scores._replace(values=_nan_in(unknown, scores.values))
        return scores.map(lambda tensor: tensor.reshape(steps, width, *tensor.shape[1:])), successors

    def _values(self, obs: Nest, state: Nest) -> Tensor | None:
        """As a worker would compute them, without a gradient."""
        if obs is None:
            return None
        network = self._network
        return network.infer(network.step_inner, obs, state, len(nest.leaves(obs)[0])).values

    def _score(self, step: Step, rows: _Rows) -> _Scores:
        logits = full_precision(step.policy) if isinstance(step.policy, Tensor) else None
        policy = step.policy if logits is None else logits
        logp, entropy = score(self._network.distribution, policy, rows.mask, rows.actions)
        return _Scores(logp, entropy, logits, step.values, step.extras)

    def _feed_forward(self, rows: _Rows) -> _Scores:
        count = len(nest.leaves(rows.actions)[0])
        trial = Trial([rows.obs], [rows.actions], (), count)
        with self._agreement.around(self._network, trial) if self._agreement else nullcontext():
            step = self._network.step(rows.obs, (), count)
        return self._score(step, rows)

    def _step_by_step(
        self, sequences: _TimeMajor, state: Nest, starts: Tensor, burn_in: int
    ) -> tuple[_Scores, Tensor | None]:
        scores, states = self._unroll(sequences, sequences.steps, state, starts, burn_in)
        if scores.values is None:
            return scores, None
        # A successor is seen with the state that its row left, before any reset.
        left = map_tensors(lambda leaf: torch.cat([leaf[-1], leaf[sequences.ends]]).detach(), states)
        return scores, self._values(sequences.successor_obs, left)

    def _unroll(
        self, sequences: _TimeMajor, steps: int, state: Nest, starts: Tensor, burn_in: int
    ) -> tuple[_Scores, Nest]:
        """Calls `forward` for each of the first `steps` steps. Also returns the state after each, `[T, B, ...]`.

        The state passes a padding row unchanged, so a successor there is valued with the state that its real row left.
        """
        network = self._network
        width = sequences.width
        valid = sequences.valid
        fresh = network.initial_state(width)
        state = map_tensors(lambda _, leaf: leaf, fresh, state)  # A batch holds a named tuple as a plain one.
        has_padding = [False] * steps
        if valid is not None:
            starts = starts & valid
            has_padding = (~valid).any(1).tolist()
            # The stored state counts only where the first real row goes on from it.
            first_real = valid & (valid.cumsum(0) == 1)
            starts[0] |= ~(first_real & ~starts).any(0)
        inputs = [sequences.at(t) for t in range(steps)]
        first = inputs[:_TRIAL_STEPS]
        trial = Trial([rows.obs for rows in first], [rows.actions for rows in first], state, width)
        outputs: list[Step] = []
        with self._agreement.around(network, trial) if self._agreement else nullcontext():
            for t, any_start in enumerate(starts[:steps].any(1).tolist()):
                with torch.no_grad() if t < burn_in else nullcontext():
                    if any_start:
                        state = where_rows(starts[t], fresh, state)
                    given = map_tensors(torch.clone, state) if has_padding[t] else state  # A module may work in place.
                    step = network.step(inputs[t].obs, given, width)
                    after = map_tensors(network.tensor, step.state)  # In the precision in which a worker passes it on.
                    state = where_rows(valid[t], after, state) if valid is not None and has_padding[t] else after
                    outputs.append(step._replace(state=state))
                if t + 1 == burn_in:
                    torch.clear_autocast_cache()  # Older torch would reuse the weights that it cast without a gradient.
        states = map_tensors(lambda *parts: torch.stack(parts), *(step.state for step in outputs))
        if not all(isinstance(step.policy, Tensor) for step in outputs):  # Distributions cannot be joined.
            return _joined([self._score(step, rows) for step, rows in zip(outputs, inputs, strict=True)]), states
        policies, values, _, extras = zip(*outputs, strict=True)
        value = None if values[0] is None else torch.cat(values)
        joined = Step(torch.cat(policies), value, (), map_tensors(_join, *extras))
        return self._score(joined, sequences.rows.take(slice(steps * width))), states

    def _in_one_pass(
        self, sequences: _TimeMajor, state: Nest, starts: Tensor, burn_in: int
    ) -> tuple[_Scores, Tensor | None]:
        """Calls `forward_sequence` once. Burn-in goes step by step before it, so that no gradient reaches it."""
        if not burn_in:
            return self._forward_sequence(sequences, 0, state, starts)
        early, states = self._unroll(sequences, burn_in, state, starts, burn_in)
        late, successors = self._forward_sequence(sequences, burn_in, nest.take(states, -1), starts)
        ends_early = (sequences.ends[0] < burn_in).numpy(force=True).nonzero()[0]
        if successors is not None and len(ends_early):
            places = sequences.width + ends_early
            left = map_tensors(lambda leaf: leaf[nest.take(sequences.ends, ends_early)], states)
            values = self._values(nest.take(sequences.successor_obs, places), left)
            assert values is not None
            successors[places] = values.to(successors.dtype)
        return _joined([early, late]), successors

    def _forward_sequence(
        self, sequences: _TimeMajor, first_step: int, state: Nest, starts: Tensor
    ) -> tuple[_Scores, Tensor | None]:
        """Evaluates the steps from `first_step` on, and the successors of those steps."""
        network = self._network
        width = sequences.width
        valid = np.ones(starts.shape, bool) if sequences.valid is None else sequences.valid.numpy(force=True)
        obs = sequences.rows.obs
        is_usable = None
        if sequences.successor_obs is not None:
            # One NaN in the sequence would reach other rows through attention, so such a successor is left out.
            is_usable = _finite_rows(sequences.successor_obs).numpy(force=True)
            is_usable[:width] &= valid.any(0)
            obs = map_tensors(_join, obs, sequences.successor_obs)
        ends = tuple(axis.numpy(force=True) for axis in sequences.ends)
        layout = SequenceLayout(valid, starts.numpy(force=True), ends, is_usable, first_step)
        actions = nest.take(sequences.rows.actions, layout.row_sources)
        mask = nest.take(sequences.rows.mask, layout.row_sources)
        rows = _Rows(nest.take(obs, layout.obs_sources), actions, mask)
        firsts = network.exact_tensor(layout.firsts)
        fresh = network.initial_state(width)
        state = where_rows(firsts[0], fresh, state)

        by_time = map_tensors(lambda leaf: leaf.reshape(*firsts.shape, *leaf.shape[1:]), rows.obs)
        if self._agreement:
            step = self._agreement.checked_sequence(network, by_time, state, firsts, rows.actions)
        else:
            step = network.sequence(by_time, state, firsts)
        scores = self._score(step, rows).map(lambda tensor: tensor[layout.row_places])
        if step.values is None or is_usable is None:
            return scores, None
        return scores, _nan_in(network.exact_tensor(~is_usable), step.values.detach()[layout.successor_places])


def _read(view: Mapping[str, Nest], name: str, convert: Callable[[Nest], Tensor]) -> Nest:
    if view.get(name) is None:
        raise BatchError(f"evaluate() needs {name!r}, which this batch lacks.")
    return map_tensors(convert, view[name])


def _without_padding(rows: _Rows, valid: Tensor, ends: tuple[Tensor, ...]) -> tuple[_Rows, Tensor]:
    """Fills the padding with real rows, but keeps the observations that show a real row's successor.

    Also flags the successors that had to be replaced too, because they are not finite.
    """
    goes_on = valid.clone()
    goes_on[ends] = False
    shows_successor = torch.zeros_like(valid)
    shows_successor[1:] = goes_on[:-1] & ~valid[1:]
    shows_successor = shows_successor.flatten()
    is_real = valid.flatten()
    unknown = shows_successor & ~_finite_rows(rows.obs).to(valid.device)
    obs = _filled(rows.obs, is_real | (shows_successor & ~unknown))
    return _Rows(obs, _filled(rows.actions, is_real), _filled(rows.mask, is_real)), unknown


def _finite_rows(obs: Nest) -> Tensor:
    leaves = nest.leaves(obs)
    finite = torch.ones(len(leaves[0]), dtype=torch.bool)
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            finite &= leaf.isfinite().reshape(len(leaf), -1).all(1).cpu()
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


def _nan_in(rows: Tensor, values: Tensor) -> Tensor:
    return values.masked_fill(rows.reshape(-1, *[1] * (values.ndim - 1)), math.nan)


def _merge(leaf: Nest) -> Nest:
    """From `[T, B, ...]` to `[T * B, ...]`. A leaf that is no tensor is text."""
    return leaf.flatten(0, 1) if isinstance(leaf, Tensor) else leaf.reshape(-1)


def _join(*leaves: Nest) -> Nest:
    return torch.cat(leaves) if isinstance(leaves[0], Tensor) else np.concatenate(leaves)


def _joined(parts: Sequence[_Scores]) -> _Scores:
    return parts[0].map(_join, *parts[1:])
