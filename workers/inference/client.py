"""The policy that a worker holds when a server does the computing."""

import copy
import pickle
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from headrace.core import nest
from headrace.core.batch.columns import WEIGHTS_VERSION
from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Space
from headrace.policies.connectors.chain import Connectors
from headrace.workers.collect.acting import ServedExtras
from headrace.workers.inference import messages
from headrace.workers.inference.link import ServerAddress, link_to

SNAPSHOT = "server snapshot"
"""The key, in a client's config and in its weights, of the snapshot version that the server must have reached."""
SERVED_AS = "served as"
"""In a client's config, the key of the policy's name on the servers."""
_MOST_STATES_AHEAD = 256


class ClientSettings(NamedTuple):
    servers: Sequence[ServerAddress]
    is_recurrent: bool
    connectors: Connectors | None


class InferenceClient:
    """A policy that sends its observations to one inference server, chosen by the worker's index.

    With `settings` bound, its constructor is that of any policy.
    """

    def __init__(
        self, settings: ClientSettings, observation_space: Space, action_space: Space, config: Mapping[str, Any]
    ) -> None:
        self.connectors = copy.deepcopy(settings.connectors)
        self._name = config[SERVED_AS]
        self._min_snapshot = config[SNAPSHOT]
        self._worker_index = config["worker_index"]
        self._server = settings.servers[self._worker_index % len(settings.servers)]
        self._is_recurrent = settings.is_recurrent
        self._initial_states: deque[Nest] = deque()
        """One row for each coming episode. They are fetched ahead, to spare most episodes a Ray call."""
        self._num_used = 0
        """How many initial states were used since the weights last changed."""
        self._num_used_before = 0
        """How many were used with the previous weights. It predicts how many to fetch ahead."""

    def __getattr__(self, name: str) -> NoReturn:
        """Explains a missing attribute, since a user's `postprocess` gets this object as its `policy`."""
        raise AttributeError(
            f"With inference='central' a worker's policy has no {name!r}: it only passes compute_actions() and "
            "get_initial_state() on to a server. Have the policy give what you need as an extra, or use "
            "inference='local'."
        )

    def get_initial_state(self, batch_size: int) -> Nest:
        """The server asks the policy for each row anew, since an initial state may be random."""
        if not self._is_recurrent:
            return ()
        self._num_used += batch_size
        lacking = batch_size - len(self._initial_states)
        if lacking > 0:
            expected = max(self._num_used_before, self._num_used)
            ahead = min(expected, _MOST_STATES_AHEAD)
            pickled = link_to(self._server).call("initial_states", self._name, lacking + ahead, self._min_snapshot)
            self._initial_states += pickle.loads(pickled)
        return nest.concatenate([self._initial_states.popleft() for _ in range(batch_size)])

    def compute_actions(
        self, obs: Nest, state: Nest, *, explore: bool = True, action_mask: Array | None = None, timestep: int = 0
    ) -> PolicyOutput:
        return self._request_actions(obs, state, explore, action_mask, None, timestep)

    def _request_actions(
        self, obs: Nest, state: Nest, explore: bool, mask: Nest, info: Nest, timestep: int
    ) -> PolicyOutput:
        link = link_to(self._server)
        inputs = (obs, state) if mask is None else (obs, state, mask)
        away_s = time.monotonic() - link.answered_at
        request = messages.Request(
            self._name, bool(explore), inputs, info, self._worker_index, timestep, self._min_snapshot, away_s
        )
        answer = link.send(messages.write_request(request))
        versions, (actions, state, extras) = messages.read_answer(answer, link.role)
        extras = ServedExtras(extras)
        extras[WEIGHTS_VERSION] = versions
        return PolicyOutput(actions, state, extras)

    def get_weights(self) -> Nest:
        return {}

    def set_weights(self, weights: Nest) -> None:
        """The real weights go to the servers. A client gets only the version of the snapshot that holds them."""
        if isinstance(weights, Mapping):
            self._min_snapshot = max(self._min_snapshot, weights.get(SNAPSHOT, 0))
        self._initial_states.clear()  # They may be learned, and so depend on the weights.
        self._num_used_before = self._num_used
        self._num_used = 0


class InfoClient(InferenceClient):
    """Stands for a policy that asks for `info`. Workers gather `info` only for such a policy."""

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
        return self._request_actions(obs, state, explore, action_mask, info, timestep)
