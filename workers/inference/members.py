"""The policies that an inference server holds, each on its newest weights."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from headrace.workers import building
from headrace.workers.inference.parameters import ask
from headrace.workers.policies.pipeline import connectors_of
from headrace.workers.policies.policy_map import PolicyMap
from headrace.workers.policies.strategy import StrategySpec


@dataclass
class _Member:
    key: str
    """In the PolicyMap, and so in a checkpoint."""
    version: int = -1
    checked_at: float = -math.inf


class Members(Mapping[str, Any]):
    """Only one thread at a time may use it, so weights never change during a forward pass."""

    def __init__(
        self,
        policies: PolicyMap,
        parameter_server: Any,
        spaces: tuple[Any, Any],
        device: str | None,
        check_every_s: float,
        timeout_s: float,
    ) -> None:
        self.num_loads = 0
        self._policies = policies
        self._parameter_server = parameter_server
        self._spaces = spaces
        self._config = {} if device is None else {"device": device}
        self._check_every_s = check_every_s
        self._timeout_s = timeout_s
        self._members: dict[tuple[str, str], _Member] = {}
        self._strategies: dict[str, tuple[StrategySpec, str]] = {}

    @contextmanager
    def using(self, strategy: StrategySpec, policy_id: str, *, check: bool = False) -> Iterator[tuple[Any, int]]:
        """Yields the policy and its version. One without published weights is never built."""
        member = self._members.get((strategy.id, policy_id))
        if member is None:
            member = _Member(policy_id if policy_id not in self._strategies else f"{strategy.id}.{policy_id}")
        update, now = None, time.monotonic()
        if check or now - member.checked_at >= self._check_every_s:
            update = self._ask("get_weights", strategy.id, policy_id, member.version)
        if member.key not in self._strategies:
            spec = building.spec_for(strategy.policy_spec, None, self._spaces)
            config = {**(spec.config or {}), **self._config}
            self._policies.create_policy(
                member.key, spec.policy_class, spec.observation_space, spec.action_space, config
            )
            self._members[strategy.id, policy_id], self._strategies[member.key] = member, (strategy, policy_id)
        with self._policies.pinned(member.key) as policy:
            if update is not None:
                policy.set_weights(update.weights)
                member.version = update.version
                self.num_loads += 1
            if now - member.checked_at >= self._check_every_s:
                member.checked_at = now
            yield policy, member.version

    def _ask(self, method: str, *args: Any) -> Any:
        return ask(self._parameter_server, method, *args, timeout_s=self._timeout_s)

    def __getitem__(self, key: str) -> Any:
        """A member as it is to be saved: on the newest weights and connector statistics."""
        strategy, policy_id = self._strategies[key]
        with self.using(strategy, policy_id, check=True) as (policy, _):
            connectors = connectors_of(policy)
            if connectors and (state := self._ask("_connector_state", strategy.id, policy_id)) is not None:
                connectors.set_state(state)
            return policy

    def __iter__(self) -> Iterator[str]:
        return iter(self._strategies)

    def __len__(self) -> int:
        return len(self._strategies)

    def close(self) -> None:
        self._policies.close()
