"""The policy that a worker holds when a server does the computing."""

import copy
import pickle
from collections import deque
from collections.abc import Mapping
from typing import Any, NoReturn

from headrace.core import nest
from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Space
from headrace.policies.connectors.chain import Connectors
from headrace.workers.collect.acting import ServedExtras
from headrace.workers.inference.link import ServerNames, link_to

_MOST_STATES_AHEAD = 256


class InferenceClient:
    """Workers share the servers by their index. The last three arguments are those that every policy gets."""

    def __init__(
        self,
        names: ServerNames,
        is_recurrent: bool,
        connectors: Connectors | None,
        observation_space: Space,
        action_space: Space,
        config: Mapping[str, Any],
    ) -> None:
        self.connectors = copy.deepcopy(connectors)
        self._policy_id, self._worker_index = config.get("served_as", config["policy_id"]), config["worker_index"]
        self._names = names
        self._server = names.servers[config["worker_index"] % len(names.servers)]
        self._is_recurrent = is_recurrent
        self._initial_states: deque[Nest] = deque()
        """One row for each coming episode. They are fetched ahead, to spare most episodes a Ray call."""
        self._num_ahead = 0
        self._num_used = 0
        """Since the weights last changed."""

    def __getattr__(self, name: str) -> NoReturn:
        """A user meets this class as the `policy` of `postprocess`."""
        raise AttributeError(
            f"With inference='central' a worker's policy has no {name!r}: it only passes compute_actions() and "
            "get_initial_state() on to a server. Have the policy give what you need as an extra, or use "
            "inference='local'."
        )

    def get_initial_state(self, batch_size: int) -> Nest:
        """The policy is asked for each row, since it may draw them."""
        if not self._is_recurrent:
            return ()
        self._num_used += batch_size
        if (lacking := batch_size - len(self._initial_states)) > 0:
            ahead = min(max(self._num_ahead, self._num_used), _MOST_STATES_AHEAD)
            link = link_to(self._names, self._server)
            self._initial_states += link.initial_states(self._policy_id, lacking + ahead)
        return nest.concatenate([self._initial_states.popleft() for _ in range(batch_size)])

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
        self._initial_states.clear()  # They may be learned.
        self._num_ahead = self._num_used
        self._num_used = 0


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
