"""The policy that a worker holds when a server does the computing."""

import copy
import logging
import pickle
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from headrace.core import nest
from headrace.core.errors import WorkerError
from headrace.core.nest import Array, Nest
from headrace.core.protocols import PolicyOutput
from headrace.workers.inference.frames import UnknownStrategyError

logger = logging.getLogger("headrace")

PARAMETERS = "parameters"
"""The name of the actor that holds the weights, and the strategies that a new server must be told."""
_ATTEMPTS = 6


class InferenceClient:
    """Workers share the servers by their index. The last three arguments are those that every policy gets."""

    def __init__(
        self,
        namespace: str,
        servers: Sequence[str],
        initial_state: Nest,
        connectors: Any,
        timeout_s: float,
        observation_space: Any,
        action_space: Any,
        config: Mapping[str, Any],
    ) -> None:
        self.connectors = copy.deepcopy(connectors)
        self._policy_id = config["policy_id"]
        self._namespace = namespace
        self._name = servers[config["worker_index"] % len(servers)]
        self._initial_state = initial_state
        self._timeout_s = timeout_s
        self._server: Any = None

    def get_initial_state(self, batch_size: int) -> Nest:
        return nest.map_leaves(lambda leaf: leaf.repeat(batch_size, axis=0), self._initial_state)

    def compute_actions(
        self, obs: Nest, state: Nest, *, explore: bool = True, action_mask: Array | None = None
    ) -> PolicyOutput:
        data = {"obs": obs, "state": state, "action_mask": action_mask}
        extras = pickle.loads(self._ask(pickle.dumps((self._policy_id, data, {"evaluate": not explore}), 5)))
        del extras["policy_id"]
        return PolicyOutput(extras.pop("actions"), extras.pop("state"), extras)

    def _ask(self, request: bytes) -> bytes:
        """The request holds all that there is to know, so sending it again to a new server loses nothing."""
        if self._server is None:
            self._server = ray.get_actor(self._name, self._namespace)
        strategy: tuple[Any, ...] = ()
        for attempt in range(_ATTEMPTS):
            try:
                answer: bytes = ray.get(self._server._answer.remote(request, *strategy), timeout=self._timeout_s)
                return answer
            except ray.exceptions.RayTaskError as error:
                if not isinstance(error.cause, UnknownStrategyError):
                    raise WorkerError(f"The inference server {self._name} failed: {error}") from error
                strategy = (ray.get_actor(PARAMETERS, self._namespace).strategy.remote(self._policy_id),)
                problem: Exception = error
            except ray.exceptions.GetTimeoutError as error:
                logger.warning("Restarting %s: no answer in inference_timeout_s=%g.", self._name, self._timeout_s)
                ray.kill(self._server, no_restart=False)
                problem = error
            except ray.exceptions.RayActorError as error:
                time.sleep(0.1 * 2**attempt)
                problem = error
        raise WorkerError(f"The inference server {self._name} failed {_ATTEMPTS} times in a row: {problem}")

    def get_weights(self) -> Nest:
        return {}

    def set_weights(self, weights: Nest) -> None:
        """The server takes its weights from the parameter server."""
