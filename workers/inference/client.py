"""The policy that a worker holds when a server does the computing."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

from headrace.core import nest
from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.policies.connectors.chain import Connectors
from headrace.policies.spaces import Space
from headrace.workers.acting import ServedExtras
from headrace.workers.inference.link import ServerNames, link_to


class InferenceClient:
    """Workers share the servers by their index. The last three arguments are those that every policy gets."""

    def __init__(
        self,
        names: ServerNames,
        initial_state: Nest,
        connectors: Connectors | None,
        observation_space: Space,
        action_space: Space,
        config: Mapping[str, Any],
    ) -> None:
        self.connectors = copy.deepcopy(connectors)
        self._policy_id, self._worker_index = config.get("served_as", config["policy_id"]), config["worker_index"]
        self._names = names
        self._server = names.servers[config["worker_index"] % len(names.servers)]
        self._initial_state, self._weights_changed = initial_state, False

    def get_initial_state(self, batch_size: int) -> Nest:
        if self._weights_changed and nest.leaves(self._initial_state):  # It may be learned.
            self._initial_state = link_to(self._names, self._server).initial_state(self._policy_id)
        self._weights_changed = False
        return nest.map_leaves(lambda leaf: leaf.repeat(batch_size, axis=0), self._initial_state)

    def compute_actions(
        self, obs: Nest, state: Nest, *, explore: bool = True, action_mask: Array | None = None, timestep: int = 0
    ) -> PolicyOutput:
        return self._ask({"obs": obs, "state": state, "action_mask": action_mask}, explore, timestep)

    def _ask(self, data: Mapping[str, Nest], explore: bool, timestep: int) -> PolicyOutput:
        request = pickle.dumps((self._policy_id, data, {"evaluate": not explore}, self._worker_index, timestep), 5)
        extras = ServedExtras(link_to(self._names, self._server).send(request))
        return PolicyOutput(extras.pop("actions"), extras.pop("state"), extras)

    def get_weights(self) -> Nest:
        return {}

    def set_weights(self, weights: Nest) -> None:
        """This is only word that there are new ones. The server takes them from the parameter server."""
        self._weights_changed = True


class InfoClient(InferenceClient):
    """Stands for a policy that asks for `info`. Workers gather it for no other."""

    def compute_actions(
        self,
        obs: Nest,
        state: Nest,
        *,
        explore: bool = True,
        action_mask: Array | None = None,
        info: Nest = None,
        timestep: int = 0,
    ) -> PolicyOutput:
        return self._ask({"obs": obs, "state": state, "action_mask": action_mask, "info": info}, explore, timestep)
