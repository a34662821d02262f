"""Calls the user's module, and holds it to its contract."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.policies.calling import ATTRIBUTES, check_weights
from headrace.policies.torch.attributes import ChangedFloats, set_attributes
from headrace.policies.torch.copying import Portable, unwrap, with_prefix_of
from headrace.policies.torch.modes import Modes

Step: TypeAlias = tuple[torch.Tensor, torch.Tensor | None, Nest]
_LARGEST_TYPICAL = 1e4


def map_tensors(function: Callable[..., Nest], value: Nest, *others: Nest) -> Nest:
    """As `nest.map_leaves`, with a short cut for a lone tensor."""
    return function(value, *others) if type(value) is torch.Tensor else nest.map_leaves(function, value, *others)


def as_array(tensor: torch.Tensor) -> Array:
    """A view, wherever NumPy can read the tensor's memory."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def to_numpy(tensor: torch.Tensor) -> Array:
    """A copy: the tensor may be a parameter, or a buffer that the module writes again."""
    return as_array(tensor).copy()


def differing_rows(expected: Nest, found: Nest, tolerance: float) -> Array:
    """Flags the rows in which any of two modules' outputs, as arrays, differ by more than that share of their size."""
    differs: Array = np.zeros(1, bool)
    for ours, theirs in zip(nest.leaves(expected), nest.leaves(found), strict=True):
        if ours is not None:
            # Rounding grows with an output's typical size. Masked logits are not typical.
            sizes = np.abs(ours[np.isfinite(ours)].astype(float))
            sizes = sizes[sizes < _LARGEST_TYPICAL]
            slack = tolerance * max(float(sizes.mean()) if sizes.size else 0, 0.1)
            close = np.isclose(theirs, ours, tolerance, slack, equal_nan=True)
            differs = differs | ~close.reshape(len(ours), -1).all(1)
    return differs


def _as_tensor(value: Array | torch.Tensor) -> torch.Tensor:
    """An array is copied, since a module may work in place, and an observation is also the batch's."""
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else f"a {type(value).__name__}"


class Network(Portable):
    """A module, with the checks and conversions that acting and learning share."""

    def __init__(self, module: torch.nn.Module, width: int, meaning: str) -> None:
        # `inner` acts: DDP's wrapper would wait for the other ranks, and torch.compile's would compile again.
        self.module, self.inner = module, unwrap(module)
        self.recurrent = hasattr(self.inner, "initial_state")
        self.name = type(self.inner).__name__
        self._width, self._meaning = width, meaning
        # Walking the module at every step would cost a tenth of a small network's time.
        self.modes = Modes(self.module)
        # It tells the module's device and precision, also after a later move or cast.
        self._anchor = next((p for p in self.module.parameters() if p.is_floating_point()), torch.empty(0))
        self._floats: ChangedFloats | None = None

    def contents(self) -> tuple[object, ...]:
        return Network, (self.module, self._width, self._meaning)

    def exact_tensor(self, value: Array | torch.Tensor) -> torch.Tensor:
        """Moves an array or tensor to the module's device."""
        return _as_tensor(value).to(self._anchor.device)

    def tensor(self, value: Array | torch.Tensor) -> Nest:
        """Moves an array or tensor to the module's device, and floats to its precision. Text stays an array."""
        if type(value) is np.ndarray and value.dtype.kind == "U":
            return value
        tensor = _as_tensor(value)
        anchor = self._anchor
        dtype = anchor.dtype if tensor.is_floating_point() else tensor.dtype
        ready = dtype is tensor.dtype and anchor.is_cpu and tensor.is_cpu
        return tensor if ready else tensor.to(anchor.device, dtype)

    def initial_state(self, rows: int) -> Nest:
        if not self.recurrent:
            return ()
        module: Any = self.inner
        return map_tensors(self.tensor, self._checked_state("initial_state", module.initial_state(rows), rows))

    def step(self, obs: Nest, state: Nest, rows: int, module: torch.nn.Module | None = None) -> Step:
        """Returns logits `[rows, width]`, values `[rows]` or None, and the next state."""
        module = self.module if module is None else module
        if self.recurrent:
            output = module(obs, state)
            if not isinstance(output, tuple) or len(output) != 3:
                raise OptionError(
                    f"{self.name} has initial_state, so forward(obs, state) must return (logits, value, state), "
                    f"not {_describe(output)}."
                )
            logits, value, state = output
            self._checked_state("forward", state, rows)
        else:
            output = module(obs)
            if isinstance(output, tuple) and len(output) != 2:
                raise OptionError(
                    f"{self.name}.forward(obs) must return logits or (logits, value), not {_describe(output)}. "
                    "A recurrent module needs a method initial_state(batch_size)."
                )
            logits, value = output if isinstance(output, tuple) else (output, None)
        if not isinstance(logits, torch.Tensor) or logits.shape != (rows, self._width):
            raise OptionError(
                f"{self.name}'s logits must be a tensor of shape [{rows}, {self._width}] (in each row, "
                f"{self._meaning}), not {_describe(logits)}."
            )
        if value is not None and not (isinstance(value, torch.Tensor) and value.shape in ((rows,), (rows, 1))):
            raise OptionError(
                f"{self.name}'s value must be a tensor of shape [{rows}] or [{rows}, 1], not {_describe(value)}."
            )
        return logits, value, state

    def step_inner(self, obs: Nest, state: Nest, rows: int) -> Step:
        """As `step`, without the wrappers."""
        return self.step(obs, state, rows, self.inner)

    def step_in_evaluation(self, obs: Nest, state: Nest, rows: int) -> Step:
        """As `step_inner`, in evaluation mode."""
        return self.modes.evaluating(self.step, obs, state, rows, self.inner)

    def infer(self, obs: Nest, state: Nest, rows: int) -> Step:
        """As `step_in_evaluation`, without gradients.

        Not in torch's inference mode: a tensor that the module kept from it could neither be trained on nor loaded.
        """
        with torch.set_grad_enabled(False):
            return self.modes.evaluating(self.step, obs, state, rows, self.inner)

    def infer_in_training(self, obs: Nest, state: Nest, rows: int, seed: int) -> Step:
        """As `infer`, in training mode. The layers' noise comes from `seed`, and torch's generator is left alone."""
        self.modes.enter("train")
        generator = self.generator()
        saved = generator.get_state()
        generator.manual_seed(seed)
        try:
            with torch.set_grad_enabled(False):
                return self.step_inner(obs, state, rows)
        finally:
            generator.set_state(saved)

    def generator(self) -> torch.Generator:
        """The global generator that the module's layers draw from."""
        device = self._anchor.device
        return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator

    def _checked_state(self, method: str, state: Nest, rows: int) -> Nest:
        for leaf in nest.leaves(state):
            if not isinstance(leaf, torch.Tensor) or leaf.shape[:1] != (rows,):
                raise OptionError(
                    f"The state from {self.name}.{method} must be tensors whose first axis is the batch of {rows}, "
                    f"but it holds {_describe(leaf)}. nn.LSTM and nn.GRU put the layers first: transpose their state."
                )
        return state

    def get_weights(self) -> dict[str, Array]:
        return {name: to_numpy(tensor) for name, tensor in self.tensors().items()}

    def for_broadcast(self) -> dict[str, Nest]:
        """The module's own tensors, and those of its floats that have been set anew since the first broadcast."""
        if self._floats is None:
            self._floats = ChangedFloats(self.inner)
        floats = self._floats.now()
        return {**self.tensors(), ATTRIBUTES: floats} if floats else dict(self.tensors())

    def set_weights(self, weights: Nest) -> None:
        attributes = None
        if isinstance(weights, Mapping) and ATTRIBUTES in weights:
            weights = dict(weights)
            attributes = weights.pop(ATTRIBUTES)
        shapes = {name: tensor.shape for name, tensor in self.tensors().items()}
        if isinstance(weights, Mapping) and weights.keys() != shapes.keys():
            weights = with_prefix_of(shapes, weights)
        check_weights(self.name, weights, shapes)
        given = {}
        for name, value in weights.items():
            try:
                given[name] = _as_tensor(value)
            except TypeError as error:
                raise OptionError(f"Weight {name!r} is not an array of numbers: {error}") from error
        self.module.load_state_dict(given)
        if attributes:
            set_attributes(self.inner, attributes)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The `state_dict()`, which shares the module's memory."""
        tensors: dict[str, torch.Tensor] = self.module.state_dict()
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
                raise OptionError(
                    f"{self.name}'s weight {name!r} is not a tensor with values. If it is lazy, call the module first."
                )
        return tensors
