"""The running statistics of Gymnasium's normalising wrappers, as they travel from one worker's envs to another's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from headrace.core.errors import OptionError
from headrace.core.nest import Array

ATTRIBUTES = ("obs_rms", "return_rms")
"""Where NormalizeObservation and NormalizeReward, single and vector, keep their statistics."""
SAVED_NAME = "wrapper statistics"
"""Stands for the statistics in a saved state, and in `resume_without`."""


class Moments(NamedTuple):
    mean: Array
    var: Array
    num_samples: float


Statistics: TypeAlias = Mapping[str, Sequence[Moments]]
"""One worker's statistics, by kind of wrapper: the moments of each env's wrapper, or of the one vector wrapper."""


def is_of_each_env(kind: str) -> bool:
    """Whether each env has a wrapper of this kind. False for a vector wrapper."""
    return kind.startswith("env ")


def observation_kinds(statistics: Statistics) -> set[str]:
    """The kinds that normalise observations, and not rewards."""
    return {kind for kind in statistics if "obs_rms" in kind}


def pooled(workers: Sequence[Statistics]) -> Statistics:
    """For each env, the moments of all that the envs in its place have seen, over these workers."""
    found: dict[str, dict[int, list[Moments]]] = {}
    for statistics in workers:
        for kind, each_env in statistics.items():
            for place, moments in enumerate(each_env):
                found.setdefault(kind, {}).setdefault(place, []).append(moments)
    return {kind: [_pooled(parts) for parts in places.values()] for kind, places in found.items()}


def _pooled(parts: Sequence[Moments]) -> Moments:
    if len(parts) == 1:
        return parts[0]
    weights = [part.num_samples for part in parts]
    mean = np.average([part.mean for part in parts], axis=0, weights=weights)
    var = np.average([part.var + np.square(part.mean - mean) for part in parts], axis=0, weights=weights)
    return Moments(mean, var, sum(weights))


class _Frozen(RunningMeanStd):
    """Never changes. Setting `update_running_mean` would reach only the outermost wrapper in an AsyncVectorEnv."""

    def update_from_moments(self, batch_mean: object, batch_var: object, batch_count: object) -> None:
        return None


class Normalisers:
    """The wrappers of one worker's envs that hold a RunningMeanStd."""

    def __init__(
        self,
        vector_layers: Sequence[object],
        layers_by_env: Sequence[Sequence[object]],
        in_other_processes: AsyncVectorEnv | None,
    ) -> None:
        self._holders: dict[str, list[tuple[object, str]]] = {}
        """By kind, each wrapper with the name of its attribute."""
        self._note("vector", vector_layers)
        for layers in layers_by_env:
            self._note("env", layers)
        self._async = in_other_processes
        self._async_kinds: dict[str, str] = {}
        """The attribute for each kind."""
        for name in ATTRIBUTES:
            if self._async and _all_have(self._async, name):
                self._async_kinds[f"env {name} 1"] = name

    def _note(self, level: str, layers: Sequence[object]) -> None:
        """A number tells apart two wrappers of one class around the same env."""
        seen = Counter[str]()
        for layer in layers:
            for name in ATTRIBUTES:
                if isinstance(getattr(layer, "__dict__", {}).get(name), RunningMeanStd):
                    seen[name] += 1
                    self._holders.setdefault(f"{level} {name} {seen[name]}", []).append((layer, name))

    def __bool__(self) -> bool:
        return bool(self._holders or self._async_kinds)

    def _running(self) -> dict[str, Sequence[RunningMeanStd]]:
        running: dict[str, Sequence[RunningMeanStd]]
        running = {kind: [getattr(layer, name) for layer, name in holders] for kind, holders in self._holders.items()}
        if self._async:
            running |= {kind: self._async.get_attr(name) for kind, name in self._async_kinds.items()}
        return running

    def read(self) -> Statistics:
        return {
            kind: [Moments(np.array(one.mean), np.array(one.var), float(one.count)) for one in each_env]
            for kind, each_env in self._running().items()
        }

    def load(self, statistics: Statistics, *, frozen: bool) -> None:
        """More envs than there are moments take them in turn. A wrapper whose kind is not given keeps its own."""
        for kind, each_env in self._running().items():
            given = statistics.get(kind)
            if not given:
                continue
            loaded = [_made_like(own, given[place % len(given)], frozen) for place, own in enumerate(each_env)]
            if self._async and kind in self._async_kinds:
                self._async.set_attr(self._async_kinds[kind], loaded)
            else:
                for (layer, name), running in zip(self._holders[kind], loaded, strict=True):
                    setattr(layer, name, running)


def _all_have(vector: AsyncVectorEnv, name: str) -> bool:
    if not all(vector.call("has_wrapper_attr", name)):  # Asking for a missing attribute would end the env's process.
        return False
    return all(isinstance(one, RunningMeanStd) for one in vector.get_attr(name))


def _made_like(own: RunningMeanStd, moments: Moments, frozen: bool) -> RunningMeanStd:
    if np.shape(moments.mean) != np.shape(own.mean):
        raise OptionError(
            f"A wrapper of the env normalises the shape {np.shape(own.mean)}, but its statistics are for "
            f"{np.shape(moments.mean)}. To resume without them, pass resume_without=[{SAVED_NAME!r}]."
        )
    running = _Frozen() if frozen else RunningMeanStd()  # type: ignore[no-untyped-call]
    running.mean = np.array(moments.mean)
    running.var = np.array(moments.var)
    running.count = moments.num_samples
    return running
