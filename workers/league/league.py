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
from headrace.workers.league.policy_mapping import PolicyMapping, check_fit, some_of
from headrace.workers.policy_set import LeagueChange, NewPolicy, PolicySet, Serials


@dataclass(eq=False)
class Member:
    """One policy of a league. After its removal it lives on in the episodes that are under way."""

    policy_id: str
    spec: PolicySpec
    """What it was built from, or what an instance tells of itself."""
    is_instance: bool
    """Whether others get a copy of it, rather than build it from `spec`."""
    worker_spec: PolicySpec | None
    """None for a frozen copy. That is as large as the policy, so the PolicyMap keeps it."""
    made_for: PolicySpaces
    serials: Serials
    is_trained: bool
    is_removed: bool = False
    num_players: int = 0
    in_play: PolicyCaller | None = None
    """The policy itself, while it has players."""

    @property
    def num_pins(self) -> int:
        """How often a worker's PolicyMap has it pinned."""
        return self.is_trained + bool(self.num_players)


def first_policies(config: WorkerConfig) -> tuple[Policies, Collection[str]]:
    """Those that a league starts with, and the ids of the trained ones."""
    given = {DEFAULT_POLICY_ID: config.policy} if config.policies is None else config.policies
    to_train = given if config.policies_to_train is None else config.policies_to_train
    if unknown := [policy_id for policy_id in to_train if policy_id not in given]:
        raise OptionError(f"policies_to_train names {unknown}, which policies does not hold.")
    if config.policies is not None and building.is_instance(config.policy):
        raise OptionError("Beside policies, policy is their default class. Put the instance in policies instead.")
    return given, to_train


class League(PolicySet):
    """The policies of a multi-agent env, and the mapping of agents to them. It starts empty.

    Frozen policies move between memory and disk through a PolicyMap, and those in `trained` stay in memory.

    With `adopt`, as on the learner's side, the trained ones stay outside the map, and are the caller's to close. One
    that is given as an instance is that very instance.
    """

    def __init__(self, config: WorkerConfig, info: EnvInfo, worker_index: int, seed: int, adopt: bool = False) -> None:
        # Settled now, so that a second policy, added later, does not change who plays.
        ids = list(first_policies(config)[0])
        only = (lambda agent: ids[0]) if len(ids) == 1 else None
        self.mapping: PolicyMapping = PolicyMapping(config.policy_mapping_fn or only)
        self.policy_map = PolicyMap(worker_index, capacity=config.policy_map_capacity, seed=seed)
        self.policy_map.hands_out = not worker_index
        self.trained = {}
        self.members: dict[str, Member] = {}
        self._leaving: set[Member] = set()
        self.agents: Collection[Agent] = info.spaces.keys()
        self.last_serial = 0
        """It rises with every change to the policies."""
        self.random = np.random.default_rng(seed)
        self._config, self._info, self._adopt = config, info, adopt

    @classmethod
    def of_worker(cls, config: WorkerConfig, info: EnvInfo, worker_index: int, seed: int) -> Self:
        """With copies of the config's policies."""
        given, to_train = first_policies(config)
        league = cls(config, info, worker_index, seed)
        with ExitStack() as on_failure:
            on_failure.callback(league.close)
            for policy_id in given:
                league.add(policy_id, given[policy_id] if isinstance(given, Mapping) else None, policy_id in to_train)
            on_failure.pop_all()
        return league

    @property
    def ids(self) -> list[str]:
        return list(self.members)

    def member(self, policy_id: str) -> Member:
        if not isinstance(policy_id, str) or policy_id not in self.members:
            raise OptionError(f"There is no policy {policy_id!r}, only {some_of(self.members)}.")
        return self.members[policy_id]

    def serials(self, policy_id: str) -> Serials:
        return self.member(policy_id).serials

    def in_use(self) -> Collection[int]:
        return {member.serials.added for member in (*self.members.values(), *self._leaving)}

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
        self.random = np.random.default_rng(next_seed())

    def join(self, agent: Agent, eps_id: int, shared_draws: dict[str, Member]) -> Member:
        """The policy that `agent` plays in this episode. It stays in memory until `leave`."""
        chosen = self.mapping.mapped(agent, eps_id)
        shared = chosen.id if isinstance(chosen, StrategySpec) and chosen.shared else None
        if shared is None or (member := shared_draws.get(shared)) is None:
            member = self.members[self.mapping.draw(agent, chosen, self.members, self.random)]
        if shared is not None:
            shared_draws[shared] = member
        if not member.num_players:
            member.in_play = PolicyCaller(self.policy_map.pin(member.policy_id))
        member.num_players += 1
        return member

    def leave(self, member: Member) -> None:
        member.num_players -= 1
        if not member.num_players and (caller := member.in_play) is not None:
            member.in_play = None
            if member.is_removed:
                self._leaving.remove(member)
                close_policy(caller.policy)
            else:
                self.policy_map.unpin(member.policy_id)

    def check(self, mapping: PolicyMapping, *coming: str, refuse_empty: bool = False) -> None:
        """Raises if `mapping` could not follow the present one, once the `coming` policies are added.

        It takes over the wait for members that are no policies yet. A strategy may be empty, to be filled by
        `add_policy`, unless `refuse_empty`.
        """
        mapping.wait_for(self.mapping.waiting.difference(self.members, coming))
        made_for = {policy_id: member.made_for for policy_id, member in self.members.items()}
        mapping.check(self._info, dict.fromkeys((*coming, *mapping.waiting), PolicySpaces()) | made_for, refuse_empty)

    def check_fit(self, agent: Agent, spaces: Spaces, member: Member) -> None:
        """For a pairing that a mapping makes only in some episodes, which `check` cannot foresee."""
        member.made_for = check_fit(agent, member.policy_id, member.made_for, spaces)

    def apply(self, change: LeagueChange) -> None:
        for policy_id in change.removed:
            if policy_id in self.members:  # A worker that has just started may never have had it.
                self.remove(policy_id)
        for new in change.policies:
            self._take(new)
        if change.mapping:
            change.mapping.settle_in(self.random)
            self.mapping = change.mapping

    def _take(self, new: NewPolicy) -> None:
        """A policy that it has already is replaced in the episodes under way too."""
        policy_id, packed, train, serials = new
        if (member := self.members.get(policy_id)) and member.serials.added != serials.added:
            self.remove(policy_id)
        if (member := self.members.get(policy_id)) is None:
            self.add(policy_id, packed, train)
        elif member.serials != serials:
            self._replace(member, packed, train)
        self.members[policy_id].serials = serials

    def _replace(self, member: Member, packed: PackedPolicy, train: bool) -> None:
        policy_id, policies = member.policy_id, self.policy_map
        policies.add_from_state(policy_id, *packed)
        for _ in range(member.num_pins):  # The last of these closes the old policy.
            policies.unpin(policy_id)
        if member.num_players:
            member.in_play = PolicyCaller(policies.pin(policy_id))
        self.note_change(policy_id, policies.pin(policy_id) if train else None)

    def present_spec(self, policy_id: str, policy: Policy) -> PolicySpec:
        """What makes one like `policy`, the object behind that id, as it is now."""
        member = self.members[policy_id]
        return (
            worker_specs.cloning_spec(policy, member.spec)
            if member.is_instance
            else worker_specs.with_weight_dtypes(member.spec, policy)
        )

    def note_spec(self, policy_id: str, spec: PolicySpec, train: bool) -> None:
        """Workers get `spec`, from `present_spec`, from now on. A compiled policy keeps its graph."""
        member = self.members[policy_id]
        is_compiled = member.worker_spec and isinstance(member.worker_spec.policy_class, CompiledFactory)
        if member.is_instance and not is_compiled:
            member.worker_spec = None if isinstance(spec.policy_class, cloning.CloneFactory) and not train else spec

    def note_change(self, policy_id: str, trained: Policy | None) -> None:
        """Gives it a new serial. From now on it is `trained`, or else frozen and in the map."""
        member, self.last_serial = self.members[policy_id], self.last_serial + 1
        member.serials, member.is_trained = member.serials._replace(latest=self.last_serial), trained is not None
        if trained is None:
            self.trained.pop(policy_id, None)
        else:
            self.trained[policy_id] = trained

    def remove(self, policy_id: str) -> None:
        member, self.last_serial = self.members.pop(policy_id), self.last_serial + 1
        member.is_removed = True
        self.trained.pop(policy_id, None)
        if policy_id not in self.policy_map:
            return
        if member.num_players:
            self._leaving.add(member)
            self.policy_map.pop(policy_id)  # `leave` closes it.
        else:
            del self.policy_map[policy_id]
        for _ in range(member.num_pins):
            self.policy_map.unpin(policy_id)

    def _spaces(self, policy_id: str, mapping: PolicyMapping) -> tuple[Space, Space] | None:
        first, *others = self._info.spaces.values()
        if all(spaces == first for spaces in others):
            return first
        return next((own for agent, own in self._info.spaces.items() if policy_id in mapping.candidates(agent)), None)

    def add(
        self, policy_id: str, given: PolicyLike | PackedPolicy, train: bool, mapping: PolicyMapping | None = None
    ) -> None:
        """`mapping` is the one that will hold once the policy is there."""
        validate_policy_id(policy_id)
        if policy_id in self.members:
            raise OptionError(f"There is a policy {policy_id!r} already.")
        mapping, adopted = mapping or self.mapping, None
        is_instance = False
        worker_spec: PolicySpec | None = None
        with ExitStack() as on_failure:
            if isinstance(given, PackedPolicy):
                self.policy_map.add_from_state(policy_id, *given)
                spec = cloning.with_arrays(given.spec, ())
                if isinstance(
                    spec.policy_class, cloning.CloneFactory
                ):  # Its spec may hold spaces that were only guessed.
                    made_for = PolicySpaces.of(self.policy_map[policy_id])
                else:
                    made_for = PolicySpaces(spec.observation_space, spec.action_space)
            elif building.is_instance(given):
                is_instance = True
                spec = self._spec_of_instance(policy_id, given, mapping)
                copying = worker_specs.cloning_spec(given, spec)
                made_for, worker_spec = self._admit(policy_id, copying, given, mapping)
                if isinstance(worker_spec.policy_class, cloning.CloneFactory) and not (train and self._adopt):
                    worker_spec = None
                if train and self._adopt:
                    adopted = given
                else:
                    self.policy_map.add_from_state(
                        policy_id, *worker_specs.pack(given, cloning.unshared(copying, given))
                    )
            else:
                spec = self._whole_spec(policy_id, given if isinstance(given, PolicySpec) else PolicySpec(given))
                spec = building.spec_for(spec, self._config.policy_config, self._spaces(policy_id, mapping))
                own = self.policy_map.create_policy(
                    policy_id, spec.policy_class, spec.observation_space, spec.action_space, spec.config
                )
                on_failure.callback(self.policy_map.__delitem__, policy_id)
                made_for, worker_spec = self._admit(policy_id, spec, own, mapping)
            on_failure.pop_all()
        if train and adopted is None:
            adopted = self.policy_map.pop(policy_id) if self._adopt else self.policy_map.pin(policy_id)
        serials = Serials(self.last_serial + 1, 0)
        self.members[policy_id] = Member(policy_id, spec, is_instance, worker_spec, made_for, serials, train)
        self.note_change(policy_id, adopted)

    def _spec_of_instance(self, policy_id: str, given: Policy, mapping: PolicyMapping) -> PolicySpec:
        """A snapshot has the very spec of the policy that it is taken from. That may lack a class."""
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
        """It may not fit, or fail to compile, so this comes before the policy joins the league."""
        made_for = PolicySpaces.of(own)
        check_arrays(own, (spec.observation_space, spec.action_space))
        for agent, spaces in self._info.spaces.items():
            if made_for.misfit(spaces) and policy_id in mapping.candidates(agent):
                check_fit(agent, policy_id, made_for, spaces)
        building.check_noise(own, spec)
        return made_for, worker_specs.spec_for_workers(spec, own) if self._adopt else spec

    def _whole_spec(self, policy_id: str, spec: PolicySpec) -> PolicySpec:
        """One without a class gets that of `policy`."""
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
        """As it travels to a worker. No policy enters or leaves memory for it."""
        if policy_id in self.trained:
            return worker_specs.pack(self.trained[policy_id], self.spec(policy_id))
        return PackedPolicy(self.spec(policy_id), self.policy_map.state_of(policy_id))

    def close(self) -> None:
        self.policy_map.close()
