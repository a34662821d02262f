"""Calls the user's module, and holds it to its contract."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Lead
from headrace.policies.calling import ATTRIBUTES, check_weights
from headrace.policies.numpy.distributions import ActionDistribution
from headrace.policies.torch.attributes import ChangedFloats, set_attributes
from headrace.policies.torch.copying import Portable, is_wrapper, unwrap, with_prefix_of
from headrace.policies.torch.distributions import choose, global_generator, read_policy, seeded
from headrace.policies.torch.modes import Modes
from headrace.policies.torch.tensors import as_tensor, describe, map_tensors, to_numpy

_Result = TypeVar("_Result")


class Step(NamedTuple):
    """A module's outputs. Each tensor but the state's has one leading axis, also after `forward_sequence`."""

    policy: Nest
    """What `read_policy` returns: usually logits."""
    value: Tensor | None
    """`[rows]` or `[rows, k]`, as the module gave it. Acting drops an axis of one in NumPy, which is faster."""
    state: Nest
    extras: Mapping[str, Nest]

    @property
    def values(self) -> Tensor | None:
        """`value`, without a last axis of one."""
        return self.value.squeeze(1) if self.value is not None and self.value.shape[1:] == (1,) else self.value


class Network(Portable):
    """A module, with the checks and conversions that acting and learning share."""

    def __init__(self, module: nn.Module, distribution: ActionDistribution) -> None:
        self.module = module
        self.inner = unwrap(module)
        """What acts: DDP's wrapper would wait for the other ranks, and torch.compile's would compile again."""
        self.distribution = distribution
        self.recurrent = hasattr(self.inner, "initial_state")
        self.has_forward_sequence = hasattr(self.inner, "forward_sequence")
        self.name = type(self.inner).__name__
        self._width = distribution.width
        # Made once, since walking the module at every step would cost a tenth of a small network's time.
        self.modes = Modes(self.module)
        self._anchor = next((p for p in self.module.parameters() if p.is_floating_point()), torch.empty(0))
        """A parameter that tells the module's device and precision, also after a later move or cast."""
        self._floats: ChangedFloats | None = None

    def contents(self) -> tuple[object, ...]:
        return Network, (self.module, self.distribution)

    def exact_tensor(self, value: Array | Tensor) -> Tensor:
        """Moves an array or tensor to the module's device."""
        return as_tensor(value).to(self._anchor.device)

    def tensor(self, value: Array | Tensor) -> Nest:
        """Moves an array or tensor to the module's device, and floats to its precision. Text stays an array."""
        if type(value) is np.ndarray and value.dtype.kind == "U":
            return value
        tensor = as_tensor(value)
        anchor = self._anchor
        dtype = anchor.dtype if tensor.is_floating_point() else tensor.dtype
        ready = dtype is tensor.dtype and anchor.is_cpu and tensor.is_cpu
        return tensor if ready else tensor.to(anchor.device, dtype)

    def initial_state(self, rows: int) -> Nest:
        if not self.recurrent:
            return ()
        module: Any = self.inner
        return map_tensors(self.tensor, self._checked_state("initial_state", module.initial_state(rows), rows))

    def step(self, obs: Nest, state: Nest, rows: int, module: nn.Module | None = None) -> Step:
        """Calls `forward`, through any wrappers unless another `module` is given."""
        module = self.module if module is None else module
        if self.recurrent:
            policy, value, state, extras = self._recurrent_parts("forward(obs, state)", module(obs, state))
            self._checked_state("forward", state, rows)
        else:
            policy, value, extras = self._feed_forward_parts(module(obs))
        # The usual outputs take no further call, since each would show in a small network's step.
        has_logits = type(policy) is Tensor and policy.shape == (rows, self._width)
        has_one_value = type(value) is Tensor and value.shape in ((rows, 1), (rows,))
        if has_logits and (has_one_value or value is None) and type(extras) is dict and not extras:
            return Step(policy, value, state, extras)
        return self._checked(policy, value, state, extras, (rows,))

    def step_inner(self, obs: Nest, state: Nest, rows: int) -> Step:
        """As `step`, without the wrappers."""
        return self.step(obs, state, rows, self.inner)

    def sequence(self, obs: Nest, state: Nest, firsts: Tensor, *, through_ddp: bool = True) -> Step:
        """Calls `forward_sequence` on `[T, B, ...]`. The state that it returns is not read."""
        module: Any = self.inner
        ddp = _find_ddp(self.module) if through_ddp else None
        if ddp is None:
            output = module.forward_sequence(obs, state, firsts)
        else:
            output = _call_through(ddp, module.forward_sequence, obs, state, firsts)
        policy, value, _, extras = self._recurrent_parts("forward_sequence(obs, state, firsts)", output)
        return self._checked(policy, value, (), extras, tuple(firsts.shape))

    def _recurrent_parts(self, method: str, output: Nest) -> tuple[Nest, Nest, Nest, Nest]:
        if not isinstance(output, tuple) or len(output) not in (3, 4):
            raise OptionError(
                f"{self.name} has initial_state, so {method} must return (logits, value, state) or "
                f"(logits, value, state, extras), not {describe(output)}."
            )
        return output[0], output[1], output[2], output[3] if len(output) == 4 else {}

    def _feed_forward_parts(self, output: Nest) -> tuple[Nest, Nest, Nest]:
        if not isinstance(output, tuple):
            return output, None, {}
        if len(output) == 2 and isinstance(output[1], Tensor):
            return output[0], output[1], {}
        if all(map(_holds_distributions, output)):
            return output, None, {}  # The tuple has a distribution for each part of the action.
        if len(output) == 2:
            return (output[0], None, output[1]) if isinstance(output[1], Mapping) else (output[0], output[1], {})
        if len(output) == 3 and isinstance(output[2], Mapping):
            return output[0], output[1], output[2]
        raise OptionError(
            f"{self.name}.forward(obs) must return logits, (logits, value) or (logits, value, extras), not "
            f"{describe(output)}. A recurrent module needs a method initial_state(batch_size)."
        )

    def _checked(self, policy: Nest, value: Nest, state: Nest, extras: Nest, lead: Lead) -> Step:
        policy = read_policy(self.distribution, policy, lead, self._anchor, f"{self.name}'s logits")
        if value is not None:
            value = self._checked_value(value, lead)
        return Step(policy, value, state, self._checked_extras(extras, lead))

    def _checked_value(self, value: Nest, lead: Lead) -> Tensor:
        axes = len(lead)
        if not isinstance(value, Tensor) or value.shape[:axes] != lead or value.ndim > axes + 1:
            raise OptionError(
                f"{self.name}'s value must be a tensor of shape {list(lead)}, or with one more axis for several "
                f"values, not {describe(value)}."
            )
        merged: Tensor = value.flatten(0, 1) if axes > 1 else value
        return merged

    def _checked_extras(self, extras: Nest, lead: Lead) -> dict[str, Nest]:
        if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
            raise OptionError(f"{self.name}'s extras must be a dict with strings for keys, not {describe(extras)}.")
        for name, extra in extras.items():
            for leaf in nest.leaves(extra):
                if not isinstance(leaf, Tensor) or leaf.shape[: len(lead)] != lead:
                    raise OptionError(
                        f"{self.name}'s extra {name!r} must be a tensor whose shape begins with {list(lead)}, not "
                        f"{describe(leaf)}."
                    )
        return dict(extras if len(lead) == 1 else map_tensors(lambda leaf: leaf.flatten(0, 1), extras))

    def infer(self, function: Callable[..., _Result], *args: object) -> _Result:
        """Calls `function` with the module as it is when it acts: in evaluation mode, and without gradients.

        Not in torch's inference mode: a tensor that the module kept from it could neither be trained on nor loaded.
        """
        with torch.set_grad_enabled(False):
            return self.modes.evaluating(function, *args)

    def infer_in_training(self, seed: int, function: Callable[..., _Result], *args: object) -> _Result:
        """As `infer`, in training mode. The layers' noise comes from `seed`, and torch's generator is left alone."""
        self.modes.enter("train")
        with seeded(self._anchor.device, seed), torch.set_grad_enabled(False):
            return function(*args)

    def step_on_arrays(self, obs: Nest, state: Nest) -> tuple[Nest, Array | None, Nest, Nest]:
        """As `step_inner`, from and to NumPy. A sample, which is the same each time, stands for an own distribution."""
        obs, state = map_tensors(self.tensor, (obs, state))
        step = self.step_inner(obs, state, len(nest.leaves(obs)[0]))
        if isinstance(step.policy, Tensor):
            policy: Nest = to_numpy(step.policy)
        else:
            policy = choose(self.distribution, step.policy, None, np.random.default_rng(0))
        value = None if step.value is None else to_numpy(step.value)
        return policy, value, map_tensors(to_numpy, step.state), map_tensors(to_numpy, step.extras)

    def generator(self) -> torch.Generator:
        """The global generator that the module's layers draw from."""
        return global_generator(self._anchor.device)

    def _checked_state(self, method: str, state: Nest, rows: int) -> Nest:
        for leaf in nest.leaves(state):
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != (rows,):
                raise OptionError(
                    f"The state from {self.name}.{method} must be tensors whose first axis is the batch of {rows}, "
                    f"but it holds {describe(leaf)}. nn.LSTM and nn.GRU put the layers first: transpose their state."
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
                given[name] = as_tensor(value)
            except TypeError as error:
                raise OptionError(f"Weight {name!r} is not an array of numbers: {error}") from error
        self.module.load_state_dict(given)
        if attributes:
            set_attributes(self.inner, attributes)

    def tensors(self) -> dict[str, Tensor]:
        """The `state_dict()`, which shares the module's memory."""
        tensors: dict[str, Tensor] = self.module.state_dict()
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or torch.nn.parameter.is_lazy(tensor):
                raise OptionError(
                    f"{self.name}'s weight {name!r} is not a tensor with values. If it is lazy, call the module first."
                )
        return tensors


def _holds_distributions(part: Nest) -> bool:
    leaves = nest.leaves(part)
    return bool(leaves) and all(isinstance(leaf, torch.distributions.Distribution) for leaf in leaves)


def _find_ddp(module: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    while is_wrapper(module):
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module
        module = next(module.children())
    return None


def _call_through(ddp: nn.parallel.DistributedDataParallel, method: Callable[..., object], *args: object) -> object:
    """DDP averages the gradients only of what ran inside its own `forward`, so `method` stands in for its module's."""
    attributes = vars(ddp.module)
    saved = attributes.get("forward")

    def restore() -> None:
        attributes.pop("forward", None)
        if saved is not None:
            attributes["forward"] = saved

    def forward(*args: object) -> object:
        restore()  # `method` may call the real `forward`.
        return method(*args)

    attributes["forward"] = forward
    try:
        return ddp(*args)
    finally:
        restore()
