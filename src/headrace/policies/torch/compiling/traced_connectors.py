"""The shipped connectors in torch's operators, so that `export_onnx` can put them into its graph.

Each function takes a connector and its spaces, and returns a function of tensors. All that depends on a space is
worked out beforehand, because the tracer cannot follow Gymnasium's or NumPy's code.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Space, parts_of
from headrace.policies.connectors.actions import ClipActions, RescaleActions
from headrace.policies.connectors.chain import ActionConnector, Connector, Connectors, ObservationConnector
from headrace.policies.connectors.observations import (
    FlattenObservations,
    NormalizeObservations,
    PreviousActionAndReward,
    StackFrames,
)

Convert: TypeAlias = Callable[[Nest], Nest]
Observe: TypeAlias = Callable[[Nest, Nest, Any, Any], tuple[Nest, Nest]]
"""From the observations, the connector's state, the last actions flattened, and the last rewards, as `observe`."""


def observation_steps(connectors: Connectors, space: Space) -> list[Observe]:
    """`space` is that of the graph's observations."""
    steps = []
    for connector in connectors.listed:
        if isinstance(connector, ObservationConnector):
            steps.append(_translator(connector, _OBSERVERS)(connector, space))
            space = copy.deepcopy(connector).build(space, connectors.action_space)
    return steps


def action_steps(connectors: Connectors) -> list[Convert]:
    space = connectors.env_spaces[1]
    steps: list[Convert] = []
    for connector in reversed(connectors.listed):
        if isinstance(connector, ActionConnector):
            steps.insert(0, _translator(connector, _ACTORS)(connector, space))
            space = copy.deepcopy(connector).build(space)
    return steps


def _translator(connector: Connector, known: dict[type, Any]) -> Any:
    if type(connector) not in known:
        raise OptionError(
            f"its connector {type(connector).__name__} is NumPy code, which cannot be traced. Only the connectors in "
            "headrace.connectors can be exported: move this one's work into the module."
        )
    return known[type(connector)]


def torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def by_part(space: Space, converters: dict[Any, Convert]) -> Convert:
    """Applies each function to its part of a Dict's or Tuple's value."""
    if isinstance(space, spaces.Dict):
        return lambda value: {key: convert(value[key]) for key, convert in converters.items()}
    return lambda value: tuple([convert(value[key]) for key, convert in converters.items()])


def flattener(space: Space) -> Convert:
    """As `flatten_rows`."""
    parts = parts_of(space)
    if parts is not None:
        flatteners = {key: flattener(part) for key, part in parts}
        return lambda value: torch.cat([flatten(value[key]) for key, flatten in flatteners.items()], 1)
    size = int(np.prod(space.shape or ()))
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return lambda value: value.reshape(-1, size).float()
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    starts = np.ravel(space.start)
    entries = torch.tensor(np.arange(size).repeat(counts))
    choices = torch.tensor(np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)]))
    return lambda value: (value.reshape(-1, size).long().index_select(1, entries) == choices).float()


def clipper(space: Space) -> Convert:
    """Clips every Box to its bounds, and gives each part its space's dtype."""
    parts = parts_of(space)
    if parts is not None:
        return by_part(space, {key: clipper(part) for key, part in parts})
    dtype = torch_dtype(space.dtype)
    if not isinstance(space, spaces.Box):
        return lambda actions: actions.to(dtype)
    low = torch.tensor(space.low.astype(np.float64))
    high = torch.tensor(space.high.astype(np.float64))
    return lambda actions: actions.double().maximum(low).minimum(high).to(dtype)


def _flatten(connector: FlattenObservations, space: Space) -> Observe:
    flatten = flattener(space)
    return lambda obs, state, actions, rewards: (flatten(obs), state)


def _normalize(connector: NormalizeObservations, space: Space) -> Observe:
    statistics = connector.means_and_deviations()

    def converter(part: Space, path: tuple[Any, ...]) -> Convert:
        if path in statistics:
            return _standardizer(*statistics[path], connector.clip)
        parts = parts_of(part)
        if parts is None:
            return lambda value: value
        return by_part(part, {key: converter(inner, (*path, key)) for key, inner in parts})

    normalize = converter(space, ())
    return lambda obs, state, actions, rewards: (normalize(obs), state)


def _standardizer(mean: Array, deviation: Array, clip: float | None) -> Convert:
    shift = torch.tensor(mean)
    scale = torch.tensor(deviation)

    def standardize(obs: Tensor) -> Tensor:
        scaled = ((obs.double() - shift) / scale).float()
        return scaled if clip is None else scaled.clamp(-clip, clip)

    return standardize


def _stack(connector: StackFrames, space: Space) -> Observe:
    dtype = torch_dtype(space.dtype)
    exact = torch.float64 if dtype.itemsize >= 4 and dtype is not torch.float32 else torch.float32
    other_axes = [1] * (1 + len(space.shape or ()))

    def stack(obs: Tensor, state: Nest, actions: Tensor, rewards: Tensor) -> tuple[Nest, Nest]:
        newest = obs.unsqueeze(1).to(exact)  # ONNX Runtime's Where lacks some integer types.
        earlier = torch.where(state["begun"].reshape(-1, *other_axes), state["earlier"].to(exact), newest)
        stacked = torch.cat([earlier, newest], 1)
        return stacked.to(dtype), {"earlier": stacked[:, 1:], "begun": torch.ones_like(state["begun"])}

    return stack


def _previous(connector: PreviousActionAndReward, space: Space) -> Observe:
    appends = isinstance(space, spaces.Box) and len(space.shape) == 1
    shows_action = connector.action
    shows_reward = connector.reward

    def add_previous(obs: Nest, begun: Tensor, actions: Tensor, rewards: Tensor) -> tuple[Nest, Nest]:
        shown = [actions] if shows_action else []
        if shows_reward:
            shown.append(rewards.unsqueeze(1))
        previous = torch.where(begun.unsqueeze(1), torch.cat(shown, 1), 0.0)
        seen = torch.cat([obs.float(), previous], 1) if appends else {"obs": obs, "previous": previous}
        return seen, torch.ones_like(begun)

    return add_previous


def _rescale(connector: RescaleActions, space: spaces.Box) -> Convert:
    low = torch.tensor(space.low.astype(np.float64))
    scale = torch.tensor((space.high.astype(np.float64) - space.low) / (connector.high - connector.low))
    own_low = connector.low
    is_whole = space.low.dtype.kind != "f"
    clip = clipper(space)

    def rescale(actions: Tensor) -> Nest:
        scaled = low + (actions.double() - own_low) * scale
        return clip(scaled.round()) if is_whole else scaled

    return rescale


_OBSERVERS: dict[type, Any] = {
    FlattenObservations: _flatten,
    NormalizeObservations: _normalize,
    StackFrames: _stack,
    PreviousActionAndReward: _previous,
}
_ACTORS: dict[type, Any] = {RescaleActions: _rescale, ClipActions: lambda connector, space: clipper(space)}
