"""The policies of a worker or of the learner, and which agent plays which."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.interfaces import DEFAULT_POLICY_ID
from headrace.policies import building
from headrace.policies.building import PackedPolicy
from headrace.policies.calling import validate_policy_id
from headrace.policies.spec import PolicySpec, merge_configs
from headrace.policies.storage.policy_map import PolicyMap
from headrace.workers.config import WorkerConfig
from headrace.workers.envs import EnvInfo
from headrace.workers.multi_agent.policy_mapping import Casting, always


class League:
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
        only = partial(always, next(iter(given))) if len(given) == 1 else None
        self.casting = Casting(config.policy_mapping_fn or only)
        self.policies = PolicyMap(worker_index, capacity=config.policy_map_capacity, seed=seed)
        self.trained: dict[str, Any] = {}
        self.specs: dict[str, PolicySpec] = {}
        self.random = np.random.default_rng(seed)
        self._config, self._info, self._adopt = config, info, adopt
        with ExitStack() as cleanup:
            cleanup.callback(self.policies.close)
            for policy_id in given:
                if adopt and policy_id in to_train and isinstance(given, PolicyMap):
                    cleanup.enter_context(given.pinned(policy_id))
                self.add(policy_id, given[policy_id] if isinstance(given, Mapping) else None, policy_id in to_train)
            self._cleanup = cleanup.pop_all()

    def set_mapping(self, mapping_fn: Callable[..., Any] | None) -> None:
        self.casting = Casting(mapping_fn)

    def choose(self, agent: Any, eps_id: int) -> str:
        """The policy that `agent` plays in this episode."""
        return self.casting.choose(agent, eps_id, self.specs, self.random)

    def check(self, casting: Casting, *coming: str) -> None:
        casting.check(self._info, dict.fromkeys([*self.specs, *coming]))

    def _spaces(self, policy_id: str, casting: Casting) -> tuple[Any, Any] | None:
        first, *others = self._info.spaces.values()
        if all(spaces == first for spaces in others):
            return first
        return next((own for agent, own in self._info.spaces.items() if policy_id in casting.candidates(agent)), None)

    def add(self, policy_id: str, given: Any, train: bool, casting: Casting | None = None) -> None:
        """`casting` takes over once the policy is there."""
        validate_policy_id(policy_id)
        if policy_id in self.specs:
            raise OptionError(f"There is a policy {policy_id!r} already.")
        casting = casting or self.casting
        if isinstance(given, PackedPolicy):
            self.policies.add_from_state(policy_id, *given)
            spec = given.spec
        elif building.is_instance(given):
            known = [self.specs[key] for key, policy in self.trained.items() if policy is given]
            spaces = self._spaces(policy_id, casting) or next(iter(self._info.spaces.values()))
            spec = known[0] if known else building.rebuilding_spec(given, spaces)
            if train and self._adopt:
                self.trained[policy_id] = given
            else:
                self.policies.add_from_state(policy_id, *building.pack(given, spec))
        else:
            spec = given if isinstance(given, PolicySpec) else PolicySpec(given)
            if spec.policy_class is None:
                spec = self._with_default_class(policy_id, spec)
            spec = building.spec_for(spec, self._config.policy_config, self._spaces(policy_id, casting))
            self.policies.create_policy(
                policy_id, spec.policy_class, spec.observation_space, spec.action_space, spec.config
            )
        self.specs[policy_id], self.casting = spec, casting
        if train and policy_id not in self.trained:
            self.trained[policy_id] = self.policies.pin(policy_id)

    def _with_default_class(self, policy_id: str, spec: PolicySpec) -> PolicySpec:
        default = self._config.policy
        if building.is_instance(default):
            raise OptionError(f"Policy {policy_id!r} needs a class, a PolicySpec with a class, or an instance.")
        if isinstance(default, PolicySpec):
            config = merge_configs(default.config, spec.config)
            return replace(spec, policy_class=default.policy_class, config=config)
        return replace(spec, policy_class=default)

    def policy(self, policy_id: str) -> Any:
        if policy_id not in self.specs:
            raise OptionError(f"There is no policy {policy_id!r}, only {list(self.specs)}.")
        return self.trained[policy_id] if policy_id in self.trained else self.policies[policy_id]

    def stored(self, policy_id: str) -> PackedPolicy:
        """A copy for a worker. No policy enters or leaves memory for it."""
        if policy_id in self.trained:
            return building.pack(self.trained[policy_id], self.specs[policy_id])
        return PackedPolicy(self.specs[policy_id], self.policies.state_of(policy_id))

    def close(self) -> None:
        self._cleanup.close()
