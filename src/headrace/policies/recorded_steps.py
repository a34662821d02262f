"""Converts recorded steps into what a policy would have seen and chosen behind its connectors, for `fill_replay`."""

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
from gymnasium import spaces

from headrace import connectors as shipped
from headrace.core import nest
from headrace.core.checks import flag
from headrace.core.conversion import ENV_OBS, MAPPED, OBS, Conversion
from headrace.core.errors import BatchError
from headrace.core.interfaces import Policy
from headrace.core.nest import Array, Nest
from headrace.core.spaces.conform import batched
from headrace.core.spaces.values import Space, clipper, count_rows
from headrace.policies.connectors.actions import ClipActions, RescaleActions
from headrace.policies.connectors.chain import ActionConnector, Connector, ObservationConnector, connectors_of
from headrace.policies.connectors.observations import NormalizeObservations
from headrace.policies.storage.class_names import KnownClasses, name_of
from headrace.policies.storage.config_encoding import decode_config, describe_connector
from headrace.policies.storage.encoding import reading

_SAY_WHICH = (
    "Pass apply_connectors=True if they are the env's own, or apply_connectors=False if they are already the policy's."
)
_CLIP = name_of(ClipActions)
_RESCALE = name_of(RescaleActions)
_SHIPPED_OBSERVERS = frozenset(
    name_of(kind) for kind in map(vars(shipped).get, shipped.__all__) if kind and issubclass(kind, ObservationConnector)
)


@runtime_checkable
class _HoldsPolicy(Protocol):
    @property
    def policy(self) -> Policy: ...


class RecordedSteps:
    """A `StepConverter` for the policy of `local_worker`, with its connectors' statistics of this moment.

    `apply_connectors` is the argument of `fill_replay`.
    """

    def __init__(self, local_worker: Any, apply_connectors: bool | None) -> None:
        self._apply = None if apply_connectors is None else flag("apply_connectors", apply_connectors)
        policy = local_worker.policy if isinstance(local_worker, _HoldsPolicy) else local_worker
        self._connectors = copy.deepcopy(connectors_of(policy))
        listed = self._connectors.listed if self._connectors else []
        self._observers = [x for x in listed if isinstance(x, ObservationConnector)]
        # ClipActions is ignored when connectors are compared, since every stream clips its actions anyway.
        self._actors = [x for x in listed if isinstance(x, ActionConnector) and type(x) is not ClipActions]
        self._learners = [x for x in self._observers if type(x).drain_updates is not ObservationConnector.drain_updates]
        self._last_header: Mapping[str, Any] | None = None
        self._last_columns: frozenset[str] = frozenset()
        self._last_conversion = Conversion()

    def conversion(self, header: Mapping[str, Any], columns: Collection[str]) -> Conversion:
        if self._apply is False:
            return Conversion()
        if header is not self._last_header or frozenset(columns) != self._last_columns:
            self._last_conversion = self._new_conversion(header, columns)
            self._last_header = header
            self._last_columns = frozenset(columns)
        return self._last_conversion

    def _new_conversion(self, header: Mapping[str, Any], columns: Collection[str]) -> Conversion:
        with reading("The recording's header"):
            observers, actors = self._recorded_connectors(header)
        if header.get(MAPPED):
            observers = None
        if self._are_its_own(observers, actors):
            return Conversion()
        return self._with_actions(self._for_observations(observers, columns), header, actors)

    def _are_its_own(self, observers: list[Any] | None, actors: list[Any] | None) -> bool:
        """Whether the recording was made with the policy's own connectors, and those have no statistics."""
        if observers is None or actors is None or self._learners:
            return False
        return _same(observers, self._observers) and _same(actors, self._actors)

    def _recorded_connectors(self, header: Mapping[str, Any]) -> tuple[list[Any] | None, list[Any] | None]:
        """The header's entries for observations and for actions. None where it does not tell."""
        if "connectors" not in header:
            return None, None
        entries = list(header["connectors"])
        # A header lists those for observations first, and does not say where they end.
        known_observers = _SHIPPED_OBSERVERS | {name_of(type(x)) for x in self._observers}
        split = max((at + 1 for at, entry in enumerate(entries) if _name(entry) in known_observers), default=0)
        actors = [entry for entry in entries[split:] if _name(entry) != _CLIP]
        known_actors = {_RESCALE} | {name_of(type(x)) for x in self._actors}
        if actors and _name(actors[0]) not in known_actors:
            return entries, actors  # An unknown connector may be for observations or for actions.
        return entries[:split], actors

    def _for_observations(self, recorded: list[Any] | None, columns: Collection[str]) -> Conversion:
        has_env_obs = all(name in columns for name in ENV_OBS)
        if not has_env_obs and not self._apply:
            if recorded:
                raise BatchError(
                    f"The recording's observations have passed through {list(map(_name, recorded))}, and it has no "
                    "env_obs to make this stream's from. Record again without output_env_obs=False, or pass "
                    "apply_connectors=False to load them as they are."
                )
            if recorded is None and self._observers:
                raise BatchError(
                    f"The policy has the connectors {_names(self._observers)}, and the recording does not say which "
                    f"side of them its observations are from. {_SAY_WHICH}"
                )
        source = ENV_OBS if has_env_obs else OBS
        if not (self._connectors and self._observers):
            return Conversion(source)
        self._check_statistics()
        space = copy.deepcopy(self._connectors.env_spaces[0])  # Sampling moves a space's generator on.
        return Conversion(source, batched(space, [space.sample()]))

    def _check_statistics(self) -> None:
        changing = [x for x in self._learners if not (isinstance(x, NormalizeObservations) and x.is_frozen)]
        if changing and not self._apply:
            raise BatchError(
                f"The statistics of {_names(changing)} go on changing, but demonstrations pass through "
                "connectors only once, so they would drift away from the fresh steps. Take batches until the "
                "statistics have settled, and then call policy.connectors.freeze() or pass apply_connectors=True."
            )
        if any(isinstance(x, NormalizeObservations) and x.get_state()["count"] < 2 for x in self._learners):
            raise BatchError("NormalizeObservations has no statistics yet. Take some batches before fill_replay.")

    def _with_actions(
        self, conversion: Conversion, header: Mapping[str, Any], recorded: list[Any] | None
    ) -> Conversion:
        if recorded is None and self._actors and not self._apply:
            raise BatchError(
                f"The policy has the connectors {_names(self._actors)}, and the recording does not say which side of "
                f"them its actions are from. {_SAY_WHICH}"
            )
        if _same(recorded or [], self._actors):
            return conversion
        rescaled: tuple[Space, Space] | None = None
        if recorded and all(_name(entry) == _RESCALE for entry in recorded):
            with reading("The recording's header"):
                known = KnownClasses(strict=False)
                rescaled = (
                    decode_config(header["action_space"], known),
                    decode_config(header["env_action_space"], known),
                )
        elif recorded and not self._apply:
            raise BatchError(
                f"The recording was made behind {list(map(_name, recorded))}, which this stream lacks or has with "
                f"other arguments, so nothing tells what its actions did. {_SAY_WHICH}"
            )
        return conversion._replace(convert_actions=partial(self._convert_actions, rescaled))

    def _convert_actions(self, rescaled: tuple[Space, Space] | None, rows: Mapping[str, Nest]) -> dict[str, Nest]:
        """`rescaled` has the recorded actions' Box and the env's, unless the recorded actions are the env's."""
        columns = {name: rows[name] for name in ("actions", "action_logp") if name in rows}
        if rescaled:
            columns = _between_boxes(columns, *rescaled)
        if not (self._connectors and self._actors):
            return columns
        env_space = self._connectors.env_spaces[1]
        env_actions = columns["actions"]
        columns = _between_boxes(columns, env_space, self._connectors.action_space)
        # Action connectors have no inverse. So check that they turn the converted actions back into the env's.
        clip = clipper(env_space) or (lambda actions: actions)
        if not _close(clip(self._connectors.act(columns["actions"])), clip(env_actions)):
            raise BatchError(
                f"The recording has the env's actions, and the policy's cannot be worked out from them through "
                f"{_names(self._actors)}. Convert obs and actions yourself, and pass apply_connectors=False."
            )
        return columns

    def observe(self, episode: Mapping[str, Nest]) -> tuple[Nest, Nest]:
        assert self._connectors
        observe = partial(self._connectors.observe, learn=False)
        first, state = observe(nest.take(episode["obs"], slice(1)), self._connectors.initial_state(1))
        size = count_rows(episode["obs"])
        # Connectors that remember nothing of the episode can take all its steps at once.
        stride = 1 if nest.leaves(state) else size
        seen = [nest.copy(first)]
        for start in range(0, size, stride):
            obs, actions, rewards = (
                nest.take(episode[name], slice(start, start + stride)) for name in ("new_obs", "actions", "rewards")
            )
            obs, state = observe(obs, state, actions, rewards)
            seen.append(nest.copy(obs))
        joined = nest.concatenate(seen)
        return nest.take(joined, slice(-1)), nest.take(joined, slice(1, None))


def _name(entry: Any) -> str:
    return str(entry if isinstance(entry, str) else entry["$connector"]["name"])


def _names(connectors: Sequence[Connector]) -> list[str]:
    return [type(connector).__name__ for connector in connectors]


def _same(entries: list[Any], connectors: Sequence[Connector]) -> bool:
    """Whether a header's entries stand for these connectors."""
    return entries == [describe_connector(connector) for connector in connectors]


def _between_boxes(columns: dict[str, Nest], source: Space, target: Space) -> dict[str, Nest]:
    """Maps `actions` linearly from one Box onto the other. Between any other spaces they stay as they are."""
    if not (isinstance(source, spaces.Box) and isinstance(target, spaces.Box)):
        return columns
    if not (source.is_bounded() and target.is_bounded() and source.shape == target.shape):
        return columns
    if np.shape(columns["actions"])[1:] != source.shape:
        raise BatchError(f"The recording's actions have shape {np.shape(columns['actions'])[1:]}, not {source.shape}.")
    source_width, target_width = (box.high.astype(np.float64) - box.low for box in (source, target))
    scale = np.divide(target_width, source_width, out=np.ones(source.shape), where=source_width * target_width > 0)
    actions: Array = target.low + (np.asarray(columns["actions"], np.float64) - source.low) * scale
    if target.low.dtype.kind != "f":
        actions = np.rint(actions).clip(target.low, target.high)
    mapped = {"actions": actions.astype(target.dtype)}
    if "action_logp" in columns:
        # A density thins out as its space is stretched.
        mapped["action_logp"] = columns["action_logp"] - np.log(scale).sum()
    return mapped


def _close(ours: Nest, theirs: Nest) -> bool:
    """Equal, but for the rounding of float32."""
    first = nest.leaves(ours)
    second = nest.leaves(theirs)
    if [np.shape(leaf) for leaf in first] != [np.shape(leaf) for leaf in second]:
        return False
    return all(
        np.allclose(a, b, rtol=0, atol=1e-5 * max(np.abs(b).max(), 1)) for a, b in zip(first, second, strict=True)
    )
