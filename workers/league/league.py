"""The policies of a worker or of the learner, and which agent plays which."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.interfaces import DEFAULT_POLICY_ID, PartKey, Policy
from headrace.core.nest import Nest
from headrace.core.spaces.values import Space
from headrace.policies import building, cloning, worker_specs
from headrace.policies.calling import PolicyCaller, close_policy, validate_policy_id
from headrace.policies.policy_spaces import PolicySpaces, Spaces, check_arrays
from headrace.policies.spec import PolicyLike, PolicySpec, merge_configs, spec_of
from headrace.policies.storage.policy_map import PolicyMap
from headrace.policies.strategy import StrategySpec
from headrace.policies.torch.compiling.compiled_policy import CompiledFactory
from headrace.policies.worker_specs import PackedPolicy
from headrace.workers.config import Policies, WorkerConfig
from headrace.workers.envs.env_info import Agent, EnvInfo
from headrace.workers.league.packed_mapping import PackedMapping
from headrace.workers.league.policy_mapping import PolicyMapping, check_agent_spaces, some_of
from headrace.workers.policy_set import NO_SERIALS, LeagueChange, NewPolicy, PolicySet, Serials


@dataclass(eq=False)
class LeagueMember:
    """One policy of a league. After its removal it lives on in the episodes that are under way."""

    policy_id: str
    spec: PolicySpec
    """The spec that it was built from, or an instance's own `policy_spec`."""
    is_instance: bool
    """Whether workers get a copy of the object. Otherwise they build the policy from `spec`."""
    worker_spec: PolicySpec | None
    """What workers build it from. None for a frozen copy, whose spec holds its weights and so is in the PolicyMap."""
    made_for: PolicySpaces
    serials: Serials = NO_SERIALS
    is_trained: bool = False
    is_removed: bool = False
    num_players: int = 0
    """How many agents play it in episodes that are under way."""
    in_play: PolicyCaller | None = None
    """The policy itself, while it has players."""

    @property
    def num_pins(self) -> int:
        """A worker's PolicyMap pins a policy once for being trained, and once for being played."""
        return self.is_trained + bool(self.num_players)


def first_policies(config: WorkerConfig) -> tuple[Policies, Collection[str]]:
    """The policies that a league starts with, and the ids of the trained ones."""
    given = {DEFAULT_POLICY_ID: config.policy} if config.policies is None else config.policies
    to_train = given if config.policies_to_train is None else config.policies_to_train
    if unknown := [policy_id for policy_id in to_train if policy_id not in given]:
        raise OptionError(f"policies_to_train names {unknown}, which policies does not hold.")
    if config.policies is not None and building.is_instance(config.policy):
        raise OptionError("Beside policies, policy is their default class. Put the instance in policies instead.")
    return given, to_train


def _is_clone(spec: PolicySpec) -> bool:
    return isinstance(spec.policy_class, cloning.CloneFactory)


class League(PolicySet):
    """The policies of a multi-agent env, and the mapping of agents to them. It starts empty.

    Frozen policies move between memory and disk through a PolicyMap, and those in `trained` stay in memory.

    In the learner's league the trained policies stay outside the map, and the caller closes them. A trained policy that
    is given as an instance is not copied there.
    """

    def __init__(
        self, config: WorkerConfig, info: EnvInfo, worker_index: int, seed: int, is_learners: bool = False
    ) -> None:
        # The default is settled now, so that a second policy, added later, does not change who plays.
        ids = list(first_policies(config)[0])
        only = (lambda agent: ids[0]) if len(ids) == 1 else None
        self.mapping: PolicyMapping = PolicyMapping(config.policy_mapping_fn or only)
        self._packed_mapping: PackedMapping | None = None
        """The last one that the learner sent. The next leaves out the strategies' members that this one has."""
        self.policy_map = PolicyMap(worker_index, capacity=config.policy_map_capacity, seed=seed)
        self.policy_map.is_internal = worker_index > 0
        self.trained = {}
        self.members: dict[str, LeagueMember] = {}
        self._removed_but_in_play: set[LeagueMember] = set()
        self._last_serial = 0
        self._random = np.random.default_rng(seed)
        self._config = config
        self._info = info
        self._is_learners = is_learners

    @classmethod
    def of_worker(cls, config: WorkerConfig, info: EnvInfo, worker_index: int, seed: int) -> Self:
        """With copies of the config's policies."""
        given, to_train = first_policies(config)
        league = cls(config, info, worker_index, seed)
        with ExitStack() as on_failure:
            on_failure.callback(league.close)
            for policy_id in given:
                policy = given[policy_id] if isinstance(given, Mapping) else None
                league.add(policy_id, policy, policy_id in to_train, league.mapping)
            on_failure.pop_all()
        return league

    @property
    def ids(self) -> list[str]:
        return list(self.members)

    def member(self, policy_id: str) -> LeagueMember:
        if not isinstance(policy_id, str) or policy_id not in self.members:
            raise OptionError(f"There is no policy {policy_id!r}, only {some_of(self.members)}.")
        return self.members[policy_id]

    def serials(self, policy_id: str) -> Serials:
        return self.member(policy_id).serials

    def in_use(self) -> Collection[int]:
        return {member.serials.added for member in (*self.members.values(), *self._removed_but_in_play)}

    def spec(self, policy_id: str) -> PolicySpec:
        return self.members[policy_id].worker_spec or self.policy_map.recipe_of(policy_id)

    def policy(self, policy_id: str) -> Policy:
        return self.trained[policy_id] if self.member(policy_id).is_trained else self.policy_map[policy_id]

    def get_weights(self) -> dict[str, Nest]:
        return {policy_id: policy.get_weights() for policy_id, policy in self.trained.items()}

    def by_id(self, weights: Mapping[str, Nest]) -> Mapping[str, Nest]:
        return weights

    def weight_parts(self, weights: Mapping[str, Nest]) -> dict[PartKey, Nest]:
        return {("weights", policy_id): self.stamped(policy_id, own) for policy_id, own in weights.items()}

    def stamped(self, policy_id: str, value: Nest) -> Nest:
        return self.serials(policy_id).latest, value

    def unstamped(self, policy_id: str, stamped: Nest) -> Nest:
        member = self.members.get(policy_id)
        return stamped[1] if stamped and member and member.serials.latest == stamped[0] else None

    def reseed(self, next_seed: Callable[[], int]) -> None:
        super().reseed(next_seed)
        self._random = np.random.default_rng(next_seed())

    def join(self, agent: Agent, eps_id: int, shared_draws: dict[str, LeagueMember]) -> LeagueMember:
        """The policy that `agent` plays in this episode. It stays in memory until `leave`.

        `shared_draws` holds the episode's draws from strategies with `shared=True`, by the strategy's id.
        """
        chosen = self.mapping.mapped(agent, eps_id)
        if isinstance(chosen, StrategySpec) and chosen.shared:
            if chosen.id not in shared_draws:
                shared_draws[chosen.id] = self._draw(agent, chosen)
            member = shared_draws[chosen.id]
        else:
            member = self._draw(agent, chosen)
        if not member.num_players:
            member.in_play = PolicyCaller(self.policy_map.pin(member.policy_id))
        member.num_players += 1
        return member

    def _draw(self, agent: Agent, chosen: str | StrategySpec) -> LeagueMember:
        return self.members[self.mapping.draw(agent, chosen, self.members, self._random)]

    def leave(self, member: LeagueMember) -> None:
        member.num_players -= 1
        caller = member.in_play
        if member.num_players or caller is None:
            return
        member.in_play = None
        if member.is_removed:
            self._removed_but_in_play.remove(member)
            close_policy(caller.policy)
        else:
            self.policy_map.unpin(member.policy_id)

    def check_agent_spaces(self, agent: Agent, spaces: Spaces, member: LeagueMember) -> None:
        """The learner checks only a first episode's pairings, and a mapping may make others later."""
        member.made_for = check_agent_spaces(agent, member.policy_id, member.made_for, spaces)

    def apply(self, change: LeagueChange) -> None:
        for policy_id in change.removed:
            if policy_id in self.members:  # A worker that has just started may never have had the policy.
                self.remove(policy_id)
        for new in change.policies:
            self._receive(new)
        if isinstance(change.mapping, PackedMapping):
            self._packed_mapping = change.mapping.completed_from(self._packed_mapping)
            self.mapping = self._packed_mapping.unpack(self._random)
        elif change.mapping:
            self.mapping = change.mapping

    def _receive(self, new: NewPolicy) -> None:
        """A new state of a policy also reaches the episodes that are under way. A new policy with its id does not."""
        member = self.members.get(new.policy_id)
        if member and member.serials.added != new.serials.added:
            self.remove(new.policy_id)
            member = None
        if member is None:
            self._enrol(self._unpacked(new.policy_id, new.packed), new.train)
        elif member.serials != new.serials:
            self._replace(member, new.packed, new.train)
        self.members[new.policy_id].serials = new.serials

    def _replace(self, member: LeagueMember, packed: PackedPolicy, train: bool) -> None:
        policy_id = member.policy_id
        self.policy_map.add_from_state(policy_id, packed.spec, packed.state)
        for _ in range(member.num_pins):  # The last unpin closes the old policy.
            self.policy_map.unpin(policy_id)
        if member.num_players:
            member.in_play = PolicyCaller(self.policy_map.pin(policy_id))
        self.note_change(policy_id, self.policy_map.pin(policy_id) if train else None)

    def present_spec(self, policy_id: str, policy: Policy) -> PolicySpec:
        """A spec that makes a policy like `policy`, which is the object behind that id, as it is now."""
        member = self.members[policy_id]
        if member.is_instance:
            return worker_specs.cloning_spec(policy, member.spec)
        return worker_specs.with_weight_dtypes(member.spec, policy)

    def note_spec(self, policy_id: str, spec: PolicySpec, train: bool) -> None:
        """From now on workers get `spec`, which is from `present_spec`. A compiled policy keeps its graph."""
        member = self.members[policy_id]
        is_compiled = member.worker_spec and isinstance(member.worker_spec.policy_class, CompiledFactory)
        if member.is_instance and not is_compiled:
            member.worker_spec = None if _is_clone(spec) and not train else spec

    def note_change(self, policy_id: str, trained: Policy | None) -> None:
        """Gives the policy a new serial. From now on it is the object `trained`, or with None frozen and in the map."""
        self._last_serial += 1
        member = self.members[policy_id]
        member.serials = member.serials._replace(latest=self._last_serial)
        member.is_trained = trained is not None
        if trained is None:
            self.trained.pop(policy_id, None)
        else:
            self.trained[policy_id] = trained

    def remove(self, policy_id: str) -> None:
        member = self.members.pop(policy_id)
        member.is_removed = True
        self.trained.pop(policy_id, None)
        if policy_id not in self.policy_map:
            return
        if member.num_players:
            self._removed_but_in_play.add(member)
            self.policy_map.pop(policy_id)  # `leave` closes the policy once its last player has left.
        else:
            del self.policy_map[policy_id]
        for _ in range(member.num_pins):
            self.policy_map.unpin(policy_id)

    def _spaces(self, policy_id: str, mapping: PolicyMapping) -> tuple[Space, Space] | None:
        """The spaces of all agents if they are alike, else those of the first agent that may play the policy."""
        first, *others = self._info.spaces.values()
        if all(spaces == first for spaces in others):
            return first
        return next((own for agent, own in self._info.spaces.items() if policy_id in mapping.candidates(agent)), None)

    def add(self, policy_id: str, given: PolicyLike, train: bool, mapping: PolicyMapping) -> None:
        """`mapping` is the one that will hold once the policy is there."""
        validate_policy_id(policy_id)
        if policy_id in self.members:
            raise OptionError(f"There is a policy {policy_id!r} already.")
        if building.is_instance(given):
            self._add_instance(policy_id, given, train, mapping)
        else:
            spec = given if isinstance(given, PolicySpec) else PolicySpec(given)
            self._enrol(self._built(policy_id, spec, mapping), train)

    def _enrol(self, member: LeagueMember, train: bool, source: Policy | None = None) -> None:
        """The last step of adding a policy, which is in the map unless it is the user's own `source`."""
        policy_id = member.policy_id
        if train and source is None:
            source = self.policy_map.pop(policy_id) if self._is_learners else self.policy_map.pin(policy_id)
        member.serials = Serials(added=self._last_serial + 1, latest=0)
        self.members[policy_id] = member
        self.note_change(policy_id, source)

    def _unpacked(self, policy_id: str, packed: PackedPolicy) -> LeagueMember:
        self.policy_map.add_from_state(policy_id, packed.spec, packed.state)
        spec = cloning.with_arrays(packed.spec, ())
        if _is_clone(spec):  # A copy's spec has the spaces of some agent, if the instance does not tell its own.
            made_for = PolicySpaces.of(self.policy_map[policy_id])
        else:
            made_for = PolicySpaces(spec.observation_space, spec.action_space)
        return LeagueMember(policy_id, spec, is_instance=False, worker_spec=None, made_for=made_for)

    def _built(self, policy_id: str, spec: PolicySpec, mapping: PolicyMapping) -> LeagueMember:
        spec = self._with_default_class(policy_id, spec)
        spec = building.spec_for(spec, self._config.policy_config, self._spaces(policy_id, mapping))
        policy = self.policy_map.create_policy(
            policy_id, spec.policy_class, spec.observation_space, spec.action_space, spec.config
        )
        try:
            made_for, worker_spec = self._admit(policy_id, spec, policy, mapping)
        except BaseException:
            del self.policy_map[policy_id]
            raise
        return LeagueMember(policy_id, spec, is_instance=False, worker_spec=worker_spec, made_for=made_for)

    def _add_instance(self, policy_id: str, given: Policy, train: bool, mapping: PolicyMapping) -> None:
        spec = self._spec_of_instance(policy_id, given, mapping)
        cloning_spec = worker_specs.cloning_spec(given, spec)
        made_for, worker_spec = self._admit(policy_id, cloning_spec, given, mapping)
        member = LeagueMember(policy_id, spec, is_instance=True, worker_spec=worker_spec, made_for=made_for)
        if train and self._is_learners:
            self._enrol(member, train, source=given)
            return
        if _is_clone(worker_spec):
            member.worker_spec = None
        packed = worker_specs.pack(given, cloning.unshared(cloning_spec, given))
        self.policy_map.add_from_state(policy_id, packed.spec, packed.state)
        self._enrol(member, train)

    def _spec_of_instance(self, policy_id: str, given: Policy, mapping: PolicyMapping) -> PolicySpec:
        """A snapshot of a trained policy shares that policy's spec object. The spec may lack a class."""
        for trained_id, policy in self.trained.items():
            if policy is given:
                return self.members[trained_id].spec
        if own := spec_of(given):
            return own
        spaces = self._spaces(policy_id, mapping) or next(iter(self._info.spaces.values()))
        return PolicySpec(None, *PolicySpaces.of(given).or_else(spaces))

    def _admit(
        self, policy_id: str, spec: PolicySpec, own: Policy, mapping: PolicyMapping
    ) -> tuple[PolicySpaces, PolicySpec]:
        """Returns the policy's spaces and its spec for workers. Raises if it does not fit, or fails to compile."""
        made_for = PolicySpaces.of(own)
        check_arrays(own, (spec.observation_space, spec.action_space))
        for agent, spaces in self._info.spaces.items():
            if made_for.misfit(spaces) and policy_id in mapping.candidates(agent):
                check_agent_spaces(agent, policy_id, made_for, spaces)
        building.check_noise(own, spec)
        return made_for, worker_specs.spec_for_workers(spec, own) if self._is_learners else spec

    def _with_default_class(self, policy_id: str, spec: PolicySpec) -> PolicySpec:
        """A spec without a class gets the class that was given as the option `policy`."""
        default = self._config.policy
        if spec.policy_class is not None:
            return spec
        if building.is_instance(default):
            raise OptionError(f"Policy {policy_id!r} needs a class, a PolicySpec with a class, or an instance.")
        if isinstance(default, PolicySpec):
            config = merge_configs(default.config, spec.config)
            return replace(spec, policy_class=default.policy_class, config=config)
        return replace(spec, policy_class=default)

    def pack(self, policy_id: str) -> PackedPolicy:
        """The policy as it travels to a worker. No policy enters or leaves memory for it."""
        if policy_id in self.trained:
            return worker_specs.pack(self.trained[policy_id], self.spec(policy_id))
        return PackedPolicy(self.spec(policy_id), self.policy_map.state_of(policy_id))

    def close(self) -> None:
        self.policy_map.close()
