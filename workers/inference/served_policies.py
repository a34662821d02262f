"""The policies that an inference server holds, each on its newest weights."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from headrace.core.errors import HeadraceError
from headrace.core.interfaces import Policy, Serialized, Snapshot, WeightsReader
from headrace.policies.calling import PolicyCaller, seed_policy
from headrace.policies.spec import PolicySpec
from headrace.policies.storage.policy_map import PolicyMap

# The kinds of a served policy's parts.
WEIGHTS = "weights"
VERSION = "version"
"""The `weights_version` of its answers. It rises with each broadcast, also when the weights are as before."""
CONNECTORS = "connectors"


class NoWeightsError(HeadraceError, LookupError):
    """No weights were published for a policy."""


class MemberId(NamedTuple):
    strategy_id: str
    policy_id: str


class PolicySource(NamedTuple):
    """Where a policy comes from. It is built only when it first plays."""

    spec: Callable[[], PolicySpec]
    weights: WeightsReader


@dataclass(eq=False)
class _BuiltPolicy:
    key: str
    """Its id in the PolicyMap and in a checkpoint."""
    source: PolicySource
    snapshot_version: int = -1
    """The last snapshot that it loaded."""
    weights_version: int = -1
    """What its answers report."""
    connector_state: Serialized | None = None


class _ActivePolicy(NamedTuple):
    built: _BuiltPolicy
    caller: PolicyCaller


class ServedPolicies(Mapping[str, Policy]):
    """Builds each policy when it first plays, and loads newer weights before each pass.

    Any thread may set `sources` or call `remove`. The other methods need the lock of `ForwardPasses`, so that no
    weights change during a pass. As a mapping it holds the built policies, for `save_policies`.
    """

    def __init__(self, device: str | None, capacity: int, seed: int) -> None:
        self.num_loads = 0
        self.sources: dict[MemberId, PolicySource] = {}
        """A policy whose source is replaced is built anew."""
        self._removed: deque[MemberId] = deque()
        """Removed policies whose memory is yet to be freed."""
        self._policies = PolicyMap(capacity=capacity, seed=seed)
        self._policies.is_internal = True
        self._config = {} if device is None else {"device": device}
        self._seeds = itertools.count(seed)
        self._built: dict[MemberId, _BuiltPolicy] = {}
        self._ids_by_key: dict[str, MemberId] = {}
        self._active: _ActivePolicy | None = None
        """The policy of the last pass. It stays pinned in memory, so that the next pass need not look it up."""

    def remove(self, member: MemberId) -> None:
        if self.sources.pop(member, None):
            self._removed.append(member)

    def activate(self, member: MemberId) -> tuple[PolicyCaller, int]:
        """The policy on its newest weights, and their version. It stays in memory until another is activated."""
        self._free_removed()
        source = self.sources.get(member)
        if source is None:
            raise NoWeightsError(f"No weights are published for policy {member.policy_id!r}.")
        built = self._built.get(member)
        if built and built.source is not source:
            self._free(member)
            built = None
        # Read the weights first, so that a policy without any is never built.
        newer = source.weights.newer_than(built.snapshot_version if built else -1)
        if built is None:
            built = self._build(member, source)
        if self._active is None or self._active.built is not built:
            self._deactivate()
            policy = self._policies.pin(built.key)
            self._active = _ActivePolicy(built, PolicyCaller(policy))
        caller = self._active.caller
        if newer:
            self._load(built, caller.policy, newer)
        return caller, built.weights_version

    def _deactivate(self) -> None:
        if active := self._active:
            self._active = None
            self._policies.unpin(active.built.key)

    def _build(self, member: MemberId, source: PolicySource) -> _BuiltPolicy:
        self._deactivate()
        key = member.policy_id
        while key in self._ids_by_key:  # Two strategies may have members with the same id.
            key = f"{member.strategy_id}.{key}"
        spec = source.spec()
        config = {**(spec.config or {}), **self._config}
        policy = self._policies.create_policy(key, spec.policy_class, spec.observation_space, spec.action_space, config)
        # With the config's own seed, all members of all servers would draw the same numbers.
        seed_policy(policy, next(self._seeds) % 2**32)
        self._built[member] = _BuiltPolicy(key, source)
        self._ids_by_key[key] = member
        return self._built[member]

    def _load(self, built: _BuiltPolicy, policy: Policy, newer: Snapshot) -> None:
        parts = {kind: part.content for (kind, _), part in newer.parts.items()}
        built.snapshot_version = -1  # If the load fails halfway, the next one starts from scratch.
        if WEIGHTS in parts:
            policy.set_weights(parts[WEIGHTS].load())
            self.num_loads += 1
        if VERSION in parts:
            built.weights_version = parts[VERSION].load()
        built.connector_state = parts.get(CONNECTORS, built.connector_state)
        built.snapshot_version = newer.version

    def _free_removed(self) -> None:
        while self._removed:
            self._free(self._removed.popleft())

    def _free(self, member: MemberId) -> None:
        """Frees its memory and its room on disk, if it was ever built."""
        if built := self._built.pop(member, None):
            self._deactivate()
            del self._ids_by_key[built.key]
            del self._policies[built.key]

    def build_all(self) -> None:
        """Builds the policies that have weights but have not played yet."""
        self._free_removed()
        for member, source in list(self.sources.items()):
            if member not in self._built or self._built[member].source is not source:
                with suppress(NoWeightsError):
                    self.activate(member)

    def __getitem__(self, key: str) -> Policy:
        """A policy on its newest weights and connector statistics."""
        member = self._ids_by_key[key]
        caller, _ = self.activate(member)
        serialized = self._built[member].connector_state
        if caller.connectors and serialized:
            state = serialized.load()
            if state is not None:
                caller.connectors.set_state(state)
        return caller.policy

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._ids_by_key))

    def __len__(self) -> int:
        return len(self._ids_by_key)

    def close(self) -> None:
        self._active = None
        self._policies.close()
