"""Calls the user's module, and holds it to its contract."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.policies.calling import check_weights

Step: TypeAlias = tuple[torch.Tensor, torch.Tensor | None, Nest]


def map_tensors(function: Callable[..., Nest], value: Nest, *others: Nest) -> Nest:
    """As `nest.map_leaves`, with a short cut for a lone tensor."""
    return function(value, *others) if type(value) is torch.Tensor else nest.map_leaves(function, value, *others)


def to_numpy(tensor: torch.Tensor) -> Array:
    """A copy: the tensor may be a parameter, or a buffer that the module writes again."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True).copy()


def _as_tensor(value: Array | torch.Tensor) -> torch.Tensor:
    """An array is copied, since a module may work in place, and an observation is also the batch's."""
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else f"a {type(value).__name__}"


class Network:
    """A module, with the checks and conversions that acting and learning share."""

    def __init__(self, module: torch.nn.Module, width: int, meaning: str) -> None:
        self.module = module
        self.recurrent = hasattr(module, "initial_state")
        self._width, self._meaning = width, meaning
        self._name = type(module).__name__
        # Walking the module at every step would cost a tenth of a small network's time.
        self._layers = list(module.modules())
        self._anchor = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is on the CPU and has no gradients, so it opens on a worker without a GPU."""
        on_cpu: dict[int, torch.Tensor] = {}
        for layer in self.module.modules():
            for item in (*layer.parameters(recurse=False), *layer.buffers(recurse=False), *vars(layer).values()):
                if isinstance(item, torch.Tensor):
                    data = item.detach().to("cpu", copy=True)
                    is_parameter = isinstance(item, torch.nn.Parameter)
                    on_cpu[id(item)] = torch.nn.Parameter(data, item.requires_grad) if is_parameter else data
        return Network, (copy.deepcopy(self.module, on_cpu), self._width, self._meaning)

    def tensor(self, value: Array | torch.Tensor) -> torch.Tensor:
        """Moves an array or tensor to the module's device, and floats to its precision."""
        tensor = _as_tensor(value)
        anchor = self._anchor
        dtype = anchor.dtype if tensor.is_floating_point() else tensor.dtype
        ready = dtype is tensor.dtype and anchor.is_cpu and tensor.is_cpu
        return tensor if ready else tensor.to(anchor.device, dtype)

    def initial_state(self, rows: int) -> Nest:
        if not self.recurrent:
            return ()
        module: Any = self.module
        return map_tensors(self.tensor, self._checked_state("initial_state", module.initial_state(rows), rows))

    def step(self, obs: Nest, state: Nest, rows: int) -> Step:
        """Returns logits `[rows, width]`, values `[rows]` or None, and the next state."""
        if self.recurrent:
            output = self.module(obs, state)
            if not isinstance(output, tuple) or len(output) != 3:
                raise OptionError(
                    f"{self._name} has initial_state, so forward(obs, state) must return (logits, value, state), "
                    f"not {_describe(output)}."
                )
            logits, value, state = output
            self._checked_state("forward", state, rows)
        else:
            output = self.module(obs)
            if isinstance(output, tuple) and len(output) != 2:
                raise OptionError(
                    f"{self._name}.forward(obs) must return logits or (logits, value), not {_describe(output)}. "
                    "A recurrent module needs a method initial_state(batch_size)."
                )
            logits, value = output if isinstance(output, tuple) else (output, None)
        if not isinstance(logits, torch.Tensor) or logits.shape != (rows, self._width):
            raise OptionError(
                f"{self._name}'s logits must be a tensor of shape [{rows}, {self._width}] (in each row, "
                f"{self._meaning}), not {_describe(logits)}."
            )
        if value is not None and not (isinstance(value, torch.Tensor) and value.shape in ((rows,), (rows, 1))):
            raise OptionError(
                f"{self._name}'s value must be a tensor of shape [{rows}] or [{rows}, 1], not {_describe(value)}."
            )
        return logits, value, state

    def infer(self, obs: Nest, state: Nest, rows: int) -> Step:
        """As `step`, in evaluation mode. `eval()` and `train()` are slow, and would forget which layers were frozen."""
        training = [vars(layer) for layer in self._layers if layer.training]
        for attributes in training:
            attributes["training"] = False
        try:
            return self.step(obs, state, rows)
        finally:
            for attributes in training:
                attributes["training"] = True

    def _checked_state(self, method: str, state: Nest, rows: int) -> Nest:
        for leaf in nest.leaves(state):
            if not isinstance(leaf, torch.Tensor) or leaf.shape[:1] != (rows,):
                raise OptionError(
                    f"The state from {self._name}.{method} must be tensors whose first axis is the batch of {rows}, "
                    f"but it holds {_describe(leaf)}. nn.LSTM and nn.GRU put the layers first: transpose their state."
                )
        return state

    def get_weights(self) -> dict[str, Array]:
        return {name: to_numpy(tensor) for name, tensor in self._tensors().items()}

    def set_weights(self, weights: Nest) -> None:
        check_weights(self._name, weights, {name: tensor.shape for name, tensor in self._tensors().items()})
        given = {}
        for name, value in weights.items():
            try:
                given[name] = _as_tensor(value)
            except TypeError as error:
                raise OptionError(f"Weight {name!r} is not an array of numbers: {error}") from error
        self.module.load_state_dict(given)

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = self.module.state_dict()
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
                raise OptionError(
                    f"{self._name}'s weight {name!r} is not a tensor with values. If it is lazy, call the module first."
                )
        return tensors
