"""A stream's parameter server. It outlives the inference servers, so it also starts and replaces them."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from headrace.core.nest import Nest
from headrace.workers.inference.parameters import ParameterServer, VersionedWeights
from headrace.workers.inference.supervisor import Instance, Supervisor

KEEPER = "parameters"


class Shelved(NamedTuple):
    """A value in Ray's object store. Only the server that needs it fetches it."""

    ref: Any

    def __deepcopy__(self, memo: Any) -> "Shelved":
        return self


class Keeper(ParameterServer):
    """A policy's id is also its spec's. Its weights and its strategy are `Shelved`."""

    def __init__(self) -> None:
        super().__init__()
        self._strategies: dict[str, Shelved] = {}
        self._published_at: dict[str, int] = {}
        self._serial = 0
        self._supervisor = Supervisor((), lambda name, number: None, ray.kill)

    def publish(
        self, weights: Mapping[str, Shelved], states: Mapping[str, Nest], version: int, new: Mapping[str, Shelved]
    ) -> list[str]:
        """Returns what has befallen the servers since the last call."""
        self._strategies |= new
        self._serial += 1
        for key, own in weights.items():
            self._weights.pop((key, key), None)  # A new aggregator counts from 0 again.
            self.set_weights(key, key, own, version, connector_state=states.get(key))
            self._published_at[key] = self._serial
        return self.news()

    def news(self) -> list[str]:
        news, self._supervisor.news = self._supervisor.news, []
        return news

    def since(self, serial: int) -> tuple[int, dict[str, tuple[VersionedWeights, Shelved]]]:
        keys = [key for key, at in self._published_at.items() if at > serial] if serial < self._serial else []
        return self._serial, {key: (self._weights[key, key], self._strategies[key]) for key in keys}

    def start_servers(self, names: Sequence[str], launch: Callable[[str, int], Any]) -> None:
        self._supervisor = Supervisor(names, launch, ray.kill)

    def servers(self) -> list[Any]:
        return self._supervisor.actors()

    def current(self, name: str) -> Instance:
        return self._supervisor.current(name)

    def ready(self, name: str, number: int) -> None:
        self._supervisor.ready(name, number, time.monotonic())

    def died(self, name: str, number: int, cause: str) -> Instance:
        return self._supervisor.died(name, number, cause, time.monotonic())

    def silent(self, name: str, number: int, waited_s: float) -> Instance:
        return self._supervisor.silent(name, number, waited_s, time.monotonic())
