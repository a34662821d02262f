"""The policies that an inference server holds, each on its newest weights."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count

from headrace.core.interfaces import Policy
from headrace.core.spaces.values import Space
from headrace.policies import building
from headrace.policies.calling import seed_policy
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.storage.policy_map import PolicyMap
from headrace.policies.strategy import StrategySpec
from headrace.workers.inference.parameters import NoWeightsError, Reader


@dataclass
class _Served:
    key: str
    """In the PolicyMap, and so in a checkpoint."""
    strategy: StrategySpec
    policy_id: str
    tag: int | None = None
    """Of the weights that it has."""


class ServedPolicies(Mapping[str, Policy]):
    """Only one thread at a time may use it, so weights never change during a forward pass."""

    def __init__(
        self, reader: Reader, spaces: tuple[Space, Space] | None, device: str | None, capacity: int, seed: int
    ) -> None:
        self.num_loads = 0
        self._policies = PolicyMap(capacity=capacity, seed=seed)
        self._policies.is_internal = True
        self._reader = reader
        self._spaces = spaces
        self._config = {} if device is None else {"device": device}
        self._seeds = count(seed)
        self._by_ids: dict[tuple[str, str], _Served] = {}
        self._by_key: dict[str, _Served] = {}

    @contextmanager
    def using(self, strategy: StrategySpec, policy_id: str) -> Iterator[tuple[Policy, int]]:
        """Yields the policy and its version. One without published weights is never built."""
        member = self._by_ids.get((strategy.id, policy_id))
        update = self._reader.update(strategy.id, policy_id, member.tag if member else None)
        member = member or self._build(strategy, policy_id)
        with self._policies.pinned(member.key) as policy:
            if update.tag != member.tag:
                member.tag = None  # If the load fails halfway, these are nobody's weights.
                policy.set_weights(update.weights)
                member.tag = update.tag
                self.num_loads += 1
            yield policy, update.version

    def _build(self, strategy: StrategySpec, policy_id: str) -> _Served:
        key = policy_id
        while key in self._by_key:
            key = f"{strategy.id}.{key}"
        spec = building.spec_for(self._reader.policy_spec(strategy), None, self._spaces)
        config = {**(spec.config or {}), **self._config}
        policy = self._policies.create_policy(key, spec.policy_class, spec.observation_space, spec.action_space, config)
        # With the config's own seed, all members of all servers would draw the same numbers.
        seed_policy(policy, next(self._seeds) % 2**32)
        member = self._by_ids[strategy.id, policy_id] = self._by_key[key] = _Served(key, strategy, policy_id)
        return member

    def forget(self, strategy_id: str, policy_id: str) -> None:
        """Frees its memory and its room on disk, if it was ever built."""
        if member := self._by_ids.pop((strategy_id, policy_id), None):
            del self._by_key[member.key], self._policies[member.key]

    def include(self, strategies: Iterable[StrategySpec]) -> None:
        """Takes in the members that have weights, but have not played yet."""
        for strategy in strategies:
            for policy_id in strategy.policy_ids:
                if (strategy.id, policy_id) not in self._by_ids:
                    with suppress(NoWeightsError), self.using(strategy, policy_id):
                        pass

    def __getitem__(self, key: str) -> Policy:
        """A member as it is to be saved: on the newest weights and connector statistics."""
        member = self._by_key[key]
        with self.using(member.strategy, member.policy_id) as (policy, _):
            if connectors := connectors_of(policy):
                state = self._reader.connector_state(member.strategy.id, member.policy_id)
                if state is not None:
                    connectors.set_state(state)
            return policy

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_key)

    def __len__(self) -> int:
        return len(self._by_key)

    def close(self) -> None:
        self._policies.close()
