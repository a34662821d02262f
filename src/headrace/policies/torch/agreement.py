"""Finds out, by running it, whether a module computes in `evaluate` what it did when it acted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.policies.torch.network import Network, Step, differing_rows, map_tensors, to_numpy

_LONGEST_INTERVAL = 1024
_TOLERANCE = 1e-3
_TOLERANCE_OF_FEWER_BITS = 3e-2

_CHOICES = (
    'Choose with the config key "module_mode": "eval" acts and learns in evaluation mode; "train" acts and learns in '
    'training mode, as noisy layers need to explore; "mixed" acts in evaluation mode, and learns in the mode that you '
    "set."
)


class AgreementCheck:
    """Tries the module at the first `evaluate`, whenever its modes change, and then ever more rarely.

    One trial is not enough, since a layer that starts at zero hides all before it.
    """

    def __init__(self) -> None:
        self._calls_in_modes: dict[tuple[bool, ...], int] = {}
        self._draws_harmlessly = False

    @contextmanager
    def around(self, network: Network, steps: Sequence[Nest], state: Nest, rows: int) -> Iterator[None]:
        """Wraps the learner's pass. `steps` are the observations of its first steps, which begin from `state`."""
        modes = network.modes.flags()
        calls = self._calls_in_modes.get(modes, 0) + 1
        if calls.bit_count() == 1 or calls % _LONGEST_INTERVAL == 0:
            _refuse_difference(network, steps, state, rows)
        generator = network.generator()
        before = generator.get_state()
        yield
        # Noise that was off at the last trial, such as a scheduled dropout's, must not wait for the next.
        if not self._draws_harmlessly and not torch.equal(before, generator.get_state()):
            _refuse_difference(network, steps, state, rows)
            self._draws_harmlessly = True
        self._calls_in_modes[modes] = calls


def _refuse_difference(network: Network, steps: Sequence[Nest], state: Nest, rows: int) -> None:
    if not rows or any(map(nn.parameter.is_lazy, network.inner.parameters())):
        return
    if not _differs(network, network.step_inner, steps, state, rows):
        return
    if not any(network.modes.flags()) or _differs(network, network.step_in_evaluation, steps, state, rows):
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


def _differs(network: Network, learn: Callable[..., Step], steps: Sequence[Nest], state: Nest, rows: int) -> bool:
    """Whether `learn` is random, or gives other outputs than acting does."""
    generator = network.generator()
    saved = generator.get_state()
    try:
        learnt = _outputs(network, learn, steps, state, rows)
        if not torch.equal(saved, generator.get_state()):  # Noise counts however small it is.
            again = _outputs(network, learn, steps, state, rows)
            if differing_rows(learnt, again, 0).any():
                return True
        # A worker sees a row among other rows than the learner does. Here the second half of them is replaced.
        half = (rows + 1) // 2
        others = np.arange(rows) % half
        steps = [nest.take(obs, others) for obs in steps]
        acted = _outputs(network, network.infer, steps, nest.take(state, others), rows)
    finally:
        generator.set_state(saved)
    return bool(differing_rows(learnt, acted, _tolerance(network.inner))[:half].any())


def _outputs(network: Network, step: Callable[..., Step], steps: Sequence[Nest], state: Nest, rows: int) -> Nest:
    outputs = []
    with _left_as_it_was(network.inner), torch.autocast(network.generator().device.type, enabled=False):
        outputs.append(map_tensors(to_numpy, network.initial_state(rows)))
        for obs in steps:
            # Copies, since a module may work in place.
            logits, value, state = step(map_tensors(_copied, obs), map_tensors(_copied, state), rows)
            outputs.append((to_numpy(logits), None if value is None else to_numpy(value)))
            state = map_tensors(network.tensor, state)
    return outputs


def _copied(leaf: Nest) -> Nest:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _tolerance(module: nn.Module) -> float:
    """A GPU may multiply single precision with fewer bits."""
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
