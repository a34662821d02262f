"""CompiledPolicy: what a worker holds in the place of a TorchPolicy with `{"compile": True}`."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

from headrace.core.checks import whole_number
from headrace.core.errors import OptionError
from headrace.core.interfaces import PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Space
from headrace.policies.connectors.chain import Connectors
from headrace.policies.connectors.skip_check import refuse_skipping
from headrace.policies.torch.action_head import ActionHead
from headrace.policies.torch.compiling.onnx_network import Graph, OnnxNetwork


class CompiledPolicy:
    """Acts as the TorchPolicy does, and takes its weights, without torch."""

    def __init__(self, graph: Graph, head: ActionHead, connectors: Connectors | None) -> None:
        self.connectors = copy.deepcopy(connectors)
        self._network = OnnxNetwork(graph)
        self._head = copy.deepcopy(head)

    def seed(self, seed: int | None) -> None:
        self._head.seed(seed)

    def get_initial_state(self, batch_size: int) -> Nest:
        return self._network.initial_state(batch_size)

    def compute_actions(
        self, obs: Nest, state: Nest = (), *, explore: bool = True, action_mask: Nest = None, preprocessed: bool = False
    ) -> PolicyOutput:
        if self.connectors is not None and not preprocessed:
            refuse_skipping(self, self.connectors, obs)
        logits, value, state, extras = self._network.step(obs, state)
        return self._head.act(logits, value, state, extras, explore, action_mask)

    def get_weights(self) -> dict[str, Array]:
        return self._network.get_weights()

    def set_weights(self, weights: Nest) -> None:
        self._network.set_weights(weights)


@dataclass(frozen=True)
class CompiledFactory:
    """Makes CompiledPolicies that have yet to get weights. It holds none, so a league can keep thousands."""

    graph: Graph
    head: ActionHead
    connectors: Connectors | None
    stored_spec: Mapping[str, object] | None = None
    """The TorchPolicy's own spec, serialised, so that a process without torch can write its checkpoint."""

    def __repr__(self) -> str:
        return f"CompiledFactory({self.graph.module_name})"

    def __call__(self, observation_space: Space, action_space: Space, config: Mapping[str, object]) -> CompiledPolicy:
        if (device := config.get("device")) not in (None, "cpu"):
            raise OptionError(f'A compiled policy acts on the CPU, not on {device!r}. Drop the device or "compile".')
        policy = CompiledPolicy(self.graph, self.head, self.connectors)
        policy.seed(None if config.get("seed") is None else whole_number("seed", config["seed"], 0))
        return policy
