"""Finds out, by running it, whether a module computes in `evaluate` what it did when it acted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.policies.torch.distributions import comparable
from headrace.policies.torch.network import Network, Step
from headrace.policies.torch.tensors import differing_rows, map_tensors, to_numpy, where_rows

_LONGEST_INTERVAL = 1024
_SECOND_SEQUENCE_TRIAL = 64
_TOLERANCE = 1e-3
_TOLERANCE_OF_FEWER_BITS = 3e-2

_CHOICES = (
    'Choose with the config key "module_mode": "eval" acts and learns in evaluation mode; "train" acts and learns in '
    'training mode, as noisy layers need to explore; "mixed" acts in evaluation mode, and learns in the mode that you '
    "set."
)


class Trial(NamedTuple):
    """The first steps of the learner's pass."""

    obs: Sequence[Nest]
    actions: Sequence[Nest]
    """Both have an entry for each step."""
    state: Nest
    rows: int


class AgreementCheck:
    """Tries the module at the first `evaluate`, whenever its modes change, and then ever more rarely.

    One trial is not enough: a layer whose weights start at zero hides what the layers before it do.
    """

    def __init__(self) -> None:
        self._calls_in_modes: dict[tuple[bool, ...], int] = {}
        self._sequences_in_modes: dict[tuple[bool, ...], int] = {}
        self._draws_harmlessly = False
        self._features_tried: set[str] = set()

    @contextmanager
    def around(self, network: Network, trial: Trial) -> Iterator[None]:
        """Wraps a pass of the learner through `forward`."""
        modes = network.modes.flags()
        calls = self._calls_in_modes.get(modes, 0) + 1
        if calls.bit_count() == 1 or calls % _LONGEST_INTERVAL == 0:
            _refuse_difference(network, trial)
        generator = network.generator()
        before = generator.get_state()
        yield
        # Noise that was off at the last trial, such as a scheduled dropout's, must not wait for the next.
        if not self._draws_harmlessly and not torch.equal(before, generator.get_state()):
            _refuse_difference(network, trial)
            self._draws_harmlessly = True
        self._calls_in_modes[modes] = calls

    def checked_sequence(self, network: Network, obs: Nest, state: Nest, firsts: Tensor, actions: Nest) -> Step:
        """Calls `forward_sequence`, and now and then compares all of its steps with those of `forward`.

        That is slow, so it is rarer than in `around`. It is also done for the first batch that carries a state in, and
        for the first in which an episode begins after the first step. `actions` have time and batch merged.
        """
        modes = network.modes.flags()
        calls = self._sequences_in_modes.get(modes, 0) + 1
        features = {"carried state"} if not firsts[0].all() else set()
        if (firsts[1:-1] & ~firsts[2:]).any():
            features.add("reset")
        generator = network.generator()
        before = generator.get_state()
        # Copies, since a module may work in place and a trial needs the inputs again.
        step = network.sequence(map_tensors(_copied, obs), map_tensors(torch.clone, state), firsts.clone())
        if not torch.equal(before, generator.get_state()):
            features.add("noise")
        is_due = calls in (1, _SECOND_SEQUENCE_TRIAL) or calls % _LONGEST_INTERVAL == 0
        if is_due or not features <= self._features_tried:
            _refuse_sequence_difference(network, step, obs, state, firsts, actions)
            self._features_tried |= features
        self._sequences_in_modes[modes] = calls
        return step


def _refuse_sequence_difference(
    network: Network, step: Step, obs: Nest, state: Nest, firsts: Tensor, actions: Nest
) -> None:
    steps, rows = firsts.shape
    by_step = [nest.take(actions, slice(t * rows, (t + 1) * rows)) for t in range(steps)]
    trial = Trial([nest.take(obs, t) for t in range(steps)], by_step, state, rows)
    with _left_as_it_was(network.inner):
        learnt = _compared(step, actions)
    with _isolated(network):
        acted = nest.concatenate(network.infer(_outputs, network, trial, firsts)[1:])
        differs = differing_rows(acted, learnt, _tolerance(network.inner))
        if differs.any():  # The learner's pass may have run under autocast, which acting does not.
            again = network.sequence(map_tensors(_copied, obs), map_tensors(_copied, state), firsts, through_ddp=False)
            differs = differing_rows(acted, _compared(again, actions), _tolerance(network.inner))
    if not differs.any():
        return
    _refuse_difference(network, trial)
    step_number, sequence = divmod(int(differs.argmax()), rows)
    raise OptionError(
        f"{network.name}.forward_sequence gives other outputs than forward does, first at step {step_number} of "
        f"sequence {sequence}, so importance ratios would differ from 1 on equal weights. It must go on from `state`, "
        "begin afresh wherever `firsts` is true, see no later step, look back as far as forward does, and "
        "draw no noise."
    )


def _refuse_difference(network: Network, trial: Trial) -> None:
    if not trial.rows or any(map(nn.parameter.is_lazy, network.inner.parameters())):
        return
    if not _differs(network, trial, in_evaluation=False):
        return
    if not any(network.modes.flags()) or _differs(network, trial, in_evaluation=True):
        raise OptionError(
            f"{network.name} gives other outputs in evaluate() than when it acts, even in evaluation mode, so "
            "importance ratios would differ from 1 on equal weights. It draws random numbers (in initial_state too), "
            "mixes the rows of a batch, or computes otherwise without gradients, as an nn.TransformerEncoder does at "
            'padding unless enable_nested_tensor=False. Change that, or accept it with {"module_mode": "mixed"}.'
        )
    raise OptionError(
        f"{network.name} gives other outputs in training mode than in evaluation mode, in which it acts, as dropout, "
        f"batch norm and noisy layers do. So importance ratios would differ from 1 on equal weights. {_CHOICES}"
    )


def _differs(network: Network, trial: Trial, in_evaluation: bool) -> bool:
    """Whether the learner's pass is random, or gives other outputs than acting does."""

    def learn() -> list[Nest]:
        with _left_as_it_was(network.inner):
            return network.modes.evaluating(_outputs, network, trial) if in_evaluation else _outputs(network, trial)

    with _isolated(network):
        before = network.generator().get_state()
        learnt = learn()
        has_drawn = not torch.equal(before, network.generator().get_state())
        if has_drawn and differing_rows(learnt, learn(), 0).any():  # Noise counts however small it is.
            return True
        # A worker sees a row among other rows than the learner does. Here the second half of them is replaced.
        half = (trial.rows + 1) // 2
        others = np.arange(trial.rows) % half
        obs, actions, state = nest.take((trial.obs, trial.actions, trial.state), others)
        acted = network.infer(_outputs, network, Trial(obs, actions, state, trial.rows))
    return bool(differing_rows(learnt, acted, _tolerance(network.inner))[:half].any())


def _outputs(network: Network, trial: Trial, firsts: Tensor | None = None) -> list[Nest]:
    """The initial state, and then each step's outputs, as arrays."""
    fresh = network.initial_state(trial.rows)
    outputs = [map_tensors(to_numpy, fresh)]
    state = trial.state
    for t, (obs, actions) in enumerate(zip(trial.obs, trial.actions, strict=True)):
        if firsts is not None:
            state = where_rows(firsts[t], fresh, state)
        # Copies, since a module may work in place.
        step = network.step_inner(map_tensors(_copied, obs), map_tensors(_copied, state), trial.rows)
        outputs.append(_compared(step, actions))
        state = map_tensors(network.tensor, step.state)
    return outputs


def _compared(step: Step, actions: Nest) -> list[Array]:
    """Extras are left out, since they need not be the same in learning and acting."""
    values = [] if step.values is None else [step.values]
    return [to_numpy(tensor) for tensor in (*comparable(step.policy, actions), *values)]


@contextmanager
def _isolated(network: Network) -> Iterator[None]:
    """Passes inside it run without autocast, and leave the module and torch's generator as they were."""
    generator = network.generator()
    saved = generator.get_state()
    try:
        with _left_as_it_was(network.inner), torch.autocast(generator.device.type, enabled=False):
            yield
    finally:
        generator.set_state(saved)


def _copied(leaf: Nest) -> Nest:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _tolerance(module: nn.Module) -> float:
    """Wider for half precision, and on a GPU, which may multiply single precision with fewer bits."""
    halves = (torch.float16, torch.bfloat16)
    is_coarse = any(weight.dtype in halves or not weight.is_cpu for weight in module.parameters())
    return _TOLERANCE_OF_FEWER_BITS if is_coarse else _TOLERANCE


@contextmanager
def _left_as_it_was(module: nn.Module) -> Iterator[None]:
    """Undoes what a pass does to the layers' buffers and attributes, such as batch norm's statistics."""
    layers = list(module.modules())
    attributes = [dict(vars(layer)) for layer in layers]
    buffers = [
        (layer, name, buffer, buffer.detach().clone())
        for layer in layers
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for layer, saved in zip(layers, attributes, strict=True):
            for name in vars(layer).keys() - saved.keys():
                del vars(layer)[name]
            vars(layer).update(saved)
        for layer, name, buffer, values in buffers:
            if getattr(layer, name) is not buffer:
                setattr(layer, name, buffer)
            buffer.data = buffer.data.copy_(values) if _is_writable(buffer, values) else values


def _is_writable(buffer: torch.Tensor, values: torch.Tensor) -> bool:
    """False for one that was resized, and for an expanded one, whose entries share memory."""
    return buffer.layout is torch.strided and buffer.shape == values.shape and 0 not in buffer.stride()
