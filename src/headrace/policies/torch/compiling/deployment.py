"""export_onnx: a whole policy, from an env's observations to its actions, as one ONNX file."""

import copy
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from headrace.core import nest
from headrace.core.checks import flag, require
from headrace.core.errors import OptionError, OptionTypeError, StorageError
from headrace.core.interfaces import Policy
from headrace.core.nest import Array, Nest
from headrace.core.spaces.masks import read_mask
from headrace.core.spaces.values import Space, flat_size, is_text, parts_of
from headrace.policies.connectors.chain import Connectors
from headrace.policies.connectors.observations import PreviousActionAndReward
from headrace.policies.local_inference import compute_batch_actions
from headrace.policies.numpy.distributions import ActionDistribution, Choices, Composite, Gaussian, distribution_for
from headrace.policies.numpy.mlp import MLPPolicy

# Before the imports below, so that a missing torch is reported with the extra that installs it.
if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "onnx")

from headrace.policies.torch.compiling import traced_connectors
from headrace.policies.torch.compiling.compiler import check_is_a_function, exporting, random_example
from headrace.policies.torch.compiling.export import fill, leaf_positions, to_onnx, trace
from headrace.policies.torch.compiling.onnx_network import import_runtime
from headrace.policies.torch.distributions import masked_logits
from headrace.policies.torch.network import Network
from headrace.policies.torch.policy import TorchPolicy
from headrace.policies.torch.tensors import as_tensor, differing_rows, map_tensors, to_numpy

_EXPORT_ROWS = 3
_CHECK_ROWS = (1, 64)
_CHECK_STEPS = 3
_TOLERANCE = 1e-3
_TEXT_NOTE = "The file has no input for text, so the module must not read {keys}."


def export_onnx(
    policy: Policy, path: str | os.PathLike[str], *, use_action_mask: bool = True, mask_input: bool = False
) -> None:
    """Writes a policy as one ONNX file that gives what `compute_batch_actions(explore=False)` gives.

    The file holds the present weights, the connectors with their statistics, and the clipping. It runs without
    Headrace or torch, on any number of rows. It is compared with the policy before it is written. The text parts of a
    Dict, such as MiniGrid's mission, are left out.

    | Name | Is |
    |---|---|
    | `obs` | The env's own, in its space's dtype. A Dict or Tuple has an input for each part: `obs.goal`, `obs.0`. |
    | `state` | `[N, size]`, if the module or a connector remembers anything. Zeros begin an episode. |
    | `rewards` | `[N]` float32, those of the last step, if a connector reads them. |
    | `action_mask` | Booleans, with `mask_input`. A Dict or Tuple has one for each part with choices. |
    | `actions` | The output: the likeliest actions, ready for the env. Parts are named as those of `obs`. |
    | `next_state` | The output that is the next step's `state`. |

    Args:
        policy: A `TorchPolicy` or an `MLPPolicy`. It is left as it was.
        path: The file to write.
        use_action_mask: Whether an `action_mask` in the observation is applied. Give it as in training.
        mask_input: True adds the input `action_mask`, for an env that gives its mask in `info`.

    Raises:
        OptionError: If the module or a connector cannot be exported. The message names it, and says why.
        StorageError: If the file cannot be written.
    """
    mask_input = flag("mask_input", mask_input)
    use_action_mask = flag("use_action_mask", use_action_mask)
    if not isinstance(path, str | os.PathLike):
        raise OptionTypeError(f"path must be a file's path, not {path!r}.")
    if not isinstance(policy, TorchPolicy) and type(policy) is not MLPPolicy:
        raise OptionTypeError(f"export_onnx takes a TorchPolicy or an MLPPolicy, not a {type(policy).__name__}.")
    assert isinstance(policy, TorchPolicy | MLPPolicy)
    original = policy.exportable_network("exported") if isinstance(policy, TorchPolicy) else _as_network(policy)
    connectors = policy.connectors or Connectors([], policy.observation_space, policy.action_space)
    text = _text_parts(connectors.observation_space)
    with exporting(original, "exported", _TEXT_NOTE.format(keys=list(text)) if text else "") as network:
        seen_space = _without_text(connectors.observation_space)
        check_is_a_function(network, *random_example(network, seen_space, _EXPORT_ROWS, _rng()))
        graph = _WholePolicy(network, connectors, use_action_mask, mask_input)
        model = graph.export()
        _check(graph, model, copy.deepcopy(policy), use_action_mask)  # A copy is on the CPU. A GPU rounds otherwise.
    try:
        Path(path).write_bytes(model)
    except OSError as error:
        raise StorageError(f"The ONNX file could not be written to {path}: {error}") from error


def _rng() -> np.random.Generator:
    return np.random.default_rng(0)


def _text_parts(space: Space) -> dict[str, Space]:
    return {key: part for key, part in space.items() if is_text(part)} if isinstance(space, spaces.Dict) else {}


def _without_text(space: Space) -> Space:
    """A Dict that has only text stays as it is, and is refused later."""
    text = _text_parts(space)
    if not isinstance(space, spaces.Dict) or len(text) == len(space):
        return space
    return spaces.Dict([(key, part) for key, part in space.items() if key not in text])


class _MLPNetwork(torch.nn.Module):
    """An MLPPolicy's network."""

    def __init__(self, policy: MLPPolicy) -> None:
        super().__init__()
        weights = policy.get_weights()
        count = sum(name.startswith("b") for name in weights)
        self.weights = torch.nn.ParameterList(torch.tensor(weights[f"w{index}"]) for index in range(count))
        self.biases = torch.nn.ParameterList(torch.tensor(weights[f"b{index}"]) for index in range(count))
        self.flatten = traced_connectors.flattener(_without_text(policy.observation_space))
        self.is_gaussian = "log_std" in weights

    def forward(self, obs: Nest) -> torch.Tensor:
        hidden: torch.Tensor = self.flatten(obs) @ self.weights[0] + self.biases[0]
        for index in range(1, len(self.weights)):
            hidden = hidden.tanh() @ self.weights[index] + self.biases[index]
        # The likeliest action does not depend on the deviations.
        return torch.cat([hidden, torch.zeros_like(hidden)], 1) if self.is_gaussian else hidden


def _as_network(policy: MLPPolicy) -> Network:
    return Network(_MLPNetwork(policy), distribution_for(policy.action_space, "MLPPolicy"))


class _StateVector:
    """All that is remembered between steps, as one row of floats for each env, in which zeros begin an episode."""

    def __init__(self, initial: Nest) -> None:
        """`initial` has tensors of one row."""
        leaves = nest.leaves(initial)
        self.positions = leaf_positions(initial)
        self._shapes = [tuple(leaf.shape[1:]) for leaf in leaves]
        self._dtypes = [leaf.dtype for leaf in leaves]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self.dtype = torch.float64 if torch.float64 in self._dtypes else torch.float32
        self.is_empty = not leaves
        self._initial = self._joined(leaves) if leaves else torch.zeros(1, 0)
        # Unless the initial state is all zeros itself, a last column says that the episode has begun.
        self._has_flag = bool(self._initial.any())
        self.size = sum(self._sizes) + self._has_flag

    def unpack(self, vector: torch.Tensor) -> Nest:
        if self._has_flag:
            vector = torch.where(vector[:, -1:] != 0, vector[:, :-1], self._initial)
        leaves = []
        start = 0
        for size, shape, dtype in zip(self._sizes, self._shapes, self._dtypes, strict=True):
            leaves.append(vector[:, start : start + size].reshape(vector.shape[0], *shape).to(dtype))
            start += size
        return fill(self.positions, leaves)

    def pack(self, state: Nest) -> torch.Tensor:
        vector = self._joined(nest.leaves(state))
        return torch.cat([vector, torch.ones_like(vector[:, :1])], 1) if self._has_flag else vector

    def _joined(self, leaves: list[torch.Tensor]) -> torch.Tensor:
        rows = [leaf.reshape(leaf.shape[0], size) for leaf, size in zip(leaves, self._sizes, strict=True)]
        return torch.cat([row.to(self.dtype) for row in rows], 1)


class _WholePolicy(torch.nn.Module):
    """The connectors, the module, the likeliest action and the clipping. Its inputs are a dict by the file's names."""

    def __init__(self, network: Network, connectors: Connectors, use_action_mask: bool, mask_input: bool) -> None:
        super().__init__()
        self.module = network.module
        self.network = network
        env_observations, self.action_space = connectors.env_spaces
        self.observation_space = _without_text(env_observations)
        self.text_spaces = copy.deepcopy(_text_parts(env_observations))
        self.uses_rewards = connectors.uses_rewards
        self.observers = traced_connectors.observation_steps(connectors, self.observation_space)
        self.actors = [*traced_connectors.action_steps(connectors), traced_connectors.clipper(self.action_space)]
        self.likeliest = _chooser(network.distribution)
        self.float_dtype = network.tensor(np.zeros(1)).dtype
        self.mask_input = mask_input
        self.mask_space = None
        """That of the mask in the observation, if one is applied."""
        if use_action_mask and not mask_input and isinstance(self.observation_space, spaces.Dict):
            self.mask_space = self.observation_space.spaces.get("action_mask")
        self.read_flags = None if self.mask_space is None else _flag_reader(network.distribution, self.mask_space)
        self.flatten_actions = None
        last_actions: Nest = ()
        if any(isinstance(each, PreviousActionAndReward) and each.action for each in connectors.listed):
            self.flatten_actions = traced_connectors.flattener(connectors.action_space)
            last_actions = np.zeros((1, flat_size(connectors.action_space)), np.float32)
        initial = map_tensors(to_numpy, network.initial_state(1)), connectors.initial_state(1), last_actions
        self.state = _StateVector(nest.map_leaves(as_tensor, initial))
        self.positions: Nest = None

    def example(self, rows: int, rng: np.random.Generator) -> dict[str, Nest]:
        """Random inputs, as an episode begins."""
        inputs = {"obs": random_example(self.network, self.observation_space, rows, rng)[0]}
        if self.mask_space is not None:
            inputs["obs"]["action_mask"] = nest.map_leaves(_zeros_and_ones, inputs["obs"]["action_mask"])
        if not self.state.is_empty:
            inputs["state"] = to_numpy(torch.zeros(rows, self.state.size, dtype=self.state.dtype))
        if self.uses_rewards:
            inputs["rewards"] = rng.normal(size=rows).astype(np.float32)
        if self.mask_input:
            inputs["action_mask"] = _random_flags(self.network.distribution, rows, rng)
            if not nest.leaves(inputs["action_mask"]):
                raise OptionError(f"mask_input=True needs choices to mask, but its actions are {self.action_space}.")
        return inputs

    def export(self) -> bytes:
        example = self.example(_EXPORT_ROWS, _rng())
        tensors = nest.map_leaves(as_tensor, example)
        self.positions = leaf_positions(tensors)
        leaves = nest.leaves(tensors)
        outputs = _named(self.answer(fill(self.positions, leaves)))
        model = to_onnx(trace(self, leaves, []), list(_named(example)), list(outputs))
        serialized: bytes = model.SerializeToString()
        return serialized

    def forward(self, leaves: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
        return nest.leaves(self.answer(fill(self.positions, leaves)))

    def answer(self, inputs: dict[str, Nest]) -> dict[str, Nest]:
        obs = inputs["obs"]
        rows = nest.leaves(obs)[0].shape[0]
        flags = inputs.get("action_mask") if self.read_flags is None else self.read_flags(obs["action_mask"])
        remembered = self.state.positions if self.state.is_empty else self.state.unpack(inputs["state"])
        module_state, connector_states, last_actions = remembered
        next_states = []
        for observe, state in zip(self.observers, connector_states, strict=True):
            obs, state = observe(obs, state, last_actions, inputs.get("rewards"))
            next_states.append(state)
        step = self.network.step(self._in_module_precision(obs), module_state, rows)
        actions = self.likeliest(step.policy, flags)
        last_actions = () if self.flatten_actions is None else self.flatten_actions(actions)
        for act in self.actors:
            actions = act(actions)
        if self.state.is_empty:
            return {"actions": actions}
        return {"actions": actions, "next_state": self.state.pack((step.state, next_states, last_actions))}

    def _in_module_precision(self, obs: Nest) -> Nest:
        if isinstance(obs, dict):
            return {key: self._in_module_precision(part) for key, part in obs.items()}
        if isinstance(obs, tuple):
            return tuple([self._in_module_precision(part) for part in obs])
        # A copy, since a module may work in place, and a connector's state may be the same tensor.
        return obs.to(self.float_dtype).clone() if obs.is_floating_point() else obs.clone()


def _zeros_and_ones(leaf: Array) -> Array:
    return (leaf > 0.5).astype(leaf.dtype)


def _named(values: dict[str, Nest]) -> dict[str, Nest]:
    """The leaves, in the order of `nest.leaves`, by names such as `obs.goal`."""
    leaves, structure = nest.flatten(values)
    return {".".join(map(str, path)): leaf for path, leaf in zip(nest.paths(structure), leaves, strict=True)}


def _chooser(form: ActionDistribution) -> Callable[[Nest, Nest], Nest]:
    """The function from a module's policy and a mask's flags to the likeliest actions."""
    shape = form.space.shape or ()
    if isinstance(form, Composite):
        return _chooser_of_parts(form)
    spans = [(span.start, span.stop) for span in form.spans] if isinstance(form, Choices) else []
    start = torch.tensor(form.start) if isinstance(form, Choices) else None
    size = math.prod(shape)

    def choose(policy: Nest, flags: Nest) -> Nest:
        if not isinstance(policy, torch.Tensor):
            return policy.likeliest(flags).reshape(-1, *shape)
        if start is None:
            return policy[:, :size].reshape(-1, *shape)
        logits = policy.float() if flags is None else masked_logits(policy.float(), flags)
        return torch.stack([logits[:, begin:end].argmax(1) for begin, end in spans], 1).reshape(-1, *shape) + start

    return choose


def _chooser_of_parts(form: Composite) -> Callable[[Nest, Nest], Nest]:
    choosers = {key: _chooser(part) for key, part in form.parts.items()}
    is_box = {key: isinstance(part, Gaussian) for key, part in form.parts.items()}

    def choose(policy: Nest, flags: Nest) -> Nest:
        if not isinstance(policy, torch.Tensor | dict):
            return policy.likeliest(None if flags is None else _boxes_as_none(form, flags))
        policies = form.split(policy) if isinstance(policy, torch.Tensor) else policy
        masks = {key: None if flags is None or is_box[key] else flags[key] for key in choosers}
        return form.nested({key: chooser(policies[key], masks[key]) for key, chooser in choosers.items()})

    return choose


def _boxes_as_none(form: ActionDistribution, flags: Nest) -> Nest:
    """Among the graph's inputs a Box's flags are `()`, which has no leaf. A policy gets None."""
    if isinstance(form, Composite):
        return form.nested({key: _boxes_as_none(part, flags[key]) for key, part in form.parts.items()})
    return flags if isinstance(form, Choices) else None


def _random_flags(form: ActionDistribution, rows: int, rng: np.random.Generator) -> Nest:
    if isinstance(form, Composite):
        return form.nested({key: _random_flags(part, rows, rng) for key, part in form.parts.items()})
    return rng.random((rows, form.width)) < 0.7 if isinstance(form, Choices) else ()


def _flag_reader(form: ActionDistribution, mask_space: Space | None) -> Callable[[Nest], Nest]:
    """As `read_mask`, for the `action_mask` in an observation."""
    if isinstance(form, Gaussian):
        return lambda mask: ()
    if isinstance(form, Composite):
        given = dict(parts_of(mask_space) or ()) if mask_space is not None else {}
        readers = {key: _flag_reader(part, given.get(key)) for key, part in form.parts.items()}
        return lambda mask: form.nested(
            {key: read(mask[key] if key in given else None) for key, read in readers.items()}
        )
    if mask_space is None:
        return lambda mask: None
    has_three_values = mask_space.shape == form.space.shape and mask_space.dtype != np.bool_
    if isinstance(form.space, spaces.MultiBinary) and has_three_values:
        return lambda mask: torch.stack([mask.float() != 1, mask.float() != 0], -1).flatten(1)
    return lambda mask: torch.cat([leaf.flatten(1).float() for leaf in nest.leaves(mask)], 1) != 0


def _check(graph: _WholePolicy, model: bytes, policy: Policy, use_action_mask: bool) -> None:
    """Plays a few steps with both the file and the policy, on random observations."""
    runtime: Any = import_runtime()
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    rng = _rng()
    for rows in _CHECK_ROWS:
        state = vector = None
        differs = np.zeros(rows, bool)
        for _ in range(_CHECK_STEPS):
            inputs = graph.example(rows, rng)
            mask = None
            if graph.mask_input:
                given = _boxes_as_none(graph.network.distribution, inputs["action_mask"])
                mask = read_mask(graph.network.distribution.space, given, (rows,))
            text = {key: np.array([part.sample() for _ in range(rows)]) for key, part in graph.text_spaces.items()}
            actions, state, _ = compute_batch_actions(
                policy,
                inputs["obs"] | text if text else inputs["obs"],
                state,
                explore=False,
                action_mask=mask,
                rewards=inputs.get("rewards"),
                use_action_mask=use_action_mask,
            )
            if vector is not None:
                inputs["state"] = vector
            names = [output.name for output in session.get_outputs()]
            outputs = dict(zip(names, session.run(None, _named(inputs)), strict=True))
            vector = outputs.get("next_state")
            expected = _named({"actions": actions})
            found = {name: outputs[name] for name in expected}
            if any(found[name].shape != array.shape for name, array in expected.items()):
                raise OptionError(f"its graph gives actions of another shape for a batch of {rows}.")
            differs |= differing_rows(expected, found, _TOLERANCE)
        # Rounding may decide a near tie in one row of many.
        if np.count_nonzero(differs) > rows // 32:
            raise OptionError(f"its graph chooses other actions for {np.count_nonzero(differs)} of {rows} random rows.")
