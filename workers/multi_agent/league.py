"""The policies of a worker or of the learner, and which agent plays which."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.interfaces import DEFAULT_POLICY_ID, PartKey, Policy
from headrace.core.nest import Nest
from headrace.policies import building
from headrace.policies.building import PackedPolicy
from headrace.policies.calling import validate_policy_id
from headrace.policies.fit import MadeFor, check_arrays
from headrace.policies.spaces import Space
from headrace.policies.spec import PolicyLike, PolicySpec, merge_configs
from headrace.policies.storage.policy_map import PolicyMap
from headrace.workers.config import WorkerConfig
from headrace.workers.envs import Agent, EnvInfo
from headrace.workers.multi_agent.policy_mapping import PolicyMapping, check_fit
from headrace.workers.policy_set import LeagueChange, NewPolicy, PolicySet


class League(PolicySet):
    """Frozen policies come and go through a PolicyMap. Those in `trained` stay in memory.

    With `adopt`, as on the learner's side, a trained policy given as an instance is that very instance.
    """

    def __init__(self, config: WorkerConfig, info: EnvInfo, worker_index: int, seed: int, adopt: bool = False) -> None:
        given = {DEFAULT_POLICY_ID: config.policy} if config.policies is None else config.policies
        to_train = given if config.policies_to_train is None else config.policies_to_train
        if unknown := [policy_id for policy_id in to_train if policy_id not in given]:
            raise OptionError(f"policies_to_train names {unknown}, which policies does not hold.")
        if config.policies is not None and building.is_instance(config.policy):
            raise OptionError("Beside policies, policy is their default class. Put the instance in policies instead.")
        # Settled now, so that a second policy, added later, does not change who plays.
        ids = list(given)
        only = (lambda agent: ids[0]) if len(ids) == 1 else None
        self.mapping: PolicyMapping = PolicyMapping(config.policy_mapping_fn or only)
        self.policy_map = PolicyMap(worker_index, capacity=config.policy_map_capacity, seed=seed)
        self.trained = {}
        self.specs: dict[str, PolicySpec] = {}
        self._worker_specs: dict[str, PolicySpec] = {}
        self._made_for: dict[str, MadeFor] = {}
        self.random = np.random.default_rng(seed)
        self._config, self._info, self._adopt = config, info, adopt
        with ExitStack() as cleanup:
            cleanup.callback(self.policy_map.close)
            for policy_id in given:
                if adopt and policy_id in to_train and isinstance(given, PolicyMap):
                    cleanup.enter_context(given.pinned(policy_id))
                self.add(policy_id, given[policy_id] if isinstance(given, Mapping) else None, policy_id in to_train)
            self._cleanup = cleanup.pop_all()

    @property
    def ids(self) -> list[str]:
        return list(self.specs)

    def spec(self, policy_id: str) -> PolicySpec:
        return self._worker_specs[policy_id]

    def get_weights(self) -> dict[str, Nest]:
        return {policy_id: policy.get_weights() for policy_id, policy in self.trained.items()}

    def by_id(self, weights: Mapping[str, Nest]) -> Mapping[str, Nest]:
        return weights

    def weight_parts(self, weights: Mapping[str, Nest]) -> dict[PartKey, Nest]:
        return {("weights", policy_id): own for policy_id, own in weights.items()}

    def reseed(self, next_seed: Callable[[], int]) -> None:
        super().reseed(next_seed)
        self.random = np.random.default_rng(next_seed())

    def apply(self, change: LeagueChange) -> None:
        if change.new_policy:
            self.add(*change.new_policy)
        self.mapping = change.mapping or self.mapping

    def choose(self, agent: Agent, eps_id: int) -> str:
        """The policy that `agent` plays in this episode."""
        return self.mapping.choose(agent, eps_id, self.specs, self.random)

    def check(self, mapping: PolicyMapping, *coming: str) -> None:
        mapping.check(self._info, dict.fromkeys(coming, MadeFor()) | self._made_for)

    def check_fit(self, agent: Agent, policy_id: str) -> None:
        """For a pairing that a mapping makes only in some episodes, which `check` cannot foresee."""
        self._made_for[policy_id] = check_fit(agent, policy_id, self._made_for[policy_id], self._info.spaces[agent])

    def _spaces(self, policy_id: str, mapping: PolicyMapping) -> tuple[Space, Space] | None:
        first, *others = self._info.spaces.values()
        if all(spaces == first for spaces in others):
            return first
        return next((own for agent, own in self._info.spaces.items() if policy_id in mapping.candidates(agent)), None)

    def add(
        self, policy_id: str, given: PolicyLike | PackedPolicy, train: bool, mapping: PolicyMapping | None = None
    ) -> None:
        """`mapping` takes over once the policy is there."""
        validate_policy_id(policy_id)
        if policy_id in self.specs:
            raise OptionError(f"There is a policy {policy_id!r} already.")
        mapping = mapping or self.mapping
        if isinstance(given, PackedPolicy):
            self.policy_map.add_from_state(policy_id, *given)
            spec = given.spec
            # The spec of a copied instance may hold spaces that were only guessed.
            copied = isinstance(spec.policy_class, building.CopyOf)
            self._made_for[policy_id] = MadeFor() if copied else MadeFor(spec.observation_space, spec.action_space)
        elif building.is_instance(given):
            known = [self.specs[key] for key, policy in self.trained.items() if policy is given]
            spaces = self._spaces(policy_id, mapping) or next(iter(self._info.spaces.values()))
            spec = known[0] if known else building.rebuilding_spec(given, MadeFor.of(given).or_else(spaces))
            self._admit(policy_id, spec, given, mapping)
            if train and self._adopt:
                self.trained[policy_id] = given
            else:
                self.policy_map.add_from_state(policy_id, *building.pack(given, spec))
        else:
            spec = given if isinstance(given, PolicySpec) else PolicySpec(given)
            if spec.policy_class is None:
                spec = self._with_default_class(policy_id, spec)
            spec = building.spec_for(spec, self._config.policy_config, self._spaces(policy_id, mapping))
            own = self.policy_map.create_policy(
                policy_id, spec.policy_class, spec.observation_space, spec.action_space, spec.config
            )
            self._admit(policy_id, spec, own, mapping)
        self.specs[policy_id], self.mapping = spec, mapping
        if train and policy_id not in self.trained:
            self.trained[policy_id] = self.policy_map.pin(policy_id)

    def _admit(self, policy_id: str, spec: PolicySpec, own: Policy, mapping: PolicyMapping) -> None:
        """It may not fit, or fail to compile, so this comes before the policy joins the league."""
        made_for = MadeFor.of(own)
        check_arrays(own, (spec.observation_space, spec.action_space))
        for agent, spaces in self._info.spaces.items():
            if made_for.misfit(spaces) and policy_id in mapping.candidates(agent):
                check_fit(agent, policy_id, made_for, spaces)
        if not self.policy_map.worker_index:
            building.check_noise(own, spec)
        if self._adopt:
            self._worker_specs[policy_id] = building.spec_for_workers(spec, own)
        self._made_for[policy_id] = made_for

    def _with_default_class(self, policy_id: str, spec: PolicySpec) -> PolicySpec:
        default = self._config.policy
        if building.is_instance(default):
            raise OptionError(f"Policy {policy_id!r} needs a class, a PolicySpec with a class, or an instance.")
        if isinstance(default, PolicySpec):
            config = merge_configs(default.config, spec.config)
            return replace(spec, policy_class=default.policy_class, config=config)
        return replace(spec, policy_class=default)

    def policy(self, policy_id: str) -> Policy:
        if policy_id not in self.specs:
            raise OptionError(f"There is no policy {policy_id!r}, only {list(self.specs)}.")
        return self.trained[policy_id] if policy_id in self.trained else self.policy_map[policy_id]

    def newcomers(
        self, known: Container[str], pack: Callable[[str], PackedPolicy] | None = None
    ) -> Iterator[NewPolicy]:
        for policy_id in [policy_id for policy_id in self.specs if policy_id not in known]:
            yield NewPolicy(policy_id, (pack or self._pack)(policy_id), policy_id in self.trained)

    def _pack(self, policy_id: str) -> PackedPolicy:
        """No policy enters or leaves memory for it."""
        if policy_id in self.trained:
            return building.pack(self.trained[policy_id], self.spec(policy_id))
        return PackedPolicy(self.spec(policy_id), self.policy_map.state_of(policy_id))

    def close(self) -> None:
        self._cleanup.close()
