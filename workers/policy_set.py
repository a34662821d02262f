"""The policies of a worker or of the learner, whether the env has one agent or many."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from headrace.core.closing import Closing
from headrace.core.errors import OptionError
from headrace.core.interfaces import ALL_WEIGHTS, DEFAULT_POLICY_ID, PartKey, Policy
from headrace.core.nest import Nest
from headrace.core.spaces.values import Space
from headrace.policies import building, cloning, worker_specs
from headrace.policies.calling import close_policy, seed_policy
from headrace.policies.connectors.chain import Connectors, connectors_of
from headrace.policies.policy_spaces import PolicySpaces, check_arrays
from headrace.policies.spec import PolicySpec, spec_of
from headrace.policies.worker_specs import PackedPolicy
from headrace.workers.config import WorkerConfig
from headrace.workers.league.packed_mapping import PackedMapping
from headrace.workers.league.policy_mapping import PolicyMapping


class Serials(NamedTuple):
    """A league numbers the changes to its policies. These are two such numbers of one policy."""

    added: int
    """When the policy was added. This tells it from earlier and later policies with the same id."""
    latest: int
    """When it was last added, frozen, unfrozen or changed while frozen."""


NO_SERIALS = Serials(0, 0)


class NewPolicy(NamedTuple):
    """A policy that the worker lacks, or has in an earlier state."""

    policy_id: str
    packed: PackedPolicy
    train: bool
    serials: Serials


class LeagueChange(NamedTuple):
    """What the learner tells a worker of its league."""

    policies: Sequence[NewPolicy] = ()
    mapping: PackedMapping | PolicyMapping | None = None
    """A worker in the learner's process gets the learner's own mapping."""
    removed: Sequence[str] = ()


class PolicySet(Closing):
    trained: dict[str, Policy]
    """The policies whose weights are broadcast."""
    mapping: PolicyMapping | None = None

    @property
    @abstractmethod
    def ids(self) -> list[str]: ...

    @abstractmethod
    def policy(self, policy_id: str) -> Policy: ...

    @abstractmethod
    def spec(self, policy_id: str) -> PolicySpec:
        """What another process builds the policy from."""

    @abstractmethod
    def get_weights(self) -> Nest: ...

    @abstractmethod
    def by_id(self, weights: Nest) -> Mapping[str, Nest]:
        """Each policy's share of what `get_weights` gives."""

    @abstractmethod
    def weight_parts(self, weights: Nest) -> dict[PartKey, Nest]: ...

    @abstractmethod
    def apply(self, change: LeagueChange) -> None: ...

    def serials(self, policy_id: str) -> Serials:
        return NO_SERIALS

    def in_use(self) -> Collection[int]:
        """The `added` serial of each of a league's policies, and of each removed one that is still being played."""
        return ()

    def stamped(self, policy_id: str, value: Nest) -> Nest:
        """Adds the policy's serial to weights or statistics, so that they are dropped if it changes meanwhile."""
        return value

    def unstamped(self, policy_id: str, stamped: Nest) -> Nest:
        """The inverse of `stamped`. None if the serial is out of date."""
        return stamped

    def set_weights(self, weights: Nest) -> None:
        for policy_id, own in self.by_id(weights).items():
            self.policy(policy_id).set_weights(own)

    def connectors(self) -> dict[str, Connectors]:
        found = {policy_id: connectors_of(policy) for policy_id, policy in self.trained.items()}
        return {policy_id: connectors for policy_id, connectors in found.items() if connectors}

    def connector_parts(self) -> dict[PartKey, Nest]:
        return {("connectors", key): self.stamped(key, own.get_state()) for key, own in self.connectors().items()}

    def reseed(self, next_seed: Callable[[], int]) -> None:
        for policy in self.trained.values():
            seed_policy(policy, next_seed())


class SinglePolicy(PolicySet):
    """The policy of a single-agent env. An instance is copied, except with `adopt`, as on the learner's side."""

    def __init__(
        self, config: WorkerConfig, spaces: tuple[Space, Space], worker_index: int, seed: int, adopt: bool = False
    ) -> None:
        given = config.policy
        spec = None
        if not building.is_instance(given):
            spec = building.spec_for(given, config.policy_config, spaces)
            self._policy = building.create(DEFAULT_POLICY_ID, spec, worker_index, seed)
        elif adopt and config.policy_config:
            raise OptionError("policy_config is for a policy class or factory, but policy is an instance.")
        else:
            self._policy = given if adopt else cloning.clone(given, seed)
        self._is_instance = spec is None
        self._owned = self._policy is not given
        self.trained = {DEFAULT_POLICY_ID: self._policy}
        made_for = PolicySpaces.of(self._policy)
        self._spaces = made_for.or_else(spaces)
        try:
            building.check_noise(self._policy, spec)
            if problem := made_for.misfit(spaces):
                raise OptionError(
                    f"The policy does not fit the env: {problem}. Make it with those of headrace.env_spaces(env)."
                )
            check_arrays(self._policy, spaces)
        except OptionError:
            self.close()
            raise

    @property
    def ids(self) -> list[str]:
        return [DEFAULT_POLICY_ID]

    def policy(self, policy_id: str) -> Policy:
        return self._policy

    def spec(self, policy_id: str) -> PolicySpec:
        if self._is_instance:
            spec = worker_specs.cloning_spec(self._policy, spec_of(self._policy) or PolicySpec(None, *self._spaces))
        else:
            spec = worker_specs.rebuilding_spec(self._policy, self._spaces)
        return worker_specs.spec_for_workers(spec, self._policy)

    def get_weights(self) -> Nest:
        return self._policy.get_weights()

    def by_id(self, weights: Nest) -> Mapping[str, Nest]:
        return {DEFAULT_POLICY_ID: weights}

    def weight_parts(self, weights: Nest) -> dict[PartKey, Nest]:
        return {ALL_WEIGHTS: weights}

    def apply(self, change: LeagueChange) -> None:
        if change.policies or change.mapping:
            raise OptionError("Policies can be added only to a multi-agent worker.")

    def close(self) -> None:
        if self._owned:
            self._owned = False
            close_policy(self._policy)
